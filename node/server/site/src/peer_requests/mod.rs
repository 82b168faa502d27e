//! Client requests that need responses from peers. Each request starts with a fallback result,
//! which is returned if no peer responds.

mod extend;
mod pending_reason;
mod status;

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::{JobQuery, PendingExplanation, Response, RpcResult};
use hansa_model::{JobId, JobStatus, RequestError, SiteName};
use hansa_protocol::{PeerMessage, PeerRequest, PeerResponse};

use self::extend::{PendingExtension, handle_extension_result};
pub(crate) use self::extend::{extend_job, request_extension};
pub(crate) use self::pending_reason::explain_pending_job;
use self::pending_reason::{build_explanation, explain_remote_class};
pub(crate) use self::status::look_up_statuses;
use self::status::merge_executor_details;
use crate::RequestId;
use crate::audit::{audit_if_changed, describe_extension};
use crate::context::{LeaderContext, Timer};
use crate::error::RejectionCause;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::Origin;
use crate::query::QueryView;

/// The requests to other sites that have neither completed nor timed out, by peer request id.
#[derive(Default)]
pub(crate) struct PeerRequestTracker {
    pending: BTreeMap<u64, PendingPeerRequest>,
}

struct PendingPeerRequest {
    request_id: RequestId,
    kind: PeerRequestKind,
    awaited_sites: BTreeSet<SiteName>,
}

pub(crate) enum PeerRequestKind {
    Statuses(Vec<(JobId, Result<JobStatus, RequestError>)>),
    PendingReason(Box<PendingExplanation>),
    /// The pending reason of a remote job, as reported by its origin.
    Summary(JobId, RpcResult),
    Extension(Box<PendingExtension>, RpcResult),
}

/// The result of a client request that may need responses from other sites.
pub(crate) enum ResponsePlan {
    Ready(Response),
    QueryPeers { kind: PeerRequestKind, requests: Vec<(SiteName, PeerRequest)> },
}

impl PeerRequestTracker {
    /// Returns the response if `plan` is `Ready`. Otherwise sends its peer requests, and responds
    /// to `request_id` later.
    pub fn execute_plan(
        &mut self,
        context: &mut LeaderContext<'_>,
        request_id: RequestId,
        plan: ResponsePlan,
    ) -> Option<Response> {
        match plan {
            ResponsePlan::Ready(response) => Some(response),
            ResponsePlan::QueryPeers { kind, requests } => {
                self.send_peer_requests(context, request_id, kind, requests);
                None
            }
        }
    }

    fn send_peer_requests(
        &mut self,
        context: &mut LeaderContext<'_>,
        request_id: RequestId,
        kind: PeerRequestKind,
        peer_requests: Vec<(SiteName, PeerRequest)>,
    ) {
        let id = context.random.u64(..);
        let mut awaited_sites = BTreeSet::new();
        for (site, peer_request) in peer_requests {
            if context.is_reachable(&site) {
                context.send_to_site(&site, PeerMessage::Request { id, request: peer_request });
                awaited_sites.insert(site);
            }
        }
        let is_complete = awaited_sites.is_empty();
        self.pending.insert(id, PendingPeerRequest { request_id, kind, awaited_sites });
        context.start_timer(Timer::PeerRequestTimeout(id), context.intervals.claim_timeout);
        if is_complete {
            self.complete_peer_request(context, id);
        }
    }

    pub fn complete_peer_request(&mut self, context: &mut LeaderContext<'_>, id: u64) {
        let Some(pending) = self.pending.remove(&id) else { return };
        context.timers.cancel_timer(Timer::PeerRequestTimeout(id));
        let rpc_result = match pending.kind {
            PeerRequestKind::Statuses(results) => {
                Ok(Response::Statuses(results.into_iter().map(|(_, result)| result).collect()))
            }
            PeerRequestKind::PendingReason(mut explanation) => {
                explanation.estimated_start =
                    explanation.sites.iter().filter_map(|entry| entry.estimated_start).min();
                Ok(Response::Explanation(explanation))
            }
            PeerRequestKind::Summary(_, rpc_result) | PeerRequestKind::Extension(_, rpc_result) => {
                rpc_result
            }
        };
        context.send_response(pending.request_id, rpc_result);
    }

    pub fn handle_peer_response(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        id: u64,
        response: PeerResponse,
    ) {
        let Some(mut pending) = self.pending.remove(&id) else { return };
        match (&mut pending.kind, response) {
            _ if !pending.awaited_sites.remove(site) => {}
            (PeerRequestKind::Statuses(results), PeerResponse::Found(found)) => {
                let requested = results.iter_mut().filter(|(job, _)| job.site == *site);
                for ((job, result), mut status) in requested.zip(found) {
                    let is_other_job = |returned: &JobStatus| {
                        returned.id.site != job.site || returned.id.number != job.number
                    };
                    if !status.as_ref().is_ok_and(is_other_job) {
                        if let (Ok(origin_status), Ok(executor_status)) = (&mut status, &*result) {
                            merge_executor_details(origin_status, executor_status);
                        }
                        *result = status;
                    }
                }
            }
            (
                PeerRequestKind::PendingReason(explanation),
                PeerResponse::Explained { reason, starts_in },
            ) => {
                let start = starts_in.map(|wait| context.now.wall + wait);
                if let Some(entry) = explanation.sites.iter_mut().find(|entry| entry.site == *site)
                {
                    (entry.reason, entry.estimated_start) =
                        (hansa_model::escape_controls(&reason), start);
                }
            }
            (PeerRequestKind::Summary(job, rpc_result), PeerResponse::Found(mut found)) => {
                let status =
                    found.pop().unwrap_or_else(|| Err(RequestError::UnknownJob(job.clone())));
                *rpc_result = status.map(|status| Response::Explanation(build_explanation(status)));
            }
            (PeerRequestKind::Extension(extension, rpc_result), PeerResponse::Extended(result)) => {
                *rpc_result = match result {
                    Ok(()) => Ok(handle_extension_result(context, site, extension)),
                    Err(cause) => {
                        Err(RejectionCause::ExtensionDenied { executor: site.clone(), cause }
                            .into())
                    }
                };
            }
            _ => {}
        }
        let is_complete = pending.awaited_sites.is_empty();
        self.pending.insert(id, pending);
        if is_complete {
            self.complete_peer_request(context, id);
        }
    }
}

pub(crate) fn handle_peer_request(
    context: &mut LeaderContext<'_>,
    origin: &Origin,
    executor: &mut Executor,
    federation: &Federation,
    requester: &SiteName,
    peer_request: PeerRequest,
) -> PeerResponse {
    match peer_request {
        PeerRequest::Explain(class) if class.owner.site == *requester => {
            explain_remote_class(context, executor, federation, &class)
        }
        PeerRequest::Extend { attempt, total } if attempt.job.site == *requester => {
            let mut extend =
                |context: &mut LeaderContext<'_>| executor.extend_run(context, &attempt, total);
            // The origin's entry covers a local job.
            let result = if context.is_local_site(requester) {
                extend(context)
            } else {
                let action = format!("{}, for {requester}", describe_extension(&attempt, total));
                audit_if_changed(context, action, extend)
            };
            PeerResponse::Extended(result.map_err(|error| error.to_string()))
        }
        PeerRequest::LookUp(jobs) => PeerResponse::Found(
            QueryView::new(context, origin, executor, federation)
                .get_statuses_for_peer(requester, None, &jobs),
        ),
        PeerRequest::LookUpAsUser(user, jobs) => PeerResponse::Found(
            QueryView::new(context, origin, executor, federation).get_statuses_for_peer(
                requester,
                Some(user),
                &jobs,
            ),
        ),
        PeerRequest::Explain(_) | PeerRequest::Extend { .. } => PeerResponse::Found(Vec::new()),
    }
}

/// Builds the response that rejects `peer_request` with `error`.
pub(crate) fn build_rejection(peer_request: &PeerRequest, error: RequestError) -> PeerResponse {
    match peer_request {
        PeerRequest::Explain(_) => {
            PeerResponse::Explained { reason: error.to_string(), starts_in: None }
        }
        PeerRequest::Extend { .. } => PeerResponse::Extended(Err(error.to_string())),
        PeerRequest::LookUp(jobs) | PeerRequest::LookUpAsUser(_, jobs) => {
            PeerResponse::Found(vec![Err(error); jobs.len().min(JobQuery::MAX_PAGE_SIZE)])
        }
    }
}
