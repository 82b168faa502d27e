//! Selects the placement and least-cost victims that let a preempting job start now.
//!
//! For each node, the preemption cost of fitting one more chunk, two more, and so on is computed.
//! These options are passed to the matcher in ascending cost order until the job fits.
//! `min_cost_set` then finds the victims that the chosen placement requires.

use std::collections::BTreeMap;

use hansa_model::policy::{PreemptMode, PreemptRule};
use hansa_model::{EquivalenceClass, Resources, TimestampMs};

use crate::allocation::Allocation;
use crate::matcher::{self, ChunkPlacement, NodeResources};
use crate::min_cost_set::{
    self, PreemptionAction, PreemptionCandidate, PreemptionCost, ResourceDeficit,
};
use crate::node::Partition;
use crate::node_table::sum_node_amounts;
use crate::planner::SearchWindow;
use crate::request::{CPU_INDEX, ChunkGroup, ResourceVector, add_amounts, get_amount};
use crate::{AllocationId, Scheduler};

/// Cost shift per preemption mode, so that any number of victims in one mode cost less than one
/// victim in the next.
const COST_BITS_PER_MODE: usize = 42;

pub type Victims = BTreeMap<AllocationId, PreemptMode>;

impl Scheduler {
    pub(crate) fn select_victims(
        &self,
        window: SearchWindow,
        rule: &PreemptRule,
    ) -> Option<(Vec<ChunkPlacement>, Victims)> {
        if !window.is_start_allowed() {
            return None;
        }
        // In the common case the victims were selected in an earlier cycle and are already being
        // preempted.
        let search_victims =
            |only_pending| VictimSearch::new(self, window, rule, only_pending).find_victims();
        search_victims(true).or_else(|| search_victims(false))
    }

    pub(crate) fn is_preemptible_by(&self, class: &EquivalenceClass, rule: &PreemptRule) -> bool {
        rule.queues.contains(&class.queue) || (rule.guests && self.is_remote_job(class))
    }

    /// Returns the modes in which `allocation` can be preempted, with their costs. Each mode frees
    /// more resources than the previous mode.
    fn list_preemption_modes(
        &self,
        allocation: &Allocation,
        window: SearchWindow,
        rule: &PreemptRule,
    ) -> Vec<(PreemptMode, PreemptionCost)> {
        let (class, preemption, now) =
            (&allocation.spec.mapped_class.class, &allocation.spec.preemption, window.start);
        let mut modes = Vec::from_iter(preemption.pending_mode.map(|mode| (mode, 0)));
        let is_preemptible = self.is_preemptible_by(class, rule);
        for (mode_index, &mode) in rule.by.iter().enumerate().filter(|_| is_preemptible) {
            let frees_more = match modes.last() {
                None => {
                    mode != PreemptMode::Suspend
                        || self.can_finish_after_suspension(
                            allocation,
                            now,
                            window.plan_request.duration,
                        )
                }
                Some((last, _)) => *last == PreemptMode::Suspend && mode != PreemptMode::Suspend,
            };
            if frees_more && preemption.allows_mode(mode) {
                let lost_seconds = if mode == PreemptMode::Requeue {
                    now.duration_since(preemption.unsaved_work_since).as_secs()
                } else {
                    0
                };
                let lost_work = class
                    .request
                    .count_cpus()
                    .saturating_mul(lost_seconds + 1)
                    .min(u32::MAX.into());
                // The `+ 1` breaks ties in lost work in favor of the set with fewer jobs.
                modes.push((
                    mode,
                    (PreemptionCost::from(lost_work) * 4 + 1) << (COST_BITS_PER_MODE * mode_index),
                ));
            }
        }
        modes
    }
}

struct VictimSearch<'a> {
    window: SearchWindow<'a>,
    /// Preemption candidates by node index.
    candidates: BTreeMap<usize, Vec<PreemptionCandidate>>,
}

/// Resources that preemption could make available on one node.
struct PreemptionOption {
    unit_cost: PreemptionCost,
    node: usize,
    amounts: ResourceVector,
}

impl<'a> VictimSearch<'a> {
    fn new(
        scheduler: &Scheduler,
        window: SearchWindow<'a>,
        rule: &PreemptRule,
        only_pending: bool,
    ) -> Self {
        let (mut candidates, chunk_groups) =
            (BTreeMap::<_, Vec<_>>::new(), &window.plan_request.compiled_request.chunk_groups);
        let is_suitable = |node: usize| {
            chunk_groups.iter().any(|chunk_group| window.is_suitable(node, chunk_group))
        };
        for (&id, allocation) in &scheduler.allocations {
            let (preemption, iter_nodes) = (&allocation.spec.preemption, || {
                allocation.node_amounts.iter().map(|entry| entry.0)
            });
            if (only_pending && preemption.pending_mode.is_none())
                || allocation.partition != Partition::Main
                || !iter_nodes().any(is_suitable)
                || !iter_nodes().all(|node| window.node_table.nodes[node].info.is_reachable)
            {
                continue;
            }
            let mut modes = scheduler.list_preemption_modes(allocation, window, rule);
            modes.truncate(if only_pending { 1 } else { modes.len() });
            for (node, amounts) in allocation.node_amounts.iter().filter(|_| !modes.is_empty()) {
                let build_action = |&(mode, cost): &(PreemptMode, PreemptionCost)| {
                    let is_freed = |entry: &(usize, u64)| {
                        mode != PreemptMode::Suspend || preemption.is_released_on_suspend(entry.0)
                    };
                    PreemptionAction {
                        mode,
                        cost,
                        freed_amounts: amounts.iter().copied().filter(is_freed).collect(),
                    }
                };
                let actions = modes.iter().map(build_action).collect();
                candidates.entry(*node).or_default().push(PreemptionCandidate {
                    id,
                    end: allocation.end,
                    actions,
                });
            }
        }
        Self { window, candidates }
    }

    fn find_victims(mut self) -> Option<(Vec<ChunkPlacement>, Victims)> {
        let build_max_option = |&node| PreemptionOption {
            unit_cost: PreemptionCost::MAX,
            node,
            amounts: self.compute_max_free_amounts(node),
        };
        let max_options: Vec<PreemptionOption> =
            self.candidates.keys().map(build_max_option).collect();
        self.find_placement(Some(&max_options).filter(|options| !options.is_empty())?)?;

        let mut options = self.list_options(&max_options);
        options.sort_by_key(|option| option.unit_cost);
        // Heterogeneous chunks may together need more of one node than any chunk group does alone.
        options.extend(max_options);
        let counts: Vec<usize> = (0..options.len()).collect();
        let required_count =
            counts.partition_point(|&count| self.find_placement(&options[..count]).is_none());
        let chunk_placements = self.find_placement(&options[..required_count])?;

        let mut victims = Victims::new();
        for (node, requested) in
            sum_node_amounts(&self.window.plan_request.compiled_request, &chunk_placements)
        {
            let deficits = self.compute_deficits(node, &requested);
            let candidates = self.candidates.entry(node).or_default();
            for candidate in candidates.iter_mut() {
                candidate.discount_chosen_actions(victims.get(&candidate.id).copied());
            }
            for (id, mode) in min_cost_set::find_min_cost_set(candidates, &deficits)?.1 {
                let chosen = victims.entry(id).or_insert(mode);
                if *chosen == PreemptMode::Suspend {
                    *chosen = mode;
                }
            }
        }
        Some((chunk_placements, victims))
    }

    fn find_placement(&self, options: &[PreemptionOption]) -> Option<Vec<ChunkPlacement>> {
        let nodes = 0..self.window.node_table.nodes.len();
        matcher::place_chunks(
            &NodesAfterPreemption::new(self.window, options),
            &self.window.plan_request.compiled_request,
            nodes,
        )
    }

    fn list_options(&self, max_options: &[PreemptionOption]) -> Vec<PreemptionOption> {
        let (window, compiled_request, no_amounts) =
            (&self.window, &self.window.plan_request.compiled_request, ResourceVector::new());
        let (after_preemption, mut options) =
            (NodesAfterPreemption::new(self.window, max_options), Vec::new());
        for chunk_group in &compiled_request.chunk_groups {
            let count_fitting_now = |node| {
                matcher::count_fitting_chunks(
                    window,
                    compiled_request,
                    node,
                    chunk_group,
                    &no_amounts,
                )
            };
            let fit_count = (0..window.node_table.nodes.len())
                .map(count_fitting_now)
                .fold(0, u64::saturating_add);
            let missing_count = chunk_group.count.saturating_sub(fit_count).max(1);
            for (&node, candidates) in &self.candidates {
                let (current_count, max_count) = (
                    count_fitting_now(node),
                    matcher::count_fitting_chunks(
                        &after_preemption,
                        compiled_request,
                        node,
                        chunk_group,
                        &no_amounts,
                    ),
                );
                let max_extra = max_count.saturating_sub(current_count).min(missing_count);
                let powers_of_two =
                    std::iter::successors(Some(1u64), |extra_count| extra_count.checked_mul(2));
                for extra_count in powers_of_two
                    .take_while(|extra_count| *extra_count < max_extra)
                    .chain((max_extra > 0).then_some(max_extra))
                {
                    let mut amounts = ResourceVector::new();
                    add_amounts(&mut amounts, &chunk_group.amounts, current_count + extra_count);
                    if let Some((cost, _)) = min_cost_set::find_min_cost_set(
                        candidates,
                        &self.compute_deficits(node, &amounts),
                    ) {
                        options.push(PreemptionOption {
                            unit_cost: cost / PreemptionCost::from(extra_count),
                            node,
                            amounts,
                        });
                    }
                }
            }
        }
        options
    }

    /// Returns the amounts available on `node` if every candidate is preempted.
    fn compute_max_free_amounts(&self, node: usize) -> ResourceVector {
        let capacity = &self.window.node_table.nodes[node].main.capacity;
        let get_free_amount = |(resource, total): (usize, &u64)| {
            let get_remaining_usage = |(time, used): (TimestampMs, u64)| {
                let freed = self.candidates[&node]
                    .iter()
                    .map(|candidate| candidate.get_max_freed_amount(resource, time));
                freed.fold(used, u64::saturating_sub)
            };
            let used = self
                .iter_peak_candidates(node, resource)
                .map(get_remaining_usage)
                .max()
                .unwrap_or(0);
            let is_shared = self.requires_entire_resource(resource) && used > 0;
            (resource, if is_shared { 0 } else { total.saturating_sub(used) })
        };
        capacity.iter().enumerate().map(get_free_amount).collect()
    }

    fn compute_deficits(&self, node: usize, requested: &ResourceVector) -> Vec<ResourceDeficit> {
        let capacity = &self.window.node_table.nodes[node].main.capacity;
        let mut deficits = Vec::new();
        for &(resource, amount) in requested {
            let spare_capacity = if self.requires_entire_resource(resource) {
                0
            } else {
                capacity[resource].saturating_sub(amount)
            };
            let excess_points = self
                .iter_peak_candidates(node, resource)
                .filter(|(_, used)| *used > spare_capacity);
            deficits.extend(excess_points.map(|(time, used)| ResourceDeficit {
                resource,
                time,
                amount: used - spare_capacity,
            }));
        }
        deficits
    }

    fn requires_entire_resource(&self, resource: usize) -> bool {
        self.window.plan_request.compiled_request.is_exclusive && resource == CPU_INDEX
    }

    fn iter_peak_candidates(
        &self,
        node: usize,
        resource: usize,
    ) -> impl Iterator<Item = (TimestampMs, u64)> {
        let profile = &self.window.node_table.nodes[node].main.profiles[resource];
        profile.iter_peak_candidates(
            self.window.start,
            self.window.start + self.window.plan_request.duration,
        )
    }
}

/// The nodes' free resources after applying a set of preemption options.
struct NodesAfterPreemption<'a> {
    window: SearchWindow<'a>,
    options: BTreeMap<usize, Vec<&'a ResourceVector>>,
}

impl<'a> NodesAfterPreemption<'a> {
    fn new(window: SearchWindow<'a>, applied_options: &'a [PreemptionOption]) -> Self {
        let mut options = BTreeMap::<_, Vec<_>>::new();
        for option in applied_options {
            options.entry(option.node).or_default().push(&option.amounts);
        }
        Self { window, options }
    }
}

impl NodeResources for NodesAfterPreemption<'_> {
    fn get_free_amount(&self, node: usize, resource: usize) -> u64 {
        let freed_amounts = self.options.get(&node).into_iter().flatten();
        freed_amounts
            .map(|amounts| get_amount(amounts, resource))
            .fold(self.window.get_free_amount(node, resource), u64::max)
    }

    fn is_suitable(&self, node: usize, chunk_group: &ChunkGroup) -> bool {
        self.window.is_suitable(node, chunk_group)
    }

    fn get_attributes(&self, node: usize) -> &Resources {
        self.window.get_attributes(node)
    }
}
