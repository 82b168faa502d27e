//! Records the queues that this site has agreed to share with each peer, and applies changes to
//! them.

use hansa_api::JoinRole;
use hansa_model::policy::Policy;
use hansa_model::{QueueSet, SiteName, Version};

use super::refresh_feed;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::executor::Executor;
use crate::federation::{Federation, list_consented_queues};
use crate::origin::Origin;
use crate::record::SiteCommand;

/// Logs the `queues` agreed with `site`. `None` is the default queue.
pub(super) fn log_agreed_queues(
    context: &mut LeaderContext<'_>,
    site: SiteName,
    queues: Option<QueueSet>,
) {
    if context.state.version >= Version::QUEUE_CONSENT {
        let queues = queues.unwrap_or_else(|| context.get_policy().list_default_shared_queues());
        context.log_site_command(SiteCommand::PeerQueues(site, queues));
    }
}

/// Logs the queues of a newly endorsed `site`: the default queue, if it is shared with `endorser`.
pub(super) fn log_endorsed_queues(
    context: &mut LeaderContext<'_>,
    site: SiteName,
    endorser: &SiteName,
) {
    let default_queues = context.get_policy().list_default_shared_queues();
    let queues = &default_queues & &list_consented_queues(context, endorser);
    log_agreed_queues(context, site, Some(queues));
}

/// Logs the present global queues as the agreed queues of each peer from format version 1, so that
/// a later queue is not shared with it. Does nothing while the stored policy cannot be parsed.
pub(crate) fn migrate_agreed_queues(context: &mut LeaderContext<'_>) {
    if context.verifier.is_err() {
        return;
    }
    let unmigrated_peers = context.state.peers.iter().filter(|(_, peer)| peer.queues.is_none());
    for site in unmigrated_peers.map(|(site, _)| site.clone()).collect::<Vec<_>>() {
        log_agreed_queues(context, site, Some(context.get_policy().list_global_queues()));
    }
}

/// Rejects a `policy` that adds a global queue while the site has format version 1, which would
/// share that queue with every present or invited peer.
pub(crate) fn check_new_global_queues(
    context: &LeaderContext<'_>,
    policy: &Policy,
) -> Result<(), RejectionCause> {
    let state = &context.state;
    if state.version >= Version::QUEUE_CONSENT || context.verifier.is_err() {
        return Ok(());
    }
    let has_invited_peer = state.invitations.values().any(|(role, expires_at)| {
        matches!(role, JoinRole::Peer { .. }) && *expires_at > context.now.wall
    });
    match policy.list_global_queues().difference(&context.get_policy().list_global_queues()).next()
    {
        Some(queue) if has_invited_peer || !state.peers.is_empty() => {
            Err(RejectionCause::GlobalQueueNeedsUpgrade { queue: queue.clone() })
        }
        _ => Ok(()),
    }
}

/// Applies the current consent to the feed to `site`, and to the adverts and claims of its jobs.
pub(crate) fn apply_peer_consent(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
) {
    refresh_feed(context, origin, executor, federation, site);
    executor.reevaluate_peer_adverts(context, federation, site);
}
