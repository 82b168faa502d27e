//! Starts QEMU unprivileged in its own cgroup, and waits for the guest agent.

use std::ffi::{CString, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::Duration;

use hansa_agent_system::account::Account;
use hansa_agent_system::clock;
use hansa_agent_system::launcher::{Child, Command, LaunchError, Stdio};
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths::{AgentPaths, format_attempt_name};
use hansa_model::policy::{Accelerator, VmImage};
use hansa_model::{ByteSize, ExitReason, FailureSource, Text};
use hansa_vm::{
    KVM_DEVICE, Multiplexer, NetworkInterface, Process, ProcessLauncher, VirtualMachine, VmSpec,
};

use super::channel::{GuestChannel, sanitize_text, wait_for_event};
use crate::guest_protocol::{GuestConfig, GuestStreamKind, GuestToHostMessage};
use crate::job::Job;
use crate::job_resources::JobResources;
use crate::resources::cgroup::{CgroupLimits, Cgroups};
use crate::resources::process_tracker::{kill_all_processes, send_signal};

/// The prefix of a VM's cgroup name. A job's cgroup name starts with a digit.
const CGROUP_PREFIX: &str = "vm-";

/// Confines QEMU to `account` and the VM's cgroup, which limits the effect of a guest escape.
struct QemuConfinement {
    account: Account,
    cgroup: Option<Cgroups>,
    cgroup_procs_files: Vec<CString>,
}

impl ProcessLauncher for QemuConfinement {
    fn spawn_process(
        &self,
        arguments: &[OsString],
        inherited_fds: &[BorrowedFd],
        stderr: BorrowedFd,
    ) -> io::Result<Box<dyn Process>> {
        let command = Command {
            account: Some(&self.account),
            cgroups: &self.cgroup_procs_files,
            streams: [Stdio::Null, Stdio::Null, Stdio::Open(stderr)],
            inherited_fds,
            ..Command::new(arguments)
        };
        Ok(Box::new(QemuProcess(command.spawn().map_err(io::Error::other)?)))
    }
}

impl Drop for QemuConfinement {
    fn drop(&mut self) {
        if let Some(cgroup) = &self.cgroup {
            kill_and_remove_cgroup(cgroup);
        }
    }
}

struct QemuProcess(Child);

impl AsFd for QemuProcess {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Process for QemuProcess {
    fn kill_and_wait(self: Box<Self>) -> ExitReason {
        send_signal(self.0.pid, libc::SIGKILL as u8);
        self.0.wait().0
    }
}

fn kill_and_remove_cgroup(cgroup: &Cgroups) {
    kill_all_processes(|| cgroup.list_pids());
    cgroup.remove_directories();
}

/// Removes the cgroups of an earlier supervisor's VMs, which are all that those VMs can leave
/// behind.
pub fn clean_up_orphaned_vms(paths: &AgentPaths) {
    for cgroup in
        Cgroups::load_last_used(paths).iter().flat_map(|parent| parent.list_children(CGROUP_PREFIX))
    {
        kill_and_remove_cgroup(&cgroup);
    }
}

/// Returns the CPU count and memory available to jobs inside this job's VM.
pub fn get_vm_size(job: &Job) -> (u64, ByteSize) {
    let request = &job.launch.assignment.spec.request;
    (request.count_cpus().max(1), request.sum_mem())
}

pub fn find_image<'a>(job: &'a Job, name: &Text) -> Result<&'a VmImage, ExitReason> {
    job.config
        .execution
        .vm
        .find_image(name)
        .ok_or_else(|| build_launch_failure(format!("the site no longer has image {name}")))
}

pub fn start_vm(
    job: &Job,
    job_resources: &JobResources,
    image: &VmImage,
    interface: Option<NetworkInterface>,
    is_kvm_usable: &OnceLock<bool>,
) -> Result<VirtualMachine, LaunchError> {
    let (execution, (ncpus, mem)) = (&job.config.execution, get_vm_size(job));
    let name = format!("{CGROUP_PREFIX}{}", format_attempt_name(&job.launch.assignment.attempt));
    let cgroup = job.node_context.cgroups.as_ref().map(|parent| parent.get_child(&name));
    let cgroup_procs_files = cgroup.as_ref().map(Cgroups::list_procs_files).unwrap_or_default();
    // The account that QEMU runs as can read the guest's disk, and a cluster's disk holds other
    // users' jobs.
    let is_shared = image.agent && job.launch.assignment.cluster_member.is_some();
    let owner = (*job_resources.account).clone();
    let account = if is_shared { owner.into_nobody() } else { owner };
    let mut confinement = QemuConfinement { account, cgroup, cgroup_procs_files };
    let limits = CgroupLimits {
        ncpus,
        enforcement: execution.cpu_enforcement,
        mem: execution.vm.compute_host_mem(mem),
        denied_gpu_minors: job
            .node_context
            .agent_options
            .devices
            .iter()
            .filter_map(|device| device.minor)
            .collect(),
    };
    let result =
        confinement.cgroup.iter().try_for_each(|cgroup| cgroup.create_with_limits(&limits));
    result.map_err(|error| LaunchError::from_node_error("cannot create the VM's cgroup", error))?;

    let has_kvm_access = grant_kvm_access(&mut confinement.account);
    let use_kvm = match execution.vm.accelerator {
        Accelerator::Auto => {
            let probe = || {
                let is_usable = hansa_vm::probe_kvm(&confinement, &execution.vm.qemu);
                let _ = writeln!(
                    io::stderr(),
                    "virtual machines run on {}",
                    if is_usable { "KVM" } else { "TCG, because the KVM probe failed" }
                );
                is_usable
            };
            has_kvm_access && *is_kvm_usable.get_or_init(probe)
        }
        configured => configured == Accelerator::Kvm,
    };
    let (dir, owner_uid) = (&job.supervisor.paths.get_state_dir(), confinement.account.uid);
    let spec =
        VmSpec { config: &execution.vm, image, ncpus, mem, use_kvm, interface, dir, owner_uid };
    VirtualMachine::start_vm(spec, Box::new(confinement))
        .map_err(|error| LaunchError::from_node_error("cannot start a virtual machine", error))
}

/// Adds the KVM device's group to `account` if needed, and returns whether the account may open the
/// device.
fn grant_kvm_access(account: &mut Account) -> bool {
    let Ok(device) = fs::metadata(KVM_DEVICE) else { return false };
    if account.uid == 0 || device.mode() & 0o006 == 0o006 || !account.needs_credential_switch {
        return true;
    }
    let has_group_access = device.gid() != 0 && device.mode() & 0o060 == 0o060;
    account.groups.extend(has_group_access.then(|| device.gid()));
    has_group_access
}

/// Fails with the exit reason if the job must no longer start.
pub fn check_not_aborted(job: &Job) -> Result<(), ExitReason> {
    job.state.lock_ignoring_poison().find_abort_reason().map_or(Ok(()), Err)
}

/// Waits for the guest agent and configures it. An image that fails to boot would fail on every
/// node, so the failure is attributed to the job.
pub fn connect_to_guest_agent(
    job: &Job,
    vm: &mut VirtualMachine,
    image_name: &Text,
    config: GuestConfig,
) -> Result<Multiplexer, ExitReason> {
    let timeout = job.config.execution.vm.boot_time;
    let (deadline, kind) = (clock::read_monotonic() + timeout, GuestStreamKind::Configure(config));
    let mut connection: Option<(Multiplexer, GuestChannel)> = None;
    let cause = loop {
        check_not_aborted(job)?;
        if vm.has_ended() {
            break "the VM exited".into();
        } else if clock::read_monotonic() >= deadline {
            break format!("the guest agent did not respond within {timeout}");
        }
        let Some((multiplexer, channel)) = &mut connection else {
            let open = |multiplexer: Multiplexer| {
                GuestChannel::open(&multiplexer, &kind).ok().map(|channel| (multiplexer, channel))
            };
            match vm.connect_to_agent(Duration::from_millis(100)) {
                Ok(multiplexer) => connection = multiplexer.and_then(open),
                Err(error) => break error.to_string(),
            }
            continue;
        };
        match channel.try_receive_message() {
            Ok(Some(GuestToHostMessage::Ready)) => return Ok(multiplexer.clone()),
            Ok(Some(GuestToHostMessage::Failed(cause))) => break sanitize_text(&cause),
            Ok(_) => wait_for_event(job, [(*channel).as_fd()], deadline),
            Err(error) => break error.to_string(),
        }
    };
    let (node, diagnostics) = (&job.node_context.agent_options.node, vm.terminate_vm().1);
    Err(build_launch_failure(format!(
        "image {image_name} did not boot on {node}: {cause}; {diagnostics}"
    )))
}

pub fn build_launch_failure(cause: String) -> ExitReason {
    ExitReason::LaunchFailed { cause, failure_source: FailureSource::Job }
}
