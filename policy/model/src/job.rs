//! A submitted job: its options and, stored separately, its script and environment.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::codec::Since;
use crate::limits::{
    MAX_ENVIRONMENT_BYTES, MAX_JOB_NAME_BYTES, MAX_OPTIONS_BYTES, MAX_SCRIPT_BYTES,
};
use crate::{
    ArraySpec, ByteSize, CheckpointSpec, DurationMs, GroupName, JobRef, ProcessLimits, ProjectName,
    QueueName, RequestError, ResourceRequest, Text, TimestampMs, codec,
};

/// A job's options, visible to all users of the site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: Text,
    /// `None` selects the site's default queue. The verifier always sets this field.
    pub queue: Option<QueueName>,
    pub project: Option<ProjectName>,
    /// `-W group_list`; the verifier fills in the owner's primary group.
    pub group: Option<GroupName>,
    /// The accounting string from `-A`.
    pub account: Option<Text>,
    /// `-p`, from -1024 to 1023. Orders the jobs of one user.
    pub priority: i16,
    pub request: ResourceRequest,
    pub limits: ProcessLimits,
    pub array: Option<ArraySpec>,
    pub rerunnable: bool,
    /// Lease duration: an attempt that is unreachable for `rerun_after` has been terminated, and
    /// the job is rerun.
    pub rerun_after: Option<DurationMs>,
    /// The checkpoint options from `-c`.
    pub checkpoint: Option<CheckpointSpec>,
    /// The earliest start time from `-a`, on the origin's clock.
    pub start_after: Option<TimestampMs>,
    pub recurrence: Option<Recurrence>,
    pub depend: Vec<Dependency>,
    pub files: FileSpec,
    /// The script's shell from `-S`.
    pub shell: Option<Text>,
    pub interactive: Option<InteractiveMode>,
    pub mail: MailSpec,
}

/// A job's input and output paths. The client makes `submit_dir`, `work_dir` and the output paths
/// absolute.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSpec {
    pub submit_host: Text,
    pub submit_dir: Text,
    /// Working directory of a job without a sandbox. `None` is the user's home directory.
    pub work_dir: Option<Text>,
    /// A trailing `/` denotes a directory. `None` is the default file name in `submit_dir`.
    pub stdout: Option<Text>,
    pub stderr: Option<Text>,
    pub join: JoinOutput,
    /// Append to existing output files, as in Grid Engine.
    pub append: bool,
    /// `-R`: remove standard output, and standard error, once the job has succeeded.
    pub remove_stdout: bool,
    pub remove_stderr: bool,
    pub umask: Option<u16>,
    /// `-W sandbox=PRIVATE`
    pub sandbox: bool,
    pub stage_in: Vec<StagingEntry>,
    pub stage_out: Vec<StagingEntry>,
    /// `-W sandbox=HOME` on a job that stages files: no site creates a private directory for it.
    #[serde(with = "Since::<2>")]
    pub stages_without_sandbox: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinOutput {
    #[default]
    Separate,
    /// `-j oe`
    IntoStdout,
    /// `-j eo`
    IntoStderr,
}

/// A stage-in or stage-out entry, `execution@host:storage`. `storage` is an absolute path that is
/// opened at the origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagingEntry {
    pub execution: Text,
    pub host: Text,
    pub storage: Text,
}

/// How a job's standard streams are connected to the submitting command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InteractiveMode {
    /// `qsub -I`
    Terminal,
    /// `hansa run`
    Pipes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MailSpec {
    pub on_abort: bool,
    pub on_begin: bool,
    pub on_end: bool,
    /// `-m j`: mail is also sent for each task of an array.
    pub for_tasks: bool,
    /// Recipient addresses. An empty list means the job's owner.
    pub recipients: Vec<Text>,
}

/// Schedule of a recurring job. The next occurrence is submitted when the current one ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recurrence {
    pub cron: Text,
    /// IANA time zone name.
    pub zone: Text,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dependency {
    Job(DependencyKind, JobRef),
    /// `on:count`: the job waits for `count` `before` dependencies of jobs yet to be submitted.
    On(u32),
}

/// Displayed and parsed as the dependency type in `-W depend`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum DependencyKind {
    After,
    AfterOk,
    AfterNotOk,
    AfterAny,
    Before,
    BeforeOk,
    BeforeNotOk,
    BeforeAny,
    RunOne,
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(kind, job) => write!(f, "{kind}:{job}"),
            Self::On(count) => write!(f, "on:{count}"),
        }
    }
}

/// A `qalter` or `qmove` update: the digest of the options that the client read, and the new
/// options.
///
/// The site rejects the update if the job's options no longer match `expected_digest`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobUpdate {
    pub expected_digest: crate::Digest,
    pub new_spec: JobSpec,
}

/// A job's program and environment, readable only by the owner and operators. Identical payloads
/// are stored once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub program: Program,
    /// From `-v` and `-V`, and the `PBS_O_` variables. Values need not be UTF-8.
    pub environment: BTreeMap<String, ByteBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    Script {
        text: ByteBuf,
        arguments: Vec<String>,
    },
    /// A program and its arguments, executed without a shell.
    Command(Vec<String>),
    /// The owner's shell, for `qsub -I`.
    Shell,
}

impl Default for JobSpec {
    fn default() -> Self {
        Self {
            name: "STDIN".into(),
            queue: None,
            project: None,
            group: None,
            account: None,
            priority: 0,
            request: ResourceRequest::default(),
            limits: ProcessLimits::default(),
            array: None,
            rerunnable: true,
            rerun_after: None,
            checkpoint: None,
            start_after: None,
            recurrence: None,
            depend: Vec::new(),
            files: FileSpec::default(),
            shell: None,
            interactive: None,
            mail: MailSpec::default(),
        }
    }
}

impl JobSpec {
    /// Validates options received from another process, for constraints that the types do not
    /// enforce.
    pub fn validate_options(&self) -> Result<(), RequestError> {
        let reject_attribute =
            |attribute, cause| Err(RequestError::from_invalid_value(attribute, cause));
        self.request.validate_request()?;
        if codec::encode(self).len() > MAX_OPTIONS_BYTES {
            return Err(RequestError::from_exceeded_limit(
                "the list of options",
                ByteSize(MAX_OPTIONS_BYTES as u64),
            ));
        }
        let is_forbidden = |c: char| c.is_control() || c.is_whitespace() || c == '/';
        if !(1..=MAX_JOB_NAME_BYTES).contains(&self.name.len()) || self.name.contains(is_forbidden)
        {
            return reject_attribute(
                "Job_Name",
                "use 1 to 236 characters, with no whitespace, control character or '/'",
            );
        }
        if !(-1024..=1023).contains(&self.priority) {
            return reject_attribute("Priority", "use a number from -1024 to 1023");
        }
        if self.array.as_ref().is_some_and(|array| array.limit == Some(0)) {
            return reject_attribute(
                "max_run_subjobs",
                "the concurrent task limit must be at least 1",
            );
        }
        if self.interactive.is_some() && (self.array.is_some() || self.recurrence.is_some()) {
            return reject_attribute(
                "interactive",
                "an interactive job cannot be an array or recur",
            );
        }
        if self.rerun_after.is_some() && !self.rerunnable {
            return reject_attribute("rerun_after", "the job is not rerunnable");
        }
        if self.rerun_after.is_some_and(|lease| lease < DurationMs::from_secs(1)) {
            return reject_attribute("rerun_after", "the lease must be at least 1 second");
        }
        if let Some(checkpoint) = &self.checkpoint {
            if !self.rerunnable {
                return reject_attribute("Checkpoint", "checkpointing requires a rerunnable job");
            }
            if checkpoint
                .signal
                .as_ref()
                .is_some_and(|signal| !CheckpointSpec::ALLOWED_SIGNALS.contains(&signal.as_str()))
            {
                return reject_attribute(
                    "checkpoint_signal",
                    "the signal is not an allowed checkpoint signal",
                );
            }
        }
        // A line break in any string from `iter_strings` could inject an attribute into `qstat -f`
        // output, or a mail header.
        if self.iter_strings().any(|text| text.contains(char::is_control)) {
            return reject_attribute(
                "options",
                "a name, path or value contains a control character",
            );
        }
        let storage = self.files.iter_staging_entries().map(|entry| &entry.storage);
        match self.files.iter_origin_paths().chain(storage).find(|path| !path.starts_with('/')) {
            Some(path) => {
                Err(RequestError::from_invalid_value("path", format!("{path:?} is not absolute")))
            }
            None => Ok(()),
        }
    }

    fn iter_strings(&self) -> impl Iterator<Item = &Text> {
        let resources = self.request.chunks.iter().flat_map(|chunk| &chunk.resources);
        let resources = resources.chain(&self.request.job_wide).flat_map(<[_; 2]>::from);
        let staging_strings = self
            .files
            .iter_staging_entries()
            .flat_map(|entry| [&entry.execution, &entry.host, &entry.storage]);
        let recurrence =
            self.recurrence.iter().flat_map(|schedule| [&schedule.cron, &schedule.zone]);
        (self.files.iter_origin_paths().chain([&self.files.submit_host]))
            .chain([&self.account, &self.shell, &self.request.place.group].into_iter().flatten())
            .chain(self.request.parallel_environment.iter().chain(&self.mail.recipients))
            .chain(resources.chain(staging_strings).chain(recurrence))
    }
}

impl FileSpec {
    /// Replaces the submit host, also in the staging entries that name it.
    pub fn set_submit_host(&mut self, host: &Text) {
        for entry in self.stage_in.iter_mut().chain(&mut self.stage_out) {
            if entry.host == self.submit_host {
                entry.host = host.clone();
            }
        }
        self.submit_host = host.clone();
    }

    /// Whether the job can run at a site that shares no filesystem with its origin.
    pub fn is_portable(&self) -> bool {
        self.sandbox || (self.has_staging() && !self.stages_without_sandbox)
    }

    pub fn has_staging(&self) -> bool {
        self.iter_staging_entries().next().is_some()
    }

    /// Iterates over the origin paths that a non-portable job accesses directly.
    pub fn iter_origin_paths(&self) -> impl Iterator<Item = &Text> {
        let optional = [&self.work_dir, &self.stdout, &self.stderr];
        [&self.submit_dir].into_iter().chain(optional.into_iter().flatten())
    }

    fn iter_staging_entries(&self) -> impl Iterator<Item = &StagingEntry> {
        self.stage_in.iter().chain(&self.stage_out)
    }
}

impl Payload {
    pub fn validate_payload(&self) -> Result<(), RequestError> {
        let (script_length, argv) = match &self.program {
            Program::Script { text, arguments } => (text.len(), arguments.as_slice()),
            Program::Command(command) if command.is_empty() => {
                return Err(RequestError::from_invalid_value(
                    "command",
                    "the command line is empty",
                ));
            }
            Program::Command(command) => (0, command.as_slice()),
            Program::Shell => (0, [].as_slice()),
        };
        if script_length + argv.iter().map(|argument| argument.len() + 1).sum::<usize>()
            > MAX_SCRIPT_BYTES
        {
            return Err(RequestError::from_exceeded_limit(
                "the script",
                ByteSize(MAX_SCRIPT_BYTES as u64),
            ));
        }
        if argv.iter().any(|argument| argument.contains('\0')) {
            return Err(RequestError::from_invalid_value(
                "arguments",
                "an argument contains a NUL byte",
            ));
        }
        let mut byte_count = 0;
        for (name, value) in &self.environment {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains(&0) {
                return Err(RequestError::from_invalid_value(
                    "Variable_List",
                    format!("variable {name:?} has an empty name, '=' in its name, or a NUL byte"),
                ));
            }
            byte_count += name.len() + value.len() + 2;
        }
        if byte_count > MAX_ENVIRONMENT_BYTES {
            return Err(RequestError::from_exceeded_limit(
                "the environment",
                ByteSize(MAX_ENVIRONMENT_BYTES as u64),
            ));
        }
        Ok(())
    }
}
