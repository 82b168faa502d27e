//! Releases the idle leases of pool accounts, and frees each account once every node that was used
//! under its lease has confirmed the cleanup.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::{AccountLeaseId, AccountLeaseView, ServerToAgentMessage};
use hansa_model::{
    AttemptId, DurationMs, NodeName, TimestampMs, UserId, UserName, Version, escape_controls,
};

use super::Executor;
use super::pool_accounts::log_lease_command;
use crate::context::{LeaderContext, Timer};
use crate::error::RejectionCause;
use crate::state::{AccountLease, AccountLeaseCommand};

/// The maximum number of nodes that the comment of a lease describes.
const MAX_DESCRIBED_NODES: usize = 5;
const MAX_CAUSE_CHARS: usize = 500;

/// The last failed cleanup of an account on a node.
pub(super) struct CleanupFailure {
    cause: String,
    /// The monotonic time of the next attempt.
    retry_at: TimestampMs,
}

pub(super) type CleanupFailures = BTreeMap<(UserName, NodeName), CleanupFailure>;

impl Executor {
    /// Releases each idle lease, and sends or resends the cleanup requests of the released ones.
    pub fn update_account_leases(&mut self, context: &mut LeaderContext<'_>) {
        let is_awaiting_reset =
            context.state.account_leases.is_incomplete && context.get_policy().has_account_pools();
        if !is_awaiting_reset && context.state.account_leases.by_account.is_empty() {
            return;
        }
        context.start_timer(Timer::AccountLeases, context.intervals.resend);
        if context.state.account_leases.is_incomplete {
            // Until every agent has reported, any account may have a run that the backup lacks.
            if context.state.nodes.values().any(|node| node.first_unknown_launch.is_some()) {
                return;
            }
            let leased = context.state.account_leases.by_account.keys();
            let accounts: BTreeSet<_> =
                context.get_policy().iter_pool_accounts().chain(leased).cloned().collect();
            for account in &accounts {
                log_lease_command(context, account, AccountLeaseCommand::MarkUnclean);
            }
        }
        let run_counts = count_runs_by_account(context);
        let mut idle_leases = Vec::new();
        for (account, lease) in &context.state.account_leases.by_account {
            if self.describe_lease_use(context, lease, &run_counts).is_none() {
                let holder = lease.holder.clone().filter(|_| !lease.is_released);
                idle_leases.push((account.clone(), holder));
            }
        }
        let mut has_changed = false;
        for (account, holder) in idle_leases {
            if let Some(holder) = holder {
                let action = log_release(context, &account, Some(&holder));
                context.log_server_audit_entry(action);
                has_changed = true;
            }
            self.replace_removed_nodes(context, &account);
            has_changed |= self.advance_cleanup(context, &account);
        }
        if has_changed {
            self.refresh_pool_adverts(context);
        }
    }

    /// Ends the lease of `account` for an operator. Returns the action for the audit log.
    pub fn release_account_lease(
        &mut self,
        context: &mut LeaderContext<'_>,
        account: &UserName,
    ) -> Result<String, RejectionCause> {
        let Some(lease) = context.state.account_leases.by_account.get(account) else {
            return Err(RejectionCause::AccountNotLeased { account: account.clone() });
        };
        let holder = lease.holder.clone();
        let action = log_release(context, account, holder.as_ref());
        self.refresh_pool_adverts(context);
        Ok(action)
    }

    /// Describes what still uses the account of `lease`, or returns `None` if it is idle.
    fn describe_lease_use(
        &self,
        context: &LeaderContext<'_>,
        lease: &AccountLease,
        run_counts: &BTreeMap<UserName, usize>,
    ) -> Option<String> {
        let account = &lease.id.account;
        let cutoff = context.now.wall - context.get_policy().execution.keep_leftovers;
        if let Some(run_count) = run_counts.get(account) {
            Some(format!("jobs at this site: {run_count}"))
        } else if self.claimed_accounts.contains_account(account) {
            Some("a job is being claimed".into())
        } else {
            let (attempt, _) = lease.undelivered.iter().find(|(_, time)| **time > cutoff)?;
            Some(format!("job {} has undelivered output", attempt.job))
        }
    }

    /// Has another node clean `account` for each removed node, since its home may be shared.
    fn replace_removed_nodes(&self, context: &mut LeaderContext<'_>, account: &UserName) {
        let Some(lease) = context.state.account_leases.by_account.get(account) else { return };
        let nodes = &context.state.nodes;
        let removed_nodes: Vec<_> =
            lease.nodes.iter().filter(|name| !nodes.contains_key(*name)).cloned().collect();
        for removed in removed_nodes {
            let mut nodes = context.state.nodes.iter();
            let Some((substitute, _)) =
                nodes.find(|(name, node)| node.can_run_any_user() && self.can_clean_accounts(name))
            else {
                return;
            };
            let command =
                AccountLeaseCommand::ReplaceNode { removed, substitute: substitute.clone() };
            log_lease_command(context, account, command);
        }
    }

    fn can_clean_accounts(&self, node: &NodeName) -> bool {
        self.get_node_version(node) >= Some(Version::POOL_ACCOUNTS)
    }

    /// Requests the outstanding cleanups of the released `account`, or frees it if there is none.
    /// Returns whether it was freed.
    fn advance_cleanup(&mut self, context: &mut LeaderContext<'_>, account: &UserName) -> bool {
        let Some(lease) = context.state.account_leases.by_account.get(account) else {
            return false;
        };
        if lease.nodes.is_empty() {
            log_lease_command(context, account, AccountLeaseCommand::Remove);
            context.log_server_audit_entry(format!("return {account} to its pool, clean"));
            self.cleanup_failures.retain(|(failed_account, _), _| failed_account != account);
            return true;
        }
        if !context.get_policy().is_pool_account(account) {
            return false;
        }
        let (id, mut hosts, mut due_nodes) = (lease.id.clone(), BTreeSet::new(), Vec::new());
        for name in lease.nodes.iter().filter(|name| self.can_clean_accounts(name)) {
            let failure = self.cleanup_failures.get(&(account.clone(), name.clone()));
            // Agents on one host clean in sequence, since each kills every process of the account.
            if failure.is_none_or(|failure| failure.retry_at <= context.now.monotonic)
                && let Some(node) = context.state.nodes.get(name)
                && hosts.insert(&node.hardware.host)
            {
                due_nodes.push(name.clone());
            }
        }
        for node in due_nodes {
            context.send_to_agent(&node, ServerToAgentMessage::CleanAccount(id.clone()));
        }
        false
    }

    pub(super) fn handle_cleanup_result(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        id: &AccountLeaseId,
        error: Option<String>,
    ) {
        let lease = context.state.account_leases.by_account.get(&id.account);
        let Some(lease) = lease
            .filter(|lease| lease.id == *id && lease.is_released && lease.nodes.contains(node))
        else {
            return;
        };
        let (key, is_last_node) = ((id.account.clone(), node.clone()), lease.nodes.len() == 1);
        if let Some(cause) = error {
            let cause = escape_controls(&String::from_iter(cause.chars().take(MAX_CAUSE_CHARS)));
            let retry_at = context.now.monotonic + context.intervals.keepalive;
            self.cleanup_failures.insert(key, CleanupFailure { cause, retry_at });
            return;
        }
        self.cleanup_failures.remove(&key);
        log_lease_command(context, &id.account, AccountLeaseCommand::Cleaned(node.clone()));
        if is_last_node {
            context.set_timer_if_earlier(Timer::AccountLeases, DurationMs::ZERO);
        }
    }

    pub fn list_account_leases(&self, context: &LeaderContext<'_>) -> Vec<AccountLeaseView> {
        let run_counts = count_runs_by_account(context);
        let build_view = |lease: &AccountLease| AccountLeaseView {
            account: lease.id.account.clone(),
            holder: lease.holder.clone(),
            leased_at: lease.leased_at,
            is_released: lease.is_released,
            nodes: lease.nodes.iter().cloned().collect(),
            comment: self
                .describe_lease_use(context, lease, &run_counts)
                .unwrap_or_else(|| self.describe_cleanup(context, lease)),
        };
        context.state.account_leases.by_account.values().map(build_view).collect()
    }

    fn describe_cleanup(&self, context: &LeaderContext<'_>, lease: &AccountLease) -> String {
        let account = &lease.id.account;
        if !context.get_policy().is_pool_account(account) {
            return "the account is in no pool, and is cleaned once a pool lists it".into();
        }
        let describe_node = |node: &NodeName| {
            if !self.is_node_registered(node) {
                format!("node {node} is unreachable")
            } else if !self.can_clean_accounts(node) {
                format!("node {node} has yet to be upgraded")
            } else if let Some(failure) =
                self.cleanup_failures.get(&(account.clone(), node.clone()))
            {
                format!("the cleanup failed on node {node}: {}", failure.cause)
            } else {
                format!("node {node} has yet to confirm the cleanup")
            }
        };
        Vec::from_iter(lease.nodes.iter().take(MAX_DESCRIBED_NODES).map(describe_node)).join("; ")
    }
}

/// Logs the end of the lease of `account` to `holder`. Returns the action for the audit log.
fn log_release(
    context: &mut LeaderContext<'_>,
    account: &UserName,
    holder: Option<&UserId>,
) -> String {
    log_lease_command(context, account, AccountLeaseCommand::Release);
    let suffix = holder.map(|holder| format!(" to {holder}")).unwrap_or_default();
    format!("end the lease of {account}{suffix}")
}

/// Returns the number of runs of each leased account that has any.
fn count_runs_by_account(context: &LeaderContext<'_>) -> BTreeMap<UserName, usize> {
    let mut run_counts = BTreeMap::new();
    for account in context.state.runs.values().map(|run| &run.assignment.account) {
        if context.state.account_leases.by_account.contains_key(account) {
            *run_counts.entry(account.clone()).or_default() += 1;
        }
    }
    run_counts
}

/// Records that `node` has delivered the retained output of `attempt`.
pub(super) fn record_output_delivery(
    context: &mut LeaderContext<'_>,
    node: &NodeName,
    attempt: &AttemptId,
) {
    let mut leases = context.state.account_leases.by_account.values();
    let lease =
        leases.find(|lease| lease.undelivered.contains_key(attempt) && lease.nodes.contains(node));
    if let Some(account) = lease.map(|lease| lease.id.account.clone()) {
        log_lease_command(context, &account, AccountLeaseCommand::Delivered(attempt.clone()));
    }
}
