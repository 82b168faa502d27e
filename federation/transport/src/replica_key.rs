//! A replica's long-term secrets. Unlike the CA key, they are never sent to another host or written
//! to a backup.

use std::path::Path;

use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256;
use hpke::{Deserializable, Kem, OpModeR, OpModeS, Serializable};
use pem::Pem;
use serde::{Deserialize, Serialize};

use crate::keys::{load_pem_file, save_pem_file};
use crate::{KeyError, generate_random_bytes};

/// An HPKE (RFC 9180) key pair, for which a rotation encrypts the new CA key, and the secret of the
/// replica's QUIC stateless resets.
pub struct ReplicaKey {
    seed: [u8; 32],
    reset_secret: [u8; 32],
}

/// A secret that only the holder of one [`ReplicaKey`] can decrypt.
#[derive(Serialize, Deserialize)]
pub(crate) struct EncryptedSecret {
    encapsulated_key: Vec<u8>,
    ciphertext: Vec<u8>,
}

impl ReplicaKey {
    /// Loads the file at `path`. If it is absent, creates it with a new key and `reset_secret`.
    pub fn load_or_generate(path: &Path, reset_secret: [u8; 32]) -> Result<Self, KeyError> {
        if !path.exists() {
            let seed = Pem::new("HPKE SEED", generate_random_bytes::<32>());
            save_pem_file(path, &pem::encode_many(&[seed, Pem::new("RESET KEY", reset_secret)]))?;
        }
        load_pem_file(path, |text| {
            let blocks = pem::parse_many(text).map_err(KeyError::from_parse_error)?;
            let [seed, reset_secret] = &blocks[..] else {
                return Err(KeyError::from_parse_error("expected a seed and a reset key"));
            };
            let to_array =
                |block: &Pem| block.contents().try_into().map_err(KeyError::from_parse_error);
            Ok(Self { seed: to_array(seed)?, reset_secret: to_array(reset_secret)? })
        })
    }

    pub fn get_public_key(&self) -> Vec<u8> {
        X25519HkdfSha256::derive_keypair(&self.seed).1.to_bytes().to_vec()
    }

    pub fn reset_secret(&self) -> [u8; 32] {
        self.reset_secret
    }

    /// Returns `None` unless `secret` was encrypted for this key with the same `context`.
    pub(crate) fn decrypt_secret(
        &self,
        secret: &EncryptedSecret,
        context: &[u8],
    ) -> Option<Vec<u8>> {
        hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>(
            &OpModeR::Base,
            &X25519HkdfSha256::derive_keypair(&self.seed).0,
            &Deserializable::from_bytes(&secret.encapsulated_key).ok()?,
            context,
            &secret.ciphertext,
            &[],
        )
        .ok()
    }
}

/// Encrypts `plaintext` for the replica with `public_key`, bound to `context`.
pub(crate) fn encrypt_secret(
    public_key: &[u8],
    plaintext: &[u8],
    context: &[u8],
) -> Result<EncryptedSecret, KeyError> {
    let (encapsulated_key, ciphertext) =
        hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>(
            &OpModeS::Base,
            &Deserializable::from_bytes(public_key)?,
            context,
            plaintext,
            &[],
        )?;
    Ok(EncryptedSecret { encapsulated_key: encapsulated_key.to_bytes().to_vec(), ciphertext })
}
