//! HTTP equivalents of `hansa nodes` and `hansa node`.

use axum::Json;
use axum::extract::{Path, Query};
use hansa_api::{NodeAction, NodeView, OperatorRequest};
use hansa_views::{MaintenanceWindow, Node, NodeScope};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult, apply_operator_request, to_timestamp_ms};
use crate::SharedHttpBackend;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    (OpenApiRouter::new()
        .routes(routes!(list_nodes))
        .routes(routes!(remove_node))
        .routes(routes!(declare_node_lost)))
    .routes(routes!(drain_node, resume_node))
    .routes(routes!(set_node_scope))
    .routes(routes!(set_maintenance, clear_maintenance))
    .routes(routes!(add_to_maintenance_queue, remove_from_maintenance_queue))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct NodeListParams {
    /// A substring of the node name.
    name: Option<String>,
    /// Maximum number of nodes. Unlimited by default.
    limit: Option<u32>,
    /// The `next` value of the previous page.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct NodePage {
    nodes: Vec<Node>,
    /// The cursor of the next page, or null at the end.
    next: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Drain)]
struct DrainRequest {
    reason: String,
}

/// List the nodes by name
#[utoipa::path(get, operation_id = "nodes", path = "/nodes", tag = "site", params(NodeListParams), responses((status = OK, body = NodePage)))]
async fn list_nodes(
    session: HttpSession,
    Query(params): Query<NodeListParams>,
) -> JsonResult<NodePage> {
    let (substring, cursor) = (params.name.unwrap_or_default(), params.cursor.unwrap_or_default());
    let matches_params = |node: &NodeView| {
        node.name.as_str() >= cursor.as_str() && node.name.as_str().contains(&substring)
    };
    let mut matching = session
        .run_with_client(|client| Ok(client.list_nodes()?))
        .await?
        .into_iter()
        .filter(matches_params);
    let limit = params.limit.map_or(usize::MAX, |limit| limit as usize);
    let nodes = matching.by_ref().take(limit).map(Node::from).collect();
    Ok(Json(NodePage { nodes, next: matching.next().map(|node| node.name.to_string()) }))
}

async fn apply_node_action(
    session: HttpSession,
    node: &str,
    action: NodeAction,
) -> JsonResult<OperationResult> {
    apply_operator_request(session, OperatorRequest::Node { node: node.parse()?, action }).await
}

/// Drain a node so that it starts no new jobs
#[utoipa::path(put, operation_id = "drain", path = "/nodes/{node}/drain", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn drain_node(
    session: HttpSession,
    Path(node): Path<String>,
    Json(DrainRequest { reason }): Json<DrainRequest>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::Drain { reason }).await
}

/// Set a maintenance deadline or window that no user job may overlap
#[utoipa::path(put, operation_id = "plan_maintenance", path = "/nodes/{node}/maintenance", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn set_maintenance(
    session: HttpSession,
    Path(node): Path<String>,
    Json(window): Json<MaintenanceWindow>,
) -> JsonResult<OperationResult> {
    let window = hansa_model::MaintenanceWindow {
        from: to_timestamp_ms(window.from),
        until: window.until.map(to_timestamp_ms),
    };
    apply_node_action(session, &node, NodeAction::Maintenance(Some(window))).await
}

/// Resume a drained node
#[utoipa::path(delete, operation_id = "resume", path = "/nodes/{node}/drain", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn resume_node(
    session: HttpSession,
    Path(node): Path<String>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::Resume).await
}

/// Clear a node's maintenance
#[utoipa::path(delete, path = "/nodes/{node}/maintenance", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn clear_maintenance(
    session: HttpSession,
    Path(node): Path<String>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::Maintenance(None)).await
}

/// Assign a node exclusively to the maintenance queue
#[utoipa::path(put, operation_id = "give_to_maintenance_queue", path = "/nodes/{node}/maintenance-queue", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn add_to_maintenance_queue(
    session: HttpSession,
    Path(node): Path<String>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::MaintenanceQueue(true)).await
}

/// Return a node from the maintenance queue to its usual queues
#[utoipa::path(delete, operation_id = "take_from_maintenance_queue", path = "/nodes/{node}/maintenance-queue", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn remove_from_maintenance_queue(
    session: HttpSession,
    Path(node): Path<String>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::MaintenanceQueue(false)).await
}

/// Declare that no job is running on an unreachable node
#[utoipa::path(post, operation_id = "node_lost", path = "/nodes/{node}/lost", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn declare_node_lost(
    session: HttpSession,
    Path(node): Path<String>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::Lost).await
}

/// Set whose commands a node may relay
#[utoipa::path(put, path = "/nodes/{node}/scope", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn set_node_scope(
    session: HttpSession,
    Path(node): Path<String>,
    Json(scope): Json<NodeScope>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::SetScope(scope.try_into()?)).await
}

/// Remove a node and revoke its key
#[utoipa::path(delete, path = "/nodes/{node}", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn remove_node(
    session: HttpSession,
    Path(node): Path<String>,
) -> JsonResult<OperationResult> {
    apply_node_action(session, &node, NodeAction::Remove).await
}
