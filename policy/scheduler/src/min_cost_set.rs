//! Finds the least-cost set of jobs on one node whose preemption covers its resource deficits.

use hansa_model::TimestampMs;
use hansa_model::policy::PreemptMode;

use crate::AllocationId;
use crate::request::{ResourceVector, get_amount};

/// Maximum number of search steps after the first solution. The search is exhaustive for up to five
/// jobs per node; with more, most sets are pruned.
const MAX_SEARCH_STEPS: u32 = 1000;

pub type PreemptionCost = u128;

pub struct PreemptionCandidate {
    pub id: AllocationId,
    pub end: TimestampMs,
    /// The possible preemption actions; never empty. Each action frees at least the resources of
    /// the previous action.
    pub actions: Vec<PreemptionAction>,
}

pub struct PreemptionAction {
    pub mode: PreemptMode,
    pub cost: PreemptionCost,
    pub freed_amounts: ResourceVector,
}

#[derive(Clone, Copy)]
pub struct ResourceDeficit {
    pub resource: usize,
    pub time: TimestampMs,
    pub amount: u64,
}

impl PreemptionCandidate {
    fn get_freed_amount(
        &self,
        action: &PreemptionAction,
        resource: usize,
        time: TimestampMs,
    ) -> u64 {
        if self.end > time { get_amount(&action.freed_amounts, resource) } else { 0 }
    }

    pub fn get_max_freed_amount(&self, resource: usize, time: TimestampMs) -> u64 {
        self.actions.last().map_or(0, |action| self.get_freed_amount(action, resource, time))
    }

    /// Sets to zero the cost of the actions up to `chosen`, which was already selected for another
    /// node.
    pub fn discount_chosen_actions(&mut self, chosen: Option<PreemptMode>) {
        let chosen_index = self.actions.iter().position(|action| Some(action.mode) == chosen);
        for action in self.actions.iter_mut().take(chosen_index.map_or(0, |index| index + 1)) {
            action.cost = 0;
        }
    }
}

type VictimSet = (PreemptionCost, Vec<(AllocationId, PreemptMode)>);

pub fn find_min_cost_set(
    candidates: &[PreemptionCandidate],
    deficits: &[ResourceDeficit],
) -> Option<VictimSet> {
    // Sort by cost per covered deficit, so that the first solution gives a tight bound.
    let mut order: Vec<&PreemptionCandidate> = candidates.iter().collect();
    order.sort_by_cached_key(|candidate| {
        let get_unit_cost = |action: &PreemptionAction| {
            let get_coverage = |deficit: &ResourceDeficit| {
                PreemptionCost::from(
                    candidate
                        .get_freed_amount(action, deficit.resource, deficit.time)
                        .min(deficit.amount),
                ) * 1024
                    / PreemptionCost::from(deficit.amount)
            };
            (action.cost << 4).checked_div(deficits.iter().map(get_coverage).sum())
        };
        candidate.actions.iter().filter_map(get_unit_cost).min().unwrap_or(PreemptionCost::MAX)
    });
    let mut search =
        MinCostSearch { chosen: Vec::new(), best: None, remaining_steps: MAX_SEARCH_STEPS };
    search.extend_solution(&order, deficits, 0);
    search.best
}

struct MinCostSearch {
    chosen: Vec<(AllocationId, PreemptMode)>,
    best: Option<VictimSet>,
    remaining_steps: u32,
}

impl MinCostSearch {
    fn extend_solution(
        &mut self,
        mut candidates: &[&PreemptionCandidate],
        deficits: &[ResourceDeficit],
        cost: PreemptionCost,
    ) {
        if deficits.iter().all(|deficit| deficit.amount == 0) {
            self.best = Some((cost, self.chosen.clone()));
            return;
        }
        let can_cover = |candidates: &[&PreemptionCandidate]| {
            deficits.iter().all(|deficit| {
                let freed = candidates.iter().map(|candidate| {
                    candidate.get_max_freed_amount(deficit.resource, deficit.time)
                });
                freed.fold(0, u64::saturating_add) >= deficit.amount
            })
        };
        while let Some((candidate, rest)) =
            candidates.split_first().filter(|_| can_cover(candidates))
        {
            for action in &candidate.actions {
                let cost = cost.saturating_add(action.cost);
                let reduces_deficit = |deficit: &ResourceDeficit| {
                    deficit.amount > 0
                        && candidate.get_freed_amount(action, deficit.resource, deficit.time) > 0
                };
                if self.best.as_ref().is_some_and(|best| best.0 <= cost)
                    || !deficits.iter().any(reduces_deficit)
                {
                    continue;
                }
                if self.best.is_some() {
                    let Some(remaining_steps) = self.remaining_steps.checked_sub(1) else { return };
                    self.remaining_steps = remaining_steps;
                }
                let reduce_deficit = |deficit: &ResourceDeficit| ResourceDeficit {
                    amount: deficit.amount.saturating_sub(candidate.get_freed_amount(
                        action,
                        deficit.resource,
                        deficit.time,
                    )),
                    ..*deficit
                };
                self.chosen.push((candidate.id, action.mode));
                self.extend_solution(
                    rest,
                    &deficits.iter().map(reduce_deficit).collect::<Vec<_>>(),
                    cost,
                );
                self.chosen.pop();
            }
            candidates = rest;
        }
    }
}
