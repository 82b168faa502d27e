//! The JSON body of every error response, and the security headers that keep user-supplied text
//! from being interpreted as a page.

use axum::Json;
use axum::body::to_bytes;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hansa_client::ClientError;
use hansa_model::{RequestError, ValueError};
use serde::Serialize;
use utoipa::ToSchema;

const CSP_HEADER_VALUE: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Problem)]
pub(crate) struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// The error message, as the commands would print it.
    error: String,
}

impl ApiError {
    fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self { status, error: cause.to_string() }
    }

    pub fn new_bad_request(cause: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub fn new_not_found(cause: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, cause)
    }

    pub fn new_internal_error(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn new_unauthenticated() -> Self {
        let cause = "the bearer token is missing, expired or revoked; create one with `hansa web`";
        Self::new(StatusCode::UNAUTHORIZED, cause)
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        use RequestError::*;
        let status = match error {
            UnknownJob(_) | UnknownNode(_) | UnknownSite(_) | UnknownReservation(_) => {
                StatusCode::NOT_FOUND
            }
            Unauthorized(_) | FileProofRequired(_) => StatusCode::FORBIDDEN,
            Finished(_) | WrongState(_) | Running { .. } | NotRerunnable(_) | Conflict(_) => {
                StatusCode::CONFLICT
            }
            RateLimited(_) => StatusCode::TOO_MANY_REQUESTS,
            TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Unreachable(_) | NoLeader => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}

impl From<ClientError> for ApiError {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Rejected(error) => error.into(),
            ClientError::Stream(_) => Self::new(StatusCode::CONFLICT, error),
            ClientError::Protocol(hansa_model::frame::FrameError::TooLarge(_)) => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, error)
            }
            ClientError::Unreachable { .. } | ClientError::Interrupted(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            _ => Self::new_internal_error(error),
        }
    }
}

impl From<ValueError> for ApiError {
    fn from(error: ValueError) -> Self {
        Self::new_bad_request(error)
    }
}

impl From<hansa_directives::Error> for ApiError {
    fn from(error: hansa_directives::Error) -> Self {
        Self::new_bad_request(error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(self)).into_response()
    }
}

/// Adds the security headers to every response, and converts axum's plain-text rejections to JSON.
pub(crate) async fn finalize_response(mut response: Response) -> Response {
    let is_text = response
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|value| value.as_bytes().starts_with(b"text/"));
    if response.status().is_client_error() && is_text {
        let status = response.status();
        let cause = to_bytes(response.into_body(), 1 << 16).await.unwrap_or_default();
        response = ApiError::new(status, String::from_utf8_lossy(&cause)).into_response();
    }
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, CSP_HEADER_VALUE),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
