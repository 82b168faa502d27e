//! One scheduling cycle over the pending jobs in priority order. A job starts if it fits without
//! delaying any backfill reservation. Otherwise it gets a reservation at its earliest start, up to
//! the policy's backfill depth.
//!
//! Jobs that may preempt are processed first, and a suspended job is processed after the jobs that
//! may preempt it. A job whose victims are being preempted gets a reservation at the current time,
//! so no other job takes the freed resources.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow::{self, Break, Continue};

use hansa_model::policy::{BackfillMode, PreemptMode};
use hansa_model::{ClassId, DurationMs, TimestampMs};

use crate::node::Partition;
use crate::node_table::sum_node_amounts;
use crate::pending::PendingClass;
use crate::planner::{BackfillReservation, PlanRequest, SearchWindow};
use crate::preemption_state::{ResumeReservation, SuspendedJob};
use crate::priority::{PriorityQueue, RankedJob};
use crate::profile::ProfileUpdate;
use crate::start_bounds::StartBoundCache;
use crate::{AllocationId, DecayedUsage, PendingReason, Scheduler, StartDecision};

/// Maximum backfill reservations per partition, regardless of policy. Further jobs can only
/// backfill.
const MAX_BACKFILL_RESERVATIONS: u32 = 10_000;
/// Maximum reservations beyond the backfill depth, for jobs that request one.
const MAX_REQUESTED_RESERVATIONS: u32 = 64;
/// Maximum start estimates for jobs that may not get a reservation.
const MAX_START_ESTIMATES: u32 = 16;
/// Maximum number of times that a start estimate is withdrawn and reissued while no job arrives or
/// ends.
const MAX_ESTIMATE_WITHDRAWALS: u8 = 4;
/// Maximum node searches per cycle for moving existing reservations earlier. Reservations beyond
/// this limit are unchanged.
const MAX_REPLAN_STEPS: usize = 200_000;
/// Maximum number of jobs that wait for their victims concurrently. Further jobs preempt only as
/// the waiting jobs start.
const MAX_PREEMPTING_JOBS: u32 = 64;
/// With at most `MAX_NODES_WITHOUT_CACHE` nodes, a search is as fast as a `StartBoundCache` lookup.
const MAX_NODES_WITHOUT_CACHE: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct CycleResult {
    pub starts: Vec<StartDecision>,
    /// The estimated start of each blocked class that has a backfill reservation, or would have a
    /// reservation if the class could reserve.
    pub start_estimates: Vec<(ClassId, TimestampMs)>,
    /// Allocations to preempt. They keep their resources until the caller updates their preemption
    /// state.
    pub preempted: Vec<(AllocationId, PreemptMode)>,
    /// Suspended jobs whose resources have been reallocated.
    pub resumed: Vec<AllocationId>,
}

/// A cycle's progress in one partition.
#[derive(Clone, Copy, Debug, Default)]
pub struct PartitionProgress {
    reservation_count: u32,
    estimate_count: u32,
    /// Whether a job is waiting for nodes, so that any later start is a backfill.
    pub is_blocked: bool,
}

pub struct CycleState {
    pub priority_queue: PriorityQueue,
    pub start_bounds: StartBoundCache,
    pub partitions: BTreeMap<Partition, PartitionProgress>,
    /// By class key: the previous cycle's reservations that are in the profiles and not yet
    /// processed.
    pub retained_reservations: BTreeMap<usize, VecDeque<BackfillReservation>>,
    /// By class key: the number of jobs that had a reservation in the previous cycle.
    pub previous_reservation_counts: BTreeMap<usize, usize>,
    pub alternatives: BTreeMap<usize, Vec<ClassId>>,
    /// Keys of the classes that had a start estimate in the previous cycle.
    pub estimated_classes: Vec<usize>,
    preempting_count: u32,
    suspended_jobs: Vec<SuspendedJob>,
    resume_reservations: Vec<ResumeReservation>,
    pub result: CycleResult,
}

impl Scheduler {
    pub fn run_cycle(&mut self, now: TimestampMs, decayed_usage: &DecayedUsage) -> CycleResult {
        self.advance_to_time(now);
        let mut cycle = CycleState {
            priority_queue: self.build_priority_queue(now, decayed_usage),
            start_bounds: StartBoundCache::new(self.node_table.has_account_restricted_nodes),
            partitions: BTreeMap::new(),
            retained_reservations: BTreeMap::new(),
            previous_reservation_counts: BTreeMap::new(),
            alternatives: BTreeMap::new(),
            estimated_classes: Vec::new(),
            preempting_count: 0,
            suspended_jobs: self.rank_suspended_jobs(now),
            resume_reservations: Vec::new(),
            result: CycleResult::default(),
        };
        self.has_pending_preemptor = false;
        let (preempting_reservations, other_reservations) = self
            .take_backfill_reservations(&mut cycle)
            .into_iter()
            .partition(|entry| self.pending_classes[entry.0].compiled.can_preempt);
        self.restore_backfill_reservations(&mut cycle, preempting_reservations);
        let next_job = self
            .process_ranked_jobs(&mut cycle, |pending_class| pending_class.compiled.can_preempt);

        self.resume_jobs_above_priority(&mut cycle, i64::MIN);
        if self.get_policy().scheduling.backfill != BackfillMode::None {
            // Preempting jobs have a separate backfill depth, so reset the count.
            for progress in cycle.partitions.values_mut() {
                progress.reservation_count = 0;
            }
        }
        self.restore_backfill_reservations(&mut cycle, other_reservations);
        if let Some(ranked_job) = next_job {
            self.enqueue_job(
                &mut cycle.priority_queue,
                ranked_job.class_key,
                Some(ranked_job.pending_job),
            );
        }
        self.process_ranked_jobs(&mut cycle, |_| true);

        while let Some(&class_key) = cycle.retained_reservations.keys().next() {
            self.drop_retained_reservations(&mut cycle, class_key);
        }
        self.withdraw_start_estimates(&cycle.estimated_classes);
        self.finish_cycle(now, cycle.resume_reservations);
        cycle.result
    }

    /// Processes jobs in priority order while their class satisfies `should_process`, and returns
    /// the first job that does not.
    fn process_ranked_jobs(
        &mut self,
        cycle: &mut CycleState,
        should_process: impl Fn(&PendingClass) -> bool,
    ) -> Option<RankedJob> {
        loop {
            let ranked_job = self.pop_ranked_job(&mut cycle.priority_queue)?;
            if !should_process(&self.pending_classes[ranked_job.class_key]) {
                return Some(ranked_job);
            }
            if !cycle.suspended_jobs.is_empty() {
                let queue = self
                    .get_policy()
                    .queues
                    .get(&self.pending_classes[ranked_job.class_key].mapped_class.class.queue);
                self.resume_jobs_above_priority(
                    cycle,
                    queue.map_or(0, |queue| queue.priority.into()),
                );
            }
            if self.start_or_reserve_job(cycle, ranked_job).is_break() {
                self.pending_classes[ranked_job.class_key].has_untried_jobs = true;
                self.drop_retained_reservations(cycle, ranked_job.class_key);
            }
        }
    }

    /// Tries to resume the suspended jobs that no queue with `priority` or lower may preempt.
    fn resume_jobs_above_priority(&mut self, cycle: &mut CycleState, priority: i64) {
        while let Some((_, id)) =
            cycle.suspended_jobs.pop_if(|suspended_job| suspended_job.0 > priority)
        {
            cycle.resume_reservations.extend(self.resume_or_reserve_job(
                id,
                cycle.priority_queue.now,
                &mut cycle.result,
            ));
        }
    }

    /// Returns the class's plan request, or the reason why its jobs cannot start regardless of free
    /// nodes.
    pub(crate) fn check_eligibility<'a>(
        &self,
        pending_class: &'a PendingClass,
        now: TimestampMs,
    ) -> Result<&'a PlanRequest, PendingReason> {
        let plan_request =
            pending_class.compiled.plan_request.as_ref().map_err(PendingReason::clone)?;
        match &pending_class.unschedulable {
            Some((generation, reason)) if *generation == self.node_table.generation => {
                Err(reason.clone())
            }
            _ if pending_class.is_blocked => Err(PendingReason::GridLimit),
            _ => {
                let limit_charges = &pending_class.compiled.limit_charges;
                self.limit_counters.check_limits(&self.node_table, now, limit_charges)?;
                self.node_table.check_lending_budget(plan_request)?;
                Ok(plan_request)
            }
        }
    }

    pub(crate) fn create_search_window(
        &self,
        class_key: usize,
        start: TimestampMs,
    ) -> Option<SearchWindow<'_>> {
        Some(SearchWindow::new(
            &self.node_table,
            self.pending_classes[class_key].compiled.plan_request.as_ref().ok()?,
            start,
        ))
    }

    pub(crate) fn update_backfill_reservation(
        &mut self,
        update: ProfileUpdate,
        class_key: usize,
        reservation: &BackfillReservation,
    ) {
        if let Ok(plan_request) = &self.pending_classes[class_key].compiled.plan_request {
            let node_amounts =
                sum_node_amounts(&plan_request.compiled_request, &reservation.chunk_placements);
            if let Some(peer) = &plan_request.limited_peer {
                let blocked = self.node_table.compute_blocked_amounts(&node_amounts);
                self.node_table.lending_counters.update_counters(update, peer, blocked);
            }
            self.node_table.update_reservation(
                update,
                plan_request.partition,
                &node_amounts,
                reservation.start,
                reservation.start + plan_request.duration,
            );
        }
    }

    /// Starts `ranked_job` or makes a backfill reservation for it. `Break` skips the remaining jobs
    /// of its class in this cycle.
    fn start_or_reserve_job(
        &mut self,
        cycle: &mut CycleState,
        ranked_job: RankedJob,
    ) -> ControlFlow<()> {
        let (now, class_key) = (cycle.priority_queue.now, ranked_job.class_key);
        // The job's own reservation must not count toward the lending limits that it is checked
        // against.
        let retained =
            cycle.retained_reservations.get_mut(&class_key).and_then(VecDeque::pop_front);
        if let Some(reservation) = &retained {
            self.update_backfill_reservation(ProfileUpdate::Remove, class_key, reservation);
        }
        let Ok(&PlanRequest { partition, duration, .. }) =
            self.check_eligibility(&self.pending_classes[class_key], now)
        else {
            retained.inspect(|retained| cycle.start_bounds.invalidate_from(retained.start));
            return Break(());
        };
        let progress = *cycle.partitions.entry(partition).or_default();
        if self.get_policy().scheduling.backfill == BackfillMode::None
            && progress.reservation_count > 0
        {
            return Break(());
        }

        let request_size = self.pending_classes[class_key]
            .compiled
            .request_size
            .clone()
            .filter(|_| self.node_table.nodes.len() > MAX_NODES_WITHOUT_CACHE);
        let cached_bound = request_size
            .as_ref()
            .map_or(now, |request_size| cycle.start_bounds.get_start_bound(request_size, now));
        // The cached bound was computed with the job's own reservation in the profiles.
        let not_before = retained.as_ref().map_or(cached_bound, |reservation| {
            cached_bound.min(reservation.start - duration).max(now)
        });
        if not_before == now {
            let due_placements = retained
                .as_ref()
                .filter(|retained| retained.start == now)
                .map(|reservation| reservation.chunk_placements.clone());
            let Some(window) = self.create_search_window(class_key, now) else { return Break(()) };
            if let Some(chunk_placements) = due_placements.or(window.find_preferred_placement()) {
                retained.inspect(|retained| cycle.start_bounds.invalidate_from(retained.start));
                self.start_job(cycle, ranked_job, partition, chunk_placements);
                return Continue(());
            }
            if let Some(request_size) = &request_size {
                cycle.start_bounds.insert_bound(request_size, now + DurationMs(1));
            }
        }

        if self.pending_classes[class_key].compiled.can_preempt
            && self.try_preempt_for_job(cycle, ranked_job)
        {
            return Continue(());
        }
        let (pending_class, request_size) =
            (&self.pending_classes[class_key], request_size.as_ref());
        let Some(mut window) =
            self.create_search_window(class_key, not_before.max(now + DurationMs(1)))
        else {
            return Break(());
        };
        let reservation = match retained {
            Some(retained)
                if progress.reservation_count as usize * self.node_table.nodes.len()
                    > MAX_REPLAN_STEPS =>
            {
                retained
            }
            Some(retained) => {
                window.latest_start = retained.start - DurationMs(1);
                let earlier = window
                    .find_earliest_reservation()
                    .filter(|reservation| reservation.start < retained.start);
                earlier
                    .inspect(|_| cycle.start_bounds.invalidate_from(retained.start))
                    .unwrap_or(retained)
            }
            None if not_before == TimestampMs::NEVER => return Break(()),
            None if !self.has_reservation_slot(pending_class, partition, progress) => {
                cycle
                    .partitions
                    .insert(partition, PartitionProgress { is_blocked: true, ..progress });
                return Break(());
            }
            None => {
                let earliest = window.find_earliest_reservation();
                let start =
                    earliest.as_ref().map_or(TimestampMs::NEVER, |reservation| reservation.start);
                request_size
                    .inspect(|request_size| cycle.start_bounds.insert_bound(request_size, start));
                let Some(reservation) = earliest else {
                    let reason = self
                        .create_search_window(class_key, now)
                        .and_then(|window| window.find_unschedulable_reason());
                    self.pending_classes[class_key].unschedulable =
                        reason.map(|reason| (self.node_table.generation, reason));
                    return Break(());
                };
                reservation
            }
        };
        self.reserve_or_estimate_start(cycle, ranked_job, partition, reservation)
    }

    /// Requests the preemption of victims if preemption lets `ranked_job` start, and reserves the
    /// victims' resources for `ranked_job`. Returns whether the resources were reserved.
    fn try_preempt_for_job(&mut self, cycle: &mut CycleState, ranked_job: RankedJob) -> bool {
        self.has_pending_preemptor = true;
        let (now, pending_class) =
            (cycle.priority_queue.now, &self.pending_classes[ranked_job.class_key]);
        if cycle.preempting_count >= MAX_PREEMPTING_JOBS {
            return false;
        }
        let Some(rule) = self.get_preempt_rule(&pending_class.mapped_class.class) else {
            return false;
        };
        let Some(window) = self.create_search_window(ranked_job.class_key, now) else {
            return false;
        };
        let Some((chunk_placements, victims)) = self.select_victims(window, rule) else {
            return false;
        };
        cycle.preempting_count += 1;
        for (id, mode) in victims {
            self.request_preemption(id, mode, &mut cycle.result);
        }
        self.store_backfill_reservation(
            cycle,
            ranked_job,
            BackfillReservation { start: now, chunk_placements },
        );
        true
    }

    fn store_backfill_reservation(
        &mut self,
        cycle: &mut CycleState,
        ranked_job: RankedJob,
        reservation: BackfillReservation,
    ) {
        self.update_backfill_reservation(ProfileUpdate::Add, ranked_job.class_key, &reservation);
        let pending_class = &mut self.pending_classes[ranked_job.class_key];
        pending_class.reservations.push_back(reservation);
        let next_job = pending_class.pending_jobs.get_job_after(ranked_job.pending_job);
        self.enqueue_job(&mut cycle.priority_queue, ranked_job.class_key, next_job);
    }

    fn get_backfill_depth(&self, partition: Partition) -> u32 {
        match self.get_policy().scheduling.backfill {
            // Admin jobs are small and tied to specific nodes, so they do not block each other.
            _ if partition == Partition::Admin => 0,
            BackfillMode::None => 1,
            BackfillMode::Depth(depth) => depth.min(MAX_BACKFILL_RESERVATIONS),
            BackfillMode::Conservative => MAX_BACKFILL_RESERVATIONS,
        }
    }

    /// Whether a blocked job can still get a reservation or a start estimate, which justifies
    /// searching for its start.
    fn has_reservation_slot(
        &self,
        pending_class: &PendingClass,
        partition: Partition,
        progress: PartitionProgress,
    ) -> bool {
        let requests_reservation = pending_class.mapped_class.class.request.reserve
            && pending_class.reservations.is_empty();
        let can_estimate = progress.estimate_count < MAX_START_ESTIMATES
            && pending_class.estimate_withdrawals
                < (self.job_change_count, MAX_ESTIMATE_WITHDRAWALS);
        progress.reservation_count
            < self.get_backfill_depth(partition)
                + if requests_reservation { MAX_REQUESTED_RESERVATIONS } else { 0 }
            && (pending_class.can_reserve || can_estimate)
    }

    fn reserve_or_estimate_start(
        &mut self,
        cycle: &mut CycleState,
        ranked_job: RankedJob,
        partition: Partition,
        reservation: BackfillReservation,
    ) -> ControlFlow<()> {
        let (progress, pending_class) = (
            cycle.partitions.entry(partition).or_default(),
            &mut self.pending_classes[ranked_job.class_key],
        );
        progress.is_blocked = true;
        if pending_class.start_estimate.is_none()
            && pending_class.estimate_withdrawals
                < (self.job_change_count, MAX_ESTIMATE_WITHDRAWALS)
        {
            pending_class.start_estimate = Some(reservation.start);
            cycle.result.start_estimates.push((pending_class.mapped_class.id, reservation.start));
        }
        if !pending_class.can_reserve {
            progress.estimate_count += 1;
            return Break(());
        }
        progress.reservation_count += 1;
        let (reservation_count, can_preempt) =
            (progress.reservation_count, pending_class.compiled.can_preempt);
        self.store_backfill_reservation(cycle, ranked_job, reservation);
        if partition == Partition::Main
            && reservation_count == self.get_backfill_depth(partition)
            && !can_preempt
        {
            self.retain_backfill_candidates(cycle);
        }
        Continue(())
    }

    /// Removes from the priority queue the classes that need more CPUs than are free. Called when
    /// the backfill depth is exhausted.
    fn retain_backfill_candidates(&mut self, cycle: &mut CycleState) {
        let is_backfill_enabled = self.get_policy().scheduling.backfill != BackfillMode::None;
        let free_cpus = if is_backfill_enabled { self.node_table.free_cpus } else { 0 };
        cycle.priority_queue.retain(|key| {
            let pending_class = &mut self.pending_classes[key];
            let exceeds_free_cpus =
                pending_class.compiled.backfill_cpus.is_some_and(|cpus| cpus > free_cpus);
            pending_class.has_untried_jobs =
                exceeds_free_cpus && !cycle.retained_reservations.contains_key(&key);
            !pending_class.has_untried_jobs
        });
        cycle.priority_queue.disable_starvation_boost();
    }
}
