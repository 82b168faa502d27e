//! Selects the pool account of a remote user, and leases it when a claim is filled.
//!
//! An open claim holds its account only in the leader's memory, like the claim itself. The lease is
//! logged with the first launch, so it costs no extra sync and an unfilled claim needs no cleanup.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{ClaimId, UserId, UserName, Version};
use hansa_scheduler::MappedClass;

use super::Executor;
use super::launch_failures::LaunchFailureTracker;
use crate::context::{LeaderContext, Timer};
use crate::record::SiteCommand;
use crate::state::AccountLeaseCommand;

/// The pool accounts of the open claims, each with its remote user and those claims.
#[derive(Default)]
pub(super) struct ClaimedAccounts(BTreeMap<UserName, (UserId, BTreeSet<ClaimId>)>);

/// The reason that a remote user cannot be given a pool account now.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PoolAccountError {
    #[error(
        "the job waits for a pool account: all {account_count} are leased to other users or await cleanup"
    )]
    Exhausted { account_count: usize },
    #[error(
        "the job waits for a pool account: the site was restored, and its nodes have yet to report"
    )]
    Restored,
    #[error("the job waits for a pool account: the site's replicas have yet to be upgraded")]
    SiteVersion,
}

impl ClaimedAccounts {
    pub fn contains_account(&self, account: &UserName) -> bool {
        self.0.contains_key(account)
    }

    /// If the owner of `mapped_class` maps to a pool, sets its account to the one that the owner
    /// holds, or else to a free one.
    pub fn select_account(
        &self,
        context: &LeaderContext<'_>,
        launch_failures: &LaunchFailureTracker,
        mapped_class: &mut MappedClass,
    ) -> Result<(), PoolAccountError> {
        let (owner, leases) = (&mapped_class.class.owner, &context.state.account_leases);
        let Some(pool) = context.get_policy().find_account_pool(owner) else { return Ok(()) };
        if context.state.version < Version::POOL_ACCOUNTS {
            return Err(PoolAccountError::SiteVersion);
        }
        if leases.is_incomplete {
            return Err(PoolAccountError::Restored);
        }
        let accounts = pool.accounts();
        let leased = leases
            .by_account
            .iter()
            .filter(|(_, lease)| !lease.is_released && lease.holder.as_ref() == Some(owner))
            .map(|(account, _)| account);
        let claimed = (self.0.iter())
            .filter(|(account, (user, _))| {
                user == owner && !leases.by_account.contains_key(*account)
            })
            .map(|(account, _)| account);
        let mut free_accounts = accounts.iter().filter(|account| {
            !leases.by_account.contains_key(*account) && !self.contains_account(account)
        });
        // An account that is locked or missing on a node must not block the rest of its pool.
        let is_usable = |account: &&UserName| launch_failures.find_cause(account).is_none();
        let account = (leased.chain(claimed).find(|account| accounts.contains(*account)))
            .or_else(|| free_accounts.clone().find(is_usable))
            .or_else(|| free_accounts.next())
            .ok_or(PoolAccountError::Exhausted { account_count: accounts.len() })?;
        mapped_class.account = account.clone();
        Ok(())
    }
}

impl Executor {
    /// Calls [`ClaimedAccounts::select_account`].
    pub fn select_pool_account(
        &self,
        context: &LeaderContext<'_>,
        mapped_class: &mut MappedClass,
    ) -> Result<(), PoolAccountError> {
        self.claimed_accounts.select_account(context, &self.launch_failures, mapped_class)
    }

    /// Holds the account of `mapped_class` while claim `id` is open, if it is a pool account.
    pub(super) fn hold_pool_account(
        &mut self,
        context: &mut LeaderContext<'_>,
        id: ClaimId,
        MappedClass { class, account, .. }: &MappedClass,
    ) {
        if !context.get_policy().is_pool_account(account) {
            return;
        }
        let entry = self.claimed_accounts.0.entry(account.clone());
        let (_, claims) = entry.or_insert_with(|| (class.owner.clone(), BTreeSet::new()));
        claims.insert(id);
        if claims.len() == 1 && !context.state.account_leases.by_account.contains_key(account) {
            self.refresh_pool_adverts(context);
        }
    }

    /// Ends the hold of the closed claim `id` on `account`.
    pub(super) fn release_pool_account_hold(
        &mut self,
        context: &mut LeaderContext<'_>,
        id: ClaimId,
        account: &UserName,
    ) {
        let Some((_, claims)) = self.claimed_accounts.0.get_mut(account) else { return };
        claims.remove(&id);
        if claims.is_empty() {
            self.claimed_accounts.0.remove(account);
            if !context.state.account_leases.by_account.contains_key(account) {
                self.refresh_pool_adverts(context);
            }
        }
    }

    /// Leases the account of `mapped_class` to its owner, if it is a pool account without a lease.
    pub(super) fn acquire_account_lease(
        &mut self,
        context: &mut LeaderContext<'_>,
        MappedClass { class, account, .. }: &MappedClass,
    ) {
        if !context.get_policy().is_pool_account(account)
            || context.state.account_leases.by_account.contains_key(account)
        {
            return;
        }
        log_lease_command(context, account, AccountLeaseCommand::Acquire(class.owner.clone()));
        context.log_server_audit_entry(format!("lease {account} to {}", class.owner));
        context.set_timer_if_earlier(Timer::AccountLeases, context.intervals.resend);
        self.refresh_pool_adverts(context);
    }
}

pub(super) fn log_lease_command(
    context: &mut LeaderContext<'_>,
    account: &UserName,
    command: AccountLeaseCommand,
) {
    context.log_site_command(SiteCommand::AccountLease(account.clone(), command));
}
