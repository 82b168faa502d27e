//! HTTP equivalents of `qdel`, `qhold`, `qrls`, `qsig`, `qrerun`, `qextend` and `hansa redeliver`.

use axum::Json;
use axum::extract::{Path, Query};
use hansa_api::{JobAction, StreamKind};
use hansa_model::{Holds, JobRef};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult, to_duration_ms};
use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    (OpenApiRouter::new()
        .routes(routes!(delete_job))
        .routes(routes!(hold_job))
        .routes(routes!(release_job)))
    .routes(routes!(signal_job))
    .routes(routes!(rerun_job))
    .routes(routes!(extend_job))
    .routes(routes!(retry_stage_out))
}

async fn apply_job_action(
    session: HttpSession,
    id: &str,
    action: JobAction,
) -> JsonResult<OperationResult> {
    let id: JobRef = id.parse()?;
    let result = session.run_with_client(move |client| {
        Ok(client.apply_job_action(&[id], action)?.into_iter().collect::<Result<(), _>>()?)
    });
    result.await.map(|()| Json(OperationResult::default()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct HoldParams {
    /// The hold type. Defaults to `user`. `operator` and `system` require the operator role.
    #[param(inline)]
    kind: Option<HoldKind>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum HoldKind {
    User,
    Operator,
    System,
}

impl From<HoldParams> for Holds {
    fn from(params: HoldParams) -> Self {
        match params.kind {
            None | Some(HoldKind::User) => Self::USER,
            Some(HoldKind::Operator) => Self { operator: true, ..Self::default() },
            Some(HoldKind::System) => Self { system: true, ..Self::default() },
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Signal)]
struct SignalRequest {
    /// A signal name or number.
    #[schema(example = "USR1")]
    signal: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Extension)]
struct ExtendWalltimeRequest {
    by_s: u32,
}

/// Delete a job, an array or a task
#[utoipa::path(delete, operation_id = "delete", path = "/jobs/{id}", tag = "jobs", responses((status = OK, body = OperationResult)))]
async fn delete_job(session: HttpSession, Path(id): Path<String>) -> JsonResult<OperationResult> {
    apply_job_action(session, &id, JobAction::Delete).await
}

/// Hold a job so that it does not start
#[utoipa::path(post, operation_id = "hold", path = "/jobs/{id}/hold", tag = "jobs", params(HoldParams), responses((status = OK, body = OperationResult)))]
async fn hold_job(
    session: HttpSession,
    Path(id): Path<String>,
    Query(params): Query<HoldParams>,
) -> JsonResult<OperationResult> {
    apply_job_action(session, &id, JobAction::Hold(params.into())).await
}

/// Release a hold, or retry a job in the error state
#[utoipa::path(post, operation_id = "release", path = "/jobs/{id}/release", tag = "jobs", params(HoldParams), responses((status = OK, body = OperationResult)))]
async fn release_job(
    session: HttpSession,
    Path(id): Path<String>,
    Query(params): Query<HoldParams>,
) -> JsonResult<OperationResult> {
    apply_job_action(session, &id, JobAction::Release(params.into())).await
}

/// Signal a running job
#[utoipa::path(post, operation_id = "signal", path = "/jobs/{id}/signal", tag = "jobs", responses((status = OK, body = OperationResult)))]
async fn signal_job(
    session: HttpSession,
    Path(id): Path<String>,
    Json(SignalRequest { signal }): Json<SignalRequest>,
) -> JsonResult<OperationResult> {
    let unknown = || ApiError::new_bad_request(format!("unknown signal {signal:?}"));
    apply_job_action(
        session,
        &id,
        JobAction::Signal(hansa_client::parse_signal(&signal).ok_or_else(unknown)?),
    )
    .await
}

/// Stop a running job and requeue it
#[utoipa::path(post, operation_id = "rerun", path = "/jobs/{id}/rerun", tag = "jobs", responses((status = OK, body = OperationResult)))]
async fn rerun_job(session: HttpSession, Path(id): Path<String>) -> JsonResult<OperationResult> {
    apply_job_action(session, &id, JobAction::Rerun).await
}

/// Extend a running job's walltime
#[utoipa::path(post, operation_id = "extend", path = "/jobs/{id}/extend", tag = "jobs", responses((status = OK, body = OperationResult)))]
async fn extend_job(
    session: HttpSession,
    Path(id): Path<String>,
    Json(extension): Json<ExtendWalltimeRequest>,
) -> JsonResult<OperationResult> {
    let id: JobRef = id.parse()?;
    session
        .run_with_client(move |client| {
            Ok(client.extend_walltime(&id, to_duration_ms(extension.by_s))?)
        })
        .await?;
    Ok(Json(OperationResult::default()))
}

/// Retry a job's failed stage-out
#[utoipa::path(post, operation_id = "redeliver", path = "/jobs/{id}/redeliver", tag = "jobs", responses((status = OK, body = OperationResult)))]
async fn retry_stage_out(
    session: HttpSession,
    Path(id): Path<String>,
) -> JsonResult<OperationResult> {
    let id: JobRef = id.parse()?;
    session
        .run_with_client(move |client| {
            Ok(client.open_job_stream(&id, None, StreamKind::Redeliver)?)
        })
        .await?;
    Ok(Json(OperationResult::default()))
}
