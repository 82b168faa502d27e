//! Pending jobs, grouped by equivalence class. Each class is compiled, ranked and tried once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use hansa_model::{ClassId, DurationMs, EquivalenceClass, JobNumber, TimestampMs, UserName};

use crate::fairshare::ShareIndexes;
use crate::limits::LimitCharge;
use crate::node::Partition;
use crate::planner::{BackfillReservation, PlanRequest};
use crate::priority::ClassPriority;
use crate::start_bounds::RequestSize;
use crate::{PendingReason, PendingStatus, Scheduler};

/// An equivalence class and the local account that its jobs run as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MappedClass {
    pub id: ClassId,
    pub class: Arc<EquivalenceClass>,
    pub account: UserName,
}

/// One job of a pending class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PendingJob {
    pub queued_at: TimestampMs,
    /// The local job number, or `None` for a job in an advert.
    pub job: Option<JobNumber>,
    /// Zero-based position in the job's array or advert.
    pub position: u64,
}

#[derive(Debug, Default)]
pub struct PendingJobs {
    count: u64,
    /// The oldest job, cached because every cycle reads it for every class.
    first: Option<PendingJob>,
    /// Local jobs and arrays, ordered by queue time. `by_number` holds the pending task count of
    /// each.
    by_age: BTreeSet<(TimestampMs, JobNumber)>,
    by_number: BTreeMap<JobNumber, (TimestampMs, u64)>,
    /// Interval between the queue times of an advert's jobs, which are assumed to be evenly spaced.
    interval: DurationMs,
}

impl PendingJobs {
    pub fn from_advert(count: u64, oldest: TimestampMs, newest: TimestampMs) -> Self {
        let first = (count > 0).then_some(PendingJob { queued_at: oldest, job: None, position: 0 });
        let interval = DurationMs(newest.duration_since(oldest).0 / count.saturating_sub(1).max(1));
        Self { count, first, interval, ..Self::default() }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn first(&self) -> Option<PendingJob> {
        self.first
    }

    pub fn get_job_after(&self, pending_job: PendingJob) -> Option<PendingJob> {
        self.get_job_at_or_after(PendingJob { position: pending_job.position + 1, ..pending_job })
    }

    pub fn get_job_at_or_after(&self, pending_job: PendingJob) -> Option<PendingJob> {
        let Some(job) = pending_job.job else {
            let queued_at =
                self.first?.queued_at + self.interval.saturating_mul(pending_job.position);
            return (pending_job.position < self.count)
                .then_some(PendingJob { queued_at, ..pending_job });
        };
        if self.by_number.get(&job).is_some_and(|entry| pending_job.position < entry.1) {
            return Some(pending_job);
        }
        self.by_age
            .range((Excluded((pending_job.queued_at, job)), Unbounded))
            .next()
            .map(PendingJob::from_age_entry)
    }

    /// Sets the pending task count of job `number`, and returns its previous queue time and count.
    fn set_task_count(
        &mut self,
        number: JobNumber,
        queued_at: TimestampMs,
        count: u64,
    ) -> Option<(TimestampMs, u64)> {
        let previous_entry = match count {
            0 => self.by_number.remove(&number),
            _ => self.by_number.insert(number, (queued_at, count)),
        };
        if let Some((queued_at, count)) = previous_entry {
            self.by_age.remove(&(queued_at, number));
            self.count -= count;
        }
        if count > 0 {
            self.by_age.insert((queued_at, number));
            self.count += count;
        }
        self.first = self.by_age.first().map(PendingJob::from_age_entry);
        previous_entry
    }

    pub fn remove_job(&mut self, pending_job: PendingJob) {
        if let Some(job) = pending_job.job {
            let remaining = self.by_number.get(&job).map_or(0, |entry| entry.1 - 1);
            self.set_task_count(job, pending_job.queued_at, remaining);
        } else {
            let second = self.first.and_then(|first| self.get_job_after(first));
            self.first = second.map(|second| PendingJob { position: 0, ..second });
            self.count -= 1;
        }
    }
}

impl PendingJob {
    fn from_age_entry(&(queued_at, job): &(TimestampMs, JobNumber)) -> Self {
        Self { queued_at, job: Some(job), position: 0 }
    }
}

/// The values derived from an equivalence class under the current policy.
#[derive(Debug)]
pub struct CompiledClass {
    pub plan_request: Result<PlanRequest, PendingReason>,
    pub request_size: Option<RequestSize>,
    pub limit_charges: Vec<LimitCharge>,
    /// The user index and branch index in the share tree.
    pub share_indexes: ShareIndexes,
    pub class_priority: ClassPriority,
    /// The number of CPUs that one job requires, if the class uses the main partition and can get a
    /// reservation only within the backfill depth.
    pub backfill_cpus: Option<u64>,
    pub can_preempt: bool,
}

#[derive(Debug)]
pub struct PendingClass {
    pub mapped_class: MappedClass,
    pub pending_jobs: PendingJobs,
    pub compiled: CompiledClass,
    pub is_blocked: bool,
    pub can_reserve: bool,
    /// Backfill reservations of the class's first jobs, from the last cycle.
    pub reservations: VecDeque<BackfillReservation>,
    /// The reason why the class is unschedulable, with the node table's `generation` when it was
    /// determined.
    pub unschedulable: Option<(u64, PendingReason)>,
    /// Estimated start of the first job, from the last cycle.
    pub start_estimate: Option<TimestampMs>,
    /// The scheduler's `job_change_count` when the estimate was last withdrawn, and the number of
    /// withdrawals at that value.
    pub estimate_withdrawals: (u64, u8),
    /// Whether the last cycle left some of the class's jobs untried, so that appending a job to the
    /// class does not require a new cycle.
    pub has_untried_jobs: bool,
}

impl PendingClass {
    /// Whether the first job is waiting for its victims. Any other job with a due reservation would
    /// have started.
    pub fn is_waiting_for_victims(&self, last_cycle_time: TimestampMs) -> bool {
        self.compiled.can_preempt
            && self
                .reservations
                .front()
                .is_some_and(|reservation| reservation.start <= last_cycle_time)
    }
}

impl Scheduler {
    /// Sets the pending task count of local job or array `number`. A `count` of zero removes it.
    pub fn set_pending_job(
        &mut self,
        mapped_class: &MappedClass,
        number: JobNumber,
        queued_at: TimestampMs,
        count: u64,
    ) {
        let Some(key) = self.get_or_insert_class(mapped_class, count) else { return };
        let pending_class = &mut self.pending_classes[key];
        let is_after_first =
            pending_class.pending_jobs.first().is_some_and(|first| first.queued_at <= queued_at);
        let previous_entry = pending_class.pending_jobs.set_task_count(number, queued_at, count);
        let is_appended_to_backlog =
            previous_entry.is_none() && is_after_first && pending_class.has_untried_jobs;
        self.is_stale |=
            previous_entry != (count > 0).then_some((queued_at, count)) && !is_appended_to_backlog;
        self.remove_class_if_empty(key);
    }

    /// Sets the pending jobs of a remote class. A `count` of zero removes them.
    pub fn set_advert(
        &mut self,
        mapped_class: &MappedClass,
        count: u64,
        oldest: TimestampMs,
        newest: TimestampMs,
    ) {
        let Some(key) = self.get_or_insert_class(mapped_class, count) else { return };
        let pending_class = &mut self.pending_classes[key];
        let is_appended_to_backlog =
            pending_class.has_untried_jobs && count > pending_class.pending_jobs.count();
        self.is_stale |= !is_appended_to_backlog;
        pending_class.pending_jobs = PendingJobs::from_advert(count, oldest, newest);
        self.remove_class_if_empty(key);
    }

    /// Sets whether a grid-wide limit blocks class `id`. A blocked class gets no start and no
    /// reservation.
    pub fn set_class_blocked(&mut self, id: ClassId, is_blocked: bool) {
        let Some(&key) = self.class_keys.get(&id) else { return };
        self.is_stale |=
            std::mem::replace(&mut self.pending_classes[key].is_blocked, is_blocked) != is_blocked;
    }

    /// Sets whether class `id` may get a backfill reservation. The default is true for local
    /// classes and false for adverts.
    pub fn set_can_reserve(&mut self, id: ClassId, can_reserve: bool) {
        let Some(&key) = self.class_keys.get(&id) else { return };
        self.is_stale |= std::mem::replace(&mut self.pending_classes[key].can_reserve, can_reserve)
            != can_reserve;
    }

    /// Returns the pending status of the class's first job, as of the last cycle.
    pub fn get_last_pending_status(&self, id: ClassId) -> Option<PendingStatus> {
        let pending_class = &self.pending_classes[*self.class_keys.get(&id)?];
        let (reason, estimated_start) =
            match self.check_eligibility(pending_class, self.last_cycle_time) {
                Err(reason) => (reason, None),
                Ok(_) if pending_class.is_waiting_for_victims(self.last_cycle_time) => {
                    (PendingReason::Preempting, None)
                }
                Ok(_) if !pending_class.reservations.is_empty() => (
                    PendingReason::Reserved,
                    pending_class.reservations.front().map(|reservation| reservation.start),
                ),
                Ok(_) if !pending_class.has_untried_jobs => return None,
                Ok(_) => (PendingReason::Busy, pending_class.start_estimate),
            };
        Some(PendingStatus { reason, estimated_start })
    }

    /// Returns the key of the pending class, creating it if `count` is not zero.
    pub(crate) fn get_or_insert_class(
        &mut self,
        mapped_class: &MappedClass,
        count: u64,
    ) -> Option<usize> {
        if let Some(&key) = self.class_keys.get(&mapped_class.id) {
            if self.pending_classes[key].mapped_class.account != mapped_class.account {
                self.pending_classes[key].mapped_class = mapped_class.clone();
                self.recompile_class(key);
            }
            return Some(key);
        }
        (count > 0).then(|| {
            let compiled = self.compile_class(mapped_class);
            let pending_class = PendingClass {
                mapped_class: mapped_class.clone(),
                can_reserve: !self.is_remote_job(&mapped_class.class),
                pending_jobs: PendingJobs::default(),
                compiled,
                is_blocked: false,
                reservations: VecDeque::new(),
                unschedulable: None,
                start_estimate: None,
                estimate_withdrawals: (0, 0),
                has_untried_jobs: false,
            };
            self.job_change_count += 1;
            let key = self.pending_classes.insert(pending_class);
            self.class_keys.insert(mapped_class.id, key);
            key
        })
    }

    pub(crate) fn recompile_class(&mut self, key: usize) {
        let compiled = self.compile_class(&self.pending_classes[key].mapped_class.clone());
        let pending_class = &mut self.pending_classes[key];
        (pending_class.compiled, pending_class.unschedulable) = (compiled, None);
        pending_class.reservations.clear();
        self.is_stale = true;
    }

    fn compile_class(&mut self, mapped_class: &MappedClass) -> CompiledClass {
        let mut plan_request = self.build_plan_request(mapped_class);
        for chunk_group in plan_request
            .iter_mut()
            .flat_map(|plan_request| &mut plan_request.compiled_request.chunk_groups)
        {
            self.node_table.intern_selector(&mut chunk_group.selector);
        }
        // Free resources do not bound the start of a job that may preempt, so no cached bound
        // applies to it.
        let can_preempt = self.get_preempt_rule(&mapped_class.class).is_some();
        let is_backfill_only = |plan_request: &&PlanRequest| {
            plan_request.partition == Partition::Main && !mapped_class.class.request.reserve
        };
        let non_preempting = plan_request.as_ref().ok().filter(|_| !can_preempt);
        CompiledClass {
            can_preempt,
            backfill_cpus: non_preempting
                .filter(is_backfill_only)
                .map(|plan_request| plan_request.compiled_request.cpu_count),
            request_size: non_preempting.and_then(RequestSize::from_plan_request),
            plan_request,
            limit_charges: self.compute_limit_charges(&mapped_class.class),
            share_indexes: self.share_tree.register_owner(&mapped_class.class),
            class_priority: self.compute_class_priority(&mapped_class.class),
        }
    }

    pub(crate) fn remove_class_if_empty(&mut self, key: usize) {
        if self.pending_classes[key].pending_jobs.count() == 0 {
            self.class_keys.remove(&self.pending_classes.remove(key).mapped_class.id);
            self.job_change_count += 1;
        }
        if self.pending_classes.is_empty() {
            // Reset the slab; otherwise iteration would scan its peak size.
            self.pending_classes.clear();
        }
    }
}
