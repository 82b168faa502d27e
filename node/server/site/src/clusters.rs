//! Virtual clusters: an advance reservation that contains one job per VM.
//!
//! The VM jobs have the numbers that follow the reservation's. They are launched, monitored and
//! finished like any job, and use only their overhead of the reservation. The remainder is for the
//! jobs that users submit to it, which are placed only on nodes with a ready VM.

use std::sync::Arc;

use hansa_api::{
    ClusterRequest, ClusterView, ReservationRequest, ReservationView, VmNetwork, VmState, VmView,
    get_vm_address,
};
use hansa_model::vm::VXLAN;
use hansa_model::{
    Arrangement, ByteSize, Caller, Chunk, FileSpec, JobId, JobIdKind, JobSpec, JobState, JobStatus,
    NodeName, Payload, PlacementSpec, Program, QueueName, RequestError, ReservationNumber,
    ResourceRequest, Resources, Role, Text, vm,
};

use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::executor::{Executor, derive_mac_address};
use crate::federation::Federation;
use crate::origin::{GridView, Origin};
use crate::record::JobCommand;
use crate::reservations::{build_reservation_view, create_reservation};
use crate::state::{ClusterNetwork, Reservation, VirtualCluster};

const MAX_CLUSTER_VMS: u32 = 1024;
/// A VXLAN network identifier has 24 bits.
const MAX_VNI: u64 = (1 << 24) - 1;

impl Reservation {
    /// Iterates over the host node of each VM, in VM order.
    fn iter_vm_hosts(&self) -> impl Iterator<Item = &NodeName> {
        self.placement
            .iter()
            .flat_map(|slice| std::iter::repeat_n(&slice.node, slice.count as usize))
    }
}

pub(crate) fn create_cluster(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &Executor,
    federation: &Federation,
    caller: &Caller,
    cluster_request: ClusterRequest,
) -> Result<ClusterView, RequestError> {
    let number = match context.state.idempotency_keys.get(cluster_request.idempotency_key) {
        Some(number) => number.to_reservation_number(),
        None => reserve_cluster(context, origin, executor, federation, caller, cluster_request)?,
    };
    build_cluster_view(context, origin, executor, federation, number)
        .ok_or(RequestError::UnknownReservation(number))
}

fn reserve_cluster(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &Executor,
    federation: &Federation,
    caller: &Caller,
    cluster_request: ClusterRequest,
) -> Result<ReservationNumber, RequestError> {
    let images = &context.get_policy().execution.vm.images;
    let has_agent = context
        .get_policy()
        .execution
        .vm
        .find_image(cluster_request.image.as_str())
        .map(|image| image.agent);
    let has_agent = has_agent.ok_or_else(|| {
        build_unknown_name_error("image", cluster_request.image.as_str(), images.keys())
    })?;
    if cluster_request.vm_count > MAX_CLUSTER_VMS {
        return Err(RequestError::from_exceeded_limit("the number of VMs", MAX_CLUSTER_VMS));
    }
    if cluster_request.vm_count == 0
        || cluster_request.ncpus == 0
        || cluster_request.mem < ByteSize::from_mib(1)
    {
        return Err(RequestError::from_invalid_value(
            "cluster",
            "at least 1 VM, 1 CPU and 1mb of memory are required",
        ));
    }
    let cluster_network = cluster_request
        .network
        .as_ref()
        .map(|name| allocate_cluster_network(context, caller, name, &cluster_request))
        .transpose()?;
    let mut resources =
        Resources::from([(vm::VM_SYSTEM_RESOURCE.into(), cluster_request.image.as_str().into())]);
    resources.extend(cluster_request.network.map(|name| (vm::VM_NETWORK_RESOURCE.into(), name)));
    let (count, ncpus, mem) =
        (cluster_request.vm_count, cluster_request.ncpus, cluster_request.mem);
    // Jobs are placed by node, so a node may host at most one VM that accepts jobs.
    let arrangement = if has_agent { Arrangement::Scatter } else { Arrangement::Free };
    let request = ResourceRequest {
        chunks: vec![Chunk { count, ncpus, mem, resources, ..Chunk::default() }],
        place: PlacementSpec { arrangement, ..PlacementSpec::default() },
        walltime: cluster_request.duration,
        ..ResourceRequest::default()
    };
    let start = cluster_request.start.unwrap_or(context.now.wall);
    let (idempotency_key, name, users) =
        (cluster_request.idempotency_key, cluster_request.name, cluster_request.users);
    let cluster = VirtualCluster { image: cluster_request.image, has_agent, cluster_network };
    let reservation_view = create_reservation(
        context,
        executor,
        caller,
        ReservationRequest { idempotency_key, name, start, request, users },
        Some(cluster),
    );
    let reservation_view = reservation_view.map_err(|error| match error {
        RejectionCause::Other(_) => error,
        _ if has_agent && count > 1 => RejectionCause::ScatteredClusterUnreserved(Box::new(error)),
        _ => error,
    })?;
    submit_vm_jobs(context, origin, executor, federation, &reservation_view)?;
    Ok(reservation_view.number)
}

fn allocate_cluster_network(
    context: &LeaderContext<'_>,
    caller: &Caller,
    name: &Text,
    cluster_request: &ClusterRequest,
) -> Result<ClusterNetwork, RequestError> {
    let vm_config = &context.get_policy().execution.vm;
    let find_reservations = |cluster_network: ClusterNetwork| {
        let uses_network = move |reservation: &&Reservation| {
            reservation
                .cluster
                .as_ref()
                .is_some_and(|cluster| cluster.cluster_network.as_ref() == Some(&cluster_network))
        };
        context.state.reservations.values().filter(uses_network)
    };
    if name == VXLAN && vm_config.vxlan.is_some() {
        // Start the VNI search at the reservation number, so that a new cluster does not receive
        // late frames of an old cluster.
        let mut candidates = (u64::from(context.state.next_number)..)
            .map(|number| ClusterNetwork::Vxlan(((number - 1) % MAX_VNI + 1) as u32));
        let unused = candidates
            .find(|cluster_network| find_reservations(cluster_network.clone()).next().is_none());
        return unused.ok_or_else(|| RejectionCause::NoFreeVxlanId.into());
    }
    let known_networks =
        vm_config.vxlan.iter().map(|_| VXLAN).chain(vm_config.bridges.keys().map(Text::as_str));
    let bridge_acl = vm_config
        .get_bridge_acl(name)
        .ok_or_else(|| build_unknown_name_error("network", name, known_networks))?;
    if !bridge_acl.allows_subject(caller) && context.get_role(caller)? < Role::Operator {
        return Err(RequestError::Unauthorized(format!(
            "{} may not use network {name}",
            caller.name
        )));
    }
    let start = cluster_request.start.unwrap_or(context.now.wall).max(context.now.wall);
    // The time that VMs need to shut down after their cluster has ended.
    let shutdown_time = context.get_policy().execution.kill_grace + vm_config.copy_time;
    let overlaps = |reservation: &&Reservation| {
        reservation.start < start + cluster_request.duration + shutdown_time
            && start < reservation.get_end_time() + shutdown_time
    };
    let reservation_owners = find_reservations(ClusterNetwork::Bridge(name.clone()))
        .filter(overlaps)
        .map(|reservation| &reservation.owner);
    let bridge = Some(VmNetwork::Bridge(name.clone()));
    let stopping_runs = context.state.runs.values().filter(|run| {
        let is_on_bridge =
            run.assignment.cluster_member.as_ref().is_some_and(|member| member.network == bridge);
        is_on_bridge && run.is_stopping() && run.has_processes()
    });
    let mut owners =
        reservation_owners.chain(stopping_runs.map(|run| &run.assignment.class.owner.name));
    match owners.find(|owner| **owner != caller.name) {
        Some(owner) => {
            Err(RejectionCause::NetworkInUse { owner: owner.clone(), network: name.clone() }.into())
        }
        None => Ok(ClusterNetwork::Bridge(name.clone())),
    }
}

/// Submits the VM jobs of a cluster. They bypass the verifier, since they only fill a reservation
/// that is already validated.
fn submit_vm_jobs(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &Executor,
    federation: &Federation,
    reservation_view: &ReservationView,
) -> Result<(), RequestError> {
    let queue = QueueName::from_reservation_number(reservation_view.number);
    let hosts = context
        .state
        .reservations
        .get(&reservation_view.number)
        .map(|reservation| reservation.iter_vm_hosts().cloned().collect());
    let payload = Arc::new(Payload { program: Program::Shell, environment: Default::default() });
    let null_path = Some(Text::from("/dev/null"));
    let files = FileSpec {
        submit_dir: "/".into(),
        stdout: null_path.clone(),
        stderr: null_path,
        ..FileSpec::default()
    };
    for (number, host) in (1..).zip::<Vec<NodeName>>(hosts.unwrap_or_default()) {
        let mut request =
            ResourceRequest { place: PlacementSpec::default(), ..reservation_view.request.clone() };
        for chunk in &mut request.chunks {
            chunk.count = 1;
            chunk.resources.insert("vnode".into(), host.as_str().into());
        }
        let spec = JobSpec {
            name: format!("{queue}-vm{number}").into(),
            queue: Some(queue.clone()),
            request,
            rerunnable: false,
            files: files.clone(),
            ..JobSpec::default()
        };
        let (class, spec) =
            (Arc::new(context.build_class(&reservation_view.owner, &spec)?), Arc::new(spec));
        let payload = context.store_payload(&payload);
        context.log_job_command(
            reservation_view.number.get_vm_job_number(number),
            JobCommand::Submit { key: None, spec, class, payload, hold: false },
        );
    }
    origin.process_state_changes(context, GridView::new(executor, federation));
    Ok(())
}

pub(crate) fn list_cluster_views(
    context: &LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &Federation,
) -> Vec<ClusterView> {
    let numbers: Vec<ReservationNumber> = context.state.reservations.keys().copied().collect();
    numbers
        .into_iter()
        .filter_map(|number| build_cluster_view(context, origin, executor, federation, number))
        .collect()
}

fn build_cluster_view(
    context: &LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &Federation,
    number: ReservationNumber,
) -> Option<ClusterView> {
    let reservation = context.state.reservations.get(&number)?.clone();
    let VirtualCluster { image, has_agent, cluster_network } = reservation.cluster.clone()?;
    let has_addresses = has_agent && matches!(cluster_network, Some(ClusterNetwork::Vxlan(_)));
    let vms = (1..).zip(reservation.iter_vm_hosts()).map(|(vm_number, node)| {
        let job = JobId {
            site: context.state.name.clone(),
            number: number.get_vm_job_number(vm_number),
            kind: JobIdKind::Job,
        };
        let status = context.get_logged_status(&job).ok().map(|status| {
            origin.prepare_full_status(context, GridView::new(executor, federation), None, status)
        });
        let (state, comment) = status.map_or((VmState::Ended, None), get_vm_state);
        let (mac, address) = (
            cluster_network.as_ref().map(|_| derive_mac_address(&job)),
            has_addresses.then(|| get_vm_address(vm_number)),
        );
        VmView { number: vm_number, job, node: node.clone(), state, comment, mac, address }
    });
    let vms = vms.collect();
    let network = cluster_network.map(|cluster_network| match cluster_network {
        ClusterNetwork::Vxlan(_) => VXLAN.into(),
        ClusterNetwork::Bridge(name) => name,
    });
    Some(ClusterView {
        reservation: build_reservation_view(context, executor, number)?,
        image,
        has_agent,
        network,
        vms,
    })
}

fn get_vm_state(status: JobStatus) -> (VmState, Option<String>) {
    match (status.state, status.execution) {
        (JobState::Finished | JobState::Exiting, _) => (VmState::Ended, status.comment),
        _ if status.error.is_some() => (VmState::Failed, status.error),
        (_, None) => (VmState::Waiting, status.comment),
        (_, Some(attempt)) if attempt.unreachable_since.is_some() => {
            (VmState::Unreachable, status.comment)
        }
        (_, Some(attempt)) if attempt.started_at.is_none() => (VmState::Booting, None),
        _ => (VmState::Running, None),
    }
}

fn build_unknown_name_error<T: ToString>(
    kind: &str,
    name: &str,
    known_names: impl Iterator<Item = T>,
) -> RequestError {
    let known_names = known_names
        .map(|value| value.to_string())
        .reduce(|joined, value| format!("{joined}, {value}"));
    let name: String = name.chars().take(80).collect();
    RequestError::from_invalid_value(
        kind,
        format!(
            "there is no {kind} {name:?}; this site has {}",
            known_names.unwrap_or("none".into())
        ),
    )
}
