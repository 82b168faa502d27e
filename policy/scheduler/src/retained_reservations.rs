//! State retained between cycles: backfill reservations, start estimates and the next wake-up time.

use std::collections::VecDeque;

use hansa_model::policy::BackfillMode;
use hansa_model::{DurationMs, TimestampMs};

use crate::cycle::CycleState;
use crate::node::Partition;
use crate::pending::PendingClass;
use crate::planner::BackfillReservation;
use crate::preemption_state::ResumeReservation;
use crate::profile::ProfileUpdate;
use crate::{Scheduler, dedicated};

impl Scheduler {
    pub(crate) fn drop_retained_reservations(&mut self, cycle: &mut CycleState, class_key: usize) {
        for reservation in cycle.retained_reservations.remove(&class_key).into_iter().flatten() {
            self.update_backfill_reservation(ProfileUpdate::Remove, class_key, &reservation);
            cycle.start_bounds.invalidate_from(reservation.start);
        }
    }

    /// Resets each class's results from the previous cycle, and returns its backfill reservations.
    pub(crate) fn take_backfill_reservations(
        &mut self,
        cycle: &mut CycleState,
    ) -> Vec<(usize, VecDeque<BackfillReservation>)> {
        let mut reservations_by_class = Vec::new();
        for (key, pending_class) in &mut self.pending_classes {
            cycle.estimated_classes.extend(pending_class.start_estimate.take().map(|_| key));
            pending_class.has_untried_jobs = false;
            if !pending_class.reservations.is_empty() {
                pending_class
                    .reservations
                    .truncate(pending_class.pending_jobs.count().try_into().unwrap_or(usize::MAX));
                cycle.previous_reservation_counts.insert(key, pending_class.reservations.len());
                reservations_by_class.push((key, std::mem::take(&mut pending_class.reservations)));
            }
        }
        reservations_by_class
    }

    /// Under conservative backfill, re-adds each previous reservation that still fits to the
    /// profiles.
    pub(crate) fn restore_backfill_reservations(
        &mut self,
        cycle: &mut CycleState,
        mut reservations_by_class: Vec<(usize, VecDeque<BackfillReservation>)>,
    ) {
        if self.get_policy().scheduling.backfill != BackfillMode::Conservative {
            return;
        }
        reservations_by_class.retain(|(key, _)| self.pending_classes[*key].can_reserve);
        for (key, mut reservations) in reservations_by_class {
            reservations.retain_mut(|reservation| {
                reservation.start = reservation.start.max(cycle.priority_queue.now);
                let is_feasible = self
                    .create_search_window(key, reservation.start)
                    .is_some_and(|window| window.fits_placement(&reservation.chunk_placements));
                is_feasible
                    .then(|| self.update_backfill_reservation(ProfileUpdate::Add, key, reservation))
                    .is_some()
            });
            cycle.retained_reservations.insert(key, reservations);
        }
    }

    /// Counts the withdrawal of start estimates that were not renewed. Sites rank jobs differently,
    /// and each site reserves for the highest-priority job that the job's origin allows. If a
    /// withdrawn estimate could always be reissued, reservations could cycle between sites
    /// indefinitely. After `MAX_ESTIMATE_WITHDRAWALS` withdrawals, the estimate stays withdrawn
    /// until a job arrives or ends.
    pub(crate) fn withdraw_start_estimates(&mut self, estimated_classes: &[usize]) {
        for &key in estimated_classes {
            let pending_class = &mut self.pending_classes[key];
            if pending_class.start_estimate.is_none() && pending_class.has_untried_jobs {
                pending_class.estimate_withdrawals =
                    pending_class.estimate_withdrawals.max((self.job_change_count, 0));
                pending_class.estimate_withdrawals.1 += 1;
            }
        }
    }

    /// Removes the backfill reservations from the profiles, which between cycles contain only
    /// allocations and advance reservations, and sets the next wake-up time.
    pub(crate) fn finish_cycle(
        &mut self,
        now: TimestampMs,
        resume_reservations: Vec<ResumeReservation>,
    ) {
        let mut wake_time = self.get_next_change_time(now);
        for (node_amounts, from, to) in resume_reservations {
            self.node_table.update_reservation(
                ProfileUpdate::Remove,
                Partition::Main,
                &node_amounts,
                from,
                to,
            );
            wake_time = wake_time.into_iter().chain([from]).min();
        }
        let needs_cleanup = |pending_class: &PendingClass| {
            !pending_class.reservations.is_empty() || pending_class.pending_jobs.count() == 0
        };
        let cleanup_keys = self
            .pending_classes
            .iter()
            .filter(|(_, pending_class)| needs_cleanup(pending_class))
            .map(|(key, _)| key);
        for key in cleanup_keys.collect::<Vec<_>>() {
            let reservations = std::mem::take(&mut self.pending_classes[key].reservations);
            for reservation in &reservations {
                self.update_backfill_reservation(ProfileUpdate::Remove, key, reservation);
            }
            wake_time = reservations
                .iter()
                .map(|reservation| reservation.start)
                .filter(|start| *start > now)
                .chain(wake_time)
                .min();
            self.pending_classes[key].reservations = reservations;
            self.remove_class_if_empty(key);
        }
        self.last_cycle_time = now;
        (self.wake_time, self.is_stale) = (wake_time, false);
    }

    /// Returns the next time at which a job may become runnable without any event.
    fn get_next_change_time(&self, now: TimestampMs) -> Option<TimestampMs> {
        let maintenance_end = self
            .node_table
            .maintenance_ends
            .range((now + DurationMs(1), 0)..)
            .next()
            .map(|entry| entry.0);
        let advance_reservations = self
            .advance_reservations
            .values()
            .flat_map(|advance_reservation| [advance_reservation.start, advance_reservation.end]);
        let windows = self.get_policy().scheduling.dedicated.iter();
        let windows = windows
            .filter_map(|window| dedicated::get_next_occurrence(window, now))
            .flat_map(<[TimestampMs; 2]>::from);
        let plugin_change =
            self.plugin.as_ref().and_then(|plugin| plugin.get_next_change_time(now));
        let other_change_times =
            [maintenance_end, plugin_change, self.limit_counters.get_next_change_time(now)]
                .into_iter()
                .flatten();
        let resume_deadlines =
            self.suspended.iter().map(|id| self.get_latest_resume_time(&self.allocations[id], now));
        let resume_deadlines = resume_deadlines
            .filter(|deadline| *deadline < TimestampMs::NEVER)
            .map(|deadline| deadline + DurationMs(1));
        advance_reservations
            .chain(windows)
            .chain(other_change_times)
            .chain(resume_deadlines)
            .filter(|time| *time > now)
            .min()
    }
}
