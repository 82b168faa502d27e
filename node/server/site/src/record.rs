//! The Raft commands that a site logs. Its state changes only by applying them in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use hansa_api::{Assignment, AuditEntry, JoinRole, Launch, PeerInfo, TokenView};
use hansa_model::codec::NewVariant;
use hansa_model::policy::PolicySource;
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, AttemptResult, BlockedResources, ClaimId, ControlAck,
    Digest, DurationMs, Epoch, EquivalenceClass, GroupName, Hardware, Holds, JobIdKind, JobNumber,
    JobSpec, JobStatus, LaunchId, MaintenanceWindow, NodeName, NodeScope, Payload, QueueSet,
    ReservationNumber, SiteName, TimestampMs, UserId, UserName, Version,
};
use hansa_protocol::{AttemptPlacement, RemoteDependency};
use hansa_scheduler::UsageCharge;
use serde::{Deserialize, Serialize};

use crate::state::{
    AccountLeaseCommand, CaCommand, Eviction, PendingDependency, Reservation, TaskKey,
};
use crate::{AccountingRecord, VerifierLogEntry};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogRecord {
    /// The leader's wall-clock time.
    pub(crate) timestamp: TimestampMs,
    pub(crate) command: Command,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    Site(SiteCommand),
    /// An origin command on the job with this number.
    Job(JobNumber, JobCommand),
    /// An origin command on the current attempt of one job or task.
    Attempt(TaskKey, AttemptCommand),
    /// An executor command on a run.
    Run(AttemptId, RunCommand),
    Node(NodeName, NodeCommand),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum SiteCommand {
    /// A replica has become leader.
    NewLeader,
    Policy(PolicySource),
    /// Stores a payload. This command immediately precedes the first job or run that references the
    /// payload.
    Payload(Digest, Arc<Payload>),
    Invite {
        secret: Digest,
        join_role: JoinRole,
        expires: TimestampMs,
    },
    /// Removes a join token that was used or revoked.
    Redeem(Digest),
    Peer {
        peer: PeerInfo,
        trust_endorsed: bool,
        endorsed_by: Option<SiteName>,
    },
    /// Removes a peer. If `banned` is set, an endorsement cannot add it again.
    RemovePeer {
        site: SiteName,
        banned: bool,
    },
    /// The named executor has reported since the restore, or has been declared lost.
    RecoveryReported(SiteName),
    Token(Digest, TokenView),
    Revoke(Digest),
    Reserve {
        key: u128,
        reservation: Box<Reservation>,
    },
    DeleteReservation(ReservationNumber),
    Charge(UsageCharge),
    /// Charges `cpu_time` to the extension quota of `user`. Charges before `expire_before` are
    /// dropped.
    Extension {
        user: UserName,
        cpu_time: DurationMs,
        expire_before: TimestampMs,
    },
    /// Replaces a history row after a late result of a lost job or a late stage-out.
    UpdateHistory(Box<JobStatus>, Option<Box<AccountingRecord>>),
    Audit(AuditEntry),
    VerifierLog(VerifierLogEntry),
    PeerEpoch(SiteName, Epoch),
    /// Raises the site's format version to `Version`, which every replica supports, from this log
    /// entry on.
    RaiseVersion(#[serde(with = "NewVariant::<2>")] Version),
    /// Replaces the queues that this site has agreed to share with the named peer.
    PeerQueues(SiteName, #[serde(with = "NewVariant::<2>")] QueueSet),
    /// A command on the lease of the named pool account.
    AccountLease(#[serde(with = "NewVariant::<2>")] UserName, AccountLeaseCommand),
    /// Like `Extension`, for the owner of a remote job that runs at this site.
    RemoteExtension {
        #[serde(with = "NewVariant::<2>")]
        owner: UserId,
        cpu_time: DurationMs,
        expire_before: TimestampMs,
    },
    /// Replaces the groups of a local user. The list is empty if the user has only one group.
    UserGroups(#[serde(with = "NewVariant::<2>")] UserName, Vec<GroupName>),
    Ca(#[serde(with = "NewVariant::<2>")] CaCommand),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum JobCommand {
    Submit {
        key: Option<u128>,
        spec: Arc<JobSpec>,
        class: Arc<EquivalenceClass>,
        payload: Digest,
        hold: bool,
    },
    Alter {
        spec: Arc<JobSpec>,
        class: Arc<EquivalenceClass>,
    },
    /// Replaces the job's pending dependencies.
    SetDependencies {
        pending_dependencies: Vec<PendingDependency>,
        awaited_count: u32,
    },
    /// Removes the listed dependencies, which are satisfied.
    SatisfyDependencies(Vec<PendingDependency>),
    /// Adds the job to a `runone` group, identified by its first job number.
    JoinRunOneGroup(JobNumber),
    Holds(Holds),
    /// Clears the error state.
    Retry,
    /// Finishes pending tasks and stops granted attempts.
    Delete {
        id_kind: JobIdKind,
        reason: String,
    },
    /// Appends an event to the job's history.
    AddEvent(String),
    /// Creates an attempt. Also adopts an attempt that is missing from a restored backup.
    Grant {
        attempt: AttemptId,
        executor: SiteName,
        claim: Option<ClaimId>,
    },
    /// Makes delayed tasks grantable once their retry time has passed.
    ResumeTasks(#[serde(with = "NewVariant::<2>")] ()),
    /// A late result shows that a task counted as failed has succeeded.
    TaskSucceeded(#[serde(with = "NewVariant::<2>")] ()),
    /// Removes and then adds dependencies on jobs of other sites.
    UpdateRemoteDependencies {
        #[serde(with = "NewVariant::<2>")]
        added: BTreeSet<RemoteDependency>,
        removed: BTreeSet<RemoteDependency>,
    },
    /// Marks a dependency on a job of another site as one whose target cannot be identified.
    InvalidateRemoteDependency {
        #[serde(with = "NewVariant::<2>")]
        dependency: RemoteDependency,
        cause: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum AttemptCommand {
    Placed(AttemptPlacement),
    Advance {
        phase: AttemptPhase,
        started: Option<TimestampMs>,
    },
    Signal(u8),
    Rerun,
    Checkpoint,
    /// The executor has suspended or resumed the attempt.
    UpdateSuspension {
        count: u32,
        total: DurationMs,
    },
    /// A checkpoint has failed: the failure count, and the cause of the last failure.
    CheckpointFailed(u32, String),
    Extend(DurationMs),
    /// Ends the attempt. `is_confirmed` is true if the executor reported the end, false after an
    /// operator's declaration or a lease expiry.
    Finish {
        result: AttemptResult,
        disposition: Disposition,
        is_confirmed: bool,
    },
    /// Records the resources that the executor reports as blocked, for accounting.
    SetBlocked(#[serde(with = "NewVariant::<2>")] BlockedResources),
}

/// The origin's action on a job or task whose attempt has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Disposition {
    Finish,
    Requeue,
    /// Requeues the job after the given delay.
    Delay(DurationMs),
    /// Requeues the job in the error state.
    Fail(String),
    /// Requeue with a system hold: after a restore it is unknown whether the job ran.
    HoldAfterRestore,
    /// `DelayTask` and `FailTask` are like `Delay` and `Fail`, but apply to one task instead of its
    /// whole array.
    DelayTask(#[serde(with = "NewVariant::<2>")] DurationMs),
    FailTask(#[serde(with = "NewVariant::<2>")] String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum RunCommand {
    Launch(Arc<Assignment>),
    /// Adopts a launch that an agent reports and the restored backup lacks.
    Adopt {
        node: NodeName,
        launch: Launch,
    },
    UpdateControl(AttemptControl),
    Evict(Eviction),
    AcknowledgeControl(NodeName, ControlAck),
    Report {
        node: NodeName,
        phase: AttemptPhase,
    },
    /// Removes the run, since the origin has acknowledged its final status.
    Remove,
    /// Writes the final status to history, immediately before `Remove`.
    StoreStatus(#[serde(with = "NewVariant::<2>")] ()),
    /// Records the resources that the run blocks, for accounting.
    SetBlocked(#[serde(with = "NewVariant::<2>")] BlockedResources),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum NodeCommand {
    Join {
        key: Digest,
    },
    Hardware(Hardware),
    Maintenance(Option<MaintenanceWindow>),
    MaintenanceQueue(bool),
    /// Drains the node with the given reason, or resumes the node if the reason is `None`.
    Drain(Option<String>),
    /// The agent has reported all of its launches since the restore, or the node is lost.
    RecoveryReported,
    /// Ends a launch without the agent's confirmation, which may arrive later. Includes the attempt
    /// if the launch ran the script, in which case a late result is recorded.
    OrphanLaunch(LaunchId, Option<AttemptId>),
    /// Removes an orphaned launch: the agent has confirmed its end, or never will.
    Reconcile(LaunchId),
    /// Removes the node, and the API tokens that were issued through it.
    Remove,
    Scope(#[serde(with = "NewVariant::<2>")] NodeScope),
    /// Records the digest of the secret with which the node joined.
    JoinToken(#[serde(with = "NewVariant::<2>")] Digest),
}
