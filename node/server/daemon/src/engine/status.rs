//! The replica status published to async tasks, and the handling of its changes.

use std::sync::Arc;

use hansa_connection::wire::{AgentEnvelope, LeaderSessionId};
use hansa_model::policy::Policy;
use hansa_model::{Digest, NodeName, SiteName, Version};
use hansa_site::{SiteEvent, TrustStore};

use super::Engine;

#[derive(Clone, Default)]
pub(crate) struct ReplicaStatus {
    /// The leader session id, set while this replica is the leader.
    pub leader_session: Option<LeaderSessionId>,
    /// The address of the current or newly elected leader.
    pub leader: Option<String>,
    /// The address of each replica.
    pub replicas: Vec<String>,
    pub trust: Arc<TrustStore>,
    pub policy: Arc<Policy>,
    /// The format version that the site writes. No agent or peer connection has a newer one.
    pub version: Version,
}

impl ReplicaStatus {
    pub fn is_trusted_node(&self, node: &NodeName, public_key: &[u8]) -> bool {
        self.trust.nodes.get(node) == Some(&Digest::from_content(public_key))
    }

    /// Returns the peer that owns `ca_certificate`.
    pub fn find_peer_by_ca(&self, ca_certificate: &[u8]) -> Option<SiteName> {
        let peer = self.trust.peers.values().find(|peer| peer.ca_certificate == ca_certificate);
        peer.map(|peer| peer.name.clone())
    }
}

impl Engine {
    pub(super) fn publish_status(&mut self) {
        let (replica, site) = (&self.replica, self.replica.get_site());
        // The first replica's address is not in the log until it has been leader.
        let local_address = &self.executor.server.address;
        let replicas = (replica.get_members().iter()).map(|(id, member)| {
            if *id == replica.get_id() { local_address } else { &member.address }
        });
        let previous = self.status_sender.borrow();
        if previous.leader_session == self.executor.leader_session
            && previous.leader.as_deref() == replica.get_leader_address()
            && previous.replicas.iter().eq(replicas.clone())
            && previous.version == site.get_version()
            && Arc::ptr_eq(&previous.trust, &site.get_trust_store())
            && Arc::ptr_eq(&previous.policy, site.get_policy())
        {
            return;
        }
        drop(previous);
        let status = ReplicaStatus {
            leader_session: self.executor.leader_session,
            leader: replica.get_leader_address().map(String::from),
            replicas: replicas.cloned().collect(),
            trust: site.get_trust_store(),
            policy: site.get_policy().clone(),
            version: site.get_version(),
        };
        self.previous_status.get_or_insert(self.status_sender.send_replace(status));
    }

    /// Applies a status change to the connections. Returns whether there was one, in which case the
    /// site may have received events.
    pub(super) fn apply_status_change(&mut self) -> bool {
        let Some(previous) = self.previous_status.take() else { return false };
        let (status, server) = (self.status_sender.borrow().clone(), self.executor.server.clone());
        if !Arc::ptr_eq(&previous.trust, &status.trust) {
            self.close_revoked_connections(&previous.trust, &status.trust);
        }
        if previous.version != status.version {
            tracing::info!(version = %status.version, "the site's format version has changed");
            self.renegotiate_connections();
        }
        let became_leader =
            status.leader_session.is_some() && status.leader_session != previous.leader_session;
        if became_leader {
            self.report_accepted_cas();
        }
        if became_leader || previous.replicas != status.replicas {
            self.handle_event(SiteEvent::Addresses(server.get_public_addresses(&status)));
            for (node, connection) in server.agents.list_connections() {
                if became_leader {
                    self.announce_leadership(node, &connection);
                }
                connection.send(&AgentEnvelope::Replicas(status.replicas.clone()));
            }
        }
        true
    }
}
