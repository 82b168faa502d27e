//! Sends each origin the estimated start times of its blocked jobs.

use std::collections::BTreeMap;

use hansa_model::{ClassId, DurationMs, SiteName, TimestampMs};
use hansa_protocol::FeedMessage;

use super::Executor;
use crate::context::{LeaderContext, Timer};

/// The minimum change in a start estimate for which the estimate is resent.
const ESTIMATE_TOLERANCE: DurationMs = DurationMs::from_secs(1);

impl Executor {
    pub fn send_start_estimates(&mut self, context: &mut LeaderContext<'_>, site: &SiteName) {
        let now = context.now.wall;
        let start_estimates = &self.get_remote_queue(site).start_estimates;
        let waits: Vec<_> =
            start_estimates.iter().map(|&(id, start)| (id, start.duration_since(now))).collect();
        if !waits.is_empty() {
            context.start_timer(Timer::ResendEstimates(site.clone()), context.intervals.keepalive);
        }
        context.send_to_site(site, FeedMessage::StartEstimates(waits));
    }

    /// Sends `start_estimates`, which must be sorted, to each origin whose list has changed.
    pub fn send_changed_start_estimates(
        &mut self,
        context: &mut LeaderContext<'_>,
        start_estimates: &[(ClassId, TimestampMs)],
    ) {
        let mut changed = BTreeMap::new();
        for (site, queue) in &self.remote_queues {
            let origin_estimates: Vec<_> = start_estimates
                .iter()
                .filter(|(id, _)| queue.adverts.contains_key(id))
                .copied()
                .collect();
            let is_within_tolerance = |(&(new_id, new_start), &(old_id, old_start)): (
                &(ClassId, TimestampMs),
                &(ClassId, TimestampMs),
            )| {
                new_id == old_id
                    && new_start.duration_since(old_start).max(old_start.duration_since(new_start))
                        < ESTIMATE_TOLERANCE
            };
            if origin_estimates.len() != queue.start_estimates.len()
                || !origin_estimates.iter().zip(&queue.start_estimates).all(is_within_tolerance)
            {
                changed.insert(site.clone(), origin_estimates);
            }
        }
        for (site, peer_estimates) in changed {
            self.get_remote_queue(&site).start_estimates = peer_estimates;
            self.send_start_estimates(context, &site);
        }
    }
}
