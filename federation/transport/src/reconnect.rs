//! Reconnection support: one task per address, with exponential backoff between attempts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;

/// Runs one task for each key of a changing set.
pub struct TaskMap<Key>(BTreeMap<Key, AbortOnDropHandle<()>>);

impl<Key> Default for TaskMap<Key> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Key: Ord + Clone> TaskMap<Key> {
    /// Aborts the tasks whose key is not in `keys`, and spawns a task for each new key.
    pub fn reconcile_tasks<TaskFuture: Future<Output = ()> + Send + 'static>(
        &mut self,
        keys: impl IntoIterator<Item = Key>,
        create_future: impl Fn(Key) -> TaskFuture,
    ) {
        let keys: BTreeSet<Key> = keys.into_iter().collect();
        self.0.retain(|key, _| keys.contains(key));
        for key in keys {
            self.0.entry(key).or_insert_with_key(|key| {
                AbortOnDropHandle::new(tokio::spawn(create_future(key.clone())))
            });
        }
    }
}

/// Exponential backoff up to `max_delay`, reset after a connection that stayed open.
pub struct Backoff {
    next_delay: Duration,
    max_delay: Duration,
    attempt_started_at: Instant,
    last_error: String,
}

impl Backoff {
    const MIN_DELAY: Duration = Duration::from_millis(25);
    /// An attempt that lasts longer than `MIN_STABLE_DURATION` was connected, since that duration
    /// exceeds the handshake timeout.
    const MIN_STABLE_DURATION: Duration = Duration::from_secs(5);

    pub fn with_max_delay(max_delay: Duration) -> Self {
        Self {
            next_delay: Self::MIN_DELAY,
            max_delay,
            attempt_started_at: Instant::now(),
            last_error: String::new(),
        }
    }

    /// Logs `error` for `address` unless it repeats the previous one, then sleeps for the next
    /// delay.
    pub async fn wait_before_retry(&mut self, address: &str, error: impl ToString) {
        let error = error.to_string();
        let was_stable = self.attempt_started_at.elapsed() > Self::MIN_STABLE_DURATION;
        if was_stable || error != self.last_error {
            tracing::info!(address, cause = error, "not connected");
        }
        self.last_error = error;
        self.next_delay =
            if was_stable { Self::MIN_DELAY } else { self.max_delay.min(self.next_delay * 2) };
        // Jitter keeps clients that were disconnected together from reconnecting simultaneously.
        let [jitter] = crate::generate_random_bytes();
        tokio::time::sleep(self.next_delay * (256 + u32::from(jitter)) / 512).await;
        self.attempt_started_at = Instant::now();
    }
}
