//! The operations that the monitor requires from a job's runtime.

use hansa_model::{AttemptControl, ControlAck, DurationMs, ExceededLimit, TimestampMs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    Requested,
    Checkpointed,
    LimitExceeded(ExceededLimit),
    LeaseExpired,
    HungUp,
    AttachTimedOut,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SuspendResult {
    Suspended,
    /// The job has been running again since `resumed_at`. `message` is sent to its owner.
    Failed {
        message: String,
        resumed_at: TimestampMs,
    },
}

/// Runs one launch. A runtime performs the operations, and [`crate::JobMonitor`] decides when.
///
/// The default methods suit a runtime that lacks the feature.
pub trait JobRuntime {
    /// The runtime has failed, and its driver must kill the job.
    type Error;

    /// Checks the runtime's health. Called on every poll that does not kill the job immediately.
    fn check_health(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Delivers the signals in `attempt_control` that have not been delivered yet.
    fn forward_control(&mut self, _attempt_control: &AttemptControl) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Returns a cause that only the runtime can observe, such as the memory limit.
    fn find_stop_cause(
        &mut self,
        _now: TimestampMs,
        _walltime_used: DurationMs,
    ) -> Option<StopCause> {
        None
    }

    /// Asks the job to exit. Called at most once, and never for an expired lease.
    fn terminate_job(&mut self, cause: StopCause);

    /// Suspends the job. With [`crate::SuspendMode::InMemory`] the call is repeated on every poll,
    /// because the job's owner can send SIGCONT.
    fn suspend_job(&mut self) -> Result<SuspendResult, Self::Error>;

    /// Loads a job that was suspended to disk, without running it. May block.
    fn restore_job(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    fn resume_processes(&mut self) -> Result<(), Self::Error>;

    /// Whether a periodic checkpoint is due.
    fn is_checkpoint_due(&self) -> bool {
        false
    }

    /// Returns false if the job cannot be checkpointed. Otherwise the driver later passes the result
    /// to [`crate::JobMonitor::record_checkpoint_result`].
    fn start_checkpoint(&mut self) -> bool {
        false
    }

    fn report_control_ack(&mut self, control_ack: &ControlAck);
}
