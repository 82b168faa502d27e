//! Waits for work that may exceed any fixed timeout.

use std::thread;
use std::time::{Duration, Instant};

use hansa_tests::WAIT_TIMEOUT;

/// Polls until `is_done` returns true. Panics if `progress` is unchanged for `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_while_progressing(
    description: &str,
    progress: impl Fn() -> u64,
    is_done: impl Fn() -> bool,
) {
    let (mut last_progress, mut last_change_time) = (progress(), Instant::now());
    while !is_done() {
        thread::sleep(Duration::from_millis(100));
        let current_progress = progress();
        if current_progress != last_progress {
            (last_progress, last_change_time) = (current_progress, Instant::now());
        }
        assert!(
            last_change_time.elapsed() < WAIT_TIMEOUT,
            "progress stalled at {last_progress} while waiting until {description}"
        );
    }
}
