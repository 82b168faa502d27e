//! The description of a process to launch, and the error of a failed launch.

use std::ffi::{CString, OsStr, OsString};
use std::fmt;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use hansa_model::{DurationMs, ExitReason, FailureSource, TimestampMs};
use nix::sys::resource::Resource;

use crate::account::Account;
use crate::clock;

/// How long the child may block on a user's paths before it execs.
pub const LAUNCH_TIMEOUT: DurationMs = DurationMs::from_secs(60);

/// The target of a standard stream.
#[derive(Clone, Copy)]
pub enum Stdio<'a> {
    Null,
    Open(BorrowedFd<'a>),
    /// A file that the child opens as the user and truncates, or creates if missing.
    Overwrite(&'a Path),
    Append(&'a Path),
}

pub struct Command<'a> {
    /// The executable, looked up in `search_path` if it has no `/`.
    pub program: &'a OsStr,
    pub search_path: &'a OsStr,
    /// The argument vector, including `argv[0]`.
    pub arguments: &'a [OsString],
    /// The environment variables, each formatted as `name=value`.
    pub environment: &'a [CString],
    /// An interpreter that `program` will run. Checked before exec, so that its absence fails the
    /// launch.
    pub interpreter: Option<&'a Path>,
    /// A file in the agent's directory that `program` will read. Checked for read access before
    /// exec.
    pub script: Option<&'a Path>,
    /// The account to run as. `None` keeps the caller's credentials.
    pub account: Option<&'a Account>,
    /// Candidate working directories. The first accessible one is used.
    pub directories: &'a [PathBuf],
    pub streams: [Stdio<'a>; 3],
    /// Descriptors that the child inherits with the same numbers.
    pub inherited_fds: &'a [BorrowedFd<'a>],
    /// Standard input is a terminal, and becomes the controlling terminal.
    pub has_terminal: bool,
    pub umask: u32,
    /// Resource limits, each with its soft and hard value.
    pub limits: &'a [(Resource, u64, u64)],
    /// The `cgroup.procs` or `tasks` files of the cgroups to join.
    pub cgroups: &'a [CString],
    /// Makes the child a subreaper, so that its orphaned descendants can be found without a cgroup.
    pub is_subreaper: bool,
    /// The deadline for reaching exec, on the monotonic clock.
    pub deadline: TimestampMs,
}

impl<'a> Command<'a> {
    /// Creates a command that runs `arguments` as the caller in `/`, with an empty environment and
    /// `/dev/null` for its standard streams.
    pub fn new(arguments: &'a [OsString]) -> Self {
        Self {
            program: arguments.first().map_or(OsStr::new(""), OsString::as_os_str),
            search_path: OsStr::new(""),
            arguments,
            environment: &[],
            interpreter: None,
            script: None,
            account: None,
            directories: &[],
            streams: [Stdio::Null; 3],
            inherited_fds: &[],
            has_terminal: false,
            umask: 0o022,
            limits: &[],
            cgroups: &[],
            is_subreaper: false,
            deadline: clock::read_monotonic() + LAUNCH_TIMEOUT,
        }
    }
}

/// The reason why a process did not start.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct LaunchError {
    pub cause: String,
    pub failure_source: FailureSource,
}

impl LaunchError {
    pub fn from_node_error(operation: impl fmt::Display, error: impl fmt::Display) -> Self {
        Self { cause: format!("{operation}: {error}"), failure_source: FailureSource::Node }
    }
}

impl From<LaunchError> for ExitReason {
    fn from(LaunchError { cause, failure_source }: LaunchError) -> Self {
        Self::LaunchFailed { cause, failure_source }
    }
}
