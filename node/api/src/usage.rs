//! Accounting data from a site's history. Users see their own usage; monitors and operators see all
//! usage.

use hansa_model::{ByteSize, DurationMs, TimestampMs};
use serde::{Deserialize, Serialize};

/// An accounting interval. An attempt belongs to the interval in which it ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimeRange {
    pub since: TimestampMs,
    pub until: TimestampMs,
}

/// The grouping key of usage: an attempt's owner, project, queue and sites.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageKey {
    /// The owner as `name@site`.
    pub owner: String,
    pub project: Option<String>,
    pub queue: String,
    pub origin: String,
    pub exec_site: String,
}

/// The total usage of all attempts with the same `key`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageRow {
    pub key: UsageKey,
    pub attempt_count: u64,
    /// Blocked CPUs multiplied by the walltime used. `gpu_hours` is the equivalent for GPUs.
    pub cpu_hours: f64,
    pub gpu_hours: f64,
    /// CPU time actually consumed by the processes.
    pub used_cpu_hours: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptRow {
    /// The cursor from which the next page starts.
    pub position: u64,
    pub key: UsageKey,
    /// Submission time. `None` for a remote job.
    pub submitted_at: Option<TimestampMs>,
    pub ended_at: TimestampMs,
    pub ncpus: u64,
    pub mem: ByteSize,
    pub requested_walltime: DurationMs,
    pub walltime: DurationMs,
    pub cpu_time: DurationMs,
    pub peak_mem: ByteSize,
    pub exit_status: Option<i32>,
}
