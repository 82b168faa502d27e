//! The requests that a user helper executes.

use std::path::PathBuf;
use std::sync::Arc;

use hansa_api::{Assignment, StageOutConstraints, StagingDirection};
use hansa_model::{ByteSize, JobId, JobSpec};
use serde::{Deserialize, Serialize};

use super::checkpoint_directory::{CheckpointDirectory, CheckpointOperation};
use crate::paths::AgentPaths;

/// Which files are staged out when an attempt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StageOutScope {
    Nothing,
    /// Output and any checkpoint, but not the stage-out list.
    Output,
    All,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HelperTask {
    StageIn {
        endpoint: ExecutorEndpoint,
        quota: ByteSize,
    },
    /// Stages out the files in `scope` and removes staged files that are no longer needed.
    Finish {
        endpoint: ExecutorEndpoint,
        scope: StageOutScope,
        succeeded: bool,
    },
    OriginStaging {
        endpoint: OriginEndpoint,
        quota: ByteSize,
    },
    Checkpoint {
        endpoint: ExecutorEndpoint,
        directory: CheckpointDirectory,
        operation: CheckpointOperation,
    },
    /// One end of a transfer between a job's sandbox on the host and its sandbox in a VM.
    VmTransfer {
        endpoint: ExecutorEndpoint,
        direction: StagingDirection,
        is_sender: bool,
        quota: ByteSize,
    },
    /// Sends a file and any appended data until the agent shuts down its write half of the socket.
    Log(PathBuf),
    /// Kills the account's processes, and removes its IPC objects and its files in its home, in the
    /// temporary directories and in the listed directories.
    CleanPoolAccount(Vec<PathBuf>),
}

/// The origin's end of a stage-in or stage-out.
#[derive(Debug, Serialize, Deserialize)]
pub struct OriginEndpoint {
    pub job: JobId,
    pub spec: Arc<JobSpec>,
    pub direction: StagingDirection,
    pub needs_file_transfer: bool,
    pub constraints: StageOutConstraints,
}

/// The executor's end of a transfer: an attempt on this node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecutorEndpoint {
    pub paths: AgentPaths,
    pub job: Arc<Assignment>,
}
