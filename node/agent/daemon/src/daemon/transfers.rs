//! Stages in a job's files, and stages out its output and results to the origin.
//!
//! A stage-out is retried for as long as the origin is unreachable. A stage-in holds the job's
//! CPUs, so it has a short timeout. The state machine repeats both after an agent restart.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hansa_agent_core::AgentInput;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths::{self, format_attempt_name};
use hansa_agent_system::remove_tree::remove_tree;
use hansa_agent_system::user_helper::{ExecutorEndpoint, HelperTask, StageOutScope, TransferError};
use hansa_agent_system::{journal, retention};
use hansa_api::{AgentToServerMessage, Launch, StagingDirection};
use hansa_model::{AttemptId, AttemptResult, DurationMs, ExitReason, FailureSource};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::user_helper::AsyncHelperProcess;
use super::{AgentContext, AgentEvent};

/// Maximum concurrent transfers per owner and direction, so that hung transfers block no other
/// owner and hung stage-outs block no stage-in.
const MAX_CONCURRENT_TRANSFERS: usize = 16;
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How long a stage-in tries to connect to the origin.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stage-in may make no progress, for example when the origin's filesystem hangs.
const STALL_TIMEOUT: DurationMs = DurationMs::from_secs(300);

/// The data needed to retry a stage-out: the launch, and whether its job succeeded.
pub type UndeliveredOutput = (Launch, bool);

/// Retries `operation` with exponential backoff after each transient error, while `may_retry`
/// returns true. The argument of `operation` is true on the first retry.
async fn retry_with_backoff<OperationFuture: Future<Output = Result<(), TransferError>>>(
    launch: &Launch,
    operation: impl Fn(bool) -> OperationFuture,
    mut may_retry: impl FnMut() -> bool,
) -> Result<(), TransferError> {
    let (mut delay, mut retry_count) = (INITIAL_RETRY_DELAY, 0_u64);
    loop {
        match operation(retry_count == 1).await {
            Err(TransferError::Transient(cause)) if may_retry() => {
                if retry_count == 0 {
                    tracing::warn!(job = %launch.assignment.attempt.job, cause, "a transfer failed and will be retried");
                }
                sleep(delay).await;
                retry_count += 1;
                delay = MAX_RETRY_DELAY.min(delay * 2);
            }
            result => return result,
        }
    }
}

impl AgentContext {
    fn build_executor_endpoint(&self, launch: &Launch) -> ExecutorEndpoint {
        ExecutorEndpoint { paths: self.paths.clone(), job: launch.assignment.clone() }
    }

    async fn acquire_transfer_permit(
        &self,
        launch: &Launch,
        direction: StagingDirection,
    ) -> Option<OwnedSemaphorePermit> {
        let key = (launch.assignment.class.owner.clone(), direction);
        let create_semaphore = || Arc::new(Semaphore::new(MAX_CONCURRENT_TRANSFERS));
        let semaphore = self
            .transfer_semaphores
            .lock_ignoring_poison()
            .entry(key)
            .or_insert_with(create_semaphore)
            .clone();
        semaphore.acquire_owned().await.ok()
    }

    fn get_undelivered_path(&self, attempt: &AttemptId) -> PathBuf {
        self.paths.get_undelivered_dir().join(format_attempt_name(attempt))
    }

    pub(super) fn load_undelivered_output(&self, attempt: &AttemptId) -> Option<UndeliveredOutput> {
        journal::load_value(&self.get_undelivered_path(attempt)).ok()?
    }

    async fn run_transfer(
        self: &Arc<Self>,
        launch: &Launch,
        direction: StagingDirection,
        task: HelperTask,
        on_progress: impl Fn(),
    ) -> Result<(), TransferError> {
        let account = self.get_job_account(&launch.assignment).await?;
        let _permit = self.acquire_transfer_permit(launch, direction).await;
        let open_stream = self
            .server_connection
            .open_origin_staging_stream(launch.assignment.attempt.clone(), direction);
        let stream = match direction {
            StagingDirection::StageOut => open_stream.await?,
            StagingDirection::StageIn => {
                timeout(CONNECT_TIMEOUT, open_stream).await.map_err(|_| {
                    TransferError::Transient("timed out connecting to the job's origin".into())
                })??
            }
        };
        let helper = AsyncHelperProcess::spawn(&account, &task).await?;
        let stall_timeout = (direction == StagingDirection::StageIn).then_some(STALL_TIMEOUT);
        let report_progress = |progress| {
            on_progress();
            self.send_event(AgentEvent::Progress(launch.id, progress));
        };
        helper.run_transfer(stream, stall_timeout, report_progress).await
    }
}

pub async fn stage_in(context: Arc<AgentContext>, launch: Launch) {
    let to_exit_reason = |failure_source| {
        move |error| ExitReason::LaunchFailed {
            cause: format!("stage-in failed: {error}"),
            failure_source,
        }
    };
    let result = async {
        create_directories(&context, &launch).await.map_err(to_exit_reason(FailureSource::Node))?;
        stage_in_inputs(&context, &launch).await.map_err(to_exit_reason(FailureSource::StageIn))
    };
    context.send_event(AgentEvent::StateMachine(AgentInput::StagedIn(launch.id, result.await)));
}

async fn create_directories(
    context: &Arc<AgentContext>,
    launch: &Launch,
) -> Result<(), TransferError> {
    let job = &launch.assignment;
    let account = context.get_job_account(job).await?;
    for dir in context.paths.get_sandbox_dir(job).iter().chain(&context.paths.get_spool_dir(job)) {
        paths::create_private_dir(dir, &account).map_err(TransferError::with_path_context(dir))?;
    }
    Ok(())
}

async fn stage_in_inputs(
    context: &Arc<AgentContext>,
    launch: &Launch,
) -> Result<(), TransferError> {
    let has_progressed = AtomicBool::new(true);
    let try_stage_in = |_| async {
        let quota = context.wait_for_config().await.execution.staging_quota;
        let task = HelperTask::StageIn { endpoint: context.build_executor_endpoint(launch), quota };
        let on_progress = || has_progressed.store(true, Ordering::Relaxed);
        context.run_transfer(launch, StagingDirection::StageIn, task, on_progress).await
    };
    let mut failing_since = Instant::now();
    let may_retry = || {
        if has_progressed.swap(false, Ordering::Relaxed) {
            failing_since = Instant::now();
        }
        failing_since.elapsed() < CONNECT_TIMEOUT
    };
    retry_with_backoff(launch, try_stage_in, may_retry).await
}

/// Stages out the job's files and cleans up. A message on `cancellation` aborts the stage-out, and
/// the files are then retained.
pub async fn finish_launch(
    context: Arc<AgentContext>,
    launch: Launch,
    mut attempt_result: AttemptResult,
    stages_out: bool,
    cancellation: oneshot::Receiver<()>,
) {
    let (has_started, succeeded) = (
        !attempt_result.exit_reason.is_not_started(),
        attempt_result.exit_reason == ExitReason::Exited(0),
    );
    let scope = match (has_started, stages_out) {
        (false, _) => StageOutScope::Nothing,
        (true, false) => StageOutScope::Output,
        (true, true) => StageOutScope::All,
    };
    let try_stage_out = |is_first_retry| {
        let (context, launch) = (&context, &launch);
        async move {
            if is_first_retry {
                // The files may stay in the spool for a long time, so sync its filesystem to keep
                // them through a power loss.
                let spool_root = context.paths.get_spool_root();
                let _ = spawn_blocking(|| File::open(spool_root).map(nix::unistd::syncfs)).await;
            }
            stage_out(context, launch, scope, succeeded).await
        }
    };
    let result = tokio::select! {
        result = retry_with_backoff(&launch, try_stage_out, || true) => result.map_err(|transfer_error| transfer_error.to_string()),
        Ok(()) = cancellation => Err("the job was deleted during the copy".into()),
    };
    match result {
        Err(cause) if has_started => {
            attempt_result.stage_out_error =
                Some(record_undelivered_output(&context, &launch, succeeded, &cause).await)
        }
        _ => {
            let remarks = attempt_result
                .remark
                .take()
                .into_iter()
                .chain(remove_job_directories(&context, &launch, has_started).await);
            attempt_result.remark = remarks.reduce(|joined, remark| format!("{joined}; {remark}"));
        }
    }
    context.send_event(AgentEvent::StateMachine(AgentInput::Finished(launch.id, attempt_result)));
}

/// Retries the stage-out of a job whose files were retained, once.
pub async fn retry_stage_out(
    context: &Arc<AgentContext>,
    (launch, succeeded): UndeliveredOutput,
) -> Result<(), TransferError> {
    stage_out(context, &launch, StageOutScope::All, succeeded).await?;
    let attempt = &launch.assignment.attempt;
    remove_job_directories(context, &launch, true).await;
    let _ = fs::remove_file(context.get_undelivered_path(attempt));
    context.server_connection.send(AgentToServerMessage::StageOutCompleted(attempt.clone()));
    Ok(())
}

async fn stage_out(
    context: &Arc<AgentContext>,
    launch: &Launch,
    scope: StageOutScope,
    succeeded: bool,
) -> Result<(), TransferError> {
    let job = &launch.assignment;
    // The spool is created before the job starts and removed only after stage-out completes.
    if context.paths.get_spool_dir(job).map_or(!succeeded, |spool| !spool.exists()) {
        return Ok(());
    }
    let has_output = job.needs_file_transfer && job.spec.interactive.is_none();
    let has_files_to_send = match scope {
        StageOutScope::Nothing => false,
        StageOutScope::Output => has_output,
        StageOutScope::All => has_output || !job.spec.files.stage_out.is_empty(),
    };
    let scope = if has_files_to_send { scope } else { StageOutScope::Nothing };
    let task =
        HelperTask::Finish { endpoint: context.build_executor_endpoint(launch), scope, succeeded };
    if has_files_to_send {
        return context.run_transfer(launch, StagingDirection::StageOut, task, || ()).await;
    }
    let account = context.get_job_account(job).await?;
    let _permit = context.acquire_transfer_permit(launch, StagingDirection::StageOut).await;
    AsyncHelperProcess::spawn(&account, &task).await?.wait_for_result().await
}

/// Records the failed stage-out for a later retry, and returns the message for the owner.
async fn record_undelivered_output(
    context: &Arc<AgentContext>,
    launch: &Launch,
    succeeded: bool,
    cause: &str,
) -> String {
    let (job, config) = (&launch.assignment, context.wait_for_config().await);
    let mut messages = vec![cause.to_owned()];
    if let Err(error) =
        journal::save_value(&context.get_undelivered_path(&job.attempt), &(launch, succeeded))
    {
        messages.push(format!("the stage-out cannot be retried: {error}"));
    }
    let spool = context.paths.get_spool_dir(job).map(|dir| {
        retention::retain_directory(context.server_connection.node(), &dir, &config.execution)
    });
    messages.extend(spool.filter(|_| job.needs_file_transfer));
    let sandbox =
        context.paths.get_sandbox_dir(job).filter(|dir| paths::is_retained_after_rmdir(dir));
    messages.extend(sandbox.map(|dir| {
        retention::retain_directory(context.server_connection.node(), &dir, &config.execution)
    }));
    messages.join("; ")
}

/// Removes the spool and an empty sandbox. Returns a retention message if the sandbox is not empty.
async fn remove_job_directories(
    context: &Arc<AgentContext>,
    launch: &Launch,
    has_started: bool,
) -> Option<String> {
    let (context, job, config) =
        (context.clone(), launch.assignment.clone(), context.wait_for_config().await);
    let remove_directories = move || {
        let sandbox = context.paths.get_sandbox_dir(&job);
        // A job that never started has no files of its own in the sandbox.
        let removable_dirs = sandbox
            .clone()
            .filter(|_| !has_started)
            .into_iter()
            .chain(context.paths.get_spool_dir(&job));
        for dir in removable_dirs {
            _ = remove_tree(&dir);
        }
        let retained_dir = sandbox.filter(|dir| paths::is_retained_after_rmdir(dir))?;
        Some(retention::retain_directory(
            context.server_connection.node(),
            &retained_dir,
            &config.execution,
        ))
    };
    spawn_blocking(remove_directories).await.ok()?
}
