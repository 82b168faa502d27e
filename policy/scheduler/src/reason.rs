//! Pending reasons: user-facing explanations of why a job has not started.

use hansa_model::{
    DurationMs, NodeName, QueueName, ReservationNumber, Text, TimestampMs, UserName, Version,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingStatus {
    pub reason: PendingReason,
    /// Estimated start, assuming that every job runs for its full walltime and no higher-priority
    /// job arrives.
    pub estimated_start: Option<TimestampMs>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum PendingReason {
    #[error("the job can start now")]
    Ready,
    #[error("the job waits for free nodes")]
    Busy,
    #[error("the job waits for free nodes: too little {0} is free")]
    InsufficientResource(Text),
    #[error("the job is next, and has a backfill reservation on its nodes")]
    Reserved,
    #[error("the job waits for the jobs that it preempts to release their resources")]
    Preempting,
    #[error("the job would delay a job that ranks higher; a shorter walltime may let it backfill")]
    WouldDelay,
    #[error("the job waits behind a job that ranks higher, and this site does not backfill")]
    BehindHigherPriority,
    #[error("the job's walltime would cross the maintenance deadline of {0}")]
    Maintenance(NodeName),
    #[error("the job's walltime would cross an advance reservation")]
    CrossesReservation,
    #[error("the job's walltime would cross dedicated time")]
    CrossesDedicatedTime,
    #[error(
        "the job's queue runs only in dedicated time, and the walltime must fit within a window"
    )]
    AwaitsDedicatedTime,
    #[error("reservation R{0} has not begun")]
    AwaitsReservation(ReservationNumber),
    #[error("reservation R{0} is over")]
    ReservationOver(ReservationNumber),
    #[error(
        "reservation R{0} does not hold whole nodes, so its jobs cannot request exclusive placement"
    )]
    SharedReservation(ReservationNumber),
    #[error("the nodes that could run the job are down, drained or in the maintenance queue")]
    NodesUnavailable,
    #[error(
        "the job needs format version {0}, and the nodes that could run it have yet to be upgraded"
    )]
    NodeVersion(Version),
    #[error(
        "the nodes that could run the job have failed to launch jobs as {0}, and are tried again later"
    )]
    NodesCoolingDown(UserName),
    #[error("no node that could run the job is in the maintenance queue")]
    NoMaintenanceNode,
    #[error("the limit for {scope} is {max_amount} {resource} at a time")]
    Limit { scope: Text, resource: Text, max_amount: Text },
    #[error("the job's owner is at the queue's grid-wide limit")]
    GridLimit,
    #[error("the job waits for {0} licences")]
    Licence(Text),
    #[error("the probe for {0} licences has not answered")]
    LicenceUnknown(Text),
    #[error("the job no longer fits its placement")]
    PlacementInvalid,
    #[error("the job has no allocation at this site")]
    NotAllocated,

    #[error("the request exceeds the limit for {scope}, which is {max_amount} {resource}")]
    OverLimit { scope: Text, resource: Text, max_amount: Text },
    #[error("resource {0} is not defined at this site")]
    UnknownResource(Text),
    #[error("{name}: {cause}")]
    BadValue { name: Text, cause: Text },
    #[error("queue {0} cannot run the job at this site")]
    NoQueue(QueueName),
    #[error("no node serves the job's queue")]
    NoNodes,
    #[error("no suitable node runs jobs of account {0}")]
    Account(UserName),
    #[error("no node has {0}")]
    NoMatchingNode(Text),
    #[error(
        "a chunk requests {resource}={requested}, and the maximum on a suitable node is {max_amount}"
    )]
    ChunkTooLarge { resource: Text, requested: Text, max_amount: Text },
    #[error(
        "the request has {requested} chunks, and the suitable nodes have capacity for {fit_count}"
    )]
    TooManyChunks { requested: u64, fit_count: u64 },
    #[error("the chunks do not fit together on the nodes with the requested placement")]
    NoPlacement,
    #[error(
        "every node that could run the job goes into maintenance before its walltime would end"
    )]
    MaintenanceDeadline,
    #[error("a reservation may hold {0} CPUs at most")]
    ReservationTooManyCpus(u64),
    #[error("a reservation may last {0} at most")]
    ReservationTooLong(DurationMs),
    #[error("a reservation holds nodes, not licences")]
    ReservationOfLicences,
    #[error(
        "the nodes are unavailable at the requested start time; the first free time is {0} later"
    )]
    FreeLater(DurationMs),
    #[error("the job's walltime would outlast reservation R{0}")]
    OutlastsReservation(ReservationNumber),
    #[error(
        "the job's walltime exceeds the longest interval that scheduling.dedicated leaves for its queue"
    )]
    NoSufficientInterval,
    #[error("the job's site list excludes this site")]
    SiteExcluded,
    #[error(
        "with exclusive placement the job blocks {blocked} {resource}, and the limit for {scope} is {max_amount} {resource}"
    )]
    ExclusiveOverLimit { scope: Text, resource: Text, blocked: Text, max_amount: Text },
}

impl PendingReason {
    /// Whether the reason persists until the nodes or the policy change.
    pub fn is_permanent(&self) -> bool {
        matches!(
            self,
            Self::OverLimit { .. }
                | Self::ExclusiveOverLimit { .. }
                | Self::UnknownResource(_)
                | Self::BadValue { .. }
                | Self::NoQueue(_)
                | Self::NoNodes
                | Self::SiteExcluded
                | Self::Account(_)
                | Self::NoMatchingNode(_)
                | Self::ChunkTooLarge { .. }
                | Self::TooManyChunks { .. }
                | Self::NoPlacement
                | Self::MaintenanceDeadline
                | Self::NoSufficientInterval
                | Self::ReservationOver(_)
                | Self::SharedReservation(_)
        )
    }
}

impl From<PendingReason> for PendingStatus {
    fn from(reason: PendingReason) -> Self {
        Self { reason, estimated_start: None }
    }
}

/// Formats `amount` as a size or a count, depending on `resource` and the magnitude.
pub(crate) fn format_amount(resource: &str, amount: u64) -> Text {
    let is_size =
        matches!(resource, "mem" | "disk") || resource.starts_with("scratch") || amount >= 1 << 24;
    if is_size { hansa_model::ByteSize(amount).to_string() } else { amount.to_string() }.into()
}
