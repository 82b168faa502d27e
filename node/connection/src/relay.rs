//! Relays command connections to the leader, and opens streams that begin with a response frame.

use std::time::Duration;

use hansa_api::StreamResult;
use hansa_model::RequestError;
use hansa_transport::{Connection, Stream, frames};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::reject_connection;

/// The current connection to the leader, if any.
pub(crate) struct LeaderConnection<Out>(pub watch::Receiver<Option<Connection<Out>>>);

impl<Out> LeaderConnection<Out> {
    /// Time limit for a leader connection: longer than an election, and shorter than the client's
    /// handshake timeout.
    const LEADER_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

    pub async fn wait_until_connected(&mut self) -> Result<Connection<Out>, RequestError> {
        let result = timeout(Self::LEADER_WAIT_TIMEOUT, self.0.wait_for(Option::is_some)).await;
        result.ok().and_then(|result| result.ok()?.clone()).ok_or(RequestError::NoLeader)
    }
}

/// Copies bytes between `client` and a new stream on `connection` until either side closes.
/// `header` identifies the caller to the leader.
pub async fn relay_command<Out>(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    connection: &Connection<Out>,
    header: &impl Serialize,
) {
    match connection.open_stream(header).await {
        Ok(mut leader_stream) => {
            drop(frames::splice_streams(&mut client, &mut leader_stream).await)
        }
        Err(_) => reject_connection(client, RequestError::NoLeader).await,
    }
}

/// Opens a stream with `header` and waits for its [`StreamResult`]. Returns `unreachable_error` if
/// `connection` is `None` or fails.
pub async fn open_stream<Out>(
    connection: Option<Connection<Out>>,
    unreachable_error: RequestError,
    header: &impl Serialize,
) -> Result<Stream, RequestError> {
    let response = async {
        let mut stream = connection?.open_stream(header).await.ok()?;
        let result: StreamResult = frames::read_frame(&mut stream).await.ok()?;
        Some(result.map(|()| stream))
    };
    response.await.unwrap_or(Err(unreachable_error))
}
