//! Runs a job in a VM: transfers its options and files in, and its files and output out.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use hansa_agent_system::clock;
use hansa_agent_system::launcher::{Child, Command, LaunchError, Stdio};
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::user_helper::{ExecutorEndpoint, HelperProcess, HelperTask, TransferError};
use hansa_api::StagingDirection;
use hansa_model::frame::FrameError;
use hansa_model::{DurationMs, ExitReason, FailureSource, TimestampMs};
use hansa_vm::{Multiplexer, VirtualMachine};
use nix::poll::{PollFd, PollFlags, poll};

use super::boot::{self, build_launch_failure};
use super::channel::{GuestChannel, sanitize_text, wait_for_event};
use crate::guest_protocol::{
    GuestStreamKind, GuestToHostMessage, HostToGuestMessage, list_output_files,
};
use crate::job::{Job, VmEndpoints};
use crate::job_resources::JobResources;

/// The timeout for a VM's output to reach its file, and for a guest to clean up a job.
pub const CLEANUP_TIMEOUT: DurationMs = DurationMs::from_secs(5);

pub enum VmRef<'a> {
    Dedicated(&'a mut VirtualMachine),
    /// A cluster member VM, with the job that runs it.
    Shared(&'a Job, &'a VmEndpoints),
}

pub struct VmJob<'a> {
    pub job: &'a Job,
    pub vm_ref: VmRef<'a>,
    pub channel: GuestChannel,
    job_resources: &'a JobResources,
    multiplexer: &'a Multiplexer,
    /// One process for each output file, because only the user may open those files.
    output_writers: Vec<Child>,
}

/// Why a wait failed.
pub enum VmWaitError {
    TimedOut,
    /// The VM is no longer usable.
    VmFailed(String),
    JobEnded(ExitReason),
}

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the operation timed out after {0}")]
    Timeout(DurationMs),
    #[error("{}", sanitize_text(&.0.to_string()))]
    Transfer(TransferError),
    #[error(transparent)]
    Helper(FrameError),
}

impl VmRef<'_> {
    /// Returns a descriptor that is readable once the VM has exited. A shared VM's exit is detected
    /// through its multiplexer instead.
    pub fn get_exit_fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Dedicated(vm) => vm.get_exit_fd(),
            Self::Shared(..) => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Dedicated(vm) if vm.has_ended())
    }

    /// Terminates the VM, waits for it to exit, and returns a failure message that includes
    /// `cause`.
    pub fn terminate_vm(&mut self, cause: &str) -> String {
        match self {
            Self::Dedicated(vm) => {
                format!("the job's virtual machine failed: {cause}; {}", vm.terminate_vm().1)
            }
            Self::Shared(member_job, endpoints) => {
                if !endpoints.multiplexer.as_ref().is_some_and(Multiplexer::is_broken) {
                    endpoints
                        .failure_reason
                        .get_or_init(|| format!("a job detected a VM failure: {cause}"));
                }
                member_job.request_kill();
                let Err(exit_reason) =
                    member_job.wait_for_state(|_| None::<std::convert::Infallible>);
                format!(
                    "the cluster's VM {} has ended: {exit_reason}",
                    member_job.launch.assignment.attempt.job
                )
            }
        }
    }
}

impl<'a> VmJob<'a> {
    pub fn new(
        job: &'a Job,
        vm_ref: VmRef<'a>,
        channel: GuestChannel,
        job_resources: &'a JobResources,
        multiplexer: &'a Multiplexer,
    ) -> Self {
        Self { job, vm_ref, channel, job_resources, multiplexer, output_writers: Vec::new() }
    }

    pub fn set_up_in_guest(&mut self) -> Result<(), VmWaitError> {
        let vm_config = &self.job.config.execution.vm;
        let to_wait_error = |error: FrameError| VmWaitError::VmFailed(error.to_string());
        self.channel
            .send_message(&HostToGuestMessage::Clock(clock::read_clocks().wall))
            .map_err(to_wait_error)?;
        let deadline = clock::read_monotonic() + vm_config.boot_time;
        loop {
            self.wait_until_readable(self.channel.as_fd(), deadline)?;
            match self.channel.try_receive_message().map_err(to_wait_error)? {
                Some(GuestToHostMessage::Ready) => break,
                Some(GuestToHostMessage::Failed(cause)) => {
                    let cause = format!("the VM cannot prepare the job: {}", sanitize_text(&cause));
                    return Err(VmWaitError::JobEnded(build_launch_failure(cause)));
                }
                _ => {}
            }
        }
        let stage_in_result = match self.transfer_files(
            StagingDirection::StageIn,
            clock::read_monotonic() + vm_config.copy_time,
        ) {
            Err(VmWaitError::TimedOut) => Err(CopyError::Timeout(vm_config.copy_time)),
            other => other?,
        };
        stage_in_result.map_err(|cause| {
            let cause = format!("cannot copy all of the job's files into the VM: {cause}");
            VmWaitError::JobEnded(ExitReason::LaunchFailed {
                cause,
                failure_source: FailureSource::StageIn,
            })
        })?;
        self.open_output().map_err(|error| VmWaitError::JobEnded(error.into()))?;
        boot::check_not_aborted(self.job).map_err(VmWaitError::JobEnded)
    }

    /// Waits until `source` is readable. Fails if the job is aborted, the VM exits or `deadline`
    /// passes.
    fn wait_until_readable(
        &self,
        source: BorrowedFd,
        deadline: TimestampMs,
    ) -> Result<(), VmWaitError> {
        loop {
            let state = self.job.state.lock_ignoring_poison();
            let abort_reason = state
                .find_abort_reason()
                .filter(|_| state.endpoints.is_none() || state.is_kill_requested);
            drop(state);
            if let Some(exit_reason) = abort_reason {
                return Err(VmWaitError::JobEnded(exit_reason));
            } else if self.vm_ref.has_ended() {
                return Err(VmWaitError::VmFailed("the VM exited".into()));
            } else if clock::read_monotonic() > deadline {
                return Err(VmWaitError::TimedOut);
            } else if poll(&mut [PollFd::new(source, PollFlags::POLLIN)], 0u8) == Ok(1) {
                return Ok(());
            }
            wait_for_event(
                self.job,
                self.vm_ref.get_exit_fd().into_iter().chain([source]),
                deadline + DurationMs(1),
            );
        }
    }

    /// Transfers the job's staged files between its sandbox on the host and its sandbox in the
    /// guest.
    pub fn transfer_files(
        &self,
        direction: StagingDirection,
        deadline: TimestampMs,
    ) -> Result<Result<(), CopyError>, VmWaitError> {
        let (job, files) = (self.job, &self.job.launch.assignment.spec.files);
        let is_sender = direction == StagingDirection::StageIn;
        let entries = if is_sender { &files.stage_in } else { &files.stage_out };
        if entries.is_empty() {
            return Ok(Ok(()));
        }
        let endpoint = ExecutorEndpoint {
            paths: job.supervisor.paths.clone(),
            job: job.launch.assignment.clone(),
        };
        let task = HelperTask::VmTransfer {
            endpoint,
            direction,
            is_sender,
            quota: job.config.execution.staging_quota,
        };
        let result = HelperProcess::spawn(&self.job_resources.account, &task).and_then(|helper| {
            self.multiplexer.open_stream(
                &GuestStreamKind::Files(job.launch.id, direction),
                helper.socket.try_clone()?,
            )?;
            Ok(helper)
        });
        match result {
            Ok(helper) => {
                self.wait_until_readable(helper.messages.as_fd(), deadline)?;
                Ok(helper.wait_for_result().map_err(CopyError::Transfer))
            }
            Err(error) => Ok(Err(CopyError::Helper(error))),
        }
    }

    fn open_output(&mut self) -> Result<(), LaunchError> {
        let (job, arguments) = (self.job, [OsString::from("/bin/cat")]);
        for (output_stream, path) in
            list_output_files(&job.supervisor.paths, &job.launch.assignment)
        {
            let to_launch_error =
                |error| LaunchError::from_node_error("cannot connect the job's output", error);
            let (stream_socket, writer_socket) = UnixStream::pair().map_err(to_launch_error)?;
            let streams = [
                Stdio::Open(writer_socket.as_fd()),
                job.get_output_stdio(self.job_resources, &path),
                Stdio::Null,
            ];
            let command = Command {
                streams,
                deadline: job.get_launch_deadline(),
                ..self.job_resources.build_command(&arguments)
            };
            self.output_writers.push(self.job_resources.spawn_process(&command)?);
            self.multiplexer
                .open_stream(&GuestStreamKind::Output(job.launch.id, output_stream), stream_socket)
                .map_err(to_launch_error)?;
        }
        Ok(())
    }

    /// Reaps the output writers. Returns an error message if any output was not written.
    pub fn close_output(&mut self, deadline: TimestampMs) -> Option<String> {
        let mut is_complete = true;
        for writer in std::mem::take(&mut self.output_writers) {
            let _ = self.wait_until_readable(writer.as_fd(), deadline);
            if self.vm_ref.has_ended() {
                // Terminating the VM closes its multiplexer, which gives the writers EOF.
                self.vm_ref.terminate_vm("");
            }
            writer.wait_or_kill(
                deadline.duration_since(clock::read_monotonic()).min(CLEANUP_TIMEOUT),
            );
            is_complete &= self.job_resources.reap_process(writer).0 == ExitReason::Exited(0);
        }
        (!is_complete)
            .then(|| "cannot write all of the job's output from the VM to the host".into())
    }

    /// Closes the job's channel and returns whether the guest cleaned up the job before `deadline`.
    pub fn clean_up_in_guest(&mut self, deadline: TimestampMs) -> bool {
        self.channel.shutdown_write();
        while self.wait_until_readable(self.channel.as_fd(), deadline).is_ok() {
            if self.channel.try_receive_message().is_err() {
                return !self.multiplexer.is_broken();
            }
        }
        false
    }
}
