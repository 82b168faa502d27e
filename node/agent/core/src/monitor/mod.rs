//! Enforces a launch's lease and walltime and applies its stop, suspend and checkpoint requests,
//! with no I/O and no clock.
//!
//! The host runtime, the VM runtime and the simulator all drive this code. A driver calls
//! [`JobMonitor::poll`] when the launch starts, when its input changes, and at the time that the
//! previous poll returned. All times are on the node's monotonic clock.

mod config;
mod runtime;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use hansa_model::{AttemptControl, ControlAck, DurationMs, ExceededLimit, ExitReason, TimestampMs};

pub use self::config::{MonitorConfig, SuspendMode};
pub use self::runtime::{JobRuntime, StopCause, SuspendResult};
use crate::interface::LaunchControl;

const SUSPEND_RETRY_DELAY: DurationMs = DurationMs::from_secs(30);
const SIGHUP: u8 = 1;
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;

#[derive(Clone, Debug, Default)]
pub struct MonitorInput {
    pub control: LaunchControl,
    /// Kill the job with no grace period.
    pub is_kill_requested: bool,
    /// Resend the `ControlAck`, even if it has not changed.
    pub is_report_requested: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum MonitorAction {
    /// The driver must poll again no later than the given time.
    WaitUntil(TimestampMs),
    /// Kill every process of the job now.
    Kill(KillReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillReason {
    LeaseExpired,
    GraceExpired,
    /// The job gets no grace period.
    Immediate,
}

#[derive(Clone, Copy, Debug)]
struct StopState {
    cause: StopCause,
    grace_deadline: TimestampMs,
}

#[derive(Clone, Copy, Debug)]
struct Suspension {
    start_time: TimestampMs,
    is_in_memory: bool,
}

#[derive(Debug, Default)]
struct CheckpointState {
    is_in_progress: bool,
    last_attempt_failed: bool,
    /// A requested (not periodic) checkpoint has succeeded, so the job must end.
    is_final: bool,
}

#[derive(Debug)]
pub struct JobMonitor {
    config: MonitorConfig,
    /// The start time plus the length of all finished suspensions.
    walltime_origin: TimestampMs,
    stop: Option<StopState>,
    suspension: Option<Suspension>,
    suspend_retry_time: TimestampMs,
    checkpoint: CheckpointState,
    control_ack: ControlAck,
    reported_control_ack: ControlAck,
}

impl JobMonitor {
    pub fn new(config: MonitorConfig, start_time: TimestampMs) -> Self {
        Self {
            config,
            walltime_origin: start_time,
            stop: None,
            suspension: None,
            suspend_retry_time: start_time,
            checkpoint: CheckpointState::default(),
            control_ack: ControlAck::default(),
            reported_control_ack: ControlAck::default(),
        }
    }

    /// Applies `input` and the deadlines that are due at `now` to `runtime`, and returns the
    /// driver's next action.
    pub fn poll<R: JobRuntime>(
        &mut self,
        now: TimestampMs,
        input: &MonitorInput,
        runtime: &mut R,
    ) -> Result<MonitorAction, R::Error> {
        let attempt_control = &input.control.attempt_control;
        let lease_expiry = input.control.lease_expiry.unwrap_or(TimestampMs::NEVER);
        // The lease is checked first, because the origin may already have started another attempt.
        if lease_expiry <= now {
            self.stop
                .get_or_insert(StopState { cause: StopCause::LeaseExpired, grace_deadline: now });
            return Ok(MonitorAction::Kill(KillReason::LeaseExpired));
        }
        if input.is_kill_requested {
            self.begin_stop(StopCause::Requested, now, runtime)?;
            return Ok(MonitorAction::Kill(KillReason::Immediate));
        }
        runtime.check_health()?;
        runtime.forward_control(attempt_control)?;

        if self.stop.is_none() {
            if let Some(cause) = self.find_stop_cause(now, attempt_control, runtime) {
                self.begin_stop(cause, now, runtime)?;
            } else if self.checkpoint.is_final {
                // Work done after the checkpoint would be repeated by the next attempt.
                self.stop = Some(StopState { cause: StopCause::Checkpointed, grace_deadline: now });
                return Ok(MonitorAction::Kill(KillReason::Immediate));
            }
        }
        if self.stop.is_some() {
            let kill_time = self.get_kill_time(attempt_control);
            return Ok(if self.is_suspended() {
                // The job is suspended to disk, and the memory needed to restore it is allocated to
                // another job.
                MonitorAction::Kill(KillReason::Immediate)
            } else if kill_time <= now {
                MonitorAction::Kill(KillReason::GraceExpired)
            } else {
                MonitorAction::WaitUntil(kill_time.min(lease_expiry))
            });
        }

        let suspension_poll_time = self.apply_suspension(now, attempt_control, runtime)?;
        self.start_checkpoint_if_due(attempt_control, runtime);
        self.report_control_ack(input.is_report_requested, runtime);
        let next_poll_time = suspension_poll_time.min(self.get_walltime_deadline(attempt_control));
        Ok(MonitorAction::WaitUntil(next_poll_time.min(lease_expiry)))
    }

    pub fn is_suspended(&self) -> bool {
        self.suspension.is_some()
    }

    pub fn get_stop_cause(&self) -> Option<StopCause> {
        self.stop.map(|stop| stop.cause)
    }

    /// Returns the walltime used at `now`, excluding the time for which the job was suspended.
    pub fn get_walltime_used(&self, now: TimestampMs) -> DurationMs {
        self.suspension
            .map_or(now, |suspension| suspension.start_time)
            .duration_since(self.walltime_origin)
    }

    /// Returns the time at which the job will have used `walltime`, or [`TimestampMs::NEVER`] while
    /// it is suspended.
    pub fn get_time_at_walltime(&self, walltime: DurationMs) -> TimestampMs {
        if self.is_suspended() { TimestampMs::NEVER } else { self.walltime_origin + walltime }
    }

    /// Returns the latest time at which the job will be killed, ignoring its lease, unless
    /// `attempt_control` changes.
    pub fn get_kill_time(&self, attempt_control: &AttemptControl) -> TimestampMs {
        let walltime_deadline = self.get_walltime_deadline(attempt_control);
        match (self.stop, self.config.walltime_margin) {
            (Some(stop), Some(_)) => stop.grace_deadline.min(walltime_deadline),
            (Some(stop), None) => stop.grace_deadline,
            (None, Some(_)) => walltime_deadline,
            (None, None) => walltime_deadline + self.config.grace_period,
        }
    }

    /// Whether a checkpoint that `attempt_control` requests has started and has no result yet.
    pub fn is_requested_checkpoint_in_progress(&self, attempt_control: &AttemptControl) -> bool {
        self.checkpoint.is_in_progress && self.control_ack.has_pending_checkpoint(attempt_control)
    }

    /// Whether a requested (not periodic) checkpoint has succeeded.
    pub fn has_final_checkpoint(&self) -> bool {
        self.checkpoint.is_final
    }

    /// Records the `result` of the checkpoint in progress. It takes effect at the next poll.
    pub fn record_checkpoint_result(
        &mut self,
        attempt_control: &AttemptControl,
        result: Result<(), impl Display>,
    ) {
        let is_requested = self.control_ack.has_pending_checkpoint(attempt_control);
        // Of consecutive periodic checkpoints that fail, only the first is reported.
        let is_reportable = is_requested || !self.checkpoint.last_attempt_failed;
        self.checkpoint = CheckpointState {
            is_in_progress: false,
            last_attempt_failed: result.is_err(),
            is_final: is_requested && result.is_ok(),
        };
        if let Err(error) = result
            && is_reportable
        {
            self.acknowledge_checkpoint_requests(attempt_control);
            self.record_failure(error.to_string());
        }
    }

    /// Records a stop `cause` found after the job has exited, unless a stop cause is already
    /// recorded.
    pub fn record_stop_cause(&mut self, cause: StopCause, now: TimestampMs) {
        self.stop.get_or_insert(StopState { cause, grace_deadline: now });
    }

    /// Returns the job's exit reason, given the `exit_status` of its script if that is known.
    pub fn resolve_exit_reason(&self, exit_status: Option<ExitReason>) -> ExitReason {
        match (self.get_stop_cause(), exit_status) {
            (_, Some(failure)) if failure.is_not_started() => failure,
            (Some(StopCause::LimitExceeded(limit)), _) => ExitReason::OverLimit(limit),
            (Some(StopCause::Checkpointed), _) => ExitReason::Checkpointed,
            (Some(StopCause::LeaseExpired), _) => Self::get_lease_expiry_exit_reason(),
            (Some(StopCause::HungUp | StopCause::AttachTimedOut), _) => {
                ExitReason::Signalled(SIGHUP)
            }
            (Some(StopCause::Requested), _) if !self.config.is_first_node => ExitReason::Exited(0),
            // A script that handles SIGTERM and exits with 0 was still stopped.
            (Some(StopCause::Requested), Some(ExitReason::Exited(_))) => {
                ExitReason::Signalled(SIGTERM)
            }
            (_, exit_status) => exit_status.unwrap_or(ExitReason::Signalled(SIGKILL)),
        }
    }

    pub fn get_lease_expiry_exit_reason() -> ExitReason {
        ExitReason::Lost("the job's lease expired".into())
    }

    fn get_walltime_limit(&self, attempt_control: &AttemptControl) -> DurationMs {
        self.config.walltime
            + attempt_control.extension
            + self.config.walltime_margin.unwrap_or_default()
    }

    fn get_walltime_deadline(&self, attempt_control: &AttemptControl) -> TimestampMs {
        self.get_time_at_walltime(self.get_walltime_limit(attempt_control))
    }

    fn find_stop_cause(
        &self,
        now: TimestampMs,
        attempt_control: &AttemptControl,
        runtime: &mut impl JobRuntime,
    ) -> Option<StopCause> {
        let walltime_used = self.get_walltime_used(now);
        if walltime_used >= self.get_walltime_limit(attempt_control) {
            Some(StopCause::LimitExceeded(ExceededLimit::Walltime))
        } else if attempt_control.stop {
            Some(StopCause::Requested)
        } else {
            runtime.find_stop_cause(now, walltime_used)
        }
    }

    /// Starts the grace period and asks the job to exit, unless it is already stopping. A job that
    /// is suspended to disk stays suspended.
    fn begin_stop<R: JobRuntime>(
        &mut self,
        cause: StopCause,
        now: TimestampMs,
        runtime: &mut R,
    ) -> Result<(), R::Error> {
        if self.stop.is_some() {
            return Ok(());
        }
        self.stop = Some(StopState { cause, grace_deadline: now + self.config.grace_period });
        // A stopped process handles no signal.
        self.resume_if_in_memory(now, runtime)?;
        if !self.is_suspended() {
            runtime.terminate_job(cause);
        }
        Ok(())
    }

    /// Suspends or resumes the job according to `attempt_control`, and returns the time of the next
    /// poll.
    fn apply_suspension<R: JobRuntime>(
        &mut self,
        now: TimestampMs,
        attempt_control: &AttemptControl,
        runtime: &mut R,
    ) -> Result<TimestampMs, R::Error> {
        // A job must run to be checkpointed, and only its executor can give it the CPUs for that.
        let must_run_for_checkpoint = self.config.handles_checkpoints
            && attempt_control.preempt_checkpoint_count > self.control_ack.preempt_checkpoint_count;
        let should_suspend = attempt_control.is_suspended() && !must_run_for_checkpoint;
        let mut next_poll_time = TimestampMs::NEVER;
        match (self.config.suspend_mode, &mut self.suspension) {
            (SuspendMode::Unsupported, _) => return Ok(TimestampMs::NEVER),
            (SuspendMode::ToDisk, Some(suspension)) if !suspension.is_in_memory => {
                if !should_suspend {
                    runtime.restore_job()?;
                    suspension.is_in_memory = true;
                    // Restoring takes time, so the next poll checks the lease before the job runs.
                    next_poll_time = now;
                }
            }
            (SuspendMode::ToDisk, Some(_)) => {
                self.resume_if_in_memory(now, runtime)?;
                if should_suspend {
                    next_poll_time = now;
                }
            }
            _ if should_suspend => next_poll_time = self.suspend_job(now, runtime)?,
            _ => self.resume_if_in_memory(now, runtime)?,
        }
        // The site reuses the job's resources only after `suspend_sequence` is acknowledged.
        if self.is_suspended() == attempt_control.is_suspended() {
            self.control_ack.suspend_sequence = attempt_control.suspend_sequence;
        }
        Ok(next_poll_time)
    }

    /// Returns the time of the next retry, or [`TimestampMs::NEVER`] if the job is suspended.
    fn suspend_job<R: JobRuntime>(
        &mut self,
        now: TimestampMs,
        runtime: &mut R,
    ) -> Result<TimestampMs, R::Error> {
        if now < self.suspend_retry_time {
            return Ok(self.suspend_retry_time);
        }
        match runtime.suspend_job()? {
            SuspendResult::Suspended => {
                let is_in_memory = self.config.suspend_mode == SuspendMode::InMemory;
                self.suspension.get_or_insert(Suspension { start_time: now, is_in_memory });
                Ok(TimestampMs::NEVER)
            }
            SuspendResult::Failed { message, resumed_at } => {
                self.walltime_origin = self.walltime_origin + resumed_at.duration_since(now);
                self.suspend_retry_time = resumed_at + SUSPEND_RETRY_DELAY;
                self.record_failure(message);
                Ok(self.suspend_retry_time)
            }
        }
    }

    fn resume_if_in_memory<R: JobRuntime>(
        &mut self,
        now: TimestampMs,
        runtime: &mut R,
    ) -> Result<(), R::Error> {
        if let Some(suspension) = self.suspension.take_if(|suspension| suspension.is_in_memory) {
            self.walltime_origin = self.walltime_origin + now.duration_since(suspension.start_time);
            runtime.resume_processes()?;
        }
        Ok(())
    }

    fn start_checkpoint_if_due(
        &mut self,
        attempt_control: &AttemptControl,
        runtime: &mut impl JobRuntime,
    ) {
        if !self.config.handles_checkpoints || self.is_suspended() || self.checkpoint.is_in_progress
        {
            return;
        }
        if self.control_ack.has_pending_checkpoint(attempt_control) || runtime.is_checkpoint_due() {
            self.checkpoint.is_in_progress = runtime.start_checkpoint();
            if !self.checkpoint.is_in_progress {
                self.acknowledge_checkpoint_requests(attempt_control);
            }
        }
    }

    fn acknowledge_checkpoint_requests(&mut self, attempt_control: &AttemptControl) {
        self.control_ack.checkpoint_count = attempt_control.checkpoint_count;
        self.control_ack.preempt_checkpoint_count = attempt_control.preempt_checkpoint_count;
    }

    fn record_failure(&mut self, message: String) {
        self.control_ack.checkpoint_failures =
            (self.control_ack.checkpoint_failures.0 + 1, message);
    }

    fn report_control_ack(&mut self, is_requested: bool, runtime: &mut impl JobRuntime) {
        let has_changed = self.control_ack != self.reported_control_ack;
        if has_changed || is_requested && self.control_ack != ControlAck::default() {
            self.reported_control_ack.clone_from(&self.control_ack);
            runtime.report_control_ack(&self.control_ack);
        }
    }
}
