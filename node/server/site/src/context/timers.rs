//! The leader's timers.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{
    AttemptId, ClaimId, DurationMs, JobNumber, NodeName, ReservationNumber, SiteName, TimestampMs,
    UserName,
};

use crate::state::TaskKey;

/// A timer on the monotonic clock.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// Resend an attempt's grant or control update.
    Grant(TaskKey),
    Lease(TaskKey),
    Recover,
    /// Request the states of the dependencies on a peer's jobs.
    PollDependencies(SiteName),
    /// The check of an owner's account has timed out, or its result has expired.
    OwnerCheck(UserName),
    /// Resend a claim, or close it if it has expired.
    Claim(ClaimId),
    /// End the claim backoff for a site with unfilled claims.
    ClaimBackoff(SiteName),
    /// Resend a run's launches, control or final status.
    Run(AttemptId),
    /// Resend the agent's configuration, or the stop request for its unknown launches.
    Agent(NodeName),
    /// End the cooldown of a node that rejected a launch.
    NodeCooldown(NodeName),
    /// A node's launch-failure cooldown ends, or its recorded failures expire.
    LaunchFailureExpiry(NodeName),
    Fence(NodeName),
    /// Release the idle leases of pool accounts, and resend the cleanup requests.
    AccountLeases,
    Publish,
    SampleLoad,
    Gossip,
    Usage,
    ResendEstimates(SiteName),
    ExpireEstimates(SiteName),
    PeerRequestTimeout(u64),
}

/// A timer on the wall clock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WallClockTimer {
    JobStart(JobNumber),
    TaskRetry(JobNumber),
    ReservationEnd(ReservationNumber),
}

/// A timer queue with at most one deadline per key.
pub(crate) struct TimerQueue<K> {
    /// Each key's deadline and delay. The delay is the basis for the next backoff.
    by_key: BTreeMap<K, (TimestampMs, DurationMs)>,
    by_time: BTreeSet<(TimestampMs, K)>,
}

impl<K> Default for TimerQueue<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Clone + Ord> TimerQueue<K> {
    pub fn set_timer(&mut self, key: K, now: TimestampMs, delay: DurationMs) {
        if let Some((deadline, _)) = self.by_key.insert(key.clone(), (now + delay, delay)) {
            self.by_time.remove(&(deadline, key.clone()));
        }
        self.by_time.insert((now + delay, key));
    }

    /// Sets the deadline of `key` to `now + delay`, unless `key` already has an earlier deadline.
    pub fn set_if_earlier(&mut self, key: K, now: TimestampMs, delay: DurationMs) {
        if self.by_key.get(&key).is_none_or(|&(deadline, _)| deadline > now + delay) {
            self.set_timer(key, now, delay);
        }
    }

    pub fn cancel_timer(&mut self, key: K) {
        if let Some((deadline, _)) = self.by_key.remove(&key) {
            self.by_time.remove(&(deadline, key));
        }
    }

    pub fn get_next_deadline(&self) -> Option<TimestampMs> {
        self.by_time.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_expired(&mut self, now: TimestampMs) -> Option<(K, DurationMs)> {
        self.get_next_deadline().filter(|&deadline| deadline <= now)?;
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove_entry(&key).map(|(key, (_, delay))| (key, delay))
    }
}
