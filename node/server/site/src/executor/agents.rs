//! Tracks agent connections and the availability of each node for scheduling.

use std::collections::BTreeSet;

use hansa_api::{
    AgentConfig, AgentToServerMessage, Launch, LaunchStatus, NodeReport, RegisterPage,
    ServerToAgentMessage,
};
use hansa_model::vm::VM_CLUSTER_RESOURCE;
use hansa_model::{
    AttemptControl, AttemptId, DurationMs, Hardware, Invariant, LaunchId, NodeName, NodeRole,
    TimestampMs, UserName, Version,
};
use hansa_protocol::DispatchMessage;
use hansa_scheduler::{NodeInfo, Scheduler};

use super::Executor;
use super::cluster_vms::list_ready_clusters;
use super::launch::find_launch_attempt;
use super::pool_cleanup::record_output_delivery;
use crate::context::{LeaderContext, Timer};
use crate::record::{Command, NodeCommand};
use crate::state::Node;

#[derive(Default)]
pub(crate) struct AgentSession {
    is_connected: bool,
    /// The format version of the last connection.
    version: Version,
    /// The agent has accepted the site's epoch and reported its launches.
    has_registered: bool,
    /// The agent has not yet responded to the last configuration message.
    is_registration_pending: bool,
    /// The launches received so far in a paged registration.
    reported_launches: Vec<(Launch, LaunchStatus)>,
    pub last_contact: Option<TimestampMs>,
    pub report: NodeReport,
    /// Running launches that the site does not know. The node is unavailable until they are
    /// stopped.
    pub(super) unknown_launches: BTreeSet<LaunchId>,
    is_cooling_down: bool,
    pub(super) is_fencing: bool,
    /// Whether fencing has failed since the agent last connected.
    pub(super) has_fence_failed: bool,
}

impl AgentSession {
    fn get_next_page(&self) -> RegisterPage {
        RegisterPage { after: self.reported_launches.last().map(|(launch, _)| launch.id) }
    }

    pub fn is_registered(&self) -> bool {
        self.has_registered && !self.is_fencing
    }
}

impl Executor {
    pub(super) fn get_agent_mut(
        &mut self,
        context: &LeaderContext<'_>,
        node: &NodeName,
    ) -> Option<&mut AgentSession> {
        context.state.nodes.get(node)?;
        Some(self.agents.entry(node.clone()).or_default())
    }

    pub fn is_node_registered(&self, node: &NodeName) -> bool {
        self.agents.get(node).is_some_and(AgentSession::is_registered)
    }

    /// Returns the format version of the connection to `node`, if its agent is registered.
    pub fn get_node_version(&self, node: &NodeName) -> Option<Version> {
        let agent = self.agents.get(node).filter(|agent| agent.is_registered());
        agent.map(|agent| agent.version)
    }

    /// Returns the last contact with an unreachable `node`, or the time of this leader's election
    /// if there was none.
    pub(super) fn get_node_unreachable_since(
        &self,
        context: &LeaderContext<'_>,
        node: &NodeName,
    ) -> Option<TimestampMs> {
        let last_contact = self.agents.get(node).and_then(|agent| agent.last_contact);
        (!self.is_node_registered(node)).then(|| last_contact.unwrap_or(context.elected_at.wall))
    }

    pub fn handle_agent_up(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        version: Version,
    ) {
        if let Some(agent) = self.get_agent_mut(context, node) {
            (agent.is_connected, agent.has_registered, agent.has_fence_failed) =
                (true, false, false);
            agent.version = version;
            self.update_availability(context, node);
            self.configure_agent(context, node);
        }
    }

    pub fn configure_agent(&mut self, context: &mut LeaderContext<'_>, node: &NodeName) {
        if let Some(agent) = self.get_agent_mut(context, node) {
            (agent.is_registration_pending, agent.reported_launches) = (true, Vec::new());
            self.resend_to_agent(context, node, context.intervals.resend);
        }
    }

    pub fn resend_to_agent(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        retry_delay: DurationMs,
    ) {
        let Some(agent) = self.get_agent_mut(context, node).filter(|agent| agent.is_connected)
        else {
            return;
        };
        let build_stop_message = |&launch| ServerToAgentMessage::UpdateControl {
            launch,
            control: AttemptControl { stop: true, ..AttemptControl::default() },
        };
        let mut messages: Vec<_> = agent.unknown_launches.iter().map(build_stop_message).collect();
        let page = Some(agent.get_next_page());
        // Without a valid policy the agent keeps its current configuration and receives no new
        // jobs.
        if agent.is_registration_pending && context.verifier.is_ok() {
            let policy = context.get_policy();
            let single_user = policy.users.single_user.clone();
            let site = Some(context.state.name.clone());
            let config =
                AgentConfig { execution: policy.execution.clone().into(), single_user, site };
            messages.push(ServerToAgentMessage::Configure {
                epoch: context.state.epoch,
                config,
                page,
            });
        }
        if !messages.is_empty() {
            context.start_timer(Timer::Agent(node.clone()), retry_delay);
        }
        for message in messages {
            context.send_to_agent(node, message);
        }
    }

    pub fn handle_agent_down(&mut self, context: &mut LeaderContext<'_>, node: &NodeName) {
        let Some(agent) = self.get_agent_mut(context, node) else { return };
        let was_registered = std::mem::take(&mut agent.has_registered);
        agent.is_connected = false;
        self.update_availability(context, node);
        self.start_fence_timer(context, node);
        if was_registered {
            for attempt in &list_attempts_on_node(context, node) {
                self.send_status(context, attempt);
            }
            if !Invariant::AgentConfirmsExit.is_enforced() {
                self.mark_node_lost(context, node, "it went silent");
            }
        }
    }

    pub fn handle_agent_message(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        message: AgentToServerMessage,
    ) {
        let now = context.now.wall;
        let Some(agent) = self.get_agent_mut(context, node) else { return };
        agent.last_contact = Some(now);
        let is_active = agent.is_connected && !agent.is_fencing;
        match message {
            AgentToServerMessage::Register { epoch, hardware, launches, page, has_more }
                if is_active && epoch == context.state.epoch =>
            {
                self.handle_registration_page(context, node, hardware, launches, page, has_more);
            }
            AgentToServerMessage::Account { account, error, .. } => {
                self.handle_account_check(context, node, &account, error)
            }
            AgentToServerMessage::AccountCleaned { lease, error } => {
                self.handle_cleanup_result(context, node, &lease, error)
            }
            AgentToServerMessage::Hardware(hardware) if is_active => {
                self.record_hardware(context, node, hardware)
            }
            AgentToServerMessage::Register { .. } | AgentToServerMessage::Hardware(_) => {}
            AgentToServerMessage::LaunchStatus { launch, status } => {
                self.handle_launch_report(context, node, launch, status)
            }
            AgentToServerMessage::Renew { launch, token } => {
                if let Some(attempt) = find_launch_attempt(context, node, launch).cloned() {
                    let origin = attempt.job.site.clone();
                    context.send_to_site(
                        &origin,
                        DispatchMessage::Renew { attempt, node: node.clone(), launch, token },
                    );
                }
            }
            AgentToServerMessage::Node(report) => self.handle_node_report(context, node, report),
            AgentToServerMessage::StageOutCompleted(attempt)
                if !context.has_attempt_node(&attempt, node) => {}
            AgentToServerMessage::StageOutCompleted(attempt) => {
                record_output_delivery(context, node, &attempt);
                context.send_to_site(
                    &attempt.job.site.clone(),
                    DispatchMessage::StageOutCompleted(attempt),
                );
            }
        }
    }

    fn record_hardware(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        hardware: Hardware,
    ) {
        if context.state.nodes.get(node).is_some_and(|known| known.hardware != hardware) {
            self.update_node(context, node, NodeCommand::Hardware(hardware));
        }
    }

    fn handle_registration_page(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        hardware: Hardware,
        launches: Vec<(Launch, LaunchStatus)>,
        page: RegisterPage,
        has_more: bool,
    ) {
        let Some(agent) =
            self.get_agent_mut(context, node).filter(|agent| agent.get_next_page() == page)
        else {
            return;
        };
        agent.reported_launches.extend(launches);
        if has_more {
            agent.is_registration_pending = true;
            return self.resend_to_agent(context, node, context.intervals.resend);
        }
        let launches = std::mem::take(&mut agent.reported_launches);
        self.handle_registration(context, node, hardware, launches);
    }

    fn handle_registration(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        hardware: Hardware,
        launches: Vec<(Launch, LaunchStatus)>,
    ) {
        self.record_hardware(context, node, hardware);
        let Some(agent) = self.get_agent_mut(context, node) else { return };
        (agent.has_registered, agent.is_registration_pending) = (true, false);
        context.timers.cancel_timer(Timer::Fence(node.clone()));
        self.reconcile_after_restore(context, node, &launches);
        self.stop_orphaned_launches(context, node);
        for (launch, report) in launches {
            self.handle_launch_report(context, node, launch.id, report);
        }
        for attempt in list_attempts_on_node(context, node) {
            self.revoke_late_resumption(context, &attempt, node);
            self.send_run_control(context, &attempt, |name| name == node);
            self.send_status(context, &attempt);
        }
        self.update_availability(context, node);
    }

    fn handle_node_report(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        mut report: NodeReport,
    ) {
        for (launch, telemetry) in std::mem::take(&mut report.launches) {
            self.handle_telemetry(context, node, launch, telemetry);
        }
        context.scheduler.set_node_telemetry(node, report.load, &report.collected);
        let Some(agent) = self.get_agent_mut(context, node) else { return };
        let has_health_changed =
            agent.report.health_error.is_some() != report.health_error.is_some();
        let has_capacity_changed = agent.report.collected != report.collected;
        agent.report = report;
        if has_health_changed {
            self.update_availability(context, node);
        }
        if has_capacity_changed {
            self.invalidate_capacities(context);
        }
    }

    pub fn set_node_cooldown(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        is_cooling_down: bool,
    ) {
        let Some(agent) = self.get_agent_mut(context, node) else { return };
        agent.is_cooling_down = is_cooling_down;
        self.update_scheduler_node(context, node);
        if is_cooling_down {
            context.start_timer(Timer::NodeCooldown(node.clone()), context.intervals.resend);
        }
    }

    /// Logs a `command` that affects the capacity of `node`, and updates the scheduler.
    pub fn update_node(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        command: NodeCommand,
    ) {
        context.log_command(Command::Node(node.clone(), command));
        self.update_availability(context, node);
        self.invalidate_capacities(context);
    }

    pub(super) fn update_availability(&mut self, context: &mut LeaderContext<'_>, name: &NodeName) {
        self.has_availability_change = true;
        self.update_scheduler_node(context, name);
    }

    pub(super) fn update_scheduler_node(
        &mut self,
        context: &mut LeaderContext<'_>,
        name: &NodeName,
    ) {
        match self.build_node_info(context, name) {
            Some(info) => context.scheduler.set_node(name.clone(), info),
            None => {
                context.scheduler.remove_node(name);
                self.agents.remove(name);
                self.launch_failures.clear_node(name);
            }
        }
    }

    fn build_node_info(&self, context: &LeaderContext<'_>, name: &NodeName) -> Option<NodeInfo> {
        let node = context.state.nodes.get(name)?;
        let is_ready = |agent: &AgentSession| {
            agent.is_registered()
                && agent.report.health_error.is_none()
                && agent.unknown_launches.is_empty()
                && !agent.is_cooling_down
        };
        let mut hardware =
            Hardware { only_user: node.get_only_user().cloned(), ..node.hardware.clone() };
        hardware.resources.extend(
            list_ready_clusters(context, node).map(|queues| (VM_CLUSTER_RESOURCE.into(), queues)),
        );
        Some(NodeInfo {
            hardware,
            is_available: node.drain_reason.is_none()
                && self.agents.get(name).is_some_and(is_ready),
            is_reachable: self.is_node_registered(name),
            maintenance: node.maintenance,
            is_in_maintenance_queue: node.maintenance_queue,
            version: self.get_node_version(name).unwrap_or_default(),
            cooldown_accounts: self
                .launch_failures
                .get_excluded_accounts(name, context.now.monotonic),
        })
    }

    /// Copies this site's nodes to another `scheduler`, for a dry run of a policy.
    pub fn copy_nodes_to(&self, context: &LeaderContext<'_>, scheduler: &mut Scheduler) {
        for (name, agent) in &self.agents {
            if let Some(info) = self.build_node_info(context, name) {
                scheduler.set_node(name.clone(), info);
                scheduler.set_node_telemetry(name, agent.report.load, &agent.report.collected);
            }
        }
    }

    /// Returns whether a node's availability was updated since the last call.
    pub fn take_availability_change(&mut self) -> bool {
        std::mem::take(&mut self.has_availability_change)
    }

    pub fn get_drain_reason(&self, name: &NodeName, node: &Node) -> Option<String> {
        node.drain_reason.clone().or_else(|| self.agents.get(name)?.report.health_error.clone())
    }

    /// Returns the node of an agent that can open the files of `account`: an agent on `host` if
    /// `host` has one, otherwise any agent. Healthy nodes are preferred.
    ///
    /// An agent reports its own host name, so a compute node never displaces a login host.
    pub fn find_file_agent<'a>(
        &self,
        context: &'a LeaderContext<'_>,
        host: &str,
        account: &UserName,
        version: Version,
    ) -> Option<&'a NodeName> {
        type NodeEntry<'n> = (&'n NodeName, &'n Node);
        let nodes = context.state.nodes.iter().map(|(name, node)| (name, &**node));
        let eligible =
            nodes.filter(|(_, node)| node.get_only_user().is_none_or(|user| user == account));
        let is_login_host = |node| context.state.get_node_scope(node).role != NodeRole::Compute;
        let has_login_agent =
            eligible.clone().any(|(_, node)| node.hardware.host == host && is_login_host(node));
        let is_on_host = |(_, node): &NodeEntry<'a>| {
            node.hardware.host == host && (!has_login_agent || is_login_host(node))
        };
        let has_own_agent = eligible.clone().any(|entry| is_on_host(&entry));
        let mut candidates = eligible
            .filter(|entry| is_on_host(entry) || !has_own_agent)
            .filter(|(name, _)| self.get_node_version(name) >= Some(version));
        let is_healthy = |(name, node): &NodeEntry<'_>| {
            self.get_drain_reason(name, node).is_none()
                && !self.launch_failures.has_cooldown(name, account)
        };
        candidates.clone().find(is_healthy).or_else(|| candidates.next()).map(|(name, _)| name)
    }
}

pub(crate) fn list_attempts_on_node(
    context: &LeaderContext<'_>,
    node: &NodeName,
) -> Vec<AttemptId> {
    let launches = context.state.nodes.get(node).map(|node| node.launches.values());
    launches.into_iter().flatten().cloned().collect()
}
