//! A token bucket that limits a request rate.

use std::num::NonZeroU32;

use crate::TimestampMs;

/// The cost of one request. With this unit, the bucket refills by `max_rate` per millisecond.
const REQUEST_COST: u64 = 1000;

/// Admits a sustained rate of requests, and a burst of one second's requests.
#[derive(Debug, Default)]
pub struct RateLimiter {
    /// The consumed capacity, in units of 1/`REQUEST_COST` of a request.
    consumed: u64,
    updated_at: TimestampMs,
    /// The limit at the last request. A change of the limit refills the bucket.
    max_rate: Option<NonZeroU32>,
}

impl RateLimiter {
    /// Counts one request at the monotonic time `now`. Returns false, and counts nothing, if the
    /// request exceeds `max_rate` requests per second.
    pub fn try_acquire(&mut self, now: TimestampMs, max_rate: NonZeroU32) -> bool {
        if self.max_rate.replace(max_rate) != Some(max_rate) {
            self.consumed = 0;
        }
        let max_rate = u64::from(max_rate.get());
        let capacity = max_rate * REQUEST_COST;
        let refill = now.duration_since(self.updated_at).0.saturating_mul(max_rate);
        self.consumed = self.consumed.saturating_sub(refill);
        self.updated_at = self.updated_at.max(now);
        let is_admitted = self.consumed + REQUEST_COST <= capacity;
        if is_admitted {
            self.consumed += REQUEST_COST;
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limiter_admits_one_burst_then_the_sustained_rate() {
        let (mut limiter, max_rate) = (RateLimiter::default(), NonZeroU32::new(10).unwrap());
        let admitted_counts = [0, 99, 100, 600, 60_000].map(|time_ms| {
            (0..100).filter(|_| limiter.try_acquire(TimestampMs(time_ms), max_rate)).count()
        });
        assert_eq!(admitted_counts, [10, 0, 1, 5, 10]);
    }
}
