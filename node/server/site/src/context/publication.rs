//! Rate limits for publishing the site record. Any component can request a publication.

use hansa_model::DurationMs;

use super::LeaderContext;
use super::timers::Timer;

/// The publication interval of capacity changes is `intervals.publish` divided by this divisor.
const CAPACITY_INTERVAL_DIVISOR: u64 = 20;
/// The number of peers for which the publication interval of the site load grows by one
/// `intervals.publish`. Each peer costs one copy of the site record.
const PEERS_PER_INTERVAL_STEP: u64 = 4;

impl LeaderContext<'_> {
    pub fn mark_site_record_changed(&mut self) {
        self.schedule_publication(DurationMs(self.intervals.publish.0 / CAPACITY_INTERVAL_DIVISOR));
    }

    pub fn mark_load_changed(&mut self) {
        self.set_timer_if_earlier(Timer::SampleLoad, self.intervals.publish);
        let peer_count = self.peer_sessions.count_sessions() as u64;
        if peer_count > 0 {
            self.schedule_publication(
                self.intervals.publish.saturating_mul(1 + peer_count / PEERS_PER_INTERVAL_STEP),
            );
        }
    }

    fn schedule_publication(&mut self, interval: DurationMs) {
        let due = self.last_published.map_or(self.now.monotonic, |last| last + interval);
        self.set_timer_if_earlier(Timer::Publish, due.duration_since(self.now.monotonic));
    }
}
