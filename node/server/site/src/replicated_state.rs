//! Wraps the state so that it is readable everywhere but changed only by applying a record.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;

use hansa_model::policy::Policy;
use hansa_model::{Digest, Epoch, JobStatus, Payload, TimestampMs};

use crate::record::{Command, NodeCommand, SiteCommand};
use crate::state::{ApplyEffects, CaCommand, SiteState, StateChange, StateError, TaskKey};
use crate::{LogRecord, StoreWrite, TrustStore};

pub(crate) struct ReplicatedState {
    state: SiteState,
    records: Vec<LogRecord>,
    effects: ApplyEffects,
    /// The index in `effects.writes` of each history row that is not stored yet.
    unstored_rows: BTreeMap<TaskKey, usize>,
    /// The first failure to apply one of this leader's records. The state is invalid afterwards.
    error: Option<StateError>,
    policy: OnceCell<Arc<Policy>>,
    trust_store: OnceCell<Arc<TrustStore>>,
}

impl Deref for ReplicatedState {
    type Target = SiteState;

    fn deref(&self) -> &SiteState {
        &self.state
    }
}

impl ReplicatedState {
    pub fn new(state: SiteState) -> Self {
        let (policy, trust_store) = (OnceCell::new(), OnceCell::new());
        Self {
            state,
            records: Vec::new(),
            effects: ApplyEffects::default(),
            unstored_rows: BTreeMap::new(),
            error: None,
            policy,
            trust_store,
        }
    }

    /// Applies a `record` that this leader created, and buffers it for the log.
    pub fn append_record(&mut self, record: LogRecord) {
        let write_count = self.effects.writes.len();
        if let Err(error) = self.apply_record(&record) {
            self.error.get_or_insert(error);
        }
        for (index, write) in self.effects.writes.iter().enumerate().skip(write_count) {
            if let StoreWrite::FinishedJob(status) = write {
                self.unstored_rows.insert(TaskKey::from_job_id(&status.id), index);
            }
        }
        self.records.push(record);
    }

    pub fn apply_record(&mut self, record: &LogRecord) -> Result<(), StateError> {
        self.state.apply_record(record, &mut self.effects)?;
        match record.command {
            Command::Site(SiteCommand::Policy(_)) => _ = self.policy.take(),
            Command::Site(SiteCommand::Peer { .. } | SiteCommand::RemovePeer { .. })
            | Command::Site(SiteCommand::Ca(CaCommand::FollowPeer { .. }))
            | Command::Site(SiteCommand::Token(..) | SiteCommand::Revoke(_))
            | Command::Node(_, NodeCommand::Join { .. } | NodeCommand::Remove) => {
                self.trust_store.take();
            }
            _ => {}
        }
        Ok(())
    }

    pub fn begin_epoch(&mut self, epoch: Epoch, now: TimestampMs) {
        self.state.begin_epoch(epoch, now);
    }

    pub fn take_records_and_writes(
        &mut self,
    ) -> Result<(Vec<LogRecord>, Vec<StoreWrite>), StateError> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        self.unstored_rows.clear();
        Ok((std::mem::take(&mut self.records), std::mem::take(&mut self.effects.writes)))
    }

    /// Returns the number of this leader's records that have not been taken yet.
    pub fn count_buffered_records(&self) -> usize {
        self.records.len()
    }

    pub fn take_changes(&mut self) -> Vec<StateChange> {
        std::mem::take(&mut self.effects.changes)
    }

    /// Returns the payload with `expected_digest` if it has not been passed to storage yet.
    pub fn find_unstored_payload(&self, expected_digest: &Digest) -> Option<Arc<Payload>> {
        self.effects.writes.iter().rev().find_map(|write| match write {
            StoreWrite::InsertPayload(digest, payload) if digest == expected_digest => {
                Some(payload.clone())
            }
            _ => None,
        })
    }

    /// Iterates over the history rows in `task_keys` that have not been passed to storage yet.
    pub fn iter_unstored_history(
        &self,
        task_keys: RangeInclusive<TaskKey>,
    ) -> impl Iterator<Item = &JobStatus> {
        self.unstored_rows.range(task_keys).filter_map(|(_, &index)| {
            match self.effects.writes.get(index)? {
                StoreWrite::FinishedJob(status) => Some(&**status),
                _ => None,
            }
        })
    }

    /// Returns the parsed policy. If this release cannot parse the stored policy, returns a
    /// lock-down policy, and the leader raises an alert.
    pub fn get_policy(&self) -> &Arc<Policy> {
        let source = &self.state.policy;
        let parse =
            || Policy::parse(source).unwrap_or_else(|_| Policy::build_lockdown_policy(source));
        self.policy.get_or_init(|| Arc::new(parse()))
    }

    pub fn get_trust_store(&self) -> &Arc<TrustStore> {
        self.trust_store.get_or_init(|| {
            let peers = self.peers.iter().map(|(name, peer)| (name.clone(), peer.info.clone()));
            let nodes = self.nodes.iter().map(|(name, node)| (name.clone(), node.key));
            Arc::new(TrustStore {
                peers: peers.collect(),
                nodes: nodes.collect(),
                tokens: self.tokens.clone(),
            })
        })
    }
}
