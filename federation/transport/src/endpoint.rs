//! A QUIC endpoint on one UDP socket, and the handshake that begins every connection.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use hansa_model::frame::FrameError;
use hansa_model::{Digest, Version, codec};
use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{EndpointConfig, MtuDiscoveryConfig, TransportConfig, VarInt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::connection::{self, export_channel_binding, to_connection_error};
use crate::error::sanitize_text;
use crate::{
    CertificateSubject, Connection, ConnectionError, Credentials, Identity, MessageReceiver,
    Stream, frames, generate_random_bytes, is_ca_successor, tls,
};

/// A connection that receives no packet for `IDLE_TIMEOUT_MS` is closed.
const IDLE_TIMEOUT_MS: u32 = 10_000;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
/// Time limit for an unauthenticated client to send its hello, or to read a final reply.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Maximum size of a hello, sufficient for a large Kerberos ticket.
const MAX_HELLO_BYTES: usize = 64 << 10;
/// Upper bound for MTU discovery. Ten datagrams of this size fit in one system call.
const MAX_DATAGRAM_BYTES: u16 = 6400;
const SOCKET_BUFFER_BYTES: usize = 8 << 20;

/// The server identity that a client requires.
#[derive(Clone, Copy, Debug)]
pub enum ExpectedPeer {
    /// A replica of the site whose CA certificate has this digest.
    Site(Digest),
    /// Any replica. The hello exchange authenticates it, using channel binding.
    AuthenticatedByHello,
}

#[derive(Clone)]
pub struct Endpoint {
    quic: quinn::Endpoint,
    client_config: Arc<RwLock<Arc<QuicClientConfig>>>,
    is_server: bool,
}

impl Endpoint {
    /// Accepts and opens connections on `socket`. If `reset_secret` is unchanged after a restart,
    /// previously connected peers receive a stateless reset at their next packet.
    pub fn listen(
        socket: UdpSocket,
        credentials: &Credentials,
        reset_secret: [u8; 32],
    ) -> Result<Self, ConnectionError> {
        let endpoint = Self::new(socket, reset_secret, true)?;
        endpoint.set_credentials(credentials)?;
        Ok(endpoint)
    }

    /// Creates a client-only endpoint. It presents no certificate until `set_credentials` is
    /// called.
    pub fn new_client() -> Result<Self, ConnectionError> {
        // The IPv6 socket reaches both address families. Binding it fails on a host without IPv6.
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
            .or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))?;
        Self::new(socket, generate_random_bytes(), false)
    }

    fn new(
        socket: UdpSocket,
        reset_secret: [u8; 32],
        is_server: bool,
    ) -> Result<Self, ConnectionError> {
        setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES).map_err(io::Error::from)?;
        setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER_BYTES).map_err(io::Error::from)?;
        let reset_key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &reset_secret);
        let mut config = EndpointConfig::new(Arc::new(reset_key));
        config
            .cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)))
            .min_reset_interval(Duration::from_micros(200))
            .max_udp_payload_size(MAX_DATAGRAM_BYTES)
            .map_err(io::Error::other)?;
        let quic = quinn::Endpoint::new(config, None, socket, Arc::new(quinn::TokioRuntime))?;
        Ok(Self {
            quic,
            client_config: Arc::new(RwLock::new(tls::build_client_config(None)?)),
            is_server,
        })
    }

    /// Sets the credentials that new connections present.
    pub fn set_credentials(&self, credentials: &Credentials) -> Result<(), ConnectionError> {
        *self.client_config.write().unwrap_or_else(PoisonError::into_inner) =
            tls::build_client_config(Some(credentials))?;
        if self.is_server {
            let mut config =
                quinn::ServerConfig::with_crypto(tls::build_server_config(credentials)?);
            config.transport_config(build_transport_config(None));
            self.quic.set_server_config(Some(config));
        }
        Ok(())
    }

    pub fn get_local_address(&self) -> io::Result<SocketAddr> {
        self.quic.local_addr()
    }

    /// Connects to `address` (`host:port`), sends `hello`, and waits for the reply for as long as
    /// the connection stays open.
    pub async fn connect<Reply: DeserializeOwned, Out, In>(
        &self,
        address: &str,
        expected_peer: ExpectedPeer,
        hello: &impl Serialize,
    ) -> Result<(Reply, Connection<Out>, MessageReceiver<In>), ConnectionError> {
        self.start_handshake(address, expected_peer).await?.send_hello(hello).await
    }

    /// The first step of [`connect`](Self::connect), for a hello that depends on the connection.
    pub async fn start_handshake(
        &self,
        address: &str,
        expected_peer: ExpectedPeer,
    ) -> Result<OutgoingHandshake, ConnectionError> {
        let connection = timeout(HANDSHAKE_TIMEOUT, self.connect_quic(address));
        let connection = connection.await.map_err(|_| ConnectionError::TimedOut)??;
        let server = tls::identify_peer(&connection)?.filter(|server| {
            server.subject == CertificateSubject::Replica
                && match expected_peer {
                    ExpectedPeer::Site(ca_fingerprint) => {
                        Digest::from_content(&server.ca_certificate) == ca_fingerprint
                    }
                    ExpectedPeer::AuthenticatedByHello => true,
                }
        });
        let version = tls::get_negotiated_version(&connection);
        Ok(OutgoingHandshake {
            server: server.ok_or(ConnectionError::WrongSite)?,
            version,
            connection,
        })
    }

    /// Like [`start_handshake`](Self::start_handshake), for a replica whose CA certificate is
    /// `pinned` or a successor of `pinned`.
    pub async fn start_handshake_with_pin(
        &self,
        address: &str,
        pinned: &[u8],
    ) -> Result<OutgoingHandshake, ConnectionError> {
        let handshake = self.start_handshake(address, ExpectedPeer::AuthenticatedByHello).await?;
        let presented = &handshake.server.ca_certificate;
        if presented == pinned || is_ca_successor(pinned, presented) {
            Ok(handshake)
        } else {
            Err(ConnectionError::WrongSite)
        }
    }

    /// Connects to all `addresses` concurrently and returns the first that succeeds.
    pub async fn start_handshake_with_any(
        &self,
        addresses: &[String],
        expected_peer: ExpectedPeer,
    ) -> Result<(String, OutgoingHandshake), ConnectionError> {
        wait_for_first_success(addresses.iter().cloned().map(|address| {
            let endpoint = self.clone();
            async move {
                endpoint
                    .start_handshake(&address, expected_peer)
                    .await
                    .map(|handshake| (address, handshake))
            }
        }))
        .await
    }

    /// Resolves `address` and connects to all of its IP addresses concurrently.
    async fn connect_quic(&self, address: &str) -> Result<quinn::Connection, ConnectionError> {
        let crypto = self.client_config.read().unwrap_or_else(PoisonError::into_inner).clone();
        let mut config = quinn::ClientConfig::new(crypto);
        config.transport_config(build_transport_config(Some(KEEP_ALIVE_INTERVAL)));
        let targets = tokio::net::lookup_host(address).await.map_err(ConnectionError::Resolve)?;
        wait_for_first_success(targets.map(|target| {
            let connecting = self.quic.connect_with(config.clone(), target, "hansa");
            async {
                Ok(connecting
                    .map_err(|error| ConnectionError::Resolve(io::Error::other(error)))?
                    .await?)
            }
        }))
        .await
    }

    /// Returns the next incoming connection, or `None` once the endpoint is closed.
    pub async fn accept(&self) -> Option<IncomingConnection> {
        self.quic.accept().await.map(IncomingConnection)
    }

    /// Closes every connection and waits up to 20 ms for the close frames to be delivered.
    pub async fn close(&self, reason: &str) {
        self.quic.close(VarInt::from_u32(0), reason.as_bytes());
        let _ = timeout(Duration::from_millis(20), self.quic.wait_idle()).await;
    }
}

/// Runs `attempts` concurrently and returns the first success, or the last error.
async fn wait_for_first_success<T: Send + 'static>(
    attempts: impl Iterator<Item = impl Future<Output = Result<T, ConnectionError>> + Send + 'static>,
) -> Result<T, ConnectionError> {
    let mut attempts: JoinSet<_> = attempts.collect();
    let mut result = Err(ConnectionError::TimedOut);
    while result.is_err()
        && let Some(Ok(next)) = attempts.join_next().await
    {
        result = next;
    }
    result
}

fn build_transport_config(keep_alive: Option<Duration>) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM_BYTES);
    let mut config = TransportConfig::default();
    config
        // One stream for the hello. An established connection raises the limit.
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window((2u32 << 20).into())
        .initial_rtt(Duration::from_millis(50))
        .mtu_discovery_config(Some(discovery))
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
        .keep_alive_interval(keep_alive);
    Arc::new(config)
}

/// A connection to the expected server on which no hello has been sent yet.
pub struct OutgoingHandshake {
    pub server: Identity,
    version: Version,
    connection: quinn::Connection,
}

impl OutgoingHandshake {
    /// Caps the connection's format version at `max_version`, even if both programs support a newer
    /// one.
    pub fn limit_version(self, max_version: Version) -> Self {
        Self { version: self.version.min(max_version), ..self }
    }

    /// Returns the channel binding, which equals the server's
    /// [`IncomingHandshake::get_channel_binding`].
    pub fn get_channel_binding(&self) -> [u8; 32] {
        export_channel_binding(&self.connection)
    }

    pub async fn send_hello<Reply: DeserializeOwned, Out, In>(
        self,
        hello: &impl Serialize,
    ) -> Result<(Reply, Connection<Out>, MessageReceiver<In>), ConnectionError> {
        let (send, receive) = self.connection.open_bi().await?;
        let mut stream = tokio::io::join(receive, send);
        let reply = async {
            frames::write_handshake_header_and_frame(&mut stream, self.version, hello).await?;
            let version = frames::read_handshake_header(&mut stream).await?.min(self.version);
            let reply: Result<Reply, String> =
                frames::read_with_max_version(&mut stream, version).await?;
            Ok((version, reply))
        };
        let (version, reply) =
            reply.await.map_err(|error| to_connection_error(&self.connection, error))?;
        let response = reply.map_err(|reason| ConnectionError::Rejected(sanitize_text(&reason)))?;
        let (established, receiver) =
            connection::establish_connection(self.connection, stream, version, Some(&self.server));
        Ok((response, established, receiver))
    }
}

/// The initial packet of a connection. Dropping it refuses the connection.
pub struct IncomingConnection(quinn::Incoming);

impl IncomingConnection {
    pub fn get_remote_address(&self) -> SocketAddr {
        self.0.remote_address()
    }

    /// Returns `self` if the source address is validated. Otherwise sends a QUIC retry and returns
    /// `None`.
    pub fn validate_address(self) -> Option<Self> {
        if self.0.remote_address_validated() {
            return Some(self);
        }
        let _ = self.0.retry();
        None
    }

    /// Completes the TLS handshake and accepts the hello stream. Rejects a certificate that fails
    /// verification.
    pub async fn start_handshake(self) -> Result<IncomingHandshake, ConnectionError> {
        let opened = async {
            let connection = self.0.await?;
            let (send, receive) = connection.accept_bi().await?;
            Ok::<_, ConnectionError>((connection, tokio::io::join(receive, send)))
        };
        let opened = timeout(HELLO_TIMEOUT, opened).await;
        let (connection, stream) = opened.map_err(|_| ConnectionError::TimedOut)??;
        let version = tls::get_negotiated_version(&connection);
        let mut handshake = IncomingHandshake { identity: None, version, connection, stream };
        match tls::identify_peer(&handshake.connection) {
            Ok(identity) => handshake.identity = identity,
            Err(error) => {
                handshake.reject_hello(&error).await;
                return Err(error.into());
            }
        }
        Ok(handshake)
    }
}

/// An incoming connection that is waiting for the reply to its hello.
pub struct IncomingHandshake {
    /// `None` if the client presented no certificate.
    pub identity: Option<Identity>,
    version: Version,
    connection: quinn::Connection,
    stream: Stream,
}

impl IncomingHandshake {
    /// Reads the hello. On error, pass the error to [`reject_hello`](Self::reject_hello) so that
    /// the client receives the local version.
    pub async fn read_hello<Hello: DeserializeOwned>(&mut self) -> Result<Hello, ConnectionError> {
        let hello = async {
            self.version = frames::read_handshake_header(&mut self.stream).await?.min(self.version);
            let length = frames::read_length(&mut self.stream).await?;
            if length > MAX_HELLO_BYTES {
                let cause =
                    format!("a hello of {length} bytes exceeds the limit of {MAX_HELLO_BYTES}");
                return Err(FrameError::Io(io::Error::other(cause)));
            }
            let body = frames::read_body(&mut self.stream, length).await?;
            Ok(codec::decode_up_to(&body, self.version)?)
        };
        let hello = timeout(HELLO_TIMEOUT, hello).await.map_err(|_| ConnectionError::TimedOut)?;
        hello.map_err(|error| to_connection_error(&self.connection, error))
    }

    pub fn get_remote_address(&self) -> SocketAddr {
        self.connection.remote_address()
    }

    /// The connection's format version. Final only after the hello has been read.
    pub fn version(&self) -> Version {
        self.version
    }

    /// See [`OutgoingHandshake::limit_version`].
    pub fn limit_version(self, max_version: Version) -> Self {
        Self { version: self.version.min(max_version), ..self }
    }

    pub fn get_channel_binding(&self) -> [u8; 32] {
        export_channel_binding(&self.connection)
    }

    /// Returns when the client has closed the connection.
    pub async fn wait_until_closed(&self) {
        self.connection.closed().await;
    }

    pub async fn accept<Out, In>(
        mut self,
        response: &impl Serialize,
    ) -> Result<(Connection<Out>, MessageReceiver<In>), ConnectionError> {
        frames::write_handshake_header_and_frame(
            &mut self.stream,
            self.version,
            &Ok::<_, ()>(response),
        )
        .await?;
        Ok(connection::establish_connection(
            self.connection,
            self.stream,
            self.version,
            self.identity.as_ref(),
        ))
    }

    /// Sends `reply` and ends the connection.
    pub async fn send_final_reply(mut self, reply: Result<impl Serialize, impl ToString>) {
        let reply = reply.map_err(|error| error.to_string());
        if frames::write_handshake_header_and_frame(&mut self.stream, self.version, &reply)
            .await
            .is_ok()
        {
            // Wait for the client to close: closing first could discard the reply.
            let _ = timeout(HELLO_TIMEOUT, self.connection.closed()).await;
        }
    }

    pub async fn reject_hello(self, reason: impl ToString) {
        self.send_final_reply(Err::<(), _>(reason)).await;
    }
}

/// Tests with input that only a faulty or newer version would send.
#[cfg(test)]
mod tests {
    use hansa_model::frame;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::CertificateAuthority;

    async fn connect_and_send(bytes: &[u8]) -> (quinn::Connection, Stream, IncomingHandshake) {
        let ca = CertificateAuthority::generate_self_signed(&"brno".parse().unwrap()).unwrap();
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let endpoint =
            Endpoint::listen(socket, &ca.generate_replica_credentials().unwrap(), [0; 32]).unwrap();
        let client = async {
            let address = endpoint.get_local_address().unwrap().to_string();
            let connection = endpoint.connect_quic(&address).await.unwrap();
            let (send, receive) = connection.open_bi().await.unwrap();
            let mut stream = tokio::io::join(receive, send);
            stream.write_all(bytes).await.unwrap();
            (connection, stream)
        };
        let server = async { endpoint.accept().await.unwrap().start_handshake().await.unwrap() };
        let ((connection, stream), handshake) = tokio::join!(client, server);
        (connection, stream, handshake)
    }

    #[tokio::test]
    async fn version_mismatch_reports_versions_to_both_sides() {
        let (_connection, mut stream, mut handshake) =
            connect_and_send(b"HNSA\x63\0anything").await;
        let error = handshake.read_hello::<()>().await.unwrap_err();
        let expected_suffix =
            format!("version 99, and the local endpoint uses version {}", Version::CURRENT);
        assert!(error.to_string().ends_with(&expected_suffix), "{error}");
        tokio::spawn(handshake.reject_hello(error));
        frames::read_handshake_header(&mut stream).await.unwrap();
    }

    #[tokio::test]
    async fn frame_newer_than_negotiated_version_closes_connection() {
        let mut bytes = [&frame::HANDSHAKE_HEADER[..], &[0; 4]].concat();
        frame::append_frame_in_version(&7u32, Version(2), &mut bytes).unwrap();
        let (_connection, _stream, mut handshake) = connect_and_send(&bytes).await;
        handshake.read_hello::<()>().await.unwrap();
        let (connection, mut receiver) = handshake.accept::<(), u32>(&()).await.unwrap();
        assert_eq!(connection.version(), Version::FIRST);
        let error = receiver.receive().await.unwrap_err().to_string();
        assert!(error.contains("format version 2") && connection.is_closed(), "{error}");
    }

    #[tokio::test]
    async fn oversized_frame_closes_connection_with_reason() {
        let bytes = [&frame::HANDSHAKE_HEADER[..], &[0; 4], &u32::MAX.to_le_bytes()].concat();
        let (connection, _stream, mut handshake) = connect_and_send(&bytes).await;
        handshake.read_hello::<()>().await.unwrap();
        let (_, mut receiver) = handshake.accept::<(), ()>(&()).await.unwrap();
        assert!(matches!(
            receiver.receive().await,
            Err(ConnectionError::Frame(FrameError::TooLarge(_)))
        ));
        let reason = ConnectionError::from(connection.closed().await).to_string();
        assert!(reason.contains("a frame of 4294967295 bytes exceeds the limit"), "{reason}");
    }
}
