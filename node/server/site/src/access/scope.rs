//! Derives a caller's scope from how it reached the site.

use hansa_model::policy::is_system_account;
use hansa_model::{
    AttemptId, Caller, CallerProcess, CallerScope, Intermediary, JobRef, NodeName, NodeRole,
    RequestError, UserName, Version,
};

use crate::error::RejectionCause;
use crate::replicated_state::ReplicatedState;
use crate::state::{Node, Run};

/// Returns `caller` with its scope. A command that a peer relays gets [`CallerScope::Job`].
pub(crate) fn resolve_scope(
    state: &ReplicatedState,
    mut caller: Caller,
) -> Result<Caller, RequestError> {
    let (scope, runs) = match &caller.source.intermediary {
        Some(Intermediary::Executor { site, attempt }) => {
            state.find_current_attempt(attempt, site).ok_or(RejectionCause::AttemptSuperseded)?;
            (CallerScope::Job(attempt.job.clone()), Vec::new())
        }
        Some(Intermediary::Node(name)) => {
            let node = state.nodes.get(name);
            get_scope_on_node(state, &caller, node.ok_or_else(|| build_revoked_error(name))?)
        }
        None => get_scope_on_server(state, &caller),
    };
    if caller.groups.is_empty() {
        let mut local_runs = runs.iter().filter(|run| !run.assignment.is_remote);
        caller.groups.extend(local_runs.find_map(|run| run.assignment.spec.group.clone()));
    }
    Ok(Caller { scope, ..caller })
}

/// Returns the role with which `node` relays commands. Every node is a login host on a single-user
/// site, and in format version 1, in which an operator cannot assign roles.
pub(crate) fn get_effective_role(state: &ReplicatedState, node: &Node) -> NodeRole {
    let has_roles =
        state.version > Version::FIRST && state.get_policy().users.single_user.is_none();
    match state.get_node_scope(node).role {
        NodeRole::Compute if !has_roles => NodeRole::Login,
        role => role,
    }
}

fn build_revoked_error(node: &NodeName) -> RequestError {
    RequestError::Unauthorized(format!("node {node} has been removed from this site"))
}

/// Returns the scope of a caller whom `node` asserts, and the runs from which it is derived.
fn get_scope_on_node<'a>(
    state: &'a ReplicatedState,
    caller: &Caller,
    node: &'a Node,
) -> (CallerScope, Vec<&'a Run>) {
    let bound_account = state.get_node_scope(node).account;
    if bound_account.as_ref().is_some_and(|account| *account != caller.name) {
        return (CallerScope::ReadOnly, Vec::new());
    }
    let is_outside_job = |runs: &[&Run]| match caller.source.process {
        CallerProcess::OutsideJob => true,
        CallerProcess::InJob(_) => false,
        CallerProcess::Hidden => runs.is_empty(),
    };
    let runs = list_account_runs(state, [node], &caller.name);
    // A job of root or of the server's account would give the node every right.
    let is_named = bound_account.is_some() || state.get_policy().users.single_user.is_some();
    let is_ordinary_user = is_named || !is_system_account(&caller.name);
    let scope = match get_effective_role(state, node) {
        NodeRole::Admin if is_outside_job(&runs) => CallerScope::Full,
        NodeRole::Login if is_outside_job(&runs) && is_ordinary_user => CallerScope::User,
        _ => get_job_scope(caller, &runs, is_ordinary_user),
    };
    (scope, runs)
}

fn get_scope_on_server<'a>(
    state: &'a ReplicatedState,
    caller: &Caller,
) -> (CallerScope, Vec<&'a Run>) {
    if caller.source.process == CallerProcess::OutsideJob {
        return (CallerScope::Full, Vec::new());
    }
    let nodes = state.nodes.values().map(|node| &**node);
    let nodes_on_host = nodes.filter(|node| node.hardware.host == caller.source.host);
    let runs = list_account_runs(state, nodes_on_host, &caller.name);
    let scope = match caller.source.process {
        CallerProcess::Hidden if runs.is_empty() => CallerScope::Full,
        // The process is either the local user's or the remote job's, and they act at different sites.
        CallerProcess::Hidden if runs.iter().any(|run| run.assignment.is_remote) => {
            CallerScope::ReadOnly
        }
        _ => get_job_scope(caller, &runs, true),
    };
    (scope, runs)
}

fn list_account_runs<'a>(
    state: &'a ReplicatedState,
    nodes: impl IntoIterator<Item = &'a Node>,
    account: &UserName,
) -> Vec<&'a Run> {
    let attempts = nodes.into_iter().flat_map(|node| node.launches.values());
    let runs = attempts.filter_map(|attempt| state.runs.get(attempt)).map(|run| &**run);
    runs.filter(|run| run.assignment.account == *account).collect()
}

/// Returns the scope of a process that belongs to one of `runs`. They share an account, so the
/// kernel does not isolate them from each other, and the process may name any of them.
fn get_job_scope(caller: &Caller, runs: &[&Run], may_act_for_owner: bool) -> CallerScope {
    let is_named = |attempt: &AttemptId| {
        caller.source.process == CallerProcess::InJob(Some(JobRef::from(attempt.job.clone())))
    };
    let named_run = runs.iter().rfind(|run| is_named(&run.assignment.attempt));
    let local_run = || runs.iter().find(|run| !run.assignment.is_remote);
    let Some(run) = named_run.or_else(local_run).or(runs.first()) else {
        return CallerScope::ReadOnly;
    };
    if !run.assignment.is_remote {
        let job = run.assignment.attempt.job.clone();
        return if may_act_for_owner { CallerScope::JobOwner } else { CallerScope::Job(job) };
    }
    let has_same_owner = |other: &&Run| other.assignment.class.owner == run.assignment.class.owner;
    let is_identified = named_run.is_some() || runs.iter().all(has_same_owner);
    CallerScope::RemoteJob(is_identified.then(|| run.assignment.attempt.clone()))
}
