//! Controls one server or agent process of a grid through its pid file.

use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;

use crate::command::read_text;
use crate::{TestCommand, build_hansa_command, wait_for_value, wait_until};

pub(crate) const ADDRESS_IN_USE_MESSAGE: &str = "Address already in use";

pub struct Daemon {
    pub(crate) grid_dir: PathBuf,
    pub(crate) site: String,
    /// A server name such as `server-1`, or a node name.
    pub(crate) name: String,
}

impl Daemon {
    /// Returns the daemon's state directory.
    pub fn get_state_directory(&self) -> PathBuf {
        self.build_path("")
    }

    /// Returns the path of the daemon's command socket, for use as `HANSA_SOCKET`.
    pub fn get_socket_path(&self) -> PathBuf {
        self.grid_dir.join("run").join(format!("{}.{}.sock", self.site, self.name))
    }

    pub fn read_log(&self) -> String {
        read_text(&self.build_path(".log"))
    }

    #[track_caller]
    pub fn read_pid(&self) -> u32 {
        read_text(&self.build_path(".pid"))
            .trim()
            .parse()
            .expect("the pid file must contain a process id")
    }

    /// Sends SIGKILL and waits until the process has exited.
    #[track_caller]
    pub fn kill_process(&self) {
        self.stop_with_signal(Signal::SIGKILL);
    }

    #[track_caller]
    pub fn terminate_process(&self) {
        self.stop_with_signal(Signal::SIGTERM);
    }

    #[track_caller]
    pub fn suspend_process(&self) {
        self.send_signal(Signal::SIGSTOP);
    }

    #[track_caller]
    pub fn resume_process(&self) {
        self.send_signal(Signal::SIGCONT);
    }

    /// Restarts only this process. Does not wait for the other processes of the grid to reconnect.
    #[track_caller]
    pub fn start_process(&self) {
        retry_while_port_in_use(|| {
            build_hansa_command(&["demo", "start", &self.site, &self.name, "--dir"])
                .arg(&self.grid_dir)
        });
    }

    #[track_caller]
    fn stop_with_signal(&self, signal: Signal) {
        let pid = self.read_pid();
        self.send_signal(signal);
        wait_until(&format!("{} has exited", self.name), || !is_alive(pid));
    }

    #[track_caller]
    fn send_signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.read_pid().cast_signed()), signal)
            .expect("failed to signal the daemon");
    }

    fn build_path(&self, suffix: &str) -> PathBuf {
        self.grid_dir.join(&self.site).join(format!("{}{suffix}", self.name))
    }
}

/// Runs `build_command` until it no longer fails with `ADDRESS_IN_USE_MESSAGE`. Another test's
/// short-lived grid may have bound the port while the server was down.
#[track_caller]
pub(crate) fn retry_while_port_in_use(build_command: impl Fn() -> TestCommand) {
    let try_start = || {
        Some(build_command().capture_output())
            .filter(|output| !output.stderr.contains(ADDRESS_IN_USE_MESSAGE))
    };
    wait_for_value("the port is free again", try_start).expect_success();
}

/// Returns whether any thread of process `pid` is still running. Zombie threads do not count.
pub fn is_alive(pid: u32) -> bool {
    let Ok(threads) = Process::new(pid.cast_signed()).and_then(|process| process.tasks()) else {
        return false;
    };
    threads.flatten().any(|thread| thread.stat().is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X')))
}

pub fn get_parent_pid(pid: u32) -> u32 {
    let stat = Process::new(pid.cast_signed()).and_then(|process| process.stat());
    stat.expect("the process exists").ppid.cast_unsigned()
}
