//! Totals of a job's resource request, as printed by `hansa lint`.

use hansa_model::{JobSpec, JoinOutput, QueueName, Text};
use serde::Serialize;

/// Totals of a request. `None` means that the job uses the site's default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RequestSummary {
    pub name: Text,
    pub queue: Option<QueueName>,
    pub total_cpus: u64,
    pub total_gpus: u64,
    pub total_mem_bytes: Option<u64>,
    pub chunks: u64,
    pub walltime_s: Option<u64>,
    pub array_tasks: Option<u32>,
    pub join: &'static str,
    pub select: String,
    pub place: String,
    /// The value of `-l site=`.
    pub sites: Option<String>,
}

impl RequestSummary {
    pub fn from_spec(spec: &JobSpec) -> Self {
        let request = &spec.request;
        let to_nonzero = |amount| Some(amount).filter(|&amount| amount > 0);
        Self {
            name: spec.name.clone(),
            queue: spec.queue.clone(),
            total_cpus: request.count_cpus(),
            total_gpus: request.count_gpus(),
            total_mem_bytes: to_nonzero(request.sum_mem().0),
            chunks: request.count_chunks(),
            walltime_s: to_nonzero(request.walltime.as_secs()),
            array_tasks: spec.array.as_ref().map(|array| array.tasks.count()),
            join: format_join_option(spec.files.join),
            select: request.format_select(),
            place: request.place.to_string(),
            sites: request.sites.format_option(),
        }
    }
}

/// Returns the `-j` option value for `join`.
pub fn format_join_option(join: JoinOutput) -> &'static str {
    match join {
        JoinOutput::Separate => "n",
        JoinOutput::IntoStdout => "oe",
        JoinOutput::IntoStderr => "eo",
    }
}
