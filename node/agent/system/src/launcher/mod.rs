//! Spawns every job process and every site hook.
//!
//! The child shares the caller's memory until it execs, so a launch copies nothing and blocks only
//! the calling thread. The child joins its cgroups and switches to the user before accessing any
//! user path, and stops at the first failed step. Its own timer, which exec deletes, kills it if
//! such a path hangs.

use std::ffi::{CString, OsStr, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use hansa_model::{ByteSize, DurationMs, ExitReason, ResourceUsage};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::clock;

mod child;
mod command;

pub use self::command::{Command, LAUNCH_TIMEOUT, LaunchError, Stdio};

impl Command<'_> {
    /// Spawns the child as a session leader. It is killed if the calling thread exits.
    pub fn spawn(&self) -> Result<Child, LaunchError> {
        let mut parameters = child::ExecParameters::new(self)?;
        let mut stack = Box::<[u128]>::new_uninit_slice(4096);
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::SIGCHLD;
        let mut pidfd: c_int = -1;
        // SAFETY: this thread is suspended until the child execs or dies, so `parameters` and
        // `stack` outlive the child's use of them. The child neither allocates nor locks.
        let pid = unsafe {
            let stack_top = stack.as_mut_ptr_range().end.cast();
            libc::clone(child::main, stack_top, flags, (&raw mut parameters).cast(), &raw mut pidfd)
        };
        let pid = Errno::result(pid)
            .map_err(|errno| LaunchError::from_node_error("cannot fork", errno))?;
        if pidfd < 0 {
            return Err(LaunchError::from_node_error(
                "cannot open a pidfd for the child process",
                "Linux 5.3 or later is needed",
            ));
        }
        // SAFETY: the kernel has just opened `pidfd`, and nothing else owns it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
        let child = Child { pid: Pid::from_raw(pid), pidfd };
        match parameters.get_error() {
            None => Ok(child),
            Some(error) => {
                child.wait();
                Err(error)
            }
        }
    }
}

/// A child process that must be reaped with `wait`.
#[derive(Debug)]
pub struct Child {
    pub pid: Pid,
    pidfd: OwnedFd,
}

/// The child's pidfd is readable once the process has exited.
impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Child {
    /// Waits up to `timeout` and returns whether the child exited. If not, kills its process group.
    pub fn wait_or_kill(&self, timeout: DurationMs) -> bool {
        let deadline = clock::read_monotonic() + timeout;
        loop {
            let remaining = Duration::from(deadline.duration_since(clock::read_monotonic()));
            let poll_timeout = PollTimeout::try_from(remaining).unwrap_or(PollTimeout::MAX);
            if poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], poll_timeout) == Ok(1) {
                return true;
            }
            if remaining.is_zero() {
                let _ = killpg(self.pid, Signal::SIGKILL);
                return false;
            }
        }
    }

    /// Reaps the child. Returns its exit reason and the resource usage of it and its reaped
    /// descendants.
    pub fn wait(self) -> (ExitReason, ResourceUsage) {
        let (mut status, mut rusage) = (0, MaybeUninit::<libc::rusage>::zeroed());
        // SAFETY: both pointers are to locals of the right type.
        while unsafe { libc::wait4(self.pid.as_raw(), &mut status, 0, rusage.as_mut_ptr()) } < 0 {
            if Errno::last() != Errno::EINTR {
                let cause =
                    format!("cannot get the process's exit status: {}", io::Error::last_os_error());
                return (ExitReason::Lost(cause), ResourceUsage::default());
            }
        }
        // SAFETY: `rusage` holds only integers, and was zeroed.
        let rusage = unsafe { rusage.assume_init() };
        let to_duration =
            |time: libc::timeval| DurationMs((time.tv_sec * 1000 + time.tv_usec / 1000) as u64);
        let usage = ResourceUsage {
            walltime: DurationMs::ZERO,
            cpu_time: to_duration(rusage.ru_utime) + to_duration(rusage.ru_stime),
            peak_mem: ByteSize(rusage.ru_maxrss as u64).saturating_mul(1024),
        };
        if libc::WIFSIGNALED(status) {
            (ExitReason::Signalled(libc::WTERMSIG(status) as u8), usage)
        } else {
            (ExitReason::Exited(libc::WEXITSTATUS(status) as u8), usage)
        }
    }
}

/// Formats `name=value`. Returns `None` if it contains a NUL byte.
pub fn format_variable(name: &str, value: impl AsRef<OsStr>) -> Option<CString> {
    CString::new([name.as_bytes(), b"=", value.as_ref().as_bytes()].concat()).ok()
}
