//! Drives Raft: ticks, messages, and the ordering of syncs, sends and commits.

use hansa_model::{ClockReading, TimestampMs, Version};
use protobuf::Message as _;
use raft::eraftpb::{Entry, Message, MessageType};
use raft::{Config, RawNode, SnapshotStatus, StateRole};
use tracing_slog::TracingSlogDrain;

use crate::interface::RaftMessageBody;
use crate::log::{LogStorage, get_entry_data, get_entry_kind};
use crate::members::LastContact;
use crate::state_machine::StateMachine;
use crate::{
    EntryKind, LogId, RaftMessage, Replica, ReplicaAction, ReplicaConfig, ReplicaId,
    ReplicaStorage, ReplicaStorageError,
};

pub(crate) const ELECTION_TICKS: usize = 10;

pub(crate) struct TickTimer {
    next_tick: TimestampMs,
    /// The number of ticks without a heartbeat before an election starts.
    election_timeout: usize,
}

impl TickTimer {
    pub fn new(next_tick: TimestampMs) -> Self {
        Self { next_tick, election_timeout: ELECTION_TICKS }
    }
}

pub(crate) fn start_raft_node<D: ReplicaStorage>(
    storage: D,
    config: &ReplicaConfig,
) -> Result<(RawNode<LogStorage<D>>, StateMachine), ReplicaStorageError> {
    let metadata = storage.read_metadata()?;
    let (state, writes) = StateMachine::load_from_storage(&storage, &metadata, metadata.commit)?;
    let mut log = LogStorage::from_storage(storage, state.members.to_conf_state())?;
    log.store_commit(state.applied_index, &writes)?;
    let raft_config = Config {
        election_tick: ELECTION_TICKS,
        heartbeat_tick: 2,
        applied: state.applied_index,
        max_size_per_msg: config.max_entry_bytes as u64,
        max_inflight_msgs: 32,
        check_quorum: true,
        pre_vote: true,
        // Followers serve no requests, so they can learn the commit index from the next message.
        skip_bcast_commit: true,
        ..Config::new(log.metadata.id.into())
    };
    let raft =
        RawNode::new(&raft_config, log, &slog::Logger::root(TracingSlogDrain, slog::o!()))
            .map_err(|cause| ReplicaStorageError::from_corruption("the list of replicas", cause))?;
    Ok((raft, state))
}

impl<D: ReplicaStorage> Replica<D> {
    /// Handles a Raft `message`. `version` is the newest format version that the sender is known to
    /// support.
    pub fn receive_message(&mut self, clock: ClockReading, message: RaftMessage, version: Version) {
        let RaftMessage { epoch, from, address, to, body } = message;
        if epoch != self.get_metadata().epoch
            || to != self.get_id()
            || self.check_fatal_error().is_err()
        {
            return;
        }
        if self.state.members.has_removed(from) {
            if !matches!(body, RaftMessageBody::Removed) {
                self.send_message(from, address, RaftMessageBody::Removed);
            }
            return;
        }
        let contact =
            LastContact { address: address.clone(), received_at: clock.monotonic, version };
        self.contacts.insert(from, contact);
        match body {
            RaftMessageBody::Removed => self.actions.push_back(ReplicaAction::Removed),
            RaftMessageBody::SnapshotRequired(start) => {
                self.fetch_archive_if_lagging(start, address)
            }
            RaftMessageBody::Raft(bytes) => {
                if let Ok(message) = Message::parse_from_bytes(&bytes) {
                    // Raft rejects messages that are invalid in its current state, which is
                    // equivalent to message loss.
                    self.raft.step(message).ok();
                }
                let step_down_result = self.step_down_if_not_leader();
                self.get_log().unwrap_or_record_error(step_down_result);
            }
        }
    }

    pub(crate) fn send_message(&mut self, to: ReplicaId, address: String, body: RaftMessageBody) {
        let (epoch, from) = (self.get_metadata().epoch, self.get_id());
        let message = RaftMessage { epoch, from, address: self.config.address.clone(), to, body };
        self.actions.push_back(ReplicaAction::Send { address, message });
    }

    fn send_raft_messages(&mut self, messages: Vec<Message>) {
        for message in messages {
            let body = if message.msg_type == MessageType::MsgSnapshot {
                // Raft keeps probing, and so detects when the follower has installed the archive.
                self.raft.report_snapshot(message.to, SnapshotStatus::Finish);
                let start = message.get_snapshot().get_metadata();
                Some(RaftMessageBody::SnapshotRequired(LogId {
                    term: start.term,
                    index: start.index,
                }))
            } else {
                message.write_to_bytes().ok().map(|bytes| RaftMessageBody::Raft(bytes.into()))
            };
            if let (Some(address), Some(body)) = (self.get_address(ReplicaId(message.to)), body) {
                self.send_message(ReplicaId(message.to), address.to_owned(), body);
            }
        }
    }

    pub(crate) fn get_next_tick(&self) -> Option<TimestampMs> {
        let is_single_replica = self.state.members.replicas.keys().eq([&self.get_id()]);
        (!is_single_replica).then_some(self.tick_timer.next_tick)
    }

    /// Advances Raft by at most one tick, so that a stall of this process is not mistaken for a
    /// leader failure.
    pub(crate) fn advance_tick(&mut self, now: TimestampMs) {
        if self.is_only_voter() && self.raft.raft.state != StateRole::Leader {
            self.raft.campaign().ok();
        }
        if self.get_next_tick().is_none_or(|next| next > now) {
            return;
        }
        self.tick_timer.next_tick = now + self.config.tick_interval;
        let raft = &mut self.raft.raft;
        // Raft draws its election timeouts from the thread-local generator, which cannot be seeded.
        if raft.election_elapsed == 0 {
            self.tick_timer.election_timeout =
                self.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        raft.set_randomized_election_timeout(self.tick_timer.election_timeout);
        raft.tick();
    }

    /// Processes Raft's `Ready`: sends messages, persists entries and applies commits.
    pub(crate) fn process_ready(
        &mut self,
        execute: &mut dyn FnMut(ReplicaAction),
    ) -> Result<(), ReplicaStorageError> {
        let mut ready = self.raft.ready();
        // A leader sends its entries in parallel with its own sync.
        self.send_raft_messages(ready.take_messages());
        if let Some(hard_state) = ready.hs() {
            let metadata = &mut self.raft.mut_store().metadata;
            (metadata.term, metadata.vote) = (hard_state.term, ReplicaId(hard_state.vote));
        }
        // With a single voter, an entry is committed as soon as it is stored.
        let (is_single_voter, log) =
            (self.is_only_voter() && self.is_leader(), &self.raft.raft.raft_log);
        let commit = if is_single_voter { log.last_index() } else { log.committed };
        let (committed, confirmed) = (ready.take_committed_entries(), ready.take_read_states());
        if ready.must_sync() {
            self.emit_actions(execute)?;
            self.update_metadata_version();
            let metadata = &mut self.raft.mut_store().metadata;
            metadata.commit = metadata.commit.max(commit);
            let mut writes = Vec::new();
            // With a single voter, the batches' history writes can share one transaction with the
            // log entries.
            if let Some(leader_state) = self.leader_state.as_mut().filter(|_| is_single_voter) {
                (writes, metadata.stored_index) = (leader_state.take_writes(), commit);
            }
            self.raft.mut_store().append_entries(ready.take_entries(), &writes)?;
        }
        self.send_raft_messages(ready.take_persisted_messages());
        let mut light_ready = self.raft.advance_append(ready);
        self.send_raft_messages(light_ready.take_messages());
        self.emit_actions(execute)?;
        if let Some(leader_state) = &mut self.leader_state {
            for read in &confirmed {
                leader_state.confirm_batch(&read.request_ctx);
            }
        }
        self.apply_committed_entries(
            committed.into_iter().chain(light_ready.take_committed_entries()),
        )?;
        self.raft.advance_apply();
        Ok(())
    }

    fn update_metadata_version(&mut self) {
        let metadata = &mut self.raft.mut_store().metadata;
        metadata.version = metadata.version.max(self.state.site.get_version());
    }

    fn apply_committed_entries(
        &mut self,
        entries: impl Iterator<Item = Entry>,
    ) -> Result<(), ReplicaStorageError> {
        let (mut writes, mut has_membership_changed) = (Vec::new(), false);
        for entry in entries {
            let (kind, bytes) = (get_entry_kind(&entry), get_entry_data(&entry));
            if kind == EntryKind::Members {
                let before = self.state.members.clone();
                self.state.apply_entry(entry.index, kind, bytes)?;
                self.apply_membership(&before)?;
                has_membership_changed = true;
            } else if self.leader_state.is_some() {
                self.state.advance_applied_index(entry.index, bytes);
            } else {
                let entry_writes = self.state.apply_entry(entry.index, kind, bytes)?;
                if entry.index > self.get_metadata().stored_index {
                    writes.extend(entry_writes);
                }
            }
        }
        self.release_batches(&mut writes);
        self.update_metadata_version();
        self.raft.mut_store().store_commit(self.state.applied_index, &writes)?;
        if let Some(leader_state) = &mut self.leader_state {
            leader_state.mark_writes_stored();
        }
        // A replica that lost a membership change in a crash could wait for the vote of a removed
        // replica.
        if has_membership_changed { self.raft.mut_store().sync_metadata() } else { Ok(()) }
    }
}
