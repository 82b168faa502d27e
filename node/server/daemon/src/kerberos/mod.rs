//! Accepts commands from hosts without an agent, authenticated by a Kerberos ticket.
//!
//! The ticket is bound to the TLS connection, and the server authenticates as `hansa/HOST`. Neither
//! side needs a certificate known to the other, and a man-in-the-middle is detected.

mod gssapi;
mod remote;

use std::sync::Arc;

use hansa_connection::CallerCache;
use hansa_model::policy::PrincipalError;
use hansa_model::{Caller, RequestError};
use hansa_transport::{ConnectionError, IncomingHandshake};
pub use remote::run_kerberos_relay;

use crate::commands;
use crate::connections::{HandshakePermit, reject_handshake};
use crate::error::ConflictError;
use crate::run::Server;

#[derive(Debug, thiserror::Error)]
enum AuthenticationError {
    #[error("this site's policy has no [kerberos] section")]
    NotConfigured,
    #[error(transparent)]
    Ticket(#[from] gssapi::GssError),
    #[error(transparent)]
    Principal(#[from] PrincipalError),
    #[error(transparent)]
    AccountLookup(#[from] RequestError),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

pub(crate) async fn accept_kerberos_connection(
    server: Arc<Server>,
    handshake: IncomingHandshake,
    token: Vec<u8>,
    handshake_permit: HandshakePermit,
) -> Result<(), ConnectionError> {
    let (mut caller, server_token) =
        match authenticate_caller(&server, token, handshake.get_channel_binding()).await {
            Ok(accepted) => accepted,
            Err(reason) => {
                tracing::info!(reason = reason.to_string(), "rejected a Kerberos ticket");
                return reject_handshake(handshake, reason).await;
            }
        };
    caller.source.host = handshake.get_remote_address().ip().to_canonical().to_string().into();
    // Count the Kerberos connection against the user's limit, since it is not counted as a command
    // until it opens a stream.
    let Some(_permit) =
        server.admission.try_acquire_connection(&commands::LimitHolder::from_caller(&caller))
    else {
        return reject_handshake(handshake, ConflictError::TooManyConnections).await;
    };
    drop(handshake_permit);
    let (connection, _receiver) = handshake.accept::<(), ()>(&server_token).await?;
    Err(connection
        .serve_streams(|(), stream| commands::serve_or_relay(server, caller, stream))
        .await)
}

/// Returns the caller and the token that authenticates this server to it.
async fn authenticate_caller(
    server: &Server,
    token: Vec<u8>,
    binding: [u8; 32],
) -> Result<(Caller, Vec<u8>), AuthenticationError> {
    let policy = server.status.borrow().policy.clone();
    let config = policy.kerberos.as_ref().ok_or(AuthenticationError::NotConfigured)?;
    let keytab = server.config.keytab.clone();
    let accepted = tokio::task::spawn_blocking(move || {
        gssapi::accept_context(keytab.as_deref(), &token, &binding)
    });
    let (principal, server_token) = accepted.await??;
    let account = config.map_principal(&principal)?;
    let caller = CallerCache::look_up_by_name(account.to_string()).await?;
    Ok((Caller { principal: Some(principal.into()), ..caller }, server_token))
}
