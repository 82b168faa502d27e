//! A site's certificate authority, and the certificates that it issues to replicas and nodes.
//!
//! Any CA can write any name into a certificate, so the site is identified by the CA that verifies
//! the certificate, never by a name in it.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use hansa_model::{Digest, NodeName, SiteName};
use pem::Pem;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ED25519, PublicKeyData, SerialNumber, SigningKey,
    SubjectPublicKeyInfo,
};
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, RootCertStore};
use x509_parser::certificate::X509Certificate;

use crate::{KeyError, generate_random_bytes, get_ca_site, tls, write_secret_file};

const DAY: Duration = Duration::from_secs(86_400);
/// Domain separation prefix, so that a signed record is never valid as a certificate.
const RECORD_PREFIX: &[u8] = b"hansa record\0";

/// The subject of an issued certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CertificateSubject {
    Replica,
    Node(NodeName),
}

/// A site's root CA. Its certificate never expires, because peers and nodes pin it until a rotation
/// replaces it.
pub struct CertificateAuthority {
    site: SiteName,
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

impl CertificateAuthority {
    /// Validity period of an issued certificate.
    pub const VALIDITY_PERIOD: Duration = DAY.saturating_mul(365);

    pub fn generate_self_signed(site: &SiteName) -> Result<Self, KeyError> {
        Self::from_key(site, KeyPair::generate_for(&PKCS_ED25519)?, Vec::new())
    }

    /// Creates a CA with a new self-signed certificate for `key`.
    pub(crate) fn from_key(
        site: &SiteName,
        key: KeyPair,
        extensions: Vec<CustomExtension>,
    ) -> Result<Self, KeyError> {
        let mut params = build_certificate_params("site", site.as_str());
        params.custom_extensions = extensions;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let certificate = params.self_signed(&key)?.into();
        Ok(Self { site: site.clone(), certificate, issuer: Issuer::new(params, key) })
    }

    pub fn from_pem(text: &str) -> Result<Self, KeyError> {
        let blocks = pem::parse_many(text).map_err(KeyError::from_parse_error)?;
        let [key, certificate] = &blocks[..] else {
            return Err(KeyError::from_parse_error("expected a key and a certificate"));
        };
        Self::from_der(key.contents(), certificate.contents())
    }

    pub(crate) fn from_der(key: &[u8], certificate: &[u8]) -> Result<Self, KeyError> {
        let site = get_ca_site(certificate)?;
        let certificate = CertificateDer::from(certificate.to_vec());
        let issuer = Issuer::from_ca_cert_der(&certificate, KeyPair::try_from(key)?)?;
        Ok(Self { site, certificate, issuer })
    }

    /// Encodes the private key and the certificate as PEM.
    pub fn to_pem(&self) -> String {
        let key = Pem::new("PRIVATE KEY", self.issuer.key().serialized_der());
        pem::encode_many(&[key, Pem::new("CERTIFICATE", self.certificate())])
    }

    pub fn load_from_file(path: &Path) -> Result<Self, KeyError> {
        load_pem_file(path, Self::from_pem)
    }

    pub fn save_to_file(&self, path: &Path) -> Result<(), KeyError> {
        save_pem_file(path, &self.to_pem())
    }

    pub fn site(&self) -> &SiteName {
        &self.site
    }

    /// The CA certificate in DER.
    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    /// Returns the certificate digest that peers and nodes pin.
    pub fn compute_fingerprint(&self) -> Digest {
        Digest::from_content(&self.certificate)
    }

    /// Issues a certificate for `public_key`, a DER SubjectPublicKeyInfo.
    pub fn issue_certificate(
        &self,
        subject: &CertificateSubject,
        public_key: &[u8],
        expires_at: SystemTime,
    ) -> Result<Vec<u8>, KeyError> {
        // `not_before` keeps its default far in the past, so that a host with a slow clock accepts
        // the certificate.
        let mut params = match subject {
            CertificateSubject::Replica => build_certificate_params("replica", self.site.as_str()),
            CertificateSubject::Node(name) => build_certificate_params("node", name.as_str()),
        };
        params.not_after = expires_at.into();
        let key = SubjectPublicKeyInfo::from_der(public_key)?;
        Ok(params.signed_by(&key, &self.issuer)?.der().to_vec())
    }

    /// Generates a key and certificate for a replica. They are kept only in memory.
    pub fn generate_replica_credentials(&self) -> Result<Credentials, KeyError> {
        let key = PrivateKey::generate_ed25519()?;
        let expires_at = SystemTime::now() + Self::VALIDITY_PERIOD;
        let certificate = self.issue_certificate(
            &CertificateSubject::Replica,
            &key.get_public_key(),
            expires_at,
        )?;
        Ok(key.to_credentials(certificate, self.certificate.to_vec()))
    }

    /// Signs `bytes` for [`verify_signature`].
    pub fn sign_record(&self, bytes: &[u8]) -> Vec<u8> {
        self.sign_message(&[RECORD_PREFIX, bytes].concat())
    }

    /// Signs `message`, which must start with a domain separation prefix.
    pub(crate) fn sign_message(&self, message: &[u8]) -> Vec<u8> {
        self.issuer.key().sign(message).expect("Ed25519 signs any message")
    }

    /// Derives a secret for `purpose` from the CA key. It is stable across restarts.
    pub fn derive_secret(&self, purpose: &str) -> [u8; 32] {
        let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, self.issuer.key().serialized_der());
        let tag = ring::hmac::sign(&key, purpose.as_bytes());
        std::array::from_fn(|index| tag.as_ref()[index])
    }
}

/// Whether `signature` over `bytes` was made with the key of `ca_certificate`.
pub fn verify_signature(ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool {
    is_signed_by_ca(ca_certificate, &[RECORD_PREFIX, bytes].concat(), signature)
}

pub(crate) fn is_signed_by_ca(ca_certificate: &[u8], message: &[u8], signature: &[u8]) -> bool {
    parse_certificate(ca_certificate).is_ok_and(|certificate| {
        is_signed_by_key(get_raw_public_key(&certificate), message, signature)
    })
}

pub(crate) fn is_signed_by_key(raw_public_key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ED25519, raw_public_key).verify(message, signature).is_ok()
}

pub(crate) fn get_raw_public_key<'a>(certificate: &'a X509Certificate<'_>) -> &'a [u8] {
    &certificate.public_key().subject_public_key.data
}

/// The private key of a replica or node. It is never sent to another host.
pub struct PrivateKey(KeyPair);

impl PrivateKey {
    pub fn generate_ed25519() -> Result<Self, KeyError> {
        Ok(Self(KeyPair::generate_for(&PKCS_ED25519)?))
    }

    /// Loads the key at `path`, generating it if absent, so that a retried join presents the same
    /// key.
    pub fn load_or_generate(path: &Path) -> Result<Self, KeyError> {
        if !path.exists() {
            save_pem_file(path, &Self::generate_ed25519()?.0.serialize_pem())?;
        }
        Self::load_from_file(path)
    }

    pub fn load_from_file(path: &Path) -> Result<Self, KeyError> {
        load_pem_file(path, |text| Ok(Self(KeyPair::from_pem(text)?)))
    }

    pub fn get_public_key(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    pub fn to_credentials(&self, certificate: Vec<u8>, ca_certificate: Vec<u8>) -> Credentials {
        Credentials {
            key: self.0.serialize_der(),
            chain: [certificate.into(), ca_certificate.into()],
        }
    }
}

/// A private key and the chain that an endpoint presents: its certificate and the CA certificate.
#[derive(Clone)]
pub struct Credentials {
    key: Vec<u8>,
    chain: [CertificateDer<'static>; 2],
}

impl Credentials {
    pub fn verify_identity(&self) -> Result<Identity, KeyError> {
        Identity::verify_chain(&self.chain)
    }

    pub(crate) fn to_tls_chain_and_key(
        &self,
    ) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (self.chain.to_vec(), PrivateKeyDer::Pkcs8(self.key.clone().into()))
    }
}

/// The identity proved by a certificate chain. The caller decides whether to trust its CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The issuing CA's certificate, in DER.
    pub ca_certificate: Vec<u8>,
    pub subject: CertificateSubject,
    pub public_key: Vec<u8>,
    pub expires_at: SystemTime,
}

impl Identity {
    pub(crate) fn verify_chain(chain: &[CertificateDer<'_>]) -> Result<Self, KeyError> {
        let [leaf, ca_certificate] = chain else {
            return Err(KeyError::from_parse_error(
                "expected a chain of one leaf certificate and one CA certificate",
            ));
        };
        verify_issuer(leaf, ca_certificate).map_err(|error| match error {
            rustls::Error::InvalidCertificate(
                CertificateError::Expired | CertificateError::ExpiredContext { .. },
            ) => KeyError::Expired,
            other => KeyError::Unverified(other),
        })?;
        let leaf = parse_certificate(leaf)?;
        let subject = match get_role_and_name(&leaf) {
            ("replica", _) => CertificateSubject::Replica,
            ("node", name) => {
                CertificateSubject::Node(name.parse().map_err(KeyError::from_parse_error)?)
            }
            _ => {
                return Err(KeyError::from_parse_error(
                    "the subject's role is neither replica nor node",
                ));
            }
        };
        Ok(Self {
            ca_certificate: ca_certificate.to_vec(),
            subject,
            public_key: leaf.public_key().raw.to_vec(),
            expires_at: leaf.validity().not_after.to_datetime().into(),
        })
    }

    /// Certificates are renewed 30 days into their one-year validity, so a host may be offline for
    /// eleven months.
    pub fn is_due_for_renewal(&self) -> bool {
        self.expires_at < SystemTime::now() + CertificateAuthority::VALIDITY_PERIOD - 30 * DAY
    }
}

fn verify_issuer(
    leaf: &CertificateDer<'_>,
    ca_certificate: &CertificateDer<'_>,
) -> Result<(), rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca_certificate.clone())?;
    rustls::client::verify_server_cert_signed_by_trust_anchor(
        &ParsedCertificate::try_from(leaf)?,
        &roots,
        &[],
        UnixTime::now(),
        tls::PROVIDER.signature_verification_algorithms.all,
    )
}

fn build_certificate_params(role: &str, name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.serial_number = Some(SerialNumber::from_slice(&generate_random_bytes::<16>()));
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationalUnitName, role);
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

pub(crate) fn parse_certificate(certificate: &[u8]) -> Result<X509Certificate<'_>, KeyError> {
    Ok(x509_parser::parse_x509_certificate(certificate).map_err(KeyError::from_parse_error)?.1)
}

/// Returns the role and name written by [`build_certificate_params`], or empty strings.
pub(crate) fn get_role_and_name<'a>(certificate: &'a X509Certificate<'a>) -> (&'a str, &'a str) {
    let subject = certificate.subject();
    let role = subject.iter_organizational_unit().find_map(|field| field.as_str().ok());
    let name = subject.iter_common_name().find_map(|field| field.as_str().ok());
    (role.unwrap_or_default(), name.unwrap_or_default())
}

pub(crate) fn load_pem_file<T>(
    path: &Path,
    parse: impl Fn(&str) -> Result<T, KeyError>,
) -> Result<T, KeyError> {
    let text = fs::read_to_string(path).map_err(|cause| build_file_error(path, cause))?;
    parse(&text).map_err(|cause| build_file_error(path, cause))
}

pub(crate) fn save_pem_file(path: &Path, text: &str) -> Result<(), KeyError> {
    write_secret_file(path, text.as_bytes()).map_err(|cause| build_file_error(path, cause))
}

fn build_file_error(path: &Path, cause: impl ToString) -> KeyError {
    KeyError::File { path: path.into(), cause: cause.to_string() }
}
