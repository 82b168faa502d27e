//! Connects to a site through any of its sockets, and retries requests across a failover or
//! restart.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use hansa_api::{
    DEFAULT_SOCKETS, JobAction, OperatorRequest, Request, Response, RpcResult, SOCKET_VARIABLE,
    ServerRequest, UNDECODABLE_REQUEST, UserRequest,
};
use hansa_model::frame::{self, FrameError, HANDSHAKE_HEADER};
use hansa_model::{RequestError, Version, codec};
use nix::sys::socket::{MsgFlags, send};

use crate::ClientError;
use crate::subprocess::{KerberosEndpoint, SERVER_VARIABLE, VERIFIER_VARIABLE};

/// Timeout for the server's handshake header, after which the next socket is tried.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// Time limit for the response to an idempotent request that does not block.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to retry when a socket exists but refuses connections, as during a restart.
const RESTART_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to retry once a connection to the site has succeeded.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to retry a request that waits for a job, since the job survives server restarts.
const WAIT_RETRY_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A way to connect to a site. Transports other than a local socket relay through a socket pair.
pub trait Endpoint: Send + Sync {
    /// `ConnectionRefused` is treated as a restart in progress, and any other error as an absent
    /// site.
    fn connect(&self) -> io::Result<UnixStream>;
    fn get_name(&self) -> String;
}

impl Endpoint for PathBuf {
    fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self)
    }

    fn get_name(&self) -> String {
        self.display().to_string()
    }
}

/// One user's client for a site. It connects at the first request and reconnects as needed.
pub struct Client {
    endpoints: Arc<[Box<dyn Endpoint>]>,
    /// Index of the endpoint in use, or of the next one to try.
    endpoint_index: usize,
    connection: Option<UnixStream>,
    /// The format version of requests on `connection`.
    version: Version,
    has_connected: bool,
    /// The path of the user's client-side verifier script.
    pub(crate) verifier: Option<OsString>,
}

/// The failure of one attempt to send a request.
enum SendError {
    NotDelivered(io::Error),
    NoResponse(io::Error),
    NoLeader,
    /// The server did not process the request. Contains the newest version that the server can
    /// decode.
    OlderServer(Version),
    Permanent(ClientError),
}

impl Client {
    /// Creates a client for the site named by `HANSA_SERVER` or `HANSA_SOCKET`, or else the local
    /// site.
    pub fn from_environment() -> Self {
        let get_variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let client = match (get_variable(SERVER_VARIABLE), get_variable(SOCKET_VARIABLE)) {
            (Some(servers), _) => Self::from_endpoints(vec![Box::new(KerberosEndpoint(
                servers.display().to_string(),
            ))]),
            (None, Some(sockets)) => Self::from_socket_paths(env::split_paths(&sockets)),
            (None, None) => Self::from_socket_paths(DEFAULT_SOCKETS),
        };
        Self { verifier: get_variable(VERIFIER_VARIABLE), ..client }
    }

    pub fn from_socket_paths(sockets: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self::from_endpoints(sockets.into_iter().map(|path| Box::new(path.into()) as _).collect())
    }

    pub fn from_endpoints(endpoints: Vec<Box<dyn Endpoint>>) -> Self {
        Self {
            endpoints: endpoints.into(),
            endpoint_index: 0,
            connection: None,
            version: Version::CURRENT,
            has_connected: false,
            verifier: None,
        }
    }

    /// Returns a client for the same site that opens its own connection, for example for another
    /// thread.
    pub fn clone_disconnected(&self) -> Self {
        Self {
            endpoints: self.endpoints.clone(),
            connection: None,
            verifier: self.verifier.clone(),
            ..*self
        }
    }

    /// Sends `request`, retrying while that is safe and the retry timeout has not expired.
    pub(crate) fn send_with_retries(&mut self, request: &Request) -> Result<Response, ClientError> {
        let mut retry_timeout = Duration::ZERO;
        let mut failing_since = None;
        let mut retry_delay = Duration::from_millis(5);
        loop {
            let mut cause = String::from("no socket is configured");
            for _ in 0..self.endpoints.len() {
                let started_at = Instant::now();
                cause = match self.send_with_version_fallback(request) {
                    Ok(response) => return Ok(response),
                    Err(SendError::Permanent(error)) => return Err(error),
                    Err(SendError::NoResponse(error)) if !is_idempotent(request) => {
                        return Err(ClientError::Interrupted(error));
                    }
                    Err(SendError::NoResponse(error)) => {
                        if is_blocking_request(request) && started_at.elapsed() > HANDSHAKE_TIMEOUT
                        {
                            failing_since = None;
                        }
                        error.to_string()
                    }
                    Err(SendError::NotDelivered(error)) => {
                        if error.kind() == ErrorKind::ConnectionRefused {
                            retry_timeout = retry_timeout.max(RESTART_RETRY_TIMEOUT);
                        }
                        error.to_string()
                    }
                    Err(SendError::NoLeader) => RequestError::NoLeader.to_string(),
                    Err(SendError::OlderServer(version)) => {
                        format!("the server has changed to format version {version}")
                    }
                };
                self.endpoint_index = (self.endpoint_index + 1) % self.endpoints.len();
            }
            if self.has_connected {
                retry_timeout =
                    if is_blocking_request(request) { WAIT_RETRY_TIMEOUT } else { RETRY_TIMEOUT };
            }
            if failing_since.get_or_insert_with(Instant::now).elapsed() >= retry_timeout {
                if self.has_connected && matches!(request, Request::User(UserRequest::Submit(_))) {
                    cause.push_str(
                        "; the job may have been accepted, so check the queue before resubmitting",
                    );
                }
                let names: Vec<_> =
                    self.endpoints.iter().map(|endpoint| endpoint.get_name()).collect();
                return Err(ClientError::Unreachable { server: names.join(":"), cause });
            }
            thread::sleep(retry_delay);
            retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
        }
    }

    /// Sends a request that turns the connection into a raw byte stream, and returns that stream.
    pub fn open_stream(&mut self, request: Request) -> Result<UnixStream, ClientError> {
        match (self.send_request(request)?, self.connection.take()) {
            (Response::Done, Some(stream)) => {
                stream.set_read_timeout(None).map_err(ClientError::Interrupted)?;
                Ok(stream)
            }
            _ => Err(ClientError::UnexpectedResponse),
        }
    }

    /// Sends `request`, falling back to the server's format version if needed. Each new connection
    /// starts at the current version, since it may reach a different server.
    fn send_with_version_fallback(&mut self, request: &Request) -> Result<Response, SendError> {
        if self.connection.is_none() {
            self.version = Version::CURRENT;
        }
        match self.try_send_request(request) {
            Err(SendError::OlderServer(version)) => {
                self.version = version;
                self.try_send_request(request)
            }
            result => result,
        }
    }

    fn try_send_request(&mut self, request: &Request) -> Result<Response, SendError> {
        let mut bytes = HANDSHAKE_HEADER.to_vec();
        frame::append_frame_in_version(request, self.version, &mut bytes).map_err(|error| {
            SendError::Permanent(match error {
                FrameError::Encode(error) => ClientError::OlderServer(error),
                error => ClientError::Protocol(error),
            })
        })?;
        let (handshake_header, request_bytes) = bytes.split_at(HANDSHAKE_HEADER.len());
        let (mut stream, unsent) = match self.connection.take() {
            Some(stream) => (stream, request_bytes),
            None => {
                let stream = self.endpoints[self.endpoint_index].connect();
                let mut stream = stream.map_err(SendError::NotDelivered)?;
                self.has_connected = true;
                // A stalled replica would process the request when it resumes, so only an
                // idempotent request may be sent before the server's handshake header is received.
                let is_pipelined = is_idempotent(request);
                exchange_handshake_headers(
                    &mut stream,
                    if is_pipelined { &bytes } else { handshake_header },
                )?;
                (stream, if is_pipelined { &[] } else { request_bytes })
            }
        };
        let read_timeout =
            (is_idempotent(request) && !is_blocking_request(request)).then_some(RESPONSE_TIMEOUT);
        stream.set_read_timeout(read_timeout).map_err(SendError::NotDelivered)?;
        send_all(&stream, unsent).map_err(SendError::NotDelivered)?;
        match read_response(&mut stream) {
            Ok((Err(RequestError::NoLeader), _)) => Err(SendError::NoLeader),
            Ok((Err(RequestError::BadValue { attribute, .. }), version))
                if attribute == UNDECODABLE_REQUEST && version < self.version =>
            {
                Err(SendError::OlderServer(version))
            }
            Ok((response, _)) => {
                // A server may close the connection after rejecting a stream.
                if response.is_ok() || !matches!(request, Request::OpenStream { .. }) {
                    self.connection = Some(stream);
                }
                response.map_err(|error| SendError::Permanent(error.into()))
            }
            Err(FrameError::Io(error)) => Err(SendError::NoResponse(error)),
            Err(error) => Err(SendError::Permanent(ClientError::Protocol(error))),
        }
    }
}

fn read_response(stream: &mut UnixStream) -> Result<(RpcResult, Version), FrameError> {
    let body = frame::read_body(stream)?;
    Ok((codec::decode(&body)?, codec::get_version(&body)))
}

fn exchange_handshake_headers(stream: &mut UnixStream, bytes: &[u8]) -> Result<(), SendError> {
    stream.set_write_timeout(Some(RESPONSE_TIMEOUT)).map_err(SendError::NotDelivered)?;
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT)).map_err(SendError::NotDelivered)?;
    // A process that is not a Hansa server may close early. Check its handshake header before
    // reporting a send error.
    let sent = send_all(stream, bytes);
    let mut handshake_header = [0; HANDSHAKE_HEADER.len()];
    stream.read_exact(&mut handshake_header).map_err(SendError::NotDelivered)?;
    frame::parse_handshake(handshake_header)
        .map_err(|error| SendError::Permanent(ClientError::Protocol(error)))?;
    sent.and_then(|()| stream.set_write_timeout(None)).map_err(SendError::NotDelivered)
}

/// Like `write_all`, but never raises SIGPIPE, which commands leave fatal for their standard
/// output.
pub(crate) fn send_all(stream: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match send(stream.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Whether sending `request` twice has the same effect as sending it once.
fn is_idempotent(request: &Request) -> bool {
    match request {
        Request::User(UserRequest::ControlJobs {
            action: JobAction::Signal(_) | JobAction::Rerun,
            ..
        })
        | Request::User(UserRequest::Extend { .. }) => false,
        Request::User(_) | Request::OpenStream { .. } => true,
        Request::Operator(request) => {
            matches!(
                request,
                OperatorRequest::Policy
                    | OperatorRequest::JoinTokens(())
                    | OperatorRequest::AccountLeases(())
            )
        }
        Request::Server(request) => {
            matches!(
                request,
                ServerRequest::Replicas
                    | ServerRequest::RemoveReplica(_)
                    | ServerRequest::CaStatus(())
                    | ServerRequest::RotateCa(_)
                    | ServerRequest::AuditPolicy(_)
                    | ServerRequest::Certificates
                    | ServerRequest::Url
                    | ServerRequest::ProveFileAccess(())
            )
        }
    }
}

fn is_blocking_request(request: &Request) -> bool {
    matches!(request, Request::User(UserRequest::Wait { .. }) | Request::OpenStream { .. })
}
