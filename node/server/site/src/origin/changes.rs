//! Processes the `StateChange` queue that applying records fills.

use hansa_protocol::ResultClassification;

use super::depend::{
    delete_run_one_siblings, reevaluate_dependents_on_end, reevaluate_dependents_on_start,
};
use super::mail::{send_begin_mail, send_end_mail};
use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::state::{StateChange, TaskKey};

impl Origin {
    pub fn process_state_changes(&mut self, context: &mut LeaderContext<'_>, grid: GridView<'_>) {
        loop {
            let changes = context.state.take_changes();
            if changes.is_empty() {
                return;
            }
            for change in changes {
                self.handle_state_change(context, grid, change);
            }
        }
    }

    pub fn handle_state_change(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        change: StateChange,
    ) {
        match change {
            StateChange::Job(number) => {
                self.update_pending_count(context, grid, number);
                self.job_counts.record_change(number);
            }
            StateChange::Dequeued(number, class_id) => {
                self.dequeue_job(context, grid, number, class_id)
            }
            StateChange::Started(task_key) => {
                self.resolve_launch_failures(context, task_key, ResultClassification::NodeAtFault);
                send_begin_mail(context, task_key);
                reevaluate_dependents_on_start(context, task_key);
                self.notify_watching_peers(context, grid, task_key);
            }
            StateChange::TasksDeleted(task_key) => {
                self.resolve_launch_failures(context, task_key, ResultClassification::JobAtFault);
                reevaluate_dependents_on_end(context, task_key);
                self.notify_watching_peers(context, grid, task_key);
                self.wake_waiters(context, grid, task_key.number);
            }
            StateChange::AttemptFinished(task_key, attempt) => {
                context.emit_job_log(&attempt.id.job, attempt.describe_exit());
                self.untrack_attempt(context, grid, task_key, &attempt);
            }
            StateChange::Finished { status, job } => {
                context.emit_job_log(
                    &status.id,
                    status.comment.clone().filter(|_| status.execution.is_none()),
                );
                self.resolve_launch_failures(
                    context,
                    TaskKey::from_job_id(&status.id),
                    ResultClassification::JobAtFault,
                );
                send_end_mail(context, &status);
                reevaluate_dependents_on_end(context, TaskKey::from_job_id(&status.id));
                self.notify_watching_peers(context, grid, TaskKey::from_job_id(&status.id));
                self.wake_waiters(context, grid, status.id.number);
                if let Some(job) = job {
                    delete_run_one_siblings(context, &job, &status);
                    self.submit_next_occurrence(context, grid, &job, &status);
                }
            }
        }
    }
}
