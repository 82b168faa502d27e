//! Places a compiled request's chunks on nodes: either this site's nodes in a time window, or the
//! empty nodes of a capacity summary.

use std::collections::BTreeMap;

use hansa_model::Resources;

use crate::blocked_amounts::BlockedAmounts;
use crate::request::{ChunkGroup, CompiledRequest, ResourceVector, add_amounts, get_amount};

/// Maximum number of placement retries, each with the failed chunk group moved to the front.
const MAX_PLACEMENT_RETRIES: usize = 4;
/// Maximum number of node orders tried for a request with a node budget.
const MAX_LEADING_NODE_SIZES: usize = 8;

/// The free resources and attributes of nodes, by node index.
pub trait NodeResources {
    fn get_free_amount(&self, node: usize, resource: usize) -> u64;
    fn is_suitable(&self, node: usize, chunk_group: &ChunkGroup) -> bool;
    fn get_attributes(&self, node: usize) -> &Resources;

    /// Returns the limit on the sum of `get_exclusive_amounts` over the job's nodes, if it has one.
    fn get_node_budget(&self) -> Option<BlockedAmounts> {
        None
    }

    /// Returns the amounts that an exclusive job blocks on `node`.
    fn get_exclusive_amounts(&self, _node: usize) -> BlockedAmounts {
        BlockedAmounts::default()
    }
}

/// Places `count` chunks of the chunk group at `group_index` on `node`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkPlacement {
    pub node: usize,
    pub group_index: usize,
    pub count: u64,
}

/// Returns how many chunks of `chunk_group` fit on `node`, in addition to the amounts `used` on
/// `node` by the same job.
pub fn count_fitting_chunks(
    resources: &impl NodeResources,
    compiled_request: &CompiledRequest,
    node: usize,
    chunk_group: &ChunkGroup,
    used: &ResourceVector,
) -> u64 {
    let mut fit_count =
        if compiled_request.is_scattered { u64::from(used.is_empty()) } else { chunk_group.count };
    for &(resource, amount) in &chunk_group.amounts {
        let free =
            resources.get_free_amount(node, resource).saturating_sub(get_amount(used, resource));
        if free < amount {
            return 0;
        }
        fit_count = fit_count.min(free / amount);
    }
    if resources.is_suitable(node, chunk_group) { fit_count } else { 0 }
}

/// Places the request first-fit, in the order of `nodes`.
pub fn place_chunks(
    resources: &impl NodeResources,
    compiled_request: &CompiledRequest,
    nodes: impl Iterator<Item = usize> + Clone,
) -> Option<Vec<ChunkPlacement>> {
    match &compiled_request.group {
        None => place_chunks_in_group(resources, compiled_request, nodes),
        Some(name) => {
            group_nodes_by_resource(resources, name, nodes).into_iter().find_map(|group| {
                place_chunks_in_group(resources, compiled_request, group.iter().copied())
            })
        }
    }
}

/// Groups `nodes` by their values of resource `name`. Groups are ordered by their first node.
pub fn group_nodes_by_resource(
    resources: &impl NodeResources,
    name: &str,
    nodes: impl Iterator<Item = usize>,
) -> Vec<Vec<usize>> {
    let (mut groups, mut group_indexes) = (Vec::<Vec<usize>>::new(), BTreeMap::new());
    for node in nodes {
        for value in resources
            .get_attributes(node)
            .get(name)
            .into_iter()
            .flat_map(|values| values.split(','))
        {
            let group_index = *group_indexes.entry(value.trim()).or_insert(groups.len());
            groups.resize(groups.len().max(group_index + 1), Vec::new());
            if groups[group_index].last() != Some(&node) {
                groups[group_index].push(node);
            }
        }
    }
    groups
}

/// Places the request first-fit, in the order of `nodes`. If that exceeds the node budget, retries
/// with the nodes that take the least of the budget per chunk.
pub fn place_chunks_in_group(
    resources: &impl NodeResources,
    compiled_request: &CompiledRequest,
    nodes: impl Iterator<Item = usize> + Clone,
) -> Option<Vec<ChunkPlacement>> {
    if let Some(chunk_placements) = place_in_node_order(resources, compiled_request, nodes.clone())
    {
        return Some(chunk_placements);
    }
    let budget = resources.get_node_budget()?;
    let mut candidates = Vec::new();
    for node in nodes {
        let amounts = resources.get_exclusive_amounts(node);
        let mut fit_count = 0;
        for chunk_group in &compiled_request.chunk_groups {
            fit_count +=
                count_fitting_chunks(resources, compiled_request, node, chunk_group, &Vec::new());
        }
        if fit_count > 0 && amounts.fits_within(budget) {
            candidates.push((
                amounts.compute_dominant_share(budget) / fit_count as f64,
                amounts,
                node,
            ));
        }
    }
    candidates.sort_by(|left, right| left.0.total_cmp(&right.0).then(left.1.cmp(&right.1)));
    // The cheapest nodes may leave a remainder of the budget that no node fits, so each node size
    // is tried first in turn.
    let mut sizes = Vec::from_iter(candidates.iter().map(|entry| entry.1));
    sizes.dedup();
    sizes.into_iter().take(MAX_LEADING_NODE_SIZES).find_map(|size| {
        let leading = candidates.iter().filter(move |entry| entry.1 == size);
        let others = candidates.iter().filter(move |entry| entry.1 != size);
        place_in_node_order(resources, compiled_request, leading.chain(others).map(|entry| entry.2))
    })
}

fn place_in_node_order(
    resources: &impl NodeResources,
    compiled_request: &CompiledRequest,
    nodes: impl Iterator<Item = usize> + Clone,
) -> Option<Vec<ChunkPlacement>> {
    if compiled_request.chunk_groups.len() == 1 {
        return place_first_fit(resources, compiled_request, &[0], nodes).ok();
    }
    let mut order: Vec<usize> = (0..compiled_request.chunk_groups.len()).collect();
    for _ in 0..=MAX_PLACEMENT_RETRIES {
        match place_first_fit(resources, compiled_request, &order, nodes.clone()) {
            Ok(chunk_placements) => return Some(chunk_placements),
            Err(0) => break,
            Err(failed_position) => order[..=failed_position].rotate_right(1),
        }
    }
    None
}

/// Places the chunk groups in `order`. The error is the position in `order` of the group that did
/// not fit.
fn place_first_fit(
    resources: &impl NodeResources,
    compiled_request: &CompiledRequest,
    order: &[usize],
    nodes: impl Iterator<Item = usize> + Clone,
) -> Result<Vec<ChunkPlacement>, usize> {
    let (mut chunk_placements, mut used, no_amounts) =
        (Vec::new(), BTreeMap::new(), ResourceVector::new());
    let mut node_budget = resources.get_node_budget();
    for (position, &index) in order.iter().enumerate() {
        let chunk_group = &compiled_request.chunk_groups[index];
        let (mut remaining, mut nodes) = (chunk_group.count, nodes.clone());
        while remaining > 0 {
            let node = nodes.next().ok_or(position)?;
            let count = count_fitting_chunks(
                resources,
                compiled_request,
                node,
                chunk_group,
                used.get(&node).unwrap_or(&no_amounts),
            )
            .min(remaining);
            if count > 0 {
                if let Some(budget) = node_budget.as_mut().filter(|_| !used.contains_key(&node)) {
                    let amounts = resources.get_exclusive_amounts(node);
                    if !amounts.fits_within(*budget) {
                        continue;
                    }
                    *budget = budget.combine_with(amounts, u64::saturating_sub);
                }
                remaining -= count;
                chunk_placements.push(ChunkPlacement { node, group_index: index, count });
                if position + 1 < order.len() {
                    add_amounts(used.entry(node).or_default(), &chunk_group.amounts, count);
                }
            }
        }
    }
    Ok(chunk_placements)
}
