//! How long a job may occupy its nodes in addition to its walltime.
//!
//! The scheduler, the executor, the agent and the job monitor all use this formula, each over the
//! phases that the job has yet to complete. Maintenance deadlines depend on their agreement.

use std::ops::RangeBounds;

use super::ExecutionConfig;
use crate::{DurationMs, ResourceRequest};

/// The phases around a job's walltime, in order. Each has a timeout in the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OccupancyPhase {
    /// Prologue and credentials hook on the job's other nodes, which are set up first.
    OtherNodeSetup,
    StageIn,
    FirstNodeSetup,
    /// Booting a VM and copying the inputs into it. The walltime starts after this phase.
    VmStartup,
    /// The interval from SIGTERM to SIGKILL.
    Termination,
    /// Copying the job's output files from the VM to the host.
    VmTeardown,
    Epilogue,
}

impl ExecutionConfig {
    /// Returns the maximum total duration of `phases` for a job with `request`.
    pub fn get_max_overhead(
        &self,
        request: &ResourceRequest,
        has_stage_in: bool,
        phases: impl RangeBounds<OccupancyPhase>,
    ) -> DurationMs {
        let is_vm = request.get_vm_mode().is_some();
        let timeouts = [
            (OccupancyPhase::OtherNodeSetup, true, self.get_setup_timeout()),
            (OccupancyPhase::StageIn, has_stage_in, self.stage_in_timeout),
            (OccupancyPhase::FirstNodeSetup, true, self.get_setup_timeout()),
            (OccupancyPhase::VmStartup, is_vm, self.vm.boot_time),
            (OccupancyPhase::VmStartup, is_vm && has_stage_in, self.vm.copy_time),
            (OccupancyPhase::Termination, true, self.kill_grace),
            (OccupancyPhase::VmTeardown, is_vm, self.vm.copy_time),
            (OccupancyPhase::Epilogue, true, self.get_epilogue_timeout()),
        ];
        let mut overhead = DurationMs::ZERO;
        for (phase, applies, timeout) in timeouts {
            if applies && phases.contains(&phase) {
                overhead = overhead + timeout;
            }
        }
        overhead
    }
}

#[cfg(test)]
mod tests {
    use super::OccupancyPhase::{Epilogue, FirstNodeSetup, StageIn, Termination};
    use super::*;
    use crate::Chunk;

    #[test]
    fn overhead_sums_timeouts_of_applicable_phases() {
        let config: ExecutionConfig = toml::from_str(
            "prologue = { command = ['/p'], timeout = 1 }
            stage_in_timeout = 10
            kill_grace = 100
            epilogue = { command = ['/e'], timeout = 1000 }
            vm = { boot_time = 20, copy_time = 200 }",
        )
        .unwrap();
        let host = ResourceRequest::default();
        let resources = [("image".into(), "small".into())].into();
        let vm = ResourceRequest {
            chunks: vec![Chunk { resources, ..Chunk::default() }],
            ..host.clone()
        };
        let overheads = [
            config.get_max_overhead(&host, false, ..),
            config.get_max_overhead(&host, true, ..),
            config.get_max_overhead(&host, true, StageIn..Epilogue),
            config.get_max_overhead(&vm, true, FirstNodeSetup..),
            config.get_max_overhead(&vm, true, Termination..Epilogue),
        ];
        assert_eq!(overheads.map(DurationMs::as_secs), [1102, 1112, 111, 1521, 300]);
    }
}
