//! Publishes pending jobs and resource usage to the members of this site's global queues.

use hansa_model::{SiteName, Version};
use hansa_protocol::{FeedItem, FeedMessage};

use crate::context::LeaderContext;
use crate::executor::Executor;
use crate::federation::{Federation, list_consented_queues};
use crate::origin::{GridView, Origin};

/// Restarts the feed to `site` if the set of shared queues has changed.
pub(crate) fn refresh_feed(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &Executor,
    federation: &mut Federation,
    site: &SiteName,
) {
    if federation.restart_feed_if_changed(context, site) {
        send_full_feed(context, origin, executor, federation, site);
    }
}

fn send_full_feed(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &Executor,
    federation: &mut Federation,
    site: &SiteName,
) {
    let mut items = Vec::new();
    if context.peer_sessions.get_version(site) >= Some(Version::QUEUE_CONSENT) {
        items.push(FeedItem::ConsentedQueues(list_consented_queues(context, site)));
    }
    items.extend(origin.collect_site_adverts(context, GridView::new(executor, federation), site));
    if federation.has_shared_queue(context, site) {
        let usage = context.state.usage.build_report(context.now.wall);
        items.extend(usage.into_iter().map(|(user, amount)| FeedItem::Usage(user, amount)));
    }
    items.extend(federation.take_lending_limits_item(context, site, true));
    federation.send_feed_items(context, site, &items, true);
}

/// After a change of the nodes or the policy, sends each peer its lending limits and the adverts
/// that exceed them.
pub(crate) fn publish_lending_limits(
    context: &mut LeaderContext<'_>,
    executor: &mut Executor,
    federation: &mut Federation,
) {
    if !executor.take_capacity_change() {
        return;
    }
    for site in context.peer_sessions.list_connected_peers() {
        let item = federation.take_lending_limits_item(context, &site, false);
        federation.send_feed_items(context, &site, item.as_slice(), false);
        executor.recheck_lending_limits(context, &site);
    }
}

/// Sends one feed item for each class queue that changed in this batch.
pub(crate) fn publish_advert_changes(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    federation: &mut Federation,
) {
    if !origin.has_advert_changes() {
        return;
    }
    context.mark_load_changed();
    let items = origin.take_advert_changes(context);
    for site in context.peer_sessions.list_connected_peers() {
        let peer_items = items
            .iter()
            .filter(|(class, _)| federation.is_class_advertised_to(context, &site, class));
        federation.send_feed_items(
            context,
            &site,
            &peer_items.map(|(_, item)| item.clone()).collect::<Vec<_>>(),
            false,
        );
    }
}

pub(crate) fn publish_usage(
    context: &mut LeaderContext<'_>,
    executor: &mut Executor,
    federation: &mut Federation,
) {
    let charged = executor.take_charged_users();
    let usage = context.state.usage.build_report(context.now.wall).into_iter();
    let usage = usage.filter(|(user, _)| charged.contains(user));
    let items: Vec<FeedItem> = usage.map(|(user, amount)| FeedItem::Usage(user, amount)).collect();
    for site in context.peer_sessions.list_connected_peers() {
        if federation.has_shared_queue(context, &site) {
            federation.send_feed_items(context, &site, &items, false);
        }
    }
}

pub(crate) fn handle_feed_message(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    message: FeedMessage,
) {
    if !context.peer_sessions.is_connected(site) {
        return;
    }
    match message {
        FeedMessage::Delta(delta) => {
            if federation.receive_delta(context, site, &delta) {
                if let Some(FeedItem::ConsentedQueues(queues)) = delta.items.first() {
                    federation.set_peer_consent(site, Some(queues.clone()));
                    refresh_feed(context, origin, executor, federation, site);
                }
                federation.record_lending_limits(site, &delta);
                executor.apply_delta(context, federation, site, delta);
            }
        }
        FeedMessage::Position(position) => federation.check_feed_position(context, site, position),
        FeedMessage::Resend(gap) => {
            if federation.should_resend(site, gap) {
                send_full_feed(context, origin, executor, federation, site);
            }
        }
        FeedMessage::StartEstimates(start_estimates) => {
            let now = context.now.wall;
            origin.handle_start_estimates(
                context,
                site,
                start_estimates.into_iter().map(|(id, wait)| (id, now + wait)).collect(),
            );
        }
        FeedMessage::Declined(id, cause) => origin.record_decline(site, id, cause),
    }
}
