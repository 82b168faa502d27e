//! A job's resources on one node: its account, directories, GPUs and cgroup.

use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hansa_agent_system::account::Account;
use hansa_agent_system::hardware::GpuDevice;
use hansa_agent_system::launcher::{Child, Command, LaunchError};
use hansa_agent_system::user_helper::checkpoint_directory::CheckpointDirectory;
use hansa_api::Assignment;
use hansa_model::{ByteSize, Chunk, ExitReason, NodeName, ResourceUsage, Text};
use nix::sys::resource::Resource;

use crate::resources::process_tracker::ProcessTracker;
use crate::resources::shared_files::SharedFile;

/// A job's scratch directory.
pub struct ScratchDirectory {
    /// The resource name, such as `scratch_local`.
    pub kind: Text,
    pub size: ByteSize,
    pub dir: PathBuf,
}

#[derive(Default)]
pub struct JobEnvironment {
    /// The environment variables, each formatted as `name=value`.
    pub variables: Vec<CString>,
    pub path: OsString,
    pub _files: Vec<SharedFile>,
}

/// A job's checkpoint directory, and its status at the start of an attempt.
pub struct JobCheckpoint {
    pub directory: CheckpointDirectory,
    /// Whether an earlier attempt left a checkpoint to restart from.
    pub is_restart: bool,
}

pub struct JobResources {
    pub account: Arc<Account>,
    pub process_tracker: ProcessTracker,
    pub gpus: Vec<GpuDevice>,
    pub tmp_dir: PathBuf,
    pub scratch: Option<ScratchDirectory>,
    /// A shared-memory directory, for `scratch_shm` or for MPI segments on non-primary nodes.
    pub shm_dir: Option<PathBuf>,
    pub sandbox: Option<PathBuf>,
    /// Candidate working directories. The first accessible one is used.
    pub working_directories: Vec<PathBuf>,
    pub limits: Vec<(Resource, u64, u64)>,
    pub cgroup_procs_files: Vec<CString>,
    pub umask: u32,
    pub environment: JobEnvironment,
    pub checkpoint: Option<JobCheckpoint>,
}

/// Iterates over the job's chunks on `node`, each with its count.
pub fn iter_node_chunks<'a>(
    job: &'a Assignment,
    node: &'a NodeName,
) -> impl Iterator<Item = (&'a Chunk, u64)> {
    let placed_chunks = job
        .spec
        .request
        .iter_placed_chunks(&job.placement)
        .filter(move |placed_chunk| placed_chunk.0 == node);
    placed_chunks.map(|(_, chunk, count)| (chunk, count))
}

pub fn sum_node_chunks(
    job: &Assignment,
    node: &NodeName,
    amount_per_chunk: impl Fn(&Chunk) -> u64,
) -> u64 {
    let amounts = iter_node_chunks(job, node)
        .map(|(chunk, count)| amount_per_chunk(chunk).saturating_mul(count));
    amounts.fold(0, u64::saturating_add)
}

/// Returns the path of the job's credentials file, given its `TMPDIR`.
pub fn get_credentials_path(tmp_dir: &Path) -> PathBuf {
    tmp_dir.with_added_extension("credentials")
}

impl JobResources {
    /// Whether the job restarts from a checkpoint.
    pub fn is_restart(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.is_restart)
    }

    /// Returns the value of `PBS_JOBDIR`.
    pub fn get_job_dir(&self) -> &Path {
        self.sandbox.as_ref().unwrap_or(&self.account.home)
    }

    /// Builds a command that runs as the job's user, with the job's environment, limits and cgroup.
    pub fn build_command<'a>(&'a self, arguments: &'a [OsString]) -> Command<'a> {
        Command {
            search_path: &self.environment.path,
            environment: &self.environment.variables,
            account: Some(&self.account),
            directories: &self.working_directories,
            umask: self.umask,
            limits: &self.limits,
            cgroups: &self.cgroup_procs_files,
            is_subreaper: self.process_tracker.cgroup.is_none(),
            ..Command::new(arguments)
        }
    }

    pub fn spawn_process(&self, command: &Command) -> Result<Child, LaunchError> {
        command.spawn().inspect(|child| self.process_tracker.add_root_process(child.pid))
    }

    /// Reaps a child that has exited or been killed.
    pub fn reap_process(&self, child: Child) -> (ExitReason, ResourceUsage) {
        self.process_tracker.remove_root_process(child.pid);
        child.wait()
    }
}
