//! Tracks an attempt's suspended time, which does not count toward its walltime.

use serde::{Deserialize, Serialize};

use crate::{DurationMs, TimestampMs};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SuspensionTime {
    /// The last applied [`AttemptControl::suspend_sequence`](crate::AttemptControl).
    pub sequence: u32,
    /// Total suspended time as of `updated_at`.
    pub total: DurationMs,
    pub updated_at: TimestampMs,
}

impl SuspensionTime {
    pub fn is_suspended(&self) -> bool {
        self.sequence % 2 == 1
    }

    pub fn get_total_at(&self, now: TimestampMs) -> DurationMs {
        if self.is_suspended() {
            self.total + now.duration_since(self.updated_at)
        } else {
            self.total
        }
    }

    pub fn advance_sequence(&mut self, sequence: u32, updated_at: TimestampMs) {
        if sequence > self.sequence {
            *self = Self { sequence, total: self.get_total_at(updated_at), updated_at };
        }
    }
}
