//! Runs a site hook as the agent's user, with a minimal environment and a timeout.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;

use hansa_model::policy::NodeCommand;
use hansa_model::{DurationMs, ExitReason};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::clock;
use crate::launcher::{Child, Command, LaunchError, Stdio};

const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_ERROR_LINE_CHARS: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error("the command timed out after {0}")]
    TimedOut(DurationMs),
    #[error("the command {0}{1}")]
    Failed(ExitReason, String),
    #[error("the command printed more than {MAX_OUTPUT_BYTES} bytes")]
    OutputTooLarge,
    #[error("cannot capture the command's output: {0}")]
    Output(#[from] io::Error),
}

/// Runs `command` and returns its stdout. Its environment is `variables` plus a fixed `PATH`.
pub fn run_hook(
    command: &NodeCommand,
    timeout: DurationMs,
    variables: &[CString],
) -> Result<Vec<u8>, HookError> {
    let arguments: Vec<OsString> = command.as_argv().iter().map(Into::into).collect();
    let path = c"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let environment = &[variables, &[path.into()]].concat();
    let deadline = clock::read_monotonic() + timeout;
    let wait_for_exit =
        |child: &Child| child.wait_or_kill(deadline.duration_since(clock::read_monotonic()));
    capture_output(Command { environment, ..Command::new(&arguments) }, timeout, wait_for_exit)
}

/// Runs `command` and returns its stdout. `wait_for_exit` waits and returns whether the child
/// exited.
pub fn capture_output(
    command: Command,
    timeout: DurationMs,
    wait_for_exit: impl FnOnce(&Child) -> bool,
) -> Result<Vec<u8>, HookError> {
    let (stdout_buffer, stderr_buffer) = (create_output_buffer()?, create_output_buffer()?);
    let streams =
        [Stdio::Null, Stdio::Open(stdout_buffer.as_fd()), Stdio::Open(stderr_buffer.as_fd())];
    let child =
        Command { streams, deadline: clock::read_monotonic() + timeout, ..command }.spawn()?;
    let exited_in_time = wait_for_exit(&child);
    // A zero timeout makes `wait_or_kill` kill the child if it is still running.
    child.wait_or_kill(DurationMs::ZERO);
    match child.wait().0 {
        ExitReason::Signalled(signal) if !exited_in_time && i32::from(signal) == libc::SIGKILL => {
            Err(HookError::TimedOut(timeout))
        }
        ExitReason::Exited(0) => read_output_buffer(stdout_buffer),
        exit_reason => {
            let error_line = [stderr_buffer, stdout_buffer]
                .into_iter()
                .find_map(|buffer| extract_last_line(&read_output_buffer(buffer).ok()?));
            Err(HookError::Failed(
                exit_reason,
                error_line.map(|line| format!(": {line}")).unwrap_or_default(),
            ))
        }
    }
}

/// Creates a memfd for output. Unlike a pipe, it never fills and is not held open by a daemon that
/// the command leaves running.
fn create_output_buffer() -> io::Result<File> {
    Ok(memfd_create("hook", MFdFlags::MFD_CLOEXEC)?.into())
}

fn read_output_buffer(mut buffer: File) -> Result<Vec<u8>, HookError> {
    let mut bytes = Vec::new();
    buffer.rewind()?;
    if buffer.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_OUTPUT_BYTES {
        return Err(HookError::OutputTooLarge);
    }
    Ok(bytes)
}

fn extract_last_line(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    let line = text.lines().map(str::trim).rfind(|line| !line.is_empty())?;
    Some(line.chars().filter(|c| !c.is_control()).take(MAX_ERROR_LINE_CHARS).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_killed_on_timeout_reports_timed_out_even_if_already_dead() {
        let (arguments, timeout) = (["/bin/sleep".into(), "600".into()], DurationMs::from_secs(60));
        let kill_and_wait = |child: &Child| {
            let exited_in_time = child.wait_or_kill(DurationMs::ZERO);
            assert!(child.wait_or_kill(timeout));
            exited_in_time
        };
        let result = capture_output(Command::new(&arguments), timeout, kill_and_wait);
        assert!(matches!(result, Err(HookError::TimedOut(_))), "{result:?}");
    }
}
