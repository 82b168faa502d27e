//! Converts a job's status to PBS attributes, plus Hansa-specific ones.

use std::collections::BTreeMap;

use hansa_directives::format_join_option;
use hansa_model::{
    AttemptInfo, ByteSize, Chunk, DurationMs, ExitReason, Holds, JobId, JobIdKind, JobSpec,
    JobState, JobStatus, MailSpec, OutputStream, Placement, ResourceRequest, ResourceUsage,
    StagingEntry, StartKind,
};
use serde_bytes::ByteBuf;

use crate::attributes::{AttributeValue, Attributes};
use crate::clock::get_current_time;

pub type EnvironmentVariables = BTreeMap<String, ByteBuf>;

/// Builds the job's attributes. `variables` is `None` unless the caller may read the job's
/// environment.
pub fn build_job_attributes(
    status: &JobStatus,
    variables: Option<&EnvironmentVariables>,
) -> Attributes {
    let JobStatus { id, spec, .. } = status;
    let mut attributes = Attributes::default();
    attributes.add_text("Job_Name", &spec.name);
    attributes
        .add_text("Job_Owner", format_args!("{}@{}", status.owner.name, spec.files.submit_host));
    if let Some(usage) = get_current_usage(status) {
        attributes.push(
            "resources_used",
            AttributeValue::Group(build_resources_used(usage, &spec.request)),
        );
    }
    // Tools read `exec_host` as soon as the state is R, so report Q until the placement is known.
    let is_unplaced = status.execution.as_ref().is_some_and(|attempt| attempt.placement.is_empty());
    let state = if status.state == JobState::Running && is_unplaced {
        JobState::Queued
    } else {
        status.state
    };
    attributes.add_text("job_state", state.to_letter());
    attributes.add_number("substate", get_substate(status, state));
    attributes.add_optional("queue", spec.queue.as_ref());
    attributes.add_text("server", &id.site);
    attributes.add_date("ctime", status.submitted_at);
    attributes.add_date("qtime", status.submitted_at);
    attributes.add_date("mtime", status.modified_at);
    attributes.add_text("Hold_Types", format_hold_types(status.holds));
    add_option_attributes(&mut attributes, spec);
    if !spec.is_redacted() {
        add_file_attributes(&mut attributes, spec, id);
    }
    let mut resources = build_resource_list(&spec.request, get_walltime_limit(status));
    add_process_limits(&mut resources, spec);
    attributes.push("Resource_List", AttributeValue::Group(resources));
    if let Some(variables) = variables {
        let mut list = Attributes::default();
        for (name, value) in variables {
            list.add_text(name.clone(), String::from_utf8_lossy(value));
        }
        attributes.push("Variable_List", AttributeValue::Variables(list));
    }
    add_array_attributes(&mut attributes, status);
    if let Some(execution) = &status.execution {
        add_attempt_attributes(&mut attributes, execution, status);
    }
    if status.estimated_start.is_some() {
        let mut estimated = Attributes::default();
        estimated.add_date("start_time", status.estimated_start);
        attributes.push("estimated", AttributeValue::Group(estimated));
    }
    attributes.add_optional("comment", status.comment.as_ref());
    attributes.add_optional("launch_error", status.error.as_ref());
    attributes.add_number("run_count", status.run_count);
    attributes.add_date("obittime", status.finished_at);
    if let Some(code) = status.exit_status {
        attributes.add_number("Exit_status", code);
    }
    attributes
}

fn get_substate(status: &JobStatus, state: JobState) -> u8 {
    let attempt_result = status.execution.as_ref().and_then(|execution| execution.result.as_ref());
    let was_killed =
        attempt_result.is_some_and(|result| matches!(result.exit_reason, ExitReason::Signalled(_)));
    match (state, status.exit_status) {
        (JobState::Queued, _) => 10,
        (JobState::Held, _) if status.holds.system && !status.spec.depend.is_empty() => 22,
        (JobState::Held, _) => 20,
        (JobState::Waiting, _) => 30,
        (JobState::Running, _)
            if get_current_usage(status)
                .is_some_and(|job_usage| job_usage == ResourceUsage::default()) =>
        {
            41
        }
        (JobState::Running, _) => 42,
        (JobState::Suspended, _) => 45,
        (JobState::Exiting, _) => 51,
        (JobState::ArrayBegun, _) => 70,
        (JobState::SubjobFinished | JobState::Finished, Some(0)) => 92,
        (JobState::SubjobFinished | JobState::Finished, Some(_)) if !was_killed => 93,
        (JobState::SubjobFinished | JobState::Finished, _) => 91,
    }
}

fn add_option_attributes(attributes: &mut Attributes, spec: &JobSpec) {
    attributes.add_optional("Account_Name", spec.account.as_ref());
    attributes.add_optional("project", spec.project.as_ref());
    attributes.add_optional("egroup", spec.group.as_ref());
    attributes.add_number("Priority", spec.priority);
    attributes.add_bool("Rerunable", spec.rerunnable);
    attributes.add_optional("rerun_after", spec.rerun_after);
    attributes
        .add_optional("Checkpoint", spec.checkpoint.as_ref().map(|checkpoint| checkpoint.interval));
    attributes.add_optional(
        "checkpoint_signal",
        spec.checkpoint.as_ref().and_then(|checkpoint| checkpoint.signal.as_ref()),
    );
    attributes.add_joined("depend", &spec.depend);
    attributes.add_date("Execution_Time", spec.start_after);
    attributes.add_optional("cron", spec.recurrence.as_ref().map(|recurrence| &recurrence.cron));
    attributes
        .add_optional("timezone", spec.recurrence.as_ref().map(|recurrence| &recurrence.zone));
    attributes.add_optional("interactive", spec.interactive.map(|_| "True"));
    attributes.add_optional("Shell_Path_List", spec.shell.as_ref());
    let MailSpec { on_abort, on_begin, on_end, for_tasks, recipients } = &spec.mail;
    attributes.add_text(
        "Mail_Points",
        format_flag_letters([
            ('a', *on_abort),
            ('b', *on_begin),
            ('e', *on_end),
            ('j', *for_tasks),
        ]),
    );
    attributes.add_joined("Mail_Users", recipients);
}

fn add_file_attributes(attributes: &mut Attributes, spec: &JobSpec, id: &JobId) {
    let files = &spec.files;
    for (name, output_stream) in
        [("Error_Path", OutputStream::Stderr), ("Output_Path", OutputStream::Stdout)]
    {
        attributes.add_text(
            name,
            format_args!("{}:{}", files.submit_host, spec.get_output_path(id, output_stream)),
        );
    }
    attributes.add_text("Join_Path", format_join_option(files.join));
    let removed = format_flag_letters([('o', files.remove_stdout), ('e', files.remove_stderr)]);
    attributes.add_optional("Remove_Files", Some(removed).filter(|letters| letters != "n"));
    attributes.add_optional("init_work_dir", files.work_dir.as_ref());
    attributes.add_optional(
        "sandbox",
        files.sandbox.then_some("PRIVATE").or(files.stages_without_sandbox.then_some("HOME")),
    );
    attributes.add_optional("umask", files.umask.map(|mask| format!("{mask:03o}")));
    let format_entry =
        |entry: &StagingEntry| format!("{}@{}:{}", entry.execution, entry.host, entry.storage);
    attributes.add_joined("stagein", files.stage_in.iter().map(format_entry));
    attributes.add_joined("stageout", files.stage_out.iter().map(format_entry));
}

fn add_array_attributes(attributes: &mut Attributes, status: &JobStatus) {
    let Some(array) = &status.spec.array else { return };
    if let JobIdKind::Task(index) = status.id.kind {
        attributes.add_text("array_id", JobId { kind: JobIdKind::Array, ..status.id.clone() });
        return attributes.add_number("array_index", index);
    }
    let tasks = status.tasks.unwrap_or_default();
    attributes.add_bool("array", true);
    attributes.add_text(
        "array_state_count",
        format_args!(
            "Queued:{} Running:{} Exiting:{} Expired:{}",
            tasks.queued, tasks.running, tasks.exiting, tasks.done
        ),
    );
    attributes.add_text("array_indices_submitted", &array.tasks);
    attributes.add_number("array_tasks_failed", tasks.failed);
    if let Some(limit) = array.limit {
        attributes.add_number("max_run_subjobs", limit);
    }
}

fn add_attempt_attributes(
    attributes: &mut Attributes,
    execution: &AttemptInfo,
    status: &JobStatus,
) {
    let AttemptInfo { placement, .. } = execution;
    attributes.add_text("exec_site", &execution.site);
    if !placement.is_empty() {
        attributes
            .add_text("exec_host", format_exec_host(&status.spec.request, placement, strip_domain));
        attributes
            .add_text("exec_host2", format_exec_host(&status.spec.request, placement, |name| name));
        attributes.add_text("exec_vnode", format_exec_vnode(&status.spec.request, placement));
    }
    attributes.add_optional("euser", execution.account.as_ref());
    let is_running = status.state == JobState::Running && !placement.is_empty();
    attributes.add_date("stime", execution.started_at.or(is_running.then_some(status.modified_at)));
    let kind = execution.start_kind.map(|kind| match kind {
        StartKind::InOrder => "in_order",
        StartKind::Reserved => "reserved",
        StartKind::Backfilled => "backfilled",
        StartKind::AdminSlot => "admin_slot",
    });
    attributes.add_optional("start_kind", kind);
    attributes.add_date("unreachable_since", execution.unreachable_since);
    let format_progress = |transfer: hansa_model::TransferProgress| {
        format!(
            "{} of {}",
            format_kilobytes(transfer.transferred),
            format_kilobytes(transfer.total)
        )
    };
    attributes.add_optional("transfer_progress", execution.transfer.map(format_progress));
    if let Some(result) = execution.result.as_ref().filter(|_| status.state.is_terminal()) {
        attributes.add_number("Stageout_status", result.stage_out_error.is_none());
        attributes.add_optional("stageout_error", result.stage_out_error.as_ref());
        attributes.add_optional("remark", result.remark.as_ref());
    }
}

/// Returns the walltime limit, including extensions by `qextend`.
pub fn get_walltime_limit(status: &JobStatus) -> DurationMs {
    status.spec.request.walltime
        + status.execution.as_ref().map_or(DurationMs::ZERO, |attempt| attempt.extension)
}

/// Returns the job's resource usage. Agents report only every few seconds, so a running job's
/// walltime is computed from the clock.
pub fn get_current_usage(status: &JobStatus) -> Option<ResourceUsage> {
    let execution = status.execution.as_ref()?;
    let elapsed = execution
        .get_elapsed_walltime(get_current_time())
        .filter(|_| status.state == JobState::Running);
    let elapsed = elapsed.map_or(DurationMs::ZERO, |elapsed| elapsed.max(DurationMs(1)));
    Some(ResourceUsage { walltime: execution.usage.walltime.max(elapsed), ..execution.usage })
}

fn build_resources_used(usage: ResourceUsage, request: &ResourceRequest) -> Attributes {
    let mut used = Attributes::default();
    used.add_number("cpupercent", usage.cpu_time.0.saturating_mul(100) / usage.walltime.0.max(1));
    used.add_text("cput", usage.cpu_time);
    used.add_text("mem", format_kilobytes(usage.peak_mem));
    used.add_number("ncpus", request.count_cpus());
    used.add_text("walltime", usage.walltime);
    used
}

pub fn build_resource_list(request: &ResourceRequest, walltime: DurationMs) -> Attributes {
    let mut list = Attributes::default();
    list.add_optional("mem", Some(request.sum_mem()).filter(|mem| *mem != ByteSize::ZERO));
    if request.chunks.iter().any(|chunk| chunk.mpiprocs.is_some()) {
        list.add_number(
            "mpiprocs",
            request.sum_over_chunks(|chunk| chunk.mpiprocs.unwrap_or(0).into()),
        );
    }
    list.add_number("ncpus", request.count_cpus());
    if request.count_gpus() > 0 {
        list.add_number("ngpus", request.count_gpus());
    }
    list.add_number("nodect", request.count_chunks());
    list.add_text("place", &request.place);
    list.add_text("select", request.format_select());
    list.add_optional("site", request.sites.format_option());
    list.add_text("walltime", walltime);
    list.add_optional("pe", request.parallel_environment.as_ref());
    list.add_optional("reserve", request.reserve.then_some("True"));
    list.add_resources(&request.job_wide);
    list
}

fn add_process_limits(list: &mut Attributes, spec: &JobSpec) {
    list.add_optional("soft_walltime", spec.limits.soft_walltime);
    list.add_optional("cput", spec.limits.job_cpu_time);
    list.add_optional("pcput", spec.limits.process_cpu_time);
    list.add_optional("pvmem", spec.limits.process_virtual_memory);
    list.add_optional("file", spec.limits.file_size);
}

/// Iterates over each placed chunk with its node name.
fn iter_placed_chunks<'a>(
    request: &'a ResourceRequest,
    placement: &'a Placement,
) -> impl Iterator<Item = (&'a str, &'a Chunk)> {
    request
        .iter_placed_chunks(placement)
        .flat_map(|(node, chunk, count)| (0..count).map(move |_| (node.as_str(), chunk)))
}

/// Formats `exec_host`, for example `n1/0*2+n1/1*2+n2/0`.
pub fn format_exec_host(
    request: &ResourceRequest,
    placement: &Placement,
    format_name: fn(&str) -> &str,
) -> String {
    let mut index_by_node = BTreeMap::new();
    let format_host = |(node, chunk): (_, &Chunk)| {
        let index = index_by_node.entry(node).and_modify(|index| *index += 1).or_insert(0);
        let cpus = if chunk.ncpus == 1 { String::new() } else { format!("*{}", chunk.ncpus) };
        format!("{}/{index}{cpus}", format_name(node))
    };
    iter_placed_chunks(request, placement).map(format_host).collect::<Vec<_>>().join("+")
}

/// Formats `exec_vnode`, for example `(n1:ncpus=2:mem=102400kb)+(...)`.
pub fn format_exec_vnode(request: &ResourceRequest, placement: &Placement) -> String {
    let format_vnode = |(node, chunk): (&str, &Chunk)| {
        let gpus = if chunk.ngpus == 0 { String::new() } else { format!(":ngpus={}", chunk.ngpus) };
        format!("({node}:ncpus={}:mem={}{gpus})", chunk.ncpus, format_kilobytes(chunk.mem))
    };
    iter_placed_chunks(request, placement).map(format_vnode).collect::<Vec<_>>().join("+")
}

pub fn strip_domain(name: &str) -> &str {
    name.split_once('.').map_or(name, |(short, _)| short)
}

pub fn format_kilobytes(size: ByteSize) -> String {
    format!("{}kb", size.0.div_ceil(1024))
}

pub fn format_hold_types(holds: Holds) -> String {
    format_flag_letters([('u', holds.user), ('o', holds.operator), ('s', holds.system)])
}

/// Concatenates the letters whose flag is true, or returns `n` if none is.
fn format_flag_letters(flags: impl IntoIterator<Item = (char, bool)>) -> String {
    let set_letters: String =
        flags.into_iter().filter_map(|(letter, is_set)| is_set.then_some(letter)).collect();
    if set_letters.is_empty() { "n".into() } else { set_letters }
}
