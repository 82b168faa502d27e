//! Checks that an attempt is committed or retried, never both, and never overwrites a later result.

use hansa_api::Assignment;
use hansa_model::{AttemptId, ExitReason};

use super::{CheckResult, Guarantee};
use crate::files::ResultWriter;
use crate::oracle::{JobRecord, Oracle, RunRecord};

const GUARANTEE: Guarantee = Guarantee::CommitOnce;

/// Whether a restore of the origin may have lost `attempt`. A restore loses state that no other
/// site can report back. From format version 2, a peer retains final statuses.
fn can_be_lost_by_restore(oracle: &Oracle, job: &JobRecord, attempt: &AttemptId) -> bool {
    let executor = oracle.attempts[attempt].executor.unwrap_or(job.site);
    let is_retained_by_peer = executor != job.site
        && [job.site, executor].iter().all(|site| oracle.current_version_sites.contains(site))
        && !oracle.restored_at.contains_key(&executor)
        && !oracle.was_declared_lost(attempt, job);
    oracle.restored_at.contains_key(&job.site) && !is_retained_by_peer
}

pub(super) fn check_start(oracle: &Oracle, job: &JobRecord, run: &RunRecord) -> CheckResult {
    let (attempt, id) = (run.get_attempt_id(), &run.get_attempt_id().job);
    for earlier in oracle
        .iter_primary_runs()
        .filter(|other| other.get_attempt_id().job == *id && other.get_attempt_id() < attempt)
    {
        let exit_reason = earlier.result.as_ref().map(|result| &result.exit_reason);
        let is_committed = oracle.files.staged_out.contains(earlier.get_attempt_id())
            && exit_reason != Some(&ExitReason::Checkpointed);
        require!(
            !is_committed || can_be_lost_by_restore(oracle, job, earlier.get_attempt_id()),
            "{id} runs again, though its results were staged out from {}",
            earlier.node
        );
    }
    Ok(())
}

pub(crate) fn check_stage_out(oracle: &Oracle, assignment: &Assignment) -> CheckResult {
    let (job, attempt) = (oracle.get_job_by_name(&assignment.spec.name), &assignment.attempt);
    let author = oracle.files.get_author(&attempt.job);
    // The origin measures an attempt's runtime on its wall clock, so a clock jump or a restore
    // exempts the attempt from the check.
    let is_exempt = oracle.has_clock_jumped || oracle.restored_at.contains_key(&job.site);
    require!(
        author <= Some(&ResultWriter::Attempt(attempt.clone())) || is_exempt,
        "{attempt:?} replaces the later result of {author:?}"
    );
    Ok(())
}
