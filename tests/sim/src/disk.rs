//! In-memory replica storage. A power loss keeps only a prefix of the writes since the last sync.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use hansa_model::{Digest, JobNumber, JobStatus, Payload};
use hansa_replica::{LogEntry, RaftMetadata, ReplicaStorage, ReplicaStorageError, StoredSnapshot};
use hansa_site::{AccountingRecord, FinalStatus, JobScan, StatusQuery, StoreWrite};

/// A shared handle to a replica's in-memory storage. The simulator keeps a clone, so that the
/// storage outlives the replica.
#[derive(Clone, Default)]
pub(crate) struct MemoryDisk(Rc<RefCell<DiskState>>);

#[derive(Default)]
struct DiskState {
    visible: DiskContent,
    durable: DiskContent,
    unsynced: Vec<DiskUpdate>,
    next_sync_fails: bool,
}

struct DiskUpdate(RaftMetadata, Vec<LogEntry>, Vec<StoreWrite>);

#[derive(Clone, Default)]
struct DiskContent {
    metadata: Option<RaftMetadata>,
    log: BTreeMap<u64, LogEntry>,
    snapshots: BTreeMap<u64, StoredSnapshot>,
    history: StoredHistory,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct StoredHistory {
    final_statuses: Vec<FinalStatus>,
    pub payloads: BTreeMap<Digest, Arc<Payload>>,
    pub finished_jobs: BTreeMap<(Option<u32>, JobNumber), JobStatus>,
    /// The accounting records, in a list rather than a map so that a duplicate write is detectable.
    pub accounting_records: Vec<AccountingRecord>,
    pub other_row_count: usize,
}

impl DiskContent {
    fn apply_update(&mut self, DiskUpdate(metadata, entries, writes): &DiskUpdate) {
        self.metadata = Some(*metadata);
        if let Some(first) = entries.first() {
            self.log.split_off(&first.id.index);
        }
        self.log.extend(entries.iter().map(|entry| (entry.id.index, entry.clone())));
        while let Some(compacted) =
            self.log.first_entry().filter(|entry| *entry.key() <= metadata.start.index)
        {
            compacted.remove();
        }
        self.snapshots.retain(|index, _| *index >= metadata.snapshot_index);
        let history = &mut self.history;
        for write in writes.iter().cloned() {
            match write {
                StoreWrite::InsertPayload(digest, payload) => {
                    _ = history.payloads.insert(digest, payload)
                }
                StoreWrite::DeletePayload(digest) => _ = history.payloads.remove(&digest),
                StoreWrite::FinishedJob(job) => {
                    history
                        .finished_jobs
                        .insert((job.id.kind.get_task_index(), job.id.number), *job);
                }
                StoreWrite::FinalStatus(status) => history.final_statuses.push(*status),
                StoreWrite::Accounting(record) => history.accounting_records.push(*record),
                StoreWrite::Audit(_) | StoreWrite::VerifierLog(_) => history.other_row_count += 1,
            }
        }
    }
}

impl MemoryDisk {
    /// Returns an independent copy, for a backup or a new replica.
    pub fn create_copy(&self) -> Self {
        let visible = self.0.borrow().visible.clone();
        Self(Rc::new(
            DiskState { durable: visible.clone(), visible, ..DiskState::default() }.into(),
        ))
    }

    pub fn get_history(&self) -> StoredHistory {
        self.0.borrow().visible.history.clone()
    }

    pub fn set_next_sync_fails(&self, fails: bool) {
        self.0.borrow_mut().next_sync_fails = fails;
    }

    pub fn simulate_power_loss(&self, random: &mut fastrand::Rng) {
        let disk_state = &mut *self.0.borrow_mut();
        disk_state.unsynced.truncate(random.usize(..=disk_state.unsynced.len()));
        for update in disk_state.unsynced.drain(..) {
            disk_state.durable.apply_update(&update);
        }
        disk_state.visible = disk_state.durable.clone();
    }
}

impl ReplicaStorage for MemoryDisk {
    fn read_metadata(&self) -> Result<RaftMetadata, ReplicaStorageError> {
        self.0
            .borrow()
            .visible
            .metadata
            .ok_or(ReplicaStorageError::NotInitialized("the disk".into()))
    }

    fn write_batch(
        &mut self,
        metadata: &RaftMetadata,
        entries: &[LogEntry],
        writes: &[StoreWrite],
    ) -> Result<(), ReplicaStorageError> {
        let (disk_state, update) =
            (&mut *self.0.borrow_mut(), DiskUpdate(*metadata, entries.to_vec(), writes.to_vec()));
        disk_state.visible.apply_update(&update);
        disk_state.unsynced.push(update);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), ReplicaStorageError> {
        let disk_state = &mut *self.0.borrow_mut();
        if std::mem::take(&mut disk_state.next_sync_fails) {
            return Err(ReplicaStorageError::Failed {
                location: "the disk".into(),
                cause: "injected sync failure".into(),
            });
        }
        for update in disk_state.unsynced.drain(..) {
            disk_state.durable.apply_update(&update);
        }
        Ok(())
    }

    fn read_entries(
        &self,
        index: u64,
        max_bytes: usize,
    ) -> Result<Vec<LogEntry>, ReplicaStorageError> {
        let (disk_state, mut byte_count) = (self.0.borrow(), 0);
        let entries = disk_state.visible.log.range(index..).map(|(_, entry)| entry);
        let entries = entries.take_while(|entry| {
            let is_within_limit = byte_count <= max_bytes;
            byte_count += entry.data.len();
            is_within_limit
        });
        Ok(entries.cloned().collect())
    }

    fn read_snapshot(&self, index: u64) -> Result<StoredSnapshot, ReplicaStorageError> {
        let snapshot = self.0.borrow().visible.snapshots.get(&index).cloned();
        snapshot.ok_or_else(|| ReplicaStorageError::from_corruption("the snapshot", "not found"))
    }

    fn save_snapshot(&mut self, snapshot: &StoredSnapshot) -> Result<(), ReplicaStorageError> {
        let disk_state = &mut *self.0.borrow_mut();
        for content in [&mut disk_state.visible, &mut disk_state.durable] {
            content.snapshots.insert(snapshot.index, snapshot.clone());
        }
        Ok(())
    }

    fn replace_contents(&mut self, other: &Self) -> Result<(), ReplicaStorageError> {
        self.0.swap(&other.create_copy().0);
        Ok(())
    }

    fn get_payload(&self, digest: &Digest) -> Result<Option<Arc<Payload>>, ReplicaStorageError> {
        Ok(self.0.borrow().visible.history.payloads.get(digest).cloned())
    }

    fn get_finished_job(
        &self,
        number: JobNumber,
        task: Option<u32>,
    ) -> Result<Option<JobStatus>, ReplicaStorageError> {
        Ok(self.0.borrow().visible.history.finished_jobs.get(&(task, number)).cloned())
    }

    fn get_final_statuses(
        &self,
        query: &StatusQuery,
    ) -> Result<Vec<FinalStatus>, ReplicaStorageError> {
        Ok(query.select_statuses(self.0.borrow().visible.history.final_statuses.iter().cloned()))
    }

    fn scan_finished_jobs(&self, scan: JobScan) -> Result<Vec<JobStatus>, ReplicaStorageError> {
        let disk_state = self.0.borrow();
        let (first, last) = scan.get_number_range().into_inner();
        let jobs = disk_state.visible.history.finished_jobs.range((None, first)..=(None, last));
        Ok(scan.take_items(jobs.map(|(_, job)| job.clone())))
    }
}
