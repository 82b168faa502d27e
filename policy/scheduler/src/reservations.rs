//! Advance reservations. Each is an entry in its nodes' profiles and has its own partition with
//! separate profiles.

use hansa_model::{
    DurationMs, Placement, ReservationNumber, ResourceRequest, TimestampMs, UserName,
};

use crate::node::{NodePartition, Partition};
use crate::node_table::NodeAmounts;
use crate::planner::{PlanRequest, SearchWindow};
use crate::profile::ProfileUpdate;
use crate::request::{CPU_INDEX, get_amount};
use crate::selector::NodeSelector;
use crate::{PendingReason, Scheduler, limits};

#[derive(Debug)]
pub struct AdvanceReservation {
    pub request: ResourceRequest,
    pub placement: Placement,
    pub start: TimestampMs,
    /// End time, including the time to clean up the last jobs.
    pub end: TimestampMs,
    /// Whether the reservation includes all CPUs of its nodes.
    pub has_entire_nodes: bool,
    node_amounts: NodeAmounts,
}

impl Scheduler {
    /// Finds nodes that are free for the request's walltime from `start`. Pending jobs are ignored;
    /// suspended jobs are not.
    pub fn place_reservation(
        &mut self,
        now: TimestampMs,
        owner: &UserName,
        request: &ResourceRequest,
        start: TimestampMs,
    ) -> Result<Placement, PendingReason> {
        self.advance_to_time(now);
        let (policy, catalog) = (self.get_policy(), &self.node_table.catalog);
        let config = &policy.scheduling.reservations;
        if let Some(max_ncpus) =
            config.max_ncpus.filter(|max_ncpus| request.count_cpus() > *max_ncpus)
        {
            return Err(PendingReason::ReservationTooManyCpus(max_ncpus));
        }
        if let Some(max_length) =
            config.max_length.filter(|max_length| request.walltime > *max_length)
        {
            return Err(PendingReason::ReservationTooLong(max_length));
        }
        if limits::iter_licence_limits(policy)
            .any(|(name, _)| catalog.compute_total_amount(request, name) > 0)
        {
            return Err(PendingReason::ReservationOfLicences);
        }
        let from = start.max(now);
        let plan_request = PlanRequest {
            compiled_request: catalog.compile_request(request, &NodeSelector::default())?,
            partition: Partition::Main,
            account: owner.clone(),
            version: hansa_model::Version::FIRST,
            duration: self
                .get_reservation_end(request, start)
                .duration_since(from)
                .max(DurationMs(1)),
            dedicated_queue: None,
            start_range: (from, TimestampMs::NEVER),
            limited_peer: None,
        };
        self.update_resume_reservations(ProfileUpdate::Add);
        let earliest =
            SearchWindow::new(&self.node_table, &plan_request, from).find_earliest_reservation();
        self.update_resume_reservations(ProfileUpdate::Remove);
        match earliest {
            Some(reservation) if reservation.start == from => Ok(self.build_placement(
                &plan_request.compiled_request,
                request,
                &reservation.chunk_placements,
            )),
            Some(reservation) => Err(PendingReason::FreeLater(
                reservation.start.duration_since(from) + DurationMs(999),
            )),
            None => Err(SearchWindow::new(&self.node_table, &plan_request, from)
                .find_unschedulable_reason()
                .unwrap_or(PendingReason::Busy)),
        }
    }

    /// Adds advance reservation `number`. Jobs of queue `R<number>` run only inside the
    /// reservation, and no other job runs inside the reservation.
    pub fn add_reservation(
        &mut self,
        number: ReservationNumber,
        request: &ResourceRequest,
        placement: Placement,
        start: TimestampMs,
    ) {
        self.remove_reservation(number);
        self.rebuild_reservation_allocations(number, |scheduler| {
            for assignment in &placement {
                scheduler.node_table.get_or_insert_node(&assignment.node);
            }
            let is_exclusive = request.place.exclusive;
            let node_amounts =
                scheduler.node_table.compute_node_amounts(request, &placement, is_exclusive);
            let mut has_entire_nodes = true;
            for (node, amounts) in &node_amounts {
                let node = &mut scheduler.node_table.nodes[*node];
                has_entire_nodes &= get_amount(amounts, CPU_INDEX) >= node.main.capacity[CPU_INDEX];
                let get_reserved_amount = |(index, capacity): (usize, &u64)| {
                    if is_exclusive { *capacity } else { get_amount(amounts, index) }
                };
                let capacity =
                    node.main.capacity.iter().enumerate().map(get_reserved_amount).collect();
                node.reserved.insert(number, NodePartition::new(capacity));
            }
            let (request, end) = (request.clone(), scheduler.get_reservation_end(request, start));
            scheduler.node_table.update_reservation(
                ProfileUpdate::Add,
                Partition::Main,
                &node_amounts,
                start,
                end,
            );
            scheduler.advance_reservations.insert(
                number,
                AdvanceReservation {
                    request,
                    placement,
                    start,
                    end,
                    has_entire_nodes,
                    node_amounts,
                },
            );
        });
    }

    /// Removes advance reservation `number`. Jobs still running inside it keep their allocations.
    pub fn remove_reservation(&mut self, number: ReservationNumber) {
        let Some(advance_reservation) = self.advance_reservations.remove(&number) else { return };
        self.rebuild_reservation_allocations(number, |scheduler| {
            let AdvanceReservation { node_amounts, start, end, .. } = advance_reservation;
            scheduler.node_table.update_reservation(
                ProfileUpdate::Remove,
                Partition::Main,
                &node_amounts,
                start,
                end,
            );
            for entry in &node_amounts {
                scheduler.node_table.nodes[entry.0].reserved.remove(&number);
            }
            scheduler.node_table.generation += 1;
        });
    }

    fn get_reservation_end(&self, request: &ResourceRequest, start: TimestampMs) -> TimestampMs {
        start + request.walltime + self.get_policy().execution.get_max_overhead(request, false, ..)
    }

    /// Removes advance reservations that have expired at `now` and extends overdue allocations.
    /// Must be called before searching the profiles.
    pub(crate) fn advance_to_time(&mut self, now: TimestampMs) {
        while let Some((&number, _)) =
            self.advance_reservations.iter().find(|(_, reservation)| reservation.end <= now)
        {
            self.remove_reservation(number);
        }
        self.extend_overdue_allocations(now);
    }
}
