//! Decides which pending jobs start, on which nodes, and when the remaining jobs will start.
//!
//! The caller reports changes of nodes, pending jobs and running jobs to a [`Scheduler`], and runs
//! a cycle, which returns a [`CycleResult`], whenever [`Scheduler::needs_cycle`] is true. The
//! caller can rebuild all scheduler state; the only persistent state is [`DecayedUsage`].
//!
//! A request is compiled once into a `CompiledRequest`. `matcher` places it on nodes, for
//! admission, planning and pending reasons alike. `planner` runs the matcher over time windows of
//! each node's `profile`. `priority` orders the jobs, and `cycle` combines the two. The preemption
//! modules select victims and resume suspended jobs.

mod allocation;
mod blocked_amounts;
mod capacity;
mod cycle;
mod dedicated;
mod empty_nodes;
mod explain;
mod fairshare;
mod lending;
mod limits;
mod matcher;
mod min_cost_set;
mod node;
mod node_table;
mod pending;
mod planned_starts;
mod planner;
mod plugin;
mod preemption_state;
mod priority;
mod profile;
mod reason;
mod request;
mod reservations;
mod retained_reservations;
mod runtime_estimator;
mod scheduler;
mod selector;
mod start;
mod start_bounds;
mod usage;
mod victim_selection;

pub use allocation::AllocationId;
pub use capacity::QueueCapacity;
pub use cycle::CycleResult;
pub use lending::LendingLimits;
pub use node::NodeInfo;
pub use pending::MappedClass;
pub use planned_starts::PlannedStart;
pub use plugin::{PluginError, PluginJob, PluginNode, SchedulerPlugin};
pub use preemption_state::PreemptionState;
pub use reason::{PendingReason, PendingStatus};
pub use scheduler::Scheduler;
pub use start::StartDecision;
pub use usage::{DecayedUsage, UsageCharge};
