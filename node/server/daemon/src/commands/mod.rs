//! Serves a command's connection, received through the local socket, an agent, a follower or
//! Kerberos.

mod admission;
mod identity;
mod offered_queues;
mod operations;
mod origin_relay;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use admission::{AdmissionControl, LimitHolder};
use hansa_api::{
    Request, Response, RpcResult, ServerRequest, StreamKind, UNDECODABLE_REQUEST, UserRequest,
};
use hansa_connection::{reject_connection, reject_request, relay_command};
use hansa_model::frame::{self, FrameError, HANDSHAKE_HEADER};
use hansa_model::{Caller, CallerScope, RequestError, Role, Version, codec};
use hansa_site::{RouteRequest, SiteEvent};
use hansa_transport::frames;
pub(crate) use identity::{serve_local_socket, serve_node_command, serve_relayed_command};
pub(crate) use operations::require_role;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{sleep, timeout};

use self::admission::UserLimits;
use crate::connections::ReplicaStreamHeader;
use crate::error::ConflictError;
use crate::run::Server;
use crate::streams;

/// Time limit for a client to finish sending a request or to read a response.
const CLIENT_IO_TIMEOUT: Duration = Duration::from_secs(30);
/// Grace period for in-flight responses before their sender or relay shuts down.
pub(crate) const RESPONSE_DRAIN_DELAY: Duration = Duration::from_millis(250);

pub(crate) trait CommandStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> CommandStream for T {}

/// Serves the connection, or on a follower relays it to the leader. A relay closes when the leader
/// changes, and the client retries.
pub(crate) async fn serve_or_relay(
    server: Arc<Server>,
    caller: Caller,
    command_stream: impl CommandStream,
) {
    let leader = server.status.borrow().leader.clone();
    let Some(leader) = leader.filter(|leader| *leader != server.address) else {
        return serve_command(server, caller, command_stream).await;
    };
    let Some(connection) = server.replicas.get_outbound(&leader) else {
        return reject_connection(command_stream, RequestError::NoLeader).await;
    };
    let (mut status_receiver, header) =
        (server.status.clone(), ReplicaStreamHeader::Command(caller));
    let leader_changed = async {
        let _ = status_receiver.wait_for(|status| status.leader.as_ref() != Some(&leader)).await;
        sleep(RESPONSE_DRAIN_DELAY).await;
    };
    tokio::select! {
        () = relay_command(command_stream, &connection, &header) => {}
        () = leader_changed => {}
    }
}

pub(crate) async fn serve_command(
    server: Arc<Server>,
    mut caller: Caller,
    command_stream: impl CommandStream,
) {
    caller.scope = identity::get_initial_scope(&server, &caller).await;
    let holder = LimitHolder::from_caller(&caller);
    let Some(_permit) = server.admission.try_acquire_connection(&holder) else {
        return reject_connection(command_stream, ConflictError::TooManyConnections.into()).await;
    };
    let connection = BufReader::new(command_stream);
    let mut session =
        Session { server: &server, caller, holder, connection, version: Version::FIRST };
    match session.handle_requests().await {
        Ok(()) | Err(FrameError::Io(_)) => {}
        Err(error) => {
            tracing::info!(user = %session.caller.name, %error, "a client sent an invalid frame");
            let error = RequestError::from_invalid_value(UNDECODABLE_REQUEST, error);
            reject_request(session.connection, session.version, error).await;
        }
    }
}

struct Session<'a, C> {
    server: &'a Server,
    caller: Caller,
    holder: LimitHolder,
    connection: BufReader<C>,
    /// The format version of the last request, capped at `Version::CURRENT`.
    version: Version,
}

impl<C: CommandStream> Session<'_, C> {
    async fn handle_requests(&mut self) -> Result<(), FrameError> {
        self.connection.write_all(&HANDSHAKE_HEADER).await?;
        frames::read_handshake_header(&mut self.connection).await?;
        let limits = self.server.admission.get_user_limits(&self.holder);
        let scope = self.caller.scope.clone();
        loop {
            let length = frames::read_length(&mut self.connection).await?;
            let bytes_permit = limits.acquire_bytes(length).await;
            let request = self.read_request(length).await?;
            if let Err(error) = self.check_request_rate(&limits, &request) {
                self.write_response(&Err(error)).await?;
                continue;
            }
            if let CallerScope::RemoteJob(Some(attempt)) = &scope
                && origin_relay::is_for_origin(&request)
            {
                if self.relay_to_origin(attempt, request).await? {
                    continue;
                }
                return Ok(());
            }
            let request_permit = limits.acquire_request_permits(&request).await;
            let response = match request {
                Request::User(request @ UserRequest::Wait { .. }) => {
                    drop((bytes_permit, request_permit));
                    self.handle_wait(request).await?
                }
                Request::User(request) => {
                    handle_user_request(self.server, &self.caller, request).await
                }
                Request::Operator(request) => {
                    self.server.engine.send_operator_request(&self.caller, request).await
                }
                Request::Server(ServerRequest::Backup) => {
                    drop((bytes_permit, request_permit));
                    return self.handle_backup().await;
                }
                Request::Server(request) => {
                    operations::handle_server_request(self.server, &self.caller, request).await
                }
                Request::OpenStream { job, node, kind } => {
                    drop((bytes_permit, request_permit));
                    tracing::debug!(%job, user = %self.caller.name, ?kind, "opening a stream");
                    let caller = self.caller.clone();
                    return self
                        .handle_open_stream(RouteRequest::User {
                            caller,
                            job,
                            node,
                            stream_kind: kind,
                        })
                        .await;
                }
            };
            self.write_response(&response).await?;
            if let Ok(Response::Submitted { id, .. }) = response {
                tracing::info!(job = %id, user = %self.caller.name, "submitted");
            }
        }
    }

    /// Counts `request` against the caller's rate limit. An operator's operator requests are never
    /// rejected, so that a limit that is too low can be raised. A job starts all of its ranks at once,
    /// so those requests are not counted.
    fn check_request_rate(
        &self,
        limits: &UserLimits,
        request: &Request,
    ) -> Result<(), RequestError> {
        let policy = self.server.status.borrow().policy.clone();
        let limit = match &self.holder {
            LimitHolder::Peer(site) => policy.get_peer_rate_limit(site),
            LimitHolder::Account(_) | LimitHolder::Node(_) => policy.get_user_rate_limit(),
        };
        if matches!(request, Request::OpenStream { kind: StreamKind::Spawn, .. })
            || limits.try_count_request(limit)
            || matches!(request, Request::Operator(_))
                && policy.get_role(&self.caller) == Some(Role::Operator)
        {
            return Ok(());
        }
        let cause = ConflictError::RateExceeded { holder: self.holder.to_string(), limit };
        let error = RequestError::RateLimited(cause.to_string());
        Err(codec::check_version(&error, self.version).map_or_else(|_| cause.into(), |()| error))
    }

    async fn read_request(&mut self, length: usize) -> Result<Request, FrameError> {
        let body =
            timeout(CLIENT_IO_TIMEOUT, frames::read_body(&mut self.connection, length)).await;
        let body = body.map_err(io::Error::from)??;
        self.version = codec::get_version(&body).clamp(Version::FIRST, Version::CURRENT);
        Ok(codec::decode(&body)?)
    }

    async fn write_response(&mut self, response: &RpcResult) -> Result<(), FrameError> {
        let mut bytes = Vec::with_capacity(256);
        if let Err(error) = frame::append_frame_in_version(response, self.version, &mut bytes) {
            let cause = match error {
                FrameError::Encode(error) => ConflictError::ClientTooOld(error),
                error => ConflictError::ResponseTooLarge(error),
            };
            frame::append_frame(&RpcResult::Err(cause.into()), &mut bytes)?;
        }
        Ok(timeout(CLIENT_IO_TIMEOUT, self.connection.write_all(&bytes))
            .await
            .map_err(io::Error::from)??)
    }

    /// Handles a `Wait` request. It may last for days, so it is cancelled when the client
    /// disconnects.
    async fn handle_wait(&mut self, request: UserRequest) -> io::Result<RpcResult> {
        tokio::select! {
            response = handle_user_request(self.server, &self.caller, request) => Ok(response),
            error = wait_for_disconnect(&mut self.connection) => Err(error),
        }
    }

    async fn handle_open_stream(&mut self, route_request: RouteRequest) -> Result<(), FrameError> {
        match streams::open_next_hop(self.server, route_request).await {
            Ok(mut stream) => {
                self.write_response(&Ok(Response::Done)).await?;
                Ok(frames::splice_streams(&mut self.connection, &mut stream).await?)
            }
            Err(error) => self.write_response(&Err(error)).await,
        }
    }

    async fn handle_backup(&mut self) -> Result<(), FrameError> {
        match operations::start_backup(self.server, &self.caller).await {
            Ok(mut frames) => {
                self.write_response(&Ok(Response::Done)).await?;
                Ok(tokio::io::copy(&mut frames, &mut self.connection).await.map(drop)?)
            }
            Err(error) => self.write_response(&Err(error)).await,
        }
    }
}

async fn handle_user_request(server: &Server, caller: &Caller, request: UserRequest) -> RpcResult {
    let caller = caller.clone();
    server
        .engine
        .send_request(|request_id| SiteEvent::User { request_id, caller, user_request: request })
        .await
}

/// Completes if the client disconnects before it sends more input.
async fn wait_for_disconnect(connection: &mut BufReader<impl CommandStream>) -> io::Error {
    if connection.fill_buf().await.is_ok_and(|buffer| !buffer.is_empty()) {
        std::future::pending::<()>().await;
    }
    io::ErrorKind::UnexpectedEof.into()
}
