//! `hansa why`: requests the pending reason of a job from each site that could run it.

use std::sync::Arc;

use hansa_api::{PendingExplanation, Response, SiteReason};
use hansa_model::{Caller, EquivalenceClass, JobRef, JobStatus, RequestError};
use hansa_protocol::{PeerRequest, PeerResponse};
use hansa_scheduler::MappedClass;

use super::status::build_lookup;
use super::{PeerRequestKind, ResponsePlan};

use crate::context::LeaderContext;
use crate::executor::{Executor, map_remote_class};
use crate::federation::Federation;
use crate::origin::{GridView, Origin, get_origin_only_reason};
use crate::state::JobView;

pub(crate) fn explain_pending_job(
    context: &mut LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &Federation,

    caller: &Caller,
    job: &JobRef,
) -> Result<ResponsePlan, RequestError> {
    let id = context.resolve_job_id(job);
    if !context.is_local_site(&id.site) {
        context.get_peer(&id.site).map_err(|_| RequestError::UnknownJob(id.clone()))?;
        let timeout_result = Err(RequestError::from_unreachable_site(id.site.as_str()));
        let peer_request = build_lookup(context, caller, id.site.clone(), vec![id.clone()]);
        return Ok(ResponsePlan::QueryPeers {
            kind: PeerRequestKind::Summary(id, timeout_result),
            requests: vec![peer_request],
        });
    }
    let mut explanation = build_explanation(origin.get_job_status(
        context,
        GridView::new(executor, federation),
        caller,
        &id,
    )?);
    let is_pending = |view: &JobView<'_>| {
        id.kind
            .get_task_index()
            .map_or(view.count_pending() > 0, |index| view.is_pending(Some(index)))
    };
    let is_offered = |view: &JobView<'_>| {
        // During an upgrade the list also shows every other site whose format version is too old.
        let is_listed = origin
            .find_blocking_reason(
                context,
                GridView::new(executor, federation),
                *view,
                id.kind.get_task_index(),
            )
            .is_none()
            || origin.is_awaiting_file_agent_upgrade(
                context,
                GridView::new(executor, federation),
                *view,
            );
        is_listed && origin.get_remaining_grid_limit(context, view.class) > 0
    };
    let view = context.state.find_job(id.number).filter(is_pending).filter(is_offered);
    let Some(view) = view else {
        return Ok(ResponsePlan::Ready(Response::Explanation(explanation)));
    };

    let (class, origin_only_reason) = (view.class.clone(), get_origin_only_reason(context, view));
    let mapped_class = MappedClass {
        id: view.job.class_id,
        class: class.clone(),
        account: class.owner.name.clone(),
    };
    let pending_status = context.scheduler.explain_pending_job(
        context.now.wall,
        &context.state.usage,
        &mapped_class,
        Some(id.number),
    );
    let site = context.state.name.clone();
    explanation.sites.push(SiteReason {
        site,
        reason: executor.describe_pending_reason(&pending_status.reason),
        estimated_start: pending_status.estimated_start,
    });
    let mut peer_requests = Vec::new();
    for site in context.state.peers.keys().filter(|_| context.is_queue_exported(&class.queue)) {
        let is_member =
            federation.get_site_record(site).map(|record| record.queues.contains_key(&class.queue));
        let reason = match &origin_only_reason {
            _ if is_member == Some(false) => {
                format!("the site is not a member of queue {}", class.queue)
            }
            _ if let Err(cause) =
                federation.check_class_consent(context, context.get_policy(), site, &class) =>
            {
                cause.to_string()
            }
            Some(cause) => cause.clone(),
            None if let Err(version_error) =
                context.peer_sessions.check_version(site, class.version) =>
            {
                version_error.to_string()
            }
            None => {
                peer_requests.push((site.clone(), PeerRequest::Explain(class.clone())));
                "the site is unreachable".into()
            }
        };
        explanation.sites.push(SiteReason { site: site.clone(), reason, estimated_start: None });
    }
    Ok(ResponsePlan::QueryPeers {
        kind: PeerRequestKind::PendingReason(explanation),
        requests: peer_requests,
    })
}

pub(super) fn explain_remote_class(
    context: &mut LeaderContext<'_>,
    executor: &Executor,
    federation: &Federation,
    class: &Arc<EquivalenceClass>,
) -> PeerResponse {
    match map_remote_class(context, federation, class) {
        Err(reason) => PeerResponse::Explained { reason: reason.to_string(), starts_in: None },
        Ok(_) if executor.is_throttled(class) => {
            let reason = format!(
                "the site accepts no job that transfers files while many jobs wait to stage out to {}",
                class.owner.site
            );
            PeerResponse::Explained { reason, starts_in: None }
        }
        Ok(_) if executor.is_over_job_limit(class) => {
            let origin = &class.owner.site;
            let limit = context.get_policy().get_peer_job_limit(origin);
            let reason = format!(
                "{origin} has reached its limit of {limit} queued jobs at this site (max_queued_jobs)"
            );
            PeerResponse::Explained { reason, starts_in: None }
        }
        Ok(mut mapped_class) => {
            if let Err(reason) = executor.select_pool_account(context, &mut mapped_class) {
                return PeerResponse::Explained { reason: reason.to_string(), starts_in: None };
            }
            let pending_status = context.scheduler.explain_pending_job(
                context.now.wall,
                &context.state.usage,
                &mapped_class,
                None,
            );
            let starts_in =
                pending_status.estimated_start.map(|start| start.duration_since(context.now.wall));
            PeerResponse::Explained {
                reason: executor.describe_pending_reason(&pending_status.reason),
                starts_in,
            }
        }
    }
}

/// Builds an explanation from `status`, without per-site reasons.
pub(super) fn build_explanation(status: JobStatus) -> Box<PendingExplanation> {
    Box::new(PendingExplanation {
        job: status.id,
        state: status.state,
        summary: status.comment.unwrap_or_default(),
        estimated_start: status.estimated_start,
        sites: Vec::new(),
    })
}
