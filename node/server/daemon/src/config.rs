//! `server.toml`: settings specific to one replica's host. All other settings are in the site's
//! policy.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use hansa_transport::{generate_random_bytes, write_secret_file};
use serde::{Deserialize, Serialize};

use crate::ServerError;

pub const DEFAULT_PORT: u16 = 7463;
const CONFIG_FILE: &str = "server.toml";
/// The ports chosen automatically. They are below the kernel's ephemeral range, whose ports could
/// be assigned to other processes while the server is down.
const AUTO_PORT_RANGE: Range<u16> = 12_000..32_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ServerConfig {
    /// The listen address. With port 0, a free port is chosen at initialisation and saved.
    pub listen: SocketAddr,
    /// `HOST[:PORT]` to which others connect. Defaults to the listen address, or the hostname.
    pub advertise: Option<String>,
    /// Path of the command socket. Defaults to `server.sock` in the server's directory.
    pub socket: Option<PathBuf>,
    /// Whether other sites cannot connect to the local site, in which case no address is advertised
    /// to them.
    pub dial_out_only: bool,
    /// Keytab with the key of `hansa/HOST`. Defaults to the Kerberos library's default keytab.
    pub keytab: Option<PathBuf>,
    pub web: hansa_web::WebConfig,
}

impl Default for ServerConfig {
    fn default() -> Self {
        let listen = (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into();
        let web = hansa_web::WebConfig::default();
        Self { listen, advertise: None, socket: None, dial_out_only: false, keytab: None, web }
    }
}

/// Checks for `server.toml`, which initialisation writes last.
pub fn is_initialised(directory: &Path) -> bool {
    directory.join(CONFIG_FILE).exists()
}

impl ServerConfig {
    pub fn load_from_directory(directory: &Path) -> Result<Self, ServerError> {
        let path = directory.join(CONFIG_FILE);
        let text = fs::read_to_string(&path).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => ServerError::NotInitialised(directory.into()),
            _ => ServerError::from_file_error(&path, cause),
        })?;
        toml::from_str(&text).map_err(|cause| ServerError::from_file_error(&path, cause))
    }

    pub fn save_to_directory(&self, directory: &Path) -> Result<(), ServerError> {
        let path = directory.join(CONFIG_FILE);
        let text =
            toml::to_string(self).map_err(|cause| ServerError::from_file_error(&path, cause))?;
        write_secret_file(&path, text.as_bytes())
            .map_err(|cause| ServerError::from_file_error(&path, cause))
    }

    /// Returns a validated copy with port 0 replaced by a free port and all paths made absolute.
    pub(crate) fn validate_and_resolve(&self) -> Result<Self, ServerError> {
        self.web.validate_tls_settings()?;
        let mut config = self.clone();
        if self.listen.port() == 0 {
            config.listen = find_free_port(self.listen.ip())
                .map_err(|cause| ServerError::Listen { address: self.listen, cause })?;
        }
        config.socket = self.socket.as_deref().map(std::path::absolute).transpose()?;
        config.keytab = self.keytab.as_deref().map(std::path::absolute).transpose()?;
        config.get_advertised_address().map(|_| config)
    }

    /// Returns the `host:port` at which others connect to this replica.
    pub fn get_advertised_address(&self) -> Result<String, ServerError> {
        let host = match &self.advertise {
            Some(advertised) => advertised.clone(),
            None if self.listen.ip().is_unspecified() => {
                nix::unistd::gethostname().map_err(io::Error::from)?.to_string_lossy().into()
            }
            None => self.listen.to_string(),
        };
        normalize_address(&host, self.listen.port())
    }

    pub(crate) fn bind_socket(&self) -> Result<UdpSocket, ServerError> {
        UdpSocket::bind(self.listen)
            .map_err(|cause| ServerError::Listen { address: self.listen, cause })
    }
}

fn find_free_port(ip: IpAddr) -> io::Result<SocketAddr> {
    // A port is not bound until its server starts, so a counter keeps one process from choosing it
    // twice.
    static NEXT_PORT_OFFSET: LazyLock<AtomicUsize> =
        LazyLock::new(|| usize::from(u16::from_le_bytes(generate_random_bytes())).into());
    for _ in AUTO_PORT_RANGE {
        let port = AUTO_PORT_RANGE.start
            + (NEXT_PORT_OFFSET.fetch_add(1, Ordering::Relaxed) % AUTO_PORT_RANGE.len()) as u16;
        // The HTTP listener uses the TCP port with the same number.
        let http_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        match http_listener.and_then(|_| UdpSocket::bind((ip, port))) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return bound?.local_addr(),
        }
    }
    Err(ErrorKind::AddrInUse.into())
}

/// Normalizes `address` to `host:port`, using `default_port` if it has no port.
pub(crate) fn normalize_address(address: &str, default_port: u16) -> Result<String, ServerError> {
    let invalid_address = || ServerError::Address(address.into());
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') && address.parse::<IpAddr>().is_err() => {
            (host, port.parse().ok().filter(|port| *port != 0).ok_or_else(invalid_address)?)
        }
        _ => (address, default_port),
    };
    let is_hostname_char = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => Err(invalid_address()),
        Ok(ip) => Ok(SocketAddr::new(ip, port).to_string()),
        Err(_) if !host.is_empty() && host.chars().all(is_hostname_char) => {
            Ok(format!("{host}:{port}"))
        }
        Err(_) => Err(invalid_address()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalize_address_adds_default_port_and_rejects_invalid_input() {
        for (input, expected) in [
            ("brno.example.org", "brno.example.org:7"),
            ("brno:9", "brno:9"),
            ("10.0.0.1", "10.0.0.1:7"),
            ("fd00::1", "[fd00::1]:7"),
            ("[fd00::1]", "[fd00::1]:7"),
            ("[fd00::1]:9", "[fd00::1]:9"),
        ] {
            assert_eq!(normalize_address(input, 7).unwrap(), expected);
        }
        for invalid in ["", ":9", "brno:", "brno:0", "brno:70000", "0.0.0.0", "http://brno", "a b"]
        {
            assert!(normalize_address(invalid, 7).is_err(), "{invalid}");
        }
    }

    #[test]
    fn load_accepts_bom_and_crlf_and_reports_unknown_key() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(CONFIG_FILE), "\u{feff}listen = \"127.0.0.1:9\"\r\n\r\n")
            .unwrap();
        assert_eq!(
            ServerConfig::load_from_directory(directory.path())
                .unwrap()
                .get_advertised_address()
                .unwrap(),
            "127.0.0.1:9"
        );
        fs::write(directory.path().join(CONFIG_FILE), "\nlisen = 1").unwrap();
        let error = ServerConfig::load_from_directory(directory.path()).unwrap_err().to_string();
        assert!(error.contains("line 2") && error.contains("lisen"), "{error}");
    }
}
