//! Invariants that hold after every record. A replica checks them on loading and before a snapshot.

use std::collections::HashMap;

use hansa_model::{Digest, JobNumber};

use super::{SiteState, StateError};

impl SiteState {
    /// Checks reference counts, jobs and launches, in time linear in the size of the state.
    pub fn check_invariants(&self) -> Result<(), StateError> {
        self.check_reference_counts()?;
        self.check_jobs()?;
        self.check_launches()
    }

    fn check_reference_counts(&self) -> Result<(), StateError> {
        let jobs = || self.jobs.values();
        compare_counts("options", self.specs.iter_counts(), jobs().map(|job| job.spec))?;
        let classes = self.classes.iter_counts().map(|(id, count)| (id.0, count));
        compare_counts("equivalence class", classes, jobs().map(|job| job.class_id.0))?;
        let runs = self.runs.values().filter(|run| run.has_payload_reference);
        let payloads = jobs().map(|job| job.payload).chain(runs.map(|run| run.assignment.payload));
        compare_counts("script", self.payloads.iter_counts(), payloads)
    }

    fn check_jobs(&self) -> Result<(), StateError> {
        if let Some((&number, _)) = self.jobs.range(self.next_number..=JobNumber::MAX).next() {
            return Err(StateError::UnexpectedJobNumber { number, expected: self.next_number });
        }
        for task_key in self.attempts.keys() {
            self.jobs.get(&task_key.number).ok_or(StateError::UnknownJob(task_key.number))?;
        }
        for (&number, job) in self.jobs.range(JobNumber::MIN..=JobNumber::MAX) {
            let Some(tasks) = &job.tasks else { continue };
            let array = self.get_job_view(number)?.spec.array.as_ref();
            let total = array.ok_or(StateError::NotAnArray(number))?.tasks.count().into();
            let granted_count = self.iter_job_attempts(number).count() as u64;
            let found = tasks.count_pending() + granted_count + u64::from(tasks.finished_count);
            if found != total {
                return Err(StateError::TaskCount { number, total, found });
            }
        }
        Ok(())
    }

    fn check_launches(&self) -> Result<(), StateError> {
        for (name, node) in &self.nodes {
            for (&launch, attempt) in &node.launches {
                if self.runs.get(attempt).is_none_or(|run| run.find_launch_index(name).is_none()) {
                    return Err(StateError::OrphanedLaunch { node: name.clone(), launch });
                }
            }
        }
        Ok(())
    }
}

fn compare_counts(
    kind: &'static str,
    counts: impl Iterator<Item = (Digest, u32)>,
    references: impl Iterator<Item = Digest>,
) -> Result<(), StateError> {
    let mut counts: HashMap<_, _> = counts.map(|(digest, count)| (digest, (count, 0))).collect();
    for digest in references {
        counts.entry(digest).or_default().1 += 1;
    }
    let mismatches = counts.into_iter().filter(|(_, (counted, found))| counted != found);
    match mismatches.min() {
        Some((digest, (counted, found))) => {
            Err(StateError::ReferenceCount { kind, digest, counted, found })
        }
        None => Ok(()),
    }
}
