//! Plans, creates and removes a job's resources.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use hansa_agent_system::hardware::SHARED_MEMORY_DIR;
use hansa_agent_system::launcher::LaunchError;
use hansa_agent_system::paths::{self, AgentPaths, format_attempt_name};
use hansa_agent_system::remove_tree::remove_tree;
use hansa_agent_system::retention;
use hansa_api::{Assignment, Launch};
use hansa_model::policy::parse_boolean;
use hansa_model::{ByteSize, Chunk, Digest};
use nix::sys::resource::{Resource, getrlimit};

use crate::context::NodeContext;
use crate::job::Job;
use crate::job_resources::{
    JobCheckpoint, JobEnvironment, JobResources, ScratchDirectory, get_credentials_path,
    sum_node_chunks,
};
use crate::resources::cgroup::{CgroupLimits, Cgroups};
use crate::resources::process_tracker::{self, ProcessTracker};

const SHM_SCRATCH_RESOURCE: &str = "scratch_shm";

fn get_resource_size(chunk: &Chunk, resource: &str) -> ByteSize {
    chunk.resources.get(resource).and_then(|value| value.parse().ok()).unwrap_or_default()
}

/// Computes the cookie that identifies one launch's processes on the host.
fn compute_cookie(paths: &AgentPaths, launch: &Launch) -> String {
    Digest::from_value(&(paths.root().as_os_str(), launch.id)).to_string()
}

impl JobResources {
    /// Computes the job's resources and allocates its GPUs. Creates nothing on disk that needs
    /// cleanup.
    pub fn from_job(job: &Job) -> Result<Self, LaunchError> {
        let (supervisor, agent_options) = (job.supervisor, &job.node_context.agent_options);
        let (assignment, paths) = (&*job.launch.assignment, &supervisor.paths);
        let accounts = &supervisor.accounts;
        let account = accounts
            .check_enabled(&assignment.account)
            .and_then(|()| accounts.find_job_account(assignment, &job.config));
        let account = account.map_err(|error| LaunchError {
            cause: error.to_string(),
            failure_source: error.get_failure_source(assignment),
        })?;
        let name = format_attempt_name(&assignment.attempt);

        let ngpus =
            sum_node_chunks(assignment, &agent_options.node, |chunk| chunk.ngpus.into()) as usize;

        let available =
            agent_options.devices.get(..agent_options.gpu_count).unwrap_or(&agent_options.devices);
        let gpus = supervisor.gpu_allocator.allocate_gpus(job.launch.id, available, ngpus)?;

        let sandbox = paths.get_sandbox_dir(assignment);
        let working_directories = match paths.get_work_dir(assignment) {
            Some(dir) => vec![dir],
            None => vec![account.home.clone(), "/".into()],
        };
        let cgroup = job.node_context.cgroups.as_ref().map(|cgroups| cgroups.get_child(&name));
        let scratch = select_scratch(assignment, &job.node_context, &name);
        let shm_dir = Path::new(SHARED_MEMORY_DIR)
            .join(retention::format_scratch_name(&name, &agent_options.node));
        let needs_shm_dir = scratch.as_ref().is_some_and(|scratch| scratch.dir == shm_dir)
            || !job.launch.is_first_node && Path::new(SHARED_MEMORY_DIR).is_dir();
        let mut job_resources = Self {
            checkpoint: JobCheckpoint::find_for_job(job, &account)?,
            account,
            cgroup_procs_files: cgroup
                .as_ref()
                .map(|cgroup| cgroup.list_procs_files())
                .unwrap_or_default(),
            process_tracker: ProcessTracker::new(
                compute_cookie(paths, &job.launch),
                cgroup,
                &supervisor.subreaper,
            ),
            gpus,
            tmp_dir: paths.get_tmp_dir().join(&name),
            scratch,
            shm_dir: needs_shm_dir.then_some(shm_dir),
            sandbox,
            working_directories,
            limits: build_rlimits(job),
            umask: assignment.spec.files.umask.map_or(0o077, u32::from),
            environment: JobEnvironment::default(),
        };
        job_resources.environment = JobEnvironment::from_job(job, &job_resources)?;
        Ok(job_resources)
    }

    pub fn create_resources(&self, job: &Job) -> Result<(), LaunchError> {
        let (assignment, agent_options) =
            (&*job.launch.assignment, &job.node_context.agent_options);
        let spool =
            job.supervisor.paths.get_spool_dir(assignment).filter(|_| job.launch.is_first_node);
        let scratch = self.scratch.iter().map(|scratch| &scratch.dir);
        let to_launch_error = |dir: &Path, error| {
            LaunchError::from_node_error(
                format_args!("cannot create directory {}", dir.display()),
                error,
            )
        };
        job.supervisor
            .tmpdir_pool
            .acquire_directory(&self.tmp_dir, &self.account)
            .map_err(|error| to_launch_error(&self.tmp_dir, error))?;
        // Any user may already have created `shm_dir` in the shared-memory directory.
        if let Some(dir) = &self.shm_dir {
            _ = remove_tree(dir);
        }
        for dir in [&self.shm_dir, &self.sandbox, &spool].into_iter().flatten().chain(scratch) {
            paths::create_private_dir(dir, &self.account)
                .map_err(|error| to_launch_error(dir, error))?;
        }
        if let Some(checkpoint) = &self.checkpoint {
            checkpoint.restore_results(job, &self.account)?;
        }
        let Some(cgroup) = &self.process_tracker.cgroup else { return Ok(()) };
        let unallocated = agent_options.devices.iter().filter(|device| !self.gpus.contains(device));
        let limits = CgroupLimits {
            ncpus: sum_node_chunks(assignment, &agent_options.node, |chunk| chunk.ncpus.into()),
            enforcement: job.config.execution.cpu_enforcement,
            mem: ByteSize(sum_node_chunks(assignment, &agent_options.node, |chunk| chunk.mem.0)),
            denied_gpu_minors: unallocated.filter_map(|device| device.minor).collect(),
        };
        cgroup
            .create_with_limits(&limits)
            .map_err(|error| LaunchError::from_node_error("cannot create the job's cgroup", error))
    }

    /// Removes the job's temporary resources, and returns a retention message for each directory
    /// that still has files.
    pub fn release_resources(&self, job: &Job) -> Vec<String> {
        if let Some(cgroup) = &self.process_tracker.cgroup {
            cgroup.remove_directories();
        }
        job.supervisor.tmpdir_pool.release_directory(&self.tmp_dir);
        // Files left in shared memory would reduce the memory available to the next job.
        if let Some(dir) = &self.shm_dir {
            _ = remove_tree(dir);
        }
        if job.config.execution.credentials.is_some() {
            let _ = fs::remove_file(get_credentials_path(&self.tmp_dir));
        }
        // On the primary node the agent cleans up the sandbox, after stage-out.
        let sandbox = self.sandbox.iter().filter(|_| !job.launch.is_first_node);
        let dirs = self.scratch.iter().map(|scratch| &scratch.dir).chain(sandbox);
        let retain_directory = |dir: &PathBuf| {
            retention::retain_directory(
                &job.node_context.agent_options.node,
                dir,
                &job.config.execution,
            )
        };
        dirs.filter(|dir| paths::is_retained_after_rmdir(dir)).map(retain_directory).collect()
    }
}

fn select_scratch(
    job: &Assignment,
    node_context: &NodeContext,
    name: &str,
) -> Option<ScratchDirectory> {
    let node = &node_context.agent_options.node;
    let on_disk = node_context.agent_options.scratch_roots.iter().map(|(kind, root)| {
        (
            kind.clone(),
            root.as_path(),
            sum_node_chunks(job, node, |chunk| get_resource_size(chunk, kind).0),
        )
    });
    let requests_shm = |chunk: &Chunk| {
        let value = chunk.resources.get(SHM_SCRATCH_RESOURCE);
        value.and_then(|text| parse_boolean(text)) == Some(true)
    };
    let shm_bytes =
        sum_node_chunks(job, node, |chunk| if requests_shm(chunk) { chunk.mem.0 } else { 0 });
    let mut kinds =
        on_disk.chain([(SHM_SCRATCH_RESOURCE.into(), Path::new(SHARED_MEMORY_DIR), shm_bytes)]);
    let (kind, root, size) = kinds.find(|(.., size)| *size > 0)?;
    let dir = root.join(retention::format_scratch_name(name, node));
    Some(ScratchDirectory { kind, size: ByteSize(size), dir })
}

fn build_rlimits(job: &Job) -> Vec<(Resource, u64, u64)> {
    let (requested, (soft, hard)) =
        (&job.launch.assignment.spec.limits, job.node_context.agent_options.open_file_limits);
    let requested = [
        // A hard limit one second above the soft limit lets SIGXCPU arrive before SIGKILL.
        (Resource::RLIMIT_CPU, requested.process_cpu_time.map(|limit| limit.as_secs()), 1),
        (Resource::RLIMIT_AS, requested.process_virtual_memory.map(|limit| limit.0), 0),
        (Resource::RLIMIT_FSIZE, requested.file_size.map(|limit| limit.0), 0),
    ];
    let limits = requested.into_iter().filter_map(|(resource, limit, hard_limit_margin)| {
        let (limit, (_, hard_limit)) = (limit?, getrlimit(resource).ok()?);
        Some((
            resource,
            limit.min(hard_limit),
            limit.saturating_add(hard_limit_margin).min(hard_limit),
        ))
    });
    limits.chain([(Resource::RLIMIT_NOFILE, soft, hard)]).collect()
}

/// Kills the processes and removes the resources of `launches`, whose supervisor has died.
pub fn clean_up_orphaned_launches(paths: &AgentPaths, launches: &[&Launch]) {
    if launches.is_empty() {
        return;
    }
    let cookies: BTreeSet<_> =
        launches.iter().map(|launch| compute_cookie(paths, launch)).collect();
    let names: Vec<_> =
        launches.iter().map(|launch| format_attempt_name(&launch.assignment.attempt)).collect();
    let parent = Cgroups::load_last_used(paths);
    let cgroups: Vec<_> =
        names.iter().filter_map(|name| Some(parent.as_ref()?.get_child(name))).collect();
    process_tracker::kill_all_processes(|| {
        cgroups
            .iter()
            .flat_map(|cgroup| cgroup.list_pids())
            .chain(process_tracker::find_processes_by_cookie(&cookies))
            .collect()
    });
    for cgroup in &cgroups {
        cgroup.remove_directories();
    }
    for tmp_dir in names.iter().map(|name| paths.get_tmp_dir().join(name)) {
        let _ = (fs::remove_file(get_credentials_path(&tmp_dir)), remove_tree(&tmp_dir));
    }
}
