//! Job counts by state and a log of changed jobs, maintained incrementally so that polling is
//! cheap.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hansa_api::{ChangeCursor, JobChanges, StateCounts};
use hansa_model::{EquivalenceClass, JobNumber, JobState, QueueName, UserName};

use super::Origin;
use crate::JobScan;
use crate::context::LeaderContext;
use crate::state::TaskKey;

/// The capacity of the change log, and therefore the maximum number of jobs in one response.
const CHANGE_LOG_CAPACITY: usize = 2000;

#[derive(Default)]
pub(crate) struct JobCounts {
    queues: Vec<(QueueName, StateCounts)>,
    /// The index of each user in `owner_counts`.
    owner_indexes: BTreeMap<UserName, u32>,
    /// The number of unfinished jobs of each user.
    owner_counts: Vec<u64>,
    counted: BTreeMap<JobNumber, CountedJob>,
    /// The jobs that are neither pending nor finished. Their number is independent of the queue
    /// length.
    active_jobs: BTreeSet<JobNumber>,
    change_log: VecDeque<JobNumber>,
    change_count: u64,
}

/// The queue, owner and state under which a job is counted.
#[derive(Clone, Copy)]
struct CountedJob {
    queue_index: u32,
    owner_index: u32,
    state: JobState,
}

fn is_active_state(state: JobState) -> bool {
    !matches!(state, JobState::Queued | JobState::Held | JobState::Waiting) && !state.is_terminal()
}

impl JobCounts {
    /// Counts job `number` under the `current` class and state, or removes it if `current` is
    /// `None`.
    pub fn update_job(
        &mut self,
        number: JobNumber,
        current: Option<(&EquivalenceClass, JobState)>,
    ) {
        match current {
            Some((_, state)) if is_active_state(state) => self.active_jobs.insert(number),
            _ => self.active_jobs.remove(&number),
        };
        let current = current.map(|(class, state)| CountedJob {
            queue_index: self.get_queue_index(&class.queue),
            owner_index: self.get_owner_index(&class.owner.name),
            state,
        });
        let previous = match current {
            Some(current) => self.counted.insert(number, current),
            None => self.counted.remove(&number),
        };
        for (entry, delta) in [(previous, -1), (current, 1)] {
            let Some(CountedJob { queue_index, owner_index, state }) = entry else { continue };
            if let Some(queue_count) = self.queues[queue_index as usize].1.get_count_mut(state) {
                for count in [queue_count, &mut self.owner_counts[owner_index as usize]] {
                    *count = count.saturating_add_signed(delta);
                }
            }
        }
    }

    fn get_owner_index(&mut self, owner: &UserName) -> u32 {
        *self.owner_indexes.entry(owner.clone()).or_insert_with(|| {
            self.owner_counts.push(0);
            self.owner_counts.len() as u32 - 1
        })
    }

    /// Returns the number of unfinished jobs of `owner`. An array counts once.
    pub fn get_owner_count(&self, owner: &UserName) -> u64 {
        self.owner_indexes.get(owner).map_or(0, |&index| self.owner_counts[index as usize])
    }

    /// Returns the index of `queue`, adding it if needed. Indexes of empty queues are reused, since
    /// each reservation adds a new queue name.
    fn get_queue_index(&mut self, queue: &QueueName) -> u32 {
        let existing = self.queues.iter().position(|(name, _)| name == queue);
        let index = existing.unwrap_or_else(|| {
            let empty = self.queues.iter().position(|(_, counts)| counts.get_total() == 0);
            let index = empty.unwrap_or(self.queues.len());
            let replaced = index..self.queues.len().min(index + 1);
            self.queues.splice(replaced, [(queue.clone(), StateCounts::default())]);
            index
        });
        index as u32
    }

    pub fn get_queue_counts(&self, queue: &QueueName) -> StateCounts {
        self.queues
            .iter()
            .find(|(name, _)| name == queue)
            .map(|(_, counts)| *counts)
            .unwrap_or_default()
    }

    pub fn get_total_counts(&self) -> StateCounts {
        let sum = |count: fn(&StateCounts) -> u64| {
            self.queues.iter().map(|(_, counts)| count(counts)).sum()
        };
        StateCounts {
            queued: sum(|counts| counts.queued),
            held: sum(|counts| counts.held),
            waiting: sum(|counts| counts.waiting),
            running: sum(|counts| counts.running),
            exiting: sum(|counts| counts.exiting),
        }
    }

    pub fn record_change(&mut self, number: JobNumber) {
        if self.change_log.len() == CHANGE_LOG_CAPACITY {
            self.change_log.pop_front();
        }
        self.change_log.push_back(number);
        self.change_count += 1;
    }
}

impl Origin {
    /// Returns the in-memory jobs that `scan` must examine to find jobs in `states`.
    pub fn scan_live_jobs(
        &self,
        context: &LeaderContext<'_>,
        scan: JobScan,
        states: &[JobState],
    ) -> Vec<JobNumber> {
        if !states.is_empty() && states.iter().copied().all(is_active_state) {
            scan.take_items(self.job_counts.active_jobs.range(scan.get_number_range()).copied())
        } else {
            scan.take_items(
                context.state.jobs.range(scan.get_number_range()).map(|(&number, _)| number),
            )
        }
    }

    pub fn get_job_changes(
        &self,
        context: &LeaderContext<'_>,
        from: Option<ChangeCursor>,
    ) -> JobChanges {
        let job_counts = &self.job_counts;
        let next = ChangeCursor {
            leader_generation: context.state.leader_generation,
            sequence: job_counts.change_count,
        };
        let from = from.unwrap_or(next);
        let missed = next
            .sequence
            .checked_sub(from.sequence)
            .filter(|_| from.leader_generation == next.leader_generation);
        let missed = missed.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX);
        let numbers: BTreeSet<JobNumber> =
            job_counts.change_log.iter().rev().take(missed).copied().collect();
        let get_row = |number| match context.state.find_job(number) {
            Some(view) => Some(view.build_summary(None, context.now.wall)),
            None => context
                .get_history_row(TaskKey::from_job_number(number))
                .map(|status| status.to_summary()),
        };
        let jobs = numbers.into_iter().filter_map(get_row).collect();
        JobChanges { jobs, has_overflowed: missed > job_counts.change_log.len(), next }
    }
}
