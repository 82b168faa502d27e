//! Errors with which the executor declines a request from an origin. Their text is sent to that
//! origin.

use hansa_model::{QueueName, RequestError, SiteName, UserId};
use hansa_scheduler::PendingReason;

use crate::error::StoredPolicyError;
use crate::federation::ConsentError;

/// The reason that this site does not run the jobs of an advert.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DeclineReason {
    #[error("the executor does not trust site {site}")]
    UntrustedSite { site: SiteName },
    #[error("the executor is draining queue {queue}")]
    DrainingQueue { queue: QueueName },
    #[error("the executor is not a member of queue {queue}")]
    NotQueueMember { queue: QueueName },
    #[error(transparent)]
    NoConsent(#[from] ConsentError),
    #[error(transparent)]
    InvalidRequest(#[from] RequestError),
    #[error("no rule maps {owner} to a local account")]
    UnmappedUser { owner: UserId },
    #[error("{0}")]
    UnsharedFilesystem(hansa_model::policy::SharedFilesystemError),
    #[error(transparent)]
    InvalidPolicy(#[from] Box<StoredPolicyError>),
    #[error("{0}")]
    RejectedByVerifier(hansa_verifier::RemoteJobError),
    #[error(transparent)]
    Unschedulable(#[from] PendingReason),
}

/// The reason that a granted attempt is released without being launched.
#[derive(Debug, thiserror::Error)]
pub(super) enum GrantError {
    #[error("the attempt was stopped before its launch")]
    AlreadyStopped,
    #[error("the job's equivalence class was not claimed")]
    NotClaimed,
    #[error(transparent)]
    InvalidJob(#[from] RequestError),
    #[error("the job's request is not the one advertised")]
    RequestMismatch,
    #[error("the job requests a VM mode that is not allowed for remote jobs")]
    ForbiddenVm,
    #[error("the job uses a path that this site does not share")]
    UnsharedPath,
    #[error(transparent)]
    Unschedulable(#[from] PendingReason),
}

/// The reason that the walltime of an attempt cannot be extended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ExtensionError {
    #[error("the job is not running")]
    NotRunning,
    #[error(transparent)]
    InvalidRequest(#[from] RequestError),
    #[error(transparent)]
    InvalidPolicy(#[from] Box<StoredPolicyError>),
    #[error("{0}")]
    RejectedByVerifier(hansa_verifier::RemoteJobError),
    #[error(transparent)]
    Unschedulable(#[from] PendingReason),
}
