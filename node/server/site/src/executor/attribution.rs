//! Attributes launch failures and successes to nodes, and updates the scheduler.

use hansa_model::{AttemptId, ExitReason, FailureSource, JobId, NodeName, Placement};
use hansa_protocol::ResultClassification;
use hansa_scheduler::{MappedClass, PendingReason};

use super::Executor;
use super::launch_failures::FailedLaunch;
use crate::context::{LeaderContext, Timer};

impl Executor {
    pub(super) fn attribute_exit(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        node: &NodeName,
        exit_reason: &ExitReason,
    ) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        match exit_reason {
            ExitReason::LaunchFailed { cause, failure_source } => {
                let (job, account) = (&attempt.job, &run.assignment.account);
                // A single typo in a loop or an array makes many jobs fail on a missing path, on
                // any node.
                let is_node_specific = match failure_source {
                    FailureSource::Node => true,
                    FailureSource::Job => self.launch_failures.has_cooldown(node, account),
                    FailureSource::StageIn => false,
                };
                let threshold = context.get_policy().recovery.failures_to_drain as usize;
                self.checked_accounts.remove(account);
                let launch = FailedLaunch { node, job, account, cause, is_node_specific };
                self.launch_failures.record_failure(&launch, threshold, context.now.monotonic);
                self.reevaluate_nodes(context, self.launch_failures.list_failed_nodes(job));
            }
            // A node that rejects a launch gets a cooldown, so that the retry uses another node.
            ExitReason::NotStarted(_) => self.set_node_cooldown(context, node, true),
            _ => {}
        }
    }

    /// Records that the script of `attempt` has started.
    pub(super) fn attribute_start(&mut self, context: &mut LeaderContext<'_>, attempt: &AttemptId) {
        let launch_failures = &mut self.launch_failures;
        let Some(run) = context
            .state
            .runs
            .get(attempt)
            .filter(|_| launch_failures.iter_nodes().next().is_some())
        else {
            return;
        };
        let nodes = run.node_launches.iter().map(|node_launch| &node_launch.node);
        let nodes: Vec<_> = nodes.filter(|node| launch_failures.has_node(node)).cloned().collect();
        for node in &nodes {
            launch_failures.record_start(node, &run.assignment.account);
        }
        self.apply_failure_attribution(context, &attempt.job, ResultClassification::NodeAtFault);
        self.reevaluate_nodes(context, nodes);
    }

    /// Applies the origin's `classification` to the nodes on which `job` failed to launch.
    pub(super) fn apply_failure_attribution(
        &mut self,
        context: &mut LeaderContext<'_>,
        job: &JobId,
        classification: ResultClassification,
    ) {
        let launch_failures = &mut self.launch_failures;
        let nodes = launch_failures.list_failed_nodes(job);
        match classification {
            ResultClassification::None => return,
            ResultClassification::Final | ResultClassification::JobAtFault => {
                launch_failures.clear_job(job)
            }
            ResultClassification::NodeAtFault => {
                launch_failures.attribute_to_nodes(job, context.now.monotonic)
            }
        }
        self.reevaluate_nodes(context, nodes);
    }

    /// Whether `job` has failed to launch on a node of `placement`.
    pub(super) fn has_failed_on(&self, job: &JobId, placement: &Placement) -> bool {
        let failed_nodes = self.launch_failures.list_failed_nodes(job);
        placement.iter().any(|slice| failed_nodes.contains(&slice.node))
    }

    /// Returns a placement on free nodes where `job` has not failed, or else `placement`, which
    /// must not be allocated.
    pub(super) fn avoid_failed_nodes(
        &self,
        context: &mut LeaderContext<'_>,
        job: &JobId,
        mapped_class: &MappedClass,
        placement: Placement,
    ) -> Placement {
        if !self.has_failed_on(job, &placement) {
            return placement;
        }
        let failed_nodes = self.launch_failures.list_failed_nodes(job);
        context
            .scheduler
            .find_placement(context.now.wall, mapped_class, &failed_nodes)
            .unwrap_or(placement)
    }

    pub fn reevaluate_nodes(
        &mut self,
        context: &mut LeaderContext<'_>,
        nodes: impl IntoIterator<Item = NodeName>,
    ) {
        for node in nodes {
            let next_change = self.launch_failures.expire_failures(&node, context.now.monotonic);
            self.update_scheduler_node(context, &node);
            if let Some(time) = next_change {
                context.start_timer(
                    Timer::LaunchFailureExpiry(node),
                    time.duration_since(context.now.monotonic),
                );
            }
        }
    }

    pub fn clear_launch_failures(&mut self, node: &NodeName) {
        self.launch_failures.clear_node(node);
    }

    pub fn describe_pending_reason(&self, reason: &PendingReason) -> String {
        match reason {
            PendingReason::NodesCoolingDown(account)
                if let Some(cause) = self.launch_failures.find_cause(account) =>
            {
                format!("{reason}: {cause}")
            }
            _ => reason.to_string(),
        }
    }
}
