//! `qstat` for a list of jobs, some of which may belong to other origins.

use std::collections::BTreeMap;

use hansa_api::Response;
use hansa_model::limits::MAX_FRAME_BYTES;
use hansa_model::{Caller, JobId, JobRef, JobStatus, RequestError, SiteName, codec};
use hansa_protocol::PeerRequest;

use super::{PeerRequestKind, ResponsePlan};

use crate::context::LeaderContext;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::{GridView, Origin};
use crate::query::QueryView;

pub(crate) fn look_up_statuses(
    context: &LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &Federation,

    caller: &Caller,
    jobs: &[JobRef],
) -> Result<ResponsePlan, RequestError> {
    let mut remote_jobs: BTreeMap<SiteName, Vec<JobId>> = BTreeMap::new();
    let (mut results, mut bytes) = (Vec::with_capacity(jobs.len()), 0);
    for id in jobs.iter().map(|job| context.resolve_job_id(job)).collect::<Vec<_>>() {
        let result = if context.is_local_site(&id.site) {
            origin.get_job_status(context, GridView::new(executor, federation), caller, &id)
        } else if context.state.peers.contains_key(&id.site) {
            remote_jobs.entry(id.site.clone()).or_default().push(id.clone());
            QueryView::new(context, origin, executor, federation)
                .get_remote_job_status(caller, &id)
                .ok_or_else(|| RequestError::from_unreachable_site(id.site.as_str()))
        } else {
            Err(RequestError::UnknownJob(id.clone()))
        };
        bytes += result.as_ref().map_or(0, |status| codec::encode(&status.spec).len());
        if bytes > MAX_FRAME_BYTES {
            return Err(RequestError::from_exceeded_limit(
                "the response",
                "one frame; request fewer jobs",
            ));
        }
        results.push((id, result));
    }
    if remote_jobs.is_empty() {
        return Ok(ResponsePlan::Ready(Response::Statuses(
            results.into_iter().map(|(_, result)| result).collect(),
        )));
    }
    let peer_requests =
        remote_jobs.into_iter().map(|(site, jobs)| build_lookup(context, caller, site, jobs));
    Ok(ResponsePlan::QueryPeers {
        kind: PeerRequestKind::Statuses(results),
        requests: peer_requests.collect(),
    })
}

/// Builds the request to `site` for the statuses of `jobs`. It names `caller` if that is
/// authenticated and the connection's format version can represent it.
pub(super) fn build_lookup(
    context: &LeaderContext<'_>,
    caller: &Caller,
    site: SiteName,
    jobs: Vec<JobId>,
) -> (SiteName, PeerRequest) {
    let request = PeerRequest::LookUpAsUser(caller.name.clone(), jobs.clone());
    let version = context.peer_sessions.get_version(&site).unwrap_or_default();
    let is_supported = codec::check_version(&request, version).is_ok();
    (
        site,
        if is_supported && caller.scope.acts_for_account() {
            request
        } else {
            PeerRequest::LookUp(jobs)
        },
    )
}

/// Completes a redacted `origin_status` with the options and account in `executor_status`, this
/// site's own view of the job, if the caller may read that.
pub(super) fn merge_executor_details(origin_status: &mut JobStatus, executor_status: &JobStatus) {
    if origin_status.spec.is_redacted() && !executor_status.spec.is_redacted() {
        origin_status.spec = executor_status.spec.clone();
        if let (Some(attempt), Some(run)) =
            (&mut origin_status.execution, &executor_status.execution)
            && attempt.attempt == run.attempt
        {
            attempt.account.clone_from(&run.account);
        }
    }
}
