//! `qstat -Q`, `-q` and `-B`: queue and server status.

use std::io::Write;

use hansa_api::{QueueView, StateCounts};
use hansa_directives::getopt::ParsedArguments;
use hansa_model::policy::QueueKind;

use crate::attribute_writer::{AttributeWriter, ObjectKind, OutputFormat};
use crate::attributes::{AttributeValue, Attributes};
use crate::table::TableColumn::{Left, Right, Unbounded};
use crate::table::{self, MISSING_VALUE, TableColumn, format_optional};
use crate::{CommandError, CommandSession, PBS_VERSION};

const QUEUE_KIND: ObjectKind = ObjectKind { label: "Queue: ", key: "Queue", indent: "    " };
const SERVER_KIND: ObjectKind = ObjectKind { label: "Server: ", key: "Server", indent: "    " };
const COUNT_COLUMN: TableColumn = Right(5);
const COUNT_TITLES: [&str; 6] = ["Que", "Run", "Hld", "Wat", "Trn", "Ext"];

pub fn print_queues(
    session: &mut CommandSession,
    arguments: &ParsedArguments,
) -> Result<(), CommandError> {
    let all_queues = session.client.list_queues()?;
    let mut selected: Vec<_> =
        all_queues.iter().filter(|_| arguments.operands.is_empty()).collect();
    for operand in &arguments.operands {
        match session.parse_destination(operand) {
            Ok(name) => selected.extend(
                all_queues
                    .iter()
                    .filter(|queue| name.as_ref().is_none_or(|name| *name == queue.name)),
            ),
            Err(error) => session.report_error(error),
        }
    }
    if arguments.has_flag('f') {
        let mut attribute_writer = create_attribute_writer(session, QUEUE_KIND, arguments)?;
        for queue in selected {
            attribute_writer.write_object(
                &mut session.writer,
                queue.name.as_str(),
                &build_queue_attributes(queue),
            )?;
        }
        Ok(attribute_writer.finish_output(&mut session.writer)?)
    } else if selected.is_empty() {
        Ok(())
    } else if arguments.has_flag('q') {
        print_limits_table(session, &selected)
    } else {
        print_counts_table(session, &selected)
    }
}

pub fn print_server(
    session: &mut CommandSession,
    arguments: &ParsedArguments,
) -> Result<(), CommandError> {
    for name in &arguments.operands {
        session.parse_destination(&format!("@{}", name.trim_start_matches('@')))?;
    }
    let server = session.client.get_server_info()?;
    if arguments.has_flag('f') {
        let mut attributes = Attributes::default();
        attributes.add_text("server_state", "Active");
        attributes.add_text("server_host", &server.site);
        attributes.add_bool("scheduling", true);
        add_job_counts(&mut attributes, &server.jobs);
        attributes.add_optional("default_queue", server.default_queue);
        attributes.add_bool("job_history_enable", true);
        attributes.add_number("max_array_size", hansa_model::limits::MAX_ARRAY_TASKS);
        attributes.add_text("pbs_version", PBS_VERSION);
        attributes.add_joined("comment", &server.alerts);
        let mut attribute_writer = create_attribute_writer(session, SERVER_KIND, arguments)?;
        attribute_writer.write_object(&mut session.writer, server.site.as_str(), &attributes)?;
        return Ok(attribute_writer.finish_output(&mut session.writer)?);
    }
    let columns = [[Left(16)].as_slice(), &[COUNT_COLUMN; 8], &[Unbounded(11)]].concat();
    let titles = [["Server", "Max", "Tot"].as_slice(), &COUNT_TITLES, &["Status"]].concat();
    table::write_header(&mut session.writer, &columns, &titles)?;
    let leading_cells = [server.site.to_string(), "0".into(), server.jobs.get_total().to_string()];
    let values =
        [leading_cells.as_slice(), &format_job_counts(&server.jobs), &["Active".into()]].concat();
    Ok(table::write_row(&mut session.writer, &columns, &values)?)
}

fn create_attribute_writer(
    session: &mut CommandSession,
    kind: ObjectKind,
    arguments: &ParsedArguments,
) -> Result<AttributeWriter, CommandError> {
    let format = OutputFormat::from_arguments(
        arguments,
        !arguments.has_flag('w') && !arguments.has_flag('1'),
    )?;
    AttributeWriter::begin_output(kind, format, &mut session.client, &mut session.writer)
}

fn print_counts_table(
    session: &mut CommandSession,
    queues: &[&QueueView],
) -> Result<(), CommandError> {
    let columns = [
        [Left(16), COUNT_COLUMN, COUNT_COLUMN, Right(3), Right(3)].as_slice(),
        &[COUNT_COLUMN; 6],
        &[Unbounded(4)],
    ]
    .concat();
    let titles =
        [["Queue", "Max", "Tot", "Ena", "Str"].as_slice(), &COUNT_TITLES, &["Type"]].concat();
    table::write_header(&mut session.writer, &columns, &titles)?;
    for queue in queues {
        let enabled = if is_enabled(queue) { "yes" } else { "no" };
        let leading_cells =
            [queue.name.as_str(), "0", &queue.jobs.get_total().to_string(), enabled, "yes"]
                .map(String::from);
        let values = [
            leading_cells.as_slice(),
            &format_job_counts(&queue.jobs),
            &[get_queue_type(queue)[..4].into()],
        ]
        .concat();
        table::write_row(&mut session.writer, &columns, &values)?;
    }
    Ok(())
}

fn print_limits_table(
    session: &mut CommandSession,
    queues: &[&QueueView],
) -> Result<(), CommandError> {
    let site = session.client.get_server_info()?.site;
    let writer = &mut session.writer;
    let columns = [
        Left(16),
        Right(6),
        Right(8),
        Right(8),
        Right(4),
        COUNT_COLUMN,
        COUNT_COLUMN,
        Right(4),
        Right(6),
    ];
    let titles = ["Queue", "Memory", "CPU Time", "Walltime", "Node", "Run", "Que", "Lm", "State"];
    writeln!(writer, "\nserver: {site}\n")?;
    table::write_header(writer, &columns, &titles)?;
    let (mut total_running, mut total_waiting) = (0, 0);
    for queue in queues {
        let running = queue.jobs.running + queue.jobs.exiting;
        let waiting = queue.jobs.get_total() - running;
        (total_running, total_waiting) = (total_running + running, total_waiting + waiting);
        let (walltime, running, waiting) =
            (format_optional(queue.max_walltime), running.to_string(), waiting.to_string());
        let state = if is_enabled(queue) { "E R" } else { "D R" };
        let values = [
            queue.name.as_str(),
            MISSING_VALUE,
            MISSING_VALUE,
            &walltime,
            MISSING_VALUE,
            &running,
            &waiting,
            MISSING_VALUE,
            state,
        ];
        table::write_row(writer, &columns, &values)?;
    }
    Ok(writeln!(writer, "{:47}----- -----\n{:47}{total_running:5} {total_waiting:5}", "", "")?)
}

fn build_queue_attributes(queue: &QueueView) -> Attributes {
    let mut attributes = Attributes::default();
    attributes.add_text("queue_type", get_queue_type(queue));
    add_job_counts(&mut attributes, &queue.jobs);
    if let Some(walltime) = queue.max_walltime {
        let mut maxima = Attributes::default();
        maxima.add_text("walltime", walltime);
        attributes.push("resources_max", AttributeValue::Group(maxima));
    }
    attributes.add_bool("enabled", is_enabled(queue));
    attributes.add_bool("started", true);
    attributes.add_text("kind", format!("{:?}", queue.kind).to_lowercase());
    attributes.add_number("guest_jobs", queue.remote_job_count);
    attributes.add_joined("member_sites", queue.members.iter().map(|(site, _)| site));
    attributes
}

fn add_job_counts(attributes: &mut Attributes, jobs: &StateCounts) {
    let StateCounts { queued, held, waiting, running, exiting } = jobs;
    attributes.add_number("total_jobs", jobs.get_total());
    attributes.add_text(
        "state_count",
        format_args!("Transit:0 Queued:{queued} Held:{held} Waiting:{waiting} Running:{running} Exiting:{exiting} Begun:0"),
    );
}

fn format_job_counts(jobs: &StateCounts) -> [String; 6] {
    [jobs.queued, jobs.running, jobs.held, jobs.waiting, 0, jobs.exiting]
        .map(|count| count.to_string())
}

fn is_enabled(queue: &QueueView) -> bool {
    queue.kind != QueueKind::Draining
}

fn get_queue_type(queue: &QueueView) -> &'static str {
    if queue.kind == QueueKind::Routing { "Route" } else { "Execution" }
}
