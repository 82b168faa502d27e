//! Tests of the jobs that are parsed from scripts and command lines.

mod grid_engine;
mod headers;
mod loadleveler;
mod pbs;
mod properties;

use hansa_directives::{Error, JobSource, ParseResult, ParsedJob, QsubOptions, SubmitContext};
use jiff::ZonedDateTime;
use jiff::civil::date;
use jiff::tz::{TimeZone, offset};

/// A submit context for user ann in `/data/run`, at 12:00 on 15 March 2027 in UTC+1.
struct StubContext;

const VARIABLES: [(&str, &str); 5] = [
    ("HOME", "/home/ann"),
    ("LOGNAME", "ann"),
    ("MODE", "fast"),
    ("PATH", "/bin"),
    ("PBS_JOBID", "1.outer"),
];

impl SubmitContext for StubContext {
    fn get_working_directory(&self) -> &str {
        "/data/run"
    }

    fn get_hostname(&self) -> &str {
        "login.example.org"
    }

    fn get_user_name(&self) -> Option<String> {
        Some("ann".into())
    }

    fn get_variable(&self, name: &str) -> Option<Vec<u8>> {
        self.list_variables().into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    fn list_variables(&self) -> Vec<(String, Vec<u8>)> {
        VARIABLES.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    fn is_directory(&self, path: &str) -> bool {
        path.ends_with("/logs")
    }

    fn get_current_time(&self) -> ZonedDateTime {
        let noon = date(2027, 3, 15).at(12, 0, 0, 0);
        noon.to_zoned_datetime(TimeZone::fixed(offset(1))).expect("the date must be valid")
    }
}

fn parse_options(arguments: &[&str]) -> Result<QsubOptions, Error> {
    let args: Vec<_> = arguments.iter().map(|argument| argument.to_string()).collect();
    Ok(QsubOptions::parse_arguments(&args)?.0)
}

fn parse_script(arguments: &[&str], script: impl AsRef<[u8]>) -> Result<ParseResult, Error> {
    let source = JobSource::Script { name: Some("bin/job.sh"), text: script.as_ref() };
    hansa_directives::parse_jobs(source, &parse_options(arguments)?, &StubContext)
}

#[track_caller]
fn parse_job(arguments: &[&str], script: &str) -> ParsedJob {
    parse_script(arguments, script)
        .unwrap_or_else(|error| panic!("{script:?}: {error}"))
        .jobs
        .remove(0)
}

/// Returns the chunks and the placement of `script` in PBS syntax.
#[track_caller]
fn format_chunk_layout(script: &str) -> String {
    let request = parse_job(&[], script).spec.request;
    format!("{} {}", request.format_select(), request.place)
}

fn get_job_variable<'a>(job: &'a ParsedJob, name: &str) -> Option<&'a str> {
    job.payload.environment.get(name).and_then(|value| str::from_utf8(value).ok())
}

#[track_caller]
fn assert_rejected(script: &str, expected_message: &str) {
    let error = parse_script(&[], script).err().map(|error| error.to_string());
    assert!(
        error.as_ref().is_some_and(|message| message.contains(expected_message)),
        "expected {expected_message:?} in the error for {script:?}, got {error:?}"
    );
}

#[test]
fn output_path_shared_by_tasks_produces_warning() {
    for (header, should_warn) in [
        ("#PBS -J 1-4 -o all.log", true),
        ("#$ -t 1-4 -e all.log", false),
        ("#PBS -J 1-4 -o log.^array_index^ -e /dev/null", false),
        ("#PBS -t 1-4 -o all.log -e logs", false),
        ("#$ -t 1-4 -cwd", false),
        ("#PBS -o all.log", false),
    ] {
        let warnings = parse_script(&[], format!("{header}\ntrue")).unwrap().warnings;
        assert_eq!(
            warnings.iter().any(|warning| warning.contains("overwrites")),
            should_warn,
            "{header}"
        );
    }
}

#[test]
fn unexpanded_wildcard_produces_warning() {
    for (attribute, should_warn) in [
        ("stageout=run*/a@h:results", true),
        ("stageout=*.dat@h:results/*.dat", true),
        ("stagein=*.in@h:data/a.in", true),
        ("stagein=.@h:data/?.in", false),
        ("stageout=out/*@h:results", false),
    ] {
        let warnings = parse_script(&["-W", attribute], "true").unwrap().warnings;
        assert_eq!(
            warnings.iter().any(|warning| warning.contains("pattern")),
            should_warn,
            "{attribute}"
        );
    }
}
