//! Past usage with exponential decay. It is replicated state, so updates use integer arithmetic
//! only.

use std::collections::BTreeMap;

use hansa_model::{DurationMs, Text, TimestampMs, UserId};
use serde::{Deserialize, Serialize};

/// Usage entries below `MIN_RETAINED_USAGE`, one CPU-second, are removed.
const MIN_RETAINED_USAGE: u64 = 1000;

/// Decayed usage of the site, its users and its branches, in CPU-milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DecayedUsage {
    half_life: DurationMs,
    total: UsageEntry,
    users: BTreeMap<UserId, UsageEntry>,
    /// Each branch's usage, keyed by path in the share tree. A branch includes its descendants.
    branches: BTreeMap<Text, UsageEntry>,
    last_pruned_at: TimestampMs,
}

/// The usage of one attempt, with the policy values needed to record it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageCharge {
    pub(crate) user: UserId,
    /// Path in the share tree; empty for the root.
    pub(crate) branch: Text,
    pub amount: u64,
    pub(crate) half_life: DurationMs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct UsageEntry {
    amount: u64,
    updated_at: TimestampMs,
}

impl UsageEntry {
    fn get_amount_at(self, now: TimestampMs, half_life: DurationMs) -> u64 {
        apply_decay(self.amount, now.duration_since(self.updated_at), half_life)
    }

    fn add_charge(&mut self, charge: &UsageCharge, now: TimestampMs) {
        let amount = self.get_amount_at(now, charge.half_life).saturating_add(charge.amount);
        *self = Self { amount, updated_at: now.max(self.updated_at) };
    }
}

impl DecayedUsage {
    pub fn record_charge(&mut self, charge: &UsageCharge, now: TimestampMs) {
        self.half_life = charge.half_life;
        self.total.add_charge(charge, now);
        self.users.entry(charge.user.clone()).or_default().add_charge(charge, now);
        for path in iter_path_prefixes(&charge.branch) {
            self.branches.entry(path.into()).or_default().add_charge(charge, now);
        }
        if now.duration_since(self.last_pruned_at) > self.half_life {
            let is_significant = |entry: &mut UsageEntry| {
                entry.updated_at == now
                    || entry.get_amount_at(now, charge.half_life) >= MIN_RETAINED_USAGE
            };
            self.users.retain(|_, entry| is_significant(entry));
            self.branches.retain(|_, entry| is_significant(entry));
            self.last_pruned_at = now;
        }
    }

    /// Returns each user's usage at this site, decayed to `now`.
    pub fn build_report(&self, now: TimestampMs) -> Vec<(UserId, u64)> {
        self.users
            .iter()
            .map(|(user, entry)| (user.clone(), entry.get_amount_at(now, self.half_life)))
            .collect()
    }

    pub(crate) fn iter_users(&self) -> impl Iterator<Item = &UserId> {
        self.users.keys()
    }

    pub(crate) fn get_user_usage(&self, user: &UserId, now: TimestampMs) -> f64 {
        self.get_decayed_amount(self.users.get(user), now)
    }

    /// Returns the usage of the branch at `path`. The empty path denotes the entire site.
    pub(crate) fn get_branch_usage(&self, path: &str, now: TimestampMs) -> f64 {
        self.get_decayed_amount(
            if path.is_empty() { Some(&self.total) } else { self.branches.get(path) },
            now,
        )
    }

    fn get_decayed_amount(&self, entry: Option<&UsageEntry>, now: TimestampMs) -> f64 {
        entry.map_or(0.0, |entry| {
            entry.amount as f64 * compute_decay_factor(entry.updated_at, now, self.half_life)
        })
    }
}

/// Returns the decay factor from `since` to `now`, for uses that tolerate floating-point error.
pub(crate) fn compute_decay_factor(
    since: TimestampMs,
    now: TimestampMs,
    half_life: DurationMs,
) -> f64 {
    (-(now.duration_since(since).0 as f64) / half_life.0.max(1) as f64).exp2()
}

/// Iterates over the prefixes of `path`: `a`, `a/b` and `a/b/c` for `a/b/c`.
fn iter_path_prefixes(path: &str) -> impl Iterator<Item = &str> {
    let ancestors = path.match_indices('/').map(|(offset, _)| &path[..offset]);
    ancestors.chain(Some(path).filter(|path| !path.is_empty()))
}

/// Computes `amount / 2^(age / half_life)` with the Taylor series of the exponential in 62-bit
/// fixed point.
fn apply_decay(amount: u64, age: DurationMs, half_life: DurationMs) -> u64 {
    const ONE: u64 = 1 << 62;
    const LN_2: u128 = 3_196_577_161_300_663_915;
    let half_life = half_life.0.max(1);
    let amount = u32::try_from(age.0 / half_life)
        .ok()
        .and_then(|half_life_count| amount.checked_shr(half_life_count));
    let exponent = LN_2 * u128::from(age.0 % half_life) / u128::from(half_life);
    let (mut factor, mut term) = (ONE, ONE);
    for n in 1.. {
        term = ((u128::from(term) * exponent) >> 62) as u64 / n;
        if term == 0 {
            break;
        }
        factor = if n % 2 == 1 { factor - term } else { factor + term };
    }
    ((u128::from(amount.unwrap_or(0)) * u128::from(factor) + u128::from(ONE / 2)) >> 62) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_halves_per_half_life() {
        for (age, expected) in [(0, 1_000_000), (500, 707_107), (999, 500_347), (3000, 125_000)] {
            assert_eq!(apply_decay(1_000_000, DurationMs(age), DurationMs(1000)), expected);
        }
        assert_eq!(apply_decay(u64::MAX, DurationMs(u64::MAX), DurationMs(0)), 0);
    }
}
