//! Requests that any user may send to a site, and all responses.

use std::sync::Arc;

use hansa_model::codec::{Ignorable, NewVariant};
use hansa_model::policy::PolicySource;
use hansa_model::{
    Digest, DurationMs, Holds, JobId, JobNumber, JobRef, JobSpec, JobState, JobStatus, JobSummary,
    JobUpdate, NodeName, Payload, QueueName, QueueSet, RequestError, ReservationNumber,
    ResourceRequest, SiteName, Text, TimestampMs, TokenNumber, UserName,
};
use serde::{Deserialize, Serialize};

use crate::{
    AttemptRow, AuditEntry, CaView, CertificateView, ClusterRequest, ClusterView, JoinTokenView,
    LoadSample, NodeView, OperatorRequest, PendingClassView, PendingExplanation, PlannedStart,
    PolicyApplyResult, QueueView, ReplicaView, ReservationView, ServerRequest, ServerView,
    ShareView, SiteView, StreamKind, TokenView, TransferView, UsageRow, VerifierResultCount,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    User(UserRequest),
    Operator(OperatorRequest),
    Server(ServerRequest),
    /// Opens a stream. After [`Response::Done`], the connection carries raw stream bytes to and
    /// from an agent.
    OpenStream {
        job: JobRef,
        /// One of the job's nodes; `None` is the first.
        node: Option<NodeName>,
        kind: StreamKind,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum UserRequest {
    /// Submits a job. Returns [`Response::Submitted`].
    Submit(Box<Submission>),
    /// Applies `action` to each of `jobs`. Returns [`Response::PerJobResults`].
    ControlJobs { jobs: Vec<JobRef>, action: JobAction },
    /// Updates a job's options. Returns [`Response::Notes`] with the verifier's changes.
    Alter { job: JobRef, update: Box<JobUpdate> },
    /// Extends a job's walltime. Returns [`Response::Done`].
    Extend { job: JobRef, extension: DurationMs },
    /// Returns [`Response::Statuses`], including finished jobs, for at most
    /// [`JobQuery::MAX_PAGE_SIZE`] jobs.
    Status(Vec<JobRef>),
    /// Returns [`Response::Page`].
    List(JobQuery),
    /// Returns [`Response::Payload`].
    Payload(JobRef),
    /// Returns [`Response::Status`] once the job satisfies `until` or, with `return_on_error`, is
    /// held by an error.
    Wait { job: JobRef, until: WaitCondition, return_on_error: bool },
    /// Returns [`Response::Explanation`].
    ExplainPending(JobRef),
    /// Returns [`Response::Server`].
    Server,
    /// Returns [`Response::Nodes`].
    Nodes,
    /// Returns [`Response::Queues`].
    Queues,
    /// Returns [`Response::Sites`], with the local site first.
    Sites,
    /// Returns [`Response::Shares`].
    Shares,
    /// Creates an advance reservation. Returns [`Response::Reservations`] with the confirmed
    /// reservation.
    CreateReservation(Box<ReservationRequest>),
    /// Returns [`Response::Reservations`].
    Reservations,
    /// Deletes an advance reservation. Returns [`Response::Done`].
    DeleteReservation(ReservationNumber),
    /// Creates a virtual cluster, which `DeleteReservation` deletes. Returns [`Response::Clusters`]
    /// with the confirmed cluster.
    CreateCluster(Box<ClusterRequest>),
    /// Returns [`Response::Clusters`].
    Clusters,
    /// Returns [`Response::Backlog`]: this site's pending jobs by class, starting with the classes
    /// that have the oldest jobs.
    Backlog,
    /// Returns [`Response::Changes`]: the jobs changed since `from`, the `next` cursor of an
    /// earlier response.
    Changes { from: Option<ChangeCursor> },
    /// Returns [`Response::Plan`]: the backfill reservations of pending jobs.
    Plan,
    /// Returns [`Response::Load`]: the samples taken since the current leader was elected.
    Load,
    /// Returns [`Response::Transfers`].
    Transfers,
    /// Returns [`Response::Tokens`] with the new token.
    IssueToken(TokenRequest),
    /// Returns [`Response::Tokens`]: the caller's tokens, or all tokens for an operator.
    Tokens,
    /// Returns [`Response::Done`].
    RevokeToken(TokenNumber),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    /// Random idempotency key, reused on every retry so that only one job is created.
    pub idempotency_key: u128,
    pub spec: JobSpec,
    pub payload: Arc<Payload>,
    pub is_held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobAction {
    Delete,
    Hold(Holds),
    Release(Holds),
    Signal(u8),
    Rerun,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitCondition {
    /// An agent has received the job, or the job has finished.
    Launched,
    Finished,
}

/// Requests one page of this site's jobs, ordered by job number.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobQuery {
    pub filter: JobFilter,
    pub detail: DetailLevel,
    /// The `next` cursor of the previous page. The default starts at the first job in the requested
    /// order.
    pub from: JobCursor,
}

impl JobQuery {
    /// Maximum number of jobs that one request scans, so that a query does not delay submits.
    pub const MAX_PAGE_SIZE: usize = 2000;
}

/// Job selection criteria. An empty list matches all jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobFilter {
    pub owners: Vec<UserName>,
    pub queues: Vec<QueueName>,
    pub states: Vec<JobState>,
    /// Matches only the job or array with this number.
    pub number: Option<JobNumber>,
    /// Whether to include finished jobs.
    pub include_finished: bool,
    /// Whether to list the tasks after each array.
    pub include_tasks: bool,
    /// Case-insensitive substring of the job name.
    pub name: Option<Text>,
    /// The site where the job runs or ran.
    pub exec_site: Option<SiteName>,
    pub newest_first: bool,
    /// Maximum number of jobs in the page.
    pub limit: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DetailLevel {
    #[default]
    Summary,
    /// Statuses without the comment and estimated start of active jobs, which are expensive to
    /// compute.
    Basic,
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobCursor {
    pub number: JobNumber,
    /// The row within job `number`: 0 is the job itself, and n is its nth task.
    pub row: u32,
}

/// One page of jobs. It may be empty and still have a `next` cursor. The query's [`DetailLevel`]
/// determines which list is filled.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobPage {
    pub rows: Vec<JobSummary>,
    pub statuses: Vec<JobStatus>,
    pub next: Option<JobCursor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReservationRequest {
    /// Random idempotency key, as in [`Submission`].
    pub idempotency_key: u128,
    pub name: Option<Text>,
    pub start: TimestampMs,
    /// The requested resources. The walltime is the reservation's duration.
    pub request: ResourceRequest,
    /// Users who may submit to the reservation, in addition to its owner.
    pub users: Vec<UserName>,
}

/// Requests a bearer token for the HTTP API, which authenticates as the requesting user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenRequest {
    /// Digest of the secret. The site never receives the secret itself.
    pub secret_digest: Digest,
    pub label: Text,
    pub valid_for: DurationMs,
    /// Whether the requested token is a sign-in token, valid only for one exchange.
    pub is_one_time: bool,
    /// The digest of the one-time token that is exchanged for the requested token.
    pub replaces: Option<Digest>,
}

/// A position in one leader's list of job changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeCursor {
    pub leader_generation: u64,
    pub sequence: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobChanges {
    /// The current summary of each changed job.
    pub jobs: Vec<JobSummary>,
    /// Whether some changes were dropped, so that the client must reload its state.
    pub has_overflowed: bool,
    pub next: ChangeCursor,
}

pub type RpcResult = Result<Response, RequestError>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Response {
    Done,
    /// `notes` lists the verifier's changes and warnings.
    Submitted {
        id: JobId,
        notes: Vec<String>,
    },
    Notes(Vec<String>),
    PerJobResults(Vec<Result<(), RequestError>>),
    Status(Box<JobStatus>),
    Statuses(Vec<Result<JobStatus, RequestError>>),
    Page(JobPage),
    Payload(Arc<Payload>),
    Explanation(Box<PendingExplanation>),
    Server(Box<ServerView>),
    Nodes(Vec<NodeView>),
    Queues(Vec<QueueView>),
    Sites(Vec<SiteView>),
    Shares(Vec<ShareView>),
    Reservations(Vec<ReservationView>),
    Clusters(Vec<ClusterView>),
    /// The jobs affected by an operator's action.
    AffectedJobs(Vec<JobId>),
    Policy(PolicySource),
    PolicyApplyResult(Box<PolicyApplyResult>),
    Token(String),
    /// The new peer, and the queues that this site has accepted to share with it.
    Paired(SiteName, #[serde(with = "Ignorable::<2>")] Option<QueueSet>),
    Replicas(Vec<ReplicaView>),
    Audit(Vec<AuditEntry>),
    VerifierResults(Vec<VerifierResultCount>),
    Backlog(Vec<PendingClassView>),
    Changes(JobChanges),
    Tokens(Vec<TokenView>),
    Plan(Vec<PlannedStart>),
    Load(Vec<LoadSample>),
    Transfers(Vec<TransferView>),
    Certificates(Vec<CertificateView>),
    Url(String),
    Usage(Vec<UsageRow>),
    Attempts(Vec<AttemptRow>),
    JoinTokens(#[serde(with = "NewVariant::<2>")] Vec<JoinTokenView>),
    AccountLeases(#[serde(with = "NewVariant::<2>")] Vec<crate::AccountLeaseView>),
    Ca(#[serde(with = "NewVariant::<2>")] CaView),
}
