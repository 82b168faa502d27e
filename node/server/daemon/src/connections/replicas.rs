//! Connections between the replicas of a site, for Raft messages, relayed commands and store
//! archives.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use hansa_connection::wire::Hello;
use hansa_model::Caller;
use hansa_model::codec::NewVariant;
use hansa_replica::RaftMessage;
use hansa_transport::{
    Backoff, Connection, ConnectionError, ConnectionRegistry, ExpectedPeer, IncomingHandshake,
    MessageReceiver, Stream, TaskMap, is_ca_successor,
};
use serde::{Deserialize, Serialize};

use super::reject_handshake;
use crate::engine::Engine;
use crate::run::Server;
use crate::services::read_clock;
use crate::{ca, commands, store_transfer};

const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// The first frame of a stream between replicas.
#[derive(Serialize, Deserialize)]
pub(crate) enum ReplicaStreamHeader {
    /// The stream relays a command's connection.
    Command(Caller),
    /// The response is the bytes of a store archive.
    StoreArchive,
    /// The response states the replica's public key and its CA.
    KeyReport(#[serde(with = "NewVariant::<2>")] ()),
}

/// Each replica connects to every replica that it knows of, but prefers to send on the inbound
/// connection. The inbound connection is re-established first after the remote replica restarts,
/// and exists even if the remote replica was added while the local replica was down, changed its
/// address, or was removed.
#[derive(Default)]
pub(crate) struct ReplicaConnections {
    outbound: ConnectionRegistry<String, RaftMessage>,
    inbound: ConnectionRegistry<String, RaftMessage>,
}

impl ReplicaConnections {
    pub fn get(&self, address: &String) -> Option<Connection<RaftMessage>> {
        let inbound = self.inbound.get(address).filter(|connection| !connection.is_closed());
        inbound.or_else(|| self.outbound.get(address))
    }

    /// Returns the outbound connection, which stays open until this replica closes it, even after
    /// this replica is removed.
    pub fn get_outbound(&self, address: &String) -> Option<Connection<RaftMessage>> {
        self.outbound.get(address)
    }
}

pub(super) async fn maintain_connections(server: Arc<Server>) {
    let (mut status_receiver, mut tasks) = (server.status.clone(), TaskMap::default());
    loop {
        let mut other_replicas = status_receiver.borrow_and_update().replicas.clone();
        other_replicas.retain(|address| *address != server.address);
        tasks.reconcile_tasks(other_replicas, |address| {
            maintain_connection(server.clone(), address)
        });
        if status_receiver.changed().await.is_err() {
            // The engine has stopped. Keep the connections open: one may carry the response to the
            // command that removed this replica.
            return std::future::pending().await;
        }
    }
}

async fn maintain_connection(server: Arc<Server>, address: String) {
    let mut backoff = Backoff::with_max_delay(MAX_RECONNECT_DELAY);
    loop {
        let Err(error) = connect_to_replica(&server, &address).await;
        backoff.wait_before_retry(&address, error).await;
    }
}

async fn connect_to_replica(
    server: &Arc<Server>,
    address: &String,
) -> Result<Infallible, ConnectionError> {
    let hello = Hello::Replica { address: server.address.clone() };
    let local_ca = server.ca.get_current();
    let handshake =
        server.endpoint.start_handshake(address, ExpectedPeer::AuthenticatedByHello).await?;
    let remote_ca = handshake.server.ca_certificate.clone();
    if is_ca_successor(&remote_ca, local_ca.certificate()) {
        // The hello makes the remote replica follow the rotation, even if it knows no current
        // address. The connection is not used, since the remote side has proved only an earlier key.
        handshake.send_hello::<(), (), ()>(&hello).await?;
        return Err(ConnectionError::CaNotProved);
    }
    server.ca.follow_rotation(&remote_ca, &server.endpoint)?;
    let ((), connection, receiver) = handshake.send_hello(&hello).await?;
    let registry = &server.replicas.outbound;
    Err(serve_replica(server, registry, address, remote_ca, connection, receiver).await)
}

/// `remote_ca` is the local CA certificate or a successor.
pub(super) async fn accept_replica(
    server: Arc<Server>,
    handshake: IncomingHandshake,
    address: String,
    remote_ca: Vec<u8>,
) -> Result<(), ConnectionError> {
    if let Err(error) = server.ca.follow_rotation(&remote_ca, &server.endpoint) {
        return reject_handshake(handshake, error).await;
    }
    let (connection, receiver) = handshake.accept(&()).await?;
    let registry = &server.replicas.inbound;
    Err(serve_replica(&server, registry, &address, remote_ca, connection, receiver).await)
}

async fn serve_replica(
    server: &Arc<Server>,
    registry: &ConnectionRegistry<String, RaftMessage>,
    address: &String,
    remote_ca: Vec<u8>,
    connection: Connection<RaftMessage>,
    receiver: MessageReceiver<RaftMessage>,
) -> ConnectionError {
    registry.insert(address.clone(), connection.clone());
    let version = connection.version();
    let handler = move |engine: &mut Engine, message| {
        engine.replica.receive_message(read_clock(), message, version)
    };
    let ca_guard = server.ca.create_guard(remote_ca);
    let (stream_server, stream_guard) = (server.clone(), ca_guard.clone());
    // A stream is guarded too, since a relayed command may request a backup with the new CA key.
    let serve_guarded_stream = |header, stream| async move {
        let serving = serve_stream(stream_server, header, stream);
        if let Err(error) = stream_guard.run_while_trusted(serving).await {
            tracing::debug!(%error, "closing a replica's stream");
        }
    };
    let messages = server.engine.forward_messages(&connection, receiver, handler);
    let follow_rotation = |ca: Vec<u8>| ready(server.ca.follow_rotation(&ca, &server.endpoint));
    let cause = tokio::select! {
        Ok(Err(cause)) | Err(cause) = ca_guard.run_while_trusted(messages) => cause,
        cause = connection.serve_streams(serve_guarded_stream) => cause,
        Err(cause) = ca_guard.receive_proofs(&connection, follow_rotation) => cause,
        Err(cause) = connection.send_ca_proofs(server.ca.subscribe(), drop) => cause,
    };
    registry.remove(address, &connection);
    cause
}

async fn serve_stream(server: Arc<Server>, header: ReplicaStreamHeader, stream: Stream) {
    match header {
        ReplicaStreamHeader::Command(caller) => {
            commands::serve_command(server, caller, stream).await
        }
        ReplicaStreamHeader::StoreArchive => store_transfer::send_archive(&server, stream).await,
        ReplicaStreamHeader::KeyReport(()) => ca::send_key_report(&server, stream).await,
    }
}
