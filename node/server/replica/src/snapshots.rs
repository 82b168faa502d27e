//! Snapshots of committed state, log compaction, and catching up from another replica's archive.

use hansa_model::ClockReading;
use hansa_site::Snapshot;

use crate::{
    LogId, Membership, RaftMetadata, Replica, ReplicaAction, ReplicaId, ReplicaStorage,
    ReplicaStorageError, StoredSnapshot, consensus,
};

/// A snapshot that has been taken but not yet encoded, which is the slow step.
pub struct PendingSnapshot {
    index: u64,
    members: Membership,
    site: Box<Snapshot>,
}

impl PendingSnapshot {
    /// Encodes the snapshot. Fails on an inconsistent state, which must not replace the log that
    /// produced it.
    pub fn into_stored_snapshot(self) -> Result<StoredSnapshot, ReplicaStorageError> {
        let Self { index, members, site } = self;
        site.check_invariants()
            .map_err(|cause| ReplicaStorageError::Inconsistent { index, cause })?;
        Ok(StoredSnapshot { index, members, site: site.to_bytes() })
    }
}

/// The index and size of a [`StoredSnapshot`] that has been saved durably.
#[derive(Clone, Copy, Debug)]
pub struct SavedSnapshot {
    index: u64,
    bytes: usize,
}

impl From<&StoredSnapshot> for SavedSnapshot {
    fn from(stored_snapshot: &StoredSnapshot) -> Self {
        Self { index: stored_snapshot.index, bytes: stored_snapshot.site.len() }
    }
}

impl<D: ReplicaStorage> Replica<D> {
    fn take_snapshot_if_due(&self, index: u64) -> Option<PendingSnapshot> {
        let state = &self.state;
        let is_due = state.log_bytes >= self.config.snapshot_bytes.max(state.snapshot_bytes / 2);
        // The snapshot has the committed membership, so no membership change may lie between the
        // commit index and `index`.
        let is_consistent = state.fragments.is_empty() && !self.raft.raft.has_pending_conf();
        (is_due && is_consistent && !self.is_saving_snapshot).then(|| PendingSnapshot {
            index,
            members: state.members.clone(),
            site: Box::new(state.site.take_snapshot()),
        })
    }

    /// Takes a snapshot, if one is due, of the leader's site at the uncommitted entry `index`.
    pub(crate) fn take_uncommitted_snapshot(&mut self, index: u64) {
        if self.leader_state.as_ref().is_some_and(|leader_state| leader_state.snapshot.is_none()) {
            let pending_snapshot = self.take_snapshot_if_due(index);
            if let Some(leader_state) = &mut self.leader_state {
                leader_state.snapshot = pending_snapshot;
            }
        }
    }

    pub(crate) fn snapshot_committed_state(&mut self) {
        let applied = self.state.applied_index;
        let pending_snapshot = match &mut self.leader_state {
            Some(leader_state) => {
                leader_state.snapshot.take_if(|pending_snapshot| pending_snapshot.index <= applied)
            }
            None => self.take_snapshot_if_due(applied),
        };
        if let Some(pending_snapshot) = pending_snapshot {
            (self.is_saving_snapshot, self.state.log_bytes) = (true, 0);
            self.actions.push_back(ReplicaAction::Snapshot(pending_snapshot));
        }
    }

    /// Makes `saved` the startup snapshot, and compacts the entries that no replica is likely to
    /// need.
    pub fn handle_snapshot_saved(&mut self, clock: ClockReading, saved: SavedSnapshot) {
        self.is_saving_snapshot = false;
        let previous = self.get_metadata().snapshot_index;
        if saved.index <= previous || self.check_fatal_error().is_err() {
            return;
        }
        self.state.snapshot_bytes = saved.bytes;
        // Keep enough log that a briefly offline or lagging replica does not need a full archive.
        let required_indexes =
            self.get_members().keys().filter(|id| **id != self.get_id()).map(|&id| {
                let is_replicating = self.is_leader() && self.is_reachable(id, clock.monotonic);
                if is_replicating { previous.min(self.get_match_index(id)) } else { previous }
            });
        let start = required_indexes.min().unwrap_or(saved.index);
        let log = self.raft.mut_store();
        log.metadata.snapshot_index = saved.index;
        log.compact_entries(start);
        // `sync_metadata` also makes the history up to the snapshot durable, no later than the
        // metadata.
        let sync_result = log.sync_metadata();
        log.unwrap_or_record_error(sync_result);
    }

    pub(crate) fn fetch_archive_if_lagging(&mut self, start: LogId, address: String) {
        let log = &self.raft.raft.raft_log;
        let has_entry = start.index <= log.committed || log.match_term(start.index, start.term);
        if !has_entry && !self.is_fetching_archive {
            self.is_fetching_archive = true;
            self.actions.push_back(ReplicaAction::FetchArchive { address });
        }
    }

    /// Reports the result of a [`ReplicaAction::FetchArchive`]. `archive` is `None` after a
    /// failure, and the leader soon triggers another fetch.
    pub fn handle_archive_fetched(&mut self, archive: Option<D>) {
        self.is_fetching_archive = false;
        self.archive = archive;
    }

    /// Replaces the storage with `archive`, keeping this replica's id, term and vote.
    pub(crate) fn install_archive(&mut self, mut archive: D) -> Result<(), ReplicaStorageError> {
        let (remote, local, raft) =
            (archive.read_metadata()?, *self.get_metadata(), &self.raft.raft);
        let end = LogId { term: raft.raft_log.last_term(), index: raft.raft_log.last_index() };
        // Only a more up-to-date log is guaranteed to contain every entry that this replica has
        // acknowledged.
        let is_newer = remote.end > end && remote.commit >= raft.raft_log.committed;
        if !is_newer || remote.epoch != local.epoch || self.is_leader() {
            return Ok(());
        }
        let (term, vote) = if remote.term > raft.term {
            (remote.term, ReplicaId::NONE)
        } else {
            (raft.term, ReplicaId(raft.vote))
        };
        archive.write_batch(&RaftMetadata { id: local.id, term, vote, ..remote }, &[], &[])?;
        self.get_storage_mut().replace_contents(&archive)?;
        // Raft cannot return its storage, so the old node is given the archive in its place.
        let storage = std::mem::replace(self.get_storage_mut(), archive);
        (self.raft, self.state) = consensus::start_raft_node(storage, &self.config)?;
        Ok(())
    }
}
