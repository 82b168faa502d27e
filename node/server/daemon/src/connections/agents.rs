//! Serves an agent's connection: its messages, its streams and the renewal of its certificate.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use hansa_api::CaMember;
use hansa_connection::wire::{AgentEnvelope, AgentStreamHeader};
use hansa_model::NodeName;
use hansa_site::{RouteRequest, SiteEvent};
use hansa_transport::{
    CertificateAuthority, CertificateSubject, Connection, ConnectionError, Identity,
    IncomingHandshake, Stream,
};

use super::{HandshakePermit, announce_rotations, reject_handshake};
use crate::background::RENEWAL_CHECK_INTERVAL;
use crate::ca::LocalCa;
use crate::engine::Engine;
use crate::run::Server;
use crate::{commands, streams};

#[derive(Debug, thiserror::Error)]
enum AgentIdentityError {
    #[error("an agent needs a node's certificate")]
    NotNode,
    #[error("node {0} is not known with this key: join with a new token")]
    UnknownKey(NodeName),
}

fn identify_node(server: &Server, agent: &Identity) -> Result<NodeName, AgentIdentityError> {
    let CertificateSubject::Node(node) = agent.subject.clone() else {
        return Err(AgentIdentityError::NotNode);
    };
    if !server.status.borrow().is_trusted_node(&node, &agent.public_key) {
        return Err(AgentIdentityError::UnknownKey(node));
    }
    Ok(node)
}

/// Sends a certificate of `ca` to an agent that presents one of an earlier CA. The agent is
/// authenticated by the key that it joined with, so the earlier CA's key cannot obtain one.
pub(super) async fn reissue_certificate(
    server: &Server,
    ca: &CertificateAuthority,
    handshake: IncomingHandshake,
    agent: Identity,
) -> Result<(), ConnectionError> {
    if let Err(error) = identify_node(server, &agent) {
        return reject_handshake(handshake, error).await;
    }
    let expires_at = SystemTime::now() + CertificateAuthority::VALIDITY_PERIOD;
    let certificate = ca.issue_certificate(&agent.subject, &agent.public_key, expires_at);
    handshake.send_final_reply(certificate).await;
    Ok(())
}

pub(super) async fn accept_agent(
    server: Arc<Server>,
    handshake: IncomingHandshake,
    agent: Identity,
    handshake_permit: HandshakePermit,
) -> Result<(), ConnectionError> {
    let node = match identify_node(&server, &agent) {
        Ok(node) => node,
        Err(error) => return reject_handshake(handshake, error).await,
    };
    drop(handshake_permit);
    let max_version = server.status.borrow().version;
    let (connection, receiver) = handshake.limit_version(max_version).accept(&()).await?;
    server.engine.submit_task({
        let (node, key, connection) = (node.clone(), agent.public_key.clone(), connection.clone());
        move |engine| engine.register_agent(node, &key, max_version, &connection)
    });
    let (source_node, stream_node, stream_server) = (node.clone(), node.clone(), server.clone());
    let handler = |engine: &mut Engine, message| {
        engine.handle_event(SiteEvent::Agent { node: source_node, message })
    };
    let cause = tokio::select! {
        Err(cause) = server.engine.forward_messages(&connection, receiver, handler) => cause,
        Err(cause) = renew_agent_certificate(&server.ca, agent, &connection) => cause,
        cause = connection.serve_streams(|header, stream| serve_stream(stream_server, stream_node, header, stream)) => cause,
        Err(cause) = announce_rotations(&server, &connection, CaMember::Node(node.clone())) => cause,
    };
    tracing::info!(%node, %cause, "the agent's connection has closed");
    server.engine.submit_task(move |engine| engine.unregister_agent(node, &connection));
    Ok(())
}

async fn serve_stream(
    server: Arc<Server>,
    node: NodeName,
    header: AgentStreamHeader,
    stream: Stream,
) {
    match header {
        AgentStreamHeader::Command(caller) => {
            commands::serve_node_command(server, node, caller, stream).await
        }
        AgentStreamHeader::OriginStaging { attempt, direction } => {
            streams::forward_stream(
                server,
                RouteRequest::Agent { node, attempt, direction },
                stream,
            )
            .await;
        }
    }
}

async fn renew_agent_certificate(
    ca: &LocalCa,
    mut agent: Identity,
    connection: &Connection<AgentEnvelope>,
) -> Result<Infallible, ConnectionError> {
    loop {
        if agent.is_due_for_renewal() {
            agent.expires_at = SystemTime::now() + CertificateAuthority::VALIDITY_PERIOD;
            let certificate = ca.get_current().issue_certificate(
                &agent.subject,
                &agent.public_key,
                agent.expires_at,
            )?;
            connection.send(&AgentEnvelope::RenewedCertificate(certificate));
        }
        tokio::time::sleep(RENEWAL_CHECK_INTERVAL).await;
    }
}
