//! TLS configuration. The handshake proves only that each side holds the key of the certificate
//! that it presents.
//!
//! [`identify_peer`] verifies the chain immediately afterwards, before any application data. This
//! gives both directions one code path, and lets a rejection carry a reason, which a TLS alert
//! cannot.

use std::sync::{Arc, LazyLock};

use hansa_model::Version;
use quinn::crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::version::TLS13;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, SignatureScheme};

use crate::{Credentials, Identity, KeyError};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but needs only a C compiler"
    )]
    let mut provider = rustls::crypto::ring::default_provider();
    // AES-128-GCM is the fastest of the three cipher suites on processors with AES instructions.
    let fastest_suite = rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != fastest_suite);
    Arc::new(provider)
});

/// Verifies the remote certificate chain. Returns `None` if no certificate was presented.
pub(crate) fn identify_peer(connection: &quinn::Connection) -> Result<Option<Identity>, KeyError> {
    let chain = connection.peer_identity().and_then(|any| any.downcast().ok());
    chain.map(|chain: Box<Vec<CertificateDer>>| Identity::verify_chain(&chain)).transpose()
}

fn format_alpn(version: Version) -> Vec<u8> {
    format!("hansa/{version}").into()
}

/// Returns the newest version that both programs support. Each offers all of its versions, newest
/// first.
pub(crate) fn get_negotiated_version(connection: &quinn::Connection) -> Version {
    let handshake = connection.handshake_data().and_then(|any| any.downcast().ok());
    let protocol = handshake.and_then(|handshake: Box<HandshakeData>| handshake.protocol);
    let is_negotiated = |&version: &Version| Some(format_alpn(version)) == protocol;
    Version::iter_supported().find(is_negotiated).unwrap_or(Version::FIRST)
}

pub(crate) fn build_server_config(
    credentials: &Credentials,
) -> Result<Arc<QuicServerConfig>, Error> {
    let (chain, key) = credentials.to_tls_chain_and_key();
    let mut config = rustls::ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(Arc::new(KeyPossessionVerifier))
        .with_single_cert(chain, key)?;
    config.alpn_protocols = Version::iter_supported().rev().map(format_alpn).collect();
    config.send_tls13_tickets = 0;
    config.try_into().map(Arc::new).map_err(to_tls_error)
}

pub(crate) fn build_client_config(
    credentials: Option<&Credentials>,
) -> Result<Arc<QuicClientConfig>, Error> {
    let builder = rustls::ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(KeyPossessionVerifier));
    let mut config = match credentials.map(Credentials::to_tls_chain_and_key) {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = Version::iter_supported().rev().map(format_alpn).collect();
    config.resumption = Resumption::disabled();
    config.try_into().map(Arc::new).map_err(to_tls_error)
}

fn to_tls_error(cause: impl ToString) -> Error {
    Error::General(cause.to_string())
}

#[derive(Debug)]
struct KeyPossessionVerifier;

/// Implements the methods common to rustls's two verifier traits.
macro_rules! impl_signature_verification {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &PROVIDER.signature_verification_algorithms;
            verify_tls13_signature(message, certificate, signed, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

impl ServerCertVerifier for KeyPossessionVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    impl_signature_verification!();
}

impl ClientCertVerifier for KeyPossessionVerifier {
    /// Clients that authenticate with a join token or a Kerberos ticket have no certificate.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    impl_signature_verification!();
}
