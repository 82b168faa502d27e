//! Resource profile: the usage of one resource of one node over time.

use std::ops::RangeInclusive;

use hansa_model::{DurationMs, TimestampMs};

/// Allocated and reserved usage of one resource over time. `allocated` only decreases over time, so
/// it is searched by bisection. `reserved` can rise and fall, and is short except under
/// conservative backfill.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceProfile {
    /// Steps in ascending time order, each with the amount allocated until that time.
    allocated: Vec<(TimestampMs, u64)>,
    /// Steps in ascending time order, each with the amount reserved from that time. The last amount
    /// is zero.
    reserved: Vec<(TimestampMs, u64)>,
}

/// Whether an entry is added to or removed from a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProfileUpdate {
    Add,
    Remove,
}

impl ProfileUpdate {
    pub fn apply_amount(self, total: &mut u64, amount: u64) {
        *total = match self {
            Self::Add => total.wrapping_add(amount),
            Self::Remove => total.wrapping_sub(amount),
        };
    }
}

impl ResourceProfile {
    /// Adds or removes an allocation of `amount` that lasts from now until `end`.
    pub fn update_allocation(&mut self, update: ProfileUpdate, end: TimestampMs, amount: u64) {
        let index = self.allocated.partition_point(|step| step.0 < end);
        let get_amount =
            |steps: &[(TimestampMs, u64)], index: usize| steps.get(index).map_or(0, |step| step.1);
        if self.allocated.get(index).is_none_or(|step| step.0 != end) {
            self.allocated.insert(index, (end, get_amount(&self.allocated, index)));
        }
        for step in &mut self.allocated[..=index] {
            update.apply_amount(&mut step.1, amount);
        }
        if self.allocated[index].1 == get_amount(&self.allocated, index + 1) {
            self.allocated.remove(index);
        }
    }

    /// Adds or removes a reservation of `amount` from `start` until `end`.
    pub fn update_reservation(
        &mut self,
        update: ProfileUpdate,
        start: TimestampMs,
        end: TimestampMs,
        amount: u64,
    ) {
        if start >= end {
            return;
        }
        let (first, last) = (self.find_or_insert_step(start), self.find_or_insert_step(end));
        for step in &mut self.reserved[first..last] {
            update.apply_amount(&mut step.1, amount);
        }
        for index in [last, first] {
            if self.reserved[index].1 == self.get_reserved_before(index) {
                self.reserved.remove(index);
            }
        }
    }

    fn find_or_insert_step(&mut self, time: TimestampMs) -> usize {
        let index = self.reserved.partition_point(|step| step.0 < time);
        if self.reserved.get(index).is_none_or(|step| step.0 != time) {
            self.reserved.insert(index, (time, self.get_reserved_before(index)));
        }
        index
    }

    fn get_reserved_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |previous| self.reserved[previous].1)
    }

    /// Returns the total allocated amount, including overdue allocations.
    pub fn get_total_allocated(&self) -> u64 {
        self.allocated.first().map_or(0, |step| step.1)
    }

    pub fn get_allocated_at(&self, time: TimestampMs) -> u64 {
        self.allocated
            .get(self.allocated.partition_point(|step| step.0 <= time))
            .map_or(0, |step| step.1)
    }

    /// Returns the maximum usage from `start` until `end`.
    pub fn get_peak_usage(&self, start: TimestampMs, end: TimestampMs) -> u64 {
        self.iter_peak_candidates(start, end).fold(0, |peak, (_, usage)| peak.max(usage))
    }

    /// Iterates over the times from `start` until `end` at which usage can peak, with the usage at
    /// each.
    pub fn iter_peak_candidates(
        &self,
        start: TimestampMs,
        end: TimestampMs,
    ) -> impl Iterator<Item = (TimestampMs, u64)> {
        let next_index = self.reserved.partition_point(|step| step.0 <= start);
        let later_steps =
            self.reserved[next_index..].iter().copied().take_while(move |step| step.0 < end);
        let steps = [(start, self.get_reserved_before(next_index))].into_iter().chain(later_steps);
        steps.map(|(time, reserved)| (time, self.get_allocated_at(time).saturating_add(reserved)))
    }

    /// Returns the earliest time in `starts` from which usage stays at or below `max_usage` for
    /// `duration`.
    pub fn find_earliest_start(
        &self,
        starts: RangeInclusive<TimestampMs>,
        duration: DurationMs,
        max_usage: u64,
    ) -> Option<TimestampMs> {
        let (mut start, latest_start) = starts.into_inner();
        let last_allocation_end = self.allocated.last().map_or(start, |step| step.0);
        let next_index = self.reserved.partition_point(|step| step.0 <= start);
        let (mut step_start, mut reserved) = (start, self.get_reserved_before(next_index));
        for &(step_end, next_reserved) in &self.reserved[next_index..] {
            if reserved > max_usage {
                start = step_end;
            } else {
                if step_start < last_allocation_end {
                    let available_at = self.find_time_at_or_below(max_usage - reserved);
                    start =
                        if available_at > step_start { available_at.min(step_end) } else { start };
                }
                if step_end.0.abs_diff(start.0) >= duration.0 {
                    return Some(start).filter(|start| *start <= latest_start);
                }
            }
            if start > latest_start {
                return None;
            }
            (step_start, reserved) = (step_end, next_reserved);
        }
        let available_at = self.find_time_at_or_below(max_usage);
        Some(if available_at > step_start { available_at } else { start })
            .filter(|start| *start <= latest_start)
    }

    fn find_time_at_or_below(&self, max_usage: u64) -> TimestampMs {
        let above_count = self.allocated.partition_point(|step| step.1 > max_usage);
        above_count.checked_sub(1).map_or(TimestampMs(i64::MIN), |last| self.allocated[last].0)
    }

    pub fn iter_change_times(&self) -> impl Iterator<Item = TimestampMs> {
        self.allocated.iter().chain(&self.reserved).map(|step| step.0)
    }
}

#[cfg(test)]
mod tests {
    use hansa_property::{Strategy, check_property, prop};

    use super::*;

    #[test]
    fn profile_matches_brute_force_usage_table() {
        let start = prop::option::of(1..20_i64).prop_map(Option::unwrap_or_default);
        let entry = (start, 1..20_i64, 1..4_u64)
            .prop_map(|(start, duration, amount)| (start, start + duration, amount));
        let inputs = (prop::collection::vec(entry, 6), 0..30_i64, 1..15_i64, 0..8_u64);
        check_property(300, inputs, |(entries, from, duration, max_usage)| {
            let (mut profile, mut table) = (ResourceProfile::default(), [0; 80]);
            let apply_entry =
                |profile: &mut ResourceProfile, update, &(start, end, amount)| match start {
                    0 => profile.update_allocation(update, TimestampMs(end), amount),
                    _ => profile.update_reservation(
                        update,
                        TimestampMs(start),
                        TimestampMs(end),
                        amount,
                    ),
                };
            for entry in &entries {
                apply_entry(&mut profile, ProfileUpdate::Add, entry);
                for time in entry.0..entry.1 {
                    table[time as usize] += entry.2;
                }
            }
            let get_peak =
                |time: i64| table[time as usize..(time + duration) as usize].iter().max().copied();
            assert_eq!(
                Some(profile.get_peak_usage(TimestampMs(from), TimestampMs(from + duration))),
                get_peak(from)
            );
            let expected_start =
                (from..).find(|&time| get_peak(time) <= Some(max_usage)).map(TimestampMs);
            let actual_start = profile.find_earliest_start(
                TimestampMs(from)..=TimestampMs(30),
                DurationMs(duration as u64),
                max_usage,
            );
            assert_eq!(actual_start, expected_start.filter(|start| *start <= TimestampMs(30)));
            for entry in &entries {
                apply_entry(&mut profile, ProfileUpdate::Remove, entry);
            }
            assert_eq!(profile, ResourceProfile::default());
        });
    }
}
