//! The currently grantable jobs, in one queue per equivalence class.
//!
//! The local scheduler and the adverts are both derived from these queues, so they are consistent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_model::{
    ClassId, EquivalenceClass, JobNumber, QueueName, SiteName, TimestampMs, UserName,
};
use hansa_protocol::StartEstimates;
use hansa_scheduler::MappedClass;

use super::{GridView, Origin};
use crate::context::{LeaderContext, WallClockTimer};
use crate::state::list_group_members;

pub(crate) struct GrantableJobs {
    pub mapped_class: MappedClass,
    /// The number of grantable attempts of each job.
    pub jobs: BTreeMap<JobNumber, u64>,
    pub total: u64,
    pub is_advertised: bool,
    pub start_estimates: StartEstimates,
    /// The queue members that decline the class, each with its reason.
    pub declined: BTreeMap<SiteName, String>,
}

impl GrantableJobs {
    fn new(id: ClassId, class: &Arc<EquivalenceClass>) -> Self {
        Self {
            mapped_class: MappedClass {
                id,
                class: class.clone(),
                account: class.owner.name.clone(),
            },
            jobs: BTreeMap::new(),
            total: 0,
            is_advertised: false,
            start_estimates: StartEstimates::default(),
            declined: BTreeMap::new(),
        }
    }
}

fn update_set_membership(set: &mut BTreeSet<JobNumber>, number: JobNumber, is_member: bool) {
    _ = if is_member { set.insert(number) } else { set.remove(&number) };
}

impl Origin {
    /// Updates the grantable count of job `number` in its class queue.
    pub(super) fn update_pending_count(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        number: JobNumber,
    ) {
        let view = context.state.find_job(number);
        self.job_counts.update_job(
            number,
            view.map(|view| (&**view.class, view.get_state(None, context.now.wall))),
        );
        let is_failing = view.is_some_and(|view| view.is_failing(context.now.wall));
        let count = view.map_or(0, |view| view.count_grantable(context.now.wall));
        let is_blocked = count > 0 && self.is_file_agent_missing(context, grid, number);
        update_set_membership(&mut self.failing_jobs, number, is_failing);
        update_set_membership(&mut self.file_agents.blocked_jobs, number, is_blocked);
        let Some(view) = context.state.find_job(number) else { return };
        let (id, submitted, count) =
            (view.job.class_id, view.job.submitted, if is_blocked { 0 } else { count });
        let start = view.get_earliest_start().filter(|&start| start > context.now.wall);
        let retry = view.job.tasks.as_ref().and_then(|tasks| tasks.get_next_retry());
        if count > 0 {
            self.class_queues.entry(id).or_insert_with(|| GrantableJobs::new(id, view.class));
        }
        self.set_grantable_count(context, id, number, submitted, count);
        if let Some(start) = start {
            context.set_wall_clock_timer(WallClockTimer::JobStart(number), start);
        }
        if let Some(retry) = retry {
            context.set_wall_clock_timer(WallClockTimer::TaskRetry(number), retry);
        }
    }

    pub(super) fn dequeue_job(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        number: JobNumber,
        class_id: ClassId,
    ) {
        self.set_grantable_count(context, class_id, number, TimestampMs::default(), 0);
        context.wall_clock_timers.cancel_timer(WallClockTimer::JobStart(number));
        // The job may have been altered to another class and back.
        self.update_pending_count(context, grid, number);
    }

    fn set_grantable_count(
        &mut self,
        context: &mut LeaderContext<'_>,
        id: ClassId,
        number: JobNumber,
        submitted: TimestampMs,
        count: u64,
    ) {
        let Some(class_queue) = self.class_queues.get_mut(&id) else { return };
        let previous_count = if count > 0 {
            class_queue.jobs.insert(number, count)
        } else {
            class_queue.jobs.remove(&number)
        };
        if previous_count.is_none() && count == 0 {
            return;
        }
        let is_new = class_queue.total == 0;
        if Some(count) < previous_count {
            class_queue.start_estimates.reset_postponements();
        }
        class_queue.total = class_queue.total + count - previous_count.unwrap_or(0);
        context.scheduler.set_pending_job(&class_queue.mapped_class, number, submitted, count);
        self.changed_classes.insert(id);
        if is_new {
            self.apply_grid_limit(context, id);
            self.select_reserving_sites(context, id);
        }
    }

    /// Updates the pending counts of a `runone` group when its member `number` starts or stops.
    pub(super) fn update_run_one_group(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        number: JobNumber,
    ) {
        let group_id = context.state.jobs.get(&number).and_then(|job| job.details().run_one_group);
        let run_one_members =
            group_id.map(|group_id| list_group_members(&context.state.run_one_members, group_id));
        for sibling in run_one_members.into_iter().flatten() {
            self.update_pending_count(context, grid, sibling);
        }
    }

    /// Returns how many more attempts of `class` the owner's grid-wide limit allows.
    pub fn get_remaining_grid_limit(
        &self,
        context: &LeaderContext<'_>,
        class: &EquivalenceClass,
    ) -> u64 {
        let Some(queue) = context.get_policy().queues.get(&class.queue) else { return u64::MAX };
        let limit = queue.grid_limit;
        if limit == Default::default() {
            return u64::MAX;
        }
        let user = (class.queue.clone(), class.owner.name.clone());
        let (jobs, cpus) = self.granted_totals.get(&user).copied().unwrap_or_default();
        let by_jobs = limit.jobs.map(|max_jobs| max_jobs.saturating_sub(jobs));
        let by_cpus = limit.ncpus.and_then(|max_cpus| {
            max_cpus.saturating_sub(cpus).checked_div(class.request.count_cpus())
        });
        by_jobs.into_iter().chain(by_cpus).min().unwrap_or(u64::MAX)
    }

    /// Returns how many more attempts of `class` may be granted to any site.
    pub(super) fn count_allowed_grants(
        &self,
        context: &LeaderContext<'_>,
        class: &EquivalenceClass,
    ) -> u64 {
        match self.owner_checks.find_disabled_cause(context, class) {
            Some(_) => 0,
            None => self.get_remaining_grid_limit(context, class),
        }
    }

    /// Returns how many more attempts of `class` may be granted to peers.
    pub(super) fn count_allowed_remote_grants(
        &self,
        context: &LeaderContext<'_>,
        class: &EquivalenceClass,
    ) -> u64 {
        match self.owner_checks.is_owner_checked(&class.owner.name) {
            true => self.count_allowed_grants(context, class),
            false => 0,
        }
    }

    /// Blocks class `id` in the local scheduler while none of its attempts may be granted.
    pub fn apply_grid_limit(&mut self, context: &mut LeaderContext<'_>, id: ClassId) {
        if let Some(class_queue) =
            self.class_queues.get(&id).filter(|class_queue| class_queue.total > 0)
        {
            let is_blocked =
                self.count_allowed_grants(context, &class_queue.mapped_class.class) == 0;
            context.scheduler.set_class_blocked(id, is_blocked);
            self.changed_classes.insert(id);
        }
    }

    /// Adds an attempt to its owner's grid-wide totals, or subtracts it if `is_granted` is false.
    pub(super) fn update_granted_totals(
        &mut self,
        context: &mut LeaderContext<'_>,
        class: &EquivalenceClass,
        is_granted: bool,
    ) {
        let user: (QueueName, UserName) = (class.queue.clone(), class.owner.name.clone());
        let (jobs, cpus) = self.granted_totals.entry(user.clone()).or_default();
        let adjust = if is_granted { u64::saturating_add } else { u64::saturating_sub };
        (*jobs, *cpus) = (adjust(*jobs, 1), adjust(*cpus, class.request.count_cpus()));
        if *jobs == 0 {
            self.granted_totals.remove(&user);
        }
        if self.get_remaining_grid_limit(context, class) < u64::MAX {
            let is_same_owner_and_queue = |class_queue: &&GrantableJobs| {
                class_queue.mapped_class.class.queue == class.queue
                    && class_queue.mapped_class.class.owner == class.owner
            };
            let owner_class_queues = self.class_queues.values().filter(is_same_owner_and_queue);
            let class_ids: Vec<ClassId> =
                owner_class_queues.map(|class_queue| class_queue.mapped_class.id).collect();
            for id in class_ids {
                self.apply_grid_limit(context, id);
            }
        }
    }
}
