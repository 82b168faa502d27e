//! The leases of pool accounts. A pool account without a lease is clean on every node.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::{AccountLeaseId, Assignment};
use hansa_model::{AttemptId, AttemptPhase, NodeName, TimestampMs, UserId, UserName};
use serde::{Deserialize, Serialize};

use super::{SiteState, StateError};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AccountLeases {
    pub by_account: BTreeMap<UserName, AccountLease>,
    next_serial: u64,
    /// Set by a restore: any pool account may have been leased since the backup.
    pub is_incomplete: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AccountLease {
    pub id: AccountLeaseId,
    /// `None` after a restore, when the last holder is unknown.
    pub holder: Option<UserId>,
    pub leased_at: TimestampMs,
    /// Whether the lease has ended. No job starts under a released lease.
    pub is_released: bool,
    /// The nodes that were used under the lease and have not confirmed the cleanup.
    pub nodes: BTreeSet<NodeName>,
    /// The attempts whose stage-out failed, each with the time of the failure.
    pub undelivered: BTreeMap<AttemptId, TimestampMs>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum AccountLeaseCommand {
    Acquire(UserId),
    /// Replaces any lease with a released one that awaits the cleanup on every compute node.
    MarkUnclean,
    /// A retry has completed the failed stage-out of the attempt.
    Delivered(AttemptId),
    /// Ends the lease, and gives up its undelivered output.
    Release,
    Cleaned(NodeName),
    /// `substitute` cleans the account's shared files for a node that was removed.
    ReplaceNode {
        removed: NodeName,
        substitute: NodeName,
    },
    /// Makes the account available, since every node has confirmed the cleanup.
    Remove,
}

impl AccountLeases {
    pub(super) fn record_launch(&mut self, assignment: &Assignment) {
        if let Some(lease) = self.by_account.get_mut(&assignment.account) {
            lease.nodes.extend(assignment.placement.iter().map(|slice| slice.node.clone()));
        }
    }

    pub(super) fn record_launch_phase(
        &mut self,
        assignment: &Assignment,
        phase: &AttemptPhase,
        timestamp: TimestampMs,
    ) {
        if let Some(lease) = self.by_account.get_mut(&assignment.account)
            && phase.get_result().is_some_and(|result| result.stage_out_error.is_some())
        {
            lease.undelivered.insert(assignment.attempt.clone(), timestamp);
        }
    }

    fn get_lease_mut(&mut self, account: &UserName) -> Result<&mut AccountLease, StateError> {
        self.by_account.get_mut(account).ok_or_else(|| StateError::NotLeased(account.clone()))
    }
}

impl SiteState {
    pub(super) fn apply_account_lease_command(
        &mut self,
        account: &UserName,
        command: &AccountLeaseCommand,
    ) -> Result<(), StateError> {
        let leases = &mut self.account_leases;
        match command {
            AccountLeaseCommand::Acquire(_) if leases.by_account.contains_key(account) => {
                return Err(StateError::AlreadyLeased(account.clone()));
            }
            AccountLeaseCommand::Acquire(holder) => {
                let lease = self.create_account_lease(account, Some(holder.clone()));
                self.account_leases.by_account.insert(account.clone(), lease);
            }
            AccountLeaseCommand::MarkUnclean => {
                leases.is_incomplete = false;
                let previous = leases.by_account.remove(account);
                let mut lease = self.create_account_lease(account, None);
                if let Some(previous) = previous {
                    (lease.nodes, lease.undelivered) = (previous.nodes, previous.undelivered);
                }
                let compute_nodes = self.nodes.iter().filter(|(_, node)| node.can_run_any_user());
                lease.nodes.extend(compute_nodes.map(|(name, _)| name.clone()));
                self.account_leases.by_account.insert(account.clone(), lease);
            }
            AccountLeaseCommand::Delivered(attempt) => {
                leases.get_lease_mut(account)?.undelivered.remove(attempt);
            }
            AccountLeaseCommand::Release => {
                let lease = leases.get_lease_mut(account)?;
                (lease.is_released, lease.undelivered) = (true, BTreeMap::new());
            }
            AccountLeaseCommand::Cleaned(node) => {
                leases.get_lease_mut(account)?.nodes.remove(node);
            }
            AccountLeaseCommand::ReplaceNode { removed, substitute } => {
                let nodes = &mut leases.get_lease_mut(account)?.nodes;
                nodes.remove(removed);
                nodes.insert(substitute.clone());
            }
            AccountLeaseCommand::Remove => _ = leases.by_account.remove(account),
        }
        Ok(())
    }

    /// Creates a lease with a new id. A lease without a `holder` is released from the start.
    fn create_account_lease(&mut self, account: &UserName, holder: Option<UserId>) -> AccountLease {
        let serial = self.account_leases.next_serial;
        self.account_leases.next_serial = serial.saturating_add(1);
        AccountLease {
            id: AccountLeaseId { account: account.clone(), epoch: self.epoch, serial },
            is_released: holder.is_none(),
            holder,
            leased_at: self.timestamp,
            nodes: BTreeSet::new(),
            undelivered: BTreeMap::new(),
        }
    }
}
