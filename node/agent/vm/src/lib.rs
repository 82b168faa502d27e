//! QEMU virtual machines: their disks, consoles and networks, and the stream multiplexer to a
//! guest.
//!
//! A VM's disk, saved memory, sockets and network devices are unnamed and held only by open
//! descriptors, so the kernel releases them however the owning process exits.
//!
//! QEMU is started through a [`ProcessLauncher`], which sets its account and cgroup. Output from
//! QEMU or a guest is untrusted: it may be oversized, late or false.

mod command_line;
mod console;
mod kvm;
mod multiplexer;
mod network;
mod process;
mod qmp;
mod virtual_machine;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use hansa_model::frame::FrameError;

pub use crate::command_line::{AGENT_PORT, NetworkInterface, VmSpec};
pub use crate::console::Console;
pub use crate::kvm::{KVM_DEVICE, probe_kvm};
pub use crate::multiplexer::{MultiplexedStream, Multiplexer};
pub use crate::network::{
    Tap, VxlanSegment, find_interface_address, has_interface, run_ip_commands,
};
pub use crate::process::{Process, ProcessLauncher};
pub use crate::virtual_machine::VirtualMachine;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: {1}")]
    Io(String, io::Error),
    /// The program's name and its error output.
    #[error("{0} failed: {1}")]
    Program(String, String),
    #[error("QEMU refused {0}: {1}")]
    Rejected(&'static str, String),
    #[error("its agent cannot be understood: {0}")]
    Agent(FrameError),
    #[error("QEMU is not running")]
    NotRunning,
}

impl Error {
    fn wrap_io<E: Into<io::Error>>(operation: impl fmt::Display) -> impl FnOnce(E) -> Self {
        move |error| Self::Io(operation.to_string(), error.into())
    }
}

/// Ignores poisoning, because every mutex in this crate guards state that is consistent after each
/// statement.
fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
