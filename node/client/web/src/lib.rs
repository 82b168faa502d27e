//! The HTTP API, the dashboard and the metrics, served by the site's server process.
//!
//! An HTTP request is handled like a command: its token identifies the caller, and its handler uses
//! the same client as `qsub` and `hansa`. This crate never opens a user's file or accesses the
//! site's state directly.

mod api;
mod assets;
mod error;
mod listen;
mod metrics;
mod openapi;
mod session;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::routing::get;
use axum::{Json, Router, middleware};
use hansa_api::TokenView;
use hansa_model::limits::MAX_FRAME_BYTES;
use hansa_model::{Caller, Digest};
pub use listen::{HttpListener, WebConfig, WebError};

use crate::session::HttpSession;

/// The server that handles the HTTP API's requests.
pub trait HttpBackend: Send + Sync + 'static {
    fn find_token(&self, secret_digest: &Digest) -> Option<TokenView>;
    /// Opens a command connection authenticated as `caller`.
    fn connect_as(self: Arc<Self>, caller: Caller) -> io::Result<UnixStream>;
}

type SharedHttpBackend = Arc<dyn HttpBackend>;

fn build_router(backend: SharedHttpBackend) -> Router {
    let (api, openapi_document) =
        api::build_routes().routes(utoipa_axum::routes!(metrics::get_metrics)).split_for_parts();
    let openapi_document = Arc::new(openapi::complete_document(openapi_document));
    api.route("/openapi.json", get(|_: HttpSession| async move { Json(openapi_document) }))
        .merge(assets::build_routes())
        .fallback(|_: HttpSession| async { error::ApiError::new_not_found("unknown request path") })
        .layer(DefaultBodyLimit::max(MAX_FRAME_BYTES))
        .layer(middleware::map_response(error::finalize_response))
        .with_state(backend)
}
