//! The dispatch protocol, which sends an attempt from its origin to an executor and its result
//! back.
//!
//! ```text
//! executor: allocate     --Claim-->        origin: fill the slot once, log the grant
//! executor: log, launch  <--Grant--
//! executor: log changes  --Status-->       origin: log
//! executor: remove       <--Acknowledge--
//! ```

use std::sync::Arc;

use hansa_model::codec::{Ignorable, Since};
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, AttemptResult, BlockedResources, ClaimId, ClassId,
    Digest, DurationMs, Epoch, ExitReason, JobSpec, LaunchId, LeaseToken, NodeName, Payload,
    Placement, Program, StartKind, Telemetry, UserName,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DispatchMessage {
    /// Offers one allocated slot, with the classes that fit it in priority order.
    Claim {
        claim: ClaimId,
        classes: Vec<ClassId>,
    },
    /// No job of the claimed classes is pending.
    RejectClaim(ClaimId),
    /// A grant is valid only while `claim` is open. The origin resends the grant until a status
    /// confirms receipt.
    Grant {
        claim: ClaimId,
        attempt: AttemptId,
        control: AttemptControl,
        job: GrantedJob,
    },
    /// The desired state of `attempt`. Resent at a long interval once the grant has been received,
    /// and sent in response to a superseded attempt.
    UpdateControl {
        attempt: AttemptId,
        control: AttemptControl,
    },
    /// An attempt's status, sent on each change and in response to each `Grant` or `UpdateControl`.
    /// A final status is resent until acknowledged.
    Status(Box<AttemptStatus>),
    Acknowledge(AttemptId, #[serde(with = "Ignorable::<2>")] ResultClassification),
    /// The actual result of an attempt that was ended as lost. It is resent until `LateResultAck`.
    LateResult(AttemptId, AttemptResult),
    LateResultAck(AttemptId),
    /// A retry has completed the failed stage-out of an ended attempt.
    StageOutCompleted(AttemptId),
    /// An agent's lease renewal request. The origin responds with `Lease`.
    Renew {
        attempt: AttemptId,
        node: NodeName,
        launch: LaunchId,
        token: LeaseToken,
    },
    Lease {
        attempt: AttemptId,
        node: NodeName,
        launch: LaunchId,
        token: LeaseToken,
    },
    /// From a restored origin: the executor must close its claims on that origin and report the
    /// origin's attempts in this range, or all of them.
    Recover(Epoch, #[serde(with = "Ignorable::<2>")] Option<AttemptRange>),
    /// The latest attempts in the requested range, including acknowledged ones that ended their
    /// jobs.
    Recovered {
        epoch: Epoch,
        statuses: Vec<AttemptStatus>,
        /// The range that remains to be requested.
        #[serde(with = "Since::<2>")]
        remaining_range: Option<AttemptRange>,
    },
}

/// The origin's classification of an attempt's result. A later classification may supersede it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResultClassification {
    #[default]
    None,
    /// The attempt ended its job. The executor keeps its status in case the origin is restored.
    Final,
    /// The job caused the launch failure, so the failure does not count against the node.
    JobAtFault,
    /// The launch failed, and the job has since started at another site.
    NodeAtFault,
}

/// Sort key of the attempts of one origin: epoch, then serial number.
pub type AttemptKey = (Epoch, u64);

/// An inclusive range of attempt keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptRange {
    pub first: AttemptKey,
    pub last: AttemptKey,
}

impl AttemptRange {
    pub fn from_attempt(attempt: &AttemptId) -> Self {
        Self { first: attempt.get_sort_key(), last: attempt.get_sort_key() }
    }

    pub fn contains(&self, attempt: &AttemptId) -> bool {
        (self.first..=self.last).contains(&attempt.get_sort_key())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantedJob {
    pub class_id: ClassId,
    pub spec: Arc<JobSpec>,
    pub payload: Arc<Payload>,
}

impl GrantedJob {
    /// Builds the placeholder that replaces a job in a repeated grant once the origin no longer
    /// shares its queue. An executor that has the attempt reports its status. Any other executor
    /// closes the claim and reports that the attempt never started, since no claim has this class.
    pub fn new_withdrawn() -> Self {
        let payload = Payload { program: Program::Command(Vec::new()), environment: [].into() };
        Self {
            class_id: ClassId(Digest::from_content(&[])),
            spec: Arc::default(),
            payload: payload.into(),
        }
    }
}

/// An executor's report on an attempt. The statuses of one attempt are ordered by
/// [`AttemptPhase::get_sequence_number`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptStatus {
    pub attempt: AttemptId,
    pub phase: AttemptPhase,
    /// `None` when the executor has no record of the attempt.
    pub placement: Option<AttemptPlacement>,
    /// Time elapsed since the attempt started.
    pub time_since_start: Option<DurationMs>,
    /// The control state that the executor has logged.
    pub control: AttemptControl,
    /// Total suspended time.
    pub suspended_time: DurationMs,
    /// Checkpoint failure count and last error, as in [`ControlAck`](hansa_model::ControlAck).
    pub checkpoint_failures: (u32, String),
    pub telemetry: AttemptTelemetry,
    /// The resources that the attempt blocks, if they exceed its request.
    #[serde(with = "Ignorable::<2>")]
    pub blocked: Option<BlockedResources>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptPlacement {
    pub placement: Placement,
    pub account: UserName,
    pub start_kind: StartKind,
}

/// Live data on an attempt, which neither site logs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct AttemptTelemetry {
    pub telemetry: Telemetry,
    /// Whether the first node's agent has received the launch.
    pub is_received_by_agent: bool,
    /// How long one of the attempt's nodes has been unreachable.
    pub unreachable_for: Option<DurationMs>,
}

impl AttemptStatus {
    /// Builds the final status of an attempt of which the executor has no record.
    pub fn from_unknown_attempt(attempt: AttemptId, exit_reason: ExitReason) -> Self {
        Self {
            attempt,
            phase: AttemptPhase::Ended(exit_reason.into()),
            placement: None,
            time_since_start: None,
            control: AttemptControl::default(),
            suspended_time: DurationMs::ZERO,
            checkpoint_failures: Default::default(),
            telemetry: AttemptTelemetry::default(),
            blocked: None,
        }
    }
}

impl From<AttemptStatus> for DispatchMessage {
    fn from(status: AttemptStatus) -> Self {
        Self::Status(Box::new(status))
    }
}
