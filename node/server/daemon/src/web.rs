//! Runs the HTTP listener of this replica. HTTP requests are handled as commands, so they are
//! relayed to the leader.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use hansa_api::TokenView;
use hansa_model::{Caller, Digest};
use hansa_web::{HttpBackend, HttpListener, WebError};

use crate::run::Server;
use crate::{ServerConfig, ServerError, commands};

/// Binds the HTTP listener. Scheduling does not need it, so a bind failure is fatal only if
/// `web.listen` is set.
pub(crate) fn bind_http_listener(
    config: &ServerConfig,
    address: &str,
) -> Result<Option<HttpListener>, ServerError> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    match config.web.bind_listener(host, config.listen.port()) {
        Err(error @ WebError::Listen { .. }) if config.web.listen.is_none() => {
            tracing::warn!(%error, "continuing without the dashboard and the HTTP API");
            Ok(None)
        }
        bound => Ok(Some(bound?)),
    }
}

pub(crate) fn start_http_server(server: &Arc<Server>, listener: HttpListener) {
    let server = server.clone();
    tokio::spawn(async move {
        if let Err(error) = listener.serve_requests(server).await {
            tracing::error!(%error, "the HTTP server has stopped");
        }
    });
}

impl HttpBackend for Server {
    fn find_token(&self, secret: &Digest) -> Option<TokenView> {
        self.status.borrow().trust.tokens.get(secret).cloned()
    }

    fn connect_as(self: Arc<Self>, caller: Caller) -> io::Result<UnixStream> {
        let (client_end, server_end) = UnixStream::pair()?;
        server_end.set_nonblocking(true)?;
        let server_end = tokio::net::UnixStream::from_std(server_end)?;
        // Look up the account again, so that a token loses groups that its owner has left and stops
        // working when the account is removed.
        tokio::spawn(async move {
            match self.caller_cache.refresh_groups(caller).await {
                Ok(caller) => commands::serve_or_relay(self, caller, server_end).await,
                Err(error) => hansa_connection::reject_connection(server_end, error).await,
            }
        });
        Ok(client_end)
    }
}
