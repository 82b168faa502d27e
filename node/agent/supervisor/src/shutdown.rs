//! Distinguishes a job killed by the node's shutdown from one that failed on its own.
//!
//! A shutdown sends SIGTERM to every process, so it is detected by the supervisor also receiving
//! SIGTERM.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use hansa_agent_system::lock::LockExt;
use hansa_model::ExitReason;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// How long systemd lets processes run after SIGTERM, by default.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(90);
/// The maximum delay between the signal that kills a job and the supervisor's SIGTERM.
const MAX_SIGNAL_DELAY: Duration = Duration::from_millis(500);
const INIT_PID: u32 = 1;

#[derive(Clone, Copy)]
struct SigtermEvent {
    received_at: Instant,
    /// Whether `INIT_PID` sent the SIGTERM. If false, an operator may have signalled only the
    /// `hansa` processes and no job.
    is_from_init: bool,
}

#[derive(Default)]
pub struct ShutdownMonitor {
    last_sigterm: Mutex<Option<SigtermEvent>>,
    signalled: Condvar,
}

impl ShutdownMonitor {
    /// Starts the thread that records each SIGTERM. SIGTERM must be blocked in every thread.
    pub fn start_monitor() -> io::Result<Arc<Self>> {
        let signals = SignalFd::with_flags(&SigSet::from(Signal::SIGTERM), SfdFlags::SFD_CLOEXEC)?;
        let monitor = Arc::new(Self::default());
        let shared = monitor.clone();
        thread::Builder::new().spawn(move || {
            for signal in signals {
                let is_from_init = signal.ssi_pid == INIT_PID;
                *shared.last_sigterm.lock_ignoring_poison() =
                    Some(SigtermEvent { received_at: Instant::now(), is_from_init });
                shared.signalled.notify_all();
            }
        })?;
        Ok(monitor)
    }

    /// Whether a shutdown caused `exit_reason`. Call only for exits that the supervisor did not
    /// cause.
    pub fn has_caused_exit(&self, exit_reason: &ExitReason) -> bool {
        let signal = match *exit_reason {
            ExitReason::Signalled(signal) => signal,
            // A shell reports a fatal signal as 128 plus its number.
            ExitReason::Exited(code) => code.saturating_sub(128),
            _ => return false,
        };
        let was_killed = [libc::SIGTERM, libc::SIGKILL, libc::SIGHUP].contains(&signal.into());
        let is_shutdown_signal = |last: &Option<SigtermEvent>| {
            last.is_some_and(|last| {
                last.received_at.elapsed() < SHUTDOWN_TIMEOUT && (was_killed || last.is_from_init)
            })
        };
        let timeout = if was_killed { MAX_SIGNAL_DELAY } else { Duration::ZERO };
        let wait_result = self.signalled.wait_timeout_while(
            self.last_sigterm.lock_ignoring_poison(),
            timeout,
            |last| !is_shutdown_signal(last),
        );
        is_shutdown_signal(&wait_result.unwrap_or_else(PoisonError::into_inner).0)
    }
}
