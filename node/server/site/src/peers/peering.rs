//! Manages trust: nodes and peers that presented a join token, and sites that a peer endorses.

use hansa_api::{JoinRole, PeerInfo};
use hansa_model::{
    AttemptControl, Digest, DurationMs, Epoch, JobId, QueueSet, RequestError, SiteName,
};

use super::consent::{apply_peer_consent, log_agreed_queues, log_endorsed_queues};
use super::handle_peer_down;
use crate::JoiningMember;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::{GridView, Origin};
use crate::record::{NodeCommand, SiteCommand};
use crate::state::Peer;

/// The maximum number of addresses stored per peer. It exceeds the replica count of any site.
const MAX_PEER_ADDRESSES: usize = 16;
/// The lifetime of a replica's join receipt. It exceeds the period for which a joining replica
/// retries.
const RECEIPT_TTL: DurationMs = DurationMs::from_secs(60);

pub(crate) fn redeem_join_token(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    secret: Digest,
    member: JoiningMember,
) -> Result<(), RequestError> {
    let derive_receipt_key = |receipt: &Digest| Digest::from_value(&(secret, receipt));
    // A member that has already joined may retry, since the response may have been lost.
    let has_joined = match &member {
        JoiningMember::Node { name, key } => {
            context.state.nodes.get(name).is_some_and(|node| node.key == *key)
        }
        JoiningMember::Peer(peer) => {
            context.state.peers.get(&peer.name).is_some_and(|known_peer| {
                known_peer.endorsed_by.is_none()
                    && known_peer.info.ca_certificate == peer.ca_certificate
            })
        }
        JoiningMember::Replica { receipt } => {
            find_join_token_role(context, &derive_receipt_key(receipt)).is_some()
        }
    };
    match (find_join_token_role(context, &secret), member) {
        (None | Some(JoinRole::Nodes | JoinRole::ScopedNodes(_)), _) if has_joined => return Ok(()),
        (None, _) => {
            let cause = "the join token is unknown, has expired, or has been used or revoked";
            return Err(RequestError::Unauthorized(cause.into()));
        }
        (Some(role), JoiningMember::Node { name, key })
            if let Some(scope) = role.get_node_scope() =>
        {
            if context.state.nodes.contains_key(&name) {
                return Err(RejectionCause::NodeKeyMismatch { node: name }.into());
            }
            executor.update_node(context, &name, NodeCommand::Join { key });
            for command in [NodeCommand::Scope(scope), NodeCommand::JoinToken(secret)] {
                if context.check_version(&command).is_ok() {
                    executor.update_node(context, &name, command);
                }
            }
            return Ok(());
        }
        (Some(JoinRole::Peer { trust_endorsed, queues }), JoiningMember::Peer(peer)) => {
            pair_with_peer(context, origin, executor, federation, peer, trust_endorsed, queues)?
        }
        (Some(JoinRole::Replica), JoiningMember::Replica { receipt }) => {
            let (join_role, expires) = (JoinRole::Replica, context.now.wall + RECEIPT_TTL);
            context.log_site_command(SiteCommand::Invite {
                secret: derive_receipt_key(&receipt),
                join_role,
                expires,
            });
        }
        _ => {
            return Err(RequestError::Unauthorized(
                "the join token was issued for a different role".into(),
            ));
        }
    }
    context.log_site_command(SiteCommand::Redeem(secret));
    Ok(())
}

fn find_join_token_role(context: &LeaderContext<'_>, secret: &Digest) -> Option<JoinRole> {
    let (join_role, until) = context.state.invitations.get(secret)?;
    (*until > context.now.wall).then(|| join_role.clone())
}

pub(crate) fn pair_with_peer(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    mut peer: PeerInfo,
    trust_endorsed: bool,
    queues: Option<QueueSet>,
) -> Result<(), RequestError> {
    let has_other_certificate = |known: &Peer| known.info.ca_certificate != peer.ca_certificate;
    if context.is_local_site(&peer.name)
        || context.state.peers.get(&peer.name).is_some_and(has_other_certificate)
    {
        return Err(RejectionCause::SiteNameInUse { site: peer.name }.into());
    }
    peer.addresses.truncate(MAX_PEER_ADDRESSES);
    federation.remove_mismatched_record(&peer.name, &peer.ca_certificate);
    let site = peer.name.clone();
    context.log_site_command(SiteCommand::Peer { peer, trust_endorsed, endorsed_by: None });
    log_agreed_queues(context, site.clone(), queues);
    for name in context.peer_sessions.list_connected_peers() {
        if name == site
            || context.get_peer(&name).is_ok_and(|peer| peer.endorsed_by.as_ref() == Some(&site))
        {
            apply_peer_consent(context, origin, executor, federation, &name);
        }
    }
    reevaluate_endorsements(context, origin, executor, federation);
    context.mark_site_record_changed();
    Ok(())
}

pub(crate) fn record_peer_epoch(context: &mut LeaderContext<'_>, site: SiteName, epoch: Epoch) {
    if context.get_peer(&site).is_ok_and(|peer| peer.epoch < Some(epoch)) {
        context.log_site_command(SiteCommand::PeerEpoch(site, epoch));
    }
}

pub(crate) fn set_trust_endorsed(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    trust: bool,
) -> Result<(), RequestError> {
    let peer = context.get_peer(site)?;
    match &peer.endorsed_by {
        None => {
            let (info, queues) = (peer.info.clone(), peer.queues.clone());
            pair_with_peer(context, origin, executor, federation, info, trust, queues)
        }
        Some(endorser) => {
            Err(RejectionCause::PeerNotPaired { site: site.clone(), endorser: endorser.clone() }
                .into())
        }
    }
}

/// Revokes the peer `site`. Returns the local jobs that were running there.
pub(crate) fn remove_peer(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    force: bool,
) -> Result<Vec<JobId>, RequestError> {
    context.get_peer(site)?;
    let (outbound_count, inbound_attempts) =
        (context.list_task_keys_at_executor(site).len(), context.list_origin_runs(site));
    if !force && (outbound_count > 0 || !inbound_attempts.is_empty()) {
        return Err(RejectionCause::PeerHasJobs {
            site: site.clone(),
            outbound_count,
            inbound_count: inbound_attempts.len(),
        }
        .into());
    }
    let lost_jobs = origin.mark_peer_lost(
        context,
        GridView::new(executor, federation),
        site,
        "an operator removed the site",
    );
    delete_peer_entry(context, origin, executor, federation, site, true);
    for attempt in inbound_attempts {
        executor.apply_origin_control(
            context,
            &attempt,
            &AttemptControl { stop: true, ..AttemptControl::default() },
        );
        executor.send_status(context, &attempt);
    }
    reevaluate_endorsements(context, origin, executor, federation);
    Ok(lost_jobs)
}

fn delete_peer_entry(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    banned: bool,
) {
    context.record_recovery_report(site);
    context.log_site_command(SiteCommand::RemovePeer { site: site.clone(), banned });
    handle_peer_down(context, origin, executor, federation, site, None);
    context.mark_site_record_changed();
}

/// Applies a new record of `site`, which may change its addresses or endorsements.
pub(super) fn apply_site_record(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
) {
    let (peer, record) = (context.state.peers.get(site), federation.get_site_record(site));
    let is_endorser_or_new = peer.is_none_or(|peer| peer.trust_endorsed);
    if let (Some(known), Some(record)) = (peer, record) {
        let addresses: Vec<String> =
            record.addresses.iter().take(MAX_PEER_ADDRESSES).cloned().collect();
        if !addresses.is_empty() && addresses != known.info.addresses {
            context.log_site_command(SiteCommand::Peer {
                peer: PeerInfo { addresses, ..known.info.clone() },
                trust_endorsed: known.trust_endorsed,
                endorsed_by: known.endorsed_by.clone(),
            });
        }
    }
    if is_endorser_or_new {
        reevaluate_endorsements(context, origin, executor, federation);
    }
}

fn reevaluate_endorsements(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
) {
    for (site, (digest, endorser)) in federation.collect_endorsements(context) {
        let record = federation
            .get_site_record(&site)
            .filter(|site_record| Digest::from_content(&site_record.ca_certificate) == digest);
        let Some(record) = record.filter(|_| !federation.can_exchange_jobs(context, &site)) else {
            continue;
        };
        if context
            .state
            .peers
            .get(&site)
            .is_none_or(|known_peer| known_peer.info.ca_certificate == record.ca_certificate)
        {
            context.log_server_audit_entry(format!(
                "trust site {site} (CA {digest}), which {endorser} vouches for"
            ));
            let addresses = record.addresses.iter().take(MAX_PEER_ADDRESSES).cloned().collect();
            let peer = PeerInfo {
                name: site.clone(),
                ca_certificate: record.ca_certificate.clone(),
                addresses,
            };
            context.log_site_command(SiteCommand::Peer {
                peer,
                trust_endorsed: false,
                endorsed_by: Some(endorser.clone()),
            });
            log_endorsed_queues(context, site.clone(), &endorser);
            apply_peer_consent(context, origin, executor, federation, &site);
        }
    }
    for site in federation.list_unendorsed_peers(context) {
        apply_peer_consent(context, origin, executor, federation, &site);
    }
    remove_unendorsed_peers(context, origin, executor, federation);
}

pub(crate) fn remove_unendorsed_peers(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
) {
    for site in federation.list_unendorsed_peers(context) {
        if context.list_task_keys_at_executor(&site).is_empty()
            && context.list_origin_runs(&site).is_empty()
        {
            delete_peer_entry(context, origin, executor, federation, &site, false);
        }
    }
}
