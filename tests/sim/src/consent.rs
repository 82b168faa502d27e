//! Gives sites random queue consent, which some withdraw later, and gives jobs random site lists.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::{OperatorRequest, PeerInfo};
use hansa_model::{ClassId, QueueName, QueueSet, RequestError, SiteSelection, Version};

use crate::oracle::JobRecord;
use crate::simulator::{Simulator, parse_or_panic};

/// The global queues of every site. The first is the default queue.
const GLOBAL_QUEUES: [&str; 2] = ["grid", "restricted"];

/// The consent that the operators have given. Each key is a site and its peer.
#[derive(Default)]
pub(crate) struct ConsentRecord {
    /// The queues agreed at pairing. A site without an entry paired with format version 1, and
    /// shares every global queue.
    agreed_queues: BTreeMap<(usize, usize), QueueSet>,
    /// The withdrawals of all queues that were requested, regardless of the response.
    requested_withdrawals: BTreeSet<(usize, usize)>,
    pub acknowledged_withdrawals: BTreeSet<(usize, usize)>,
    /// The queue of each class that has been advertised.
    pub class_queues: BTreeMap<ClassId, QueueName>,
}

impl ConsentRecord {
    pub fn was_agreed(&self, site: usize, peer: usize, queue: &QueueName) -> bool {
        self.agreed_queues.get(&(site, peer)).is_none_or(|queues| queues.contains(queue))
    }

    fn is_certainly_shared(&self, site: usize, peer: usize, queue: &QueueName) -> bool {
        [(site, peer), (peer, site)].into_iter().all(|pair| {
            self.was_agreed(pair.0, pair.1, queue) && !self.requested_withdrawals.contains(&pair)
        })
    }
}

impl Simulator {
    /// Makes `site` pair with `peer`, sharing a random set of queues if the scenario varies consent.
    pub fn add_peer(&mut self, site: usize, peer: usize) {
        let mut queues = None;
        if self.scenario.sites[site].version >= Version::QUEUE_CONSENT {
            let mut agreed = QueueSet::new();
            for (queue, thousandths) in GLOBAL_QUEUES.into_iter().zip([850, 500]) {
                if !self.scenario.varies_consent || self.sample_probability(thousandths) {
                    agreed.insert(parse_or_panic(queue));
                }
            }
            self.oracle.consent.agreed_queues.insert((site, peer), agreed.clone());
            queues = Some(agreed);
        }
        let (name, ca_certificate) =
            (self.sites[peer].name.clone(), self.sites[peer].get_ca_certificate());
        let info = PeerInfo { name, ca_certificate, addresses: Vec::new() };
        let request = OperatorRequest::AddPeer { peer: info, trust_endorsed: false, queues };
        self.send_operator_request(site, request, move |simulator, response| match response {
            // A new site has format version 1 until its first leader raises the version.
            Err(RequestError::Conflict(_)) => simulator.add_peer(site, peer),
            response => simulator.require_success(response),
        });
    }

    /// Makes some sites withdraw every queue from one peer during the fault phase.
    pub fn schedule_consent_withdrawals(&mut self) {
        for site in 0..self.sites.len() {
            let peer = self.random.usize(..self.sites.len());
            if self.scenario.varies_consent && peer != site && self.sample_probability(500) {
                let delay = 0..=self.scenario.fault_phase_duration.0;
                self.schedule_event_after(delay, move |simulator| {
                    simulator.withdraw_consent(site, peer)
                });
            }
        }
    }

    fn withdraw_consent(&mut self, site: usize, peer: usize) {
        self.oracle.consent.requested_withdrawals.insert((site, peer));
        let policy = self.scenario.sites[site].build_policy();
        let text = format!("peers.{}.queues = []\n{policy}", self.sites[peer].name);
        let request = OperatorRequest::ApplyPolicy { source: text.as_str().into(), dry_run: false };
        self.send_operator_request(site, request, move |simulator, response| {
            if response.is_ok() {
                simulator.increment_counter("consent withdrawals");
                simulator.oracle.consent.acknowledged_withdrawals.insert((site, peer));
            }
        });
    }

    /// Sometimes moves `job` to the second global queue, and sometimes gives it a site list.
    pub fn randomize_job_sites(&mut self, job: &mut JobRecord) {
        if !self.scenario.varies_consent {
            return;
        }
        if job.spec.queue.is_none() && self.sample_probability(250) {
            job.spec.queue = Some(parse_or_panic(GLOBAL_QUEUES[1]));
        }
        if self.sample_probability(300) {
            let site_indexes = [(); 2].map(|()| self.random.usize(..self.sites.len()));
            let names = site_indexes[self.random.usize(..2)..].iter();
            let names = names.map(|&site| self.sites[site].name.clone()).collect();
            job.spec.request.sites = SiteSelection { is_allowlist: self.random.bool(), names };
        }
    }

    /// Whether the site list of `job` allows its origin, or a peer that is certain to run it.
    pub fn has_allowed_executor(&self, job: &JobRecord) -> bool {
        let queue = job.spec.queue.clone().unwrap_or_else(|| parse_or_panic(GLOBAL_QUEUES[0]));
        let can_run_remotely = |site: usize| {
            let nodes = self.nodes[self.sites[site].nodes.clone()].iter();
            let node_count = nodes.filter(|node| !node.is_destroyed).count() as u64;
            !self.sites[site].is_destroyed
                && self.scenario.sites[site].version == Version::CURRENT
                && node_count >= job.spec.request.count_chunks()
                && self.scenario.sites[site].lending.can_fit_job(job, node_count)
                && self.oracle.consent.is_certainly_shared(job.site, site, &queue)
        };
        (0..self.sites.len()).any(|site| {
            job.spec.request.sites.allows_site(&self.sites[site].name)
                && (site == job.site || can_run_remotely(site))
        })
    }
}
