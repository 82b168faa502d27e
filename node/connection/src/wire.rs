//! Handshake messages for each kind of connection, and the envelopes of agent connections.

use hansa_api::{ServerToAgentMessage, StagingDirection};
use hansa_model::codec::NewVariant;
use hansa_model::{AttemptId, Caller, Epoch, NodeName, SiteName};
use hansa_transport::Secret;
use serde::{Deserialize, Serialize};

/// The first message of a connection, stating its purpose. The client is authenticated by its
/// certificate, join token or Kerberos ticket.
#[derive(Serialize, Deserialize)]
pub enum Hello {
    /// From an agent. Every replica accepts it with `()`.
    Agent,
    /// From another replica of this site. Accepted with `()`.
    Replica { address: String },
    /// From another site's leader. Accepted with a `LeaderSessionId` once the receiving replica is
    /// the leader.
    Peer(LeaderSessionId),
    /// The response is a [`JoinResponse`].
    Join { secret: Secret, request: JoinRequest },
    /// A GSSAPI token. Accepted with the server's GSSAPI token.
    Kerberos(Vec<u8>),
    /// From an agent whose certificate predates a CA rotation. The response is a certificate of the
    /// current CA for the same key.
    ReissueCertificate(#[serde(with = "NewVariant::<2>")] ()),
}

/// Identifies one period in which a replica is its site's leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LeaderSessionId {
    pub epoch: Epoch,
    pub nonce: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum JoinRequest {
    /// The response contains the node's certificate.
    Node { name: NodeName, public_key: Vec<u8> },
    /// The response contains the addresses to connect to. The peer's CA is the one in the
    /// certificate chain that it presents.
    Peer { name: SiteName, addresses: Vec<String> },
    /// The response contains the replica id, the site's CA and the address from which to fetch the
    /// site's state. The request may be retried with the same `receipt` if a failover loses the
    /// response.
    Replica { address: String, receipt: Secret },
}

#[derive(Serialize, Deserialize)]
pub enum JoinResponse<Grant> {
    Granted(Grant),
    /// Only the leader handles join requests. Contains the leader's address, if known.
    Redirect(Option<String>),
}

/// A message from a replica to an agent.
#[allow(clippy::large_enum_variant, reason = "nearly every value is the Message variant")]
#[derive(Serialize, Deserialize)]
pub enum AgentEnvelope {
    /// This replica is the leader until it steps down or the connection closes.
    BecameLeader,
    SteppedDown,
    Message(ServerToAgentMessage),
    /// `host:port` of each replica. Sent on connection and on every change.
    Replicas(Vec<String>),
    /// A renewed certificate for the same key.
    RenewedCertificate(Vec<u8>),
}

/// The first frame of a stream that an agent opens.
#[derive(Serialize, Deserialize)]
pub enum AgentStreamHeader {
    /// The stream relays a command connection from a caller whom the agent identified by peer
    /// credentials.
    Command(Caller),
    /// The response is a `StreamResult`.
    OriginStaging { attempt: AttemptId, direction: StagingDirection },
}
