//! The transport between replicas, agents and sites: QUIC with mutual TLS.
//!
//! A client calls `Endpoint::connect`, which sends a handshake header and a hello. The server calls
//! `Endpoint::accept` and `IncomingConnection::start_handshake`, then responds with a handshake
//! header and a reply through `IncomingHandshake::accept` or `IncomingHandshake::reject_hello`.
//!
//! ALPN negotiates the newest format version that both programs support. Either handshake header
//! may lower it.
//!
//! After the handshake each side holds a [`Connection`], which sends ordered messages and opens
//! byte streams, and a [`MessageReceiver`]. This crate does not interpret messages or decide trust:
//! it only reports, in an [`Identity`], which CA issued the remote certificate.

mod ca_guard;
mod connection;
mod endpoint;
mod error;
pub mod frames;
mod keys;
mod reconnect;
mod registry;
mod replica_key;
mod rotation;
mod secret_file;
mod tls;
mod token;

pub use ca_guard::CaGuard;
pub use connection::{Connection, MessageReceiver, Stream};
pub use endpoint::{
    Endpoint, ExpectedPeer, IncomingConnection, IncomingHandshake, OutgoingHandshake,
};
pub use error::{ConnectionError, KeyError, TokenError};
pub use keys::{
    CertificateAuthority, CertificateSubject, Credentials, Identity, PrivateKey, verify_signature,
};
pub use reconnect::{Backoff, TaskMap};
pub use registry::ConnectionRegistry;
pub use replica_key::ReplicaKey;
pub use rotation::{get_ca_site, is_ca_successor};
pub use secret_file::write_secret_file;
pub use tls::PROVIDER;
pub use token::{JoinToken, JoinTokenKind, Secret, generate_random_bytes};
