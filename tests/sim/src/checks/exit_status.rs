//! Checks that an origin reports a job's actual exit reason across restarts. A missing record is
//! never reported as success.

use hansa_model::{ExitReason, JobStatus};

use super::no_spurious_rerun::can_abandon_attempt;
use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle};
use crate::simulator::Simulator;

const GUARANTEE: Guarantee = Guarantee::ExitStatus;

/// Returns the reported exit reason of a finished job's last attempt, and its script's actual exit
/// reason.
fn get_exit_reasons<'a>(
    oracle: &'a Oracle,
    status: &'a JobStatus,
) -> Option<(&'a ExitReason, Option<&'a ExitReason>)> {
    let execution = status.execution.as_ref()?;
    let run = oracle.iter_primary_runs().find(|run| *run.get_attempt_id() == execution.attempt);
    let result = run.and_then(|run| run.result.as_ref());
    Some((&execution.result.as_ref()?.exit_reason, result.map(|result| &result.exit_reason)))
}

pub(super) fn check_status(oracle: &Oracle, job: &JobRecord, status: &JobStatus) -> CheckResult {
    let id = &status.id;
    let Some(((reported, actual), execution)) =
        get_exit_reasons(oracle, status).zip(status.execution.as_ref())
    else {
        let is_array = status.tasks.is_some();
        require!(is_array || status.exit_status != Some(0), "{id} succeeded with no attempt");
        return Ok(());
    };
    let is_valid = match reported {
        ExitReason::Lost(_) => {
            let attempt = &execution.attempt;
            !oracle.attempts.contains_key(attempt) || can_abandon_attempt(oracle, job, attempt)
        }
        // A restored origin can resend a grant for a run that its executor no longer has a record
        // of.
        _ if reported.is_not_started() => {
            actual.is_none() || oracle.has_restore_since_claim(&execution.attempt, job)
        }
        // Neither `Preempted` nor `Checkpointed` ends a job, unless the job was being deleted.
        ExitReason::Preempted => {
            job.modified_by_user && matches!(actual, Some(ExitReason::Signalled(_)))
        }
        ExitReason::Checkpointed => job.modified_by_user && actual == Some(reported),
        // The site stopped the script because the allocation expired on another node.
        ExitReason::OverLimit(_)
            if matches!(actual, Some(ExitReason::Signalled(_) | ExitReason::Checkpointed)) =>
        {
            oracle.has_secondary_allocation_expired(&execution.attempt)
        }
        _ => actual == Some(reported),
    };
    require!(is_valid, "{id} shows {reported:?}, and its true end is {actual:?}");
    require!(status.exit_status == reported.to_exit_status(), "{id} has the wrong exit status");
    Ok(())
}

/// Checks that a late result has corrected a job that was reported as lost.
pub(super) fn check_final_state(
    simulator: &Simulator,
    job: &JobRecord,
    status: &JobStatus,
) -> CheckResult {
    let oracle = &simulator.oracle;
    if let Some((ExitReason::Lost(cause), Some(actual @ ExitReason::Exited(_)))) =
        get_exit_reasons(oracle, status)
        && let Some(attempt) = status.execution.as_ref().map(|execution| &execution.attempt)
    {
        let may_be_lost =
            oracle.attempts[attempt].node_failed || oracle.has_restore_since_claim(attempt, job);
        // A multi-node job may have failed because one of its other nodes was lost.
        let is_multi_node = oracle.attempts[attempt].nodes.len() > 1;
        require!(
            may_be_lost || is_multi_node,
            "{} is still reported as lost ({cause}), but its script {actual}",
            status.id
        );
    }
    Ok(())
}
