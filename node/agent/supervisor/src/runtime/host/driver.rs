//! Monitors a running job: delivers its signals, enforces its limits, and ensures that all its
//! processes exit.

use std::os::fd::AsFd;
use std::thread;

use hansa_agent_core::{JobMonitor, MonitorAction, MonitorConfig, StopCause};
use hansa_agent_system::clock;
use hansa_agent_system::launcher::Child;
use hansa_agent_system::lock::LockExt;
use hansa_model::{
    AttemptResult, DurationMs, ExceededLimit, ExitReason, ResourceUsage, TimestampMs,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::timerfd::{Expiration, TimerSetTimeFlags};

use super::processes::{HostRuntime, record_usage};
use crate::checkpoint;
use crate::job::Job;
use crate::job_resources::JobResources;

/// How often to check for remaining processes after the job's first process has exited.
const GRACE_POLL_INTERVAL: DurationMs = DurationMs(20);
/// An array task that ends within `TASK_START_REPORT_DELAY` is never reported as running, which
/// halves the server's work.
const TASK_START_REPORT_DELAY: DurationMs = DurationMs(100);

pub struct HostJobDriver<'a> {
    job: &'a Job,
    job_resources: &'a JobResources,
    monitor: JobMonitor,
    start_time: TimestampMs,
    /// The exit reason of the script or the interactive program.
    process_exit: Option<ExitReason>,
    report_start_at: Option<TimestampMs>,
    soft_walltime: Option<DurationMs>,
}

impl<'a> HostJobDriver<'a> {
    pub fn new(
        job: &'a Job,
        job_resources: &'a JobResources,
        start_time: TimestampMs,
        has_script: bool,
    ) -> Self {
        let assignment = &job.launch.assignment;
        let is_task = has_script && assignment.attempt.job.kind.get_task_index().is_some();
        let soft_walltime =
            assignment.spec.limits.soft_walltime.filter(|_| job.launch.is_first_node);
        Self {
            job,
            job_resources,
            monitor: JobMonitor::new(
                MonitorConfig::for_host(&job.launch, &job.config.execution),
                start_time,
            ),
            start_time,
            process_exit: None,
            report_start_at: Some(if is_task {
                start_time + TASK_START_REPORT_DELAY
            } else {
                start_time
            }),
            soft_walltime,
        }
    }

    pub fn run_until_exit(mut self, child: Option<Child>) -> AttemptResult {
        let process_tracker = &self.job_resources.process_tracker;
        let (all_exited, mut usage) = thread::scope(|scope| {
            let mut runtime =
                HostRuntime::new(self.job, self.job_resources, scope, child, self.start_time);
            while let Some(wakeup) = self.run_due_actions(&mut runtime) {
                self.sleep_until(wakeup, &mut runtime);
            }
            self.job.state.lock_ignoring_poison().job_resources = None;
            if runtime.child.is_some() {
                // The script remains a zombie until it is reaped.
                process_tracker.signal_processes(Signal::SIGKILL as u8);
                self.reap_child(&mut runtime);
            }
            runtime.usage.walltime = self.monitor.get_walltime_used(clock::read_monotonic());
            (process_tracker.kill_processes(), runtime.usage)
        });
        // The job may have written a checkpoint and exited, or have been killed by the checkpoint
        // signal.
        let was_killed = self.is_killed_by_checkpoint_signal();
        self.collect_checkpoint_result();
        if self.monitor.has_final_checkpoint() {
            self.monitor.record_stop_cause(StopCause::Checkpointed, clock::read_monotonic());
        } else if was_killed {
            self.process_exit = Some(ExitReason::Preempted);
        }
        let attached_exit = self.job.state.lock_ignoring_poison().attached_exit.take();
        if let Some(exit) = attached_exit {
            self.record_exit(exit, &mut usage);
        }
        if let Some(cgroup) = &process_tracker.cgroup {
            record_usage(&mut usage, cgroup.read_usage());
            if cgroup.has_oom_kill() {
                self.monitor.record_stop_cause(
                    StopCause::LimitExceeded(ExceededLimit::Memory),
                    clock::read_monotonic(),
                );
            }
        }
        let remark = match self.monitor.get_stop_cause() {
            _ if !all_exited => Some(
                "some of the job's processes did not exit after SIGKILL (blocked in the kernel)",
            ),
            Some(StopCause::AttachTimedOut) => {
                Some("no client attached to the job within attach_timeout")
            }
            _ => None,
        };
        AttemptResult { usage, remark: remark.map(Into::into), ..self.get_exit_reason().into() }
    }

    fn get_exit_reason(&self) -> ExitReason {
        if let (None, Some(status)) = (self.monitor.get_stop_cause(), &self.process_exit)
            && self.job.supervisor.shutdown.has_caused_exit(status)
        {
            return ExitReason::Lost("the node shut down".into());
        }
        self.monitor.resolve_exit_reason(self.process_exit.clone())
    }

    /// Whether the script was killed by the signal for a requested checkpoint.
    fn is_killed_by_checkpoint_signal(&self) -> bool {
        let Some(signal) = checkpoint::get_checkpoint_signal(self.job) else { return false };
        self.process_exit == Some(ExitReason::Signalled(signal as u8))
            && self.monitor.is_requested_checkpoint_in_progress(
                &self.job.state.lock_ignoring_poison().control.attempt_control,
            )
    }

    /// Passes the result of a finished checkpoint to the monitor. Returns whether there was one.
    fn collect_checkpoint_result(&mut self) -> bool {
        let mut state = self.job.state.lock_ignoring_poison();
        let Some(result) = state.checkpoint_result.take() else { return false };
        self.monitor.record_checkpoint_result(&state.control.attempt_control, result);
        true
    }

    /// Performs all due actions. Returns the next wakeup time, or `None` when the job must be
    /// killed.
    fn run_due_actions(&mut self, runtime: &mut HostRuntime) -> Option<TimestampMs> {
        let (now, process_tracker) = (clock::read_monotonic(), &self.job_resources.process_tracker);
        runtime.usage.walltime = self.monitor.get_walltime_used(now);
        let mut state = self.job.state.lock_ignoring_poison();
        let (input, exit) = (state.take_monitor_input(), state.attached_exit.take());
        let is_attached = state.is_attached;
        state.usage = runtime.usage;
        drop(state);
        if let Some(exit) = exit {
            self.record_exit(exit, &mut runtime.usage);
        }
        if self.monitor.get_stop_cause().is_none() {
            if self.process_exit.is_some() {
                return None;
            }
            if self.collect_checkpoint_result() {
                runtime.last_checkpoint_usage = runtime.usage;
            }
        }

        if self.report_start_at.take_if(|report_time| *report_time <= now).is_some() {
            self.job.state.lock_ignoring_poison().has_started = true;
            self.job.supervisor.report_job_started(self.job.launch.id);
        }
        if self.soft_walltime.take_if(|limit| *limit <= runtime.usage.walltime).is_some() {
            process_tracker.signal_handling_processes(Signal::SIGUSR1);
        }

        let Ok(action) = self.monitor.poll(now, &input, runtime);
        let MonitorAction::WaitUntil(mut wakeup_time) = action else { return None };
        if self.monitor.get_stop_cause().is_none() {
            for limit in [self.soft_walltime, runtime.get_attach_timeout()].into_iter().flatten() {
                wakeup_time = wakeup_time.min(self.monitor.get_time_at_walltime(limit));
            }
            return Some(
                wakeup_time
                    .min(runtime.next_sample_time)
                    .min(self.report_start_at.unwrap_or(TimestampMs::NEVER)),
            );
        }
        let is_awaiting_exit =
            runtime.child.is_some() || is_attached && self.process_exit.is_none();
        if is_awaiting_exit {
            Some(wakeup_time)
        } else if process_tracker.list_pids().is_empty() {
            None
        } else {
            Some(wakeup_time.min(now + GRACE_POLL_INTERVAL))
        }
    }

    fn sleep_until(&mut self, wakeup: TimestampMs, runtime: &mut HostRuntime) {
        let (job, wakeup) = (self.job, Expiration::OneShot(clock::to_timespec(wakeup)));
        let is_armed = job.timer.set(wakeup, TimerSetTimeFlags::TFD_TIMER_ABSTIME).is_ok();
        let timer = job.timer.as_fd();
        let child = runtime.child.as_ref().map_or(timer, AsFd::as_fd);
        let mut sources =
            [child, job.wake_event.as_fd(), timer].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ =
            poll(&mut sources, if is_armed { PollTimeout::NONE } else { PollTimeout::from(10u8) });
        let [has_exited, is_woken, _] = sources.map(|source| source.any() == Some(true));
        if is_woken {
            let _ = job.wake_event.read();
        }
        if has_exited {
            self.reap_child(runtime);
        }
    }

    fn reap_child(&mut self, runtime: &mut HostRuntime) {
        if let Some(child) = runtime.child.take() {
            self.record_exit(self.job_resources.reap_process(child), &mut runtime.usage);
        }
    }

    fn record_exit(
        &mut self,
        (exit_reason, usage): (ExitReason, ResourceUsage),
        total_usage: &mut ResourceUsage,
    ) {
        self.process_exit = Some(exit_reason);
        record_usage(total_usage, usage);
    }
}
