//! One site's nodes and jobs, independent of the input format.

use std::fmt;
use std::sync::Arc;

use hansa_model::{Caller, DurationMs, Hardware, JobSpec, NodeName, TimestampMs};
use serde::Serialize;

use crate::ReplayError;

#[derive(Debug)]
pub struct Workload {
    pub(crate) name: String,
    pub(crate) nodes: Vec<(NodeName, Hardware)>,
    /// The jobs, sorted by submit time.
    pub(crate) jobs: Vec<WorkloadJob>,
    pub(crate) dropped: Vec<DroppedJobs>,
    /// The assumptions made while reading the input.
    pub(crate) notes: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct WorkloadJob {
    pub submitted: TimestampMs,
    /// The actual runtime, which the scheduler does not know until the job ends.
    pub runtime: DurationMs,
    pub submission: Arc<(Caller, JobSpec)>,
}

/// The records that are excluded from the metrics for one `cause`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DroppedJobs {
    pub cause: String,
    pub count: u64,
    /// The first record dropped for `cause`, for example `line 12`.
    pub first: String,
}

impl fmt::Display for DroppedJobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dropped {}: {} (first: {})", self.count, self.cause, self.first)
    }
}

pub(crate) fn record_dropped_job(
    dropped: &mut Vec<DroppedJobs>,
    cause: &str,
    describe_job: impl FnOnce() -> String,
) {
    match dropped.iter_mut().find(|dropped| dropped.cause == cause) {
        Some(dropped) => dropped.count += 1,
        None => dropped.push(DroppedJobs { cause: cause.into(), count: 1, first: describe_job() }),
    }
}

impl Workload {
    pub(crate) fn new(name: String) -> Self {
        Self { name, nodes: Vec::new(), jobs: Vec::new(), dropped: Vec::new(), notes: Vec::new() }
    }

    pub(crate) fn validate_and_sort_jobs(mut self) -> Result<Self, ReplayError> {
        if self.jobs.is_empty() {
            return Err(ReplayError::Empty { name: self.name, dropped: self.dropped });
        }
        self.jobs.sort_by_key(|job| job.submitted);
        Ok(self)
    }

    pub(crate) fn count_cpus(&self) -> u64 {
        self.nodes.iter().map(|(_, hardware)| u64::from(hardware.ncpus)).sum()
    }
}
