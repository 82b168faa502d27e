//! Checks that after recovery every feasible job runs and ends, and no resources stay allocated to
//! it.

use hansa_api::{Response, RpcResult};
use hansa_model::JobStatus;

use super::{CheckResult, Guarantee};
use crate::disk::StoredHistory;
use crate::oracle::JobRecord;
use crate::simulator::Simulator;

const GUARANTEE: Guarantee = Guarantee::Liveness;

/// Describes a job, request or launch that has not finished, if any.
pub(crate) fn find_unfinished_work(simulator: &Simulator) -> Option<String> {
    let has_origin =
        |name| !simulator.sites[simulator.oracle.get_job_by_name(name).site].is_destroyed;
    for site in simulator.list_surviving_sites() {
        if let Some(job) = &simulator.sites[site].unfinished_job {
            return Some(format!("{job} has not ended"));
        }
        if simulator.requests.has_pending_at(site) {
            return Some(format!("a call to site {site} has no answer"));
        }
    }
    simulator.nodes.iter().find_map(|node| {
        let mut launches =
            node.agent.as_ref()?.iter_launches().map(|(launch, _)| &launch.assignment);
        let active = launches.find(|assignment| has_origin(&assignment.spec.name))?;
        Some(format!("node {} still has a launch of {}", node.name, active.attempt.job))
    })
}

/// Checks a site's reported state when no work remains.
pub(crate) fn check_idle_response(simulator: &Simulator, response: &RpcResult) -> CheckResult {
    // The exits of a destroyed site's remote jobs are never acknowledged.
    if simulator.sites.iter().any(|site| site.is_destroyed) {
        return Ok(());
    }
    match response {
        Ok(Response::Nodes(nodes)) => {
            let busy = nodes.iter().find(|node| node.used_cpus > 0 || !node.jobs.is_empty());
            require!(busy.is_none(), "nothing runs, and yet: {busy:?}");
        }
        Ok(Response::Sites(sites)) => {
            let busy = sites.iter().find(|site| site.inbound_attempts + site.outbound_attempts > 0);
            require!(busy.is_none(), "nothing runs, and yet: {busy:?}");
        }
        other => {
            let is_empty =
                matches!(other, Ok(Response::Server(server)) if server.jobs.get_total() == 0);
            require!(is_empty, "all jobs are over, and yet: {other:?}");
        }
    }
    Ok(())
}

pub(super) fn check_final_state(
    history: &StoredHistory,
    job: &JobRecord,
    status: &JobStatus,
) -> CheckResult {
    let has_cause = job.modified_by_user || !job.spec.depend.is_empty();
    let was_tried = match job.spec.array.as_ref().filter(|_| status.tasks.is_some()) {
        Some(array) => array
            .tasks
            .iter_indices()
            .all(|task| history.finished_jobs.contains_key(&(Some(task), status.id.number))),
        None => status.execution.is_some(),
    };
    require!(was_tried || has_cause, "{} ended untried: {:?}", status.id, status.comment);
    Ok(())
}
