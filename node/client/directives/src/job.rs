//! The parsed job, and the interface to the submitting process that parsing needs.

use hansa_model::limits::MAX_JOB_NAME_BYTES;
use hansa_model::policy::GlobPattern;
use hansa_model::{DependencyKind, JobSpec, Payload, Program, Text};
use jiff::ZonedDateTime;
use serde_bytes::ByteBuf;

use crate::paths;

/// Access to the submitting process. Each method is called only when an option needs it.
pub trait SubmitContext {
    /// Returns the absolute path of the working directory.
    fn get_working_directory(&self) -> &str;
    fn get_hostname(&self) -> &str;
    /// Returns the name of the submitting account.
    fn get_user_name(&self) -> Option<String>;
    fn get_variable(&self, name: &str) -> Option<Vec<u8>>;
    fn list_variables(&self) -> Vec<(String, Vec<u8>)>;
    fn is_directory(&self, path: &str) -> bool;
    /// Returns true only if `path` is known not to exist.
    fn is_missing(&self, _path: &str) -> bool {
        false
    }
    /// Returns the current time in the user's time zone.
    fn get_current_time(&self) -> ZonedDateTime;
}

impl dyn SubmitContext + '_ {
    pub(crate) fn get_variable_text(&self, variable: &str) -> Option<String> {
        String::from_utf8(self.get_variable(variable)?).ok()
    }

    pub(crate) fn get_home_directory(&self) -> Option<String> {
        self.get_variable_text("HOME").filter(|home| home.starts_with('/'))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParsedJob {
    pub spec: JobSpec,
    pub payload: Payload,
    pub hold: bool,
    /// `-W block=true`: the command waits for the job and exits with its exit code.
    pub block: bool,
    /// `-z`: the command does not print the job id.
    pub quiet: bool,
    /// Dependencies on earlier jobs of the same [`ParseResult`](crate::ParseResult), by index.
    pub step_dependencies: Vec<(DependencyKind, usize)>,
    /// Grid Engine's `-hold_jid`: name patterns of the owner's jobs that must finish first.
    pub name_dependencies: Vec<GlobPattern>,
}

/// The submitter's variables that are exported to the job with the prefix `PBS_O_`.
const FORWARDED_VARIABLES: [&str; 7] = ["HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"];

impl ParsedJob {
    /// Creates a job with default settings, before any option is applied.
    pub(crate) fn new(script: Option<&str>, program: Program, context: &dyn SubmitContext) -> Self {
        let mut job = Self::from_spec(JobSpec::default(), program);
        if let Some(file) = script.and_then(|path| path.rsplit('/').find(|part| !part.is_empty())) {
            job.spec.name = sanitize_job_name(file);
        }
        job.spec.files.submit_host = context.get_hostname().into();
        job.spec.files.submit_dir = context.get_working_directory().into();
        job.forward_variables("PBS_O_", &FORWARDED_VARIABLES, context);
        job.set_variable("PBS_O_HOST", context.get_hostname());
        job.set_variable("PBS_O_SYSTEM", "Linux");
        job.set_variable("PBS_O_WORKDIR", context.get_working_directory());
        job
    }

    pub(crate) fn from_spec(spec: JobSpec, program: Program) -> Self {
        Self {
            spec,
            payload: Payload { program, environment: Default::default() },
            hold: false,
            block: false,
            quiet: false,
            step_dependencies: Vec::new(),
            name_dependencies: Vec::new(),
        }
    }

    pub(crate) fn set_variable(&mut self, variable: &str, value: impl Into<Vec<u8>>) {
        self.payload.environment.insert(variable.into(), ByteBuf::from(value));
    }

    pub(crate) fn forward_variables(
        &mut self,
        prefix: &str,
        names: &[&str],
        context: &dyn SubmitContext,
    ) {
        for name in names {
            if let Some(value) = context.get_variable(name) {
                self.set_variable(&format!("{prefix}{name}"), value);
            }
        }
    }

    /// Implements `-V`. Skips `PBS_*` variables, which describe the job in which `qsub` runs, and
    /// variables that are already set.
    pub(crate) fn copy_environment(&mut self, context: &dyn SubmitContext) {
        for (name, value) in context.list_variables() {
            if !name.starts_with("PBS_") && !self.payload.environment.contains_key(&name) {
                self.set_variable(&name, value);
            }
        }
    }

    /// Returns a staging execution path at which the tasks of an array would overwrite each other's
    /// files.
    pub(crate) fn find_shared_staging_path(&self) -> Option<&Text> {
        let files = Some(&self.spec.files)
            .filter(|files| self.spec.array.is_some() && files.stages_without_sandbox)?;
        let is_per_task = |path: &str| path.contains("^array_index^");
        let entries = files.stage_in.iter().chain(&files.stage_out);
        let mut per_task_entries = entries.filter(|entry| is_per_task(&entry.storage));
        per_task_entries.find(|entry| !is_per_task(&entry.execution)).map(|entry| &entry.execution)
    }

    /// Returns a staging path that has a wildcard anywhere except in the last component of a
    /// source.
    pub(crate) fn find_misplaced_wildcard(&self) -> Option<&Text> {
        let files = &self.spec.files;
        let stage_in_pairs = files.stage_in.iter().map(|entry| (&entry.storage, &entry.execution));
        let mut pairs = stage_in_pairs
            .chain(files.stage_out.iter().map(|entry| (&entry.execution, &entry.storage)));
        let has_wildcard = |text: &str| text.contains(['*', '?']);
        pairs.find_map(|(source, destination)| match source.rsplit_once('/') {
            Some((directory, _)) if has_wildcard(directory) => Some(source),
            _ => has_wildcard(destination).then_some(destination),
        })
    }

    pub(crate) fn find_shared_output_path(&self) -> Option<&Text> {
        let files =
            Some(&self.spec.files).filter(|files| self.spec.array.is_some() && !files.append)?;
        files.stdout.iter().chain(&files.stderr).find(|path| paths::is_shared_by_tasks(path))
    }

    pub(crate) fn set_arguments(&mut self, new_arguments: Vec<String>) {
        if let Program::Script { arguments, .. } = &mut self.payload.program {
            *arguments = new_arguments;
        }
    }
}

/// Converts arbitrary `text` to a valid job name: replaces invalid characters with `_` and
/// truncates it to the maximum length.
pub(crate) fn sanitize_job_name(text: &str) -> Text {
    let is_invalid = |c: char| c.is_control() || c.is_whitespace() || c == '/';
    let name = text.replace(is_invalid, "_");
    name[..name.floor_char_boundary(MAX_JOB_NAME_BYTES)].into()
}
