//! The recovery state of a site that has been restored from a backup.
//!
//! Between the backup and the restore, the site may have issued any job number, granted any job and
//! made any launch on any node.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{
    AttemptId, Epoch, Invariant, JobNumber, LaunchId, SiteName, TimestampMs, Version,
};
use hansa_protocol::AttemptKey;
use serde::{Deserialize, Serialize};

use super::{ApplyEffects, Job, SiteState, StateChange};

/// An upper bound on the job numbers that a site can issue per second.
const MAX_JOB_NUMBERS_PER_SECOND: u64 = 100_000;
/// The allowed clock skew between the backup and the restore.
const MAX_CLOCK_SKEW_SECONDS: u64 = 600;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recovery {
    /// The executors that have not reported yet, including this site.
    pub awaited_executors: BTreeSet<SiteName>,
    /// Jobs with a number below `restored_below` came from the backup.
    pub restored_below: JobNumber,
    /// The first attempt serial missing from the backup, keyed by the backup's epoch. A backup
    /// taken during an earlier recovery also keeps that recovery's entries.
    first_unknown_serials: BTreeMap<Epoch, u64>,
}

impl Recovery {
    pub fn get_first_unknown_attempt(&self) -> Option<AttemptKey> {
        self.first_unknown_serials.first_key_value().map(|(&epoch, &serial)| (epoch, serial))
    }

    pub fn is_granted_after_backup(&self, attempt: &AttemptId) -> bool {
        let last_backup = self.first_unknown_serials.range(..=attempt.epoch).next_back();
        last_backup.is_some_and(|(&epoch, &from)| (attempt.epoch, attempt.serial) >= (epoch, from))
    }
}

impl Job {
    pub(super) fn hold_after_restore(&mut self, timestamp: TimestampMs) {
        self.holds.system = true;
        self.record_event(
            timestamp,
            "held: it is not rerunnable, and may have run since the site's backup".into(),
        );
    }
}

impl SiteState {
    pub fn begin_epoch(&mut self, epoch: Epoch, now: TimestampMs) {
        let seconds = now.duration_since(self.timestamp).as_secs() + MAX_CLOCK_SKEW_SECONDS;
        self.next_number = self.next_number.saturating_add(seconds * MAX_JOB_NUMBERS_PER_SECOND);
        let mut first_unknown_serials =
            self.recovery.take().map(|recovery| recovery.first_unknown_serials).unwrap_or_default();
        first_unknown_serials.insert(self.epoch, self.next_attempt);
        self.recovery = Some(Recovery {
            awaited_executors: self.peers.keys().chain([&self.name]).cloned().collect(),
            restored_below: self.next_number,
            first_unknown_serials,
        });
        for node in self.nodes.values_mut() {
            let next = LaunchId { epoch: self.epoch, serial: node.next_launch };
            node.first_unknown_launch.get_or_insert(next);
        }
        for run in self.runs.values_mut() {
            run.can_launch_first = true;
        }
        // Invitations and tokens may have been used or revoked after the backup.
        self.invitations.clear();
        self.tokens.clear();
        self.account_leases.is_incomplete = self.version >= Version::POOL_ACCOUNTS;
        // Replica ids start again at the first.
        self.ca.replica_keys.clear();
        self.timestamp = now;
        if Invariant::Epochs.is_enforced() {
            // The epoch increases even if the clock is behind, and keeps its random low bits.
            self.epoch = epoch.max(Epoch(self.epoch.0 + 1 + epoch.0 % (1 << 20)));
        }
    }

    /// Whether job `number` may have an attempt that is missing from the backup.
    pub fn is_awaiting_reports(&self, number: JobNumber) -> bool {
        let is_restored = |recovery: &Recovery| number < recovery.restored_below;
        self.recovery.as_ref().is_some_and(is_restored) && Invariant::RestoredOrigin.is_enforced()
    }

    /// Whether an agent may have a launch that is missing from the backup.
    pub fn is_awaiting_agents(&self) -> bool {
        let is_awaited = |recovery: &Recovery| recovery.awaited_executors.contains(&self.name);
        self.recovery.as_ref().is_some_and(is_awaited)
            && self.nodes.values().any(|node| node.first_unknown_launch.is_some())
    }

    pub(super) fn apply_recovery_report(&mut self, site: &SiteName, effects: &mut ApplyEffects) {
        let Some(recovery) = self.recovery.take_if(|recovery| {
            recovery.awaited_executors.remove(site);
            recovery.awaited_executors.is_empty()
        }) else {
            return;
        };
        let restored = self.iter_jobs().take_while(|view| view.number < recovery.restored_below);
        let restored: Vec<_> = restored
            .map(|view| (view.number, !view.spec.rerunnable && view.count_pending() > 0))
            .collect();
        for (number, may_have_run) in restored {
            if let Some(job) = self.jobs.get_mut(&number).filter(|_| may_have_run) {
                job.hold_after_restore(self.timestamp);
            }
            effects.changes.push(StateChange::Job(number));
        }
    }
}
