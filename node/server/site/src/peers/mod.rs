//! Peer events that involve more than one component: connections, pairing and adverts.

mod adverts;
mod ca_rotation;
mod consent;
mod peering;
mod site_record;

use hansa_model::{SiteName, Version};
use hansa_protocol::GossipMessage;

use self::adverts::refresh_feed;
pub(crate) use self::adverts::{
    handle_feed_message, publish_advert_changes, publish_lending_limits, publish_usage,
};
pub(crate) use self::ca_rotation::follow_peer_rotation;
pub(crate) use self::consent::{
    apply_peer_consent, check_new_global_queues, migrate_agreed_queues,
};
use self::peering::apply_site_record;
pub(crate) use self::peering::{
    pair_with_peer, record_peer_epoch, redeem_join_token, remove_peer, remove_unendorsed_peers,
    set_trust_endorsed,
};
pub(crate) use self::site_record::{build_local_site_record, compute_site_load};
use crate::context::{LeaderContext, PeerSession, Timer};
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::{Origin, resend_grant};

/// Handles a new connection to `site`. It shares no state with the previous connection, so all
/// unacknowledged messages are resent.
pub(crate) fn handle_peer_up(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    version: Version,
) {
    handle_peer_down(context, origin, executor, federation, site, None);
    let session = context.peer_sessions.get_session_mut(site);
    (session.is_connected, session.version, session.last_contact) =
        (true, version, Some(context.now.wall));
    if version < Version::QUEUE_CONSENT {
        federation.set_peer_consent(site, None);
    }
    federation.send_initial_gossip(context, site);
    refresh_feed(context, origin, executor, federation, site);
    let resend = context.intervals.resend;
    for task_key in context.list_task_keys_at_executor(site) {
        resend_grant(context, task_key, resend);
    }
    for attempt in &context.list_origin_runs(site) {
        executor.send_status(context, attempt);
    }
    origin.poll_remote_dependencies(context, site, resend);
    context.request_recovery_reports(resend);
}

/// Drops the adverts, estimates and open claims of `site`. A disconnection never ends an attempt.
pub(crate) fn handle_peer_down(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    disconnect_cause: Option<String>,
) {
    let session = context.peer_sessions.get_session_mut(site);
    // An idle connection counts as alive until one keepalive interval before its failure is
    // detected.
    let alive_until = session.is_connected.then(|| context.now.wall - context.intervals.keepalive);
    let last_contact = session.last_contact.max(alive_until);
    executor.close_origin_claims(context, site);
    executor.drop_peer_adverts(context, site);
    origin.handle_start_estimates(context, site, Vec::new());
    context.timers.cancel_timer(Timer::ResendEstimates(site.clone()));
    context.timers.cancel_timer(Timer::ClaimBackoff(site.clone()));
    origin.close_dependency_session(context, site);
    origin.clear_site_declines(site);
    executor.remove_remote_queue(site);
    federation.remove_feeds(site);
    if context.state.peers.contains_key(site) {
        *context.peer_sessions.get_session_mut(site) =
            PeerSession { last_contact, disconnect_cause, ..PeerSession::default() };
    } else {
        context.peer_sessions.remove(site);
        federation.set_peer_consent(site, None);
        federation.remove_lending_limits(site);
    }
    context.mark_load_changed();
}

pub(crate) fn handle_gossip(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    sender: &SiteName,
    gossip: GossipMessage,
) {
    if let Some(site) = federation.handle_gossip(context, sender, gossip) {
        // The record of a site that is not a peer has no pin to update.
        if context.state.peers.contains_key(&site)
            && let Some(certificate) =
                federation.get_site_record(&site).map(|record| record.ca_certificate.clone())
            && let Err(error) =
                follow_peer_rotation(context, origin, executor, federation, &site, certificate)
        {
            context.peer_sessions.get_session_mut(&site).disconnect_cause = Some(error.to_string());
        }
        apply_site_record(context, origin, executor, federation, &site);
        refresh_feed(context, origin, executor, federation, &site);
    }
}
