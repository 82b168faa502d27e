//! Validates an account on a node before the first remote job is claimed for that account.

use hansa_api::ServerToAgentMessage;
use hansa_model::{NodeName, UserName, codec, escape_controls};

use super::Executor;
use crate::context::LeaderContext;

impl Executor {
    /// Returns the account check to send to `node`, or `None` if `account` is already validated or
    /// the node's format version lacks the message.
    pub(super) fn get_account_check(
        &self,
        node: &NodeName,
        account: &UserName,
    ) -> Option<ServerToAgentMessage> {
        if self.checked_accounts.contains(account) {
            return None;
        }
        let message = ServerToAgentMessage::CheckAccount(account.clone());
        codec::check_version(&message, self.get_node_version(node)?).is_ok().then_some(message)
    }

    pub(super) fn handle_account_check(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        account: &UserName,
        error: Option<String>,
    ) {
        let claims = self.list_unsent_claims(node, account);
        if claims.is_empty() {
            return;
        }
        match error {
            None => {
                self.checked_accounts.insert(account.clone());
                for claim in claims {
                    self.resend_claim(context, claim);
                }
            }
            Some(cause) => {
                let launch_failures = &mut self.launch_failures;
                launch_failures.record_account_rejection(
                    node,
                    account,
                    &escape_controls(&cause),
                    context.now.monotonic,
                );
                self.reevaluate_nodes(context, [node.clone()]);
                for claim in claims {
                    self.drop_claim(context, claim);
                }
            }
        }
    }
}
