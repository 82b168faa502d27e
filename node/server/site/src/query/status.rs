//! Returns the payload and status of individual jobs, for their owners and for peers.

use std::sync::Arc;

use hansa_api::JobQuery;
use hansa_model::{
    AttemptInfo, Caller, CallerScope, Holds, JobId, JobRef, JobState, JobStatus, Payload,
    RequestError, Role, SiteName, UserId, UserName, codec,
};

use super::QueryView;
use crate::error::RejectionCause;
use crate::origin::{GridView, add_telemetry, authorize_job_control};

impl QueryView<'_> {
    pub fn get_job_payload(
        &self,
        caller: &Caller,
        job: &JobRef,
    ) -> Result<Arc<Payload>, RequestError> {
        let id = authorize_job_control(self.context, caller, job)?;
        let payload = self
            .context
            .state
            .jobs
            .get(&id.number)
            .and_then(|job| self.context.get_payload(&job.payload));
        payload.ok_or(RequestError::Finished(id))
    }

    /// Returns the statuses visible to `peer`: jobs in the queues shared with it, and jobs that it
    /// runs. They are redacted, unless the policy shows details to `peer` or maps the requesting
    /// `user` of `peer` to the job's owner.
    pub fn get_statuses_for_peer(
        &self,
        peer: &SiteName,
        user: Option<UserName>,
        jobs: &[JobId],
    ) -> Vec<Result<JobStatus, RequestError>> {
        let policy = self.context.get_policy();
        let shows_details =
            policy.get_peer_term(peer, |terms| terms.show_job_details) == Some(true);
        let account =
            user.and_then(|name| policy.map_remote_user(&UserId { name, site: peer.clone() }));
        let mut found = Vec::new();
        for id in jobs.iter().take(JobQuery::MAX_PAGE_SIZE) {
            // An existing job is never reported as unknown, since tools interpret that as finished.
            let status = match self.context.get_logged_status(id) {
                _ if !self.context.is_local_site(&id.site) => {
                    Err(RequestError::UnknownJob(id.clone()))
                }
                Ok(status) if !self.federation.is_job_visible_to(peer, &status) => {
                    Err(RequestError::Unauthorized(format!(
                        "{id} is in a queue that {} does not share",
                        id.site
                    )))
                }
                status => status,
            };
            let status = status.map(|status| {
                let grid = GridView::new(self.executor, self.federation);
                let status = self.origin.prepare_full_status(self.context, grid, None, status);
                if shows_details || account.as_ref() == Some(&status.owner.name) {
                    status
                } else {
                    status.into_redacted()
                }
            });
            let version = self.context.peer_sessions.get_version(peer).unwrap_or_default();
            found.push(match codec::check_version(&status, version) {
                Ok(()) => status,
                Err(error) => Err(RejectionCause::PeerVersionTooOld {
                    job: id.clone(),
                    peer: peer.clone(),
                    required: error.required,
                    available: version,
                }
                .into()),
            });
        }
        found
    }

    /// Returns the executor's view of a remote job, for use while its origin is unreachable. It is
    /// redacted unless `caller` is the job's account, an operator or a monitor.
    pub fn get_remote_job_status(&self, caller: &Caller, id: &JobId) -> Option<JobStatus> {
        let (attempt, run) = self.context.state.find_latest_run(id)?;
        let (assignment, status) =
            (&run.assignment, self.executor.build_attempt_status(self.context, attempt)?);
        let result = status.phase.get_result().cloned();
        let mut execution = AttemptInfo {
            attempt: attempt.clone(),
            site: self.context.state.name.clone(),
            placement: assignment.placement.clone(),
            account: Some(assignment.account.clone()),
            start_kind: Some(assignment.start_kind),
            started_at: run.started,
            extension: run.control.extension,
            suspension_time: run.suspension,
            usage: result.as_ref().map(|result| result.usage).unwrap_or_default(),
            transfer: None,
            unreachable_since: None,
            result,
        };
        add_telemetry(self.context, &mut execution, status.telemetry);
        let mut status = JobStatus {
            id: attempt.job.clone(),
            owner: assignment.class.owner.clone(),
            spec: assignment.spec.clone(),
            payload: None,
            state: match execution.result {
                Some(_) => JobState::Exiting,
                None if run.suspension.is_suspended() => JobState::Suspended,
                None => JobState::Running,
            },
            holds: Holds::default(),
            submitted_at: run.launched,
            modified_at: run.launched,
            finished_at: None,
            run_count: 1,
            execution: Some(execution),
            exit_status: None,
            comment: None,
            error: None,
            estimated_start: None,
            tasks: None,
            events: Vec::new(),
        };
        let is_privileged = self.context.get_role(caller).is_ok_and(|role| role >= Role::Monitor);
        let is_account = caller.name == assignment.account && caller.scope != CallerScope::ReadOnly;
        if !is_account && !is_privileged {
            status = status.into_redacted();
        }
        status.comment = Some(format!("as its executor sees it; {} is unreachable", id.site));
        Some(status)
    }
}
