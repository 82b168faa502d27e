//! Re-authenticates an open connection after a CA rotation, so that its streams survive.
//!
//! A replica signs the connection's channel binding with the new CA key, and sends that proof on a
//! unidirectional stream. The receiver follows the rotation, then acknowledges the proof by
//! stopping the stream with `ACCEPTED_CODE`.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hansa_model::{Digest, codec};
use quinn::{Side, VarInt};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::connection::{export_channel_binding, to_connection_error};
use crate::keys::is_signed_by_ca;
use crate::{CertificateAuthority, Connection, ConnectionError, frames};

const PROOF_PREFIX: &[u8] = b"hansa proof\0";
const ACCEPTED_CODE: VarInt = VarInt::from_u32(1);
/// The time for which a connection stays suspended before it is closed.
const PROOF_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct CaProof {
    ca_certificate: Vec<u8>,
    signature: Vec<u8>,
}

/// Returns the message that `signer` signs. It includes the signer's side, so that a proof is not
/// valid when it is sent back.
fn build_proof_message(
    connection: &quinn::Connection,
    signer: Side,
    certificate: &[u8],
) -> Vec<u8> {
    let fields = (signer.is_client(), export_channel_binding(connection), certificate);
    [PROOF_PREFIX, &codec::encode(&fields)].concat()
}

impl<Out> Connection<Out> {
    /// Proves possession of the key of each CA in `ca_receiver` that a rotation created, and calls
    /// `on_accepted` with its fingerprint once the remote side has pinned it.
    pub async fn send_ca_proofs(
        &self,
        mut ca_receiver: watch::Receiver<Arc<CertificateAuthority>>,
        on_accepted: impl Fn(Digest),
    ) -> Result<Infallible, ConnectionError> {
        let connection = self.get_quic_connection();
        loop {
            let ca = ca_receiver.borrow_and_update().clone();
            if ca.has_predecessor() {
                let message = build_proof_message(connection, connection.side(), ca.certificate());
                let proof = CaProof {
                    ca_certificate: ca.certificate().to_vec(),
                    signature: ca.sign_message(&message),
                };
                let mut stream = connection.open_uni().await?;
                let written = frames::write_frame(&mut stream, &proof).await;
                written.map_err(|error| to_connection_error(connection, error))?;
                if stream.stopped().await == Ok(Some(ACCEPTED_CODE)) {
                    on_accepted(ca.compute_fingerprint());
                }
            }
            if ca_receiver.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

type PinPredicate<Pins> = dyn Fn(&Pins, &[u8]) -> bool + Send + Sync;

/// Suspends the processing of a connection's input while the last CA that the remote side has
/// proved is not the pinned CA.
#[derive(Clone)]
pub struct CaGuard<Pins> {
    proved_ca: watch::Sender<Vec<u8>>,
    pins: watch::Receiver<Pins>,
    is_pinned: Arc<PinPredicate<Pins>>,
}

impl<Pins> CaGuard<Pins> {
    /// `handshake_ca` is the CA certificate that the remote side presented in the TLS handshake.
    pub fn new(
        handshake_ca: Vec<u8>,
        pins: watch::Receiver<Pins>,
        is_pinned: impl Fn(&Pins, &[u8]) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { proved_ca: watch::Sender::new(handshake_ca), pins, is_pinned: Arc::new(is_pinned) }
    }

    /// Verifies each proof on `connection` and passes its CA certificate to `follow_rotation`,
    /// which must pin it durably or fail.
    pub async fn receive_proofs<Out, Following>(
        &self,
        connection: &Connection<Out>,
        follow_rotation: impl Fn(Vec<u8>) -> Following,
    ) -> Result<Infallible, ConnectionError>
    where
        Following: Future<Output = Result<(), ConnectionError>>,
    {
        let connection = connection.get_quic_connection();
        connection.set_max_concurrent_uni_streams(2u32.into());
        loop {
            let mut stream = connection.accept_uni().await?;
            let proof = frames::read_frame(&mut stream).await;
            let CaProof { ca_certificate, signature } =
                proof.map_err(|error| to_connection_error(connection, error))?;
            let message = build_proof_message(connection, !connection.side(), &ca_certificate);
            if !is_signed_by_ca(&ca_certificate, &message, &signature) {
                return Err(ConnectionError::CaNotProved);
            }
            self.proved_ca.send_replace(ca_certificate.clone());
            follow_rotation(ca_certificate).await?;
            stream.stop(ACCEPTED_CODE).map_err(std::io::Error::from)?;
        }
    }

    /// Polls `task` only while the proved CA is pinned. Fails once it has not been for
    /// `PROOF_TIMEOUT`.
    pub async fn run_while_trusted<T>(
        &self,
        task: impl Future<Output = T>,
    ) -> Result<T, ConnectionError> {
        let mut task = pin!(task);
        loop {
            tokio::select! {
                biased;
                () = self.wait_for_trust(false) => {}
                output = &mut task => return Ok(output),
            }
            let trusted = timeout(PROOF_TIMEOUT, self.wait_for_trust(true)).await;
            trusted.map_err(|_| ConnectionError::CaNotProved)?;
        }
    }

    async fn wait_for_trust(&self, expected: bool) {
        let (mut pins, mut proved_ca) = (self.pins.clone(), self.proved_ca.subscribe());
        while (self.is_pinned)(&pins.borrow_and_update(), &proved_ca.borrow_and_update())
            != expected
        {
            tokio::select! {
                Ok(()) = pins.changed() => {}
                _ = proved_ca.changed() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::net::UdpSocket;

    use super::*;
    use crate::{Endpoint, ExpectedPeer, ReplicaKey};

    #[tokio::test]
    async fn proof_that_is_sent_back_is_rejected_and_input_stays_suspended() {
        let directory = tempfile::tempdir().unwrap();
        let key = ReplicaKey::load_or_generate(&directory.path().join("key"), [0; 32]).unwrap();
        let old_ca = CertificateAuthority::generate_self_signed(&"brno".parse().unwrap()).unwrap();
        let successor = old_ca.generate_successor(&[key.get_public_key()]).unwrap();
        let (_ca_sender, ca_receiver) =
            watch::channel(Arc::new(old_ca.follow_rotation(&successor, &key).unwrap()));
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let credentials = old_ca.generate_replica_credentials().unwrap();
        let endpoint = Endpoint::listen(socket, &credentials, [0; 32]).unwrap();
        let accept = async {
            let mut handshake = endpoint.accept().await.unwrap().start_handshake().await.unwrap();
            handshake.read_hello::<()>().await.unwrap();
            handshake.accept::<(), ()>(&()).await.unwrap()
        };
        let connect =
            endpoint.connect::<(), (), ()>(&address, ExpectedPeer::AuthenticatedByHello, &());
        let ((server, _server_receiver), connected) = tokio::join!(accept, connect);
        let ((), client, _client_receiver) = connected.unwrap();

        let send_proof_back = async {
            let client = client.get_quic_connection();
            client.set_max_concurrent_uni_streams(1u32.into());
            let proof: CaProof =
                frames::read_frame(&mut client.accept_uni().await.unwrap()).await.unwrap();
            frames::write_frame(&mut client.open_uni().await.unwrap(), &proof).await.unwrap();
            client.closed().await
        };
        let guard =
            CaGuard::new(old_ca.certificate().into(), ca_receiver.clone(), |ca, proved_ca| {
                ca.certificate() == proved_ca
            });
        tokio::select! {
            Err(error) = guard.receive_proofs(&server, |_| ready(Ok(()))) => {
                assert!(matches!(error, ConnectionError::CaNotProved), "{error}");
            }
            result = guard.run_while_trusted(ready(())) => panic!("the task ended with {result:?}"),
            Err(error) = server.send_ca_proofs(ca_receiver, drop) => panic!("{error}"),
            error = send_proof_back => panic!("{error}"),
        }
    }
}
