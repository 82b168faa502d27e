//! Read-only endpoints for the site and the grid, available to any user.

use axum::Json;
use hansa_client::Client;
use hansa_reports::Diagnostic;
use hansa_views::{
    ActiveTransfer, FairshareEntry, LoadPoint, PendingClass, PlannedStart, Queue, Replica, Site,
    SiteStatus,
};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::JsonResult;
use crate::SharedHttpBackend;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new()
        .routes(routes!(get_status))
        .routes(routes!(list_diagnostics))
        .routes(routes!(list_queues))
        .routes(routes!(list_sites))
        .routes(routes!(list_shares))
        .routes(routes!(list_pending_classes))
        .routes(routes!(list_planned_starts))
        .routes(routes!(list_load_samples))
        .routes(routes!(list_transfers))
        .routes(routes!(list_replicas))
}

/// Get the site's status, its job counts, and the caller's user name and role
#[utoipa::path(get, operation_id = "status", path = "/status", tag = "site", responses((status = OK, body = SiteStatus)))]
async fn get_status(session: HttpSession) -> JsonResult<SiteStatus> {
    session.run_with_client(|client| Ok(Json(client.get_server_info()?.into()))).await
}

/// List conditions that need an operator's attention, most severe first
#[utoipa::path(get, operation_id = "findings", path = "/findings", tag = "site", responses((status = OK, body = Vec<Diagnostic>)))]
async fn list_diagnostics(session: HttpSession) -> JsonResult<Vec<Diagnostic>> {
    session.fetch_list(hansa_reports::collect_diagnostics).await
}

/// List the queues, and the other member sites of global queues
#[utoipa::path(get, operation_id = "queues", path = "/queues", tag = "site", responses((status = OK, body = Vec<Queue>)))]
async fn list_queues(session: HttpSession) -> JsonResult<Vec<Queue>> {
    session.fetch_list(Client::list_queues).await
}

/// List the known sites, starting with the local site
#[utoipa::path(get, operation_id = "sites", path = "/sites", tag = "site", responses((status = OK, body = Vec<Site>)))]
async fn list_sites(session: HttpSession) -> JsonResult<Vec<Site>> {
    session.fetch_list(Client::list_sites).await
}

/// List the fairshare entitlement and usage of each user and group
#[utoipa::path(get, operation_id = "shares", path = "/shares", tag = "site", responses((status = OK, body = Vec<FairshareEntry>)))]
async fn list_shares(session: HttpSession) -> JsonResult<Vec<FairshareEntry>> {
    session.fetch_list(Client::list_shares).await
}

/// List the 1000 longest-waiting classes of pending jobs, with their pending reasons
#[utoipa::path(get, operation_id = "backlog", path = "/backlog", tag = "site", responses((status = OK, body = Vec<PendingClass>)))]
async fn list_pending_classes(session: HttpSession) -> JsonResult<Vec<PendingClass>> {
    session.fetch_list(Client::list_pending_classes).await
}

/// List the backfill reservations of pending jobs
#[utoipa::path(get, operation_id = "plan", path = "/plan", tag = "site", responses((status = OK, body = Vec<PlannedStart>)))]
async fn list_planned_starts(session: HttpSession) -> JsonResult<Vec<PlannedStart>> {
    session.fetch_list(Client::list_planned_starts).await
}

/// List samples of load and pending jobs since the current leader was elected
#[utoipa::path(get, operation_id = "load", path = "/load", tag = "site", responses((status = OK, body = Vec<LoadPoint>)))]
async fn list_load_samples(session: HttpSession) -> JsonResult<Vec<LoadPoint>> {
    session.fetch_list(Client::list_load_samples).await
}

/// List the jobs with an incomplete file transfer
#[utoipa::path(get, operation_id = "transfers", path = "/transfers", tag = "site", responses((status = OK, body = Vec<ActiveTransfer>)))]
async fn list_transfers(session: HttpSession) -> JsonResult<Vec<ActiveTransfer>> {
    session.fetch_list(Client::list_transfers).await
}

/// List the server's replicas
#[utoipa::path(get, operation_id = "replicas", path = "/replicas", tag = "site", responses((status = OK, body = Vec<Replica>)))]
async fn list_replicas(session: HttpSession) -> JsonResult<Vec<Replica>> {
    session.fetch_list(Client::list_replicas).await
}
