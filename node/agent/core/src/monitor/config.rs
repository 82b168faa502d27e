//! The limits and capabilities with which a launch is monitored, for each runtime.

use hansa_api::Launch;
use hansa_model::DurationMs;
use hansa_model::policy::{ExecutionConfig, OccupancyPhase};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuspendMode {
    /// Suspend requests are neither applied nor acknowledged.
    Unsupported,
    /// The processes are stopped and stay in memory.
    InMemory,
    /// The job's memory is written to disk and released, so it must be restored before it resumes.
    ToDisk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MonitorConfig {
    pub walltime: DurationMs,
    /// Set if another monitor enforces `walltime`. This monitor then kills the job `walltime_margin`
    /// later, and no grace period extends past that time.
    pub walltime_margin: Option<DurationMs>,
    /// The time between [`crate::JobRuntime::terminate_job`] and the kill.
    pub grace_period: DurationMs,
    pub suspend_mode: SuspendMode,
    /// If false, checkpoint requests are neither applied nor acknowledged.
    pub handles_checkpoints: bool,
    /// Whether this node runs the job's script.
    pub is_first_node: bool,
}

impl MonitorConfig {
    /// Builds the configuration for processes on the host. A job's non-primary nodes are not
    /// notified when its script starts, so they only enforce the end of the allocation.
    pub fn for_host(launch: &Launch, execution: &ExecutionConfig) -> Self {
        let class = &launch.assignment.class;
        let phases = OccupancyPhase::StageIn..OccupancyPhase::Epilogue;
        let margin = execution.get_max_overhead(&class.request, class.has_stage_in, phases);
        Self {
            walltime: launch.assignment.spec.request.walltime,
            walltime_margin: if launch.is_first_node { None } else { Some(margin) },
            grace_period: execution.kill_grace,
            suspend_mode: SuspendMode::InMemory,
            handles_checkpoints: true,
            is_first_node: launch.is_first_node,
        }
    }

    /// Builds the configuration for a job in a VM, whose untrusted guest enforces the walltime
    /// first.
    pub fn for_vm_job(
        launch: &Launch,
        execution: &ExecutionConfig,
        suspend_mode: SuspendMode,
    ) -> Self {
        let class = &launch.assignment.class;
        let phases = OccupancyPhase::Termination..OccupancyPhase::Epilogue;
        let grace_period = execution.get_max_overhead(&class.request, class.has_stage_in, phases);
        Self {
            walltime: launch.assignment.spec.request.walltime,
            walltime_margin: Some(grace_period),
            grace_period,
            suspend_mode,
            handles_checkpoints: false,
            is_first_node: launch.is_first_node,
        }
    }

    /// Builds the configuration for a cluster member VM. If `has_agent`, the grace period includes
    /// `copy_time` for its jobs' stage-out.
    pub fn for_cluster_vm(launch: &Launch, execution: &ExecutionConfig, has_agent: bool) -> Self {
        let copy_time = if has_agent { execution.vm.copy_time } else { DurationMs::ZERO };
        Self {
            walltime: launch.assignment.spec.request.walltime,
            walltime_margin: None,
            grace_period: execution.kill_grace + copy_time,
            suspend_mode: SuspendMode::Unsupported,
            handles_checkpoints: false,
            is_first_node: launch.is_first_node,
        }
    }
}
