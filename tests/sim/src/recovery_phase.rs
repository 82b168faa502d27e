//! The recovery phase: clears all recoverable faults, performs the documented operator actions, and
//! waits for all jobs to end.

use hansa_api::{DetailLevel, JobQuery, Response, UserRequest};
use hansa_model::{DurationMs, Holds, JobState, JobStatus, TimestampMs};
use hansa_site::RetryIntervals;

use crate::checks::{self, Guarantee, Violation};
use crate::oracle::LostTarget;
use crate::requests::OPERATOR;
use crate::simulator::{Simulator, parse_or_panic};
use crate::workload::UNBOUNDED_RUNTIME;

/// The timeout for each step of the recovery phase, much longer than any workload and backoff.
const RECOVERY_TIMEOUT: DurationMs = DurationMs::from_secs(3600);

impl Simulator {
    pub fn run_recovery_phase(&mut self) -> Result<(), Violation> {
        trace!(self, "THE STORM ENDS");
        self.is_fault_phase = false;
        self.network.partitions.clear();
        for server in 0..self.servers.len() {
            if let Some(disk) = &self.servers[server].disk {
                disk.set_next_sync_fails(false);
            }
            self.start_server(server);
        }
        for node in 0..self.nodes.len() {
            (self.nodes[node].crashes_after_next_write, self.nodes[node].launch_fault) =
                (false, None);
            self.start_agent(node);
        }
        for site in self.sites.iter_mut() {
            site.unfinished_job = Some("an unidentified job".into());
        }
        self.schedule_periodic(1030, Self::run_operator_maintenance);
        if self.sample_probability(250) {
            self.check_isolated_site()?;
        }
        self.run_until(RECOVERY_TIMEOUT, Guarantee::Liveness, |simulator| {
            checks::find_unfinished_work(simulator)
        })?;
        // Delayed messages arrive and must start nothing. Wait for the longest resend interval,
        // counted from when no server is still paused and could miss the resend.
        let all_resumed_at =
            self.servers.iter().map(|server| server.paused_until).fold(self.now, TimestampMs::max);
        self.run_for_duration(
            all_resumed_at.duration_since(self.now)
                + RetryIntervals::default().keepalive
                + DurationMs::from_secs(1),
        )?;
        for site in self.list_surviving_sites() {
            self.check_site_idle(site);
        }
        for index in 0..self.oracle.jobs.len() {
            self.query_job_status(index, |_, _| {});
        }
        self.run_until(RECOVERY_TIMEOUT, Guarantee::Liveness, |simulator| {
            checks::find_unfinished_work(simulator)
        })?;
        self.run_until(RECOVERY_TIMEOUT, Guarantee::ReplicaConsistency, |simulator| {
            checks::find_divergent_replicas(simulator)
        })?;
        checks::check_final_state(self)
    }

    pub fn list_surviving_sites(&self) -> Vec<usize> {
        (0..self.sites.len()).filter(|&site| !self.sites[site].is_destroyed).collect()
    }

    /// Partitions one site from all others and checks that it runs a new job from the global queue.
    fn check_isolated_site(&mut self) -> Result<(), Violation> {
        let site = self.choose_random_element(self.list_surviving_sites()).unwrap_or_default();
        self.isolate_hosts(self.list_site_hosts(site), TimestampMs::NEVER, (true, true));
        let probe = self.submit_job(self.create_basic_job(site, DurationMs(100)), false);
        self.run_until(RECOVERY_TIMEOUT, Guarantee::PartitionAvailability, |simulator| {
            checks::find_unstarted_probe(&simulator.oracle, probe)
        })?;
        self.increment_counter("isolated sites checked");
        self.network.partitions.clear();
        Ok(())
    }

    /// Performs one round of operator maintenance on every surviving site.
    fn run_operator_maintenance(&mut self) {
        self.end_orphaned_job();
        for site in self.list_surviving_sites() {
            if self.requests.has_pending_at(site) {
                continue;
            }
            for node in self.sites[site].nodes.clone() {
                if self.nodes[node].is_destroyed {
                    self.declare_lost(LostTarget::Node(self.nodes[node].name.clone()));
                }
            }
            for executor in 0..self.sites.len() {
                if self.sites[executor].is_destroyed {
                    self.declare_lost(LostTarget::Peer { origin: site, executor });
                }
            }
            self.send_user_request(site, OPERATOR, UserRequest::Nodes, |simulator, response| {
                simulator.record_check_result(checks::check_nodes(&response))
            });
            self.resolve_stuck_jobs(site);
        }
    }

    fn resolve_stuck_jobs(&mut self, site: usize) {
        let list_request =
            UserRequest::List(JobQuery { detail: DetailLevel::Full, ..JobQuery::default() });
        self.send_user_request(site, OPERATOR, list_request, move |simulator, response| {
            let Ok(Response::Page(page)) = response else { return };
            simulator.sites[site].unfinished_job =
                page.statuses.first().map(|status| status.id.to_string());
            for status in page.statuses {
                // A restore can keep a job whose submit request got no response.
                let index = parse_or_panic::<usize>(&status.spec.name);
                simulator.oracle.jobs[index].id.get_or_insert_with(|| status.id.clone());
                simulator.resolve_stuck_job(index, &status);
            }
        });
    }

    fn resolve_stuck_job(&mut self, index: usize, status: &JobStatus) {
        let job = &self.oracle.jobs[index];
        let nodes = &self.nodes[self.sites[job.site].nodes.clone()];
        let fits = nodes.iter().filter(|node| !node.is_destroyed).count() as u64
            >= job.spec.request.count_chunks();
        let is_held_after_restore = status.holds.system
            && !job.spec.rerunnable
            && self.oracle.restored_at.contains_key(&job.site);
        // A job stays queued while a node that it has not yet failed on is down.
        let has_failed = status.error.is_some() || status.state == JobState::Waiting;
        if job.deleted_at.is_some() {
            // A single delete request must be sufficient.
        } else if job.runtime == UNBOUNDED_RUNTIME
            || !fits
            || !self.has_allowed_executor(job)
            || is_held_after_restore
            || job.has_bad_path && has_failed
        {
            self.delete_job(index);
        } else if status.holds.user || status.error.is_some() {
            self.release_job(index, Holds { system: status.error.is_some(), ..Holds::USER });
        }
    }

    /// Checks that an idle site reports no jobs and no allocations.
    fn check_site_idle(&mut self, site: usize) {
        for request in [UserRequest::Nodes, UserRequest::Sites, UserRequest::Server] {
            self.send_user_request(site, OPERATOR, request, |simulator, response| {
                simulator.record_check_result(checks::check_idle_response(simulator, &response));
            });
        }
    }
}
