//! Background tasks: external commands, mail, certificate renewal and history pruning.

mod external_commands;
mod mail;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use external_commands::fence_node;
use hansa_model::TimestampMs;
pub(crate) use mail::MailQueue;
use tokio::time::sleep;

use crate::ca;
use crate::run::Server;
use crate::services::read_clock;

pub(crate) const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(86_400);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

pub(crate) fn start_background_tasks(server: &Arc<Server>) {
    tokio::spawn(external_commands::maintain_probes(server.clone()));
    tokio::spawn(renew_certificate_periodically(server.clone()));
    tokio::spawn(ca::poll_replicas(server.clone()));
    tokio::spawn(prune_history_periodically(server.clone()));
}

async fn renew_certificate_periodically(server: Arc<Server>) {
    loop {
        sleep(RENEWAL_CHECK_INTERVAL).await;
        if let Err(error) = server.ca.renew_credentials(&server.endpoint) {
            tracing::error!(%error, "cannot renew this replica's certificate");
        }
    }
}

/// Prunes history in small batches between other work, every `PRUNE_INTERVAL` and whenever
/// `history.keep` changes.
async fn prune_history_periodically(server: Arc<Server>) {
    let mut status_receiver = server.status.clone();
    loop {
        let retention = status_receiver.borrow().policy.history.keep;
        if let Some(retention) = retention {
            let cutoff = TimestampMs(read_clock().wall.0.saturating_sub_unsigned(retention.0));
            while prune_batch(&server, cutoff).await {}
        }
        let changed = status_receiver.wait_for(|status| status.policy.history.keep != retention);
        if let Ok(Err(_stopped)) = tokio::time::timeout(PRUNE_INTERVAL, changed).await {
            return;
        }
    }
}

/// Prunes one batch of history older than `cutoff`. Returns whether more remains.
async fn prune_batch(server: &Server, cutoff: TimestampMs) -> bool {
    let has_more = server.engine.run_task(move |engine| {
        let has_more = engine.replica.get_storage_mut().prune_history(cutoff);
        Ok(has_more.map_err(|error| engine.stop_with_error(error)) == Ok(true))
    });
    has_more.await == Ok(true)
}
