//! Checks a request against empty nodes, to find jobs that could never start and the reason.

use std::collections::BTreeSet;

use hansa_model::vm::IMAGE_RESOURCE;
use hansa_model::{Resources, Text};

use crate::PendingReason;
use crate::blocked_amounts::BlockedAmounts;
use crate::matcher::{NodeResources, count_fitting_chunks, place_chunks};
use crate::reason::format_amount;
use crate::request::{CPU_INDEX, ChunkGroup, CompiledRequest, ResourceCatalog, ResourceVector};

/// With more than `MAX_MATCHED_NODES` nodes, a request is assumed to fit and no placement is
/// computed.
const MAX_MATCHED_NODES: u64 = 100_000;

/// Describes `node_count` identical empty nodes.
#[derive(Clone, Copy, Debug)]
pub struct NodeTemplate<'a> {
    pub attributes: &'a Resources,
    pub capacity: &'a [u64],
    /// Maximum CPUs of one chunk, which is less than the capacity on an oversubscribed node.
    pub cores: u64,
    /// A lower bound on the amounts that an exclusive job blocks on one node.
    pub exclusive_amounts: BlockedAmounts,
    pub node_count: u32,
}

impl NodeTemplate<'_> {
    fn get_capacity(&self, resource: usize) -> u64 {
        self.capacity.get(resource).copied().unwrap_or(0)
    }
}

/// Node `n` is an instance of template `n % templates.len()`.
struct EmptyNodes<'a> {
    templates: &'a [NodeTemplate<'a>],
    node_budget: Option<BlockedAmounts>,
}

impl EmptyNodes<'_> {
    fn get_template(&self, node: usize) -> &NodeTemplate<'_> {
        &self.templates[node % self.templates.len()]
    }

    /// Iterates over the nodes that `compiled_request` could need. Returns `None` if there are more
    /// than `MAX_MATCHED_NODES`.
    fn iter_nodes(
        &self,
        compiled_request: &CompiledRequest,
    ) -> Option<impl Iterator<Item = usize> + Clone> {
        let templates = self.templates;
        let chunk_count: u64 =
            compiled_request.chunk_groups.iter().map(|chunk_group| chunk_group.count).sum();
        let count_instances =
            move |index: usize| u64::from(templates[index].node_count).min(chunk_count);
        let nodes = (0..templates.len()).flat_map(move |index| {
            (0..count_instances(index) as usize)
                .map(move |instance| index + instance * templates.len())
        });
        ((0..templates.len()).map(count_instances).sum::<u64>() <= MAX_MATCHED_NODES)
            .then_some(nodes)
    }
}

impl NodeResources for EmptyNodes<'_> {
    fn get_free_amount(&self, node: usize, resource: usize) -> u64 {
        self.get_template(node).get_capacity(resource)
    }

    fn is_suitable(&self, node: usize, chunk_group: &ChunkGroup) -> bool {
        let template = self.get_template(node);
        chunk_group.get_cpu_count() <= template.cores
            && chunk_group.selector.matches_node(template.attributes)
    }

    fn get_attributes(&self, node: usize) -> &Resources {
        self.get_template(node).attributes
    }

    fn get_node_budget(&self) -> Option<BlockedAmounts> {
        self.node_budget
    }

    fn get_exclusive_amounts(&self, node: usize) -> BlockedAmounts {
        self.get_template(node).exclusive_amounts
    }
}

/// Places an exclusive request on `templates` within `budget`, and returns the amounts that its
/// nodes block.
pub fn place_within_budget(
    compiled_request: &CompiledRequest,
    templates: &[NodeTemplate],
    budget: BlockedAmounts,
) -> Option<BlockedAmounts> {
    let empty_nodes = EmptyNodes { templates, node_budget: Some(budget) };
    let nodes = empty_nodes.iter_nodes(compiled_request)?;
    let chunk_placements = place_chunks(&empty_nodes, compiled_request, nodes)?;
    let mut blocked = BlockedAmounts::default();
    for node in BTreeSet::from_iter(chunk_placements.iter().map(|placement| placement.node)) {
        blocked =
            blocked.combine_with(empty_nodes.get_exclusive_amounts(node), u64::saturating_add);
    }
    Some(blocked)
}

/// Checks that the request fits on the empty nodes in `templates`, and returns the reason if it
/// does not.
pub fn check_fit_on_empty_nodes(
    catalog: &ResourceCatalog,
    compiled_request: &CompiledRequest,
    templates: &[NodeTemplate],
) -> Result<(), PendingReason> {
    if templates.is_empty() {
        return Err(PendingReason::NoNodes);
    }
    let empty_nodes = EmptyNodes { templates, node_budget: None };
    let count_template_chunks = |template, chunk_group| {
        count_fitting_chunks(
            &empty_nodes,
            compiled_request,
            template,
            chunk_group,
            &ResourceVector::new(),
        )
    };
    for chunk_group in &compiled_request.chunk_groups {
        let mut fit_counts = (0..templates.len()).map(|index| {
            count_template_chunks(index, chunk_group) * u64::from(templates[index].node_count)
        });
        let insufficient_count = fit_counts.try_fold(0, |sum: u64, fit_count| {
            Some(sum.saturating_add(fit_count)).filter(|sum| *sum < chunk_group.count)
        });
        match insufficient_count {
            Some(0) => return Err(explain_chunk_mismatch(catalog, chunk_group, templates)),
            Some(fit_count) => {
                return Err(PendingReason::TooManyChunks {
                    requested: chunk_group.count,
                    fit_count,
                });
            }
            None => {}
        }
    }
    if compiled_request.chunk_groups.len() == 1 && compiled_request.group.is_none() {
        return Ok(());
    }
    let Some(nodes) = empty_nodes.iter_nodes(compiled_request) else { return Ok(()) };
    place_chunks(&empty_nodes, compiled_request, nodes).map(drop).ok_or(PendingReason::NoPlacement)
}

pub fn collect_images<'a>(nodes: impl Iterator<Item = &'a Resources>) -> BTreeSet<&'a str> {
    nodes.filter_map(|node| node.get(IMAGE_RESOURCE)).flat_map(|list| list.split(',')).collect()
}

/// Returns the reason why no node fits even one chunk of `chunk_group`.
fn explain_chunk_mismatch(
    catalog: &ResourceCatalog,
    chunk_group: &ChunkGroup,
    templates: &[NodeTemplate],
) -> PendingReason {
    let suitable: Vec<_> = templates
        .iter()
        .filter(|template| chunk_group.selector.matches_node(template.attributes))
        .collect();
    let format_resource = |name: &Text, value: &Text| format!("{name}={value}");
    if suitable.is_empty() {
        let constraints = &chunk_group.selector.constraints;
        let unsatisfied_index = constraints.iter().position(|constraint| {
            !templates.iter().any(|template| constraint.is_satisfied_by(template.attributes))
        });
        let failed_constraints =
            unsatisfied_index.map_or(&constraints[..], |index| &constraints[index..=index]);
        let failed_constraints: Vec<_> = failed_constraints
            .iter()
            .map(|constraint| format_resource(&constraint.name, &constraint.value))
            .collect();
        let is_queue_restriction = failed_constraints.is_empty();
        let mut missing = failed_constraints.join(":");
        let images =
            Vec::from_iter(collect_images(templates.iter().map(|template| template.attributes)))
                .join(", ");
        if unsatisfied_index.is_some_and(|index| constraints[index].name == IMAGE_RESOURCE)
            && !images.is_empty()
        {
            missing += &format!(" (the images are {images})");
        }
        return if is_queue_restriction {
            PendingReason::NoNodes
        } else {
            PendingReason::NoMatchingNode(missing.into())
        };
    }
    let mut combined_amounts = Vec::new();
    for &(index, requested) in &chunk_group.amounts {
        let get_available = |template: &&NodeTemplate| {
            if index == CPU_INDEX { template.cores } else { template.get_capacity(index) }
        };
        let max_amount = suitable.iter().map(get_available).max().unwrap_or(0);
        let resource = catalog.consumables.get(index).cloned().unwrap_or_default();
        let format_value = |amount| format_amount(&resource, amount);
        if max_amount < requested {
            return PendingReason::ChunkTooLarge {
                requested: format_value(requested),
                max_amount: format_value(max_amount),
                resource,
            };
        }
        combined_amounts.push(format_resource(&resource, &format_value(requested)));
    }
    PendingReason::NoMatchingNode(combined_amounts.join(":").into())
}
