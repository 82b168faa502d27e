//! The node agent: starts, confines, monitors and cleans up jobs. It has no scheduling logic.
//!
//! The agent (`daemon/`) connects to the server over QUIC and to the supervisor
//! (`hansa-supervisor`) over a Unix socket. The supervisor runs jobs and hooks. User helpers
//! (`user_helper/` in `node/agent/system`) switch to the job's account to access its files.
//!
//! The launch state machine is in `hansa-agent-core`. The supervisor and the user helpers are this
//! same executable, started with [`HELPER_SUBCOMMAND`] as the first argument.

mod daemon;
#[cfg(test)]
mod golden_tests;
mod guest;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fmt};

use hansa_agent_core::AgentState;
use hansa_agent_system::journal::{Journal, JournalError};
use hansa_agent_system::paths::AgentPaths;
use hansa_agent_system::reexec::{SUPERVISOR_ROLE, USER_HELPER_ROLE};
use hansa_agent_system::user_helper;
use hansa_connection::ServerConnectionError;
use hansa_model::frame::{self, FrameError};
use hansa_model::{ByteSize, Hardware, NodeName, ValueError};
use hansa_supervisor::protocol::{self, SupervisorRequest};

pub use hansa_agent_system::reexec::HELPER_SUBCOMMAND;

#[derive(Clone, Debug, Default)]
pub struct AgentStartOptions {
    /// The agent directory, which holds keys, the journal and job files. Every user needs search
    /// permission on it.
    pub dir: PathBuf,
    /// The join token. Required until the node has joined its site.
    pub token: Option<String>,
    /// The node name to join with. Defaults to the hostname.
    pub name: Option<NodeName>,
    /// Overrides the detected CPU count; 0 makes a submit-only host. `mem` and `gpus` likewise
    /// override the detected memory size and GPU count.
    pub cpus: Option<u32>,
    pub mem: Option<ByteSize>,
    pub gpus: Option<u32>,
    /// Scratch resources such as `scratch_ssd`, with their directories. `scratch_local` defaults to
    /// a directory under `dir`.
    pub scratch_roots: Vec<(String, PathBuf)>,
    /// The socket for this host's client commands. Defaults to `agent.sock` in `dir`.
    pub socket: Option<PathBuf>,
    /// Run jobs without a cgroup or a login shell.
    pub is_bare: bool,
    /// A directory to prepend to each job's `PATH`.
    pub tools_dir: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: {1}")]
    Io(String, io::Error),
    #[error("another agent is using {0}")]
    InUse(PathBuf),
    #[error("{dir} has joined as node {joined} and cannot be renamed to {requested}")]
    Renamed { dir: PathBuf, joined: NodeName, requested: NodeName },
    #[error("hostname is not a valid node name: {0}; set one with --name")]
    InvalidHostname(ValueError),
    #[error("cannot communicate with the supervisor: {0}")]
    Supervisor(FrameError),
    #[error("the supervisor failed to start: see {0}")]
    SupervisorStartFailed(PathBuf),
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error(transparent)]
    ServerConnection(#[from] ServerConnectionError),
}

impl Error {
    fn wrap_io(operation: impl fmt::Display) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io(operation.to_string(), error)
    }
}

/// Runs the agent until it receives SIGTERM or SIGINT. Jobs keep running after it exits.
pub fn run_agent(options: AgentStartOptions) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Error::wrap_io("cannot start the async runtime"))?;
    let result = runtime.block_on(daemon::run_event_loop(options));
    runtime.shutdown_background();
    result
}

/// Runs the guest agent in a virtual machine until the connection to its host closes.
pub fn run_guest(dir: &Path) -> Result<(), Error> {
    guest::run_guest_agent(dir).map(drop)
}

/// Runs the supervisor or a user helper. Must be called before any thread is started.
pub fn run_helper() -> ExitCode {
    let Err(error) = run_helper_role() else { return ExitCode::SUCCESS };
    eprintln!("hansa {HELPER_SUBCOMMAND}: {error}");
    ExitCode::FAILURE
}

#[derive(Debug, thiserror::Error)]
enum HelperError {
    #[error(transparent)]
    Supervisor(#[from] hansa_supervisor::SupervisorError),
    #[error(transparent)]
    UserHelper(#[from] FrameError),
    #[error("invalid arguments: this subcommand is for internal use by the agent")]
    InvalidArguments,
}

fn run_helper_role() -> Result<(), HelperError> {
    match &env::args_os().skip(2).collect::<Vec<_>>()[..] {
        [role, dir] if role == SUPERVISOR_ROLE => {
            Ok(hansa_supervisor::run_supervisor(AgentPaths::from_root(dir.as_ref()))?)
        }
        [role] if role == USER_HELPER_ROLE => Ok(user_helper::run_user_helper()?),
        _ => Err(HelperError::InvalidArguments),
    }
}

/// Whether `account` has a job on the node whose agent directory is `dir`. The agent need not be
/// running.
pub fn has_job(dir: &Path, account: &str) -> Result<bool, Error> {
    let query_supervisor = || {
        let Some(mut supervisor) = protocol::connect_to_supervisor(&AgentPaths::from_root(dir))?
        else {
            return Ok(false);
        };
        protocol::perform_handshake(&supervisor, &SupervisorRequest::HasJob(account.into()))?;
        frame::read_frame(&mut supervisor)
    };
    query_supervisor().map_err(Error::Supervisor)
}

/// Kills the jobs and the supervisor of a stopped agent, and waits until they have exited.
pub fn kill_jobs(dir: &Path) -> Result<(), Error> {
    let paths = AgentPaths::from_root(&dir.canonicalize().map_err(Error::wrap_io(dir.display()))?);
    if let Some(mut supervisor) =
        protocol::connect_to_supervisor(&paths).map_err(Error::wrap_io(dir.display()))?
    {
        match protocol::perform_handshake(&supervisor, &SupervisorRequest::KillJobs) {
            // The supervisor closes the socket by exiting, and may already have been exiting.
            Ok(()) | Err(FrameError::Io(_)) => _ = supervisor.read(&mut [0]),
            Err(other) => return Err(Error::Supervisor(other)),
        }
    }
    let state = AgentState::from_journal(
        Journal::read_records(&paths.get_journal_path())?,
        Hardware::default(),
        0,
    );
    hansa_supervisor::clean_up_without_supervisor(
        &paths,
        &state.iter_supervised_launches().collect::<Vec<_>>(),
    );
    Ok(())
}
