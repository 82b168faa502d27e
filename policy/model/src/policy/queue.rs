//! `[queues.NAME]`: queue settings.

use serde::{Deserialize, Serialize};

use super::{Acl, NodeSet, PreemptRule, ResourceBounds, ResourceDefaults};
use crate::{DurationMs, ProjectName, QueueName, Text};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct QueueConfig {
    pub kind: QueueKind,
    /// Local users who may submit, and remote users whose jobs may run. `None` allows all users.
    pub users: Option<Acl>,
    /// Allowed projects. `None` allows all.
    pub projects: Option<Vec<ProjectName>>,
    /// Allowed parallel environments. `None` allows all.
    pub parallel_environments: Option<Vec<Text>>,
    pub defaults: ResourceDefaults,
    pub min: ResourceBounds,
    pub max: ResourceBounds,
    /// Clamp a walltime above `max` instead of rejecting the job.
    pub cut_walltime: bool,
    /// Targets of a routing queue. A job goes to the first target that accepts it.
    pub route_to: Vec<QueueName>,
    /// Default lease duration of rerunnable jobs.
    pub rerun_after: Option<DurationMs>,
    /// Per-user limit in a global queue, across all sites. The origin enforces it when it grants.
    pub grid_limit: GridLimit,
    /// The nodes that the queue's jobs may use.
    pub nodes: NodeSet,
    /// The queue's term in the job priority formula.
    pub priority: i32,
    pub preempt: Option<PreemptRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueKind {
    /// Only this site's jobs, on this site's nodes.
    #[default]
    Local,
    /// This site is a member of the global queue that has the queue's name.
    Global,
    /// A global queue that is being removed: it accepts no new jobs and starts no remote jobs.
    /// Pending jobs are still scheduled.
    Draining,
    /// Forwards jobs to other queues and stores none.
    Routing,
    /// Small jobs of operators and monitors, which run in each node's admin slot.
    Admin,
    /// Operators' jobs, on nodes that are withdrawn from all other queues.
    Maintenance,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct GridLimit {
    pub jobs: Option<u64>,
    pub ncpus: Option<u64>,
}

impl QueueConfig {
    pub fn get_max_walltime(&self) -> Option<DurationMs> {
        self.max.walltime
    }
}

impl QueueKind {
    /// Whether other sites may run the pending jobs of a queue of this kind.
    pub fn is_exported(self) -> bool {
        matches!(self, Self::Global | Self::Draining)
    }
}
