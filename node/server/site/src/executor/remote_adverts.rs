//! Adverts from peers: which of them this site accepts, and under which local account.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_model::policy::QueueKind;
use hansa_model::{ClassId, EquivalenceClass, QueueName, SiteName, TimestampMs};
use hansa_protocol::{Advert, FeedDelta, FeedItem, FeedMessage};
use hansa_scheduler::{MappedClass, PendingReason};

use super::Executor;
use super::advert_quota::AdvertQuota;
use super::error::DeclineReason;
use crate::context::LeaderContext;
use crate::federation::{Federation, check_local_consent};

const MAX_ADVERTS_PER_PEER: usize = 100_000;

pub(super) struct RemoteAdvert {
    class: Arc<EquivalenceClass>,
    /// The class with its local account, or the reason this site declines it.
    mapped_class: Result<MappedClass, DeclineReason>,
    /// The reason that one job of `mapped_class` exceeds the lending limits. It depends on the
    /// nodes, and the scheduler enforces the limits itself.
    lending_error: Option<PendingReason>,
    count: u64,
    /// The submit times of the oldest and newest job, on the local clock.
    submitted: (TimestampMs, TimestampMs),
    may_reserve: bool,
    /// The number of open claims. A withdrawn advert is kept until they are closed.
    open_claim_count: u64,
}

impl RemoteAdvert {
    /// Recomputes `lending_error`, and returns whether it changed.
    fn update_lending_error(&mut self, context: &LeaderContext<'_>) -> bool {
        let mapped_class = self.mapped_class.as_ref().ok();
        let error = mapped_class
            .and_then(|mapped_class| context.scheduler.check_lending_limits(mapped_class).err());
        std::mem::replace(&mut self.lending_error, error) != self.lending_error
    }

    fn get_decline_cause(&self) -> Option<String> {
        match &self.mapped_class {
            Ok(_) => self.lending_error.as_ref().map(ToString::to_string),
            Err(cause) => Some(cause.to_string()),
        }
    }
}

/// The adverts of one connected origin, and the state of this site's claims on them.
#[derive(Default)]
pub(super) struct RemoteQueue {
    pub adverts: BTreeMap<ClassId, RemoteAdvert>,
    /// The start estimates last sent for the peer's blocked classes.
    pub start_estimates: Vec<(ClassId, TimestampMs)>,
    pub claim_timeout_count: u32,
    /// The number of consecutive unfilled claims.
    pub unfilled_claim_count: u32,
    /// The adverts that are temporarily hidden from the scheduler.
    paused_adverts: BTreeSet<ClassId>,
    quota: AdvertQuota,
}

impl Executor {
    pub fn apply_delta(
        &mut self,
        context: &mut LeaderContext<'_>,
        federation: &Federation,
        site: &SiteName,
        delta: FeedDelta,
    ) {
        if delta.is_reset {
            self.drop_peer_adverts(context, site);
        }
        let mut usage = Vec::new();
        for item in delta.items {
            match item {
                // A site may advertise only its own users' jobs.
                FeedItem::Advert(advert) if advert.class.owner.site == *site => {
                    self.handle_advert(context, federation, site, advert)
                }
                FeedItem::Advert(_) | FeedItem::ConsentedQueues(_) | FeedItem::LendingLimits(_) => {
                }
                FeedItem::Withdrawn(id) => {
                    self.update_remote_advert(context, site, id, |remote_advert| {
                        remote_advert.count = 0
                    })
                }
                FeedItem::Usage(user, amount) => usage.push((user, amount)),
            }
        }
        if !usage.is_empty() {
            context.scheduler.set_remote_usage(site, context.now.wall, usage);
        }
        self.admit_deferred_classes(context, site);
    }

    fn admit_deferred_classes(&mut self, context: &mut LeaderContext<'_>, site: &SiteName) {
        let limit = context.get_policy().get_peer_job_limit(site);
        while let Some(id) = self.get_remote_queue(site).quota.pop_admissible_class(limit) {
            self.update_remote_advert(context, site, id, |_| {});
        }
    }

    /// Whether the jobs of `class` are over their origin's `max_queued_jobs` limit.
    pub fn is_over_job_limit(&self, class: &EquivalenceClass) -> bool {
        let remote_queue = self.remote_queues.get(&class.owner.site);
        remote_queue.is_some_and(|queue| queue.quota.is_deferred(&class.compute_id()))
    }

    fn handle_advert(
        &mut self,
        context: &mut LeaderContext<'_>,
        federation: &Federation,
        site: &SiteName,
        advert: Advert,
    ) {
        let id = advert.class.compute_id();
        let known_adverts = &self.get_remote_queue(site).adverts;
        if !known_adverts.contains_key(&id) {
            if known_adverts.len() >= MAX_ADVERTS_PER_PEER {
                return;
            }
            let mapped_class = map_remote_class(context, federation, &advert.class);
            let submitted = (TimestampMs::NEVER, TimestampMs::NEVER);
            let mut remote_advert = RemoteAdvert {
                class: advert.class,
                mapped_class,
                lending_error: None,
                count: 0,
                submitted,
                may_reserve: false,
                open_claim_count: 0,
            };
            remote_advert.update_lending_error(context);
            if let Some(cause) = remote_advert.get_decline_cause() {
                context.send_to_site(site, FeedMessage::Declined(id, Some(cause)));
            }
            self.get_remote_queue(site).adverts.insert(id, remote_advert);
        }
        let submitted =
            (context.now.wall - advert.oldest_age, context.now.wall - advert.newest_age);
        let may_reserve = advert.reserving_sites.contains(&context.state.name);
        self.update_remote_advert(context, site, id, |remote_advert| {
            (remote_advert.count, remote_advert.submitted, remote_advert.may_reserve) =
                (advert.count, submitted, may_reserve);
        });
    }

    /// Applies `change` to an advert, and passes its unclaimed count to the scheduler.
    fn update_remote_advert(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        id: ClassId,
        change: impl FnOnce(&mut RemoteAdvert),
    ) {
        let Some(queue) = self.remote_queues.get_mut(site) else { return };
        let RemoteQueue { adverts, paused_adverts, quota, .. } = queue;
        let Some(remote_advert) = adverts.get_mut(&id) else { return };
        change(remote_advert);
        if let Ok(mapped_class) = &mut remote_advert.mapped_class {
            let selection =
                self.claimed_accounts.select_account(context, &self.launch_failures, mapped_class);
            let is_paused = selection.is_err()
                || paused_adverts.contains(&id)
                || self.stage_outs.is_throttled(&remote_advert.class);
            let (oldest, newest) = remote_advert.submitted;
            let limit = context.get_policy().get_peer_job_limit(site);
            // Jobs that exceed the lending limits must not displace the peer's other jobs.
            let offered_count =
                if remote_advert.lending_error.is_some() { 0 } else { remote_advert.count };
            let count = quota.admit_jobs(id, offered_count, oldest, limit);
            let unclaimed =
                if is_paused { 0 } else { count.saturating_sub(remote_advert.open_claim_count) };
            context.scheduler.set_advert(mapped_class, unclaimed, oldest, newest);
            if unclaimed > 0 {
                context.scheduler.set_can_reserve(id, remote_advert.may_reserve);
            }
        }
        if remote_advert.count == 0 && remote_advert.open_claim_count == 0 {
            adverts.remove(&id);
        }
    }

    /// Counts an opened or closed claim. An open claim accounts for one job of its first class.
    pub(super) fn count_claim(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        id: ClassId,
        is_open: bool,
    ) {
        self.update_remote_advert(context, site, id, |remote_advert| {
            remote_advert.open_claim_count = if is_open {
                remote_advert.open_claim_count + 1
            } else {
                remote_advert.open_claim_count.saturating_sub(1)
            };
        });
    }

    /// Returns the mapped class of an advert that this site accepts.
    pub(super) fn find_claimable_class(
        &self,
        site: &SiteName,
        id: &ClassId,
    ) -> Option<&MappedClass> {
        self.remote_queues.get(site)?.adverts.get(id)?.mapped_class.as_ref().ok()
    }

    fn list_advert_ids(&mut self, site: &SiteName) -> Vec<ClassId> {
        self.get_remote_queue(site).adverts.keys().copied().collect()
    }

    pub fn drop_peer_adverts(&mut self, context: &mut LeaderContext<'_>, site: &SiteName) {
        for id in self.list_advert_ids(site) {
            self.update_remote_advert(context, site, id, |remote_advert| remote_advert.count = 0);
        }
    }

    /// Passes every advert of `site` to the scheduler again.
    pub(super) fn refresh_peer_adverts(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
    ) {
        for id in self.list_advert_ids(site) {
            self.update_remote_advert(context, site, id, |_| {});
        }
    }

    /// Selects the account of every advert that maps to a pool again.
    pub(super) fn refresh_pool_adverts(&mut self, context: &mut LeaderContext<'_>) {
        let mut pool_adverts = Vec::new();
        for (id, advert) in self.remote_queues.values().flat_map(|queue| &queue.adverts) {
            if context.get_policy().find_account_pool(&advert.class.owner).is_some() {
                pool_adverts.push((advert.class.owner.site.clone(), *id));
            }
        }
        for (site, id) in pool_adverts {
            self.update_remote_advert(context, &site, id, |_| {});
        }
    }

    pub(super) fn pause_advert(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        id: ClassId,
    ) {
        self.get_remote_queue(site).paused_adverts.insert(id);
        self.update_remote_advert(context, site, id, |_| {});
    }

    pub(super) fn resume_peer_adverts(&mut self, context: &mut LeaderContext<'_>, site: &SiteName) {
        for id in std::mem::take(&mut self.get_remote_queue(site).paused_adverts) {
            self.update_remote_advert(context, site, id, |_| {});
        }
    }

    /// Re-evaluates the adverts of `site` after a policy or trust change.
    pub fn reevaluate_peer_adverts(
        &mut self,
        context: &mut LeaderContext<'_>,
        federation: &Federation,
        site: &SiteName,
    ) {
        self.close_origin_claims(context, site);
        self.get_remote_queue(site).quota = AdvertQuota::default();
        for id in self.list_advert_ids(site) {
            let Some(mut remote_advert) = self.get_remote_queue(site).adverts.remove(&id) else {
                continue;
            };
            if let Ok(previous) = &remote_advert.mapped_class {
                context.scheduler.set_advert(previous, 0, context.now.wall, context.now.wall);
            }
            remote_advert.mapped_class =
                map_remote_class(context, federation, &remote_advert.class);
            remote_advert.update_lending_error(context);
            context
                .send_to_site(site, FeedMessage::Declined(id, remote_advert.get_decline_cause()));
            self.get_remote_queue(site).adverts.insert(id, remote_advert);
            self.update_remote_advert(context, site, id, |_| {});
        }
    }

    /// Tells `site` which of its adverts have begun or ceased to exceed the lending limits.
    pub fn recheck_lending_limits(&mut self, context: &mut LeaderContext<'_>, site: &SiteName) {
        let mut has_changes = false;
        for (id, remote_advert) in &mut self.get_remote_queue(site).adverts {
            if remote_advert.update_lending_error(context) {
                let cause = remote_advert.get_decline_cause();
                context.send_to_site(site, FeedMessage::Declined(*id, cause));
                has_changes = true;
            }
        }
        if has_changes {
            self.refresh_peer_adverts(context, site);
            self.admit_deferred_classes(context, site);
        }
    }

    pub(super) fn get_remote_queue(&mut self, site: &SiteName) -> &mut RemoteQueue {
        self.remote_queues.entry(site.clone()).or_default()
    }

    pub fn remove_remote_queue(&mut self, site: &SiteName) {
        self.remote_queues.remove(site);
    }

    /// Returns the number of pending jobs that `site` advertises in `queue`.
    pub fn count_advertised_jobs(&self, site: &SiteName, queue: &QueueName) -> u64 {
        let Some(remote_queue) = self.remote_queues.get(site) else { return 0 };
        let adverts = remote_queue.adverts.values().filter(|advert| advert.class.queue == *queue);
        adverts.map(|advert| advert.count).fold(0, u64::saturating_add)
    }
}

/// Maps a remote `class` to a local account, or returns the reason this site declines it. The
/// account of a pool is provisional until `Executor::select_pool_account` sets it.
pub(crate) fn map_remote_class(
    context: &LeaderContext<'_>,
    federation: &Federation,
    class: &Arc<EquivalenceClass>,
) -> Result<MappedClass, DeclineReason> {
    let (owner, queue) = (&class.owner, &class.queue);
    if !federation.can_exchange_jobs(context, &owner.site) {
        return Err(DeclineReason::UntrustedSite { site: owner.site.clone() });
    }
    match context.get_queue_kind(queue) {
        QueueKind::Global => {}
        QueueKind::Draining => return Err(DeclineReason::DrainingQueue { queue: queue.clone() }),
        _ => return Err(DeclineReason::NotQueueMember { queue: queue.clone() }),
    }
    check_local_consent(context, context.get_policy(), &owner.site, queue)?;
    class.request.validate_request()?;
    let pool_account =
        || context.get_policy().find_account_pool(owner)?.accounts().first().cloned();
    let account = context.get_policy().map_remote_user(owner).or_else(pool_account);
    let account = account.ok_or_else(|| DeclineReason::UnmappedUser { owner: owner.clone() })?;
    context
        .get_policy()
        .check_file_access(&class.file_access)
        .map_err(DeclineReason::UnsharedFilesystem)?;
    let verifier = context.verifier.as_ref().map_err(|error| Box::new(error.clone()))?;
    verifier.check_remote_job(class).map_err(DeclineReason::RejectedByVerifier)?;
    context.scheduler.check_policy_allows(context.now.wall, class)?;
    Ok(MappedClass { id: class.compute_id(), class: class.clone(), account })
}
