//! Installs the key of a committed CA rotation, and reports which members have followed it.

use std::collections::BTreeMap;

use hansa_api::CaMember;
use hansa_connection::wire::LeaderSessionId;
use hansa_model::Digest;
use hansa_site::{CaEvent, SiteEvent};
use hansa_transport::{ConnectionError, is_ca_successor};

use super::Engine;

#[derive(Default)]
pub(super) struct RotationTracker {
    /// The site's CA certificate as of the last call that found it committed.
    committed_certificate: Vec<u8>,
    /// On the leader, whose state includes uncommitted records: the session and the certificate,
    /// and a log index at or after the rotation's entry.
    proposed: Option<((LeaderSessionId, Digest), u64)>,
    /// The CA that each member has accepted on its connection to this replica. A follower keeps
    /// them for when it becomes leader.
    accepted_cas: BTreeMap<CaMember, Digest>,
}

impl Engine {
    /// Installs the site's CA if it has changed and is committed. Must follow a flush, which moves
    /// every applied record into the log. Returns whether the site received an event.
    pub(super) fn install_committed_ca(&mut self) -> Result<bool, ConnectionError> {
        let (certificate, tracker) =
            (self.replica.get_site().get_ca_certificate(), &mut self.rotation);
        if certificate == tracker.committed_certificate {
            return Ok(false);
        }
        if let Some(session) = self.executor.leader_session {
            let proposal = (session, Digest::from_content(certificate));
            tracker.proposed.take_if(|(earlier, _)| *earlier != proposal);
            let (_, index) =
                tracker.proposed.get_or_insert((proposal, self.replica.get_last_index()));
            if self.replica.get_applied_index() < *index {
                return Ok(false);
            }
        }
        let server = &self.executor.server;
        // A replica that followed the rotation on a connection is ahead of its own log.
        if !is_ca_successor(certificate, server.ca.get_current().certificate()) {
            server.ca.follow_rotation(certificate, &server.endpoint)?;
        }
        let previous = std::mem::replace(&mut tracker.committed_certificate, certificate.to_vec());
        let is_rotation = !previous.is_empty();
        if is_rotation {
            self.handle_event(SiteEvent::Ca(CaEvent::KeyInstalled));
        }
        Ok(is_rotation)
    }

    pub fn record_accepted_ca(&mut self, member: CaMember, fingerprint: Digest) {
        self.rotation.accepted_cas.insert(member.clone(), fingerprint);
        self.handle_event(SiteEvent::Ca(CaEvent::Accepted(member, fingerprint)));
    }

    /// Reports to a new leader's site the CAs that were accepted while it was a follower.
    pub(super) fn report_accepted_cas(&mut self) {
        for (member, fingerprint) in self.rotation.accepted_cas.clone() {
            self.handle_event(SiteEvent::Ca(CaEvent::Accepted(member, fingerprint)));
        }
    }
}
