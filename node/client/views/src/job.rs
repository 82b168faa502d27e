//! JSON types for jobs and their pending reasons.

use std::collections::BTreeMap;

use hansa_model::{self as model, JobStatus, OutputStream};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Timestamp, to_resource_map, to_seconds, to_text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: String,
    pub name: String,
    /// The owner, as `name@site`.
    pub owner: String,
    pub queue: Option<String>,
    pub project: Option<String>,
    pub state: JobState,
    /// Any of `user`, `operator` and `system`.
    pub holds: Vec<String>,
    /// The requested chunks, in PBS `select` syntax.
    pub select: String,
    pub place: String,
    /// The sites that may run the job, as in `-l site=`. Null if every site may.
    pub sites: Option<String>,
    /// `ncpus`, `ngpus` and `mem_bytes` are totals over all chunks.
    pub ncpus: u64,
    pub ngpus: u64,
    pub mem_bytes: u64,
    /// The walltime limit, including extensions by `qextend`.
    pub walltime_s: u64,
    /// Job-wide resources, such as licences.
    pub resources: BTreeMap<String, String>,
    pub rerunnable: bool,
    pub depend: Vec<String>,
    /// Output paths at the origin site. Empty if the job's details are hidden from the caller.
    pub stdout: String,
    pub stderr: String,
    pub submitted: Timestamp,
    pub estimated_start: Option<Timestamp>,
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
    /// Number of attempts that may have started.
    pub run_count: u32,
    pub exec_site: Option<String>,
    /// The allocated nodes. The script runs on the first.
    pub nodes: Vec<String>,
    /// The account under which the job runs at `exec_site`.
    pub account: Option<String>,
    pub start_kind: Option<StartKind>,
    pub usage: Option<ResourceUsage>,
    /// Progress of the active file transfer.
    pub transfer: Option<TransferProgress>,
    /// Time of the last contact with the job's site or node, if that is unreachable.
    pub unreachable_since: Option<Timestamp>,
    /// PBS's `Exit_status`; null if the job never ran.
    pub exit_status: Option<i32>,
    /// The pending reason or the exit reason.
    pub comment: Option<String>,
    /// The cause of a launch failure.
    pub error: Option<String>,
    /// The cause of a failed stage-out, and the location of the retained files.
    pub undelivered: Option<String>,
    /// Task counts, if the job is an array.
    pub tasks: Option<TaskCounts>,
    pub events: Vec<JobEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Queued,
    Held,
    Waiting,
    /// For an array: at least one task has started.
    Running,
    /// Preempted: the job keeps its allocation except for the CPUs.
    Suspended,
    Exiting,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StartKind {
    InOrder,
    Reserved,
    Backfilled,
    AdminSlot,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Usage)]
pub struct ResourceUsage {
    pub walltime_s: f64,
    pub cpu_time_s: f64,
    pub peak_mem_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Transfer)]
pub struct TransferProgress {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Tasks)]
pub struct TaskCounts {
    pub queued: u32,
    pub running: u32,
    pub exiting: u32,
    pub done: u32,
    /// Number of tasks in `done` that failed.
    pub failed: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobEvent {
    pub at: Timestamp,
    pub text: String,
}

/// A chunk of a job's output. Invalid UTF-8 is replaced by U+FFFD.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Piece)]
pub struct OutputChunk {
    pub job: String,
    /// `stdout` or `stderr`.
    pub channel: String,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Explanation)]
pub struct PendingExplanation {
    pub job: String,
    pub state: JobState,
    pub summary: String,
    pub estimated_start: Option<Timestamp>,
    pub sites: Vec<SiteReason>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SiteReason {
    pub site: String,
    pub reason: String,
    pub estimated_start: Option<Timestamp>,
}

impl From<JobStatus> for Job {
    fn from(status: JobStatus) -> Self {
        let (spec, execution) = (&status.spec, status.execution.as_ref());
        let (request, holds) = (&spec.request, status.holds);
        let holds = [("user", holds.user), ("operator", holds.operator), ("system", holds.system)];
        let extension = execution.map(|attempt| attempt.extension).unwrap_or_default();
        let mut seen = std::collections::BTreeSet::new();
        let nodes =
            execution.iter().flat_map(|attempt| &attempt.placement).map(|slice| &slice.node);
        let output_path = |output_stream| {
            if spec.is_redacted() {
                return String::new();
            }
            spec.get_output_path(&status.id, spec.resolve_joined_stream(output_stream))
        };
        let convert_event =
            |event: model::JobEvent| JobEvent { at: event.timestamp.into(), text: event.text };
        Self {
            id: to_text(&status.id),
            name: to_text(&spec.name),
            owner: to_text(&status.owner),
            queue: spec.queue.as_ref().map(to_text),
            project: spec.project.as_ref().map(to_text),
            state: status.state.into(),
            holds: holds
                .iter()
                .filter(|(_, is_held)| *is_held)
                .map(|(name, _)| to_text(name))
                .collect(),
            select: request.format_select(),
            place: to_text(&request.place),
            sites: request.sites.format_option(),
            ncpus: request.count_cpus(),
            ngpus: request.count_gpus(),
            mem_bytes: request.sum_mem().0,
            walltime_s: (request.walltime + extension).as_secs(),
            resources: to_resource_map(&request.job_wide),
            rerunnable: spec.rerunnable,
            depend: spec.depend.iter().map(to_text).collect(),
            stdout: output_path(OutputStream::Stdout),
            stderr: output_path(OutputStream::Stderr),
            submitted: status.submitted_at.into(),
            estimated_start: status.estimated_start.map(Timestamp::from),
            started: execution.and_then(|attempt| attempt.started_at).map(Timestamp::from),
            finished: status.finished_at.map(Timestamp::from),
            run_count: status.run_count,
            exec_site: execution.map(|attempt| to_text(&attempt.site)),
            nodes: nodes.filter(|node| seen.insert(*node)).map(to_text).collect(),
            account: execution.and_then(|attempt| attempt.account.as_ref()).map(to_text),
            start_kind: execution.and_then(|attempt| attempt.start_kind).map(StartKind::from),
            usage: execution.map(|attempt| attempt.usage.into()),
            transfer: execution.and_then(|attempt| attempt.transfer).map(TransferProgress::from),
            unreachable_since: execution
                .and_then(|attempt| attempt.unreachable_since)
                .map(Timestamp::from),
            exit_status: status.exit_status,
            undelivered: execution
                .and_then(|attempt| attempt.result.as_ref()?.stage_out_error.clone()),
            comment: status.comment,
            error: status.error,
            tasks: status.tasks.map(TaskCounts::from),
            events: status.events.into_iter().map(convert_event).collect(),
        }
    }
}

impl From<model::JobState> for JobState {
    fn from(state: model::JobState) -> Self {
        match state {
            model::JobState::Queued => Self::Queued,
            model::JobState::Held => Self::Held,
            model::JobState::Waiting => Self::Waiting,
            model::JobState::Running | model::JobState::ArrayBegun => Self::Running,
            model::JobState::Suspended => Self::Suspended,
            model::JobState::Exiting => Self::Exiting,
            model::JobState::SubjobFinished | model::JobState::Finished => Self::Finished,
        }
    }
}

impl From<model::StartKind> for StartKind {
    fn from(kind: model::StartKind) -> Self {
        match kind {
            model::StartKind::InOrder => Self::InOrder,
            model::StartKind::Reserved => Self::Reserved,
            model::StartKind::Backfilled => Self::Backfilled,
            model::StartKind::AdminSlot => Self::AdminSlot,
        }
    }
}

impl From<model::ResourceUsage> for ResourceUsage {
    fn from(usage: model::ResourceUsage) -> Self {
        Self {
            walltime_s: to_seconds(usage.walltime),
            cpu_time_s: to_seconds(usage.cpu_time),
            peak_mem_bytes: usage.peak_mem.0,
        }
    }
}

impl From<model::TransferProgress> for TransferProgress {
    fn from(progress: model::TransferProgress) -> Self {
        Self { done_bytes: progress.transferred.0, total_bytes: progress.total.0 }
    }
}

impl From<model::TaskCounts> for TaskCounts {
    fn from(counts: model::TaskCounts) -> Self {
        let model::TaskCounts { queued, running, exiting, done, failed } = counts;
        Self { queued, running, exiting, done, failed }
    }
}

impl From<hansa_api::PendingExplanation> for PendingExplanation {
    fn from(explanation: hansa_api::PendingExplanation) -> Self {
        let convert_reason = |site_reason: hansa_api::SiteReason| SiteReason {
            site: to_text(site_reason.site),
            reason: site_reason.reason,
            estimated_start: site_reason.estimated_start.map(Timestamp::from),
        };
        Self {
            job: to_text(explanation.job),
            state: explanation.state.into(),
            summary: explanation.summary,
            estimated_start: explanation.estimated_start.map(Timestamp::from),
            sites: explanation.sites.into_iter().map(convert_reason).collect(),
        }
    }
}
