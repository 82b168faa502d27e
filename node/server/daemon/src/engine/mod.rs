//! The thread that owns the replica.
//!
//! It runs all queued tasks and then flushes once. Tasks that arrive during one sync share the next
//! one, and a single request is not delayed.

mod actions;
mod ca_rotation;
mod connections;
mod handle;
mod status;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use ca_rotation::RotationTracker;
pub(crate) use connections::PeerConnection;
pub(crate) use handle::EngineHandle;
use handle::{EngineTask, PendingRequest};
use hansa_connection::wire::LeaderSessionId;
use hansa_model::{Epoch, SiteName};
use hansa_replica::{Replica, ReplicaConfig, ReplicaStorageError};
use hansa_site::{RequestId, SiteEvent};
use hansa_store::Store;
use hansa_transport::generate_random_bytes;
pub(crate) use status::ReplicaStatus;
use tokio::sync::watch;

use crate::ServerError;
use crate::background::MailQueue;
use crate::run::Server;
use crate::services::{HostServices, read_clock};

/// Maximum time spent running tasks before a flush, so that responses and heartbeats are not
/// delayed.
const MAX_BATCH_DURATION: Duration = Duration::from_millis(4);

pub(crate) struct Engine {
    pub replica: Replica<Store>,
    executor: ActionExecutor,
    status_sender: watch::Sender<ReplicaStatus>,
    /// The status last applied to the connections, if a newer one has been published.
    previous_status: Option<ReplicaStatus>,
    /// Session id of the remote leader on each peer connection.
    peer_sessions: HashMap<SiteName, LeaderSessionId>,
    rotation: RotationTracker,
}

/// Executes the replica's actions. `ActionExecutor` is separate from `Engine` so that it can be
/// borrowed during a flush.
struct ActionExecutor {
    server: Arc<Server>,
    pending_requests: HashMap<RequestId, PendingRequest>,
    mail_queue: MailQueue,
    epoch: Epoch,
    leader_session: Option<LeaderSessionId>,
    exit_result: Option<Result<(), ReplicaStorageError>>,
}

pub(crate) fn run_engine(
    server: Arc<Server>,
    store: Store,
    task_receiver: &Receiver<EngineTask>,
    status_sender: watch::Sender<ReplicaStatus>,
) -> Result<(), ServerError> {
    let replica_config =
        ReplicaConfig::new(server.address.clone(), u64::from_le_bytes(generate_random_bytes()));
    let services = Box::new(HostServices(server.ca.subscribe()));
    let replica = Replica::open(store, services, replica_config, read_clock())?;
    let mail_queue = MailQueue::spawn_sender_task(server.status.clone());
    let epoch = replica.get_site().get_epoch();
    let executor = ActionExecutor {
        server,
        pending_requests: HashMap::new(),
        mail_queue,
        epoch,
        leader_session: None,
        exit_result: None,
    };
    let mut engine = Engine {
        replica,
        executor,
        status_sender,
        previous_status: None,
        peer_sessions: HashMap::new(),
        rotation: RotationTracker::default(),
    };
    loop {
        engine
            .replica
            .flush_batch(read_clock(), &mut |action| engine.executor.execute_action(action))?;
        if let Some(exit_result) = engine.executor.exit_result.take() {
            return Ok(exit_result?);
        }
        engine.publish_status();
        let has_installed_ca = engine.install_committed_ca()?;
        let needs_flush = engine.apply_status_change() || has_installed_ca;
        engine.run_batch(task_receiver, needs_flush);
        // Publish before the flush, so that a token or key change is visible to other tasks before
        // its response is sent.
        engine.publish_status();
    }
}

impl Engine {
    fn run_batch(&mut self, task_receiver: &Receiver<EngineTask>, needs_flush: bool) {
        let first_task = match self.replica.get_next_wakeup() {
            _ if needs_flush => task_receiver.try_recv().ok(),
            Some(wake_time) => task_receiver
                .recv_timeout(Duration::from_millis(
                    wake_time.duration_since(read_clock().monotonic).0,
                ))
                .ok(),
            None => task_receiver.recv().ok(),
        };
        let started_at = Instant::now();
        for task in first_task.into_iter().chain(task_receiver.try_iter()) {
            task(self);
            if started_at.elapsed() > MAX_BATCH_DURATION {
                break;
            }
        }
    }

    pub fn handle_event(&mut self, event: SiteEvent) {
        self.replica.handle_event(read_clock(), event);
    }

    pub fn request_stop(&mut self) {
        self.executor.exit_result.get_or_insert(Ok(()));
    }

    pub fn stop_with_error(&mut self, error: ReplicaStorageError) {
        self.executor.exit_result = Some(Err(error));
    }
}
