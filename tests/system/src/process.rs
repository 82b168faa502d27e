//! A daemon on a host that a test can kill, suspend and restart.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::thread;

use hansa_tests::wait_until;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Host;

/// A daemon that is killed on drop. If the test failed, the tail of its log is printed.
pub struct DaemonProcess {
    pub host: Host,
    arguments: Vec<String>,
    log_path: PathBuf,
    child: Mutex<Option<Child>>,
}

impl DaemonProcess {
    pub fn spawn(host: Host, arguments: Vec<String>, log_path: PathBuf) -> Self {
        let process = Self { host, arguments, log_path, child: Mutex::new(None) };
        process.start_process();
        process
    }

    /// Starts the daemon unless it is already running.
    pub fn start_process(&self) {
        self.with_child(|child| {
            child.get_or_insert_with(|| {
                let open_log = || File::options().create(true).append(true).open(&self.log_path);
                let mut command = self.host.build_command(&self.arguments).into_command();
                command
                    .stdin(Stdio::null())
                    .stdout(Stdio::null())
                    .stderr(open_log().expect("failed to open the log file"));
                command.spawn().expect("failed to spawn the daemon")
            });
        });
    }

    #[track_caller]
    /// Returns the value of the daemon's `--dir` argument.
    pub fn get_state_directory(&self) -> &str {
        self.arguments
            .iter()
            .skip_while(|argument| *argument != "--dir")
            .nth(1)
            .expect("the daemon must have a --dir argument")
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(&self.log_path).unwrap_or_default()
    }

    pub fn get_pid(&self) -> u32 {
        self.with_child(|child| child.as_ref().map(Child::id)).expect("the daemon must be running")
    }

    /// Asserts that the daemon has not crashed, then sends SIGKILL and reaps it.
    pub fn kill_process(&self) {
        self.assert_not_crashed();
        self.kill_and_reap();
    }

    /// Simulates a package upgrade: replaces the program file with `binary`, stops the daemon with
    /// SIGTERM and restarts it.
    pub fn upgrade_binary(&self, binary: &Path) {
        self.assert_not_crashed();
        install_binary(binary, Path::new(&self.arguments[0]));
        self.terminate_process();
        self.start_process();
    }

    /// Sends SIGTERM and waits until the daemon has exited.
    pub fn terminate_process(&self) {
        self.send_signal(Signal::SIGTERM);
        let mut child = self.with_child(Option::take).expect("the daemon must be running");
        wait_until("the daemon stops", || {
            child.try_wait().expect("failed to poll the daemon").is_some()
        });
    }

    pub fn suspend_process(&self) {
        self.send_signal(Signal::SIGSTOP);
    }

    pub fn resume_process(&self) {
        self.send_signal(Signal::SIGCONT);
    }

    /// Asserts that the daemon has not exited on its own, so that a restart by the test cannot hide
    /// a crash.
    #[track_caller]
    pub fn assert_not_crashed(&self) {
        let exit_status =
            self.with_child(|child| child.as_mut()?.try_wait().expect("failed to poll the daemon"));
        assert_eq!(exit_status, None, "{} exited unexpectedly", self.host.name);
    }

    fn send_signal(&self, signal: Signal) {
        if let Some(pid) = self.with_child(|child| child.as_ref().map(Child::id)) {
            kill(Pid::from_raw(pid.cast_signed()), signal).expect("failed to signal the daemon");
        }
    }

    fn kill_and_reap(&self) {
        if let Some(mut child) = self.with_child(Option::take) {
            _ = child.kill();
            _ = child.wait();
        }
    }

    fn with_child<T>(&self, operation: impl FnOnce(&mut Option<Child>) -> T) -> T {
        operation(&mut self.child.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }
}

/// Atomically replaces `destination` with `binary`. Running processes keep the file that they were
/// started from.
pub(crate) fn install_binary(binary: &Path, destination: &Path) {
    let temporary_path = destination.with_extension("new");
    fs::create_dir_all(destination.parent().expect("destination must have a parent"))
        .expect("failed to create the destination directory");
    fs::hard_link(binary, &temporary_path)
        .expect("failed to hard-link binary; it must be on the filesystem of /tmp, where tests/system/run puts it");
    fs::rename(temporary_path, destination).expect("failed to rename the binary to destination");
}

impl Drop for DaemonProcess {
    fn drop(&mut self) {
        self.kill_and_reap();
        if thread::panicking() {
            let text = self.read_log();
            let lines: Vec<_> = text.lines().collect();
            let tail = &lines[lines.len().saturating_sub(10)..];
            eprintln!("==> {} <==\n{}", self.log_path.display(), tail.join("\n"));
        }
    }
}
