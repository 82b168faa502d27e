//! The connection state of each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use hansa_model::{
    DurationMs, Filesystem, Invariant, RateLimiter, SiteName, TimestampMs, UserName, Version,
};

use super::LeaderContext;
use crate::error::RejectionCause;

#[derive(Default)]
pub(crate) struct PeerSessions {
    sessions: BTreeMap<SiteName, PeerSession>,
}

#[derive(Default)]
pub(crate) struct PeerSession {
    pub is_connected: bool,
    /// The connection's format version, valid while connected.
    pub version: Version,
    pub last_contact: Option<TimestampMs>,
    pub disconnect_cause: Option<String>,
    pub round_trip: Option<DurationMs>,
    /// The peer's clock minus the local clock, in milliseconds.
    pub clock_offset_ms: Option<i64>,
    pub request_limiter: RateLimiter,
    /// Each local user and filesystem to which the peer has proven write access.
    pub proven_files: BTreeSet<(UserName, Filesystem)>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the job needs format version {required}, and that site has version {available} until it is upgraded"
)]
pub(crate) struct PeerVersionError {
    required: Version,
    available: Version,
}

impl PeerSessions {
    pub fn get_session_mut(&mut self, site: &SiteName) -> &mut PeerSession {
        self.sessions.entry(site.clone()).or_default()
    }

    pub fn has_proven_files(&self, site: &SiteName, files: &(UserName, Filesystem)) -> bool {
        self.sessions.get(site).is_some_and(|session| session.proven_files.contains(files))
    }

    pub fn is_connected(&self, site: &SiteName) -> bool {
        self.sessions.get(site).is_some_and(|session| session.is_connected)
    }

    /// Returns the format version of the connection to `site`, or `None` while `site` is
    /// disconnected.
    pub fn get_version(&self, site: &SiteName) -> Option<Version> {
        self.sessions
            .get(site)
            .filter(|session| session.is_connected)
            .map(|session| session.version)
    }

    /// Fails if the connection to `site` has a format version below `required`.
    pub fn check_version(
        &self,
        site: &SiteName,
        required: Version,
    ) -> Result<(), PeerVersionError> {
        match self.get_version(site) {
            Some(available) if available < required && Invariant::PeerVersion.is_enforced() => {
                Err(PeerVersionError { required, available })
            }
            _ => Ok(()),
        }
    }

    pub fn list_connected_peers(&self) -> Vec<SiteName> {
        self.sessions
            .iter()
            .filter(|(_, session)| session.is_connected)
            .map(|(site, _)| site.clone())
            .collect()
    }

    pub fn get(&self, site: &SiteName) -> Option<&PeerSession> {
        self.sessions.get(site)
    }

    pub fn remove(&mut self, site: &SiteName) {
        self.sessions.remove(site);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&SiteName, &PeerSession)> {
        self.sessions.iter()
    }

    /// Returns the number of sessions, including disconnected ones.
    pub fn count_sessions(&self) -> usize {
        self.sessions.len()
    }

    /// Returns the first connected peer after `previous` in name order, wrapping around.
    pub fn find_next_connected(&self, previous: Option<&SiteName>) -> Option<&SiteName> {
        let after = previous.map_or(Bound::Unbounded, Bound::Excluded);
        let mut candidates =
            self.sessions.range::<SiteName, _>((after, Bound::Unbounded)).chain(&self.sessions);
        candidates.find(|(_, session)| session.is_connected).map(|(site, _)| site)
    }

    pub fn set_round_trip(&mut self, site: &SiteName, round_trip: DurationMs) {
        if let Some(session) = self.sessions.get_mut(site) {
            session.round_trip = Some(round_trip);
        }
    }
}

impl LeaderContext<'_> {
    pub fn is_reachable(&self, site: &SiteName) -> bool {
        self.is_local_site(site) || self.peer_sessions.is_connected(site)
    }

    /// Counts one request of the peer `site` against its rate limit. Dispatch, feed and gossip
    /// messages are not requests, and are never rejected.
    pub fn check_request_rate(&mut self, site: &SiteName) -> Result<(), RejectionCause> {
        let (now, limit) = (self.now.monotonic, self.get_policy().get_peer_rate_limit(site));
        if self.is_local_site(site)
            || self.peer_sessions.get_session_mut(site).request_limiter.try_acquire(now, limit)
        {
            return Ok(());
        }
        let (site, peer) = (self.state.name.clone(), site.clone());
        Err(RejectionCause::PeerRateExceeded { site, peer, limit })
    }

    /// Returns the last contact with an unreachable `site`, or the time of this leader's election
    /// if there was none.
    pub fn get_site_unreachable_since(&self, site: &SiteName) -> Option<TimestampMs> {
        let last_contact = self.peer_sessions.get(site).and_then(|session| session.last_contact);
        (!self.is_reachable(site)).then(|| last_contact.unwrap_or(self.elected_at.wall))
    }
}
