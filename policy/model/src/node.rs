//! Node hardware descriptions and maintenance windows.

use serde::{Deserialize, Serialize};

use crate::{ByteSize, Resources, Text, TimestampMs, UserName};

/// A node's resources, as detected by its agent or configured on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// The host name that commands on this node report as their submit host.
    pub host: Text,
    /// Number of CPUs; zero on a submit host.
    pub ncpus: u32,
    pub mem: ByteSize,
    pub gpus: Vec<Gpu>,
    /// Other resources, such as `arch`, `os` and `scratch_local`. The policy file may add more.
    pub resources: Resources,
    /// The only account whose jobs the node can run. Set by an agent that does not run as root.
    pub only_user: Option<UserName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub model: Text,
    pub mem: ByteSize,
}

/// No user job may run on the node from `from` to `until`. `until: None` means indefinitely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MaintenanceWindow {
    pub from: TimestampMs,
    pub until: Option<TimestampMs>,
}

impl MaintenanceWindow {
    /// Whether the interval from `start` to `end` overlaps this window.
    pub fn overlaps_interval(&self, start: TimestampMs, end: TimestampMs) -> bool {
        end > self.from && start < self.until.unwrap_or(TimestampMs::NEVER)
    }
}

/// Whose commands a node may relay.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum NodeRole {
    /// Those of the jobs that it runs.
    #[default]
    Compute,
    /// Those of ordinary users.
    Login,
    /// Those of every account, with its role.
    Admin,
}

/// What the site trusts a node's key with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeScope {
    pub role: NodeRole,
    /// The only account whose commands the node relays and whose jobs it runs.
    pub account: Option<UserName>,
}

impl std::fmt::Display for NodeScope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "role {}", self.role)?;
        self.account.as_ref().map_or(Ok(()), |account| write!(f, ", bound to account {account}"))
    }
}
