//! Limits the number of one peer's advertised jobs that the scheduler holds. The other jobs stay
//! queued at their origin.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{ClassId, TimestampMs};

#[derive(Default)]
pub(super) struct AdvertQuota {
    admitted_counts: BTreeMap<ClassId, u64>,
    total_count: u64,
    /// The submit time of the oldest job of each class that has jobs but none admitted.
    deferred_classes: BTreeMap<ClassId, TimestampMs>,
    /// The entries of `deferred_classes`, oldest first.
    deferred_order: BTreeSet<(TimestampMs, ClassId)>,
}

impl AdvertQuota {
    /// Sets the `count` of jobs of class `id`, the oldest submitted at `submitted`. Returns how many
    /// of them fit within `limit`.
    pub fn admit_jobs(
        &mut self,
        id: ClassId,
        count: u64,
        submitted: TimestampMs,
        limit: u64,
    ) -> u64 {
        self.total_count -= self.admitted_counts.remove(&id).unwrap_or(0);
        if let Some(previous) = self.deferred_classes.remove(&id) {
            self.deferred_order.remove(&(previous, id));
        }
        let admitted_count = count.min(limit.saturating_sub(self.total_count));
        if admitted_count > 0 {
            self.admitted_counts.insert(id, admitted_count);
            self.total_count += admitted_count;
        } else if count > 0 {
            self.deferred_classes.insert(id, submitted);
            self.deferred_order.insert((submitted, id));
        }
        admitted_count
    }

    /// Removes and returns the oldest deferred class, if fewer than `limit` jobs are admitted.
    pub fn pop_admissible_class(&mut self, limit: u64) -> Option<ClassId> {
        if self.total_count >= limit {
            return None;
        }
        let (_, id) = self.deferred_order.pop_first()?;
        self.deferred_classes.remove(&id);
        Some(id)
    }

    pub fn is_deferred(&self, id: &ClassId) -> bool {
        self.deferred_classes.contains_key(id)
    }
}
