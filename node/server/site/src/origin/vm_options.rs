//! Applies defaults to and validates the options of a job that runs in a virtual machine.

use hansa_model::vm::VmMode;
use hansa_model::{JobSpec, RequestError, vm};

use crate::context::LeaderContext;

/// Applies VM defaults to `spec`, which the verifier must have accepted, and validates its VM
/// options. Returns an optional warning for the user.
pub(super) fn apply_vm_options(
    context: &LeaderContext<'_>,
    spec: &mut JobSpec,
    before: Option<&JobSpec>,
) -> Result<Option<String>, RequestError> {
    let reject_reserved_resource =
        |name, cause| Err(RequestError::from_invalid_value(format!("Resource_List.{name}"), cause));
    match spec.request.get_vm_mode() {
        Some(VmMode::ClusterMember(_)) => {
            return reject_reserved_resource(
                vm::VM_SYSTEM_RESOURCE,
                "only `hansa cluster` can create cluster VMs",
            );
        }
        Some(VmMode::InCluster(_)) if before.is_some() => {
            spec.request.remove_resource(vm::VM_CLUSTER_RESOURCE)
        }
        Some(VmMode::InCluster(_)) => {
            return reject_reserved_resource(
                vm::VM_CLUSTER_RESOURCE,
                "specify the cluster's queue with -q",
            );
        }
        Some(VmMode::Dedicated(_)) | None => {}
    }
    apply_cluster_options(context, spec)?;
    if spec.request.get_vm_mode().is_none() {
        return Ok(None);
    }
    spec.validate_vm_options()?;
    // A VM has no access to the site's filesystems, so the job can also run at any site.
    (spec.files.sandbox, spec.files.stages_without_sandbox) = (true, false);
    let ignored_directory = spec.files.work_dir.take().filter(|_| spec.interactive.is_none());
    Ok(ignored_directory.map(|directory| {
        format!("a virtual machine has no {directory}, so the job starts in its sandbox")
    }))
}

fn apply_cluster_options(
    context: &LeaderContext<'_>,
    spec: &mut JobSpec,
) -> Result<(), RequestError> {
    let Some(queue) = spec.queue.clone() else { return Ok(()) };
    let Some((reservation, cluster)) = context.find_cluster(&queue) else { return Ok(()) };
    let reject = |cause| Err(RequestError::Rejected(format!("cluster {queue} {cause}")));
    let (request, image) = (&mut spec.request, &cluster.image);
    let mut vm_chunks = reservation.request.chunks.iter();
    let too_small = vm_chunks.find(|vm_chunk| {
        request
            .chunks
            .iter()
            .any(|job_chunk| job_chunk.ncpus > vm_chunk.ncpus || job_chunk.mem > vm_chunk.mem)
    });
    if !cluster.has_agent {
        return reject("has no agent and accepts no jobs; use `hansa cluster console`".into());
    } else if matches!(request.get_vm_mode(), Some(VmMode::Dedicated(requested_image)) if !requested_image.eq_ignore_ascii_case(image.as_str()))
    {
        return reject(format!("runs image {image}"));
    } else if let Some(vm_chunk) = too_small {
        return reject(format!(
            "has VMs of ncpus={}:mem={}, and the job needs more",
            vm_chunk.ncpus, vm_chunk.mem
        ));
    } else if spec.rerun_after.is_some() {
        // To guarantee that the job is dead, the host would have to stop the shared VM.
        return reject("shares its VMs between jobs, so rerun_after is not supported".into());
    }
    request.remove_resource(vm::IMAGE_RESOURCE);
    for chunk in &mut request.chunks {
        chunk.resources.insert(vm::VM_CLUSTER_RESOURCE.into(), queue.as_str().into());
    }
    Ok(())
}
