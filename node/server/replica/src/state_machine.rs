//! The replicated state machine, which applies committed entries.

use hansa_model::{Version, codec};
use hansa_site::{LogRecord, Site, StoreWrite};

use crate::log::scan_entries;
use crate::{EntryKind, Membership, RaftMetadata, ReplicaStorage, ReplicaStorageError};

pub(crate) struct StateMachine {
    pub site: Site,
    pub members: Membership,
    /// The index of the last applied committed entry. A leader's site is ahead of it.
    pub applied_index: u64,
    /// The fragments received so far of a batch that spans entries.
    pub fragments: Vec<u8>,
    /// The size of the last snapshot, and of the log since then.
    pub snapshot_bytes: usize,
    pub log_bytes: usize,
}

impl StateMachine {
    /// Loads the snapshot and applies the log up to `last`. Also returns the writes that are not
    /// yet in storage.
    pub fn load_from_storage(
        storage: &impl ReplicaStorage,
        metadata: &RaftMetadata,
        last: u64,
    ) -> Result<(Self, Vec<StoreWrite>), ReplicaStorageError> {
        let stored_snapshot = storage.read_snapshot(metadata.snapshot_index)?;
        let mut state = Self {
            site: Site::from_snapshot(&stored_snapshot.site)
                .map_err(|cause| ReplicaStorageError::from_corruption("the snapshot", cause))?,
            members: stored_snapshot.members,
            applied_index: stored_snapshot.index,
            fragments: Vec::new(),
            snapshot_bytes: stored_snapshot.site.len(),
            log_bytes: 0,
        };
        drop(stored_snapshot.site);
        let mut unstored = Vec::new();
        scan_entries(storage, state.applied_index, last, |entry| {
            let writes = state.apply_entry(entry.id.index, entry.kind, &entry.data)?;
            if entry.id.index > metadata.stored_index {
                unstored.extend(writes);
            }
            Ok(())
        })?;
        let index = state.applied_index;
        state
            .site
            .check_invariants()
            .map_err(|cause| ReplicaStorageError::Inconsistent { index, cause })?;
        Ok((state, unstored))
    }

    pub fn apply_entry(
        &mut self,
        index: u64,
        kind: EntryKind,
        bytes: &[u8],
    ) -> Result<Vec<StoreWrite>, ReplicaStorageError> {
        let to_corruption_error = |cause| {
            ReplicaStorageError::from_corruption(format!("entry {index} of the log"), cause)
        };
        self.advance_applied_index(index, bytes);
        match kind {
            EntryKind::Members => {
                self.members = codec::decode_stored(bytes).map_err(to_corruption_error)?
            }
            EntryKind::Fragment => self.fragments.extend(bytes),
            // A new leader's first entry: the previous leader's partial batch will never be
            // completed.
            EntryKind::Records if bytes.is_empty() => self.fragments = Vec::new(),
            EntryKind::Records => {
                let mut batch = std::mem::take(&mut self.fragments);
                batch.extend(bytes);
                let records: Vec<LogRecord> =
                    codec::decode_stored(&batch).map_err(to_corruption_error)?;
                return self.apply_records(index, records, codec::get_version(&batch));
            }
        }
        Ok(Vec::new())
    }

    fn apply_records(
        &mut self,
        index: u64,
        records: Vec<LogRecord>,
        version: Version,
    ) -> Result<Vec<StoreWrite>, ReplicaStorageError> {
        let to_inapplicable_error = |cause| ReplicaStorageError::Inapplicable { index, cause };
        for record in records {
            match self.site.apply_record(record) {
                Ok(()) => {}
                // A version 1 leader logged records without validation, and every replica skipped
                // those that failed.
                Err(cause) if version == Version::FIRST => {
                    tracing::warn!(index, %cause, "skipping a record of format version 1");
                }
                Err(cause) => return Err(to_inapplicable_error(cause)),
            }
        }
        Ok(self.site.take_effects().map_err(to_inapplicable_error)?.writes)
    }

    /// Advances the applied index over an entry without applying its records.
    pub fn advance_applied_index(&mut self, index: u64, bytes: &[u8]) {
        /// The bytes added to `log_bytes` for each entry, so that empty entries are eventually
        /// compacted too.
        const ENTRY_OVERHEAD_BYTES: usize = 32;
        assert_eq!(index, self.applied_index + 1, "entries are applied in order, each once");
        self.applied_index = index;
        self.log_bytes += bytes.len() + ENTRY_OVERHEAD_BYTES;
    }
}
