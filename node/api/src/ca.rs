//! The status of a site's certificate authority.

use std::fmt;

use hansa_model::{Digest, NodeName, ReplicaId, SiteName, TimestampMs};
use serde::{Deserialize, Serialize};

/// A host or site that pins the site's CA certificate.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CaMember {
    Replica(ReplicaId),
    Node(NodeName),
    Peer(SiteName),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaView {
    /// The digest of the current CA certificate.
    pub fingerprint: Digest,
    /// The time of the last rotation.
    pub rotated_at: Option<TimestampMs>,
    /// The members that have not confirmed the current CA, and may still accept an earlier one.
    pub lagging_members: Vec<LaggingMember>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaggingMember {
    pub member: CaMember,
    pub is_connected: bool,
}

impl fmt::Display for CaMember {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Replica(id) => write!(f, "replica {id}"),
            Self::Node(node) => write!(f, "node {node}"),
            Self::Peer(site) => write!(f, "peer {site}"),
        }
    }
}
