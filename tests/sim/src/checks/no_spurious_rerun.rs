//! Checks that no job is stopped or rerun only because of a partition, a crash or a restart.

use hansa_model::AttemptId;

use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle, RunRecord};

const GUARANTEE: Guarantee = Guarantee::NoSpuriousRerun;

/// Whether an event has occurred that allows a site to treat the attempt as lost.
pub(super) fn can_abandon_attempt(oracle: &Oracle, job: &JobRecord, attempt: &AttemptId) -> bool {
    oracle.has_lease_expired(attempt, job)
        || oracle.attempts[attempt].node_failed
        || oracle.was_declared_lost(attempt, job)
        || oracle.has_restore_since_claim(attempt, job)
}

/// Only a rerunnable job in a lower-priority queue may be preempted, and only at a site with
/// preemption enabled.
fn can_preempt_attempt(oracle: &Oracle, job: &JobRecord, attempt: &AttemptId) -> bool {
    let is_lower = job.spec.queue.as_ref().is_none_or(|queue| queue.as_str() == "local");
    let executor = oracle.attempts[attempt].executor;
    job.spec.rerunnable
        && is_lower
        && executor.is_some_and(|site| oracle.preempting_sites.contains(&site))
}

pub(crate) fn check_stop(oracle: &Oracle, run: &RunRecord) -> CheckResult {
    let (job, attempt) = (oracle.get_job_by_name(&run.get_spec().name), run.get_attempt_id());
    require!(
        !run.launch.is_first_node
            || job.modified_by_user
            || can_abandon_attempt(oracle, job, attempt)
            || can_preempt_attempt(oracle, job, attempt)
            || oracle.has_secondary_allocation_expired(attempt),
        "{} is stopped on {} without a valid reason",
        attempt.job,
        run.node
    );
    Ok(())
}

pub(super) fn check_start(oracle: &Oracle, job: &JobRecord, run: &RunRecord) -> CheckResult {
    let id = &run.get_attempt_id().job;
    let others = oracle.iter_primary_runs().map(RunRecord::get_attempt_id);
    for other in others.filter(|other| other.job == *id && run.launch.is_first_node) {
        // A launch may be delayed so long that its job has already run elsewhere.
        let older = other.min(run.get_attempt_id());
        let has_cause = job.modified_by_user
            || can_abandon_attempt(oracle, job, older)
            || can_preempt_attempt(oracle, job, older);
        require!(has_cause, "{id} is rerun without a valid reason");
    }
    Ok(())
}
