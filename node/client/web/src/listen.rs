//! The HTTP listener. A non-loopback address requires TLS, since bearer tokens would otherwise be
//! sent in plaintext.

use std::future::{Ready, ready};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum_server::Handle;
use axum_server::accept::Accept;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use hansa_model::TimestampMs;
use hyper_util::rt::TokioTimer;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::HttpBackend;

/// Time limit for a client to send a request's headers.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: usize = 2048;

/// `[web]` in `server.toml`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct WebConfig {
    /// The listen address. Defaults to loopback, on the TCP port with the same number as the
    /// server's UDP port.
    pub listen: Option<SocketAddr>,
    /// Paths of the PEM certificate chain and its private key.
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// The URL that browsers use, if it differs from the server's own address.
    pub url: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum WebError {
    #[error(
        "web.listen address {0} is not loopback and requires TLS: set web.certificate and web.key"
    )]
    NeedsTls(SocketAddr),
    #[error("web.certificate and web.key must be set together")]
    IncompleteTlsConfig,
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("the HTTP server cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
}

pub struct HttpListener {
    socket: TcpListener,
    tls: Option<ServerConfig>,
    pub url: String,
    /// Expiry time of the TLS certificate.
    pub certificate_expiry: Option<TimestampMs>,
}

impl WebConfig {
    pub fn validate_tls_settings(&self) -> Result<(), WebError> {
        match (self.listen, self.certificate.is_some(), self.key.is_some()) {
            (_, true, false) | (_, false, true) => Err(WebError::IncompleteTlsConfig),
            (Some(address), false, _) if !address.ip().is_loopback() => {
                Err(WebError::NeedsTls(address))
            }
            _ => Ok(()),
        }
    }

    /// Binds the listener. `host` and `port` are the server's, and provide the defaults.
    pub fn bind_listener(&self, host: &str, port: u16) -> Result<HttpListener, WebError> {
        self.validate_tls_settings()?;
        let files = self.certificate.as_deref().zip(self.key.as_deref());
        let (tls, certificate_expiry) =
            files.map(|(chain, key)| load_tls_config(chain, key)).transpose()?.unzip();
        let address = self.listen.unwrap_or(([127, 0, 0, 1], port).into());
        let bound = TcpListener::bind(address).and_then(|socket| {
            socket.set_nonblocking(true)?;
            Ok((socket.local_addr()?, socket))
        });
        let (address, socket) = bound.map_err(|cause| WebError::Listen { address, cause })?;
        let url = self.url.clone().unwrap_or_else(|| match tls {
            Some(_) => format!("https://{host}:{}", address.port()),
            None => format!("http://{address}"),
        });
        Ok(HttpListener { socket, tls, url: url.trim_end_matches('/').into(), certificate_expiry })
    }
}

fn load_tls_config(
    chain_file: &Path,
    key_file: &Path,
) -> Result<(ServerConfig, TimestampMs), WebError> {
    let file_error = |path: &Path, cause: &dyn ToString| WebError::File {
        path: path.into(),
        cause: cause.to_string(),
    };
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_file_iter(chain_file).and_then(Iterator::collect);
    let chain = chain.map_err(|cause| file_error(chain_file, &cause))?;
    let leaf =
        chain.first().ok_or_else(|| file_error(chain_file, &"the file contains no certificate"))?;
    let (_, leaf) = x509_parser::parse_x509_certificate(leaf)
        .map_err(|cause| file_error(chain_file, &cause))?;
    let expires_at = TimestampMs::from_secs(leaf.validity().not_after.timestamp());
    let key =
        PrivateKeyDer::from_pem_file(key_file).map_err(|cause| file_error(key_file, &cause))?;
    let config = ServerConfig::builder_with_provider(hansa_transport::PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    Ok((config.map_err(|cause| file_error(key_file, &cause))?, expires_at))
}

/// Rejects connections beyond `MAX_CONNECTIONS`, since opening one requires no token.
#[derive(Clone)]
struct ConnectionLimiter(Handle<SocketAddr>);

impl<Service> Accept<TcpStream, Service> for ConnectionLimiter {
    type Stream = TcpStream;
    type Service = Service;
    type Future = Ready<io::Result<(TcpStream, Service)>>;

    fn accept(&self, stream: TcpStream, service: Service) -> Self::Future {
        ready(match self.0.connection_count() {
            ..MAX_CONNECTIONS => stream.set_nodelay(true).map(|()| (stream, service)),
            _ => Err(io::ErrorKind::ConnectionRefused.into()),
        })
    }
}

impl HttpListener {
    pub async fn serve_requests(self, backend: Arc<dyn HttpBackend>) -> io::Result<()> {
        let service =
            crate::build_router(backend).into_make_service_with_connect_info::<SocketAddr>();
        let mut server = axum_server::from_tcp(self.socket)?;
        server
            .http_builder()
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_READ_TIMEOUT);
        let limiter = ConnectionLimiter(Handle::new());
        let server = server.handle(limiter.0.clone()).acceptor(limiter);
        match self.tls.map(|tls| RustlsAcceptor::new(RustlsConfig::from_config(tls.into()))) {
            Some(tls) => server.map(|inner| tls.acceptor(inner)).serve(service).await,
            None => server.serve(service).await,
        }
    }
}
