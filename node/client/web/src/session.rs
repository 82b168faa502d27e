//! Authenticates an HTTP request, and provides a client that acts as its caller.
//!
//! Tokens are accepted only in the `Authorization` header. A cookie would be sent to every other
//! port of the host, and would allow cross-site request forgery.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use axum::Json;
use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use hansa_api::TokenView;
use hansa_client::{Client, Endpoint, compute_token_digest};
use hansa_model::{Caller, Digest, Intermediary, TimestampMs};

use crate::SharedHttpBackend;
use crate::error::ApiError;

/// Lifetime of a cached client. It is short because a connection keeps the groups that its caller
/// had when the connection was opened.
const CLIENT_CACHE_TTL: Duration = Duration::from_secs(1);

thread_local! {
    /// Connecting costs more than most requests, so each thread caches its last client.
    static CACHED_CLIENT: Cell<Option<CachedClient>> = const { Cell::new(None) };
}

struct CachedClient {
    secret_digest: Digest,
    created_at: Instant,
    client: Client,
}

#[derive(Clone)]
pub(crate) struct HttpSession {
    backend: SharedHttpBackend,
    secret_digest: Digest,
    pub caller: Caller,
}

impl HttpSession {
    /// Authenticates `secret`. The token's `is_one_time` flag must equal the `is_one_time`
    /// argument.
    pub fn from_secret(
        backend: &SharedHttpBackend,
        secret: &str,
        is_one_time: bool,
        client_address: SocketAddr,
    ) -> Result<Self, ApiError> {
        let secret_digest = compute_token_digest(secret.trim());
        let token = find_unexpired_token(backend, &secret_digest)
            .filter(|token| token.is_one_time == is_one_time);
        let TokenView { id, holder: mut caller, node, .. } =
            token.ok_or_else(ApiError::new_unauthenticated)?;
        caller.source.host =
            format!("{} (API token {id})", client_address.ip().to_canonical()).into();
        caller.source.intermediary = node.map(Intermediary::Node);
        Ok(Self { backend: backend.clone(), secret_digest, caller })
    }

    pub fn secret_digest(&self) -> Digest {
        self.secret_digest
    }

    /// Whether the token is still valid. Long-running responses check this repeatedly.
    pub fn is_valid(&self) -> bool {
        find_unexpired_token(&self.backend, &self.secret_digest).is_some()
    }

    /// Runs `task` with a client on a blocking thread, since the client blocks.
    pub async fn run_with_client<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Client) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let session = self.clone();
        let join_handle = tokio::task::spawn_blocking(move || {
            let is_reusable = |entry: &CachedClient| {
                entry.secret_digest == session.secret_digest
                    && entry.created_at.elapsed() < CLIENT_CACHE_TTL
            };
            let mut cached =
                CACHED_CLIENT.take().filter(is_reusable).unwrap_or_else(|| CachedClient {
                    secret_digest: session.secret_digest,
                    created_at: Instant::now(),
                    client: Client::from_endpoints(vec![Box::new(session)]),
                });
            let result = task(&mut cached.client);
            CACHED_CLIENT.set(Some(cached));
            result
        });
        join_handle.await.map_err(ApiError::new_internal_error)?
    }

    /// Fetches a list with `fetch` and converts its items to their public JSON type.
    pub async fn fetch_list<View: Send + 'static, Output: From<View>>(
        &self,
        fetch: impl FnOnce(&mut Client) -> Result<Vec<View>, hansa_client::ClientError> + Send + 'static,
    ) -> Result<Json<Vec<Output>>, ApiError> {
        let views = self.run_with_client(|client| Ok(fetch(client)?)).await?;
        Ok(Json(views.into_iter().map(Output::from).collect()))
    }
}

fn find_unexpired_token(backend: &SharedHttpBackend, secret_digest: &Digest) -> Option<TokenView> {
    backend
        .find_token(secret_digest)
        .filter(|token| token.expires_at > TimestampMs::from(SystemTime::now()))
}

impl Endpoint for HttpSession {
    fn connect(&self) -> io::Result<UnixStream> {
        self.backend.clone().connect_as(self.caller.clone())
    }

    fn get_name(&self) -> String {
        "of this site".into()
    }
}

impl FromRequestParts<SharedHttpBackend> for HttpSession {
    type Rejection = ApiError;

    async fn from_request_parts(
        request: &mut Parts,
        backend: &SharedHttpBackend,
    ) -> Result<Self, ApiError> {
        let header = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        match header.and_then(|header| header.split_once(' ')) {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => {
                let ConnectInfo(client_address) =
                    *request.extensions.get().ok_or_else(ApiError::new_unauthenticated)?;
                Self::from_secret(backend, secret, false, client_address)
            }
            _ => Err(ApiError::new_unauthenticated()),
        }
    }
}
