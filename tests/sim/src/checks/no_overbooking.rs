//! Checks that no resource is allocated twice, no job overlaps a maintenance window, and admin
//! slots run only local admin jobs.

use hansa_model::StartKind;

use super::{CheckResult, Guarantee};
use crate::oracle::{JobRecord, Oracle, RunRecord};
use crate::scenario::{KILL_GRACE, NODE_CPU_COUNT};

const GUARANTEE: Guarantee = Guarantee::NoOverbooking;

fn is_in_admin_slot(run: &RunRecord) -> bool {
    run.launch.assignment.start_kind == StartKind::AdminSlot
}

/// Counts the run's CPUs from the job's own request, not from the claim.
fn count_cpus(run: &RunRecord) -> u32 {
    let slices = run.launch.assignment.placement.iter().filter(|slice| slice.node == run.node);
    slices
        .map(|slice| slice.count * run.get_spec().request.chunks[usize::from(slice.chunk)].ncpus)
        .sum()
}

/// Lists the unsuspended runs on the same node and in the same kind of slot as `run`.
fn list_colocated_runs<'a>(oracle: &'a Oracle, run: &RunRecord) -> Vec<&'a RunRecord> {
    let is_colocated = |other: &&RunRecord| {
        other.node == run.node && is_in_admin_slot(other) == is_in_admin_slot(run)
    };
    oracle.iter_active_runs().filter(is_colocated).filter(|other| !other.is_suspended).collect()
}

/// Checks that the node has capacity for `run`, before `run` is marked as running.
pub(crate) fn check_capacity(oracle: &Oracle, run: &RunRecord) -> CheckResult {
    let (id, node, colocated) =
        (&run.get_attempt_id().job, &run.node, list_colocated_runs(oracle, run));
    let all_runs = || colocated.iter().copied().chain([run]);
    let used: u32 = all_runs().map(count_cpus).sum();
    require!(used <= NODE_CPU_COUNT, "with {id}, {used} CPUs are in use on {node}");
    let is_exclusive = all_runs().any(|other| other.get_spec().request.place.exclusive);
    require!(colocated.is_empty() || !is_exclusive, "{id} shares {node} with an exclusive job");
    Ok(())
}

pub(super) fn check_start(oracle: &Oracle, job: &JobRecord, run: &RunRecord) -> CheckResult {
    let (id, node, request) = (&run.get_attempt_id().job, &run.node, &run.get_spec().request);
    let claimed = &run.launch.assignment.class.request;
    require!(request.chunks == claimed.chunks, "{id} runs on what was held for another request");
    if is_in_admin_slot(run) {
        let is_admin = job.spec.queue.as_ref().is_some_and(|queue| queue.as_str() == "admin");
        require!(is_admin && job.site == run.site, "{id} has taken the admin slot of {node}");
        require!(
            list_colocated_runs(oracle, run).is_empty(),
            "the admin slot of {node} is taken, and {id} starts in it"
        );
        return Ok(());
    }
    check_capacity(oracle, run)?;

    let deadline = oracle.deadlines[&(node.clone(), run.launch.id)];
    let end = run.start_wall_time + request.walltime + KILL_GRACE;
    require!(
        deadline.is_none_or(|limit| end <= limit),
        "{id} could overlap the maintenance window of {node}"
    );
    Ok(())
}
