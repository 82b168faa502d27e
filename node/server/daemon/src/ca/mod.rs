//! The site's CA as this replica holds it, and its rotation.

mod replica_keys;
mod requests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hansa_model::SiteName;
use hansa_transport::{
    CaGuard, CertificateAuthority, ConnectionError, Endpoint, KeyError, ReplicaKey,
};
pub(crate) use replica_keys::{poll_replicas, send_key_report};
pub(crate) use requests::{get_ca_status, rotate_ca};
use tokio::sync::watch;

pub(crate) const CA_FILE: &str = "authority.pem";
const REPLICA_KEY_FILE: &str = "replica.key";

/// The newest CA whose rotation this replica knows to be committed. It may be ahead of the
/// replica's log.
pub(crate) struct LocalCa {
    site: SiteName,
    path: PathBuf,
    current: watch::Sender<Arc<CertificateAuthority>>,
    pub replica_key: ReplicaKey,
}

impl LocalCa {
    pub fn load_from_directory(directory: &Path, address: &str) -> Result<Self, KeyError> {
        let path = directory.join(CA_FILE);
        let ca = CertificateAuthority::load_from_file(&path)?;
        // The reset secret is derived, so that it is the same after a restore or an upgrade, and
        // stored, so that it is the same after a rotation.
        let reset_secret = ca.derive_secret(&format!("reset {address}"));
        let replica_key =
            ReplicaKey::load_or_generate(&directory.join(REPLICA_KEY_FILE), reset_secret)?;
        Ok(Self {
            site: ca.site().clone(),
            path,
            current: watch::Sender::new(ca.into()),
            replica_key,
        })
    }

    pub fn site(&self) -> &SiteName {
        &self.site
    }

    pub fn get_current(&self) -> Arc<CertificateAuthority> {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<CertificateAuthority>> {
        self.current.subscribe()
    }

    /// Creates the guard of a connection to another replica, which presented `handshake_ca`.
    pub fn create_guard(&self, handshake_ca: Vec<u8>) -> CaGuard<Arc<CertificateAuthority>> {
        CaGuard::new(handshake_ca, self.subscribe(), |ca, proved_ca| ca.certificate() == proved_ca)
    }

    /// Gives `endpoint` a new key and certificate.
    pub fn renew_credentials(&self, endpoint: &Endpoint) -> Result<(), ConnectionError> {
        // The borrow is held, so that the credentials of a concurrent rotation are not replaced.
        let ca = self.current.borrow();
        endpoint.set_credentials(&ca.generate_replica_credentials()?)
    }

    /// Switches to the CA of `certificate`, which is the current one or a successor. The rotation
    /// must be committed, which is the case if another replica uses its key.
    pub fn follow_rotation(
        &self,
        certificate: &[u8],
        endpoint: &Endpoint,
    ) -> Result<(), ConnectionError> {
        let install = |current: &mut Arc<CertificateAuthority>| -> Result<_, ConnectionError> {
            if current.certificate() == certificate {
                return Ok(false);
            }
            let successor = current.follow_rotation(certificate, &self.replica_key)?;
            successor.save_to_file(&self.path)?;
            endpoint.set_credentials(&successor.generate_replica_credentials()?)?;
            tracing::info!(fingerprint = %successor.compute_fingerprint(), "installed the new CA key");
            *current = successor.into();
            Ok(true)
        };
        let mut result = Ok(false);
        self.current.send_if_modified(|current| {
            result = install(current);
            matches!(result, Ok(true))
        });
        result.map(drop)
    }
}
