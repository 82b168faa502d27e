//! Runs a site's Luau scripts: the job verifier, and the schedulers that order jobs and select
//! nodes.
//!
//! A script can access only its arguments, and runs with step and memory limits.

#[cfg(panic = "abort")]
compile_error!("Luau's errors unwind through Rust frames, so any script could abort the server");

mod job;
mod sandbox;
mod scheduler;
mod verify;
mod windows;

pub use job::Submitter;
pub use sandbox::{SandboxLimits, ScriptError};
pub use scheduler::ScriptScheduler;
pub use verify::{FieldChange, VerifyResult, VerifyScript};
