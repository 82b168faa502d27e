//! The agent's launch state machine. It consumes events, produces effects and performs no I/O.
//!
//! The driver builds an [`AgentState`] from its journal with [`AgentState::from_journal`] and first
//! passes it an [`AgentInput::SupervisorState`]. After each batch of events it takes the [`Effects`],
//! appends their records, syncs the journal if `needs_sync` is set, and only then executes their
//! outputs. It calls [`AgentState::handle_timers`] at [`AgentState::next_wakeup`].
//!
//! A launch goes through these steps: accepted, lease (optional), stage-in (optional), start
//! intent, `Start`, `Exited`, `Finish` (optional), `Ended`, acknowledged.

mod account_cleanup;
mod agent_state;
mod interface;
mod launch;
mod monitor;
#[cfg(test)]
mod tests;

pub use agent_state::AgentState;
pub use interface::{AgentInput, AgentOutput, Effects, JournalRecord, LaunchControl, StartRequest};
pub use monitor::{
    JobMonitor, JobRuntime, KillReason, MonitorAction, MonitorConfig, MonitorInput, StopCause,
    SuspendMode, SuspendResult,
};
