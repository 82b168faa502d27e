//! Tests connections over real QUIC on loopback.

use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use hansa_model::Version;
use hansa_model::limits::MAX_FRAME_BYTES;
use hansa_transport::{
    CertificateAuthority, CertificateSubject, Connection, ConnectionError, Credentials, Endpoint,
    ExpectedPeer, IncomingHandshake, KeyError, MessageReceiver, PrivateKey, Stream,
    verify_signature,
};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const DAY: Duration = Duration::from_secs(86_400);

type ConnectionEnd<T> = (Connection<T>, MessageReceiver<T>);

struct TestSite {
    ca: CertificateAuthority,
    endpoint: Endpoint,
    address: String,
}

impl TestSite {
    fn new(name: &str) -> Self {
        let ca =
            CertificateAuthority::generate_self_signed(&name.parse().expect("the name is valid"))
                .expect("the CA is generated");
        let socket = UdpSocket::bind("127.0.0.1:0").expect("a UDP port is free");
        let address = socket.local_addr().expect("the socket has a local address").to_string();
        let credentials = ca.generate_replica_credentials().expect("the credentials are valid");
        let endpoint = Endpoint::listen(socket, &credentials, [0; 32])
            .expect("the endpoint listens on the socket");
        Self { ca, endpoint, address }
    }

    fn issue_node_credentials(&self, key: &PrivateKey, expires_at: SystemTime) -> Credentials {
        let subject = CertificateSubject::Node("n1".parse().expect("the name is valid"));
        let certificate = self
            .ca
            .issue_certificate(&subject, &key.get_public_key(), expires_at)
            .expect("the node certificate is issued");
        key.to_credentials(certificate, self.ca.certificate().into())
    }

    async fn accept_handshake(&self) -> Result<IncomingHandshake, ConnectionError> {
        self.endpoint.accept().await.expect("the endpoint is open").start_handshake().await
    }

    /// Returns both ends of a connection from `client_endpoint` to this site.
    async fn connect_pair<T>(
        &self,
        client_endpoint: &Endpoint,
    ) -> (ConnectionEnd<T>, ConnectionEnd<T>) {
        let accept = async {
            let mut handshake = self.accept_handshake().await?;
            handshake.read_hello::<()>().await?;
            handshake.accept(&()).await
        };
        let (connect_result, accept_result) =
            tokio::join!(self.connect_from_endpoint(client_endpoint), accept);
        (connect_result.expect("the client connects"), accept_result.expect("the server accepts"))
    }

    async fn connect_from_endpoint<T>(
        &self,
        client_endpoint: &Endpoint,
    ) -> Result<ConnectionEnd<T>, ConnectionError> {
        let expected_peer = ExpectedPeer::Site(self.ca.compute_fingerprint());
        let ((), connection, receiver) =
            client_endpoint.connect(&self.address, expected_peer, &()).await?;
        Ok((connection, receiver))
    }
}

fn create_client_endpoint(credentials: &Credentials) -> Endpoint {
    let endpoint = Endpoint::new_client().expect("a UDP port is free");
    endpoint.set_credentials(credentials).expect("the credentials are valid");
    endpoint
}

#[tokio::test]
async fn messages_are_ordered_and_both_sides_open_streams() {
    let (brno, praha) = (TestSite::new("brno"), TestSite::new("praha"));
    let ((client, _client_receiver), (server, mut server_receiver)) =
        brno.connect_pair::<u32>(&praha.endpoint).await;
    for number in 0..1000 {
        client.send(&number);
    }
    for number in 0..1000 {
        assert_eq!(server_receiver.receive().await.unwrap(), number);
    }
    for (opener, acceptor) in [(client.clone(), server.clone()), (server, client)] {
        let echo = |prefix: String, mut stream: Stream| async move {
            let mut text = prefix;
            stream.read_to_string(&mut text).await.unwrap();
            stream.write_all(text.as_bytes()).await.unwrap();
        };
        tokio::spawn(async move { acceptor.serve_streams(echo).await });
        let mut stream = opener.open_stream(&"echo ").await.unwrap();
        stream.write_all(b"this").await.unwrap();
        stream.shutdown().await.unwrap();
        let mut echoed = String::new();
        stream.read_to_string(&mut echoed).await.unwrap();
        assert_eq!(echoed, "echo this");
    }
}

#[tokio::test]
async fn connection_uses_newest_version_allowed_by_both_sides() {
    let (brno, praha) = (TestSite::new("brno"), TestSite::new("praha"));
    let (oldest_version, newest_version) = (Version::FIRST, Version::CURRENT);
    for (client_limit, server_limit) in [
        (newest_version, newest_version),
        (oldest_version, newest_version),
        (newest_version, oldest_version),
    ] {
        let connect = async {
            let expected_peer = ExpectedPeer::Site(brno.ca.compute_fingerprint());
            let outgoing = praha.endpoint.start_handshake(&brno.address, expected_peer).await?;
            outgoing.limit_version(client_limit).send_hello::<(), (), ()>(&()).await
        };
        let accept = async {
            let mut handshake = brno.accept_handshake().await?;
            handshake.read_hello::<()>().await?;
            handshake.limit_version(server_limit).accept::<(), ()>(&()).await
        };
        let (connect_result, accepted) = tokio::join!(connect, accept);
        let versions = [connect_result.unwrap().1.version(), accepted.unwrap().0.version()];
        assert_eq!(versions, [client_limit.min(server_limit); 2]);
    }
}

#[tokio::test]
async fn connection_supports_2000_concurrent_streams() {
    let (brno, praha) = (TestSite::new("brno"), TestSite::new("praha"));
    let ((client, _client_receiver), (server, _server_receiver)) =
        brno.connect_pair::<()>(&praha.endpoint).await;
    let keep_open = |(), mut stream: Stream| async move { drop(stream.read_u8().await) };
    tokio::spawn(async move { server.serve_streams(keep_open).await });
    let mut streams = Vec::new();
    let opened = tokio::time::timeout(Duration::from_secs(60), async {
        while streams.len() < 2000 {
            streams.push(client.open_stream(&()).await.unwrap());
        }
    });
    assert!(opened.await.is_ok(), "timed out after opening {} streams", streams.len());
}

#[tokio::test]
async fn site_with_duplicate_name_is_identified_by_its_ca() {
    let (brno, praha, same_name_site) =
        (TestSite::new("brno"), TestSite::new("praha"), TestSite::new("praha"));

    let expected_peer = ExpectedPeer::Site(praha.ca.compute_fingerprint());
    let (outgoing, _) = tokio::join!(
        brno.endpoint.start_handshake(&same_name_site.address, expected_peer),
        same_name_site.accept_handshake()
    );
    assert!(matches!(outgoing, Err(ConnectionError::WrongSite)));

    let reject = async {
        let handshake = brno.accept_handshake().await.unwrap();
        assert_eq!(
            handshake.identity.as_ref().unwrap().ca_certificate,
            same_name_site.ca.certificate()
        );
        handshake.reject_hello("not\npaired").await;
    };
    let (connect_result, ()) =
        tokio::join!(brno.connect_from_endpoint::<()>(&same_name_site.endpoint), reject);
    assert_eq!(connect_result.err().unwrap().to_string(), "not paired");
}

#[tokio::test]
async fn chain_with_unrelated_ca_certificate_is_rejected() {
    let (brno, praha, same_name_site) =
        (TestSite::new("brno"), TestSite::new("praha"), TestSite::new("praha"));
    let key = PrivateKey::generate_ed25519().unwrap();
    let certificate = same_name_site.ca.issue_certificate(
        &CertificateSubject::Replica,
        &key.get_public_key(),
        SystemTime::now() + DAY,
    );
    let forged = create_client_endpoint(
        &key.to_credentials(certificate.unwrap(), praha.ca.certificate().into()),
    );
    let (connect_result, handshake) =
        tokio::join!(brno.connect_from_endpoint::<()>(&forged), brno.accept_handshake());
    assert!(matches!(handshake, Err(ConnectionError::Key(KeyError::Unverified(_)))));
    assert!(matches!(connect_result, Err(ConnectionError::Rejected(_))));
}

#[tokio::test]
async fn node_certificate_is_rejected_as_server_certificate() {
    let brno = TestSite::new("brno");
    let node = brno
        .issue_node_credentials(&PrivateKey::generate_ed25519().unwrap(), SystemTime::now() + DAY);
    brno.endpoint.set_credentials(&node).unwrap();
    let anonymous_client = Endpoint::new_client().unwrap();
    let (connect_result, _) =
        tokio::join!(brno.connect_from_endpoint::<()>(&anonymous_client), brno.accept_handshake());
    assert!(matches!(connect_result, Err(ConnectionError::WrongSite)));
}

#[tokio::test]
async fn expired_certificate_is_rejected_and_renewed_one_is_accepted() {
    let brno = TestSite::new("brno");
    let key = PrivateKey::generate_ed25519().unwrap();
    let node = create_client_endpoint(&brno.issue_node_credentials(&key, SystemTime::now() - DAY));
    let (connect_result, _) =
        tokio::join!(brno.connect_from_endpoint::<()>(&node), brno.accept_handshake());
    assert_eq!(connect_result.err().unwrap().to_string(), "the certificate has expired");

    let expiring =
        brno.issue_node_credentials(&key, SystemTime::now() + 300 * DAY).verify_identity().unwrap();
    let renewed = brno
        .issue_node_credentials(&key, SystemTime::now() + CertificateAuthority::VALIDITY_PERIOD);
    assert!(expiring.is_due_for_renewal());
    assert!(!renewed.verify_identity().unwrap().is_due_for_renewal());
    node.set_credentials(&renewed).unwrap();
    brno.connect_pair::<()>(&node).await;
}

#[tokio::test]
async fn close_ends_streams_and_sends_reason() {
    let (brno, praha) = (TestSite::new("brno"), TestSite::new("praha"));
    let ((client, mut receiver), (server, _server_receiver)) =
        brno.connect_pair::<()>(&praha.endpoint).await;
    server.raise_stream_limit(1);
    let mut stream = client.open_stream(&()).await.unwrap();
    server.close("revoked");
    assert_eq!(
        receiver.receive().await.unwrap_err().to_string(),
        "the connection was closed: revoked"
    );
    assert!(stream.read_u8().await.is_err());
}

#[tokio::test]
async fn full_send_queue_closes_connection() {
    let (brno, praha) = (TestSite::new("brno"), TestSite::new("praha"));
    let ((client, _receiver), (server, _server_receiver)) =
        brno.connect_pair::<ByteBuf>(&praha.endpoint).await;
    let message = ByteBuf::from(vec![0; MAX_FRAME_BYTES - 16]);
    for _ in 0..17 {
        client.send(&message);
    }
    assert!(server.wait_until_closed().await.to_string().contains("too many messages"));
}

#[tokio::test]
async fn oversized_hello_is_rejected() {
    let brno = TestSite::new("brno");
    let reject = async {
        let mut handshake = brno.accept_handshake().await.unwrap();
        assert_eq!(handshake.identity, None);
        let error = handshake.read_hello::<ByteBuf>().await.unwrap_err();
        handshake.reject_hello(error).await;
    };
    let (anonymous_client, hello) =
        (Endpoint::new_client().unwrap(), ByteBuf::from(vec![0; 100_000]));
    let connect = anonymous_client.connect::<(), (), ()>(
        &brno.address,
        ExpectedPeer::AuthenticatedByHello,
        &hello,
    );
    let (connect_result, ()) = tokio::join!(connect, reject);
    assert!(connect_result.err().unwrap().to_string().contains("exceeds the limit of 65536"));
}

#[test]
fn saved_ca_has_mode_0600_and_signs_after_reload() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("authority.pem");
    let brno = CertificateAuthority::generate_self_signed(&"brno".parse().unwrap()).unwrap();
    brno.save_to_file(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let loaded = CertificateAuthority::load_from_file(&path).unwrap();
    assert_eq!(loaded.site().as_str(), "brno");
    let identity = loaded.generate_replica_credentials().unwrap().verify_identity().unwrap();
    assert_eq!(identity.ca_certificate, brno.certificate());

    let signature = loaded.sign_record(b"record");
    assert!(verify_signature(brno.certificate(), b"record", &signature));
    assert!(!verify_signature(brno.certificate(), b"altered", &signature));
    assert!(!verify_signature(b"no certificate", b"record", &signature));
    let same_name_ca = CertificateAuthority::generate_self_signed(brno.site()).unwrap();
    assert!(!verify_signature(same_name_ca.certificate(), b"record", &signature));
}
