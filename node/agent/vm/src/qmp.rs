//! A client for the QEMU Machine Protocol: one JSON object per line, with responses in command
//! order.

use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde_json::{Value, json};

use crate::Error;

/// The timeout for a QMP response, or for the next chunk of a memory transfer.
pub const QEMU_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LINE_BYTES: u64 = 1 << 20;

pub struct QmpClient(BufReader<UnixStream>);

impl QmpClient {
    pub fn connect(socket: UnixStream) -> Result<Self, Error> {
        let result = socket.set_read_timeout(Some(QEMU_TIMEOUT));
        result
            .and_then(|()| socket.set_write_timeout(Some(QEMU_TIMEOUT)))
            .map_err(Error::wrap_io("QMP"))?;
        let mut qmp = Self(BufReader::new(socket));
        qmp.read_message().map_err(Error::wrap_io("QEMU did not greet"))?;
        qmp.run_command("qmp_capabilities")?;
        Ok(qmp)
    }

    pub fn run_command(&mut self, command: &'static str) -> Result<Value, Error> {
        self.run_command_with_arguments(command, json!({}))
    }

    pub fn run_command_with_arguments(
        &mut self,
        command: &'static str,
        arguments: Value,
    ) -> Result<Value, Error> {
        self.send_request(command, arguments, &[])
    }

    /// Passes `descriptor` to QEMU under `name`.
    pub fn send_descriptor(&mut self, name: &str, descriptor: BorrowedFd) -> Result<(), Error> {
        self.send_request("getfd", json!({ "fdname": name }), &[descriptor.as_raw_fd()]).map(drop)
    }

    fn send_request(
        &mut self,
        command: &'static str,
        arguments: Value,
        descriptors: &[RawFd],
    ) -> Result<Value, Error> {
        let to_error = || Error::wrap_io::<io::Error>(format!("QEMU did not answer {command}"));
        let line = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        let rights = Vec::from_iter(
            (!descriptors.is_empty()).then_some(ControlMessage::ScmRights(descriptors)),
        );
        let (socket, text) = (self.0.get_ref().as_raw_fd(), [IoSlice::new(line.as_bytes())]);
        sendmsg::<()>(socket, &text, &rights, MsgFlags::MSG_NOSIGNAL, None)
            .map_err(|errno| to_error()(errno.into()))?;
        let deadline = Instant::now() + QEMU_TIMEOUT;
        // Asynchronous events may precede the response, and are ignored.
        while Instant::now() < deadline {
            let message = self.read_message().map_err(to_error())?;
            if let Some(response) = message.get("return") {
                return Ok(response.clone());
            } else if let Some(error) = message.get("error") {
                return Err(Error::Rejected(command, format_excerpt(&error["desc"])));
            }
        }
        Err(to_error()(io::ErrorKind::TimedOut.into()))
    }

    fn read_message(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        if self.0.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&line)?)
    }
}

/// Formats `value` in at most 300 characters, with control characters escaped.
pub fn format_excerpt(value: &Value) -> String {
    value.to_string().trim_matches('"').chars().take(300).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn responses_are_parsed_and_events_are_skipped() {
        let (local_socket, mut qemu) = UnixStream::pair().unwrap();
        let script = [
            r#"{"QMP": {}}"#,
            r#"{"return": {}}"#,
            r#"{"event": "STOP"}"#,
            r#"{"return": {"status": "paused"}}"#,
            r#"{"error": {"class": "GenericError", "desc": "not\nnow"}}"#,
            "nonsense\n",
        ];
        qemu.write_all(script.join("\r\n").as_bytes()).unwrap();
        let mut qmp = QmpClient::connect(local_socket).unwrap();
        assert_eq!(qmp.run_command("query-status").unwrap()["status"], "paused");
        assert_eq!(
            qmp.run_command("cont").unwrap_err().to_string(),
            r"QEMU refused cont: not\nnow"
        );
        assert!(
            qmp.run_command("stop")
                .unwrap_err()
                .to_string()
                .starts_with("QEMU did not answer stop: ")
        );
    }
}
