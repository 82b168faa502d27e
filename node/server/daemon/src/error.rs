//! Errors that stop a server or its setup, and errors that reject one request.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use hansa_connection::JoinError;
use hansa_model::codec::EncodeError;
use hansa_model::frame::FrameError;
use hansa_model::policy::PolicyError;
use hansa_model::{ReplicaId, RequestError, SiteName, Version};
use hansa_replica::ReplicaStorageError;
use hansa_transport::{ConnectionError, KeyError, TokenError};

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("directory {0} contains no site: run `hansa init` first, or join a site with a token")]
    NotInitialised(PathBuf),
    #[error("{0} already contains a site")]
    AlreadyInitialised(PathBuf),
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: String },
    #[error("cannot listen on {address} (UDP): {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("{0:?} is not a valid address: write HOST, HOST:PORT or [IPV6]:PORT")]
    Address(String),
    #[error("the CA was rotated during the backup: take it again")]
    CaRotatedDuringBackup,
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    Join(#[from] JoinError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(transparent)]
    Storage(#[from] ReplicaStorageError),
    #[error(transparent)]
    Web(#[from] hansa_web::WebError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl ServerError {
    pub(crate) fn from_file_error(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }
}

/// The server's state or configuration does not allow a valid request.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConflictError {
    #[error("the per-user connection limit of this site is reached")]
    TooManyConnections,
    #[error("the stream ends at this server and has no next hop")]
    NoNextHop,
    #[error(
        "{holder} has exceeded the limit of {limit} requests per second (max_request_rate); \
         try again later"
    )]
    RateExceeded { holder: String, limit: NonZeroU32 },
    #[error(
        "the response needs format version {}, and this command has version {}: \
         upgrade Hansa on this host",
        .0.required, .0.available
    )]
    ClientTooOld(EncodeError),
    #[error("the response exceeds the frame size limit, so narrow the request: {0}")]
    ResponseTooLarge(FrameError),
    #[error(
        "the site writes format version {site_version}, and the new replica supports only \
         version {version}: upgrade it first"
    )]
    ReplicaTooOld { site_version: Version, version: Version },
    #[error("the HTTP listener is not running because its port was in use; see the server log")]
    WebUnavailable,
    #[error("a backup request needs a dedicated connection")]
    BackupOnSharedConnection,
    #[error(
        "dial_out_only is set, so this site accepts no peer connections: create the invitation at the other site"
    )]
    OutboundOnly,
    #[error("the invitation is from site {0}, which has the same name as the local site")]
    InvitationFromSameSite(SiteName),
    #[error(
        "a peer named {0} already exists with a different CA certificate: remove that peer first"
    )]
    DuplicatePeerName(SiteName),
    #[error("a CA rotation needs format version {required}: first upgrade {0}", required = Version::CA_ROTATION)]
    MembersTooOld(String),
    #[error(
        "replica {0} is unreachable and has not registered its key, so it could not decrypt the \
         new CA key: start or remove it"
    )]
    ReplicaKeyUnknown(ReplicaId),
    #[error(
        "the replica.key of replica {0} is not the one that it registered: restore that file, or \
         remove the replica and join it again"
    )]
    ReplicaKeyChanged(ReplicaId),
    #[error("the audit log has no policy whose digest starts with {0:?}")]
    UnknownPolicy(String),
    #[error("the digests of several policies start with {0:?}: give more digits")]
    AmbiguousPolicy(String),
}

impl From<ConflictError> for RequestError {
    fn from(error: ConflictError) -> Self {
        Self::from_conflict(error)
    }
}
