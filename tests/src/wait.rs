//! Polls conditions with a timeout.

use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};

/// Timeout of every wait in the harness. Only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(2))
    .with_max_delay(Duration::from_millis(100))
    .without_max_times();

/// Polls until `probe` returns a value. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    match poll_until_ok(|| probe().ok_or(())) {
        Ok(value) => value,
        Err(()) => panic!("timed out waiting until {description}"),
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut predicate: impl FnMut() -> bool) {
    if poll_until_ok(|| if predicate() { Ok(()) } else { Err(()) }).is_err() {
        panic!("timed out waiting until {description}");
    }
}

/// Returns the first `Ok` from `probe`, or its last `Err` after `WAIT_TIMEOUT`.
pub(crate) fn poll_until_ok<T, E>(probe: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    probe.retry(POLL_BACKOFF).when(|_| Instant::now() <= deadline).call()
}
