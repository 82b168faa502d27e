//! Rotates the site's CA and reports which members have followed.

use std::thread;
use std::time::{Duration, Instant};

use hansa_api::CaMember;
use hansa_client::{Client, ClientError};
use hansa_views::CaStatus;

/// The note that follows the removal of a replica.
pub const ROTATION_REMINDER: &str =
    "Its host still has the site's CA key: run `hansa ca rotate` to revoke that key.";

/// Timeout for connected members to follow. It exceeds the idle timeout of a dead connection.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Rotates the CA, and waits up to `FOLLOW_TIMEOUT` until every connected member has followed.
pub fn rotate_ca(client: &mut Client) -> Result<CaStatus, ClientError> {
    // A replica appears unreachable while it installs the key.
    let reachable = client.list_replicas()?.into_iter().filter(|replica| replica.is_reachable);
    let awaited_replicas: Vec<_> = reachable.map(|replica| CaMember::Replica(replica.id)).collect();
    client.rotate_ca()?;
    let started_at = Instant::now();
    loop {
        let status = client.get_ca_status()?;
        let is_pending = status
            .lagging_members
            .iter()
            .any(|lagging| lagging.is_connected || awaited_replicas.contains(&lagging.member));
        if !is_pending || started_at.elapsed() > FOLLOW_TIMEOUT {
            return Ok(status.into());
        }
        thread::sleep(POLL_INTERVAL);
    }
}
