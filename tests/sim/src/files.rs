//! Simulated user files: each job's input in its working directory, and its result at its origin.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::{Assignment, StageOutConstraints};
use hansa_model::{AttemptId, DurationMs, JobId, TimestampMs};

#[derive(Default)]
pub(crate) struct UserFiles {
    /// The job whose input each directory holds.
    inputs: BTreeMap<WorkDirectory, JobId>,
    /// The result file of each job or task.
    results: BTreeMap<JobId, ResultFile>,
    /// The attempts whose stage-out has replaced a result.
    pub staged_out: BTreeSet<AttemptId>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum WorkDirectory {
    Sandbox(AttemptId),
    /// Shared by a site's nodes. File names differ between jobs, but not between the tasks of an
    /// array.
    Home {
        site: usize,
        job_name: String,
    },
}

struct ResultFile {
    author: ResultWriter,
    changed_at: TimestampMs,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ResultWriter {
    Attempt(AttemptId),
    /// A resubmission after the job ended. `Resubmit` sorts after every `Attempt`.
    Resubmit,
}

fn get_work_directory(site: usize, assignment: &Assignment) -> WorkDirectory {
    if assignment.has_sandbox() {
        WorkDirectory::Sandbox(assignment.attempt.clone())
    } else {
        WorkDirectory::Home { site, job_name: assignment.spec.name.to_string() }
    }
}

impl UserFiles {
    pub fn stage_in(&mut self, site: usize, assignment: &Assignment) {
        self.inputs.insert(get_work_directory(site, assignment), assignment.attempt.job.clone());
    }

    /// Returns the job whose input the script of `assignment` would read.
    pub fn read_input(&self, site: usize, assignment: &Assignment) -> Option<&JobId> {
        self.inputs.get(&get_work_directory(site, assignment))
    }

    pub fn get_author(&self, job: &JobId) -> Option<&ResultWriter> {
        self.results.get(job).map(|file| &file.author)
    }

    /// Whether a stage-out with `constraints` must not replace the result.
    pub fn is_protected(
        &self,
        attempt: &AttemptId,
        constraints: StageOutConstraints,
        now: TimestampMs,
    ) -> bool {
        let is_within =
            |file: &ResultFile, period: DurationMs| now.duration_since(file.changed_at) <= period;
        self.results.get(&attempt.job).is_some_and(|file| {
            file.author != ResultWriter::Attempt(attempt.clone())
                && constraints.protected_period.is_some_and(|period| is_within(file, period))
        })
    }

    pub fn write_result(&mut self, job: &JobId, author: ResultWriter, now: TimestampMs) {
        if let ResultWriter::Attempt(attempt) = &author {
            self.staged_out.insert(attempt.clone());
        }
        self.results.insert(job.clone(), ResultFile { author, changed_at: now });
    }
}
