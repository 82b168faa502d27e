//! The site's replicated state, and how each record changes it.
//!
//! Applying a record is deterministic and does not read the policy. The effect of a released record
//! never changes, since replicas of two releases apply the same log.

mod account_leases;
mod apply_attempt;
mod apply_job;
mod apply_run;
mod ca;
mod cow;
mod cow_map;
mod error;
mod idempotency;
mod invariants;
mod job;
mod node;
mod ref_counted_map;
mod remote_dependents;
mod restore;
mod run;
mod status;
mod stored_text;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_api::{JoinRole, PeerInfo, TokenView};
use hansa_model::codec::Since;
use hansa_model::policy::PolicySource;
use hansa_model::{
    AttemptId, ClassId, Digest, DurationMs, Epoch, EquivalenceClass, GroupName, ImageName,
    JobNumber, JobSpec, JobStatus, NodeName, Placement, QueueSet, ReservationNumber,
    ResourceRequest, SiteName, Text, TimestampMs, TokenNumber, UserId, UserName, Version,
};
use hansa_scheduler::DecayedUsage;
use serde::{Deserialize, Serialize};

use self::account_leases::AccountLeases;
pub(crate) use self::account_leases::{AccountLease, AccountLeaseCommand};
pub(crate) use self::ca::CaCommand;
use self::ca::CaState;
use self::cow::CowArc;
use self::cow_map::CowMap;
pub use self::error::StateError;
use self::idempotency::IdempotencyKeys;
pub(crate) use self::job::{Attempt, Job, JobView, PendingDependency, StopReason, TaskKey};
pub(crate) use self::node::Node;
use self::ref_counted_map::RefCountedMap;
use self::remote_dependents::RemoteDependents;
pub(crate) use self::restore::Recovery;
pub(crate) use self::run::{Eviction, Run};
pub(crate) use self::stored_text::StoredText;
use crate::record::{Command, SiteCommand};
use crate::{BootstrapConfig, LogRecord, StoreWrite};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SiteState {
    pub name: SiteName,
    pub epoch: Epoch,
    pub ca_certificate: Vec<u8>,
    /// The leader generation, which each new leader increments.
    pub leader_generation: u64,
    /// The timestamp of the last applied record.
    pub timestamp: TimestampMs,
    pub policy: PolicySource,
    pub invitations: BTreeMap<Digest, (JoinRole, TimestampMs)>,
    pub tokens: BTreeMap<Digest, TokenView>,
    pub next_token: TokenNumber,
    pub peers: BTreeMap<SiteName, Peer>,
    pub banned: BTreeSet<SiteName>,
    pub recovery: Option<Recovery>,
    pub payloads: RefCountedMap<Digest, ()>,

    // Origin state.
    /// The next job or reservation number. Jobs and reservations share one sequence.
    pub next_number: JobNumber,
    pub next_attempt: u64,
    pub idempotency_keys: IdempotencyKeys,
    pub jobs: CowMap<JobNumber, Job>,
    pub specs: RefCountedMap<Digest, Arc<JobSpec>>,
    pub classes: RefCountedMap<ClassId, Arc<EquivalenceClass>>,
    pub attempts: BTreeMap<TaskKey, CowArc<Attempt>>,
    /// (target, dependent job number) for each pending dependency.
    pub dependents: BTreeSet<(TaskKey, JobNumber)>,
    /// (group id, member job number) for each member of a `runone` group.
    pub run_one_members: BTreeSet<(JobNumber, JobNumber)>,
    /// The time and CPU time of each walltime extension, by user.
    pub extensions: BTreeMap<UserName, Vec<(TimestampMs, DurationMs)>>,

    // Executor state.
    pub nodes: BTreeMap<NodeName, CowArc<Node>>,
    /// The first launch serial of a joining node, above the serials of every removed node.
    pub initial_launch_serial: u64,
    pub runs: BTreeMap<AttemptId, CowArc<Run>>,
    pub reservations: BTreeMap<ReservationNumber, Reservation>,
    pub usage: DecayedUsage,

    /// The format version of the site's log, and the maximum for its connections and requests.
    #[serde(with = "Since::<2>")]
    pub version: Version,
    #[serde(with = "Since::<2>")]
    pub account_leases: AccountLeases,
    #[serde(with = "Since::<2>")]
    pub remote_dependents: RemoteDependents,
    /// Like `extensions`, for the owners of remote jobs that ran at this site.
    #[serde(with = "Since::<2>")]
    pub remote_extensions: BTreeMap<UserId, Vec<(TimestampMs, DurationMs)>>,
    /// The groups of each local user who had supplementary groups at their latest submission.
    #[serde(with = "Since::<2>")]
    pub user_groups: BTreeMap<UserName, Vec<GroupName>>,
    #[serde(with = "Since::<2>")]
    pub ca: CaState,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub info: PeerInfo,
    pub trust_endorsed: bool,
    pub endorsed_by: Option<SiteName>,
    /// The latest epoch in which the peer has connected.
    pub epoch: Option<Epoch>,
    /// The queues agreed at pairing. `None` while the site has format version 1, which shares every
    /// global queue.
    #[serde(with = "Since::<2>")]
    pub queues: Option<QueueSet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub name: Option<Text>,
    pub owner: UserName,
    pub users: Vec<UserName>,
    pub start: TimestampMs,
    pub request: ResourceRequest,
    pub placement: Placement,
    pub cluster: Option<VirtualCluster>,
}

/// The configuration of a reservation that is a virtual cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct VirtualCluster {
    pub image: ImageName,
    pub has_agent: bool,
    pub cluster_network: Option<ClusterNetwork>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ClusterNetwork {
    /// The VXLAN network identifier.
    Vxlan(u32),
    Bridge(Text),
}

impl Reservation {
    pub fn get_end_time(&self) -> TimestampMs {
        self.start + self.request.walltime
    }
}

/// The side effects of applying records.
#[derive(Default)]
pub(crate) struct ApplyEffects {
    pub writes: Vec<StoreWrite>,
    /// The changes for the leader to process.
    pub changes: Vec<StateChange>,
}

pub(crate) enum StateChange {
    /// The job's grantable count may have changed.
    Job(JobNumber),
    /// The job no longer belongs to the given equivalence class.
    Dequeued(JobNumber, ClassId),
    Started(TaskKey),
    /// Tasks were deleted before they started, and get no history row.
    TasksDeleted(TaskKey),
    /// An attempt has finished at the origin, with any disposition.
    AttemptFinished(TaskKey, CowArc<Attempt>),
    Finished {
        status: Box<JobStatus>,
        job: Option<Box<Job>>,
    },
}

impl SiteState {
    pub fn new(config: BootstrapConfig) -> Self {
        Self {
            name: config.name,
            epoch: config.epoch,
            ca_certificate: config.ca_certificate,
            leader_generation: 0,
            timestamp: config.now,
            policy: config.policy,
            invitations: BTreeMap::new(),
            tokens: BTreeMap::new(),
            next_token: TokenNumber::FIRST,
            peers: BTreeMap::new(),
            banned: BTreeSet::new(),
            recovery: None,
            payloads: RefCountedMap::default(),
            next_number: JobNumber::FIRST,
            next_attempt: 1,
            idempotency_keys: IdempotencyKeys::default(),
            jobs: CowMap::default(),
            specs: RefCountedMap::default(),
            classes: RefCountedMap::default(),
            attempts: BTreeMap::new(),
            dependents: BTreeSet::new(),
            run_one_members: BTreeSet::new(),
            extensions: BTreeMap::new(),
            nodes: BTreeMap::new(),
            initial_launch_serial: 0,
            runs: BTreeMap::new(),
            reservations: BTreeMap::new(),
            usage: DecayedUsage::default(),
            version: Version::FIRST,
            account_leases: AccountLeases::default(),
            remote_dependents: RemoteDependents::new(),
            remote_extensions: BTreeMap::new(),
            user_groups: BTreeMap::new(),
            ca: CaState::default(),
        }
    }

    pub fn get_next_reservation_number(&self) -> ReservationNumber {
        self.next_number.to_reservation_number()
    }

    pub fn apply_record(
        &mut self,
        record: &LogRecord,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        self.timestamp = record.timestamp;
        match &record.command {
            Command::Site(command) => self.apply_site_command(command, effects),
            Command::Job(number, command) => self.apply_job_command(*number, command, effects),
            Command::Attempt(task_key, command) => {
                self.apply_attempt_command(*task_key, command, effects)
            }
            Command::Run(attempt, command) => self.apply_run_command(attempt, command, effects),
            Command::Node(name, command) => self.apply_node_command(name, command),
        }
    }

    fn apply_site_command(
        &mut self,
        command: &SiteCommand,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        match command {
            SiteCommand::NewLeader => self.leader_generation += 1,
            SiteCommand::Policy(source) => self.policy = source.clone(),
            SiteCommand::Payload(digest, payload) => {
                effects.writes.push(StoreWrite::InsertPayload(*digest, payload.clone()));
            }
            SiteCommand::Invite { secret, join_role, expires } => {
                self.invitations.retain(|_, (_, expires)| *expires > self.timestamp);
                self.invitations.insert(*secret, (join_role.clone(), *expires));
            }
            SiteCommand::Redeem(secret) => _ = self.invitations.remove(secret),
            SiteCommand::Peer { peer, trust_endorsed, endorsed_by } => {
                let entry = Peer {
                    info: peer.clone(),
                    trust_endorsed: *trust_endorsed,
                    endorsed_by: endorsed_by.clone(),
                    epoch: self.peers.get(&peer.name).and_then(|known| known.epoch),
                    queues: self.peers.get(&peer.name).and_then(|known| known.queues.clone()),
                };
                self.banned.remove(&peer.name);
                self.peers.insert(peer.name.clone(), entry);
            }
            SiteCommand::PeerEpoch(site, epoch) => {
                if let Some(peer) = self.peers.get_mut(site) {
                    peer.epoch = Some(*epoch);
                }
            }
            SiteCommand::PeerQueues(site, queues) => {
                if let Some(peer) = self.peers.get_mut(site) {
                    peer.queues = Some(queues.clone());
                }
            }
            SiteCommand::RemovePeer { site, banned } => {
                self.peers.remove(site);
                self.ca.earlier_peer_fingerprints.remove(site);
                self.banned.extend(banned.then(|| site.clone()));
            }
            SiteCommand::RecoveryReported(site) => self.apply_recovery_report(site, effects),
            SiteCommand::Token(secret, token) => {
                self.tokens.retain(|_, token| token.expires_at > self.timestamp);
                self.tokens.insert(*secret, token.clone());
                self.next_token = token.id.next();
            }
            SiteCommand::Revoke(secret) => _ = self.tokens.remove(secret),
            SiteCommand::Reserve { key, reservation } => {
                self.idempotency_keys.insert(self.timestamp, *key, self.next_number);
                self.reservations
                    .insert(self.get_next_reservation_number(), (**reservation).clone());
                self.next_number = self.next_number.next();
            }
            SiteCommand::DeleteReservation(number) => _ = self.reservations.remove(number),
            SiteCommand::Charge(charge) => self.usage.record_charge(charge, self.timestamp),
            SiteCommand::Extension { user, cpu_time, expire_before } => {
                let charges = self.extensions.entry(user.clone()).or_default();
                charges.retain(|(timestamp, _)| timestamp >= expire_before);
                charges.push((self.timestamp, *cpu_time));
            }
            SiteCommand::RemoteExtension { owner, cpu_time, expire_before } => {
                self.remote_extensions.retain(|_, charges| {
                    charges.retain(|(timestamp, _)| timestamp >= expire_before);
                    !charges.is_empty()
                });
                let charges = self.remote_extensions.entry(owner.clone()).or_default();
                charges.push((self.timestamp, *cpu_time));
            }
            SiteCommand::UserGroups(user, groups) if groups.is_empty() => {
                self.user_groups.remove(user);
            }
            SiteCommand::UserGroups(user, groups) => {
                self.user_groups.insert(user.clone(), groups.clone());
            }
            SiteCommand::UpdateHistory(status, accounting_record) => {
                effects.writes.push(StoreWrite::FinishedJob(status.clone()));
                effects.writes.extend(accounting_record.clone().map(StoreWrite::Accounting));
            }
            SiteCommand::Audit(entry) => effects.writes.push(StoreWrite::Audit(entry.clone())),
            SiteCommand::Ca(command) => self.apply_ca_command(command),
            SiteCommand::VerifierLog(entry) => {
                effects.writes.push(StoreWrite::VerifierLog(entry.clone()))
            }
            &SiteCommand::RaiseVersion(to) if to <= self.version || !to.is_supported() => {
                return Err(StateError::VersionChange { from: self.version, to });
            }
            SiteCommand::RaiseVersion(version) => {
                if self.version == Version::FIRST {
                    self.store_inferred_roles();
                }
                self.version = *version;
            }
            SiteCommand::AccountLease(account, command) => {
                self.apply_account_lease_command(account, command)?
            }
        }
        Ok(())
    }

    fn release_payload(&mut self, digest: Digest, effects: &mut ApplyEffects) {
        if self.payloads.remove_reference(&digest) {
            effects.writes.push(StoreWrite::DeletePayload(digest));
        }
    }
}

/// Returns the job numbers in the `runone` group `group_id`. `members` holds (group id, job number)
/// pairs.
pub(crate) fn list_group_members(
    members: &BTreeSet<(JobNumber, JobNumber)>,
    group_id: JobNumber,
) -> Vec<JobNumber> {
    members
        .range((group_id, JobNumber::MIN)..=(group_id, JobNumber::MAX))
        .map(|&(_, number)| number)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_encoding_matches_golden_format() {
        hansa_golden::check_format::<SiteState>("site-state");
    }

    #[test]
    fn unreferenced_payload_violates_reference_count_invariant() {
        let (name, policy) = ("brno".parse().unwrap(), "".into());
        let config = BootstrapConfig {
            name,
            epoch: Epoch(1),
            ca_certificate: Vec::new(),
            policy,
            now: TimestampMs(0),
        };
        let mut state = SiteState::new(config);
        assert_eq!(state.check_invariants(), Ok(()));
        let digest = Digest::from_content(b"script");
        state.payloads.add_reference(digest, &());
        let expected = StateError::ReferenceCount { kind: "script", digest, counted: 1, found: 0 };
        assert_eq!(state.check_invariants(), Err(expected));
    }
}
