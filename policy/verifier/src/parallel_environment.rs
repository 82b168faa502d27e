//! Converts a slot count to the chunks that a parallel environment requires.

use hansa_model::policy::{ParallelEnvironment, Policy, ResourceKind, parse_amount};
use hansa_model::{Arrangement, ByteSize, Chunk, ResourceRequest};

use crate::bounds::CountOrSize;
use crate::{Correction, Rejection};

pub(crate) fn check_slots(
    name: &str,
    environment: &ParallelEnvironment,
    request: &ResourceRequest,
) -> Result<(), Rejection> {
    let slots = request.count_cpus();
    let is_scattered =
        request.count_chunks() > 1 && request.place.arrangement == Arrangement::Scatter;
    let requirement = match environment.slots_per_node.map(|slots_per_node| slots_per_node.get()) {
        Some(slots_per_node) if slots == 0 || !slots.is_multiple_of(slots_per_node.into()) => {
            format!("a multiple of {slots_per_node} slots, not {slots}")
        }
        Some(slots_per_node)
            if find_common_chunk(request).is_none()
                && request.chunks.iter().any(|chunk| chunk.ncpus != slots_per_node) =>
        {
            format!("{slots_per_node} CPUs in each chunk when a job's chunks differ")
        }
        None if environment.one_node && is_scattered => {
            "all slots on one node, so the job cannot have place=scatter".into()
        }
        _ => return Ok(()),
    };
    Err(Rejection::new_rejected(
        "slots",
        format!("parallel environment {name} needs {requirement}"),
    ))
}

/// Redistributes the request's chunks for `environment`, preserving its totals, rounded up to
/// divide evenly. [`check_slots`] must have succeeded.
pub(crate) fn distribute_slots(
    policy: &Policy,
    environment: &ParallelEnvironment,
    request: &mut ResourceRequest,
) -> Option<Correction> {
    let (node_count, arrangement) = match environment.slots_per_node {
        Some(slots_per_node) => {
            (request.count_cpus() / u64::from(slots_per_node.get()), Arrangement::Scatter)
        }
        None if environment.one_node => (1, Arrangement::Pack),
        None => return None,
    };
    let chunk = (request.count_chunks() != node_count)
        .then(|| divide_across_nodes(policy, request, node_count))
        .flatten();
    let is_redistributed = chunk.map(|chunk| request.chunks = vec![chunk]).is_some();
    let previous_arrangement = request.place.arrangement;
    if request.count_chunks() > 1 {
        request.place.arrangement = arrangement;
    }
    let is_rearranged = request.place.arrangement != previous_arrangement;
    (is_redistributed || is_rearranged).then(|| {
        let message =
            format!("select is {}, and place is {}", request.format_select(), request.place);
        let overrides_request = is_rearranged && previous_arrangement != Arrangement::Free;
        Correction { is_quiet: !overrides_request, ..Correction::new_reported("layout", message) }
    })
}

/// Returns the request's first chunk if all chunks are identical except for their count and GPUs.
fn find_common_chunk(request: &ResourceRequest) -> Option<&Chunk> {
    let (first, others) = request.chunks.split_first()?;
    let is_equivalent =
        |other: &Chunk| *first == Chunk { count: first.count, ngpus: first.ngpus, ..other.clone() };
    others.iter().all(is_equivalent).then_some(first)
}

/// Returns a chunk with count `node_count` that divides the request's totals evenly.
fn divide_across_nodes(
    policy: &Policy,
    request: &ResourceRequest,
    node_count: u64,
) -> Option<Chunk> {
    let mut chunk = find_common_chunk(request)?.clone();
    let get_node_share =
        |amount: u64| amount.saturating_mul(request.count_chunks()).div_ceil(node_count);
    chunk.count = node_count.try_into().ok()?;
    chunk.ncpus = get_node_share(chunk.ncpus.into()).try_into().ok()?;
    chunk.ngpus = request.count_gpus().div_ceil(node_count).try_into().ok()?;
    chunk.mpiprocs =
        chunk.mpiprocs.map(|ranks| get_node_share(ranks.into()).try_into()).transpose().ok()?;
    chunk.mem = ByteSize(get_node_share(chunk.mem.0));
    for (name, value) in &mut chunk.resources {
        let is_counted =
            ResourceKind::from_name(name, &policy.resources) == Some(ResourceKind::Counted);
        if let Some(amount) = parse_amount(value).filter(|_| is_counted) {
            *value = CountOrSize(get_node_share(amount)).to_string().into();
        }
    }
    Some(chunk)
}
