//! Operator requests. Every change is written to the audit log.

use hansa_model::codec::{NewVariant, Since};
use hansa_model::policy::PolicySource;
use hansa_model::{
    Digest, DurationMs, MaintenanceWindow, NodeName, NodeScope, QueueSet, ReplicaId, SiteName,
    TimestampMs, UserName, join_queue_names,
};
use serde::{Deserialize, Serialize};

use crate::TimeRange;

/// Requests handled by the site's state machine. They return [`Response::Done`](crate::Response)
/// unless stated otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OperatorRequest {
    /// Returns `Response::Policy`. Also allowed for monitors.
    Policy,
    /// Returns `Response::PolicyApplyResult`.
    ApplyPolicy { source: PolicySource, dry_run: bool },
    /// Returns `Response::AffectedJobs`: the running jobs that overlap a maintenance window or were
    /// ended as lost.
    Node { node: NodeName, action: NodeAction },
    /// Allows any holder of the secret with `secret_digest` to join. The server sends
    /// `AddJoinToken` for [`ServerRequest::Invite`].
    AddJoinToken { role: JoinRole, secret_digest: Digest, valid_for: DurationMs },
    /// Adds `peer`. The server sends `AddPeer` once the peer has accepted
    /// [`ServerRequest::JoinPeer`].
    AddPeer {
        peer: PeerInfo,
        trust_endorsed: bool,
        /// The queues to share with `peer`, as in [`JoinRole::Peer`].
        #[serde(with = "Since::<2>")]
        queues: Option<QueueSet>,
    },
    /// Sets whether to trust the sites that the peer `site` has paired with.
    TrustEndorsed { site: SiteName, trust: bool },
    /// Revokes the peer `site` and returns `Response::AffectedJobs`. Unless `force` is set, the
    /// request is rejected while either site runs jobs of the other.
    RemovePeer { site: SiteName, force: bool },
    /// The operator's confirmation that no local job is running at the named site. Returns
    /// `Response::AffectedJobs`.
    PeerLost(SiteName),
    /// Records in the audit log the action that the server is about to take for a
    /// [`ServerRequest`].
    Audit(String),
    /// Returns `Response::JoinTokens`: the join tokens that are still valid.
    JoinTokens(#[serde(with = "NewVariant::<2>")] ()),
    /// Revokes the join token with this [`JoinTokenView::id`].
    RevokeJoinToken(#[serde(with = "NewVariant::<2>")] String),
    /// Returns `Response::AccountLeases`. Also allowed for monitors.
    AccountLeases(#[serde(with = "NewVariant::<2>")] ()),
    /// Ends the lease of the named pool account, and gives up its undelivered output. The account
    /// is cleaned once its current jobs have ended.
    ReleaseAccountLease(#[serde(with = "NewVariant::<2>")] UserName),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeAction {
    /// Sets the node's maintenance window. `None` clears it.
    Maintenance(Option<MaintenanceWindow>),
    /// Assigns the node exclusively to the maintenance queue, or returns it to the other queues.
    MaintenanceQueue(bool),
    Drain {
        reason: String,
    },
    Resume,
    /// The operator's confirmation that no job is running on the node.
    Lost,
    /// Removes the node, and revokes its key, its join token and the API tokens issued through it.
    /// Rejected while the node has jobs.
    Remove,
    SetScope(#[serde(with = "NewVariant::<2>")] NodeScope),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinRole {
    /// The token allows any number of compute nodes to join until it expires.
    Nodes,
    /// One site.
    Peer {
        trust_endorsed: bool,
        /// The offered queues. `None` is the default queue, or every global queue at a site with
        /// format version 1.
        #[serde(with = "Since::<2>")]
        queues: Option<QueueSet>,
    },
    /// One replica.
    Replica,
    /// Like `Nodes`, for nodes that join with the given scope.
    ScopedNodes(#[serde(with = "NewVariant::<2>")] NodeScope),
}

impl JoinRole {
    pub fn from_node_scope(scope: NodeScope) -> Self {
        if scope == NodeScope::default() { Self::Nodes } else { Self::ScopedNodes(scope) }
    }

    /// Returns the scope of the nodes that the token admits, or `None` if it admits no nodes.
    pub fn get_node_scope(&self) -> Option<NodeScope> {
        match self {
            Self::Nodes => Some(NodeScope::default()),
            Self::ScopedNodes(scope) => Some(scope.clone()),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinTokenView {
    /// A prefix of the digest of the token's secret.
    pub id: String,
    pub role: JoinRole,
    pub expires_at: TimestampMs,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerInfo {
    pub name: SiteName,
    /// The peer's CA certificate, in DER.
    #[serde(with = "serde_bytes")]
    pub ca_certificate: Vec<u8>,
    /// `host:port` of each replica. Empty for a site that only makes outbound connections.
    pub addresses: Vec<String>,
}

/// Requests that need keys, the network, Raft or the disk, and so are handled by the server itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ServerRequest {
    /// Creates a join token. Returns `Response::Token`.
    Invite {
        role: JoinRole,
        valid_for: DurationMs,
    },
    /// Returns `Response::Paired`.
    JoinPeer {
        invitation: String,
        trust_endorsed: bool,
        /// The offered queues to accept. `None` accepts each that is a global queue at this site.
        #[serde(with = "Since::<2>")]
        queues: Option<QueueSet>,
    },
    /// Returns `Response::Replicas`. Allowed for all users.
    Replicas,
    RemoveReplica(ReplicaId),
    /// After `Response::Done`, the connection carries the backup as byte frames, terminated by an
    /// empty frame.
    Backup,
    /// Returns `Response::Audit`, oldest entry first. Also allowed for monitors.
    AuditLog {
        since: TimestampMs,
    },
    /// Returns `Response::VerifierResults`. Also allowed for monitors.
    VerifierResults,
    /// Returns `Response::Usage`. Allowed for all users, as are `Attempts`, `Certificates` and
    /// `Url`.
    Usage(TimeRange),
    /// Returns `Response::Attempts`: one page of attempts after position `after`. An empty page
    /// marks the end.
    Attempts {
        time_range: TimeRange,
        after: u64,
    },
    /// Returns `Response::Certificates`: the HTTP listener's certificate and those of the connected
    /// nodes.
    Certificates,
    /// Returns `Response::Url`.
    Url,
    /// Asks the calling job's origin to look for the file that it named in
    /// [`RequestError::FileProofRequired`](hansa_model::RequestError).
    ProveFileAccess(#[serde(with = "NewVariant::<2>")] ()),
    /// Returns `Response::Ca`. Also allowed for monitors.
    CaStatus(#[serde(with = "NewVariant::<2>")] ()),
    /// Replaces the CA that has this fingerprint. Has no effect if it has been replaced, so that
    /// the request can be retried.
    RotateCa(#[serde(with = "NewVariant::<2>")] Digest),
    /// Returns `Response::Policy`: the policy in the audit log whose digest starts with this text.
    /// Also allowed for monitors.
    AuditPolicy(#[serde(with = "NewVariant::<2>")] String),
}

impl std::fmt::Display for JoinRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Nodes => f.write_str("nodes"),
            Self::Peer { queues: Some(queues), .. } => {
                write!(f, "a peer with queues [{}]", join_queue_names(queues, ", "))
            }
            Self::Peer { .. } => f.write_str("a peer"),
            Self::Replica => f.write_str("a replica"),
            Self::ScopedNodes(scope) => write!(f, "nodes with {scope}"),
        }
    }
}
