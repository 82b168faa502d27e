//! Gives sites random lending terms, and computes what a job blocks without the scheduler's code.

use fastrand::Rng;
use hansa_model::policy::parse_amount;
use hansa_model::{ResourceRequest, Version};

use crate::oracle::JobRecord;
use crate::scenario::{DEFAULT_MEM, NODE_AMOUNTS, pick_random_element};

/// The keys of `peers.NAME.lend`, in the order of `NODE_AMOUNTS`.
pub(crate) const LENDING_KEYS: [&str; 4] = ["ncpus", "mem", "ngpus", "disk"];

/// A site's lending terms. Amounts are in the order of `LENDING_KEYS`.
#[derive(Clone, Debug, Default)]
pub(crate) struct LendingScenario {
    pub percent: Option<u64>,
    /// The limits of each peer.
    pub default_limits: [Option<u64>; 4],
    /// The limits of `site0`, which submits the most jobs. They override `default_limits`.
    pub first_site_limits: [Option<u64>; 4],
}

/// Returns what `request` blocks on each node, in the order of `LENDING_KEYS`. Simulated jobs
/// have one chunk per node.
pub(crate) fn compute_blocked_amounts(request: &ResourceRequest) -> [u64; 4] {
    let chunk = &request.chunks[0];
    let disk = chunk.resources.get("scratch_local").and_then(|size| parse_amount(size));
    let mut amounts = [chunk.ncpus.into(), chunk.mem.0, chunk.ngpus.into(), disk.unwrap_or(0)];
    if request.place.exclusive {
        amounts[..3].copy_from_slice(&NODE_AMOUNTS[..3]);
    }
    amounts
}

impl LendingScenario {
    pub fn generate_random(random: &mut Rng, version: Version) -> Self {
        let percent = pick_random_element(random, [None, None, None, Some(50), Some(70)]);
        let mut generate_limits = || {
            // The previous version has no `[peers]` table.
            let has_limits = version == Version::CURRENT && random.u8(..3) == 0;
            NODE_AMOUNTS
                .map(|amount| (has_limits && random.bool()).then(|| amount * random.u64(1..=4) / 2))
        };
        Self { percent, default_limits: generate_limits(), first_site_limits: generate_limits() }
    }

    pub fn has_limits(&self) -> bool {
        self.percent.is_some()
            || (self.default_limits, self.first_site_limits) != Default::default()
    }

    /// Returns the limit on the resource at `index` for the jobs of site `origin`.
    pub fn get_peer_limit(&self, origin: usize, index: usize) -> Option<u64> {
        self.first_site_limits[index].filter(|_| origin == 0).or(self.default_limits[index])
    }

    /// Returns the limit on the resource at `index` for all remote jobs.
    pub fn get_total_limit(&self, node_count: u64, index: usize) -> Option<u64> {
        self.percent.map(|percent| NODE_AMOUNTS[index] * node_count * percent / 100)
    }

    /// Whether `job` is certain to fit the limits of a site with `node_count` nodes.
    pub fn can_fit_job(&self, job: &JobRecord, node_count: u64) -> bool {
        let request = &job.spec.request;
        let mut amounts = compute_blocked_amounts(request);
        // A later alteration may raise the CPU count, and the origin sets a default memory size.
        (amounts[0], amounts[1]) = (NODE_AMOUNTS[0], amounts[1].max(DEFAULT_MEM.0));
        amounts.into_iter().enumerate().all(|(index, amount)| {
            let limits =
                [self.get_peer_limit(job.site, index), self.get_total_limit(node_count, index)];
            limits.into_iter().flatten().all(|limit| amount * request.count_chunks() <= limit)
        })
    }

    pub fn build_policy(&self) -> String {
        let mut lines = Vec::from_iter(
            self.percent.map(|percent| format!("scheduling.guests.lend_percent = {percent}")),
        );
        for (peer, limits) in [("'*'", self.default_limits), ("site0", self.first_site_limits)] {
            for (key, limit) in LENDING_KEYS.into_iter().zip(limits) {
                lines.extend(limit.map(|limit| format!("peers.{peer}.lend.{key} = {limit}")));
            }
        }
        lines.join("\n")
    }
}
