//! Per-user admission control. A user over the limit waits for their own earlier requests, so one
//! user delays others by at most a few milliseconds.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError};

use dashmap::DashMap;
use hansa_api::{Request, ServerRequest, UserRequest};
use hansa_connection::{ConnectionLimiter, ConnectionPermit};
use hansa_model::limits::MAX_FRAME_BYTES;
use hansa_model::{Caller, CallerScope, Intermediary, NodeName, RateLimiter, SiteName, UserName};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::services::read_clock;

/// Maximum number of connections per user, summed over all hosts.
const MAX_CONNECTIONS_PER_USER: usize = 4096;
/// Concurrent cheap requests per user: enough to fill a group commit on a slow disk.
const MAX_REQUEST_PERMITS: u32 = 128;
/// Permits consumed by a request that may scan thousands of jobs.
const EXPENSIVE_REQUEST_COST: u32 = MAX_REQUEST_PERMITS / 2;
/// Total size of one user's requests that are being read or processed.
const MAX_IN_FLIGHT_BYTES: usize = 2 * MAX_FRAME_BYTES;

pub(crate) struct AdmissionControl {
    connections: ConnectionLimiter<LimitHolder>,
    users: DashMap<LimitHolder, Arc<UserLimits>>,
}

/// The party whose limits a connection consumes.
#[derive(Clone, PartialEq, Eq, Hash, strum::Display)]
pub(crate) enum LimitHolder {
    #[strum(to_string = "{0}")]
    Account(UserName),
    #[strum(to_string = "node {0}")]
    Node(NodeName),
    #[strum(to_string = "site {0}")]
    Peer(SiteName),
}

impl LimitHolder {
    /// A node that names an account for which it may not act consumes its own limits, so that it
    /// cannot lock out that account.
    pub fn from_caller(caller: &Caller) -> Self {
        match (&caller.source.intermediary, &caller.scope) {
            (Some(Intermediary::Executor { site, .. }), _) => Self::Peer(site.clone()),
            (Some(Intermediary::Node(node)), CallerScope::ReadOnly | CallerScope::Job(_)) => {
                Self::Node(node.clone())
            }
            _ => Self::Account(caller.name.clone()),
        }
    }
}

pub(super) struct UserLimits {
    requests: Semaphore,
    bytes: Semaphore,
    rate_limiter: Mutex<RateLimiter>,
}

impl Default for AdmissionControl {
    fn default() -> Self {
        Self {
            connections: ConnectionLimiter::new(MAX_CONNECTIONS_PER_USER),
            users: DashMap::new(),
        }
    }
}

impl AdmissionControl {
    pub fn try_acquire_connection(
        &self,
        holder: &LimitHolder,
    ) -> Option<ConnectionPermit<LimitHolder>> {
        self.connections.try_acquire(holder.clone())
    }

    pub(super) fn get_user_limits(&self, holder: &LimitHolder) -> Arc<UserLimits> {
        let create_limits = || UserLimits {
            requests: Semaphore::new(MAX_REQUEST_PERMITS as usize),
            bytes: Semaphore::new(MAX_IN_FLIGHT_BYTES),
            rate_limiter: Mutex::default(),
        };
        self.users.entry(holder.clone()).or_insert_with(|| Arc::new(create_limits())).clone()
    }
}

impl UserLimits {
    /// Counts one request. Returns false if it exceeds `max_rate` requests per second.
    pub fn try_count_request(&self, max_rate: NonZeroU32) -> bool {
        let mut rate_limiter = self.rate_limiter.lock().unwrap_or_else(PoisonError::into_inner);
        rate_limiter.try_acquire(read_clock().monotonic, max_rate)
    }

    pub async fn acquire_bytes(&self, frame_bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.bytes.acquire_many(frame_bytes as u32).await.ok()
    }

    pub async fn acquire_request_permits(&self, request: &Request) -> Option<SemaphorePermit<'_>> {
        self.requests.acquire_many(get_request_cost(request)).await.ok()
    }
}

fn get_request_cost(request: &Request) -> u32 {
    match request {
        Request::User(UserRequest::Status(jobs) | UserRequest::ControlJobs { jobs, .. }) => {
            (1 + jobs.len() / 16).min(EXPENSIVE_REQUEST_COST as usize) as u32
        }
        Request::User(
            UserRequest::List(_)
            | UserRequest::ExplainPending(_)
            | UserRequest::Nodes
            | UserRequest::Backlog
            | UserRequest::Plan
            | UserRequest::Shares
            | UserRequest::Payload(_)
            | UserRequest::CreateReservation(_),
        )
        | Request::Server(
            ServerRequest::Usage(_) | ServerRequest::Attempts { .. } | ServerRequest::Certificates,
        ) => EXPENSIVE_REQUEST_COST,
        Request::User(_)
        | Request::OpenStream { .. }
        | Request::Operator(_)
        | Request::Server(_) => 1,
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use hansa_api::JobQuery;

    use super::*;

    fn is_ready(future: impl Future) -> bool {
        pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[tokio::test]
    async fn user_at_limit_is_blocked_without_blocking_other_users() {
        let admission = AdmissionControl::default();
        let [saturated, other] = ["flood", "other"]
            .map(|name| admission.get_user_limits(&LimitHolder::Account(name.parse().unwrap())));
        let list = Request::User(UserRequest::List(JobQuery::default()));
        let permits = [
            saturated.acquire_request_permits(&list).await,
            saturated.acquire_request_permits(&list).await,
        ];
        let _byte_permits = [
            saturated.acquire_bytes(MAX_FRAME_BYTES).await,
            saturated.acquire_bytes(MAX_FRAME_BYTES).await,
        ];

        assert!(!is_ready(saturated.acquire_request_permits(&Request::User(UserRequest::Server))));
        assert!(!is_ready(saturated.acquire_bytes(1)));
        assert!(
            is_ready(other.acquire_request_permits(&list))
                && is_ready(other.acquire_bytes(MAX_FRAME_BYTES))
        );
        drop(permits);
        assert!(is_ready(saturated.acquire_request_permits(&list)));
    }
}
