//! Handles attempt statuses from executors, and decides a job's disposition when its attempt ends.

use hansa_model::{
    AttemptControl, AttemptPhase, AttemptResult, ExitReason, Invariant, JobId, SiteName,
};
use hansa_protocol::{AttemptStatus, DispatchMessage, ResultClassification};

use super::late_result::correct_history;
use super::{GridView, LastTelemetry, Origin};
use crate::context::{LeaderContext, Timer};
use crate::record::{AttemptCommand, Disposition};
use crate::state::{Attempt, StopReason, StoredText, TaskKey};

const MAX_CAUSE_CHARACTERS: usize = 500;

impl Origin {
    pub fn handle_attempt_status(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        executor: &SiteName,
        mut status: AttemptStatus,
    ) {
        status.phase.sanitize_texts();
        let Some(attempt) = context.state.find_current_attempt(&status.attempt, executor) else {
            return handle_superseded_status(context, executor, status);
        };
        let task_key = TaskKey::from_job_id(&status.attempt.job);
        if let AttemptPhase::Ended(result) = &mut status.phase {
            *result = attempt.reconcile_result(result.clone());
        }
        let is_changed = status.phase.get_sequence_number() > attempt.phase.get_sequence_number();
        let is_control_acknowledged = status.control.is_superset_of(&attempt.control);
        let is_extended = status.control.extension > attempt.extension;
        let (suspend_sequence, checkpoint_failures) =
            (attempt.suspension.sequence, attempt.checkpoint_failures);
        let blocked = status.blocked.filter(|_| status.blocked != attempt.blocked);
        let chunk_count = attempt.spec.request.chunks.len();
        let placed = status.placement.filter(|_| attempt.placed.is_none());
        if let Some(placed) = placed.filter(|placed| {
            placed.placement.iter().all(|slice| usize::from(slice.chunk) < chunk_count)
        }) {
            context.log_attempt_command(task_key, AttemptCommand::Placed(placed));
        }
        if let Some(command) = blocked.map(AttemptCommand::SetBlocked)
            && context.check_version(&command).is_ok()
        {
            context.log_attempt_command(task_key, command);
        }
        if is_extended {
            context.log_attempt_command(task_key, AttemptCommand::Extend(status.control.extension));
        }
        if status.control.suspend_sequence > suspend_sequence {
            let (count, total) = (status.control.suspend_sequence, status.suspended_time);
            context
                .log_attempt_command(task_key, AttemptCommand::UpdateSuspension { count, total });
        }
        if status.checkpoint_failures.0 > checkpoint_failures {
            let cause = status
                .checkpoint_failures
                .1
                .chars()
                .filter(|character| !character.is_control())
                .take(MAX_CAUSE_CHARACTERS);
            context.log_attempt_command(
                task_key,
                AttemptCommand::CheckpointFailed(status.checkpoint_failures.0, cause.collect()),
            );
        }
        if is_changed {
            let started = status.time_since_start.map(|elapsed| context.now.wall - elapsed);
            context.log_attempt_command(
                task_key,
                AttemptCommand::Advance { phase: status.phase.clone(), started },
            );
            self.process_state_changes(context, grid);
        }
        if let AttemptPhase::Ended(result) = status.phase {
            let classification = self.finish_attempt(context, grid, task_key, result, true);
            return context.send_to_site(
                executor,
                DispatchMessage::Acknowledge(status.attempt, classification),
            );
        }
        let is_unchanged = |last: &&LastTelemetry| {
            !is_changed
                && last.attempt_telemetry.telemetry.transfer == status.telemetry.telemetry.transfer
        };
        let last_progress = self
            .last_telemetry
            .get(&task_key)
            .filter(is_unchanged)
            .map_or(context.now.monotonic, |last| last.last_progress);
        self.last_telemetry
            .insert(task_key, LastTelemetry { attempt_telemetry: status.telemetry, last_progress });
        if is_control_acknowledged && !context.is_local_site(executor) {
            context.start_timer(Timer::Grant(task_key), context.intervals.keepalive);
        }
        self.wake_waiters(context, grid, task_key.number);
    }

    /// Ends an attempt. `is_confirmed` is false if its executor has not reported the end.
    pub(super) fn finish_attempt(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        task_key: TaskKey,
        mut result: AttemptResult,
        is_confirmed: bool,
    ) -> ResultClassification {
        let Some(attempt) = context.state.attempts.get(&task_key).cloned() else {
            return ResultClassification::None;
        };
        let disposition =
            self.decide_disposition(context, grid, &attempt, &result.exit_reason, is_confirmed);
        let is_in_error = matches!(disposition, Disposition::Fail(_) | Disposition::FailTask(_));
        let classification = if matches!(disposition, Disposition::Finish) {
            ResultClassification::Final
        } else {
            ResultClassification::None
        };
        if matches!(disposition, Disposition::Finish)
            && attempt.has_declined_results(&result.exit_reason)
        {
            let causes = [StoredText::ResultsDeclined.to_string()]
                .into_iter()
                .chain(result.stage_out_error.take());
            result.stage_out_error = Some(Vec::from_iter(causes).join("; "));
        }
        context.log_attempt_command(
            task_key,
            AttemptCommand::Finish { result, disposition, is_confirmed },
        );
        self.process_state_changes(context, grid);
        if is_in_error {
            self.wake_waiters(context, grid, task_key.number);
        }
        classification
    }

    fn decide_disposition(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        attempt: &Attempt,
        exit_reason: &ExitReason,
        is_confirmed: bool,
    ) -> Disposition {
        let job = context.state.jobs.get(&attempt.id.job.number);
        let is_deleted = job.is_some_and(|job| job.details().deletion_reason.is_some())
            || matches!(attempt.stop_reason, Some(StopReason::Delete(_)));
        let spec = &attempt.spec;
        // After a restore, both the origin and the executor may lack the record of an earlier run.
        let may_have_run =
            attempt.id.epoch != context.state.epoch && is_confirmed && !spec.rerunnable;
        match exit_reason {
            _ if is_deleted => Disposition::Finish,
            ExitReason::LaunchFailed { .. } if spec.interactive.is_some() => Disposition::Finish,
            _ if may_have_run
                && !exit_reason.is_known_exit()
                && Invariant::RestoredOrigin.is_enforced() =>
            {
                Disposition::HoldAfterRestore
            }
            ExitReason::LaunchFailed { cause, failure_source } => {
                self.decide_retry(context, grid, attempt, *failure_source, cause)
            }
            _ if attempt.is_retried(exit_reason) => Disposition::Requeue,
            _ => Disposition::Finish,
        }
    }

    /// Ends every attempt at `executor` on an operator's declaration that none runs there. Returns
    /// the affected jobs.
    pub fn mark_peer_lost(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        executor: &SiteName,
        cause: &str,
    ) -> Vec<JobId> {
        let mut jobs = Vec::new();
        for task_key in context.list_task_keys_at_executor(executor) {
            let Some(attempt) = context.state.attempts.get(&task_key) else { continue };
            jobs.push(attempt.id.job.clone());
            let logged_result = attempt.phase.get_result().cloned();
            let is_confirmed =
                logged_result.as_ref().is_some_and(|result| result.exit_reason.is_known_exit());
            self.finish_attempt(
                context,
                grid,
                task_key,
                AttemptResult::from_lost_attempt(logged_result, cause),
                is_confirmed,
            );
        }
        context.record_recovery_report(executor);
        jobs
    }
}

/// Responds to the status of a superseded attempt: stops it if it is running, acknowledges it if it
/// has ended.
fn handle_superseded_status(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    status: AttemptStatus,
) {
    if !context.is_local_site(&status.attempt.job.site)
        || context.is_adoption_possible(executor, &status.attempt)
    {
        return;
    }
    if let AttemptPhase::Ended(result) = &status.phase {
        correct_history(context, executor, &status.attempt, result, status.blocked);
        let row = context
            .get_history_row(TaskKey::from_job_id(&status.attempt.job))
            .and_then(|row| row.execution);
        let is_final = row.is_some_and(|execution| execution.attempt == status.attempt);
        let classification =
            if is_final { ResultClassification::Final } else { ResultClassification::None };
        context
            .send_to_site(executor, DispatchMessage::Acknowledge(status.attempt, classification));
    } else if !status.control.stop {
        let control = AttemptControl { stop: true, ..AttemptControl::default() };
        context.send_to_site(
            executor,
            DispatchMessage::UpdateControl { attempt: status.attempt, control },
        );
    }
}
