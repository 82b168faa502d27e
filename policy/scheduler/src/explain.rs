//! Computes a job's pending reason and estimated start with the priority queue and planner that the
//! cycle uses.

use hansa_model::policy::BackfillMode;
use hansa_model::{JobNumber, TimestampMs, Version};

use crate::empty_nodes::check_fit_on_empty_nodes;
use crate::matcher::NodeResources;
use crate::node::{Node, Partition};
use crate::pending::PendingJobs;
use crate::planner::{IgnoredConstraints, PlanRequest, SearchWindow};
use crate::profile::ProfileUpdate;
use crate::request::ChunkGroup;
use crate::{DecayedUsage, MappedClass, PendingReason, PendingStatus, Scheduler};

/// Maximum number of node searches spent on planning higher-priority jobs for one start estimate.
const MAX_SEARCH_STEPS: usize = 200_000;
const MAX_SIMULATED_JOBS: usize = 2000;

impl Scheduler {
    /// Returns the pending status of local job number `job`, or of the class's oldest job if `job`
    /// is `None`. The class need not have pending jobs.
    pub fn explain_pending_job(
        &mut self,
        now: TimestampMs,
        decayed_usage: &DecayedUsage,
        mapped_class: &MappedClass,
        job: Option<JobNumber>,
    ) -> PendingStatus {
        self.advance_to_time(now);
        let is_pending = self.class_keys.contains_key(&mapped_class.id);
        let Some(key) = self.get_or_insert_class(mapped_class, 1) else {
            return PendingReason::Busy.into();
        };
        if !is_pending {
            self.pending_classes[key].pending_jobs = PendingJobs::from_advert(1, now, now);
        }
        let status = self
            .compute_pending_status(now, decayed_usage, key, job)
            .unwrap_or_else(PendingStatus::from);
        if !is_pending {
            self.pending_classes[key].pending_jobs = PendingJobs::default();
            self.remove_class_if_empty(key);
        }
        status
    }

    fn compute_pending_status(
        &mut self,
        now: TimestampMs,
        decayed_usage: &DecayedUsage,
        key: usize,
        job: Option<JobNumber>,
    ) -> Result<PendingStatus, PendingReason> {
        let pending_class = &self.pending_classes[key];
        self.check_lending_limits(&pending_class.mapped_class)?;
        let plan_request = self.check_eligibility(pending_class, now)?;
        if pending_class.is_waiting_for_victims(self.last_cycle_time) {
            return Err(PendingReason::Preempting);
        }
        let window = SearchWindow::new(&self.node_table, plan_request, now);
        let blocker = self.find_start_blocker(window, plan_request);
        if window.find_earliest_reservation().is_none() {
            return Err(window
                .find_unschedulable_reason()
                .or(blocker)
                .unwrap_or(PendingReason::Busy));
        }
        let is_first = job.is_none()
            || pending_class.pending_jobs.first().is_some_and(|first| first.job == job);
        let estimated_start = match pending_class
            .reservations
            .front()
            .filter(|reservation| is_first && reservation.start > now)
        {
            Some(reservation) => Some(reservation.start),
            None => self.estimate_start_time(now, decayed_usage, key, job.filter(|_| !is_first)),
        };
        let reason = blocker.unwrap_or(match self.get_policy().scheduling.backfill {
            _ if estimated_start == Some(now) => PendingReason::Ready,
            BackfillMode::None => PendingReason::BehindHigherPriority,
            _ => PendingReason::WouldDelay,
        });
        Ok(PendingStatus { reason, estimated_start })
    }

    /// Returns the reason that would prevent the job from starting now if it had the highest
    /// priority.
    fn find_start_blocker(
        &self,
        mut window: SearchWindow,
        plan_request: &PlanRequest,
    ) -> Option<PendingReason> {
        if !window.is_start_allowed() {
            return Some(window.get_start_restriction());
        }
        if window.find_preferred_placement().is_some() {
            return None;
        }
        window.ignored = IgnoredConstraints::Reservations;
        if window.find_any_placement().is_some() {
            return Some(PendingReason::CrossesReservation);
        }
        window.ignored = IgnoredConstraints::ReservationsAndMaintenance;
        let nodes = window
            .find_any_placement()
            .into_iter()
            .flatten()
            .map(|chunk_placement| &self.node_table.nodes[chunk_placement.node]);
        if let Some(node) = nodes.into_iter().find(|node| window.overlaps_maintenance(node)) {
            return Some(PendingReason::Maintenance(node.name.clone()));
        }
        let find_insufficient_resource = |chunk_group: &ChunkGroup| {
            let suitable = (0..self.node_table.nodes.len())
                .filter(|&node| window.is_suitable(node, chunk_group));
            chunk_group.amounts.iter().copied().find(|&(resource, amount)| {
                let fit_counts =
                    suitable.clone().map(|node| window.get_free_amount(node, resource) / amount);
                fit_counts.fold(0, u64::saturating_add) < chunk_group.count
            })
        };
        let get_name =
            |(resource, _): (usize, u64)| self.node_table.catalog.consumables[resource].clone();
        Some(
            plan_request
                .compiled_request
                .chunk_groups
                .iter()
                .find_map(find_insufficient_resource)
                .map(get_name)
                .map_or(PendingReason::Busy, PendingReason::InsufficientResource),
        )
    }

    /// Estimates the job's start time by temporarily reserving resources for every higher-priority
    /// job.
    fn estimate_start_time(
        &mut self,
        now: TimestampMs,
        decayed_usage: &DecayedUsage,
        key: usize,
        job: Option<JobNumber>,
    ) -> Option<TimestampMs> {
        let mut priority_queue = self.build_priority_queue(now, decayed_usage);
        let (mut temporary_reservations, mut start) = (Vec::new(), None);
        for _ in
            0..(MAX_SEARCH_STEPS / self.node_table.nodes.len().max(1)).clamp(16, MAX_SIMULATED_JOBS)
        {
            let Some(ranked_job) = self.pop_ranked_job(&mut priority_queue) else { break };
            let pending_class = &self.pending_classes[ranked_job.class_key];
            let plan_request = self.check_eligibility(pending_class, now).ok();
            let reservation = plan_request.and_then(|plan_request| {
                SearchWindow::new(&self.node_table, plan_request, now).find_earliest_reservation()
            });
            let Some(reservation) = reservation else { continue };
            let next_job = pending_class.pending_jobs.get_job_after(ranked_job.pending_job);
            if ranked_job.class_key == key
                && (job.is_none() || job == ranked_job.pending_job.job || next_job.is_none())
            {
                start = Some(reservation.start);
                break;
            }
            self.update_backfill_reservation(
                ProfileUpdate::Add,
                ranked_job.class_key,
                &reservation,
            );
            temporary_reservations.push((ranked_job.class_key, reservation));
            self.enqueue_job(&mut priority_queue, ranked_job.class_key, next_job);
        }
        for (class_key, reservation) in &temporary_reservations {
            self.update_backfill_reservation(ProfileUpdate::Remove, *class_key, reservation);
        }
        start
    }
}

impl SearchWindow<'_> {
    /// Returns the reason why the job could never start, even on empty nodes, if there is one.
    pub fn find_unschedulable_reason(&self) -> Option<PendingReason> {
        let plan_request = self.plan_request;
        let check_fit = |should_include: &dyn Fn(&Node) -> bool| {
            check_fit_on_empty_nodes(
                &self.node_table.catalog,
                &plan_request.compiled_request,
                &self.node_table.build_node_templates(plan_request.partition, should_include),
            )
        };
        let is_permitted = |node: &Node| node.can_run_jobs_of(&plan_request.account);
        let is_in_indefinite_maintenance = |node: &Node| {
            self.overlaps_maintenance(node)
                && node.info.maintenance.is_some_and(|window| window.until.is_none())
        };
        let is_in_service = |node: &Node| is_permitted(node) && !is_in_indefinite_maintenance(node);
        let is_available =
            |node: &Node| node.is_available_to(plan_request.partition) && is_in_service(node);
        // Check from the smallest node set to the largest, so that an outage costs only one scan of
        // the entire site.
        let is_version_compatible =
            |node: &Node| is_available(node) && node.info.version >= plan_request.version;
        if check_fit(&|node| {
            is_version_compatible(node) && !node.is_in_cooldown_for(&plan_request.account)
        })
        .is_ok()
        {
            self.find_allowed_start().is_none().then(|| self.get_start_restriction())
        } else if self.node_table.has_account_restricted_nodes
            && check_fit(&is_version_compatible).is_ok()
        {
            Some(PendingReason::NodesCoolingDown(plan_request.account.clone()))
        } else if plan_request.version > Version::FIRST && check_fit(&is_available).is_ok() {
            Some(PendingReason::NodeVersion(plan_request.version))
        } else if check_fit(&is_in_service).is_ok() {
            let is_maintenance = plan_request.partition == Partition::Maintenance;
            Some(if is_maintenance {
                PendingReason::NoMaintenanceNode
            } else {
                PendingReason::NodesUnavailable
            })
        } else if check_fit(&is_permitted).is_ok() {
            Some(PendingReason::MaintenanceDeadline)
        } else {
            Some(
                check_fit(&|_| true)
                    .err()
                    .unwrap_or_else(|| PendingReason::Account(plan_request.account.clone())),
            )
        }
    }

    /// Returns the reason why [`Self::is_start_allowed`] is false.
    pub fn get_start_restriction(&self) -> PendingReason {
        match (self.plan_request.partition, &self.plan_request.dedicated_queue) {
            (Partition::Reservation(number), _) if self.start < self.plan_request.start_range.0 => {
                PendingReason::AwaitsReservation(number)
            }
            (Partition::Reservation(number), _) => PendingReason::ReservationOver(number),
            (_, Some(_)) => PendingReason::AwaitsDedicatedTime,
            (_, None) => PendingReason::CrossesDedicatedTime,
        }
    }
}
