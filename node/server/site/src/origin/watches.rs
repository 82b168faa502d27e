//! Reports the state of this site's jobs to the peers whose jobs depend on them.
//!
//! A watch is not logged. It ends with its connection, and the peer repeats it on the next one.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::SiteName;
use hansa_protocol::{
    DependencyMessage, DependencyState, MAX_DEPENDENCIES_PER_MESSAGE, RemoteDependency,
};

use super::depend::evaluate_condition;
use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::state::TaskKey;

/// The maximum number of jobs and tasks that one peer watches. Further dependencies are resolved
/// when the peer repeats its request.
const MAX_WATCHED_JOBS_PER_PEER: usize = 100_000;

/// The unresolved dependencies of each connected peer, by target.
pub(super) type DependencyWatches =
    BTreeMap<SiteName, BTreeMap<TaskKey, BTreeSet<RemoteDependency>>>;

impl Origin {
    /// Reports the state of each of the `dependencies` to `peer`, and watches the unresolved ones.
    pub fn handle_watch_request(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        peer: &SiteName,
        dependencies: Vec<RemoteDependency>,
    ) {
        let mut states = Vec::new();
        for dependency in dependencies.into_iter().take(MAX_DEPENDENCIES_PER_MESSAGE) {
            let state = evaluate_for_peer(context, grid, peer, &dependency);
            let watches = self.dependency_watches.entry(peer.clone()).or_default();
            if matches!(state, DependencyState::Pending | DependencyState::HiddenTarget)
                && context.state.jobs.get(&dependency.target.number).is_some()
                && watches.len() < MAX_WATCHED_JOBS_PER_PEER
            {
                let task_key = TaskKey::from_job_id(&dependency.target);
                watches.entry(task_key).or_default().insert(dependency.clone());
            }
            states.push((dependency, state));
        }
        context.send_to_site(peer, DependencyMessage::Report(states));
    }

    /// Reports the dependencies that are resolved since `task_key` has started or ended.
    pub(super) fn notify_watching_peers(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        task_key: TaskKey,
    ) {
        // A task affects itself and its array. A whole array affects all of its tasks.
        let job_key = TaskKey::from_job_number(task_key.number);
        let ranges = match task_key.task {
            Some(_) => [Some(job_key..=job_key), Some(task_key..=task_key)],
            None => [Some(TaskKey::get_job_range(task_key.number)), None],
        };
        for (peer, watches) in &mut self.dependency_watches {
            let mut states = Vec::new();
            let is_unfinished = context.state.jobs.get(&task_key.number).is_some();
            for range in ranges.iter().flatten().cloned() {
                let emptied = watches.extract_if(range, |_, dependencies| {
                    dependencies.retain(|dependency| {
                        match evaluate_for_peer(context, grid, peer, dependency) {
                            DependencyState::Pending | DependencyState::HiddenTarget => {
                                is_unfinished
                            }
                            state => {
                                states.push((dependency.clone(), state));
                                false
                            }
                        }
                    });
                    dependencies.is_empty()
                });
                emptied.for_each(drop);
            }
            for page in states.chunks(MAX_DEPENDENCIES_PER_MESSAGE) {
                context.send_to_site(peer, DependencyMessage::Report(page.to_vec()));
            }
        }
    }
}

fn evaluate_for_peer(
    context: &LeaderContext<'_>,
    grid: GridView<'_>,
    peer: &SiteName,
    RemoteDependency { target, condition }: &RemoteDependency,
) -> DependencyState {
    match context.get_logged_status(target) {
        Ok(status) if context.is_local_site(&target.site) => {
            if grid.federation.is_job_visible_to(peer, &status) {
                evaluate_condition(context, &status, *condition)
            } else {
                DependencyState::HiddenTarget
            }
        }
        _ => DependencyState::UnknownTarget,
    }
}
