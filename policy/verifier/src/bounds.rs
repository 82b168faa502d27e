//! Applies defaults for walltime, memory and other resources, and checks requests against their
//! bounds.

use std::fmt::Display;

use hansa_model::policy::{ResourceBounds, ResourceDefaults, parse_amount};
use hansa_model::{Arrangement, ByteSize, DurationMs, JobSpec, ResourceRequest, Resources};

use crate::constraints::{self, ConstraintScope, Constraints};
use crate::{Correction, Rejection};

const DEFAULT_WALLTIME: DurationMs = DurationMs::from_secs(24 * 3600);
const DEFAULT_CHUNK_MEMORY: ByteSize = ByteSize::from_mib(400);

/// Builds the correction for an applied default. Project and queue defaults are reported to the
/// user; site defaults are quiet.
pub(crate) fn build_default_correction(
    reason: &'static str,
    scope: ConstraintScope,
    description: impl Display,
) -> Correction {
    let message = format!("{description}, the default of {scope}");
    Correction {
        is_quiet: scope == ConstraintScope::Site,
        ..Correction::new_reported(reason, message)
    }
}

/// Sets a missing walltime to the default, clamped to the bounds so that a default never causes a
/// rejection.
pub(crate) fn apply_default_walltime(
    constraints: &[Constraints],
    request: &mut ResourceRequest,
) -> Option<Correction> {
    if request.walltime != DurationMs::ZERO {
        return None;
    }
    let default = constraints::find_default(constraints, |defaults| defaults.walltime);
    let (scope, walltime) = default.unwrap_or((ConstraintScope::Site, DEFAULT_WALLTIME));
    let walltime = constraints
        .iter()
        .filter_map(|constraints| constraints.min.walltime)
        .fold(walltime, DurationMs::max);
    request.walltime = constraints
        .iter()
        .filter_map(|constraints| constraints.max.walltime)
        .fold(walltime, DurationMs::min);
    Some(build_default_correction(
        "default-walltime",
        scope,
        format_args!("walltime is {}", request.walltime),
    ))
}

pub(crate) fn apply_default_memory(
    constraints: &[Constraints],
    request: &mut ResourceRequest,
) -> Option<Correction> {
    if request.chunks.iter().all(|chunk| chunk.mem != ByteSize::ZERO) {
        return None;
    }
    let get_value = |defaults: &ResourceDefaults| {
        defaults.mem.map(|mem| (mem, false)).or(defaults.mem_per_cpu.map(|mem| (mem, true)))
    };
    let (scope, (mem, is_per_cpu)) = constraints::find_default(constraints, get_value)
        .unwrap_or((ConstraintScope::Site, (DEFAULT_CHUNK_MEMORY, false)));
    for chunk in request.chunks.iter_mut().filter(|chunk| chunk.mem == ByteSize::ZERO) {
        chunk.mem = mem.saturating_mul(if is_per_cpu { chunk.ncpus.max(1).into() } else { 1 });
    }
    let unit = if is_per_cpu { "CPU" } else { "chunk" };
    Some(build_default_correction(
        "default-memory",
        scope,
        format_args!("mem is {mem} for each {unit}"),
    ))
}

pub(crate) fn apply_default_resources(
    constraints: &[Constraints],
    request: &mut ResourceRequest,
    corrections: &mut Vec<Correction>,
) {
    for constraints in constraints {
        for (name, value) in constraints.defaults.iter().flat_map(|defaults| &defaults.resources) {
            let unset_chunks =
                request.chunks.iter_mut().filter(|chunk| !chunk.resources.contains_key(name));
            let mut unset_chunks = unset_chunks.peekable();
            if unset_chunks.peek().is_some() && !request.job_wide.contains_key(name) {
                for chunk in unset_chunks {
                    chunk.resources.insert(name.clone(), value.0.clone());
                }
                let description = format_args!("{name} is {}", value.0);
                corrections.push(build_default_correction(
                    "default-resource",
                    constraints.scope,
                    description,
                ));
            }
        }
    }
}

pub(crate) fn clamp_walltime(
    constraints: &[Constraints],
    request: &mut ResourceRequest,
) -> Option<Correction> {
    let clamping = constraints.iter().filter(|constraints| constraints.clamps_walltime);
    let limits =
        clamping.filter_map(|constraints| Some((constraints.max.walltime?, constraints.scope)));
    let (max_value, scope) = limits.min_by_key(|(max_value, _)| *max_value)?;
    (request.walltime > max_value).then(|| {
        let requested = std::mem::replace(&mut request.walltime, max_value);
        let message =
            format!("walltime is cut from {requested} to {max_value}, the maximum for {scope}");
        Correction::new_reported("walltime-cut", message)
    })
}

pub(crate) fn clamp_soft_walltime(spec: &mut JobSpec) -> Option<Correction> {
    let hard_walltime = spec.request.walltime;
    let soft_walltime =
        spec.limits.soft_walltime.filter(|soft_walltime| *soft_walltime > hard_walltime)?;
    spec.limits.soft_walltime = Some(hard_walltime);
    let message =
        format!("soft_walltime is cut from {soft_walltime} to the walltime, {hard_walltime}");
    Some(Correction::new_reported("soft-walltime-cut", message))
}

pub(crate) fn check_bounds(
    constraints: &[Constraints],
    request: &ResourceRequest,
) -> Result<(), Rejection> {
    let get_max_chunk_mem =
        || request.chunks.iter().map(|chunk| chunk.mem).max().unwrap_or_default();
    let is_packed = request.place.arrangement == Arrangement::Pack;
    let node_mem = if is_packed { request.sum_mem() } else { get_max_chunk_mem() };
    check_bound(constraints, "slots", "ncpus", request.count_cpus(), |bounds| bounds.ncpus)?;
    check_bound(constraints, "chunks", "the number of chunks", request.count_chunks(), |bounds| {
        bounds.chunks
    })?;
    check_bound(constraints, "gpus", "ngpus", request.count_gpus(), |bounds| bounds.ngpus)?;
    check_bound(constraints, "walltime", "walltime", request.walltime, |bounds| bounds.walltime)?;
    check_bound(constraints, "memory", "mem on one node", node_mem, |bounds| bounds.mem_per_node)?;
    check_bound(constraints, "memory", "mem", request.sum_mem(), |bounds| bounds.mem)?;
    let resource_names = constraints
        .iter()
        .flat_map(|entry| entry.min.resources.keys().chain(entry.max.resources.keys()));
    for name in resource_names {
        let get_amount = |resources: &Resources| {
            resources.get(name).and_then(|text| parse_amount(text)).unwrap_or(0)
        };
        let total = request.sum_over_chunks(|chunk| get_amount(&chunk.resources));
        let total = CountOrSize(total.saturating_add(get_amount(&request.job_wide)));
        check_bound(constraints, "resource-amount", name, total, |bounds| {
            Some(CountOrSize(bounds.resources.get(name)?.0))
        })?;
    }
    Ok(())
}

fn check_bound<T: Copy + Ord + Display>(
    constraints: &[Constraints],
    reason: &str,
    description: &str,
    requested: T,
    get_value: impl Fn(&ResourceBounds) -> Option<T>,
) -> Result<(), Rejection> {
    for Constraints { scope, min, max, .. } in constraints {
        let max_violation = get_value(max)
            .filter(|max_value| requested > *max_value)
            .map(|max_value| ("allows at most", max_value));
        let min_violation = get_value(min)
            .filter(|min_value| requested < *min_value)
            .map(|min_value| ("needs at least", min_value));
        if let Some((verb, bound)) = max_violation.or(min_violation) {
            let cause = format!("{description} is {requested}, but {scope} {verb} {bound}");
            return Err(Rejection::new_rejected(reason, cause));
        }
    }
    Ok(())
}

/// A count or a size. The policy does not distinguish them, so multiples of 1 MiB are formatted as
/// sizes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CountOrSize(pub u64);

impl Display for CountOrSize {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let is_size = self.0 > 0 && self.0.is_multiple_of(ByteSize::from_mib(1).0);
        if is_size { ByteSize(self.0).fmt(f) } else { self.0.fmt(f) }
    }
}
