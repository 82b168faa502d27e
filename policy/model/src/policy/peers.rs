//! `[peers.NAME]`: the terms that this site grants to one peer, or to each peer with `[peers."*"]`.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use serde::Deserialize;

use super::{Policy, ValidationError};
use crate::{ByteSize, QueueSet, SiteName, Text};

/// The key of the terms that apply to every peer whose own table does not set them.
const ALL_PEERS: &str = "*";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct PeersConfig(pub(super) BTreeMap<Text, PeerTerms>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PeerTerms {
    /// Whether this site's jobs may submit and change other jobs while they run at the peer. If
    /// unset, they may if the peer shares their owner's files.
    pub may_submit: Option<bool>,
    /// The global queues shared with the peer. If unset, those agreed at pairing.
    pub queues: Option<QueueSet>,
    /// Whether the peer's users may read the names, paths, mail addresses and accounts of this
    /// site's jobs.
    pub show_job_details: Option<bool>,
    /// The maximum number of the peer's pending jobs and tasks that this site's scheduler holds.
    pub max_queued_jobs: Option<NonZeroU64>,
    /// The maximum number of requests per second from all of the peer's users together.
    pub max_request_rate: Option<NonZeroU32>,
    pub lend: LendingTerms,
}

/// The maximum amounts that the peer's jobs may block at a time. An unset amount is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct LendingTerms {
    pub ncpus: Option<u64>,
    pub ngpus: Option<u64>,
    pub mem: Option<ByteSize>,
    /// The sum of the `scratch_*` resources.
    pub disk: Option<ByteSize>,
}

impl Policy {
    /// Returns the term that `get_term` selects from the table of `peer`, or else from the table
    /// for all peers.
    pub fn get_peer_term<'a, T>(
        &'a self,
        peer: &SiteName,
        get_term: impl Fn(&'a PeerTerms) -> Option<T>,
    ) -> Option<T> {
        [peer.as_str(), ALL_PEERS].into_iter().find_map(|key| get_term(self.peers.0.get(key)?))
    }

    pub(super) fn check_peers(&self) -> Result<(), ValidationError> {
        for key in self.peers.0.keys() {
            if key != ALL_PEERS
                && let Err(error) = key.parse::<SiteName>()
            {
                return Err(ValidationError::new(key, error.to_string()));
            }
        }
        Ok(())
    }
}
