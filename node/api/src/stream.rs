//! Byte streams that servers relay, without parsing them, to an agent at this site or another.
//!
//! ```text
//! command --Request::OpenStream--> server [--> executor] --AgentStream::Job--> job's agent
//! job's agent --> server [--> origin] --AgentStream::OriginStaging--> origin's agent
//! ```

use std::sync::Arc;

use hansa_model::codec::Ignorable;
use hansa_model::{AttemptId, DurationMs, JobId, JobSpec, OutputStream, RequestError, UserName};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamKind {
    /// The job's output so far as raw bytes; with `follow`, until the job ends. The job may already
    /// have finished.
    Logs { stream: OutputStream, follow: bool },
    /// The standard streams of an interactive job.
    Attach,
    /// Starts an additional process inside the job.
    Spawn,
    /// Retries the stage-out of a finished job.
    Redeliver,
    /// The serial console of a virtual cluster's VM, as raw bytes in both directions.
    Console,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StagingDirection {
    StageIn,
    /// Transfers the output files and the stage-out list to the origin.
    StageOut,
}

/// The first frame of a stream that a server opens to its agent after authorizing the requester.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AgentStream {
    Job {
        attempt: AttemptId,
        kind: StreamKind,
    },
    /// Send the output file of a finished job, read as `account`.
    Output {
        path: String,
        account: UserName,
    },
    /// Serve the origin's side of a file transfer as `account`, accessing only the paths in `spec`.
    OriginStaging {
        job: JobId,
        spec: Arc<JobSpec>,
        account: UserName,
        direction: StagingDirection,
        /// The same value as in the attempt's [`Assignment`](crate::Assignment).
        needs_file_transfer: bool,
        #[serde(with = "Ignorable::<2>")]
        constraints: StageOutConstraints,
    },
}

/// The origin's restrictions on a stage-out. The default, used for a committed attempt, allows all
/// declared paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StageOutConstraints {
    /// Whether the job will be rerun, so that the files in its stage-out list stay on the node.
    pub skips_results: bool,
    /// Files modified within `protected_period` before now must not be replaced.
    pub protected_period: Option<DurationMs>,
}

/// The first response frame. [`RequestError::Unreachable`] and [`RequestError::NoLeader`] are
/// retryable.
pub type StreamResult = Result<(), RequestError>;
