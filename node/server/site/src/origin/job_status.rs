//! Adds the leader's in-memory data to the logged status of a job.

use hansa_model::{
    AttemptInfo, Caller, Intermediary, JobId, JobStatus, RequestError, ResourceUsage,
};
use hansa_protocol::AttemptTelemetry;

use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::state::TaskKey;

impl Origin {
    pub fn get_job_status(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        caller: &Caller,
        id: &JobId,
    ) -> Result<JobStatus, RequestError> {
        let status = context.get_logged_status(id)?;
        Ok(self.prepare_full_status(context, grid, Some(caller), status))
    }

    /// Adds leader-only fields to `status`, and removes those that `caller` may not read.
    pub fn prepare_full_status(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        caller: Option<&Caller>,
        status: JobStatus,
    ) -> JobStatus {
        let mut status = self.prepare_basic_status(context, caller, status);
        if !status.state.is_terminal() && !status.spec.is_redacted() {
            let (comment, estimated_start) = self.build_job_comment(context, grid, &status);
            status.comment = comment.map(|comment| comment.to_string());
            status.estimated_start = estimated_start;
        }
        status
    }

    /// Like `prepare_full_status`, but does not add the job comment or the estimated start time to
    /// `status`.
    pub fn prepare_basic_status(
        &self,
        context: &LeaderContext<'_>,
        caller: Option<&Caller>,
        mut status: JobStatus,
    ) -> JobStatus {
        if !caller.is_some_and(|caller| context.can_read_job(caller, &status)) {
            status.payload = None;
        }
        if let Some(execution) = status.execution.as_mut().filter(|_| !status.state.is_terminal()) {
            let attempt_telemetry = self
                .last_telemetry
                .get(&TaskKey::from_job_id(&status.id))
                .map(|last| last.attempt_telemetry);
            add_telemetry(context, execution, attempt_telemetry.unwrap_or_default());
        }
        if let Some(caller) = caller
            && let Some(Intermediary::Executor { site, .. }) = &caller.source.intermediary
            && status.owner.name != caller.name
            && context.get_policy().get_peer_term(site, |terms| terms.show_job_details)
                != Some(true)
        {
            return status.into_redacted();
        }
        status
    }
}

pub(crate) fn add_telemetry(
    context: &LeaderContext<'_>,
    execution: &mut AttemptInfo,
    attempt_telemetry: AttemptTelemetry,
) {
    if execution.result.is_none() {
        let walltime = execution.get_elapsed_walltime(context.now.wall);
        execution.usage = ResourceUsage {
            walltime: walltime.unwrap_or_default(),
            ..attempt_telemetry.telemetry.usage
        };
    }
    execution.transfer = attempt_telemetry.telemetry.transfer;
    let node_unreachable_since =
        attempt_telemetry.unreachable_for.map(|elapsed| context.now.wall - elapsed);
    execution.unreachable_since =
        context.get_site_unreachable_since(&execution.site).or(node_unreachable_since);
}
