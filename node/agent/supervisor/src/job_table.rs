//! The node's running jobs and unacknowledged exits.

use std::collections::BTreeMap;
use std::sync::Arc;

use hansa_model::{AttemptResult, LaunchId};

use crate::context::NodeContext;
use crate::job::Job;

#[derive(Default)]
pub struct JobTable {
    pub jobs: BTreeMap<LaunchId, Arc<Job>>,
    pub exits: BTreeMap<LaunchId, AttemptResult>,
    pub connected_agent_count: usize,
    pub node_context: Option<Arc<NodeContext>>,
}
