//! Membership endpoints: HTTP equivalents of `hansa token`, `hansa peer`, `hansa replica` and
//! `hansa ca`.

use axum::Json;
use axum::extract::{Path, Query};
use hansa_api::{JoinRole, OperatorRequest};
use hansa_client::Client;
use hansa_model::{QueueSet, ReplicaId, RequestError, ValueError};
use hansa_views::{CaStatus, JoinToken, NodeScope};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult, apply_operator_request, to_duration_ms};
use crate::SharedHttpBackend;
use crate::session::HttpSession;

const DEFAULT_TOKEN_VALIDITY_SECONDS: u32 = 86_400;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    (OpenApiRouter::new()
        .routes(routes!(create_invitation, list_invitations))
        .routes(routes!(revoke_invitation))
        .routes(routes!(join_peer))
        .routes(routes!(remove_peer)))
    .routes(routes!(declare_peer_lost))
    .routes(routes!(trust_endorsed_sites, distrust_endorsed_sites))
    .routes(routes!(remove_replica))
    .routes(routes!(get_ca_status))
    .routes(routes!(rotate_ca))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Invitation)]
struct InviteRequest {
    member: MemberKind,
    /// The token's validity in seconds. Defaults to one day.
    valid_for_s: Option<u32>,
    /// For nodes only. Defaults to compute nodes that serve every account.
    node_scope: Option<NodeScope>,
    /// The global queues to offer to a peer. Defaults to the default queue.
    queues: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Member)]
enum MemberKind {
    Nodes,
    Replica,
    Peer,
    /// A peer, and the sites that it endorses.
    VouchingPeer,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Invited)]
struct InviteResponse {
    token: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Joining)]
struct JoinPeerRequest {
    /// The invitation from the other site's operator.
    token: String,
    #[serde(default)]
    trust_vouched: bool,
    /// The offered queues to accept. Defaults to each that is a global queue at this site.
    queues: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Paired)]
struct JoinPeerResponse {
    site: String,
    /// The accepted queues.
    queues: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct RemovePeerParams {
    /// Terminate the jobs that either site runs for the other.
    force: Option<bool>,
}

/// Create a join token for nodes, a replica or a peer
#[utoipa::path(post, operation_id = "invite", path = "/invitations", tag = "operators", responses((status = OK, body = InviteResponse)))]
async fn create_invitation(
    session: HttpSession,
    Json(invitation): Json<InviteRequest>,
) -> JsonResult<InviteResponse> {
    let queues = parse_queue_names(invitation.queues)?;
    let role = match invitation.member {
        MemberKind::Nodes | MemberKind::Replica if queues.is_some() => {
            let cause = "the field applies only to a peer";
            return Err(RequestError::from_invalid_value("queues", cause).into());
        }
        MemberKind::Nodes => {
            JoinRole::from_node_scope(invitation.node_scope.unwrap_or_default().try_into()?)
        }
        _ if invitation.node_scope.is_some() => {
            let cause = "the field applies only to the member \"nodes\"";
            return Err(RequestError::from_invalid_value("node_scope", cause).into());
        }
        MemberKind::Replica => JoinRole::Replica,
        MemberKind::Peer => JoinRole::Peer { trust_endorsed: false, queues },
        MemberKind::VouchingPeer => JoinRole::Peer { trust_endorsed: true, queues },
    };
    let valid_for =
        to_duration_ms(invitation.valid_for_s.unwrap_or(DEFAULT_TOKEN_VALIDITY_SECONDS));
    session
        .run_with_client(move |client| {
            Ok(Json(InviteResponse { token: client.create_join_token(role, valid_for)? }))
        })
        .await
}

/// List the valid join tokens
#[utoipa::path(get, path = "/invitations", tag = "operators", responses((status = OK, body = Vec<JoinToken>)))]
async fn list_invitations(session: HttpSession) -> JsonResult<Vec<JoinToken>> {
    session.fetch_list(Client::list_join_tokens).await
}

/// Revoke a join token
#[utoipa::path(delete, path = "/invitations/{id}", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn revoke_invitation(
    session: HttpSession,
    Path(id): Path<String>,
) -> JsonResult<OperationResult> {
    apply_operator_request(session, OperatorRequest::RevokeJoinToken(id)).await
}

/// Pair with the site that issued an invitation
#[utoipa::path(post, path = "/peers", tag = "operators", responses((status = OK, body = JoinPeerResponse)))]
async fn join_peer(
    session: HttpSession,
    Json(JoinPeerRequest { token, trust_vouched, queues }): Json<JoinPeerRequest>,
) -> JsonResult<JoinPeerResponse> {
    let queues = parse_queue_names(queues)?;
    let (site, queues) = session
        .run_with_client(move |client| Ok(client.join_peer(token, trust_vouched, queues)?))
        .await?;
    let queues = queues.iter().flatten().map(ToString::to_string).collect();
    Ok(Json(JoinPeerResponse { site: site.to_string(), queues }))
}

fn parse_queue_names(names: Option<Vec<String>>) -> Result<Option<QueueSet>, ValueError> {
    names.map(|names| names.iter().map(|name| name.parse()).collect()).transpose()
}

/// Remove a peer and revoke its certificate
#[utoipa::path(delete, path = "/peers/{site}", tag = "operators", params(RemovePeerParams), responses((status = OK, body = OperationResult)))]
async fn remove_peer(
    session: HttpSession,
    Path(site): Path<String>,
    Query(params): Query<RemovePeerParams>,
) -> JsonResult<OperationResult> {
    apply_operator_request(
        session,
        OperatorRequest::RemovePeer { site: site.parse()?, force: params.force == Some(true) },
    )
    .await
}

/// Declare that no local job is running at an unreachable site
#[utoipa::path(post, operation_id = "peer_lost", path = "/peers/{site}/lost", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn declare_peer_lost(
    session: HttpSession,
    Path(site): Path<String>,
) -> JsonResult<OperationResult> {
    apply_operator_request(session, OperatorRequest::PeerLost(site.parse()?)).await
}

/// Trust the sites that a peer endorses
#[utoipa::path(put, operation_id = "trust_vouched", path = "/peers/{site}/vouching", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn trust_endorsed_sites(
    session: HttpSession,
    Path(site): Path<String>,
) -> JsonResult<OperationResult> {
    apply_operator_request(
        session,
        OperatorRequest::TrustEndorsed { site: site.parse()?, trust: true },
    )
    .await
}

/// Stop trusting the sites that a peer endorses
#[utoipa::path(delete, operation_id = "distrust_vouched", path = "/peers/{site}/vouching", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn distrust_endorsed_sites(
    session: HttpSession,
    Path(site): Path<String>,
) -> JsonResult<OperationResult> {
    apply_operator_request(
        session,
        OperatorRequest::TrustEndorsed { site: site.parse()?, trust: false },
    )
    .await
}

/// Remove a replica
#[utoipa::path(delete, path = "/replicas/{id}", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn remove_replica(session: HttpSession, Path(id): Path<u64>) -> JsonResult<OperationResult> {
    session.run_with_client(move |client| Ok(client.remove_replica(ReplicaId(id))?)).await?;
    let notes = vec![hansa_reports::ROTATION_REMINDER.into()];
    Ok(Json(OperationResult { notes, ..OperationResult::default() }))
}

/// Get the CA's fingerprint, and the members that have not followed the last rotation
#[utoipa::path(get, path = "/ca", tag = "operators", responses((status = OK, body = CaStatus)))]
async fn get_ca_status(session: HttpSession) -> JsonResult<CaStatus> {
    session.run_with_client(|client| Ok(Json(client.get_ca_status()?.into()))).await
}

/// Replace the CA key, and wait for the connected members to follow
#[utoipa::path(post, path = "/ca/rotate", tag = "operators", responses((status = OK, body = CaStatus)))]
async fn rotate_ca(session: HttpSession) -> JsonResult<CaStatus> {
    session.run_with_client(|client| Ok(Json(hansa_reports::rotate_ca(client)?))).await
}
