//! JSON types for virtual clusters and their VMs.

use hansa_api::{self as api, ClusterView, VmView};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Reservation, to_text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Cluster)]
pub struct VirtualCluster {
    #[serde(flatten)]
    pub reservation: Reservation,
    pub image: String,
    /// Whether the cluster's queue accepts jobs. If false, its VMs are accessible only by console.
    pub agent: bool,
    /// `vxlan`, or the name of a bridge.
    pub network: Option<String>,
    pub machines: Vec<VirtualMachine>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Machine)]
pub struct VirtualMachine {
    /// The VM's number in the cluster, starting at 1.
    pub number: u32,
    /// The id of the job that runs the VM.
    pub job: String,
    pub node: String,
    pub state: VmState,
    /// The reason that the VM is pending, failed or ended.
    pub comment: Option<String>,
    pub mac: Option<String>,
    pub address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = MachineState)]
pub enum VmState {
    Waiting,
    Booting,
    Running,
    Unreachable,
    Failed,
    Ended,
}

impl From<ClusterView> for VirtualCluster {
    fn from(view: ClusterView) -> Self {
        Self {
            reservation: view.reservation.into(),
            image: to_text(view.image),
            agent: view.has_agent,
            network: view.network.map(to_text),
            machines: view.vms.into_iter().map(VirtualMachine::from).collect(),
        }
    }
}

impl From<VmView> for VirtualMachine {
    fn from(view: VmView) -> Self {
        Self {
            number: view.number,
            job: to_text(view.job),
            node: to_text(view.node),
            state: match view.state {
                api::VmState::Waiting => VmState::Waiting,
                api::VmState::Booting => VmState::Booting,
                api::VmState::Running => VmState::Running,
                api::VmState::Unreachable => VmState::Unreachable,
                api::VmState::Failed => VmState::Failed,
                api::VmState::Ended => VmState::Ended,
            },
            comment: view.comment,
            mac: view.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")),
            address: view.address.map(to_text),
        }
    }
}
