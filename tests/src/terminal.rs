//! Runs a command on a pseudoterminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use nix::pty::{Winsize, openpty};

use crate::{TestCommand, wait_for_value, wait_until};

/// A command in its own session, attached to a pseudoterminal that the test reads and writes.
pub struct PseudoterminalSession {
    child: Child,
    pub master: File,
    pub device_path: String,
    output_buffer: Arc<Mutex<String>>,
}

impl PseudoterminalSession {
    pub fn open(command: TestCommand) -> Self {
        let size = Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).expect("failed to open a pseudoterminal");
        let device_path = nix::unistd::ttyname(&pty.slave)
            .expect("failed to get the terminal's device path")
            .display()
            .to_string();
        let clone_slave = || pty.slave.try_clone().expect("failed to duplicate the pty slave");
        let mut command = command.env("TERM", "vt100").into_command();
        command.stdin(clone_slave()).stdout(clone_slave()).stderr(clone_slave());
        // SAFETY: `setsid` and `ioctl` are safe to call between fork and exec.
        unsafe {
            command.pre_exec(|| {
                nix::unistd::setsid()?;
                nix::libc::ioctl(0, nix::libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let child = command.spawn().expect("failed to spawn the command");
        let (master, output_buffer) = (File::from(pty.master), Arc::<Mutex<String>>::default());
        let (mut reader, shared_buffer) = (
            master.try_clone().expect("failed to duplicate the pty master"),
            output_buffer.clone(),
        );
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut bytes) {
                shared_buffer
                    .lock()
                    .expect("output buffer mutex is poisoned")
                    .push_str(&String::from_utf8_lossy(&bytes[..length]));
            }
        });
        Self { child, master, device_path, output_buffer }
    }

    pub fn send_keys(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).expect("failed to write to the pty master");
    }

    #[track_caller]
    pub fn wait_for_text(&self, expected_text: &str) {
        wait_until(&format!("the terminal output contains {expected_text:?}"), || {
            self.output_buffer
                .lock()
                .expect("output buffer mutex is poisoned")
                .contains(expected_text)
        });
    }

    pub fn wait_for_exit_code(&mut self) -> Option<i32> {
        wait_for_value("the command exits", || {
            self.child.try_wait().expect("failed to poll the child process")
        })
        .code()
    }
}

impl Drop for PseudoterminalSession {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("terminal output: {:?}", self.output_buffer);
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
