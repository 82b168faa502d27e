//! Rotates this site's CA, tracks which members have followed, and follows the rotations of peers.
//! The driver generates and stores the keys.

use hansa_api::{CaMember, CaView, LaggingMember, ReplicaView, Response, RpcResult};
use hansa_model::{Caller, Digest, ReplicaId, Role, SiteName, Version};

use crate::access::authorize_role;
use crate::context::LeaderContext;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::Origin;
use crate::peers::{build_local_site_record, follow_peer_rotation};
use crate::record::SiteCommand;
use crate::state::CaCommand;

#[derive(Clone, Debug)]
pub enum CaRequest {
    /// Returns `Response::Ca`.
    GetStatus { caller: Caller, replicas: Vec<ReplicaView> },
    /// Replaces the CA with the fingerprint `replaced`, unless that has already happened. The key of
    /// `certificate` is encrypted for `replicas`.
    Rotate { caller: Caller, replaced: Digest, certificate: Vec<u8>, replicas: Vec<ReplicaId> },
    /// The peer `site` has proved that it holds the key of `certificate`.
    FollowPeer { site: SiteName, certificate: Vec<u8> },
}

#[derive(Clone, Debug)]
pub enum CaEvent {
    /// Registers the public key for which rotations encrypt the CA key.
    ReplicaKey(ReplicaId, Vec<u8>),
    /// The member has pinned the CA certificate with this fingerprint.
    Accepted(CaMember, Digest),
    /// The leader now signs with the key of the committed CA certificate.
    KeyInstalled,
}

pub(crate) fn handle_ca_request(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    request: CaRequest,
) -> RpcResult {
    match request {
        CaRequest::GetStatus { caller, replicas } => {
            authorize_role(context, federation, caller, Role::Monitor)?;
            return Ok(Response::Ca(build_ca_view(context, executor, &replicas)));
        }
        CaRequest::Rotate { caller, replaced, certificate, replicas } => {
            let caller = authorize_role(context, federation, caller, Role::Operator)?;
            if replaced == Digest::from_content(&context.state.ca_certificate) {
                let fingerprint = Digest::from_content(&certificate);
                let command = SiteCommand::Ca(CaCommand::Rotate { certificate, replicas });
                context.check_version(&command)?;
                context.log_site_command(command);
                let action = format!("rotate the CA from {replaced} to {fingerprint}");
                context.log_audit_entry(&caller, action);
            }
        }
        CaRequest::FollowPeer { site, certificate } => {
            follow_peer_rotation(context, origin, executor, federation, &site, certificate)?;
        }
    }
    Ok(Response::Done)
}

pub(crate) fn handle_ca_event(
    context: &mut LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &mut Federation,
    event: CaEvent,
) {
    let state = &context.state;
    match event {
        CaEvent::ReplicaKey(id, key) => {
            if state.version >= Version::CA_ROTATION && state.ca.replica_keys.get(&id) != Some(&key)
            {
                context.log_site_command(SiteCommand::Ca(CaCommand::RegisterReplicaKey(id, key)));
            }
        }
        CaEvent::Accepted(member, fingerprint) => {
            if state.ca.lagging_members.contains(&member)
                && fingerprint == Digest::from_content(&state.ca_certificate)
            {
                context.log_site_command(SiteCommand::Ca(CaCommand::Confirm(member)));
            }
        }
        // A record that was published before the rotation was committed has the old key's signature.
        CaEvent::KeyInstalled => {
            let record = build_local_site_record(context, origin, executor, federation);
            federation.sign_and_send_record(context, record);
        }
    }
}

fn build_ca_view(
    context: &LeaderContext<'_>,
    executor: &Executor,
    replicas: &[ReplicaView],
) -> CaView {
    let (state, mut lagging_members) = (&context.state, Vec::new());
    for replica in replicas {
        // A replica without a registered key may have joined during the rotation.
        let is_unregistered =
            state.ca.rotated_at.is_some() && !state.ca.replica_keys.contains_key(&replica.id);
        let member = CaMember::Replica(replica.id);
        if is_unregistered || state.ca.lagging_members.contains(&member) {
            lagging_members.push(LaggingMember { member, is_connected: replica.is_reachable });
        }
    }
    for member in &state.ca.lagging_members {
        let is_connected = match member {
            CaMember::Node(node) if state.nodes.contains_key(node) => {
                executor.is_node_registered(node)
            }
            CaMember::Peer(site) if state.peers.contains_key(site) => context.is_reachable(site),
            _ => continue,
        };
        lagging_members.push(LaggingMember { member: member.clone(), is_connected });
    }
    let fingerprint = Digest::from_content(&state.ca_certificate);
    CaView { fingerprint, rotated_at: state.ca.rotated_at, lagging_members }
}
