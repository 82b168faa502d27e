//! Relays the requests of a command inside a remote job to that job's origin.

use std::time::Duration;

use hansa_api::{Request, RpcResult, ServerRequest, StreamKind, UserRequest};
use hansa_model::frame::FrameError;
use hansa_model::{AttemptId, RequestError};
use hansa_site::RouteRequest;
use hansa_transport::{Stream, frames};
use tokio::time::{Instant, sleep};

use super::{CommandStream, Session, wait_for_disconnect};
use crate::run::Server;
use crate::streams;

/// How long a request waits for an origin that restarts or elects a leader. It is shorter than the
/// client's response timeout.
const ORIGIN_WAIT_TIMEOUT: Duration = Duration::from_secs(12);
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Whether the origin handles `request`. A job's nodes are the executor's, and starting processes
/// on them must not depend on the origin.
pub(super) fn is_for_origin(request: &Request) -> bool {
    match request {
        Request::User(request) => !matches!(request, UserRequest::Nodes),
        Request::OpenStream { kind, .. } => *kind != StreamKind::Spawn,
        Request::Server(request) => !matches!(request, ServerRequest::Backup),
        Request::Operator(_) => false,
    }
}

impl<C: CommandStream> Session<'_, C> {
    /// Sends `request` to the origin of `attempt`, and its response to the client. Returns `false`
    /// if the connection has become a stream, which has ended.
    pub(super) async fn relay_to_origin(
        &mut self,
        attempt: &AttemptId,
        request: Request,
    ) -> Result<bool, FrameError> {
        let is_status = matches!(request, Request::User(UserRequest::Status(_)));
        let wait_timeout = if is_status { Duration::ZERO } else { ORIGIN_WAIT_TIMEOUT };
        let mut origin = match open_origin_stream(self.server, attempt, wait_timeout).await {
            Ok(origin) => origin,
            Err(error) => {
                // This site can report the status of the job itself.
                let response = match request {
                    Request::User(request) if is_status => {
                        super::handle_user_request(self.server, &self.caller, request)
                            .await
                            .or(Err(error))
                    }
                    _ => Err(error),
                };
                return self.write_response(&response).await.map(|()| true);
            }
        };
        frames::write_handshake_header_and_frame(&mut origin, self.version, &request).await?;
        frames::read_handshake_header(&mut origin).await?;
        let response: RpcResult = tokio::select! {
            response = frames::read_frame(&mut origin) => response?,
            error = wait_for_disconnect(&mut self.connection) => return Err(error.into()),
        };
        self.write_response(&response).await?;
        if response.is_ok() && matches!(request, Request::OpenStream { .. }) {
            frames::splice_streams(&mut self.connection, &mut origin).await?;
            return Ok(false);
        }
        Ok(true)
    }
}

async fn open_origin_stream(
    server: &Server,
    attempt: &AttemptId,
    wait_timeout: Duration,
) -> Result<Stream, RequestError> {
    let deadline = Instant::now() + wait_timeout;
    loop {
        match streams::open_next_hop(server, RouteRequest::RemoteJobCommand(attempt.clone())).await
        {
            Err(RequestError::Unreachable(_)) if Instant::now() < deadline => {
                sleep(RETRY_DELAY).await;
            }
            result => return result,
        }
    }
}
