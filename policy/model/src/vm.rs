//! Resource names with which jobs request virtual machines and nodes advertise them.

use crate::{JobSpec, RequestError, ResourceRequest, StagingEntry, Text};

/// Images with a guest agent that a node can boot. This is the only VM resource that users request.
pub const IMAGE_RESOURCE: &str = "image";
/// All images that a node can boot. Requested by a virtual cluster's reservation and its VMs.
pub const VM_SYSTEM_RESOURCE: &str = "vm_system";
/// Virtual clusters that have a ready VM on a node. Requested by the jobs of each cluster.
pub const VM_CLUSTER_RESOURCE: &str = "vm_cluster";
/// Networks to which a node can attach a VM: [`VXLAN`] and named bridges.
pub const VM_NETWORK_RESOURCE: &str = "vm_network";
/// Address of a node's VXLAN tunnel endpoint.
pub const VM_ADDRESS_RESOURCE: &str = "vm_address";
pub const VM_RESOURCES: [&str; 5] = [
    IMAGE_RESOURCE,
    VM_SYSTEM_RESOURCE,
    VM_CLUSTER_RESOURCE,
    VM_NETWORK_RESOURCE,
    VM_ADDRESS_RESOURCE,
];
pub const VXLAN: &str = "vxlan";

/// The kind of VM in which a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmMode<'a> {
    /// The job runs in a dedicated VM booted from the named image.
    Dedicated(&'a Text),
    /// The job is a virtual cluster's VM, booted from the named image, and has no script.
    ClusterMember(&'a Text),
    /// The job runs in the node's VM of the virtual cluster that has the named queue.
    InCluster(&'a Text),
}

impl ResourceRequest {
    pub fn get_vm_mode(&self) -> Option<VmMode<'_>> {
        let get_resource = |name| {
            let in_chunk = self.chunks.iter().find_map(|chunk| chunk.resources.get(name));
            in_chunk.or_else(|| self.job_wide.get(name))
        };
        (get_resource(VM_SYSTEM_RESOURCE).map(VmMode::ClusterMember))
            .or_else(|| get_resource(VM_CLUSTER_RESOURCE).map(VmMode::InCluster))
            .or_else(|| get_resource(IMAGE_RESOURCE).map(VmMode::Dedicated))
    }

    /// Removes resource `name` from the job-wide resources and from every chunk.
    pub fn remove_resource(&mut self, name: &str) {
        self.job_wide.remove(name);
        for chunk in &mut self.chunks {
            chunk.resources.remove(name);
        }
    }
}

impl JobSpec {
    /// Rejects options that are not supported inside a VM.
    pub fn validate_vm_options(&self) -> Result<(), RequestError> {
        let request = &self.request;
        let reject = |attribute: &str, cause| {
            Err(RequestError::from_invalid_value(
                attribute,
                format_args!("a job in a virtual machine {cause}"),
            ))
        };
        let names = request.chunks.iter().flat_map(|chunk| chunk.resources.keys());
        let scratch =
            names.chain(request.job_wide.keys()).find(|name| name.starts_with("scratch_"));
        let escapes_sandbox = |entry: &StagingEntry| {
            entry.execution.starts_with('/')
                || entry.execution.split('/').any(|component| component == "..")
        };
        let staging = [("stagein", &self.files.stage_in), ("stageout", &self.files.stage_out)];
        let escaping_option =
            staging.iter().find(|(_, entries)| entries.iter().any(escapes_sandbox));
        if request.count_chunks() > 1 {
            reject("Resource_List.select", "must request exactly one chunk")
        } else if request.count_gpus() > 0 {
            reject("Resource_List.ngpus", "cannot request GPUs")
        } else if self.checkpoint.is_some() {
            reject("Checkpoint", "cannot be checkpointed; the whole VM is suspended instead")
        } else if let Some(name) = scratch {
            reject(
                &format!("Resource_List.{name}"),
                "cannot request scratch space; it uses its image's disk",
            )
        } else if let Some((name, _)) = escaping_option {
            reject(
                name,
                "stages only within its sandbox: before the @, give a relative path with no ..",
            )
        } else if let Some(VmMode::Dedicated(image)) = request.get_vm_mode() {
            let parse_result = image.parse::<crate::ImageName>().map(drop);
            parse_result
                .map_err(|error| RequestError::from_invalid_value("Resource_List.image", error))
        } else {
            Ok(())
        }
    }
}
