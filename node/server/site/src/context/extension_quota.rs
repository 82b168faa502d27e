//! The `[extensions]` quota, which origins apply to their users and executors to remote users.

use hansa_model::{DurationMs, TimestampMs};

use super::LeaderContext;
use crate::error::RejectionCause;

impl LeaderContext<'_> {
    /// Checks that the quota of a user with `logged_charges` and `pending_charges` covers one more
    /// extension of `requested` CPU time.
    pub fn check_extension_quota(
        &self,
        logged_charges: Option<&Vec<(TimestampMs, DurationMs)>>,
        pending_charges: impl IntoIterator<Item = DurationMs>,
        requested: DurationMs,
    ) -> Result<(), RejectionCause> {
        let quota = &self.get_policy().extensions;
        let mut charges = Vec::from_iter(pending_charges);
        for &(timestamp, cpu_time) in logged_charges.into_iter().flatten() {
            if timestamp + quota.period >= self.now.wall {
                charges.push(cpu_time);
            }
        }
        let remaining = charges.iter().fold(
            DurationMs::from_secs(3600).saturating_mul(quota.cpu_hours),
            |remaining, &charge| remaining - charge,
        );
        let period_days = quota.period.as_secs().div_ceil(86_400);
        if charges.len() >= quota.uses as usize {
            return Err(RejectionCause::ExtensionCountExceeded { period_days, limit: quota.uses });
        }
        if requested > remaining {
            return Err(RejectionCause::ExtensionCpuTimeExceeded {
                period_days,
                requested,
                remaining,
            });
        }
        Ok(())
    }
}
