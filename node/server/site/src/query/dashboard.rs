//! Data for the dashboard: planned starts and active transfers.

use hansa_api::{PlannedStart, TransferView};
use hansa_model::AttemptPhase;

use super::QueryView;

const MAX_PLANNED_STARTS: usize = 2000;

impl QueryView<'_> {
    pub fn list_planned_starts(&self) -> Vec<PlannedStart> {
        let planned =
            self.context.scheduler.iter_planned_starts().take(MAX_PLANNED_STARTS).map(|plan| {
                let class_queue = self.origin.class_queues().get(&plan.mapped_class.id);
                let job_counts = class_queue.into_iter().flat_map(|class_queue| &class_queue.jobs);
                let mut numbers =
                    job_counts.flat_map(|(&number, &count)| (0..count).map(move |_| number));
                PlannedStart {
                    job: numbers
                        .nth(plan.position)
                        .and_then(|number| self.context.state.find_job(number))
                        .map(|view| view.get_id(None)),
                    class: plan.mapped_class.class.clone(),
                    placement: plan.placement,
                    start: plan.start,
                    end: plan.end,
                }
            });
        planned.collect()
    }

    /// Returns this site's jobs with a stage-in or stage-out in progress.
    pub fn list_transfers(&self) -> Vec<TransferView> {
        let transfers = self.context.state.attempts.iter().filter_map(|(task_key, attempt)| {
            let last_telemetry = self.origin.last_telemetry().get(task_key);
            let progress =
                last_telemetry.and_then(|last| last.attempt_telemetry.telemetry.transfer);
            let is_copying =
                progress.is_some() || matches!(attempt.phase, AttemptPhase::Exiting(_));
            let last_progress =
                last_telemetry.map_or(self.context.elected_at.monotonic, |last| last.last_progress);
            is_copying.then(|| TransferView {
                job: attempt.id.job.clone(),
                site: attempt.executor.clone(),
                progress,
                stalled_for: self.context.now.monotonic.duration_since(last_progress),
            })
        });
        transfers.collect()
    }
}
