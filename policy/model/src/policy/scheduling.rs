//! `[scheduling]`: job ordering, backfill, node selection, dedicated time and reservations.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Acl, GlobPattern, Policy, ScalarValue, ValidationError};
use crate::{
    ByteSize, DurationMs, GroupName, ProjectName, QueueName, Text, TimestampMs, ValueError,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SchedulingConfig {
    pub backfill: BackfillMode,
    pub order: SortOrder,
    pub weights: PriorityWeights,
    /// A job that has been pending for `starving_after` takes precedence over newer jobs.
    pub starving_after: DurationMs,
    /// Rules whose matching jobs precede all others. An earlier rule takes precedence over a later
    /// one.
    pub first: Vec<PriorityRule>,
    pub node_choice: NodeSelectionPolicy,
    pub guests: RemoteJobConfig,
    pub dedicated: Vec<DedicatedTime>,
    pub reservations: ReservationsConfig,
    pub admin_slot: AdminSlotConfig,
}

impl Default for SchedulingConfig {
    fn default() -> Self {
        Self {
            backfill: BackfillMode::Depth(1),
            order: SortOrder::default(),
            weights: PriorityWeights::default(),
            starving_after: DurationMs::from_secs(60 * 3600),
            first: Vec::new(),
            node_choice: NodeSelectionPolicy::default(),
            guests: RemoteJobConfig::default(),
            dedicated: Vec::new(),
            reservations: ReservationsConfig::default(),
            admin_slot: AdminSlotConfig::default(),
        }
    }
}

/// The backfill mode, written as `"none"`, `"easy"`, `"conservative"` or a depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "ScalarValue")]
pub enum BackfillMode {
    /// No job starts before a higher-priority job that is waiting for nodes.
    None,
    /// The number of blocked jobs that get a backfill reservation. A depth of 1 is EASY backfill.
    Depth(u32),
    /// Every blocked job gets a backfill reservation, which can only move earlier.
    Conservative,
}

impl TryFrom<ScalarValue> for BackfillMode {
    type Error = ValueError;

    fn try_from(ScalarValue(text): ScalarValue) -> Result<Self, ValueError> {
        match (text.to_ascii_lowercase().as_str(), text.parse()) {
            ("none" | "fcfs", _) => Ok(Self::None),
            ("easy", _) => Ok(Self::Depth(1)),
            ("conservative", _) => Ok(Self::Conservative),
            (_, Ok(depth @ 1..)) => Ok(Self::Depth(depth)),
            _ => {
                let cause = "expected none, easy, conservative, or a depth of 1 or more";
                Err(ValueError::new("kind of backfill", &text, cause))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SortOrder {
    /// Sort by the formula in [`PriorityWeights`].
    #[default]
    Priority,
    /// Sort by submission time only.
    #[serde(alias = "fifo")]
    Arrival,
}

/// Weights of the priority formula. Each multiplies the term in its field's comment, and the job
/// with the highest sum runs first.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PriorityWeights {
    /// Pending time in days.
    pub wait: f64,
    /// Weight of the term -ln(seconds of walltime).
    pub walltime: f64,
    /// Weight of the term -ln(mean runtime in seconds of the owner's similar jobs).
    pub runtime: f64,
    /// -ln(the owner's pending jobs per CPU of the site / 10), applied above 10 jobs per CPU.
    pub backlog: f64,
    /// Weight of the term -ln(the job's CPU count).
    pub width: f64,
    /// -ln(1 + 10 x the fraction of the site currently allocated to the owner)
    pub occupancy: f64,
    /// -ln(1 + 10 x the owner's fraction of all recent usage)
    pub usage: f64,
    /// -ln(usage per share / the lowest usage per share among competing users), if shares are
    /// configured.
    pub shares: f64,
    /// The queue's `priority`.
    pub queue: f64,
    /// The job's `-p` / 1024. Relative to other users' jobs, the term can only lower the job's
    /// priority.
    pub job: f64,
}

impl Default for PriorityWeights {
    fn default() -> Self {
        Self {
            wait: 2.5,
            walltime: 0.6,
            runtime: 1.0,
            backlog: 3.5,
            width: 0.4,
            occupancy: 0.2,
            usage: 0.05,
            shares: 200.0,
            queue: 1.0,
            job: 10.0,
        }
    }
}

/// `[[scheduling.first]]`. A job matches if it satisfies every configured key.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PriorityRule {
    pub users: Option<Acl>,
    pub groups: Vec<GroupName>,
    pub projects: Vec<ProjectName>,
    pub queues: Vec<QueueName>,
    /// Patterns matched against the job's job-wide and per-chunk resources.
    pub resources: BTreeMap<Text, GlobPattern>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeSelectionPolicy {
    /// Selects the most heavily allocated node that fits, which keeps other nodes idle.
    #[default]
    Pack,
    LeastLoad,
    RoundRobin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RemoteJobConfig {
    pub rank: RemoteJobRank,
    /// Maximum percentage of this site's CPUs, memory, GPUs and disk that all remote jobs together
    /// may block at a time.
    pub lend_percent: u8,
}

impl Default for RemoteJobConfig {
    fn default() -> Self {
        Self { rank: RemoteJobRank::Equal, lend_percent: 100 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemoteJobRank {
    Equal,
    /// Remote jobs rank below all local jobs.
    Last,
}

/// `[[scheduling.dedicated]]`: a time window in which only `queues` run. Those queues do not run
/// outside it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DedicatedTime {
    pub from: OffsetDateTime,
    pub length: DurationMs,
    pub every: Option<DurationMs>,
    #[serde(default)]
    pub queues: Vec<QueueName>,
}

/// A date and time with its offset from UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "ScalarValue")]
pub struct OffsetDateTime(pub TimestampMs);

impl TryFrom<ScalarValue> for OffsetDateTime {
    type Error = ValueError;

    fn try_from(ScalarValue(text): ScalarValue) -> Result<Self, ValueError> {
        let hint = "expected a date and time with a UTC offset, such as 2027-03-01T08:00:00+01:00";
        let timestamp: jiff::Timestamp =
            text.parse().map_err(|_| ValueError::new("time", &text, hint))?;
        Ok(Self(TimestampMs(timestamp.as_millisecond())))
    }
}

/// Permissions and limits for advance reservations. Operators are always permitted.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ReservationsConfig {
    pub users: Acl,
    pub max_ncpus: Option<u64>,
    pub max_length: Option<DurationMs>,
    /// Maximum number of concurrent reservations per user.
    pub max_per_user: u32,
}

impl Default for ReservationsConfig {
    fn default() -> Self {
        Self { users: Acl::default(), max_ncpus: None, max_length: None, max_per_user: 16 }
    }
}

/// Maximum size of a job in each node's single admin slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct AdminSlotConfig {
    pub ncpus: u32,
    pub mem: ByteSize,
}

impl Default for AdminSlotConfig {
    fn default() -> Self {
        Self { ncpus: 1, mem: ByteSize::from_mib(4096) }
    }
}

impl SchedulingConfig {
    pub fn validate_config(&self, policy: &Policy) -> Result<(), ValidationError> {
        let configured = self.weights;
        let weights = [
            configured.wait,
            configured.walltime,
            configured.runtime,
            configured.backlog,
            configured.width,
        ]
        .into_iter()
        .chain([
            configured.occupancy,
            configured.usage,
            configured.shares,
            configured.queue,
            configured.job,
        ]);
        if weights.clone().any(|weight| !(-1e6..=1e6).contains(&weight)) {
            return Err(ValidationError::from_key_path(
                ["scheduling", "weights"],
                "each weight must be from -1000000 to 1000000",
            ));
        }
        if self.guests.lend_percent > 100 {
            return Err(ValidationError::from_key_path(
                ["scheduling", "guests", "lend_percent"],
                "the maximum is 100",
            ));
        }
        for (index, rule) in self.first.iter().enumerate() {
            let key = ["scheduling", "first", &index.to_string(), "queues"];
            for queue in &rule.queues {
                policy.check_queue_name(key, queue)?;
            }
        }
        for (index, window) in self.dedicated.iter().enumerate() {
            let index = index.to_string();
            let build_key_path = |last_key| ["scheduling", "dedicated", &index, last_key];
            if window.length == DurationMs::ZERO {
                return Err(ValidationError::from_key_path(
                    build_key_path("length"),
                    "the duration must be longer than zero",
                ));
            }
            if window.every.is_some_and(|every| every <= window.length) {
                return Err(ValidationError::from_key_path(
                    build_key_path("every"),
                    "the interval must be longer than `length`",
                ));
            }
            for queue in &window.queues {
                policy.check_queue_name(build_key_path("queues"), queue)?;
            }
        }
        Ok(())
    }
}
