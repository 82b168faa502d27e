//! JSON types for operators: replicas, the audit log, verifier results and policy changes.

use hansa_api::{AccountLeaseView, JoinTokenView, ReplicaView, VerifierResultCount};
use hansa_model::{JobId, NodeRole, ValueError};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Timestamp, to_text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Replica {
    pub id: u64,
    pub address: String,
    pub leader: bool,
    /// Whether the replica votes. False while the replica is catching up.
    pub voter: bool,
    pub reachable: bool,
    /// Number of log entries by which the replica lags the leader.
    pub behind: u64,
    /// The newest format version that the replica supports. Null while it is unreachable.
    pub format_version: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub operator: String,
    /// The host from which the operator acted. Empty in entries that release 0.1.0 wrote.
    pub host: String,
    pub action: String,
}

/// What the site trusts a node's key with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeScope {
    /// `compute`, `login` or `admin`.
    #[schema(value_type = String, example = "login")]
    pub role: NodeRole,
    /// The only account whose commands the node relays and whose jobs it runs.
    pub account: Option<String>,
}

/// A valid join token. The site does not store its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JoinToken {
    pub id: String,
    /// What the token admits, such as `nodes` or `a peer`.
    pub admits: String,
    pub expires: Timestamp,
}

/// Number of submissions with one verifier result and reason in one month.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Verdicts)]
pub struct MonthlyVerifierResultCount {
    /// The month, for example `2027-01`.
    pub month: String,
    /// `accepted`, `corrected` or `rejected`.
    pub verdict: String,
    pub reason: String,
    pub count: u64,
}

/// The result of applying a policy, or of a dry run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PolicyChange {
    pub applied: bool,
    /// A unified diff.
    pub difference: String,
    /// Pending jobs that become unschedulable, limited to the first 1000.
    pub stranded: Vec<UnschedulableJob>,
}

/// A pending job that no site can run under the new policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Stranded)]
pub struct UnschedulableJob {
    pub job: String,
    pub reason: String,
}

/// A pool account that is leased to a remote user, or awaits its cleanup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AccountLease {
    pub account: String,
    /// The holder, as `USER@SITE`. Null after a restore, when the last holder is unknown.
    pub user: Option<String>,
    pub since: Timestamp,
    /// Whether the lease has ended, and the account awaits its cleanup.
    pub released: bool,
    /// The nodes that were used under the lease and have not confirmed the cleanup.
    pub nodes: Vec<String>,
    /// What prevents the account's reuse.
    pub comment: String,
}

impl From<AccountLeaseView> for AccountLease {
    fn from(view: AccountLeaseView) -> Self {
        Self {
            account: to_text(view.account),
            user: view.holder.map(to_text),
            since: view.leased_at.into(),
            released: view.is_released,
            nodes: view.nodes.iter().map(to_text).collect(),
            comment: view.comment,
        }
    }
}

impl From<ReplicaView> for Replica {
    fn from(view: ReplicaView) -> Self {
        let ReplicaView {
            id,
            address,
            is_leader,
            is_voter,
            is_reachable,
            lag_entries,
            format_version,
        } = view;
        let format_version = format_version.map(|version| version.0);
        Self {
            id: id.into(),
            address,
            leader: is_leader,
            voter: is_voter,
            reachable: is_reachable,
            behind: lag_entries,
            format_version,
        }
    }
}

impl From<hansa_api::AuditEntry> for AuditEntry {
    fn from(entry: hansa_api::AuditEntry) -> Self {
        Self {
            at: entry.timestamp.into(),
            operator: to_text(entry.operator),
            host: to_text(entry.host),
            action: entry.action,
        }
    }
}

impl From<hansa_model::NodeScope> for NodeScope {
    fn from(scope: hansa_model::NodeScope) -> Self {
        Self { role: scope.role, account: scope.account.map(to_text) }
    }
}

impl TryFrom<NodeScope> for hansa_model::NodeScope {
    type Error = ValueError;

    fn try_from(NodeScope { role, account }: NodeScope) -> Result<Self, ValueError> {
        Ok(Self { role, account: account.as_deref().map(str::parse).transpose()? })
    }
}

impl From<JoinTokenView> for JoinToken {
    fn from(JoinTokenView { id, role, expires_at }: JoinTokenView) -> Self {
        Self { id, admits: to_text(role), expires: expires_at.into() }
    }
}

impl From<VerifierResultCount> for MonthlyVerifierResultCount {
    fn from(result_count: VerifierResultCount) -> Self {
        let VerifierResultCount { month, result, reason, count } = result_count;
        Self { month, verdict: result, reason, count }
    }
}

impl From<(JobId, String)> for UnschedulableJob {
    fn from((job, reason): (JobId, String)) -> Self {
        Self { job: to_text(job), reason }
    }
}
