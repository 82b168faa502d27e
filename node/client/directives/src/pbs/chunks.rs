//! Parses the resources that define a job's chunks: PBS's `select` and `place`, and Torque's
//! `nodes`.

use std::collections::BTreeSet;

use hansa_model::{Arrangement, ByteSize, Chunk, PlacementSpec, RequestError, ValueError};

use super::resources::{canonicalize_name, is_job_wide};
use crate::lexer::{is_identifier, split_assignment, split_items};
use crate::{ErrorKind, values};

/// Parses a `select` value of the form `[N:]res=val[:res=val...][+...]`.
pub(super) fn parse_select(
    list: &str,
    warnings: &mut Vec<String>,
) -> Result<Vec<Chunk>, ErrorKind> {
    let create_error = |cause: String| ErrorKind::from_invalid_resource("select", cause);
    let mut chunks = Vec::new();
    for chunk_text in split_items(list, '+') {
        let mut chunk = Chunk::default();
        let mut seen = BTreeSet::new();
        for (index, field) in split_items(chunk_text, ':').enumerate() {
            match split_assignment(field) {
                (count, None) if index == 0 => {
                    chunk.count = values::parse_positive_count(count)
                        .map_err(|error| create_error(error.to_string()))?;
                }
                (_, None) => return Err(create_error(format!("{field:?} is not resource=value"))),
                ("NCPUS", _) => warnings.push("NCPUS has no effect in select: write ncpus".into()),
                (name, Some(value)) => {
                    let name = canonicalize_name(name)?;
                    set_chunk_resource(&mut chunk, &name, value)
                        .map_err(|cause| create_chunk_error(&name, cause))?;
                    if let Some(name) = seen.replace(name) {
                        return Err(create_chunk_error(
                            &name,
                            "the resource is specified twice in one chunk",
                        ));
                    }
                }
            }
        }
        chunks.push(chunk);
    }
    Ok(chunks)
}

fn create_chunk_error(name: &str, cause: impl ToString) -> ErrorKind {
    RequestError::from_invalid_value(format!("select.{name}"), cause).into()
}

/// Sets the resource `name` of `chunk` to `value`.
pub(super) fn set_chunk_resource(
    chunk: &mut Chunk,
    name: &str,
    value: &str,
) -> Result<(), ValueError> {
    match name {
        "ncpus" => chunk.ncpus = values::parse_count(value)?,
        "ngpus" => chunk.ngpus = values::parse_count(value)?,
        "mem" => chunk.mem = value.parse()?,
        // Nodes do not swap, so `vmem` is used as `mem` when `mem` is not specified.
        "vmem" if chunk.mem == ByteSize::ZERO => chunk.mem = value.parse()?,
        "vmem" => _ = value.parse::<ByteSize>()?,
        "mpiprocs" => chunk.mpiprocs = Some(values::parse_count(value)?),
        "ompthreads" => chunk.ompthreads = Some(values::parse_count(value)?),
        _ if value.is_empty() => {
            return Err(ValueError::new("value", value, "the resource value is empty"));
        }
        _ if is_job_wide(name) => {
            let hint = format!("{name} is a job-wide resource, so put a comma before it");
            return Err(ValueError::new("value in a chunk", value, hint));
        }
        "vnode" => _ = chunk.resources.insert("host".into(), value.into()),
        _ => _ = chunk.resources.insert(name.into(), value.into()),
    }
    Ok(())
}

/// Parses a `place` value: an arrangement, a sharing mode and `group=resource`, each optional and
/// separated by colons.
pub(super) fn parse_placement(list: &str) -> Result<PlacementSpec, ValueError> {
    let create_error = |cause| ValueError::new("placement", list, cause);
    let (mut arrangement, mut exclusive, mut group) = (None, None, None);
    for item in split_items(list, ':') {
        let (keyword, value) = split_assignment(item);
        let is_duplicate = match (keyword.to_ascii_lowercase().as_str(), value) {
            ("free", None) => arrangement.replace(Arrangement::Free).is_some(),
            ("pack", None) => arrangement.replace(Arrangement::Pack).is_some(),
            ("scatter" | "vscatter", None) => arrangement.replace(Arrangement::Scatter).is_some(),
            ("excl" | "exclhost", None) => exclusive.replace(true).is_some(),
            ("shared", None) => exclusive.replace(false).is_some(),
            ("group", Some(name)) if is_identifier(name) => group.replace(name.into()).is_some(),
            _ => {
                return Err(create_error(
                    "use free, pack or scatter; excl or shared; and group=RESOURCE",
                ));
            }
        };
        if is_duplicate {
            return Err(create_error(
                "the arrangement, sharing mode and group may each be specified only once",
            ));
        }
    }
    let arrangement = arrangement.unwrap_or_default();
    Ok(PlacementSpec { arrangement, exclusive: exclusive.unwrap_or_default(), group })
}

/// Parses Torque's `{count|host}[:ppn=N][:gpus=N][:property...][+...][#excl]`. Returns the chunks
/// and whether the job is exclusive.
pub(super) fn parse_torque_nodes(list: &str) -> Result<(Vec<Chunk>, bool), ValueError> {
    let (list, suffix) = list.split_once('#').unwrap_or((list, ""));
    if !["", "excl", "shared"].contains(&suffix) {
        return Err(ValueError::new("sharing mode", suffix, "write #excl or #shared"));
    }
    let mut chunks = Vec::new();
    for chunk_text in split_items(list, '+') {
        let mut chunk = Chunk { mpiprocs: Some(1), ..Chunk::default() };
        let mut fields = split_items(chunk_text, ':').peekable();
        if let Some(first) = fields.next_if(|first| !first.contains('=') && !first.starts_with('^'))
        {
            if first.contains(|c: char| c.is_ascii_alphabetic()) {
                set_chunk_resource(&mut chunk, "host", first)?;
            } else {
                chunk.count = values::parse_positive_count(first)?;
            }
        }
        for field in fields {
            apply_node_field(&mut chunk, field)?;
        }
        chunks.push(chunk);
    }
    Ok((chunks, suffix == "excl"))
}

pub(super) fn apply_node_field(chunk: &mut Chunk, field: &str) -> Result<(), ValueError> {
    let (name, value) = split_assignment(field);
    match (name.to_ascii_lowercase().as_str(), value) {
        ("ppn", Some(count)) => {
            chunk.ncpus = values::parse_positive_count(count)
                .map_err(|error| ValueError { kind: "ppn", ..error })?;
            chunk.mpiprocs = Some(chunk.ncpus);
            Ok(())
        }
        ("gpus" | "gpu", Some(count)) => set_chunk_resource(chunk, "ngpus", count),
        // GPU compute modes are ignored, because each GPU is allocated to a single job.
        ("default" | "shared" | "exclusive_process" | "exclusive_thread", None) => Ok(()),
        _ => {
            let negated = name.strip_prefix('^');
            let name = negated.unwrap_or(name);
            if !is_identifier(name) {
                return Err(ValueError::new("node property", field, "write a name, or name=value"));
            }
            match (value, negated.is_some()) {
                (Some(value), true) => set_chunk_resource(chunk, name, &format!("^{value}")),
                (Some(value), false) => set_chunk_resource(chunk, name, value),
                (None, negated) => {
                    set_chunk_resource(chunk, name, if negated { "False" } else { "True" })
                }
            }
        }
    }
}
