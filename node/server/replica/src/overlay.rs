//! The leader's view of storage, with uncommitted writes overlaid on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use hansa_model::{Digest, JobNumber, JobStatus, Payload, Recurrence, TimestampMs};
use hansa_site::{FinalStatus, JobScan, RecurrenceError, SiteEnvironment, StatusQuery, StoreWrite};

use crate::log::LogStorage;
use crate::{ReplicaServices, ReplicaStorage};

/// The latest uncommitted write of each key, with its batch number.
#[derive(Default)]
pub(crate) struct UncommittedWrites {
    payloads: BTreeMap<Digest, (u64, Option<Arc<Payload>>)>,
    /// The finished jobs, keyed by task index, then job number, so that whole jobs are contiguous.
    finished: BTreeMap<(Option<u32>, JobNumber), (u64, JobStatus)>,
    final_statuses: Vec<(u64, FinalStatus)>,
}

impl UncommittedWrites {
    pub fn add_write(&mut self, batch: u64, write: &StoreWrite) {
        match write {
            StoreWrite::InsertPayload(digest, payload) => {
                self.payloads.insert(*digest, (batch, Some(payload.clone())));
            }
            StoreWrite::DeletePayload(digest) => {
                self.payloads.insert(*digest, (batch, None));
            }
            StoreWrite::FinishedJob(status) => {
                let key = (status.id.kind.get_task_index(), status.id.number);
                self.finished.insert(key, (batch, JobStatus::clone(status)));
            }
            StoreWrite::FinalStatus(status) => {
                self.final_statuses.push((batch, (**status).clone()))
            }
            StoreWrite::Accounting(_) | StoreWrite::Audit(_) | StoreWrite::VerifierLog(_) => {}
        }
    }

    /// Removes the writes up to and including `batch`, which are now in storage.
    pub fn remove_stored_writes(&mut self, batch: u64) {
        self.payloads.retain(|_, (write_batch, _)| *write_batch > batch);
        self.finished.retain(|_, (write_batch, _)| *write_batch > batch);
        self.final_statuses.retain(|(write_batch, _)| *write_batch > batch);
    }
}

pub(crate) struct OverlayReader<'a, D> {
    pub log: &'a LogStorage<D>,
    pub uncommitted: &'a UncommittedWrites,
    pub services: &'a dyn ReplicaServices,
}

impl<D: ReplicaStorage> SiteEnvironment for OverlayReader<'_, D> {
    fn get_payload(&self, digest: &Digest) -> Option<Arc<Payload>> {
        match self.uncommitted.payloads.get(digest) {
            Some((_, payload)) => payload.clone(),
            None => self.log.unwrap_or_record_error(self.log.storage.get_payload(digest)),
        }
    }

    fn get_finished_job(&self, number: JobNumber, task: Option<u32>) -> Option<JobStatus> {
        match self.uncommitted.finished.get(&(task, number)) {
            Some((_, status)) => Some(status.clone()),
            None => {
                self.log.unwrap_or_record_error(self.log.storage.get_finished_job(number, task))
            }
        }
    }

    fn scan_finished_jobs(&self, scan: JobScan) -> Vec<JobStatus> {
        let stored = self.log.unwrap_or_record_error(self.log.storage.scan_finished_jobs(scan));
        let (first, last) = scan.get_number_range().into_inner();
        let uncommitted =
            scan.take_items(self.uncommitted.finished.range((None, first)..=(None, last)));
        if uncommitted.is_empty() {
            return stored;
        }
        let mut jobs = BTreeMap::new();
        for status in
            stored.into_iter().chain(uncommitted.into_iter().map(|(_, (_, status))| status.clone()))
        {
            jobs.insert(status.id.number, status);
        }
        scan.take_items(jobs.into_values())
    }

    fn get_final_statuses(&self, query: &StatusQuery) -> Vec<FinalStatus> {
        let stored = self.log.unwrap_or_record_error(self.log.storage.get_final_statuses(query));
        let uncommitted = self.uncommitted.final_statuses.iter().map(|(_, status)| status.clone());
        query.select_statuses(stored.into_iter().chain(uncommitted))
    }

    fn sign_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        self.services.sign_bytes(bytes)
    }

    fn is_ca_successor(&self, pinned: &[u8], candidate: &[u8]) -> bool {
        self.services.is_ca_successor(pinned, candidate)
    }

    fn verify_signature(&self, ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool {
        self.services.verify_signature(ca_certificate, bytes, signature)
    }

    fn get_next_occurrence(
        &self,
        rule: &Recurrence,
        after: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError> {
        self.services.get_next_occurrence(rule, after)
    }
}
