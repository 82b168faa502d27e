//! Builds a job's status from the replicated state alone.

use hansa_model::{
    AttemptInfo, AttemptPhase, DurationMs, JobEvent, JobState, JobStatus, JobSummary,
    ResourceUsage, TaskCounts, TimestampMs,
};

use super::{Attempt, JobView, StopReason};

impl JobView<'_> {
    /// Returns the state of the job or `task`. A finished task is `SubjobFinished`; its result is in
    /// history.
    pub fn get_state(&self, task: Option<u32>, now: TimestampMs) -> JobState {
        let is_array = self.job.tasks.is_some() && task.is_none();
        let is_held =
            self.job.get_effective_holds().is_any_set() || self.find_running_sibling().is_some();
        match self.get_attempt(task) {
            Some(attempt) if matches!(attempt.phase, AttemptPhase::Exiting(_)) => JobState::Exiting,
            Some(attempt) if attempt.suspension.is_suspended() => JobState::Suspended,
            Some(_) => JobState::Running,
            None if task.is_some() && !self.is_pending(task) => JobState::SubjobFinished,
            None if is_array && self.count_granted() > 0 => JobState::ArrayBegun,
            None if is_held => JobState::Held,
            None if let Some(state) = self.get_deferral(task) => state,
            None if self.get_earliest_start().is_some_and(|start| start > now) => JobState::Waiting,
            None if is_array && self.has_begun() => JobState::ArrayBegun,
            None => JobState::Queued,
        }
    }

    /// Whether a task of this array has started.
    pub fn has_begun(&self) -> bool {
        self.job.tasks.as_ref().is_some_and(|tasks| tasks.started_count > 0)
    }

    pub fn build_summary(&self, task: Option<u32>, now: TimestampMs) -> JobSummary {
        let attempt = self.get_attempt(task);
        JobSummary {
            id: self.get_id(task),
            name: self.spec.name.clone(),
            owner: self.class.owner.name.clone(),
            queue: Some(self.class.queue.clone()),
            state: self.get_state(task, now),
            cpu_time: attempt.map(|_| DurationMs::ZERO),
            exec_site: attempt.map(|attempt| attempt.executor.clone()),
            exit_status: None,
        }
    }

    pub fn build_status(&self, task: Option<u32>, now: TimestampMs) -> JobStatus {
        self.build_status_with(task, self.get_attempt(task), self.get_state(task, now))
    }

    /// Builds the history row. `last` is the final attempt, or `None` if the job finishes while
    /// pending.
    pub(super) fn build_final_status(
        &self,
        task: Option<u32>,
        last: Option<&Attempt>,
    ) -> JobStatus {
        let now = self.state.timestamp;
        let mut status = self.build_status_with(task, last, JobState::Finished);
        (status.finished_at, status.modified_at, status.payload) = (Some(now), now, None);
        let exit_reason =
            last.and_then(|attempt| attempt.phase.get_result()).map(|result| &result.exit_reason);
        let deletion_reason = match last.and_then(|attempt| attempt.stop_reason.as_ref()) {
            Some(StopReason::Delete(reason)) => Some(reason),
            _ => self.job.details().deletion_reason.as_ref(),
        };
        status.exit_status = match status.tasks {
            Some(counts) => self.has_begun().then(|| (counts.failed > 0).into()),
            None => exit_reason.and_then(|exit_reason| exit_reason.to_exit_status()),
        };
        let exit_description = match status.tasks {
            Some(counts) => {
                let undelivered = self.job.tasks.as_ref().and_then(|tasks| tasks.first_undelivered);
                let hint = undelivered.map(|index| {
                    format!(
                        "; some have files that were not delivered, see {}",
                        self.get_id(Some(index))
                    )
                });
                Some(counts.describe_successes() + &hint.unwrap_or_default())
            }
            None => last.and_then(Attempt::describe_exit),
        };
        status
            .events
            .extend(exit_description.clone().map(|text| JobEvent { timestamp: now, text }));
        status.comment = Some(
            deletion_reason
                .cloned()
                .into_iter()
                .chain(exit_description)
                .collect::<Vec<_>>()
                .join("; "),
        );
        status
    }

    fn build_status_with(
        &self,
        task: Option<u32>,
        attempt: Option<&Attempt>,
        state: JobState,
    ) -> JobStatus {
        let details = self.job.details();
        let may_have_run = |attempt: &Attempt| {
            attempt.phase.get_result().is_none_or(|result| !result.exit_reason.is_not_started())
        };
        let text = format!("submitted by {} to queue {}", self.class.owner, self.class.queue);
        let mut events = vec![JobEvent { timestamp: self.job.submitted, text }];
        // An array's events are not repeated in each of its tasks.
        events.extend(details.events.iter().filter(|_| task.is_none()).cloned());
        events.extend(attempt.into_iter().flat_map(Attempt::iter_events));
        events[1..].sort_by_key(|event| event.timestamp);
        JobStatus {
            id: self.get_id(task),
            owner: self.class.owner.clone(),
            // A task keeps the spec that it was granted with, even if its array is altered.
            spec: attempt
                .filter(|_| task.is_some())
                .map_or(self.spec, |attempt| &attempt.spec)
                .clone(),
            payload: Some(self.job.payload),
            state,
            holds: self.job.get_effective_holds(),
            submitted_at: self.job.submitted,
            modified_at: events
                .iter()
                .map(|event| event.timestamp)
                .max()
                .unwrap_or(self.job.submitted),
            finished_at: None,
            run_count: task.map_or(details.rerun_count, |_| 0)
                + u32::from(attempt.is_some_and(may_have_run)),
            execution: attempt.map(Attempt::to_attempt_info),
            exit_status: None,
            comment: None,
            error: self.get_error(task).cloned(),
            estimated_start: None,
            tasks: self.count_tasks().filter(|_| task.is_none()),
            events,
        }
    }

    fn count_tasks(&self) -> Option<TaskCounts> {
        let tasks = self.job.tasks.as_ref()?;
        let attempts = self.state.iter_job_attempts(self.number);
        let exiting =
            attempts.filter(|(_, attempt)| attempt.phase.get_result().is_some()).count() as u32;
        Some(TaskCounts {
            queued: tasks.count_pending() as u32,
            running: self.count_granted() as u32 - exiting,
            exiting,
            done: tasks.finished_count,
            failed: tasks.failed_count,
        })
    }
}

impl Attempt {
    fn to_attempt_info(&self) -> AttemptInfo {
        let (placed, result) = (self.placed.as_ref(), self.phase.get_result());
        AttemptInfo {
            attempt: self.id.clone(),
            site: self.executor.clone(),
            placement: placed.map(|placed| placed.placement.clone()).unwrap_or_default(),
            account: placed.map(|placed| placed.account.clone()),
            start_kind: placed.map(|placed| placed.start_kind),
            started_at: self.started,
            extension: self.extension,
            suspension_time: self.suspension,
            usage: result.map_or_else(ResourceUsage::default, |result| result.usage),
            transfer: None,
            unreachable_since: None,
            result: result.cloned(),
        }
    }

    fn iter_events(&self) -> impl Iterator<Item = JobEvent> {
        let granted =
            JobEvent { timestamp: self.granted_at, text: format!("granted to {}", self.executor) };
        let node = self.placed.as_ref().and_then(|placed| placed.placement.first());
        let started = self.started.zip(node).map(|(timestamp, slice)| JobEvent {
            timestamp: timestamp.max(self.granted_at),
            text: format!("started on {} at {}", slice.node, self.executor),
        });
        [granted].into_iter().chain(started)
    }

    pub fn describe_exit(&self) -> Option<String> {
        self.phase.get_result().map(|result| result.format_comment(&self.executor))
    }
}
