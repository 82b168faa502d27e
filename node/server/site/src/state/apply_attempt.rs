//! Applies the origin's commands on a granted attempt.

use hansa_model::{AttemptPhase, AttemptResult, ExitReason, SuspensionTime};

use super::{
    ApplyEffects, Attempt, SiteState, StateChange, StateError, StopReason, StoredText, TaskKey,
};
use crate::record::{AttemptCommand, Disposition};
use crate::{AccountingRecord, StoreWrite};

impl SiteState {
    pub(super) fn apply_attempt_command(
        &mut self,
        task_key: TaskKey,
        command: &AttemptCommand,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let timestamp = self.timestamp;
        let attempt = &mut **self.attempts.get_mut(&task_key).ok_or(to_missing_error(task_key))?;
        match command {
            AttemptCommand::Placed(placed) => attempt.placed = Some(placed.clone()),
            AttemptCommand::Advance { phase, started } => {
                attempt.phase = phase.clone();
                effects
                    .changes
                    .extend(task_key.task.is_none().then_some(StateChange::Job(task_key.number)));
                if let (None, &Some(started)) = (attempt.started, started) {
                    attempt.started = Some(started);
                    let job = self.get_job_mut(task_key.number)?;
                    if let Some(tasks) = &mut job.tasks {
                        tasks.started_count += 1;
                    }
                    effects.changes.push(StateChange::Started(task_key));
                }
            }
            AttemptCommand::Signal(signal) => attempt.control.signals.push(*signal),
            AttemptCommand::Rerun => {
                attempt.control.stop = true;
                attempt.control.will_rerun =
                    *attempt.stop_reason.get_or_insert(StopReason::Rerun) == StopReason::Rerun;
            }
            AttemptCommand::Checkpoint => {
                attempt.control.checkpoint_count =
                    attempt.control.checkpoint_count.saturating_add(1)
            }
            &AttemptCommand::UpdateSuspension { count: sequence, total } => {
                attempt.suspension = SuspensionTime { sequence, total, updated_at: timestamp };
                let verb = if attempt.suspension.is_suspended() {
                    "suspended by preemption"
                } else {
                    "resumed"
                };
                let text = format!("{} is {verb} at {}", attempt.id.job, attempt.executor);
                self.get_job_mut(task_key.number)?.record_event(timestamp, text);
                effects.changes.push(StateChange::Job(task_key.number));
            }
            AttemptCommand::CheckpointFailed(count, cause) => {
                attempt.checkpoint_failures = *count;
                let text =
                    format!("{} goes on, since its checkpoint failed: {cause}", attempt.id.job);
                self.get_job_mut(task_key.number)?.record_event(timestamp, text);
            }
            AttemptCommand::Extend(total) => attempt.extension = attempt.extension.max(*total),
            AttemptCommand::SetBlocked(blocked) => attempt.blocked = Some(*blocked),
            AttemptCommand::Finish { result, disposition, is_confirmed } => {
                attempt.phase = AttemptPhase::Ended(result.clone());
                self.finish_attempt(task_key, result, disposition, *is_confirmed, effects)?;
            }
        }
        Ok(())
    }

    fn finish_attempt(
        &mut self,
        task_key: TaskKey,
        result: &AttemptResult,
        disposition: &Disposition,
        is_confirmed: bool,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let attempt = self.attempts.remove(&task_key).ok_or(to_missing_error(task_key))?;
        let view = self.get_job_view(task_key.number)?;
        // An unconfirmed attempt is accounted only if a late result arrives.
        if is_confirmed && result.exit_reason.is_known_exit() {
            effects.writes.push(StoreWrite::Accounting(Box::new(AccountingRecord {
                attempt: attempt.id.clone(),
                class: attempt.class.clone(),
                exec_site: attempt.executor.clone(),
                submitted: Some(view.job.submitted),
                ended: self.timestamp,
                usage: result.usage,
                exit_status: result.exit_reason.to_exit_status(),
                blocked: attempt.blocked,
            })));
        }
        effects.changes.push(StateChange::Job(task_key.number));
        match disposition {
            Disposition::Finish => self
                .move_to_history(view.build_final_status(task_key.task, Some(&attempt)), effects)?,
            _ => self.requeue_attempt(task_key, &attempt, result, disposition)?,
        }
        effects.changes.push(StateChange::AttemptFinished(task_key, attempt));
        Ok(())
    }

    fn requeue_attempt(
        &mut self,
        task_key: TaskKey,
        attempt: &Attempt,
        result: &AttemptResult,
        disposition: &Disposition,
    ) -> Result<(), StateError> {
        let view = self.get_job_view(task_key.number)?;
        let (timestamp, exit_reason) = (self.timestamp, &result.exit_reason);
        let prefix = StoredText::Requeued { job: &attempt.id.job, site: &attempt.executor };
        let event =
            format!("{prefix}{}{}", describe_requeue_reason(exit_reason), result.describe_files());
        if let Some(position) = task_key.task.and_then(|index| view.get_task_position(index)) {
            let tasks = self.get_array_progress_mut(task_key.number)?;
            match disposition {
                Disposition::DelayTask(delay) => {
                    tasks.delay_task(position, timestamp + *delay, &event)
                }
                Disposition::FailTask(cause) => tasks.hold_task(position, cause),
                _ => _ = tasks.waiting.insert(position),
            }
        }
        let job = self.get_job_mut(task_key.number)?;
        job.record_event(timestamp, event);
        let details = job.details_mut();
        details.rerun_count += u32::from(!exit_reason.is_not_started());
        match disposition {
            Disposition::Delay(delay) => details.retry_at = Some(timestamp + *delay),
            Disposition::Fail(cause) => details.error = Some(cause.clone()),
            Disposition::HoldAfterRestore => job.hold_after_restore(timestamp),
            Disposition::Requeue
            | Disposition::Finish
            | Disposition::DelayTask(_)
            | Disposition::FailTask(_) => {}
        }
        Ok(())
    }
}

fn to_missing_error(TaskKey { number, task }: TaskKey) -> StateError {
    StateError::NoAttempt { number, task }
}

fn describe_requeue_reason(exit_reason: &ExitReason) -> String {
    match exit_reason {
        ExitReason::LaunchFailed { cause, .. } => format!("not launched: {cause}"),
        ExitReason::Exited(_) | ExitReason::Signalled(_) => "stopped for a rerun".into(),
        _ => exit_reason.to_string(),
    }
}
