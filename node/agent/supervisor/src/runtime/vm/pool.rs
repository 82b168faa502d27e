//! A pool of paused idle VMs, for reuse by the same user's next job. The scheduler does not account
//! for them, so they are kept only in memory that is not allocated to any launch.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use hansa_agent_system::account::Account;
use hansa_agent_system::clock;
use hansa_agent_system::lock::LockExt;
use hansa_model::policy::VmImage;
use hansa_model::vm::VmMode;
use hansa_model::{ByteSize, Digest, TimestampMs};
use hansa_vm::{Multiplexer, VirtualMachine};

use super::boot::get_vm_size;
use crate::job::Job;
use crate::job_resources::sum_node_chunks;
use crate::job_table::JobTable;

/// The idle VMs, ordered by idle time, longest first.
pub struct VmPool {
    idle_vms: Mutex<Vec<IdleVm>>,
    job_table: &'static Mutex<JobTable>,
}

struct IdleVm {
    reuse_key: Digest,
    mem: ByteSize,
    expires_at: TimestampMs,
    vm: VirtualMachine,
    multiplexer: Multiplexer,
}

/// Computes a key that is equal for two jobs only if one may reuse the other's VM.
pub fn compute_reuse_key(job: &Job, account: &Account, image: &VmImage) -> Digest {
    let get_file_stamp = |path| {
        fs::metadata(path)
            .ok()
            .map(|metadata| (metadata.ino(), metadata.mtime(), metadata.mtime_nsec()))
    };
    let files: Vec<_> = image.iter_files().map(|(_, path)| get_file_stamp(path)).collect();
    let (owner, vm_config) = (&job.launch.assignment.class.owner, &job.config.execution.vm);
    Digest::from_value(&(owner, account, image, files, vm_config, get_vm_size(job)))
}

impl VmPool {
    pub fn new(job_table: &'static Mutex<JobTable>) -> Self {
        Self { idle_vms: Mutex::default(), job_table }
    }

    pub fn take_vm(&self, reuse_key: Digest) -> Option<(VirtualMachine, Multiplexer)> {
        let mut idle_vms = self.idle_vms.lock_ignoring_poison();
        let index = idle_vms.iter().rposition(|idle_vm| idle_vm.reuse_key == reuse_key)?;
        let IdleVm { mut vm, multiplexer, .. } = idle_vms.remove(index);
        drop(idle_vms);
        vm.resume_guest().ok().map(|()| (vm, multiplexer))
    }

    pub fn add_vm(
        &self,
        job: &Job,
        reuse_key: Digest,
        mut vm: VirtualMachine,
        multiplexer: Multiplexer,
    ) {
        let vm_config = &job.config.execution.vm;
        if vm_config.keep_idle.0 > 0 && vm.pause_guest().is_ok() {
            let (mem, expires_at) = (
                vm_config.compute_host_mem(get_vm_size(job).1),
                clock::read_monotonic() + vm_config.keep_idle,
            );
            self.idle_vms.lock_ignoring_poison().push(IdleVm {
                reuse_key,
                mem,
                expires_at,
                vm,
                multiplexer,
            });
            self.evict_to_capacity(get_unallocated_memory(job, self.job_table, |other| {
                other.launch.id != job.launch.id
            }));
        }
    }

    /// Terminates the idle VMs whose memory a new launch needs, and returns once they have exited.
    pub fn evict_for_job(&self, job: &Job) {
        if !self.idle_vms.lock_ignoring_poison().is_empty() {
            self.evict_to_capacity(get_unallocated_memory(job, self.job_table, |_| true));
        }
    }

    fn evict_to_capacity(&self, capacity: ByteSize) {
        let mut idle_vms = self.idle_vms.lock_ignoring_poison();
        while idle_vms.iter().map(|idle_vm| idle_vm.mem.0).sum::<u64>() > capacity.0 {
            idle_vms.remove(0);
        }
    }

    pub fn remove_expired_vms(&self) {
        self.idle_vms
            .lock_ignoring_poison()
            .retain(|idle_vm| idle_vm.expires_at > clock::read_monotonic());
    }

    pub fn clear(&self) {
        self.idle_vms.lock_ignoring_poison().clear();
    }
}

/// Returns the node's memory minus that of the launches matching `is_counted`. A suspended VM's
/// memory counts as used, because it may be resumed at any time.
fn get_unallocated_memory(
    job: &Job,
    job_table: &Mutex<JobTable>,
    is_counted: impl Fn(&Job) -> bool,
) -> ByteSize {
    let agent_options = &job.node_context.agent_options;
    let get_allocated_memory = |job: &Job| {
        let assignment = &job.launch.assignment;
        let mem = ByteSize(sum_node_chunks(assignment, &agent_options.node, |chunk| chunk.mem.0));
        match job.get_vm_mode() {
            _ if assignment.spec.request.place.exclusive => agent_options.mem,
            Some(VmMode::Dedicated(_) | VmMode::ClusterMember(_)) => {
                job.config.execution.vm.compute_host_mem(mem)
            }
            Some(VmMode::InCluster(_)) => ByteSize::ZERO,
            None => mem,
        }
    };
    let state = job_table.lock_ignoring_poison();
    let jobs = state.jobs.values().filter(|other| is_counted(other));
    ByteSize(jobs.fold(agent_options.mem.0, |remaining, other| {
        remaining.saturating_sub(get_allocated_memory(other).0)
    }))
}
