//! Reconciles the site's and a node's launches after `lost`, fencing or a restore.

use hansa_api::{Launch, LaunchStatus, ServerToAgentMessage};
use hansa_model::{AttemptId, AttemptPhase, AttemptResult, JobId, LaunchId, NodeName, SiteName};
use hansa_protocol::DispatchMessage;

use super::Executor;
use crate::SiteOutput;
use crate::context::{LeaderContext, Timer};
use crate::record::{Command, NodeCommand, RunCommand};
use crate::state::Node;

impl Executor {
    /// Ends every launch on `node` without its agent's confirmation. Returns the affected jobs.
    pub fn mark_node_lost(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        cause: &str,
    ) -> Vec<JobId> {
        let attempts = list_unfinished_launches(context, node);
        for (attempt, launch) in &attempts {
            if let Some(launch) = launch {
                let launch_index =
                    context.state.runs.get(attempt).and_then(|run| run.find_launch_index(node));
                let script_attempt = (launch_index == Some(0)).then(|| attempt.clone());
                context.log_command(Command::Node(
                    node.clone(),
                    NodeCommand::OrphanLaunch(*launch, script_attempt),
                ));
            }
            self.end_node_launch(context, attempt, node, &format!("node {node}: {cause}"));
        }
        self.stop_orphaned_launches(context, node);
        record_node_recovery(context, node);
        attempts.into_iter().map(|(attempt, _)| attempt.job).collect()
    }

    fn end_node_launch(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        node: &NodeName,
        cause: &str,
    ) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        let Some(index) = run.find_launch_index(node) else { return };
        let known_result = run.node_launches[index].phase.get_result().cloned();
        let phase = AttemptPhase::Ended(AttemptResult::from_lost_attempt(known_result, cause));
        self.update_run(context, attempt, RunCommand::Report { node: node.clone(), phase });
    }

    /// Handles a report on an unknown or orphaned `launch`: stops it, then acknowledges its exit.
    pub(super) fn handle_unknown_launch(
        &mut self,
        context: &mut LeaderContext<'_>,
        name: &NodeName,
        launch: LaunchId,
        phase: AttemptPhase,
    ) {
        let Some(node) =
            context.state.nodes.get(name).filter(|node| node.first_unknown_launch.is_none())
        else {
            return;
        };
        let orphaned = node.orphaned_launches.get(&launch).cloned();
        let Some(agent) = self.get_agent_mut(context, name) else { return };
        if !phase.is_ended() {
            if agent.unknown_launches.insert(launch) {
                self.update_availability(context, name);
                self.resend_to_agent(context, name, context.intervals.resend);
            }
            return;
        }
        if agent.unknown_launches.remove(&launch) {
            self.update_availability(context, name);
        }
        let is_reportable = |result: &&AttemptResult| {
            result.exit_reason.is_known_exit() || !result.describe_files().is_empty()
        };
        let late_result = phase.get_result().filter(is_reportable);
        let is_known = |origin: &SiteName| {
            context.is_local_site(origin) || context.state.peers.contains_key(origin)
        };
        match orphaned.flatten().filter(|attempt| is_known(&attempt.job.site)).zip(late_result) {
            // The agent resends its report until the origin has acknowledged it. While the run
            // still exists, the origin may not have finished the attempt as lost yet.
            Some((attempt, _)) if context.state.runs.contains_key(&attempt) => {}
            Some((attempt, result)) => {
                context.send_to_site(
                    &attempt.job.site.clone(),
                    DispatchMessage::LateResult(attempt, result.clone()),
                );
            }
            None => acknowledge_launch_exit(context, name, launch),
        }
    }

    /// Stops the orphaned launches of node `name`. An orphaned launch may still be in transit, so
    /// the node is unavailable until its agent confirms the stop.
    pub(super) fn stop_orphaned_launches(
        &mut self,
        context: &mut LeaderContext<'_>,
        name: &NodeName,
    ) {
        let Some(node) = context.state.nodes.get(name) else { return };
        let orphaned: Vec<_> = node.orphaned_launches.keys().copied().collect();
        let Some(agent) = self.get_agent_mut(context, name) else { return };
        agent.unknown_launches.extend(orphaned);
        self.update_availability(context, name);
        self.resend_to_agent(context, name, context.intervals.resend);
    }

    /// Handles an agent's first registration after a restore: adopts launches made after the
    /// backup, and ends launches in the backup that the agent no longer has. Launches of earlier
    /// epochs are already fenced.
    pub(super) fn reconcile_after_restore(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        launches: &[(Launch, LaunchStatus)],
    ) {
        let Some(unknown_from) =
            context.state.nodes.get(node).and_then(|node| node.first_unknown_launch)
        else {
            return;
        };
        for (launch, _) in launches.iter().filter(|(launch, _)| launch.id >= unknown_from) {
            self.adopt_launch(context, node, launch);
        }
        for (attempt, launch) in list_unfinished_launches(context, node) {
            if !launches.iter().any(|(reported, _)| Some(reported.id) == launch) {
                self.end_node_launch(context, &attempt, node, MISSING_AFTER_RESTORE_CAUSE);
            }
        }
        record_node_recovery(context, node);
    }

    fn adopt_launch(&mut self, context: &mut LeaderContext<'_>, node: &NodeName, launch: &Launch) {
        let attempt = &launch.assignment.attempt;
        let known_run = context.state.runs.get(attempt);
        let is_new = known_run.is_none();
        let placement = &known_run.map_or(&launch.assignment, |run| &run.assignment).placement;
        let has_launch = known_run
            .and_then(|run| run.node_launches[run.find_launch_index(node)?].launch)
            .is_some();
        // Only a faulty agent reports a second launch of a run on `node`, or a launch whose
        // placement lacks `node`. Such a launch is stopped as an unknown launch.
        if has_launch || !placement.iter().any(|slice| slice.node == *node) {
            return;
        }
        context.log_run_command(
            attempt,
            RunCommand::Adopt { node: node.clone(), launch: launch.clone() },
        );
        if !is_new {
            return;
        }
        self.track_run(context, attempt, None);
        // Each other node either has not reported yet, or has reported without this launch.
        for slice in launch.assignment.placement.iter().filter(|slice| slice.node != *node) {
            if context
                .state
                .nodes
                .get(&slice.node)
                .is_none_or(|other_node| other_node.first_unknown_launch.is_none())
            {
                self.end_node_launch(context, attempt, &slice.node, MISSING_AFTER_RESTORE_CAUSE);
            }
        }
    }

    pub fn start_fence_timer(&self, context: &mut LeaderContext<'_>, node: &NodeName) {
        let recovery = &context.get_policy().recovery;
        if !recovery.fence_command.is_empty() && !self.is_node_registered(node) {
            context.set_timer_if_earlier(Timer::Fence(node.clone()), recovery.fence_after);
        }
    }

    /// Whether the node is unreachable and may have running jobs.
    fn needs_fence(&self, context: &LeaderContext<'_>, name: &NodeName) -> bool {
        let has_jobs =
            |node: &Node| !node.launches.is_empty() || node.first_unknown_launch.is_some();
        context.state.nodes.get(name).is_some_and(|node| has_jobs(node))
            && !self.is_node_registered(name)
    }

    pub fn iter_fence_alerts(&self, context: &LeaderContext<'_>) -> impl Iterator<Item = String> {
        (self.agents.iter())
            .filter(|(name, agent)| agent.has_fence_failed && self.needs_fence(context, name))
            .map(|(name, _)| format!("the fencing command has failed for node {name}"))
    }

    pub fn fence_node(&mut self, context: &mut LeaderContext<'_>, name: &NodeName) {
        let command = context.get_policy().recovery.fence_command.clone();
        if !self.needs_fence(context, name) || command.is_empty() {
            return;
        }
        let Some(agent) = self.get_agent_mut(context, name).filter(|agent| !agent.is_fencing)
        else {
            return;
        };
        agent.is_fencing = true;
        context.outputs.push(SiteOutput::Fence { node: name.clone(), command });
    }

    pub fn handle_fence_result(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        succeeded: bool,
    ) {
        let Some(agent) = self.get_agent_mut(context, node).filter(|agent| agent.is_fencing) else {
            return;
        };
        (agent.is_fencing, agent.has_fence_failed) = (false, !succeeded);
        if succeeded {
            self.mark_node_lost(context, node, "it went silent and was fenced");
        } else {
            self.start_fence_timer(context, node);
        }
    }
}

/// Returns the unfinished launches on `node`. Unlike `Node::launches`, includes those whose id was
/// lost in a restore.
pub(crate) fn list_unfinished_launches(
    context: &LeaderContext<'_>,
    node: &NodeName,
) -> Vec<(AttemptId, Option<LaunchId>)> {
    let on_node = context.state.runs.iter().filter_map(|(attempt, run)| {
        let node_launch = &run.node_launches[run.find_launch_index(node)?];
        (!node_launch.phase.is_ended()).then(|| (attempt.clone(), node_launch.launch))
    });
    on_node.collect()
}

pub(crate) fn handle_late_result_ack(context: &mut LeaderContext<'_>, attempt: &AttemptId) {
    let orphaned_launch = context.state.nodes.iter().find_map(|(name, node)| {
        let (launch, _) = node
            .orphaned_launches
            .iter()
            .find(|(_, orphaned)| orphaned.as_ref() == Some(attempt))?;
        Some((name.clone(), *launch))
    });
    if let Some((name, launch)) = orphaned_launch {
        acknowledge_launch_exit(context, &name, launch);
    }
}

fn acknowledge_launch_exit(context: &mut LeaderContext<'_>, name: &NodeName, launch: LaunchId) {
    if context
        .state
        .nodes
        .get(name)
        .is_some_and(|node| node.orphaned_launches.contains_key(&launch))
    {
        context.log_command(Command::Node(name.clone(), NodeCommand::Reconcile(launch)));
    }
    context.send_to_agent(name, ServerToAgentMessage::AcknowledgeExit(launch));
}

fn record_node_recovery(context: &mut LeaderContext<'_>, node: &NodeName) {
    if context.state.nodes.get(node).is_some_and(|node| node.first_unknown_launch.is_some()) {
        context.log_command(Command::Node(node.clone(), NodeCommand::RecoveryReported));
        if !context.state.is_awaiting_agents() {
            context.request_recovery_reports(context.intervals.resend);
        }
    }
}

const MISSING_AFTER_RESTORE_CAUSE: &str =
    "the site was restored from a backup, and the node no longer has it";
