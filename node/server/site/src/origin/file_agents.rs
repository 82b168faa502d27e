//! Selects the agent that opens users' files for the unprivileged server. While there is none, jobs
//! that stage files are withheld from every scheduler, since they would occupy CPUs or disk without
//! progress.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{JobNumber, JobSpec, Text, UserName, Version};

use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::state::JobView;

/// The maximum number of entries in `FileAgentState::cache`. The submit host is user-supplied, so
/// the cache must be bounded.
const CACHE_CAPACITY: usize = 10_000;

/// A job's submit host, owner and format version.
type FileAgentKey = (Text, UserName, Version);

#[derive(Default)]
pub(crate) struct FileAgentState {
    /// Whether a file agent was available for each key at the last lookup.
    cache: BTreeMap<FileAgentKey, bool>,

    /// The jobs that are blocked only by the lack of a file agent.
    pub blocked_jobs: BTreeSet<JobNumber>,
}

fn needs_file_agent(spec: &JobSpec) -> bool {
    spec.has_stage_in() || spec.files.has_staging()
}

impl Origin {
    /// Whether job `number` must wait for an agent that can open its files.
    pub(super) fn is_file_agent_missing(
        &mut self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        number: JobNumber,
    ) -> bool {
        let Some(view) = context.state.find_job(number).filter(|view| needs_file_agent(view.spec))
        else {
            return false;
        };
        let key = (
            view.spec.files.submit_host.clone(),
            view.class.owner.name.clone(),
            view.class.version,
        );
        let cached = self.file_agents.cache.get(&key).copied();
        let has_agent = cached.unwrap_or_else(|| {
            grid.executor.find_file_agent(context, &key.0, &key.1, key.2).is_some()
        });
        let cache = &mut self.file_agents.cache;
        if cache.len() < CACHE_CAPACITY {
            cache.insert(key, has_agent);
        }
        !has_agent
    }

    /// Whether the job is blocked only because every eligible file agent has too old a format
    /// version.
    pub fn is_awaiting_file_agent_upgrade(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        view: JobView<'_>,
    ) -> bool {
        let (host, owner) = (&view.spec.files.submit_host, &view.class.owner.name);
        self.file_agents.blocked_jobs.contains(&view.number)
            && grid.executor.find_file_agent(context, host, owner, Version::FIRST).is_some()
    }

    /// Updates the pending counts of jobs that stage files, if any cached lookup result has
    /// changed.
    pub fn reevaluate_file_agents(&mut self, context: &mut LeaderContext<'_>, grid: GridView<'_>) {
        let file_agents = &self.file_agents;
        let is_outdated = |((host, owner, version), has_agent): (&FileAgentKey, &bool)| {
            grid.executor.find_file_agent(context, host, owner, *version).is_some() != *has_agent
        };
        let is_full = file_agents.cache.len() >= CACHE_CAPACITY;
        if !is_full && !file_agents.cache.iter().any(is_outdated) {
            return;
        }
        let grantable = self.class_queues.values().flat_map(|class_queue| class_queue.jobs.keys());
        let needs_agent = |number: &&JobNumber| {
            context.state.find_job(**number).is_some_and(|view| needs_file_agent(view.spec))
        };
        let numbers: Vec<JobNumber> =
            grantable.filter(needs_agent).chain(&file_agents.blocked_jobs).copied().collect();
        self.file_agents.cache.clear();
        for number in numbers {
            self.update_pending_count(context, grid, number);
        }
    }
}
