//! An agent's persistent identity: its private key, its certificate and the replica addresses.

use std::path::{Path, PathBuf};
use std::{fs, io};

use hansa_model::{NodeName, SiteName, codec};
use hansa_transport::{
    ConnectionError, Credentials, Endpoint, JoinToken, JoinTokenKind, KeyError, PrivateKey,
    TokenError, write_secret_file,
};
use serde::{Deserialize, Serialize};

use crate::wire::JoinRequest;
use crate::{JoinError, redeem_token};

const KEY_FILE: &str = "node.key";
const IDENTITY_FILE: &str = "membership";

#[derive(Debug, thiserror::Error)]
pub enum ServerConnectionError {
    #[error("directory {0} has no node identity: start the agent once with a join token")]
    NotJoined(PathBuf),
    #[error("this node's certificate has expired: join again with a new token")]
    Expired,
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: String },
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    Join(#[from] JoinError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NodeIdentity {
    pub site: SiteName,
    pub node: NodeName,
    pub certificate: Vec<u8>,
    pub ca_certificate: Vec<u8>,
    pub replicas: Vec<String>,
}

pub fn has_joined(directory: &Path) -> bool {
    directory.join(IDENTITY_FILE).exists()
}

/// Joins the token's site as node `name` and stores the keys in `directory`. Idempotent.
pub async fn join_site(
    directory: &Path,
    token: &str,
    name: NodeName,
) -> Result<(), ServerConnectionError> {
    let token = JoinToken::parse(token, JoinTokenKind::Node)?;
    fs::create_dir_all(directory).map_err(|cause| build_file_error(directory, cause))?;
    let public_key = PrivateKey::load_or_generate(&directory.join(KEY_FILE))?.get_public_key();
    let endpoint = Endpoint::new_client()?;
    let request = JoinRequest::Node { name: name.clone(), public_key };
    let (certificate, ca_certificate) = redeem_token(&endpoint, &token, request).await?;
    NodeIdentity {
        site: token.site,
        node: name,
        certificate,
        ca_certificate,
        replicas: token.addresses,
    }
    .save_to_directory(directory)
}

impl NodeIdentity {
    pub fn load_from_directory(directory: &Path) -> Result<Self, ServerConnectionError> {
        let path = directory.join(IDENTITY_FILE);
        let bytes = fs::read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => ServerConnectionError::NotJoined(directory.into()),
            _ => build_file_error(&path, cause),
        })?;
        // Skip the version prefix. The body encodes its own version; only version 1 reads the
        // prefix.
        let body = bytes.get(size_of::<u16>()..).unwrap_or_default();
        codec::decode(body).map_err(|cause| build_file_error(&path, cause))
    }

    pub fn save_to_directory(&self, directory: &Path) -> Result<(), ServerConnectionError> {
        let path = directory.join(IDENTITY_FILE);
        let mut bytes = codec::get_required_version(self).0.to_le_bytes().to_vec();
        codec::encode_into(self, &mut bytes);
        write_secret_file(&path, &bytes).map_err(|cause| build_file_error(&path, cause))
    }

    pub fn load_credentials(&self, directory: &Path) -> Result<Credentials, ServerConnectionError> {
        let key = PrivateKey::load_from_file(&directory.join(KEY_FILE))?;
        let credentials = key.to_credentials(self.certificate.clone(), self.ca_certificate.clone());
        match credentials.verify_identity() {
            Ok(_) => Ok(credentials),
            Err(KeyError::Expired) => Err(ServerConnectionError::Expired),
            Err(error) => Err(error.into()),
        }
    }
}

fn build_file_error(path: &Path, cause: impl ToString) -> ServerConnectionError {
    ServerConnectionError::File { path: path.into(), cause: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_identity_format_matches_golden_file() {
        hansa_golden::check_format::<NodeIdentity>("agent-membership");
    }

    #[test]
    fn version_1_identity_file_loads() {
        let directory = tempfile::tempdir().unwrap();
        hansa_golden::unpack_sites(hansa_model::Version::FIRST, directory.path());
        let identity =
            NodeIdentity::load_from_directory(&directory.path().join("grid/site1/site1-n1"))
                .unwrap();
        assert_eq!((identity.site.as_str(), identity.node.as_str()), ("site1", "site1-n1"));
        assert_eq!(identity.replicas, ["127.0.0.1:26446"]);
    }
}
