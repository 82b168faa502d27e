//! Wait requests, which get a response when the job reaches the requested state. There is no
//! polling.

use std::collections::BTreeMap;

use hansa_api::{Response, WaitCondition};
use hansa_model::{AttemptPhase, Caller, JobId, JobNumber, JobRef, JobState, RequestError};

use super::{GridView, Origin};
use crate::RequestId;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::state::TaskKey;

#[derive(Default)]
pub(super) struct WaitRegistry {
    by_job: BTreeMap<(JobNumber, RequestId), WaitRequest>,
    jobs: BTreeMap<RequestId, JobNumber>,
}

#[derive(Clone)]
struct WaitRequest {
    caller: Caller,
    id: JobId,
    until: WaitCondition,
    returns_on_error: bool,
}

/// The conditions under which a wait request gets its response.
pub(crate) struct WaitOptions {
    pub until: WaitCondition,
    /// Whether to respond also if the job is held after failed launches.
    pub returns_on_error: bool,
}

impl Origin {
    pub fn handle_wait_request(
        &mut self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        request_id: RequestId,
        caller: &Caller,
        job: &JobRef,
        WaitOptions { until, returns_on_error }: WaitOptions,
    ) -> Result<Option<Response>, RequestError> {
        let id = context.resolve_job_id(job);
        if !context.is_local_site(&id.site) {
            return Err(RejectionCause::WaitForRemoteJob { job: id }.into());
        }
        let waiter = WaitRequest { caller: caller.clone(), id, until, returns_on_error };
        let response = self.check_wait_condition(context, grid, &waiter)?;
        if response.is_none() {
            let waiters = &mut self.waiters;
            waiters.jobs.insert(request_id, waiter.id.number);
            waiters.by_job.insert((waiter.id.number, request_id), waiter);
        }
        Ok(response)
    }

    fn check_wait_condition(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        waiter: &WaitRequest,
    ) -> Result<Option<Response>, RequestError> {
        let WaitRequest { caller, id, until, returns_on_error } = waiter;
        let task_key = TaskKey::from_job_id(id);
        let is_live = context
            .state
            .find_job(id.number)
            .is_some_and(|view| !view.get_state(task_key.task, context.now.wall).is_terminal());
        let attempt = context.state.attempts.get(&task_key);
        let is_reached = match until {
            WaitCondition::Launched => {
                attempt.is_some_and(|attempt| attempt.phase != AttemptPhase::Preparing)
                    || self
                        .last_telemetry
                        .get(&task_key)
                        .is_some_and(|last| last.attempt_telemetry.is_received_by_agent)
            }
            WaitCondition::Finished => false,
        };
        let is_in_error = attempt.is_none()
            && context.state.find_job(id.number).is_some_and(|view| {
                let is_held = view.get_state(task_key.task, context.now.wall) == JobState::Held;
                view.job.details().error.is_some()
                    || is_held && view.get_error(task_key.task).is_some()
            });
        if is_live && !is_reached && !(*returns_on_error && is_in_error) {
            return Ok(None);
        }
        Ok(Some(Response::Status(Box::new(self.get_job_status(context, grid, caller, id)?))))
    }

    pub(super) fn wake_waiters(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        number: JobNumber,
    ) {
        let waiting =
            self.waiters.by_job.range((number, RequestId(0))..=(number, RequestId(u64::MAX)));
        let waiting: Vec<_> =
            waiting.map(|(&(_, request_id), waiter)| (request_id, waiter.clone())).collect();
        for (request_id, waiter) in waiting {
            if let Some(rpc_result) = self.check_wait_condition(context, grid, &waiter).transpose()
            {
                self.drop_waiter(request_id);
                context.send_response(request_id, rpc_result);
            }
        }
    }

    pub fn drop_waiter(&mut self, request_id: RequestId) {
        let waiters = &mut self.waiters;
        if let Some(number) = waiters.jobs.remove(&request_id) {
            waiters.by_job.remove(&(number, request_id));
        }
    }
}
