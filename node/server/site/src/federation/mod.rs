//! The directory of site records, the trust that follows from it, and the advert feeds.

mod consent;
mod feeds;
mod gossip;
mod lending_limits;
mod trust;

use std::collections::BTreeMap;

use hansa_model::{QueueSet, SiteName};
use hansa_protocol::{SiteDirectory, SiteRecord};
use hansa_scheduler::LendingLimits;

pub(crate) use self::consent::{ConsentError, check_local_consent, list_consented_queues};
use self::feeds::PeerFeeds;

#[derive(Default)]
pub(crate) struct Federation {
    directory: SiteDirectory,
    addresses: Vec<String>,
    /// The peer of the last digest exchange, for round-robin selection.
    last_gossip_peer: Option<SiteName>,
    peer_feeds: BTreeMap<SiteName, PeerFeeds>,
    /// The queues that each peer last announced that it consents to share. A peer with format
    /// version 1 announces nothing.
    peer_consents: BTreeMap<SiteName, QueueSet>,
    /// The limits that each peer last stated for this site's jobs. Like the peer's record, they
    /// outlast a disconnection.
    received_limits: BTreeMap<SiteName, LendingLimits>,
}

impl Federation {
    pub fn directory(&self) -> &SiteDirectory {
        &self.directory
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    pub fn get_site_record(&self, site: &SiteName) -> Option<&SiteRecord> {
        self.directory.get(site).map(|entry| &entry.record)
    }

    /// Removes the record of `site` if its CA certificate differs from `ca_certificate`.
    pub fn remove_mismatched_record(&mut self, site: &SiteName, ca_certificate: &[u8]) {
        self.directory.remove_mismatched_entry(site, ca_certificate);
    }
}
