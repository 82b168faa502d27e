//! The latest record of every known site. A known site is not necessarily trusted.
//!
//! A site pushes its new record to all connected peers, which forward it only to sites that are not
//! connected to it. Version digests, exchanged with one peer at a time, repair missed updates.

use std::collections::BTreeMap;

use hansa_model::{SiteName, TimestampMs, codec};
use serde::{Deserialize, Serialize};

use crate::{RecordVersion, SignedRecord, SiteRecord};

/// Maximum directory size at which records of untrusted sites are still added.
const MAX_UNTRUSTED_SITES: usize = 1024;
/// Maximum encoded size of a record.
const MAX_RECORD_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GossipMessage {
    Record(SignedRecord),
    /// The record versions that the sender has. The receiver responds with the records that the
    /// sender lacks.
    Digest(BTreeMap<SiteName, RecordVersion>),
    /// The sender's wall clock time, used only to report clock skew to operators.
    Clock(TimestampMs),
}

#[derive(Clone, Debug)]
pub struct DirectoryEntry {
    pub record: SiteRecord,
    pub signed: SignedRecord,
    /// Time of receipt on the monotonic clock.
    pub received_at: TimestampMs,
}

#[derive(Debug, Default)]
pub struct SiteDirectory {
    sites: BTreeMap<SiteName, DirectoryEntry>,
}

impl SiteDirectory {
    pub fn get(&self, site: &SiteName) -> Option<&DirectoryEntry> {
        self.sites.get(site)
    }

    pub fn iter(&self) -> impl Iterator<Item = &DirectoryEntry> {
        self.sites.values()
    }

    /// Inserts `entry` without verification, as needed for the local site's own record.
    pub fn insert_trusted_entry(&mut self, entry: DirectoryEntry) {
        self.sites.insert(entry.record.name.clone(), entry);
    }

    /// Removes the record of `site` if its CA certificate differs from `ca_certificate`.
    pub fn remove_mismatched_entry(&mut self, site: &SiteName, ca_certificate: &[u8]) {
        if self.sites.get(site).is_some_and(|entry| entry.record.ca_certificate != ca_certificate) {
            self.sites.remove(site);
        }
    }

    /// Stores and returns `signed` if it is newer than the stored record and its signature is
    /// valid.
    ///
    /// `check_certificate` gets the received and the stored record. It returns whether the received
    /// CA certificate is the correct one for the site, or `None` if that is unknown. In that case
    /// the first certificate seen for the name is kept.
    pub fn receive_record(
        &mut self,
        now: TimestampMs,
        sender: &SiteName,
        signed: SignedRecord,
        check_certificate: impl FnOnce(&SiteRecord, Option<&SiteRecord>) -> Option<bool>,
        verify_signature: impl FnOnce(&[u8], &[u8], &[u8]) -> bool,
    ) -> Option<&DirectoryEntry> {
        if signed.bytes.len() > MAX_RECORD_BYTES {
            return None;
        }
        let record: SiteRecord = codec::decode_prefix(&signed.bytes).ok()?;
        let stored_record = self.sites.get(&record.name).map(|entry| &entry.record);
        let is_certificate_valid = check_certificate(&record, stored_record);
        let is_newer = match stored_record {
            _ if is_certificate_valid == Some(false) => false,
            None => is_certificate_valid.unwrap_or(self.sites.len() < MAX_UNTRUSTED_SITES),
            Some(stored) if stored.ca_certificate != record.ca_certificate => {
                is_certificate_valid == Some(true)
            }
            // A site restored with a slow clock has a lower epoch, which is accepted if the site
            // itself sends the record.
            Some(stored)
                if stored.version.epoch != record.version.epoch && *sender == record.name =>
            {
                true
            }
            Some(stored) => stored.version < record.version,
        };
        if !is_newer || !verify_signature(&record.ca_certificate, &signed.bytes, &signed.signature)
        {
            return None;
        }
        let name = record.name.clone();
        self.insert_trusted_entry(DirectoryEntry { record, signed, received_at: now });
        self.sites.get(&name)
    }

    pub fn build_digest(&self) -> GossipMessage {
        GossipMessage::Digest(
            self.iter().map(|entry| (entry.record.name.clone(), entry.record.version)).collect(),
        )
    }

    /// Iterates over the records that a peer with `digest` lacks. The record of `local_site` is
    /// included if its version differs at all.
    pub fn iter_missing_records<'a>(
        &'a self,
        digest: &'a BTreeMap<SiteName, RecordVersion>,
        local_site: &'a SiteName,
    ) -> impl Iterator<Item = GossipMessage> + 'a {
        let is_missing = move |record: &SiteRecord| match digest.get(&record.name) {
            Some(peer_version) if record.name == *local_site => *peer_version != record.version,
            Some(peer_version) => *peer_version < record.version,
            None => true,
        };
        self.iter()
            .filter(move |entry| is_missing(&entry.record))
            .map(|entry| GossipMessage::Record(entry.signed.clone()))
    }
}
