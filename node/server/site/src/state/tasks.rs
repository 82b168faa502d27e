//! The tasks of an array that have no current attempt, identified by their position in the array.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::codec::Since;
use hansa_model::{RangeSet, TimestampMs};
use serde::{Deserialize, Serialize};

/// The maximum number of stored failure causes per array. Beyond this limit, a task shows the cause
/// of another task.
const MAX_CAUSE_COUNT: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ArrayProgress {
    /// The tasks that may be granted.
    pub waiting: RangeSet,
    pub finished_count: u32,
    pub failed_count: u32,
    /// The number of attempts that have started.
    pub started_count: u64,
    #[serde(with = "Since::<2>")]
    pub deferred: DeferredTasks,
    /// The index of the first task whose files were not delivered.
    #[serde(with = "Since::<2>")]
    pub first_undelivered: Option<u32>,
}

/// Tasks whose launch has failed. They are tracked separately so that the other tasks can run.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeferredTasks {
    pub delayed: RangeSet,
    /// The retry time of each delayed task. May include tasks that have since been deleted.
    retries: BTreeSet<(TimestampMs, u64)>,
    pub held: RangeSet,
    /// The error of the most recently held task.
    pub error: String,
    /// The cause of each task's last failed launch.
    pub causes: BTreeMap<u64, String>,
}

impl ArrayProgress {
    pub fn new(count: u64) -> Self {
        Self { waiting: RangeSet::from(0..count), ..Self::default() }
    }

    /// Counts the tasks that have no attempt and have not finished: waiting, delayed or held.
    pub fn count_pending(&self) -> u64 {
        self.waiting.len() + self.deferred.delayed.len() + self.deferred.held.len()
    }

    pub fn is_pending(&self, position: u64) -> bool {
        let DeferredTasks { delayed, held, .. } = &self.deferred;
        [&self.waiting, delayed, held].iter().any(|tasks| tasks.contains(position))
    }

    /// Removes the task at `position` from the pending tasks. Returns whether the task was pending.
    pub fn remove_pending(&mut self, position: u64) -> bool {
        let DeferredTasks { delayed, held, causes, .. } = &mut self.deferred;
        causes.remove(&position);
        [&mut self.waiting, delayed, held].into_iter().any(|tasks| tasks.remove(position))
    }

    /// Removes all pending tasks, and returns their number.
    pub fn clear_pending(&mut self) -> u64 {
        let count = self.count_pending();
        (self.waiting, self.deferred) = Default::default();
        count
    }

    pub fn delay_task(&mut self, position: u64, until: TimestampMs, cause: &str) {
        self.record_cause(position, cause);
        self.deferred.delayed.insert(position);
        self.deferred.retries.insert((until, position));
    }

    pub fn hold_task(&mut self, position: u64, error: &str) {
        self.record_cause(position, error);
        self.deferred.held.insert(position);
        error.clone_into(&mut self.deferred.error);
    }

    fn record_cause(&mut self, position: u64, cause: &str) {
        if self.deferred.causes.len() < MAX_CAUSE_COUNT {
            self.deferred.causes.insert(position, cause.into());
        }
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.delayed.is_empty() || !self.deferred.held.is_empty()
    }

    pub fn get_next_retry(&self) -> Option<TimestampMs> {
        self.deferred.retries.first().map(|(time, _)| *time)
    }

    /// Moves the delayed tasks whose retry time is at or before `now` to `waiting`.
    pub fn resume_due_tasks(&mut self, now: TimestampMs) {
        while self.get_next_retry().is_some_and(|time| time <= now)
            && let Some((_, position)) = self.deferred.retries.pop_first()
        {
            if self.deferred.delayed.remove(position) {
                self.deferred.causes.remove(&position);
                self.waiting.insert(position);
            }
        }
    }

    pub fn resume_all_tasks(&mut self) {
        let DeferredTasks { delayed, held, .. } = std::mem::take(&mut self.deferred);
        for mut tasks in [delayed, held] {
            while let Some(position) = tasks.first() {
                tasks.remove(position);
                self.waiting.insert(position);
            }
        }
    }
}
