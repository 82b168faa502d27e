//! Converts SIGINT and SIGTERM into errors, so that destructors stop the schedulers before exit.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn install_handlers() {
    extern "C" fn handle_signal(_: i32) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for stop_signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        _ = unsafe { signal(stop_signal, SigHandler::Handler(handle_signal)) };
    }
}

pub fn check_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
