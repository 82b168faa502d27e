//! Connects to a running test server with certificates that real agents and peers would not
//! present.

use std::thread;
use std::time::{Duration, SystemTime};

use hansa_api::{JoinRole, Request, Response, RpcResult, ServerRequest};
use hansa_connection::wire::{AgentEnvelope, Hello, LeaderSessionId};
use hansa_model::policy::PolicySource;
use hansa_model::{DurationMs, Version};
use hansa_server::ServerConfig;
use hansa_transport::{
    CertificateAuthority, CertificateSubject, ConnectionError, Credentials, Endpoint, ExpectedPeer,
    MessageReceiver, PrivateKey, frames,
};
use tempfile::TempDir;
use tokio::net::UnixStream;

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

const DAY: Duration = Duration::from_secs(86_400);

/// A site with one joined node.
struct TestSite {
    ca: CertificateAuthority,
    address: String,
    node_key: PrivateKey,
    directory: TempDir,
}

impl TestSite {
    async fn start_server() -> Result<Self> {
        let directory = tempfile::tempdir_in("/tmp")?;
        let path = directory.path().to_owned();
        let user = nix::unistd::User::from_uid(nix::unistd::geteuid())?.ok_or("no account")?;
        let policy = format!("[users]\nsingle_user = {:?}\n[queues.batch]", user.name);
        let config = ServerConfig { listen: "127.0.0.1:0".parse()?, ..ServerConfig::default() };
        hansa_server::init_site(&path, "brno".parse()?, PolicySource::from(&*policy), &config)?;
        let server = thread::spawn(move || hansa_server::run_server(&path));
        let mut command_stream = loop {
            match UnixStream::connect(directory.path().join("server.sock")).await {
                Err(_) if !server.is_finished() => tokio::task::yield_now().await,
                connected => break connected?,
            }
        };
        let invite =
            ServerRequest::Invite { role: JoinRole::Nodes, valid_for: DurationMs::from_secs(600) };
        frames::write_handshake_header_and_frame(
            &mut command_stream,
            Version::CURRENT,
            &Request::Server(invite),
        )
        .await?;
        frames::read_handshake_header(&mut command_stream).await?;
        let Response::Token(token) = frames::read_frame::<RpcResult>(&mut command_stream).await??
        else {
            return Err("no token".into());
        };
        let node_directory = directory.path().join("n1");
        hansa_connection::join_site(&node_directory, &token, "n1".parse()?).await?;
        Ok(Self {
            ca: CertificateAuthority::load_from_file(&directory.path().join("authority.pem"))?,
            address: ServerConfig::load_from_directory(directory.path())?
                .get_advertised_address()?,
            node_key: PrivateKey::load_from_file(&node_directory.join("node.key"))?,
            directory,
        })
    }

    async fn rotate_ca(&self) -> Result<RpcResult> {
        let mut stream = UnixStream::connect(self.directory.path().join("server.sock")).await?;
        let request = Request::Server(ServerRequest::RotateCa(self.ca.compute_fingerprint()));
        frames::write_handshake_header_and_frame(&mut stream, Version::CURRENT, &request).await?;
        frames::read_handshake_header(&mut stream).await?;
        Ok(frames::read_frame(&mut stream).await?)
    }

    async fn connect_with_hello(
        &self,
        credentials: Option<&Credentials>,
        hello: Hello,
    ) -> Result<MessageReceiver<AgentEnvelope>, ConnectionError> {
        let endpoint = Endpoint::new_client()?;
        credentials.map_or(Ok(()), |credentials| endpoint.set_credentials(credentials))?;
        let expected_peer = ExpectedPeer::AuthenticatedByHello;
        Ok(endpoint.connect::<(), (), _>(&self.address, expected_peer, &hello).await?.2)
    }
}

fn issue_node_credentials(
    ca: &CertificateAuthority,
    key: &PrivateKey,
    validity: Duration,
) -> Result<Credentials> {
    let subject = CertificateSubject::Node("n1".parse()?);
    let certificate =
        ca.issue_certificate(&subject, &key.get_public_key(), SystemTime::now() + validity)?;
    Ok(key.to_credentials(certificate, ca.certificate().into()))
}

const LEADER_SESSION: LeaderSessionId = LeaderSessionId { epoch: hansa_model::Epoch(1), nonce: 1 };

#[tokio::test]
async fn hello_is_rejected_without_certificate_for_its_role() -> Result<()> {
    let site = TestSite::start_server().await?;
    let unpaired = CertificateAuthority::generate_self_signed(&"brno".parse()?)?;
    let foreign_server = unpaired.generate_replica_credentials()?;
    let foreign_node = issue_node_credentials(&unpaired, &site.node_key, DAY)?;
    let trusted_node = issue_node_credentials(&site.ca, &site.node_key, DAY)?;
    let wrong_key_node = issue_node_credentials(&site.ca, &PrivateKey::generate_ed25519()?, DAY)?;
    let replica_hello = || Hello::Replica { address: "127.0.0.1:9".into() };
    for (credentials, hello, expected_reason) in [
        (Some(&foreign_server), Hello::Peer(LEADER_SESSION), "is not paired"),
        (Some(&foreign_server), replica_hello(), "issued by this site's CA"),
        (Some(&foreign_node), Hello::Agent, "issued by this site's CA"),
        (Some(&trusted_node), replica_hello(), "issued by this site's CA"),
        (Some(&trusted_node), Hello::Peer(LEADER_SESSION), "is not paired"),
        (Some(&wrong_key_node), Hello::Agent, "not known with this key"),
        (None, Hello::Agent, "issued by this site's CA"),
        (None, Hello::Kerberos(vec![0; 8]), "no [kerberos] section"),
    ] {
        match site.connect_with_hello(credentials, hello).await {
            Err(ConnectionError::Rejected(reason)) => {
                assert!(reason.contains(expected_reason), "{reason}")
            }
            other => panic!("expected {expected_reason:?}, and got {:?}", other.err()),
        }
    }
    site.connect_with_hello(Some(&trusted_node), Hello::Agent).await?;
    Ok(())
}

#[tokio::test]
async fn expiring_node_certificate_is_renewed_automatically() -> Result<()> {
    let site = TestSite::start_server().await?;
    let expiring = issue_node_credentials(&site.ca, &site.node_key, DAY)?;
    let mut receiver = site.connect_with_hello(Some(&expiring), Hello::Agent).await?;
    let certificate = loop {
        if let AgentEnvelope::RenewedCertificate(certificate) = receiver.receive().await? {
            break certificate;
        }
    };
    let renewed = site.node_key.to_credentials(certificate, site.ca.certificate().into());
    assert!(!renewed.verify_identity()?.is_due_for_renewal());
    site.connect_with_hello(Some(&renewed), Hello::Agent).await?;
    Ok(())
}

#[tokio::test]
async fn rotation_is_refused_while_a_version_1_agent_is_connected() -> Result<()> {
    let site = TestSite::start_server().await?;
    let endpoint = Endpoint::new_client()?;
    endpoint.set_credentials(&issue_node_credentials(&site.ca, &site.node_key, DAY)?)?;
    let handshake = endpoint.start_handshake_with_pin(&site.address, site.ca.certificate()).await?;
    let ((), _connection, mut receiver) =
        handshake.limit_version(Version::FIRST).send_hello::<_, (), _>(&Hello::Agent).await?;
    while !matches!(receiver.receive().await?, AgentEnvelope::BecameLeader) {}
    let error = site.rotate_ca().await?.unwrap_err().to_string();
    assert!(error.ends_with("first upgrade node n1"), "{error}");
    Ok(())
}

#[tokio::test]
async fn old_ca_is_rejected_after_rotation_also_on_an_open_connection() -> Result<()> {
    let site = TestSite::start_server().await?;
    let replica_hello = || Hello::Replica { address: "127.0.0.1:9".into() };
    let replica = site.ca.generate_replica_credentials()?;
    let mut open_connection = site.connect_with_hello(Some(&replica), replica_hello()).await?;
    site.rotate_ca().await??;
    // The retry has no effect, and is handled after the new key is installed.
    site.rotate_ca().await??;
    let node = issue_node_credentials(&site.ca, &site.node_key, DAY)?;
    let other_key_node = issue_node_credentials(&site.ca, &PrivateKey::generate_ed25519()?, DAY)?;
    for (credentials, hello) in [
        (&replica, replica_hello()),
        (&replica, Hello::ReissueCertificate(())),
        (&node, Hello::Agent),
        (&other_key_node, Hello::ReissueCertificate(())),
    ] {
        let result = site.connect_with_hello(Some(credentials), hello).await;
        assert!(matches!(result, Err(ConnectionError::Rejected(_))), "{:?}", result.err());
    }
    assert!(matches!(open_connection.receive().await, Err(ConnectionError::Closed(_))));
    Ok(())
}
