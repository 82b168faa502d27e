//! Serves the streams that the server opens to this agent. The server has already authorized the
//! caller.

use std::sync::Arc;
use std::time::Duration;

use hansa_agent_system::user_helper::{HelperTask, OriginEndpoint};
use hansa_api::{AgentStream, Launch, StagingDirection, StreamKind, StreamResult};
use hansa_model::{AttemptId, AttemptPhase, JobId, NodeName, OutputStream, RequestError, UserName};
use hansa_supervisor::protocol::{self, SupervisorRequest};
use hansa_transport::{Stream, frames};
use tokio::io::{AsyncWriteExt, copy};
use tokio::sync::watch;
use tokio::time::sleep;

use super::user_helper::{AsyncHelperProcess, relay_streams};
use super::{AgentContext, supervisor_client, transfers};

#[derive(Debug, thiserror::Error)]
enum StreamConflict {
    #[error("node {node} has no retained files for job {job}")]
    NoRetainedFiles { node: NodeName, job: JobId },
    #[error("an interactive job has no output file")]
    InteractiveOutput,
}

/// Maximum time that the origin's end of a transfer may outlive the executor's end. The timeout
/// prevents a hung helper from writing later.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(10);

/// An active launch on this node, with a subscription to its phase.
pub struct ActiveLaunch {
    pub launch: Launch,
    pub phase: watch::Receiver<AttemptPhase>,
}

impl ActiveLaunch {
    /// Waits until stage-in and the prologue are complete, and returns whether the job is then
    /// running.
    async fn wait_until_running(&mut self) -> bool {
        let phase = self.phase.wait_for(|phase| *phase != AttemptPhase::Preparing).await;
        phase.is_ok_and(|phase| *phase == AttemptPhase::Running)
    }

    async fn wait_until_exited(&mut self) {
        let _ = self.phase.wait_for(|phase| phase.get_result().is_some()).await;
    }
}

/// Sends the response frame, and returns the value of `prepared` if it is `Ok` and the write
/// succeeded.
async fn send_response<T>(stream: &mut Stream, prepared: Result<T, RequestError>) -> Option<T> {
    let response: StreamResult = prepared.as_ref().map(drop).map_err(RequestError::clone);
    frames::write_frame(stream, &response).await.ok().and(prepared.ok())
}

pub async fn serve_stream(
    context: Arc<AgentContext>,
    header: AgentStream,
    active_launch: Option<ActiveLaunch>,
    mut stream: Stream,
) {
    match header {
        AgentStream::OriginStaging {
            job,
            spec,
            account,
            direction,
            needs_file_transfer,
            constraints,
        } => {
            let helper = start_origin_helper(
                &context,
                account,
                OriginEndpoint { job, spec, direction, needs_file_transfer, constraints },
            )
            .await;
            if let Some(helper) = send_response(&mut stream, helper).await {
                let closed = stream.writer_mut().stopped();
                // The executor's end receives the same transfer report and notifies the job's
                // owner.
                tokio::select! {
                    _ = helper.run_transfer(stream, None, |_| {}) => {}
                    () = async { _ = closed.await; sleep(ORPHAN_TIMEOUT).await } => {}
                }
            }
        }
        AgentStream::Output { path, account } => {
            let helper = open_output(&context, path, account).await;
            send_log(helper, None, &mut stream).await;
        }
        AgentStream::Job { attempt, kind: StreamKind::Redeliver } => {
            let result = handle_stage_out_retry(&context, &attempt).await;
            send_response(&mut stream, result).await;
        }
        AgentStream::Job { attempt, kind: StreamKind::Logs { stream: output_stream, follow } } => {
            serve_logs(&context, &attempt, active_launch, output_stream, follow, &mut stream).await;
        }
        AgentStream::Job { attempt, kind } => {
            let supervisor = open_supervisor_session(&context, &attempt, active_launch, kind).await;
            if let Some(mut supervisor) = send_response(&mut stream, supervisor).await {
                relay_streams(&mut supervisor, stream).await;
            }
        }
    }
}

async fn start_origin_helper(
    context: &Arc<AgentContext>,
    account: UserName,
    endpoint: OriginEndpoint,
) -> Result<AsyncHelperProcess, RequestError> {
    // A job that is already running keeps its output, even if its owner has since been locked.
    let account = match endpoint.direction {
        StagingDirection::StageIn => context.get_enabled_account(account).await?,
        StagingDirection::StageOut => context.get_account_by_name(account).await?,
    };
    let quota = context.wait_for_config().await.execution.staging_quota;
    Ok(AsyncHelperProcess::spawn(&account, &HelperTask::OriginStaging { endpoint, quota }).await?)
}

async fn handle_stage_out_retry(
    context: &Arc<AgentContext>,
    attempt: &AttemptId,
) -> Result<(), RequestError> {
    let not_retained_error = || {
        let node = context.server_connection.node().clone();
        RequestError::from_conflict(StreamConflict::NoRetainedFiles {
            node,
            job: attempt.job.clone(),
        })
    };
    Ok(transfers::retry_stage_out(
        context,
        context.load_undelivered_output(attempt).ok_or_else(not_retained_error)?,
    )
    .await?)
}

async fn open_supervisor_session(
    context: &AgentContext,
    attempt: &AttemptId,
    active_launch: Option<ActiveLaunch>,
    kind: StreamKind,
) -> Result<tokio::net::UnixStream, RequestError> {
    let finished_error = || RequestError::Finished(attempt.job.clone());
    let mut active_launch = active_launch.ok_or_else(finished_error)?;
    if !active_launch.wait_until_running().await {
        return Err(finished_error());
    }
    let id = active_launch.launch.id;
    let request = match kind {
        StreamKind::Attach => SupervisorRequest::Attach(id),
        StreamKind::Console => SupervisorRequest::Console(id),
        _ => SupervisorRequest::Spawn(id),
    };
    let unreachable_error = || {
        RequestError::from_unreachable(format!(
            "the supervisor of {}",
            context.server_connection.node()
        ))
    };
    let supervisor = protocol::connect_to_supervisor(&context.paths)
        .ok()
        .flatten()
        .ok_or_else(unreachable_error)?;
    let (stream, _) = supervisor_client::perform_handshake(supervisor, &request)
        .await
        .map_err(|_| unreachable_error())?;
    Ok(stream)
}

async fn serve_logs(
    context: &Arc<AgentContext>,
    attempt: &AttemptId,
    mut active_launch: Option<ActiveLaunch>,
    output_stream: OutputStream,
    follow: bool,
    stream: &mut Stream,
) {
    if !follow
        && active_launch
            .as_ref()
            .is_some_and(|active_launch| *active_launch.phase.borrow() == AttemptPhase::Preparing)
    {
        send_response(stream, Ok(())).await;
        return;
    }
    let helper = open_log(context, attempt, active_launch.as_mut(), output_stream).await;
    send_log(helper, active_launch.filter(|_| follow), stream).await;
}

async fn open_output(
    context: &Arc<AgentContext>,
    path: String,
    account: UserName,
) -> Result<AsyncHelperProcess, RequestError> {
    let account = context.get_account_by_name(account).await?;
    let mut helper = AsyncHelperProcess::spawn(&account, &HelperTask::Log(path.into())).await?;
    helper.wait_for_result().await?;
    Ok(helper)
}

/// Sends the log's contents, then any appended data while the `followed` job runs.
async fn send_log(
    helper: Result<AsyncHelperProcess, RequestError>,
    mut followed: Option<ActiveLaunch>,
    stream: &mut Stream,
) {
    let Some(mut helper) = send_response(stream, helper).await else { return };
    let (mut log, mut helper_writer) = helper.socket.split();
    let stop_on_exit = async {
        if let Some(active_launch) = &mut followed {
            active_launch.wait_until_exited().await;
        }
        let _ = helper_writer.shutdown().await;
        std::future::pending().await
    };
    let client_writer = stream.writer_mut();
    let client_closed = client_writer.stopped();
    tokio::select! {
        _ = copy(&mut log, client_writer) => {}
        _ = client_closed => {}
        never = stop_on_exit => never,
    }
}

async fn open_log(
    context: &Arc<AgentContext>,
    attempt: &AttemptId,
    mut active_launch: Option<&mut ActiveLaunch>,
    output_stream: OutputStream,
) -> Result<AsyncHelperProcess, RequestError> {
    let finished_error = || RequestError::Finished(attempt.job.clone());
    let job = match &mut active_launch {
        Some(active_launch) => {
            active_launch.wait_until_running().await;
            active_launch.launch.assignment.clone()
        }
        None => context.load_undelivered_output(attempt).ok_or_else(finished_error)?.0.assignment,
    };
    if job.spec.interactive.is_some() {
        return Err(RequestError::from_conflict(StreamConflict::InteractiveOutput));
    }
    let account = context.get_job_account(&job).await?;
    let mut helper = AsyncHelperProcess::spawn(
        &account,
        &HelperTask::Log(context.paths.get_output_path(&job, output_stream)),
    )
    .await?;
    match helper.wait_for_result().await {
        Ok(()) => Ok(helper),
        // The output may have been staged out in the meantime.
        Err(_)
            if active_launch.is_none_or(|active_launch| {
                active_launch.phase.borrow().get_result().is_some()
            }) =>
        {
            Err(finished_error())
        }
        Err(transfer_error) => Err(transfer_error.into()),
    }
}
