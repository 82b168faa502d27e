//! QEMU and its tools as processes, spawned by the user of this crate.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use hansa_model::ExitReason;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{Console, Error};

pub trait ProcessLauncher: Send {
    /// Spawns a process that inherits each of `inherited_fds` with the same descriptor number.
    fn spawn_process(
        &self,
        arguments: &[OsString],
        inherited_fds: &[BorrowedFd],
        stderr: BorrowedFd,
    ) -> io::Result<Box<dyn Process>>;
}

/// A child process whose descriptor is readable once it has exited.
pub trait Process: AsFd + Send {
    /// Kills the process if it is still running, and reaps it.
    fn kill_and_wait(self: Box<Self>) -> ExitReason;
}

/// A process and its captured stderr. The process is killed on drop.
pub(crate) struct RunningProcess {
    process: Option<Box<dyn Process>>,
    stderr: Arc<Console>,
}

impl RunningProcess {
    pub fn spawn(
        launcher: &dyn ProcessLauncher,
        arguments: &[OsString],
        inherited_fds: &[BorrowedFd],
    ) -> Result<Self, Error> {
        let to_error = || Error::wrap_io(format!("cannot start {}", arguments[0].display()));
        let (stderr, peer_socket) = Console::open().map_err(to_error())?;
        let process = launcher
            .spawn_process(arguments, inherited_fds, peer_socket.as_fd())
            .map_err(to_error())?;
        Ok(Self { process: Some(process), stderr })
    }

    pub fn get_exit_fd(&self) -> Option<BorrowedFd<'_>> {
        self.process.as_ref().map(|process| process.as_fd())
    }

    pub fn wait_for_exit(&self, timeout: Duration) -> bool {
        self.get_exit_fd().is_none_or(|exit_fd| is_readable(exit_fd, timeout))
    }

    /// Kills and reaps the process. Returns its exit reason and a description that includes its
    /// last stderr lines.
    pub fn kill_and_wait(mut self) -> (ExitReason, String) {
        let exit_reason = self.process.take().map_or(ExitReason::Exited(0), Process::kill_and_wait);
        let stderr_suffix = self.stderr.get_last_lines().map(|lines| format!(", stderr: {lines}"));
        let description = format!("{exit_reason}{}", stderr_suffix.unwrap_or_default());
        (exit_reason, description)
    }
}

impl Drop for RunningProcess {
    fn drop(&mut self) {
        self.process.take().map(Process::kill_and_wait);
    }
}

pub(crate) fn is_readable(source: BorrowedFd, timeout: Duration) -> bool {
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(source, PollFlags::POLLIN)], timeout) == Ok(1)
}

/// Returns the path by which a child opens an inherited descriptor.
pub(crate) fn get_fd_path(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
