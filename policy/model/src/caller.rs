//! The identity of a request's sender, how it reached the site, and what it may therefore do.

use serde::{Deserialize, Serialize};

use crate::codec::Ignorable;
use crate::{AttemptId, GroupName, JobId, JobRef, NodeName, SiteName, Text, UserName};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub name: UserName,
    /// Group memberships, starting with the primary group.
    pub groups: Vec<GroupName>,
    /// Kerberos principal, if the caller authenticated with a ticket.
    pub principal: Option<Text>,
    #[serde(with = "Ignorable::<2>")]
    pub source: Box<CallerSource>,
    /// Derived from `source` by the site, for each request.
    #[serde(skip)]
    pub scope: CallerScope,
}

impl Caller {
    /// Returns a caller that the server's own host authenticated.
    pub fn new(name: UserName, groups: Vec<GroupName>) -> Self {
        let (source, scope) = (Box::default(), CallerScope::default());
        Self { name, groups, principal: None, source, scope }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallerSource {
    /// The caller's host, for the audit log.
    pub host: Text,
    /// The party that asserts the caller's identity, unless a server authenticated the caller.
    pub intermediary: Option<Intermediary>,
    pub process: CallerProcess,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intermediary {
    Node(NodeName),
    /// The peer `site`, which relays a command from inside `attempt`.
    Executor {
        site: SiteName,
        attempt: AttemptId,
    },
}

/// Whether the calling process belongs to a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallerProcess {
    #[default]
    OutsideJob,
    /// Contains the process's `PBS_JOBID`, which the site verifies against the jobs that it runs.
    InJob(Option<JobRef>),
    /// The host hides the process from the daemon.
    Hidden,
}

/// The part of an account's rights that a caller has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CallerScope {
    /// Every right, including the roles of operator and monitor.
    #[default]
    Full,
    /// The rights of an ordinary user.
    User,
    /// A job that acts for its owner as an ordinary user, but obtains no API token.
    JobOwner,
    /// A job that may query and change only itself.
    Job(JobId),
    /// A job of another site, whose commands act at its origin. `None` if the account runs the jobs
    /// of several remote users and the process names none of them.
    RemoteJob(Option<AttemptId>),
    /// The account is not authenticated, so it may read only what every user may read.
    ReadOnly,
}

impl CallerScope {
    /// Whether the caller owns its account's jobs, files and accounting records.
    pub fn acts_for_account(&self) -> bool {
        matches!(self, Self::Full | Self::User | Self::JobOwner)
    }
}

/// Authorization level. Each role includes the permissions of the preceding ones.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    User,
    /// A monitor may also use admin slots, and has an operator's read access except to scripts and
    /// environments.
    Monitor,
    Operator,
}
