//! Dedicated time: windows in which only the listed queues run.

use hansa_model::policy::DedicatedTime;
use hansa_model::{DurationMs, QueueName, TimestampMs};

/// After `MAX_WINDOWS_SEARCHED` consecutive dedicated time windows without a sufficient gap, the
/// search assumes that no such gap exists.
const MAX_WINDOWS_SEARCHED: usize = 1000;

/// Returns the start and end of the first occurrence of `window` that ends after `time`.
pub fn get_next_occurrence(
    window: &DedicatedTime,
    time: TimestampMs,
) -> Option<(TimestampMs, TimestampMs)> {
    let mut start = window.from.0;
    if start + window.length <= time {
        let period = window.every?;
        start = start
            + period.saturating_mul(
                time.duration_since(start + window.length).0.checked_div(period.0)? + 1,
            );
    }
    Some((start, start + window.length))
}

pub fn is_dedicated_queue(windows: &[DedicatedTime], queue: &QueueName) -> bool {
    windows.iter().any(|window| window.queues.contains(queue))
}

/// Calls [`find_earliest_start`] for a job in `queue`.
pub fn find_earliest_start_for_queue(
    windows: &[DedicatedTime],
    queue: &QueueName,
    from: TimestampMs,
    duration: DurationMs,
) -> Option<TimestampMs> {
    find_earliest_start(
        windows,
        is_dedicated_queue(windows, queue).then_some(queue),
        from,
        duration,
    )
}

/// Returns the earliest time at or after `from` when a job may run for `duration`: inside a window
/// of `dedicated_queue` if that is set, otherwise outside all windows.
pub fn find_earliest_start(
    windows: &[DedicatedTime],
    dedicated_queue: Option<&QueueName>,
    from: TimestampMs,
    duration: DurationMs,
) -> Option<TimestampMs> {
    if let Some(queue) = dedicated_queue {
        let queue_windows = windows
            .iter()
            .filter(|window| window.queues.contains(queue) && duration <= window.length);
        let find_start_inside = |window| match get_next_occurrence(window, from)? {
            (start, end) if start.max(from) + duration <= end => Some(start.max(from)),
            (_, end) => Some(get_next_occurrence(window, end)?.0),
        };
        return queue_windows.filter_map(find_start_inside).min();
    }
    let mut start = from;
    for _ in 0..MAX_WINDOWS_SEARCHED {
        let occurrences = windows.iter().filter_map(|window| get_next_occurrence(window, start));
        match occurrences.filter(|window| window.0 < start + duration).map(|window| window.1).max()
        {
            Some(end) => start = end,
            None => return Some(start),
        }
    }
    None
}
