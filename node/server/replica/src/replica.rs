//! One replica of a site: the methods that its driver calls, and their processing order.

use std::collections::{BTreeMap, VecDeque};

use hansa_model::{ClockReading, TimestampMs};
use hansa_site::{Site, SiteOutput};
use raft::RawNode;

use crate::consensus::{self, TickTimer};
use crate::leader::RaftLeaderState;
use crate::log::LogStorage;
use crate::members::LastContact;
use crate::state_machine::StateMachine;
use crate::{
    RaftMetadata, ReplicaAction, ReplicaConfig, ReplicaId, ReplicaServices, ReplicaStorage,
    ReplicaStorageError,
};

/// A Raft replica of a site. Pass it all pending input ([`Self::handle_event`],
/// [`Self::receive_message`] and so on), then call [`Self::flush_batch`] once, so that the whole
/// batch shares one sync. Flush again on new input, or at [`Self::get_next_wakeup`].
pub struct Replica<D: ReplicaStorage> {
    pub(crate) raft: RawNode<LogStorage<D>>,
    pub(crate) state: StateMachine,
    /// The leader-only state, which is `Some` while this replica is leader.
    pub(crate) leader_state: Option<RaftLeaderState>,
    pub(crate) services: Box<dyn ReplicaServices>,
    pub(crate) config: ReplicaConfig,
    pub(crate) random: fastrand::Rng,
    pub(crate) tick_timer: TickTimer,
    /// The last contact with each replica that has sent a message since this replica started.
    pub(crate) contacts: BTreeMap<ReplicaId, LastContact>,
    pub(crate) actions: VecDeque<ReplicaAction>,
    /// Whether the driver is executing a [`ReplicaAction::Snapshot`]. `is_fetching_archive` tracks
    /// [`ReplicaAction::FetchArchive`].
    pub(crate) is_saving_snapshot: bool,
    pub(crate) is_fetching_archive: bool,
    /// Another replica's storage, to be installed at the next flush.
    pub(crate) archive: Option<D>,
    /// Whether work is already pending for the next flush.
    pub(crate) is_flush_due: bool,
}

impl<D: ReplicaStorage> Replica<D> {
    /// Loads the committed state. A single replica becomes leader at its first flush.
    pub fn open(
        storage: D,
        services: Box<dyn ReplicaServices>,
        config: ReplicaConfig,
        clock: ClockReading,
    ) -> Result<Self, ReplicaStorageError> {
        let (raft, state) = consensus::start_raft_node(storage, &config)?;
        let is_removed = state.members.has_removed(ReplicaId(raft.raft.id));
        Ok(Self {
            raft,
            state,
            leader_state: None,
            services,
            random: fastrand::Rng::with_seed(config.seed),
            tick_timer: TickTimer::new(clock.monotonic + config.tick_interval),
            config,
            contacts: BTreeMap::new(),
            actions: VecDeque::from_iter(is_removed.then_some(ReplicaAction::Removed)),
            is_saving_snapshot: false,
            is_fetching_archive: false,
            archive: None,
            is_flush_due: true,
        })
    }

    /// Logs the batch's records, and passes every action that is ready to `execute`.
    ///
    /// After an error no more actions are emitted: stop, and reopen the storage.
    pub fn flush_batch(
        &mut self,
        clock: ClockReading,
        execute: &mut dyn FnMut(ReplicaAction),
    ) -> Result<(), ReplicaStorageError> {
        let result = self.check_fatal_error().and_then(|()| self.process_batch(clock, execute));
        self.get_log().unwrap_or_record_error(result);
        self.check_fatal_error()
    }

    fn process_batch(
        &mut self,
        clock: ClockReading,
        execute: &mut dyn FnMut(ReplicaAction),
    ) -> Result<(), ReplicaStorageError> {
        self.is_flush_due = false;
        if let Some(archive) = self.archive.take() {
            self.install_archive(archive)?;
        }
        self.advance_tick(clock.monotonic);
        self.step_down_if_not_leader()?;
        self.seal_batch(clock)?;
        loop {
            self.apply_raft_role(clock)?;
            self.propose_membership_changes(clock.monotonic)?;
            self.emit_actions(execute)?;
            if !self.raft.has_ready() {
                break;
            }
            self.process_ready(execute)?;
        }
        self.snapshot_committed_state();
        self.emit_actions(execute)
    }

    pub(crate) fn emit_actions(
        &mut self,
        execute: &mut dyn FnMut(ReplicaAction),
    ) -> Result<(), ReplicaStorageError> {
        self.check_fatal_error()?;
        // Emit responses last: a launch has a longer path than the response to its submission.
        self.actions.make_contiguous().sort_by_key(|action| {
            matches!(action, ReplicaAction::Output(SiteOutput::Response { .. }))
        });
        for action in self.actions.drain(..) {
            execute(action);
        }
        Ok(())
    }

    pub(crate) fn check_fatal_error(&self) -> Result<(), ReplicaStorageError> {
        self.get_log().fatal_error.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns the monotonic time at which to flush if no input arrives, or `None` for an idle
    /// single replica.
    pub fn get_next_wakeup(&self) -> Option<TimestampMs> {
        if self.is_flush_due {
            return Some(TimestampMs(0));
        }
        let site_wakeup =
            self.leader_state.as_ref().and_then(|_| self.state.site.get_next_wakeup());
        site_wakeup.into_iter().chain(self.get_next_tick()).min()
    }

    pub fn get_id(&self) -> ReplicaId {
        self.get_metadata().id
    }

    pub fn is_leader(&self) -> bool {
        self.leader_state.is_some()
    }

    /// Returns the address of the current or incoming leader, as known to this replica.
    pub fn get_leader_address(&self) -> Option<&str> {
        self.get_address(ReplicaId(self.raft.raft.leader_id))
    }

    /// Returns the site's state machine. On the leader it includes uncommitted records.
    pub fn get_site(&self) -> &Site {
        &self.state.site
    }

    /// Returns the index of the last committed entry that this replica has applied.
    pub fn get_applied_index(&self) -> u64 {
        self.state.applied_index
    }

    /// Returns the index of the last entry in this replica's log, which may be uncommitted.
    pub fn get_last_index(&self) -> u64 {
        self.raft.raft.raft_log.last_index()
    }

    pub fn get_storage(&self) -> &D {
        &self.get_log().storage
    }

    pub fn get_storage_mut(&mut self) -> &mut D {
        &mut self.raft.mut_store().storage
    }

    pub(crate) fn get_log(&self) -> &LogStorage<D> {
        self.raft.store()
    }

    pub(crate) fn get_metadata(&self) -> &RaftMetadata {
        &self.get_log().metadata
    }
}
