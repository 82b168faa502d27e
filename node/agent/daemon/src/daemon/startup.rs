//! Locks the agent's directory, joins the site if necessary, and recovers the journal.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;

use hansa_agent_core::{AgentInput, AgentState};
use hansa_agent_system::journal::Journal;
use hansa_agent_system::paths::{self, AgentPaths};
use hansa_agent_system::{clock, hardware};
use hansa_connection::{LocalSocket, ServerConnection, ServerEvent};
use hansa_model::{NodeName, Text};
use hansa_supervisor::protocol::AgentOptions;
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::mpsc;

use crate::{AgentStartOptions, Error};

pub struct StartupState {
    pub paths: AgentPaths,
    pub lock: File,
    pub server_connection: ServerConnection,
    pub server_events: mpsc::Receiver<ServerEvent>,
    pub agent_options: AgentOptions,
    pub state: AgentState,
    pub journal: Journal,
    pub socket: LocalSocket,
}

pub async fn initialize_agent(options: &AgentStartOptions) -> Result<StartupState, Error> {
    let dir = &options.dir;
    let paths = AgentPaths::create_directories(dir).map_err(Error::wrap_io(dir.display()))?;
    let lock =
        File::create(paths.get_state_dir().join("lock")).map_err(Error::wrap_io(dir.display()))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Error::InUse(dir.clone()),
        TryLockError::Error(error) => Error::wrap_io(dir.display())(error),
    })?;

    let scratch_roots = create_scratch_dirs(options, &paths)?;
    let devices = hardware::detect_gpus(options.gpus);
    let overrides =
        hardware::HardwareOverrides { cpus: options.cpus, mem: options.mem, gpus: options.gpus };
    let hardware = hardware::detect_hardware(&overrides, &devices, &scratch_roots)
        .map_err(Error::wrap_io("cannot detect the host's hardware"))?;
    if let Some(token) = &options.token {
        let name = options.name.clone().map_or_else(|| parse_short_hostname(&hardware.host), Ok)?;
        hansa_connection::join_site(dir, token, name).await?;
    }
    let (server_connection, server_events) = ServerConnection::start_connection_manager(dir)?;
    if let Some(requested) = options.name.clone().filter(|name| name != server_connection.node()) {
        return Err(Error::Renamed {
            dir: dir.clone(),
            joined: server_connection.node().clone(),
            requested,
        });
    }

    let socket_path = options.socket.clone().unwrap_or_else(|| paths.root().join("agent.sock"));
    let socket = LocalSocket::bind(&socket_path).map_err(Error::wrap_io(socket_path.display()))?;
    let open_files = getrlimit(Resource::RLIMIT_NOFILE).map_err(io::Error::from);
    let open_files = open_files.and_then(|original_limits| {
        LocalSocket::raise_descriptor_limit().map(|()| original_limits)
    });
    let agent_options = AgentOptions {
        open_file_limits: open_files
            .map_err(Error::wrap_io("cannot raise the limit on open files"))?,
        node: server_connection.node().clone(),
        is_bare: options.is_bare,
        tools_dir: options.tools_dir.clone(),
        socket: socket_path,
        gpu_count: hardware.gpus.len(),
        mem: hardware.mem,
        scratch_roots,
        devices,
    };
    let boot_id = clock::read_boot_id().map_err(Error::wrap_io("cannot read the boot id"))?;
    let mut state = AgentState::from_journal(
        Journal::read_records(&paths.get_journal_path())?,
        hardware,
        boot_id,
    );
    // VM resources must be detected before the first registration, or the site would briefly reject
    // jobs that need this node's images.
    if let Some(vm_resources) =
        state.config().map(|config| super::vm_resources::detect_vm_resources(&config.execution.vm))
    {
        state.handle_event(AgentInput::VmResources(vm_resources), clock::read_clocks());
    }
    let journal = Journal::create(&paths.get_journal_path(), state.build_snapshot())?;
    Ok(StartupState {
        paths,
        lock,
        server_connection,
        server_events,
        agent_options,
        state,
        journal,
        socket,
    })
}

fn parse_short_hostname(host: &str) -> Result<NodeName, Error> {
    host.split('.').next().unwrap_or(host).parse().map_err(Error::InvalidHostname)
}

fn create_scratch_dirs(
    options: &AgentStartOptions,
    paths: &AgentPaths,
) -> Result<BTreeMap<Text, PathBuf>, Error> {
    let mut scratch_roots =
        BTreeMap::from([("scratch_local".into(), paths.root().join("scratch"))]);
    scratch_roots
        .extend(options.scratch_roots.iter().map(|(kind, dir)| (kind.into(), dir.clone())));
    for dir in scratch_roots.values().filter(|dir| !dir.exists()) {
        paths::create_dir_with_mode(dir, 0o711).map_err(Error::wrap_io(dir.display()))?;
    }
    Ok(scratch_roots)
}
