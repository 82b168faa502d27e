//! Converts a step's task layout and per-task resources to chunks.

use hansa_model::{Arrangement, ByteSize, Chunk, ResourceRequest, ValueError};

use super::KeywordTable;
use crate::distribute::distribute_count;
use crate::lexer::{is_identifier, strip_quotes};
use crate::values::{self, parse_positive_count};
use crate::{Error, ErrorKind};

pub(super) fn build_chunks(
    keywords: &KeywordTable,
    request: &mut ResourceRequest,
) -> Result<(), Error> {
    place_tasks(keywords, request)?;
    let affinity = keywords.parse_value("task_affinity", |text| {
        parse_named_values(text).map_or(Ok(1), |entries| {
            entries.first().map_or(Ok(1), |(_, count)| parse_positive_count(count))
        })
    })?;
    let thread_count = keywords.parse_value("parallel_threads", parse_positive_count)?;
    let mut per_task_resources =
        Chunk { ncpus: thread_count.or(affinity).unwrap_or(1), ..Chunk::default() };
    let mut per_node_resources = Chunk { ncpus: 0, ..Chunk::default() };
    keywords
        .parse_value("resources", |list| apply_resources(list, &mut per_task_resources, request))?;
    keywords.parse_value("node_resources", |list| {
        apply_resources(list, &mut per_node_resources, request)
    })?;
    keywords.parse_value("requirements", |expression| {
        apply_requirements(expression, &mut per_node_resources)
    })?;
    for chunk in &mut request.chunks {
        let task_count = chunk.mpiprocs.unwrap_or(1);
        chunk.ncpus =
            per_task_resources.ncpus.saturating_mul(task_count).max(per_node_resources.ncpus);
        chunk.ngpus =
            per_task_resources.ngpus.saturating_mul(task_count).max(per_node_resources.ngpus);
        chunk.mem =
            per_task_resources.mem.saturating_mul(task_count.into()).max(per_node_resources.mem);
        chunk.ompthreads = thread_count.or((task_count > 1).then_some(per_task_resources.ncpus));
        chunk.resources = per_node_resources.resources.clone();
    }
    let exclusive =
        keywords.parse_value("node_usage", |usage| match usage.to_lowercase().as_str() {
            "not_shared" | "slice_not_shared" => Ok(true),
            "shared" => Ok(false),
            _ => Err(ValueError::new("choice", usage, "write shared or not_shared")),
        })?;
    request.place.exclusive = exclusive.unwrap_or_default();
    Ok(())
}

/// Creates a chunk for each node or block, with its task count in `mpiprocs`.
fn place_tasks(keywords: &KeywordTable, request: &mut ResourceRequest) -> Result<(), Error> {
    // A serial step ignores the task layout keywords that it may inherit from a preceding parallel
    // step.
    if keywords.get_text("job_type").is_some_and(|kind| kind.eq_ignore_ascii_case("serial")) {
        return Ok(());
    }
    let parse_minimum = |range: &str| {
        parse_positive_count(
            range.split(',').find(|bound| !bound.trim().is_empty()).unwrap_or(range),
        )
    };
    let node_count = keywords.parse_value("node", parse_minimum)?;
    let tasks_per_node = keywords.parse_value("tasks_per_node", parse_positive_count)?;
    let total_tasks = keywords.parse_value("total_tasks", parse_positive_count)?;
    let processor_count = keywords
        .parse_value("min_processors", parse_positive_count)?
        .or(keywords.parse_value("max_processors", parse_positive_count)?);
    let block = keywords.parse_value("blocking", |block| {
        if block.eq_ignore_ascii_case("unlimited") { Ok(1) } else { parse_positive_count(block) }
    })?;
    let create_chunk = |count, tasks| Chunk { count, mpiprocs: Some(tasks), ..Chunk::default() };
    let create_conflict_error = |cause: &str| {
        keywords.create_error("total_tasks", ErrorKind::from_illegal_value("total_tasks", cause))
    };
    match (
        keywords.parse_value("task_geometry", parse_task_geometry)?,
        node_count,
        total_tasks.or(processor_count),
    ) {
        (Some(groups), ..) => {
            request.chunks =
                groups.into_iter().map(|task_count| create_chunk(1, task_count)).collect()
        }
        (None, Some(nodes), Some(total)) => {
            if total < nodes {
                return Err(create_conflict_error("the total is less than one task per node"));
            }
            if tasks_per_node.is_some_and(|task_count| task_count.checked_mul(nodes) != Some(total))
            {
                return Err(create_conflict_error("the total must equal node * tasks_per_node"));
            }
            request.chunks = vec![create_chunk(nodes, 1)];
            distribute_count(request, total, |chunk, tasks| chunk.mpiprocs = Some(tasks));
        }
        (None, None, Some(total)) => {
            let block = tasks_per_node.or(block).unwrap_or(1);
            request.chunks =
                vec![create_chunk(total / block, block), create_chunk(1, total % block)];
            request.chunks.retain(|chunk| chunk.count > 0 && chunk.mpiprocs != Some(0));
            return Ok(());
        }
        (None, None, None) if tasks_per_node.is_none() => {}
        (None, nodes, None) => {
            request.chunks = vec![create_chunk(nodes.unwrap_or(1), tasks_per_node.unwrap_or(1))]
        }
    }
    if request.count_chunks() > 1 {
        request.place.arrangement = Arrangement::Scatter;
    }
    Ok(())
}

/// Parses a `task_geometry` such as `{(0,1)(2)}` and returns the task count of each node.
fn parse_task_geometry(text: &str) -> Result<Vec<u32>, ValueError> {
    let groups =
        parse_named_values(text.trim_matches(['{', '}'])).filter(|groups| !groups.is_empty());
    let groups =
        groups.ok_or_else(|| ValueError::new("geometry", text, "write it as {(0,1)(2)}"))?;
    let count_tasks = |tasks: &str| {
        tasks.split(',').try_fold(0, |sum, task| values::parse_count(task).map(|_| sum + 1))
    };
    groups.into_iter().map(|(_, tasks)| count_tasks(tasks)).collect()
}

/// Parses `name(value) name(value)` into pairs.
fn parse_named_values(list: &str) -> Option<Vec<(&str, &str)>> {
    let entries = list.split_inclusive(')').filter(|entry| !entry.trim().is_empty());
    let parse_entry = |entry| {
        let (name, value) = str::strip_suffix(entry, ')')?.split_once('(')?;
        Some((name.trim_matches([' ', '\t', ',']), value.trim()))
    };
    entries.map(parse_entry).collect()
}

fn apply_resources(
    list: &str,
    chunk: &mut Chunk,
    request: &mut ResourceRequest,
) -> Result<(), ValueError> {
    let create_error =
        || ValueError::new("list", list, "write it as ConsumableCpus(2) ConsumableMemory(2gb)");
    for (name, amount) in parse_named_values(list).ok_or_else(create_error)? {
        match name.to_ascii_lowercase().as_str() {
            "consumablecpus" => chunk.ncpus = parse_positive_count(amount)?,
            "consumablememory" => chunk.mem = parse_size(amount, "mb")?,
            "consumablevirtualmemory" if chunk.mem == ByteSize::ZERO => {
                chunk.mem = parse_size(amount, "mb")?
            }
            "consumablevirtualmemory" => {}
            "gpu" | "gpus" | "ngpus" => chunk.ngpus = values::parse_count(amount)?,
            _ if is_identifier(name) => _ = request.job_wide.insert(name.into(), amount.into()),
            _ => return Err(create_error()),
        }
    }
    Ok(())
}

/// Applies a `requirements` expression such as `(Feature == "big") && (Memory >= 2048)` to `node`.
fn apply_requirements(expression: &str, node: &mut Chunk) -> Result<(), ValueError> {
    let create_error = || {
        ValueError::new(
            "requirement",
            expression,
            "Hansa supports ==, != and Memory >=, joined by &&",
        )
    };
    if expression.contains("||") || expression.len() > 1000 {
        return Err(create_error());
    }
    for term in expression.replace(['(', ')'], "").split("&&") {
        let split_at_operator = |operator| {
            term.split_once(operator)
                .map(|(name, value)| (name.trim(), operator, strip_quotes(value.trim())))
        };
        let (name, operator, value) = ["==", "!=", ">=", ">"]
            .into_iter()
            .find_map(split_at_operator)
            .ok_or_else(create_error)?;
        let (resource, value) = match (name.to_ascii_lowercase().as_str(), operator) {
            ("memory", ">=" | ">") => {
                node.mem = node.mem.max(parse_size(value, "mb")?);
                continue;
            }
            ("feature", "==") => (value.to_owned(), "True".into()),
            ("feature", "!=") => (value.to_owned(), "False".into()),
            (name, "==" | "!=") => {
                let name = match name {
                    "machine" => "host",
                    "opsys" => "os",
                    other => other,
                };
                (name.to_owned(), format!("{}{value}", if operator == "!=" { "^" } else { "" }))
            }
            _ => return Err(create_error()),
        };
        if !is_identifier(&resource) {
            return Err(create_error());
        }
        node.resources.insert(resource.into(), value.into());
    }
    Ok(())
}

/// Parses a size that may have a decimal fraction, using `default_unit` if `text` has no unit.
pub(super) fn parse_size(text: &str, default_unit: &str) -> Result<ByteSize, ValueError> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit =
        format!("1{}", if unit.is_empty() { default_unit } else { unit }).parse::<ByteSize>();
    let bytes = unit.ok().and_then(|unit| values::parse_scaled_number(number.trim(), unit.0));
    bytes.map(ByteSize).ok_or_else(|| ValueError::new("size", text, "write it as 512mb or 1.5gb"))
}
