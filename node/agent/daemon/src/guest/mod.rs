//! The guest agent inside a virtual machine. It communicates only with its host, over a serial
//! port, so it needs no key and no network. It runs jobs through its own supervisor, like a node's
//! agent.

mod job;
mod system;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{process, thread};

use hansa_agent_system::account::AccountCache;
use hansa_agent_system::hardware::read_file_or_empty;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths::AgentPaths;
use hansa_model::frame::{self, FrameError, HANDSHAKE_HEADER};
use hansa_model::{LaunchId, NodeName};
use hansa_supervisor::guest_protocol::{GuestConfig, GuestStreamKind, GuestToHostMessage};
use hansa_supervisor::protocol::{
    self as supervisor, AgentOptions, AgentToSupervisorMessage, SupervisorRequest, SupervisorState,
    SupervisorToAgentMessage,
};
use hansa_vm::{AGENT_PORT, Multiplexer};
use nix::sys::resource::{Resource, getrlimit};

use self::job::GuestJob;
use crate::Error;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The poll interval and maximum number of attempts for finding the port, which appears some time
/// after its driver loads.
const PORT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_PORT_POLLS: u32 = 1500;

struct GuestAgent {
    paths: AgentPaths,
    /// The account cache. Its lock is also held while accounts are added to the guest.
    accounts: Mutex<AccountCache>,
    supervisor: OnceLock<Mutex<UnixStream>>,
    jobs: Mutex<BTreeMap<LaunchId, Arc<GuestJob>>>,
}

pub fn run_guest_agent(dir: &Path) -> Result<Infallible, Error> {
    let open = || {
        let mut port = open_port()?;
        port.write_all(&HANDSHAKE_HEADER)?;
        Ok((Multiplexer::new(port.try_clone()?), port))
    };
    let (multiplexer, port) = open().map_err(Error::wrap_io("cannot reach the host"))?;
    let guest: &'static GuestAgent = Box::leak(Box::new(GuestAgent {
        paths: AgentPaths::create_directories(dir).map_err(Error::wrap_io(dir.display()))?,
        accounts: Mutex::default(),
        supervisor: OnceLock::new(),
        jobs: Mutex::default(),
    }));
    let log_error = |error: &FrameError| eprintln!("hansa guest: {error}");
    let error = multiplexer
        .run_receive_loop(port, |kind| guest.accept_stream(kind).inspect_err(log_error).ok());
    Err(Error::Io("the connection to the host failed".into(), io::Error::other(error)))
}

/// Finds the port by its name in sysfs, because a minimal image has no udev to create a symlink.
fn open_port() -> io::Result<File> {
    for _ in 0..MAX_PORT_POLLS {
        let mut ports = fs::read_dir("/sys/class/virtio-ports").into_iter().flatten().flatten();
        if let Some(port) =
            ports.find(|port| read_file_or_empty(port.path().join("name")).trim() == AGENT_PORT)
        {
            return File::options()
                .read(true)
                .write(true)
                .open(Path::new("/dev").join(port.file_name()));
        }
        thread::sleep(PORT_POLL_INTERVAL);
    }
    Err(io::Error::other(format!(
        "virtio port {AGENT_PORT} not found; this command runs only in a site's virtual machines"
    )))
}

/// Creates a socket pair, runs `handler` on one end in a new thread, and returns the other end.
fn spawn_socket_handler(
    handler: impl FnOnce(UnixStream) + Send + 'static,
) -> Result<UnixStream, FrameError> {
    let (handler_socket, peer_socket) = UnixStream::pair()?;
    thread::Builder::new().spawn(move || handler(handler_socket))?;
    Ok(peer_socket)
}

impl GuestAgent {
    fn accept_stream(&'static self, kind: GuestStreamKind) -> Result<UnixStream, FrameError> {
        let find_job = |id| {
            self.jobs
                .lock_ignoring_poison()
                .get(&id)
                .cloned()
                .ok_or(io::Error::other("unknown launch id"))
        };
        match kind {
            GuestStreamKind::Configure(config) => spawn_socket_handler(move |host| {
                let error_message =
                    self.initialize_guest(&config).err().map(|error| error.to_string());
                let _ = frame::write_frame(
                    host,
                    &error_message.map_or(GuestToHostMessage::Ready, GuestToHostMessage::Failed),
                );
            }),
            GuestStreamKind::Job(request) => spawn_socket_handler(move |host| {
                GuestJob::serve_job(self, request.0, request.1, &host)
            }),
            GuestStreamKind::Output(id, output_stream) => {
                find_job(id)?.open_output_stream(output_stream)
            }
            GuestStreamKind::Files(id, direction) => {
                find_job(id)?.open_transfer_stream(&self.paths, direction)
            }
            GuestStreamKind::Session(request) => {
                let stream = supervisor::connect_to_supervisor(&self.paths)?
                    .ok_or(io::Error::other("the supervisor is not running"))?;
                supervisor::perform_handshake(&stream, &request).map(|()| stream)
            }
        }
    }

    fn initialize_guest(&'static self, config: &GuestConfig) -> Result<(), Error> {
        system::configure_system(config)?;
        self.start_supervisor(config.node.clone()).map_err(Error::Supervisor)
    }

    fn start_supervisor(&'static self, node: NodeName) -> Result<(), FrameError> {
        let (mut command, stream) = supervisor::prepare_supervisor_command(&self.paths)?;
        command.spawn()?;
        let agent_options = AgentOptions {
            node,
            is_bare: false,
            tools_dir: None,
            socket: self.paths.root().join("agent.sock"),
            scratch_roots: BTreeMap::new(),
            devices: Vec::new(),
            gpu_count: 0,
            mem: Default::default(),
            open_file_limits: getrlimit(Resource::RLIMIT_NOFILE).map_err(io::Error::from)?,
        };
        supervisor::perform_handshake(
            &stream,
            &SupervisorRequest::Agent {
                agent_options: Box::new(agent_options),
                expected_launches: Vec::new(),
            },
        )?;
        let mut reader = BufReader::new(stream.try_clone()?);
        let SupervisorState { confinement_warning, .. } = frame::read_frame(&mut reader)?;
        if let Some(resources) = &confinement_warning {
            eprintln!("hansa guest: cannot confine {resources}");
        }
        let _ = self.supervisor.set(Mutex::new(stream));
        thread::Builder::new().spawn(move || {
            while let Ok(message) = frame::read_frame(&mut reader) {
                self.forward_to_host(message);
            }
            eprintln!("hansa guest: the supervisor has disconnected");
            process::exit(1)
        })?;
        thread::Builder::new().spawn(|| {
            loop {
                thread::sleep(HEARTBEAT_INTERVAL);
                self.send_to_supervisor(&AgentToSupervisorMessage::RequestUsage);
            }
        })?;
        Ok(())
    }

    fn send_to_supervisor(&self, message: &AgentToSupervisorMessage) {
        // The reader thread detects a dead supervisor.
        let _ = self
            .supervisor
            .get()
            .map(|stream| frame::write_frame(&*stream.lock_ignoring_poison(), message));
    }

    fn forward_to_host(&self, message: SupervisorToAgentMessage) {
        let forward = |id, message| {
            let job = self.jobs.lock_ignoring_poison().get(&id).cloned();
            job.inspect(|job| job.send_to_host(&message));
        };
        match message {
            SupervisorToAgentMessage::Started(id) => forward(id, GuestToHostMessage::Started),
            SupervisorToAgentMessage::Usage(usages) => {
                for (id, usage) in usages {
                    forward(id, GuestToHostMessage::Usage(usage));
                }
            }
            SupervisorToAgentMessage::Exited(id, result) => {
                forward(id, GuestToHostMessage::Exited(result))
            }
            // The host performs suspension.
            SupervisorToAgentMessage::ControlAcked(..) => {}
        }
    }
}
