use std::convert::Infallible;

use super::KillReason::{GraceExpired, Immediate, LeaseExpired};
use super::MonitorAction::{Kill, WaitUntil};
use super::*;

const HOST_CONFIG: MonitorConfig = MonitorConfig {
    walltime: DurationMs(1000),
    walltime_margin: None,
    grace_period: DurationMs(100),
    suspend_mode: SuspendMode::InMemory,
    handles_checkpoints: true,
    is_first_node: true,
};
const VM_CONFIG: MonitorConfig = MonitorConfig {
    walltime_margin: Some(DurationMs(100)),
    suspend_mode: SuspendMode::ToDisk,
    handles_checkpoints: false,
    ..HOST_CONFIG
};

#[derive(Default)]
struct MockRuntime {
    calls: Vec<&'static str>,
    reports: Vec<ControlAck>,
    next_suspend_result: Option<SuspendResult>,
    is_checkpoint_due: bool,
}

impl JobRuntime for MockRuntime {
    type Error = Infallible;

    fn terminate_job(&mut self, _: StopCause) {
        self.calls.push("terminate");
    }

    fn suspend_job(&mut self) -> Result<SuspendResult, Infallible> {
        self.calls.push("suspend");
        Ok(self.next_suspend_result.take().unwrap_or(SuspendResult::Suspended))
    }

    fn restore_job(&mut self) -> Result<(), Infallible> {
        self.calls.push("restore");
        Ok(())
    }

    fn resume_processes(&mut self) -> Result<(), Infallible> {
        self.calls.push("resume");
        Ok(())
    }

    fn is_checkpoint_due(&self) -> bool {
        self.is_checkpoint_due
    }

    fn start_checkpoint(&mut self) -> bool {
        self.calls.push("checkpoint");
        true
    }

    fn report_control_ack(&mut self, control_ack: &ControlAck) {
        self.reports.push(control_ack.clone());
    }
}

struct MonitorFixture {
    monitor: JobMonitor,
    runtime: MockRuntime,
    attempt_control: AttemptControl,
    lease_expiry: Option<TimestampMs>,
}

impl MonitorFixture {
    fn new(config: MonitorConfig) -> Self {
        let monitor = JobMonitor::new(config, TimestampMs(0));
        Self {
            monitor,
            runtime: MockRuntime::default(),
            attempt_control: AttemptControl::default(),
            lease_expiry: None,
        }
    }

    fn poll_monitor(&mut self, milliseconds: i64) -> MonitorAction {
        let control = LaunchControl {
            attempt_control: self.attempt_control.clone(),
            lease_expiry: self.lease_expiry,
        };
        let input = MonitorInput { control, ..MonitorInput::default() };
        let Ok(action) = self.monitor.poll(TimestampMs(milliseconds), &input, &mut self.runtime);
        action
    }

    fn suspend_job_at(mut self, milliseconds: i64) -> Self {
        self.attempt_control.suspend_sequence = 1;
        let _ = self.poll_monitor(milliseconds);
        self
    }

    fn get_reported_suspend_sequences(&self) -> Vec<u32> {
        self.runtime.reports.iter().map(|control_ack| control_ack.suspend_sequence).collect()
    }
}

#[test]
fn expired_lease_kills_without_grace_period() {
    for config in [HOST_CONFIG, VM_CONFIG] {
        let mut job = MonitorFixture::new(config);
        job.lease_expiry = Some(TimestampMs(300));
        assert_eq!(job.poll_monitor(0), WaitUntil(TimestampMs(300)));
        job.lease_expiry = Some(TimestampMs(500));
        assert_eq!(job.poll_monitor(300), WaitUntil(TimestampMs(500)));
        assert_eq!(job.poll_monitor(500), Kill(LeaseExpired));
        assert!(job.runtime.calls.is_empty());
        assert_eq!(
            job.monitor.resolve_exit_reason(None),
            JobMonitor::get_lease_expiry_exit_reason()
        );
    }
}

#[test]
fn expired_lease_kills_suspended_job_without_resuming_it() {
    for config in [HOST_CONFIG, VM_CONFIG] {
        let mut job = MonitorFixture::new(config).suspend_job_at(10);
        job.lease_expiry = Some(TimestampMs(5000));
        assert_eq!(job.poll_monitor(20), WaitUntil(TimestampMs(5000)));
        assert_eq!(job.poll_monitor(5000), Kill(LeaseExpired));
        assert!(!job.runtime.calls.contains(&"resume"));
    }
}

#[test]
fn lease_shortens_grace_period() {
    let mut job = MonitorFixture::new(HOST_CONFIG);
    (job.lease_expiry, job.attempt_control.stop) = (Some(TimestampMs(50)), true);
    assert_eq!(job.poll_monitor(10), WaitUntil(TimestampMs(50)));
    assert_eq!(job.poll_monitor(50), Kill(LeaseExpired));
    assert_eq!(
        job.monitor.resolve_exit_reason(Some(ExitReason::Exited(0))),
        ExitReason::Signalled(SIGTERM)
    );
}

#[test]
fn lease_that_expires_during_restore_prevents_resume() {
    let mut job = MonitorFixture::new(VM_CONFIG).suspend_job_at(10);
    (job.lease_expiry, job.attempt_control.suspend_sequence) = (Some(TimestampMs(500)), 2);
    assert_eq!(job.poll_monitor(400), WaitUntil(TimestampMs(400)));
    assert_eq!(job.poll_monitor(600), Kill(LeaseExpired));
    assert_eq!(job.runtime.calls, ["suspend", "restore"]);
}

#[test]
fn extended_walltime_terminates_once_and_then_kills() {
    let mut job = MonitorFixture::new(HOST_CONFIG);
    assert_eq!(job.poll_monitor(0), WaitUntil(TimestampMs(1000)));
    job.attempt_control.extension = DurationMs(500);
    assert_eq!(job.poll_monitor(1000), WaitUntil(TimestampMs(1500)));
    assert_eq!(job.poll_monitor(1500), WaitUntil(TimestampMs(1600)));
    assert_eq!(job.poll_monitor(1600), Kill(GraceExpired));
    assert_eq!(job.runtime.calls, ["terminate"]);
    assert_eq!(
        job.monitor.resolve_exit_reason(None),
        ExitReason::OverLimit(ExceededLimit::Walltime)
    );
}

#[test]
fn grace_period_does_not_extend_past_walltime_margin() {
    let mut job = MonitorFixture::new(VM_CONFIG);
    assert_eq!(job.poll_monitor(1000), WaitUntil(TimestampMs(1100)));
    job.attempt_control.stop = true;
    assert_eq!(job.poll_monitor(1050), WaitUntil(TimestampMs(1100)));
    assert_eq!(job.poll_monitor(1100), Kill(GraceExpired));
    assert_eq!(MonitorFixture::new(VM_CONFIG).poll_monitor(1100), Kill(GraceExpired));
}

#[test]
fn walltime_excludes_suspended_time() {
    let mut job = MonitorFixture::new(HOST_CONFIG).suspend_job_at(400);
    assert_eq!(job.poll_monitor(9000), WaitUntil(TimestampMs::NEVER));
    job.attempt_control.suspend_sequence = 2;
    assert_eq!(job.poll_monitor(10_000), WaitUntil(TimestampMs(10_600)));
    assert_eq!(job.monitor.get_walltime_used(TimestampMs(10_100)), DurationMs(500));
    assert_eq!(job.runtime.calls, ["suspend", "suspend", "resume"]);
    assert_eq!(job.get_reported_suspend_sequences(), [1, 2]);
}

#[test]
fn stop_resumes_job_in_memory_and_kills_job_on_disk() {
    let mut job = MonitorFixture::new(HOST_CONFIG).suspend_job_at(10);
    job.attempt_control.stop = true;
    assert_eq!(job.poll_monitor(20), WaitUntil(TimestampMs(120)));
    assert_eq!(job.runtime.calls, ["suspend", "resume", "terminate"]);

    let mut job = MonitorFixture::new(VM_CONFIG).suspend_job_at(10);
    job.attempt_control.stop = true;
    assert_eq!(job.poll_monitor(20), Kill(Immediate));
    assert_eq!(job.runtime.calls, ["suspend"]);
}

#[test]
fn restored_job_is_not_acknowledged_as_suspended() {
    let mut job = MonitorFixture::new(VM_CONFIG).suspend_job_at(10);
    job.attempt_control.suspend_sequence = 2;
    assert_eq!(job.poll_monitor(20), WaitUntil(TimestampMs(20)));
    job.attempt_control.suspend_sequence = 3;
    assert_eq!(job.poll_monitor(30), WaitUntil(TimestampMs(30)));
    assert_eq!(job.get_reported_suspend_sequences(), [1]);
    assert_eq!(job.poll_monitor(30), WaitUntil(TimestampMs::NEVER));
    assert_eq!(job.runtime.calls, ["suspend", "restore", "resume", "suspend"]);
    assert_eq!(job.get_reported_suspend_sequences(), [1, 3]);
}

#[test]
fn failed_suspension_is_reported_and_retried() {
    let mut job =
        MonitorFixture::new(MonitorConfig { walltime: DurationMs::from_secs(100), ..VM_CONFIG });
    job.runtime.next_suspend_result =
        Some(SuspendResult::Failed { message: "disk full".into(), resumed_at: TimestampMs(60) });
    job = job.suspend_job_at(10);
    assert_eq!(job.runtime.reports[0].checkpoint_failures, (1, "disk full".into()));
    assert_eq!(job.monitor.get_walltime_used(TimestampMs(60)), DurationMs(10));
    assert_eq!(job.poll_monitor(70), WaitUntil(TimestampMs(60) + SUSPEND_RETRY_DELAY));
    assert_eq!(job.poll_monitor(30_060), WaitUntil(TimestampMs::NEVER));
    assert_eq!(job.get_reported_suspend_sequences(), [0, 1]);
}

#[test]
fn unsupported_suspension_is_not_acknowledged() {
    let config = MonitorConfig { suspend_mode: SuspendMode::Unsupported, ..VM_CONFIG };
    let job = MonitorFixture::new(config).suspend_job_at(10);
    assert!(job.runtime.calls.is_empty() && job.runtime.reports.is_empty());
}

#[test]
fn only_executor_checkpoint_resumes_suspended_job() {
    let mut job = MonitorFixture::new(HOST_CONFIG).suspend_job_at(10);
    job.attempt_control.checkpoint_count = 1;
    assert_eq!(job.poll_monitor(20), WaitUntil(TimestampMs::NEVER));
    job.attempt_control.preempt_checkpoint_count = 1;
    let _ = job.poll_monitor(30);
    assert_eq!(job.runtime.calls, ["suspend", "suspend", "resume", "checkpoint"]);
    job.monitor.record_checkpoint_result(&job.attempt_control, Ok::<(), Infallible>(()));
    assert_eq!(job.poll_monitor(40), Kill(Immediate));
    assert_eq!(job.monitor.resolve_exit_reason(None), ExitReason::Checkpointed);
}

#[test]
fn consecutive_periodic_checkpoint_failures_are_reported_once() {
    let mut job = MonitorFixture::new(HOST_CONFIG);
    job.runtime.is_checkpoint_due = true;
    for milliseconds in 0..3 {
        let _ = job.poll_monitor(milliseconds);
        job.monitor.record_checkpoint_result(&job.attempt_control, Err("disk full"));
    }
    assert_eq!(job.runtime.calls, ["checkpoint"; 3]);
    assert_eq!(job.runtime.reports.len(), 1);
}

#[test]
fn kill_request_skips_grace_period() {
    let mut job = MonitorFixture::new(HOST_CONFIG);
    let input = MonitorInput { is_kill_requested: true, ..MonitorInput::default() };
    assert_eq!(job.monitor.poll(TimestampMs(10), &input, &mut job.runtime), Ok(Kill(Immediate)));
}
