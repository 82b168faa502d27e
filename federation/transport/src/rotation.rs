//! CA rotation. The new CA certificate contains everything that is needed to follow the rotation:
//! each earlier key's signature over the next key, and the new private key encrypted for each
//! replica.
//!
//! A pin only moves forward along those signatures, so an earlier key has no authority over a host
//! that has followed.

use hansa_model::{SiteName, codec};
use rcgen::{CustomExtension, KeyPair, PKCS_ED25519};
use serde::{Deserialize, Serialize};
use x509_parser::certificate::X509Certificate;

use crate::keys::{get_raw_public_key, get_role_and_name, is_signed_by_key, parse_certificate};
use crate::replica_key::{EncryptedSecret, encrypt_secret};
use crate::{CertificateAuthority, KeyError, ReplicaKey};

/// The OID of the non-critical X.509 extension that holds a `RotationExtension`.
const EXTENSION_OID: [u64; 3] = [2, 25, 0x68_616e_7361];
/// Domain separation prefix of a signature over the next CA's public key.
const SUCCESSOR_PREFIX: &[u8] = b"hansa successor\0";
/// The maximum number of earlier keys in a certificate, which every handshake transmits.
const MAX_PREDECESSORS: usize = 32;

#[derive(Default, Serialize, Deserialize)]
struct RotationExtension {
    /// Oldest first.
    predecessors: Vec<Predecessor>,
    encrypted_keys: Vec<EncryptedSecret>,
}

#[derive(Serialize, Deserialize)]
struct Predecessor {
    public_key: Vec<u8>,
    /// Signs the next predecessor's public key or, in the last one, the certificate's own.
    signature: Vec<u8>,
}

fn find_extension(certificate: &X509Certificate<'_>) -> Option<RotationExtension> {
    let extension = certificate
        .extensions()
        .iter()
        .find(|extension| extension.oid.iter().is_some_and(|arcs| arcs.eq(EXTENSION_OID)))?;
    codec::decode(extension.value).ok()
}

impl CertificateAuthority {
    /// Generates a new CA and returns its certificate. Only the holders of `replica_public_keys`
    /// can recover its key, with [`Self::follow_rotation`].
    pub fn generate_successor(&self, replica_public_keys: &[Vec<u8>]) -> Result<Vec<u8>, KeyError> {
        let (key, certificate) =
            (KeyPair::generate_for(&PKCS_ED25519)?, parse_certificate(self.certificate())?);
        let mut predecessors = find_extension(&certificate).unwrap_or_default().predecessors;
        predecessors.push(Predecessor {
            public_key: get_raw_public_key(&certificate).to_vec(),
            signature: self.sign_message(&[SUCCESSOR_PREFIX, key.public_key_raw()].concat()),
        });
        predecessors.drain(..predecessors.len().saturating_sub(MAX_PREDECESSORS));
        let mut encrypted_keys = Vec::new();
        for recipient in replica_public_keys {
            let encrypted = encrypt_secret(recipient, key.serialized_der(), key.public_key_raw())?;
            encrypted_keys.push(encrypted);
        }
        let content = codec::encode(&RotationExtension { predecessors, encrypted_keys });
        let extension = CustomExtension::from_oid_content(&EXTENSION_OID, content);
        Ok(Self::from_key(self.site(), key, vec![extension])?.certificate().to_vec())
    }

    /// Returns the CA of the certificate `successor`, whose key `replica_key` decrypts.
    pub fn follow_rotation(
        &self,
        successor: &[u8],
        replica_key: &ReplicaKey,
    ) -> Result<Self, KeyError> {
        if !is_ca_successor(self.certificate(), successor) {
            return Err(KeyError::NotSuccessor);
        }
        let certificate = parse_certificate(successor)?;
        for encrypted in find_extension(&certificate).unwrap_or_default().encrypted_keys {
            if let Some(key) =
                replica_key.decrypt_secret(&encrypted, get_raw_public_key(&certificate))
            {
                return Self::from_der(&key, successor);
            }
        }
        Err(KeyError::NotRecipient)
    }

    /// Whether this CA was created by a rotation.
    pub fn has_predecessor(&self) -> bool {
        parse_certificate(self.certificate()).is_ok_and(|parsed| find_extension(&parsed).is_some())
    }
}

/// Returns the site name in `ca_certificate`. Any CA can state any name.
pub fn get_ca_site(ca_certificate: &[u8]) -> Result<SiteName, KeyError> {
    let certificate = parse_certificate(ca_certificate)?;
    get_role_and_name(&certificate).1.parse().map_err(KeyError::from_parse_error)
}

/// Whether one or more rotations lead from the CA certificate `pinned` to `candidate`.
pub fn is_ca_successor(pinned: &[u8], candidate: &[u8]) -> bool {
    let (Ok(pinned), Ok(candidate)) = (parse_certificate(pinned), parse_certificate(candidate))
    else {
        return false;
    };
    let predecessors = find_extension(&candidate).unwrap_or_default().predecessors;
    let is_pinned =
        |predecessor: &Predecessor| predecessor.public_key == get_raw_public_key(&pinned);
    let Some(first_index) = predecessors.iter().rposition(is_pinned) else { return false };
    let candidate_key = get_raw_public_key(&candidate);
    for (index, predecessor) in predecessors.iter().enumerate().skip(first_index) {
        let next_key = predecessors.get(index + 1).map_or(candidate_key, |next| &next.public_key);
        let message = [SUCCESSOR_PREFIX, next_key].concat();
        if !is_signed_by_key(&predecessor.public_key, &message, &predecessor.signature) {
            return false;
        }
    }
    let (signed_bytes, signature) =
        (candidate.tbs_certificate.as_ref(), &candidate.signature_value);
    get_role_and_name(&pinned) == get_role_and_name(&candidate)
        && is_signed_by_key(candidate_key, signed_bytes, &signature.data)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_replica_key() -> ReplicaKey {
        let directory = tempfile::tempdir().unwrap();
        ReplicaKey::load_or_generate(&directory.path().join("replica.key"), [0; 32]).unwrap()
    }

    fn generate_ca() -> CertificateAuthority {
        CertificateAuthority::generate_self_signed(&"brno".parse().unwrap()).unwrap()
    }

    fn rotate_ca(ca: &CertificateAuthority, key: &ReplicaKey) -> CertificateAuthority {
        ca.follow_rotation(&ca.generate_successor(&[key.get_public_key()]).unwrap(), key).unwrap()
    }

    #[test]
    fn pin_moves_forward_only() {
        let (key, first) = (generate_replica_key(), generate_ca());
        let second = rotate_ca(&first, &key);
        let (third, fork) = (rotate_ca(&second, &key), rotate_ca(&first, &key));
        let unrelated = rotate_ca(&generate_ca(), &key);
        let is_successor = |pinned: &CertificateAuthority, candidate: &CertificateAuthority| {
            is_ca_successor(pinned.certificate(), candidate.certificate())
        };
        assert!(is_successor(&first, &second) && is_successor(&first, &third));
        for candidate in [&first, &second, &fork, &unrelated] {
            assert!(!is_successor(&second, candidate));
        }
        let identity = third.generate_replica_credentials().unwrap().verify_identity().unwrap();
        assert_eq!(identity.ca_certificate, third.certificate());
    }

    #[test]
    fn copied_or_modified_extension_is_rejected() {
        let (key, first) = (generate_replica_key(), generate_ca());
        let second = rotate_ca(&first, &key);
        let content = codec::encode(
            &find_extension(&parse_certificate(second.certificate()).unwrap()).unwrap(),
        );
        let extension = CustomExtension::from_oid_content(&EXTENSION_OID, content);
        let other_key = KeyPair::generate_for(&PKCS_ED25519).unwrap();
        let copy =
            CertificateAuthority::from_key(first.site(), other_key, vec![extension]).unwrap();
        assert!(!is_ca_successor(first.certificate(), copy.certificate()));
        let mut modified = second.certificate().to_vec();
        // Byte 20 is part of the serial number.
        modified[20] ^= 1;
        assert!(!is_ca_successor(first.certificate(), &modified));
    }

    #[test]
    fn only_listed_replicas_recover_the_new_key() {
        let (member, removed, ca) = (generate_replica_key(), generate_replica_key(), generate_ca());
        let successor = ca.generate_successor(&[member.get_public_key()]).unwrap();
        assert!(matches!(ca.follow_rotation(&successor, &removed), Err(KeyError::NotRecipient)));
        assert_eq!(ca.follow_rotation(&successor, &member).unwrap().certificate(), successor);
    }

    #[test]
    fn certificate_lists_at_most_max_predecessors() {
        let (key, mut cas) = (generate_replica_key(), vec![generate_ca()]);
        for index in 0..=MAX_PREDECESSORS {
            cas.push(rotate_ca(&cas[index], &key));
        }
        let latest = cas[MAX_PREDECESSORS + 1].certificate();
        assert!(is_ca_successor(cas[1].certificate(), latest));
        assert!(!is_ca_successor(cas[0].certificate(), latest));
    }
}
