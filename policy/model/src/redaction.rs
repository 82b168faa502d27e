//! Reduces a job's status to what scheduling needs, for readers at other sites.
//!
//! The options are copied from an allowlist, so that a new option is not disclosed by default.

use std::sync::Arc;

use crate::{AttemptInfo, AttemptResult, ExitReason, FileSpec, JobSpec, JobStatus};

/// The replacement for a job name or an error message.
const REDACTED_TEXT: &str = "private";

impl JobSpec {
    /// Whether the options come from [`JobStatus::into_redacted`]. A submitted job always has a
    /// submit directory.
    pub fn is_redacted(&self) -> bool {
        self.files.submit_dir.is_empty()
    }
}

impl JobStatus {
    /// Keeps the owner, queue, request, state, times, placement and exit status. Removes the name,
    /// paths, mail addresses, accounts, dependencies and all messages, which may contain paths.
    pub fn into_redacted(self) -> Self {
        let origin = &self.id.site;
        let spec = JobSpec {
            name: REDACTED_TEXT.into(),
            queue: self.spec.queue.clone(),
            project: self.spec.project.clone(),
            group: self.spec.group.clone(),
            priority: self.spec.priority,
            request: self.spec.request.clone(),
            array: self.spec.array.clone(),
            rerunnable: self.spec.rerunnable,
            start_after: self.spec.start_after,
            files: FileSpec { submit_host: origin.as_str().into(), ..FileSpec::default() },
            ..JobSpec::default()
        };
        let redact_attempt = |attempt: AttemptInfo| AttemptInfo {
            account: None,
            result: attempt.result.map(redact_result),
            ..attempt
        };
        Self {
            spec: Arc::new(spec),
            payload: None,
            execution: self.execution.map(redact_attempt),
            comment: Some(format!("the job's details are visible at its origin, {origin}")),
            error: self.error.map(|_| REDACTED_TEXT.into()),
            events: Vec::new(),
            id: self.id,
            owner: self.owner,
            state: self.state,
            holds: self.holds,
            submitted_at: self.submitted_at,
            modified_at: self.modified_at,
            finished_at: self.finished_at,
            run_count: self.run_count,
            exit_status: self.exit_status,
            estimated_start: self.estimated_start,
            tasks: self.tasks,
        }
    }
}

fn redact_result(result: AttemptResult) -> AttemptResult {
    let mut exit_reason = result.exit_reason;
    if let ExitReason::NotStarted(cause)
    | ExitReason::Lost(cause)
    | ExitReason::LaunchFailed { cause, .. } = &mut exit_reason
    {
        *cause = REDACTED_TEXT.into();
    }
    let stage_out_error = result.stage_out_error.map(|_| REDACTED_TEXT.into());
    AttemptResult { exit_reason, usage: result.usage, stage_out_error, remark: None }
}
