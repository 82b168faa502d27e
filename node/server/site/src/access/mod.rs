//! Restricts a request to the scope of its caller, which depends on how the caller reached the site.

mod errors;
mod scope;
mod submit_right;

use hansa_api::{StreamKind, UserRequest};
use hansa_model::{
    AttemptId, Caller, CallerScope, Intermediary, JobId, JobRef, RequestError, Role,
};

pub(crate) use self::errors::{build_role_error, build_scope_error};
pub(crate) use self::scope::{get_effective_role, resolve_scope};
pub(crate) use self::submit_right::{SubmitRight, find_calling_attempt, get_submit_right};
use crate::context::LeaderContext;
use crate::federation::Federation;
use crate::state::Attempt;

/// Returns `caller` with its scope, including the right to submit that this site grants to a peer.
pub(crate) fn authorize_caller(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: Caller,
) -> Result<Caller, RequestError> {
    let mut caller = resolve_scope(context.state, caller)?;
    if let SubmitRight::Granted = get_submit_right(context, federation, &caller) {
        caller.scope = CallerScope::JobOwner;
    }
    Ok(caller)
}

/// Returns `caller` with its scope, if it has at least `required_role` in that scope.
pub(crate) fn authorize_role(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: Caller,
    required_role: Role,
) -> Result<Caller, RequestError> {
    let caller = authorize_caller(context, federation, caller)?;
    if context.get_role(&caller)? < required_role {
        return Err(build_role_error(context.state, &caller, required_role));
    }
    Ok(caller)
}

/// Rejects a `request` outside the scope of `caller`. Narrows a listing to that scope, and resolves
/// what the request leaves to the caller's job.
pub(crate) fn restrict_request(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: &Caller,
    request: &mut UserRequest,
) -> Result<(), RequestError> {
    if let UserRequest::List(_) = request {
        require_pending_proof(context, federation, caller)?;
    }
    let is_allowed = match (&caller.scope, request) {
        (CallerScope::Full | CallerScope::User, _) => true,
        (_, UserRequest::IssueToken(_)) => false,
        (CallerScope::JobOwner, request) => find_calling_attempt(context, caller)
            .is_none_or(|attempt| restrict_to_owner(attempt, request)),
        (CallerScope::Job(job), request) => {
            let is_local = find_calling_attempt(context, caller).is_none();
            is_local && is_public_query(request) || restrict_to_job(context, job, request)
        }
        (CallerScope::RemoteJob(_), UserRequest::Nodes) => true,
        // The executor reports a job's own status while its origin is unreachable.
        (CallerScope::RemoteJob(Some(attempt)), UserRequest::Status(jobs)) => {
            jobs.iter_mut().all(|job| {
                job.site.get_or_insert_with(|| attempt.job.site.clone());
                context.resolve_job_id(job) == attempt.job
            })
        }
        (CallerScope::RemoteJob(_), _) => false,
        (CallerScope::ReadOnly, request) => is_public_query(request),
    };
    if is_allowed { Ok(()) } else { reject_caller(context, federation, caller) }
}

/// Rejects a stream to `job` that is outside the scope of `caller`.
pub(crate) fn check_stream_scope(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: &Caller,
    job: &JobId,
    kind: StreamKind,
) -> Result<(), RequestError> {
    let is_allowed = match &caller.scope {
        CallerScope::Job(own_job) => own_job == job,
        CallerScope::RemoteJob(attempt) => {
            kind == StreamKind::Spawn && can_spawn_in(context, caller, attempt.as_ref(), job)
        }
        scope => scope.acts_for_account(),
    };
    if is_allowed { Ok(()) } else { reject_caller(context, federation, caller) }
}

/// Whether a process of a remote job may start another in `job`. An agent of format version 1 does
/// not name the caller's `attempt`, so any job of the caller's node is accepted.
fn can_spawn_in(
    context: &LeaderContext<'_>,
    caller: &Caller,
    attempt: Option<&AttemptId>,
    job: &JobId,
) -> bool {
    match &caller.source.intermediary {
        _ if context.is_local_site(&job.site) => false,
        Some(Intermediary::Node(node)) => context
            .state
            .find_latest_run(job)
            .is_some_and(|(_, run)| run.find_launch_index(node).is_some()),
        _ => attempt.is_some_and(|attempt| attempt.job == *job),
    }
}

/// Restricts a `request` that a peer relays from `attempt` to the jobs of that attempt's owner.
fn restrict_to_owner(attempt: &Attempt, request: &mut UserRequest) -> bool {
    match request {
        UserRequest::Submit(submission) => {
            submission.spec.files.set_submit_host(&attempt.spec.files.submit_host);
        }
        // A job that is mapped to another account names that account in `qstat -u $USER`.
        UserRequest::List(query) => query.filter.owners = vec![attempt.class.owner.name.clone()],
        UserRequest::Changes { .. }
        | UserRequest::Backlog
        | UserRequest::Plan
        | UserRequest::Transfers => return false,
        _ => {}
    }
    true
}

fn reject_caller(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: &Caller,
) -> Result<(), RequestError> {
    require_pending_proof(context, federation, caller)?;
    Err(build_scope_error(context.state, caller))
}

/// Fails if a proof of file access would widen the scope of `caller`.
fn require_pending_proof(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: &Caller,
) -> Result<(), RequestError> {
    match get_submit_right(context, federation, caller) {
        SubmitRight::NeedsProof(challenge) => Err(RequestError::FileProofRequired(challenge.path)),
        SubmitRight::Granted | SubmitRight::Denied => Ok(()),
    }
}

fn restrict_to_job(
    context: &LeaderContext<'_>,
    own_job: &JobId,
    request: &mut UserRequest,
) -> bool {
    let is_own_job = |job: &JobRef| context.resolve_job_id(job) == *own_job;
    let is_own_job_or_array =
        |job: &JobRef| JobId { kind: own_job.kind, ..context.resolve_job_id(job) } == *own_job;
    match request {
        UserRequest::ControlJobs { jobs, .. } => jobs.iter().all(is_own_job),
        UserRequest::Alter { job, .. }
        | UserRequest::Extend { job, .. }
        | UserRequest::Payload(job) => is_own_job(job),
        UserRequest::Status(jobs) => jobs.iter().all(is_own_job_or_array),
        UserRequest::Wait { job, .. } | UserRequest::ExplainPending(job) => {
            is_own_job_or_array(job)
        }
        UserRequest::List(query) => {
            *query.filter.number.get_or_insert(own_job.number) == own_job.number
        }
        UserRequest::Server => true,
        _ => false,
    }
}

/// Whether `request` changes nothing, and has the same response for every ordinary user who owns no
/// job.
fn is_public_query(request: &UserRequest) -> bool {
    matches!(
        request,
        UserRequest::Status(_)
            | UserRequest::List(_)
            | UserRequest::Wait { .. }
            | UserRequest::ExplainPending(_)
            | UserRequest::Server
            | UserRequest::Nodes
            | UserRequest::Queues
            | UserRequest::Sites
            | UserRequest::Shares
            | UserRequest::Reservations
            | UserRequest::Clusters
            | UserRequest::Backlog
            | UserRequest::Changes { .. }
            | UserRequest::Plan
            | UserRequest::Load
            | UserRequest::Transfers
    )
}
