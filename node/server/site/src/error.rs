//! Errors of the leader, and their conversion to the wire format.

use std::num::NonZeroU32;

use hansa_model::policy::PolicyError;
use hansa_model::{
    DurationMs, JobId, NodeName, QueueName, RequestError, SiteName, Text, TokenNumber, UserName,
    Version,
};
use hansa_scheduler::PendingReason;

/// The cause of a request's failure. Each variant except `Other` is a conflict with the site's
/// current state.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RejectionCause {
    /// A cause that has its own variant in the wire format.
    #[error(transparent)]
    Other(#[from] RequestError),

    #[error("there is no join token {id:?}; `hansa token list` shows the valid ones")]
    UnknownJoinToken { id: String },
    #[error("the caller has no pending proof of file access")]
    NoProofRequired,

    // Format versions.
    #[error(
        "commands inside job {job} act at its origin, which needs format version {required}; the \
         connection to site {} has version {available}", job.site
    )]
    CommandRelayTooOld { job: JobId, required: Version, available: Version },
    #[error(
        "the request needs format version {required}, and site {site} writes version \
         {available} until all of its replicas are upgraded"
    )]
    SiteVersionTooOld { site: SiteName, required: Version, available: Version },
    #[error(
        "{job} needs format version {required}, and site {peer} has version {available}: query \
         site {} directly", job.site
    )]
    PeerVersionTooOld { job: JobId, peer: SiteName, required: Version, available: Version },
    #[error(
        "the agent of node {node} must be upgraded: its format version does not support stage-out constraints"
    )]
    AgentVersionTooOld { node: NodeName },

    #[error(
        "global queue {queue} cannot be added until all replicas are upgraded: format version 1 \
         would share it with every peer"
    )]
    GlobalQueueNeedsUpgrade { queue: QueueName },

    // CA rotation.
    #[error("the CA certificate is not a successor of the one that is pinned for site {site}")]
    PeerCaMismatch { site: SiteName },

    // Jobs.
    #[error("{user} has reached the limit of {limit} unfinished jobs (users.max_queued_jobs)")]
    TooManyJobs { user: UserName, limit: u64 },
    #[error("job {job} is a cluster VM and cannot be signalled")]
    SignalToClusterVm { job: JobId },
    #[error("job {job} was altered concurrently; try again")]
    ConcurrentAlteration { job: JobId },
    #[error("cannot wait for remote job {job}; send the request to its origin {}", job.site)]
    WaitForRemoteJob { job: JobId },
    #[error("the attempt has been superseded")]
    AttemptSuperseded,

    // Walltime extensions.
    #[error("the tasks of an array cannot be extended")]
    ArrayExtension,
    #[error(
        "extension quota exceeded: you have used all {limit} extensions allowed in {period_days} days"
    )]
    ExtensionCountExceeded { period_days: u64, limit: u32 },
    #[error(
        "extension quota for {period_days} days exceeded: the request needs {requested} of CPU time, and you \
         have {remaining} left"
    )]
    ExtensionCpuTimeExceeded { period_days: u64, requested: DurationMs, remaining: DurationMs },
    /// `cause` is the text that `executor` sent.
    #[error("{executor} cannot extend the job: {cause}")]
    ExtensionDenied { executor: SiteName, cause: String },

    // Reservations and virtual clusters.
    #[error("reservation rejected: {reason}")]
    ReservationUnschedulable { reason: PendingReason },
    #[error("you have {count} reservations, the limit set by scheduling.reservations.max_per_user")]
    TooManyReservations { count: usize },
    /// The reservation failed for a cluster whose VMs cannot share nodes.
    #[error("{0}; each VM with an agent needs a node of its own")]
    ScatteredClusterUnreserved(Box<RejectionCause>),
    #[error("no VXLAN identifier is free")]
    NoFreeVxlanId,
    #[error("a cluster of {owner} is on network {network} during the requested period")]
    NetworkInUse { owner: UserName, network: Text },
    #[error("job {job} is not a cluster VM")]
    NotClusterVm { job: JobId },
    #[error("this cluster accepts jobs and has no console; use qsub -I")]
    NoConsole,

    // Nodes and peers.
    #[error("{node} is not lost: its agent is connected")]
    NodeReachable { node: NodeName },
    #[error("node {node} has unfinished jobs: drain it and wait, or declare it lost")]
    NodeHasJobs { node: NodeName },
    #[error("node {node} has joined with another key; remove it first")]
    NodeKeyMismatch { node: NodeName },
    #[error("site {site} is not lost: it is connected")]
    PeerReachable { site: SiteName },
    #[error(
        "site {site} has {outbound_count} outbound and {inbound_count} inbound attempts; drain \
         the global queues and wait, or force the removal to end them"
    )]
    PeerHasJobs { site: SiteName, outbound_count: usize, inbound_count: usize },
    #[error(
        "site {peer} has exceeded its limit of {limit} requests per second at site {site} \
         (max_request_rate); try again later"
    )]
    PeerRateExceeded { site: SiteName, peer: SiteName, limit: NonZeroU32 },
    #[error("site name {site} is already in use")]
    SiteNameInUse { site: SiteName },
    #[error(
        "site {site} is trusted only through peer {endorser}; run `hansa peer join` to pair with it directly"
    )]
    PeerNotPaired { site: SiteName, endorser: SiteName },

    // Pool accounts.
    #[error("{account} is not a leased pool account")]
    AccountNotLeased { account: UserName },

    // API tokens.
    #[error("the token secret is already in use")]
    TokenSecretInUse,
    #[error("you have reached the limit of {limit} tokens; revoke one first")]
    TooManyTokens { limit: usize },
    #[error("you have no token {id}")]
    UnknownToken { id: TokenNumber },
}

impl From<RejectionCause> for RequestError {
    fn from(error: RejectionCause) -> Self {
        match error {
            RejectionCause::Other(request_error) => request_error,
            conflict => Self::Conflict(conflict.to_string()),
        }
    }
}

/// This release cannot parse the policy in the replicated state.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the stored policy cannot be parsed, so no job is accepted or started until `hansa \
         config apply` replaces it: {0}"
)]
pub(crate) struct StoredPolicyError(pub PolicyError);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_are_sent_as_text_and_other_causes_keep_their_variant() {
        let cause = Box::new(RejectionCause::TooManyReservations { count: 2 });
        let expected = "you have 2 reservations, the limit set by scheduling.reservations.max_per_user; \
                        each VM with an agent needs a node of its own";
        assert_eq!(
            RequestError::from(RejectionCause::ScatteredClusterUnreserved(cause)),
            RequestError::Conflict(expected.into())
        );

        let unknown = RequestError::UnknownReservation(hansa_model::ReservationNumber(7));
        assert_eq!(RequestError::from(RejectionCause::Other(unknown.clone())), unknown);
    }
}
