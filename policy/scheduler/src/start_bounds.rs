//! Per-cycle cache of lower bounds on start times. Profiles only fill during a cycle, so a job
//! cannot start earlier than a smaller one, and most jobs of a long queue need no search.

use std::sync::Arc;

use hansa_model::{TimestampMs, UserName};

use crate::node::Partition;
use crate::planner::PlanRequest;
use crate::request::{CPU_INDEX, GPU_INDEX, MEM_INDEX, get_amount};

/// Maximum number of entries in a `StartBoundCache`. Scanning more entries costs more than the node
/// searches that the cache avoids.
const CACHE_CAPACITY: usize = 128;

/// The size of a request, comparable with other requests for the same nodes.
#[derive(Clone, Debug)]
pub struct RequestSize {
    sizes: [u64; 8],
    /// Address of the request's interned selector.
    selector: usize,
    account: UserName,
}

impl RequestSize {
    /// Returns `None` for a request that cannot be compared with others by size alone.
    pub fn from_plan_request(plan_request: &PlanRequest) -> Option<Self> {
        let (compiled_request, [chunk_group]) =
            (&plan_request.compiled_request, plan_request.compiled_request.chunk_groups.as_slice())
        else {
            return None;
        };
        let is_comparable = chunk_group.amounts.iter().all(|entry| entry.0 <= GPU_INDEX)
            && compiled_request.group.is_none()
            && !(compiled_request.is_exclusive && plan_request.limited_peer.is_some());
        let [cpus, mem, gpus] = [CPU_INDEX, MEM_INDEX, GPU_INDEX]
            .map(|resource| get_amount(&chunk_group.amounts, resource));
        let (scatter, exclusive) =
            (compiled_request.is_scattered.into(), compiled_request.is_exclusive.into());
        (is_comparable
            && plan_request.partition == Partition::Main
            && plan_request.dedicated_queue.is_none())
        .then(|| Self {
            sizes: [
                cpus,
                plan_request.duration.0,
                chunk_group.count,
                mem,
                gpus,
                scatter,
                exclusive,
                plan_request.version.0.into(),
            ],
            selector: Arc::as_ptr(&chunk_group.selector).addr(),
            account: plan_request.account.clone(),
        })
    }
}

#[derive(Debug, Default)]
pub struct StartBoundCache {
    /// Request sizes, each with a lower bound on its start time.
    bounds: Vec<(RequestSize, TimestampMs)>,
    /// Whether some nodes are restricted by account, so that bounds apply per account.
    is_per_account: bool,
}

impl StartBoundCache {
    pub fn new(is_per_account: bool) -> Self {
        Self { bounds: Vec::new(), is_per_account }
    }

    fn is_smaller_or_equal(is_per_account: bool, small: &RequestSize, large: &RequestSize) -> bool {
        small.sizes.iter().zip(&large.sizes).all(|(small, large)| small <= large)
            && small.selector == large.selector
            && (!is_per_account || small.account == large.account)
    }

    /// Returns a lower bound on the start time of a request of `request_size`.
    pub fn get_start_bound(&self, request_size: &RequestSize, now: TimestampMs) -> TimestampMs {
        let mut max_bound = now;
        for (cached, bound) in &self.bounds {
            if *bound > max_bound
                && Self::is_smaller_or_equal(self.is_per_account, cached, request_size)
            {
                max_bound = *bound;
            }
        }
        max_bound
    }

    pub fn insert_bound(&mut self, request_size: &RequestSize, bound: TimestampMs) {
        let is_per_account = self.is_per_account;
        self.bounds.retain(|(cached, cached_bound)| {
            *cached_bound > bound
                || !Self::is_smaller_or_equal(is_per_account, request_size, cached)
        });
        if self.bounds.len() == CACHE_CAPACITY {
            self.bounds.remove(0);
        }
        self.bounds.push((request_size.clone(), bound));
    }

    /// Lowers the bounds after resources were freed from `time` onward, since a job may now extend
    /// into that period.
    pub fn invalidate_from(&mut self, time: TimestampMs) {
        for (request_size, bound) in &mut self.bounds {
            *bound = (*bound).min(time - hansa_model::DurationMs(request_size.sizes[1]));
        }
    }
}
