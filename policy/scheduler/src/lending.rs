//! Lending limits: the amounts that the jobs of one peer, and all remote jobs together, may block.
//!
//! Running jobs, suspended jobs, open claims and backfill reservations all count. What an exclusive
//! job blocks depends on its nodes, so the matcher places it within the remaining budget.

use std::array;
use std::collections::BTreeMap;

use hansa_model::policy::Policy;
use hansa_model::{EquivalenceClass, SiteName, Text};
use serde::{Deserialize, Serialize};

use crate::blocked_amounts::{BLOCKED_RESOURCE_NAMES, BlockedAmounts};
use crate::empty_nodes::{NodeTemplate, place_within_budget};
use crate::node::Partition;
use crate::node_table::NodeTable;
use crate::planner::PlanRequest;
use crate::profile::ProfileUpdate;
use crate::reason::format_amount;
use crate::request::{CompiledRequest, ResourceCatalog};
use crate::{MappedClass, PendingReason, Scheduler};

/// The limits that a site applies to the jobs of one peer. The site sends them to that peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LendingLimits {
    /// The limits from `peers.NAME.lend`.
    peer: BlockedAmounts,
    /// The limits from `scheduling.guests.lend_percent`, which all peers share.
    total: BlockedAmounts,
}

impl Default for LendingLimits {
    fn default() -> Self {
        Self { peer: BlockedAmounts::UNLIMITED, total: BlockedAmounts::UNLIMITED }
    }
}

/// The amounts that count toward each field of a `LendingLimits`.
#[derive(Clone, Copy, Debug, Default)]
pub struct LentAmounts {
    peer: BlockedAmounts,
    total: BlockedAmounts,
}

/// The amounts that remote jobs block. Only peers that have a limit are counted.
#[derive(Debug, Default)]
pub struct LendingCounters {
    total: BlockedAmounts,
    by_peer: BTreeMap<SiteName, BlockedAmounts>,
}

impl LendingCounters {
    pub fn update_counters(
        &mut self,
        update: ProfileUpdate,
        peer: &SiteName,
        blocked: BlockedAmounts,
    ) {
        self.total.apply_update(update, blocked);
        self.by_peer.entry(peer.clone()).or_default().apply_update(update, blocked);
    }

    fn get_lent_amounts(&self, peer: &SiteName) -> LentAmounts {
        LentAmounts { peer: self.by_peer.get(peer).copied().unwrap_or_default(), total: self.total }
    }
}

impl LendingLimits {
    fn get_budget(&self, lent: LentAmounts) -> BlockedAmounts {
        let peer_budget = self.peer.combine_with(lent.peer, u64::saturating_sub);
        peer_budget.combine_with(self.total.combine_with(lent.total, u64::saturating_sub), u64::min)
    }

    /// Returns the scope, resource index and maximum of the first limit that `blocked` exceeds in
    /// addition to `lent`.
    fn find_exceeded_limit(
        &self,
        peer: &SiteName,
        lent: LentAmounts,
        blocked: BlockedAmounts,
    ) -> Option<(Text, usize, u64)> {
        for (is_total, limits, lent) in
            [(false, self.peer, lent.peer), (true, self.total, lent.total)]
        {
            for (index, max_amount) in limits.0.into_iter().enumerate() {
                if blocked.0[index] > max_amount.saturating_sub(lent.0[index]) {
                    let scope = if is_total {
                        "all remote jobs".into()
                    } else {
                        format!("site {peer}").into()
                    };
                    return Some((scope, index, max_amount));
                }
            }
        }
        None
    }

    /// Checks that a job of `peer` that blocks `blocked` fits in addition to `lent`.
    fn check_amounts(
        &self,
        peer: &SiteName,
        lent: LentAmounts,
        blocked: BlockedAmounts,
    ) -> Result<(), PendingReason> {
        let exceeded_alone = self.find_exceeded_limit(peer, LentAmounts::default(), blocked);
        let is_permanent = exceeded_alone.is_some();
        let Some((scope, index, max_amount)) =
            exceeded_alone.or_else(|| self.find_exceeded_limit(peer, lent, blocked))
        else {
            return Ok(());
        };
        let resource = Text::from(BLOCKED_RESOURCE_NAMES[index]);
        let max_amount = format_amount(&resource, max_amount);
        Err(if is_permanent {
            PendingReason::OverLimit { scope, resource, max_amount }
        } else {
            PendingReason::Limit { scope, resource, max_amount }
        })
    }

    /// Checks that a job of `peer` fits in addition to `lent` if the nodes from `build_templates`
    /// are empty. A request that does not fit those nodes at all passes.
    pub(crate) fn check_request<'a>(
        &self,
        peer: &SiteName,
        lent: LentAmounts,
        catalog: &ResourceCatalog,
        compiled_request: &CompiledRequest,
        build_templates: impl FnOnce() -> Vec<NodeTemplate<'a>>,
    ) -> Result<(), PendingReason> {
        let requested = compiled_request.chunk_groups.iter().flat_map(|chunk_group| {
            let amounts = chunk_group.amounts.iter();
            amounts.map(|&(resource, amount)| (resource, amount.saturating_mul(chunk_group.count)))
        });
        self.check_amounts(peer, lent, BlockedAmounts::from_consumables(catalog, requested))?;
        if !compiled_request.is_exclusive {
            return Ok(());
        }
        let mut templates = build_templates();
        // Smaller nodes come first, so that the pending reason describes the smallest placement.
        templates.sort_by_key(|template| template.exclusive_amounts);
        // Each larger budget only serves to find the limit that the previous one reflects.
        let budgets = [
            self.get_budget(lent),
            self.get_budget(LentAmounts::default()),
            BlockedAmounts::UNLIMITED,
        ];
        let place_within = |budget| place_within_budget(compiled_request, &templates, budget);
        let Some(blocked) = budgets.into_iter().find_map(place_within) else { return Ok(()) };
        match self.find_exceeded_limit(peer, LentAmounts::default(), blocked) {
            Some((scope, index, max_amount)) => {
                let resource = Text::from(BLOCKED_RESOURCE_NAMES[index]);
                Err(PendingReason::ExclusiveOverLimit {
                    scope,
                    blocked: format_amount(&resource, blocked.0[index]),
                    max_amount: format_amount(&resource, max_amount),
                    resource,
                })
            }
            None => self.check_amounts(peer, lent, blocked),
        }
    }
}

fn get_peer_limits(policy: &Policy, peer: &SiteName) -> BlockedAmounts {
    let limits = [
        policy.get_peer_term(peer, |terms| terms.lend.ncpus),
        policy.get_peer_term(peer, |terms| Some(terms.lend.mem?.0)),
        policy.get_peer_term(peer, |terms| terms.lend.ngpus),
        policy.get_peer_term(peer, |terms| Some(terms.lend.disk?.0)),
    ];
    BlockedAmounts(limits.map(|limit| limit.unwrap_or(u64::MAX)))
}

impl NodeTable {
    fn get_lending_limits(&self, peer: &SiteName) -> LendingLimits {
        let percent = u128::from(self.policy.scheduling.guests.lend_percent);
        let get_total_limit = |index: usize| match percent {
            100.. => u64::MAX,
            _ => (self.total_capacity[index] * percent / 100).try_into().unwrap_or(u64::MAX),
        };
        let total = BlockedAmounts(array::from_fn(get_total_limit));
        LendingLimits { peer: get_peer_limits(&self.policy, peer), total }
    }

    /// Returns the further amounts that jobs of `peer` may block.
    pub fn get_lending_budget(&self, peer: &SiteName) -> BlockedAmounts {
        self.get_lending_limits(peer).get_budget(self.lending_counters.get_lent_amounts(peer))
    }

    /// Checks that the lending limits allow one more job of `plan_request`, on suitable nodes.
    pub fn check_lending_budget(&self, plan_request: &PlanRequest) -> Result<(), PendingReason> {
        let Some(peer) = &plan_request.limited_peer else { return Ok(()) };
        self.check_lending(peer, self.lending_counters.get_lent_amounts(peer), plan_request)
    }

    fn check_lending(
        &self,
        peer: &SiteName,
        lent: LentAmounts,
        PlanRequest { compiled_request, account, .. }: &PlanRequest,
    ) -> Result<(), PendingReason> {
        let build_templates =
            || self.build_node_templates(Partition::Main, |node| node.can_run_jobs_of(account));
        let limits = self.get_lending_limits(peer);
        limits.check_request(peer, lent, &self.catalog, compiled_request, build_templates)
    }
}

impl Scheduler {
    pub fn get_lending_limits(&self, peer: &SiteName) -> LendingLimits {
        self.node_table.get_lending_limits(peer)
    }

    /// Checks that one job of `mapped_class` fits the lending limits if no other remote job runs.
    pub fn check_lending_limits(&self, mapped_class: &MappedClass) -> Result<(), PendingReason> {
        let Some(peer) = self.find_limited_peer(&mapped_class.class) else { return Ok(()) };
        let plan_request = self.build_plan_request(mapped_class)?;
        self.node_table.check_lending(peer, LentAmounts::default(), &plan_request)
    }

    /// Returns the origin of `class` if it is a peer to which a lending limit applies.
    pub(crate) fn find_limited_peer<'a>(
        &self,
        class: &'a EquivalenceClass,
    ) -> Option<&'a SiteName> {
        let origin = &class.owner.site;
        let is_limited = self.is_remote_job(class)
            && self.get_lending_limits(origin) != LendingLimits::default();
        is_limited.then_some(origin)
    }
}
