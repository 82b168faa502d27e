//! A site's node table and the indexes that speed up node searches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_model::policy::{NodeSelectionPolicy, Policy};
use hansa_model::{NodeName, Placement, ResourceRequest, TimestampMs};

use crate::blocked_amounts::BlockedAmounts;
use crate::empty_nodes::NodeTemplate;
use crate::lending::LendingCounters;
use crate::matcher::ChunkPlacement;
use crate::node::{EXCLUSIVE_NODE_CPUS, Node, Partition};
use crate::profile::ProfileUpdate;
use crate::request::{
    CPU_INDEX, CompiledRequest, GPU_INDEX, MEM_INDEX, ResourceCatalog, ResourceVector, add_amounts,
    get_amount,
};
use crate::selector::NodeSelector;

/// Resource amounts used on each node, by node index.
pub type NodeAmounts = Vec<(usize, ResourceVector)>;

#[derive(Debug)]
pub struct NodeTable {
    pub policy: Arc<Policy>,
    pub catalog: ResourceCatalog,
    /// The nodes by index. A node's index never changes, so allocations on a removed node remain
    /// valid.
    pub nodes: Vec<Node>,
    pub node_indexes: BTreeMap<NodeName, usize>,
    /// Nodes in the main partition that have a free CPU, in the order of the node selection policy.
    free_nodes: BTreeSet<(u64, usize)>,
    /// Sum of the free CPUs of `free_nodes`.
    pub free_cpus: u64,
    /// Sum of the capacities of all nodes, indexed like a `BlockedAmounts`.
    pub total_capacity: [u128; 4],
    pub lending_counters: LendingCounters,
    /// End time and node index of each maintenance window.
    pub maintenance_ends: BTreeSet<(TimestampMs, usize)>,
    /// For each selector in use, whether each node matches it.
    selector_matches: BTreeMap<Arc<NodeSelector>, Vec<bool>>,
    /// Whether any node has ever been restricted by account.
    pub has_account_restricted_nodes: bool,
    /// A counter that is incremented on each change that may make an unschedulable job schedulable.
    pub generation: u64,
    round_robin_counter: u64,
}

impl NodeTable {
    pub fn new(policy: Arc<Policy>) -> Self {
        Self {
            catalog: ResourceCatalog::new(&policy),
            policy,
            nodes: Vec::new(),
            node_indexes: BTreeMap::new(),
            free_nodes: BTreeSet::new(),
            free_cpus: 0,
            total_capacity: [0; 4],
            lending_counters: LendingCounters::default(),
            maintenance_ends: BTreeSet::new(),
            selector_matches: BTreeMap::new(),
            has_account_restricted_nodes: false,
            generation: 0,
            round_robin_counter: 0,
        }
    }

    pub fn get_or_insert_node(&mut self, name: &NodeName) -> usize {
        if let Some(&node_index) = self.node_indexes.get(name) {
            return node_index;
        }
        self.node_indexes.insert(name.clone(), self.nodes.len());
        self.nodes.push(Node::new(name.clone(), &self.catalog));
        for matches in self.selector_matches.values_mut() {
            matches.push(false);
        }
        self.nodes.len() - 1
    }

    /// Applies `edit` to a node and updates all derived state.
    pub fn update_node(&mut self, node_index: usize, edit: impl FnOnce(&mut Node)) {
        let get_maintenance_end = |node: &Node| Some((node.info.maintenance?.until?, node_index));
        self.remove_from_free_index(node_index);
        let node = &mut self.nodes[node_index];
        let sum_capacity = |node: &Node| {
            let capacity = node.main.capacity.iter().copied().enumerate();
            BlockedAmounts::from_consumables(&self.catalog, capacity).0.map(u128::from)
        };
        let old_capacity = sum_capacity(node);
        get_maintenance_end(node).map(|entry| self.maintenance_ends.remove(&entry));
        edit(node);
        node.recompute_resources(&self.policy, &self.catalog);
        for (index, amount) in sum_capacity(node).into_iter().enumerate() {
            self.total_capacity[index] = self.total_capacity[index] - old_capacity[index] + amount;
        }
        self.maintenance_ends.extend(get_maintenance_end(node));
        self.has_account_restricted_nodes |=
            node.info.hardware.only_user.is_some() || !node.info.cooldown_accounts.is_empty();
        for (selector, matches) in &mut self.selector_matches {
            matches[node_index] = selector.matches_node(&node.attributes);
        }
        self.generation += 1;
        self.add_to_free_index(node_index);
    }

    pub fn set_load(&mut self, node_index: usize, load: u32) {
        self.remove_from_free_index(node_index);
        self.nodes[node_index].load = load;
        self.add_to_free_index(node_index);
    }

    fn remove_from_free_index(&mut self, node_index: usize) {
        let node = &mut self.nodes[node_index];
        if let Some(sort_key) = node.free_index_key.take() {
            assert!(
                self.free_nodes.remove(&(sort_key, node_index)),
                "node {} is missing from free_nodes",
                node.name
            );
            self.free_cpus = self.free_cpus.strict_sub(node.main.get_free_amount(CPU_INDEX));
        }
    }

    fn add_to_free_index(&mut self, node_index: usize) {
        let node = &mut self.nodes[node_index];
        let free_cpu_count = node.main.get_free_amount(CPU_INDEX);
        if free_cpu_count == 0 || !node.is_available_to(Partition::Main) {
            return;
        }
        let sort_key = match self.policy.scheduling.node_choice {
            NodeSelectionPolicy::Pack => free_cpu_count,
            NodeSelectionPolicy::RoundRobin => node.round_robin_sequence,
            // A recently started job is not reflected in the load average yet.
            NodeSelectionPolicy::LeastLoad => {
                let allocated_load = node.main.profiles[CPU_INDEX].get_total_allocated() * 100;
                allocated_load.max(node.load.into()) * 100 / node.get_core_count()
            }
        };
        node.free_index_key = Some(sort_key);
        self.free_nodes.insert((sort_key, node_index));
        self.free_cpus += free_cpu_count;
    }

    /// Iterates over `free_nodes` in order. Under the `Pack` policy, skips nodes with fewer than
    /// `cpus` free CPUs.
    pub fn iter_free_nodes(&self, cpus: u64) -> impl Iterator<Item = usize> + Clone {
        let is_sorted_by_free_cpus =
            self.policy.scheduling.node_choice == NodeSelectionPolicy::Pack;
        self.free_nodes
            .range((if is_sorted_by_free_cpus { cpus } else { 0 }, 0)..)
            .map(|entry| entry.1)
    }

    /// Replaces `selector` with a shared equal instance, and caches which nodes match it.
    pub fn intern_selector(&mut self, selector: &mut Arc<NodeSelector>) {
        if let Some((interned, _)) = self.selector_matches.get_key_value(selector) {
            *selector = interned.clone();
            return;
        }
        if self.selector_matches.len().is_multiple_of(64) {
            self.selector_matches.retain(|selector, _| Arc::strong_count(selector) > 1);
        }
        let matches = self.nodes.iter().map(|node| selector.matches_node(&node.attributes));
        self.selector_matches.insert(selector.clone(), matches.collect());
    }

    pub fn get_selector_matches(&self, selector: &NodeSelector) -> Option<&[bool]> {
        self.selector_matches.get(selector).map(Vec::as_slice)
    }

    /// Moves the nodes in `node_amounts` to the end of the round-robin order.
    pub fn advance_round_robin(&mut self, node_amounts: &NodeAmounts) {
        for (node_index, _) in node_amounts {
            self.remove_from_free_index(*node_index);
            self.round_robin_counter += 1;
            self.nodes[*node_index].round_robin_sequence = self.round_robin_counter;
            self.add_to_free_index(*node_index);
        }
    }

    /// Adds or removes an allocation that lasts until `end`.
    pub fn update_allocation(
        &mut self,
        update: ProfileUpdate,
        partition: Partition,
        node_amounts: &NodeAmounts,
        end: TimestampMs,
    ) {
        for (node_index, amounts) in node_amounts {
            self.remove_from_free_index(*node_index);
            let node = &mut self.nodes[*node_index];
            if let Some(node_partition) = node.get_partition_mut(partition) {
                for &(resource, amount) in amounts {
                    node_partition.profiles[resource].update_allocation(update, end, amount);
                }
            }
            self.add_to_free_index(*node_index);
        }
    }

    /// Adds or removes a reservation for the interval from `from` to `to`.
    pub fn update_reservation(
        &mut self,
        update: ProfileUpdate,
        partition: Partition,
        node_amounts: &NodeAmounts,
        from: TimestampMs,
        to: TimestampMs,
    ) {
        for (node_index, amounts) in node_amounts {
            let Some(node_partition) = self.nodes[*node_index].get_partition_mut(partition) else {
                continue;
            };
            for &(resource, amount) in amounts {
                node_partition.profiles[resource].update_reservation(update, from, to, amount);
            }
        }
    }

    /// Returns the resource amounts that `placement` uses on each known node, indexed by this
    /// site's catalog.
    pub fn compute_node_amounts(
        &self,
        request: &ResourceRequest,
        placement: &Placement,
        is_exclusive: bool,
    ) -> NodeAmounts {
        let assignments =
            request.iter_placed_chunks(placement).filter_map(|(node, chunk, count)| {
                Some((
                    *self.node_indexes.get(node)?,
                    self.catalog.compute_chunk_amounts(request, chunk),
                    count,
                ))
            });
        merge_node_amounts(assignments, is_exclusive)
    }

    /// Returns the charge rate in thousandths of a CPU: the sum over nodes of the largest weighted
    /// share of the node's CPUs, memory or GPUs, multiplied by the node's core count.
    pub fn compute_charge_rate(&self, node_amounts: &NodeAmounts) -> u64 {
        let weights = self.policy.fairshare.weights;
        let rates = node_amounts.iter().map(|(node_index, amounts)| {
            let (node, cpus) = (&self.nodes[*node_index], get_amount(amounts, CPU_INDEX));
            let (is_exclusive, node_rate) =
                (cpus >= EXCLUSIVE_NODE_CPUS, node.get_core_count() * 1000);
            let compute_share_rate = |resource: usize| {
                let capacity = node.main.capacity[resource];
                let amount = if is_exclusive { capacity } else { get_amount(amounts, resource) };
                let product = u128::from(amount.min(capacity)) * u128::from(node_rate);
                product.checked_div(capacity.into()).unwrap_or(0) as f64
            };
            let cpu_rate = if is_exclusive { node_rate } else { cpus * 1000 };
            (weights.ncpus * cpu_rate as f64)
                .max(weights.mem * compute_share_rate(MEM_INDEX))
                .max(weights.ngpus * compute_share_rate(GPU_INDEX)) as u64
        });
        rates.fold(0, u64::saturating_add)
    }

    /// Describes the part in `partition` of each compute node that satisfies `should_include`.
    pub fn build_node_templates(
        &self,
        partition: Partition,
        should_include: impl Fn(&Node) -> bool,
    ) -> Vec<NodeTemplate<'_>> {
        let nodes =
            self.nodes.iter().filter(|node| node.get_core_count() > 0 && should_include(node));
        let templates = nodes.filter_map(|node| {
            let capacity = &node.get_partition(partition)?.capacity;
            Some(NodeTemplate {
                attributes: &node.attributes,
                capacity,
                cores: node.get_core_count().min(capacity[CPU_INDEX]),
                exclusive_amounts: BlockedAmounts::from_exclusive_node(capacity),
                node_count: 1,
            })
        });
        templates.collect()
    }
}

pub fn sum_node_amounts(
    compiled_request: &CompiledRequest,
    chunk_placements: &[ChunkPlacement],
) -> NodeAmounts {
    let assignments = chunk_placements.iter().map(|chunk_placement| {
        (
            chunk_placement.node,
            compiled_request.chunk_groups[chunk_placement.group_index].amounts.clone(),
            chunk_placement.count,
        )
    });
    merge_node_amounts(assignments, compiled_request.is_exclusive)
}

fn merge_node_amounts(
    assignments: impl Iterator<Item = (usize, ResourceVector, u64)>,
    is_exclusive: bool,
) -> NodeAmounts {
    let scaled = assignments.map(|(node, mut amounts, count)| {
        for entry in &mut amounts {
            entry.1 = entry.1.saturating_mul(count);
        }
        (node, amounts)
    });
    let mut node_amounts: NodeAmounts = scaled.collect();
    node_amounts.sort_by_key(|entry| entry.0);
    node_amounts.dedup_by(|next, previous| {
        let is_same_node = next.0 == previous.0;
        add_amounts(&mut previous.1, if is_same_node { &next.1 } else { &[] }, 1);
        is_same_node
    });
    if is_exclusive {
        for (_, amounts) in &mut node_amounts {
            amounts[0] = (CPU_INDEX, EXCLUSIVE_NODE_CPUS);
        }
    }
    node_amounts
}
