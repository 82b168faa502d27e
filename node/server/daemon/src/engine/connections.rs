//! Registers the current connection of each agent and peer. Registration runs on the engine thread,
//! in order with the site's state, so that no connection is registered between a revocation or
//! leader change and its effect.

use hansa_api::PeerInfo;
use hansa_connection::wire::{AgentEnvelope, LeaderSessionId};
use hansa_model::{NodeName, SiteName, Version};
use hansa_protocol::PeerMessage;
use hansa_site::{SiteEvent, TrustStore};
use hansa_transport::{Connection, is_ca_successor};

use super::Engine;

const REASON_REVOKED: &str = "the certificate has been revoked";
const REASON_VERSION_CHANGED: &str = "the site has changed its format version";
const REASON_STALE_EPOCH: &str = "the server's epoch predates its site's latest restore";

impl Engine {
    /// `max_version` is the site's format version at the time of the handshake.
    pub fn register_agent(
        &mut self,
        node: NodeName,
        public_key: &[u8],
        max_version: Version,
        connection: &Connection<AgentEnvelope>,
    ) {
        let status = self.status_sender.borrow().clone();
        if !status.is_trusted_node(&node, public_key) {
            return connection.close(REASON_REVOKED);
        }
        if max_version != status.version {
            return connection.close(REASON_VERSION_CHANGED);
        }
        self.disconnect_agent(&node, "replaced by a newer connection");
        self.executor.server.agents.insert(node.clone(), connection.clone());
        if status.leader_session.is_some() {
            self.announce_leadership(node, connection);
        }
        connection.send(&AgentEnvelope::Replicas(status.replicas));
    }

    pub(super) fn announce_leadership(
        &mut self,
        node: NodeName,
        connection: &Connection<AgentEnvelope>,
    ) {
        connection.send(&AgentEnvelope::BecameLeader);
        self.handle_event(SiteEvent::AgentUp(node, connection.version()));
    }

    pub fn unregister_agent(&mut self, node: NodeName, connection: &Connection<AgentEnvelope>) {
        if self.executor.server.agents.get(&node).as_ref() == Some(connection) {
            self.disconnect_agent(&node, "the connection has ended");
        }
    }

    fn disconnect_agent(&mut self, node: &NodeName, reason: &str) {
        if self.executor.server.agents.close(node, reason) {
            self.handle_event(SiteEvent::AgentDown(node.clone()));
        }
    }

    /// Registers a peer connection. If both sites connect simultaneously, both keep the connection
    /// initiated by the site with the smaller name.
    pub fn register_peer(&mut self, peer: PeerConnection) {
        let PeerConnection {
            site,
            ca_certificate,
            local_session,
            remote_session,
            max_version,
            connection,
        } = peer;
        let status = self.status_sender.borrow().clone();
        if status.leader_session != Some(local_session) {
            return connection.close("this replica is no longer the leader");
        }
        if status.find_peer_by_ca(&ca_certificate).as_ref() != Some(&site) {
            return connection.close(REASON_REVOKED);
        }
        if max_version != status.version {
            return connection.close(REASON_VERSION_CHANGED);
        }
        if self.replica.get_site().is_peer_epoch_superseded(&site, remote_session.epoch) {
            return connection.close(REASON_STALE_EPOCH);
        }
        let is_initiator = *self.executor.server.ca.site() < site;
        let current = self.get_peer_connection(&site, remote_session);
        if current.is_some_and(|existing| {
            existing.is_outgoing() == is_initiator && connection.is_outgoing() != is_initiator
        }) {
            return connection.close("the two sites are already connected");
        }
        self.disconnect_peer(&site, "replaced by a newer connection");
        let version = connection.version();
        self.executor.server.peers.insert(site.clone(), connection);
        self.peer_sessions.insert(site.clone(), remote_session);
        tracing::info!(%site, %version, "the peer is up");
        self.handle_event(SiteEvent::PeerEpoch { site: site.clone(), epoch: remote_session.epoch });
        self.handle_event(SiteEvent::PeerUp(site, version));
    }

    /// Returns the open connection to `site` if its remote end is `leader_session`.
    pub fn get_peer_connection(
        &self,
        site: &SiteName,
        leader_session: LeaderSessionId,
    ) -> Option<Connection<PeerMessage>> {
        let connection =
            self.executor.server.peers.get(site).filter(|connection| !connection.is_closed());
        connection.filter(|_| self.peer_sessions.get(site) == Some(&leader_session))
    }

    /// Records that `connection` has closed or, if it is `None`, that a connection attempt has
    /// failed.
    pub fn unregister_peer(
        &mut self,
        site: SiteName,
        connection: Option<&Connection<PeerMessage>>,
        cause: String,
    ) {
        if self.executor.server.peers.get(&site).as_ref() == connection {
            if self.executor.server.peers.close(&site, "the connection has ended") {
                tracing::info!(%site, cause, "the peer is down");
            }
            self.handle_event(SiteEvent::PeerDown { site, cause: Some(cause) });
        }
    }

    fn disconnect_peer(&mut self, site: &SiteName, reason: &str) {
        if self.executor.server.peers.close(site, reason) {
            self.handle_event(SiteEvent::PeerDown { site: site.clone(), cause: None });
        }
    }

    /// Closes all agent and peer connections so that they reconnect, since a connection's version
    /// is fixed at its handshake.
    pub(super) fn renegotiate_connections(&mut self) {
        for (node, _) in self.executor.server.agents.list_connections() {
            self.disconnect_agent(&node, REASON_VERSION_CHANGED);
        }
        for (site, _) in self.executor.server.peers.list_connections() {
            self.disconnect_peer(&site, REASON_VERSION_CHANGED);
        }
    }

    /// Closes the connections of nodes and peers that are trusted in `previous` but not in
    /// `current`.
    pub(super) fn close_revoked_connections(
        &mut self,
        previous: &TrustStore,
        current: &TrustStore,
    ) {
        for (node, key) in &previous.nodes {
            if current.nodes.get(node) != Some(key) {
                self.disconnect_agent(node, REASON_REVOKED);
            }
        }
        for (site, peer) in &previous.peers {
            // After a rotation, the connection's `CaGuard` requires a proof of the new CA.
            let is_same_site = |current_peer: &PeerInfo| {
                current_peer.ca_certificate == peer.ca_certificate
                    || is_ca_successor(&peer.ca_certificate, &current_peer.ca_certificate)
            };
            if !current.peers.get(site).is_some_and(is_same_site) {
                self.disconnect_peer(site, REASON_REVOKED);
                self.peer_sessions.remove(site);
            }
        }
    }
}

/// A connection between the leaders of two sites.
pub(crate) struct PeerConnection {
    pub site: SiteName,
    pub ca_certificate: Vec<u8>,
    pub local_session: LeaderSessionId,
    pub remote_session: LeaderSessionId,
    /// The local site's format version at the time of the handshake.
    pub max_version: Version,
    pub connection: Connection<PeerMessage>,
}
