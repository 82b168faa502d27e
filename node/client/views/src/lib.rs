//! The JSON types of every `--json` output.
//!
//! `hansa-api` messages are positional and change with the protocol. These types have named fields,
//! which are only ever added. Times are RFC 3339 in UTC, durations are in seconds (`_s`), and sizes
//! are in bytes.

mod ca;
mod cluster;
mod job;
mod operator;
mod site;
mod status;

use std::fmt;

pub use ca::{CaStatus, LaggingMember};
pub use cluster::{VirtualCluster, VirtualMachine, VmState};
use hansa_model::{DurationMs, Resources, TimestampMs};
pub use job::{
    Job, JobEvent, JobState, OutputChunk, PendingExplanation, ResourceUsage, SiteReason, StartKind,
    TaskCounts, TransferProgress,
};
pub use operator::{
    AccountLease, AuditEntry, JoinToken, MonthlyVerifierResultCount, NodeScope, PolicyChange,
    Replica, UnschedulableJob,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
pub use site::{
    FairshareEntry, JobCounts, MaintenanceWindow, Node, NodeJob, NodeState, PeerConnectionState,
    Queue, QueueMember, Site, SiteConnection,
};
pub use status::{
    ActiveTransfer, ApiToken, JobChange, LoadPoint, NodeAllocation, PendingClass, PlannedStart,
    Reservation, SiteStatus,
};

/// A point in time, in RFC 3339 format.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
#[schema(as = Moment)]
pub struct Timestamp(pub jiff::Timestamp);

impl From<TimestampMs> for Timestamp {
    fn from(time: TimestampMs) -> Self {
        Self(jiff::Timestamp::from_millisecond(time.0).unwrap_or(jiff::Timestamp::MAX))
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

fn to_seconds(duration: DurationMs) -> f64 {
    std::time::Duration::from(duration).as_secs_f64()
}

fn to_text(value: impl fmt::Display) -> String {
    value.to_string()
}

fn to_resource_map(resources: &Resources) -> std::collections::BTreeMap<String, String> {
    resources.iter().map(|(name, value)| (to_text(name), to_text(value))).collect()
}
