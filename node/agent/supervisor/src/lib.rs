//! The supervisor: one process that starts and monitors all of a node's jobs, and outlives the
//! agent.
//!
//! Each job has its own thread, so a blocked job does not block others. Exit results are retained
//! until the agent acknowledges them, and are written to disk while no agent is connected. The
//! supervisor exits when it has no job and no agent. If it is killed, its jobs die with it and the
//! next supervisor cleans up.

mod checkpoint;
mod context;
mod environment;
pub mod guest_protocol;
mod job;
mod job_resources;
mod job_table;
mod lifecycle;
pub mod protocol;
mod provisioning;
mod resources;
mod runtime;
mod server;
mod shutdown;
mod thread_pool;

pub use server::{SupervisorError, clean_up_without_supervisor, run_supervisor};
