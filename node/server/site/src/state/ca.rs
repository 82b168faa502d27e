//! The replicated state of CA rotations, of this site and of its peers.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::CaMember;
use hansa_model::{Digest, ReplicaId, SiteName, TimestampMs};
use serde::{Deserialize, Serialize};

use super::SiteState;

/// The maximum number of earlier fingerprints stored per peer.
const MAX_EARLIER_FINGERPRINTS: usize = 32;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CaState {
    /// The public key for which a rotation encrypts the new CA key, by replica.
    pub replica_keys: BTreeMap<ReplicaId, Vec<u8>>,
    pub rotated_at: Option<TimestampMs>,
    /// The members that have not confirmed the last rotation. May include removed members.
    pub lagging_members: BTreeSet<CaMember>,
    /// The CA fingerprints that were pinned for each peer before its rotations, oldest first.
    pub earlier_peer_fingerprints: BTreeMap<SiteName, Vec<Digest>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum CaCommand {
    RegisterReplicaKey(ReplicaId, Vec<u8>),
    /// Replaces the site's CA certificate, and revokes every join token, since tokens pin it.
    Rotate {
        certificate: Vec<u8>,
        replicas: Vec<ReplicaId>,
    },
    /// The member has pinned the current CA certificate.
    Confirm(CaMember),
    /// Pins the successor `certificate` for the peer `site`.
    FollowPeer {
        site: SiteName,
        certificate: Vec<u8>,
    },
}

impl SiteState {
    pub(super) fn apply_ca_command(&mut self, command: &CaCommand) {
        match command {
            CaCommand::RegisterReplicaKey(id, key) => {
                self.ca.replica_keys.insert(*id, key.clone());
            }
            CaCommand::Rotate { certificate, replicas } => {
                self.ca_certificate.clone_from(certificate);
                self.invitations.clear();
                self.ca.rotated_at = Some(self.timestamp);
                let nodes = self.nodes.keys().cloned().map(CaMember::Node);
                let peers = self.peers.keys().cloned().map(CaMember::Peer);
                let replicas = replicas.iter().copied().map(CaMember::Replica);
                self.ca.lagging_members = replicas.chain(nodes).chain(peers).collect();
            }
            CaCommand::Confirm(member) => _ = self.ca.lagging_members.remove(member),
            CaCommand::FollowPeer { site, certificate } => {
                let Some(peer) = self.peers.get_mut(site) else { return };
                let earlier = self.ca.earlier_peer_fingerprints.entry(site.clone()).or_default();
                earlier.push(Digest::from_content(&peer.info.ca_certificate));
                earlier.drain(..earlier.len().saturating_sub(MAX_EARLIER_FINGERPRINTS));
                peer.info.ca_certificate.clone_from(certificate);
                // A restored backup with the earlier key may have reported a later epoch.
                peer.epoch = None;
            }
        }
    }

    /// Whether `fingerprint` identifies the CA of the peer `site`, or one that it has replaced.
    pub fn is_peer_fingerprint(&self, site: &SiteName, fingerprint: &Digest) -> bool {
        let current =
            self.peers.get(site).map(|peer| Digest::from_content(&peer.info.ca_certificate));
        let earlier = self.ca.earlier_peer_fingerprints.get(site);
        current == Some(*fingerprint)
            || earlier.is_some_and(|earlier| earlier.contains(fingerprint))
    }
}
