//! Runs one job from its prologue to its epilogue.

use std::ffi::{CString, OsString};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use hansa_agent_system::launcher::{Child, Command, LaunchError, Stdio, format_variable};
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::{clock, hook, paths};
use hansa_model::policy::CredentialsConfig;
use hansa_model::vm::VmMode;
use hansa_model::{
    AttemptResult, DurationMs, ExceededLimit, ExitReason, FailureSource, OutputStream,
    ResourceUsage,
};

use crate::job::Job;
use crate::job_resources::{JobResources, get_credentials_path, sum_node_chunks};
use crate::runtime::host::command_line::JobCommandLine;
use crate::runtime::host::driver::HostJobDriver;
use crate::runtime::vm::{self, VmManager};

const MIN_CREDENTIALS_RENEWAL_INTERVAL: DurationMs = DurationMs::from_secs(1);
const MAX_CREDENTIALS_RETRY_DELAY: DurationMs = DurationMs::from_secs(60);

impl Job {
    pub fn run_job(&self, vm_manager: &VmManager) -> AttemptResult {
        // A job with a dedicated VM evicts idle VMs only after it has tried to reuse one.
        if !matches!(self.get_vm_mode(), Some(VmMode::Dedicated(_))) {
            vm_manager.pool.evict_for_job(self);
        }
        let result = match JobResources::from_job(self) {
            Ok(job_resources) => self.run_with_resources(&Arc::new(job_resources), vm_manager),
            Err(error) => ExitReason::from(error).into(),
        };
        self.update_state_and_notify(|state| state.exit_reason = Some(result.exit_reason.clone()));
        result
    }

    fn run_with_resources(
        &self,
        job_resources: &Arc<JobResources>,
        vm_manager: &VmManager,
    ) -> AttemptResult {
        let mut remarks = Vec::new();
        let mut result = match job_resources.create_resources(self) {
            Ok(()) => {
                let result = self
                    .prepare_and_monitor_job(job_resources, vm_manager)
                    .unwrap_or_else(AttemptResult::from);
                remarks.extend(self.run_epilogue(job_resources, &result));
                result
            }
            Err(error) => ExitReason::from(error).into(),
        };
        remarks
            .extend(result.remark.take().into_iter().chain(job_resources.release_resources(self)));
        result.remark = (!remarks.is_empty()).then(|| remarks.join("; "));
        result
    }

    fn prepare_and_monitor_job(
        &self,
        job_resources: &Arc<JobResources>,
        vm_manager: &VmManager,
    ) -> Result<AttemptResult, ExitReason> {
        let execution = &self.config.execution;
        if let Some(prologue) = &execution.prologue {
            hook::run_hook(
                &prologue.command,
                prologue.timeout,
                &self.build_hook_variables(job_resources),
            )
            .map_err(|error| LaunchError::from_node_error("the prologue failed", error))?;
        }
        let Some(credentials) = &execution.credentials else {
            return self.start_and_monitor_job(job_resources, vm_manager);
        };
        self.fetch_credentials(job_resources, credentials)?;
        thread::scope(|scope| {
            let (_exit_sender, exit_receiver) = mpsc::channel::<()>();
            let renew = move || {
                let mut delay = credentials.every;
                while exit_receiver.recv_timeout(delay.max(MIN_CREDENTIALS_RENEWAL_INTERVAL).into())
                    == Err(RecvTimeoutError::Timeout)
                {
                    let is_renewed = self.fetch_credentials(job_resources, credentials).is_ok();
                    delay = if is_renewed {
                        credentials.every
                    } else {
                        credentials.every.min(MAX_CREDENTIALS_RETRY_DELAY)
                    };
                }
            };
            thread::Builder::new()
                .spawn_scoped(scope, renew)
                .map_err(|error| LaunchError::from_node_error("cannot renew credentials", error))?;
            self.start_and_monitor_job(job_resources, vm_manager)
        })
    }

    fn start_and_monitor_job(
        &self,
        job_resources: &Arc<JobResources>,
        vm_manager: &VmManager,
    ) -> Result<AttemptResult, ExitReason> {
        let start_time = clock::read_monotonic();
        if let Some(exit_reason) = self.state.lock_ignoring_poison().find_abort_reason() {
            return Err(exit_reason);
        }
        if let Some(vm_mode) = self.get_vm_mode() {
            return vm::run_vm_job(self, job_resources, vm_mode, vm_manager);
        }
        let is_batch = self.launch.assignment.spec.interactive.is_none();
        let payload = self.payload.as_ref().filter(|_| is_batch);
        let command_line = payload
            .map(|payload| JobCommandLine::from_program(self, job_resources, &payload.program))
            .transpose()?;
        let child = command_line
            .as_ref()
            .map(|command_line| self.spawn_batch_process(job_resources, command_line))
            .transpose();
        let child = child.map_err(|error| match &job_resources.process_tracker.cgroup {
            Some(cgroup) if cgroup.has_reached_memory_limit() => {
                self.write_limit_message(job_resources, ExceededLimit::Memory, cgroup.read_usage());
                ExitReason::OverLimit(ExceededLimit::Memory)
            }
            _ => error.into(),
        })?;
        self.update_state_and_notify(|state| state.job_resources = Some(job_resources.clone()));
        let result = HostJobDriver::new(self, job_resources, start_time, child.is_some())
            .run_until_exit(child);
        if let (ExitReason::OverLimit(limit), Some(_)) = (&result.exit_reason, command_line) {
            self.write_limit_message(job_resources, *limit, result.usage);
        }
        if let (ExitReason::Exited(0), Some(checkpoint)) =
            (&result.exit_reason, &job_resources.checkpoint)
        {
            checkpoint.discard_checkpoint(self, &job_resources.account);
        }
        Ok(result)
    }

    fn spawn_batch_process(
        &self,
        job_resources: &JobResources,
        command_line: &JobCommandLine,
    ) -> Result<Child, LaunchError> {
        let get_output_path = |output_stream| {
            self.supervisor.paths.get_output_path(&self.launch.assignment, output_stream)
        };
        let (stdout, stderr) =
            (get_output_path(OutputStream::Stdout), get_output_path(OutputStream::Stderr));
        let streams = [
            Stdio::Null,
            self.get_output_stdio(job_resources, &stdout),
            self.get_output_stdio(job_resources, &stderr),
        ];
        job_resources.spawn_process(&Command {
            streams,
            deadline: self.get_launch_deadline(),
            ..command_line.build_command(job_resources)
        })
    }

    /// Appends PBS's limit message to the job's stderr file, running as the user because only the
    /// user may open it.
    fn write_limit_message(
        &self,
        job_resources: &JobResources,
        limit: ExceededLimit,
        used: ResourceUsage,
    ) {
        let (assignment, write_timeout) = (&self.launch.assignment, DurationMs::from_secs(2));
        let (resource, used, allowed) = match limit {
            ExceededLimit::Walltime => {
                let extension = self.state.lock_ignoring_poison().control.attempt_control.extension;
                let allowed = assignment.spec.request.walltime + extension;
                ("walltime", used.walltime.as_secs().to_string(), allowed.as_secs().to_string())
            }
            ExceededLimit::CpuTime => {
                let allowed = assignment.spec.limits.job_cpu_time.unwrap_or_default();
                ("cput", used.cpu_time.as_secs().to_string(), allowed.as_secs().to_string())
            }
            ExceededLimit::Memory => {
                let allowed =
                    sum_node_chunks(assignment, &self.node_context.agent_options.node, |chunk| {
                        chunk.mem.0
                    });
                ("mem", format!("{}kb", used.peak_mem.0 >> 10), format!("{}kb", allowed >> 10))
            }
        };
        let line = format!("=>> PBS: job killed: {resource} {used} exceeded limit {allowed}");
        let arguments: [OsString; 2] = ["/bin/echo".into(), line.into()];
        let stderr = self.supervisor.paths.get_output_path(assignment, OutputStream::Stderr);
        let command = Command {
            account: Some(&job_resources.account),
            streams: [Stdio::Null, Stdio::Append(&stderr), Stdio::Null],
            umask: 0o077,
            deadline: clock::read_monotonic() + write_timeout,
            ..Command::new(&arguments)
        };
        if let Ok(child) = command.spawn() {
            child.wait_or_kill(write_timeout);
            child.wait();
        }
    }

    fn fetch_credentials(
        &self,
        job_resources: &JobResources,
        hook: &CredentialsConfig,
    ) -> Result<(), LaunchError> {
        // Attribute the failure to the job: a user without credentials would fail on every node and
        // must not drain them.
        let to_launch_error = |error| LaunchError {
            failure_source: FailureSource::Job,
            ..LaunchError::from_node_error("cannot get credentials", error)
        };
        let bytes =
            hook::run_hook(&hook.command, hook.timeout, &self.build_hook_variables(job_resources))
                .map_err(to_launch_error)?;
        paths::write_executable_atomically(
            &get_credentials_path(&job_resources.tmp_dir),
            &bytes,
            Some(&job_resources.account),
        )
        .map_err(|error| LaunchError::from_node_error("cannot store credentials", error))
    }

    /// Runs the epilogue and returns a remark if it fails.
    fn run_epilogue(&self, job_resources: &JobResources, result: &AttemptResult) -> Option<String> {
        let epilogue = self.config.execution.epilogue.as_ref()?;
        let results = [
            (
                "HANSA_EXIT_STATUS",
                result
                    .exit_reason
                    .to_exit_status()
                    .map(|status| status.to_string())
                    .unwrap_or_default(),
            ),
            ("HANSA_WALLTIME_USED", result.usage.walltime.as_secs().to_string()),
            ("HANSA_CPU_TIME_USED", result.usage.cpu_time.as_secs().to_string()),
            ("HANSA_MEM_USED", result.usage.peak_mem.0.to_string()),
        ];
        let mut variables = self.build_hook_variables(job_resources);
        variables.extend(results.iter().filter_map(|(name, value)| format_variable(name, value)));
        let error = hook::run_hook(&epilogue.command, epilogue.timeout, &variables).err()?;
        Some(format!("the epilogue failed on {}: {error}", self.node_context.agent_options.node))
    }

    /// Builds a hook's environment. It includes none of the job's own variables.
    fn build_hook_variables(&self, job_resources: &JobResources) -> Vec<CString> {
        let (job, node) = (&self.launch.assignment, &self.node_context.agent_options.node);
        let gpus: Vec<_> = job_resources.gpus.iter().map(|device| device.id.as_str()).collect();
        let variables = [
            ("HANSA_JOB_ID", job.attempt.job.to_string()),
            ("HANSA_JOB_NAME", job.spec.name.to_string()),
            ("HANSA_OWNER", job.class.owner.to_string()),
            ("HANSA_USER", job.account.to_string()),
            ("HANSA_UID", job_resources.account.uid.to_string()),
            ("HANSA_GID", job_resources.account.gid.to_string()),
            ("HANSA_QUEUE", job.class.queue.to_string()),
            (
                "HANSA_PROJECT",
                job.spec.project.as_ref().map(ToString::to_string).unwrap_or_default(),
            ),
            ("HANSA_NODE", node.to_string()),
            ("HANSA_FIRST_NODE", u8::from(self.launch.is_first_node).to_string()),
            ("HANSA_NCPUS", sum_node_chunks(job, node, |chunk| chunk.ncpus.into()).to_string()),
            ("HANSA_MEM", sum_node_chunks(job, node, |chunk| chunk.mem.0).to_string()),
            ("HANSA_GPUS", gpus.join(",")),
            ("HANSA_WALLTIME", job.spec.request.walltime.as_secs().to_string()),
        ];
        variables.iter().filter_map(|(name, value)| format_variable(name, value)).collect()
    }
}
