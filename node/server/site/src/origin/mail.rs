//! Mail notifications (`-m` and `-M`). The origin sends them, wherever the job ran.

use hansa_model::{ExitReason, JobId, JobSpec, JobStatus, UserName};

use crate::SiteOutput;
use crate::context::LeaderContext;
use crate::state::TaskKey;

pub(super) fn send_begin_mail(context: &mut LeaderContext<'_>, task_key: TaskKey) {
    let Some(view) = context.state.find_job(task_key.number).filter(|view| view.spec.mail.on_begin)
    else {
        return;
    };
    let Some(attempt) = view.get_attempt(task_key.task) else { return };
    let is_first = view.job.tasks.as_ref().is_none_or(|tasks| tasks.started_count == 1);
    let task =
        task_key.task.filter(|_| view.spec.mail.for_tasks).map(|index| view.get_id(Some(index)));
    let ids = is_first.then(|| view.get_id(None)).into_iter().chain(task);
    let text = format!("Begun execution at {}", attempt.executor);
    let mails: Vec<_> =
        ids.map(|id| build_mail(&id, &view.class.owner.name, view.spec, &text)).collect();
    context.outputs.extend(mails);
}

pub(super) fn send_end_mail(context: &mut LeaderContext<'_>, status: &JobStatus) {
    let mail_spec = &status.spec.mail;
    let result = status.execution.as_ref().and_then(|execution| execution.result.as_ref());
    let is_aborted = status.exit_status.is_none()
        || result.is_some_and(|result| {
            !matches!(result.exit_reason, ExitReason::Exited(_)) || result.stage_out_error.is_some()
        });
    let is_requested = mail_spec.on_end || (mail_spec.on_abort && is_aborted);
    if !is_requested || (status.id.kind.get_task_index().is_some() && !mail_spec.for_tasks) {
        return;
    }
    let mut body_lines =
        vec![if is_aborted { "Aborted" } else { "Execution terminated" }.to_owned()];
    body_lines.extend(status.comment.clone());
    body_lines.extend(status.exit_status.map(|code| format!("Exit_status={code}")));
    if let Some(usage) = result.map(|result| result.usage) {
        body_lines.push(format!("resources_used.walltime={}", usage.walltime));
        body_lines.push(format!("resources_used.cput={}", usage.cpu_time));
        body_lines.push(format!("resources_used.mem={}", usage.peak_mem));
    }
    context.outputs.push(build_mail(
        &status.id,
        &status.owner.name,
        &status.spec,
        &body_lines.join("\n"),
    ));
}

fn build_mail(id: &JobId, owner: &UserName, spec: &JobSpec, text: &str) -> SiteOutput {
    let recipients = if spec.mail.recipients.is_empty() {
        vec![owner.as_str().into()]
    } else {
        spec.mail.recipients.clone()
    };
    let body = format!("PBS Job Id: {id}\nJob Name:   {}\n{text}\n", spec.name);
    SiteOutput::Mail { job: id.clone(), recipients, body }
}
