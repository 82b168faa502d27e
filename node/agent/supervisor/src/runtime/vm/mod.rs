//! The host's side of VM jobs and of cluster member VMs.
//!
//! The guest's supervisor enforces a job's limits, but the host does not trust it: the host
//! enforces the lease and the end of the allocation itself, by terminating the VM.

mod boot;
mod channel;
mod cluster_member;
mod driver;
mod job;
mod lifecycle;
mod manager;
mod network;
mod pool;

use std::os::unix::net::UnixStream;

use hansa_agent_system::lock::LockExt;
use hansa_model::frame::FrameError;
use hansa_model::vm::VmMode;
use hansa_model::{AttemptResult, ExitReason};

use self::boot::build_launch_failure;
use crate::guest_protocol::GuestStreamKind;
use crate::job::Job;
use crate::job_resources::JobResources;
use crate::protocol::SupervisorRequest;
use crate::runtime::host::session;

pub use self::boot::clean_up_orphaned_vms;
pub use self::manager::VmManager;

/// Runs a VM job between the prologue and the epilogue, instead of the script and its monitor.
pub fn run_vm_job(
    job: &Job,
    job_resources: &JobResources,
    vm_mode: VmMode,
    vm_manager: &VmManager,
) -> Result<AttemptResult, ExitReason> {
    match vm_mode {
        VmMode::Dedicated(image) => {
            lifecycle::run_in_dedicated_vm(job, job_resources, image, vm_manager)
        }
        _ if job.launch.assignment.is_remote => {
            Err(build_launch_failure("a virtual cluster cannot run remote jobs".into()))
        }
        VmMode::InCluster(queue) => {
            lifecycle::run_in_cluster(job, job_resources, queue, vm_manager)
        }
        VmMode::ClusterMember(image) => {
            cluster_member::run_cluster_member(job, job_resources, image, vm_manager)
        }
    }
}

/// Forwards a session for a process of the job to the guest's supervisor.
pub fn forward_session(
    job: &Job,
    request: SupervisorRequest,
    client: UnixStream,
) -> Result<(), FrameError> {
    let endpoints = job.wait_for_state(|state| state.endpoints.clone()).ok();
    match endpoints
        .as_ref()
        .and_then(|endpoints| Some((endpoints, endpoints.multiplexer.as_ref()?)))
    {
        Some((endpoints, multiplexer)) => {
            let session = multiplexer.open_stream(&GuestStreamKind::Session(request), client)?;
            let mut sessions = endpoints.sessions.lock_ignoring_poison();
            sessions.retain(|stream| !stream.wait_until_delivered(Default::default()));
            sessions.push(session);
            Ok(())
        }
        None => session::reject_session(client),
    }
}

pub fn attach_console(job: Option<&Job>, viewer: &UnixStream) {
    let member_job = job.filter(|job| job.launch.assignment.cluster_member.is_some());
    let endpoints =
        member_job.and_then(|job| job.wait_for_state(|state| state.endpoints.clone()).ok());
    for console in endpoints.iter().flat_map(|endpoints| &endpoints.console) {
        console.attach_viewer(viewer);
    }
}
