//! Types shared by all crates: ids, resource requests, jobs and the site policy file.
//!
//! This crate reads no clock, socket or file. Most types are stored and sent in the positional
//! encoding of [`codec`], so a new field or variant must declare the format version that adds it.

mod array;
mod attempt;
mod caller;
mod checkpoint;
mod class;
mod error;
mod escape;
pub mod frame;
mod ids;
mod invariants;
mod job;
pub mod limits;
mod names;
mod node;
mod numbers;
mod output;
pub mod policy;
mod ranges;
mod rate_limiter;
mod redaction;
mod request;
mod site_selection;
mod status;
mod suspension;
mod time;
mod units;
pub mod vm;

pub use array::{ArraySpec, TaskRange, TaskRangeError, TaskSet};
pub use attempt::{
    AttemptControl, AttemptPhase, AttemptResult, ControlAck, ExceededLimit, ExitReason,
    FailureSource, LeaseToken, ResourceUsage, Telemetry, TransferProgress,
};
pub use caller::{Caller, CallerProcess, CallerScope, CallerSource, Intermediary, Role};
pub use checkpoint::{CheckpointInterval, CheckpointSpec};
pub use class::{ClassId, EquivalenceClass, FileAccess, Filesystem};
pub use error::{RequestError, UnreachableTarget, ValueError};
pub use escape::escape_controls;
pub use hansa_codec::{self as codec, Digest, Version};
pub use ids::{AttemptId, ClaimId, Epoch, JobId, JobIdKind, JobRef, LaunchId, UserId};
pub use invariants::Invariant;
pub use job::{
    Dependency, DependencyKind, FileSpec, InteractiveMode, JobSpec, JobUpdate, JoinOutput,
    MailSpec, Payload, Program, Recurrence, StagingEntry,
};
pub use names::{
    GroupName, ImageName, NodeName, ProjectName, QueueName, QueueSet, SiteName, UserName,
    join_queue_names,
};
pub use node::{Gpu, Hardware, MaintenanceWindow, NodeRole, NodeScope};
pub use numbers::{JobNumber, ReplicaId, ReservationNumber, TokenNumber};
pub use output::OutputStream;
pub use ranges::RangeSet;
pub use rate_limiter::RateLimiter;
pub use request::{
    Arrangement, BlockedResources, Chunk, NodeAssignment, Placement, PlacementSpec, ProcessLimits,
    ResourceRequest, Resources,
};
pub use site_selection::SiteSelection;
pub use smol_str::SmolStr as Text;
pub use status::{
    AttemptInfo, Holds, JobEvent, JobState, JobStatus, JobSummary, StartKind, TaskCounts,
};
pub use suspension::SuspensionTime;
pub use time::{ClockReading, DurationMs, TimestampMs};
pub use units::ByteSize;
