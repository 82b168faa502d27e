//! Checks that an acknowledged delete, hold or alteration applies to every later attempt, and that
//! dependencies are enforced.

use hansa_model::ExitReason;

use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle, RunRecord};

const GUARANTEE: Guarantee = Guarantee::CommandOrdering;

pub(super) fn check_start(oracle: &Oracle, job: &JobRecord, run: &RunRecord) -> CheckResult {
    let (id, granted) =
        (&run.get_attempt_id().job, oracle.attempts[run.get_attempt_id()].first_seen);
    require!(
        job.deleted_at.is_none_or(|sequence| granted < sequence),
        "{id} starts, though it was deleted"
    );
    require!(
        job.held_at.is_none_or(|sequence| granted < sequence),
        "{id} starts, though it is held"
    );
    if let Some((_, spec)) = job.altered.as_ref().filter(|(sequence, _)| *sequence < granted) {
        require!(
            spec.request.chunks == run.get_spec().request.chunks,
            "{id} starts as it once was"
        );
    }
    if let Some(target) = job.after_ok.map(|index| &oracle.jobs[index].spec.name) {
        let runs = oracle.iter_primary_runs().filter(|run| run.get_spec().name == *target);
        let mut results = runs.filter_map(|run| run.result.as_ref());
        require!(
            results.any(|result| result.exit_reason == ExitReason::Exited(0)),
            "{id} starts before its turn"
        );
    }
    Ok(())
}
