//! One job inside a guest. Like a remote job it has a sandbox and a spool, but its spool files are
//! FIFOs that are forwarded to the host.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use hansa_agent_core::{LaunchControl, StartRequest};
use hansa_agent_system::account::Account;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths::{self, AgentPaths};
use hansa_agent_system::remove_tree::remove_tree;
use hansa_agent_system::user_helper::{ExecutorEndpoint, HelperProcess, HelperTask};
use hansa_api::{AgentConfig, Assignment, StagingDirection};
use hansa_model::frame::{self, FrameError};
use hansa_model::policy::ExecutionConfig;
use hansa_model::{ByteSize, OutputStream};
use hansa_supervisor::guest_protocol::{GuestToHostMessage, HostToGuestMessage, list_output_files};
use hansa_supervisor::protocol::AgentToSupervisorMessage;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use super::{GuestAgent, spawn_socket_handler, system};

pub struct GuestJob {
    job: Arc<Assignment>,
    account: Arc<Account>,
    quota: ByteSize,
    host: Mutex<UnixStream>,
    /// The read ends of the FIFOs that replace the job's output files.
    pipes: Mutex<Vec<(OutputStream, File)>>,
    /// Write ends that prevent EOF on `pipes` until the job exits.
    writers: Mutex<Vec<File>>,
}

impl GuestJob {
    pub fn serve_job(
        guest: &GuestAgent,
        start: StartRequest,
        execution: ExecutionConfig,
        host: &UnixStream,
    ) {
        let (id, job) = (start.launch.id, start.launch.assignment.clone());
        let config = AgentConfig { execution: execution.into(), single_user: None, site: None };
        match Self::prepare_job(guest, &job, &config, host) {
            Ok(guest_job) => {
                guest.jobs.lock_ignoring_poison().insert(id, Arc::new(guest_job));
                let _ = frame::write_frame(host, &GuestToHostMessage::Ready);
                handle_host_messages(guest, start, config, host);
                guest.jobs.lock_ignoring_poison().remove(&id);
                guest.send_to_supervisor(&AgentToSupervisorMessage::DiscardExit(id));
            }
            Err(error) => {
                _ = frame::write_frame(host, &GuestToHostMessage::Failed(error.to_string()))
            }
        }
        let dirs =
            guest.paths.get_sandbox_dir(&job).into_iter().chain(guest.paths.get_spool_dir(&job));
        for dir in dirs {
            _ = remove_tree(&dir);
        }
        let _ = host.shutdown(Shutdown::Both);
    }

    fn prepare_job(
        guest: &GuestAgent,
        job: &Arc<Assignment>,
        config: &AgentConfig,
        host: &UnixStream,
    ) -> io::Result<Self> {
        let accounts = guest.accounts.lock_ignoring_poison();
        system::add_account(&job.account)?;
        let account = accounts.find_job_account(job, config).map_err(io::Error::other)?;
        drop(accounts);
        let (paths, mut pipes, mut writers) = (&guest.paths, Vec::new(), Vec::new());
        paths
            .get_sandbox_dir(job)
            .iter()
            .try_for_each(|dir| paths::create_private_dir(dir, &account))?;
        // Chown the spool to the user only after all files in it have been opened.
        let spool = paths.get_spool_dir(job).unwrap_or_default();
        fs::create_dir(&spool)?;
        for (output_stream, path) in list_output_files(paths, job) {
            mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
            let pipe = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
            writers.push(File::options().write(true).open(&path)?);
            fcntl(&pipe, FcntlArg::F_SETFL(OFlag::empty()))?;
            pipes.push((output_stream, pipe));
            chown(&path, Some(account.uid), Some(account.gid))?;
        }
        chown(&spool, Some(account.uid), Some(account.gid))?;
        Ok(Self {
            job: job.clone(),
            account,
            quota: config.execution.staging_quota,
            host: Mutex::new(host.try_clone()?),
            pipes: Mutex::new(pipes),
            writers: Mutex::new(writers),
        })
    }

    pub fn send_to_host(&self, message: &GuestToHostMessage) {
        if matches!(message, GuestToHostMessage::Exited(_)) {
            self.writers.lock_ignoring_poison().clear();
        }
        let _ = frame::write_frame(&*self.host.lock_ignoring_poison(), message);
    }

    pub fn open_output_stream(
        &self,
        output_stream: OutputStream,
    ) -> Result<UnixStream, FrameError> {
        let pipe = self
            .pipes
            .lock_ignoring_poison()
            .extract_if(.., |entry| entry.0 == output_stream)
            .next();
        let (_, mut pipe) =
            pipe.ok_or(io::Error::other("the job has no pipe for the requested output stream"))?;
        spawn_socket_handler(move |mut host| _ = io::copy(&mut pipe, &mut host))
    }

    pub fn open_transfer_stream(
        &self,
        paths: &AgentPaths,
        direction: StagingDirection,
    ) -> Result<UnixStream, FrameError> {
        let endpoint = ExecutorEndpoint { paths: paths.clone(), job: self.job.clone() };
        let task = HelperTask::VmTransfer {
            endpoint,
            direction,
            is_sender: direction == StagingDirection::StageOut,
            quota: self.quota,
        };
        let helper = HelperProcess::spawn(&self.account, &task)?;
        let socket = helper.socket.try_clone()?;
        // The host's end of the transfer receives the same transfer report as the helper.
        std::thread::Builder::new().spawn(move || helper.wait_for_result())?;
        Ok(socket)
    }
}

/// Handles the host's messages until it closes the stream, which it does after the job ends.
fn handle_host_messages(
    guest: &GuestAgent,
    start: StartRequest,
    config: AgentConfig,
    host: &UnixStream,
) {
    let (id, mut reader) = (start.launch.id, BufReader::new(host));
    let mut pending_start = Some((start, config));
    while let Ok(message) = frame::read_frame(&mut reader) {
        match message {
            HostToGuestMessage::Clock(now) => system::set_clock(now),
            HostToGuestMessage::Start => {
                if let Some((start, config)) = pending_start.take() {
                    guest
                        .send_to_supervisor(&AgentToSupervisorMessage::Configure(Box::new(config)));
                    guest.send_to_supervisor(&AgentToSupervisorMessage::Start(start));
                }
            }
            HostToGuestMessage::Control(attempt_control) => {
                guest.send_to_supervisor(&AgentToSupervisorMessage::Control(
                    id,
                    LaunchControl { attempt_control, lease_expiry: None },
                ));
            }
        }
    }
}
