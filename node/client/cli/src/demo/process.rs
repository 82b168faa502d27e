//! Starts and stops a demo's daemons, which outlive the command that starts them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use hansa_model::frame::HANDSHAKE_HEADER;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};

use super::grid::{DemoDaemon, write_atomically};

/// Timeout for a daemon's handshake header. An agent without a leader takes up to three seconds to
/// respond.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

impl DemoDaemon {
    pub fn spawn_process(&self, mut command: Command) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.get_file_path("log"))?;
        command.current_dir("/").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // SAFETY: `setsid` is async-signal-safe. It detaches the daemon from the terminal's
        // signals.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        let pid = command.spawn().with_context(|| format!("cannot start {self}"))?.id();
        write_atomically(
            &self.get_file_path("identity"),
            &read_process_identity(pid).unwrap_or_default(),
        )?;
        write_atomically(&self.get_file_path("pid"), &format!("{pid}\n"))
    }

    /// Returns the daemon's pid, or `None` if it has exited, even if the pid has been reused.
    pub fn get_running_pid(&self) -> Option<Pid> {
        let recorded_identity = fs::read_to_string(self.get_file_path("identity")).ok()?;
        let pid: u32 = recorded_identity.split(' ').next()?.parse().ok()?;
        (read_process_identity(pid)? == recorded_identity).then(|| Pid::from_raw(pid.cast_signed()))
    }

    /// Sends SIGKILL to the daemon: daemons are crash-safe, and a stopped process would not handle
    /// SIGTERM.
    pub fn kill_process(&self) -> Result<()> {
        match self.get_running_pid().map(|pid| kill(pid, Signal::SIGKILL)) {
            None | Some(Ok(()) | Err(Errno::ESRCH)) => Ok(()),
            Some(Err(error)) => Err(error).with_context(|| format!("cannot kill {self}")),
        }
    }

    /// Whether the daemon returns the handshake header. A killed daemon may briefly keep its pid
    /// and socket, but does not respond.
    pub fn is_responsive(&self) -> bool {
        let result = UnixStream::connect(&self.socket).and_then(|mut stream| {
            stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
            stream.write_all(&HANDSHAKE_HEADER)?;
            stream.read_exact(&mut [0; HANDSHAKE_HEADER.len()])
        });
        result.is_ok()
    }

    pub fn read_log_tail(&self) -> String {
        let log = fs::read_to_string(self.get_file_path("log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(5)..].join("\n")
    }
}

impl std::fmt::Display for DemoDaemon {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.name, self.site)
    }
}

/// Returns the pid, start time and boot id of a live process, which together identify it uniquely.
fn read_process_identity(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let (state, thread_count, start_time) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
    // The main thread can be a zombie while other threads still hold the port and the locks.
    let has_exited = matches!(state, "Z" | "X") && matches!(thread_count, "0" | "1");
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    (!has_exited).then(|| format!("{pid} {start_time} {boot_id}"))
}
