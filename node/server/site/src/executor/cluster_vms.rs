//! The executor's part of a virtual cluster: network membership and readiness of its VMs.

use std::collections::BTreeSet;

use hansa_api::{Assignment, ClusterMemberConfig, VmNetwork};
use hansa_model::vm::VmMode;
use hansa_model::{AttemptId, AttemptPhase, Digest, JobId, Text, vm};

use super::Executor;
use crate::context::LeaderContext;
use crate::state::{ClusterNetwork, Node};

impl Executor {
    /// Updates node availability after a change to a run, which may be a VM that has booted or is
    /// stopping.
    pub(super) fn update_vm_readiness(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
    ) {
        let Some(run) =
            context.state.runs.get(attempt).filter(|run| run.assignment.cluster_member.is_some())
        else {
            return;
        };
        if let Some(node_launch) = run.node_launches.first() {
            self.update_availability(context, &node_launch.node.clone());
        }
    }
}

/// Builds the cluster member configuration of `assignment`. Returns `None` unless `assignment` is a
/// VM of a cluster.
pub(super) fn build_cluster_member_config(
    context: &LeaderContext<'_>,
    assignment: &Assignment,
) -> Option<Box<ClusterMemberConfig>> {
    let (reservation, cluster) = context.find_cluster(&assignment.class.queue)?;
    if !matches!(assignment.spec.request.get_vm_mode()?, VmMode::ClusterMember(_)) {
        return None;
    }
    let get_address = |node| {
        context.scheduler.get_node_resources(node).get(vm::VM_ADDRESS_RESOURCE)?.parse().ok()
    };
    let network = match &cluster.cluster_network {
        Some(ClusterNetwork::Vxlan(vni)) => {
            let hosts: BTreeSet<_> =
                reservation.placement.iter().filter_map(|slice| get_address(&slice.node)).collect();
            let local = get_address(&assignment.placement.first()?.node)?;
            Some(VmNetwork::Vxlan { vni: *vni, local, hosts: hosts.into_iter().collect() })
        }
        Some(ClusterNetwork::Bridge(name)) => Some(VmNetwork::Bridge(name.clone())),
        None => None,
    };
    let number = assignment
        .class
        .queue
        .to_reservation_number()?
        .get_vm_number(assignment.attempt.job.number)?;
    let vm_count = reservation.request.count_chunks() as u32;
    Some(Box::new(ClusterMemberConfig {
        number,
        vm_count,
        mac: derive_mac_address(&assignment.attempt.job),
        network,
    }))
}

/// Returns the value of the `vm_cluster` resource for `node`: the queues of its ready VMs.
pub(super) fn list_ready_clusters(context: &LeaderContext<'_>, node: &Node) -> Option<Text> {
    let launches = node.launches.values().take_while(|_| !context.state.reservations.is_empty());
    let vm_runs = launches
        .filter_map(|attempt| context.state.runs.get(attempt))
        .filter(|run| run.assignment.cluster_member.is_some());
    let ready = vm_runs.filter(|run| run.get_phase() == AttemptPhase::Running && !run.control.stop);
    let queues: Vec<&str> = ready.map(|run| run.assignment.class.queue.as_str()).collect();
    (!queues.is_empty()).then(|| queues.join(",").into())
}

/// Derives a locally administered MAC address from `vm_job`. Collisions on a bridge shared by
/// several sites are improbable.
pub(crate) fn derive_mac_address(vm_job: &JobId) -> [u8; 6] {
    let [a, b, c, d, e, ..] = Digest::from_value(vm_job).0;
    [0x02, a, b, c, d, e]
}
