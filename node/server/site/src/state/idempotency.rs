//! The idempotency keys of recent submissions, by which a retry finds the job that it already
//! created.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use hansa_model::{DurationMs, JobNumber, TimestampMs};
use serde::{Deserialize, Serialize};

/// The lifetime of an idempotency key, which is much longer than the retry period of any command.
const KEY_TTL: DurationMs = DurationMs::from_secs(600);
/// The number of keys per generation. Keys expire one generation at a time. The last full
/// generation is always kept, in case the clock jumps.
const KEYS_PER_GENERATION: usize = 1 << 16;
/// The maximum number of key generations, which covers over a minute of submissions at a site's
/// maximum sustained rate. Each submission searches every generation.
const MAX_GENERATIONS: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct IdempotencyKeys {
    /// The key generations, newest first, each with the time of its last insertion. Snapshots share
    /// full generations.
    generations: VecDeque<(TimestampMs, Arc<BTreeMap<u128, JobNumber>>)>,
}

impl IdempotencyKeys {
    pub fn get(&self, key: u128) -> Option<JobNumber> {
        self.generations.iter().find_map(|(_, numbers)| numbers.get(&key).copied())
    }

    pub fn insert(&mut self, now: TimestampMs, key: u128, number: JobNumber) {
        if self.generations.front().is_none_or(|(_, numbers)| numbers.len() >= KEYS_PER_GENERATION)
        {
            self.generations.push_front((now, Arc::default()));
        }
        if let Some((last, numbers)) = self.generations.front_mut() {
            *last = now;
            Arc::make_mut(numbers).insert(key, number);
        }
        let recent = self.generations.iter().take_while(|(last, _)| *last + KEY_TTL >= now);
        self.generations.truncate(recent.count().clamp(2, MAX_GENERATIONS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_kept_for_ttl_then_expire() {
        let mut keys = IdempotencyKeys::default();
        let count = 3 * KEYS_PER_GENERATION as u64;
        for number in 0..count {
            keys.insert(TimestampMs(0), number.into(), JobNumber(number));
        }
        keys.insert(TimestampMs(0) + KEY_TTL, u128::MAX, JobNumber(count));
        assert_eq!(keys.get(0), Some(JobNumber(0)));
        keys.insert(TimestampMs(1) + KEY_TTL, u128::MAX - 1, JobNumber(count + 1));
        assert_eq!((keys.get(0), keys.get((count - 1).into())), (None, Some(JobNumber(count - 1))));
    }
}
