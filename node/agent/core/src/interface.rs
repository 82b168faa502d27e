//! The inputs, outputs and journal records of the agent state machine.

use std::sync::Arc;

use hansa_api::{AccountLeaseId, AgentConfig, AgentToServerMessage, Launch, ServerToAgentMessage};
use hansa_model::{
    AttemptControl, AttemptPhase, AttemptResult, ControlAck, Epoch, ExitReason, LaunchId, Payload,
    RangeSet, Resources, TimestampMs, UserName,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub enum AgentInput {
    Server(ServerToAgentMessage),
    /// The supervisor's complete state. Sent first, and again after the supervisor is replaced. A
    /// started launch that is in neither list is no longer running.
    SupervisorState {
        /// Running launches, each with whether it has reached [`AgentInput::Started`].
        alive: Vec<(LaunchId, bool)>,
        exited: Vec<(LaunchId, AttemptResult)>,
    },
    /// An [`AgentOutput::StageIn`] has completed.
    StagedIn(LaunchId, Result<(), ExitReason>),
    /// The job has started and its walltime is being counted.
    Started(LaunchId),
    /// Control acknowledgement, sent on each change and repeated for each [`AgentOutput::Control`].
    ControlAcked(LaunchId, ControlAck),
    /// An [`AgentOutput::Start`] has completed: all processes have exited.
    Exited(LaunchId, AttemptResult),
    /// An [`AgentOutput::Finish`] has completed. The result includes the stage-out status.
    Finished(LaunchId, AttemptResult),
    /// The VM images and networks currently available on the node.
    VmResources(Resources),
    /// An [`AgentOutput::CleanAccount`] has completed, with its error if it failed.
    AccountCleaned(AccountLeaseId, Option<String>),
}

/// The effects produced by a batch of events.
#[derive(Debug, Default)]
pub struct Effects {
    /// Records to append to the journal.
    pub records: Vec<JournalRecord>,
    /// Whether the journal must be synced before `outputs` are executed.
    pub needs_sync: bool,
    pub outputs: Vec<AgentOutput>,
}

#[derive(Clone, Debug)]
pub enum AgentOutput {
    Send(AgentToServerMessage),
    /// Stage in the job's files. Repeated after an agent restart.
    StageIn(Launch),
    /// Start the job's process. Never repeated.
    Start(StartRequest),
    Control(LaunchId, LaunchControl),
    /// Abort any stage-in, stage out the job's files and clean up. Repeated after an agent restart.
    Finish {
        launch: Launch,
        result: AttemptResult,
        stages_out: bool,
    },
    /// Cancel an [`AgentOutput::Finish`] that is still copying, and retain the files.
    CancelStageOut(LaunchId),
    /// Look up the account and send [`AgentToServerMessage::Account`].
    CheckAccount(UserName),
    /// Remove the processes and files of the lease's pool account.
    CleanAccount(AccountLeaseId),
    /// The server has acknowledged the exit, so the supervisor may discard its exit record.
    DiscardExit(LaunchId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StartRequest {
    pub launch: Launch,
    /// The job's payload; `None` on all but the job's primary node.
    pub payload: Option<Arc<Payload>>,
    pub control: LaunchControl,
}

/// The desired state that the supervisor enforces. Merging is monotonic, so resending is
/// idempotent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchControl {
    pub attempt_control: AttemptControl,
    /// Lease expiry on the monotonic clock. By then the job must have been killed, and it is
    /// reported as lost.
    pub lease_expiry: Option<TimestampMs>,
}

impl LaunchControl {
    pub fn merge(&mut self, other: &Self) {
        self.attempt_control.merge_control(&other.attempt_control);
        self.lease_expiry = self.lease_expiry.max(other.lease_expiry);
    }
}

/// One entry of the journal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JournalRecord {
    Configured {
        epoch: Epoch,
        config: AgentConfig,
    },
    /// The serials of acknowledged launches, preserved by journal compaction.
    SeenLaunches {
        seen_serials: RangeSet,
    },
    Accepted {
        launch: Launch,
        /// The job's payload, stored only for a launch that cannot start immediately.
        payload: Option<Arc<Payload>>,
        /// The wall-clock time at which the launch was accepted.
        accepted_at: TimestampMs,
        boot_id: u64,
    },
    /// Written before the start: once this record exists, the launch may have run.
    StartIntent {
        launch: LaunchId,
        boot_id: u64,
    },
    ControlUpdated(LaunchId, AttemptControl),
    /// The launch entered the `Exiting` or `Ended` phase.
    PhaseChanged(LaunchId, AttemptPhase),
    ExitAcknowledged(LaunchId),
}
