//! The input and output types of a site's state machine.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use hansa_api::{
    AgentStream, AgentToServerMessage, AuditEntry, OperatorRequest, PeerInfo, RpcResult,
    ServerToAgentMessage, StagingDirection, StreamKind, TokenView, UserRequest,
};
use hansa_model::codec::NewVariant;
use hansa_model::codec::Since;
use hansa_model::{
    AttemptId, AttemptResult, BlockedResources, Caller, Digest, DurationMs, Epoch,
    EquivalenceClass, JobId, JobNumber, JobRef, JobStatus, NodeName, Payload, Recurrence,
    RequestError, ResourceUsage, SiteName, Text, TimestampMs, UserName, Version,
};
use hansa_protocol::{AttemptPlacement, AttemptRange, PeerMessage};
use serde::{Deserialize, Serialize};

use crate::{CaEvent, CaRequest, LogRecord};

/// Correlates a response with its request. Assigned by the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug)]
pub enum SiteEvent {
    User {
        request_id: RequestId,
        caller: Caller,
        user_request: UserRequest,
    },
    Operator {
        request_id: RequestId,
        caller: Caller,
        operator_request: OperatorRequest,
    },
    /// The caller has disconnected, so its pending wait request can be dropped.
    Cancelled(RequestId),
    /// A joining member has presented a join token. The response is a success if it may join.
    RedeemToken {
        request_id: RequestId,
        secret: Digest,
        member: JoiningMember,
        /// The source address of the request, for the audit log.
        remote_address: Option<SocketAddr>,
    },
    CaRequest {
        request_id: RequestId,
        request: CaRequest,
    },
    Ca(CaEvent),
    /// An audit log entry for an action that the server took without a caller.
    Audit(String),
    /// Requests the next hop of a stream. The response is [`SiteOutput::Route`].
    Route {
        request_id: RequestId,
        request: RouteRequest,
    },
    /// The file of a [`RouteRequest::FileProof`] exists.
    FileAccessProven(Caller),
    /// The newest format version that every replica supports.
    ReplicaVersion(Version),
    /// An agent has connected. `Version` is the connection's format version, which is at most the
    /// site's, as in `PeerUp`.
    AgentUp(NodeName, Version),
    AgentDown(NodeName),
    Agent {
        node: NodeName,
        message: AgentToServerMessage,
    },
    /// The epoch in which a peer has connected.
    PeerEpoch {
        site: SiteName,
        epoch: Epoch,
    },
    PeerUp(SiteName, Version),
    PeerDown {
        site: SiteName,
        cause: Option<String>,
    },
    Peer {
        site: SiteName,
        message: PeerMessage,
    },
    RoundTrip {
        site: SiteName,
        duration: DurationMs,
    },
    /// `host:port` of each replica, for other sites to connect to.
    Addresses(Vec<String>),
    /// The result of a [`SiteOutput::Fence`] command.
    Fenced {
        node: NodeName,
        succeeded: bool,
    },
    /// The result of a licence probe: the number of free licences, or `None` if the probe failed.
    Licences {
        resource: Text,
        free_count: Option<u64>,
    },
}

#[derive(Clone, Debug)]
pub enum JoiningMember {
    /// `key` is the digest of the node's public key.
    Node {
        name: NodeName,
        key: Digest,
    },
    Peer(PeerInfo),
    /// `receipt` is the digest of a secret that the replica generated, and identifies its retries.
    Replica {
        receipt: Digest,
    },
}

#[derive(Clone, Debug)]
pub enum RouteRequest {
    User {
        caller: Caller,
        job: JobRef,
        node: Option<NodeName>,
        stream_kind: StreamKind,
    },
    /// A local agent requests a stream to stage an attempt's files in or out.
    Agent {
        node: NodeName,
        attempt: AttemptId,
        direction: StagingDirection,
    },
    /// A command inside this attempt of a remote job requests a stream to the job's origin.
    RemoteJobCommand(AttemptId),
    /// Requests the file of a [`RequestError::FileProofRequired`] that `Caller` has received.
    FileProof(Caller),
    Peer {
        site: SiteName,
        stream: PeerStream,
    },
}

/// The first frame of a stream between two sites.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerStream {
    /// From the origin to the executor.
    Job { node: NodeName, attempt: AttemptId, stream_kind: StreamKind },
    /// From the executor to the origin.
    OriginStaging { attempt: AttemptId, direction: StagingDirection },
    /// From the executor to the origin: the connection of a command inside the attempt.
    Command(#[serde(with = "NewVariant::<2>")] AttemptId),
}

/// The next hop of a stream, with the header frame to send to it.
#[derive(Clone, Debug)]
pub enum Route {
    Agent(NodeName, AgentStream),
    Peer(SiteName, PeerStream),
    /// The stream ends at this server, which serves it as a command's connection.
    Command(Caller),
}

/// The effects of a batch of events. The records are already applied.
#[derive(Debug, Default)]
pub struct BatchEffects {
    /// The records to log atomically, as one log entry.
    pub records: Vec<LogRecord>,
    /// The writes to store once the log entry of `records` is committed.
    pub writes: Vec<StoreWrite>,
    /// The outputs to execute in order, once the log entry of `records` and all earlier entries are
    /// committed.
    pub outputs: Vec<SiteOutput>,
}

#[derive(Clone, Debug)]
pub enum SiteOutput {
    Response {
        request_id: RequestId,
        rpc_result: RpcResult,
    },
    Route {
        request_id: RequestId,
        route: Result<Route, RequestError>,
    },
    ToAgent {
        node: NodeName,
        message: ServerToAgentMessage,
    },
    ToPeer {
        site: SiteName,
        message: PeerMessage,
    },
    /// Run `command` with the node's name as its last argument, and report [`SiteEvent::Fenced`].
    Fence {
        node: NodeName,
        command: Vec<String>,
    },
    /// A message for the server's log.
    Log {
        job: JobId,
        text: String,
    },
    /// An email about `job`. Entries of `recipients` without an `@` are local accounts.
    Mail {
        job: JobId,
        recipients: Vec<Text>,
        body: String,
    },
}

/// A write to persistent storage. Every replica derives the same writes from the same log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreWrite {
    InsertPayload(Digest, Arc<Payload>),
    DeletePayload(Digest),
    /// A history row, keyed by job number and task index. A late result replaces the row.
    FinishedJob(Box<JobStatus>),
    /// The accounting record of one attempt that ran. It is written at the origin, and also at the
    /// executor of a remote job.
    Accounting(Box<AccountingRecord>),
    Audit(AuditEntry),
    VerifierLog(VerifierLogEntry),
    FinalStatus(#[serde(with = "NewVariant::<2>")] Box<FinalStatus>),
}

/// The final status of a remote job at this executor. The origin requests it after being restored
/// from a backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FinalStatus {
    pub attempt: AttemptId,
    pub result: AttemptResult,
    pub placement: AttemptPlacement,
    pub started: Option<TimestampMs>,
    /// When the origin acknowledged the status.
    pub acknowledged_at: TimestampMs,
    /// The resources that the attempt blocked, if they exceed its request.
    #[serde(with = "Since::<2>")]
    pub blocked: Option<BlockedResources>,
}

/// Selects the latest `limit` final statuses of the attempts of `origin` in `range`.
#[derive(Clone, Debug)]
pub struct StatusQuery {
    pub origin: SiteName,
    pub range: AttemptRange,
    pub limit: usize,
}

impl StatusQuery {
    /// Evaluates the query on unordered `statuses`. Returns the latest first.
    pub fn select_statuses(&self, statuses: impl Iterator<Item = FinalStatus>) -> Vec<FinalStatus> {
        let matching = statuses.filter(|status| {
            status.attempt.job.site == self.origin && self.range.contains(&status.attempt)
        });
        let sorted: BTreeMap<_, _> =
            matching.map(|status| (status.attempt.get_sort_key(), status)).collect();
        sorted.into_values().rev().take(self.limit).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccountingRecord {
    pub attempt: AttemptId,
    pub class: Arc<EquivalenceClass>,
    pub exec_site: SiteName,
    /// The job's submit time, which only the origin knows.
    pub submitted: Option<TimestampMs>,
    pub ended: TimestampMs,
    pub usage: ResourceUsage,
    pub exit_status: Option<i32>,
    /// The resources that the attempt blocked, if they exceed its request.
    #[serde(with = "Since::<2>")]
    pub blocked: Option<BlockedResources>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VerifierLogEntry {
    pub timestamp: TimestampMs,
    pub user: UserName,
    pub rejected: bool,
    /// Fixed identifiers of the errors or corrections. Empty if the job was accepted unchanged.
    pub reasons: Vec<Text>,
}

/// Selects up to `limit` jobs in job-number order, starting at `from`.
#[derive(Clone, Copy, Debug)]
pub struct JobScan {
    pub from: JobNumber,
    pub descending: bool,
    pub limit: usize,
}

impl JobScan {
    pub fn get_number_range(self) -> RangeInclusive<JobNumber> {
        if self.descending { JobNumber::MIN..=self.from } else { self.from..=JobNumber::MAX }
    }

    /// Applies the scan's order and limit to `ascending`, the items within its number range in
    /// ascending order.
    pub fn take_items<T>(self, ascending: impl DoubleEndedIterator<Item = T>) -> Vec<T> {
        if self.descending {
            ascending.rev().take(self.limit).collect()
        } else {
            ascending.take(self.limit).collect()
        }
    }
}

/// Storage and services that the leader needs and does not hold in memory. Reads see every write
/// taken so far.
pub trait SiteEnvironment {
    fn get_payload(&self, digest: &Digest) -> Option<Arc<Payload>>;
    fn get_finished_job(&self, number: JobNumber, task: Option<u32>) -> Option<JobStatus>;
    /// Returns finished jobs and arrays, excluding tasks.
    fn scan_finished_jobs(&self, scan: JobScan) -> Vec<JobStatus>;
    fn get_final_statuses(&self, query: &StatusQuery) -> Vec<FinalStatus>;
    /// Signs `bytes` with the site's CA key.
    fn sign_bytes(&self, bytes: &[u8]) -> Vec<u8>;
    /// Whether `signature` over `bytes` was made with the key of `ca_certificate`.
    fn verify_signature(&self, ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool;
    /// Whether one or more rotations lead from the CA certificate `pinned` to `candidate`. An
    /// implementation without real certificates has no rotations.
    fn is_ca_successor(&self, _pinned: &[u8], _candidate: &[u8]) -> bool {
        false
    }
    /// Returns the first occurrence of `rule` later than `after`, or an error if `rule` is invalid.
    /// The environment computes the occurrence because that needs time zone files.
    fn get_next_occurrence(
        &self,
        rule: &Recurrence,
        after: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError>;
}

/// Why a recurrence rule has no next occurrence.
#[derive(Debug, thiserror::Error)]
pub enum RecurrenceError {
    #[error("{expression:?}: {cause}")]
    InvalidExpression { expression: Text, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error(transparent)]
    InvalidZonedTime(Box<dyn std::error::Error + Send + Sync>),
    #[error("recurrence {expression:?} has no future occurrence")]
    NoOccurrence { expression: Text },
    #[error("recurring jobs are not supported in this environment")]
    Unsupported,
}

/// The identities that the transport accepts, and the peers that it connects to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrustStore {
    pub peers: BTreeMap<SiteName, PeerInfo>,
    /// The digest of each node's public key.
    pub nodes: BTreeMap<NodeName, Digest>,
    /// HTTP API tokens, keyed by the digest of the secret. May include expired tokens.
    pub tokens: BTreeMap<Digest, TokenView>,
}

/// A site's retry intervals and size limits. The simulator lowers the limits.
///
/// There is no polling: each timer runs only while it is needed.
#[derive(Clone, Copy, Debug)]
pub struct RetryIntervals {
    /// The initial retry interval of an unacknowledged message. It doubles, up to `keepalive`.
    pub resend: DurationMs,
    /// The retry interval of a grant or launch that is known to have been received.
    pub keepalive: DurationMs,
    /// The initial timeout of a claim. It doubles with each consecutive timeout.
    pub claim_timeout: DurationMs,
    /// The minimum interval between two publications of the site's record or usage.
    pub publish: DurationMs,
    /// The interval between anti-entropy digest exchanges.
    pub gossip: DurationMs,
    /// Claims on an origin's jobs stop when this number of its finished jobs await stage-out.
    pub max_pending_stage_outs: u64,
    /// The maximum number of statuses in one report to a restored origin.
    pub report_page_size: usize,
}

impl Default for RetryIntervals {
    fn default() -> Self {
        Self {
            resend: DurationMs(1000),
            keepalive: DurationMs::from_secs(10),
            claim_timeout: DurationMs::from_secs(3),
            publish: DurationMs(1000),
            gossip: DurationMs::from_secs(2),
            max_pending_stage_outs: 256,
            report_page_size: 1000,
        }
    }
}
