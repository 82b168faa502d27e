//! The protocol between the agent and its supervisor.
//!
//! Each connection begins with the supervisor's handshake and the client's [`SupervisorRequest`]. A
//! supervisor outlives upgrades, so its handshake states its format version, and clients send it
//! nothing newer.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use hansa_agent_core::{LaunchControl, StartRequest};
use hansa_agent_system::hardware::GpuDevice;
use hansa_agent_system::paths::AgentPaths;
use hansa_agent_system::reexec::{SUPERVISOR_ROLE, build_helper_command};
use hansa_api::{AgentConfig, Launch};
use hansa_model::frame::{self, FrameError, HANDSHAKE_HEADER};
use hansa_model::{AttemptResult, ByteSize, ControlAck, LaunchId, NodeName, ResourceUsage, Text};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum SupervisorRequest {
    /// The response is a [`SupervisorState`]. The remaining processes of any launch in
    /// `expected_launches` that the supervisor does not know are killed first.
    Agent {
        agent_options: Box<AgentOptions>,
        expected_launches: Vec<Launch>,
    },
    /// Attaches to the launch. The connection then carries [`hansa_api::process`] frames.
    Attach(LaunchId),
    Spawn(LaunchId),
    /// The connection then carries raw bytes to and from the VM's serial console.
    Console(LaunchId),
    /// The response is whether the named account has a job on the node.
    HasJob(String),
    /// The connection closes once the jobs and the supervisor have exited.
    KillJobs,
}

/// The agent's startup options and detected hardware.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentOptions {
    pub node: NodeName,
    pub is_bare: bool,
    pub tools_dir: Option<PathBuf>,
    pub socket: PathBuf,
    pub scratch_roots: BTreeMap<Text, PathBuf>,
    /// All GPUs of the host. The first `gpu_count` are available to jobs.
    pub devices: Vec<GpuDevice>,
    pub gpu_count: usize,
    /// The memory available to jobs.
    pub mem: ByteSize,
    /// The agent's original soft and hard `RLIMIT_NOFILE`, restored for jobs.
    pub open_file_limits: (u64, u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SupervisorState {
    pub alive: Vec<(LaunchId, bool)>,
    pub exited: Vec<(LaunchId, AttemptResult)>,
    pub confinement_warning: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum AgentToSupervisorMessage {
    /// Sets the configuration for all later `Start` messages.
    Configure(Box<AgentConfig>),
    Start(StartRequest),
    Control(LaunchId, LaunchControl),
    DiscardExit(LaunchId),
    /// The response is [`SupervisorToAgentMessage::Usage`].
    RequestUsage,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SupervisorToAgentMessage {
    Started(LaunchId),
    ControlAcked(LaunchId, ControlAck),
    Exited(LaunchId, AttemptResult),
    Usage(Vec<(LaunchId, ResourceUsage)>),
}

/// Connects to the supervisor. Returns `None` if none is running.
pub fn connect_to_supervisor(paths: &AgentPaths) -> io::Result<Option<UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    match paths.with_supervisor_socket(|path| UnixStream::connect(path)) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
        connected => connected.map(Some),
    }
}

pub fn perform_handshake(
    mut stream: &UnixStream,
    request: &SupervisorRequest,
) -> Result<(), FrameError> {
    let mut handshake = HANDSHAKE_HEADER;
    stream.read_exact(&mut handshake)?;
    frame::parse_handshake(handshake)?;
    frame::write_frame(stream, request)
}

/// Binds the supervisor's socket. Returns the command that starts a supervisor with that listener,
/// and a connection already queued on it.
pub fn prepare_supervisor_command(paths: &AgentPaths) -> io::Result<(Command, UnixStream)> {
    let (listener, stream) = paths.with_supervisor_socket(|path| {
        let _ = fs::remove_file(path);
        Ok((UnixListener::bind(path)?, UnixStream::connect(path)?))
    })?;
    let log = OpenOptions::new()
        .create(true)
        .append(true)
        .open(paths.get_state_dir().join("supervisor.log"))?;
    let mut command = build_helper_command(SUPERVISOR_ROLE);
    command.arg(paths.root()).stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(log);
    Ok((command, stream))
}
