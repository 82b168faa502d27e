//! Finds a job's placement at a given time, and its earliest start time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hansa_model::{DurationMs, QueueName, Resources, SiteName, TimestampMs, UserName, Version};

use crate::blocked_amounts::BlockedAmounts;
use crate::dedicated;
use crate::matcher::{self, ChunkPlacement, NodeResources};
use crate::node::{Node, Partition};
use crate::node_table::{NodeTable, sum_node_amounts};
use crate::profile::ResourceProfile;
use crate::request::{CPU_INDEX, ChunkGroup, CompiledRequest, ResourceVector};

/// Maximum number of start times tried for one job before the search fails.
const MAX_START_TIME_ATTEMPTS: u32 = 200;
/// Number of most constrained chunk groups that are used to find candidate start times.
const MAX_SWEPT_CHUNK_GROUPS: usize = 8;

/// The planner's input for one job.
#[derive(Clone, Debug)]
pub struct PlanRequest {
    pub compiled_request: CompiledRequest,
    pub partition: Partition,
    pub account: UserName,
    pub version: Version,
    /// Walltime plus staging, kill grace period and epilogue.
    pub duration: DurationMs,
    /// The job's queue, if the queue runs in dedicated time.
    pub dedicated_queue: Option<QueueName>,
    /// Half-open range of allowed start times. It is bounded only for advance reservations.
    pub start_range: (TimestampMs, TimestampMs),
    /// The job's origin, if it is a peer to which a lending limit applies.
    pub limited_peer: Option<SiteName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackfillReservation {
    pub start: TimestampMs,
    pub chunk_placements: Vec<ChunkPlacement>,
}

/// Constraints that a search ignores, to determine which one blocks a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IgnoredConstraints {
    Nothing,
    Reservations,
    ReservationsAndMaintenance,
}

/// A view of the node resources available to a job that starts at `start`.
#[derive(Clone, Copy)]
pub struct SearchWindow<'a> {
    pub node_table: &'a NodeTable,
    pub plan_request: &'a PlanRequest,
    pub start: TimestampMs,
    pub ignored: IgnoredConstraints,
    /// Upper bound on the start times that are searched.
    pub latest_start: TimestampMs,
    /// Whether each node matches the first chunk group's selector, if cached.
    selector_matches: Option<&'a [bool]>,
    /// The remaining lending budget, if the job is exclusive and has a lending limit.
    node_budget: Option<BlockedAmounts>,
}

impl NodeResources for SearchWindow<'_> {
    fn get_free_amount(&self, node: usize, resource: usize) -> u64 {
        let Some(node_partition) =
            self.node_table.nodes[node].get_partition(self.plan_request.partition)
        else {
            return 0;
        };
        let profile = &node_partition.profiles[resource];
        let used = match self.ignored {
            IgnoredConstraints::Nothing => profile.get_peak_usage(self.start, self.get_end()),
            _ => profile.get_allocated_at(self.start),
        };
        let is_shared =
            self.plan_request.compiled_request.is_exclusive && resource == CPU_INDEX && used > 0;
        if is_shared { 0 } else { node_partition.capacity[resource].saturating_sub(used) }
    }

    fn is_suitable(&self, node_index: usize, chunk_group: &ChunkGroup) -> bool {
        let node = &self.node_table.nodes[node_index];
        let avoids_maintenance = self.ignored == IgnoredConstraints::ReservationsAndMaintenance
            || !self.overlaps_maintenance(node);
        avoids_maintenance
            && self.is_node_eligible(node_index, chunk_group)
            && !self.has_overdue_allocation(node)
    }

    fn get_attributes(&self, node: usize) -> &Resources {
        &self.node_table.nodes[node].attributes
    }

    fn get_node_budget(&self) -> Option<BlockedAmounts> {
        self.node_budget
    }

    fn get_exclusive_amounts(&self, node: usize) -> BlockedAmounts {
        BlockedAmounts::from_exclusive_node(&self.node_table.nodes[node].main.capacity)
    }
}

impl<'a> SearchWindow<'a> {
    pub fn new(
        node_table: &'a NodeTable,
        plan_request: &'a PlanRequest,
        start: TimestampMs,
    ) -> Self {
        let selector = &plan_request.compiled_request.chunk_groups[0].selector;
        let selector_matches = if selector.is_unconstrained() {
            None
        } else {
            node_table.get_selector_matches(selector)
        };
        let is_exclusive = plan_request.compiled_request.is_exclusive;
        let limited_peer = plan_request.limited_peer.as_ref().filter(|_| is_exclusive);
        Self {
            node_budget: limited_peer.map(|peer| node_table.get_lending_budget(peer)),
            node_table,
            plan_request,
            start,
            ignored: IgnoredConstraints::Nothing,
            latest_start: TimestampMs::NEVER,
            selector_matches,
        }
    }

    fn with_start(self, start: TimestampMs) -> Self {
        Self { start, ..self }
    }

    fn get_end(&self) -> TimestampMs {
        self.start + self.plan_request.duration
    }

    pub fn overlaps_maintenance(&self, node: &Node) -> bool {
        let is_overlapping = |maintenance: hansa_model::MaintenanceWindow| {
            maintenance.overlaps_interval(self.start, self.get_end())
        };
        self.plan_request.partition.is_subject_to_maintenance()
            && node.info.maintenance.is_some_and(is_overlapping)
    }

    fn is_node_eligible(&self, node_index: usize, chunk_group: &ChunkGroup) -> bool {
        let node = &self.node_table.nodes[node_index];
        let is_selected = || match self.selector_matches {
            Some(matches)
                if std::ptr::eq(
                    chunk_group,
                    &self.plan_request.compiled_request.chunk_groups[0],
                ) =>
            {
                matches[node_index]
            }
            _ => chunk_group.selector.matches_node(&node.attributes),
        };
        node.is_available_to(self.plan_request.partition)
            && chunk_group.get_cpu_count() <= node.get_core_count()
            && node.can_run_jobs_of(&self.plan_request.account)
            && node.info.version >= self.plan_request.version
            && !node.is_in_cooldown_for(&self.plan_request.account)
            && is_selected()
            && (self.node_budget)
                .is_none_or(|budget| self.get_exclusive_amounts(node_index).fits_within(budget))
    }

    /// Whether an overdue job still occupies resources of the advance reservation on `node`.
    fn has_overdue_allocation(&self, node: &Node) -> bool {
        let is_overcommitted = |(profile, capacity): (&ResourceProfile, &u64)| {
            profile.get_allocated_at(self.start) > 0
                && profile.get_peak_usage(self.start, self.start + DurationMs(1)) > *capacity
        };
        matches!(self.plan_request.partition, Partition::Reservation(_))
            && node.main.profiles.iter().zip(&node.main.capacity).any(is_overcommitted)
    }

    /// Returns the earliest time at or after `start` when the job's queue allows it to start.
    pub fn find_allowed_start(&self) -> Option<TimestampMs> {
        let (plan_request, windows) =
            (self.plan_request, &self.node_table.policy.scheduling.dedicated);
        match plan_request.partition {
            Partition::Main => dedicated::find_earliest_start(
                windows,
                plan_request.dedicated_queue.as_ref(),
                self.start,
                plan_request.duration,
            ),
            _ => Some(self.start.max(plan_request.start_range.0))
                .filter(|start| *start < plan_request.start_range.1),
        }
    }

    pub fn is_start_allowed(&self) -> bool {
        self.find_allowed_start() == Some(self.start)
    }

    /// Finds a placement on any nodes, in node index order.
    pub fn find_any_placement(&self) -> Option<Vec<ChunkPlacement>> {
        matcher::place_chunks(
            self,
            &self.plan_request.compiled_request,
            0..self.node_table.nodes.len(),
        )
    }

    /// Finds a placement in the order of the node selection policy. `start` must be the current
    /// time.
    pub fn find_preferred_placement(&self) -> Option<Vec<ChunkPlacement>> {
        let (node_table, compiled_request) = (self.node_table, &self.plan_request.compiled_request);
        if self.plan_request.partition != Partition::Main {
            return self.is_start_allowed().then(|| self.find_any_placement())?;
        }
        if compiled_request.cpu_count > node_table.free_cpus || !self.is_start_allowed() {
            return None;
        }
        let min_chunk_cpus =
            compiled_request.chunk_groups.iter().map(ChunkGroup::get_cpu_count).min()?;
        // Heterogeneous chunks, or chunks with a node budget, may fit in one node order but not
        // another, so fall back to index order, which reservations use.
        let depends_on_order =
            compiled_request.chunk_groups.len() > 1 || self.node_budget.is_some();
        matcher::place_chunks(self, compiled_request, node_table.iter_free_nodes(min_chunk_cpus))
            .or_else(|| depends_on_order.then(|| self.find_any_placement())?)
    }

    /// Whether exactly `chunk_placements` fit.
    pub fn fits_placement(&self, chunk_placements: &[ChunkPlacement]) -> bool {
        let compiled_request = &self.plan_request.compiled_request;
        let mut used = std::collections::BTreeMap::<usize, ResourceVector>::new();
        let mut try_fit_chunks = |chunk_placement: &ChunkPlacement| {
            let (chunk_group, used) = (
                &compiled_request.chunk_groups[chunk_placement.group_index],
                used.entry(chunk_placement.node).or_default(),
            );
            let fit_count = matcher::count_fitting_chunks(
                self,
                compiled_request,
                chunk_placement.node,
                chunk_group,
                used,
            );
            crate::request::add_amounts(used, &chunk_group.amounts, chunk_placement.count);
            chunk_placement.count <= fit_count
        };
        let fits_lending_budget = |peer| {
            let node_amounts = sum_node_amounts(compiled_request, chunk_placements);
            let blocked = self.node_table.compute_blocked_amounts(&node_amounts);
            blocked.fits_within(self.node_table.get_lending_budget(peer))
        };
        self.is_start_allowed()
            && chunk_placements.iter().all(&mut try_fit_chunks)
            && self.plan_request.limited_peer.as_ref().is_none_or(fits_lending_budget)
    }

    /// Whether `chunk_placements` fit alongside the current allocations, ignoring reservations.
    pub fn fits_ignoring_reservations(self, chunk_placements: &[ChunkPlacement]) -> bool {
        Self { ignored: IgnoredConstraints::Reservations, ..self }.fits_placement(chunk_placements)
    }

    /// Finds the earliest start at or after `start`, assuming that every job runs for its full
    /// walltime.
    pub fn find_earliest_reservation(&self) -> Option<BackfillReservation> {
        let nodes = 0..self.node_table.nodes.len();
        match &self.plan_request.compiled_request.group {
            None => self.find_earliest_on_nodes(nodes),
            Some(name) => matcher::group_nodes_by_resource(self, name, nodes)
                .iter()
                .filter_map(|group| self.find_earliest_on_nodes(group.iter().copied()))
                .min_by_key(|reservation| reservation.start),
        }
    }

    fn find_earliest_on_nodes(
        mut self,
        nodes: impl Iterator<Item = usize> + Clone,
    ) -> Option<BackfillReservation> {
        let compiled_request = &self.plan_request.compiled_request;
        let mut failure_count = 0;
        for _ in 0..MAX_START_TIME_ATTEMPTS {
            self.start = self.find_allowed_start()?;
            let (candidate_start, mut ready_nodes) = (self.start, Vec::new());
            for chunk_group in compiled_request.chunk_groups.iter().take(MAX_SWEPT_CHUNK_GROUPS) {
                (self.start, ready_nodes) =
                    self.sweep_node_availability(chunk_group, nodes.clone())?;
            }
            let chunk_placements = match compiled_request.chunk_groups.len() {
                // Prefer the nodes that become free last, which leaves the others for backfill.
                // Those nodes alone may exceed a node budget.
                1 if self.is_start_allowed() && self.node_budget.is_none() => {
                    matcher::place_chunks_in_group(
                        &self,
                        compiled_request,
                        ready_nodes.into_iter().rev(),
                    )
                }
                _ if self.start > candidate_start => continue,
                _ => matcher::place_chunks_in_group(&self, compiled_request, nodes.clone()),
            };
            if let Some(chunk_placements) = chunk_placements {
                return Some(BackfillReservation { start: self.start, chunk_placements });
            }
            // Each chunk group fits alone, but not all together. Retry at later times, with an
            // exponentially growing step.
            self.start =
                self.find_later_change_time(nodes.clone(), (1 << (failure_count / 4).min(30)) - 1)?;
            failure_count += 1;
        }
        None
    }

    /// Returns the profile change time after `start` that follows `skip_count` earlier change
    /// times, or the last change time if there are fewer.
    fn find_later_change_time(
        &self,
        nodes: impl Iterator<Item = usize>,
        skip_count: usize,
    ) -> Option<TimestampMs> {
        let changes = nodes.flat_map(|node_index| {
            let node = &self.node_table.nodes[node_index];
            let node_partition = node.get_partition(self.plan_request.partition).into_iter();
            let maintenance_end = node.info.maintenance.and_then(|maintenance| maintenance.until);
            node_partition
                .flat_map(|node_partition| node_partition.profiles[CPU_INDEX].iter_change_times())
                .chain(maintenance_end)
        });
        let mut changes: Vec<TimestampMs> = changes.filter(|time| *time > self.start).collect();
        let index = skip_count.min(changes.len().checked_sub(1)?);
        Some(*changes.select_nth_unstable(index).1)
    }

    /// Returns the earliest time at which all chunks of `chunk_group` fit, and the nodes that then
    /// have capacity.
    ///
    /// A min-heap holds, for each node, the time at which it could fit one more chunk than its
    /// current count. A count can also decrease as the window moves into a reservation, so all
    /// counts are recomputed whenever their sum is sufficient.
    fn sweep_node_availability(
        &self,
        chunk_group: &ChunkGroup,
        nodes: impl Iterator<Item = usize>,
    ) -> Option<(TimestampMs, Vec<usize>)> {
        let compiled_request = &self.plan_request.compiled_request;
        let nodes = nodes.filter(|&node| self.is_node_eligible(node, chunk_group));
        if chunk_group.count == 1 {
            return self
                .find_first_available_node(chunk_group, nodes)
                .map(|(time, node)| (time, vec![node]));
        }
        let build_first_event = |node| {
            Some(Reverse((self.find_node_start_time(node, chunk_group, 1)?, node, usize::MAX)))
        };
        let mut events: BinaryHeap<_> = nodes.filter_map(build_first_event).collect();
        // For each node with capacity so far: its index, its chunk count and the time of its next
        // event.
        let mut node_counts: Vec<(usize, u64, Option<TimestampMs>)> = Vec::new();
        let mut total = 0;
        while let Some(Reverse((time, node, mut entry_index))) = events.pop() {
            if entry_index == usize::MAX {
                entry_index = node_counts.len();
                node_counts.push((node, 0, Some(time)));
            }
            if node_counts[entry_index].2 != Some(time) {
                continue;
            }
            let window = self.with_start(time);
            let mut update_fit_count = |entry_index: usize, is_due: bool| {
                let (node, count, next_event_time) = &mut node_counts[entry_index];
                let fit_count = matcher::count_fitting_chunks(
                    &window,
                    compiled_request,
                    *node,
                    chunk_group,
                    &ResourceVector::new(),
                );
                if is_due || fit_count != *count {
                    total = total - *count + fit_count;
                    *count = fit_count;
                    let is_saturated = fit_count == chunk_group.count
                        || (compiled_request.is_scattered && fit_count == 1);
                    let later_window = window.with_start(time + DurationMs(1));
                    *next_event_time = if is_saturated {
                        None
                    } else {
                        later_window.find_node_start_time(*node, chunk_group, fit_count + 1)
                    };
                    events.extend(next_event_time.map(|next| Reverse((next, *node, entry_index))));
                }
                (total >= chunk_group.count).then_some(node_counts.len())
            };
            if let Some(entry_count) = update_fit_count(entry_index, true)
                && (0..entry_count)
                    .map(|entry_index| update_fit_count(entry_index, false))
                    .fold(None, |_, last_result| last_result)
                    .is_some()
            {
                let ready_nodes =
                    node_counts.iter().filter(|entry| entry.1 > 0).map(|entry| entry.0);
                return Some((time, ready_nodes.collect()));
            }
        }
        None
    }

    fn find_first_available_node(
        mut self,
        chunk_group: &ChunkGroup,
        nodes: impl Iterator<Item = usize>,
    ) -> Option<(TimestampMs, usize)> {
        let mut earliest_match = None;
        for node in nodes {
            if let Some(time) = self.find_node_start_time(node, chunk_group, 1) {
                (earliest_match, self.latest_start) = (Some((time, node)), time - DurationMs(1));
            }
            if self.latest_start < self.start {
                break;
            }
        }
        earliest_match
    }

    /// Returns the earliest time at or after `start` when `count` chunks fit on the node.
    fn find_node_start_time(
        &self,
        node_index: usize,
        chunk_group: &ChunkGroup,
        count: u64,
    ) -> Option<TimestampMs> {
        let node = &self.node_table.nodes[node_index];
        let node_partition = node.get_partition(self.plan_request.partition)?;
        let mut window = *self;
        // Iterate over the resources until all of them yield the same start time.
        let mut satisfied_count = 0;
        for &(resource, amount) in chunk_group.amounts.iter().cycle() {
            let spare_capacity =
                node_partition.capacity[resource].checked_sub(amount.checked_mul(count)?)?;
            let max_usage =
                if self.plan_request.compiled_request.is_exclusive && resource == CPU_INDEX {
                    0
                } else {
                    spare_capacity
                };
            let start = node_partition.profiles[resource].find_earliest_start(
                window.start..=self.latest_start,
                self.plan_request.duration,
                max_usage,
            )?;
            satisfied_count = if start == window.start { satisfied_count + 1 } else { 1 };
            window.start = start;
            if window.overlaps_maintenance(node) {
                (window.start, satisfied_count) = (node.info.maintenance?.until?, 0);
            } else if window.has_overdue_allocation(node) {
                let changes = node.main.profiles[CPU_INDEX].iter_change_times();
                (window.start, satisfied_count) = (changes.filter(|time| *time > start).min()?, 0);
            }
            if satisfied_count == chunk_group.amounts.len() {
                break;
            }
        }
        Some(window.start)
    }
}
