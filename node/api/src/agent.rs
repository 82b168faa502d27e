//! Messages between a server and its agents. Any message may be lost, duplicated or delayed.
//!
//! The server resends [`ServerToAgentMessage::Configure`] until the agent registers,
//! [`ServerToAgentMessage::Launch`] until it receives a status, and
//! [`ServerToAgentMessage::UpdateControl`], at a longer interval, until the launch ends. The agent
//! responds to each, reports each change, and resends a final status until it receives
//! [`ServerToAgentMessage::AcknowledgeExit`].

use std::sync::Arc;

use hansa_model::codec::{Ignorable, NewVariant, Since};
use hansa_model::policy::ExecutionConfig;
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, ControlAck, Digest, Epoch, EquivalenceClass, Hardware,
    JobSpec, LaunchId, LeaseToken, Payload, Placement, Resources, SiteName, StartKind, Telemetry,
    TimestampMs, UserName,
};
use serde::{Deserialize, Serialize};

use crate::AccountLeaseId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ServerToAgentMessage {
    /// The agent persists a new `epoch` and then rejects launches of any other epoch. Also sent
    /// when `config` changes.
    Configure {
        epoch: Epoch,
        config: AgentConfig,
        /// The page of launches that `Register` must list. `None` requests all of them.
        #[serde(with = "Ignorable::<2>")]
        page: Option<RegisterPage>,
    },
    Launch {
        launch: Launch,
        payload: Option<Arc<Payload>>,
        control: AttemptControl,
    },
    UpdateControl {
        launch: LaunchId,
        control: AttemptControl,
    },
    /// The origin has granted the renewal request with `token`. The lease is measured from the
    /// token's send time.
    Lease {
        launch: LaunchId,
        token: LeaseToken,
    },
    /// The final status is durable, so the agent may discard the launch.
    AcknowledgeExit(LaunchId),
    /// Requests a check of whether a remote job could run as the named account. An origin uses it
    /// to find out whether a job's owner is locked or has expired.
    CheckAccount(#[serde(with = "NewVariant::<2>")] UserName),
    /// The lease has ended: the agent must remove the processes and files of its pool account.
    CleanAccount(#[serde(with = "NewVariant::<2>")] AccountLeaseId),
}

/// One page of an agent's launches, in id order and limited to fit in one message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegisterPage {
    /// The last launch of the previous page.
    pub after: Option<LaunchId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentConfig {
    pub execution: Arc<ExecutionConfig>,
    /// The one account of a single-user site, which may be root or a system account.
    pub single_user: Option<UserName>,
    /// The site's name, which jobs receive as `HANSA_SITE`.
    #[serde(with = "Ignorable::<2>")]
    pub site: Option<SiteName>,
}

/// The part of an attempt that runs on one node. The agent stores it, so that a restored site can
/// recover it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub id: LaunchId,
    pub assignment: Arc<Assignment>,
    /// Whether this node runs the script. The first node is launched after the other nodes report
    /// `Running`. The other nodes receive no payload: they create the job's cgroup and directories,
    /// and wait to be stopped.
    pub is_first_node: bool,
    /// The node's maintenance deadline. A launch that could not finish by then is not started.
    pub deadline: Option<TimestampMs>,
}

/// The executor's decisions for an attempt: its account, placement and file handling.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub attempt: AttemptId,
    pub class: Arc<EquivalenceClass>,
    pub spec: Arc<JobSpec>,
    pub payload: Digest,
    pub account: UserName,
    /// Whether the job's origin is another site, in which case `account` must not be root or a
    /// system account.
    pub is_remote: bool,
    /// Whether the origin's paths are unavailable here, so that the job starts in a sandbox and its
    /// output is spooled and staged out.
    pub needs_file_transfer: bool,
    pub placement: Placement,
    pub start_kind: StartKind,
    /// Set if the job is a VM of a virtual cluster.
    pub cluster_member: Option<Box<crate::ClusterMemberConfig>>,
}

impl Assignment {
    /// Whether the attempt starts in a private directory.
    pub fn has_sandbox(&self) -> bool {
        self.needs_file_transfer || self.spec.files.sandbox
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AgentToServerMessage {
    /// The response to `Configure`, listing the launches whose exit has not been acknowledged.
    Register {
        epoch: Epoch,
        hardware: Hardware,
        launches: Vec<(Launch, LaunchStatus)>,
        #[serde(with = "Ignorable::<2>")]
        page: RegisterPage,
        #[serde(with = "Since::<2>")]
        has_more: bool,
    },
    LaunchStatus {
        launch: LaunchId,
        status: LaunchStatus,
    },
    /// Sent before a job with a lease starts, and then three times per lease period until it ends.
    Renew {
        launch: LaunchId,
        token: LeaseToken,
    },
    /// The node's telemetry, sent every few seconds and when the node's health changes.
    Node(NodeReport),
    /// A [`StreamKind::Redeliver`](crate::StreamKind) retry has staged out all of an attempt's
    /// files.
    StageOutCompleted(AttemptId),
    /// The node's hardware has changed since `Register`.
    Hardware(Hardware),
    /// The response to [`ServerToAgentMessage::CheckAccount`].
    Account {
        #[serde(with = "NewVariant::<2>")]
        account: UserName,
        error: Option<String>,
        /// Whether `error` is that the account is locked or has expired.
        is_disabled: bool,
    },
    /// The response to [`ServerToAgentMessage::CleanAccount`].
    AccountCleaned {
        #[serde(with = "NewVariant::<2>")]
        lease: AccountLeaseId,
        error: Option<String>,
    },
}

impl AgentToServerMessage {
    /// Builds the complete `Register` message of a node with no launches.
    pub fn new_idle_registration(epoch: Epoch, hardware: Hardware) -> Self {
        Self::Register {
            epoch,
            hardware,
            launches: Vec::new(),
            page: RegisterPage::default(),
            has_more: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchStatus {
    pub phase: AttemptPhase,
    /// The control state that the agent has received.
    pub control: AttemptControl,
    pub control_ack: ControlAck,
}

/// Node telemetry, which is not written to the log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeReport {
    /// The one-minute load average, multiplied by 100.
    pub load: u32,
    /// The error of a failing health check. No job starts while `health_error` is set.
    pub health_error: Option<String>,
    /// Resources reported by the site's collectors.
    pub collected: Resources,
    /// The errors of collectors that produced no output.
    pub collector_error: Option<String>,
    /// The resource limits that the agent cannot enforce, if any.
    pub confinement_warning: Option<String>,
    pub launches: Vec<(LaunchId, Telemetry)>,
}
