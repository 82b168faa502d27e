//! `pbsnodes`: lists the local site's nodes, takes them offline and resumes them.

use std::io::Write;

use hansa_api::{NodeAction, NodeState, NodeView, OperatorRequest};
use hansa_directives::getopt::{self, ParsedArguments};
use hansa_model::{ByteSize, RequestError};

use crate::attribute_writer::{AttributeWriter, ObjectKind, OutputFormat};
use crate::attributes::{AttributeValue, Attributes, escape_control_characters};
use crate::qstat::format_kilobytes;
use crate::table::TableColumn::{Left, Right, Unbounded};
use crate::table::{self, MISSING_VALUE, TableColumn, format_optional, format_short_size};
use crate::{CommandError, CommandSession};

pub const USAGE: &str = "\
[-a] [-v] [-S [-j] [-L]] [-F json|dsv] [-D delimiter] [node...]
       pbsnodes -l
       pbsnodes -o [-C comment] node...
       pbsnodes -r node...";

const NODE_KIND: ObjectKind = ObjectKind { label: "", key: "nodes", indent: "     " };

pub fn run_pbsnodes(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "acC:D:F:HjlLorSv")?;
    if "cor".chars().any(|letter| arguments.has_flag(letter)) {
        return update_node_state(session, &arguments);
    }
    if arguments.has_flag('C') || (arguments.has_flag('j') && !arguments.has_flag('S')) {
        return Err(CommandError::from_usage_message("-C needs -o, and -j needs -S"));
    }
    let all_nodes = session.client.list_nodes()?;
    let is_listed =
        |node: &&NodeView| arguments.operands.is_empty() && node.state != NodeState::SubmitHost;
    let mut nodes: Vec<_> = all_nodes.iter().filter(is_listed).collect();
    for name in &arguments.operands {
        match all_nodes.iter().find(|node| node.name.as_str() == name) {
            Some(node) => nodes.push(node),
            None => session.report_error(RequestError::UnknownNode(name.parse()?)),
        }
    }
    if arguments.has_flag('l') {
        return print_unavailable_nodes(session, &nodes);
    }
    let build_attributes = match (arguments.has_flag('S'), arguments.has_flag('j')) {
        (false, _) => build_node_attributes,
        (true, false) => build_summary_attributes,
        (true, true) => build_occupancy_attributes,
    };
    if arguments.has_flag('S') && !arguments.has_flag('F') {
        return print_node_table(session, &arguments, &nodes, build_attributes);
    }
    let format = OutputFormat::from_arguments(&arguments, false)?;
    let mut attribute_writer =
        AttributeWriter::begin_output(NODE_KIND, format, &mut session.client, &mut session.writer)?;
    for node in nodes {
        attribute_writer.write_object(
            &mut session.writer,
            node.name.as_str(),
            &build_attributes(node),
        )?;
    }
    Ok(attribute_writer.finish_output(&mut session.writer)?)
}

fn update_node_state(
    session: &mut CommandSession,
    arguments: &ParsedArguments,
) -> Result<(), CommandError> {
    if arguments.operands.is_empty() {
        return Err(CommandError::from_usage_message("missing node operand"));
    }
    let reason = arguments.get_value('C').unwrap_or("taken offline with pbsnodes").to_owned();
    let action =
        if arguments.has_flag('o') { NodeAction::Drain { reason } } else { NodeAction::Resume };
    for name in &arguments.operands {
        let request = OperatorRequest::Node { node: name.parse()?, action: action.clone() };
        if let Err(error) = session.client.send_operator_request(request) {
            session.report_error(error);
        }
    }
    Ok(())
}

fn print_unavailable_nodes(
    session: &mut CommandSession,
    nodes: &[&NodeView],
) -> Result<(), CommandError> {
    for node in nodes {
        if matches!(
            node.state,
            NodeState::Drained | NodeState::Maintenance | NodeState::Unreachable
        ) {
            let comment = escape_control_characters(node.comment.as_deref().unwrap_or_default());
            writeln!(session.writer, "{:20} {} {comment}", node.name, format_node_state(node))?;
        }
    }
    Ok(())
}

fn print_node_table(
    session: &mut CommandSession,
    arguments: &ParsedArguments,
    nodes: &[&NodeView],
    build_attributes: fn(&NodeView) -> Attributes,
) -> Result<(), CommandError> {
    let writer = &mut session.writer;
    let name_column = Left(if arguments.has_flag('L') { 32 } else { 15 });
    let (columns, titles): (Vec<TableColumn>, &str) = if arguments.has_flag('j') {
        let columns = vec![
            name_column,
            Left(15),
            Right(6),
            Right(5),
            Right(6),
            Right(12),
            Right(7),
            Right(7),
            Right(7),
            Unbounded(7),
        ];
        table::write_row(
            writer,
            &columns,
            &["", "", "", "", "", "mem", "ncpus", "nmics", "ngpus"],
        )?;
        (columns, "vnode state njobs run susp f/t f/t f/t f/t jobs")
    } else {
        let columns = vec![
            name_column,
            Left(15),
            Left(8),
            Left(8),
            name_column,
            Left(10),
            Right(8),
            Right(7),
            Right(7),
            Right(7),
            Unbounded(9),
        ];
        (columns, "vnode state OS hardware host queue mem ncpus nmics ngpus comment")
    };
    table::write_header(writer, &columns, &titles.split(' ').collect::<Vec<_>>())?;
    for node in nodes {
        let format_cell = |(_, value): (_, AttributeValue)| match value {
            AttributeValue::List(items) => {
                format_optional((!items.is_empty()).then(|| items.join(",")))
            }
            value => value.to_text(),
        };
        let values = [node.name.to_string()]
            .into_iter()
            .chain(build_attributes(node).0.into_iter().map(format_cell));
        table::write_row(writer, &columns, &values.collect::<Vec<_>>())?;
    }
    Ok(())
}

fn format_node_state(node: &NodeView) -> &'static str {
    match node.state {
        NodeState::Free | NodeState::SubmitHost => "free",
        NodeState::Busy => "job-busy",
        NodeState::Exclusive => "job-exclusive",
        NodeState::Drained => "offline",
        NodeState::Maintenance => "maintenance",
        NodeState::Unreachable => "state-unknown,down",
    }
}

fn build_node_attributes(node: &NodeView) -> Attributes {
    let build_amounts = |mem, ncpus: u64, ngpus: u64| {
        let mut amounts = Attributes::default();
        amounts.add_text("mem", format_kilobytes(mem));
        amounts.add_number("ncpus", ncpus);
        amounts.add_number("ngpus", ngpus);
        amounts
    };
    let mut attributes = Attributes::default();
    attributes.add_text("Mom", &node.host);
    attributes.add_text("ntype", "PBS");
    attributes.add_text("state", format_node_state(node));
    attributes.add_number("pcpus", node.ncpus);
    let running = node.jobs.iter().filter(|job| !job.is_suspended);
    let cpus = running.flat_map(|job| (0..job.ncpus.max(1)).map(|_| &job.job));
    let jobs: Vec<_> = cpus.enumerate().map(|(cpu, job)| format!("{job}/{cpu}")).collect();
    if !jobs.is_empty() {
        attributes.push("jobs", AttributeValue::List(jobs));
    }
    let mut available = build_amounts(node.mem, node.ncpus.into(), node.ngpus.into());
    available.add_text("host", &node.name);
    available.add_text("vnode", &node.name);
    available.add_resources(&node.resources);
    attributes.push("resources_available", AttributeValue::Group(available));
    attributes.push(
        "resources_assigned",
        AttributeValue::Group(build_amounts(node.used_mem, node.used_cpus, node.used_gpus)),
    );
    attributes.add_optional("comment", node.comment.as_ref());
    attributes.add_text("sharing", "default_shared");
    attributes.add_date("last_heard", node.last_contact);
    attributes.add_date("maintenance_from", node.maintenance.map(|window| window.from));
    attributes.add_date("maintenance_until", node.maintenance.and_then(|window| window.until));
    attributes
}

/// Builds the attributes for `pbsnodes -S`.
fn build_summary_attributes(node: &NodeView) -> Attributes {
    let mut attributes = Attributes::default();
    attributes.add_text("State", format_node_state(node));
    attributes.add_text("OS", format_optional(node.resources.get("os")));
    attributes.add_text("hardware", format_optional(node.resources.get("arch")));
    attributes.add_text("host", &node.host);
    attributes.add_text("queue", MISSING_VALUE);
    attributes.add_text("Memory", format_short_size(node.mem));
    attributes.add_number("ncpus", node.ncpus);
    attributes.add_number("nmics", 0);
    attributes.add_number("ngpus", node.ngpus);
    attributes.add_text("comment", format_optional(node.comment.as_ref()));
    attributes
}

/// Builds the attributes for `pbsnodes -Sj`.
fn build_occupancy_attributes(node: &NodeView) -> Attributes {
    let format_free =
        |used: u64, total: u32| format!("{}/{total}", u64::from(total).saturating_sub(used));
    let free_memory = ByteSize(node.mem.0.saturating_sub(node.used_mem.0));
    let mut attributes = Attributes::default();
    attributes.add_text("State", format_node_state(node));
    attributes.add_number("Total Jobs", node.jobs.len());
    let suspended_count = node.jobs.iter().filter(|job| job.is_suspended).count();
    attributes.add_number("Running Jobs", node.jobs.len() - suspended_count);
    attributes.add_number("Suspended Jobs", suspended_count);
    attributes.add_text(
        "mem f/t",
        format_args!("{}/{}", format_short_size(free_memory), format_short_size(node.mem)),
    );
    attributes.add_text("ncpus f/t", format_free(node.used_cpus, node.ncpus));
    attributes.add_text("nmics f/t", format_free(0, 0));
    attributes.add_text("ngpus f/t", format_free(node.used_gpus, node.ngpus));
    attributes.push(
        "jobs",
        AttributeValue::List(node.jobs.iter().map(|job| job.job.to_string()).collect()),
    );
    attributes
}
