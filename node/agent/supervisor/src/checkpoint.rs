//! Checkpoints a running job, and finds its checkpoint for a later attempt.
//!
//! Checkpoints are stored among the user's files, so only user helpers access them.

use std::ffi::OsString;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};

use hansa_agent_system::account::Account;
use hansa_agent_system::launcher::{Command, LAUNCH_TIMEOUT, LaunchError, format_variable};
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::user_helper::checkpoint_directory::{
    CheckpointDirectory, CheckpointOperation,
};
use hansa_agent_system::user_helper::{ExecutorEndpoint, HelperMessage, HelperProcess, HelperTask};
use hansa_agent_system::{clock, hook};
use hansa_model::frame::{self, FrameError};
use hansa_model::{CheckpointInterval, DurationMs, FailureSource, ResourceUsage, TimestampMs};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::job::{CheckpointError, Job};
use crate::job_resources::{JobCheckpoint, JobResources};

const POLL_INTERVAL_MS: u16 = 20;

impl JobCheckpoint {
    /// Returns `None` for a job without checkpointing, and on all but the job's primary node.
    pub fn find_for_job(job: &Job, account: &Account) -> Result<Option<Self>, LaunchError> {
        let directory = job.supervisor.paths.get_checkpoint_directory(&job.launch.assignment);
        let Some(directory) = directory.filter(|_| job.launch.is_first_node) else {
            return Ok(None);
        };
        let is_restart = run_helper(
            job,
            account,
            &directory,
            CheckpointOperation::Find,
            job.get_launch_deadline(),
        );
        let to_launch_error = |error| LaunchError {
            failure_source: FailureSource::Job,
            ..LaunchError::from_node_error("cannot look up the job's checkpoint", error)
        };
        Ok(Some(Self { directory, is_restart: is_restart.map_err(to_launch_error)? }))
    }

    /// Restores the partial results saved with the checkpoint into the attempt's sandbox.
    pub fn restore_results(&self, job: &Job, account: &Account) -> Result<(), LaunchError> {
        if self.is_restart && !job.launch.assignment.spec.files.stage_out.is_empty() {
            let deadline = clock::read_monotonic() + job.config.execution.checkpoint.timeout;
            run_helper(
                job,
                account,
                &self.directory,
                CheckpointOperation::RestoreResults,
                deadline,
            )
            .map_err(|error| {
                LaunchError::from_node_error(
                    "cannot restore the results saved with the job's checkpoint",
                    error,
                )
            })?;
        }
        Ok(())
    }

    /// Removes the checkpoint. Errors are ignored, since a stale checkpoint only wastes space.
    pub fn discard_checkpoint(&self, job: &Job, account: &Account) {
        let operation = CheckpointOperation::Discard {
            needs_file_transfer: job.launch.assignment.needs_file_transfer,
        };
        let timeout = job.config.execution.kill_grace.max(DurationMs(1000));
        let _ =
            run_helper(job, account, &self.directory, operation, clock::read_monotonic() + timeout);
    }
}

/// Whether a periodic checkpoint is due, given the usage at the last checkpoint and the current
/// usage.
pub fn is_checkpoint_due(
    job: &Job,
    last_usage: ResourceUsage,
    current_usage: ResourceUsage,
) -> bool {
    let config = &job.config.execution.checkpoint;
    let (elapsed, interval) =
        match job.launch.assignment.spec.checkpoint.as_ref().map(|spec| spec.interval) {
            Some(CheckpointInterval::Walltime(interval)) => {
                (current_usage.walltime - last_usage.walltime, interval)
            }
            Some(CheckpointInterval::CpuTime(interval)) => {
                (current_usage.cpu_time - last_usage.cpu_time, interval)
            }
            Some(CheckpointInterval::Never) | None => return false,
        };
    elapsed >= interval.unwrap_or(config.every)
        && current_usage.walltime - last_usage.walltime >= config.min_interval
}

/// Returns the signal that makes the job write its own checkpoint.
pub fn get_checkpoint_signal(job: &Job) -> Option<Signal> {
    let name = job.launch.assignment.spec.checkpoint.as_ref()?.signal.as_ref()?;
    format!("SIG{name}").parse().ok()
}

/// Writes a checkpoint and blocks until it is synced. The job keeps running whether or not it
/// succeeds.
pub fn save_checkpoint(
    job: &Job,
    job_resources: &JobResources,
    directory: &CheckpointDirectory,
    script_pid: Pid,
) -> Result<(), CheckpointError> {
    let (config, account) = (&job.config.execution.checkpoint, &job_resources.account);
    // A checkpoint over the staging quota could not be staged out and would be lost with the
    // attempt.
    let max_size =
        job.launch.assignment.needs_file_transfer.then_some(job.config.execution.staging_quota);
    let run_operation = |operation| {
        run_helper(job, account, directory, operation, clock::read_monotonic() + config.timeout)
            .map(drop)
    };
    let wait_for_readable = |source: BorrowedFd| wait_until_readable(job, source, config.timeout);

    let Some(signal) = get_checkpoint_signal(job) else {
        let command = config.command.as_ref().ok_or(CheckpointError::NoCommand)?;
        run_operation(CheckpointOperation::Begin { keep_unfinished: false })?;
        let arguments: Vec<OsString> = command.as_argv().iter().map(Into::into).collect();
        let mut environment = job_resources.environment.variables.clone();
        environment.extend(format_variable("HANSA_PID", script_pid.to_string()));
        // Run outside the job's cgroup, so that the command's memory use cannot get the job
        // OOM-killed.
        let command = Command {
            environment: &environment,
            cgroups: &[],
            limits: &[],
            ..job_resources.build_command(&arguments)
        };
        hook::capture_output(command, config.timeout, |child| wait_for_readable(child.as_fd()))?;
        return run_operation(CheckpointOperation::Commit { max_size });
    };
    run_operation(CheckpointOperation::Begin { keep_unfinished: true })?;
    if !job_resources.process_tracker.signal_handling_processes(signal) {
        return Err(CheckpointError::Unhandled(signal));
    }
    let helper = start_helper(job, account, directory, CheckpointOperation::Await { max_size })?;
    if !wait_for_readable(helper.messages.as_fd())
        && job.state.lock_ignoring_poison().job_resources.is_some()
    {
        return Err(CheckpointError::TimedOut(config.timeout));
    }
    // A job may write its checkpoint and exit, so the helper checks once more.
    wait_for_helper(helper, clock::read_monotonic() + LAUNCH_TIMEOUT.min(config.timeout)).map(drop)
}

/// Waits until `source` is readable. Returns false when the job ends or has run for `timeout`,
/// excluding time suspended.
fn wait_until_readable(job: &Job, source: BorrowedFd, mut timeout: DurationMs) -> bool {
    while poll(&mut [PollFd::new(source, PollFlags::POLLIN)], POLL_INTERVAL_MS) != Ok(1) {
        let state = job.state.lock_ignoring_poison();
        if !state.is_suspended {
            timeout = timeout - DurationMs(POLL_INTERVAL_MS.into());
        }
        if timeout == DurationMs::ZERO || state.job_resources.is_none() {
            return false;
        }
    }
    true
}

fn run_helper(
    job: &Job,
    account: &Account,
    directory: &CheckpointDirectory,
    operation: CheckpointOperation,
    deadline: TimestampMs,
) -> Result<bool, CheckpointError> {
    wait_for_helper(start_helper(job, account, directory, operation)?, deadline)
}

fn start_helper(
    job: &Job,
    account: &Account,
    directory: &CheckpointDirectory,
    operation: CheckpointOperation,
) -> Result<HelperProcess, FrameError> {
    let endpoint = ExecutorEndpoint {
        paths: job.supervisor.paths.clone(),
        job: job.launch.assignment.clone(),
    };
    HelperProcess::spawn(
        account,
        &HelperTask::Checkpoint { endpoint, directory: directory.clone(), operation },
    )
}

/// Waits for the operation's result, and returns whether it found a checkpoint.
fn wait_for_helper(helper: HelperProcess, deadline: TimestampMs) -> Result<bool, CheckpointError> {
    let (timeout, mut has_checkpoint) =
        (deadline.duration_since(clock::read_monotonic()).max(DurationMs(1)), false);
    helper.socket.shutdown(Shutdown::Write).map_err(FrameError::from)?;
    helper.messages.set_read_timeout(Some(timeout.into())).map_err(FrameError::from)?;
    loop {
        match frame::read_frame(&mut &helper.messages) {
            Ok(HelperMessage::Done(result)) => {
                return result
                    .map(|()| has_checkpoint)
                    .map_err(|error| CheckpointError::Files(error.to_string()));
            }
            Ok(message) => has_checkpoint |= matches!(message, HelperMessage::Opened),
            Err(FrameError::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(CheckpointError::TimedOut(timeout));
            }
            Err(error) => return Err(error.into()),
        }
    }
}
