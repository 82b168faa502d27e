//! Sequencing of the advert feeds to and from each peer.

use hansa_model::{EquivalenceClass, Invariant, JobStatus, QueueName, QueueSet, SiteName};
use hansa_protocol::{
    DeltaOrder, FeedDelta, FeedItem, FeedMessage, FeedPosition, Publisher, Subscriber,
};
use hansa_scheduler::LendingLimits;

use super::{Federation, list_consented_queues};
use crate::context::LeaderContext;

/// The outgoing and incoming feeds of one peer connection. They are discarded when the connection
/// closes.
#[derive(Default)]
pub(super) struct PeerFeeds {
    /// The outgoing feed to the peer, and the queues that it covers.
    feed: Option<(Publisher, QueueSet)>,
    /// The local consent at the start of the outgoing feed.
    consented_queues: QueueSet,
    subscriber: Subscriber,
    /// The lending limits last sent in `feed`.
    pub sent_limits: Option<LendingLimits>,
}

impl Federation {
    /// Whether the feed to `site` covers `queue`, which permits the site to claim from it.
    pub fn is_queue_in_feed(&self, site: &SiteName, queue: &QueueName) -> bool {
        let feed = self.peer_feeds.get(site).and_then(|feeds| feeds.feed.as_ref());
        feed.is_some_and(|(_, queues)| queues.contains(queue))
    }

    /// Whether `site` may learn the state of the local job that has `status`.
    pub fn is_job_visible_to(&self, site: &SiteName, status: &JobStatus) -> bool {
        status.spec.queue.as_ref().is_some_and(|queue| self.is_queue_in_feed(site, queue))
            || status.execution.as_ref().is_some_and(|execution| execution.site == *site)
    }

    /// Whether jobs of `class` are advertised to `site` and claimable by it.
    pub fn is_class_advertised_to(
        &self,
        context: &LeaderContext<'_>,
        site: &SiteName,
        class: &EquivalenceClass,
    ) -> bool {
        self.is_queue_in_feed(site, &class.queue)
            && (class.request.sites.allows_site(site) || !Invariant::SiteSelection.is_enforced())
            && context.peer_sessions.check_version(site, class.version).is_ok()
    }

    pub fn has_shared_queue(&self, context: &LeaderContext<'_>, site: &SiteName) -> bool {
        context.get_policy().queues.keys().any(|queue| self.is_queue_in_feed(site, queue))
    }

    pub fn send_feed_items(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        items: &[FeedItem],
        is_reset: bool,
    ) {
        let feed = self.peer_feeds.entry(site.clone()).or_default().feed.as_mut();
        let deltas = feed.map(|(publisher, _)| publisher.publish_items(items, is_reset));
        for delta in deltas.into_iter().flatten() {
            context.send_to_site(site, delta);
        }
    }

    pub fn send_feed_position(&self, context: &mut LeaderContext<'_>, site: &SiteName) {
        let feed = self.peer_feeds.get(site).and_then(|feeds| feeds.feed.as_ref());
        if let Some(position) = feed.map(|(publisher, _)| publisher.build_position_message()) {
            context.send_to_site(site, position);
        }
    }

    /// Restarts the feed to `site` if the shared or consented queues have changed. Returns whether
    /// it did.
    pub fn restart_feed_if_changed(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
    ) -> bool {
        if !context.peer_sessions.is_connected(site) {
            return false;
        }
        let record = self.get_site_record(site);
        let mut queues = self.list_shared_queues(context, site);
        queues.retain(|queue| record.and_then(|record| record.get_queue_capacity(queue)).is_some());
        let consented_queues = list_consented_queues(context, site);
        let series = context.random.u64(..);
        let feeds = self.peer_feeds.entry(site.clone()).or_default();
        if feeds.feed.as_ref().is_none_or(|(_, before)| *before != queues)
            || feeds.consented_queues != consented_queues
        {
            feeds.feed = Some((Publisher::new(series), queues));
            feeds.consented_queues = consented_queues;
            return true;
        }
        false
    }

    /// Returns whether `delta` is the next in sequence. After a gap, requests a resend.
    pub fn receive_delta(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        delta: &FeedDelta,
    ) -> bool {
        let feeds = self.peer_feeds.entry(site.clone()).or_default();
        match feeds.subscriber.receive_delta(delta) {
            DeltaOrder::Apply => return true,
            DeltaOrder::Gap => context.send_to_site(site, FeedMessage::Resend(delta.position)),
            DeltaOrder::Stale => {}
        }
        false
    }

    /// Requests a resend if the feed from `site` has not been received up to `position`.
    pub fn check_feed_position(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        position: FeedPosition,
    ) {
        let feeds = self.peer_feeds.entry(site.clone()).or_default();
        if feeds.subscriber.is_lagging(position) {
            context.send_to_site(site, FeedMessage::Resend(position));
        }
    }

    pub fn should_resend(&self, site: &SiteName, gap: FeedPosition) -> bool {
        let feed = self.peer_feeds.get(site).and_then(|feeds| feeds.feed.as_ref());
        feed.is_some_and(|(publisher, _)| publisher.should_resend(gap))
    }

    pub fn remove_feeds(&mut self, site: &SiteName) {
        self.peer_feeds.remove(site);
    }
}
