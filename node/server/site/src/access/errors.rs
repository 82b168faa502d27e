//! Tells a caller why its scope excludes a request, and where the request is allowed.

use hansa_model::{Caller, CallerProcess, CallerScope, Intermediary, NodeRole, RequestError, Role};

use super::scope::get_effective_role;
use crate::replicated_state::ReplicatedState;

/// Explains why `caller` lacks `required_role`.
pub(crate) fn build_role_error(
    state: &ReplicatedState,
    caller: &Caller,
    required_role: Role,
) -> RequestError {
    let name = &caller.name;
    RequestError::Unauthorized(
        if state.get_policy().get_account_role(caller) < Some(required_role) {
            let roles =
                if required_role == Role::Monitor { "operator or monitor" } else { "operator" };
            format!("{name} is not an {roles} of this site")
        } else if caller.source.process == CallerProcess::OutsideJob
            && let Some(Intermediary::Node(node)) = &caller.source.intermediary
        {
            format!(
                "{name} has no {required_role} rights on node {node}, which is not an admin host; use a \
             server's host, or name an admin host with `hansa node role NODE admin`"
            )
        } else {
            format!("a job has no {required_role} rights, even under the account {name}")
        },
    )
}

/// Explains why a request is outside the scope of `caller`.
pub(crate) fn build_scope_error(state: &ReplicatedState, caller: &Caller) -> RequestError {
    let (name, site) = (&caller.name, &state.name);
    RequestError::Unauthorized(match (&caller.scope, &caller.source.intermediary) {
        (CallerScope::Job(job), Some(Intermediary::Executor { site: executor, .. })) => format!(
            "job {job} runs at site {executor}, from which it may query and change only itself; \
             to submit or use other jobs, {executor} must share the job's submit directory, or \
             the policy of {site} must set peers.{executor}.may_submit = true"
        ),
        (CallerScope::Job(job), _) => {
            format!("job {job} runs under the system account {name}, so it may change only itself")
        }
        (CallerScope::RemoteJob(Some(attempt)), _) => format!(
            "job {} is a remote job at site {site}, and its commands act at its origin",
            attempt.job
        ),
        (CallerScope::RemoteJob(None), _) => {
            format!(
                "account {name} runs the jobs of several remote users; set PBS_JOBID to this job's id"
            )
        }
        (CallerScope::ReadOnly, Some(Intermediary::Node(node_name)))
            if let Some(node) = state.nodes.get(node_name) =>
        {
            match state.get_node_scope(node).account {
                Some(account) if account != *name => {
                    format!("the key of node {node_name} is bound to account {account}")
                }
                _ if get_effective_role(state, node) != NodeRole::Compute
                    && caller.source.process == CallerProcess::OutsideJob =>
                {
                    format!(
                        "login host {node_name} serves only ordinary users, and {name} is a system account"
                    )
                }
                _ => format!(
                    "{name} has no job on node {node_name}, which serves only the jobs that it runs; \
                     use a login host, or make it one with `hansa node role {node_name} login`"
                ),
            }
        }
        (CallerScope::ReadOnly, _) if caller.source.process == CallerProcess::Hidden => format!(
            "a remote job runs as {name} on this host, and /proc hides from the server whether this \
             process belongs to it; use an agent's socket"
        ),
        (CallerScope::ReadOnly, _) => format!("the process belongs to no running job of {name}"),
        _ => {
            "a job cannot obtain an API token, or watch other users' jobs from another site".into()
        }
    })
}
