//! One VM, from boot to termination, across any number of QEMU processes.
//!
//! Both ends of its console and agent sockets are held here, so data in transit to or from the
//! guest stays buffered while no QEMU is running.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hansa_model::frame::{self, FrameError, HANDSHAKE_HEADER};
use hansa_model::{ByteSize, ExitReason};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::json;

use crate::command_line::QemuCommandLine;
use crate::process::{RunningProcess, is_readable};
use crate::qmp::{QEMU_TIMEOUT, QmpClient, format_excerpt};
use crate::{Console, Error, Multiplexer, NetworkInterface, ProcessLauncher, VmSpec};

/// A QEMU virtual machine. Dropping the `VirtualMachine` kills QEMU.
pub struct VirtualMachine {
    state: QemuState,
    launcher: Box<dyn ProcessLauncher>,
    command_line: QemuCommandLine,
    interface: Option<NetworkInterface>,
    console: Arc<Console>,
    agent_port: UnixStream,
    dir: PathBuf,
    ram: ByteSize,
}

enum QemuState {
    Running(RunningProcess, QmpClient),
    Saved(File),
    Ended,
}

impl VirtualMachine {
    /// Starts the VM described by `spec`, and returns as soon as QEMU is running the guest.
    pub fn start_vm(spec: VmSpec, launcher: Box<dyn ProcessLauncher>) -> Result<Self, Error> {
        let mut command_line = QemuCommandLine::from_spec(&spec, &*launcher)?;
        let (console, serial) =
            Console::open().map_err(Error::wrap_io("cannot create a console"))?;
        let (agent_port, agent) = create_socket_pair()?;
        command_line.add_socket("console", serial);
        command_line.add_socket("agent", agent.into());
        let (dir, ram) = (spec.dir.into(), spec.config.compute_guest_mem(spec.mem));
        let mut vm = Self {
            state: QemuState::Ended,
            launcher,
            command_line,
            interface: spec.interface,
            console,
            agent_port,
            dir,
            ram,
        };
        vm.run_qemu(None)?;
        Ok(vm)
    }

    fn run_qemu(&mut self, saved_memory: Option<File>) -> Result<(), Error> {
        let ((monitor, qemu_monitor), (mut migration_socket, qemu_migration_socket)) =
            (create_socket_pair()?, create_socket_pair()?);
        let mut extra_options = QemuCommandLine::default();
        extra_options.add_socket("monitor", qemu_monitor.into());
        if saved_memory.is_some() {
            extra_options.add_arguments(&[
                "-S",
                "-incoming",
                &format!("fd:{}", qemu_migration_socket.as_raw_fd()),
            ]);
            extra_options.inherited_fds.push(qemu_migration_socket.into());
        }
        let inherited_fds = self
            .command_line
            .inherited_fds
            .iter()
            .chain(&extra_options.inherited_fds)
            .map(AsFd::as_fd);
        let inherited_fds: Vec<_> = inherited_fds
            .chain(self.interface.iter().map(|interface| interface.tap.as_fd()))
            .collect();
        let arguments = [&self.command_line.arguments[..], &extra_options.arguments].concat();
        let qemu = RunningProcess::spawn(&*self.launcher, &arguments, &inherited_fds)?;
        drop(extra_options);

        let connect_monitor = || {
            let Some(mut saved_memory) = saved_memory else { return QmpClient::connect(monitor) };
            let result = migration_socket
                .set_write_timeout(Some(QEMU_TIMEOUT))
                .and_then(|()| io::copy(&mut saved_memory, &mut migration_socket));
            result.map_err(Error::wrap_io("cannot load the VM's memory"))?;
            let (mut qmp, deadline) = (QmpClient::connect(monitor)?, Instant::now() + QEMU_TIMEOUT);
            while qmp.run_command("query-status")?["status"] == "inmigrate"
                && Instant::now() < deadline
            {
                thread::sleep(Duration::from_millis(5));
            }
            Ok(qmp)
        };
        match connect_monitor() {
            Ok(qmp) => self.state = QemuState::Running(qemu, qmp),
            Err(_) if qemu.wait_for_exit(Duration::from_secs(1)) => {
                return Err(Error::Program(
                    "QEMU".into(),
                    format!("the process {}", qemu.kill_and_wait().1),
                ));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn console(&self) -> Arc<Console> {
        self.console.clone()
    }

    /// Returns a descriptor that is readable once QEMU has exited, or `None` if QEMU is not
    /// running.
    pub fn get_exit_fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.state {
            QemuState::Running(qemu, _) => qemu.get_exit_fd(),
            QemuState::Saved(_) | QemuState::Ended => None,
        }
    }

    /// Whether the guest can never run again.
    pub fn has_ended(&self) -> bool {
        match &self.state {
            QemuState::Running(qemu, _) => qemu.wait_for_exit(Duration::ZERO),
            QemuState::Saved(_) => false,
            QemuState::Ended => true,
        }
    }

    /// Waits up to `timeout` for the guest agent's handshake, which it sends only once.
    pub fn connect_to_agent(&self, timeout: Duration) -> Result<Option<Multiplexer>, Error> {
        if !is_readable(self.agent_port.as_fd(), timeout) {
            return Ok(None);
        }
        let perform_handshake = || {
            let (mut reader, mut handshake) = (self.agent_port.try_clone()?, HANDSHAKE_HEADER);
            reader.set_read_timeout(Some(Duration::from_secs(5)))?;
            reader.read_exact(&mut handshake)?;
            frame::parse_handshake(handshake)?;
            reader.set_read_timeout(None)?;
            let multiplexer = Multiplexer::new(self.agent_port.try_clone()?);
            let receiver = multiplexer.clone();
            thread::Builder::new()
                .spawn(move || receiver.run_receive_loop(reader, |(): ()| None))?;
            Ok::<_, FrameError>(multiplexer)
        };
        perform_handshake().map(Some).map_err(Error::Agent)
    }

    fn get_qmp(&mut self) -> Result<&mut QmpClient, Error> {
        match &mut self.state {
            QemuState::Running(_, qmp) => Ok(qmp),
            QemuState::Saved(_) | QemuState::Ended => Err(Error::NotRunning),
        }
    }

    /// Pauses the guest's CPUs, which also stops its clock.
    pub fn pause_guest(&mut self) -> Result<(), Error> {
        self.get_qmp()?.run_command("stop").map(drop)
    }

    /// Resumes a paused or restored guest.
    pub fn resume_guest(&mut self) -> Result<(), Error> {
        self.get_qmp()?.run_command("cont").map(drop)
    }

    pub fn request_shutdown(&mut self) -> Result<(), Error> {
        self.get_qmp()?.run_command("system_powerdown").map(drop)
    }

    /// Pauses the guest, writes its memory to disk and kills QEMU. On failure the guest stays
    /// paused.
    pub fn save_state(&mut self) -> Result<(), Error> {
        self.pause_guest()?;
        let to_error = |dir: &PathBuf| {
            Error::wrap_io(format!("cannot save the VM's memory in {}", dir.display()))
        };
        let mut file = tempfile::tempfile_in(&self.dir).map_err(to_error(&self.dir))?;
        let (max_bytes, (migration_socket, peer_socket)) =
            (self.ram.saturating_mul(2).0, create_socket_pair()?);
        let qmp = self.get_qmp()?;
        qmp.run_command_with_arguments(
            "migrate-set-parameters",
            json!({ "max-bandwidth": 1u64 << 40 }),
        )?;
        qmp.send_descriptor("state", peer_socket.as_fd())?;
        drop(peer_socket);
        qmp.run_command_with_arguments("migrate", json!({ "uri": "fd:state" }))?;
        // The calling process writes the memory file, so that the file's pages are not charged to
        // QEMU's cgroup, which is at its memory limit.
        let write = || {
            migration_socket.set_read_timeout(Some(QEMU_TIMEOUT))?;
            io::copy(&mut migration_socket.take(max_bytes), &mut file)?;
            file.sync_data()?;
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
            file.rewind()
        };
        let written = write();
        let progress = qmp.run_command("query-migrate")?;
        if written.is_err() || progress["status"] != "completed" {
            qmp.run_command("migrate_cancel")?;
            written.map_err(to_error(&self.dir))?;
            return Err(Error::Rejected("to save the VM", format_excerpt(&progress["error-desc"])));
        }
        self.state = QemuState::Saved(file);
        Ok(())
    }

    /// Starts QEMU from the saved memory, with the guest still paused.
    pub fn restore_state(&mut self) -> Result<(), Error> {
        match std::mem::replace(&mut self.state, QemuState::Ended) {
            QemuState::Saved(file) => self.run_qemu(Some(file)),
            other => {
                self.state = other;
                Ok(())
            }
        }
    }

    /// Terminates the VM. Returns QEMU's exit reason if it exited on its own, and the last output
    /// of QEMU and the console.
    pub fn terminate_vm(&mut self) -> (Option<ExitReason>, String) {
        let (has_ended, mut messages) = (self.has_ended(), Vec::new());
        let exit_reason = match std::mem::replace(&mut self.state, QemuState::Ended) {
            QemuState::Running(qemu, _) => {
                let exit_reason = qemu.kill_and_wait();
                has_ended.then_some(exit_reason)
            }
            QemuState::Saved(_) | QemuState::Ended => None,
        };
        self.command_line = QemuCommandLine::default();
        let _ = self.agent_port.shutdown(Shutdown::Both);
        let failure =
            exit_reason.as_ref().filter(|(exit_reason, _)| *exit_reason != ExitReason::Exited(0));
        messages.extend(failure.map(|(_, description)| format!("QEMU {description}")));
        messages.push(match self.console.get_last_lines() {
            Some(lines) => format!("last console output: {lines}"),
            None => "the console is empty".into(),
        });
        (exit_reason.map(|(exit_reason, _)| exit_reason), messages.join("; "))
    }
}

fn create_socket_pair() -> Result<(UnixStream, UnixStream), Error> {
    UnixStream::pair().map_err(Error::wrap_io("cannot create a socket pair"))
}
