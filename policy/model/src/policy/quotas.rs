//! The limits on each user's and each peer's queued jobs and request rate.

use std::num::{NonZeroU32, NonZeroU64};

use super::Policy;
use crate::SiteName;

/// Twice the backlog of the scale benchmark.
const DEFAULT_USER_QUEUED_JOBS: u64 = 2_000_000;
/// Higher than a user's limit, because a peer has many users and its adverts count array tasks.
const DEFAULT_PEER_QUEUED_JOBS: u64 = 100_000_000;
const DEFAULT_USER_REQUEST_RATE: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
const DEFAULT_PEER_REQUEST_RATE: NonZeroU32 = NonZeroU32::new(10_000).unwrap();

impl Policy {
    pub fn get_user_job_limit(&self) -> u64 {
        self.users.max_queued_jobs.map_or(DEFAULT_USER_QUEUED_JOBS, NonZeroU64::get)
    }

    pub fn get_user_rate_limit(&self) -> NonZeroU32 {
        self.users.max_request_rate.unwrap_or(DEFAULT_USER_REQUEST_RATE)
    }

    pub fn get_peer_job_limit(&self, peer: &SiteName) -> u64 {
        let limit = self.get_peer_term(peer, |terms| terms.max_queued_jobs);
        limit.map_or(DEFAULT_PEER_QUEUED_JOBS, NonZeroU64::get)
    }

    pub fn get_peer_rate_limit(&self, peer: &SiteName) -> NonZeroU32 {
        let limit = self.get_peer_term(peer, |terms| terms.max_request_rate);
        limit.unwrap_or(DEFAULT_PEER_REQUEST_RATE)
    }
}
