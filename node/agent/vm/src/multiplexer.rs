//! Multiplexes byte streams over the serial port between a host and its guest.
//!
//! Each end connects a stream to a local socket. A sender may be at most `WINDOW_BYTES` ahead of
//! its reader, so an unread stream blocks no other, and a peer cannot make this end buffer more
//! than that.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use hansa_model::codec;
use hansa_model::frame::{self, FrameError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::lock_ignoring_poison;

const WINDOW_BYTES: usize = 512 << 10;
const CHUNK_BYTES: usize = 64 << 10;

/// A multiplexer packet. Each packet is preceded by its stream id.
#[derive(Serialize, Deserialize)]
enum Packet {
    /// Opens a stream, with its encoded header.
    Open(ByteBuf),
    Data(ByteBuf),
    /// Acknowledges that the given number of bytes was delivered to the socket.
    Ack(usize),
    /// EOF in the direction from the packet's sender to its receiver.
    End,
}

#[derive(Clone)]
pub struct Multiplexer(Arc<MultiplexerState>);

struct MultiplexerState {
    port: Mutex<Box<dyn Write + Send>>,
    table: Mutex<StreamTable>,
}

#[derive(Default)]
struct StreamTable {
    streams: HashMap<u64, MultiplexedStream>,
    last_stream_id: u64,
    is_broken: bool,
}

/// A handle to one stream of a [`Multiplexer`].
#[derive(Clone)]
pub struct MultiplexedStream(Arc<StreamState>);

struct StreamState {
    socket: UnixStream,
    flow: Mutex<FlowState>,
    changed: Condvar,
}

#[derive(Default)]
struct FlowState {
    /// Bytes sent and not yet acknowledged.
    unacked_bytes: usize,
    receive_buffer: Vec<u8>,
    has_received_eof: bool,
    is_delivered: bool,
    is_sent: bool,
    is_broken: bool,
}

impl MultiplexedStream {
    /// Waits up to `timeout` until all of the peer's data has been delivered to the socket, and
    /// returns whether it was.
    pub fn wait_until_delivered(&self, timeout: Duration) -> bool {
        let waited = self.0.changed.wait_timeout_while(
            lock_ignoring_poison(&self.0.flow),
            timeout,
            |flow| !flow.is_delivered,
        );
        waited.unwrap_or_else(PoisonError::into_inner).0.is_delivered
    }

    fn update_flow<T>(&self, update: impl FnOnce(&mut FlowState) -> T) -> T {
        let result = update(&mut lock_ignoring_poison(&self.0.flow));
        self.0.changed.notify_all();
        result
    }

    fn wait_until(&self, is_ready: impl Fn(&FlowState) -> bool) -> MutexGuard<'_, FlowState> {
        let waited = self.0.changed.wait_while(lock_ignoring_poison(&self.0.flow), |flow| {
            !is_ready(flow) && !flow.is_broken
        });
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Multiplexer {
    pub fn new(port: impl Write + Send + 'static) -> Self {
        Self(Arc::new(MultiplexerState {
            port: Mutex::new(Box::new(port)),
            table: Mutex::default(),
        }))
    }

    /// Opens a stream with `header` and connects it to `socket`. Does not wait for the peer.
    pub fn open_stream(
        &self,
        header: &impl Serialize,
        socket: UnixStream,
    ) -> io::Result<MultiplexedStream> {
        let mut table = lock_ignoring_poison(&self.0.table);
        table.last_stream_id += 1;
        let stream_id = table.last_stream_id;
        drop(table);
        self.register_stream(stream_id, socket, Some(Packet::Open(codec::encode(header).into())))
    }

    pub fn is_broken(&self) -> bool {
        lock_ignoring_poison(&self.0.table).is_broken
    }

    /// Reads `port` until EOF or a protocol error, then closes every stream. `accept` returns the
    /// socket for a stream that the peer opens.
    pub fn run_receive_loop<T: DeserializeOwned>(
        &self,
        port: impl Read,
        accept: impl Fn(T) -> Option<UnixStream>,
    ) -> FrameError {
        let mut port = BufReader::with_capacity(2 * CHUNK_BYTES, port);
        let error = loop {
            if let Err(error) =
                frame::read_frame(&mut port).and_then(|packet| self.handle_packet(packet, &accept))
            {
                break error;
            }
        };
        let mut table = lock_ignoring_poison(&self.0.table);
        table.is_broken = true;
        for (_, stream) in table.streams.drain() {
            stream.update_flow(|flow| flow.is_broken = true);
            let _ = stream.0.socket.shutdown(Shutdown::Read);
        }
        error
    }

    fn handle_packet<T: DeserializeOwned>(
        &self,
        (stream_id, packet): (u64, Packet),
        accept: impl Fn(T) -> Option<UnixStream>,
    ) -> Result<(), FrameError> {
        let stream = lock_ignoring_poison(&self.0.table).streams.get(&stream_id).cloned();
        match (packet, stream) {
            (Packet::Open(header), None) => match accept(codec::decode(&header)?) {
                Some(socket) => _ = self.register_stream(stream_id, socket, None)?,
                None => self.send_packet(stream_id, &Packet::End),
            },
            (Packet::Open(_), Some(_)) => {
                return Err(io::Error::other("a stream was opened twice").into());
            }
            (_, None) => {}
            (Packet::Data(bytes), Some(stream)) => stream.update_flow(|flow| {
                if flow.receive_buffer.len() + bytes.len() > WINDOW_BYTES {
                    return Err(io::Error::other("a stream overran its window"));
                }
                flow.receive_buffer.extend_from_slice(&bytes);
                Ok(())
            })?,
            (Packet::Ack(count), Some(stream)) => {
                stream.update_flow(|flow| {
                    flow.unacked_bytes = flow.unacked_bytes.saturating_sub(count)
                });
            }
            (Packet::End, Some(stream)) => stream.update_flow(|flow| flow.has_received_eof = true),
        }
        Ok(())
    }

    fn register_stream(
        &self,
        stream_id: u64,
        socket: UnixStream,
        first_packet: Option<Packet>,
    ) -> io::Result<MultiplexedStream> {
        let stream = MultiplexedStream(Arc::new(StreamState {
            socket,
            flow: Mutex::default(),
            changed: Condvar::new(),
        }));
        let mut table = lock_ignoring_poison(&self.0.table);
        if table.is_broken {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        table.streams.insert(stream_id, stream.clone());
        drop(table);
        let (multiplexer, thread_stream) = (self.clone(), stream.clone());
        thread::Builder::new()
            .spawn(move || multiplexer.deliver_incoming_data(stream_id, &thread_stream))?;
        let (multiplexer, thread_stream) = (self.clone(), stream.clone());
        thread::Builder::new().spawn(move || {
            if let Some(packet) = &first_packet {
                multiplexer.send_packet(stream_id, packet);
            }
            multiplexer.forward_outgoing_data(stream_id, &thread_stream);
        })?;
        Ok(stream)
    }

    fn forward_outgoing_data(&self, stream_id: u64, stream: &MultiplexedStream) {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(count @ 1..) = (&stream.0.socket).read(&mut buffer) {
            stream.wait_until(|flow| flow.unacked_bytes + count <= WINDOW_BYTES).unacked_bytes +=
                count;
            self.send_packet(stream_id, &Packet::Data(buffer[..count].to_vec().into()));
        }
        self.send_packet(stream_id, &Packet::End);
        self.finish_direction(stream_id, stream, |flow| flow.is_sent = true);
    }

    /// Writes the received data of `stream` to its socket. Data that a closed socket rejects is
    /// discarded, so that the sender can finish.
    fn deliver_incoming_data(&self, stream_id: u64, stream: &MultiplexedStream) {
        loop {
            let is_ready =
                |flow: &FlowState| !flow.receive_buffer.is_empty() || flow.has_received_eof;
            let bytes = mem::take(&mut stream.wait_until(is_ready).receive_buffer);
            if bytes.is_empty() {
                break;
            }
            let _ = (&stream.0.socket).write_all(&bytes);
            self.send_packet(stream_id, &Packet::Ack(bytes.len()));
        }
        let _ = stream.0.socket.shutdown(Shutdown::Write);
        self.finish_direction(stream_id, stream, |flow| flow.is_delivered = true);
    }

    fn finish_direction(
        &self,
        stream_id: u64,
        stream: &MultiplexedStream,
        update: impl FnOnce(&mut FlowState),
    ) {
        if stream.update_flow(|flow| {
            update(flow);
            flow.is_sent && flow.is_delivered
        }) {
            lock_ignoring_poison(&self.0.table).streams.remove(&stream_id);
        }
    }

    /// Writes `packet` to the port. Write errors are ignored, because the receive loop detects a
    /// closed port.
    fn send_packet(&self, stream_id: u64, packet: &Packet) {
        let mut bytes = Vec::new();
        if frame::append_frame(&(stream_id, packet), &mut bytes).is_ok() {
            let _ = lock_ignoring_poison(&self.0.port).write_all(&bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEST_TIMEOUT: Duration = Duration::from_secs(60);

    /// Returns the host's multiplexer for a guest that echoes streams opened with `true` and
    /// rejects others.
    fn create_echo_multiplexer() -> Multiplexer {
        let (host, guest) = UnixStream::pair().unwrap();
        let [host_end, guest_end] =
            [&host, &guest].map(|port| Multiplexer::new(port.try_clone().unwrap()));
        let echo = |should_accept: bool| {
            let (local_socket, peer_socket) = UnixStream::pair().unwrap();
            thread::spawn(move || io::copy(&mut &local_socket, &mut &local_socket));
            should_accept.then_some(peer_socket)
        };
        thread::spawn(move || guest_end.run_receive_loop(guest, echo));
        let receiver = host_end.clone();
        thread::spawn(move || receiver.run_receive_loop(host, |(): ()| None));
        host_end
    }

    fn open_test_stream(
        multiplexer: &Multiplexer,
        should_accept: bool,
    ) -> (UnixStream, MultiplexedStream) {
        let (local_socket, peer_socket) = UnixStream::pair().unwrap();
        (local_socket, multiplexer.open_stream(&should_accept, peer_socket).unwrap())
    }

    #[test]
    fn unread_stream_does_not_block_other_streams() {
        let multiplexer = create_echo_multiplexer();
        let data: Vec<u8> = (0..8 * WINDOW_BYTES).map(|index| (index % 251) as u8).collect();
        let streams = [open_test_stream(&multiplexer, true), open_test_stream(&multiplexer, true)];
        thread::scope(|scope| {
            for (socket, _) in &streams {
                scope.spawn(|| {
                    (&*socket).write_all(&data).unwrap();
                    socket.shutdown(Shutdown::Write).unwrap();
                });
            }
            for (socket, stream) in streams.iter().rev() {
                let mut echoed = Vec::new();
                (&*socket).read_to_end(&mut echoed).unwrap();
                assert!(echoed == data && stream.wait_until_delivered(TEST_TIMEOUT));
            }
        });
    }

    #[test]
    fn rejected_stream_returns_eof() {
        let (mut socket, _) = open_test_stream(&create_echo_multiplexer(), false);
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn peer_exceeding_window_is_disconnected() {
        let multiplexer = Multiplexer::new(io::sink());
        let (mut socket, stream) = open_test_stream(&multiplexer, true);
        let mut port = Vec::new();
        frame::append_frame(&(1u64, Packet::Data(vec![0; WINDOW_BYTES + 1].into())), &mut port)
            .unwrap();
        let error = multiplexer.run_receive_loop(&port[..], |(): ()| None);
        assert_eq!(error.to_string(), "a stream overran its window");
        assert!(stream.wait_until_delivered(TEST_TIMEOUT) && socket.read(&mut [0]).unwrap() == 0);
        assert!(multiplexer.open_stream(&true, socket).is_err());
    }

    #[test]
    fn packet_format_matches_golden_file() {
        hansa_golden::check_format::<(u64, Packet)>("guest-packet");
    }
}
