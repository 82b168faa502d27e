//! An agent's connection to its site's leader.
//!
//! The agent stays connected to every replica and uses the one that most recently announced
//! leadership. A failover therefore takes only as long as the election, and needs no short timeout.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hansa_api::{AgentStream, AgentToServerMessage, ServerToAgentMessage, StagingDirection};
use hansa_model::{AttemptId, Digest, NodeName, RequestError, SiteName, Version};
use hansa_transport::{
    Backoff, CaGuard, Connection, ConnectionError, Endpoint, ExpectedPeer, KeyError,
    MessageReceiver, Stream, TaskMap, is_ca_successor,
};
use tokio::sync::{Mutex, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::node_identity::NodeIdentity;
use crate::relay::LeaderConnection;
use crate::wire::{AgentEnvelope, AgentStreamHeader, Hello};
use crate::{
    LocalSocket, ServerConnectionError, inspect_caller_process, open_stream, reject_connection,
    relay_command,
};

/// An event that an agent receives from its site.
pub enum ServerEvent {
    /// A new leader connection is established. Messages sent earlier may have been lost.
    Connected,
    Message(ServerToAgentMessage),
    /// The receiver must respond with a `StreamResult` frame.
    Stream(AgentStream, Stream),
}

/// An agent's handle on its replica connections. Clones share the connections, which close when the
/// last clone is dropped.
#[derive(Clone)]
pub struct ServerConnection {
    site: SiteName,
    node: NodeName,
    leader: watch::Receiver<Option<Connection<AgentToServerMessage>>>,
    max_version: watch::Sender<Option<Version>>,
    _manager_task: Arc<AbortOnDropHandle<()>>,
}

impl ServerConnection {
    /// Connects to the site that `directory` has [joined](crate::join_site), starting at the first
    /// call of [`set_max_version`](Self::set_max_version). Requires a tokio runtime.
    pub fn start_connection_manager(
        directory: &Path,
    ) -> Result<(Self, mpsc::Receiver<ServerEvent>), ServerConnectionError> {
        let identity = NodeIdentity::load_from_directory(directory)?;
        let (site, node) = (identity.site.clone(), identity.node.clone());
        let endpoint = Endpoint::new_client()?;
        endpoint.set_credentials(&identity.load_credentials(directory)?)?;
        let (event_sender, event_receiver) = mpsc::channel(1024);
        let manager = ConnectionManager {
            directory: directory.into(),
            endpoint,
            rotation_lock: Mutex::default(),
            identity: watch::Sender::new(identity),
            leader: watch::Sender::new(None),
            event_sender,
        };
        let leader = manager.leader.subscribe();
        let (max_version, max_version_receiver) = watch::channel(None);
        let task = tokio::spawn(Arc::new(manager).maintain_connections(max_version_receiver));
        let manager_task = Arc::new(AbortOnDropHandle::new(task));
        Ok((Self { site, node, leader, max_version, _manager_task: manager_task }, event_receiver))
    }

    /// Sets the newest format version of jobs that this node can run. A change reopens every
    /// connection.
    pub fn set_max_version(&self, version: Version) {
        self.max_version.send_if_modified(|current| current.replace(version) != Some(version));
    }

    pub fn site(&self) -> &SiteName {
        &self.site
    }

    pub fn node(&self) -> &NodeName {
        &self.node
    }

    /// Sends `message` from any thread without blocking. It is dropped if there is no leader.
    pub fn send(&self, message: AgentToServerMessage) {
        if let Some(connection) = &*self.leader.borrow() {
            connection.send(&message);
        }
    }

    /// Opens a staging stream to an agent at the attempt's origin, which serves the other end of
    /// the transfer.
    pub async fn open_origin_staging_stream(
        &self,
        attempt: AttemptId,
        direction: StagingDirection,
    ) -> Result<Stream, RequestError> {
        let connection = LeaderConnection(self.leader.clone()).wait_until_connected().await?;
        let unreachable_error = RequestError::from_unreachable("the server");
        open_stream(
            Some(connection),
            unreachable_error,
            &AgentStreamHeader::OriginStaging { attempt, direction },
        )
        .await
    }

    /// Relays local command connections to the leader. Returns only if the socket cannot be
    /// registered with the runtime.
    pub async fn serve_commands(&self, socket: LocalSocket) -> io::Error {
        let leader = self.leader.clone();
        socket
            .serve_connections(|mut caller, stream| async move {
                caller.source.process = inspect_caller_process(&stream).await;
                match LeaderConnection(leader).wait_until_connected().await {
                    Ok(connection) => {
                        relay_command(stream, &connection, &AgentStreamHeader::Command(caller))
                            .await
                    }
                    Err(error) => reject_connection(stream, error).await,
                }
            })
            .await
    }
}

struct ConnectionManager {
    directory: PathBuf,
    endpoint: Endpoint,
    /// Held while a rotation is followed, so that one certificate is requested for all replicas.
    rotation_lock: Mutex<()>,
    identity: watch::Sender<NodeIdentity>,
    leader: watch::Sender<Option<Connection<AgentToServerMessage>>>,
    event_sender: mpsc::Sender<ServerEvent>,
}

impl ConnectionManager {
    async fn maintain_connections(
        self: Arc<Self>,
        mut max_version_receiver: watch::Receiver<Option<Version>>,
    ) {
        let mut identity_receiver = self.identity.subscribe();
        let mut tasks = TaskMap::default();
        loop {
            let replicas = identity_receiver.borrow_and_update().replicas.clone();
            let max_version = *max_version_receiver.borrow_and_update();
            let targets = replicas.into_iter().filter_map(|address| Some((address, max_version?)));
            tasks.reconcile_tasks(targets, |(address, version)| {
                self.clone().maintain_connection(address, version)
            });
            tokio::select! {
                Ok(()) = max_version_receiver.changed() => continue,
                _ = identity_receiver.changed() => {}
            }
            // The borrow is held, so that a concurrent rotation is not overwritten.
            if let Err(error) = self.apply_identity(&identity_receiver.borrow()) {
                tracing::error!(%error, "cannot save the replica addresses");
            }
        }
    }

    fn apply_identity(&self, identity: &NodeIdentity) -> Result<(), ServerConnectionError> {
        let credentials = identity.load_credentials(&self.directory)?;
        identity.save_to_directory(&self.directory)?;
        Ok(self.endpoint.set_credentials(&credentials)?)
    }

    /// Verifies, saves and uses `certificate`. `new_ca` replaces the pinned CA certificate.
    fn replace_certificate(
        &self,
        certificate: Vec<u8>,
        new_ca: Option<Vec<u8>>,
    ) -> Result<(), ServerConnectionError> {
        let mut result = Ok(());
        self.identity.send_if_modified(|identity| {
            let ca_certificate = new_ca.unwrap_or_else(|| identity.ca_certificate.clone());
            let updated = NodeIdentity { certificate, ca_certificate, ..identity.clone() };
            result = self.apply_identity(&updated).map(|()| *identity = updated);
            result.is_ok()
        });
        result
    }

    /// Pins `ca_certificate`, and obtains a certificate of that CA from the replica at `address`.
    async fn follow_rotation(
        &self,
        address: &str,
        ca_certificate: Vec<u8>,
    ) -> Result<(), ConnectionError> {
        let _lock = self.rotation_lock.lock().await;
        let pinned = self.identity.borrow().ca_certificate.clone();
        if pinned == ca_certificate {
            return Ok(());
        }
        if !is_ca_successor(&pinned, &ca_certificate) {
            return Err(KeyError::NotSuccessor.into());
        }
        let fingerprint = Digest::from_content(&ca_certificate);
        let (expected_peer, hello) =
            (ExpectedPeer::Site(fingerprint), Hello::ReissueCertificate(()));
        let (certificate, _, _) =
            self.endpoint.connect::<_, (), ()>(address, expected_peer, &hello).await?;
        self.replace_certificate(certificate, Some(ca_certificate)).map_err(io::Error::other)?;
        tracing::info!(%fingerprint, "followed the rotation of the site's CA");
        Ok(())
    }

    async fn maintain_connection(self: Arc<Self>, address: String, max_version: Version) {
        let mut backoff = Backoff::with_max_delay(Duration::from_secs(1));
        loop {
            let Err(error) = self.run_connection(&address, max_version).await;
            backoff.wait_before_retry(&address, error).await;
        }
    }

    async fn run_connection(
        &self,
        address: &str,
        max_version: Version,
    ) -> Result<Infallible, ConnectionError> {
        let handshake = loop {
            let pinned = self.identity.borrow().ca_certificate.clone();
            let handshake = self.endpoint.start_handshake_with_pin(address, &pinned).await?;
            if handshake.server.ca_certificate == pinned {
                break handshake.limit_version(max_version);
            }
            self.follow_rotation(address, handshake.server.ca_certificate).await?;
        };
        let ca_guard = CaGuard::new(
            handshake.server.ca_certificate.clone(),
            self.identity.subscribe(),
            |identity: &NodeIdentity, proved_ca| identity.ca_certificate == proved_ca,
        );
        let ((), connection, mut receiver) = handshake.send_hello(&Hello::Agent).await?;
        let _leader_guard = LeaderGuard(self, &connection);
        // Streams are handed off to the event receiver, so the number of live tasks does not
        // reflect the number of open streams.
        connection.raise_stream_limit(u32::MAX);
        let event_sender = self.event_sender.clone();
        let streams = connection.serve_streams(|header, stream| async move {
            let _ = event_sender.send(ServerEvent::Stream(header, stream)).await;
        });
        let input = async {
            tokio::select! {
                error = streams => Err(error),
                result = self.receive_messages(address, &connection, &mut receiver) => result,
            }
        };
        tokio::select! {
            result = ca_guard.run_while_trusted(input) => result?,
            result = ca_guard.receive_proofs(&connection, |ca| self.follow_rotation(address, ca)) => result,
        }
    }

    async fn receive_messages(
        &self,
        address: &str,
        connection: &Connection<AgentToServerMessage>,
        receiver: &mut MessageReceiver<AgentEnvelope>,
    ) -> Result<Infallible, ConnectionError> {
        loop {
            match receiver.receive().await? {
                AgentEnvelope::BecameLeader => {
                    tracing::info!(address, "connected to the leader");
                    let previous = self.leader.send_replace(Some(connection.clone()));
                    if let Some(old_leader) = previous.filter(|previous| previous != connection) {
                        old_leader.close("another replica became leader");
                    }
                    let _ = self.event_sender.send(ServerEvent::Connected).await;
                }
                AgentEnvelope::SteppedDown => self.clear_leader(connection),
                AgentEnvelope::Message(message) => {
                    let _ = self.event_sender.send(ServerEvent::Message(message)).await;
                }
                AgentEnvelope::Replicas(replicas) => self.update_replicas(connection, replicas),
                AgentEnvelope::RenewedCertificate(certificate) => {
                    if let Err(error) = self.replace_certificate(certificate, None) {
                        tracing::error!(%error, "cannot use the renewed certificate");
                    }
                }
            }
        }
    }

    fn clear_leader(&self, connection: &Connection<AgentToServerMessage>) {
        self.leader
            .send_if_modified(|leader| leader.take_if(|current| current == connection).is_some());
    }

    /// Updates the replica addresses. The leader's list replaces the stored one; a follower's may
    /// be stale, so it is merged.
    fn update_replicas(
        &self,
        source: &Connection<AgentToServerMessage>,
        mut replicas: Vec<String>,
    ) {
        let is_from_leader = self.leader.borrow().as_ref() == Some(source);
        self.identity.send_if_modified(|identity| {
            if !is_from_leader {
                replicas.extend(identity.replicas.iter().cloned());
            }
            replicas.sort();
            replicas.dedup();
            std::mem::replace(&mut identity.replicas, replicas) != identity.replicas
        });
    }
}

/// Clears the leader connection when its task ends, including by cancellation.
struct LeaderGuard<'a>(&'a ConnectionManager, &'a Connection<AgentToServerMessage>);

impl Drop for LeaderGuard<'_> {
    fn drop(&mut self) {
        self.0.clear_leader(self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::SystemTime;

    use hansa_transport::{CertificateAuthority, CertificateSubject, PrivateKey};

    use super::*;

    fn start_replica(ca: &CertificateAuthority) -> (Endpoint, String) {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let credentials = ca.generate_replica_credentials().unwrap();
        (Endpoint::listen(socket, &credentials, [0; 32]).unwrap(), address)
    }

    /// Accepts the agent's connection. The boolean is whether its certificate is due for renewal.
    async fn accept_agent(
        replica: &Endpoint,
    ) -> (Connection<AgentEnvelope>, MessageReceiver<AgentToServerMessage>, bool) {
        let mut handshake = replica.accept().await.unwrap().start_handshake().await.unwrap();
        handshake.read_hello::<Hello>().await.unwrap();
        let is_due = handshake.identity.as_ref().unwrap().is_due_for_renewal();
        let (connection, receiver) = handshake.accept(&()).await.unwrap();
        (connection, receiver, is_due)
    }

    #[tokio::test]
    async fn saves_renewed_certificate_and_connects_to_newly_listed_leader() {
        let (directory, site) = (tempfile::tempdir().unwrap(), "brno".parse().unwrap());
        let ca = CertificateAuthority::generate_self_signed(&site).unwrap();
        let ((old_replica, old_address), (new_replica, new_address)) =
            (start_replica(&ca), start_replica(&ca));
        let key = PrivateKey::load_or_generate(&directory.path().join("node.key")).unwrap();
        let node: NodeName = "n1".parse().unwrap();
        let issue_certificate = |validity| {
            let subject = CertificateSubject::Node(node.clone());
            ca.issue_certificate(&subject, &key.get_public_key(), SystemTime::now() + validity)
                .unwrap()
        };
        let identity = NodeIdentity {
            site,
            node: node.clone(),
            certificate: issue_certificate(CertificateAuthority::VALIDITY_PERIOD / 2),
            ca_certificate: ca.certificate().into(),
            replicas: vec![old_address],
        };
        identity.save_to_directory(directory.path()).unwrap();
        let (connection, mut events) =
            ServerConnection::start_connection_manager(directory.path()).unwrap();
        connection.set_max_version(Version::FIRST);

        let (old_leader, _receiver, is_due) = accept_agent(&old_replica).await;
        assert!(is_due && old_leader.version() == Version::FIRST);
        let renewed = issue_certificate(CertificateAuthority::VALIDITY_PERIOD);
        old_leader.send(&AgentEnvelope::RenewedCertificate(renewed.clone()));
        old_leader.send(&AgentEnvelope::Replicas(vec![new_address.clone()]));
        old_leader.send(&AgentEnvelope::BecameLeader);
        assert!(matches!(events.recv().await, Some(ServerEvent::Connected)));

        let (leader, mut receiver, is_due) = accept_agent(&new_replica).await;
        assert!(!is_due);
        leader.send(&AgentEnvelope::BecameLeader);
        assert!(matches!(events.recv().await, Some(ServerEvent::Connected)));
        assert!(
            old_leader
                .wait_until_closed()
                .await
                .to_string()
                .contains("another replica became leader")
        );
        connection.send(AgentToServerMessage::Node(Default::default()));
        assert!(matches!(receiver.receive().await, Ok(AgentToServerMessage::Node(_))));

        let saved = NodeIdentity::load_from_directory(directory.path()).unwrap();
        assert!(saved.certificate == renewed && saved.replicas.contains(&new_address));

        connection.set_max_version(Version::CURRENT);
        leader.wait_until_closed().await;
        assert_eq!(accept_agent(&new_replica).await.0.version(), Version::CURRENT);
    }
}
