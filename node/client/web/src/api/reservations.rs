//! HTTP equivalents of `pbs_rsub`, `pbs_rstat` and `pbs_rdel`.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use hansa_api::ReservationRequest;
use hansa_client::{Client, generate_idempotency_key};
use hansa_model::{JobSpec, ReservationNumber};
use hansa_views::{Reservation, Timestamp};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::submit::apply_alter_options;
use super::{JsonResult, OperationResult, to_duration_ms, to_timestamp_ms};
use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new()
        .routes(routes!(list_reservations, create_reservation))
        .routes(routes!(delete_reservation))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Wanted)]
struct CreateReservationRequest {
    name: Option<String>,
    start: Timestamp,
    duration_s: u32,
    /// The resource list, as for `qsub -l`.
    #[schema(example = "select=2:ncpus=4")]
    resources: String,
    /// Additional users who may submit to the reservation.
    #[serde(default)]
    users: Vec<String>,
}

/// List the advance reservations
#[utoipa::path(get, operation_id = "reservations", path = "/reservations", tag = "site", responses((status = OK, body = Vec<Reservation>)))]
async fn list_reservations(session: HttpSession) -> JsonResult<Vec<Reservation>> {
    session.fetch_list(Client::list_reservations).await
}

/// Create a reservation, which is confirmed or rejected immediately
#[utoipa::path(post, operation_id = "reserve", path = "/reservations", tag = "site", responses((status = CREATED, body = Reservation)))]
async fn create_reservation(
    session: HttpSession,
    Json(body): Json<CreateReservationRequest>,
) -> Result<(StatusCode, Json<Reservation>), ApiError> {
    let user = session.caller.name.clone();
    let created = session.run_with_client(move |client| {
        let mut default_spec = JobSpec::default();
        default_spec.files.submit_dir = "/".into();
        let (JobSpec { mut request, .. }, _) =
            apply_alter_options(&default_spec, &user, &["-l".into(), body.resources])?;
        request.walltime = to_duration_ms(body.duration_s);
        Ok(client.create_reservation(ReservationRequest {
            idempotency_key: generate_idempotency_key()?,
            name: body.name.map(Into::into),
            start: to_timestamp_ms(body.start),
            request,
            users: body.users.iter().map(|user| user.parse()).collect::<Result<_, _>>()?,
        })?)
    });
    Ok((StatusCode::CREATED, Json(created.await?.into())))
}

/// Delete a reservation and the jobs in it
#[utoipa::path(delete, operation_id = "unreserve", path = "/reservations/{number}", tag = "site", responses((status = OK, body = OperationResult)))]
async fn delete_reservation(
    session: HttpSession,
    Path(number): Path<u64>,
) -> JsonResult<OperationResult> {
    session
        .run_with_client(move |client| Ok(client.delete_reservation(ReservationNumber(number))?))
        .await
        .map(|()| Json(OperationResult::default()))
}
