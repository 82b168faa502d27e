//! Checks that the remote jobs at a site never block more than the site lends, to each peer and in
//! total.

use super::{CheckResult, Guarantee};
use crate::lending::{LENDING_KEYS, compute_blocked_amounts};
use crate::oracle::RunRecord;
use crate::scenario::SiteScenario;
use crate::simulator::Simulator;

const GUARANTEE: Guarantee = Guarantee::LendingLimits;

/// Checks the limits when `new_run` starts. No other step increases a sum, since suspended runs
/// count in full, so the limits then hold after every step.
pub(crate) fn check_lending_limits(simulator: &Simulator, new_run: &RunRecord) -> CheckResult {
    let oracle = &simulator.oracle;
    let get_job = |run: &RunRecord| oracle.get_job_by_name(&run.get_spec().name);
    // A `lost` declaration or a restore can make the site forget a run.
    let is_counted = |run: &&RunRecord| {
        run.site == new_run.site
            && run.launch.assignment.is_remote
            && !oracle.was_declared_lost(run.get_attempt_id(), get_job(run))
            && !oracle.has_restore_since_claim(run.get_attempt_id(), get_job(run))
    };
    let (origin, id) = (get_job(new_run).site, &new_run.get_attempt_id().job);
    let SiteScenario { lending, node_count, .. } = &simulator.scenario.sites[new_run.site];
    for (index, key) in LENDING_KEYS.into_iter().enumerate() {
        let (mut peer_amount, mut total_amount) = (0, 0);
        for run in oracle.iter_active_runs().chain([new_run]).filter(is_counted) {
            let amount = compute_blocked_amounts(&run.get_spec().request)[index];
            total_amount += amount;
            peer_amount += if get_job(run).site == origin { amount } else { 0 };
        }
        if let Some(limit) = lending.get_peer_limit(origin, index) {
            require!(
                peer_amount <= limit,
                "with {id}, its origin's jobs block {peer_amount} {key}, and the limit is {limit}"
            );
        }
        if let Some(limit) = lending.get_total_limit(*node_count as u64, index) {
            require!(
                total_amount <= limit,
                "with {id}, remote jobs block {total_amount} {key}, and the limit is {limit}"
            );
        }
    }
    Ok(())
}
