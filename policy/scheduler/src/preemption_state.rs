//! The preemption state of allocations, and the resumption of suspended jobs.

use hansa_model::policy::{PreemptMode, QueueConfig};
use hansa_model::{DurationMs, TimestampMs};

use crate::allocation::{Allocation, AllocationSpec};
use crate::node::Partition;
use crate::node_table::NodeAmounts;
use crate::profile::ProfileUpdate;
use crate::request::{CPU_INDEX, MEM_INDEX};
use crate::{AllocationId, CycleResult, Scheduler, dedicated};

/// The modes in which an allocation may be preempted, and the allocation's preemption progress. The
/// default state allows no preemption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PreemptionState {
    pub can_suspend: bool,
    pub can_checkpoint: bool,
    pub can_requeue: bool,
    /// Whether suspension releases the job's memory in addition to its CPUs.
    pub frees_memory: bool,
    /// Start time of the work that a requeue would discard.
    pub unsaved_work_since: TimestampMs,
    /// The preemption that has been requested and has not completed.
    pub pending_mode: Option<PreemptMode>,
    /// If the job is suspended, the time for which it needs its nodes after resuming.
    pub suspended_remaining: Option<DurationMs>,
}

impl PreemptionState {
    pub(crate) fn allows_mode(&self, mode: PreemptMode) -> bool {
        match mode {
            PreemptMode::Suspend => self.can_suspend && self.suspended_remaining.is_none(),
            PreemptMode::Checkpoint => self.can_checkpoint,
            PreemptMode::Requeue => self.can_requeue,
        }
    }

    /// Returns the remaining walltime of a suspended job, at least 1 s. A wall-clock jump can make
    /// `suspended_remaining` 0, and an empty interval reserves no resources.
    fn get_remaining_time(&self) -> Option<DurationMs> {
        self.suspended_remaining.map(|remaining| remaining.max(DurationMs::from_secs(1)))
    }

    pub(crate) fn is_released_on_suspend(&self, resource: usize) -> bool {
        resource == CPU_INDEX || (resource == MEM_INDEX && self.frees_memory)
    }

    /// Removes from `node_amounts` the amounts that a suspended job has released, and returns them.
    pub(crate) fn extract_released_amounts(&self, node_amounts: &mut NodeAmounts) -> NodeAmounts {
        let nodes = node_amounts.iter_mut().filter(|_| self.suspended_remaining.is_some());
        nodes
            .map(|(node, amounts)| {
                (
                    *node,
                    amounts.extract_if(.., |entry| self.is_released_on_suspend(entry.0)).collect(),
                )
            })
            .collect()
    }
}

/// A suspended job, with the lowest priority among the queues that may preempt it. It is processed
/// after the jobs of those queues.
pub(crate) type SuspendedJob = (i64, AllocationId);

/// The amounts that a suspended job will reclaim, with the start and end times.
pub(crate) type ResumeReservation = (NodeAmounts, TimestampMs, TimestampMs);

impl Scheduler {
    pub fn set_preemption_state(&mut self, id: AllocationId, preemption: PreemptionState) {
        let Some(allocation) = self.allocations.get_mut(&id) else { return };
        let previous = std::mem::replace(&mut allocation.spec.preemption, preemption);
        if previous.suspended_remaining.is_some() != preemption.suspended_remaining.is_some() {
            if let Some(allocation) = self.remove_allocation(id) {
                self.insert_allocation(id, allocation.spec);
            }
            self.is_stale = true;
        }
        self.is_stale |= previous != preemption
            && (self.has_pending_preemptor || preemption.suspended_remaining.is_some());
    }

    /// Returns the suspended jobs in reverse processing order. Each job is assumed to resume at
    /// `now` until the cycle processes that job, so that no reservation depends on an impossibly
    /// early end time.
    pub(crate) fn rank_suspended_jobs(&mut self, now: TimestampMs) -> Vec<SuspendedJob> {
        let mut suspended_jobs = Vec::new();
        for id in self.suspended.clone().into_iter().rev() {
            let AllocationSpec { mapped_class, preemption, .. } = &self.allocations[&id].spec;
            let can_preempt = |queue: &&QueueConfig| {
                queue
                    .preempt
                    .as_ref()
                    .is_some_and(|rule| self.is_preemptible_by(&mapped_class.class, rule))
            };
            let preemptor_priorities = self
                .get_policy()
                .queues
                .values()
                .filter(can_preempt)
                .map(|queue| queue.priority.into());
            suspended_jobs.push((preemptor_priorities.min().unwrap_or(i64::MAX), id));
            self.set_allocation_end(id, now + preemption.get_remaining_time().unwrap_or_default());
        }
        suspended_jobs.sort_by_key(|suspended_job| suspended_job.0);
        suspended_jobs
    }

    /// Resumes suspended job `id` if it fits now; otherwise reserves its earliest resumption in the
    /// profiles.
    pub(crate) fn resume_or_reserve_job(
        &mut self,
        id: AllocationId,
        now: TimestampMs,
        result: &mut CycleResult,
    ) -> Option<ResumeReservation> {
        let allocation = self.allocations.get(&id)?;
        let preemption = allocation.spec.preemption;
        let remaining =
            preemption.get_remaining_time().filter(|_| preemption.pending_mode.is_none())?;
        let eviction_modes = [PreemptMode::Checkpoint, PreemptMode::Requeue];
        let eviction_mode = eviction_modes.into_iter().find(|mode| preemption.allows_mode(*mode));
        if let Some(mode) =
            eviction_mode.filter(|_| self.get_latest_resume_time(allocation, now) < now)
        {
            self.request_preemption(id, mode, result);
            return None;
        }
        let start = self.find_resume_time(allocation, now, remaining)?;
        if start == now {
            self.set_preemption_state(
                id,
                PreemptionState { suspended_remaining: None, ..preemption },
            );
            result.resumed.push(id);
            return None;
        }
        let released_amounts = allocation.released_amounts.clone();
        self.node_table.update_reservation(
            ProfileUpdate::Add,
            Partition::Main,
            &released_amounts,
            start,
            start + remaining,
        );
        self.set_allocation_end(id, start + remaining);
        Some((released_amounts, start, start + remaining))
    }

    /// Adds or removes the resume reservations of all suspended jobs in the profiles.
    pub(crate) fn update_resume_reservations(&mut self, update: ProfileUpdate) {
        for allocation in self.suspended.iter().filter_map(|id| self.allocations.get(id)) {
            let from = allocation.end
                - allocation.spec.preemption.get_remaining_time().unwrap_or_default();
            self.node_table.update_reservation(
                update,
                Partition::Main,
                &allocation.released_amounts,
                from,
                allocation.end,
            );
        }
    }

    pub(crate) fn request_preemption(
        &mut self,
        id: AllocationId,
        mode: PreemptMode,
        result: &mut CycleResult,
    ) {
        if let Some(allocation) = self
            .allocations
            .get_mut(&id)
            .filter(|allocation| allocation.spec.preemption.pending_mode != Some(mode))
        {
            allocation.spec.preemption.pending_mode = Some(mode);
            result.preempted.push((id, mode));
        }
    }

    /// Returns the latest time at which a suspended job could resume and finish before any
    /// maintenance window.
    pub(crate) fn get_latest_resume_time(
        &self,
        allocation: &Allocation,
        now: TimestampMs,
    ) -> TimestampMs {
        let nodes = allocation
            .node_amounts
            .iter()
            .map(|(node_index, _)| &self.node_table.nodes[*node_index]);
        let windows = nodes.filter_map(|node| node.info.maintenance);
        let deadline = windows
            .filter(|window| window.overlaps_interval(now, TimestampMs::NEVER))
            .map(|window| window.from)
            .min();
        deadline
            .zip(allocation.spec.preemption.get_remaining_time())
            .map_or(TimestampMs::NEVER, |(from, remaining)| from - remaining)
    }

    /// Returns the earliest time at which all amounts released by the job are free for `remaining`.
    fn find_resume_time(
        &self,
        allocation: &Allocation,
        now: TimestampMs,
        remaining: DurationMs,
    ) -> Option<TimestampMs> {
        let (class, windows) =
            (&allocation.spec.mapped_class.class, &self.get_policy().scheduling.dedicated);
        let mut start = now;
        loop {
            let candidate_start = start;
            start =
                dedicated::find_earliest_start_for_queue(windows, &class.queue, start, remaining)?;
            for (node_index, amounts) in &allocation.released_amounts {
                // Check reachability, not availability: a drained node accepts no new job, but its
                // existing jobs must finish.
                let node = Some(&self.node_table.nodes[*node_index])
                    .filter(|node| node.info.is_reachable)?;
                for &(resource, amount) in amounts {
                    let spare_capacity = node.main.capacity[resource].saturating_sub(amount);
                    start = node.main.profiles[resource].find_earliest_start(
                        start..=TimestampMs::NEVER,
                        remaining,
                        spare_capacity,
                    )?;
                }
                if let Some(window) = node
                    .info
                    .maintenance
                    .filter(|window| window.overlaps_interval(start, start + remaining))
                {
                    start = window.until?;
                }
            }
            if start == candidate_start {
                return Some(start);
            }
        }
    }
}
