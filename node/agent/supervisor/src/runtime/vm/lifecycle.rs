//! Runs a job in a virtual machine, from stage-in to stage-out.

use std::sync::Arc;

use hansa_agent_core::{LaunchControl, StartRequest};
use hansa_agent_system::clock;
use hansa_agent_system::lock::LockExt;
use hansa_api::StagingDirection;
use hansa_model::policy::ExecutionConfig;
use hansa_model::vm::{IMAGE_RESOURCE, VM_CLUSTER_RESOURCE};
use hansa_model::{AttemptResult, ExitReason, Text};
use hansa_vm::Multiplexer;

use super::boot::build_launch_failure;
use super::channel::GuestChannel;
use super::driver::VmJobDriver;
use super::job::{CLEANUP_TIMEOUT, VmJob, VmRef, VmWaitError};
use super::manager::VmManager;
use super::{boot, pool};
use crate::environment::SITE_VARIABLE;
use crate::guest_protocol::{GuestConfig, GuestStreamKind};
use crate::job::{Job, VmEndpoints};
use crate::job_resources::JobResources;

pub fn run_in_dedicated_vm(
    job: &Job,
    job_resources: &JobResources,
    image_name: &Text,
    vm_manager: &VmManager,
) -> Result<AttemptResult, ExitReason> {
    let (image, vm_pool) = (boot::find_image(job, image_name)?, &vm_manager.pool);
    let reuse_key = pool::compute_reuse_key(job, &job_resources.account, image);
    let idle_vm = vm_pool.take_vm(reuse_key);
    let is_reused = idle_vm.is_some();
    vm_pool.evict_for_job(job);
    let (mut vm, multiplexer) = match idle_vm {
        Some(idle_vm) => idle_vm,
        None => {
            let mut vm =
                boot::start_vm(job, job_resources, image, None, &vm_manager.is_kvm_usable)?;
            let node = job.node_context.agent_options.node.clone();
            let config =
                GuestConfig { node, hostname: image_name.to_string(), cluster_hosts: Vec::new() };
            let multiplexer = boot::connect_to_guest_agent(job, &mut vm, image_name, config)?;
            (vm, multiplexer)
        }
    };
    let (result, is_reusable) =
        run_in_vm(job, job_resources, VmRef::Dedicated(&mut vm), &multiplexer, is_reused)?;
    if is_reusable {
        vm_pool.add_vm(job, reuse_key, vm, multiplexer);
    }
    Ok(result)
}

pub fn run_in_cluster(
    job: &Job,
    job_resources: &JobResources,
    queue: &Text,
    vm_manager: &VmManager,
) -> Result<AttemptResult, ExitReason> {
    let is_cluster_member = |candidate: &&Arc<Job>| {
        candidate.launch.assignment.cluster_member.is_some()
            && candidate.launch.assignment.class.queue.as_str() == queue
    };
    let member_job =
        vm_manager.job_table.lock_ignoring_poison().jobs.values().find(is_cluster_member).cloned();
    let no_vm_error = || {
        ExitReason::NotStarted(format!(
            "cluster {queue} has no VM on {}",
            job.node_context.agent_options.node
        ))
    };
    let member_job = member_job.ok_or_else(no_vm_error)?;
    let endpoints =
        member_job.wait_for_state(|state| state.endpoints.clone()).map_err(|_| no_vm_error())?;
    let multiplexer = endpoints.multiplexer.as_ref().ok_or_else(no_vm_error)?;
    run_in_vm(job, job_resources, VmRef::Shared(&member_job, &endpoints), multiplexer, true)
        .map(|(result, _)| result)
}

/// Runs the job and also returns whether the VM is reusable. A failure of a reused VM is not
/// attributed to this job.
fn run_in_vm(
    job: &Job,
    job_resources: &JobResources,
    mut vm_ref: VmRef,
    multiplexer: &Multiplexer,
    is_reused: bool,
) -> Result<(AttemptResult, bool), ExitReason> {
    let to_exit_reason = if is_reused { ExitReason::NotStarted } else { build_launch_failure };
    let channel = match GuestChannel::open(
        multiplexer,
        &GuestStreamKind::Job(Box::new(build_guest_request(job))),
    ) {
        Ok(channel) => channel,
        Err(error) => return Err(to_exit_reason(vm_ref.terminate_vm(&error.to_string()))),
    };
    let mut vm_job = VmJob::new(job, vm_ref, channel, job_resources, multiplexer);
    if let Err(wait_error) = vm_job.set_up_in_guest() {
        vm_job.close_output(clock::read_monotonic());
        return Err(match wait_error {
            VmWaitError::TimedOut => {
                to_exit_reason(vm_job.vm_ref.terminate_vm("the guest agent timed out"))
            }
            VmWaitError::VmFailed(cause) => to_exit_reason(vm_job.vm_ref.terminate_vm(&cause)),
            VmWaitError::JobEnded(exit_reason) => exit_reason,
        });
    }
    let endpoints =
        Arc::new(VmEndpoints { multiplexer: Some(multiplexer.clone()), ..VmEndpoints::default() });
    job.update_state_and_notify(|state| state.endpoints = Some(endpoints.clone()));
    let (mut result, stage_out_deadline) = VmJobDriver::new(&mut vm_job).run_until_exit();
    let output_deadline = stage_out_deadline.unwrap_or(clock::read_monotonic() + CLEANUP_TIMEOUT);
    result.stage_out_error = vm_job.close_output(output_deadline);
    for session in endpoints.sessions.lock_ignoring_poison().drain(..) {
        session
            .wait_until_delivered(output_deadline.duration_since(clock::read_monotonic()).into());
    }
    let Some(stage_out_deadline) = stage_out_deadline else { return Ok((result, false)) };
    let transfer_result = if result.exit_reason.is_not_started() {
        Ok(Ok(()))
    } else {
        vm_job.transfer_files(StagingDirection::StageOut, stage_out_deadline)
    };
    let transfer_error = match transfer_result {
        Ok(result) => result.err().map(|error| error.to_string()),
        Err(VmWaitError::TimedOut) => {
            Some(format!("the transfer timed out after {}", job.config.execution.vm.copy_time))
        }
        Err(VmWaitError::VmFailed(cause)) => Some(vm_job.vm_ref.terminate_vm(&cause)),
        Err(VmWaitError::JobEnded(exit_reason)) => Some(exit_reason.to_string()),
    };
    let transfer_error = transfer_error
        .map(|cause| format!("cannot copy all of the job's files out of the VM: {cause}"));
    result.stage_out_error = result.stage_out_error.take().or(transfer_error);
    let is_reusable = result.stage_out_error.is_none()
        && vm_job
            .clean_up_in_guest(stage_out_deadline.min(clock::read_monotonic() + CLEANUP_TIMEOUT));
    Ok((result, is_reusable))
}

/// Builds the guest's start request, with file transfer enabled, and the subset of the site's
/// settings that a guest needs.
fn build_guest_request(job: &Job) -> (StartRequest, ExecutionConfig) {
    let mut launch = job.launch.clone();
    let assignment = Arc::make_mut(&mut launch.assignment);
    (assignment.needs_file_transfer, assignment.is_remote) = (true, false);
    let spec = Arc::make_mut(&mut assignment.spec);
    spec.group = None;
    for name in [IMAGE_RESOURCE, VM_CLUSTER_RESOURCE] {
        spec.request.remove_resource(name);
    }
    let ExecutionConfig {
        kill_grace,
        cpu_enforcement,
        login_shell,
        attach_timeout,
        staging_quota,
        ..
    } = *job.config.execution;
    let path = job.config.execution.path.clone();
    let execution = ExecutionConfig {
        kill_grace,
        cpu_enforcement,
        path,
        login_shell,
        attach_timeout,
        staging_quota,
        ..ExecutionConfig::default()
    };
    // The guest has no site configuration, so the site's name is passed as a job variable.
    let mut payload = job.payload.clone();
    if let (Some(payload), Some(site)) = (&mut payload, &job.config.site) {
        let value = site.as_str().as_bytes().to_vec().into();
        Arc::make_mut(payload).environment.insert(SITE_VARIABLE.into(), value);
    }
    (StartRequest { launch, payload, control: LaunchControl::default() }, execution)
}
