//! One job on one node, and the state that its threads share.

use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use hansa_agent_core::{LaunchControl, MonitorInput, StartRequest};
use hansa_agent_system::clock;
use hansa_agent_system::hook::HookError;
use hansa_agent_system::launcher::{LAUNCH_TIMEOUT, Stdio};
use hansa_agent_system::lock::LockExt;
use hansa_api::{AgentConfig, Launch};
use hansa_model::frame::FrameError;
use hansa_model::vm::VmMode;
use hansa_model::{DurationMs, ExitReason, Payload, ResourceUsage, TimestampMs};
use hansa_vm::{Console, MultiplexedStream, Multiplexer};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;
use nix::sys::timerfd::{ClockId, TimerFd, TimerFlags};

use crate::context::{NodeContext, SupervisorContext};
use crate::job_resources::JobResources;

pub struct Job {
    pub supervisor: &'static SupervisorContext,
    pub node_context: Arc<NodeContext>,
    pub config: Arc<AgentConfig>,
    pub launch: Launch,
    pub payload: Option<Arc<Payload>>,
    pub state: Mutex<JobRunState>,
    /// Wakes the job's thread when `state` changes.
    pub wake_event: EventFd,
    pub timer: TimerFd,
    /// Wakes the sessions that wait for `job_resources` or `exit_reason`.
    state_changed: Condvar,
}

/// The state that the job's thread shares with other threads.
#[derive(Default)]
pub struct JobRunState {
    pub control: LaunchControl,
    /// Whether to kill the job without a grace period.
    pub is_kill_requested: bool,
    /// The start has been reported to the agent.
    pub has_started: bool,
    pub usage: ResourceUsage,
    /// The job's processes are suspended.
    pub is_suspended: bool,
    /// The agent has resent the control, so the acknowledgement must be resent too.
    pub needs_control_ack: bool,
    /// The result of the checkpoint that was in progress.
    pub checkpoint_result: Option<Result<(), CheckpointError>>,
    /// The job's resources, set while new processes may be started in the job.
    pub job_resources: Option<Arc<JobResources>>,
    /// Set instead of `job_resources` for a VM job, once the VM accepts connections.
    pub endpoints: Option<Arc<VmEndpoints>>,
    pub is_attached: bool,
    pub has_hung_up: bool,
    /// The exit reason and usage of an interactive job's program.
    pub attached_exit: Option<(ExitReason, ResourceUsage)>,
    pub exit_reason: Option<ExitReason>,
}

/// The connections into a job's VM, for use by threads other than the job's.
#[derive(Default)]
pub struct VmEndpoints {
    pub multiplexer: Option<Multiplexer>,
    pub console: Option<Arc<Console>>,
    pub sessions: Mutex<Vec<MultiplexedStream>>,
    /// Why a cluster member VM was terminated.
    pub failure_reason: OnceLock<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum CheckpointError {
    #[error("this site has no checkpoint command, and the job specifies no checkpoint_signal")]
    NoCommand,
    #[error("the site's checkpoint command failed: {0}")]
    Command(#[from] HookError),
    #[error("no process of the job handles {0}")]
    Unhandled(Signal),
    #[error("the checkpoint operation timed out after {0}")]
    TimedOut(DurationMs),
    #[error("{0}")]
    Files(String),
    #[error("cannot run a helper: {0}")]
    Helper(#[from] FrameError),
}

impl JobRunState {
    pub fn take_monitor_input(&mut self) -> MonitorInput {
        MonitorInput {
            control: self.control.clone(),
            is_kill_requested: self.is_kill_requested,
            is_report_requested: std::mem::take(&mut self.needs_control_ack),
        }
    }

    /// Returns the reason why the job must not start, if any.
    pub fn find_abort_reason(&self) -> Option<ExitReason> {
        let cause = match self.control.lease_expiry {
            _ if self.control.attempt_control.stop => "the job was stopped before it started",
            Some(lease_expiry) if lease_expiry <= clock::read_monotonic() => {
                "the job's lease expired before it started"
            }
            _ => return None,
        };
        Some(ExitReason::NotStarted(cause.into()))
    }
}

impl Job {
    pub fn new(
        supervisor: &'static SupervisorContext,
        node_context: Arc<NodeContext>,
        config: Arc<AgentConfig>,
        StartRequest { launch, payload, control }: StartRequest,
    ) -> io::Result<Self> {
        Ok(Self {
            supervisor,
            node_context,
            config,
            launch,
            payload,
            state: Mutex::new(JobRunState { control, ..JobRunState::default() }),
            wake_event: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            timer: TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?,
            state_changed: Condvar::new(),
        })
    }

    /// Updates the state from another thread and wakes the job's thread.
    pub fn update_state(&self, update: impl FnOnce(&mut JobRunState)) {
        update(&mut self.state.lock_ignoring_poison());
        let _ = self.wake_event.write(1);
    }

    pub fn apply_control(&self, control: &LaunchControl) {
        self.update_state(|state| {
            state.control.merge(control);
            state.needs_control_ack = true;
        });
    }

    pub fn request_kill(&self) {
        self.update_state(|state| {
            (state.is_kill_requested, state.control.attempt_control.stop) = (true, true)
        });
    }

    pub fn has_started(&self) -> bool {
        self.state.lock_ignoring_poison().has_started
    }

    pub fn get_usage(&self) -> ResourceUsage {
        self.state.lock_ignoring_poison().usage
    }

    /// Blocks until `find` returns a value. Returns the exit reason as the error if the job ends
    /// first.
    pub fn wait_for_state<T>(
        &self,
        find: impl Fn(&JobRunState) -> Option<T>,
    ) -> Result<T, ExitReason> {
        let mut state = self.state.lock_ignoring_poison();
        loop {
            if let Some(result) =
                state.exit_reason.clone().map(Err).or_else(|| find(&state).map(Ok))
            {
                return result;
            }
            state = self.state_changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn update_state_and_notify(&self, update: impl FnOnce(&mut JobRunState)) {
        update(&mut self.state.lock_ignoring_poison());
        self.state_changed.notify_all();
    }

    /// The deadline by which a new process must reach exec.
    pub fn get_launch_deadline(&self) -> TimestampMs {
        let timeout =
            LAUNCH_TIMEOUT.min(self.launch.assignment.spec.request.walltime.max(DurationMs(1000)));
        (clock::read_monotonic() + timeout).min(
            self.state.lock_ignoring_poison().control.lease_expiry.unwrap_or(TimestampMs::NEVER),
        )
    }

    pub fn get_vm_mode(&self) -> Option<VmMode<'_>> {
        self.launch.assignment.spec.request.get_vm_mode()
    }

    pub fn get_output_stdio<'a>(&self, job_resources: &JobResources, path: &'a Path) -> Stdio<'a> {
        let should_append = job_resources.is_restart() || self.launch.assignment.spec.files.append;
        if should_append { Stdio::Append(path) } else { Stdio::Overwrite(path) }
    }
}
