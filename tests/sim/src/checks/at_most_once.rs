//! Checks that two attempts of a job never run concurrently, and that a non-rerunnable job starts
//! at most once.

use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle, RunRecord};

const GUARANTEE: Guarantee = Guarantee::AtMostOnce;

pub(super) fn check_start(oracle: &Oracle, job: &JobRecord, run: &RunRecord) -> CheckResult {
    let (attempt, id) = (run.get_attempt_id(), &run.get_attempt_id().job);
    for other in oracle.runs.iter().filter(|other| other.get_attempt_id().job == *id) {
        let (node, are_both_primary) =
            (&other.node, run.launch.is_first_node && other.launch.is_first_node);
        if other.get_attempt_id() == attempt {
            require!(!are_both_primary && *node != run.node, "one attempt of {id} started twice");
            continue;
        }
        require!(
            job.spec.rerunnable || !are_both_primary,
            "{id} is not rerunnable, and ran on {node}"
        );
        let is_exempt = [attempt, other.get_attempt_id()]
            .map(|attempt_id| oracle.was_declared_lost(attempt_id, job));
        require!(
            other.result.is_some() || is_exempt.contains(&true),
            "{id} starts on {} while it still runs on {node}",
            run.node
        );
    }
    Ok(())
}
