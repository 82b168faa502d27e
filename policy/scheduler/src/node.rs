//! A node's resources, from its agent and the policy, and its usage profiles.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::policy::{GlobPattern, Policy, parse_amount};
use hansa_model::{
    Hardware, MaintenanceWindow, NodeName, ReservationNumber, Resources, Text, UserName, Version,
};

use crate::profile::ResourceProfile;
use crate::request::{CPU_INDEX, GPU_INDEX, ResourceCatalog};

/// CPU amount allocated to an exclusive job. It exceeds any node's capacity, even if the node later
/// gains CPUs.
pub const EXCLUSIVE_NODE_CPUS: u64 = 1 << 50;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeInfo {
    pub hardware: Hardware,
    /// Whether the node is connected, healthy and not drained.
    pub is_available: bool,
    /// Whether the node is connected, so that its jobs can be preempted or resumed.
    pub is_reachable: bool,
    pub maintenance: Option<MaintenanceWindow>,
    pub is_in_maintenance_queue: bool,
    /// The newest job format version that the node can run.
    pub version: Version,
    /// Accounts whose launches have failed on this node. Their jobs are temporarily placed
    /// elsewhere.
    pub cooldown_accounts: BTreeSet<UserName>,
}

/// The partition of node resources that a queue's jobs use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Partition {
    Main,
    /// The same resources as `Main`, on nodes assigned to the maintenance queue.
    Maintenance,
    Admin,
    Reservation(ReservationNumber),
}

impl Partition {
    pub fn is_subject_to_maintenance(self) -> bool {
        matches!(self, Self::Main | Self::Reservation(_))
    }
}

/// One node's part of a partition. Both vectors are indexed like [`ResourceCatalog::consumables`].
#[derive(Clone, Debug, Default)]
pub struct NodePartition {
    pub capacity: Vec<u64>,
    pub profiles: Vec<ResourceProfile>,
}

impl NodePartition {
    pub fn new(capacity: Vec<u64>) -> Self {
        Self { profiles: vec![ResourceProfile::default(); capacity.len()], capacity }
    }

    pub fn get_free_amount(&self, resource: usize) -> u64 {
        self.capacity[resource].saturating_sub(self.profiles[resource].get_total_allocated())
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: NodeName,
    pub info: NodeInfo,
    /// Load average multiplied by 100.
    pub load: u32,
    pub collected: Resources,
    pub attributes: Resources,
    pub main: NodePartition,
    pub admin: NodePartition,
    pub reserved: BTreeMap<ReservationNumber, NodePartition>,
    /// Value of the round-robin counter when the node last received a job.
    pub round_robin_sequence: u64,
    /// The node's sort key in `NodeTable::free_nodes`, or `None` if the node is not in
    /// `free_nodes`.
    pub free_index_key: Option<u64>,
}

impl Node {
    /// Creates a node with no hardware information and zero capacity.
    pub fn new(name: NodeName, catalog: &ResourceCatalog) -> Self {
        let empty = NodePartition::new(vec![0; catalog.consumables.len()]);
        Self {
            name,
            info: NodeInfo::default(),
            load: 0,
            collected: Resources::new(),
            attributes: Resources::new(),
            main: empty.clone(),
            admin: empty,
            reserved: BTreeMap::new(),
            round_robin_sequence: 0,
            free_index_key: None,
        }
    }

    /// Recomputes attributes and capacities from the hardware, the collectors and the policy.
    pub fn recompute_resources(&mut self, policy: &Policy, catalog: &ResourceCatalog) {
        let hardware = &self.info.hardware;
        let mut attributes = Resources::new();
        attributes.insert("host".into(), hardware.host.clone());
        if let Some(gpu) = hardware.gpus.iter().min_by_key(|gpu| gpu.mem) {
            attributes.insert("gpu_mem".into(), gpu.mem.to_string().into());
            attributes.insert("gpu_model".into(), gpu.model.clone());
        }
        attributes.extend(hardware.resources.clone().into_iter().chain(self.collected.clone()));
        let mut oversubscribe = 1;
        for rule in policy
            .nodes
            .iter()
            .filter(|rule| GlobPattern::matches_any(&rule.names, self.name.as_str()))
        {
            attributes
                .extend(rule.resources.iter().map(|(name, value)| (name.clone(), value.0.clone())));
            oversubscribe = rule.oversubscribe.map_or(oversubscribe, |factor| factor.get().into());
        }
        attributes.insert("vnode".into(), self.name.as_str().into());

        let built_in_amounts =
            [self.get_core_count() * oversubscribe, hardware.mem.0, hardware.gpus.len() as u64];
        let get_attribute_amount =
            |name: &Text| attributes.get(name).and_then(|value| parse_amount(value)).unwrap_or(0);
        let other_amounts = catalog.consumables[GPU_INDEX + 1..].iter().map(get_attribute_amount);
        self.main.capacity = built_in_amounts.into_iter().chain(other_amounts).collect();
        let slot = policy.scheduling.admin_slot;
        self.admin.capacity[CPU_INDEX..GPU_INDEX].copy_from_slice(&[slot.ncpus.into(), slot.mem.0]);
        self.attributes = attributes;
    }

    /// Returns the CPU count before oversubscription: zero for a submit host or a removed node.
    pub fn get_core_count(&self) -> u64 {
        self.info.hardware.ncpus.into()
    }

    /// Whether jobs of `partition` may be placed on this node in its current state.
    pub fn is_available_to(&self, partition: Partition) -> bool {
        let is_in_maintenance_queue = self.info.is_in_maintenance_queue;
        self.info.is_available
            && (partition == Partition::Admin
                || is_in_maintenance_queue == (partition == Partition::Maintenance))
    }

    pub fn can_run_jobs_of(&self, account: &UserName) -> bool {
        self.info.hardware.only_user.as_ref().is_none_or(|only_user| only_user == account)
    }

    pub fn is_in_cooldown_for(&self, account: &UserName) -> bool {
        self.info.cooldown_accounts.contains(account)
    }

    pub fn get_partition(&self, partition: Partition) -> Option<&NodePartition> {
        match partition {
            Partition::Main | Partition::Maintenance => Some(&self.main),
            Partition::Admin => Some(&self.admin),
            Partition::Reservation(number) => self.reserved.get(&number),
        }
    }

    pub fn get_partition_mut(&mut self, partition: Partition) -> Option<&mut NodePartition> {
        match partition {
            Partition::Main | Partition::Maintenance => Some(&mut self.main),
            Partition::Admin => Some(&mut self.admin),
            Partition::Reservation(number) => self.reserved.get_mut(&number),
        }
    }
}
