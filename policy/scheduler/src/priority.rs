//! Orders local jobs and adverts in one priority queue, using the policy's formula or the site's
//! plugin.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hansa_model::policy::{PriorityRule, RemoteJobRank, SortOrder};
use hansa_model::{DurationMs, EquivalenceClass, TimestampMs};

use crate::pending::PendingJob;
use crate::request::CPU_INDEX;
use crate::runtime_estimator::to_clamped_seconds;
use crate::{DecayedUsage, PluginError, PluginJob, Scheduler};

const MILLISECONDS_PER_DAY: f64 = 86_400_000.0;
/// Pending jobs per CPU above which a user's backlog lowers their priority.
const BACKLOG_PENALTY_THRESHOLD: f64 = 10.0;
/// Maximum fairshare excess at which an owner's starving jobs still get precedence.
const MAX_STARVING_SHARE_EXCESS: f64 = 0.02;

/// The priority terms that depend on the equivalence class.
#[derive(Clone, Copy, Debug)]
pub struct ClassPriority {
    tier: u32,
    static_terms: f64,
    /// Logarithm of the estimated runtime in seconds, cached for `estimator_version` of the owner's
    /// statistics.
    ln_runtime: f64,
    estimator_version: Option<u64>,
}

/// The priority terms that depend on the owner.
#[derive(Clone, Copy, Debug, Default)]
pub struct UserPriority {
    /// The scheduler's `queue_generation` for which this `UserPriority` was computed.
    queue_generation: u64,
    terms: f64,
    /// The highest `-p` among the owner's pending jobs, at least zero.
    top_priority: i16,
    pending_job_count: f64,
}

/// A job's entry in the priority queue. The smallest entry is processed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RankedJob {
    tier: u32,
    score: i64,
    pub pending_job: PendingJob,
    pub class_key: usize,
    /// The queue's `revision` when `score` was computed.
    revision: u32,
}

/// The pending classes, ordered by the priority of their next jobs.
#[derive(Debug)]
pub struct PriorityQueue {
    pub now: TimestampMs,
    ranked_jobs: BinaryHeap<Reverse<RankedJob>>,
    /// A counter that is incremented on each event that may lower a priority. Priorities never rise
    /// within a cycle, so they are recomputed lazily.
    revision: u32,
    /// Whether starving jobs have precedence. They keep precedence until one gets a reservation;
    /// the remaining starving jobs then backfill by priority.
    is_starvation_boost_enabled: bool,
    pub is_plugin_active: bool,
}

impl PriorityQueue {
    pub fn iter_remaining(&self) -> impl Iterator<Item = RankedJob> {
        self.ranked_jobs.iter().map(|ranked_job| ranked_job.0)
    }

    pub fn retain(&mut self, mut should_keep_class: impl FnMut(usize) -> bool) {
        self.ranked_jobs.retain(|ranked_job| should_keep_class(ranked_job.0.class_key));
    }

    /// Disables the precedence of starving jobs, once no reservation slot remains for them.
    pub fn disable_starvation_boost(&mut self) {
        let is_boosted = |ranked_job: &Reverse<RankedJob>| ranked_job.0.tier.is_multiple_of(2);
        if std::mem::take(&mut self.is_starvation_boost_enabled)
            && self.ranked_jobs.iter().any(is_boosted)
        {
            self.revision += 1;
        }
    }
}

impl Scheduler {
    pub(crate) fn compute_class_priority(&self, class: &EquivalenceClass) -> ClassPriority {
        let (config, request) = (&self.get_policy().scheduling, &class.request);
        let rule_index =
            config.first.iter().position(|rule| self.matches_priority_rule(rule, class));
        let is_ranked_last = self.is_remote_job(class) && config.guests.rank == RemoteJobRank::Last;
        let queue_priority =
            self.get_policy().queues.get(&class.queue).map_or(0, |queue| queue.priority);
        let cpus = request.count_cpus().max(1) as f64;
        let static_terms = config.weights.queue * f64::from(queue_priority)
            - config.weights.walltime * to_clamped_seconds(request.walltime).ln()
            - config.weights.width * cpus.ln();
        // Jobs that may preempt rank first; otherwise a cycle could start jobs that they then
        // preempt.
        let preempting_queues =
            self.get_policy().queues.values().filter(|queue| queue.preempt.is_some());
        let tier_index = match self.get_preempt_rule(class) {
            Some(_) => preempting_queues.filter(|other| other.priority > queue_priority).count(),
            None => {
                preempting_queues.count()
                    + rule_index.unwrap_or(config.first.len() + usize::from(is_ranked_last))
            }
        };
        // Tiers are odd, which leaves an even tier before each for its starving jobs.
        let tier = 2 * tier_index as u32 + 1;
        ClassPriority { tier, static_terms, ln_runtime: 0.0, estimator_version: None }
    }

    fn matches_priority_rule(&self, rule: &PriorityRule, class: &EquivalenceClass) -> bool {
        fn is_empty_or_contains<T: PartialEq>(list: &[T], value: Option<&T>) -> bool {
            list.is_empty() || value.is_some_and(|value| list.contains(value))
        }
        let groups = self.share_tree.list_groups(&class.owner, Some(class));
        let subject = self.share_tree.build_acl_subject(&class.owner, &groups);
        let chunks = class.request.chunks.iter().map(|chunk| &chunk.resources);
        let requested = chunks.chain([&class.request.job_wide]);
        rule.users.as_ref().is_none_or(|users| users.allows_subject(subject))
            && (rule.groups.is_empty() || groups.iter().any(|group| rule.groups.contains(group)))
            && is_empty_or_contains(&rule.projects, class.project.as_ref())
            && is_empty_or_contains(&rule.queues, Some(&class.queue))
            && rule.resources.iter().all(|(name, pattern)| {
                requested
                    .clone()
                    .filter_map(|requested| requested.get(name))
                    .any(|value| pattern.matches_name(value))
            })
    }

    pub(crate) fn build_priority_queue(
        &mut self,
        now: TimestampMs,
        decayed_usage: &DecayedUsage,
    ) -> PriorityQueue {
        let begin_result = self.plugin.as_mut().map_or(Ok(false), |plugin| plugin.begin_cycle(now));
        let ranked_jobs = BinaryHeap::new();
        let mut priority_queue = PriorityQueue {
            now,
            ranked_jobs,
            revision: 0,
            is_starvation_boost_enabled: true,
            is_plugin_active: false,
        };
        match begin_result {
            Ok(is_plugin_active) => priority_queue.is_plugin_active = is_plugin_active,
            Err(error) => self.plugin_error = Some(error),
        }
        if priority_queue.is_plugin_active
            || self.get_policy().scheduling.order == SortOrder::Priority
        {
            self.update_user_priorities(now, decayed_usage);
        }
        let was_plugin_active = priority_queue.is_plugin_active;
        let mut ranked_jobs = Vec::with_capacity(self.pending_classes.len());
        for class_key in self.pending_classes.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let first = self.pending_classes[class_key].pending_jobs.first();
            ranked_jobs.extend(first.map(|pending_job| {
                Reverse(self.rank_job(&mut priority_queue, class_key, pending_job))
            }));
        }
        priority_queue.ranked_jobs = ranked_jobs.into();
        if was_plugin_active && !priority_queue.is_plugin_active {
            self.rebuild_priority_queue(&mut priority_queue);
        }
        priority_queue
    }

    /// Recomputes all priorities after a plugin failure, so that none of the plugin's values
    /// remain.
    fn rebuild_priority_queue(&mut self, priority_queue: &mut PriorityQueue) {
        let ranked_jobs = std::mem::take(&mut priority_queue.ranked_jobs).into_iter();
        let ranked_jobs = ranked_jobs.map(|Reverse(ranked_job)| {
            Reverse(self.rank_job(priority_queue, ranked_job.class_key, ranked_job.pending_job))
        });
        priority_queue.ranked_jobs = ranked_jobs.collect();
    }

    fn update_user_priorities(&mut self, now: TimestampMs, decayed_usage: &DecayedUsage) {
        self.queue_generation += 1;
        self.user_priorities.resize(self.share_tree.users.len(), UserPriority::default());
        self.share_tree.begin_cycle(decayed_usage, now);
        let has_shares = self.node_table.policy.fairshare.has_shares();
        for (_, pending_class) in &self.pending_classes {
            let user = pending_class.compiled.share_indexes.user;
            if self.user_priorities[user].queue_generation != self.queue_generation {
                self.share_tree.refresh_user_usage(user, decayed_usage, now);
                let terms = self.compute_user_terms(user, now);
                self.user_priorities[user] = UserPriority {
                    queue_generation: self.queue_generation,
                    terms,
                    ..UserPriority::default()
                };
            }
            let user_priority = &mut self.user_priorities[user];
            user_priority.top_priority =
                user_priority.top_priority.max(pending_class.mapped_class.class.priority);
            user_priority.pending_job_count += pending_class.pending_jobs.count() as f64;
            // Users without an eligible job do not take part in the fairshare comparison.
            if has_shares && self.check_eligibility(pending_class, now).is_ok() {
                self.share_tree.update_min_usage_ratio(pending_class.compiled.share_indexes, now);
            }
        }
    }

    fn compute_user_terms(&self, user: usize, now: TimestampMs) -> f64 {
        let weights = &self.get_policy().scheduling.weights;
        let allocated_fraction = self.share_tree.users[user].running_cpus as f64
            / self.node_table.total_capacity[CPU_INDEX].max(1) as f64;
        -weights.occupancy * (10.0 * allocated_fraction).ln_1p()
            - weights.usage * (10.0 * self.share_tree.get_usage_fraction(user, now)).ln_1p()
    }

    /// Returns the job's priority by the formula, and its owner's fairshare excess.
    fn compute_priority(
        &mut self,
        key: usize,
        wait_time: DurationMs,
        now: TimestampMs,
    ) -> (f64, f64) {
        let (policy, pending_class) = (&self.node_table.policy, &mut self.pending_classes[key]);
        let (weights, class) = (&policy.scheduling.weights, &pending_class.mapped_class.class);
        let (share_indexes, class_priority) =
            (pending_class.compiled.share_indexes, &mut pending_class.compiled.class_priority);
        let version = Some(self.runtime_estimator.get_version(share_indexes.user));
        if class_priority.estimator_version != version {
            (class_priority.ln_runtime, class_priority.estimator_version) = (
                self.runtime_estimator.estimate_runtime(share_indexes.user, &class.request).ln(),
                version,
            );
        }
        let wait_days = wait_time.0 as f64 / MILLISECONDS_PER_DAY;
        if policy.scheduling.order == SortOrder::Arrival {
            return (wait_days, 0.0);
        }
        let user_priority = &self.user_priorities[share_indexes.user];
        let relative_priority =
            (f64::from(class.priority) - f64::from(user_priority.top_priority)) / 1024.0;
        let has_shares = policy.fairshare.has_shares();
        let excess =
            if has_shares { self.share_tree.compute_share_excess(share_indexes, now) } else { 0.0 };
        let dynamic_terms =
            weights.wait * wait_days + weights.job * relative_priority - weights.shares * excess;
        let pending_jobs_per_cpu = user_priority.pending_job_count
            / self.node_table.total_capacity[CPU_INDEX].max(1) as f64;
        let backlog_penalty = if pending_jobs_per_cpu > BACKLOG_PENALTY_THRESHOLD {
            (pending_jobs_per_cpu / BACKLOG_PENALTY_THRESHOLD).ln()
        } else {
            0.0
        };
        let user_terms = user_priority.terms
            - weights.runtime * class_priority.ln_runtime
            - weights.backlog * backlog_penalty;
        (class_priority.static_terms + user_terms + dynamic_terms, excess)
    }

    fn rank_job(
        &mut self,
        priority_queue: &mut PriorityQueue,
        class_key: usize,
        pending_job: PendingJob,
    ) -> RankedJob {
        let tier = self.pending_classes[class_key].compiled.class_priority.tier;
        let by_arrival =
            RankedJob { tier, score: 0, pending_job, class_key, revision: priority_queue.revision };
        let config = &self.node_table.policy.scheduling;
        let (order, starving_after) = (config.order, config.starving_after);
        if order == SortOrder::Arrival && !priority_queue.is_plugin_active {
            return by_arrival;
        }
        let wait_time = priority_queue.now.duration_since(pending_job.queued_at);
        let (priority, excess) = self.compute_priority(class_key, wait_time, priority_queue.now);
        let plugin_priority =
            self.call_plugin(priority_queue, class_key, pending_job, priority, |plugin, _, job| {
                plugin.compute_priority(job)
            });
        let is_starving = wait_time >= starving_after && excess < MAX_STARVING_SHARE_EXCESS;
        match plugin_priority.flatten() {
            Some(plugin_priority) => {
                RankedJob { score: to_sort_key(plugin_priority), ..by_arrival }
            }
            None if is_starving && priority_queue.is_starvation_boost_enabled => {
                RankedJob { tier: tier - 1, ..by_arrival }
            }
            None => RankedJob { score: to_sort_key(priority), ..by_arrival },
        }
    }

    /// Runs `call` on the plugin, if it is active. A failure disables the plugin for the rest of
    /// the cycle.
    fn call_plugin<T>(
        &mut self,
        priority_queue: &mut PriorityQueue,
        class_key: usize,
        pending_job: PendingJob,
        priority: f64,
        call: impl FnOnce(&mut dyn crate::SchedulerPlugin, &Self, &PluginJob) -> Result<T, PluginError>,
    ) -> Option<T> {
        let mut plugin = self.plugin.take_if(|_| priority_queue.is_plugin_active)?;
        let pending_class = &self.pending_classes[class_key];
        let (class, user) =
            (&pending_class.mapped_class.class, pending_class.compiled.share_indexes.user);
        let job = PluginJob {
            class,
            account: &pending_class.mapped_class.account,
            is_remote: self.is_remote_job(class),
            wait_time: priority_queue.now.duration_since(pending_job.queued_at),
            pending_count: pending_class.pending_jobs.count(),
            priority,
            expected_runtime: DurationMs(
                (pending_class.compiled.class_priority.ln_runtime.exp() * 1000.0) as u64,
            ),
            running_jobs: self.share_tree.users[user].running_jobs,
            running_cpus: self.share_tree.users[user].running_cpus,
            usage_hours: self.share_tree.get_user_usage(user, priority_queue.now) / 3_600_000.0,
        };
        let result = call(&mut *plugin, self, &job);
        self.plugin = Some(plugin);
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                (self.plugin_error, priority_queue.is_plugin_active) = (Some(error), false);
                None
            }
        }
    }

    /// Runs `call` on the plugin for `ranked_job`, and rebuilds the priority queue if the plugin
    /// fails.
    pub(crate) fn call_plugin_for_job<T>(
        &mut self,
        priority_queue: &mut PriorityQueue,
        ranked_job: RankedJob,
        call: impl FnOnce(&mut dyn crate::SchedulerPlugin, &Self, &PluginJob) -> Result<T, PluginError>,
    ) -> Option<T> {
        if !priority_queue.is_plugin_active {
            return None;
        }
        let (priority, _) = self.compute_priority(
            ranked_job.class_key,
            priority_queue.now.duration_since(ranked_job.pending_job.queued_at),
            priority_queue.now,
        );
        let result = self.call_plugin(
            priority_queue,
            ranked_job.class_key,
            ranked_job.pending_job,
            priority,
            call,
        );
        if result.is_none() {
            self.rebuild_priority_queue(priority_queue);
        }
        result
    }

    pub(crate) fn pop_ranked_job(
        &mut self,
        priority_queue: &mut PriorityQueue,
    ) -> Option<RankedJob> {
        loop {
            let Reverse(ranked_job) = priority_queue.ranked_jobs.pop()?;
            if ranked_job.revision == priority_queue.revision {
                return Some(ranked_job);
            }
            let was_plugin_active = priority_queue.is_plugin_active;
            let ranked_job =
                self.rank_job(priority_queue, ranked_job.class_key, ranked_job.pending_job);
            if was_plugin_active && !priority_queue.is_plugin_active {
                self.rebuild_priority_queue(priority_queue);
            }
            if priority_queue.ranked_jobs.peek().is_none_or(|next| ranked_job <= next.0) {
                return Some(ranked_job);
            }
            priority_queue.ranked_jobs.push(Reverse(ranked_job));
        }
    }

    /// Ranks `pending_job`, if it is set, and pushes it onto the priority queue.
    pub(crate) fn enqueue_job(
        &mut self,
        priority_queue: &mut PriorityQueue,
        class_key: usize,
        pending_job: Option<PendingJob>,
    ) {
        if let Some(pending_job) = pending_job {
            let was_plugin_active = priority_queue.is_plugin_active;
            let ranked_job = self.rank_job(priority_queue, class_key, pending_job);
            priority_queue.ranked_jobs.push(Reverse(ranked_job));
            if was_plugin_active && !priority_queue.is_plugin_active {
                self.rebuild_priority_queue(priority_queue);
            }
        }
    }

    /// Updates the owner's priority terms after a job of class `class_key` has started.
    pub(crate) fn record_job_start(
        &mut self,
        priority_queue: &mut PriorityQueue,
        class_key: usize,
    ) {
        if priority_queue.is_plugin_active
            || self.get_policy().scheduling.order == SortOrder::Priority
        {
            let user = self.pending_classes[class_key].compiled.share_indexes.user;
            self.user_priorities[user].terms = self.compute_user_terms(user, priority_queue.now);
            priority_queue.revision += 1;
        }
    }
}

/// Maps `priority` to an integer sort key that decreases as the priority increases. NaN sorts last.
fn to_sort_key(priority: f64) -> i64 {
    let bits = if priority.is_nan() { f64::INFINITY } else { 0.0 - priority }.to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}
