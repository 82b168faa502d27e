//! A compact summary of the node capacity of one queue, which is sent to other sites.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::vm::{VM_ADDRESS_RESOURCE, VM_CLUSTER_RESOURCE};
use hansa_model::{
    Chunk, DurationMs, QueueName, ResourceRequest, Resources, SiteName, Text, TimestampMs,
};
use serde::{Deserialize, Serialize};

use crate::blocked_amounts::BlockedAmounts;
use crate::empty_nodes::{self, NodeTemplate};
use crate::lending::LentAmounts;
use crate::node::{Node, Partition};
use crate::reason::format_amount;
use crate::request::{CPU_INDEX, CompiledRequest, GPU_INDEX, MEM_INDEX, ResourceCatalog};
use crate::selector::NodeSelector;
use crate::{LendingLimits, PendingReason, Scheduler, limits};

/// The capacity summary of a site with more than `MAX_NAMED_NODES` nodes omits node names and
/// rounds node sizes up.
const MAX_NAMED_NODES: usize = 32;
/// The number of significant bits of a rounded node size.
const NODE_SIZE_BITS: u32 = 8;
const NODE_NAME_RESOURCES: [&str; 2] = ["host", "vnode"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCapacity {
    catalog: ResourceCatalog,
    /// Classes of identical nodes, each with its node count.
    classes: Vec<(NodeClass, u32)>,
    /// Resources omitted because they are volatile or differ on every node. Any requested value is
    /// assumed to match.
    omitted_resources: BTreeSet<Text>,
    /// Scope, resource and maximum of each limit that applies to every job.
    limits: Vec<(Text, Text, u64)>,
    has_nodes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct NodeClass {
    attributes: Resources,
    capacity: Vec<u64>,
    cores: u64,
    /// Maximum walltime that ends before the node's indefinite maintenance begins, rounded up.
    max_walltime: Option<DurationMs>,
}

impl QueueCapacity {
    /// Whether the site has no nodes yet, so that its capacity is unknown.
    pub fn is_unknown(&self) -> bool {
        !self.has_nodes
    }

    /// Whether the site defines resource `name`, or one of its nodes reports it.
    pub fn has_resource(&self, name: &str) -> bool {
        self.catalog.get_resource_kind(name).is_some()
            || self.omitted_resources.contains(name)
            || self.classes.iter().any(|(class, _)| class.attributes.contains_key(name))
    }

    /// Returns the VM images that jobs may request.
    pub fn list_images(&self) -> BTreeSet<&str> {
        empty_nodes::collect_images(self.classes.iter().map(|(class, _)| &class.attributes))
    }

    /// Checks that `request` fits, including nodes that are down or in maintenance. A job that
    /// fails this check at every site is rejected.
    pub fn check_request_fits(&self, request: &ResourceRequest) -> Result<(), PendingReason> {
        self.check_fit_on_classes(request, |_| true)
    }

    /// Checks that `request` fits on the nodes that are not in indefinite maintenance. A job that
    /// fails this check at every site is flagged.
    pub fn check_request_schedulable(
        &self,
        request: &ResourceRequest,
    ) -> Result<(), PendingReason> {
        self.check_request_fits(request)?;
        let allows_walltime = |class: &NodeClass| {
            class.max_walltime.is_none_or(|max_walltime| request.walltime <= max_walltime)
        };
        self.check_fit_on_classes(request, allows_walltime)
            .map_err(|_| PendingReason::MaintenanceDeadline)
    }

    /// Checks that `request` could ever fit within `limits`, which apply to the jobs of `peer`.
    pub fn check_lending_limits(
        &self,
        request: &ResourceRequest,
        peer: &SiteName,
        limits: &LendingLimits,
    ) -> Result<(), PendingReason> {
        let (compiled_request, lent) = (self.compile_request(request)?, LentAmounts::default());
        let build_templates = || self.build_templates(|_| true);
        limits.check_request(peer, lent, &self.catalog, &compiled_request, build_templates)
    }

    /// Counts the nodes that could run the first chunk of `request`, including nodes that are down.
    pub fn count_nodes_for_first_chunk(&self, request: &ResourceRequest) -> u64 {
        let chunks = request.chunks.iter().take(1).map(|chunk| Chunk { count: 1, ..chunk.clone() });
        let first_chunk_request = ResourceRequest { chunks: chunks.collect(), ..request.clone() };
        let is_fitting_class = |class: &NodeClass| {
            self.check_fit_on_classes(&first_chunk_request, |other| std::ptr::eq(class, other))
                .is_ok()
        };
        let classes = self.classes.iter().filter(|(class, _)| is_fitting_class(class));
        let count: u64 = classes.map(|(_, node_count)| u64::from(*node_count)).sum();
        // The summary of a large site omits node names.
        let mut resources = first_chunk_request.chunks.iter().flat_map(|chunk| &chunk.resources);
        let has_node_name = resources.any(|(name, value)| {
            NODE_NAME_RESOURCES.contains(&name.as_str()) && !value.starts_with('^')
        });
        if has_node_name && self.omitted_resources.contains(NODE_NAME_RESOURCES[0]) {
            count.min(1)
        } else {
            count
        }
    }

    fn check_fit_on_classes(
        &self,
        request: &ResourceRequest,
        should_include: impl Fn(&NodeClass) -> bool,
    ) -> Result<(), PendingReason> {
        let compiled_request = self.compile_request(request)?;
        for (scope, resource, max_amount) in &self.limits {
            if self.catalog.compute_total_amount(request, resource) > *max_amount {
                let (scope, max_amount) = (scope.clone(), format_amount(resource, *max_amount));
                return Err(PendingReason::OverLimit {
                    scope,
                    resource: resource.clone(),
                    max_amount,
                });
            }
        }
        let templates = self.build_templates(should_include);
        empty_nodes::check_fit_on_empty_nodes(&self.catalog, &compiled_request, &templates)
    }

    /// Compiles `request` without its constraints on `omitted_resources`.
    fn compile_request(&self, request: &ResourceRequest) -> Result<CompiledRequest, PendingReason> {
        let mut compiled_request =
            self.catalog.compile_request(request, &NodeSelector::default())?;
        compiled_request.group.take_if(|group| self.omitted_resources.contains(group));
        for chunk_group in &mut compiled_request.chunk_groups {
            let constraints = &mut std::sync::Arc::make_mut(&mut chunk_group.selector).constraints;
            constraints.retain(|constraint| !self.omitted_resources.contains(&constraint.name));
        }
        Ok(compiled_request)
    }

    fn build_templates(
        &self,
        should_include: impl Fn(&NodeClass) -> bool,
    ) -> Vec<NodeTemplate<'_>> {
        let is_rounded = self.omitted_resources.contains(NODE_NAME_RESOURCES[0]);
        let classes = self.classes.iter().filter(|(class, _)| should_include(class));
        let templates =
            classes.map(|(NodeClass { attributes, capacity, cores, .. }, node_count)| {
                let mut exclusive_amounts = BlockedAmounts::from_exclusive_node(capacity);
                if is_rounded {
                    // Subtract the maximum rounding error, so that no job is rejected because of it.
                    let mem = &mut exclusive_amounts.0[MEM_INDEX];
                    *mem -= *mem >> (NODE_SIZE_BITS - 1);
                }
                let (cores, node_count) = (*cores, *node_count);
                NodeTemplate { attributes, capacity, cores, exclusive_amounts, node_count }
            });
        templates.collect()
    }
}

impl Scheduler {
    pub fn get_queue_capacity(&self, now: TimestampMs, queue: &QueueName) -> QueueCapacity {
        let (catalog, partition) = (&self.node_table.catalog, self.get_queue_partition(queue));
        let iter_compute_nodes =
            || self.node_table.nodes.iter().filter(|node| node.get_core_count() > 0);
        let is_large = iter_compute_nodes().count() > MAX_NAMED_NODES;
        let mut omitted_resources: BTreeSet<Text> =
            iter_compute_nodes().flat_map(|node| node.collected.keys().cloned()).collect();
        omitted_resources
            .extend(NODE_NAME_RESOURCES.into_iter().filter(|_| is_large).map(Text::from));

        omitted_resources.extend([VM_ADDRESS_RESOURCE, VM_CLUSTER_RESOURCE].map(Text::from));
        let mut selector = self.build_queue_selector(queue);
        selector.constraints.retain(|constraint| !omitted_resources.contains(&constraint.name));
        let mut classes = BTreeMap::new();
        for node in iter_compute_nodes().filter(|node| selector.matches_node(&node.attributes)) {
            let Some(node_partition) = node.get_partition(partition) else { continue };
            let mut capacity = node_partition.capacity.clone();
            for (index, amount) in capacity.iter_mut().enumerate() {
                if index > GPU_INDEX && omitted_resources.contains(&catalog.consumables[index]) {
                    *amount = u64::MAX;
                } else if is_large && (index == MEM_INDEX || index > GPU_INDEX) {
                    *amount = round_up_to_bits(*amount, NODE_SIZE_BITS);
                }
            }
            let is_included = |name: &Text| {
                !omitted_resources.contains(name) && catalog.find_consumable_index(name).is_none()
            };
            let included = node.attributes.iter().filter(|(name, _)| is_included(name));
            let attributes = included.map(|(name, value)| (name.clone(), value.clone())).collect();
            let (cores, max_walltime) = (
                node.get_core_count().min(capacity[CPU_INDEX]),
                get_max_walltime(node, partition, now),
            );
            *classes.entry(NodeClass { attributes, capacity, cores, max_walltime }).or_default() +=
                1;
        }
        QueueCapacity {
            catalog: catalog.clone(),
            classes: classes.into_iter().collect(),
            omitted_resources,
            limits: limits::get_queue_limits(self.get_policy(), queue, partition),
            has_nodes: iter_compute_nodes().next().is_some(),
        }
    }
}

/// Returns the maximum walltime before the node's indefinite maintenance. It is rounded up to a
/// power of two, so the summary does not change every second.
fn get_max_walltime(node: &Node, partition: Partition, now: TimestampMs) -> Option<DurationMs> {
    if !partition.is_subject_to_maintenance() {
        return None;
    }
    let indefinite_maintenance =
        node.info.maintenance.filter(|maintenance| maintenance.until.is_none());
    match indefinite_maintenance.map(|maintenance| maintenance.from.duration_since(now)) {
        _ if node.info.is_in_maintenance_queue => Some(DurationMs::ZERO),
        Some(DurationMs::ZERO) => Some(DurationMs::ZERO),
        remaining => remaining.map(|remaining| {
            DurationMs::from_secs(round_up_to_bits(remaining.as_secs().max(63) + 1, 1))
        }),
    }
}

/// Rounds `amount` up to `bits` significant bits.
fn round_up_to_bits(amount: u64, bits: u32) -> u64 {
    let step = 1 << (u64::BITS - amount.leading_zeros()).saturating_sub(bits);
    amount.checked_next_multiple_of(step).unwrap_or(u64::MAX)
}
