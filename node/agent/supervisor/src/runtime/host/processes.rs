//! A job's processes on the host, as a [`JobRuntime`].

use std::convert::Infallible;
use std::thread::{Builder, Scope};

use hansa_agent_core::{JobRuntime, StopCause, SuspendResult};
use hansa_agent_system::launcher::Child;
use hansa_agent_system::lock::LockExt;
use hansa_model::frame::FrameError;
use hansa_model::{
    AttemptControl, ControlAck, DurationMs, ExceededLimit, ResourceUsage, TimestampMs,
};
use nix::sys::signal::Signal;

use crate::checkpoint;
use crate::job::{CheckpointError, Job};
use crate::job_resources::JobResources;

const SAMPLE_INTERVAL: DurationMs = DurationMs(1000);

pub struct HostRuntime<'scope, 'a> {
    job: &'a Job,
    job_resources: &'a JobResources,
    thread_scope: &'scope Scope<'scope, 'a>,
    sent_signal_count: usize,
    /// The script's process, until it is reaped.
    pub child: Option<Child>,
    pub usage: ResourceUsage,
    /// The job's usage when the last checkpoint completed or failed.
    pub last_checkpoint_usage: ResourceUsage,
    pub next_sample_time: TimestampMs,
}

impl<'scope, 'a> HostRuntime<'scope, 'a> {
    pub fn new(
        job: &'a Job,
        job_resources: &'a JobResources,
        scope: &'scope Scope<'scope, 'a>,
        child: Option<Child>,
        start_time: TimestampMs,
    ) -> Self {
        Self {
            job,
            job_resources,
            thread_scope: scope,
            child,
            sent_signal_count: 0,
            usage: ResourceUsage::default(),
            last_checkpoint_usage: ResourceUsage::default(),
            next_sample_time: start_time + SAMPLE_INTERVAL,
        }
    }

    /// Returns `attach_timeout` while an interactive job waits for a client to attach, and `None`
    /// otherwise.
    pub fn get_attach_timeout(&self) -> Option<DurationMs> {
        let launch = &self.job.launch;
        let is_interactive = launch.is_first_node && launch.assignment.spec.interactive.is_some();
        if !is_interactive || self.job.state.lock_ignoring_poison().is_attached {
            return None;
        }
        Some(self.job.config.execution.attach_timeout)
    }

    /// Samples the job's usage if due, and returns the limit that it exceeds, if any.
    fn sample_usage(&mut self, now: TimestampMs) -> Option<ExceededLimit> {
        if now < self.next_sample_time {
            return None;
        }
        self.next_sample_time = now + SAMPLE_INTERVAL;
        let process_tracker = &self.job_resources.process_tracker;
        record_usage(&mut self.usage, process_tracker.read_usage());
        let cpu_limit = self.job.launch.assignment.spec.limits.job_cpu_time;
        if process_tracker.cgroup.as_ref().is_some_and(|cgroup| cgroup.has_oom_kill()) {
            Some(ExceededLimit::Memory)
        } else if cpu_limit.is_some_and(|limit| self.usage.cpu_time > limit) {
            Some(ExceededLimit::CpuTime)
        } else {
            None
        }
    }
}

pub fn record_usage(usage: &mut ResourceUsage, sample: ResourceUsage) {
    usage.cpu_time = usage.cpu_time.max(sample.cpu_time);
    usage.peak_mem = usage.peak_mem.max(sample.peak_mem);
}

impl JobRuntime for HostRuntime<'_, '_> {
    type Error = Infallible;

    fn forward_control(&mut self, attempt_control: &AttemptControl) -> Result<(), Infallible> {
        for signal in attempt_control.signals.iter().skip(self.sent_signal_count) {
            self.job_resources.process_tracker.signal_processes(*signal);
        }
        self.sent_signal_count = attempt_control.signals.len();
        Ok(())
    }

    fn find_stop_cause(
        &mut self,
        now: TimestampMs,
        walltime_used: DurationMs,
    ) -> Option<StopCause> {
        if self.get_attach_timeout().is_some_and(|timeout| timeout <= walltime_used) {
            return Some(StopCause::AttachTimedOut);
        }
        if self.job.state.lock_ignoring_poison().has_hung_up {
            return Some(StopCause::HungUp);
        }
        self.sample_usage(now).map(StopCause::LimitExceeded)
    }

    fn terminate_job(&mut self, _: StopCause) {
        let process_tracker = &self.job_resources.process_tracker;
        process_tracker.signal_processes(Signal::SIGTERM as u8);
        // An interactive shell ignores SIGTERM, and a stopped process needs SIGCONT to handle any
        // signal.
        if self.job.launch.assignment.spec.interactive.is_some() {
            process_tracker.signal_processes(Signal::SIGHUP as u8);
        }
        process_tracker.signal_processes(Signal::SIGCONT as u8);
    }

    fn suspend_job(&mut self) -> Result<SuspendResult, Infallible> {
        self.job_resources.process_tracker.suspend_processes();
        self.job.state.lock_ignoring_poison().is_suspended = true;
        Ok(SuspendResult::Suspended)
    }

    fn resume_processes(&mut self) -> Result<(), Infallible> {
        self.job_resources.process_tracker.resume_processes();
        self.job.state.lock_ignoring_poison().is_suspended = false;
        Ok(())
    }

    fn is_checkpoint_due(&self) -> bool {
        checkpoint::is_checkpoint_due(self.job, self.last_checkpoint_usage, self.usage)
    }

    fn start_checkpoint(&mut self) -> bool {
        let (job, job_resources) = (self.job, self.job_resources);
        let script_pid = self.child.as_ref().map(|child| child.pid);
        let Some((job_checkpoint, script_pid)) = job_resources.checkpoint.as_ref().zip(script_pid)
        else {
            return false;
        };
        let record_result =
            move |result| job.update_state(|state| state.checkpoint_result = Some(result));
        let save = move || {
            record_result(checkpoint::save_checkpoint(
                job,
                job_resources,
                &job_checkpoint.directory,
                script_pid,
            ))
        };
        if let Err(error) = Builder::new().spawn_scoped(self.thread_scope, save) {
            record_result(Err(CheckpointError::Helper(FrameError::Io(error))));
        }
        true
    }

    fn report_control_ack(&mut self, control_ack: &ControlAck) {
        self.job.supervisor.report_control_ack(self.job.launch.id, control_ack.clone());
    }
}
