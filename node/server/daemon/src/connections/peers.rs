//! Connections between the leaders of two sites.
//!
//! A leader connects to every replica of every peer. A follower defers its reply to the hello until
//! it becomes leader. A site that accepts no inbound connections therefore also finds a new leader
//! immediately.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hansa_api::CaMember;
use hansa_connection::wire::{Hello, LeaderSessionId};
use hansa_model::{DurationMs, SiteName};
use hansa_protocol::PeerMessage;
use hansa_site::{CaRequest, RouteRequest, SiteEvent};
use hansa_transport::{
    Backoff, CaGuard, CertificateSubject, Connection, ConnectionError, Identity, IncomingHandshake,
    MessageReceiver, TaskMap, get_ca_site, is_ca_successor,
};

use super::{HandshakePermit, announce_rotations, reject_handshake};
use crate::engine::{Engine, PeerConnection, ReplicaStatus};
use crate::run::Server;
use crate::streams;

/// Maximum number of a peer's addresses to connect to.
const MAX_PEER_ADDRESSES: usize = 8;
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);
const RTT_REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct PeerTarget {
    site: SiteName,
    address: String,
    local_session: LeaderSessionId,
}

pub(super) async fn maintain_connections(server: Arc<Server>) {
    let (mut status_receiver, mut tasks) = (server.status.clone(), TaskMap::default());
    loop {
        let status = status_receiver.borrow_and_update().clone();
        let mut targets = Vec::new();
        if let Some(local_session) = status.leader_session {
            for peer in status.trust.peers.values() {
                targets.extend(peer.addresses.iter().take(MAX_PEER_ADDRESSES).map(|address| {
                    PeerTarget { site: peer.name.clone(), address: address.clone(), local_session }
                }));
            }
        }
        tasks.reconcile_tasks(targets, |target| maintain_connection(server.clone(), target));
        if status_receiver.changed().await.is_err() {
            return;
        }
    }
}

async fn maintain_connection(server: Arc<Server>, target: PeerTarget) {
    let mut backoff = Backoff::with_max_delay(MAX_RECONNECT_DELAY);
    loop {
        let error = connect_to_peer(&server, target.clone()).await.unwrap_or_else(|error| {
            report_connection_error(&server, target.site.clone(), &error);
            error
        });
        backoff.wait_before_retry(&target.address, error).await;
    }
}

/// Connects to `target` and returns the close reason of the connection that was retained, whichever
/// side initiated it.
async fn connect_to_peer(
    server: &Arc<Server>,
    target: PeerTarget,
) -> Result<ConnectionError, ConnectionError> {
    let PeerTarget { site, address, local_session } = target;
    let pinned = get_pinned_ca(server, &site).ok_or(ConnectionError::WrongSite)?;
    let handshake = server.endpoint.start_handshake_with_pin(&address, &pinned).await?;
    let (ca_certificate, hello) =
        (handshake.server.ca_certificate.clone(), Hello::Peer(local_session));
    if ca_certificate != pinned {
        follow_rotation(server, &site, ca_certificate.clone()).await?;
    }
    let max_version = server.status.borrow().version;
    let (remote_session, connection, receiver) =
        handshake.limit_version(max_version).send_hello(&hello).await?;
    let peer = PeerConnection {
        site: site.clone(),
        ca_certificate,
        local_session,
        remote_session,
        max_version,
        connection: connection.clone(),
    };
    // `serve_peer` runs in a separate task, so that the connection outlives the calling task if the
    // peer's addresses change.
    let _ = tokio::spawn(serve_peer(server.clone(), peer, receiver)).await;
    let retained = server
        .engine
        .run_task(move |engine| Ok(engine.get_peer_connection(&site, remote_session)))
        .await;
    Ok(retained.ok().flatten().unwrap_or(connection).wait_until_closed().await)
}

fn get_pinned_ca(server: &Server, site: &SiteName) -> Option<Vec<u8>> {
    Some(server.status.borrow().trust.peers.get(site)?.ca_certificate.clone())
}

/// Returns the peer whose pinned CA, or a successor of it, issued the replica certificate `identity`.
pub(super) fn identify_peer_site(server: &Server, identity: &Identity) -> Option<SiteName> {
    let find_rotated_peer = || {
        let site = get_ca_site(&identity.ca_certificate).ok()?;
        is_ca_successor(&get_pinned_ca(server, &site)?, &identity.ca_certificate).then_some(site)
    };
    let site = server.status.borrow().find_peer_by_ca(&identity.ca_certificate);
    site.or_else(find_rotated_peer).filter(|_| identity.subject == CertificateSubject::Replica)
}

/// Pins `certificate` for `site`, and returns once that is committed.
async fn follow_rotation(
    server: &Server,
    site: &SiteName,
    certificate: Vec<u8>,
) -> Result<(), ConnectionError> {
    let request = CaRequest::FollowPeer { site: site.clone(), certificate };
    let result =
        server.engine.send_request(|request_id| SiteEvent::CaRequest { request_id, request });
    result.await.map(drop).map_err(|error| ConnectionError::Rejected(error.to_string()))
}

/// Records a connection error, such as a version mismatch, so that operators can see it.
pub(super) fn report_connection_error(server: &Server, site: SiteName, error: &ConnectionError) {
    // Ignore timeouts and closes, which would overwrite a more specific error from another replica.
    if !matches!(error, ConnectionError::TimedOut | ConnectionError::Closed(_)) {
        let cause = error.to_string();
        server.engine.submit_task(|engine| engine.unregister_peer(site, None, cause));
    }
}

pub(super) async fn accept_peer(
    server: Arc<Server>,
    handshake: IncomingHandshake,
    peer: Identity,
    remote_session: LeaderSessionId,
    handshake_permit: HandshakePermit,
) -> Result<(), ConnectionError> {
    let Some(site) = identify_peer_site(&server, &peer) else {
        let reason = format!("site {} is not paired with this site", server.ca.site());
        return reject_handshake(handshake, reason).await;
    };
    drop(handshake_permit);
    let mut status_receiver = server.status.clone();
    let became_leader = async {
        status_receiver
            .wait_for(|status| status.leader_session.is_some())
            .await
            .ok()?
            .leader_session
    };
    let local_session = tokio::select! {
        leader_session = became_leader => leader_session,
        () = handshake.wait_until_closed() => None,
    };
    let Some(local_session) = local_session else { return Ok(()) };
    if get_pinned_ca(&server, &site).as_ref() != Some(&peer.ca_certificate)
        && let Err(error) = follow_rotation(&server, &site, peer.ca_certificate.clone()).await
    {
        return reject_handshake(handshake, error).await;
    }
    let max_version = server.status.borrow().version;
    let (connection, receiver) =
        handshake.limit_version(max_version).accept(&local_session).await?;
    let peer = PeerConnection {
        site,
        ca_certificate: peer.ca_certificate,
        local_session,
        remote_session,
        max_version,
        connection,
    };
    serve_peer(server, peer, receiver).await;
    Ok(())
}

async fn serve_peer(
    server: Arc<Server>,
    peer: PeerConnection,
    receiver: MessageReceiver<PeerMessage>,
) {
    let (site, connection) = (peer.site.clone(), peer.connection.clone());
    let guarded_site = site.clone();
    let is_pinned = move |status: &ReplicaStatus, proved_ca: &[u8]| {
        status.trust.peers.get(&guarded_site).is_some_and(|peer| peer.ca_certificate == proved_ca)
    };
    let ca_guard = CaGuard::new(peer.ca_certificate.clone(), server.status.clone(), is_pinned);
    server.engine.submit_task(|engine| engine.register_peer(peer));
    let source_site = site.clone();
    let handler = |engine: &mut Engine, message| {
        engine.handle_event(SiteEvent::Peer { site: source_site, message })
    };
    let (source_site, stream_server) = (site.clone(), server.clone());
    let forward = |header, stream| {
        streams::forward_stream(
            stream_server,
            RouteRequest::Peer { site: source_site, stream: header },
            stream,
        )
    };
    let input = async {
        tokio::select! {
            Err(cause) = server.engine.forward_messages(&connection, receiver, handler) => cause,
            cause = connection.serve_streams(forward) => cause,
        }
    };
    let cause = tokio::select! {
        Ok(cause) | Err(cause) = ca_guard.run_while_trusted(input) => cause,
        Err(cause) = ca_guard.receive_proofs(&connection, |ca| follow_rotation(&server, &site, ca)) => cause,
        Err(cause) = announce_rotations(&server, &connection, CaMember::Peer(site.clone())) => cause,
        never = report_round_trip_times(&server, &site, &connection) => match never {},
    };
    server.engine.submit_task(move |engine| {
        engine.unregister_peer(site, Some(&connection), cause.to_string())
    });
}

async fn report_round_trip_times(
    server: &Server,
    site: &SiteName,
    connection: &Connection<PeerMessage>,
) -> Infallible {
    loop {
        let round_trip_time = DurationMs(connection.get_round_trip_time().as_millis() as u64);
        server
            .engine
            .submit_event(SiteEvent::RoundTrip { site: site.clone(), duration: round_trip_time });
        tokio::time::sleep(RTT_REPORT_INTERVAL).await;
    }
}
