//! Serves the supervisor's socket, starts jobs and records their exits.

use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, thread};

use hansa_agent_core::StartRequest;
use hansa_agent_system::account::AccountCache;
use hansa_agent_system::journal;
use hansa_agent_system::launcher::LaunchError;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths::AgentPaths;
use hansa_api::{AgentConfig, Launch, SUPERVISOR_PROCESS_NAME};
use hansa_model::frame::{self, FrameError};
use hansa_model::{AttemptResult, ExitReason, LaunchId, Version};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

use crate::context::{NodeContext, SupervisorContext};
use crate::job::Job;
use crate::job_table::JobTable;
use crate::protocol::{
    AgentOptions, AgentToSupervisorMessage, SupervisorRequest, SupervisorState,
    SupervisorToAgentMessage,
};
use crate::provisioning;
use crate::resources::cgroup::Cgroups;
use crate::resources::gpus::GpuAllocator;
use crate::resources::process_tracker::Subreaper;
use crate::resources::shared_files::SharedFiles;
use crate::resources::tmpdir_pool::TmpdirPool;
use crate::runtime::host::session;
use crate::runtime::vm;
use crate::shutdown::ShutdownMonitor;
use crate::thread_pool::ThreadPool;

/// An agent that reads no message for `AGENT_WRITE_TIMEOUT` is disconnected, so that it cannot
/// delay job timers.
const AGENT_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum SupervisorError {
    #[error("cannot set up the supervisor: {0}")]
    ProcessSetup(io::Error),
    #[error("cannot list this process's children: {0}")]
    ListChildren(io::Error),
    #[error("cannot listen for signals: {0}")]
    SignalListener(io::Error),
    #[error(transparent)]
    Journal(#[from] journal::JournalError),
}

struct Supervisor {
    context: &'static SupervisorContext,
    vm_manager: vm::VmManager,
    thread_pool: ThreadPool,
    /// Held while an agent is served, so that all its messages are processed before the next agent
    /// receives the state.
    agent_lock: Mutex<()>,
    job_table: &'static Mutex<JobTable>,
}

/// Serves the listening socket that the agent passed as standard input.
pub fn run_supervisor(paths: AgentPaths) -> Result<(), SupervisorError> {
    let listener = initialize_process().map_err(SupervisorError::ProcessSetup)?;

    let exits = journal::load_value(&get_exits_path(&paths))?.unwrap_or_default();
    vm::clean_up_orphaned_vms(&paths);
    let context = Box::leak(Box::new(SupervisorContext {
        accounts: AccountCache::default(),
        shared_files: SharedFiles::new(paths.get_shared_files_dir()),
        tmpdir_pool: TmpdirPool::default(),
        gpu_allocator: GpuAllocator::default(),
        subreaper: Subreaper::open().map_err(SupervisorError::ListChildren)?,
        shutdown: ShutdownMonitor::start_monitor().map_err(SupervisorError::SignalListener)?,
        agent_connection: Mutex::default(),
        paths,
    }));
    let job_table: &'static Mutex<JobTable> =
        Box::leak(Box::new(Mutex::new(JobTable { exits, ..JobTable::default() })));
    let supervisor: &'static Supervisor = Box::leak(Box::new(Supervisor {
        context,
        vm_manager: vm::VmManager::new(job_table),
        thread_pool: ThreadPool::default(),
        agent_lock: Mutex::default(),
        job_table,
    }));
    loop {
        if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 1000u16) == Ok(1) {
            if let Ok((stream, _)) = listener.accept() {
                let _ = thread::Builder::new().spawn(move || supervisor.serve_connection(stream));
            }
        } else if !supervisor.context.paths.get_state_dir().try_exists().unwrap_or(true) {
            // The state directory was removed, so no agent can reconnect to these jobs.
            supervisor.kill_jobs();
        } else {
            supervisor.context.tmpdir_pool.remove_spares();
            supervisor.exit_if_idle(&supervisor.job_table.lock_ignoring_poison());
        }
        supervisor.vm_manager.pool.remove_expired_vms();
        supervisor.context.subreaper.reap_children();
    }
}

fn initialize_process() -> io::Result<UnixListener> {
    nix::unistd::setsid()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_name(SUPERVISOR_PROCESS_NAME)?;
    // Reset ignored signals, or jobs would inherit them from the process that started the agent.
    for ignorable in Signal::iterator().filter(|candidate| *candidate != Signal::SIGPIPE) {
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(ignorable, SigHandler::SigDfl) };
    }
    // Stopping the service, or signalling every `hansa` process, must not kill the jobs.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(listener.into())
}

/// Kills the remaining processes of `launches` when no supervisor is running.
pub fn clean_up_without_supervisor(paths: &AgentPaths, launches: &[&Launch]) {
    provisioning::clean_up_orphaned_launches(paths, launches);
    vm::clean_up_orphaned_vms(paths);
    if let Some(cgroup) = &Cgroups::load_last_used(paths) {
        cgroup.remove_directories();
    }
}

fn get_exits_path(paths: &AgentPaths) -> PathBuf {
    paths.get_state_dir().join("exits")
}

impl Supervisor {
    fn serve_connection(&'static self, mut stream: UnixStream) -> Result<(), FrameError> {
        stream.write_all(&frame::encode_handshake(Version::CURRENT))?;
        let find_job = |id| self.job_table.lock_ignoring_poison().jobs.get(&id).cloned();
        match frame::read_frame(&mut stream)? {
            SupervisorRequest::Agent { agent_options, expected_launches } => {
                self.job_table.lock_ignoring_poison().connected_agent_count += 1;
                let _ = self.serve_agent(&stream, *agent_options, &expected_launches);
                let mut job_table = self.job_table.lock_ignoring_poison();
                job_table.connected_agent_count -= 1;
                self.save_exits(&job_table);
                self.exit_if_idle(&job_table);
                Ok(())
            }
            request @ (SupervisorRequest::Attach(id) | SupervisorRequest::Spawn(id))
                if let Some(job) = find_job(id).filter(|job| job.get_vm_mode().is_some()) =>
            {
                vm::forward_session(&job, request, stream)
            }
            SupervisorRequest::Console(id) => {
                vm::attach_console(find_job(id).as_deref(), &stream);
                Ok(())
            }
            SupervisorRequest::Attach(id) => {
                session::attach_session(find_job(id).as_deref(), stream)
            }
            SupervisorRequest::Spawn(id) => session::spawn_session(find_job(id).as_deref(), stream),
            SupervisorRequest::HasJob(user) => {
                // A job in a VM grants no access to its host.
                let belongs_to_user = |job: &Arc<Job>| {
                    job.launch.assignment.account.as_str() == user && job.get_vm_mode().is_none()
                };
                let has_job =
                    self.job_table.lock_ignoring_poison().jobs.values().any(belongs_to_user);
                frame::write_frame(stream, &has_job)
            }
            SupervisorRequest::KillJobs => self.kill_jobs(),
        }
    }

    fn serve_agent(
        &'static self,
        stream: &UnixStream,
        agent_options: AgentOptions,
        expected_launches: &[Launch],
    ) -> Result<(), FrameError> {
        let _agent_guard = self.agent_lock.lock_ignoring_poison();
        let node_context =
            self.initialize_agent_connection(stream, agent_options, expected_launches)?;
        let mut reader = BufReader::with_capacity(64 << 10, stream);
        let mut config = None;
        while let Ok(message) = frame::read_frame(&mut reader) {
            match message {
                AgentToSupervisorMessage::Configure(new_config) => {
                    config = Some(Arc::from(new_config))
                }
                AgentToSupervisorMessage::Start(start) => match &config {
                    Some(config) => self.start_job(start, &node_context, config),
                    None => break,
                },
                AgentToSupervisorMessage::Control(id, control) => {
                    self.job_table
                        .lock_ignoring_poison()
                        .jobs
                        .get(&id)
                        .inspect(|job| job.apply_control(&control));
                }
                AgentToSupervisorMessage::DiscardExit(id) => {
                    _ = self.job_table.lock_ignoring_poison().exits.remove(&id)
                }
                AgentToSupervisorMessage::RequestUsage => {
                    let job_table = self.job_table.lock_ignoring_poison();
                    let usage =
                        job_table.jobs.iter().map(|(id, job)| (*id, job.get_usage())).collect();
                    self.context.send_to_agent(&SupervisorToAgentMessage::Usage(usage));
                }
            }
        }
        *self.context.agent_connection.lock_ignoring_poison() = None;
        Ok(())
    }

    fn initialize_agent_connection(
        &self,
        stream: &UnixStream,
        agent_options: AgentOptions,
        expected_launches: &[Launch],
    ) -> Result<Arc<NodeContext>, FrameError> {
        let orphaned: Vec<_> = {
            let job_table = self.job_table.lock_ignoring_poison();
            let is_known = |id| job_table.jobs.contains_key(id) || job_table.exits.contains_key(id);
            expected_launches.iter().filter(|launch| !is_known(&launch.id)).collect()
        };
        provisioning::clean_up_orphaned_launches(&self.context.paths, &orphaned);
        let agent_pid =
            getsockopt(stream, sockopt::PeerCredentials).map_err(io::Error::from)?.pid();
        let (cgroups, confinement_warning) =
            Cgroups::create_parent(&self.context.paths, &agent_options, Pid::from_raw(agent_pid));
        let node_context = Arc::new(NodeContext { agent_options, cgroups });

        stream.set_write_timeout(Some(AGENT_WRITE_TIMEOUT))?;
        let mut job_table = self.job_table.lock_ignoring_poison();
        // The `agent_connection` lock is held until the `SupervisorState` is sent, so that no job
        // starts unreported in between.
        let mut connection = self.context.agent_connection.lock_ignoring_poison();
        let alive = job_table.jobs.iter().map(|(id, job)| (*id, job.has_started())).collect();
        let exited = job_table.exits.clone().into_iter().collect();
        frame::write_frame(stream, &SupervisorState { alive, exited, confinement_warning })?;
        (*connection, job_table.node_context) =
            (Some(stream.try_clone()?), Some(node_context.clone()));
        Ok(node_context)
    }

    fn start_job(
        &'static self,
        start: StartRequest,
        node_context: &Arc<NodeContext>,
        config: &Arc<AgentConfig>,
    ) {
        let id = start.launch.id;
        let result =
            Job::new(self.context, node_context.clone(), config.clone(), start).and_then(|job| {
                let job = Arc::new(job);
                self.job_table.lock_ignoring_poison().jobs.insert(id, job.clone());
                self.thread_pool
                    .run_task(move || self.handle_job_exit(id, job.run_job(&self.vm_manager)))
            });
        if let Err(error) = result {
            self.handle_job_exit(
                id,
                ExitReason::from(LaunchError::from_node_error(
                    "cannot start monitoring the job",
                    error,
                ))
                .into(),
            );
        }
    }

    fn handle_job_exit(&self, id: LaunchId, result: AttemptResult) {
        self.context.gpu_allocator.release_gpus(id);
        let mut job_table = self.job_table.lock_ignoring_poison();
        job_table.jobs.remove(&id);
        job_table.exits.insert(id, result.clone());
        self.context.send_to_agent(&SupervisorToAgentMessage::Exited(id, result));
        if self.context.agent_connection.lock_ignoring_poison().is_none() {
            self.save_exits(&job_table);
            self.exit_if_idle(&job_table);
        }
    }

    fn save_exits(&self, job_table: &JobTable) -> bool {
        job_table.exits.is_empty()
            || journal::save_value(&get_exits_path(&self.context.paths), &job_table.exits).is_ok()
    }

    /// Exits if there is no job and no agent. Keeps running if the exit results cannot be saved.
    fn exit_if_idle(&self, job_table: &JobTable) {
        if job_table.jobs.is_empty()
            && job_table.connected_agent_count == 0
            && self.save_exits(job_table)
        {
            self.clean_up_and_exit(job_table);
        }
    }

    fn clean_up_and_exit(&self, job_table: &JobTable) -> ! {
        self.vm_manager.pool.clear();
        for cgroup in job_table.node_context.iter().flat_map(|node_context| &node_context.cgroups) {
            cgroup.remove_directories();
        }
        self.context.shared_files.remove_all_files();
        self.context.tmpdir_pool.remove_spares();
        process::exit(0)
    }

    fn kill_jobs(&self) -> ! {
        loop {
            let job_table = self.job_table.lock_ignoring_poison();
            if job_table.jobs.is_empty() {
                self.save_exits(&job_table);
                self.clean_up_and_exit(&job_table);
            }
            for job in job_table.jobs.values() {
                job.request_kill();
            }
            drop(job_table);
            thread::sleep(Duration::from_millis(5));
        }
    }
}
