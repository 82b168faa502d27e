//! Attempt lifecycle types exchanged between agents, executors and origins.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{ByteSize, DurationMs, SiteName, TimestampMs, escape_controls};

/// Lifecycle phase of an attempt. It increases monotonically.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptPhase {
    /// Node setup and stage-in are in progress. Walltime is not counted yet.
    Preparing,
    Running,
    /// All processes have exited and the resources are released; stage-out is in progress.
    Exiting(AttemptResult),
    Ended(AttemptResult),
}

impl AttemptPhase {
    /// Returns the phase's sequence number, which orders statuses that arrive out of order.
    pub fn get_sequence_number(&self) -> u8 {
        match self {
            Self::Preparing => 0,
            Self::Running => 1,
            Self::Exiting(_) => 2,
            Self::Ended(_) => 3,
        }
    }

    pub fn get_result(&self) -> Option<&AttemptResult> {
        match self {
            Self::Preparing | Self::Running => None,
            Self::Exiting(result) | Self::Ended(result) => Some(result),
        }
    }

    /// See [`AttemptResult::sanitize_texts`].
    pub fn sanitize_texts(&mut self) {
        if let Self::Exiting(result) | Self::Ended(result) = self {
            result.sanitize_texts();
        }
    }

    pub fn is_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }
}

/// Maximum length of each string in an `AttemptResult` reported by a node or a remote site.
const MAX_TEXT_BYTES: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptResult {
    pub exit_reason: ExitReason,
    pub usage: ResourceUsage,
    /// Why output transfer or stage-out failed, and where the files are retained.
    pub stage_out_error: Option<String>,
    /// Additional message for the owner, such as the path of files retained from the sandbox.
    pub remark: Option<String>,
}

impl AttemptResult {
    /// Builds the result of an attempt that will send no further status. The exit reason in
    /// `last_result` is kept, if there is one.
    pub fn from_lost_attempt(last_result: Option<Self>, cause: &str) -> Self {
        match last_result {
            Some(last_result) if last_result.exit_reason.is_known_exit() => {
                Self { stage_out_error: Some(cause.into()), ..last_result }
            }
            Some(last_result) => last_result,
            None => ExitReason::Lost(cause.into()).into(),
        }
    }

    /// Truncates the strings and escapes control characters. They can contain job-controlled file
    /// names and are written to terminals and logs.
    pub fn sanitize_texts(&mut self) {
        let cause = match &mut self.exit_reason {
            ExitReason::NotStarted(cause)
            | ExitReason::Lost(cause)
            | ExitReason::LaunchFailed { cause, .. } => Some(cause),
            _ => None,
        };
        for text in cause.into_iter().chain(&mut self.stage_out_error).chain(&mut self.remark) {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
            *text = escape_controls(text);
        }
    }

    /// Formats the comment of a job that ended with this result at `site`.
    pub fn format_comment(&self, site: &SiteName) -> String {
        format!("at {site}: {}{}", self.exit_reason, self.describe_files())
    }

    /// Formats `stage_out_error` and `remark` as clauses that each begin with a semicolon.
    pub fn describe_files(&self) -> String {
        let error_clause =
            self.stage_out_error.iter().map(|cause| format!("; not delivered: {cause}"));
        error_clause.chain(self.remark.iter().map(|remark| format!("; {remark}"))).collect()
    }
}

impl From<ExitReason> for AttemptResult {
    fn from(exit_reason: ExitReason) -> Self {
        Self { exit_reason, usage: ResourceUsage::default(), stage_out_error: None, remark: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitReason {
    Exited(u8),
    Signalled(u8),
    OverLimit(ExceededLimit),
    /// The job wrote a checkpoint and was terminated; a later attempt restarts from it.
    Checkpointed,
    /// The job was terminated by preemption and will be requeued.
    Preempted,
    /// The attempt never started, through no fault of the job, which may be granted again.
    NotStarted(String),
    /// The attempt never started because its launch failed.
    LaunchFailed {
        cause: String,
        failure_source: FailureSource,
    },
    /// The attempt may have run and is no longer running; its exit status is unknown.
    Lost(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExceededLimit {
    Walltime,
    CpuTime,
    Memory,
}

/// Probable source of a launch failure, as reported by the node. Launches on other nodes confirm
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureSource {
    /// The job may fail on any node, for example because its output directory does not exist.
    Job,
    /// Stage-in failed, possibly transiently.
    StageIn,
    /// The failure is specific to the node, such as a full spool or a missing account.
    Node,
}

impl ExitReason {
    /// Returns the value of the PBS `Exit_status` attribute.
    pub fn to_exit_status(&self) -> Option<i32> {
        Some(match self {
            Self::Exited(code) => i32::from(*code),
            Self::Signalled(signal) => 256 + i32::from(*signal),
            Self::OverLimit(ExceededLimit::Walltime) => -29,
            Self::OverLimit(ExceededLimit::CpuTime) => -28,
            Self::OverLimit(ExceededLimit::Memory) => -27,
            Self::LaunchFailed { .. } => -1,
            Self::Lost(_) => -4,
            Self::Checkpointed | Self::Preempted => -11,
            Self::NotStarted(_) => return None,
        })
    }

    /// Whether the job started and the cause of its exit is known.
    pub fn is_known_exit(&self) -> bool {
        !self.is_not_started() && !matches!(self, Self::Lost(_))
    }

    pub fn is_not_started(&self) -> bool {
        matches!(self, Self::NotStarted(_) | Self::LaunchFailed { .. })
    }
}

impl fmt::Display for ExitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with code {code}"),
            Self::Signalled(signal) => write!(f, "ended by signal {signal}"),
            Self::OverLimit(ExceededLimit::Walltime) => f.write_str("killed at its walltime"),
            Self::OverLimit(ExceededLimit::CpuTime) => f.write_str("killed at its CPU time limit"),
            Self::OverLimit(ExceededLimit::Memory) => f.write_str("killed at its memory limit"),
            Self::Checkpointed => f.write_str("checkpointed"),
            Self::Preempted => f.write_str("preempted"),
            Self::NotStarted(cause) => write!(f, "not started: {cause}"),
            Self::LaunchFailed { cause, .. } => write!(f, "failed to launch: {cause}"),
            Self::Lost(cause) => write!(f, "lost: {cause}"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceUsage {
    pub walltime: DurationMs,
    pub cpu_time: DurationMs,
    pub peak_mem: ByteSize,
}

/// Measurements of a running attempt. Telemetry is never written to the Raft log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Telemetry {
    pub usage: ResourceUsage,
    pub transfer: Option<TransferProgress>,
}

/// Progress of a running file transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferProgress {
    pub transferred: ByteSize,
    pub total: ByteSize,
}

/// Desired state of a running attempt. All fields increase monotonically, so duplicated or
/// reordered updates are harmless.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptControl {
    /// Send TERM and then KILL, or cancel the launch if the attempt has not started.
    pub stop: bool,
    /// The job is rerun if `stop` kills it, so its partial files are not staged out.
    pub will_rerun: bool,
    /// All signals requested so far. Each is delivered once.
    pub signals: Vec<u8>,
    /// Walltime extension.
    pub extension: DurationMs,
    /// Number of suspend and resume requests. The attempt must be suspended while the number is
    /// odd.
    pub suspend_sequence: u32,
    /// Number of checkpoint-and-exit requests from the origin. The attempt continues if a
    /// checkpoint fails.
    pub checkpoint_count: u32,
    /// Number of checkpoints that the executor has requested for preemption. A suspended job is
    /// resumed while it writes one.
    pub preempt_checkpoint_count: u32,
}

/// A node's acknowledgement of the asynchronous requests in an `AttemptControl`. All counters
/// increase monotonically.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControlAck {
    /// The last [`AttemptControl::suspend_sequence`] that has been applied.
    pub suspend_sequence: u32,
    /// The last [`AttemptControl::checkpoint_count`] whose checkpoint failed.
    /// `preempt_checkpoint_count` holds the last [`AttemptControl::preempt_checkpoint_count`] whose
    /// checkpoint failed.
    pub checkpoint_count: u32,
    pub preempt_checkpoint_count: u32,
    /// Number of checkpoint failures to report to the owner, and the error message of the last one.
    pub checkpoint_failures: (u32, String),
}

impl ControlAck {
    pub fn is_superset_of(&self, other: &Self) -> bool {
        self.suspend_sequence >= other.suspend_sequence
            && self.checkpoint_count >= other.checkpoint_count
            && self.preempt_checkpoint_count >= other.preempt_checkpoint_count
            && self.checkpoint_failures.0 >= other.checkpoint_failures.0
    }

    pub fn has_pending_checkpoint(&self, control: &AttemptControl) -> bool {
        control.checkpoint_count > self.checkpoint_count
            || control.preempt_checkpoint_count > self.preempt_checkpoint_count
    }

    pub fn merge_ack(&mut self, other: &Self) {
        self.suspend_sequence = self.suspend_sequence.max(other.suspend_sequence);
        self.checkpoint_count = self.checkpoint_count.max(other.checkpoint_count);
        self.preempt_checkpoint_count =
            self.preempt_checkpoint_count.max(other.preempt_checkpoint_count);
        if other.checkpoint_failures.0 > self.checkpoint_failures.0 {
            self.checkpoint_failures.clone_from(&other.checkpoint_failures);
        }
    }
}

impl AttemptControl {
    /// Sentinel value in `signals` that cancels the stage-out of a stopped attempt.
    pub const CANCEL_STAGE_OUT: u8 = u8::MAX;

    pub fn is_stage_out_cancelled(&self) -> bool {
        self.stop && self.signals.last() == Some(&Self::CANCEL_STAGE_OUT)
    }

    /// Whether `self` includes every request in `other`.
    pub fn is_superset_of(&self, other: &Self) -> bool {
        (self.stop || !other.stop)
            && (self.will_rerun || !other.will_rerun)
            && self.signals.len() >= other.signals.len()
            && self.extension >= other.extension
            && self.suspend_sequence >= other.suspend_sequence
            && self.checkpoint_count >= other.checkpoint_count
            && self.preempt_checkpoint_count >= other.preempt_checkpoint_count
    }

    pub fn is_suspended(&self) -> bool {
        self.suspend_sequence % 2 == 1
    }

    pub fn merge_control(&mut self, other: &Self) {
        self.stop |= other.stop;
        self.will_rerun |= other.will_rerun;
        self.extension = self.extension.max(other.extension);
        self.suspend_sequence = self.suspend_sequence.max(other.suspend_sequence);
        self.checkpoint_count = self.checkpoint_count.max(other.checkpoint_count);
        self.preempt_checkpoint_count =
            self.preempt_checkpoint_count.max(other.preempt_checkpoint_count);
        self.signals.extend(other.signals.iter().skip(self.signals.len()));
    }
}

/// An agent's lease renewal request. The origin echoes it, and only the agent interprets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseToken {
    /// Identifies the node's boot, since `sent_at` is not comparable across reboots.
    pub boot_id: u64,
    /// Send time on the agent's monotonic clock.
    pub sent_at: TimestampMs,
}
