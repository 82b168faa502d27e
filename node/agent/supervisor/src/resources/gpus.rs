//! Allocates a node's GPU devices to launches. The scheduler tracks only their count.

use std::collections::BTreeMap;
use std::sync::Mutex;

use hansa_agent_system::hardware::GpuDevice;
use hansa_agent_system::launcher::LaunchError;
use hansa_agent_system::lock::LockExt;
use hansa_model::LaunchId;

/// Maps each allocated GPU's id to its launch.
#[derive(Default)]
pub struct GpuAllocator(Mutex<BTreeMap<String, LaunchId>>);

impl GpuAllocator {
    pub fn allocate_gpus(
        &self,
        launch: LaunchId,
        available: &[GpuDevice],
        count: usize,
    ) -> Result<Vec<GpuDevice>, LaunchError> {
        let mut allocations = self.0.lock_ignoring_poison();
        let free = available.iter().filter(|device| !allocations.contains_key(&device.id));
        let devices: Vec<_> = free.take(count).cloned().collect();
        if devices.len() < count {
            let reason = format!("only {} are free", devices.len());
            return Err(LaunchError::from_node_error(
                format_args!("cannot allocate {count} GPUs"),
                reason,
            ));
        }
        allocations.extend(devices.iter().map(|device| (device.id.clone(), launch)));
        Ok(devices)
    }

    pub fn release_gpus(&self, launch: LaunchId) {
        self.0.lock_ignoring_poison().retain(|_, owner| *owner != launch);
    }
}
