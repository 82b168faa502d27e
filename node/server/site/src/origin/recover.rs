//! Recovery of a restored origin: it queries every executor for the attempts granted after the
//! backup.

use hansa_model::{AttemptId, Epoch, SiteName};
use hansa_protocol::{AttemptRange, AttemptStatus};

use super::{GridView, Origin};
use crate::context::LeaderContext;

impl Origin {
    pub fn handle_recovery_report(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        executor: &SiteName,
        epoch: Epoch,
        mut statuses: Vec<AttemptStatus>,
        remaining_range: Option<AttemptRange>,
    ) {
        let unreported = context.unreported_ranges.get(executor);
        let is_repeated = remaining_range
            .zip(unreported)
            .is_some_and(|(remaining, known)| remaining.last >= known.last);
        if epoch != context.state.epoch || !context.is_report_pending(executor) || is_repeated {
            return;
        }
        // Of two attempts of one job, the later takes precedence.
        statuses.sort_by(|left, right| right.attempt.cmp(&left.attempt));
        for status in &statuses {
            if should_adopt_attempt(context, &status.attempt) {
                self.log_grant(context, grid, status.attempt.clone(), executor, None);
            }
        }
        match remaining_range {
            Some(remaining) => {
                context.unreported_ranges.insert(executor.clone(), remaining);
                context.request_recovery_report(executor);
            }
            None => context.record_recovery_report(executor),
        }
        for status in statuses {
            self.handle_attempt_status(context, grid, executor, status);
        }
    }
}

fn should_adopt_attempt(context: &LeaderContext<'_>, attempt: &AttemptId) -> bool {
    let (job, task) = (&attempt.job, attempt.job.kind.get_task_index());
    let Some(view) = context.state.find_job(job.number).filter(|view| view.get_id(task) == *job)
    else {
        return false;
    };
    let is_latest = view.is_pending(task)
        || view.get_attempt(task).is_some_and(|current| current.id < *attempt);
    let recovery = context.state.recovery.as_ref();
    is_latest
        && attempt.epoch != context.state.epoch
        && recovery.is_some_and(|recovery| recovery.is_granted_after_backup(attempt))
}
