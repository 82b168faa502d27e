//! Builds a job's environment variables and the files that they refer to, for PBS, Torque and MPI
//! launchers.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use hansa_agent_system::launcher::{LaunchError, format_variable};
use hansa_api::{Assignment, Launch, SANDBOX_VARIABLE, SOCKET_VARIABLE};
use hansa_model::{Chunk, JobId, JobIdKind, NodeName};

use crate::job::Job;
use crate::job_resources::{
    JobEnvironment, JobResources, get_credentials_path, iter_node_chunks, sum_node_chunks,
};
use crate::resources::process_tracker::COOKIE_VARIABLE;
use crate::resources::shared_files::{SharedFile, SharedFiles};

/// The variable that names the site at which a job runs.
pub(crate) const SITE_VARIABLE: &str = "HANSA_SITE";

/// Variables of other schedulers, whose values contain placeholders that are expanded at launch.
const PLACEHOLDER_VARIABLES: [&str; 4] =
    ["JOB_ID", "SGE_TASK_ID", "LOADL_STEP_ID", "LOADL_JOB_NAME"];

/// The rsh replacement for MPI launchers, which quote their command for a remote shell.
///
/// MPI daemons use their own connections, so the script detaches from a daemon once it has started.
/// The job then survives a restart of the agents and servers that relay the stream.
const RSH_SCRIPT: &str = r#"#!/bin/sh
node=$1
shift
exec pbs_tmrsh "$node" /bin/sh -c '
    /bin/sh -c "$0" </dev/null >>"$TMPDIR/rsh.$$" 2>&1 &
    for _ in 1 2 3 4 5 6 7 8 9 10; do
        kill -0 $! 2>/dev/null || { cat "$TMPDIR/rsh.$$" >&2; wait $!; exit; }
        sleep 0.1
    done' "$*" </dev/null
"#;

struct EnvironmentBuilder<'a> {
    variables: BTreeMap<&'a str, OsString>,
    shared_files: &'a SharedFiles,
    files: Vec<SharedFile>,
}

fn get_rank_count(chunk: &Chunk) -> u64 {
    chunk.mpiprocs.unwrap_or(1).into()
}

/// Returns the job's distinct nodes in order, each with the sum of `amount_per_chunk` over its
/// chunks on that node.
fn sum_by_node(
    job: &Assignment,
    amount_per_chunk: impl Fn(&Chunk) -> u64,
) -> Vec<(&NodeName, u64)> {
    let (mut node_totals, mut indexes) = (Vec::new(), BTreeMap::new());
    for (node, chunk, count) in job.spec.request.iter_placed_chunks(&job.placement) {
        let index = *indexes.entry(node).or_insert(node_totals.len());
        if index == node_totals.len() {
            node_totals.push((node, 0));
        }
        node_totals[index].1 += amount_per_chunk(chunk) * count;
    }
    node_totals
}

/// Builds the node file: one line per MPI rank, in chunk order.
fn build_node_file(job: &Assignment) -> String {
    let placed_chunks = job.spec.request.iter_placed_chunks(&job.placement);
    placed_chunks
        .map(|(node, chunk, count)| {
            format!("{node}\n").repeat((get_rank_count(chunk) * count) as usize)
        })
        .collect()
}

impl JobEnvironment {
    pub fn from_job(job: &Job, job_resources: &JobResources) -> Result<Self, LaunchError> {
        let shared_files = &job.supervisor.shared_files;
        let mut builder =
            EnvironmentBuilder { variables: BTreeMap::new(), shared_files, files: Vec::new() };
        let node_file = build_node_file(&job.launch.assignment);
        builder.add_submitted_variables(job);
        builder.add_account_variables(job, job_resources);
        builder.add_pbs_variables(job, job_resources, &node_file)?;
        builder.add_checkpoint_variables(job_resources);
        builder.add_mpi_variables(&job.launch, job_resources)?;
        builder.add_compatibility_variables(&job.launch.assignment, &node_file)?;
        Ok(Self {
            path: builder.variables.get("PATH").cloned().unwrap_or_default(),
            variables: builder
                .variables
                .iter()
                .filter_map(|(name, value)| format_variable(name, value))
                .collect(),
            _files: builder.files,
        })
    }
}

impl<'a> EnvironmentBuilder<'a> {
    fn set_variable(&mut self, name: &'a str, value: impl ToString) {
        self.variables.insert(name, value.to_string().into());
    }

    fn set_raw_variable(&mut self, name: &'a str, value: impl AsRef<OsStr>) {
        self.variables.insert(name, value.as_ref().into());
    }

    fn set_file_variable(
        &mut self,
        name: &'a str,
        kind: &str,
        text: &str,
    ) -> Result<(), LaunchError> {
        let file = self.shared_files.store_public_file(kind, text)?;
        self.set_raw_variable(name, &*file);
        self.files.push(file);
        Ok(())
    }

    /// Adds the overridable defaults, then the variables that the submitter passed.
    fn add_submitted_variables(&mut self, job: &'a Job) {
        let assignment = &job.launch.assignment;
        self.set_variable("PATH", &job.config.execution.path);
        self.set_variable("PBS_O_HOST", &assignment.spec.files.submit_host);
        self.set_variable("PBS_O_WORKDIR", &assignment.spec.files.submit_dir);
        self.set_variable("PBS_O_LOGNAME", &assignment.class.owner.name);
        self.set_variable("PBS_O_QUEUE", &assignment.class.queue);
        for (name, value) in job.payload.iter().flat_map(|payload| &payload.environment) {
            if PLACEHOLDER_VARIABLES.contains(&name.as_str()) {
                let value = String::from_utf8_lossy(value).into();
                self.set_variable(name, assignment.attempt.job.expand_placeholders(&value));
            } else {
                self.set_raw_variable(name, OsStr::from_bytes(value));
            }
        }
    }

    fn add_account_variables(&mut self, job: &'a Job, job_resources: &JobResources) {
        let (account, agent_options) = (&job_resources.account, &job.node_context.agent_options);
        self.set_raw_variable("HOME", &account.home);
        self.set_raw_variable("SHELL", &account.shell);
        self.set_variable("USER", &account.name);
        self.set_variable("LOGNAME", &account.name);
        self.set_raw_variable("TMPDIR", &job_resources.tmp_dir);
        self.set_raw_variable(SOCKET_VARIABLE, &agent_options.socket);
        match &job_resources.sandbox {
            Some(sandbox) => self.set_raw_variable(SANDBOX_VARIABLE, sandbox),
            None => _ = self.variables.remove(SANDBOX_VARIABLE),
        }
        if let (Some(tools), Some(path)) =
            (&agent_options.tools_dir, self.variables.get_mut("PATH"))
        {
            *path = [tools.as_os_str(), path].join(OsStr::new(":"));
        }
        if let Some(credentials) = &job.config.execution.credentials {
            self.set_raw_variable(
                &credentials.variable,
                get_credentials_path(&job_resources.tmp_dir),
            );
        }
        if let Some(scratch) = &job_resources.scratch {
            self.set_raw_variable("SCRATCHDIR", &scratch.dir);
            self.set_variable("SCRATCH_TYPE", scratch.kind.trim_start_matches("scratch_"));
            self.set_variable("SCRATCH_VOLUME", scratch.size.0);
        } else {
            // A value inherited through `qsub -V` from another job would make `clean_scratch` empty
            // that job's directory.
            self.variables
                .retain(|name, _| !["SCRATCHDIR", "SCRATCH_TYPE", "SCRATCH_VOLUME"].contains(name));
        }
    }

    fn add_pbs_variables(
        &mut self,
        job: &Job,
        job_resources: &JobResources,
        node_file: &str,
    ) -> Result<(), LaunchError> {
        let (assignment, local_node) =
            (&*job.launch.assignment, &job.node_context.agent_options.node);
        let (id, spec) = (&assignment.attempt.job, &assignment.spec);
        if let Some(site) = &job.config.site {
            self.set_variable(SITE_VARIABLE, site);
        }
        self.set_variable("PBS_JOBID", id);
        self.set_variable("PBS_JOBNAME", &spec.name);
        self.set_variable("PBS_QUEUE", &assignment.class.queue);
        self.set_raw_variable("PBS_JOBDIR", job_resources.get_job_dir());
        self.set_variable(COOKIE_VARIABLE, &job_resources.process_tracker.cookie);
        self.set_variable("PBS_MOMPORT", 0);
        self.set_variable("PBS_TASKNUM", 1);
        self.set_variable("PBS_WALLTIME", spec.request.walltime.as_secs());
        if spec.interactive.is_some() {
            self.set_variable("PBS_ENVIRONMENT", "PBS_INTERACTIVE");
        } else {
            self.set_variable("PBS_ENVIRONMENT", "PBS_BATCH");
            self.set_variable("ENVIRONMENT", "BATCH");
        }
        if let Some(index) = id.kind.get_task_index() {
            self.set_variable("PBS_ARRAY_INDEX", index);
            self.set_variable("PBS_ARRAYID", index);
            self.set_variable("PBS_ARRAY_ID", JobId { kind: JobIdKind::Array, ..id.clone() });
        }

        let hosts = sum_by_node(assignment, get_rank_count);
        self.set_file_variable("PBS_NODEFILE", "nodes", node_file)?;
        self.set_variable(
            "PBS_NODENUM",
            hosts.iter().position(|host| host.0 == local_node).unwrap_or(0),
        );
        self.set_variable(
            "PBS_VNODENUM",
            node_file.lines().position(|line| line == local_node.as_str()).unwrap_or(0),
        );
        self.set_variable("PBS_NUM_NODES", hosts.len());
        self.set_variable("PBS_NP", spec.request.count_cpus());
        self.set_variable("PBS_RESC_TOTAL_PROCS", spec.request.count_cpus());
        self.set_variable(
            "PBS_NCPUS",
            sum_node_chunks(assignment, local_node, |chunk| chunk.ncpus.into()),
        );
        if let Some((chunk, _)) = iter_node_chunks(assignment, local_node).next() {
            self.set_variable("PBS_NUM_PPN", chunk.ncpus);
            self.set_variable("NCPUS", chunk.ncpus);
            self.set_variable("OMP_NUM_THREADS", chunk.ompthreads.unwrap_or(chunk.ncpus).max(1));
        }

        let devices = &job_resources.gpus;
        let ids: Vec<_> = devices.iter().map(|device| device.id.as_str()).collect();
        self.set_variable("CUDA_VISIBLE_DEVICES", ids.join(","));
        let all_devices = job.node_context.agent_options.devices.iter().enumerate();
        let allocated = all_devices.filter(|(_, device)| devices.contains(device));
        let lines: String =
            allocated.map(|(index, _)| format!("{local_node}-gpu{index}\n")).collect();
        self.set_file_variable("PBS_GPUFILE", "gpus", &lines)
    }

    fn add_checkpoint_variables(&mut self, job_resources: &JobResources) {
        let (checkpoint_variable, restart_variable) = ("HANSA_CHECKPOINT_DIR", "HANSA_RESTART_DIR");
        // Values inherited through `qsub -V` from another job refer to that job's checkpoint.
        self.variables.retain(|name, _| ![checkpoint_variable, restart_variable].contains(name));
        if let Some(checkpoint) = &job_resources.checkpoint {
            self.set_raw_variable(checkpoint_variable, checkpoint.directory.get_new_path());
            if checkpoint.is_restart {
                self.set_raw_variable(restart_variable, checkpoint.directory.get_saved_path());
            }
        }
    }

    fn add_mpi_variables(
        &mut self,
        launch: &Launch,
        job_resources: &JobResources,
    ) -> Result<(), LaunchError> {
        let job = &*launch.assignment;
        // MPICH and Intel MPI read `PBS_NODEFILE` themselves.
        self.set_variable("HYDRA_LAUNCHER", "rsh");
        self.set_file_variable("HYDRA_LAUNCHER_EXEC", "rsh", RSH_SCRIPT)?;
        self.set_variable("I_MPI_HYDRA_BOOTSTRAP", "rsh");
        self.set_file_variable("I_MPI_HYDRA_BOOTSTRAP_EXEC", "rsh", RSH_SCRIPT)?;
        // Other jobs share the node's cores, and Open MPI's default binding would put every job on
        // the first cores.
        self.set_variable("OMPI_MCA_hwloc_base_binding_policy", "none");
        let hosts = sum_by_node(job, get_rank_count);
        if hosts.len() > 1 || job.spec.request.chunks.iter().any(|chunk| chunk.mpiprocs.is_some()) {
            let lines = hosts.iter().map(|(node, ranks)| format!("{node} slots={ranks}\n"));
            self.set_file_variable(
                "OMPI_MCA_orte_default_hostfile",
                "slots",
                &lines.collect::<String>(),
            )?;
            self.set_file_variable("OMPI_MCA_plm_rsh_agent", "rsh", RSH_SCRIPT)?;
            self.set_variable("OMPI_MCA_plm_rsh_no_tree_spawn", 1);
            self.set_variable("OMPI_MCA_orte_keep_fqdn_hostnames", 1);
        }
        // Shared-memory segments are named by host, and two nodes may share a host. The primary
        // node keeps the default, because mpirun passes its value to all nodes.
        if let Some(dir) = job_resources.shm_dir.as_ref().filter(|_| !launch.is_first_node) {
            self.set_raw_variable("OMPI_MCA_btl_vader_backing_directory", dir);
        }
        Ok(())
    }

    /// Sets each Grid Engine or LoadLeveler variable only if the client requested it by passing
    /// that variable.
    fn add_compatibility_variables(
        &mut self,
        job: &Assignment,
        node_file: &str,
    ) -> Result<(), LaunchError> {
        if self.variables.contains_key("NSLOTS") {
            self.set_variable("NSLOTS", job.spec.request.count_cpus());
        }
        if self.variables.contains_key("PE_HOSTFILE") {
            let (hosts, queue) = (sum_by_node(job, |chunk| chunk.ncpus.into()), &job.class.queue);
            let lines =
                hosts.iter().map(|(node, slots)| format!("{node} {slots} {queue} UNDEFINED\n"));
            self.set_file_variable("PE_HOSTFILE", "hosts", &lines.collect::<String>())?;
            self.set_variable("NHOSTS", hosts.len());
        }
        if self.variables.contains_key("LOADL_HOSTFILE") {
            self.set_file_variable("LOADL_HOSTFILE", "nodes", node_file)?;
            // The list for a very large job would exceed the size limit of a variable.
            if node_file.len() < 100_000 {
                self.set_variable("LOADL_PROCESSOR_LIST", node_file.trim_end().replace('\n', " "));
            }
        }
        Ok(())
    }
}
