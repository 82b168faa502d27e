//! Collects the executors' estimated start times, and elects the sites that reserve resources.

use hansa_model::{ClassId, SiteName, TimestampMs};

use super::Origin;
use crate::context::{LeaderContext, Timer};

/// The number of keepalive intervals without an update after which start estimates expire.
/// Executors resend their estimates every keepalive interval.
const MAX_MISSED_ESTIMATES: u64 = 3;

impl Origin {
    /// Replaces the start estimates of `site` for local classes.
    pub fn handle_start_estimates(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        start_estimates: Vec<(ClassId, TimestampMs)>,
    ) {
        let class_ids: Vec<ClassId> = start_estimates.iter().map(|&(id, _)| id).collect();
        if !context.is_local_site(site) && !class_ids.is_empty() {
            let ttl = context.intervals.keepalive.saturating_mul(MAX_MISSED_ESTIMATES);
            context.start_timer(Timer::ExpireEstimates(site.clone()), ttl);
        }
        let previous_ids =
            self.estimated_classes.insert(site.clone(), class_ids.clone()).unwrap_or_default();
        let withdrawn = previous_ids.iter().map(|&id| (id, None));
        for (id, start) in
            withdrawn.chain(start_estimates.into_iter().map(|(id, start)| (id, Some(start))))
        {
            if let Some(class_queue) = self.class_queues.get_mut(&id) {
                class_queue.start_estimates.set_estimate(site, start);
            }
        }
        for id in previous_ids.into_iter().chain(class_ids) {
            self.select_reserving_sites(context, id);
        }
    }

    pub(super) fn select_reserving_sites(&mut self, context: &mut LeaderContext<'_>, id: ClassId) {
        let Some(class_queue) =
            self.class_queues.get_mut(&id).filter(|class_queue| class_queue.total > 0)
        else {
            return;
        };
        if class_queue.start_estimates.select_reserving_sites(context.now.wall, class_queue.total) {
            self.changed_classes.insert(id);
        }
        let reserving_sites = class_queue.start_estimates.reserving_sites();
        let may_reserve =
            reserving_sites.is_empty() || reserving_sites.contains(&context.state.name);
        context.scheduler.set_can_reserve(id, may_reserve);
    }
}
