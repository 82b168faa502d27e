//! Transitive trust, derived from the records of paired sites.

use std::collections::BTreeMap;

use hansa_model::{Digest, SiteName};

use super::Federation;
use crate::context::LeaderContext;

impl Federation {
    /// Returns the sites that trusted endorsers list, each with the digest of its CA certificate
    /// and its endorser.
    pub fn collect_endorsements(
        &self,
        context: &LeaderContext<'_>,
    ) -> BTreeMap<SiteName, (Digest, SiteName)> {
        let endorsers = context.state.peers.iter().filter(|(_, peer)| peer.trust_endorsed);
        let records = endorsers.filter_map(|(name, _)| self.get_site_record(name));
        let endorsed = records.flat_map(|record| {
            record
                .endorsed_sites
                .iter()
                .map(|(site, digest)| (site.clone(), (*digest, record.name.clone())))
        });
        endorsed
            .filter(|(site, _)| {
                !context.is_local_site(site) && !context.state.banned.contains(site)
            })
            .collect()
    }

    /// Whether new jobs may be exchanged with `site`. A site that has lost its endorsement only
    /// finishes existing attempts.
    pub fn can_exchange_jobs(&self, context: &LeaderContext<'_>, site: &SiteName) -> bool {
        let Some(peer) = context.state.peers.get(site) else { return false };
        let Some(endorser) = &peer.endorsed_by else { return true };
        let endorses_site = |record: &hansa_protocol::SiteRecord| {
            // The endorser may follow a CA rotation of `site` later than this site does.
            let fingerprint = record.endorsed_sites.get(site);
            fingerprint.is_some_and(|digest| context.state.is_peer_fingerprint(site, digest))
        };
        context.state.peers.get(endorser).is_some_and(|endorser| endorser.trust_endorsed)
            && self.get_site_record(endorser).is_none_or(endorses_site)
    }

    pub fn list_unendorsed_peers(&self, context: &LeaderContext<'_>) -> Vec<SiteName> {
        context
            .state
            .peers
            .keys()
            .filter(|site| !self.can_exchange_jobs(context, site))
            .cloned()
            .collect()
    }
}
