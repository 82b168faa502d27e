//! Tracks the cleanups of pool accounts, so that a repeated or delayed request never affects the
//! jobs of a later lease.

use std::collections::BTreeMap;

use hansa_api::{AccountLeaseId, AgentToServerMessage};
use hansa_model::UserName;

use crate::AgentOutput;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CleanupState {
    Running,
    Failed,
    Succeeded,
}

/// The latest cleanup of each account since the agent started.
#[derive(Debug, Default)]
pub(crate) struct AccountCleanups(BTreeMap<UserName, (AccountLeaseId, CleanupState)>);

impl AccountCleanups {
    pub fn is_running(&self, account: &UserName) -> bool {
        self.0.get(account).is_some_and(|(_, state)| *state == CleanupState::Running)
    }

    /// Handles the request to clean up after `lease`. `has_launch` is true if the node has an
    /// unfinished launch of the account.
    pub fn handle_request(
        &mut self,
        lease: AccountLeaseId,
        has_launch: bool,
    ) -> Option<AgentOutput> {
        match self.0.get(&lease.account) {
            Some((latest, state)) if *latest > lease || *state == CleanupState::Running => None,
            Some((latest, CleanupState::Succeeded)) if *latest == lease => {
                Some(build_response(lease, None))
            }
            _ if has_launch => {
                Some(build_response(lease, Some("a job of the account has not ended".into())))
            }
            _ => {
                self.0.insert(lease.account.clone(), (lease.clone(), CleanupState::Running));
                Some(AgentOutput::CleanAccount(lease))
            }
        }
    }

    pub fn handle_result(&mut self, lease: AccountLeaseId, error: Option<String>) -> AgentOutput {
        let state = if error.is_none() { CleanupState::Succeeded } else { CleanupState::Failed };
        self.0.insert(lease.account.clone(), (lease.clone(), state));
        build_response(lease, error)
    }
}

fn build_response(lease: AccountLeaseId, error: Option<String>) -> AgentOutput {
    AgentOutput::Send(AgentToServerMessage::AccountCleaned { lease, error })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use hansa_model::Epoch;

    use super::*;

    fn create_lease(serial: u64) -> AccountLeaseId {
        AccountLeaseId { account: "grid001".parse().unwrap(), epoch: Epoch(1), serial }
    }

    #[test]
    fn cleanup_runs_once_per_lease_and_never_during_launch() {
        use AgentOutput::{CleanAccount, Send};
        use AgentToServerMessage::AccountCleaned;
        let mut cleanups = AccountCleanups::default();
        let mut request =
            |serial, has_launch| cleanups.handle_request(create_lease(serial), has_launch);
        assert_matches!(request(2, true), Some(Send(AccountCleaned { error: Some(_), .. })));
        assert_matches!(request(2, false), Some(CleanAccount(_)));
        assert_matches!(request(2, false), None);

        cleanups.handle_result(create_lease(2), Some("the helper was killed".into()));
        assert_matches!(cleanups.handle_request(create_lease(2), false), Some(CleanAccount(_)));

        cleanups.handle_result(create_lease(2), None);
        let mut request = |serial| cleanups.handle_request(create_lease(serial), false);
        assert_matches!(request(2), Some(Send(AccountCleaned { error: None, .. })));
        assert_matches!(request(1), None);
        assert_matches!(request(3), Some(CleanAccount(_)));
    }
}
