//! The amounts that a job makes unavailable to other jobs: its request, or with exclusive placement
//! the CPUs, memory and GPUs of its entire nodes.

use std::array;

use hansa_model::{BlockedResources, ByteSize, EquivalenceClass, Invariant, Placement};

use crate::Scheduler;
use crate::node::{EXCLUSIVE_NODE_CPUS, Partition};
use crate::node_table::{NodeAmounts, NodeTable};
use crate::profile::ProfileUpdate;
use crate::request::{CPU_INDEX, GPU_INDEX, MEM_INDEX, ResourceCatalog, get_amount};

/// The resource names of the elements of a `BlockedAmounts`.
pub const BLOCKED_RESOURCE_NAMES: [&str; 4] = ["ncpus", "mem", "ngpus", "disk"];
const DISK_INDEX: usize = 3;

/// Amounts of CPUs, memory, GPUs and disk. Disk is the sum of the `scratch_*` resources.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct BlockedAmounts(pub [u64; 4]);

impl BlockedAmounts {
    pub const UNLIMITED: Self = Self([u64::MAX; 4]);

    /// Sums `amounts`, which are pairs of an index into `catalog.consumables` and an amount.
    pub fn from_consumables(
        catalog: &ResourceCatalog,
        amounts: impl IntoIterator<Item = (usize, u64)>,
    ) -> Self {
        let mut sums = [0_u64; 4];
        for (resource, amount) in amounts {
            let name = catalog.consumables.get(resource);
            if resource <= GPU_INDEX || name.is_some_and(|name| name.starts_with("scratch_")) {
                let sum = &mut sums[resource.min(DISK_INDEX)];
                *sum = sum.saturating_add(amount);
            }
        }
        Self(sums)
    }

    /// Returns the amounts that an exclusive job blocks on a node with `capacity`. Disk always
    /// counts as requested, since a node's scratch capacity may be shared with other nodes.
    pub fn from_exclusive_node(capacity: &[u64]) -> Self {
        let is_blocked = |index| index <= GPU_INDEX && Invariant::LendingLimit.is_enforced();
        Self(array::from_fn(|index| {
            capacity.get(index).copied().filter(|_| is_blocked(index)).unwrap_or(0)
        }))
    }

    /// Applies `operation` to each pair of elements of `self` and `other`.
    pub fn combine_with(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self(array::from_fn(|index| operation(self.0[index], other.0[index])))
    }

    pub fn fits_within(self, budget: Self) -> bool {
        self.0.iter().zip(budget.0).all(|(amount, max_amount)| *amount <= max_amount)
    }

    /// Returns the largest fraction of an element of `budget` that `self` takes.
    pub fn compute_dominant_share(self, budget: Self) -> f64 {
        let pairs = self.0.into_iter().zip(budget.0);
        pairs
            .map(|(amount, max_amount)| amount as f64 / max_amount.max(1) as f64)
            .fold(0.0, f64::max)
    }

    pub fn apply_update(&mut self, update: ProfileUpdate, amounts: Self) {
        for (sum, amount) in self.0.iter_mut().zip(amounts.0) {
            update.apply_amount(sum, amount);
        }
    }
}

impl NodeTable {
    /// Returns the amounts that an allocation or a reservation of `node_amounts` blocks.
    pub fn compute_blocked_amounts(&self, node_amounts: &NodeAmounts) -> BlockedAmounts {
        let mut total = BlockedAmounts::default();
        for (node_index, amounts) in node_amounts {
            let mut blocked =
                BlockedAmounts::from_consumables(&self.catalog, amounts.iter().copied());
            if get_amount(amounts, CPU_INDEX) >= EXCLUSIVE_NODE_CPUS {
                let capacity = &self.nodes[*node_index].main.capacity;
                blocked.0[CPU_INDEX] = 0;
                blocked =
                    blocked.combine_with(BlockedAmounts::from_exclusive_node(capacity), u64::max);
            }
            total = total.combine_with(blocked, u64::saturating_add);
        }
        total
    }
}

impl Scheduler {
    /// Returns the resources that a job of `class` blocks on `placement`, or `None` if they equal
    /// its request.
    pub fn compute_blocked_resources(
        &self,
        class: &EquivalenceClass,
        placement: &Placement,
    ) -> Option<BlockedResources> {
        let request = &class.request;
        if !request.place.exclusive && request.get_vm_mode().is_none()
            || self.get_queue_partition(&class.queue) == Partition::Admin
            || self.is_cluster_vm(class)
        {
            return None;
        }
        let node_amounts =
            self.node_table.compute_node_amounts(request, placement, request.place.exclusive);
        let BlockedAmounts(amounts) = self.node_table.compute_blocked_amounts(&node_amounts);
        let requested = BlockedResources::from(request);
        let blocked = BlockedResources {
            ncpus: amounts[CPU_INDEX].max(requested.ncpus),
            mem: ByteSize(amounts[MEM_INDEX]).max(requested.mem),
            ngpus: amounts[GPU_INDEX].max(requested.ngpus),
        };
        (blocked != requested).then_some(blocked)
    }
}
