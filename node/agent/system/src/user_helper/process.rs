//! A user helper process with blocking I/O, for threads. The event loop uses `AsyncHelperProcess`.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use hansa_model::frame::{self, FrameError};

use super::message::{HelperMessage, TransferError};
use super::request::HelperTask;
use crate::account::Account;
use crate::reexec::{USER_HELPER_ROLE, build_helper_command};

/// A user helper process. It is killed on drop.
pub struct HelperProcess {
    process: Child,
    pub socket: UnixStream,
    pub messages: UnixStream,
}

impl HelperProcess {
    pub fn spawn(account: &Account, task: &HelperTask) -> Result<Self, FrameError> {
        let ((socket, input), (messages, output)) = (UnixStream::pair()?, UnixStream::pair()?);
        let mut command = build_helper_command(USER_HELPER_ROLE);
        command.stdin(OwnedFd::from(input)).stdout(OwnedFd::from(output)).stderr(Stdio::null());
        let helper = Self { process: command.spawn()?, socket, messages };
        frame::write_frame(&helper.socket, &(account, task))?;
        Ok(helper)
    }

    /// Waits for a task whose only message is its result.
    pub fn wait_for_result(self) -> Result<(), TransferError> {
        match frame::read_frame(&mut &self.messages) {
            Ok(HelperMessage::Done(result)) => result,
            _ => Err(TransferError::Transient("a helper was killed".into())),
        }
    }
}

impl Drop for HelperProcess {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
