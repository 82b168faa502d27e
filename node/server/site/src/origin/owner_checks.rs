//! Withholds the jobs of an owner whose account is locked or has expired at this site. A peer runs
//! them under its own account, so no launch there would detect it.
//!
//! An owner is checked only while it has grantable jobs in an exported queue. Its jobs are not
//! advertised until the first check has completed. Later checks do not delay them.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::ServerToAgentMessage;
use hansa_model::{
    ClassId, DurationMs, EquivalenceClass, NodeName, TimestampMs, UserName, Version,
    escape_controls,
};

use super::comment::can_run_remotely;
use super::{GridView, Origin};
use crate::context::{LeaderContext, Timer};

/// How long the result of a check is cached.
const CHECK_INTERVAL: DurationMs = DurationMs::from_secs(10);
/// How long a check waits for the agents' responses, and a new leader for an agent to register.
const CHECK_TIMEOUT: DurationMs = DurationMs::from_secs(3);
/// The maximum number of submit hosts per check. The submit host is user-supplied.
const MAX_SUBMIT_HOSTS: usize = 8;

#[derive(Default)]
pub(super) struct OwnerChecks {
    by_owner: BTreeMap<UserName, OwnerCheck>,
    /// The monotonic time until which a new leader waits for an agent to register.
    registration_deadline: TimestampMs,
}

#[derive(Default)]
struct OwnerCheck {
    /// The owner's classes that have grantable jobs in an exported queue.
    classes: BTreeSet<ClassId>,
    /// The nodes that the latest check was sent to.
    queried_nodes: BTreeSet<NodeName>,
    /// The queried nodes that have yet to respond. Cleared by the timeout.
    awaited_nodes: BTreeSet<NodeName>,
    /// The nodes that report the account as disabled, each with the cause.
    disabled_causes: BTreeMap<NodeName, String>,
    has_completed: bool,
}

impl OwnerChecks {
    pub fn start_registration_period(&mut self, context: &LeaderContext<'_>) {
        self.registration_deadline = context.now.monotonic + CHECK_TIMEOUT;
    }

    /// Whether a check of `owner` has completed or timed out.
    pub fn is_owner_checked(&self, owner: &UserName) -> bool {
        self.by_owner.get(owner).is_some_and(|check| check.has_completed)
    }

    /// Returns a node that reports the owner of `class` as disabled, and the cause, if the jobs of
    /// `class` are withheld for it.
    pub fn find_disabled_cause(
        &self,
        context: &LeaderContext<'_>,
        class: &EquivalenceClass,
    ) -> Option<(&NodeName, &String)> {
        let cause = self.by_owner.get(&class.owner.name)?.disabled_causes.first_key_value();
        cause.filter(|_| context.is_queue_exported(&class.queue))
    }
}

impl Origin {
    /// Starts a check of each owner of a changed class that has no cached result.
    pub fn check_new_owners(&mut self, context: &mut LeaderContext<'_>, grid: GridView<'_>) {
        let mut new_owners = Vec::new();
        for id in &self.changed_classes {
            let Some(class_queue) = self.class_queues.get(id) else { continue };
            let class = &class_queue.mapped_class.class;
            let needs_check = class_queue.total > 0 && can_run_remotely(context, class);
            match self.owner_checks.by_owner.get_mut(&class.owner.name) {
                Some(check) if needs_check => _ = check.classes.insert(*id),
                Some(check) => _ = check.classes.remove(id),
                None if needs_check => {
                    let check = OwnerCheck { classes: [*id].into(), ..OwnerCheck::default() };
                    self.owner_checks.by_owner.insert(class.owner.name.clone(), check);
                    new_owners.push(class.owner.name.clone());
                }
                None => {}
            }
        }
        for owner in new_owners {
            self.start_owner_check(context, grid, &owner);
        }
    }

    /// Repeats the checks for which no agent was available.
    pub fn retry_owner_checks(&mut self, context: &mut LeaderContext<'_>, grid: GridView<'_>) {
        let checks = self.owner_checks.by_owner.iter();
        let unsent_checks = checks.filter(|(_, check)| check.queried_nodes.is_empty());
        for owner in Vec::from_iter(unsent_checks.map(|(owner, _)| owner.clone())) {
            self.start_owner_check(context, grid, &owner);
        }
    }

    /// Ends the check of `owner` that has timed out, or starts the next one.
    pub fn handle_owner_check_timer(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        owner: &UserName,
    ) {
        match self.owner_checks.by_owner.get(owner) {
            Some(check) if check.awaited_nodes.is_empty() => {
                self.start_owner_check(context, grid, owner)
            }
            Some(_) => self.complete_owner_check(context, owner),
            None => {}
        }
    }

    /// Records the response of `node`, which has a `disabled_cause` if `owner` is locked or has
    /// expired. A response after the timeout still applies.
    pub fn record_owner_check(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        owner: &UserName,
        disabled_cause: Option<&str>,
    ) {
        let check = self.owner_checks.by_owner.get_mut(owner);
        let Some(check) = check.filter(|check| check.queried_nodes.contains(node)) else { return };
        let previous_cause = match disabled_cause {
            Some(cause) => check.disabled_causes.insert(node.clone(), escape_controls(cause)),
            None => check.disabled_causes.remove(node),
        };
        if check.awaited_nodes.remove(node) && check.awaited_nodes.is_empty() {
            self.complete_owner_check(context, owner);
        }
        if previous_cause.is_some() != disabled_cause.is_some() {
            self.update_owner_classes(context, owner);
        }
    }

    fn start_owner_check(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        owner: &UserName,
    ) {
        let nodes = self.select_checking_nodes(context, grid, owner);
        let registration_wait =
            self.owner_checks.registration_deadline.duration_since(context.now.monotonic);
        let Some(check) = self.owner_checks.by_owner.get_mut(owner) else { return };
        let timer = Timer::OwnerCheck(owner.clone());
        check.awaited_nodes.clone_from(&nodes);
        check.queried_nodes.clone_from(&nodes);
        let is_unregistered = |node| grid.executor.get_node_version(node).is_none();
        if check.classes.is_empty() {
            self.complete_owner_check(context, owner);
            self.owner_checks.by_owner.remove(owner);
        } else if !nodes.is_empty() {
            for node in &nodes {
                context.send_to_agent(node, ServerToAgentMessage::CheckAccount(owner.clone()));
            }
            context.start_timer(timer, CHECK_TIMEOUT);
        } else if registration_wait > DurationMs::ZERO
            && context.state.nodes.keys().any(is_unregistered)
        {
            context.start_timer(timer, registration_wait);
        } else {
            self.complete_owner_check(context, owner);
        }
    }

    /// Returns the file agent for the next job of each class of `owner`. Another agent replaces one
    /// that is unreachable or too old.
    fn select_checking_nodes(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        owner: &UserName,
    ) -> BTreeSet<NodeName> {
        let mut submit_hosts = BTreeSet::new();
        for id in self.owner_checks.by_owner.get(owner).iter().flat_map(|check| &check.classes) {
            let number = self.class_queues.get(id).and_then(|queue| queue.jobs.keys().next());
            if let Some(view) = number.and_then(|&number| context.state.find_job(number)) {
                submit_hosts.insert(&view.spec.files.submit_host);
            }
        }
        let find_agent = |host: &str| {
            grid.executor.find_file_agent(context, host, owner, Version::ACCOUNT_CHECKS).cloned()
        };
        let submit_hosts = submit_hosts.into_iter().take(MAX_SUBMIT_HOSTS);
        submit_hosts.filter_map(|host| find_agent(host).or_else(|| find_agent(""))).collect()
    }

    fn complete_owner_check(&mut self, context: &mut LeaderContext<'_>, owner: &UserName) {
        let Some(check) = self.owner_checks.by_owner.get_mut(owner) else { return };
        check.awaited_nodes.clear();
        if !std::mem::replace(&mut check.has_completed, true) {
            self.changed_classes.extend(&check.classes);
        }
        let timer = Timer::OwnerCheck(owner.clone());
        // `retry_owner_checks` repeats a check that had no agent.
        match check.queried_nodes.is_empty() {
            true => context.timers.cancel_timer(timer),
            false => context.start_timer(timer, CHECK_INTERVAL),
        }
        let cause_count = check.disabled_causes.len();
        check.disabled_causes.retain(|node, _| check.queried_nodes.contains(node));
        if check.disabled_causes.len() < cause_count {
            self.update_owner_classes(context, owner);
        }
    }

    /// Blocks or unblocks the classes of `owner`, whose check has a new result.
    fn update_owner_classes(&mut self, context: &mut LeaderContext<'_>, owner: &UserName) {
        let class_queues = self.class_queues.iter();
        let owned = class_queues.filter(|(_, queue)| queue.mapped_class.class.owner.name == *owner);
        for id in Vec::from_iter(owned.map(|(&id, _)| id)) {
            self.apply_grid_limit(context, id);
        }
    }
}
