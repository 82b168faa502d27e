//! The dependencies of this site's jobs on the jobs of peers.
//!
//! Only a report of the target's origin resolves a dependency. No timeout does. A dependency whose
//! target is unknown, or whose peer is removed, becomes invalid: it holds the job, and is no longer
//! requested, since another job may get the target's id.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use hansa_model::{DurationMs, JobNumber, SiteName, Version};
use hansa_protocol::{
    DependencyMessage, DependencyState, MAX_DEPENDENCIES_PER_MESSAGE, RemoteDependency,
};

use super::Origin;
use super::depend::delete_unsatisfiable_job;
use crate::context::{LeaderContext, Timer};
use crate::record::JobCommand;

/// The leader's in-memory state of the dependencies on each peer's jobs.
pub(super) type RemoteDependencyPolls = BTreeMap<SiteName, DependencyPoll>;

#[derive(Default)]
pub(super) struct DependencyPoll {
    /// The last dependency of the previous `Watch`, if further dependencies follow it.
    cursor: Option<RemoteDependency>,
    /// Whether every dependency has been requested on the current connection.
    has_completed_pass: bool,
    /// The dependencies whose last reported state was `HiddenTarget`.
    hidden: BTreeSet<RemoteDependency>,
}

fn can_watch_jobs(context: &LeaderContext<'_>, site: &SiteName) -> bool {
    context.peer_sessions.get_version(site) >= Some(Version::REMOTE_DEPENDENCIES)
}

/// Requests the states of newly added `dependencies`.
pub(super) fn watch_dependencies(
    context: &mut LeaderContext<'_>,
    dependencies: &BTreeSet<RemoteDependency>,
) {
    let dependencies = Vec::from_iter(dependencies.iter().cloned());
    for site_dependencies in dependencies.chunk_by(|a, b| a.target.site == b.target.site) {
        for page in site_dependencies.chunks(MAX_DEPENDENCIES_PER_MESSAGE) {
            if let Some(site) = page.first().map(|dependency| &dependency.target.site)
                && can_watch_jobs(context, site)
            {
                context.send_to_site(site, DependencyMessage::Watch(page.to_vec()));
                context.set_timer_if_earlier(
                    Timer::PollDependencies(site.clone()),
                    context.intervals.keepalive,
                );
            }
        }
    }
}

impl Origin {
    /// Requests the next page of the dependencies on the jobs of `site`. After the first pass on a
    /// connection, the requests only recover from lost messages, one page every `retry_delay`.
    pub fn poll_remote_dependencies(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        retry_delay: DurationMs,
    ) {
        let dependents = context.state.remote_dependents.get(site);
        let Some(dependents) = dependents.filter(|_| can_watch_jobs(context, site)) else {
            self.dependency_polls.remove(site);
            return;
        };
        let poll = self.dependency_polls.entry(site.clone()).or_default();
        poll.hidden.retain(|dependency| dependents.contains_key(dependency));
        let start = poll.cursor.take().map_or(Bound::Unbounded, Bound::Excluded);
        let mut remaining = dependents.range((start, Bound::Unbounded)).map(|entry| entry.0);
        let page: Vec<_> = remaining.by_ref().take(MAX_DEPENDENCIES_PER_MESSAGE).cloned().collect();
        match remaining.next() {
            Some(_) => poll.cursor = page.last().cloned(),
            None => poll.has_completed_pass = true,
        }
        let delay = if poll.has_completed_pass { retry_delay } else { DurationMs(1) };
        context.send_to_site(site, DependencyMessage::Watch(page));
        context.start_timer(Timer::PollDependencies(site.clone()), delay);
    }

    /// Applies the `states` that `site` reports for its own jobs.
    pub fn handle_dependency_report(
        &mut self,
        context: &mut LeaderContext<'_>,
        site: &SiteName,
        states: Vec<(RemoteDependency, DependencyState)>,
    ) {
        for (dependency, state) in states.into_iter().take(MAX_DEPENDENCIES_PER_MESSAGE) {
            let dependents = context.state.remote_dependents.get(site);
            let Some(numbers) = dependents.and_then(|dependents| dependents.get(&dependency))
            else {
                continue;
            };
            let numbers = Vec::from_iter(numbers.iter().copied());
            let hidden = &mut self.dependency_polls.entry(site.clone()).or_default().hidden;
            hidden.remove(&dependency);
            if state == DependencyState::HiddenTarget {
                hidden.insert(dependency);
                continue;
            }
            let cause = state.describe_failure(&dependency.target, dependency.condition);
            for number in numbers {
                match (state, cause.as_deref()) {
                    (DependencyState::Pending, _) => {}
                    (DependencyState::UnknownTarget, Some(cause)) => {
                        invalidate_dependency(context, number, &dependency, cause)
                    }
                    (_, cause) => resolve_dependency(context, number, &dependency, cause),
                }
            }
        }
    }

    /// Discards the state of the connection to `site`. If the site is no longer a peer, invalidates
    /// the dependencies on its jobs: a site that is paired later may reuse its name and job numbers.
    pub fn close_dependency_session(&mut self, context: &mut LeaderContext<'_>, site: &SiteName) {
        self.dependency_polls.remove(site);
        self.dependency_watches.remove(site);
        context.timers.cancel_timer(Timer::PollDependencies(site.clone()));
        if context.state.peers.contains_key(site) {
            return;
        }
        let dependents = context.state.remote_dependents.get(site).cloned().unwrap_or_default();
        for (dependency, numbers) in dependents {
            let cause = format!("the origin of {} is no longer a peer", dependency.target);
            for number in numbers {
                invalidate_dependency(context, number, &dependency, &cause);
            }
        }
    }

    /// Describes a pending `dependency`, to follow "it waits for".
    pub(super) fn describe_remote_dependency(
        &self,
        context: &LeaderContext<'_>,
        dependency: &RemoteDependency,
    ) -> String {
        let (target, site) = (&dependency.target, &dependency.target.site);
        let poll = self.dependency_polls.get(site);
        let obstacle = if !context.is_reachable(site) {
            format!(" ({site} is unreachable)")
        } else if !can_watch_jobs(context, site) {
            format!(" ({site} has yet to be upgraded)")
        } else if poll.is_some_and(|poll| poll.hidden.contains(dependency)) {
            format!(" (the job is in a queue that {site} does not share)")
        } else {
            String::new()
        };
        format!("{target} to {}{obstacle}", dependency.condition.as_verb())
    }
}

fn invalidate_dependency(
    context: &mut LeaderContext<'_>,
    number: JobNumber,
    dependency: &RemoteDependency,
    cause: &str,
) {
    let (dependency, cause) = (dependency.clone(), cause.into());
    context.log_job_command(number, JobCommand::InvalidateRemoteDependency { dependency, cause });
}

/// Returns the invalid dependency of job `number` that equals `dependency` once its site name is
/// truncated at the first dot. `resolve_site_name` cannot expand the name of a removed peer.
pub(super) fn find_invalid_dependency(
    context: &LeaderContext<'_>,
    number: JobNumber,
    RemoteDependency { target, condition }: &RemoteDependency,
) -> Option<RemoteDependency> {
    let is_match = |invalid: &&RemoteDependency| {
        (invalid.target.number, invalid.target.kind) == (target.number, target.kind)
            && invalid.condition == *condition
            && invalid.target.site.as_str().split('.').next() == Some(target.site.as_str())
    };
    context.state.jobs.get(&number)?.details().invalid_dependencies.keys().find(is_match).cloned()
}

/// Removes `dependency` from job `number`, and deletes the job if there is a `failure_cause`.
fn resolve_dependency(
    context: &mut LeaderContext<'_>,
    number: JobNumber,
    dependency: &RemoteDependency,
    failure_cause: Option<&str>,
) {
    if let Some(cause) = failure_cause
        && context.state.jobs.get(&number).is_some()
    {
        delete_unsatisfiable_job(context, number, cause);
    }
    // A deleted array remains until its running tasks have stopped.
    if context.state.jobs.get(&number).is_some() {
        let (added, removed) = (BTreeSet::new(), BTreeSet::from([dependency.clone()]));
        context.log_job_command(number, JobCommand::UpdateRemoteDependencies { added, removed });
    }
}
