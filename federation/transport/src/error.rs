//! Error types for keys, join tokens and connections.

use std::io;
use std::path::PathBuf;

use hansa_model::frame::FrameError;

use crate::JoinTokenKind;

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: String },
    #[error("malformed key or certificate: {0}")]
    Malformed(String),
    #[error("the certificate has expired")]
    Expired,
    #[error("the certificate was not issued by the CA in its chain: {0}")]
    Unverified(rustls::Error),
    #[error("cannot issue a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot encrypt the CA key for a replica: {0}")]
    Encrypt(#[from] hpke::HpkeError),
    #[error("the CA certificate is not a successor of the pinned CA certificate")]
    NotSuccessor,
    #[error(
        "the site's CA was rotated, and its key is not encrypted for this replica's replica.key: \
         remove this replica, empty its directory and join it with a new token"
    )]
    NotRecipient,
}

impl KeyError {
    pub(crate) fn from_parse_error(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("invalid join token: expected the prefix \"hansa1-\"")]
    BadPrefix,
    #[error("the token is truncated or mistyped: copy the complete token again")]
    BadChecksum,
    #[error("this token is for {found}, and one for {expected} is needed")]
    WrongKind { found: JoinTokenKind, expected: JoinTokenKind },
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("cannot resolve the address: {0}")]
    Resolve(io::Error),
    #[error("the connection timed out")]
    TimedOut,
    #[error(
        "the server is not a replica of the expected site: its CA certificate or role does not match"
    )]
    WrongSite,
    #[error("the remote side has not proved that it holds the key of its site's current CA")]
    CaNotProved,
    /// The remote side rejected the hello.
    #[error("{0}")]
    Rejected(String),
    #[error("the connection was closed: {0}")]
    Closed(String),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<quinn::ConnectionError> for ConnectionError {
    fn from(error: quinn::ConnectionError) -> Self {
        match error {
            quinn::ConnectionError::TimedOut => Self::TimedOut,
            quinn::ConnectionError::LocallyClosed => Self::Closed("closed locally".into()),
            quinn::ConnectionError::Reset => Self::Closed("the remote side has restarted".into()),
            quinn::ConnectionError::ApplicationClosed(close) => {
                Self::Closed(sanitize_text(&String::from_utf8_lossy(&close.reason)))
            }
            other => Self::Closed(sanitize_text(&other.to_string())),
        }
    }
}

/// Truncates remote text to 500 characters and replaces control characters, for logs and terminals.
pub(crate) fn sanitize_text(text: &str) -> String {
    text.chars().take(500).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
