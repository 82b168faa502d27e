//! Compiles a resource request for this site into amounts by resource index and a node selector.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use hansa_model::policy::{
    BUILT_IN_RESOURCES, NodeSet, Policy, ResourceKind, compute_vm_host_mem, parse_amount,
};
use hansa_model::vm::{IMAGE_RESOURCE, VM_SYSTEM_RESOURCE};
use hansa_model::{Arrangement, ByteSize, Chunk, ResourceRequest, Text};
use serde::{Deserialize, Serialize};

use crate::PendingReason;
use crate::selector::{NodeConstraint, NodeSelector};

pub const CPU_INDEX: usize = 0;
pub const MEM_INDEX: usize = 1;
pub const GPU_INDEX: usize = 2;

/// Non-zero amounts by index into [`ResourceCatalog::consumables`]. CPUs come first.
pub type ResourceVector = Vec<(usize, u64)>;

pub fn get_amount(amounts: &[(usize, u64)], resource: usize) -> u64 {
    amounts.iter().find(|entry| entry.0 == resource).map_or(0, |entry| entry.1)
}

pub fn add_amounts(total: &mut ResourceVector, amounts: &[(usize, u64)], multiplier: u64) {
    for &(resource, amount) in amounts {
        let amount = amount.saturating_mul(multiplier);
        match total.iter_mut().find(|entry| entry.0 == resource) {
            Some(entry) => entry.1 = entry.1.saturating_add(amount),
            None => total.push((resource, amount)),
        }
    }
}

/// A site's resource definitions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceCatalog {
    defined: BTreeMap<Text, ResourceKind>,
    /// Names of the consumable node resources.
    pub consumables: Vec<Text>,
    /// Host memory that a VM uses in addition to the memory of its jobs.
    vm_mem_overhead: ByteSize,
}

#[derive(Clone, Debug)]
pub struct CompiledRequest {
    /// The request's chunk groups, sorted with the most constrained group first.
    pub chunk_groups: Vec<ChunkGroup>,
    pub is_scattered: bool,
    pub is_exclusive: bool,
    pub group: Option<Text>,
    pub cpu_count: u64,
}

/// `count` identical chunks.
#[derive(Clone, Debug)]
pub struct ChunkGroup {
    /// Index of the chunk in the request. `None` means all chunks, merged for `place=pack`.
    pub chunk_index: Option<u16>,
    pub count: u64,
    pub amounts: ResourceVector,
    pub selector: Arc<NodeSelector>,
}

impl ChunkGroup {
    pub fn get_cpu_count(&self) -> u64 {
        self.amounts[0].1
    }
}

impl ResourceCatalog {
    pub fn new(policy: &Policy) -> Self {
        let defined =
            policy.resources.iter().map(|(name, resource)| (name.clone(), resource.kind)).collect();
        let consumables = ["ncpus", "mem", "ngpus"].map(Text::from).into();
        let mut catalog =
            Self { defined, consumables, vm_mem_overhead: policy.execution.vm.mem_overhead };
        let built_in = BUILT_IN_RESOURCES.iter().map(|(name, _)| Text::from(*name));
        for name in built_in.chain(policy.resources.keys().cloned()) {
            if catalog.get_resource_kind(&name) == Some(ResourceKind::Counted)
                && catalog.find_consumable_index(&name).is_none()
            {
                catalog.consumables.push(name);
            }
        }
        catalog
    }

    pub fn get_resource_kind(&self, name: &str) -> Option<ResourceKind> {
        self.defined.get(name).copied().or_else(|| ResourceKind::from_built_in_name(name))
    }

    pub fn find_consumable_index(&self, name: &str) -> Option<usize> {
        self.consumables.iter().position(|consumable| consumable == name)
    }

    /// Returns the amounts that one instance of `chunk` consumes. The result includes at least one
    /// CPU, which bounds the number of jobs on a node.
    pub fn compute_chunk_amounts(
        &self,
        request: &ResourceRequest,
        chunk: &Chunk,
    ) -> ResourceVector {
        let is_vm_resource =
            |(name, _): (&Text, _)| [IMAGE_RESOURCE, VM_SYSTEM_RESOURCE].contains(&name.as_str());
        let mem = if iter_requested_resources(request, chunk).any(is_vm_resource) {
            compute_vm_host_mem(chunk.mem, self.vm_mem_overhead)
        } else {
            chunk.mem
        };
        let built_in_amounts = [
            (CPU_INDEX, chunk.ncpus.max(1).into()),
            (MEM_INDEX, mem.0),
            (GPU_INDEX, chunk.ngpus.into()),
        ];
        let other_amounts = iter_requested_resources(request, chunk).filter_map(|(name, value)| {
            Some((
                self.find_consumable_index(name).filter(|&index| index > GPU_INDEX)?,
                parse_amount(value)?,
            ))
        });
        built_in_amounts.into_iter().chain(other_amounts).filter(|entry| entry.1 > 0).collect()
    }

    /// Returns the total amount of `resource` in `request`, as counted by limits.
    pub fn compute_total_amount(&self, request: &ResourceRequest, resource: &str) -> u64 {
        let get_chunk_amount =
            |chunk: &Chunk| chunk.resources.get(resource).and_then(|value| parse_amount(value));
        match (resource, self.find_consumable_index(resource)) {
            ("jobs", _) => 1,
            (_, Some(index)) => request.sum_over_chunks(|chunk| {
                get_amount(&self.compute_chunk_amounts(request, chunk), index)
            }),
            (_, None) => (request.job_wide.get(resource).and_then(|value| parse_amount(value)))
                .unwrap_or(0)
                .saturating_add(
                    request.sum_over_chunks(|chunk| get_chunk_amount(chunk).unwrap_or(0)),
                ),
        }
    }

    pub fn build_selector(&self, nodes: &NodeSet) -> NodeSelector {
        let build_constraint = |(name, value): (&Text, &Text)| {
            NodeConstraint::new(name, value, self.get_resource_kind(name))
        };
        let constraints = nodes.resources.iter().map(|(name, value)| (name, &value.0));
        NodeSelector {
            names: nodes.names.clone(),
            constraints: constraints.map(build_constraint).collect(),
        }
    }

    /// Compiles `request`, restricted to the nodes that match `queue_selector`.
    pub fn compile_request(
        &self,
        request: &ResourceRequest,
        queue_selector: &NodeSelector,
    ) -> Result<CompiledRequest, PendingReason> {
        if let Some(name) =
            request.job_wide.keys().find(|name| self.get_resource_kind(name).is_none())
        {
            return Err(PendingReason::UnknownResource(name.clone()));
        }
        let mut chunk_groups = Vec::with_capacity(request.chunks.len());
        for (index, chunk) in (0..=u16::MAX).zip(&request.chunks) {
            let mut selector = queue_selector.clone();
            for (name, value) in iter_requested_resources(request, chunk) {
                selector.constraints.extend(self.compile_constraint(name, value)?);
            }
            let (amounts, selector) =
                (self.compute_chunk_amounts(request, chunk), Arc::new(selector));
            chunk_groups.push(ChunkGroup {
                chunk_index: Some(index),
                count: chunk.count.into(),
                amounts,
                selector,
            });
        }
        if chunk_groups.is_empty() || chunk_groups.iter().any(|chunk_group| chunk_group.count == 0)
        {
            return Err(PendingReason::NoPlacement);
        }
        if request.place.arrangement == Arrangement::Pack {
            chunk_groups = vec![merge_chunk_groups(&chunk_groups)];
        }
        chunk_groups.sort_by_key(|chunk_group| {
            let constraint_count =
                chunk_group.selector.constraints.len() + chunk_group.amounts.len();
            Reverse((
                constraint_count,
                chunk_group.get_cpu_count(),
                get_amount(&chunk_group.amounts, MEM_INDEX),
            ))
        });
        Ok(CompiledRequest {
            chunk_groups,
            is_scattered: request.place.arrangement == Arrangement::Scatter,
            is_exclusive: request.place.exclusive,
            group: request.place.group.clone(),
            cpu_count: request.sum_over_chunks(|chunk| chunk.ncpus.max(1).into()),
        })
    }

    fn compile_constraint(
        &self,
        name: &Text,
        value: &Text,
    ) -> Result<Option<NodeConstraint>, PendingReason> {
        let kind = self.get_resource_kind(name);
        if let Some(Err(error)) = kind.map(|kind| kind.validate_value(value)) {
            return Err(PendingReason::BadValue {
                name: name.clone(),
                cause: error.to_string().into(),
            });
        }
        Ok(match kind {
            Some(ResourceKind::Counted | ResourceKind::Licence | ResourceKind::Note) => None,
            _ => Some(NodeConstraint::new(name, value, kind)),
        })
    }
}

/// Iterates over the resources of `chunk` and the job-wide resources that it does not override.
fn iter_requested_resources<'a>(
    request: &'a ResourceRequest,
    chunk: &'a Chunk,
) -> impl Iterator<Item = (&'a Text, &'a Text)> {
    let inherited =
        request.job_wide.iter().filter(|(name, _)| !chunk.resources.contains_key(*name));
    chunk.resources.iter().chain(inherited)
}

fn merge_chunk_groups(chunk_groups: &[ChunkGroup]) -> ChunkGroup {
    let (mut amounts, mut selector) =
        (ResourceVector::new(), NodeSelector::clone(&chunk_groups[0].selector));
    for chunk_group in chunk_groups {
        add_amounts(&mut amounts, &chunk_group.amounts, chunk_group.count);
        selector.constraints.extend(chunk_group.selector.constraints.iter().cloned());
    }
    selector.constraints.sort();
    selector.constraints.dedup();
    ChunkGroup { chunk_index: None, count: 1, amounts, selector: Arc::new(selector) }
}
