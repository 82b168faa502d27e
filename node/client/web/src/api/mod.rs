//! The `/api/v1` routes. The first line of each handler's doc comment is its summary in the OpenAPI
//! document.

mod clusters;
mod events;
mod job_control;
mod jobs;
mod membership;
mod nodes;
mod policy_and_accounting;
mod reservations;
mod site;
mod streams;
mod submit;
mod tokens;

use axum::Json;
use hansa_api::OperatorRequest;
use hansa_model::{DurationMs, TimestampMs};
use hansa_views::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;

use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

type JsonResult<T> = Result<Json<T>, ApiError>;

pub(crate) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    let routers = [
        jobs::build_routes(),
        submit::build_routes(),
        job_control::build_routes(),
        streams::build_routes(),
        events::build_routes(),
        site::build_routes(),
        nodes::build_routes(),
        reservations::build_routes(),
        clusters::build_routes(),
        membership::build_routes(),
        policy_and_accounting::build_routes(),
        tokens::build_routes(),
    ];
    OpenApiRouter::new()
        .nest("/api/v1", routers.into_iter().fold(OpenApiRouter::new(), OpenApiRouter::merge))
}

/// The result of an operation that has completed and is durable.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = Done)]
struct OperationResult {
    /// The affected jobs, such as those that overlap a maintenance window.
    affected: Vec<String>,
    /// The verifier's corrections and warnings.
    notes: Vec<String>,
}

async fn apply_operator_request(
    session: HttpSession,
    request: OperatorRequest,
) -> JsonResult<OperationResult> {
    let jobs = session.run_with_client(|client| Ok(client.apply_operator_change(request)?)).await?;
    let affected = jobs.iter().map(ToString::to_string).collect();
    Ok(Json(OperationResult { affected, ..OperationResult::default() }))
}

fn to_timestamp_ms(timestamp: Timestamp) -> TimestampMs {
    TimestampMs(timestamp.0.as_millisecond())
}

fn to_duration_ms(seconds: u32) -> DurationMs {
    DurationMs::from_secs(seconds.into())
}

/// Parses a comma-separated query parameter such as `a,b`.
fn parse_comma_separated<T: std::str::FromStr>(text: Option<&str>) -> Result<Vec<T>, T::Err> {
    text.into_iter()
        .flat_map(|text| text.split(','))
        .filter(|item| !item.is_empty())
        .map(str::parse)
        .collect()
}
