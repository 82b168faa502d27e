//! The state of one launch, from acceptance to its final report.

use std::sync::Arc;

use hansa_api::{AgentToServerMessage, Launch, LaunchStatus};
use hansa_model::policy::ExecutionConfig;
use hansa_model::policy::OccupancyPhase;
use hansa_model::{
    AttemptControl, AttemptPhase, AttemptResult, ClockReading, ControlAck, DurationMs,
    EquivalenceClass, ExitReason, FailureSource, Invariant, LaunchId, LeaseToken, Payload,
    TimestampMs,
};

use crate::{AgentOutput, Effects, JournalRecord, LaunchControl, StartRequest};

/// Interval for resending a final report or an unanswered lease request.
const RETRY_INTERVAL: DurationMs = DurationMs(1000);

/// The agent state that a launch needs to process an event.
pub(crate) struct LaunchContext<'a> {
    pub clock: ClockReading,
    pub boot_id: u64,
    pub execution: &'a ExecutionConfig,
    pub effects: &'a mut Effects,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StageInState {
    Pending,
    InProgress,
    Done,
}

#[derive(Debug)]
pub(crate) struct LaunchState {
    pub launch: Launch,
    pub phase: AttemptPhase,
    pub control: LaunchControl,
    /// The control acknowledgement. It is not journaled, because the supervisor retains it.
    pub control_ack: ControlAck,
    /// The boot id at the time the launch was sent to a supervisor.
    pub start_intent: Option<u64>,
    /// The job's payload, dropped when the launch starts or exits.
    pub payload: Option<Arc<Payload>>,
    accepted_at: TimestampMs,
    accepted_boot_id: u64,
    /// Deadline for the first lease, on the monotonic clock.
    first_lease_deadline: Option<TimestampMs>,
    stage_in: StageInState,
    /// When to renew the lease or resend the final report.
    resend_at: Option<TimestampMs>,
    /// When the grace period of a cancelled stage-out expires.
    stage_out_deadline: Option<TimestampMs>,
}

impl LaunchState {
    pub fn new(
        launch: Launch,
        payload: Option<Arc<Payload>>,
        accepted_at: TimestampMs,
        boot_id: u64,
    ) -> Self {
        let (spec, needs_file_transfer) =
            (&launch.assignment.spec, launch.assignment.needs_file_transfer);
        let has_inputs =
            !spec.files.stage_in.is_empty() || (needs_file_transfer && spec.checkpoint.is_some());
        let stages_in = launch.is_first_node && has_inputs;
        Self {
            launch,
            phase: AttemptPhase::Preparing,
            control: LaunchControl::default(),
            control_ack: ControlAck::default(),
            start_intent: None,
            payload,
            accepted_at,
            accepted_boot_id: boot_id,
            first_lease_deadline: None,
            stage_in: if stages_in { StageInState::Pending } else { StageInState::Done },
            resend_at: None,
            stage_out_deadline: None,
        }
    }

    fn get_launch_id(&self) -> LaunchId {
        self.launch.id
    }

    fn get_lease_duration(&self) -> Option<DurationMs> {
        self.launch.assignment.spec.rerun_after
    }

    fn is_waiting(&self) -> bool {
        self.start_intent.is_none() && self.phase == AttemptPhase::Preparing
    }

    /// Whether the launch was sent to a supervisor and has no result yet.
    pub fn is_supervised(&self) -> bool {
        self.start_intent.is_some() && self.phase.get_result().is_none()
    }

    pub fn build_status(&self) -> LaunchStatus {
        LaunchStatus {
            phase: self.phase.clone(),
            control: self.control.attempt_control.clone(),
            control_ack: self.control_ack.clone(),
        }
    }

    pub fn build_accepted_record(&self) -> JournalRecord {
        let must_wait = self.get_lease_duration().is_some() || self.stage_in != StageInState::Done;
        let payload = self.payload.clone().filter(|_| must_wait);
        JournalRecord::Accepted {
            launch: self.launch.clone(),
            payload,
            accepted_at: self.accepted_at,
            boot_id: self.accepted_boot_id,
        }
    }

    /// Returns the journal records that reconstruct this launch.
    pub fn build_records(&self) -> impl Iterator<Item = JournalRecord> {
        let launch = self.get_launch_id();
        let start_intent =
            self.start_intent.map(|boot_id| JournalRecord::StartIntent { launch, boot_id });
        let phase_record = self
            .phase
            .get_result()
            .map(|_| JournalRecord::PhaseChanged(launch, self.phase.clone()));
        let control_record =
            JournalRecord::ControlUpdated(launch, self.control.attempt_control.clone());
        [self.build_accepted_record(), control_record]
            .into_iter()
            .chain(start_intent)
            .chain(phase_record)
    }

    pub fn apply_control(&mut self, attempt_control: &AttemptControl, context: &mut LaunchContext) {
        if !self.control.attempt_control.is_superset_of(attempt_control) {
            self.control.attempt_control.merge_control(attempt_control);
            context.effects.records.push(JournalRecord::ControlUpdated(
                self.get_launch_id(),
                self.control.attempt_control.clone(),
            ));
            self.send_control_to_supervisor(context);
        }
    }

    pub fn handle_lease_grant(&mut self, token: LeaseToken, context: &mut LaunchContext) {
        let Some(lease) = self.get_lease_duration().filter(|_| token.boot_id == context.boot_id)
        else {
            return;
        };
        let lease_start =
            if Invariant::Lease.is_enforced() { token.sent_at } else { context.clock.monotonic };
        self.control.lease_expiry = self.control.lease_expiry.max(Some(lease_start + lease));
        if !self.phase.is_ended() {
            self.resend_at = self.resend_at.max(Some(token.sent_at + DurationMs(lease.0 / 3)));
        }
        self.send_control_to_supervisor(context);
    }

    pub fn send_control_to_supervisor(&self, context: &mut LaunchContext) {
        if self.is_supervised() {
            context
                .effects
                .outputs
                .push(AgentOutput::Control(self.get_launch_id(), self.control.clone()));
        }
    }

    pub fn handle_stage_in_result(
        &mut self,
        result: Result<(), ExitReason>,
        context: &mut LaunchContext,
    ) {
        match result {
            Ok(()) => self.stage_in = StageInState::Done,
            Err(exit_reason) if self.is_waiting() => self.handle_exit(exit_reason.into(), context),
            Err(_) => {}
        }
    }

    pub fn mark_started(&mut self) {
        if self.is_supervised() {
            self.phase = AttemptPhase::Running;
        }
    }

    /// Builds the [`AgentOutput::Finish`]. The origin decides whether to accept the stage-out; the node
    /// skips it only when the job will be rerun and the origin would reject it.
    pub fn build_finish_output(&self, result: &AttemptResult) -> AgentOutput {
        let will_rerun = match result.exit_reason {
            ExitReason::Signalled(_) => self.control.attempt_control.will_rerun,
            ExitReason::Lost(_) => self.launch.assignment.spec.rerunnable,
            _ => false,
        };
        let (launch, result) = (self.launch.clone(), result.clone());
        AgentOutput::Finish { launch, result, stages_out: !will_rerun }
    }

    /// Records that the launch has no processes left and will start none.
    pub fn handle_exit(&mut self, result: AttemptResult, context: &mut LaunchContext) {
        if self.phase.get_result().is_some() {
            return;
        }
        let assignment = &self.launch.assignment;
        let files = &assignment.spec.files;
        let has_files = assignment.has_sandbox()
            || files.has_staging()
            || files.remove_stdout
            || files.remove_stderr;
        let may_have_written_files =
            self.start_intent.is_some() || self.stage_in != StageInState::Pending;
        if self.launch.is_first_node && has_files && may_have_written_files {
            context.effects.outputs.push(self.build_finish_output(&result));
            context.effects.needs_sync = true;
            self.set_phase(AttemptPhase::Exiting(result), context);
        } else {
            // After a start intent, a plain exit need not force a sync: if power fails before the
            // next one, the launch is reported as lost, as it would have been just before the exit.
            context.effects.needs_sync |=
                self.start_intent.is_none() || result.exit_reason.is_not_started();
            self.set_phase(AttemptPhase::Ended(result), context);
        }
    }

    pub fn handle_finished(&mut self, result: AttemptResult, context: &mut LaunchContext) {
        if matches!(self.phase, AttemptPhase::Exiting(_)) {
            context.effects.needs_sync = true;
            self.set_phase(AttemptPhase::Ended(result), context);
        }
    }

    fn set_phase(&mut self, phase: AttemptPhase, context: &mut LaunchContext) {
        assert!(
            phase.get_sequence_number() > self.phase.get_sequence_number(),
            "{:?} phase regresses from {:?} to {phase:?}",
            self.get_launch_id(),
            self.phase
        );
        context
            .effects
            .records
            .push(JournalRecord::PhaseChanged(self.get_launch_id(), phase.clone()));
        if phase.is_ended() {
            self.resend_at = Some(context.clock.monotonic + RETRY_INTERVAL);
        }
        self.payload = None;
        self.phase = phase;
    }

    /// Performs all due actions and returns the latest time for the next `run_due_actions` call.
    pub fn run_due_actions(&mut self, context: &mut LaunchContext) -> Option<TimestampMs> {
        if self.is_waiting() {
            match self.find_abort_reason(context) {
                Some(exit_reason) => self.handle_exit(exit_reason.into(), context),
                None => self.start_if_ready(context),
            }
        }
        let now = context.clock.monotonic;
        if self.resend_at.is_none_or(|resend_at| resend_at <= now) {
            self.resend_at = self.send_report_or_lease_request(context).map(|delay| now + delay);
        }
        let is_staging_in = self.is_waiting() && self.stage_in == StageInState::InProgress;
        let stage_in_deadline =
            is_staging_in.then(|| now + self.get_remaining_stage_in_time(context));
        let cancellation_deadline = self.cancel_stage_out_if_due(context);
        self.resend_at.into_iter().chain(stage_in_deadline).chain(cancellation_deadline).min()
    }

    /// Returns the cancellation deadline if it is still in the future.
    fn cancel_stage_out_if_due(&mut self, context: &mut LaunchContext) -> Option<TimestampMs> {
        if !matches!(self.phase, AttemptPhase::Exiting(_))
            || !self.control.attempt_control.is_stage_out_cancelled()
        {
            return None;
        }
        let now = context.clock.monotonic;
        let deadline = *self.stage_out_deadline.get_or_insert(now + context.execution.kill_grace);
        if deadline <= now {
            context.effects.outputs.push(AgentOutput::CancelStageOut(self.get_launch_id()));
        }
        Some(deadline).filter(|deadline| *deadline > now)
    }

    fn get_remaining_stage_in_time(&self, context: &LaunchContext) -> DurationMs {
        (self.accepted_at + context.execution.stage_in_timeout).duration_since(context.clock.wall)
    }

    /// Returns the reason why a waiting launch must never start, if any.
    fn find_abort_reason(&self, context: &LaunchContext) -> Option<ExitReason> {
        let not_started = |cause: &str| Some(ExitReason::NotStarted(cause.into()));
        let execution = context.execution;
        let walltime =
            self.launch.assignment.spec.request.walltime + self.control.attempt_control.extension;
        let EquivalenceClass { request, has_stage_in, .. } = &*self.launch.assignment.class;
        // Stage-in completes or times out within the allocation, and the `launch.deadline` check is
        // then repeated.
        let next_phase = if self.launch.is_first_node {
            OccupancyPhase::FirstNodeSetup
        } else {
            OccupancyPhase::OtherNodeSetup
        };
        let max_duration =
            walltime + execution.get_max_overhead(request, *has_stage_in, next_phase..);
        if self.control.attempt_control.stop {
            not_started("the job was stopped before it started")
        } else if self.accepted_boot_id != context.boot_id {
            // The reboot may have been a fencing, in which case the job is rerun elsewhere.
            not_started("the node rebooted before the job started")
        } else if self
            .first_lease_deadline
            .is_some_and(|deadline| deadline <= context.clock.monotonic)
        {
            // Without `first_lease_deadline`, a partitioned site's nodes would stay allocated to
            // remote jobs that cannot start.
            not_started("the job's origin did not respond within the lease duration")
        } else if self.launch.is_first_node && self.payload.is_none() {
            not_started("the node does not have the job's script")
        } else if self
            .launch
            .deadline
            .is_some_and(|deadline| context.clock.wall + max_duration > deadline)
        {
            not_started("the job would not finish before the node's maintenance window")
        } else if self.stage_in != StageInState::Done
            && self.get_remaining_stage_in_time(context) == DurationMs::ZERO
        {
            let cause = format!("stage-in took more than {}", execution.stage_in_timeout);
            Some(ExitReason::LaunchFailed { cause, failure_source: FailureSource::StageIn })
        } else {
            None
        }
    }

    fn start_if_ready(&mut self, context: &mut LaunchContext) {
        if self.stage_in == StageInState::Pending {
            self.stage_in = StageInState::InProgress;
            context.effects.outputs.push(AgentOutput::StageIn(self.launch.clone()));
        }
        let has_lease = self.get_lease_duration().is_none()
            || self.control.lease_expiry > Some(context.clock.monotonic);
        if self.stage_in == StageInState::Done && has_lease {
            let previous_intent = self.start_intent.replace(context.boot_id);
            assert_eq!(previous_intent, None, "{:?} is started twice", self.get_launch_id());
            context.effects.records.push(JournalRecord::StartIntent {
                launch: self.get_launch_id(),
                boot_id: context.boot_id,
            });
            context.effects.needs_sync |= Invariant::StartIntent.is_enforced();
            context.effects.outputs.push(AgentOutput::Start(StartRequest {
                launch: self.launch.clone(),
                payload: self.payload.take(),
                control: self.control.clone(),
            }));
        } else if let Some(lease) =
            self.get_lease_duration().filter(|_| self.stage_in == StageInState::Done)
        {
            self.first_lease_deadline.get_or_insert(context.clock.monotonic + lease);
        }
    }

    /// Resends the final report or requests a lease. Returns the delay until the next send.
    fn send_report_or_lease_request(&self, context: &mut LaunchContext) -> Option<DurationMs> {
        let launch = self.get_launch_id();
        let (message, delay) = if self.phase.is_ended() {
            // The server has not acknowledged the exit within `RETRY_INTERVAL`, so fsync the
            // journal to keep the exit status through a power loss.
            context.effects.needs_sync = true;
            (
                AgentToServerMessage::LaunchStatus { launch, status: self.build_status() },
                RETRY_INTERVAL,
            )
        } else {
            let renewal_interval = DurationMs(self.get_lease_duration()?.0 / 3);
            let token = LeaseToken { boot_id: context.boot_id, sent_at: context.clock.monotonic };
            (AgentToServerMessage::Renew { launch, token }, renewal_interval.min(RETRY_INTERVAL))
        };
        context.effects.outputs.push(AgentOutput::Send(message));
        Some(delay)
    }
}
