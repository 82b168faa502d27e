//! The scheduler's state, and the methods that update its nodes and policy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_model::policy::{Policy, PreemptRule, QueueKind};
use hansa_model::vm::VmMode;
use hansa_model::{
    ClassId, DurationMs, EquivalenceClass, GroupName, NodeName, QueueName, ReservationNumber,
    Resources, SiteName, Text, TimestampMs, UserId, UserName,
};
use slab::Slab;

use crate::allocation::Allocation;
use crate::blocked_amounts::BlockedAmounts;
use crate::fairshare::ShareTree;
use crate::limits::{self, LimitCharge, LimitCounters};
use crate::node::Partition;
use crate::node_table::NodeTable;
use crate::pending::PendingClass;
use crate::planner::PlanRequest;
use crate::priority::UserPriority;
use crate::reservations::AdvanceReservation;
use crate::runtime_estimator::RuntimeEstimator;
use crate::selector::NodeSelector;
use crate::{
    AllocationId, DecayedUsage, MappedClass, NodeInfo, PendingReason, PluginError, SchedulerPlugin,
    dedicated,
};

pub struct Scheduler {
    pub(crate) site: SiteName,
    pub(crate) node_table: NodeTable,
    pub(crate) share_tree: ShareTree,
    pub(crate) runtime_estimator: RuntimeEstimator,
    pub(crate) limit_counters: LimitCounters,
    pub(crate) pending_classes: Slab<PendingClass>,
    pub(crate) class_keys: BTreeMap<ClassId, usize>,
    pub(crate) allocations: BTreeMap<AllocationId, Allocation>,
    pub(crate) allocation_ends: BTreeSet<(TimestampMs, AllocationId)>,
    pub(crate) last_allocation_id: AllocationId,
    pub(crate) suspended: BTreeSet<AllocationId>,
    /// Whether the last cycle left a job pending that may preempt.
    pub(crate) has_pending_preemptor: bool,
    pub(crate) advance_reservations: BTreeMap<ReservationNumber, AdvanceReservation>,
    pub(crate) plugin: Option<Box<dyn SchedulerPlugin>>,
    /// The error that last disabled the plugin.
    pub(crate) plugin_error: Option<PluginError>,
    /// Each user's priority terms, indexed by user index.
    pub(crate) user_priorities: Vec<UserPriority>,
    pub(crate) queue_generation: u64,
    /// Whether state has changed since the last cycle in a way that may affect scheduling.
    pub(crate) is_stale: bool,
    /// A counter that is incremented when a class is added or removed, or an allocation is
    /// released.
    pub(crate) job_change_count: u64,
    pub(crate) last_cycle_time: TimestampMs,
    pub(crate) wake_time: Option<TimestampMs>,
}

impl Scheduler {
    pub fn new(site: SiteName, policy: Arc<Policy>) -> Self {
        Self {
            share_tree: ShareTree::new(site.clone(), &policy.fairshare),
            site,
            node_table: NodeTable::new(policy),
            runtime_estimator: RuntimeEstimator::default(),
            limit_counters: LimitCounters::default(),
            pending_classes: Slab::new(),
            class_keys: BTreeMap::new(),
            allocations: BTreeMap::new(),
            allocation_ends: BTreeSet::new(),
            last_allocation_id: AllocationId::default(),
            suspended: BTreeSet::new(),
            has_pending_preemptor: false,
            advance_reservations: BTreeMap::new(),
            plugin: None,
            plugin_error: None,
            user_priorities: Vec::new(),
            queue_generation: 0,
            is_stale: false,
            job_change_count: 0,
            last_cycle_time: TimestampMs::default(),
            wake_time: None,
        }
    }

    /// Applies `policy` and recomputes the state of every node, reservation, running job and
    /// pending job.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.share_tree.set_config(&policy.fairshare);
        self.limit_counters.clear_allocations();
        let old_node_table = std::mem::replace(&mut self.node_table, NodeTable::new(policy));
        self.node_table.generation = old_node_table.generation + 1;
        for old_node in old_node_table.nodes {
            let node_index = self.node_table.get_or_insert_node(&old_node.name);
            self.node_table.update_node(node_index, |node| {
                (node.info, node.load, node.collected) =
                    (old_node.info, old_node.load, old_node.collected);
            });
        }
        let allocations = std::mem::take(&mut self.allocations);
        self.allocation_ends.clear();
        for (number, advance_reservation) in std::mem::take(&mut self.advance_reservations) {
            self.add_reservation(
                number,
                &advance_reservation.request,
                advance_reservation.placement,
                advance_reservation.start,
            );
        }
        for (id, allocation) in allocations {
            self.insert_allocation(id, allocation.spec);
        }
        self.recompile_classes(|_| true);
        self.is_stale = true;
    }

    pub(crate) fn recompile_classes(&mut self, predicate: impl Fn(&EquivalenceClass) -> bool) {
        let pending_classes = self
            .pending_classes
            .iter()
            .filter(|(_, pending_class)| predicate(&pending_class.mapped_class.class));
        let keys: Vec<_> = pending_classes.map(|(key, _)| key).collect();
        for key in keys {
            self.recompile_class(key);
        }
    }

    pub fn set_node(&mut self, name: NodeName, info: NodeInfo) {
        let node_index = self.node_table.get_or_insert_node(&name);
        if self.node_table.nodes[node_index].info == info {
            return;
        }
        let get_node_size = |scheduler: &Self| {
            BlockedAmounts::from_exclusive_node(
                &scheduler.node_table.nodes[node_index].main.capacity,
            )
        };
        let old_size = get_node_size(self);
        self.node_table.update_node(node_index, |node| node.info = info);
        self.is_stale = true;
        if get_node_size(self) != old_size {
            // An exclusive job on the node now blocks different amounts.
            let is_lent_on_node = |allocation: &Allocation| {
                allocation.lent_amounts.is_some()
                    && allocation.node_amounts.iter().any(|entry| entry.0 == node_index)
            };
            self.rebuild_allocations(is_lent_on_node, |_| {});
        }
    }

    /// Sets the groups of local `user`, which apply to all of the user's jobs in addition to each
    /// job's own group.
    pub fn set_user_groups(&mut self, user: &UserName, groups: &[GroupName]) {
        if self.share_tree.get_user_groups(user) == groups {
            return;
        }
        let owner = UserId { name: user.clone(), site: self.site.clone() };
        self.rebuild_allocations(
            |allocation| allocation.spec.mapped_class.class.owner == owner,
            |scheduler| scheduler.share_tree.set_user_groups(user, groups),
        );
        self.recompile_classes(|class| class.owner == owner);
    }

    pub fn remove_node(&mut self, name: &NodeName) {
        self.set_node_telemetry(name, 0, &Resources::new());
        self.set_node(name.clone(), NodeInfo::default());
    }

    /// Sets a node's load average, multiplied by 100, and the resources reported by its collectors.
    pub fn set_node_telemetry(&mut self, name: &NodeName, load: u32, collected: &Resources) {
        let node_index = self.node_table.get_or_insert_node(name);
        self.node_table.set_load(node_index, load);
        if self.node_table.nodes[node_index].collected != *collected {
            self.node_table.update_node(node_index, |node| node.collected = collected.clone());
            self.is_stale = true;
        }
    }

    /// Returns a node's resources from its agent, its collectors and the policy, excluding CPUs,
    /// memory and GPUs.
    pub fn get_node_resources(&self, name: &NodeName) -> Resources {
        let node_index = self.node_table.node_indexes.get(name);
        node_index
            .map(|&node_index| self.node_table.nodes[node_index].attributes.clone())
            .unwrap_or_default()
    }

    /// Sets the free count reported by the probe of licence `name`. While `free_count` is `None`,
    /// no job that needs the licence starts.
    pub fn set_free_licences(&mut self, name: &Text, free_count: Option<u64>) {
        let previous_count = match free_count {
            Some(free_count) => {
                self.limit_counters.probed_free_counts.insert(name.clone(), free_count)
            }
            None => self.limit_counters.probed_free_counts.remove(name),
        };
        self.is_stale |= previous_count != free_count;
    }

    /// Records entries of another site's [`DecayedUsage::build_report`]. Each replaces the previous
    /// entry for its user.
    pub fn set_remote_usage(
        &mut self,
        site: &SiteName,
        now: TimestampMs,
        usage: Vec<(UserId, u64)>,
    ) {
        for (id, used) in usage {
            self.share_tree.set_remote_usage(site, id, used, now);
        }
    }

    /// Returns each path in the share tree, with its target share and actual usage in thousandths.
    pub fn get_share_table(
        &self,
        now: TimestampMs,
        decayed_usage: &DecayedUsage,
    ) -> Vec<(String, u32, u32)> {
        self.share_tree.build_share_table(decayed_usage, now)
    }

    pub fn set_plugin(&mut self, plugin: Option<Box<dyn SchedulerPlugin>>) {
        (self.plugin, self.plugin_error, self.is_stale) = (plugin, None, true);
    }

    /// Returns plugin errors that need an operator's attention.
    pub fn get_alerts(&self) -> Vec<String> {
        let error = self.plugin_error.iter().map(|error| {
            format!("the scheduling script failed, so the built-in order was used: {error}")
        });
        error.chain(self.plugin.iter().flat_map(|plugin| plugin.get_alerts())).collect()
    }

    pub fn needs_cycle(&self, now: TimestampMs) -> bool {
        !self.is_idle()
            && (self.is_stale || self.wake_time.is_some_and(|wake_time| wake_time <= now))
    }

    /// Whether there are no pending or suspended jobs.
    pub(crate) fn is_idle(&self) -> bool {
        self.pending_classes.is_empty() && self.suspended.is_empty()
    }

    /// Returns the preemption rule of the class's queue. Remote jobs never preempt, since their
    /// claim could be rejected after the victim was preempted.
    pub(crate) fn get_preempt_rule(&self, class: &EquivalenceClass) -> Option<&PreemptRule> {
        self.get_policy()
            .queues
            .get(&class.queue)?
            .preempt
            .as_ref()
            .filter(|_| !self.is_remote_job(class))
    }

    /// Returns the next time at which a pending job may start without any event.
    pub fn get_next_wake_time(&self) -> Option<TimestampMs> {
        self.wake_time.filter(|_| !self.is_idle())
    }

    pub fn get_policy(&self) -> &Policy {
        &self.node_table.policy
    }

    pub(crate) fn is_remote_job(&self, class: &EquivalenceClass) -> bool {
        class.owner.site != self.site
    }

    /// Returns the maximum time that a job of `class` occupies its nodes: the walltime plus
    /// overhead.
    pub(crate) fn get_allocation_duration(&self, class: &EquivalenceClass) -> DurationMs {
        (class.request.walltime
            + self.get_policy().execution.get_max_overhead(&class.request, class.has_stage_in, ..))
        .max(DurationMs(1))
    }

    pub(crate) fn get_queue_partition(&self, queue: &QueueName) -> Partition {
        match (
            queue.to_reservation_number(),
            self.get_policy().queues.get(queue).map(|queue| queue.kind),
        ) {
            (Some(number), _) if self.advance_reservations.contains_key(&number) => {
                Partition::Reservation(number)
            }
            (_, Some(QueueKind::Admin)) => Partition::Admin,
            (_, Some(QueueKind::Maintenance)) => Partition::Maintenance,
            _ => Partition::Main,
        }
    }

    /// Whether `class` is a virtual cluster's VM. Such a VM only hosts the reservation's jobs,
    /// which are counted instead of the VM.
    pub(crate) fn is_cluster_vm(&self, class: &EquivalenceClass) -> bool {
        let has_reservation = class
            .queue
            .to_reservation_number()
            .is_some_and(|number| self.advance_reservations.contains_key(&number));
        has_reservation && matches!(class.request.get_vm_mode(), Some(VmMode::ClusterMember(_)))
    }

    pub(crate) fn build_queue_selector(&self, queue: &QueueName) -> NodeSelector {
        let nodes = self.get_policy().queues.get(queue).map(|queue| &queue.nodes);
        nodes.map(|nodes| self.node_table.catalog.build_selector(nodes)).unwrap_or_default()
    }

    pub(crate) fn build_plan_request(
        &self,
        mapped_class: &MappedClass,
    ) -> Result<PlanRequest, PendingReason> {
        let (class, queue) = (&mapped_class.class, &mapped_class.class.queue);
        self.check_site_allowed(class)?;
        let partition = self.get_queue_partition(queue);
        let mut start_range = (TimestampMs(i64::MIN), TimestampMs::NEVER);
        match (
            queue.to_reservation_number(),
            self.get_policy().queues.get(queue).map(|queue| queue.kind),
        ) {
            (_, kind) if self.is_remote_job(class) && kind != Some(QueueKind::Global) => {
                return Err(PendingReason::NoQueue(queue.clone()));
            }
            (Some(number), _) => {
                let advance_reservation = self
                    .advance_reservations
                    .get(&number)
                    .ok_or(PendingReason::ReservationOver(number))?;
                if class.request.place.exclusive && !advance_reservation.has_entire_nodes {
                    return Err(PendingReason::SharedReservation(number));
                }
                start_range = (
                    advance_reservation.start,
                    advance_reservation.start + advance_reservation.request.walltime,
                );
            }
            (None, None | Some(QueueKind::Routing)) => {
                return Err(PendingReason::NoQueue(queue.clone()));
            }
            (None, Some(_)) => {}
        }
        let mut compiled_request = self
            .node_table
            .catalog
            .compile_request(&class.request, &self.build_queue_selector(queue))?;
        compiled_request.is_exclusive |= partition == Partition::Admin;
        let is_dedicated =
            dedicated::is_dedicated_queue(&self.get_policy().scheduling.dedicated, queue);
        let (account, dedicated_queue) =
            (mapped_class.account.clone(), is_dedicated.then(|| queue.clone()));
        let (version, duration) = (class.version, self.get_allocation_duration(class));
        Ok(PlanRequest {
            compiled_request,
            partition,
            account,
            version,
            duration,
            dedicated_queue,
            start_range,
            limited_peer: self.find_limited_peer(class).cloned(),
        })
    }

    fn check_site_allowed(&self, class: &EquivalenceClass) -> Result<(), PendingReason> {
        class.request.sites.allows_site(&self.site).ok_or(PendingReason::SiteExcluded)
    }

    /// Checks that the policy would ever let a job of `class` start, given suitable nodes.
    pub fn check_policy_allows(
        &self,
        now: TimestampMs,
        class: &EquivalenceClass,
    ) -> Result<(), PendingReason> {
        self.check_site_allowed(class)?;
        let (policy, queue) = (self.get_policy(), &class.queue);
        limits::check_static_limits(&self.compute_limit_charges(class))?;
        let windows = &policy.scheduling.dedicated;
        match self.get_queue_partition(queue) {
            Partition::Main
                if !policy.queues.contains_key(queue)
                    && queue.to_reservation_number().is_none() =>
            {
                Err(PendingReason::NoQueue(queue.clone()))
            }
            Partition::Main
                if dedicated::find_earliest_start_for_queue(
                    windows,
                    queue,
                    now,
                    self.get_allocation_duration(class),
                )
                .is_none() =>
            {
                Err(PendingReason::NoSufficientInterval)
            }
            Partition::Reservation(number)
                if class.request.place.exclusive
                    && self
                        .advance_reservations
                        .get(&number)
                        .is_some_and(|reservation| !reservation.has_entire_nodes) =>
            {
                Err(PendingReason::SharedReservation(number))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn compute_limit_charges(&self, class: &EquivalenceClass) -> Vec<LimitCharge> {
        if self.is_cluster_vm(class) {
            return Vec::new();
        }
        let user = self.share_tree.format_user_name(&class.owner);
        limits::compute_limit_charges(
            &self.node_table,
            class,
            self.get_queue_partition(&class.queue),
            &user,
            &self.share_tree.list_groups(&class.owner, Some(class)),
        )
    }
}
