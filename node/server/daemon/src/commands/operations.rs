//! Requests that need keys, the network, Raft or the disk. The site authorizes the caller first:
//! writing the audit log entry succeeds only for an operator.

use hansa_api::{
    CertificateView, JoinRole, OperatorRequest, PeerInfo, Response, RpcResult, ServerRequest,
};
use hansa_connection::redeem_token;
use hansa_connection::wire::JoinRequest;
use hansa_model::{Caller, Digest, DurationMs, QueueSet, RequestError, Role, UserId};
use hansa_replica::{MembershipChange, ReplicaStorageError};
use hansa_site::{RouteRequest, SiteEvent};
use hansa_store::StoreReader;
use hansa_transport::{JoinToken, JoinTokenKind, Secret};
use tokio::io::AsyncRead;

use super::offered_queues::{
    select_accepted_queues, select_offered_queues, to_invitation_list, to_logged_queues,
};
use crate::error::ConflictError;
use crate::run::Server;
use crate::services::read_clock;
use crate::{ca, store_transfer, streams};

pub(super) async fn handle_server_request(
    server: &Server,
    caller: &Caller,
    request: ServerRequest,
) -> RpcResult {
    match request {
        ServerRequest::Invite { role, valid_for } => {
            create_join_token(server, caller, role, valid_for).await
        }
        ServerRequest::JoinPeer { invitation, trust_endorsed, queues } => {
            join_peer(server, caller, &invitation, trust_endorsed, queues).await
        }
        ServerRequest::Replicas => list_replicas(server).await,
        ServerRequest::RemoveReplica(id) => {
            record_audit_entry(server, caller, format!("remove replica {id}")).await?;
            server
                .engine
                .change_membership(MembershipChange::Remove(id))
                .await
                .map(|_| Response::Done)
        }
        ServerRequest::AuditLog { since } => {
            query_store_as_monitor(server, caller, move |reader| {
                reader.list_audit_entries(since).map(Response::Audit)
            })
            .await
        }
        ServerRequest::VerifierResults => {
            query_store_as_monitor(server, caller, |reader| {
                reader.count_verifier_results().map(Response::VerifierResults)
            })
            .await
        }
        ServerRequest::Usage(time_range) => {
            let owner = get_owner_filter(server, caller).await?;
            query_store(server, move |reader| {
                reader.query_usage(time_range, owner.as_ref()).map(Response::Usage)
            })
            .await
        }
        ServerRequest::Attempts { time_range, after } => {
            let owner = get_owner_filter(server, caller).await?;
            query_store(server, move |reader| {
                reader.list_attempt_rows(time_range, owner.as_ref(), after).map(Response::Attempts)
            })
            .await
        }
        ServerRequest::Certificates => require_role(server, caller, Role::User)
            .await
            .map(|_| Response::Certificates(list_certificates(server))),
        ServerRequest::Url => {
            Ok(Response::Url(server.web_url.clone().ok_or(ConflictError::WebUnavailable)?))
        }
        ServerRequest::ProveFileAccess(()) => {
            streams::open_next_hop(server, RouteRequest::FileProof(caller.clone())).await?;
            server.engine.submit_event(SiteEvent::FileAccessProven(caller.clone()));
            Ok(Response::Done)
        }
        ServerRequest::CaStatus(()) => ca::get_ca_status(server, caller).await,
        ServerRequest::RotateCa(replaced) => ca::rotate_ca(server, caller, replaced).await,
        ServerRequest::AuditPolicy(prefix) => find_audit_policy(server, caller, prefix).await,
        ServerRequest::Backup => Err(ConflictError::BackupOnSharedConnection.into()),
    }
}

pub(super) async fn start_backup(
    server: &Server,
    caller: &Caller,
) -> Result<impl AsyncRead + use<>, RequestError> {
    let ca_receiver = server.ca.subscribe();
    record_audit_entry(server, caller, "take a backup".into()).await?;
    store_transfer::stream_backup(server, ca_receiver).await.map_err(RequestError::from_conflict)
}

async fn create_join_token(
    server: &Server,
    caller: &Caller,
    mut role: JoinRole,
    valid_for: DurationMs,
) -> RpcResult {
    let kind = match role {
        JoinRole::Nodes | JoinRole::ScopedNodes(_) => JoinTokenKind::Node,
        JoinRole::Replica => JoinTokenKind::Replica,
        JoinRole::Peer { .. } if server.config.dial_out_only => {
            return Err(ConflictError::OutboundOnly.into());
        }
        JoinRole::Peer { .. } => JoinTokenKind::Peer,
    };
    let mut queues = None;
    if let JoinRole::Peer { queues: role_queues, .. } = &mut role {
        let status = server.status.borrow();
        let offered = select_offered_queues(&status.policy, role_queues.take())?;
        *role_queues = to_logged_queues(&status, &offered)?;
        queues = to_invitation_list(offered);
    }
    let secret = Secret::generate_random();
    let request =
        OperatorRequest::AddJoinToken { role, secret_digest: secret.compute_digest(), valid_for };
    server.engine.send_operator_request(caller, request).await?;
    let (site, ca_fingerprint) =
        (server.ca.site().clone(), server.ca.get_current().compute_fingerprint());
    let addresses = server.status.borrow().replicas.clone();
    Ok(Response::Token(
        JoinToken { kind, site, addresses, ca_fingerprint, secret, queues }.to_text(),
    ))
}

async fn join_peer(
    server: &Server,
    caller: &Caller,
    invitation: &str,
    trust_endorsed: bool,
    requested_queues: Option<QueueSet>,
) -> RpcResult {
    let token =
        JoinToken::parse(invitation, JoinTokenKind::Peer).map_err(RequestError::from_conflict)?;
    let (name, status) = (token.site.clone(), server.status.borrow().clone());
    record_audit_entry(server, caller, format!("answer the invitation of site {name}")).await?;
    // Check everything that `AddPeer` would reject before redeeming the token, or only one side
    // would be paired.
    if name == *server.ca.site() {
        return Err(ConflictError::InvitationFromSameSite(name).into());
    }
    let known_fingerprint =
        status.trust.peers.get(&name).map(|peer| Digest::from_content(&peer.ca_certificate));
    if known_fingerprint.is_some_and(|fingerprint| fingerprint != token.ca_fingerprint) {
        return Err(ConflictError::DuplicatePeerName(name).into());
    }
    let accepted = select_accepted_queues(&status.policy, token.queues.as_ref(), requested_queues)?;
    let queues = to_logged_queues(&status, &accepted)?;
    let addresses = server.get_public_addresses(&status);
    let request = JoinRequest::Peer { name: server.ca.site().clone(), addresses };
    let (addresses, ca_certificate) = redeem_token(&server.endpoint, &token, request)
        .await
        .map_err(RequestError::from_conflict)?;
    let peer = PeerInfo { name: name.clone(), ca_certificate, addresses };
    server
        .engine
        .send_operator_request(caller, OperatorRequest::AddPeer { peer, trust_endorsed, queues })
        .await?;
    Ok(Response::Paired(name, Some(accepted)))
}

/// Lists the replicas. Without a leader, any replica responds from its local state, since operators
/// need the list most then.
async fn list_replicas(server: &Server) -> RpcResult {
    let replica_views = server.engine.run_task(|engine| {
        let replica = &engine.replica;
        let mut replica_views = replica.list_replica_views(read_clock());
        match replica.get_leader_address() {
            Some(_) if replica.is_leader() => {}
            Some(_) => return Err(RequestError::NoLeader),
            None => {
                for replica_view in &mut replica_views {
                    replica_view.lag_entries = 0;
                }
            }
        }
        Ok(replica_views)
    });
    replica_views.await.map(Response::Replicas)
}

async fn record_audit_entry(
    server: &Server,
    caller: &Caller,
    action: String,
) -> Result<(), RequestError> {
    server.engine.send_operator_request(caller, OperatorRequest::Audit(action)).await.map(drop)
}

async fn find_audit_policy(server: &Server, caller: &Caller, prefix: String) -> RpcResult {
    let query_prefix = prefix.clone();
    let query = move |reader: &StoreReader| reader.find_audit_policies(&query_prefix);
    let mut policies = query_store_as_monitor(server, caller, query).await?;
    match policies.pop_first() {
        Some((_, policy)) if policies.is_empty() => Ok(Response::Policy(policy)),
        Some(_) => Err(ConflictError::AmbiguousPolicy(prefix).into()),
        None => Err(ConflictError::UnknownPolicy(prefix).into()),
    }
}

fn list_certificates(server: &Server) -> Vec<CertificateView> {
    let nodes = server.agents.list_connections().into_iter().filter_map(|(node, connection)| {
        Some(CertificateView {
            node: Some(node),
            expires_at: connection.certificate_expiry()?.into(),
        })
    });
    nodes
        .chain(
            server
                .web_certificate_expiry
                .map(|expires_at| CertificateView { node: None, expires_at }),
        )
        .collect()
}

/// Returns the role of `caller`, which must be at least `required_role`.
pub(crate) async fn require_role(
    server: &Server,
    caller: &Caller,
    required_role: Role,
) -> Result<Role, RequestError> {
    let caller = caller.clone();
    let role = server.engine.run_task(move |engine| {
        if !engine.replica.is_leader() {
            return Err(RequestError::NoLeader);
        }
        engine.replica.get_site().require_role(caller, required_role)
    });
    role.await
}

/// Returns the only owner whose accounting records `caller` may read, or `None` if all are visible.
async fn get_owner_filter(
    server: &Server,
    caller: &Caller,
) -> Result<Option<UserId>, RequestError> {
    let caller_id = UserId { name: caller.name.clone(), site: server.ca.site().clone() };
    Ok((require_role(server, caller, Role::User).await? < Role::Monitor).then_some(caller_id))
}

async fn query_store_as_monitor<T: Send + 'static>(
    server: &Server,
    caller: &Caller,
    query: impl FnOnce(&StoreReader) -> Result<T, ReplicaStorageError> + Send + 'static,
) -> Result<T, RequestError> {
    require_role(server, caller, Role::Monitor).await?;
    query_store(server, query).await
}

async fn query_store<T: Send + 'static>(
    server: &Server,
    query: impl FnOnce(&StoreReader) -> Result<T, ReplicaStorageError> + Send + 'static,
) -> Result<T, RequestError> {
    let reader = server.store_reader.clone();
    let result = tokio::task::spawn_blocking(move || query(&reader)).await;
    result.map_err(RequestError::from_conflict)?.map_err(RequestError::from_conflict)
}
