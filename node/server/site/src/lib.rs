//! A site's state machine: events in, records and outputs out.
//!
//! Every replica holds a [`Site`] and applies the log to it with [`Site::apply_record`]. The leader
//! also calls [`Site::become_leader`], passes each event to [`Site::handle_event`], calls
//! [`Site::flush_batch`] after a batch of events, and takes the [`BatchEffects`]. It applies its own
//! records immediately, so the driver must withhold every output until they are committed, and must
//! reload the site if they never are. Outputs without a record wait until the driver has confirmed
//! its leadership: a newer leader could contradict a response such as "unknown attempt".
//!
//! The modules form layers. Each imports only modules in earlier rows, or in its own row:
//!
//! | module | responsibility |
//! |---|---|
//! | `state`, `record`, `replicated_state` | the replicated state, and the records that change it |
//! | `context` | `LeaderContext`: state, clock, timers, scheduler, peer sessions, output queues |
//! | `federation` | `Federation`: site records, transitive trust, feed sequencing |
//! | `access` | the scope of a caller, and the requests within it |
//! | `executor` | `Executor`: local nodes, the attempts on them, claims on remote jobs |
//! | `origin` | `Origin`: the jobs submitted to this site, wherever they run |
//! | `scheduling`, `peers`, `reservations` | operations that span components |
//! | `audit`, `ca`, `clusters`, `policy`, `operator`, `tokens`, `join_tokens` | requests of users and operators |
//! | `query` | `QueryView`: read-only requests |
//! | `peer_requests` | requests to and from other sites |
//! | `leader` | `Dispatcher`: routes events, timers and loopback messages |
//!
//! A component has private fields, and only `&` access to the components in earlier rows.
//!
//! A local job takes the same code path as a remote job: origin and executor exchange messages
//! through the loopback queue instead of a connection.

mod access;
mod audit;
mod ca;
mod clusters;
mod context;
mod error;
mod executor;
mod federation;
mod interface;
mod join_tokens;
mod leader;
mod operator;
mod origin;
mod peer_requests;
mod peers;
mod policy;
mod query;
mod record;
mod replicated_state;
mod reservations;
mod scheduling;
mod state;
mod tokens;

use std::sync::Arc;

use hansa_api::CaMember;
use hansa_model::codec::{self, DecodeError};
use hansa_model::policy::{Policy, PolicySource};
use hansa_model::{
    Caller, CallerScope, ClockReading, Epoch, NodeName, NodeRole, ReplicaId, RequestError, Role,
    SiteName, TimestampMs, Version,
};

use crate::access::{build_role_error, build_scope_error, get_effective_role, resolve_scope};
pub use crate::ca::{CaEvent, CaRequest};
pub use crate::interface::{
    AccountingRecord, BatchEffects, FinalStatus, JobScan, JoiningMember, PeerStream,
    RecurrenceError, RequestId, RetryIntervals, Route, RouteRequest, SiteEnvironment, SiteEvent,
    SiteOutput, StatusQuery, StoreWrite, TrustStore, VerifierLogEntry,
};
use crate::leader::{Dispatcher, LeaderState};
pub use crate::record::LogRecord;
use crate::replicated_state::ReplicatedState;
use crate::state::SiteState;
pub use crate::state::StateError;

/// The initial configuration of a new site.
pub struct BootstrapConfig {
    pub name: SiteName,
    pub epoch: Epoch,
    /// The site's CA certificate.
    pub ca_certificate: Vec<u8>,
    pub policy: PolicySource,
    pub now: TimestampMs,
}

pub struct Site {
    state: ReplicatedState,
    leader: Option<LeaderState>,
}

/// A point-in-time copy of the site's state, to be encoded on a background thread.
pub struct Snapshot(SiteState);

impl Snapshot {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        codec::encode_version_into(&self.0, self.0.version, &mut bytes)
            .expect("the state is encodable in its own format version");
        bytes
    }

    pub fn check_invariants(&self) -> Result<(), StateError> {
        self.0.check_invariants()
    }
}

impl Site {
    pub fn from_bootstrap_config(config: BootstrapConfig) -> Self {
        Self { state: ReplicatedState::new(SiteState::new(config)), leader: None }
    }

    pub fn from_snapshot(bytes: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self { state: ReplicatedState::new(codec::decode_stored(bytes)?), leader: None })
    }

    pub fn take_snapshot(&self) -> Snapshot {
        Snapshot(self.state.clone())
    }

    /// Starts a new `epoch` on a site that was loaded from a backup, which begins recovery. Returns
    /// the audit log entry of the restore.
    pub fn begin_epoch(&mut self, epoch: Epoch, now: TimestampMs) -> StoreWrite {
        let entry = audit::build_restore_entry(self.state.timestamp, now);
        self.step_down();
        self.state.begin_epoch(epoch, now);
        StoreWrite::Audit(entry)
    }

    /// Applies a committed `record` on a follower.
    pub fn apply_record(&mut self, record: LogRecord) -> Result<(), StateError> {
        let result = self.state.apply_record(&record);
        self.state.take_changes();
        result
    }

    pub fn check_invariants(&self) -> Result<(), StateError> {
        self.state.check_invariants()
    }

    /// Builds the leader state. Every committed record must have been applied.
    pub fn become_leader(
        &mut self,
        now: ClockReading,
        intervals: RetryIntervals,
        seed: u64,
        environment: &dyn SiteEnvironment,
    ) {
        self.leader = Some(LeaderState::new(&self.state, now, intervals, seed));
        self.with_dispatcher(now, environment, |dispatcher| dispatcher.become_leader());
    }

    pub fn step_down(&mut self) {
        self.leader = None;
    }

    /// Handles `event` on the leader. Has no effect on a follower.
    pub fn handle_event(
        &mut self,
        now: ClockReading,
        event: SiteEvent,
        environment: &dyn SiteEnvironment,
    ) {
        self.with_dispatcher(now, environment, |dispatcher| dispatcher.handle_event(event));
    }

    /// Fires due timers, and runs scheduling and gossip, which are done once per batch of events.
    pub fn flush_batch(&mut self, now: ClockReading, environment: &dyn SiteEnvironment) {
        self.with_dispatcher(now, environment, |dispatcher| dispatcher.flush_batch());
    }

    fn with_dispatcher(
        &mut self,
        now: ClockReading,
        environment: &dyn SiteEnvironment,
        handler: impl FnOnce(&mut Dispatcher<'_, '_>),
    ) {
        if let Some(leader) = &mut self.leader {
            leader.run_handler(&mut self.state, environment, now, handler);
        }
    }

    /// Returns the accumulated effects. Fails permanently once one of the leader's own records has
    /// failed to apply.
    pub fn take_effects(&mut self) -> Result<BatchEffects, StateError> {
        let (records, writes) = self.state.take_records_and_writes()?;
        let outputs = self.leader.as_mut().map(LeaderState::take_outputs);
        Ok(BatchEffects { records, writes, outputs: outputs.unwrap_or_default() })
    }

    /// Returns the monotonic time at which to call [`Self::flush_batch`] if no event arrives.
    pub fn get_next_wakeup(&self) -> Option<TimestampMs> {
        self.leader.as_ref()?.get_next_wakeup()
    }

    /// Returns the trust store. The `Arc` is the same until the trusted peers, nodes or tokens
    /// change.
    pub fn get_trust_store(&self) -> Arc<TrustStore> {
        self.state.get_trust_store().clone()
    }

    /// Returns the parsed policy. The `Arc` is the same until another policy is applied.
    pub fn get_policy(&self) -> &Arc<Policy> {
        self.state.get_policy()
    }

    /// Returns the role of `caller`, which must act for its account and have `required_role`.
    pub fn require_role(&self, caller: Caller, required_role: Role) -> Result<Role, RequestError> {
        let caller = resolve_scope(&self.state, caller)?;
        match self.get_policy().get_role(&caller) {
            None => {
                Err(RequestError::Unauthorized(format!("{} may not use this site", caller.name)))
            }
            Some(role) if role < required_role => {
                Err(build_role_error(&self.state, &caller, required_role))
            }
            Some(role) if caller.scope.acts_for_account() => Ok(role),
            Some(_) => Err(build_scope_error(&self.state, &caller)),
        }
    }

    /// Returns the present scope of `caller`, without the right to submit that a peer may have.
    pub fn get_caller_scope(&self, caller: Caller) -> CallerScope {
        resolve_scope(&self.state, caller).map_or(CallerScope::ReadOnly, |caller| caller.scope)
    }

    /// Whether `node` relays only the commands of its jobs.
    pub fn is_compute_node(&self, node: &NodeName) -> bool {
        let node = self.state.nodes.get(node);
        node.is_none_or(|node| get_effective_role(&self.state, node) == NodeRole::Compute)
    }

    pub fn get_name(&self) -> &SiteName {
        &self.state.name
    }

    /// The format version that the site writes.
    pub fn get_version(&self) -> Version {
        self.state.version
    }

    pub fn get_ca_certificate(&self) -> &[u8] {
        &self.state.ca_certificate
    }

    /// Returns the public key for which a rotation encrypts the CA key for replica `id`.
    pub fn get_replica_key(&self, id: ReplicaId) -> Option<&Vec<u8>> {
        self.state.ca.replica_keys.get(&id)
    }

    /// Whether `member` has yet to confirm the last CA rotation.
    pub fn is_member_lagging(&self, member: &CaMember) -> bool {
        self.state.ca.lagging_members.contains(member)
    }

    pub fn get_epoch(&self) -> Epoch {
        self.state.epoch
    }

    /// Whether `peer` has been restored into an epoch later than `epoch`.
    pub fn is_peer_epoch_superseded(&self, peer: &SiteName, epoch: Epoch) -> bool {
        self.state.peers.get(peer).is_some_and(|peer| peer.epoch > Some(epoch))
    }
}
