//! Implements Raft's log storage: unapplied entries are read from memory, older ones from storage.

use std::cell::OnceCell;
use std::collections::VecDeque;

use hansa_site::StoreWrite;
use raft::eraftpb::{ConfState, Entry, EntryType, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use crate::{EntryKind, LogEntry, LogId, RaftMetadata, ReplicaStorage, ReplicaStorageError};

/// The context of a Raft entry of kind [`EntryKind::Fragment`].
pub(crate) const FRAGMENT_CONTEXT: &[u8] = &[1];

pub(crate) struct LogStorage<D> {
    pub storage: D,
    /// The Raft metadata. Changes to it are persisted with the next write.
    pub metadata: RaftMetadata,
    /// The first storage error. Once it is set, the replica emits no more actions.
    pub fatal_error: OnceCell<ReplicaStorageError>,
    /// The initial Raft configuration.
    configuration: ConfState,
    /// The first known entry of each term.
    terms: Vec<LogId>,
    /// The tail of the log. It includes all unapplied entries, since Raft cannot handle a failure
    /// to read an unapplied entry.
    recent: VecDeque<Entry>,
}

impl<D: ReplicaStorage> LogStorage<D> {
    /// Reads the whole log, which verifies its checksums.
    pub fn from_storage(storage: D, configuration: ConfState) -> Result<Self, ReplicaStorageError> {
        let metadata @ RaftMetadata { start, end, commit, .. } = storage.read_metadata()?;
        let (mut terms, mut recent) = (vec![start], VecDeque::new());
        scan_entries(&storage, start.index, end.index, |entry| {
            record_term(&mut terms, entry.id);
            if entry.id.index > commit {
                recent.push_back(entry.into());
            }
            Ok(())
        })?;
        Ok(Self { storage, metadata, fatal_error: OnceCell::new(), configuration, terms, recent })
    }

    pub fn append_entries(
        &mut self,
        entries: Vec<Entry>,
        writes: &[StoreWrite],
    ) -> Result<(), ReplicaStorageError> {
        let stored: Vec<_> = entries.iter().map(LogEntry::from).collect();
        if let Some(first) = entries.first() {
            let RaftMetadata { start, end, .. } = self.metadata;
            assert!(
                (start.index + 1..=end.index + 1).contains(&first.index),
                "entry {} does not continue the log from {start:?} to {end:?}",
                first.index
            );
            self.terms.retain(|log_id| log_id.index < first.index);
            self.recent.truncate(self.recent.partition_point(|kept| kept.index < first.index));
        }
        for entry in &stored {
            record_term(&mut self.terms, entry.id);
            self.metadata.end = entry.id;
        }
        self.recent.extend(entries);
        self.storage.write_batch(&self.metadata, &stored, writes)?;
        self.storage.sync()
    }

    /// Stores the commit `index`, so that a backup includes those entries, and their `writes`. Both
    /// can be recovered from the log, so no sync is needed.
    pub fn store_commit(
        &mut self,
        index: u64,
        writes: &[StoreWrite],
    ) -> Result<(), ReplicaStorageError> {
        assert!(index <= self.metadata.end.index, "entry {index} is committed but not stored");
        self.recent.drain(..self.recent.partition_point(|entry| entry.index <= index));
        let is_changed = index > self.metadata.commit || !writes.is_empty();
        self.metadata.commit = self.metadata.commit.max(index);
        self.metadata.stored_index = self.metadata.stored_index.max(index);
        if is_changed { self.storage.write_batch(&self.metadata, &[], writes) } else { Ok(()) }
    }

    pub fn sync_metadata(&mut self) -> Result<(), ReplicaStorageError> {
        self.append_entries(Vec::new(), &[])
    }

    /// Discards the entries up to `index`.
    pub fn compact_entries(&mut self, index: u64) {
        if let Ok(term) = self.term(index) {
            self.metadata.start = LogId { term, index };
            self.terms.retain(|log_id| log_id.term >= term);
        }
    }

    /// Unwraps `result` for a caller that cannot fail. On an error, records it and returns the
    /// default; the replica stops before acting on that value.
    pub fn unwrap_or_record_error<T: Default>(&self, result: Result<T, ReplicaStorageError>) -> T {
        result.unwrap_or_else(|error| {
            self.fatal_error.get_or_init(|| error);
            T::default()
        })
    }
}

fn record_term(terms: &mut Vec<LogId>, log_id: LogId) {
    if terms.last().is_none_or(|last| last.term != log_id.term) {
        terms.push(log_id);
    }
}

/// Calls `visit` on the entries after `after` up to `last`, in bounded memory.
pub(crate) fn scan_entries(
    storage: &impl ReplicaStorage,
    after: u64,
    last: u64,
    mut visit: impl FnMut(LogEntry) -> Result<(), ReplicaStorageError>,
) -> Result<(), ReplicaStorageError> {
    let mut next = after + 1;
    while next <= last {
        for entry in read_contiguous_entries(storage, next, last, 1 << 20)? {
            next += 1;
            visit(entry)?;
        }
    }
    Ok(())
}

/// Reads at least one entry, with no gaps, from `first` up to `last` or `max_bytes`.
fn read_contiguous_entries(
    storage: &impl ReplicaStorage,
    first: u64,
    last: u64,
    max_bytes: usize,
) -> Result<Vec<LogEntry>, ReplicaStorageError> {
    let entries = storage.read_entries(first, max_bytes)?.into_iter().zip(first..=last);
    let contiguous = entries.map_while(|(entry, index)| (entry.id.index == index).then_some(entry));
    Some(contiguous.collect::<Vec<_>>()).filter(|entries| !entries.is_empty()).ok_or_else(|| {
        ReplicaStorageError::from_corruption("the log", format!("entry {first} is missing"))
    })
}

impl<D: ReplicaStorage> Storage for LogStorage<D> {
    fn initial_state(&self) -> raft::Result<RaftState> {
        let RaftMetadata { term, vote, commit, .. } = self.metadata;
        let hard_state = HardState { term, vote: vote.into(), commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, self.configuration.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.metadata.start.index {
            return Err(StorageError::Compacted.into());
        }
        let max_bytes = max_size.into().map_or(usize::MAX, |size| size as usize);
        let Some(skip) = self.recent.front().and_then(|first| low.checked_sub(first.index)) else {
            // Raft reads entries older than `recent` only for a lagging follower, and can retry
            // later.
            return match self.unwrap_or_record_error(
                read_contiguous_entries(&self.storage, low, high - 1, max_bytes).map(Some),
            ) {
                Some(entries) => Ok(entries.into_iter().map(Entry::from).collect()),
                None => Err(StorageError::LogTemporarilyUnavailable.into()),
            };
        };
        let mut byte_count = 0;
        let requested = self.recent.range(skip as usize..).take_while(|entry| {
            let is_within_limit = byte_count <= max_bytes;
            byte_count += entry.data.len();
            is_within_limit && entry.index < high
        });
        Ok(requested.cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index > self.metadata.end.index {
            return Err(StorageError::Unavailable.into());
        }
        let term_start = self.terms.iter().rfind(|log_id| log_id.index <= index);
        let term_start = term_start.filter(|_| index >= self.metadata.start.index);
        term_start.map(|log_id| log_id.term).ok_or(StorageError::Compacted.into())
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.metadata.start.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.metadata.end.index)
    }

    /// Returns only the start of the log. The follower fetches the archive itself.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        snapshot.mut_metadata().index = self.metadata.start.index;
        snapshot.mut_metadata().term = self.metadata.start.term;
        Ok(snapshot)
    }
}

pub(crate) fn get_entry_kind(entry: &Entry) -> EntryKind {
    match entry.entry_type {
        EntryType::EntryNormal if entry.context == FRAGMENT_CONTEXT => EntryKind::Fragment,
        EntryType::EntryNormal => EntryKind::Records,
        EntryType::EntryConfChange | EntryType::EntryConfChangeV2 => EntryKind::Members,
    }
}

/// Returns the data of `entry`. A membership change is stored in the context, which Raft leaves to
/// the application.
pub(crate) fn get_entry_data(entry: &Entry) -> &[u8] {
    if get_entry_kind(entry) == EntryKind::Members { &entry.context } else { &entry.data }
}

impl From<&Entry> for LogEntry {
    fn from(entry: &Entry) -> Self {
        let log_id = LogId { term: entry.term, index: entry.index };
        Self { id: log_id, kind: get_entry_kind(entry), data: get_entry_data(entry).to_vec() }
    }
}

impl From<LogEntry> for Entry {
    fn from(LogEntry { id: log_id, kind, data }: LogEntry) -> Self {
        let (entry_type, data, context) = match kind {
            EntryKind::Records => (EntryType::EntryNormal, data, Vec::new()),
            EntryKind::Fragment => (EntryType::EntryNormal, data, FRAGMENT_CONTEXT.to_vec()),
            EntryKind::Members => (EntryType::EntryConfChangeV2, Vec::new(), data),
        };
        let (data, context) = (data.into(), context.into());
        Self {
            entry_type,
            term: log_id.term,
            index: log_id.index,
            data,
            context,
            ..Self::default()
        }
    }
}
