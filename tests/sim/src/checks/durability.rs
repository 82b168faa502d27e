//! Checks that an acknowledged job is never lost, one submit creates one job, and no job number is
//! reused.

use hansa_model::{JobId, JobStatus, RequestError};

use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle, RunRecord};

const GUARANTEE: Guarantee = Guarantee::Durability;

fn has_same_number(first: &JobId, second: &JobId) -> bool {
    (&first.site, first.number) == (&second.site, second.number)
}

pub(crate) fn check_submit(oracle: &Oracle, id: &JobId) -> CheckResult {
    let mut ids = oracle.jobs.iter().filter_map(|job| job.id.as_ref());
    require!(!ids.any(|other| has_same_number(id, other)), "{id} was issued twice");
    Ok(())
}

pub(super) fn check_start(oracle: &Oracle, job: &JobRecord, run: &RunRecord) -> CheckResult {
    let (id, name) = (&run.get_attempt_id().job, &job.spec.name);
    let earlier = oracle.runs.iter().filter(|other| other.get_spec().name == *name);
    let mut ids = earlier.map(|other| &other.get_attempt_id().job).chain(&job.id);
    require!(ids.all(|other| has_same_number(id, other)), "{id} is a second job from one submit");
    let has_correct_payload = run.payload.as_deref() == Some(&job.build_payload());
    require!(has_correct_payload || !run.launch.is_first_node, "{id} runs without its own script");
    Ok(())
}

pub(super) fn check_status(
    job: &JobRecord,
    status: &Result<JobStatus, RequestError>,
) -> CheckResult {
    match status {
        Ok(status) => {
            require!(status.spec.name == job.spec.name, "{} has become another job", status.id);
        }
        Err(error) => {
            require!(job.may_be_lost, "an acknowledged job is gone: {error}");
        }
    }
    Ok(())
}
