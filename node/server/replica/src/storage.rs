//! A replica's persistent data types, and the storage interface that it requires.

use std::sync::Arc;

use hansa_model::codec::{EncodeError, Since};
use hansa_model::{Digest, Epoch, JobNumber, JobStatus, Payload, Version};
use hansa_site::{FinalStatus, JobScan, StateError, StatusQuery, StoreWrite};
use serde::{Deserialize, Serialize};

use crate::{Membership, ReplicaId};

/// The persistent storage of a replica. After a crash the storage holds a prefix of its writes,
/// each atomically, including all synced writes.
pub trait ReplicaStorage {
    fn read_metadata(&self) -> Result<RaftMetadata, ReplicaStorageError>;

    /// Stores `metadata`, `entries` and `writes` atomically. `entries` replace the log from the
    /// first entry's index on.
    ///
    /// The storage may then delete the entries up to `metadata.start`, and, once it has synced, the
    /// snapshots before `metadata.snapshot_index`.
    fn write_batch(
        &mut self,
        metadata: &RaftMetadata,
        entries: &[LogEntry],
        writes: &[StoreWrite],
    ) -> Result<(), ReplicaStorageError>;

    fn sync(&mut self) -> Result<(), ReplicaStorageError>;

    /// Reads entries from `index` on, until their size exceeds `max_bytes`.
    fn read_entries(
        &self,
        index: u64,
        max_bytes: usize,
    ) -> Result<Vec<LogEntry>, ReplicaStorageError>;

    fn read_snapshot(&self, index: u64) -> Result<StoredSnapshot, ReplicaStorageError>;

    /// Stores the snapshot durably. It takes effect once the metadata references it.
    fn save_snapshot(
        &mut self,
        stored_snapshot: &StoredSnapshot,
    ) -> Result<(), ReplicaStorageError>;

    /// Atomically and durably replaces the contents with those of `other`.
    fn replace_contents(&mut self, other: &Self) -> Result<(), ReplicaStorageError>;

    fn get_payload(&self, digest: &Digest) -> Result<Option<Arc<Payload>>, ReplicaStorageError>;

    fn get_finished_job(
        &self,
        number: JobNumber,
        task: Option<u32>,
    ) -> Result<Option<JobStatus>, ReplicaStorageError>;

    /// Returns finished jobs and arrays, excluding tasks.
    fn scan_finished_jobs(&self, scan: JobScan) -> Result<Vec<JobStatus>, ReplicaStorageError>;

    fn get_final_statuses(
        &self,
        query: &StatusQuery,
    ) -> Result<Vec<FinalStatus>, ReplicaStorageError>;
}

/// An error of a replica's storage. Every such error stops the replica, since the storage contents
/// are unknown after a failed write or sync.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplicaStorageError {
    #[error("cannot use {location}: {cause}")]
    Failed { location: String, cause: String },
    #[error(
        "{object} is damaged: {cause}. Replace this replica with a new one, or, if the site has no \
         other, restore a backup"
    )]
    Corrupt { object: String, cause: String },
    #[error("not a valid Hansa backup: {0}")]
    InvalidArchive(String),
    #[error(
        "{location} has format version {found}, and this program reads versions 1 to {current}: \
         run the release that wrote it, or a later one",
        current = Version::CURRENT
    )]
    Version { location: String, found: Version },
    #[error("entry {index} of the log does not apply to the site's state: {cause}")]
    Inapplicable { index: u64, cause: StateError },
    #[error("the leader has not logged its last batch, which is invalid: {0}")]
    InvalidBatch(StateError),
    #[error("the leader has not logged its last batch: {0}")]
    BatchVersion(EncodeError),
    #[error("the site's state as of entry {index} is inconsistent: {cause}")]
    Inconsistent { index: u64, cause: StateError },
    #[error("another server is using {0}")]
    InUse(String),
    #[error("{0} contains no site")]
    NotInitialized(String),
    #[error("{0} already contains a site")]
    AlreadyInitialized(String),
}

impl ReplicaStorageError {
    pub fn from_corruption(object: impl ToString, cause: impl ToString) -> Self {
        Self::Corrupt { object: object.to_string(), cause: cause.to_string() }
    }
}

/// A replica's term, vote, commit index and log bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftMetadata {
    pub epoch: Epoch,
    pub id: ReplicaId,
    pub term: u64,
    pub vote: ReplicaId,
    pub commit: u64,
    /// The log contains the entries after `start`, up to and including `end`.
    pub start: LogId,
    pub end: LogId,
    /// The index of the snapshot to load on startup.
    pub snapshot_index: u64,
    /// Payloads and history contain the writes of all entries up to this index, so a replay skips
    /// those writes.
    pub stored_index: u64,
    /// The site's format version, an upper bound for every value in this storage.
    #[serde(with = "Since::<2>")]
    pub version: Version,
}

/// The term and index of a log entry. Ids are ordered as Raft compares logs: the greater id is the
/// more up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogId {
    pub term: u64,
    pub index: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogEntry {
    pub id: LogId,
    pub kind: EntryKind,
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
}

/// The type of an entry's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    /// A batch of records, or its last fragment. A new leader's first entry has no data.
    Records,
    /// A non-final fragment of a batch that exceeds one entry. It is applied only if the last
    /// fragment follows.
    Fragment,
    /// The complete new [`Membership`].
    Members,
}

/// A snapshot of a site and its membership at one committed entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredSnapshot {
    pub index: u64,
    pub members: Membership,
    #[serde(with = "serde_bytes")]
    pub site: Vec<u8>,
}
