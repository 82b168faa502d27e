//! Status views of a site's nodes, queues and peers. Times are on that site's wall clock.

use std::sync::Arc;

use hansa_model::codec::{Ignorable, Since};
use hansa_model::policy::{PolicySource, QueueKind};
use hansa_model::{
    ByteSize, Caller, DurationMs, EquivalenceClass, JobId, JobState, MaintenanceWindow, NodeName,
    NodeScope, Placement, QueueName, ReplicaId, ReservationNumber, ResourceRequest, Resources,
    Role, SiteName, Text, TimestampMs, TokenNumber, TransferProgress, UserName, Version,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerView {
    pub site: SiteName,
    pub version: String,
    pub now: TimestampMs,
    pub caller: UserName,
    pub role: Role,
    pub default_queue: Option<QueueName>,
    pub jobs: StateCounts,
    /// Conditions that need an operator's attention, such as a failing scheduling script.
    pub alerts: Vec<String>,
    /// The format version that the site writes.
    #[serde(with = "Ignorable::<2>")]
    pub format_version: Version,
    #[serde(with = "Ignorable::<2>")]
    pub problems: Vec<IsolatedFailure>,
}

/// A failure that the site has isolated and reports to operators.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IsolatedFailure {
    pub kind: IsolatedFailureKind,
    /// The affected node, site, job or host.
    pub subject: String,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IsolatedFailureKind {
    SuspectNode,
    FailingJob,
    NoFileAgent,
    UndeliveredBacklog,
}

/// Job counts by state. An array counts once. Begun arrays and suspended jobs count as running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateCounts {
    pub queued: u64,
    pub held: u64,
    pub waiting: u64,
    pub running: u64,
    pub exiting: u64,
}

impl StateCounts {
    pub fn get_total(&self) -> u64 {
        self.queued + self.held + self.waiting + self.running + self.exiting
    }

    pub fn get_count_mut(&mut self, state: JobState) -> Option<&mut u64> {
        match state {
            JobState::Queued => Some(&mut self.queued),
            JobState::Held => Some(&mut self.held),
            JobState::Waiting => Some(&mut self.waiting),
            JobState::Running | JobState::Suspended | JobState::ArrayBegun => {
                Some(&mut self.running)
            }
            JobState::Exiting => Some(&mut self.exiting),
            JobState::SubjobFinished | JobState::Finished => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeView {
    pub name: NodeName,
    pub host: Text,
    pub state: NodeState,
    /// The drain reason, or else a collector's error or the limits that the agent cannot enforce.
    pub comment: Option<String>,
    pub collector_error: Option<String>,
    /// Last contact time, if the node is unreachable and has ever connected.
    pub last_contact: Option<TimestampMs>,
    pub ncpus: u32,
    pub mem: ByteSize,
    pub ngpus: u32,
    /// Allocated CPUs. `used_cpus`, `used_mem` and `used_gpus` exclude admin slots.
    pub used_cpus: u64,
    pub used_mem: ByteSize,
    pub used_gpus: u64,
    /// Load average multiplied by 100.
    pub load: u32,
    pub resources: Resources,
    pub maintenance: Option<MaintenanceWindow>,
    pub jobs: Vec<NodeJobView>,
    /// The connection's format version, if the node is connected: the oldest of the site's, agent's
    /// and supervisor's.
    #[serde(with = "Ignorable::<2>")]
    pub format_version: Option<Version>,
    #[serde(with = "Ignorable::<2>")]
    pub scope: NodeScope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeState {
    Free,
    Busy,
    Exclusive,
    Drained,
    /// The node is in its maintenance window, or assigned to the maintenance queue.
    Maintenance,
    Unreachable,
    /// The node has no CPUs for jobs.
    SubmitHost,
}

/// One job's allocation on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeJobView {
    pub job: JobId,
    pub account: UserName,
    pub ncpus: u64,
    pub uses_admin_slot: bool,
    /// Whether the job is suspended, in which case it has no CPUs allocated.
    pub is_suspended: bool,
    pub start: TimestampMs,
    /// The latest time at which the allocation ends.
    pub end: TimestampMs,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueView {
    pub name: QueueName,
    pub kind: QueueKind,
    pub max_walltime: Option<DurationMs>,
    /// Counts of local jobs.
    pub jobs: StateCounts,
    /// Number of remote jobs running at this site.
    pub remote_job_count: u64,
    /// The peers that share this queue, each with its number of pending jobs and tasks.
    pub members: Vec<(SiteName, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SiteView {
    pub name: SiteName,
    pub state: PeerState,
    /// The peer that endorsed this site.
    pub endorsed_by: Option<SiteName>,
    pub last_contact: Option<TimestampMs>,
    pub round_trip: Option<DurationMs>,
    /// Age of the site's record, from which the following fields come. `None` if no record has been
    /// received.
    pub record_age: Option<DurationMs>,
    pub version: String,
    pub addresses: Vec<String>,
    pub queues: Vec<QueueName>,
    /// The values of `image` that jobs in `queues` may request.
    pub images: Vec<Text>,
    pub node_count: u32,
    pub ncpus: u64,
    pub used_cpus: u64,
    pub pending_count: u64,
    /// Number of attempts of local jobs at the site `name`. `inbound_attempts` counts the attempts
    /// of that site's jobs at the local site.
    pub outbound_attempts: u64,
    pub inbound_attempts: u64,
    /// Offset of the site's wall clock from the local one, in milliseconds; positive if it is
    /// ahead.
    pub clock_offset_ms: Option<i64>,
    /// The site's active connections, according to its record.
    pub connections: Vec<ConnectionView>,
    /// The connection's format version, if the site is connected: the older of the two sites'
    /// versions.
    #[serde(with = "Ignorable::<2>")]
    pub format_version: Option<Version>,
    /// The queues that both this site and the local site consent to share. `None` unless the site
    /// is a peer.
    #[serde(with = "Ignorable::<2>")]
    pub shared_queues: Option<Vec<QueueName>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionView {
    pub site: SiteName,
    pub round_trip: Option<DurationMs>,
    /// Number of attempts of `site`'s jobs running at the reporting site.
    pub inbound_attempts: u64,
}

/// The jobs of one equivalence class that are eligible to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingClassView {
    pub first_job: JobId,
    pub queued_at: TimestampMs,
    /// Number of jobs and tasks.
    pub count: u64,
    pub class: Arc<EquivalenceClass>,
    pub reason: String,
    pub can_never_run: bool,
    pub estimated_start: Option<TimestampMs>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenView {
    pub id: TokenNumber,
    pub holder: Caller,
    pub label: Text,
    pub expires_at: TimestampMs,
    pub is_one_time: bool,
    /// The node through which the token was issued. The token has at most that node's scope.
    #[serde(with = "Since::<2>")]
    pub node: Option<NodeName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerState {
    /// The responding site.
    Local,
    Up,
    /// The site is unreachable. Includes the cause if known, such as a protocol version mismatch.
    Unreachable(Option<String>),
    /// The site is known through gossip and not trusted.
    Untrusted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareView {
    /// A path in the fairshare tree.
    pub name: String,
    /// Target share in thousandths of the site. `usage` is the actual usage in the same unit.
    pub share: u32,
    pub usage: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingExplanation {
    pub job: JobId,
    pub state: JobState,
    pub summary: String,
    pub estimated_start: Option<TimestampMs>,
    pub sites: Vec<SiteReason>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SiteReason {
    pub site: SiteName,
    pub reason: String,
    pub estimated_start: Option<TimestampMs>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReservationView {
    /// The reservation's id is `R<number>.<site>`, and its queue is `R<number>`.
    pub number: ReservationNumber,
    pub site: SiteName,
    pub name: Option<Text>,
    pub owner: UserName,
    pub users: Vec<UserName>,
    pub start: TimestampMs,
    pub request: ResourceRequest,
    pub placement: Placement,
    pub is_active: bool,
    /// The reserved nodes that currently cannot run jobs.
    pub unavailable_nodes: Vec<NodeName>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyApplyResult {
    pub previous: PolicySource,
    /// The first 1000 pending jobs that no site could run under the new policy, each with the
    /// reason.
    pub unschedulable_jobs: Vec<(JobId, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplicaView {
    pub id: ReplicaId,
    pub address: String,
    pub is_leader: bool,
    /// False while the replica is catching up.
    pub is_voter: bool,
    pub is_reachable: bool,
    /// Number of log entries that the replica lacks.
    pub lag_entries: u64,
    /// The newest version supported by both replica `id` and the responding replica, if replica
    /// `id` is reachable.
    #[serde(with = "Ignorable::<2>")]
    pub format_version: Option<Version>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub timestamp: TimestampMs,
    pub operator: UserName,
    pub action: String,
    /// The host from which the operator acted. Empty in entries of format version 1, and for
    /// the server's own actions.
    #[serde(with = "Since::<2>")]
    pub host: Text,
    /// The policy that took effect, without passwords. Listings omit it.
    #[serde(with = "Since::<2>")]
    pub policy: Option<PolicySource>,
}

impl AuditEntry {
    /// Creates an entry for an `action` that no local caller requested.
    pub fn from_server_action(timestamp: TimestampMs, action: String) -> Self {
        let operator = UserName::new_server_name();
        Self { timestamp, operator, action, host: Text::default(), policy: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VerifierResultCount {
    /// The month, such as `2027-01`.
    pub month: String,
    /// `accepted`, `corrected` or `rejected`.
    pub result: String,
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedStart {
    /// `None` for a remote job.
    pub job: Option<JobId>,
    pub class: Arc<EquivalenceClass>,
    pub placement: Placement,
    pub start: TimestampMs,
    pub end: TimestampMs,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LoadSample {
    pub timestamp: TimestampMs,
    pub ncpus: u64,
    pub used_cpus: u64,
    pub pending_count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransferView {
    pub job: JobId,
    pub site: SiteName,
    pub progress: Option<TransferProgress>,
    pub stalled_for: DurationMs,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CertificateView {
    /// `None` for the HTTP listener's certificate.
    pub node: Option<NodeName>,
    pub expires_at: TimestampMs,
}
