//! A typed method for each user request.

use std::iter;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use hansa_api::{
    DetailLevel, JobAction, JobCursor, JobFilter, JobPage, JobQuery, NodeView, OperatorRequest,
    PendingExplanation, QueueView, Request, ReservationRequest, ReservationView, Response,
    ServerView, ShareView, SiteView, StreamKind, Submission, UserRequest, WaitCondition,
};
use hansa_model::{
    Digest, DurationMs, JobId, JobRef, JobSpec, JobStatus, JobUpdate, NodeName, Payload,
    RequestError, ReservationNumber,
};

use crate::{Client, ClientError};

/// Sends a user request and destructures the expected response variant.
macro_rules! send_user_request {
    ($client:expr, $request:expr, $response:pat => $value:expr) => {
        match $client.send_request(Request::User($request))? {
            $response => Ok($value),
            _ => Err(ClientError::UnexpectedResponse),
        }
    };
}

#[derive(Clone, Debug)]
pub struct SubmitResponse {
    pub id: JobId,
    /// The verifier's corrections and warnings.
    pub notes: Vec<String>,
}

impl Client {
    /// Submits a job. An idempotency key ensures that retries create exactly one job.
    pub fn submit_job(
        &mut self,
        mut spec: JobSpec,
        payload: Payload,
        is_held: bool,
    ) -> Result<SubmitResponse, ClientError> {
        let client_notes = self.apply_client_verifier(&mut spec)?;
        spec.validate_options()?;
        payload.validate_payload()?;
        let submission = Submission {
            idempotency_key: generate_idempotency_key()?,
            spec,
            payload: Arc::new(payload),
            is_held,
        };
        let request = UserRequest::Submit(Box::new(submission));
        send_user_request!(self, request, Response::Submitted { id, notes } => SubmitResponse { id, notes: [client_notes, notes].concat() })
    }

    /// Applies `action` to `jobs` in batches. Returns one result per job, in order.
    pub fn apply_job_action(
        &mut self,
        jobs: &[JobRef],
        action: JobAction,
    ) -> Result<Vec<Result<(), RequestError>>, ClientError> {
        let mut results = Vec::with_capacity(jobs.len());
        for batch in jobs.chunks(JobQuery::MAX_PAGE_SIZE) {
            let request = UserRequest::ControlJobs { jobs: batch.to_vec(), action };
            results.extend(send_user_request!(self, request, Response::PerJobResults(batch_results) => batch_results)?);
        }
        Ok(results)
    }

    /// Replaces the job's options with `new_spec`. Fails if they have changed since `status` was
    /// read.
    pub fn alter_job(
        &mut self,
        status: &JobStatus,
        mut new_spec: JobSpec,
    ) -> Result<Vec<String>, ClientError> {
        let client_notes = self.apply_client_verifier(&mut new_spec)?;
        new_spec.validate_options()?;
        let update =
            Box::new(JobUpdate { expected_digest: Digest::from_value(&*status.spec), new_spec });
        let request = UserRequest::Alter { job: status.id.clone().into(), update };
        send_user_request!(self, request, Response::Notes(notes) => [client_notes, notes].concat())
    }

    pub fn extend_walltime(
        &mut self,
        job: &JobRef,
        extension: DurationMs,
    ) -> Result<(), ClientError> {
        send_user_request!(self, UserRequest::Extend { job: job.clone(), extension }, Response::Done => ())
    }

    /// Returns one result per job, in order, including finished jobs.
    pub fn get_job_statuses(
        &mut self,
        jobs: &[JobRef],
    ) -> Result<Vec<Result<JobStatus, RequestError>>, ClientError> {
        let mut results = Vec::with_capacity(jobs.len());
        for batch in jobs.chunks(JobQuery::MAX_PAGE_SIZE) {
            let request = UserRequest::Status(batch.to_vec());
            results.extend(send_user_request!(self, request, Response::Statuses(batch_results) => batch_results)?);
        }
        Ok(results)
    }

    pub fn get_job_status(&mut self, job: &JobRef) -> Result<JobStatus, ClientError> {
        let status = self.get_job_statuses(std::slice::from_ref(job))?.pop();
        Ok(status.ok_or(ClientError::UnexpectedResponse)??)
    }

    /// Iterates over pages of this site's jobs in ascending job number. The iteration ends after an
    /// error.
    pub fn iter_job_pages(
        &mut self,
        filter: JobFilter,
        detail: DetailLevel,
    ) -> impl Iterator<Item = Result<JobPage, ClientError>> {
        let mut next_cursor = Some(JobCursor::default());
        iter::from_fn(move || {
            let page = self.get_job_page(JobQuery {
                filter: filter.clone(),
                detail,
                from: next_cursor.take()?,
            });
            next_cursor = page.as_ref().ok().and_then(|page| page.next);
            Some(page)
        })
    }

    pub fn get_job_page(&mut self, query: JobQuery) -> Result<JobPage, ClientError> {
        send_user_request!(self, UserRequest::List(query), Response::Page(page) => page)
    }

    pub fn get_payload(&mut self, job: &JobRef) -> Result<Arc<Payload>, ClientError> {
        send_user_request!(self, UserRequest::Payload(job.clone()), Response::Payload(payload) => payload)
    }

    pub fn wait_for_job(
        &mut self,
        job: &JobRef,
        condition: WaitCondition,
    ) -> Result<JobStatus, ClientError> {
        let request =
            UserRequest::Wait { job: job.clone(), until: condition, return_on_error: false };
        send_user_request!(self, request, Response::Status(status) => *status)
    }

    /// Like `wait_for_job`, but calls `warn` if the job is held by an error that needs its owner's
    /// action.
    pub fn wait_for_job_or_warn(
        &mut self,
        job: &JobRef,
        condition: WaitCondition,
        warn: impl FnOnce(&str),
    ) -> Result<JobStatus, ClientError> {
        let request =
            UserRequest::Wait { job: job.clone(), until: condition, return_on_error: true };
        let status = send_user_request!(self, request, Response::Status(status) => *status)?;
        let is_pending = !status.state.is_terminal() && status.execution.is_none();
        let Some(cause) = status.error.as_ref().filter(|_| is_pending) else { return Ok(status) };
        warn(&format!("job {} is held until it is released or deleted: {cause}", status.id));
        self.wait_for_job(job, condition)
    }

    pub fn explain_job(&mut self, job: &JobRef) -> Result<PendingExplanation, ClientError> {
        send_user_request!(self, UserRequest::ExplainPending(job.clone()), Response::Explanation(explanation) => *explanation)
    }

    pub fn get_server_info(&mut self) -> Result<ServerView, ClientError> {
        send_user_request!(self, UserRequest::Server, Response::Server(server) => *server)
    }

    pub fn list_nodes(&mut self) -> Result<Vec<NodeView>, ClientError> {
        send_user_request!(self, UserRequest::Nodes, Response::Nodes(nodes) => nodes)
    }

    pub fn list_queues(&mut self) -> Result<Vec<QueueView>, ClientError> {
        send_user_request!(self, UserRequest::Queues, Response::Queues(queues) => queues)
    }

    /// Lists the known sites, with the local site first.
    pub fn list_sites(&mut self) -> Result<Vec<SiteView>, ClientError> {
        send_user_request!(self, UserRequest::Sites, Response::Sites(sites) => sites)
    }

    pub fn list_shares(&mut self) -> Result<Vec<ShareView>, ClientError> {
        send_user_request!(self, UserRequest::Shares, Response::Shares(shares) => shares)
    }

    pub fn create_reservation(
        &mut self,
        request: ReservationRequest,
    ) -> Result<ReservationView, ClientError> {
        let user_request = UserRequest::CreateReservation(Box::new(request));
        send_user_request!(self, user_request, Response::Reservations(mut created) => created.pop().ok_or(ClientError::UnexpectedResponse)?)
    }

    pub fn list_reservations(&mut self) -> Result<Vec<ReservationView>, ClientError> {
        send_user_request!(self, UserRequest::Reservations, Response::Reservations(reservations) => reservations)
    }

    pub fn delete_reservation(&mut self, number: ReservationNumber) -> Result<(), ClientError> {
        send_user_request!(self, UserRequest::DeleteReservation(number), Response::Done => ())
    }

    pub fn send_operator_request(
        &mut self,
        request: OperatorRequest,
    ) -> Result<Response, ClientError> {
        self.send_request(Request::Operator(request))
    }

    /// Opens a stream to the agent on `node`, by default the job's first node.
    pub fn open_job_stream(
        &mut self,
        job: &JobRef,
        node: Option<NodeName>,
        kind: StreamKind,
    ) -> Result<UnixStream, ClientError> {
        self.open_stream(Request::OpenStream { job: job.clone(), node, kind })
    }
}

/// Generates the idempotency key by which a site recognizes a retried submission or reservation.
pub fn generate_idempotency_key() -> Result<u128, ClientError> {
    let mut bytes = [0; 16];
    let filled = getrandom::fill(&mut bytes).map_err(|error| error.to_string());
    filled
        .map_err(std::io::Error::other)
        .map_err(ClientError::with_io_context("the kernel's random source"))?;
    Ok(u128::from_le_bytes(bytes))
}

/// Returns the exit code of a command that waited for the job: 0 only if the job exited with 0 and
/// stage-out succeeded.
pub fn get_job_exit_code(status: &JobStatus) -> u8 {
    to_shell_exit_code(status.exit_status).max((!status.is_successful()).into())
}

/// Converts PBS's `Exit_status` to a shell exit code.
pub fn to_shell_exit_code(exit_status: Option<i32>) -> u8 {
    match exit_status {
        Some(code @ 0..=255) => code as u8,
        Some(signalled @ 257..=383) => (signalled - 128) as u8,
        _ => 1,
    }
}
