//! The client side: `hansa connect`, which a command spawns when `HANSA_SERVER` is set.
//!
//! Its standard input is a socket that the command uses like the local socket. The commands
//! therefore link neither QUIC nor Kerberos, which keeps their startup fast.

use std::io;
use std::os::fd::AsFd;

use hansa_connection::reject_request;
use hansa_connection::wire::Hello;
use hansa_model::frame::HANDSHAKE_HEADER;
use hansa_model::{RequestError, Version};
use hansa_transport::{
    Connection, ConnectionError, Endpoint, ExpectedPeer, MessageReceiver, frames,
};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::gssapi::Initiator;
use crate::ServerError;
use crate::config::{DEFAULT_PORT, normalize_address};

/// Relays standard input to the first of `servers` that responds. `servers` is a comma-separated
/// list of `HOST[:PORT]`.
pub fn run_kerberos_relay(servers: &str) -> Result<(), ServerError> {
    let command_stream =
        std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    command_stream.local_addr().map_err(|_| {
        io::Error::other(
            "standard input is not a socket: `hansa connect` must be started by a Hansa command",
        )
    })?;
    command_stream.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut command_stream, endpoint) =
            (UnixStream::from_std(command_stream)?, Endpoint::new_client()?);
        // Send the handshake header first: the command's handshake timeout is short, and the KDC or
        // the network may be slow.
        command_stream.write_all(&HANDSHAKE_HEADER).await?;
        match connect_and_authenticate(&endpoint, servers).await {
            // The command detects a broken connection itself, and reports it or retries.
            Ok((connection, _receiver)) => {
                drop(relay_to_server(&mut command_stream, &connection).await)
            }
            Err(error) => reject_request(command_stream, Version::FIRST, error).await,
        }
        endpoint.close("the command has ended").await;
        Ok(())
    })
}

async fn relay_to_server(
    command_stream: &mut UnixStream,
    connection: &Connection<()>,
) -> Result<(), ConnectionError> {
    let mut server_stream = connection.open_stream(&()).await?;
    frames::read_handshake_header(&mut server_stream).await?;
    Ok(frames::splice_streams(command_stream, &mut server_stream).await?)
}

async fn connect_and_authenticate(
    endpoint: &Endpoint,
    servers: &str,
) -> Result<(Connection<()>, MessageReceiver<()>), RequestError> {
    let addresses = servers.split(',').map(|server| normalize_address(server.trim(), DEFAULT_PORT));
    let addresses: Result<Vec<_>, _> = addresses.collect();
    let addresses =
        addresses.map_err(|cause| RequestError::from_invalid_value("HANSA_SERVER", cause))?;
    let unreachable =
        |cause: ConnectionError| RequestError::from_unreachable(format!("{servers} ({cause})"));
    let (address, handshake) = endpoint
        .start_handshake_with_any(&addresses, ExpectedPeer::AuthenticatedByHello)
        .await
        .map_err(unreachable)?;
    let host = address.rsplit_once(':').map_or(&*address, |(host, _)| host);

    let unauthorized = |cause: &dyn ToString| RequestError::Unauthorized(cause.to_string());
    let (host, binding) = (host.to_owned(), handshake.get_channel_binding());
    // Run on a blocking thread: the KDC may be slow, and keep-alives must continue meanwhile.
    let started =
        tokio::task::spawn_blocking(move || Initiator::start_exchange(&host, binding)).await;
    let (initiator, token) =
        started.map_err(|panic| unauthorized(&panic))?.map_err(|error| unauthorized(&error))?;
    let (server_token, connection, receiver): (Vec<u8>, _, _) =
        match handshake.send_hello(&Hello::Kerberos(token)).await {
            Ok(accepted) => accepted,
            Err(ConnectionError::Rejected(reason)) => return Err(unauthorized(&reason)),
            Err(error) => return Err(unreachable(error)),
        };
    initiator.verify_server(&server_token).map_err(|error| unauthorized(&error))?;
    Ok((connection, receiver))
}
