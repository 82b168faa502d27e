//! Initialises a server's directory for a new site, for a new replica, or from a backup.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use hansa_connection::redeem_token;
use hansa_connection::wire::{Hello, JoinRequest};
use hansa_model::policy::{Policy, PolicySource};
use hansa_model::{Epoch, SiteName};
use hansa_site::{BootstrapConfig, Site};
use hansa_store::{Store, StoreArchive};
use hansa_transport::{
    CertificateAuthority, Endpoint, ExpectedPeer, JoinToken, JoinTokenKind, Secret,
    generate_random_bytes,
};

use crate::ca::CA_FILE;
use crate::connections::ReplicaGrant;
use crate::services::read_clock;
use crate::{ServerConfig, ServerError, is_initialised, run, store_transfer};

/// Returns the path of the log and history store under the server's `directory`.
pub fn get_store_directory(directory: &Path) -> PathBuf {
    directory.join("store")
}

/// Initialises `directory` as the first replica of a new site.
pub fn init_site(
    directory: &Path,
    name: SiteName,
    policy: PolicySource,
    config: &ServerConfig,
) -> Result<(), ServerError> {
    Policy::parse(&policy)?;
    let ca = CertificateAuthority::generate_self_signed(&name)?;
    let (epoch, now, certificate) = (generate_epoch(), read_clock().wall, ca.certificate().into());
    let site = Site::from_bootstrap_config(BootstrapConfig {
        name,
        epoch,
        ca_certificate: certificate,
        policy,
        now,
    });
    initialise_directory(directory, config, |_| {
        Store::create_for_site(&get_store_directory(directory), &site)?;
        Ok(ca)
    })
}

/// Initialises `directory` as an additional replica of the token's site. It becomes a voter once it
/// runs and has caught up.
pub fn join_as_replica(
    directory: &Path,
    token: &str,
    config: &ServerConfig,
) -> Result<(), ServerError> {
    let token = JoinToken::parse(token, JoinTokenKind::Replica)?;
    initialise_directory(directory, config, |config| {
        // Check that the address can be bound before the token is consumed.
        config.bind_socket()?;
        run::build_runtime()?.block_on(enroll_replica(
            directory,
            &token,
            config.get_advertised_address()?,
        ))
    })
}

async fn enroll_replica(
    directory: &Path,
    token: &JoinToken,
    address: String,
) -> Result<CertificateAuthority, ServerError> {
    let endpoint = Endpoint::new_client()?;
    let request =
        JoinRequest::Replica { address: address.clone(), receipt: Secret::generate_random() };
    let (grant, _): (ReplicaGrant, _) = redeem_token(&endpoint, token, request).await?;
    let ca = CertificateAuthority::from_pem(&grant.ca_pem)?;
    endpoint.set_credentials(&ca.generate_replica_credentials()?)?;
    let (expected_peer, hello) =
        (ExpectedPeer::Site(ca.compute_fingerprint()), Hello::Replica { address });
    let ((), connection, _receiver) =
        endpoint.connect::<_, _, ()>(&grant.leader, expected_peer, &hello).await?;
    let archive =
        store_transfer::fetch_archive(&connection, get_store_directory(directory)).await?;
    endpoint.close("the new replica has received the store archive").await;
    Store::from_join_archive(&get_store_directory(directory), archive, grant.id)?;
    Ok(ca)
}

/// Initialises `directory` as the only replica of the site in `backup`, in a new epoch.
pub fn restore_backup(
    directory: &Path,
    backup: &Path,
    config: &ServerConfig,
) -> Result<(), ServerError> {
    let file = File::open(backup).map_err(|cause| ServerError::from_file_error(backup, cause))?;
    initialise_directory(directory, config, |_| {
        let archive =
            StoreArchive::from_reader(&get_store_directory(directory), &mut BufReader::new(file))?;
        let ca = CertificateAuthority::from_pem(&String::from_utf8_lossy(archive.attachment()))?;
        Store::from_backup(
            &get_store_directory(directory),
            archive,
            generate_epoch(),
            read_clock().wall,
        )?;
        Ok(ca)
    })
}

/// Creates the store, then saves the CA and the configuration. The store comes first because it
/// rejects a directory that is in use.
fn initialise_directory(
    directory: &Path,
    config: &ServerConfig,
    create_store: impl FnOnce(&ServerConfig) -> Result<CertificateAuthority, ServerError>,
) -> Result<(), ServerError> {
    if is_initialised(directory) {
        return Err(ServerError::AlreadyInitialised(directory.into()));
    }
    let config = config.validate_and_resolve()?;
    fs::create_dir_all(directory)
        .map_err(|cause| ServerError::from_file_error(directory, cause))?;
    create_store(&config)?.save_to_file(&directory.join(CA_FILE))?;
    config.save_to_directory(directory)
}

fn generate_epoch() -> Epoch {
    Epoch::new(read_clock().wall, u32::from_le_bytes(generate_random_bytes()))
}
