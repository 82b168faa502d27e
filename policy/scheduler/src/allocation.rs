//! Current resource allocations: running jobs, and claims that await a grant.

use hansa_model::{
    DurationMs, EquivalenceClass, NodeAssignment, Placement, ReservationNumber, TimestampMs,
};
use serde::{Deserialize, Serialize};

use crate::blocked_amounts::BlockedAmounts;
use crate::fairshare::{RunningUsage, ShareIndexes};
use crate::limits::LimitCharge;
use crate::matcher::{self, ChunkPlacement};
use crate::node::Partition;
use crate::node_table::NodeAmounts;
use crate::planner::{PlanRequest, SearchWindow};
use crate::profile::{ProfileUpdate, ResourceProfile};
use crate::request::MEM_INDEX;
use crate::{MappedClass, PendingReason, PreemptionState, Scheduler, UsageCharge, dedicated};

/// Minimum and maximum extension of an overdue allocation. The extension equals the time by which
/// the allocation is overdue, clamped to these bounds.
const OVERDUE_EXTENSION_RANGE: (DurationMs, DurationMs) =
    (DurationMs::from_secs(1), DurationMs::from_secs(3600));

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct AllocationId(u64);

/// The part of an allocation that does not depend on the policy.
#[derive(Debug)]
pub struct AllocationSpec {
    pub mapped_class: MappedClass,
    placement: Placement,
    start: TimestampMs,
    expected_end: TimestampMs,
    pub preemption: PreemptionState,
}

#[derive(Debug)]
pub struct Allocation {
    pub spec: AllocationSpec,
    /// The allocation's end time in the profiles. `end` is later than `spec.expected_end` if the
    /// allocation is overdue.
    pub end: TimestampMs,
    pub partition: Partition,
    pub node_amounts: NodeAmounts,
    /// Amounts removed from `node_amounts` while the job is suspended.
    pub released_amounts: NodeAmounts,
    limit_charges: Vec<LimitCharge>,
    /// The amounts that count toward lending limits, if any applies. They include
    /// `released_amounts`, so that resuming the job never exceeds a limit.
    pub lent_amounts: Option<BlockedAmounts>,
    share_indexes: ShareIndexes,
    running_usage: RunningUsage,
}

impl Scheduler {
    /// Records an allocation on `placement`, without checking that the nodes have enough free
    /// resources.
    pub fn allocate_resources(
        &mut self,
        mapped_class: &MappedClass,
        placement: Placement,
        start: TimestampMs,
    ) -> AllocationId {
        self.last_allocation_id.0 += 1;
        let expected_end = start + self.get_allocation_duration(&mapped_class.class);
        let (mapped_class, preemption) = (mapped_class.clone(), PreemptionState::default());
        self.insert_allocation(
            self.last_allocation_id,
            AllocationSpec { mapped_class, placement, start, expected_end, preemption },
        );
        self.node_table
            .advance_round_robin(&self.allocations[&self.last_allocation_id].node_amounts);
        self.last_allocation_id
    }

    /// Releases allocation `id`. `runtime` is the job's runtime, or `None` if the job never ran.
    pub fn release_allocation(&mut self, id: AllocationId, runtime: Option<DurationMs>) {
        let Some(allocation) = self.remove_allocation(id) else { return };
        if let Some(runtime) = runtime {
            self.runtime_estimator.record_runtime(
                allocation.share_indexes.user,
                &allocation.spec.mapped_class.class.request,
                runtime,
            );
        }
        self.job_change_count += 1;
        self.is_stale = true;
    }

    /// Sets the latest time at which allocation `id` will end.
    pub fn set_allocation_end(&mut self, id: AllocationId, end: TimestampMs) {
        if let Some(allocation) = self.allocations.get_mut(&id) {
            allocation.spec.expected_end = end;
            self.move_allocation_end(id, end);
        }
    }

    /// Checks that allocation `id` can be extended by `extension`. Backfill reservations are
    /// ignored; maintenance, dedicated time and advance reservations are not.
    pub fn check_extension(
        &self,
        now: TimestampMs,
        id: AllocationId,
        extension: DurationMs,
    ) -> Result<(), PendingReason> {
        let allocation = self.allocations.get(&id).ok_or(PendingReason::NotAllocated)?;
        let (from, end) = (allocation.end, allocation.spec.expected_end + extension);
        self.check_deadlines(allocation, now, end)?;
        for (node_index, amounts) in
            allocation.node_amounts.iter().chain(&allocation.released_amounts)
        {
            let node = &self.node_table.nodes[*node_index];
            let Some(node_partition) = node.get_partition(allocation.partition) else { continue };
            let is_reserved = |&(resource, amount): &(usize, u64)| {
                let profile: &ResourceProfile = &node_partition.profiles[resource];
                let other_usage = profile.get_peak_usage(from, end);
                other_usage > 0
                    && other_usage.saturating_add(amount) > node_partition.capacity[resource]
            };
            if amounts.iter().any(is_reserved) {
                return Err(PendingReason::CrossesReservation);
            }
        }
        Ok(())
    }

    /// Whether the job could still finish on its nodes after being suspended for `suspension_time`.
    pub(crate) fn can_finish_after_suspension(
        &self,
        allocation: &Allocation,
        now: TimestampMs,
        suspension_time: DurationMs,
    ) -> bool {
        let end = allocation.end + suspension_time;
        let is_on_job_node = |assignment: &NodeAssignment| {
            allocation
                .spec
                .placement
                .iter()
                .any(|job_assignment| job_assignment.node == assignment.node)
        };
        // An advance reservation that starts before the job's original end already accounts for the
        // job.
        let mut advance_reservations = self
            .advance_reservations
            .values()
            .filter(|reservation| (allocation.end..end).contains(&reservation.start));
        self.check_deadlines(allocation, now, end).is_ok()
            && !advance_reservations
                .any(|advance_reservation| advance_reservation.placement.iter().any(is_on_job_node))
    }

    fn check_deadlines(
        &self,
        allocation: &Allocation,
        now: TimestampMs,
        end: TimestampMs,
    ) -> Result<(), PendingReason> {
        let windows = &self.get_policy().scheduling.dedicated;
        let queue = &allocation.spec.mapped_class.class.queue;
        match allocation.partition {
            Partition::Main
                if dedicated::find_earliest_start_for_queue(
                    windows,
                    queue,
                    now,
                    end.duration_since(now),
                ) != Some(now) =>
            {
                return Err(PendingReason::CrossesDedicatedTime);
            }
            Partition::Reservation(number)
                if self
                    .advance_reservations
                    .get(&number)
                    .is_some_and(|reservation| end > reservation.end) =>
            {
                return Err(PendingReason::OutlastsReservation(number));
            }
            _ => {}
        }
        let mut nodes = allocation
            .node_amounts
            .iter()
            .map(|(node_index, _)| &self.node_table.nodes[*node_index]);
        let maintenance_node = nodes.find(|node| {
            node.info.maintenance.is_some_and(|window| window.overlaps_interval(now, end))
        });
        let maintenance_node =
            maintenance_node.filter(|_| allocation.partition.is_subject_to_maintenance());
        maintenance_node.map_or(Ok(()), |node| Err(PendingReason::Maintenance(node.name.clone())))
    }

    /// Checks that the job could start now on exactly `placement`, within all limits.
    pub fn check_placement(
        &self,
        now: TimestampMs,
        mapped_class: &MappedClass,
        placement: &Placement,
    ) -> Result<(), PendingReason> {
        let plan_request = self.build_plan_request(mapped_class)?;
        self.limit_counters.check_limits(
            &self.node_table,
            now,
            &self.compute_limit_charges(&mapped_class.class),
        )?;
        self.node_table.check_lending_budget(&plan_request)?;
        let chunk_placements = self
            .to_chunk_placements(&plan_request, &mapped_class.class, placement)
            .ok_or(PendingReason::PlacementInvalid)?;
        let window = SearchWindow::new(&self.node_table, &plan_request, now);
        let iter_nodes = || chunk_placements.iter().map(|chunk_placement| chunk_placement.node);
        let is_one_group = |name| {
            matcher::group_nodes_by_resource(&window, name, iter_nodes())
                .iter()
                .any(|group| iter_nodes().all(|node| group.contains(&node)))
        };
        if !window.is_start_allowed() {
            return Err(window.get_start_restriction());
        }
        if window.fits_placement(&chunk_placements)
            && plan_request.compiled_request.group.as_deref().is_none_or(is_one_group)
        {
            return Ok(());
        }
        let mut nodes = iter_nodes().map(|node_index| &self.node_table.nodes[node_index]);
        let maintenance_node = nodes.find(|node| window.overlaps_maintenance(node));
        Err(maintenance_node.map_or(PendingReason::PlacementInvalid, |node| {
            PendingReason::Maintenance(node.name.clone())
        }))
    }

    /// Converts `placement` to chunk placements. Returns `None` unless it contains each requested
    /// chunk exactly once.
    fn to_chunk_placements(
        &self,
        plan_request: &PlanRequest,
        class: &EquivalenceClass,
        placement: &Placement,
    ) -> Option<Vec<ChunkPlacement>> {
        let mut remaining: Vec<u32> =
            class.request.chunks.iter().map(|chunk| chunk.count).collect();
        let mut chunk_placements = Vec::new();
        for assignment in placement {
            let remaining = remaining.get_mut(usize::from(assignment.chunk))?;
            *remaining = remaining.checked_sub(assignment.count)?;
            let node = *self.node_table.node_indexes.get(&assignment.node)?;
            let group_index = plan_request
                .compiled_request
                .chunk_groups
                .iter()
                .position(|chunk_group| chunk_group.chunk_index == Some(assignment.chunk));
            let packed_placement = ChunkPlacement { node, group_index: 0, count: 1 };
            chunk_placements.push(group_index.map_or(packed_placement, |group_index| {
                ChunkPlacement { node, group_index, count: assignment.count.into() }
            }));
        }
        if plan_request.compiled_request.chunk_groups[0].chunk_index.is_none() {
            chunk_placements.dedup();
            if chunk_placements.len() > 1 {
                return None;
            }
        }
        remaining.iter().all(|remaining| *remaining == 0).then_some(chunk_placements)
    }

    /// Returns the usage charge of a job that ran for `runtime`. Admin slots are not charged.
    pub fn compute_usage_charge(
        &self,
        class: &EquivalenceClass,
        placement: &Placement,
        runtime: DurationMs,
    ) -> UsageCharge {
        let request = &class.request;
        let rate = match self.get_queue_partition(&class.queue) {
            Partition::Admin => 0,
            _ => self.node_table.compute_charge_rate(&self.node_table.compute_node_amounts(
                request,
                placement,
                request.place.exclusive,
            )),
        };
        UsageCharge {
            user: class.owner.clone(),
            branch: self
                .share_tree
                .get_branch_path(self.share_tree.find_branch(&class.owner, Some(class)))
                .clone(),
            amount: (u128::from(rate) * u128::from(runtime.0) / 1000)
                .try_into()
                .unwrap_or(u64::MAX),
            half_life: self.get_policy().fairshare.half_life,
        }
    }

    pub(crate) fn insert_allocation(&mut self, id: AllocationId, spec: AllocationSpec) {
        let class = &spec.mapped_class.class;
        for assignment in &spec.placement {
            self.node_table.get_or_insert_node(&assignment.node);
        }
        let (partition, share_indexes) =
            (self.get_queue_partition(&class.queue), self.share_tree.register_owner(class));
        let is_exclusive = class.request.place.exclusive || partition == Partition::Admin;
        let mut node_amounts =
            self.node_table.compute_node_amounts(&class.request, &spec.placement, is_exclusive);
        if self.is_cluster_vm(class) {
            let overhead = self.node_table.catalog.compute_total_amount(&class.request, "mem")
                - class.request.sum_mem().0;
            for (_, amounts) in &mut node_amounts {
                *amounts = vec![(MEM_INDEX, overhead)];
            }
        }
        let lent_amounts = self
            .find_limited_peer(class)
            .map(|_| self.node_table.compute_blocked_amounts(&node_amounts));
        let released_amounts = spec.preemption.extract_released_amounts(&mut node_amounts);
        let is_uncharged =
            partition == Partition::Admin || spec.preemption.suspended_remaining.is_some();
        let rate =
            if is_uncharged { 0 } else { self.node_table.compute_charge_rate(&node_amounts) };
        self.suspended.extend(spec.preemption.suspended_remaining.map(|_| id));
        // Charge half of the estimated runtime immediately; otherwise one cycle would give every
        // free node to one user.
        let estimated_seconds =
            self.runtime_estimator.estimate_runtime(share_indexes.user, &class.request);
        let running_usage =
            RunningUsage::new(rate, spec.start - DurationMs((estimated_seconds * 500.0) as u64));
        let limit_charges = self.compute_limit_charges(class);
        let allocation = Allocation {
            end: spec.expected_end,
            spec,
            partition,
            node_amounts,
            released_amounts,
            limit_charges,
            lent_amounts,
            share_indexes,
            running_usage,
        };
        self.update_usage_counters(ProfileUpdate::Add, id, &allocation);
        self.allocation_ends.insert((allocation.end, id));
        assert!(
            self.allocations.insert(id, allocation).is_none(),
            "allocation {id:?} is inserted twice"
        );
    }

    pub(crate) fn remove_allocation(&mut self, id: AllocationId) -> Option<Allocation> {
        let allocation = self.allocations.remove(&id)?;
        self.suspended.remove(&id);
        assert!(
            self.allocation_ends.remove(&(allocation.end, id)),
            "allocation {id:?} is missing from allocation_ends"
        );
        self.update_usage_counters(ProfileUpdate::Remove, id, &allocation);
        Some(allocation)
    }

    fn update_usage_counters(
        &mut self,
        update: ProfileUpdate,
        id: AllocationId,
        allocation: &Allocation,
    ) {
        let cpu_count = allocation.spec.mapped_class.class.request.count_cpus();
        self.node_table.update_allocation(
            update,
            allocation.partition,
            &allocation.node_amounts,
            allocation.end,
        );
        if let Some(blocked) = allocation.lent_amounts {
            let peer = &allocation.spec.mapped_class.class.owner.site;
            self.node_table.lending_counters.update_counters(update, peer, blocked);
        }
        self.limit_counters.update_counters(
            update,
            &self.node_table.policy,
            id,
            allocation.spec.start,
            &allocation.limit_charges,
        );
        self.share_tree.update_running_usage(
            update,
            allocation.share_indexes,
            cpu_count,
            allocation.running_usage,
        );
    }

    fn move_allocation_end(&mut self, id: AllocationId, end: TimestampMs) {
        let Some(allocation) =
            self.allocations.get_mut(&id).filter(|allocation| allocation.end != end)
        else {
            return;
        };
        self.allocation_ends.remove(&(allocation.end, id));
        self.node_table.update_allocation(
            ProfileUpdate::Remove,
            allocation.partition,
            &allocation.node_amounts,
            allocation.end,
        );
        self.node_table.update_allocation(
            ProfileUpdate::Add,
            allocation.partition,
            &allocation.node_amounts,
            end,
        );
        self.allocation_ends.insert((end, id));
        allocation.end = end;
    }

    /// Extends overdue allocations, since their resources are unavailable until they are released.
    pub(crate) fn extend_overdue_allocations(&mut self, now: TimestampMs) {
        while let Some(&(_, id)) = self.allocation_ends.first().filter(|first| first.0 <= now) {
            let overdue_time = now.duration_since(self.allocations[&id].spec.expected_end);
            self.move_allocation_end(
                id,
                now + overdue_time.clamp(OVERDUE_EXTENSION_RANGE.0, OVERDUE_EXTENSION_RANGE.1),
            );
        }
    }

    /// Removes the allocations inside advance reservation `reservation`, calls `modify` to add or
    /// remove the reservation, and reinserts them.
    pub(crate) fn rebuild_reservation_allocations(
        &mut self,
        reservation: ReservationNumber,
        modify: impl FnOnce(&mut Self),
    ) {
        let is_in_reservation =
            |class: &EquivalenceClass| class.queue.to_reservation_number() == Some(reservation);
        let is_affected =
            |allocation: &Allocation| is_in_reservation(&allocation.spec.mapped_class.class);
        self.rebuild_allocations(is_affected, modify);
        self.recompile_classes(is_in_reservation);
    }

    /// Removes the allocations that satisfy `is_affected`, calls `modify`, and reinserts them.
    pub(crate) fn rebuild_allocations(
        &mut self,
        is_affected: impl Fn(&Allocation) -> bool,
        modify: impl FnOnce(&mut Self),
    ) {
        let affected = self.allocations.iter().filter(|(_, allocation)| is_affected(allocation));
        let ids: Vec<AllocationId> = affected.map(|(id, _)| *id).collect();
        let removed: Vec<_> =
            ids.into_iter().filter_map(|id| Some((id, self.remove_allocation(id)?))).collect();
        modify(self);
        for (id, allocation) in removed {
            self.insert_allocation(id, allocation.spec);
        }
        self.is_stale = true;
    }
}
