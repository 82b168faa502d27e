//! The leader role: groups events into batches, and withholds each batch's effects until it is
//! committed.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use hansa_model::{ClockReading, RequestError, TimestampMs, codec};
use hansa_site::{
    BatchEffects, RequestId, Site, SiteEnvironment, SiteEvent, SiteOutput, StoreWrite,
};
use raft::StateRole;

use crate::log::FRAGMENT_CONTEXT;
use crate::members::PendingMembershipChanges;
use crate::overlay::{OverlayReader, UncommittedWrites};
use crate::state_machine::StateMachine;
use crate::{PendingSnapshot, Replica, ReplicaAction, ReplicaStorage, ReplicaStorageError};

#[derive(Default)]
pub(crate) struct RaftLeaderState {
    term: u64,
    /// The monotonic time at which this replica became leader.
    pub elected_at: TimestampMs,
    /// The batch that collects current events. Its number is `sealed_count + 1`.
    open_batch: BatchEffects,
    sealed_count: u64,
    batches: VecDeque<SealedBatch>,
    /// The last batch known to have been sealed while this replica was still leader.
    confirmed_batch: u64,
    uncommitted: UncommittedWrites,
    /// The error response for each pending request, sent if this replica steps down first.
    step_down_responses: BTreeMap<RequestId, SiteOutput>,
    pub membership_changes: PendingMembershipChanges,
    /// A snapshot that waits for its entry to commit. It is taken before the commit, since under
    /// load the site is always ahead of the commit index.
    pub snapshot: Option<PendingSnapshot>,
}

struct SealedBatch {
    number: u64,
    /// The index of the batch's last entry, or of the preceding entry if the batch has none.
    index: u64,
    is_logged: bool,
    writes: Vec<StoreWrite>,
    outputs: Vec<SiteOutput>,
}

impl RaftLeaderState {
    /// Records that a quorum has acknowledged the heartbeat sent for `batch`.
    pub fn confirm_batch(&mut self, batch: &[u8]) {
        self.confirmed_batch =
            self.confirmed_batch.max(batch.try_into().map_or(0, u64::from_le_bytes));
    }

    /// Removes the writes of all released batches from the overlay, since they are now in storage.
    pub fn mark_writes_stored(&mut self) {
        self.uncommitted.remove_stored_writes(
            self.batches.front().map_or(self.sealed_count, |first| first.number - 1),
        );
    }

    pub fn take_writes(&mut self) -> Vec<StoreWrite> {
        self.batches.iter_mut().flat_map(|batch| mem::take(&mut batch.writes)).collect()
    }

    fn has_uncommitted_records(&self) -> bool {
        !self.open_batch.records.is_empty() || self.batches.iter().any(|batch| batch.is_logged)
    }
}

fn build_no_leader_response(event: &SiteEvent) -> Option<(RequestId, SiteOutput)> {
    match *event {
        SiteEvent::User { request_id, .. }
        | SiteEvent::Operator { request_id, .. }
        | SiteEvent::CaRequest { request_id, .. }
        | SiteEvent::RedeemToken { request_id, .. } => Some((
            request_id,
            SiteOutput::Response { request_id, rpc_result: Err(RequestError::NoLeader) },
        )),
        SiteEvent::Route { request_id, .. } => {
            Some((request_id, SiteOutput::Route { request_id, route: Err(RequestError::NoLeader) }))
        }
        _ => None,
    }
}

impl<D: ReplicaStorage> Replica<D> {
    /// Handles `event` on the leader. A follower responds to requests with a no-leader error and
    /// drops other events.
    pub fn handle_event(&mut self, clock: ClockReading, event: SiteEvent) {
        let error_response = build_no_leader_response(&event);
        let Some(leader_state) = &mut self.leader_state else {
            self.actions.extend(error_response.map(|(_, output)| ReplicaAction::Output(output)));
            return;
        };
        leader_state.step_down_responses.extend(error_response);
        if let SiteEvent::Cancelled(request_id) = &event {
            leader_state.step_down_responses.remove(request_id);
        }
        self.with_site(|site, environment| site.handle_event(clock, event, environment));
    }

    /// Runs `action` on the leader's site, and adds its effects to the open batch.
    fn with_site(&mut self, action: impl FnOnce(&mut Site, &dyn SiteEnvironment)) {
        let Some(leader_state) = &mut self.leader_state else { return };
        let (log, uncommitted, services) =
            (self.raft.store(), &leader_state.uncommitted, &*self.services);
        action(&mut self.state.site, &OverlayReader { log, uncommitted, services });
        let effects = self.state.site.take_effects().map_err(ReplicaStorageError::InvalidBatch);
        let BatchEffects { records, writes, outputs } = log.unwrap_or_record_error(effects);
        for write in &writes {
            leader_state.uncommitted.add_write(leader_state.sealed_count + 1, write);
        }
        leader_state.open_batch.records.extend(records);
        leader_state.open_batch.writes.extend(writes);
        leader_state.open_batch.outputs.extend(outputs);
    }

    /// Raises the site's format version to the newest that all replicas support.
    fn raise_version(&mut self, clock: ClockReading) {
        let current = self.state.site.get_version();
        if current < self.config.version
            && let Some(common) = self.get_common_version(clock.monotonic)
        {
            self.with_site(|site, environment| {
                site.handle_event(clock, SiteEvent::ReplicaVersion(common), environment)
            });
        }
    }

    /// Seals the open batch and proposes it.
    pub(crate) fn seal_batch(&mut self, clock: ClockReading) -> Result<(), ReplicaStorageError> {
        self.raise_version(clock);
        self.with_site(|site, environment| site.flush_batch(clock, environment));
        // Records that depend on a failed read, or that failed to apply, must not be logged.
        self.check_fatal_error()?;
        let Some(leader_state) = &mut self.leader_state else { return Ok(()) };
        if leader_state.open_batch.records.is_empty() && leader_state.open_batch.outputs.is_empty()
        {
            return Ok(());
        }
        let BatchEffects { records, writes, outputs } = mem::take(&mut leader_state.open_batch);
        leader_state.sealed_count += 1;
        let (number, is_logged) = (leader_state.sealed_count, !records.is_empty());
        let mut is_proposed = true;
        if is_logged {
            let mut bytes = Vec::with_capacity(256);
            codec::encode_version_into(&records, self.state.site.get_version(), &mut bytes)
                .map_err(ReplicaStorageError::BatchVersion)?;
            let mut chunks = bytes.chunks(self.config.max_entry_bytes).peekable();
            while let Some(chunk) = chunks.next() {
                let context = if chunks.peek().is_some() { FRAGMENT_CONTEXT } else { &[] };
                is_proposed &= self.raft.propose(context.to_vec(), chunk.to_vec()).is_ok();
            }
        } else {
            // Confirm leadership: a leader that has been replaced without noticing must not send
            // stale responses or renew leases.
            self.raft.read_index(number.to_le_bytes().to_vec());
        }
        let index = self.raft.raft.raft_log.last_index();
        leader_state.batches.push_back(SealedBatch { number, index, is_logged, writes, outputs });
        if is_proposed {
            self.take_uncommitted_snapshot(index)
        } else {
            self.step_down()?
        }
        Ok(())
    }

    /// Moves the effects of committed and confirmed batches to `writes` and the action queue.
    pub(crate) fn release_batches(&mut self, writes: &mut Vec<StoreWrite>) {
        let applied = self.state.applied_index;
        let Some(leader_state) = &mut self.leader_state else { return };
        // A commit in this term confirms leadership, as a heartbeat does.
        let committed = leader_state.batches.iter().take_while(|batch| batch.index <= applied);
        let last_logged = committed.filter(|batch| batch.is_logged).last();
        leader_state.confirmed_batch =
            leader_state.confirmed_batch.max(last_logged.map_or(0, |batch| batch.number));
        let confirmed = leader_state.confirmed_batch;
        let is_safe = |batch: &mut SealedBatch| batch.index <= applied && batch.number <= confirmed;
        while let Some(batch) = leader_state.batches.pop_front_if(is_safe) {
            writes.extend(batch.writes);
            for output in batch.outputs {
                if let SiteOutput::Response { request_id, .. }
                | SiteOutput::Route { request_id, .. } = &output
                {
                    leader_state.step_down_responses.remove(request_id);
                }
                self.actions.push_back(ReplicaAction::Output(output));
            }
        }
    }

    /// Becomes leader or steps down, according to the Raft role.
    pub(crate) fn apply_raft_role(
        &mut self,
        clock: ClockReading,
    ) -> Result<(), ReplicaStorageError> {
        self.step_down_if_not_leader()?;
        let is_caught_up = self.state.applied_index == self.raft.raft.raft_log.last_index();
        if self.leader_state.is_none() && self.can_propose() && is_caught_up {
            let (term, elected_at) = (self.raft.raft.term, clock.monotonic);
            self.leader_state =
                Some(RaftLeaderState { term, elected_at, ..RaftLeaderState::default() });
            let (intervals, seed) = (self.config.intervals, self.random.u64(..));
            self.with_site(|site, environment| {
                site.become_leader(clock, intervals, seed, environment)
            });
            self.raise_version(clock);
            self.actions.push_back(ReplicaAction::BecameLeader);
            // The driver reports the open connections before the site's first batch is flushed.
            self.is_flush_due = true;
        }
        Ok(())
    }

    fn can_propose(&self) -> bool {
        self.raft.raft.state == StateRole::Leader && self.raft.raft.lead_transferee.is_none()
    }

    pub(crate) fn step_down_if_not_leader(&mut self) -> Result<(), ReplicaStorageError> {
        match &self.leader_state {
            Some(leader_state)
                if leader_state.term != self.raft.raft.term || !self.can_propose() =>
            {
                self.step_down()
            }
            _ => Ok(()),
        }
    }

    fn step_down(&mut self) -> Result<(), ReplicaStorageError> {
        let Some(leader_state) = self.leader_state.take() else { return Ok(()) };
        if leader_state.has_uncommitted_records() {
            (self.state, _) = StateMachine::load_from_storage(
                self.get_storage(),
                self.get_metadata(),
                self.state.applied_index,
            )?;
        } else {
            self.state.site.step_down();
            self.state.site.take_effects().map_err(ReplicaStorageError::InvalidBatch)?;
        }
        self.actions.push_back(ReplicaAction::SteppedDown);
        self.actions
            .extend(leader_state.step_down_responses.into_values().map(ReplicaAction::Output));
        self.actions.extend(leader_state.membership_changes.reject_all_changes());
        Ok(())
    }
}
