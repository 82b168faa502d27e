//! Parses job options from scripts and command lines, in four dialects, into one job
//! representation.
//!
//! PBS and Torque share the `#PBS` prefix and are parsed together. Grid Engine's `#$` and
//! LoadLeveler's `# @` directives apply only if the script has no `#PBS` line. The command line
//! always uses PBS syntax and overrides the script. This crate reads no clock or file directly: see
//! [`SubmitContext`].

mod distribute;
mod error;
pub mod getopt;
mod grid_engine;
mod job;
mod lexer;
mod loadleveler;
mod missing;
mod paths;
mod pbs;
mod script;
mod start_time;
mod summary;
mod values;

use hansa_model::Program;

pub use error::{Error, ErrorKind};
pub use job::{ParsedJob, SubmitContext};
pub use pbs::HELP as QSUB_HELP;
pub use pbs::{QsubOperands, QsubOptions};
use script::JobScript;
pub use script::SourceLine;
pub use start_time::parse_start_time;
pub use summary::{RequestSummary, format_join_option};

/// The program that a job runs.
#[derive(Clone, Debug)]
pub enum JobSource<'a> {
    /// A job script. `name` is the file's path, or `None` for standard input.
    Script {
        name: Option<&'a str>,
        text: &'a [u8],
    },
    Command(Vec<String>),
    /// The owner's shell, for `qsub -I`.
    Shell,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    /// The PBS or Torque dialect. Also used for a script without directives.
    Pbs,
    GridEngine,
    #[serde(rename = "loadleveler")]
    LoadLeveler,
}

#[derive(Clone, Debug)]
pub struct ParseResult {
    pub dialect: Dialect,
    /// One job, or one job per LoadLeveler step.
    pub jobs: Vec<ParsedJob>,
    pub warnings: Vec<String>,
}

/// Builds the jobs described by `source` and the command-line `options`.
pub fn parse_jobs(
    source: JobSource<'_>,
    options: &QsubOptions,
    context: &dyn SubmitContext,
) -> Result<ParseResult, Error> {
    let (name, script) = match &source {
        JobSource::Script { name, text } => (*name, JobScript::new(text)?),
        JobSource::Command(_) | JobSource::Shell => (None, JobScript::default()),
    };
    let program = match source {
        JobSource::Script { .. } => script.to_program(),
        JobSource::Command(arguments) => Program::Command(arguments),
        JobSource::Shell => Program::Shell,
    };
    let mut warnings = Vec::new();
    if script.is_blank() && matches!(program, Program::Script { .. }) {
        warnings.push("the script is empty".into());
    }
    let mut job = ParsedJob::new(name, program, context);

    let prefix = options.get_directive_prefix(context);
    let header = pbs::parse_header(&script, &prefix, &mut warnings)?;
    let allows_other_dialect = header.is_none() && prefix == pbs::PREFIX;
    let (dialect, jobs) = if allows_other_dialect && loadleveler::has_directives(&script) {
        (
            Dialect::LoadLeveler,
            loadleveler::parse_steps(&script, &job, options, context, &mut warnings)?,
        )
    } else if allows_other_dialect && grid_engine::has_directives(&script) {
        grid_engine::apply_directives(&script, &mut job, options, context, &mut warnings)?;
        (Dialect::GridEngine, vec![job])
    } else {
        options.merge_over(header.unwrap_or_default()).apply_to_job(
            &mut job,
            context,
            &mut warnings,
        )?;
        (Dialect::Pbs, vec![job])
    };
    for job in &jobs {
        job.spec
            .validate_options()
            .and_then(|()| job.payload.validate_payload())
            .map_err(ErrorKind::from)?;
        warnings.extend(job.find_shared_staging_path().map(|path| {
            format!(
                "all tasks stage {path}, and they share a directory; \
                 omit -W sandbox=HOME, or put ^array_index^ in that name"
            )
        }));
        warnings.extend(missing::find_missing_paths(job, context));
        warnings.extend(job.find_misplaced_wildcard().map(|path| {
            format!("{path} is used literally: only the last component of a source path may be a pattern")
        }));
        warnings
            .extend(job.find_shared_output_path().map(|path| {
                format!("each task overwrites {path}; put ^array_index^ in that name")
            }));
    }
    warnings.dedup();
    Ok(ParseResult { dialect, jobs, warnings })
}
