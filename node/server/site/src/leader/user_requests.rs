//! Dispatches user requests.

use hansa_api::{JobAction, JobQuery, Response, UserRequest};
use hansa_model::{Caller, JobRef, RequestError, Role};

use super::Dispatcher;
use crate::RequestId;
use crate::access::{authorize_caller, restrict_request};
use crate::clusters::{create_cluster, list_cluster_views};
use crate::origin::{AlterResult, GridView, WaitOptions};
use crate::peer_requests::{explain_pending_job, extend_job, look_up_statuses, request_extension};
use crate::reservations::{create_reservation, delete_reservation, list_reservation_views};
use crate::tokens::{issue_token, iter_visible_tokens, revoke_token};

impl Dispatcher<'_, '_> {
    /// Handles `user_request` from `caller`. Returns `None` if the response is deferred.
    pub(super) fn handle_user_request(
        &mut self,
        request_id: RequestId,
        caller: Caller,
        mut user_request: UserRequest,
    ) -> Result<Option<Response>, RequestError> {
        let caller = &authorize_caller(self.context, self.federation, caller)?;
        let role = self.context.get_role(caller)?;
        restrict_request(self.context, self.federation, caller, &mut user_request)?;
        self.context.check_version(&user_request)?;
        let Self { context, origin, executor, federation, peer_requests, .. } = self;
        let grid = GridView::new(executor, federation);
        Ok(Some(match user_request {
            UserRequest::Submit(submission) => {
                origin.submit_job(context, grid, caller, *submission)?
            }
            UserRequest::ControlJobs { jobs, .. } | UserRequest::Status(jobs)
                if jobs.len() > JobQuery::MAX_PAGE_SIZE =>
            {
                return Err(RequestError::from_exceeded_limit(
                    "the list of jobs",
                    JobQuery::MAX_PAGE_SIZE,
                ));
            }
            UserRequest::ControlJobs { jobs, action } => Response::PerJobResults(
                jobs.iter().map(|job| self.dispatch_action(caller, job, action)).collect(),
            ),
            UserRequest::Alter { job, update } => {
                match origin.alter_job(context, grid, caller, &job, *update)? {
                    AlterResult::Applied { notes } => Response::Notes(notes),
                    AlterResult::NeedsExtension { job, extension } => {
                        request_extension(
                            context,
                            peer_requests,
                            request_id,
                            caller,
                            &job,
                            extension,
                            Response::Notes(Vec::new()),
                        )?;
                        return Ok(None);
                    }
                }
            }
            UserRequest::Extend { job, extension } => {
                return extend_job(context, peer_requests, request_id, caller, &job, extension)
                    .map(|()| None);
            }
            UserRequest::Status(jobs) => {
                let plan = look_up_statuses(context, origin, executor, federation, caller, &jobs)?;
                return Ok(peer_requests.execute_plan(context, request_id, plan));
            }
            UserRequest::List(query) => {
                Response::Page(self.as_query_view().list_jobs(caller, &query))
            }
            UserRequest::Payload(job) => {
                Response::Payload(self.as_query_view().get_job_payload(caller, &job)?)
            }
            UserRequest::Wait { job, until, return_on_error } => {
                return origin.handle_wait_request(
                    context,
                    grid,
                    request_id,
                    caller,
                    &job,
                    WaitOptions { until, returns_on_error: return_on_error },
                );
            }
            UserRequest::ExplainPending(job) => {
                let plan =
                    explain_pending_job(context, origin, executor, federation, caller, &job)?;
                return Ok(peer_requests.execute_plan(context, request_id, plan));
            }
            UserRequest::Server => {
                Response::Server(Box::new(self.as_query_view().build_server_view(caller, role)))
            }
            UserRequest::Nodes => Response::Nodes(self.as_query_view().list_node_views()),
            UserRequest::Queues => Response::Queues(self.as_query_view().list_queue_views()),
            UserRequest::Sites => Response::Sites(self.as_query_view().list_site_views()),
            UserRequest::Shares => Response::Shares(self.as_query_view().list_share_views()),
            UserRequest::CreateReservation(request) => {
                Response::Reservations(vec![create_reservation(
                    context, executor, caller, *request, None,
                )?])
            }
            UserRequest::Plan => Response::Plan(self.as_query_view().list_planned_starts()),
            UserRequest::Load => Response::Load(self.load_samples.to_vec()),
            UserRequest::Transfers => Response::Transfers(self.as_query_view().list_transfers()),
            UserRequest::Backlog => {
                Response::Backlog(self.as_query_view().list_pending_class_views())
            }
            UserRequest::Changes { from } => {
                Response::Changes(origin.get_job_changes(context, from))
            }
            UserRequest::IssueToken(request) => {
                Response::Tokens(vec![issue_token(context, caller, request)?])
            }
            UserRequest::Tokens => Response::Tokens(
                iter_visible_tokens(context, caller, role)
                    .map(|(_, token)| token.clone())
                    .collect(),
            ),
            UserRequest::RevokeToken(id) => {
                revoke_token(context, caller, role, id).map(|()| Response::Done)?
            }
            UserRequest::CreateCluster(request) => Response::Clusters(vec![create_cluster(
                context, origin, executor, federation, caller, *request,
            )?]),
            UserRequest::Clusters => {
                Response::Clusters(list_cluster_views(context, origin, executor, federation))
            }
            UserRequest::Reservations => {
                Response::Reservations(list_reservation_views(context, executor))
            }
            UserRequest::DeleteReservation(number) => {
                delete_reservation(context, origin, executor, federation, caller, number)
                    .map(|()| Response::Done)?
            }
        }))
    }

    /// Applies `action` to a job of this site, or evicts a remote job if `caller` is an operator.
    fn dispatch_action(
        &mut self,
        caller: &Caller,
        job: &JobRef,
        action: JobAction,
    ) -> Result<(), RequestError> {
        let remote_job_id = Some(self.context.resolve_job_id(job)).filter(|id| {
            !self.context.is_local_site(&id.site)
                && self.context.state.find_latest_run(id).is_some()
        });
        if let (Some(id), JobAction::Delete | JobAction::Rerun) = (remote_job_id, action)
            && self.context.get_role(caller)? == Role::Operator
        {
            self.executor.evict_remote_job(self.context, &id, action == JobAction::Rerun)?;
            self.context.log_audit_entry(caller, format!("stop guest job {id}"));
            return Ok(());
        }
        self.origin.apply_job_action(self.context, caller, job, action)?;
        self.process_pending_events();
        Ok(())
    }
}
