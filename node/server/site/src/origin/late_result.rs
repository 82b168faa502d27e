//! Handles an executor's late result for an attempt that is already in history.

use hansa_model::{
    AttemptId, AttemptResult, BlockedResources, ExitReason, JobEvent, JobId, JobNumber, JobStatus,
    SiteName, codec,
};
use hansa_protocol::DispatchMessage;

use crate::AccountingRecord;
use crate::context::LeaderContext;
use crate::record::{JobCommand, SiteCommand};
use crate::state::{StoredText, TaskKey};

/// The number of events in a job's history at which late results stop adding events.
const MAX_EVENT_COUNT: usize = 100;

fn is_stage_out_declined(result: &AttemptResult) -> bool {
    result
        .stage_out_error
        .as_ref()
        .is_some_and(|cause| StoredText::ResultsDeclined.occurs_in(cause))
}

pub(crate) fn handle_late_result(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    attempt: AttemptId,
    mut result: AttemptResult,
) {
    result.sanitize_texts();
    // A restored origin may not have finished the attempt as lost yet.
    if context.state.find_current_attempt(&attempt, executor).is_none() {
        correct_history(context, executor, &attempt, &result, None);
        context.send_to_site(executor, DispatchMessage::LateResultAck(attempt));
    }
}

/// Records the late `result` of an attempt that the origin had declared lost.
pub(super) fn correct_history(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    attempt: &AttemptId,
    result: &AttemptResult,
    blocked: Option<BlockedResources>,
) {
    if context.is_local_site(&attempt.job.site) {
        correct_result(context, executor, attempt, result, blocked);
        record_retained_files(context, executor, attempt, result);
    }
}

/// Adds an event with the location of the attempt's retained files, unless the job's history
/// already has one.
fn record_retained_files(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    attempt: &AttemptId,
    result: &AttemptResult,
) {
    let (task_key, files) = (TaskKey::from_job_id(&attempt.job), result.describe_files());
    let is_unknown = |events: &[JobEvent]| {
        !events.iter().any(|event| StoredText::RetainedFiles(&files).occurs_in(&event.text))
    };
    let text = format!(
        "an attempt of {} that was given up ended {}",
        attempt.job,
        result.format_comment(executor)
    );
    if files.is_empty()
        || result.exit_reason.is_not_started()
        || !has_attempt_at_site(context, &attempt.job, executor)
    {
        return;
    }
    let Some(mut row) = context.get_history_row(task_key) else {
        if context
            .state
            .jobs
            .get(&task_key.number)
            .is_some_and(|job| is_unknown(&job.details().events))
        {
            context.log_job_command(task_key.number, JobCommand::AddEvent(text));
        }
        return;
    };
    if !is_unknown(&row.events) || row.events.len() >= MAX_EVENT_COUNT {
        return;
    }
    row.events.push(JobEvent { timestamp: context.now.wall, text });
    let last =
        row.execution.as_mut().filter(|last| last.attempt == *attempt && last.site == *executor);
    let stored_result = last.and_then(|execution| execution.result.as_mut());
    if let Some(stored_result) =
        stored_result.filter(|stored_result| !is_stage_out_declined(stored_result))
    {
        (stored_result.stage_out_error, stored_result.remark) =
            (result.stage_out_error.clone(), result.remark.clone());
        row.comment = Some(stored_result.format_comment(executor));
    }
    update_history_row(context, row, None);
}

/// Whether history shows an attempt of `job` at `site`. Only such a site may add to the job's
/// history.
fn has_attempt_at_site(context: &LeaderContext<'_>, job: &JobId, site: &SiteName) -> bool {
    let requeued = StoredText::Requeued { job, site };
    let has_requeue =
        |events: &[JobEvent]| events.iter().any(|event| requeued.occurs_in(&event.text));
    let last = context.get_history_row(TaskKey::from_job_id(job)).and_then(|row| row.execution);
    context.is_local_site(site)
        || last.is_some_and(|execution| execution.site == *site)
        || context.state.jobs.get(&job.number).is_some_and(|job| has_requeue(&job.details().events))
        || context
            .get_history_row(TaskKey::from_job_number(job.number))
            .is_some_and(|row| has_requeue(&row.events))
}

/// Applies a late `result` to a job that finished as lost or with undelivered files.
fn correct_result(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    attempt: &AttemptId,
    result: &AttemptResult,
    blocked: Option<BlockedResources>,
) {
    if !result.exit_reason.is_known_exit() {
        return;
    }
    if result.stage_out_error.is_none() {
        handle_stage_out_completed(context, executor, attempt);
    }
    let Some(mut row) = context.get_history_row(TaskKey::from_job_id(&attempt.job)) else { return };
    let Some(execution) = row.execution.as_mut() else { return };
    let was_lost =
        matches!(execution.result, Some(AttemptResult { exit_reason: ExitReason::Lost(_), .. }));
    if !was_lost || execution.attempt != *attempt || execution.site != *executor {
        return;
    }
    (execution.usage, execution.result) = (result.usage, Some(result.clone()));
    let description = result.format_comment(executor);
    row.events.push(JobEvent {
        timestamp: context.now.wall,
        text: format!("a late result came {description}"),
    });
    (row.exit_status, row.comment) = (result.exit_reason.to_exit_status(), Some(description));
    row.modified_at = context.now.wall;
    let Ok(class) = context.build_class(&row.owner.name, &row.spec) else { return };
    let accounting_record = AccountingRecord {
        attempt: attempt.clone(),
        class: class.into(),
        exec_site: executor.clone(),
        submitted: Some(row.submitted_at),
        ended: context.now.wall,
        usage: result.usage,
        exit_status: row.exit_status,
        blocked,
    };
    update_history_row(context, row, Some(accounting_record));
}

/// Records that a retried stage-out of `attempt` has completed.
pub(crate) fn handle_stage_out_completed(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    attempt: &AttemptId,
) {
    let Some(mut row) = context.get_history_row(TaskKey::from_job_id(&attempt.job)) else { return };
    let Some(execution) = row
        .execution
        .as_mut()
        .filter(|execution| execution.attempt == *attempt && execution.site == *executor)
    else {
        return;
    };
    let Some(result) = execution.result.as_mut() else { return };
    if is_stage_out_declined(result) || result.stage_out_error.take().is_none() {
        return;
    }
    row.comment = Some(result.format_comment(executor));
    row.events
        .push(JobEvent { timestamp: context.now.wall, text: "its files were delivered".into() });
    update_history_row(context, row, None);
}

/// Replaces a history row. If a failed task has now succeeded, decrements its array's failure
/// count.
fn update_history_row(
    context: &mut LeaderContext<'_>,
    row: JobStatus,
    accounting_record: Option<AccountingRecord>,
) {
    let task_key = TaskKey::from_job_id(&row.id);
    let had_failed =
        context.get_history_row(task_key).is_some_and(|before| !before.is_successful());
    let corrects_array = task_key.task.is_some() && had_failed && row.is_successful();
    context.log_site_command(SiteCommand::UpdateHistory(
        Box::new(row),
        accounting_record.map(Box::new),
    ));
    if corrects_array {
        correct_array(context, task_key.number);
    }
}

fn correct_array(context: &mut LeaderContext<'_>, number: JobNumber) {
    if context.state.jobs.get(&number).is_some() {
        let command = JobCommand::TaskSucceeded(());
        if codec::check_version(&command, context.state.version).is_ok() {
            context.log_job_command(number, command);
        }
        return;
    }
    let Some(mut row) = context.get_history_row(TaskKey::from_job_number(number)) else { return };
    let Some(counts) = row.tasks.as_mut() else { return };
    if counts.failed == 0 {
        return;
    }
    counts.failed -= 1;
    (row.exit_status, row.comment) =
        (Some((counts.failed > 0).into()), Some(counts.describe_successes()));
    context.log_site_command(SiteCommand::UpdateHistory(Box::new(row), None));
}
