//! Checks that a site partitioned from all others keeps scheduling its own jobs, including those in
//! global queues.

use crate::oracle::Oracle;
use crate::workload::UNBOUNDED_RUNTIME;

/// Returns a failure description until the job with index `probe_index` has run at its isolated
/// site.
pub(crate) fn find_unstarted_probe(oracle: &Oracle, probe_index: usize) -> Option<String> {
    let job = &oracle.jobs[probe_index];
    let has_run = oracle.iter_primary_runs().any(|run| run.get_spec().name == job.spec.name);
    // A claim that was in flight when the partition began may have been granted the job.
    let mut attempts = oracle.attempts.iter().filter(|(id, _)| Some(&id.job) == job.id.as_ref());
    let is_remote = attempts.any(|(_, attempt)| attempt.executor != Some(job.site));
    // Only its origin can end an unbounded remote job, which may occupy the whole site.
    let has_unbounded_remote_job =
        oracle.iter_active_runs().filter(|run| run.site == job.site).any(|run| {
            let running_job = oracle.get_job_by_name(&run.get_spec().name);
            running_job.runtime == UNBOUNDED_RUNTIME && running_job.site != job.site
        });
    (!has_run && !is_remote && !has_unbounded_remote_job)
        .then(|| format!("{:?} has not started", job.id))
}
