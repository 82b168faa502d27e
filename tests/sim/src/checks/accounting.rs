//! Checks that each attempt that ran is accounted once at its origin and once at its executor, with
//! its actual usage.

use hansa_model::ExitReason;
use hansa_site::AccountingRecord;

use super::{CheckResult, Guarantee};
use crate::simulator::Simulator;

const GUARANTEE: Guarantee = Guarantee::Accounting;

pub(super) fn check_final_state(
    simulator: &Simulator,
    site: usize,
    rows: &[AccountingRecord],
) -> CheckResult {
    let (oracle, name) = (&simulator.oracle, &simulator.sites[site].name);
    for (index, row) in rows.iter().enumerate() {
        let id = &row.attempt.job;
        let is_first = rows[..index].iter().all(|earlier| earlier.attempt != row.attempt);
        require!(is_first, "{name} has two accounting records for one attempt of {id}");
        let run = oracle.iter_primary_runs().find(|run| *run.get_attempt_id() == row.attempt);
        let usage = run.and_then(|run| run.result.as_ref()).map(|result| result.usage);
        require!(
            usage == Some(row.usage),
            "{name} recorded usage {:?} for {id}, expected {usage:?}",
            row.usage
        );
    }
    for run in oracle.iter_primary_runs() {
        let (job, attempt) = (oracle.get_job_by_name(&run.get_spec().name), run.get_attempt_id());
        let has_result = run
            .result
            .as_ref()
            .is_some_and(|result| !matches!(result.exit_reason, ExitReason::Lost(_)));
        let may_be_lost =
            oracle.attempts[attempt].node_failed || oracle.has_restore_since_claim(attempt, job);
        let is_known = has_result && !may_be_lost && !oracle.was_declared_lost(attempt, job);
        // An attempt whose lease expired on any node is recorded as lost by the site that observed
        // the expiry.
        let is_leased = job.spec.rerun_after.is_some();
        let is_multi_node = oracle.attempts[attempt].nodes.len() > 1;
        let must_be_accounted = if site == job.site {
            !is_leased
        } else {
            site == run.site
                && !(is_leased && is_multi_node)
                && !simulator.sites[job.site].is_destroyed
        };
        let is_accounted = rows.iter().any(|row| row.attempt == *attempt);
        require!(
            is_accounted || !is_known || !must_be_accounted,
            "{name} has no accounting record for {attempt:?}"
        );
    }
    Ok(())
}
