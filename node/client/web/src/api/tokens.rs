//! Sign-in and token revocation. An ordinary token cannot issue another, so a stolen one is useless
//! after it expires or is revoked.

use std::net::SocketAddr;

use axum::Json;
use axum::extract::{ConnectInfo, DefaultBodyLimit, Path, State};
use hansa_client::{ApiTokenKind, Client};
use hansa_model::{DurationMs, TokenNumber};
use hansa_views::ApiToken;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult};
use crate::SharedHttpBackend;
use crate::session::HttpSession;

/// Validity period of a browser session token: somewhat longer than a working day.
const SESSION_TOKEN_VALIDITY: DurationMs = DurationMs::from_secs(12 * 3600);

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    // The sign-in body is the only one read before authentication, so its size is limited.
    OpenApiRouter::new()
        .routes(routes!(create_session_token))
        .layer(DefaultBodyLimit::max(1024))
        .routes(routes!(list_tokens))
        .routes(routes!(revoke_token))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Link)]
struct SignInRequest {
    /// The text after `#sign-in=` in a link from `hansa web`.
    secret: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = SignedIn)]
struct SignInResponse {
    secret: String,
    token: ApiToken,
}

/// Exchange a single-use sign-in link for a token
#[utoipa::path(post, operation_id = "sign_in", path = "/session", tag = "tokens", security(()), responses((status = OK, body = SignInResponse)))]
async fn create_session_token(
    State(backend): State<SharedHttpBackend>,
    ConnectInfo(client_address): ConnectInfo<SocketAddr>,
    Json(request): Json<SignInRequest>,
) -> JsonResult<SignInResponse> {
    let session = HttpSession::from_secret(&backend, &request.secret, true, client_address)?;
    let kind = ApiTokenKind::InExchangeFor(session.secret_digest());
    let (secret, token) = session
        .run_with_client(move |client| {
            Ok(client.issue_token(kind, "browser", SESSION_TOKEN_VALIDITY)?)
        })
        .await?;
    Ok(Json(SignInResponse { secret, token: token.into() }))
}

/// List the caller's tokens, or all tokens for an operator
#[utoipa::path(get, operation_id = "tokens", path = "/tokens", tag = "tokens", responses((status = OK, body = Vec<ApiToken>)))]
async fn list_tokens(session: HttpSession) -> JsonResult<Vec<ApiToken>> {
    session.fetch_list(Client::list_tokens).await
}

/// Revoke a token
#[utoipa::path(delete, operation_id = "revoke", path = "/tokens/{id}", tag = "tokens", responses((status = OK, body = OperationResult)))]
async fn revoke_token(session: HttpSession, Path(id): Path<u64>) -> JsonResult<OperationResult> {
    session
        .run_with_client(move |client| Ok(client.revoke_token(TokenNumber(id))?))
        .await
        .map(|()| Json(OperationResult::default()))
}
