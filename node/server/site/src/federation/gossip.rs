//! Publishes this site's record and relays the records of other sites.

use hansa_model::{Digest, DurationMs, SiteName, Version};
use hansa_protocol::{DirectoryEntry, GossipMessage, SignedRecord, SiteRecord};

use super::Federation;
use crate::context::{LeaderContext, Timer};

impl Federation {
    pub fn set_addresses(&mut self, context: &mut LeaderContext<'_>, addresses: Vec<String>) {
        self.addresses = addresses;
        context.mark_site_record_changed();
    }

    pub fn publish_site_record(&mut self, context: &mut LeaderContext<'_>, record: SiteRecord) {
        *context.last_published = Some(context.now.monotonic);
        if self.get_site_record(&record.name) != Some(&record) {
            self.sign_and_send_record(context, record);
        }
    }

    /// Publishes `record` with the next sequence number, even if it is unchanged.
    pub fn sign_and_send_record(
        &mut self,
        context: &mut LeaderContext<'_>,
        mut record: SiteRecord,
    ) {
        record.version.sequence += 1;
        let signed = record.to_signed_record(|bytes| context.environment.sign_bytes(bytes));
        for site in context.peer_sessions.list_connected_peers() {
            context.send_to_site(&site, GossipMessage::Record(signed.clone()));
        }
        self.directory.insert_trusted_entry(DirectoryEntry {
            record,
            signed,
            received_at: context.now.monotonic,
        });
    }

    pub fn send_initial_gossip(&self, context: &mut LeaderContext<'_>, site: &SiteName) {
        let directory = &self.directory;
        let local_record = directory
            .get(&context.state.name)
            .map(|entry| GossipMessage::Record(entry.signed.clone()));
        let digest = directory.build_digest();
        for message in local_record.into_iter().chain([digest]) {
            context.send_to_site(site, message);
        }
        context.set_timer_if_earlier(Timer::Gossip, context.intervals.gossip);
    }

    /// Sends the directory digest to the next peer in round-robin order, so that it can send the
    /// records that this site lacks. Returns false if no peer is connected.
    pub fn exchange_digests(&mut self, context: &mut LeaderContext<'_>) -> bool {
        let Some(peer) =
            context.peer_sessions.find_next_connected(self.last_gossip_peer.as_ref()).cloned()
        else {
            return false;
        };
        context.send_to_site(&peer, self.directory.build_digest());
        context.send_to_site(&peer, GossipMessage::Clock(context.now.wall));
        self.send_feed_position(context, &peer);
        self.last_gossip_peer = Some(peer);
        context.start_timer(Timer::Gossip, context.intervals.gossip);
        true
    }

    /// Handles `gossip` from the peer `from`. Returns the name of the site whose record was
    /// updated, if any.
    pub fn handle_gossip(
        &mut self,
        context: &mut LeaderContext<'_>,
        from: &SiteName,
        gossip: GossipMessage,
    ) -> Option<SiteName> {
        match gossip {
            GossipMessage::Record(signed) => return self.handle_site_record(context, from, signed),
            GossipMessage::Clock(peer_time) => {
                let session = context.peer_sessions.get_session_mut(from);
                let peer_time_on_arrival =
                    peer_time + DurationMs(session.round_trip.unwrap_or_default().0 / 2);
                session.clock_offset_ms =
                    Some(peer_time_on_arrival.0.saturating_sub(context.now.wall.0));
            }
            GossipMessage::Digest(digest) => {
                let missing = self.directory.iter_missing_records(&digest, &context.state.name);
                for record in missing.collect::<Vec<_>>() {
                    context.send_to_site(from, record);
                }
            }
        }
        None
    }

    fn handle_site_record(
        &mut self,
        context: &mut LeaderContext<'_>,
        from: &SiteName,
        signed: SignedRecord,
    ) -> Option<SiteName> {
        let (state, environment) = (&context.state, context.environment);
        let endorsements = self.collect_endorsements(context);
        let matches_certificate = |record: &SiteRecord, stored: Option<&SiteRecord>| {
            let certificate = &record.ca_certificate;
            let is_rotated = |pinned: &Vec<u8>| {
                pinned != certificate
                    && state.version >= Version::CA_ROTATION
                    && environment.is_ca_successor(pinned, certificate)
            };
            let pinned = state.peers.get(&record.name).map(|peer| &peer.info.ca_certificate);
            match (pinned, endorsements.get(&record.name)) {
                _ if record.name == state.name => Some(false),
                (Some(pinned), _) => Some(pinned == certificate || is_rotated(pinned)),
                (None, Some((digest, _))) => Some(*digest == Digest::from_content(certificate)),
                (None, None) => is_rotated(&stored?.ca_certificate).then_some(true),
            }
        };
        let verify = |ca_certificate: &[u8], bytes: &[u8], signature: &[u8]| {
            environment.verify_signature(ca_certificate, bytes, signature)
        };
        let directory = &mut self.directory;
        let entry = directory.receive_record(
            context.now.monotonic,
            from,
            signed,
            matches_certificate,
            verify,
        )?;
        let (name, connected_peers, signed) =
            (entry.record.name.clone(), entry.record.connections.clone(), entry.signed.clone());
        for site in context.peer_sessions.list_connected_peers() {
            if site != *from && site != name && !connected_peers.contains_key(&site) {
                context.send_to_site(&site, GossipMessage::Record(signed.clone()));
            }
        }
        Some(name)
    }
}
