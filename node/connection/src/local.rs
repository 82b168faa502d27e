//! The Unix socket for commands. Any local user may connect; the caller is identified by its peer
//! credentials.

use std::fs::{self, Permissions};
use std::hash::Hash;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use hansa_api::RpcResult;
use hansa_model::frame::{self, HANDSHAKE_HEADER};
use hansa_model::{Caller, RequestError, Version};
use hansa_transport::frames;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::CallerCache;

/// Maximum number of open connections per uid on one socket.
const MAX_CONNECTIONS_PER_USER: usize = 1024;

pub struct LocalSocket(std::os::unix::net::UnixListener);

impl LocalSocket {
    /// Binds `path`. Replaces a stale socket file, but fails if another process is listening on it.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let bind = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            if fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket()) {
                if std::os::unix::net::UnixStream::connect(path).is_ok() {
                    return Err(io::Error::new(
                        ErrorKind::AddrInUse,
                        "another process is listening on the socket",
                    ));
                }
                fs::remove_file(path)?;
            }
            let listener = std::os::unix::net::UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            listener.set_nonblocking(true)?;
            Ok(Self(listener))
        };
        bind().map_err(|cause: io::Error| {
            io::Error::new(cause.kind(), format!("cannot listen on {}: {cause}", path.display()))
        })
    }

    /// Spawns a task running `handler` for each connection. Returns only if the socket cannot be
    /// registered with the runtime.
    pub async fn serve_connections<HandlerFuture: Future<Output = ()> + Send>(
        self,
        handler: impl FnOnce(Caller, UnixStream) -> HandlerFuture + Clone + Send + 'static,
    ) -> io::Error {
        let listener = match UnixListener::from_std(self.0) {
            Ok(listener) => listener,
            Err(error) => return error,
        };
        // Limits each uid to a quarter of the process's file descriptors.
        let descriptor_limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let limiter =
            ConnectionLimiter::new(MAX_CONNECTIONS_PER_USER.min(descriptor_limit as usize / 4));
        let caller_cache = CallerCache::default();
        loop {
            let accepted = listener.accept().await;
            match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream))) {
                Ok((uid, stream)) => {
                    let (permit, caller_cache, handler) =
                        (limiter.try_acquire(uid), caller_cache.clone(), handler.clone());
                    tokio::spawn(async move {
                        let Some(_permit) = permit else { return reject_over_limit(stream).await };
                        match caller_cache.get_by_uid(uid).await {
                            Ok(caller) => handler(caller, stream).await,
                            Err(error) => reject_connection(stream, error).await,
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection on the command socket");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Raises the soft `RLIMIT_NOFILE` to the hard limit, for this process and its children.
    pub fn raise_descriptor_limit() -> io::Result<()> {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
    }
}

/// Sends the handshake header and responds to the first request with `error`.
pub async fn reject_connection(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    error: RequestError,
) {
    if stream.write_all(&HANDSHAKE_HEADER).await.is_ok() {
        reject_request(stream, Version::FIRST, error).await;
    }
}

/// Responds to the next request with `error` without decoding it, then closes the connection.
pub async fn reject_request(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    version: Version,
    error: RequestError,
) {
    let _ = tokio::time::timeout(Duration::from_secs(5), async {
        let mut bytes = Vec::new();
        frame::append_frame_in_version(&RpcResult::Err(error), version, &mut bytes).ok()?;
        stream.write_all(&bytes).await.ok()?;
        stream.shutdown().await.ok()?;
        // Drain the input: the client reads the response only after it has written its request.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok()
    })
    .await;
}

#[derive(Debug, thiserror::Error)]
#[error("the per-user connection limit of the command socket is reached")]
struct ConnectionLimitError;

/// Rejects a client that is over its connection limit, without waiting for its request, so that the
/// descriptor is released immediately.
async fn reject_over_limit(mut stream: UnixStream) {
    let error = RequestError::from_conflict(ConnectionLimitError);
    let _ = frames::write_handshake_header_and_frame(
        &mut stream,
        Version::FIRST,
        &RpcResult::Err(error),
    )
    .await;
}

/// Limits the number of concurrent connections per key.
pub struct ConnectionLimiter<Key> {
    counts: Arc<DashMap<Key, usize>>,
    limit: usize,
}

/// One counted connection, released on drop.
pub struct ConnectionPermit<Key: Eq + Hash> {
    counts: Arc<DashMap<Key, usize>>,
    key: Key,
}

impl<Key: Eq + Hash + Clone> ConnectionLimiter<Key> {
    pub fn new(limit: usize) -> Self {
        Self { counts: Arc::default(), limit }
    }

    pub fn try_acquire(&self, key: Key) -> Option<ConnectionPermit<Key>> {
        let mut count = self.counts.entry(key.clone()).or_default();
        (*count < self.limit).then(|| {
            *count += 1;
            ConnectionPermit { counts: self.counts.clone(), key }
        })
    }
}

impl<Key: Eq + Hash> Drop for ConnectionPermit<Key> {
    fn drop(&mut self) {
        self.counts.remove_if_mut(&self.key, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}
