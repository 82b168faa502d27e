//! Non-blocking communication between a job's thread and its guest.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use hansa_agent_system::clock;
use hansa_model::frame::{self, FrameError};
use hansa_model::{DurationMs, TimestampMs, codec};
use hansa_vm::Multiplexer;
use nix::poll::{PollFd, PollFlags, poll};

use crate::guest_protocol::{GuestStreamKind, GuestToHostMessage, HostToGuestMessage};
use crate::job::Job;

/// The maximum size of a guest message, larger than any message from a well-behaved guest.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MAX_TEXT_CHARS: usize = 500;
/// The maximum timeout of one `poll` call. Bounded because `poll` does not count time while the
/// host is suspended, but leases do.
const MAX_POLL_TIMEOUT: DurationMs = DurationMs(250);

pub struct GuestChannel {
    socket: UnixStream,
    receive_buffer: Vec<u8>,
}

impl GuestChannel {
    pub fn open(multiplexer: &Multiplexer, kind: &GuestStreamKind) -> io::Result<Self> {
        let (socket, peer_socket) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        multiplexer.open_stream(kind, peer_socket)?;
        Ok(Self { socket, receive_buffer: Vec::new() })
    }

    pub fn send_message(&self, message: &HostToGuestMessage) -> Result<(), FrameError> {
        frame::write_frame(&self.socket, message)
    }

    pub fn shutdown_write(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Returns the next message if it has fully arrived. EOF is an error.
    pub fn try_receive_message(&mut self) -> Result<Option<GuestToHostMessage>, FrameError> {
        loop {
            let length = self
                .receive_buffer
                .first_chunk()
                .map(|header| frame::parse_length(*header))
                .transpose()?;
            if let Some(length) = length.filter(|length| *length > MAX_MESSAGE_BYTES) {
                return Err(FrameError::TooLarge(length));
            } else if let Some(end) = length
                .map(|body_length| 4 + body_length)
                .filter(|end| *end <= self.receive_buffer.len())
            {
                let frame: Vec<u8> = self.receive_buffer.drain(..end).collect();
                return Ok(Some(codec::decode(&frame[4..])?));
            }
            let mut buffer = [0; 4096];
            match (&self.socket).read(&mut buffer) {
                Ok(0) => {
                    return Err(io::Error::other("the guest agent closed the connection").into());
                }
                Ok(count) => self.receive_buffer.extend(&buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for GuestChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sleeps until the job's state changes, one of `sources` is readable, or `deadline` or
/// `MAX_POLL_TIMEOUT` is reached.
pub fn wait_for_event<'a>(
    job: &'a Job,
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: TimestampMs,
) {
    let sources = sources.into_iter().chain([job.wake_event.as_fd()]);
    let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = poll(
        &mut sources,
        deadline.duration_since(clock::read_monotonic()).min(MAX_POLL_TIMEOUT).0 as u8,
    );
    let _ = job.wake_event.read();
}

/// Strips control characters from guest text and truncates it, for the log and `qstat`.
pub fn sanitize_text(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(MAX_TEXT_CHARS).collect()
}
