//! `qextend`. The origin enforces the user's quota. The executor checks its resource profiles, and
//! for a remote job its own policy.

use hansa_api::Response;
use hansa_model::limits::MAX_DURATION;
use hansa_model::{
    AttemptId, AttemptPhase, Caller, DurationMs, JobId, JobRef, RequestError, Role, SiteName,
    UserName,
};
use hansa_protocol::PeerRequest;

use super::{PeerRequestKind, PeerRequestTracker};
use crate::RequestId;
use crate::audit::describe_extension;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::origin::authorize_job_control;
use crate::record::{AttemptCommand, JobCommand, SiteCommand};
use crate::state::{Attempt, TaskKey};

/// A walltime extension that has been requested from an executor.
pub(crate) struct PendingExtension {
    attempt: AttemptId,
    total: DurationMs,
    requester: Caller,
    /// The charge to the requester's quota. `None` for an exempt operator.
    cpu_time: Option<DurationMs>,
    response: Response,
}

impl PeerRequestTracker {
    fn check_extension_quota(
        &self,
        context: &LeaderContext<'_>,
        user: &UserName,
        requested: DurationMs,
    ) -> Result<(), RejectionCause> {
        let pending =
            self.pending.values().filter_map(|pending_request| match &pending_request.kind {
                PeerRequestKind::Extension(extension, _) if extension.requester.name == *user => {
                    extension.cpu_time
                }
                _ => None,
            });
        context.check_extension_quota(context.state.extensions.get(user), pending, requested)
    }
}

pub(crate) fn extend_job(
    context: &mut LeaderContext<'_>,
    peer_requests: &mut PeerRequestTracker,
    request_id: RequestId,
    caller: &Caller,
    job: &JobRef,
    increment: DurationMs,
) -> Result<(), RequestError> {
    let id = authorize_job_control(context, caller, job)?;
    let total = get_extensible_attempt(context, &id)?.extension + increment;
    request_extension(context, peer_requests, request_id, caller, &id, total, Response::Done)
}

fn get_extensible_attempt<'a>(
    context: &'a LeaderContext<'_>,
    id: &JobId,
) -> Result<&'a Attempt, RequestError> {
    if id.kind != hansa_model::JobIdKind::Job {
        return Err(RejectionCause::ArrayExtension.into());
    }
    let attempt = context
        .state
        .attempts
        .get(&TaskKey::from_job_id(id))
        .filter(|attempt| attempt.phase == AttemptPhase::Running);
    Ok(attempt.ok_or_else(|| RequestError::WrongState(id.clone()))?)
}

/// Requests a walltime that exceeds the job's original request by `total`.
pub(crate) fn request_extension(
    context: &mut LeaderContext<'_>,
    peer_requests: &mut PeerRequestTracker,
    request_id: RequestId,
    caller: &Caller,
    id: &JobId,
    total: DurationMs,
    response: Response,
) -> Result<(), RequestError> {
    let attempt = get_extensible_attempt(context, id)?;
    if total <= attempt.extension || total > MAX_DURATION {
        return Err(RequestError::from_invalid_value(
            "walltime",
            "the walltime of a running job can only increase, up to 100 years",
        ));
    }
    let cpu_time = (total - attempt.extension).saturating_mul(attempt.class.request.count_cpus());
    let is_exempt =
        context.get_role(caller)? == Role::Operator && attempt.class.owner.name != caller.name;
    if !is_exempt {
        peer_requests.check_extension_quota(context, &caller.name, cpu_time)?;
    }
    let (executor, attempt) = (attempt.executor.clone(), attempt.id.clone());
    let peer_request = PeerRequest::Extend { attempt: attempt.clone(), total };
    let cpu_time = (!is_exempt).then_some(cpu_time);
    let extension =
        PendingExtension { attempt, total, requester: caller.clone(), cpu_time, response };
    let timeout_result = Err(RequestError::from_unreachable_site(executor.as_str()));
    peer_requests.send_peer_requests(
        context,
        request_id,
        PeerRequestKind::Extension(Box::new(extension), timeout_result),
        vec![(executor, peer_request)],
    );
    Ok(())
}

pub(super) fn handle_extension_result(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    extension: &PendingExtension,
) -> Response {
    if context.state.find_current_attempt(&extension.attempt, executor).is_some() {
        let task_key = TaskKey::from_job_id(&extension.attempt.job);
        context.log_attempt_command(task_key, AttemptCommand::Extend(extension.total));
        let note = format!(
            "extended by {}, to {} over its walltime",
            extension.requester.name, extension.total
        );
        context.log_job_command(task_key.number, JobCommand::AddEvent(note));
        let action = describe_extension(&extension.attempt, extension.total);
        context.log_audit_entry(&extension.requester, format!("{action}, at {executor}"));
    }
    if let Some(cpu_time) = extension.cpu_time {
        let expire_before = context.now.wall - context.get_policy().extensions.period;
        context.log_site_command(SiteCommand::Extension {
            user: extension.requester.name.clone(),
            cpu_time,
            expire_before,
        });
    }
    extension.response.clone()
}
