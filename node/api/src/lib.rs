//! Messages between commands, agents and the server. Each role has its own message type.
//!
//! Messages carry no sender: the identity comes from the kernel, Kerberos or the TLS peer.
//!
//! On a local socket, each side first sends
//! [`HANDSHAKE_HEADER`](hansa_model::frame::HANDSHAKE_HEADER) without waiting for the other's. The
//! command then sends a [`Request`] and reads an [`RpcResult`], any number of times.
//!
//! A command sends requests in its newest format version and gets responses in the same version. An
//! older server rejects the request with an invalid [`UNDECODABLE_REQUEST`] attribute, encoded in
//! its own version, and closes the connection. The command then retries in that version.

mod agent;
mod ca;
mod cluster;
mod operator;
mod pool;
pub mod process;
mod request;
mod stream;
mod usage;
mod view;

pub use agent::{
    AgentConfig, AgentToServerMessage, Assignment, Launch, LaunchStatus, NodeReport, RegisterPage,
    ServerToAgentMessage,
};
pub use ca::{CaMember, CaView, LaggingMember};
pub use cluster::{
    ClusterMemberConfig, ClusterRequest, ClusterView, VmNetwork, VmState, VmView, get_vm_address,
};
pub use operator::{JoinRole, JoinTokenView, NodeAction, OperatorRequest, PeerInfo, ServerRequest};
pub use pool::{AccountLeaseId, AccountLeaseView};
pub use request::{
    ChangeCursor, DetailLevel, JobAction, JobChanges, JobCursor, JobFilter, JobPage, JobQuery,
    Request, ReservationRequest, Response, RpcResult, Submission, TokenRequest, UserRequest,
    WaitCondition,
};
pub use stream::{AgentStream, StageOutConstraints, StagingDirection, StreamKind, StreamResult};
pub use usage::{AttemptRow, TimeRange, UsageKey, UsageRow};
pub use view::{
    AuditEntry, CertificateView, ConnectionView, IsolatedFailure, IsolatedFailureKind, LoadSample,
    NodeJobView, NodeState, NodeView, PeerState, PendingClassView, PendingExplanation,
    PlannedStart, PolicyApplyResult, QueueView, ReplicaView, ReservationView, ServerView,
    ShareView, SiteReason, SiteView, StateCounts, TokenView, TransferView, VerifierResultCount,
};

/// The attribute name in the error for a request that the server could not decode.
pub const UNDECODABLE_REQUEST: &str = "request";

/// PBS's prefix for the comment of an eligible job that is pending. The pending reason follows it.
pub const PENDING_COMMENT_PREFIX: &str = "Not Running: ";
/// Environment variable with a colon-separated list of socket paths to try.
pub const SOCKET_VARIABLE: &str = "HANSA_SOCKET";
/// Socket paths used if `SOCKET_VARIABLE` is not set: a local server, then a local agent.
pub const DEFAULT_SOCKETS: [&str; 2] = ["/run/hansa/server.sock", "/run/hansa-agent/agent.sock"];
/// The supervisor's process name, by which daemons recognize the processes of jobs.
pub const SUPERVISOR_PROCESS_NAME: &std::ffi::CStr = c"hansa-supervise";
/// Environment variable with a job's private directory. Unset in a job that has none.
pub const SANDBOX_VARIABLE: &str = "HANSA_SANDBOX";
