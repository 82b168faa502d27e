//! Decides whether an attempt is committed or retried; it is never both.
//!
//! The commit point is the logged exit of the attempt's processes. After the commit point the exit
//! reason is fixed, no rerun can be requested, and the lease has ended. No file is staged out
//! before the logged exit is durable.

use hansa_api::StageOutConstraints;
use hansa_model::{AttemptResult, ExitReason, Invariant, JobStatus, RequestError};

use crate::context::LeaderContext;
use crate::state::{Attempt, StopReason, TaskKey};

impl Attempt {
    /// Whether the attempt exited but was not allowed to stage out its results.
    pub fn has_declined_results(&self, exit_reason: &ExitReason) -> bool {
        self.control.will_rerun
            && !self.spec.files.stage_out.is_empty()
            && matches!(exit_reason, ExitReason::Exited(_))
    }

    /// Whether the job runs again after this attempt, unless it is deleted.
    pub fn is_retried(&self, exit_reason: &ExitReason) -> bool {
        match exit_reason {
            _ if self.stop_reason == Some(StopReason::Rerun) => true,
            ExitReason::Checkpointed | ExitReason::Preempted => self.spec.rerunnable,
            ExitReason::Lost(_) => {
                self.spec.rerunnable || !Invariant::LostAttemptEndsJob.is_enforced()
            }
            ExitReason::Exited(_) | ExitReason::Signalled(_) | ExitReason::OverLimit(_) => false,
            ExitReason::NotStarted(_) | ExitReason::LaunchFailed { .. } => true,
        }
    }

    /// Returns `reported`, with the already logged exit reason if there is one.
    pub fn reconcile_result(&self, reported: AttemptResult) -> AttemptResult {
        match (
            self.phase.get_result().filter(|_| Invariant::CommitBeforeStageOut.is_enforced()),
            &reported.exit_reason,
        ) {
            (Some(logged), ExitReason::Lost(cause)) if logged.exit_reason.is_known_exit() => {
                AttemptResult::from_lost_attempt(Some(logged.clone()), cause)
            }
            (Some(logged), _) => {
                AttemptResult { exit_reason: logged.exit_reason.clone(), ..reported }
            }
            (None, _) => reported,
        }
    }
}

/// Returns the stage-out constraints for the last attempt of the job with `status`.
pub(crate) fn decide_stage_out_constraints(
    context: &LeaderContext<'_>,
    status: &JobStatus,
) -> Result<StageOutConstraints, RequestError> {
    let protect_since = |start| {
        Invariant::PreserveChangedFiles
            .is_enforced()
            .then(|| context.now.wall.duration_since(start))
    };
    let started = status.execution.as_ref().and_then(|execution| execution.started_at);
    let Some(attempt) = context.state.attempts.get(&TaskKey::from_job_id(&status.id)) else {
        // The job has finished, so its owner may have resubmitted it and written newer files.
        let protected_period = protect_since(started.unwrap_or(status.submitted_at));
        return Ok(StageOutConstraints { skips_results: false, protected_period });
    };
    if !Invariant::CommitBeforeStageOut.is_enforced() {
        return Ok(StageOutConstraints::default());
    }
    let Some(AttemptResult { exit_reason, .. }) = attempt.phase.get_result() else {
        return Err(RequestError::from_unreachable(format!(
            "the report that {} has ended",
            status.id
        )));
    };
    // The next attempt restarts from the checkpoint and needs the files staged out with it.
    let is_continued = *exit_reason == ExitReason::Checkpointed && attempt.stop_reason.is_none();
    let skips_results =
        attempt.control.will_rerun || attempt.is_retried(exit_reason) && !is_continued;
    let is_committed =
        !skips_results && attempt.stop_reason.is_none() && exit_reason.is_known_exit();
    let start = started.map_or(attempt.granted_at, |started| started.min(attempt.granted_at));
    let protected_period = protect_since(start).filter(|_| !is_committed);
    Ok(StageOutConstraints { skips_results, protected_period })
}
