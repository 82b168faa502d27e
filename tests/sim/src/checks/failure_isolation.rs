//! Checks failure isolation: a bad job drains no node, and a bad node holds or ends no job.

use std::collections::BTreeSet;

use hansa_api::{NodeState, Response, RpcResult};
use hansa_model::{ExitReason, JobStatus};

use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle};
use crate::supervisor::LOST_RANK_EXIT_CODE;

const GUARANTEE: Guarantee = Guarantee::FailureIsolation;

/// Checks that no node is drained. The simulated operators never drain or resume nodes.
pub(crate) fn check_nodes(response: &RpcResult) -> CheckResult {
    if let Ok(Response::Nodes(nodes)) = response {
        let drained = nodes.iter().find(|node| node.state == NodeState::Drained);
        require!(drained.is_none(), "a node is drained: {drained:?}");
    }
    Ok(())
}

/// Checks a job held for a launch error. `index` is the job's index in the oracle.
pub(crate) fn check_hold(oracle: &Oracle, index: usize, status: &JobStatus) -> CheckResult {
    let id = &status.id;
    let (job, Some(error)) = (&oracle.jobs[index], &status.error) else { return Ok(()) };
    let tried_count = oracle.failed_launches.get(&index).map_or(0, |nodes| nodes.len());
    // A site does not know a node that has not registered, or whose registration was lost in a
    // restore.
    let job_attempts = oracle
        .attempts
        .iter()
        .filter(|(attempt, _)| (&attempt.job.site, attempt.job.number) == (&id.site, id.number));
    let first_launch = job_attempts.map(|(_, attempt)| attempt.first_seen).min();
    let allows_origin = job.spec.request.sites.allows_site(&id.site);
    let earlier = oracle.attempts.values().filter(|attempt| {
        allows_origin
            && attempt.executor == Some(job.site)
            && Some(attempt.first_seen) < first_launch
    });
    let known_nodes: BTreeSet<_> = earlier.flat_map(|attempt| &attempt.nodes).collect();
    let has_spare_node = known_nodes.len() as u64 > job.spec.request.count_chunks()
        && !oracle.restored_at.contains_key(&job.site);
    require!(
        tried_count > 1 || !has_spare_node,
        "{id} is held ({error}) without a launch on a second node"
    );
    let is_held_for_one_task = status.tasks.is_some()
        && status.holds.system
        && job.spec.depend.is_empty()
        && job.spec.rerunnable;
    require!(
        !is_held_for_one_task || !oracle.current_version_sites.contains(&job.site),
        "the whole array {id} is held for one task's failure ({error})"
    );
    Ok(())
}

/// A script that fails because one of its nodes died must be reported as lost, unless it was being
/// stopped anyway.
pub(super) fn check_terminal_status(
    oracle: &Oracle,
    job: &JobRecord,
    status: &JobStatus,
) -> CheckResult {
    let Some(execution) = &status.execution else { return Ok(()) };
    if execution
        .result
        .as_ref()
        .is_some_and(|result| result.exit_reason == ExitReason::Exited(LOST_RANK_EXIT_CODE))
    {
        let attempt = &execution.attempt;
        let may_be_stopped = job.modified_by_user
            || oracle.has_restore_since_claim(attempt, job)
            || oracle.was_declared_lost(attempt, job)
            || oracle.attempts[attempt]
                .executor
                .is_some_and(|site| oracle.preempting_sites.contains(&site));
        require!(may_be_stopped, "{} has failed for good because a node died", status.id);
    }
    Ok(())
}
