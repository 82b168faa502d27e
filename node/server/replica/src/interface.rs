//! The interface between a replica and its driver.

use hansa_model::{DurationMs, Epoch, Recurrence, RequestError, TimestampMs, Version};
use hansa_site::{RecurrenceError, RequestId, RetryIntervals, SiteOutput};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{LogId, PendingSnapshot, ReplicaId};

/// An action for the driver to execute immediately and in order.
pub enum ReplicaAction {
    Output(SiteOutput),
    /// Send `message` to another replica. It may be lost, duplicated or delayed.
    Send {
        address: String,
        message: RaftMessage,
    },
    /// This replica has become leader and has no connection state. The driver must report the
    /// connected agents and peers.
    BecameLeader,
    SteppedDown,
    /// The result of [`Replica::change_members`](crate::Replica::change_members): the id of the
    /// added or removed replica.
    MembershipChanged {
        request_id: RequestId,
        result: Result<ReplicaId, RequestError>,
    },
    /// Encode and save this snapshot on another thread, then call
    /// [`Replica::handle_snapshot_saved`](crate::Replica::handle_snapshot_saved).
    Snapshot(PendingSnapshot),
    /// Fetch a storage archive from the replica at `address`, then call
    /// [`Replica::handle_archive_fetched`](crate::Replica::handle_archive_fetched).
    FetchArchive {
        address: String,
    },
    /// This replica has been removed from the site, and should stop permanently.
    Removed,
}

/// A message between two replicas of a site.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaftMessage {
    /// The sender's epoch, which isolates replicas from before a restore from the restored site.
    pub(crate) epoch: Epoch,
    pub(crate) from: ReplicaId,
    /// The sender's address, which a lagging replica may not know.
    pub(crate) address: String,
    /// The receiver's id. Unlike an address, it is never reused by a new replica.
    pub(crate) to: ReplicaId,
    pub(crate) body: RaftMessageBody,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum RaftMessageBody {
    Raft(ByteBuf),
    /// The leader's log starts after the entry `LogId`, which the receiver appears to lack.
    SnapshotRequired(LogId),
    Removed,
}

/// The methods of [`SiteEnvironment`](hansa_site::SiteEnvironment) that do not read storage.
pub trait ReplicaServices {
    fn sign_bytes(&self, bytes: &[u8]) -> Vec<u8>;
    fn verify_signature(&self, ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool;
    /// Whether one or more rotations lead from the CA certificate `pinned` to `candidate`. An
    /// implementation without real certificates has no rotations.
    fn is_ca_successor(&self, _pinned: &[u8], _candidate: &[u8]) -> bool {
        false
    }
    fn get_next_occurrence(
        &self,
        rule: &Recurrence,
        after: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError>;
}

/// Stub services for a site with no peers and no recurring jobs, as in tests and benchmarks.
pub struct StubServices;

impl ReplicaServices for StubServices {
    fn sign_bytes(&self, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }

    fn verify_signature(&self, _: &[u8], _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn get_next_occurrence(
        &self,
        _: &Recurrence,
        _: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError> {
        Err(RecurrenceError::Unsupported)
    }
}

#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    /// The address at which other replicas reach this one. The membership is updated when it
    /// changes.
    pub address: String,
    pub seed: u64,
    pub intervals: RetryIntervals,
    /// Heartbeats are 2 ticks apart, and an election starts after 10 to 20 ticks without one.
    pub tick_interval: DurationMs,
    /// The maximum size of one entry. A message holds at most this many bytes plus one entry.
    pub max_entry_bytes: usize,
    /// The number of log bytes after which a snapshot is due. Half the size of the last snapshot
    /// applies instead if that is larger.
    pub snapshot_bytes: usize,
    /// The newest format version that this replica supports. The simulator lowers it.
    pub version: Version,
}

impl ReplicaConfig {
    pub fn new(address: String, seed: u64) -> Self {
        Self {
            address,
            seed,
            intervals: RetryIntervals::default(),
            tick_interval: DurationMs(50),
            max_entry_bytes: 1 << 20,
            snapshot_bytes: 4 << 20,
            version: Version::CURRENT,
        }
    }
}
