//! Handles join requests, made with a token by a node, another site or a new replica.

use std::net::SocketAddr;
use std::time::{Instant, SystemTime};

use hansa_api::PeerInfo;
use hansa_connection::wire::{JoinRequest, JoinResponse};
use hansa_model::{Digest, NodeName, RequestError, Version};
use hansa_replica::{MembershipChange, ReplicaId};
use hansa_site::{JoiningMember, SiteEvent};
use hansa_transport::{CertificateAuthority, CertificateSubject, IncomingHandshake, Secret};
use serde::{Deserialize, Serialize};

use crate::config::{DEFAULT_PORT, normalize_address};
use crate::error::ConflictError;
use crate::run::Server;

#[derive(Serialize, Deserialize)]
pub(crate) struct ReplicaGrant {
    pub id: ReplicaId,
    /// The CA's key and certificate, in PEM.
    pub ca_pem: String,
    /// The address from which to fetch a store archive.
    pub leader: String,
}

/// The credentials and origin of one join request.
#[derive(Clone, Copy)]
struct JoinAttempt {
    secret_digest: Digest,
    remote_address: SocketAddr,
}

pub(super) async fn handle_join_request(
    server: &Server,
    handshake: IncomingHandshake,
    remote_address: SocketAddr,
    secret: Secret,
    request: JoinRequest,
) {
    let attempt = JoinAttempt { secret_digest: secret.compute_digest(), remote_address };
    match request {
        JoinRequest::Node { name, public_key } => {
            let member = format!("node {name}");
            let grant = admit_node(server, attempt, name, &public_key).await;
            send_join_response(server, handshake, attempt, &member, grant).await;
        }
        JoinRequest::Peer { name, addresses } => {
            let member = format!("peer {name}");
            let identity = handshake
                .identity
                .clone()
                .filter(|identity| identity.subject == CertificateSubject::Replica);
            let peer = identity.map(|identity| PeerInfo {
                name,
                ca_certificate: identity.ca_certificate,
                addresses,
            });
            let grant = admit_peer(server, attempt, peer).await;
            send_join_response(server, handshake, attempt, &member, grant).await;
        }
        JoinRequest::Replica { address, receipt } => {
            let version = handshake.version();
            let grant =
                admit_replica(server, attempt, receipt.compute_digest(), &address, version).await;
            send_join_response(server, handshake, attempt, "a replica", grant).await;
        }
    }
}

async fn admit_node(
    server: &Server,
    attempt: JoinAttempt,
    name: NodeName,
    public_key: &[u8],
) -> Result<Vec<u8>, RequestError> {
    // Issue the certificate first, so that an invalid `public_key` is never written to the Raft
    // log.
    let expires_at = SystemTime::now() + CertificateAuthority::VALIDITY_PERIOD;
    let certificate = server.ca.get_current().issue_certificate(
        &CertificateSubject::Node(name.clone()),
        public_key,
        expires_at,
    );
    let certificate =
        certificate.map_err(|cause| RequestError::from_invalid_value("key", cause))?;
    redeem_secret(
        server,
        attempt,
        JoiningMember::Node { name, key: Digest::from_content(public_key) },
    )
    .await?;
    Ok(certificate)
}

async fn admit_peer(
    server: &Server,
    attempt: JoinAttempt,
    peer: Option<PeerInfo>,
) -> Result<Vec<String>, RequestError> {
    let peer =
        peer.ok_or(RequestError::Unauthorized("pairing requires a replica certificate".into()))?;
    for address in &peer.addresses {
        validate_address(address)?;
    }
    redeem_secret(server, attempt, JoiningMember::Peer(peer)).await?;
    Ok(server.get_public_addresses(&server.status.borrow()))
}

async fn admit_replica(
    server: &Server,
    attempt: JoinAttempt,
    receipt_digest: Digest,
    address: &str,
    version: Version,
) -> Result<ReplicaGrant, RequestError> {
    // Check the version before the token is consumed and the site gains a member that cannot read
    // its log.
    let site_version = server.status.borrow().version;
    if version < site_version {
        return Err(ConflictError::ReplicaTooOld { site_version, version }.into());
    }
    let address = validate_address(address)?;
    redeem_secret(server, attempt, JoiningMember::Replica { receipt: receipt_digest }).await?;
    let id = server.engine.change_membership(MembershipChange::Add(address)).await?;
    Ok(ReplicaGrant {
        id,
        ca_pem: server.ca.get_current().to_pem(),
        leader: server.address.clone(),
    })
}

fn validate_address(address: &str) -> Result<String, RequestError> {
    normalize_address(address, DEFAULT_PORT)
        .map_err(|cause| RequestError::from_invalid_value("address", cause))
}

async fn redeem_secret(
    server: &Server,
    attempt: JoinAttempt,
    member: JoiningMember,
) -> Result<(), RequestError> {
    server
        .engine
        .send_request(move |request_id| SiteEvent::RedeemToken {
            request_id,
            secret: attempt.secret_digest,
            member,
            remote_address: Some(attempt.remote_address),
        })
        .await
        .map(drop)
}

async fn send_join_response<Grant: Serialize>(
    server: &Server,
    handshake: IncomingHandshake,
    attempt: JoinAttempt,
    member: &str,
    result: Result<Grant, RequestError>,
) {
    let reply = match result {
        Ok(grant) => Ok(JoinResponse::Granted(grant)),
        Err(RequestError::NoLeader) => {
            Ok(JoinResponse::Redirect(server.status.borrow().leader.clone()))
        }
        Err(error) => {
            let (address, now) = (attempt.remote_address, Instant::now());
            if let Some(action) =
                server.rejected_joins.describe_rejection(member, address, &error, now)
            {
                tracing::warn!(%address, member, %error, "rejected a join token");
                server.engine.submit_event(SiteEvent::Audit(action));
            }
            Err(error)
        }
    };
    handshake.send_final_reply(reply).await;
}
