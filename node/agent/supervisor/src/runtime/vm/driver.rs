//! Monitors a job that runs in a VM: forwards its control, suspends it, and enforces its deadline.

use std::mem;
use std::os::fd::AsFd;

use hansa_agent_core::{
    JobMonitor, JobRuntime, KillReason, MonitorAction, MonitorConfig, StopCause, SuspendMode,
    SuspendResult,
};
use hansa_agent_system::clock;
use hansa_agent_system::lock::LockExt;
use hansa_model::{
    AttemptControl, AttemptResult, ControlAck, ExceededLimit, ExitReason, FailureSource,
    ResourceUsage, TimestampMs,
};

use super::boot::get_vm_size;
use super::channel::{sanitize_text, wait_for_event};
use super::job::{VmJob, VmRef};
use crate::guest_protocol::{GuestToHostMessage, HostToGuestMessage};

const KILLED_EXIT_REASON: ExitReason = ExitReason::Signalled(libc::SIGKILL as u8);

pub struct VmJobDriver<'a, 'b> {
    vm_job: &'b mut VmJob<'a>,
    last_contact: TimestampMs,
    /// The control last sent to the guest.
    attempt_control: AttemptControl,
    usage: ResourceUsage,
}

/// Why the host terminates the VM.
pub enum VmStopReason {
    VmFailed(String),
    JobEnded(ExitReason),
}

impl<E: std::error::Error> From<E> for VmStopReason {
    fn from(error: E) -> Self {
        Self::VmFailed(error.to_string())
    }
}

impl<'a, 'b> VmJobDriver<'a, 'b> {
    pub fn new(vm_job: &'b mut VmJob<'a>) -> Self {
        Self {
            vm_job,
            last_contact: clock::read_monotonic(),
            attempt_control: AttemptControl::default(),
            usage: ResourceUsage::default(),
        }
    }

    /// Returns the job's result, and the deadline for copying its files out of the VM unless the VM
    /// was terminated.
    pub fn run_until_exit(mut self) -> (AttemptResult, Option<TimestampMs>) {
        let job = self.vm_job.job;
        let suspend_mode = match self.vm_job.vm_ref {
            VmRef::Dedicated(_) => SuspendMode::ToDisk,
            VmRef::Shared(..) => SuspendMode::Unsupported,
        };
        let config = MonitorConfig::for_vm_job(&job.launch, &job.config.execution, suspend_mode);
        let mut monitor = JobMonitor::new(config, clock::read_monotonic());
        let stop_reason = match self.process_guest_messages(&mut monitor) {
            Ok(result) => {
                let copy_time = self.vm_job.job.config.execution.vm.copy_time;
                return (
                    self.sanitize_guest_result(result),
                    Some(
                        monitor
                            .get_kill_time(&self.attempt_control)
                            .min(clock::read_monotonic() + copy_time),
                    ),
                );
            }
            Err(stop_reason) => stop_reason,
        };
        let (exit_reason, remark) = match (stop_reason, &mut self.vm_job.vm_ref) {
            (VmStopReason::JobEnded(exit_reason), vm_ref) => {
                vm_ref.terminate_vm("the guest did not end a job before its deadline");
                (exit_reason, None)
            }
            // The job is not reported as lost, or a job that crashes its guest kernel would be
            // rerun forever.
            (VmStopReason::VmFailed(cause), vm_ref @ VmRef::Dedicated(_)) => {
                (KILLED_EXIT_REASON, Some(vm_ref.terminate_vm(&cause)))
            }
            (VmStopReason::VmFailed(cause), vm_ref) => {
                (ExitReason::Lost(vm_ref.terminate_vm(&cause)), None)
            }
        };
        (AttemptResult { usage: self.usage, remark, ..exit_reason.into() }, None)
    }

    fn process_guest_messages(
        &mut self,
        monitor: &mut JobMonitor,
    ) -> Result<AttemptResult, VmStopReason> {
        self.vm_job.channel.send_message(&HostToGuestMessage::Start)?;
        let job = self.vm_job.job;
        let mut next_poll_time =
            job.state.lock_ignoring_poison().control.lease_expiry.unwrap_or(TimestampMs::NEVER);
        loop {
            // Messages sent just before a suspension are not read until the guest is resumed and
            // can handle the response.
            let is_receiving = !monitor.is_suspended();
            let message =
                if is_receiving { self.vm_job.channel.try_receive_message()? } else { None };
            let now = self.update_walltime(monitor);
            self.last_contact = if message.is_some() { now } else { self.last_contact };
            match message {
                Some(GuestToHostMessage::Exited(result)) => return Ok(result),
                Some(GuestToHostMessage::Usage(usage)) => self.record_usage(usage),
                Some(GuestToHostMessage::Started)
                    if !mem::replace(&mut job.state.lock_ignoring_poison().has_started, true) =>
                {
                    job.supervisor.report_job_started(job.launch.id);
                }
                Some(_) => {}
                None => {
                    let channel_fd = is_receiving.then(|| self.vm_job.channel.as_fd());
                    wait_for_event(
                        job,
                        self.vm_job.vm_ref.get_exit_fd().into_iter().chain(channel_fd),
                        next_poll_time,
                    );
                }
            }
            next_poll_time = self.run_due_actions(monitor)?;
        }
    }

    fn update_walltime(&mut self, monitor: &JobMonitor) -> TimestampMs {
        let now = clock::read_monotonic();
        if monitor.is_suspended() {
            self.last_contact = now;
        }
        self.usage.walltime = monitor.get_walltime_used(now);
        now
    }

    /// Polls the monitor, and returns the time of the next poll.
    fn run_due_actions(&mut self, monitor: &mut JobMonitor) -> Result<TimestampMs, VmStopReason> {
        let (job, now) = (self.vm_job.job, self.update_walltime(monitor));
        let mut state = job.state.lock_ignoring_poison();
        let input = state.take_monitor_input();
        state.usage = self.usage;
        drop(state);
        let exit_reason = match monitor.poll(now, &input, self)? {
            MonitorAction::WaitUntil(time) => return self.check_heartbeat(now).map(|()| time),
            MonitorAction::Kill(KillReason::LeaseExpired) => {
                JobMonitor::get_lease_expiry_exit_reason()
            }
            MonitorAction::Kill(_) if input.control.attempt_control.stop => KILLED_EXIT_REASON,
            MonitorAction::Kill(_) => ExitReason::OverLimit(ExceededLimit::Walltime),
        };
        Err(VmStopReason::JobEnded(exit_reason))
    }

    /// Fails if the guest agent has sent no message for `boot_time`. Checked after the job's
    /// deadlines, so that a job past its walltime is not reported as lost.
    fn check_heartbeat(&self, now: TimestampMs) -> Result<(), VmStopReason> {
        let timeout = self.vm_job.job.config.execution.vm.boot_time;
        if now >= self.last_contact + timeout {
            let cause = format!("the guest agent has not responded for {timeout}");
            return Err(VmStopReason::VmFailed(cause));
        }
        Ok(())
    }

    fn record_usage(&mut self, reported: ResourceUsage) {
        let job = self.vm_job.job;
        let (ncpus, mem) = get_vm_size(job);
        // With CPU shares, a job may use all of its VM's CPUs.
        let ncpus = match self.vm_job.vm_ref {
            VmRef::Dedicated(_) => ncpus,
            VmRef::Shared(member_job, _) => get_vm_size(member_job).0,
        };
        self.usage.cpu_time = reported.cpu_time.min(self.usage.walltime.saturating_mul(ncpus));
        self.usage.peak_mem = reported.peak_mem.min(job.config.execution.vm.compute_guest_mem(mem));
    }

    /// Restricts the guest's result: it may report how its job exited, but can neither attribute a
    /// failure to the node nor cause a rerun.
    fn sanitize_guest_result(&mut self, reported: AttemptResult) -> AttemptResult {
        self.record_usage(reported.usage);
        let exit_reason = match reported.exit_reason {
            reason @ (ExitReason::Exited(_)
            | ExitReason::Signalled(_)
            | ExitReason::OverLimit(_)) => reason,
            ExitReason::LaunchFailed { cause, .. } if !self.vm_job.job.has_started() => {
                ExitReason::LaunchFailed {
                    cause: format!("in the job's virtual machine: {}", sanitize_text(&cause)),
                    failure_source: FailureSource::Job,
                }
            }
            _ => KILLED_EXIT_REASON,
        };
        AttemptResult {
            usage: self.usage,
            remark: reported.remark.as_deref().map(sanitize_text),
            ..exit_reason.into()
        }
    }
}

impl JobRuntime for VmJobDriver<'_, '_> {
    type Error = VmStopReason;

    fn check_health(&mut self) -> Result<(), VmStopReason> {
        if self.vm_job.vm_ref.has_ended() {
            return Err(VmStopReason::VmFailed("the VM exited".into()));
        }
        Ok(())
    }

    fn forward_control(&mut self, attempt_control: &AttemptControl) -> Result<(), VmStopReason> {
        let guest_control = AttemptControl {
            suspend_sequence: 0,
            checkpoint_count: 0,
            preempt_checkpoint_count: 0,
            ..attempt_control.clone()
        };
        if guest_control != self.attempt_control {
            self.vm_job
                .channel
                .send_message(&HostToGuestMessage::Control(guest_control.clone()))?;
            self.attempt_control = guest_control;
        }
        Ok(())
    }

    /// Does nothing: the guest's supervisor terminates the job when it receives
    /// `AttemptControl::stop`.
    fn terminate_job(&mut self, _: StopCause) {}

    fn suspend_job(&mut self) -> Result<SuspendResult, VmStopReason> {
        let VmRef::Dedicated(vm) = &mut self.vm_job.vm_ref else {
            return Err(VmStopReason::VmFailed(
                "a cluster's virtual machine cannot be suspended".into(),
            ));
        };
        let Err(error) = vm.save_state() else { return Ok(SuspendResult::Suspended) };
        vm.resume_guest()?;
        self.last_contact = clock::read_monotonic();
        let message = format!("the job's virtual machine cannot be paused: {error}");
        Ok(SuspendResult::Failed { message, resumed_at: self.last_contact })
    }

    fn restore_job(&mut self) -> Result<(), VmStopReason> {
        if let VmRef::Dedicated(vm) = &mut self.vm_job.vm_ref {
            vm.restore_state()?;
        }
        Ok(())
    }

    fn resume_processes(&mut self) -> Result<(), VmStopReason> {
        if let VmRef::Dedicated(vm) = &mut self.vm_job.vm_ref {
            vm.resume_guest()?;
        }
        self.last_contact = clock::read_monotonic();
        Ok(self
            .vm_job
            .channel
            .send_message(&HostToGuestMessage::Clock(clock::read_clocks().wall))?)
    }

    fn report_control_ack(&mut self, control_ack: &ControlAck) {
        let job = self.vm_job.job;
        job.supervisor.report_control_ack(job.launch.id, control_ack.clone());
    }
}
