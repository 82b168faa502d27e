//! The plugin interface through which a site's script overrides job order and node selection.
//! Capacity, limits and deadlines are enforced regardless of the plugin's results.

use hansa_model::{
    ByteSize, DurationMs, EquivalenceClass, NodeName, Resources, TimestampMs, UserName,
};

/// The error of a [`SchedulerPlugin`] implementation. The scheduler only displays it.
pub type PluginError = Box<dyn std::error::Error + Send + Sync>;

/// A scheduling plugin. An error from any method raises an alert, and the built-in order is used
/// for that cycle.
pub trait SchedulerPlugin: Send {
    /// Starts a scheduling cycle at `now`. If the result is `false`, the plugin is not called again
    /// in that cycle.
    fn begin_cycle(&mut self, now: TimestampMs) -> Result<bool, PluginError>;

    /// Returns the priority of `job`; higher runs first. `None` selects the built-in priority,
    /// which has the same scale.
    fn compute_priority(&mut self, job: &PluginJob) -> Result<Option<f64>, PluginError>;

    /// Whether to call [`SchedulerPlugin::rank_nodes`] for `job`, since building the node list is
    /// expensive.
    fn can_rank_nodes(&self, job: &PluginJob) -> bool;

    /// Returns indexes into `nodes` in order of preference; omitted nodes rank last. `nodes` lists,
    /// in the built-in order, the nodes that can currently fit a chunk.
    fn rank_nodes(
        &mut self,
        job: &PluginJob,
        nodes: &[PluginNode],
    ) -> Result<Vec<usize>, PluginError>;

    /// Returns the next time at which the plugin's results may change without any event.
    fn get_next_change_time(&self, now: TimestampMs) -> Option<TimestampMs>;

    /// Returns messages for errors that the plugin has recovered from.
    fn get_alerts(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The plugin's view of the oldest pending job of one equivalence class.
#[derive(Clone, Copy, Debug)]
pub struct PluginJob<'a> {
    pub class: &'a EquivalenceClass,
    /// The local account that the job would run as.
    pub account: &'a UserName,
    pub is_remote: bool,
    pub wait_time: DurationMs,
    /// Number of pending jobs in this class.
    pub pending_count: u64,
    /// Priority according to the site's formula.
    pub priority: f64,
    /// Runtime estimated from the owner's similar jobs.
    pub expected_runtime: DurationMs,
    /// Number of jobs that the owner is running at this site.
    pub running_jobs: u64,
    pub running_cpus: u64,
    /// The owner's past and present usage, decayed, in CPU-hours.
    pub usage_hours: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct PluginNode<'a> {
    pub name: &'a NodeName,
    pub ncpus: u64,
    pub free_cpus: u64,
    pub mem: ByteSize,
    pub free_mem: ByteSize,
    /// Load average multiplied by 100.
    pub load: u32,
    /// Resources from the agent, the policy and the collectors.
    pub resources: &'a Resources,
}
