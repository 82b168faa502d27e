//! Report requests after a restore. Both the origin and the executor send them.

use hansa_model::{AttemptId, DurationMs, SiteName};
use hansa_protocol::{AttemptRange, DispatchMessage};

use super::LeaderContext;
use super::timers::Timer;
use crate::record::SiteCommand;

impl LeaderContext<'_> {
    pub fn request_recovery_reports(&mut self, retry_delay: DurationMs) {
        let Some(recovery) = &self.state.recovery else { return };
        for site in recovery.awaited_executors.clone() {
            self.request_recovery_report(&site);
        }
        self.start_timer(Timer::Recover, retry_delay);
    }

    /// Requests from `executor` the attempts that were current in the backup, and all later ones.
    pub fn request_recovery_report(&mut self, executor: &SiteName) {
        let range = self.unreported_ranges.get(executor).copied().or_else(|| {
            let current_attempts =
                self.state.attempts.values().filter(|attempt| attempt.executor == *executor);
            let first_unknown = self.state.recovery.as_ref()?.get_first_unknown_attempt();
            let first = current_attempts
                .map(|attempt| attempt.id.get_sort_key())
                .chain(first_unknown)
                .min()?;
            Some(AttemptRange { first, last: (self.state.epoch, 0) })
        });
        self.send_to_site(executor, DispatchMessage::Recover(self.state.epoch, range));
    }

    pub fn is_report_pending(&self, executor: &SiteName) -> bool {
        self.state
            .recovery
            .as_ref()
            .is_some_and(|recovery| recovery.awaited_executors.contains(executor))
    }

    /// Whether an unknown `attempt` may still be adopted. Only a recovery report from `executor`
    /// decides the adoption, since a single status may be stale.
    pub fn is_adoption_possible(&self, executor: &SiteName, attempt: &AttemptId) -> bool {
        self.is_report_pending(executor) && attempt.epoch != self.state.epoch
    }

    pub fn record_recovery_report(&mut self, executor: &SiteName) {
        if self.is_report_pending(executor) {
            self.log_site_command(SiteCommand::RecoveryReported(executor.clone()));
        }
    }
}
