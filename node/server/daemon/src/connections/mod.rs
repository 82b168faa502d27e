//! Accepts QUIC connections. The hello states the purpose, and the certificate identifies the
//! client.

mod agents;
mod join;
mod peers;
mod rejected_joins;
mod replicas;

use std::convert::Infallible;
use std::sync::Arc;

use hansa_api::CaMember;
use hansa_connection::ConnectionLimiter;
use hansa_connection::wire::Hello;
use hansa_transport::{
    CertificateSubject, Connection, ConnectionError, Identity, IncomingConnection,
    IncomingHandshake, is_ca_successor,
};
pub(crate) use join::ReplicaGrant;
pub(crate) use rejected_joins::RejectedJoinLog;
pub(crate) use replicas::{ReplicaConnections, ReplicaStreamHeader};

use crate::kerberos;
use crate::run::Server;

/// Maximum number of concurrent unauthenticated connections from one IP address.
const MAX_HANDSHAKES_PER_ADDRESS: usize = 256;
/// Above `ADDRESS_VALIDATION_THRESHOLD` pending handshakes, clients must validate their source
/// address first, so that a spoofed address cannot exhaust another client's limit.
const ADDRESS_VALIDATION_THRESHOLD: usize = 64;

/// A handshake's permit, held until the connection is authenticated or closed.
pub(crate) type HandshakePermit = (hansa_connection::ConnectionPermit<std::net::IpAddr>, Arc<()>);

pub(crate) fn start_connection_tasks(server: &Arc<Server>) {
    tokio::spawn(accept_connections(server.clone()));
    tokio::spawn(replicas::maintain_connections(server.clone()));
    tokio::spawn(peers::maintain_connections(server.clone()));
}

async fn accept_connections(server: Arc<Server>) {
    let (limiter, pending_counter) =
        (ConnectionLimiter::new(MAX_HANDSHAKES_PER_ADDRESS), Arc::new(()));
    while let Some(incoming) = server.endpoint.accept().await {
        let needs_validation = Arc::strong_count(&pending_counter) > ADDRESS_VALIDATION_THRESHOLD;
        let Some(incoming) =
            (if needs_validation { incoming.validate_address() } else { Some(incoming) })
        else {
            continue;
        };
        let remote_address = incoming.get_remote_address();
        let Some(permit) = limiter.try_acquire(remote_address.ip()) else { continue };
        let handling =
            handle_connection(server.clone(), incoming, (permit, pending_counter.clone()));
        tokio::spawn(async move {
            if let Err(error) = handling.await {
                tracing::debug!(%remote_address, %error, "a connection has ended");
            }
        });
    }
}

async fn handle_connection(
    server: Arc<Server>,
    incoming: IncomingConnection,
    handshake_permit: HandshakePermit,
) -> Result<(), ConnectionError> {
    let remote_address = incoming.get_remote_address();
    let mut handshake = incoming.start_handshake().await?;
    let identity = handshake.identity.clone();
    let hello = match handshake.read_hello().await {
        Ok(hello) => hello,
        Err(error) => {
            if let Some(site) = identity
                .and_then(|remote_identity| peers::identify_peer_site(&server, &remote_identity))
            {
                peers::report_connection_error(&server, site, &error);
            }
            return reject_handshake(handshake, error).await;
        }
    };
    let ca = server.ca.get_current();
    let is_from_local_ca =
        |remote_identity: &Identity| remote_identity.ca_certificate == ca.certificate();
    match (hello, identity) {
        (Hello::Join { secret, request }, _) => {
            join::handle_join_request(&server, handshake, remote_address, secret, request).await;
            Ok(())
        }
        (Hello::Kerberos(token), _) => {
            kerberos::accept_kerberos_connection(server, handshake, token, handshake_permit).await
        }
        (Hello::Agent, Some(agent)) if is_from_local_ca(&agent) => {
            agents::accept_agent(server, handshake, agent, handshake_permit).await
        }
        (Hello::Replica { address }, Some(remote_identity))
            if remote_identity.subject == CertificateSubject::Replica
                && (is_from_local_ca(&remote_identity)
                    || is_ca_successor(ca.certificate(), &remote_identity.ca_certificate)) =>
        {
            drop(handshake_permit);
            replicas::accept_replica(server, handshake, address, remote_identity.ca_certificate)
                .await
        }
        (Hello::ReissueCertificate(()), Some(agent))
            if is_ca_successor(&agent.ca_certificate, ca.certificate()) =>
        {
            agents::reissue_certificate(&server, &ca, handshake, agent).await
        }
        (Hello::Peer(leader_session), Some(peer)) => {
            peers::accept_peer(server, handshake, peer, leader_session, handshake_permit).await
        }
        _ => {
            reject_handshake(
                handshake,
                "agent and replica connections require a certificate issued by this site's CA",
            )
            .await
        }
    }
}

/// Proves each CA rotation to `member`, and records that `member` has followed it.
async fn announce_rotations<Out>(
    server: &Server,
    connection: &Connection<Out>,
    member: CaMember,
) -> Result<Infallible, ConnectionError> {
    let on_accepted = |fingerprint| {
        let member = member.clone();
        server.engine.submit_task(move |engine| engine.record_accepted_ca(member, fingerprint));
    };
    connection.send_ca_proofs(server.ca.subscribe(), on_accepted).await
}

pub(crate) async fn reject_handshake(
    handshake: IncomingHandshake,
    reason: impl ToString,
) -> Result<(), ConnectionError> {
    let reason = reason.to_string();
    handshake.reject_hello(&reason).await;
    Err(ConnectionError::Rejected(reason))
}
