//! Runs a cluster member VM until it is stopped or shuts down by itself.

use std::convert::Infallible;
use std::sync::Arc;

use hansa_agent_core::{
    JobMonitor, JobRuntime, KillReason, LaunchControl, MonitorAction, MonitorConfig, StopCause,
    SuspendResult,
};
use hansa_agent_system::clock;
use hansa_agent_system::launcher::LaunchError;
use hansa_agent_system::lock::LockExt;
use hansa_api::{ClusterMemberConfig, VmNetwork, get_vm_address};
use hansa_model::vm::VmMode;
use hansa_model::{
    AttemptControl, AttemptResult, ControlAck, ExitReason, ResourceUsage, Text, TimestampMs,
};
use hansa_vm::{Multiplexer, NetworkInterface, VirtualMachine};

use super::boot;
use super::channel::wait_for_event;
use super::manager::VmManager;
use super::network::create_tap_on_network;
use crate::guest_protocol::GuestConfig;
use crate::job::{Job, VmEndpoints};
use crate::job_resources::JobResources;

pub fn run_cluster_member(
    job: &Job,
    job_resources: &JobResources,
    image_name: &Text,
    vm_manager: &VmManager,
) -> Result<AttemptResult, ExitReason> {
    let no_address_error = || {
        LaunchError::from_node_error(
            "cannot join the cluster's network",
            "the node has no address on that network",
        )
    };
    let member_config =
        job.launch.assignment.cluster_member.as_ref().ok_or_else(no_address_error)?;
    let image = boot::find_image(job, image_name)?;
    let tap = member_config
        .network
        .as_ref()
        .map(|network| create_tap_on_network(job, network, &vm_manager.segments))
        .transpose()?;
    let mut vm = boot::start_vm(
        job,
        job_resources,
        image,
        tap.map(|tap| NetworkInterface { tap, mac: member_config.mac }),
        &vm_manager.is_kvm_usable,
    )?;
    let endpoints = Arc::new(if image.agent {
        let multiplexer = boot::connect_to_guest_agent(
            job,
            &mut vm,
            image_name,
            build_guest_config(job, member_config),
        )?;
        VmEndpoints { multiplexer: Some(multiplexer), ..VmEndpoints::default() }
    } else {
        VmEndpoints { console: Some(vm.console()), ..VmEndpoints::default() }
    });
    job.update_state_and_notify(|state| {
        (state.endpoints, state.has_started) = (Some(endpoints.clone()), true)
    });
    job.supervisor.report_job_started(job.launch.id);

    let start_time = clock::read_monotonic();
    let stop_reason =
        monitor_member_vm(job, &mut vm, start_time, endpoints.multiplexer.as_ref(), vm_manager);
    let (exit_reason, remark) = match (stop_reason, vm.terminate_vm()) {
        (_, (_, diagnostics)) if let Some(cause) = endpoints.failure_reason.get() => {
            (ExitReason::Lost(format!("{cause}; {diagnostics}")), None)
        }
        (Some(exit_reason), _) => (exit_reason, None),
        (None, (Some(ExitReason::Exited(0)), _)) if !image.agent => {
            (ExitReason::Exited(0), Some("the machine powered itself off".into()))
        }
        (None, (_, diagnostics)) => {
            (ExitReason::Lost(format!("the machine stopped; {diagnostics}")), None)
        }
    };
    let usage = ResourceUsage {
        walltime: clock::read_monotonic().duration_since(start_time),
        ..ResourceUsage::default()
    };
    Ok(AttemptResult { usage, remark, ..exit_reason.into() })
}

fn build_guest_config(job: &Job, member_config: &ClusterMemberConfig) -> GuestConfig {
    let format_hostname = |number| format!("vm{number}");
    let member_numbers = (1..=member_config.vm_count)
        .filter(|_| matches!(member_config.network, Some(VmNetwork::Vxlan { .. })));
    let cluster_hosts =
        member_numbers.map(|number| (format_hostname(number), get_vm_address(number))).collect();
    GuestConfig {
        node: job.node_context.agent_options.node.clone(),
        hostname: format_hostname(member_config.number),
        cluster_hosts,
    }
}

/// Returns when the VM must be terminated, with the reason. Returns `None` if the VM or its agent
/// ended on its own.
fn monitor_member_vm(
    job: &Job,
    vm: &mut VirtualMachine,
    start_time: TimestampMs,
    multiplexer: Option<&Multiplexer>,
    vm_manager: &VmManager,
) -> Option<ExitReason> {
    let has_agent = multiplexer.is_some();
    let config = MonitorConfig::for_cluster_vm(&job.launch, &job.config.execution, has_agent);
    let mut monitor = JobMonitor::new(config, start_time);
    while !vm.has_ended() && !multiplexer.is_some_and(Multiplexer::is_broken) {
        let (now, mut state) = (clock::read_monotonic(), job.state.lock_ignoring_poison());
        let input = state.take_monitor_input();
        state.usage.walltime = monitor.get_walltime_used(now);
        drop(state);
        let uses_power_button = !has_agent && !input.is_kill_requested;
        let mut runtime = ClusterVmRuntime { vm: &mut *vm, uses_power_button };
        let Ok(action) = monitor.poll(now, &input, &mut runtime);
        let next_poll_time = match action {
            MonitorAction::WaitUntil(time) => time,
            MonitorAction::Kill(KillReason::Immediate) => {
                return Some(ExitReason::Signalled(libc::SIGKILL as u8));
            }
            MonitorAction::Kill(_) => break,
        };
        if monitor.get_stop_cause().is_some()
            && has_agent
            && stop_cluster_jobs(job, vm_manager) == 0
        {
            break;
        }
        wait_for_event(job, vm.get_exit_fd(), next_poll_time);
    }
    match monitor.get_stop_cause()? {
        StopCause::Requested => Some(ExitReason::Signalled(libc::SIGTERM as u8)),
        _ => Some(monitor.resolve_exit_reason(None)),
    }
}

/// The `JobRuntime` of a cluster member VM. The VM is never suspended, so there is no `ControlAck`
/// to report.
struct ClusterVmRuntime<'a> {
    vm: &'a mut VirtualMachine,
    uses_power_button: bool,
}

impl JobRuntime for ClusterVmRuntime<'_> {
    type Error = Infallible;

    fn terminate_job(&mut self, _: StopCause) {
        if self.uses_power_button {
            // If the shutdown request fails, the VM is killed after the grace period.
            let _ = self.vm.request_shutdown();
        }
    }

    fn suspend_job(&mut self) -> Result<SuspendResult, Infallible> {
        let message = "a cluster's virtual machine cannot be suspended".into();
        Ok(SuspendResult::Failed { message, resumed_at: clock::read_monotonic() })
    }

    fn resume_processes(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn report_control_ack(&mut self, _: &ControlAck) {}
}

/// Requests a stop of all jobs in the VM, and returns how many remain.
fn stop_cluster_jobs(member_job: &Job, vm_manager: &VmManager) -> usize {
    let queue = Text::from(member_job.launch.assignment.class.queue.as_str());
    let jobs: Vec<_> = vm_manager.job_table.lock_ignoring_poison().jobs.values().cloned().collect();
    let cluster_jobs =
        jobs.iter().filter(|job| job.get_vm_mode() == Some(VmMode::InCluster(&queue)));
    let stop = LaunchControl {
        attempt_control: AttemptControl { stop: true, ..AttemptControl::default() },
        lease_expiry: None,
    };
    cluster_jobs.inspect(|job| job.apply_control(&stop)).count()
}
