//! The three job output formats of `qstat`. A header is printed with the first job, so an empty
//! list has none.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, Write};

use hansa_api::DetailLevel;
use hansa_directives::getopt::ParsedArguments;
use hansa_model::{ByteSize, Digest, DurationMs, JobId, JobStatus, JobSummary};

use super::job::{self, EnvironmentVariables};
use crate::attribute_writer::{AttributeWriter, ObjectKind, OutputFormat};
use crate::attributes::escape_control_characters;
use crate::clock::format_local_time;
use crate::table::TableColumn::{Left, Right, Unbounded};
use crate::table::{self, MISSING_VALUE, TableColumn, format_optional, format_short_size};
use crate::{CommandError, CommandSession};

const JOB_KIND: ObjectKind = ObjectKind { label: "Job Id: ", key: "Jobs", indent: "    " };
/// Maximum number of job environments cached during `qstat -f`.
const ENVIRONMENT_CACHE_CAPACITY: usize = 64;

pub enum QstatFormat {
    Default(DefaultFormat),
    Alternate(AlternateFormat),
    Full {
        attribute_writer: AttributeWriter,
        variables: BTreeMap<Digest, Option<EnvironmentVariables>>,
    },
}

impl QstatFormat {
    pub fn begin_output(
        session: &mut CommandSession,
        arguments: &ParsedArguments,
    ) -> Result<Self, CommandError> {
        let has_flag = |letter| arguments.has_flag(letter);
        let overrides_full = has_flag('u') && !has_flag('F');
        Ok(if has_flag('f') && !overrides_full {
            let format = OutputFormat::from_arguments(arguments, !has_flag('w') && !has_flag('1'))?;
            let attribute_writer = AttributeWriter::begin_output(
                JOB_KIND,
                format,
                &mut session.client,
                &mut session.writer,
            )?;
            Self::Full { attribute_writer, variables: BTreeMap::new() }
        } else if "aGHinrsTu".chars().any(has_flag) {
            Self::Alternate(AlternateFormat {
                arguments: arguments.clone(),
                is_header_written: false,
            })
        } else {
            Self::Default(DefaultFormat::new(has_flag('w'), has_flag('p')))
        })
    }

    pub fn get_detail_level(&self) -> DetailLevel {
        match self {
            Self::Default(DefaultFormat { shows_percent: false, .. }) => DetailLevel::Summary,
            Self::Alternate(format)
                if format.arguments.has_flag('s') || format.arguments.has_flag('T') =>
            {
                DetailLevel::Full
            }
            Self::Default(_) | Self::Alternate(_) => DetailLevel::Basic,
            Self::Full { .. } => DetailLevel::Full,
        }
    }

    /// Writes a job summary. Valid only if [`get_detail_level`](Self::get_detail_level) requests
    /// summaries.
    pub fn write_summary(
        &mut self,
        session: &mut CommandSession,
        row: &JobSummary,
    ) -> Result<(), CommandError> {
        match self {
            Self::Default(format) => Ok(format.write_job(&mut session.writer, row, None)?),
            _ => Err(hansa_client::ClientError::UnexpectedResponse.into()),
        }
    }

    pub fn write_status(
        &mut self,
        session: &mut CommandSession,
        status: &JobStatus,
    ) -> Result<(), CommandError> {
        let writer = &mut session.writer;
        match self {
            Self::Default(format) => format.write_job(
                writer,
                &status.to_summary(),
                format.shows_percent.then(|| compute_percent_done(status)),
            )?,
            Self::Alternate(format) => format.write_job(writer, status)?,
            Self::Full { attribute_writer, variables } => {
                if variables.len() > ENVIRONMENT_CACHE_CAPACITY {
                    variables.clear();
                }
                // Ignore errors: the job may have ended and its payload been removed since its
                // status was read.
                let fetch_environment = || {
                    session
                        .client
                        .get_payload(&status.id.clone().into())
                        .ok()
                        .map(|payload| payload.environment.clone())
                };
                let variables = status.payload.and_then(|digest| {
                    variables.entry(digest).or_insert_with(fetch_environment).as_ref()
                });
                attribute_writer.write_object(
                    writer,
                    &status.id.to_string(),
                    &job::build_job_attributes(status, variables),
                )?;
            }
        }
        Ok(())
    }

    pub fn finish_output(self, session: &mut CommandSession) -> Result<(), CommandError> {
        match self {
            Self::Full { attribute_writer, .. } => {
                Ok(attribute_writer.finish_output(&mut session.writer)?)
            }
            Self::Default(_) | Self::Alternate(_) => Ok(()),
        }
    }
}

/// The default six-column format. It does not allocate per row, since there may be a million rows.
pub struct DefaultFormat {
    columns: [TableColumn; 8],
    shows_percent: bool,
    is_header_written: bool,
    id_buffer: String,
    time_buffer: String,
}

impl DefaultFormat {
    pub fn new(is_wide: bool, shows_percent: bool) -> Self {
        let width = if is_wide { 30 } else { 16 };
        // Zero-width columns reproduce OpenPBS's double spaces.
        let columns = [
            Left(width),
            Left(0),
            Left(width),
            Left(width),
            Left(0),
            Right(8),
            Left(1),
            Left(width),
        ];
        Self {
            columns,
            shows_percent,
            is_header_written: false,
            id_buffer: String::new(),
            time_buffer: String::new(),
        }
    }

    pub fn write_job(
        &mut self,
        writer: &mut impl Write,
        row: &JobSummary,
        percent: Option<u64>,
    ) -> io::Result<()> {
        if !std::mem::replace(&mut self.is_header_written, true) {
            let mut columns = self.columns;
            columns[7] = Unbounded(5);
            let time = if self.shows_percent { "% done" } else { "Time Use" };
            table::write_header(
                writer,
                &columns,
                &["Job id", "", "Name", "User", "", time, "S", "Queue"],
            )?;
        }
        self.id_buffer.clear();
        self.time_buffer.clear();
        write_short_id(&mut self.id_buffer, &row.id);
        _ = match (percent, row.cpu_time) {
            (Some(percent), _) => write!(self.time_buffer, "{percent}"),
            (None, Some(time)) => write!(self.time_buffer, "{time}"),
            (None, None) => self.time_buffer.write_char('0'),
        };
        let queue = row.queue.as_ref().map_or(MISSING_VALUE, |queue| queue.as_str());
        let mut letter = [0; 4];
        let state = row.state.to_letter().encode_utf8(&mut letter);
        table::write_row(
            writer,
            &self.columns,
            &[
                &self.id_buffer,
                "",
                &row.name,
                row.owner.as_str(),
                "",
                &self.time_buffer,
                state,
                queue,
            ],
        )
    }
}

fn write_short_id(text: &mut String, id: &JobId) {
    _ = write!(text, "{}{}.", id.number, id.kind);
    text.push_str(job::strip_domain(id.site.as_str()));
}

/// Returns the percentage of an array's tasks that are done, or else of the walltime used.
fn compute_percent_done(status: &JobStatus) -> u64 {
    let (done, total) = match (&status.tasks, &status.spec.array) {
        (Some(tasks), Some(array)) => (tasks.done.into(), array.tasks.count().into()),
        _ => (
            job::get_current_usage(status).map_or(0, |usage| usage.walltime.0),
            job::get_walltime_limit(status).0,
        ),
    };
    (done.saturating_mul(100) / total.max(1)).min(100)
}

/// The alternate eleven-column format. `-n` adds the hosts and `-s` the comment.
pub struct AlternateFormat {
    pub arguments: ParsedArguments,
    pub is_header_written: bool,
}

impl AlternateFormat {
    pub fn write_job(&mut self, writer: &mut impl Write, status: &JobStatus) -> io::Result<()> {
        let has_flag = |letter| self.arguments.has_flag(letter);
        let [
            id_width,
            user_width,
            queue_width,
            name_width,
            session_width,
            nodes_width,
            tasks_width,
        ] = if has_flag('w') { [30, 15, 15, 15, 8, 4, 5] } else { [15, 8, 8, 10, 6, 3, 3] };
        let columns = [
            Left(id_width),
            Left(user_width),
            Left(queue_width),
            Left(name_width),
            Right(session_width),
            Right(nodes_width),
            Right(tasks_width),
            Right(6),
            Right(5),
            Left(1),
            Right(5),
        ];
        if !std::mem::replace(&mut self.is_header_written, true) {
            let titles = columns.map(|column| Left(column.get_width()));
            let last_title = if has_flag('T') { "Start" } else { "Elap" };
            writeln!(writer, "\n{}: ", status.id.site)?;
            table::write_row(
                writer,
                &titles,
                &["", "", "", "", "", "", "", "Req'd", "Req'd", "", last_title],
            )?;
            let names = "Job ID,Username,Queue,Jobname,SessID,NDS,TSK,Memory,Time,S,Time";
            table::write_header(writer, &titles, &names.split(',').collect::<Vec<_>>())?;
        }
        let request = &status.spec.request;
        let mut id = String::new();
        write_short_id(&mut id, &status.id);
        let memory = Some(request.sum_mem()).filter(|memory| *memory != ByteSize::ZERO);
        let format_gigabytes = |size: ByteSize| format!("{}gb", size.0.div_ceil(1 << 30));
        let last_cell = if has_flag('T') {
            status.estimated_start.map(|start| format_local_time(start, "%a-%H:%M"))
        } else {
            job::get_current_usage(status).map(|usage| format_hours_and_minutes(usage.walltime))
        };
        let values = [
            id,
            status.owner.name.to_string(),
            format_optional(status.spec.queue.as_ref()),
            status.spec.name.to_string(),
            MISSING_VALUE.into(),
            request.count_chunks().to_string(),
            request.count_cpus().to_string(),
            format_optional(memory.map(if has_flag('G') {
                format_gigabytes
            } else {
                format_short_size
            })),
            format_hours_and_minutes(job::get_walltime_limit(status)),
            status.state.to_letter().into(),
            format_optional(last_cell),
        ];
        table::write_cells(writer, &columns, &values)?;
        let separator = if has_flag('1') { " " } else { "\n   " };
        if has_flag('n') {
            let placed_attempt =
                status.execution.as_ref().filter(|attempt| !attempt.placement.is_empty());
            let hosts = placed_attempt.map(|attempt| {
                job::format_exec_host(request, &attempt.placement, job::strip_domain)
            });
            write!(writer, "{separator}{}", format_optional(hosts))?;
        }
        if has_flag('s') {
            write!(
                writer,
                "{separator}{}",
                escape_control_characters(status.comment.as_deref().unwrap_or(MISSING_VALUE))
            )?;
        }
        writeln!(writer)
    }
}

fn format_hours_and_minutes(duration: DurationMs) -> String {
    format!("{:02}:{:02}", duration.as_secs() / 3600, duration.as_secs() / 60 % 60)
}
