//! Adds latency between servers on loopback, for kernels without `netem`.
//!
//! Each real address gets a proxy socket. A packet that reaches the recipient's proxy is forwarded
//! from the sender's proxy.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};

/// A UDP relay. Its threads run until the benchmark process exits.
pub struct UdpRelay {
    servers: Vec<SocketAddr>,
    proxy_sockets: Mutex<HashMap<SocketAddr, Arc<UdpSocket>>>,
    delay_queue_sender: Sender<(Instant, Packet)>,
}

struct Packet {
    source_socket: Arc<UdpSocket>,
    destination: SocketAddr,
    bytes: Vec<u8>,
}

impl Packet {
    fn send_to_destination(self) {
        _ = self.source_socket.send_to(&self.bytes, self.destination);
    }
}

impl UdpRelay {
    /// Creates a relay that delays packets between two of `servers` by `one_way_delay`. Traffic
    /// between agents and their servers is not delayed.
    pub fn new(servers: Vec<SocketAddr>, one_way_delay: Duration) -> Arc<Self> {
        let (delay_queue_sender, delay_queue) = mpsc::channel::<(Instant, Packet)>();
        thread::spawn(move || {
            for (arrival_time, packet) in delay_queue {
                thread::sleep(one_way_delay.saturating_sub(arrival_time.elapsed()));
                packet.send_to_destination();
            }
        });
        Arc::new(Self { servers, proxy_sockets: Mutex::default(), delay_queue_sender })
    }

    pub fn get_or_create_proxy(
        self: &Arc<Self>,
        real_address: SocketAddr,
    ) -> io::Result<Arc<UdpSocket>> {
        let mut proxy_sockets = self.proxy_sockets.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(socket) = proxy_sockets.get(&real_address) {
            return Ok(socket.clone());
        }
        let socket = Arc::new(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?);
        setsockopt(&socket, sockopt::RcvBuf, &(4 << 20))?;
        proxy_sockets.insert(real_address, socket.clone());
        let (relay, proxy_socket) = (self.clone(), socket.clone());
        thread::spawn(move || relay.forward_packets(&proxy_socket, real_address));
        Ok(socket)
    }

    fn forward_packets(
        self: Arc<Self>,
        socket: &UdpSocket,
        destination: SocketAddr,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let (length, sender) = socket.recv_from(&mut buffer)?;
            let packet = Packet {
                source_socket: self.get_or_create_proxy(sender)?,
                destination,
                bytes: buffer[..length].into(),
            };
            if self.servers.contains(&sender) && self.servers.contains(&destination) {
                _ = self.delay_queue_sender.send((Instant::now(), packet));
            } else {
                packet.send_to_destination();
            }
        }
    }
}
