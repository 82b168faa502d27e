//! Handles `hansa ca rotate` and `hansa ca status`.

use hansa_api::{CaMember, ReplicaView, Response, RpcResult};
use hansa_model::{Caller, Digest, RequestError, Role, Version};
use hansa_site::{CaRequest, SiteEvent};

use super::replica_keys::{list_replica_entries, poll_replica};
use crate::commands::require_role;
use crate::error::ConflictError;
use crate::run::Server;
use crate::services::read_clock;

async fn list_replica_views(server: &Server) -> Result<Vec<ReplicaView>, RequestError> {
    server.engine.run_task(|engine| Ok(engine.replica.list_replica_views(read_clock()))).await
}

pub(crate) async fn get_ca_status(server: &Server, caller: &Caller) -> RpcResult {
    let replicas = list_replica_views(server).await?;
    let request = CaRequest::GetStatus { caller: caller.clone(), replicas };
    server.engine.send_request(|request_id| SiteEvent::CaRequest { request_id, request }).await
}

/// Replaces the CA with the fingerprint `replaced`. The response is sent once the rotation is
/// committed.
pub(crate) async fn rotate_ca(server: &Server, caller: &Caller, replaced: Digest) -> RpcResult {
    require_role(server, caller, Role::Operator).await?;
    let ca = server.ca.get_current();
    if ca.compute_fingerprint() != replaced {
        let site_fingerprint = server.engine.run_task(|engine| {
            Ok(Digest::from_content(engine.replica.get_site().get_ca_certificate()))
        });
        // The client retries after `NoLeader`, by which time the last rotation's key is installed.
        let is_replaced = site_fingerprint.await? != replaced;
        return if is_replaced { Ok(Response::Done) } else { Err(RequestError::NoLeader) };
    }
    check_member_versions(server).await?;
    let (mut replicas, mut public_keys) = (Vec::new(), Vec::new());
    for replica in list_replica_entries(server).await? {
        let reported_key = poll_replica(server, &replica).await.map(|report| report.public_key);
        public_keys.push(match (reported_key, replica.registered_key) {
            (Some(reported), Some(registered)) if reported != registered && !replica.is_local => {
                return Err(ConflictError::ReplicaKeyChanged(replica.id).into());
            }
            (Some(key), _) | (None, Some(key)) => key,
            (None, None) => return Err(ConflictError::ReplicaKeyUnknown(replica.id).into()),
        });
        replicas.push(replica.id);
    }
    let certificate = ca.generate_successor(&public_keys).map_err(RequestError::from_conflict)?;
    let request = CaRequest::Rotate { caller: caller.clone(), replaced, certificate, replicas };
    server.engine.send_request(|request_id| SiteEvent::CaRequest { request_id, request }).await
}

/// Fails if a replica, or a connected node or peer, has a format version that cannot follow a
/// rotation.
async fn check_member_versions(server: &Server) -> Result<(), RequestError> {
    let mut members = Vec::new();
    if server.status.borrow().version < Version::CA_ROTATION {
        // Every connection is limited to the site's version, so only replicas can be named.
        for replica in list_replica_views(server).await? {
            if replica.format_version < Some(Version::CA_ROTATION) {
                members.push(CaMember::Replica(replica.id));
            }
        }
    } else {
        for (node, connection) in server.agents.list_connections() {
            members.extend(
                (connection.version() < Version::CA_ROTATION).then_some(CaMember::Node(node)),
            );
        }
        for (site, connection) in server.peers.list_connections() {
            members.extend(
                (connection.version() < Version::CA_ROTATION).then_some(CaMember::Peer(site)),
            );
        }
    }
    if members.is_empty() {
        return Ok(());
    }
    members.sort();
    let names: Vec<String> = members.iter().map(ToString::to_string).collect();
    Err(ConflictError::MembersTooOld(names.join(", ")).into())
}
