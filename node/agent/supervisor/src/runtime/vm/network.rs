//! Connects a cluster's virtual machines to its network.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use hansa_agent_system::launcher::LaunchError;
use hansa_agent_system::lock::LockExt;
use hansa_api::VmNetwork;
use hansa_vm::{Tap, VxlanSegment};

use crate::job::Job;

/// VXLAN segments keyed by VNI. A cluster's VMs on this node share one segment.
#[derive(Default)]
pub struct VxlanSegments(Mutex<BTreeMap<u32, Weak<VxlanSegment>>>);

pub fn create_tap_on_network(
    job: &Job,
    network: &VmNetwork,
    segments: &VxlanSegments,
) -> Result<Tap, LaunchError> {
    let to_launch_error = |error: &dyn std::fmt::Display| {
        LaunchError::from_node_error("cannot join the cluster's network", error)
    };
    let (vni, local, hosts) = match network {
        VmNetwork::Bridge(name) => {
            return Tap::create_on_bridge(name).map_err(|error| to_launch_error(&error));
        }
        VmNetwork::Vxlan { vni, local, hosts } => (*vni, *local, hosts),
    };
    let vxlan = job
        .config
        .execution
        .vm
        .vxlan
        .as_ref()
        .ok_or_else(|| to_launch_error(&"the site no longer configures VXLAN"))?;
    let mut segments = segments.0.lock_ignoring_poison();
    segments.retain(|_, segment| segment.strong_count() > 0);
    let existing = segments.get(&vni).and_then(Weak::upgrade).map(Ok);
    let segment =
        existing.unwrap_or_else(|| VxlanSegment::new(vni, vxlan.port, local, hosts).map(Arc::new));
    let segment = segment.map_err(|error| to_launch_error(&error))?;
    segments.insert(vni, Arc::downgrade(&segment));
    segment.create_tap().map_err(|error| to_launch_error(&error))
}
