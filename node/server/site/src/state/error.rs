//! Errors from applying a record or checking state invariants. Each stops the replica.

use hansa_model::{AttemptId, Digest, JobNumber, LaunchId, NodeName, UserName, Version};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    #[error("job {number} is submitted, but the next job number is {expected}")]
    UnexpectedJobNumber { number: JobNumber, expected: JobNumber },
    #[error("job {0} does not exist, or lacks its options or its equivalence class")]
    UnknownJob(JobNumber),
    #[error("job {0} is not an array")]
    NotAnArray(JobNumber),
    #[error("job {number} has no attempt (task {task:?})")]
    NoAttempt { number: JobNumber, task: Option<u32> },
    #[error("{0:?} is granted, but its job is not pending")]
    NotPending(AttemptId),
    #[error("{0:?} does not run at this site")]
    UnknownRun(AttemptId),
    #[error("{0:?} is launched twice")]
    DuplicateLaunch(AttemptId),
    #[error("{0:?} is removed before it has ended")]
    NotEnded(AttemptId),
    #[error("{attempt:?} is not placed on node {node}")]
    NotOnNode { attempt: AttemptId, node: NodeName },
    #[error("node {0} does not exist")]
    UnknownNode(NodeName),
    #[error("pool account {0} has no lease")]
    NotLeased(UserName),
    #[error("pool account {0} is leased twice")]
    AlreadyLeased(UserName),
    #[error("the format version cannot change from {from} to {to}")]
    VersionChange { from: Version, to: Version },
    #[error("{kind} {digest} has reference count {counted}, but {found} references exist")]
    ReferenceCount { kind: &'static str, digest: Digest, counted: u32, found: u32 },
    #[error("array {number} has {total} tasks, and {found} are pending, granted or finished")]
    TaskCount { number: JobNumber, total: u64, found: u64 },
    #[error("node {node} has {launch:?}, which belongs to no run on that node")]
    OrphanedLaunch { node: NodeName, launch: LaunchId },
}
