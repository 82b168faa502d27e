//! The leader asks each replica for its public key, and for the CA that it has installed.

use std::sync::Arc;
use std::time::Duration;

use hansa_api::CaMember;
use hansa_model::{Digest, ReplicaId, RequestError, Version};
use hansa_site::{CaEvent, SiteEvent};
use hansa_transport::{ConnectionError, Stream, frames};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::connections::ReplicaStreamHeader;
use crate::run::Server;

const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub(super) struct KeyReport {
    id: ReplicaId,
    pub public_key: Vec<u8>,
    ca_fingerprint: Digest,
}

/// A replica as the leader's state records it.
pub(super) struct ReplicaEntry {
    pub id: ReplicaId,
    pub is_local: bool,
    pub registered_key: Option<Vec<u8>>,
    address: String,
    is_lagging: bool,
}

/// Lists the members of the Raft group. Fails on a follower.
pub(super) async fn list_replica_entries(
    server: &Server,
) -> Result<Vec<ReplicaEntry>, RequestError> {
    let entries = server.engine.run_task(|engine| {
        let (replica, site) = (&engine.replica, engine.replica.get_site());
        let entries = replica.get_members().iter().map(|(&id, member)| ReplicaEntry {
            id,
            is_local: id == replica.get_id(),
            registered_key: site.get_replica_key(id).cloned(),
            address: member.address.clone(),
            is_lagging: site.is_member_lagging(&CaMember::Replica(id)),
        });
        replica.is_leader().then(|| entries.collect()).ok_or(RequestError::NoLeader)
    });
    entries.await
}

fn build_key_report(server: &Server, id: ReplicaId) -> KeyReport {
    let ca_fingerprint = server.ca.get_current().compute_fingerprint();
    KeyReport { id, public_key: server.ca.replica_key.get_public_key(), ca_fingerprint }
}

pub(crate) async fn send_key_report(server: &Server, mut stream: Stream) {
    // `run_task` fails only if the engine has stopped.
    if let Ok(id) = server.engine.run_task(|engine| Ok(engine.replica.get_id())).await
        && let Err(error) = frames::write_frame(&mut stream, &build_key_report(server, id)).await
    {
        tracing::debug!(%error, "cannot send the key report");
    }
}

/// Requests the report over the outbound connection, since the address that an inbound connection
/// states is not verified.
async fn fetch_key_report(server: &Server, address: &String) -> Result<KeyReport, ConnectionError> {
    let connection = server.replicas.get_outbound(address).ok_or(ConnectionError::TimedOut)?;
    let report = async {
        let mut stream = connection.open_stream(&ReplicaStreamHeader::KeyReport(())).await?;
        Ok(frames::read_frame(&mut stream).await?)
    };
    timeout(REPORT_TIMEOUT, report).await.map_err(|_| ConnectionError::TimedOut)?
}

/// Passes the report of `replica` to the site. Returns `None` if `replica` does not respond.
///
/// A registered key is replaced only by the replica itself, as leader, so that a holder of the CA
/// key cannot substitute its own.
pub(super) async fn poll_replica(server: &Server, replica: &ReplicaEntry) -> Option<KeyReport> {
    let report = if replica.is_local {
        build_key_report(server, replica.id)
    } else {
        let report = fetch_key_report(server, &replica.address).await;
        let report =
            report.inspect_err(|error| tracing::debug!(%error, "cannot fetch a key report"));
        report.ok().filter(|report| report.id == replica.id)?
    };
    if replica.is_local || replica.registered_key.is_none() {
        let event = CaEvent::ReplicaKey(replica.id, report.public_key.clone());
        server.engine.submit_event(SiteEvent::Ca(event));
    }
    let event = CaEvent::Accepted(CaMember::Replica(replica.id), report.ca_fingerprint);
    server.engine.submit_event(SiteEvent::Ca(event));
    Some(report)
}

/// On the leader, polls each replica until its key is registered and it has confirmed the last
/// rotation.
pub(crate) async fn poll_replicas(server: Arc<Server>) {
    let (mut status_receiver, mut ca_receiver) = (server.status.clone(), server.ca.subscribe());
    loop {
        let mut replicas = Vec::new();
        if status_receiver.borrow_and_update().version >= Version::CA_ROTATION {
            // A follower has no replica to poll.
            replicas = list_replica_entries(&server).await.unwrap_or_default();
        }
        replicas.retain(|replica| replica.is_lagging || replica.registered_key.is_none());
        for replica in &replicas {
            poll_replica(&server, replica).await;
        }
        tokio::select! {
            () = sleep(POLL_INTERVAL), if !replicas.is_empty() => {}
            _ = ca_receiver.changed() => {}
            result = status_receiver.changed() => if result.is_err() { return },
        }
    }
}
