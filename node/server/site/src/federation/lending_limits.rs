//! Exchanges lending limits through the feeds, so that an origin can reject a job that exceeds
//! them. Only the executor enforces them.

use hansa_model::{ResourceRequest, SiteName};
use hansa_protocol::{FeedDelta, FeedItem};
use hansa_scheduler::{LendingLimits, PendingReason, QueueCapacity};

use super::Federation;
use crate::context::LeaderContext;

impl Federation {
    /// Returns the feed item with the limits for the jobs of `site`, if the connection can
    /// represent it. Unless `is_reset` is set, returns `None` if the limits are unchanged.
    pub fn take_lending_limits_item(
        &mut self,
        context: &LeaderContext<'_>,
        site: &SiteName,
        is_reset: bool,
    ) -> Option<FeedItem> {
        let limits = context.scheduler.get_lending_limits(site);
        let item = FeedItem::LendingLimits(limits);
        hansa_model::codec::check_version(&item, context.peer_sessions.get_version(site)?).ok()?;
        let previous_limits = self.peer_feeds.get_mut(site)?.sent_limits.replace(limits);
        (is_reset || previous_limits != Some(limits)).then_some(item)
    }

    pub fn record_lending_limits(&mut self, site: &SiteName, delta: &FeedDelta) {
        for item in &delta.items {
            if let FeedItem::LendingLimits(limits) = item {
                self.received_limits.insert(site.clone(), *limits);
            }
        }
    }

    pub fn remove_lending_limits(&mut self, site: &SiteName) {
        self.received_limits.remove(site);
    }

    /// Checks that `request` could ever fit what `executor`, which has `capacity`, lends to this
    /// site.
    pub fn check_lending_limits(
        &self,
        context: &LeaderContext<'_>,
        executor: &SiteName,
        capacity: &QueueCapacity,
        request: &ResourceRequest,
    ) -> Result<(), PendingReason> {
        match self.received_limits.get(executor) {
            Some(limits) if *limits != LendingLimits::default() => {
                capacity.check_lending_limits(request, &context.state.name, limits)
            }
            _ => Ok(()),
        }
    }
}
