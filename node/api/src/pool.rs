//! Leases of pool accounts to remote users.

use hansa_model::{Epoch, NodeName, TimestampMs, UserId, UserName};
use serde::{Deserialize, Serialize};

/// Identifies one lease of `account`, so that a delayed message cannot affect a later lease.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AccountLeaseId {
    pub account: UserName,
    pub epoch: Epoch,
    /// Increases with each lease of the site.
    pub serial: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AccountLeaseView {
    pub account: UserName,
    /// `None` after a restore, when the last holder is unknown.
    pub holder: Option<UserId>,
    pub leased_at: TimestampMs,
    /// Whether the lease has ended, and the account awaits its cleanup.
    pub is_released: bool,
    /// The nodes that were used under the lease and have not confirmed the cleanup.
    pub nodes: Vec<NodeName>,
    /// What prevents the account's reuse.
    pub comment: String,
}
