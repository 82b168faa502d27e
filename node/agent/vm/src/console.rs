//! A serial console with a scrollback buffer and attached viewers.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use crate::lock_ignoring_poison;

const SCROLLBACK_BYTES: usize = 64 << 10;
const TAIL_LINE_COUNT: usize = 5;
const MAX_LINE_CHARS: usize = 160;
/// How long to wait for the reader thread to reach EOF after the writer has exited.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Console {
    socket: UnixStream,
    console_buffer: Mutex<ConsoleBuffer>,
    changed: Condvar,
}

#[derive(Default)]
struct ConsoleBuffer {
    scrollback: VecDeque<u8>,
    /// The number of bytes received since the start.
    total_bytes: u64,
    is_closed: bool,
}

impl Console {
    /// Returns the console and the VM's end of its socket. The console closes when every copy of
    /// that end is closed.
    pub(crate) fn open() -> io::Result<(Arc<Self>, OwnedFd)> {
        let (socket, peer_socket) = UnixStream::pair()?;
        let console =
            Arc::new(Self { socket, console_buffer: Mutex::default(), changed: Condvar::new() });
        let reader = console.clone();
        thread::Builder::new().spawn(move || reader.record_output())?;
        Ok((console, peer_socket.into()))
    }

    fn record_output(&self) {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = (&self.socket).read(&mut buffer) {
            let mut console_buffer = lock_ignoring_poison(&self.console_buffer);
            console_buffer.scrollback.extend(&buffer[..count]);
            console_buffer.total_bytes += count as u64;
            let excess = console_buffer.scrollback.len().saturating_sub(SCROLLBACK_BYTES);
            console_buffer.scrollback.drain(..excess);
            self.changed.notify_all();
        }
        lock_ignoring_poison(&self.console_buffer).is_closed = true;
        self.changed.notify_all();
    }

    /// Sends `viewer` the scrollback and all later output, and forwards its input, until it reaches
    /// EOF or the VM exits. A slow viewer misses output.
    pub fn attach_viewer(&self, viewer: &UnixStream) {
        let has_detached = Mutex::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = io::copy(&mut &*viewer, &mut &self.socket);
                let _guard = lock_ignoring_poison(&self.console_buffer);
                *lock_ignoring_poison(&has_detached) = true;
                self.changed.notify_all();
            });
            let mut sent_bytes = 0;
            loop {
                let is_idle = |console_buffer: &mut ConsoleBuffer| {
                    console_buffer.total_bytes == sent_bytes
                        && !console_buffer.is_closed
                        && !*lock_ignoring_poison(&has_detached)
                };
                let console_buffer =
                    self.changed.wait_while(lock_ignoring_poison(&self.console_buffer), is_idle);
                let console_buffer = console_buffer.unwrap_or_else(PoisonError::into_inner);
                let is_last = console_buffer.is_closed || *lock_ignoring_poison(&has_detached);
                let start_offset = (console_buffer.scrollback.len() as u64)
                    .saturating_sub(console_buffer.total_bytes - sent_bytes);
                let new_output: Vec<u8> =
                    console_buffer.scrollback.range(start_offset as usize..).copied().collect();
                sent_bytes = console_buffer.total_bytes;
                drop(console_buffer);
                if (&*viewer).write_all(&new_output).is_err() || is_last {
                    break;
                }
            }
            let _ = viewer.shutdown(Shutdown::Both);
        });
    }

    /// Returns the last lines, joined into one line of printable ASCII. Call after the VM has
    /// exited.
    pub(crate) fn get_last_lines(&self) -> Option<String> {
        let console_buffer = self.changed.wait_timeout_while(
            lock_ignoring_poison(&self.console_buffer),
            DRAIN_TIMEOUT,
            |state| !state.is_closed,
        );
        let (mut console_buffer, _) = console_buffer.unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(console_buffer.scrollback.make_contiguous());
        let lines: Vec<&str> =
            text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        // Linux prints a register dump after the panic message, so stop at that message.
        let panic = lines.iter().rposition(|line| line.contains("Kernel panic - "));
        let lines = &lines[..panic.map_or(lines.len(), |index| index + 1)];
        let sanitize = |line: &&str| {
            line.chars().filter(|c| matches!(c, ' '..='~')).take(MAX_LINE_CHARS).collect()
        };
        let tail: Vec<String> =
            lines[lines.len().saturating_sub(TAIL_LINE_COUNT)..].iter().map(sanitize).collect();
        (!tail.is_empty()).then(|| tail.join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_lines_are_sanitized_and_end_at_kernel_panic() {
        let (console, peer_socket) = Console::open().unwrap();
        let filler = "x".repeat(3 * SCROLLBACK_BYTES);
        let text = format!(
            "{filler}\r\n\x1b[2Jno\x07 root\r\n\r\nKernel panic - not syncing\r\nRAX: 0\r\n"
        );
        UnixStream::from(peer_socket).write_all(text.as_bytes()).unwrap();
        let expected =
            format!("{} | [2Jno root | Kernel panic - not syncing", &filler[..MAX_LINE_CHARS]);
        let (mut viewer, console_socket) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| console.attach_viewer(&console_socket));
            io::copy(&mut viewer, &mut io::sink()).unwrap();
        });
        assert_eq!(console.get_last_lines(), Some(expected));
        assert_eq!(
            lock_ignoring_poison(&console.console_buffer).scrollback.len(),
            SCROLLBACK_BYTES
        );
    }

    #[test]
    fn viewer_receives_scrollback_and_sends_input() {
        let (console, peer_socket) = Console::open().unwrap();
        let mut vm = UnixStream::from(peer_socket);
        vm.write_all(b"login: ").unwrap();
        let (mut viewer, console_socket) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| console.attach_viewer(&console_socket));
            let (mut viewer_output, mut vm_input) = ([0; 7], [0; 5]);
            viewer.read_exact(&mut viewer_output).unwrap();
            viewer.write_all(b"root\n").unwrap();
            viewer.shutdown(Shutdown::Write).unwrap();
            vm.read_exact(&mut vm_input).unwrap();
            assert_eq!((&viewer_output, &vm_input), (b"login: ", b"root\n"));
        });
    }
}
