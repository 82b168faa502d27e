//! Raft membership. A replica joins as a learner, and the leader promotes it to voter once it has
//! caught up.

use std::collections::{BTreeMap, VecDeque};

use hansa_api::ReplicaView;
use hansa_model::{ClockReading, ReplicaId, RequestError, TimestampMs, Version, codec};
use hansa_site::RequestId;
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2, ConfState};
use serde::{Deserialize, Serialize};

use crate::consensus::ELECTION_TICKS;
use crate::interface::RaftMessageBody;
use crate::{Replica, ReplicaAction, ReplicaStorage, ReplicaStorageError};

/// The maximum replica count: five replicas, plus two replacements that are added before old
/// replicas are removed.
const MAX_REPLICAS: usize = 7;
/// The number of entries that a learner may lag by and still be promoted, since under load it never
/// fully catches up.
const MAX_PROMOTION_LAG: u64 = 64;

#[derive(Debug, thiserror::Error)]
enum MembershipError {
    #[error("replica {id} already has address {address}: remove it first")]
    AddressInUse { id: ReplicaId, address: String },
    #[error("a site has at most {max} replicas")]
    TooManyReplicas { max: usize },
    #[error("there is no replica {0}")]
    UnknownReplica(ReplicaId),
    #[error("without replica {0} no majority of voters would be reachable")]
    NoQuorum(ReplicaId),
}

impl From<MembershipError> for RequestError {
    fn from(error: MembershipError) -> Self {
        Self::from_conflict(error)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub replicas: BTreeMap<ReplicaId, Member>,
    last_id: ReplicaId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    pub is_voter: bool,
}

#[derive(Clone, Debug)]
pub enum MembershipChange {
    /// Adds a replica at the given address, replacing any learner at the same address.
    Add(String),
    Remove(ReplicaId),
}

pub(crate) struct LastContact {
    pub address: String,
    pub received_at: TimestampMs,
    pub version: Version,
}

/// Queued membership changes. Raft accepts one at a time.
#[derive(Default)]
pub(crate) struct PendingMembershipChanges {
    requested: VecDeque<(RequestId, MembershipChange)>,
    proposed: Option<(RequestId, ReplicaId)>,
}

impl PendingMembershipChanges {
    pub fn reject_all_changes(self) -> impl Iterator<Item = ReplicaAction> {
        let proposed = self.proposed.map(|(request_id, _)| request_id);
        (proposed.into_iter().chain(self.requested.into_iter().map(|(request_id, _)| request_id)))
            .map(|request_id| ReplicaAction::MembershipChanged {
                request_id,
                result: Err(RequestError::NoLeader),
            })
    }
}

impl Membership {
    /// Returns a membership with a single voter, which sets its address when it first becomes
    /// leader.
    pub(crate) fn create_initial() -> (ReplicaId, Self) {
        let member = Member { address: String::new(), is_voter: true };
        let id = ReplicaId::FIRST;
        (id, Self { replicas: [(id, member)].into(), last_id: id })
    }

    pub(crate) fn has_removed(&self, id: ReplicaId) -> bool {
        id <= self.last_id && !self.replicas.contains_key(&id)
    }

    fn iter_ids(&self, is_voter: bool) -> impl Iterator<Item = ReplicaId> {
        self.replicas
            .iter()
            .filter(move |(_, member)| member.is_voter == is_voter)
            .map(|(id, _)| *id)
    }

    pub(crate) fn to_conf_state(&self) -> ConfState {
        ConfState::from((self.iter_ids(true).map(u64::from), self.iter_ids(false).map(u64::from)))
    }

    /// Builds the Raft configuration change from `before`. It lists every member, since Raft
    /// interprets an empty change as leaving joint consensus.
    fn build_conf_change(&self, before: &Self) -> ConfChangeV2 {
        let removed = before.replicas.keys().filter(|id| !self.replicas.contains_key(id));
        let changes = (removed.map(|id| (*id, ConfChangeType::RemoveNode)))
            .chain(self.iter_ids(true).map(|id| (id, ConfChangeType::AddNode)))
            .chain(self.iter_ids(false).map(|id| (id, ConfChangeType::AddLearnerNode)))
            .map(|(id, change_type)| ConfChangeSingle {
                node_id: id.into(),
                change_type,
                ..Default::default()
            });
        ConfChangeV2 { changes: changes.collect(), ..Default::default() }
    }
}

impl<D: ReplicaStorage> Replica<D> {
    /// Returns the committed membership.
    pub fn get_members(&self) -> &BTreeMap<ReplicaId, Member> {
        &self.state.members.replicas
    }

    /// Returns the status of each replica. Only the leader has current data on the other replicas.
    pub fn list_replica_views(&self, clock: ClockReading) -> Vec<ReplicaView> {
        let build_view = |(&id, member): (_, &Member)| ReplicaView {
            id,
            address: member.address.clone(),
            is_leader: id == ReplicaId(self.raft.raft.leader_id),
            is_voter: member.is_voter,
            is_reachable: self.is_reachable(id, clock.monotonic),
            lag_entries: self.state.applied_index.saturating_sub(self.get_match_index(id)),
            format_version: self.get_supported_version(id, clock.monotonic),
        };
        self.get_members().iter().map(build_view).collect()
    }

    /// Requests a membership `change`, whose result is [`ReplicaAction::MembershipChanged`]. A
    /// leader that is to be removed first transfers leadership and returns a no-leader error, so
    /// that the caller retries with its successor.
    pub fn change_members(&mut self, request_id: RequestId, change: MembershipChange) {
        match &mut self.leader_state {
            Some(leader_state) => {
                leader_state.membership_changes.requested.push_back((request_id, change))
            }
            None => {
                self.actions.push_back(ReplicaAction::MembershipChanged {
                    request_id,
                    result: Err(RequestError::NoLeader),
                });
            }
        }
    }

    pub(crate) fn propose_membership_changes(
        &mut self,
        now: TimestampMs,
    ) -> Result<(), ReplicaStorageError> {
        while let Some(leader_state) = &mut self.leader_state
            && !self.raft.raft.has_pending_conf()
        {
            let Some((request_id, change)) = leader_state.membership_changes.requested.pop_front()
            else {
                if let Some(members) = self.find_membership_update(now) {
                    self.propose_membership(&members);
                }
                break;
            };
            match self.compute_new_membership(change, now) {
                Ok((id, members)) => {
                    self.propose_membership(&members);
                    if let Some(leader_state) = &mut self.leader_state {
                        leader_state.membership_changes.proposed = Some((request_id, id));
                    }
                }
                Err(error) => {
                    self.actions.push_back(ReplicaAction::MembershipChanged {
                        request_id,
                        result: Err(error),
                    });
                    self.step_down_if_not_leader()?;
                }
            }
        }
        Ok(())
    }

    fn propose_membership(&mut self, members: &Membership) {
        // Raft drops proposals only on a replica that is about to step down, which then sends the
        // caller an error.
        let change = members.build_conf_change(&self.state.members);
        self.raft.propose_conf_change(codec::encode(members), change).ok();
    }

    fn compute_new_membership(
        &mut self,
        change: MembershipChange,
        now: TimestampMs,
    ) -> Result<(ReplicaId, Membership), RequestError> {
        let mut members = self.state.members.clone();
        match change {
            MembershipChange::Add(address) => {
                members.replicas.retain(|_, member| member.is_voter || member.address != address);
                if let Some((&id, _)) =
                    members.replicas.iter().find(|entry| entry.1.address == address)
                {
                    return Err(MembershipError::AddressInUse { id, address }.into());
                }
                if members.replicas.len() >= MAX_REPLICAS {
                    return Err(MembershipError::TooManyReplicas { max: MAX_REPLICAS }.into());
                }
                members.last_id = members.last_id.next();
                members.replicas.insert(members.last_id, Member { address, is_voter: false });
                Ok((members.last_id, members))
            }
            MembershipChange::Remove(id) => {
                // Removing an already removed replica succeeds, since the request is retried after
                // a failover.
                members.replicas.remove(&id);
                if !(ReplicaId::FIRST..=members.last_id).contains(&id) {
                    return Err(MembershipError::UnknownReplica(id).into());
                }
                let reachable_voters =
                    || members.iter_ids(true).filter(|voter| self.is_reachable(*voter, now));
                if 2 * reachable_voters().count() <= members.iter_ids(true).count() {
                    // Followers do not exchange messages, so a new leader does not yet know which
                    // replicas are reachable.
                    if self
                        .leader_state
                        .as_ref()
                        .is_some_and(|leader_state| self.is_recent(leader_state.elected_at, now))
                    {
                        return Err(RequestError::NoLeader);
                    }
                    return Err(MembershipError::NoQuorum(id).into());
                }
                match reachable_voters().max_by_key(|voter| self.get_match_index(*voter)) {
                    Some(successor) if id == self.get_id() => {
                        self.raft.transfer_leader(successor.into());
                        Err(RequestError::NoLeader)
                    }
                    _ => Ok((id, members)),
                }
            }
        }
    }

    /// Returns the membership with one address corrected or one learner promoted, if either is due.
    fn find_membership_update(&self, now: TimestampMs) -> Option<Membership> {
        let (id, member) = self.get_members().iter().find_map(|(&id, member)| {
            let address = self.get_address(id)?;
            let is_caught_up =
                self.get_match_index(id) + MAX_PROMOTION_LAG >= self.state.applied_index;
            let is_voter = member.is_voter || self.get_match_index(id) > 0 && is_caught_up;
            let is_due = is_voter != member.is_voter || address != member.address;
            (is_due && self.is_reachable(id, now))
                .then(|| (id, Member { address: address.to_owned(), is_voter }))
        })?;
        let mut members = self.state.members.clone();
        members.replicas.insert(id, member);
        Some(members)
    }

    /// Applies the newly committed membership to Raft, and notifies removed replicas and the
    /// requester.
    pub(crate) fn apply_membership(
        &mut self,
        before: &Membership,
    ) -> Result<(), ReplicaStorageError> {
        let change = self.state.members.build_conf_change(before);
        // Raft treats several changes at once as joint consensus, so they are applied one at a
        // time.
        for single_change in change.changes {
            let change = ConfChangeV2 { changes: vec![single_change].into(), ..Default::default() };
            (self.raft.apply_conf_change(&change)).map_err(|cause| {
                ReplicaStorageError::from_corruption("the list of replicas", cause)
            })?;
        }
        for (&id, member) in &before.replicas {
            if !self.state.members.has_removed(id) {
                continue;
            }
            self.contacts.remove(&id);
            if id == self.get_id() {
                self.actions.push_back(ReplicaAction::Removed);
            } else if self.is_leader() {
                self.send_message(id, member.address.clone(), RaftMessageBody::Removed);
            }
        }
        let proposed = self
            .leader_state
            .as_mut()
            .and_then(|leader_state| leader_state.membership_changes.proposed.take());
        self.actions.extend(proposed.map(|(request_id, id)| ReplicaAction::MembershipChanged {
            request_id,
            result: Ok(id),
        }));
        Ok(())
    }

    pub(crate) fn get_address(&self, id: ReplicaId) -> Option<&str> {
        let local_address = (id == self.get_id()).then_some(&self.config.address);
        local_address
            .or_else(|| self.contacts.get(&id).map(|contact| &contact.address))
            .or_else(|| self.get_members().get(&id).map(|member| &member.address))
            .map(String::as_str)
    }

    pub(crate) fn is_only_voter(&self) -> bool {
        self.state.members.iter_ids(true).eq([self.get_id()])
    }

    pub(crate) fn is_reachable(&self, id: ReplicaId, now: TimestampMs) -> bool {
        id == self.get_id()
            || self
                .contacts
                .get(&id)
                .is_some_and(|contact| self.is_recent(contact.received_at, now))
    }

    /// Returns the newest format version that replica `id` supports, or `None` if the replica is
    /// unreachable, since it may restart with another release.
    fn get_supported_version(&self, id: ReplicaId, now: TimestampMs) -> Option<Version> {
        if id == self.get_id() {
            return Some(self.config.version);
        }
        let contact =
            self.contacts.get(&id).filter(|contact| self.is_recent(contact.received_at, now));
        contact.map(|contact| contact.version)
    }

    /// The newest format version that every replica is known to support, learners included.
    pub(crate) fn get_common_version(&self, now: TimestampMs) -> Option<Version> {
        if self.raft.raft.has_pending_conf() {
            return None;
        }
        self.get_members().keys().map(|&id| self.get_supported_version(id, now)).min()?
    }

    fn is_recent(&self, time: TimestampMs, now: TimestampMs) -> bool {
        now.duration_since(time)
            <= self.config.tick_interval.saturating_mul(2 * ELECTION_TICKS as u64)
    }

    /// Returns the last index that the leader knows to be replicated on replica `id`.
    pub(crate) fn get_match_index(&self, id: ReplicaId) -> u64 {
        self.raft.raft.prs().get(id.into()).map_or(0, |progress| progress.matched)
    }
}
