//! The retry policy for failed launches. A failure is attributed to the job only if it also occurs
//! on other nodes.
//!
//! An executor places the retry on a node where the job has not failed, and otherwise briefly
//! leaves it to other sites. The failure count is not logged: a new leader merely retries some
//! nodes.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{
    AttemptId, DurationMs, EquivalenceClass, FailureSource, FileAccess, Invariant, JobNumber,
    NodeName, SiteName, TimestampMs, codec,
};
use hansa_protocol::{DispatchMessage, ResultClassification};
use hansa_scheduler::QueueCapacity;

use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::record::{Disposition, JobCommand};
use crate::state::{Attempt, TaskKey};

/// The number of failed nodes after which a job is not tried on the remaining nodes.
const MAX_FAILED_NODES: usize = 32;
/// The maximum number of consecutive immediate retries after node failures. Further retries could
/// all fall within one short outage.
const MAX_IMMEDIATE_RETRIES: u32 = 3;
const INITIAL_RETRY_DELAY: DurationMs = DurationMs::from_secs(1);
const MAX_RETRY_DELAY: DurationMs = DurationMs::from_secs(300);
/// The number of retry delays, about one hour in total, after which failures on every node are
/// treated as permanent.
const MAX_DELAY_COUNT: u32 = 20;
/// The delays between stage-in retries.
const STAGE_IN_DELAYS: [DurationMs; 3] =
    [DurationMs::from_secs(60), DurationMs::from_secs(300), DurationMs::from_secs(1800)];

/// The period after one task is held during which the other tasks of its array get fewer retries.
const RECENT_HOLD_PERIOD: DurationMs = DurationMs::from_secs(60);

#[derive(Default)]
pub(super) struct RetryState {
    /// The failed launches of each job or task since it last started.
    failures: BTreeMap<TaskKey, JobLaunchFailures>,
    /// The monotonic time at which a task of each array was last held after exhausting its retries.
    recent_holds: BTreeMap<JobNumber, TimestampMs>,
}

#[derive(Default)]
struct JobLaunchFailures {
    sites: BTreeMap<SiteName, SiteFailures>,
    delay_count: u32,
    /// The number of immediate retries since the last delay.
    immediate_count: u32,
    /// The number of `STAGE_IN_DELAYS` already used.
    stage_in_delay_count: usize,
}

#[derive(Default)]
struct SiteFailures {
    /// The first node of each failed launch, which was to run the script.
    nodes: BTreeSet<NodeName>,
    /// The number of repeated failures on `nodes` since the last delay.
    repeat_count: u32,
    last_attempt: Option<AttemptId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RetryDecision {
    Now,
    After(DurationMs),
    Never,
}

impl JobLaunchFailures {
    fn count_nodes(&self) -> usize {
        self.sites.values().map(|site| site.nodes.len()).sum()
    }

    /// Returns the number of repeated failures at `site`, or 0 if `node` has failed for the first
    /// time.
    fn record_failure(&mut self, site: &SiteName, node: Option<&NodeName>) -> u32 {
        let site = self.sites.entry(site.clone()).or_default();
        let is_new_node = node.is_some_and(|node| site.nodes.insert(node.clone()));
        site.repeat_count += u32::from(!is_new_node);
        if is_new_node { 0 } else { site.repeat_count }
    }

    /// Chooses when to retry. `has_other_node` is true if an eligible node is still untried.
    fn choose_retry(
        &mut self,
        failure_source: FailureSource,
        repeat_count: u32,
        has_other_node: bool,
    ) -> RetryDecision {
        let node_count = self.count_nodes();
        let is_exhausted = node_count >= MAX_FAILED_NODES
            || !has_other_node
            || !Invariant::RetryOnOtherNode.is_enforced();
        // A second repeated failure shows that no untried node is free, so other jobs are scheduled
        // first.
        let can_change_node = has_other_node && repeat_count < 2;
        let backoff =
            INITIAL_RETRY_DELAY.saturating_mul(1 << self.delay_count.min(16)).min(MAX_RETRY_DELAY);
        let is_unconfirmed = has_other_node && node_count < 2;
        let retry = match failure_source {
            FailureSource::Job if is_exhausted => RetryDecision::Never,
            FailureSource::Job if can_change_node => RetryDecision::Now,
            FailureSource::Node
                if is_exhausted && node_count > 1 && self.delay_count >= MAX_DELAY_COUNT =>
            {
                RetryDecision::Never
            }
            FailureSource::Node
                if can_change_node && self.immediate_count < MAX_IMMEDIATE_RETRIES =>
            {
                RetryDecision::Now
            }
            FailureSource::Job | FailureSource::Node => RetryDecision::After(backoff),
            FailureSource::StageIn if is_unconfirmed && can_change_node => RetryDecision::Now,
            FailureSource::StageIn if is_unconfirmed => RetryDecision::After(backoff),
            FailureSource::StageIn => {
                let delay = STAGE_IN_DELAYS.get(self.stage_in_delay_count);
                self.stage_in_delay_count += 1;
                delay.map_or(RetryDecision::Never, |&delay| RetryDecision::After(delay))
            }
        };
        self.immediate_count += 1;
        if retry != RetryDecision::Now {
            (self.delay_count, self.immediate_count) = (self.delay_count + 1, 0);
            for site in self.sites.values_mut() {
                site.repeat_count = 0;
            }
        }
        retry
    }
}

impl Origin {
    pub(super) fn decide_retry(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        attempt: &Attempt,
        failure_source: FailureSource,
        cause: &str,
    ) -> Disposition {
        let (task_key, executor) = (TaskKey::from_job_id(&attempt.id.job), &attempt.executor);
        if failure_source == FailureSource::StageIn
            && self.is_file_agent_missing(context, grid, task_key.number)
        {
            // Neither the job nor the node has failed. The job now waits for a file agent.
            context.send_to_site(
                executor,
                DispatchMessage::Acknowledge(attempt.id.clone(), ResultClassification::JobAtFault),
            );
            return Disposition::Requeue;
        }
        let slices = attempt.placed.iter().flat_map(|placed| &placed.placement);
        let nodes: Vec<_> = slices.map(|slice| &slice.node).collect();
        let mut failures = self.retries.failures.remove(&task_key).unwrap_or_default();
        let repeat_count = failures.record_failure(executor, nodes.first().copied());
        failures.sites.entry(executor.clone()).or_default().last_attempt = Some(attempt.id.clone());

        let (now, node_count) = (context.now.monotonic, BTreeSet::from_iter(nodes).len());
        let recent_holds = &mut self.retries.recent_holds;
        recent_holds.retain(|_, held_at| now.duration_since(*held_at) < RECENT_HOLD_PERIOD);
        let has_recent_hold = failure_source == FailureSource::Job
            && failures.count_nodes() > 1
            && recent_holds.contains_key(&task_key.number);
        let is_overdue =
            failure_source != FailureSource::Node && failures.delay_count >= MAX_DELAY_COUNT;
        let has_other_node = !has_recent_hold
            && self.has_untried_nodes(
                context,
                grid,
                &attempt.class,
                &failures,
                node_count.max(1),
                is_overdue,
            );
        let stage_in_delay_count = failures.stage_in_delay_count;
        let retry = failures.choose_retry(failure_source, repeat_count, has_other_node);
        if retry == RetryDecision::Never || failures.stage_in_delay_count > stage_in_delay_count {
            send_failure_attribution(context, &failures, ResultClassification::JobAtFault);
        }
        let retries = &mut self.retries;
        match retry {
            RetryDecision::Never if has_recent_hold || failure_source != FailureSource::Job => {}
            RetryDecision::Never => _ = retries.recent_holds.insert(task_key.number, now),
            RetryDecision::Now | RetryDecision::After(_) => {
                _ = retries.failures.insert(task_key, failures)
            }
        }

        let task = task_key.task.map(|index| format!(" (task {index})")).unwrap_or_default();
        let error = format!("at {executor}{task}: {cause}");
        let (for_job, for_task) = match retry {
            RetryDecision::Now => return Disposition::Requeue,
            RetryDecision::After(delay) => {
                (Disposition::Delay(delay), Disposition::DelayTask(delay))
            }
            RetryDecision::Never => {
                (Disposition::Fail(error.clone()), Disposition::FailTask(error))
            }
        };
        let is_task = task_key.task.is_some()
            && codec::check_version(&for_task, context.state.version).is_ok();
        if is_task { for_task } else { for_job }
    }

    /// Whether some site has `node_count` nodes for `class` on which the job has not failed. If
    /// `is_overdue`, peers and unavailable nodes are not counted.
    fn has_untried_nodes(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        class: &EquivalenceClass,
        failures: &JobLaunchFailures,
        node_count: usize,
        is_overdue: bool,
    ) -> bool {
        let has_nodes = |site: &SiteName, capacity: &QueueCapacity| {
            let tried_count = failures.sites.get(site).map_or(0, |tried| tried.nodes.len());
            class.request.sites.allows_site(site)
                && capacity.check_request_schedulable(&class.request).is_ok()
                && capacity.count_nodes_for_first_chunk(&class.request)
                    >= (tried_count + node_count) as u64
        };
        let local_capacity = grid.executor.get_queue_capacity(context, &class.queue);
        if is_overdue {
            let tried = failures.sites.get(&context.state.name);
            let is_untried = |name| tried.is_none_or(|tried| !tried.nodes.contains(name));
            let mut nodes = context.state.nodes.iter();
            return has_nodes(&context.state.name, &local_capacity)
                && nodes.any(|(name, node)| {
                    is_untried(name)
                        && grid.executor.is_node_registered(name)
                        && grid.executor.get_drain_reason(name, node).is_none()
                });
        }
        let declined =
            self.class_queues.get(&class.compute_id()).map(|class_queue| &class_queue.declined);
        let can_claim = |site: &&SiteName| {
            class.file_access != FileAccess::OriginOnly
                && grid.federation.is_class_advertised_to(context, site, class)
                && declined.is_none_or(|declined| !declined.contains_key(*site))
        };
        let peer_has_nodes = |site| {
            let record = grid
                .federation
                .get_site_record(site)
                .filter(|record| record.can_access_files(&class.file_access));
            record
                .and_then(|record| record.get_queue_capacity(&class.queue))
                .is_some_and(|capacity| has_nodes(site, capacity))
        };
        has_nodes(&context.state.name, &local_capacity)
            || context.state.peers.keys().filter(can_claim).any(peer_has_nodes)
    }

    /// Sends `classification` for the failures of a task, or of a job and all of its tasks, and
    /// removes them.
    pub(super) fn resolve_launch_failures(
        &mut self,
        context: &mut LeaderContext<'_>,
        task_key: TaskKey,
        classification: ResultClassification,
    ) {
        let task_keys =
            task_key.task.map_or(TaskKey::get_job_range(task_key.number), |_| task_key..=task_key);
        let resolved: Vec<_> = self.retries.failures.extract_if(task_keys, |_, _| true).collect();
        for (_, failures) in &resolved {
            send_failure_attribution(context, failures, classification);
        }
    }

    /// Clears the job's error state, since its owner may have fixed the cause.
    pub(super) fn reset_retries(&mut self, context: &mut LeaderContext<'_>, number: JobNumber) {
        self.resolve_launch_failures(
            context,
            TaskKey::from_job_number(number),
            ResultClassification::JobAtFault,
        );
        self.retries.recent_holds.remove(&number);
        context.log_job_command(number, JobCommand::Retry);
    }
}

/// Sends `classification` to every site where the job has failed.
fn send_failure_attribution(
    context: &mut LeaderContext<'_>,
    failures: &JobLaunchFailures,
    classification: ResultClassification,
) {
    for (site, SiteFailures { last_attempt, .. }) in &failures.sites {
        if let Some(attempt) = last_attempt.clone() {
            context.send_to_site(site, DispatchMessage::Acknowledge(attempt, classification));
        }
    }
}

pub(crate) fn resume_tasks(context: &mut LeaderContext<'_>, number: JobNumber) {
    let tasks = context.state.jobs.get(&number).and_then(|job| job.tasks.as_ref());
    if tasks.and_then(|tasks| tasks.get_next_retry()).is_some() {
        context.log_job_command(number, JobCommand::ResumeTasks(()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the retry decisions for consecutive failures on `nodes`, at a site with `node_count`
    /// nodes.
    fn collect_retry_decisions(
        failure_source: FailureSource,
        nodes: &[usize],
        node_count: usize,
    ) -> Vec<RetryDecision> {
        let mut failures = JobLaunchFailures::default();
        let decide = |node: &usize| {
            let repeat_count = failures.record_failure(
                &"brno".parse().unwrap(),
                Some(&format!("n{node}").parse().unwrap()),
            );
            failures.choose_retry(failure_source, repeat_count, failures.count_nodes() < node_count)
        };
        nodes.iter().map(decide).collect()
    }

    #[test]
    fn job_is_held_only_after_failing_on_all_or_max_nodes() {
        assert_eq!(collect_retry_decisions(FailureSource::Job, &[1], 1), [RetryDecision::Never]);
        assert_eq!(
            collect_retry_decisions(FailureSource::Job, &[1, 2], 2),
            [RetryDecision::Now, RetryDecision::Never]
        );
        assert!(
            !collect_retry_decisions(FailureSource::Job, &[1; 1000], 2)
                .contains(&RetryDecision::Never)
        );
        let decisions =
            collect_retry_decisions(FailureSource::Job, &Vec::from_iter(0..MAX_FAILED_NODES), 1000);
        assert_eq!(
            decisions.iter().position(|retry| *retry != RetryDecision::Now),
            Some(MAX_FAILED_NODES - 1)
        );
    }

    #[test]
    fn outage_of_all_nodes_is_retried_for_about_one_hour() {
        let retries = collect_retry_decisions(FailureSource::Node, &Vec::from_iter(0..1000), 1000);
        let delays = retries.iter().map_while(|retry| match retry {
            RetryDecision::Now => Some(0),
            RetryDecision::After(delay) => Some(delay.as_secs()),
            RetryDecision::Never => None,
        });
        assert!((3000..4000).contains(&delays.sum::<u64>()));
        assert!(
            !collect_retry_decisions(FailureSource::Node, &[1; 1000], 1)
                .contains(&RetryDecision::Never)
        );
    }

    #[test]
    fn stage_in_retries_on_second_node_then_after_three_delays() {
        let delays = STAGE_IN_DELAYS.map(RetryDecision::After);
        let expected = [&[RetryDecision::Now], &delays[..], &[RetryDecision::Never]].concat();
        assert_eq!(collect_retry_decisions(FailureSource::StageIn, &[1, 2, 3, 1, 2], 9), expected);
        assert!(
            !collect_retry_decisions(FailureSource::StageIn, &[1; 1000], 2)
                .contains(&RetryDecision::Never)
        );
    }
}
