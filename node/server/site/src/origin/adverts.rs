//! Turns the pending queues into adverts, and records the executors' responses to them.

use std::sync::Arc;

use hansa_model::{ClassId, EquivalenceClass, FileAccess, JobNumber, SiteName, escape_controls};
use hansa_protocol::{Advert, FeedItem};

use super::pending::GrantableJobs;
use super::{GridView, Origin};
use crate::context::LeaderContext;

impl Origin {
    /// Builds the advert of `class_queue`. It counts only grantable attempts, to limit unfilled
    /// claims.
    fn build_advert(
        &self,
        context: &LeaderContext<'_>,
        class_queue: &GrantableJobs,
    ) -> Option<Advert> {
        let class = &class_queue.mapped_class.class;
        let count = class_queue.total.min(self.count_allowed_remote_grants(context, class));
        if count == 0
            || class.file_access == FileAccess::OriginOnly
            || !context.is_queue_exported(&class.queue)
        {
            return None;
        }
        let get_age = |(number, _): (&JobNumber, _)| {
            Some(context.now.wall.duration_since(context.state.jobs.get(number)?.submitted))
        };
        Some(Advert {
            class: class.clone(),
            count,
            oldest_age: get_age(class_queue.jobs.first_key_value()?)?,
            newest_age: get_age(class_queue.jobs.last_key_value()?)?,
            reserving_sites: class_queue.start_estimates.reserving_sites().to_vec(),
        })
    }

    /// Returns every advert that `site` may receive, and marks their queues as advertised.
    pub fn collect_site_adverts(
        &mut self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        site: &SiteName,
    ) -> Vec<FeedItem> {
        let class_queues = self.class_queues.values().filter(|class_queue| {
            grid.federation.is_class_advertised_to(context, site, &class_queue.mapped_class.class)
        });
        let (sent, items): (Vec<ClassId>, Vec<FeedItem>) = class_queues
            .filter_map(|class_queue| {
                Some((
                    class_queue.mapped_class.id,
                    FeedItem::Advert(self.build_advert(context, class_queue)?),
                ))
            })
            .unzip();
        let unadvertised =
            self.class_queues.values().filter(|class_queue| !class_queue.is_advertised);
        self.changed_classes.extend(unadvertised.map(|class_queue| class_queue.mapped_class.id));
        // Mark the queues in `sent` as advertised, so that a queue that becomes empty later in this
        // batch is withdrawn.
        for id in sent {
            self.class_queues.entry(id).and_modify(|class_queue| class_queue.is_advertised = true);
        }
        items
    }

    pub fn has_advert_changes(&self) -> bool {
        !self.changed_classes.is_empty()
    }

    /// Returns an advert or a withdrawal for each queue that changed since the last call.
    pub fn take_advert_changes(
        &mut self,
        context: &mut LeaderContext<'_>,
    ) -> Vec<(Arc<EquivalenceClass>, FeedItem)> {
        let changed: Vec<ClassId> = self.changed_classes.iter().copied().collect();
        for &id in &changed {
            self.select_reserving_sites(context, id);
        }
        self.changed_classes.clear();
        let mut items: Vec<(Arc<EquivalenceClass>, FeedItem)> = Vec::new();
        for id in changed {
            let Some(class_queue) = self.class_queues.get(&id) else { continue };
            let (class, advert) =
                (class_queue.mapped_class.class.clone(), self.build_advert(context, class_queue));
            let Some(class_queue) = self.class_queues.get_mut(&id) else { continue };
            let was_advertised =
                std::mem::replace(&mut class_queue.is_advertised, advert.is_some());
            if class_queue.total == 0 {
                self.class_queues.remove(&id);
            }
            let item =
                advert.map(FeedItem::Advert).or(was_advertised.then_some(FeedItem::Withdrawn(id)));
            items.extend(item.map(|item| (class, item)));
        }
        items
    }

    /// Records the `cause` for which `site` declines the equivalence class `id`. `None` means that
    /// `site` accepts the class.
    pub fn record_decline(&mut self, site: &SiteName, id: ClassId, cause: Option<String>) {
        let Some(class_queue) = self.class_queues.get_mut(&id) else { return };
        match cause {
            Some(cause) => class_queue.declined.insert(site.clone(), escape_controls(&cause)),
            None => class_queue.declined.remove(site),
        };
    }

    pub fn clear_site_declines(&mut self, site: &SiteName) {
        for class_queue in self.class_queues.values_mut() {
            class_queue.declined.remove(site);
        }
    }
}
