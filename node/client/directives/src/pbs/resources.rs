//! Applies the `-l` resources: first those that define chunks, then totals that are distributed
//! over the chunks, then the rest.

use std::collections::BTreeMap;

use hansa_model::limits::MAX_OPTIONS_BYTES;
use hansa_model::{
    Arrangement, ByteSize, Chunk, JobSpec, RequestError, ResourceRequest, ValueError,
};

use super::{OptionValue, chunks};
use crate::distribute::{distribute_count, distribute_memory};
use crate::lexer::{is_identifier, split_items};
use crate::{Error, ErrorKind, values};

/// Resources that define the chunks and their placement, in application order.
const LAYOUT_RESOURCES: [&str; 3] = ["nodes", "procs", "place"];
/// Job-wide alternatives to the per-chunk values of `select`, in application order.
const TOTAL_RESOURCES: [&str; 7] =
    ["ncpus", "ngpus", "gpus", "mpiprocs", "ompthreads", "vmem", "mem"];
/// Resources that apply to every chunk.
const PER_CHUNK_RESOURCES: [&str; 5] = ["pmem", "arch", "host", "vnode", "feature"];
const JOB_WIDE_RESOURCES: [&str; 11] = [
    "cput",
    "file",
    "naccesspolicy",
    "pcput",
    "pe",
    "pvmem",
    "reserve",
    "site",
    "soft_walltime",
    "walltime",
    "wd",
];

/// Validates and normalizes a resource name. Built-in names are case-insensitive; site-defined
/// names keep their case.
pub(super) fn canonicalize_name(name: &str) -> Result<String, ErrorKind> {
    if !is_identifier(name) {
        return Err(ErrorKind::from_illegal_value(
            "-l",
            format!("{name:?} is not a valid resource name"),
        ));
    }
    let built_in =
        iter_built_in_resources().chain(["select"]).find(|known| known.eq_ignore_ascii_case(name));
    Ok(built_in.unwrap_or(name).to_owned())
}

pub(super) fn is_job_wide(name: &str) -> bool {
    name == "select" || LAYOUT_RESOURCES.contains(&name) || JOB_WIDE_RESOURCES.contains(&name)
}

fn iter_built_in_resources() -> impl Iterator<Item = &'static str> {
    LAYOUT_RESOURCES
        .into_iter()
        .chain(TOTAL_RESOURCES)
        .chain(PER_CHUNK_RESOURCES)
        .chain(JOB_WIDE_RESOURCES)
}

pub(super) fn apply_resources(
    resources: &BTreeMap<String, OptionValue>,
    spec: &mut JobSpec,
    warnings: &mut Vec<String>,
) -> Result<(), Error> {
    reject_mixed_styles(resources)?;
    if resources.contains_key("pmem") {
        // `pmem` applies only to chunks without memory, so clear the memory that an altered job had
        // before.
        for chunk in &mut spec.request.chunks {
            chunk.mem = ByteSize::ZERO;
        }
    }
    if let Some(option_value) = resources.get("select") {
        let mut select_warnings = Vec::new();
        let chunks = chunks::parse_select(&option_value.value, &mut select_warnings);
        spec.request.chunks = chunks.map_err(|cause| option_value.create_error(cause))?;
        warnings.extend(
            select_warnings.into_iter().map(|warning| option_value.format_warning(warning)),
        );
    }
    for name in iter_built_in_resources() {
        let Some(option_value) = resources.get(name) else { continue };
        if PER_CHUNK_RESOURCES.contains(&name)
            && option_value.value.len() * spec.request.chunks.len() > MAX_OPTIONS_BYTES
        {
            return Err(option_value.create_error(RequestError::from_exceeded_limit(
                name,
                ByteSize(MAX_OPTIONS_BYTES as u64),
            )));
        }
        let result = set_resource(name, &option_value.value, spec, resources);
        result.map_err(|error| {
            option_value.create_error(ErrorKind::from_invalid_resource(name, error))
        })?;
    }
    for (name, option_value) in resources {
        if option_value.value.is_empty() {
            spec.request.job_wide.remove(name.as_str());
        } else if name != "select" && !iter_built_in_resources().any(|known| known == name) {
            spec.request.job_wide.insert(name.into(), option_value.value.as_str().into());
        }
    }
    Ok(())
}

fn reject_mixed_styles(resources: &BTreeMap<String, OptionValue>) -> Result<(), Error> {
    let new_style = ["select", "place"].into_iter().find(|name| resources.contains_key(*name));
    let mut old_style = ["nodes", "procs"].into_iter().chain(TOTAL_RESOURCES);
    match new_style.zip(old_style.find_map(|name| resources.get_key_value(name))) {
        Some((new_style, (old_style, option_value))) => {
            let hint =
                format!("-l {old_style} cannot be used with {new_style}: specify it in select");
            Err(option_value.create_error(ErrorKind::from_invalid_resource(old_style, hint)))
        }
        None => Ok(()),
    }
}

fn set_resource(
    name: &str,
    value: &str,
    spec: &mut JobSpec,
    resources: &BTreeMap<String, OptionValue>,
) -> Result<(), ValueError> {
    let (request, limits) = (&mut spec.request, &mut spec.limits);
    let nonempty_value = Some(value).filter(|value| !value.is_empty());
    match name {
        "nodes" => {
            let (chunks, exclusive) = chunks::parse_torque_nodes(value)?;
            replace_chunks(request, chunks);
            request.place.exclusive |= exclusive;
            let is_multi_node = request.count_chunks() > 1 && !resources.contains_key("procs");
            request.place.arrangement =
                if is_multi_node { Arrangement::Scatter } else { Arrangement::Free };
        }
        "procs" => {
            let count = values::parse_positive_count(value)?;
            let cores = Chunk { count, mpiprocs: Some(1), ..Chunk::default() };
            if resources.contains_key("nodes") {
                request.chunks.push(cores);
            } else {
                replace_chunks(request, vec![cores]);
            }
        }
        "place" => request.place = chunks::parse_placement(value)?,
        "ncpus" => set_total_cpus(request, values::parse_count(value)?, value)?,
        "ngpus" => distribute_count(request, values::parse_count(value)?, |chunk, share| {
            chunk.ngpus = share
        }),
        "mpiprocs" => {
            distribute_count(request, values::parse_count(value)?, |chunk, share| {
                chunk.mpiprocs = Some(share)
            });
        }
        "vmem" if resources.contains_key("mem") => {
            limits.process_virtual_memory = Some(value.parse()?)
        }
        "mem" | "vmem" => distribute_memory(request, value.parse()?),
        "pmem" => {
            let memory_per_cpu: ByteSize = value.parse()?;
            for chunk in request.chunks.iter_mut().filter(|chunk| chunk.mem == ByteSize::ZERO) {
                chunk.mem = memory_per_cpu.saturating_mul(chunk.ncpus.into());
            }
        }
        "gpus" => {
            update_each_chunk(request, |chunk| chunks::set_chunk_resource(chunk, "ngpus", value))?
        }
        "feature" => update_each_chunk(request, |chunk| {
            split_items(value, ':')
                .try_for_each(|property| chunks::apply_node_field(chunk, property))
        })?,
        "naccesspolicy" => {
            request.place.exclusive = match value.to_ascii_lowercase().as_str() {
                "singlejob" | "singletask" | "singleuser" | "uniqueuser" => true,
                "shared" => false,
                _ => return Err(ValueError::new("choice", value, "write singlejob or shared")),
            };
        }
        "walltime" => request.walltime = values::parse_time_limit(value)?,
        "pe" => request.parallel_environment = nonempty_value.map(Into::into),
        "reserve" => request.reserve = values::parse_flag(value)?,
        "site" => request.sites = value.parse()?,
        "soft_walltime" => {
            limits.soft_walltime = nonempty_value.map(values::parse_time_limit).transpose()?
        }
        "cput" => limits.job_cpu_time = nonempty_value.map(values::parse_time_limit).transpose()?,
        "pcput" => {
            limits.process_cpu_time = nonempty_value.map(values::parse_time_limit).transpose()?
        }
        "pvmem" => limits.process_virtual_memory = nonempty_value.map(str::parse).transpose()?,
        "file" => limits.file_size = nonempty_value.map(str::parse).transpose()?,
        "wd" => {
            spec.files.work_dir = values::parse_flag(value)?.then(|| spec.files.submit_dir.clone())
        }
        _ => update_each_chunk(request, |chunk| chunks::set_chunk_resource(chunk, name, value))?,
    }
    Ok(())
}

/// Replaces the chunks and keeps the total memory, because Torque's `mem` is independent of
/// `nodes`.
fn replace_chunks(request: &mut ResourceRequest, chunks: Vec<Chunk>) {
    let memory = request.sum_mem();
    request.chunks = chunks;
    if memory != ByteSize::ZERO && request.sum_mem() == ByteSize::ZERO {
        distribute_memory(request, memory);
    }
}

fn set_total_cpus(
    request: &mut ResourceRequest,
    total: u32,
    value: &str,
) -> Result<(), ValueError> {
    if request.count_chunks() > total.max(1).into() {
        return Err(ValueError::new("count", value, "the total is less than one CPU per chunk"));
    }
    // Torque scripts often combine `ncpus=1` with `ppn`. In that case `ppn` takes precedence.
    let has_ppn = request.chunks.iter().any(|chunk| chunk.mpiprocs.is_some_and(|ranks| ranks > 1));
    if request.count_cpus() != u64::from(total) && !(has_ppn && total == 1) {
        distribute_count(request, total, |chunk, share| chunk.ncpus = share);
    }
    Ok(())
}

fn update_each_chunk(
    request: &mut ResourceRequest,
    update: impl Fn(&mut Chunk) -> Result<(), ValueError>,
) -> Result<(), ValueError> {
    request.chunks.iter_mut().try_for_each(update)
}

#[test]
fn help_lists_every_built_in_resource() {
    for name in iter_built_in_resources() {
        let is_listed =
            [' ', ':'].iter().any(|prefix| super::HELP.contains(&format!("{prefix}{name}=")));
        assert!(is_listed, "{name}");
    }
}
