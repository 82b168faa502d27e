//! Initializes a replica's storage: by bootstrap, join or restore.

use hansa_model::{Epoch, TimestampMs};
use hansa_site::{Site, StoreWrite};

use crate::state_machine::StateMachine;
use crate::{
    LogId, Membership, RaftMetadata, ReplicaId, ReplicaStorage, ReplicaStorageError, StoredSnapshot,
};

/// Initializes empty `storage` as the only replica of `site`.
pub fn bootstrap_storage(
    storage: &mut impl ReplicaStorage,
    site: &Site,
) -> Result<(), ReplicaStorageError> {
    initialize_single_replica(storage, site, LogId { term: 1, index: 1 }, &[])
}

/// Converts an `archive` of another replica's storage into the storage of the new replica `id`.
pub fn prepare_joined_storage(
    archive: &mut impl ReplicaStorage,
    id: ReplicaId,
) -> Result<(), ReplicaStorageError> {
    let metadata = RaftMetadata { id, vote: ReplicaId::NONE, ..archive.read_metadata()? };
    archive.write_batch(&metadata, &[], &[])?;
    archive.sync()
}

/// Converts a backup `archive` into the only replica of its site, in a new `epoch`.
pub fn prepare_restored_storage(
    archive: &mut impl ReplicaStorage,
    epoch: Epoch,
    now: TimestampMs,
) -> Result<(), ReplicaStorageError> {
    let metadata = archive.read_metadata()?;
    // Load only the entries up to `metadata.commit`: an uncommitted entry may have been overwritten
    // by another entry that reused its job numbers.
    let (mut state, mut writes) =
        StateMachine::load_from_storage(archive, &metadata, metadata.commit)?;
    writes.push(state.site.begin_epoch(epoch, now));
    let log_id = LogId { term: metadata.term + 1, index: metadata.end.index + 1 };
    initialize_single_replica(archive, &state.site, log_id, &writes)
}

fn initialize_single_replica(
    storage: &mut impl ReplicaStorage,
    site: &Site,
    log_id: LogId,
    writes: &[StoreWrite],
) -> Result<(), ReplicaStorageError> {
    let LogId { term, index } = log_id;
    let (id, members) = Membership::create_initial();
    storage.save_snapshot(&StoredSnapshot {
        index,
        members,
        site: site.take_snapshot().to_bytes(),
    })?;
    let (commit, snapshot_index, stored_index) = (index, index, index);
    let metadata = RaftMetadata {
        epoch: site.get_epoch(),
        id,
        term,
        vote: ReplicaId::NONE,
        commit,
        start: log_id,
        end: log_id,
        snapshot_index,
        stored_index,
        version: site.get_version(),
    };
    storage.write_batch(&metadata, &[], writes)?;
    storage.sync()
}
