//! Virtual clusters, each consisting of an advance reservation and one job per VM.

use std::net::Ipv4Addr;

use hansa_model::{ByteSize, DurationMs, ImageName, JobId, NodeName, Text, TimestampMs, UserName};
use serde::{Deserialize, Serialize};

use crate::ReservationView;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterRequest {
    /// Random idempotency key, as in [`Submission`](crate::Submission).
    pub idempotency_key: u128,
    pub name: Option<Text>,
    /// Start time. `None` starts the cluster immediately.
    pub start: Option<TimestampMs>,
    pub duration: DurationMs,
    pub image: ImageName,
    pub vm_count: u32,
    /// CPU count of each VM. `mem` is also per VM.
    pub ncpus: u32,
    pub mem: ByteSize,
    /// Users who may use the cluster, in addition to its owner.
    pub users: Vec<UserName>,
    /// `vxlan`, or one of the site's bridges.
    pub network: Option<Text>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterView {
    pub reservation: ReservationView,
    pub image: ImageName,
    /// Whether the image has a guest agent and so can run jobs. Otherwise the VMs are accessed by
    /// console.
    pub has_agent: bool,
    pub network: Option<Text>,
    pub vms: Vec<VmView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmView {
    /// One-based VM number.
    pub number: u32,
    pub job: JobId,
    pub node: NodeName,
    pub state: VmState,
    /// The pending reason, the failure cause or the exit reason.
    pub comment: Option<String>,
    pub mac: Option<[u8; 6]>,
    /// The VM's address, if its guest agent configures one.
    pub address: Option<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VmState {
    Waiting,
    Booting,
    Running,
    /// The VM's host does not respond.
    Unreachable,
    /// The VM failed to boot. Releasing its job retries the boot.
    Failed,
    Ended,
}

/// The configuration that a node needs to host one VM of a virtual cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterMemberConfig {
    /// One-based VM number.
    pub number: u32,
    pub vm_count: u32,
    pub mac: [u8; 6],
    pub network: Option<VmNetwork>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VmNetwork {
    /// `local` is the address of this VM's host, and `hosts` are those of all the cluster's hosts.
    Vxlan {
        vni: u32,
        local: Ipv4Addr,
        hosts: Vec<Ipv4Addr>,
    },
    Bridge(Text),
}

/// Returns the address that the guest agent assigns to VM `number` in the /16 VXLAN network.
pub fn get_vm_address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 0).to_bits() | number & 0xffff)
}
