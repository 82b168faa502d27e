//! The status of an active or finished job, as reported by its origin.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, AttemptResult, Digest, DurationMs, JobId, JobSpec, Placement, QueueName,
    ResourceUsage, SiteName, SuspensionTime, Text, TimestampMs, TransferProgress, UserId, UserName,
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::VariantArray,
)]
pub enum JobState {
    Queued,
    /// Held by a user, an operator, a dependency or an error.
    Held,
    /// Waiting for its start time or for a stage-in retry.
    Waiting,
    Running,
    /// Suspended by preemption. The job keeps its allocation except for the CPUs.
    Suspended,
    Exiting,
    /// An array with at least one started task.
    ArrayBegun,
    /// A finished task of an array that is still active.
    SubjobFinished,
    Finished,
}

impl JobState {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn to_letter(self) -> char {
        match self {
            Self::Queued => 'Q',
            Self::Held => 'H',
            Self::Waiting => 'W',
            Self::Running => 'R',
            Self::Suspended => 'S',
            Self::Exiting => 'E',
            Self::ArrayBegun => 'B',
            Self::SubjobFinished => 'X',
            Self::Finished => 'F',
        }
    }

    pub fn is_terminal(self) -> bool {
        matches!(self, Self::SubjobFinished | Self::Finished)
    }
}

/// PBS's hold types `u`, `o` and `s`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holds {
    pub user: bool,
    pub operator: bool,
    /// The system hold, which the site sets for a dependency or after a restore.
    pub system: bool,
}

impl Holds {
    pub const USER: Self = Self { user: true, operator: false, system: false };

    pub fn is_any_set(self) -> bool {
        self != Self::default()
    }
}

/// The scheduling path by which a job started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartKind {
    InOrder,
    /// The job had a backfill reservation.
    Reserved,
    /// The job started before a higher-priority job.
    Backfilled,
    AdminSlot,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStatus {
    pub id: JobId,
    pub owner: UserId,
    pub spec: Arc<JobSpec>,
    /// Digest of the script and environment. `None` unless the payload is stored and the caller may
    /// read the payload.
    pub payload: Option<Digest>,
    pub state: JobState,
    pub holds: Holds,
    pub submitted_at: TimestampMs,
    pub modified_at: TimestampMs,
    pub finished_at: Option<TimestampMs>,
    /// Number of attempts that may have started.
    pub run_count: u32,
    /// The current attempt, or the last attempt of a finished job.
    pub execution: Option<AttemptInfo>,
    /// PBS's `Exit_status`; absent if the job never ran.
    pub exit_status: Option<i32>,
    /// The pending reason or the exit reason.
    pub comment: Option<String>,
    /// The launch error of a job in the error state.
    pub error: Option<String>,
    pub estimated_start: Option<TimestampMs>,
    /// Task counts, if the job is an array.
    pub tasks: Option<TaskCounts>,
    pub events: Vec<JobEvent>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptInfo {
    pub attempt: AttemptId,
    pub site: SiteName,
    /// The attempt's node assignments. `placement`, `account` and `start_kind` are empty until the
    /// executor's first status.
    pub placement: Placement,
    pub account: Option<UserName>,
    pub start_kind: Option<StartKind>,
    /// Start time on the clock of the responding site.
    pub started_at: Option<TimestampMs>,
    /// The walltime extension granted by `qextend`.
    pub extension: DurationMs,
    pub suspension_time: SuspensionTime,
    pub usage: ResourceUsage,
    pub transfer: Option<TransferProgress>,
    /// Last contact time of the attempt's site or node, if it is currently unreachable.
    pub unreachable_since: Option<TimestampMs>,
    pub result: Option<AttemptResult>,
}

impl AttemptInfo {
    /// Returns the walltime that a running attempt has used at `now`, excluding suspended time.
    pub fn get_elapsed_walltime(&self, now: TimestampMs) -> Option<DurationMs> {
        Some(now.duration_since(self.started_at?) - self.suspension_time.get_total_at(now))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskCounts {
    pub queued: u32,
    pub running: u32,
    pub exiting: u32,
    pub done: u32,
    /// Number of tasks in `done` that did not succeed.
    pub failed: u32,
}

impl TaskCounts {
    pub fn describe_successes(&self) -> String {
        format!("{} of {} tasks succeeded", self.done - self.failed, self.done)
    }
}

/// One entry in a job's grid-wide event history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobEvent {
    pub timestamp: TimestampMs,
    pub text: String,
}

/// The fields of a one-line job listing, small enough to send for hundreds of thousands of jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSummary {
    pub id: JobId,
    pub name: Text,
    pub owner: UserName,
    pub queue: Option<QueueName>,
    pub state: JobState,
    pub cpu_time: Option<DurationMs>,
    pub exec_site: Option<SiteName>,
    pub exit_status: Option<i32>,
}

impl JobStatus {
    /// Whether the job exited with status 0 and its stage-out succeeded. This is the `afterok`
    /// condition.
    pub fn is_successful(&self) -> bool {
        let result = self.execution.as_ref().and_then(|execution| execution.result.as_ref());
        self.exit_status == Some(0) && result.is_none_or(|result| result.stage_out_error.is_none())
    }

    pub fn to_summary(&self) -> JobSummary {
        JobSummary {
            id: self.id.clone(),
            name: self.spec.name.clone(),
            owner: self.owner.name.clone(),
            queue: self.spec.queue.clone(),
            state: self.state,
            cpu_time: self.execution.as_ref().map(|execution| execution.usage.cpu_time),
            exec_site: self.execution.as_ref().map(|execution| execution.site.clone()),
            exit_status: self.exit_status,
        }
    }
}
