//! The simulation: a virtual clock, fixed-latency connections between sites, and stub agents.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hansa_api::{
    AgentToServerMessage, Launch, LaunchStatus, Response, RpcResult, ServerToAgentMessage,
};
use hansa_model::{
    AttemptControl, AttemptPhase, AttemptResult, DurationMs, ExitReason, JobNumber, LaunchId,
    NodeName, RequestError, SiteName, TimestampMs,
};
use hansa_site::{SiteEvent, SiteOutput};

use crate::site::{ReplaySite, SETUP_REQUEST_ID};
use crate::swf::parse_name;
use crate::{ReplayError, ReplayOptions};

/// How long before the first job the sites are bootstrapped and paired.
const WARM_UP_DURATION: DurationMs = DurationMs::from_secs(86_400);
/// Timeout without a submission or completion, after which jobs that are still pending are treated
/// as never starting.
const IDLE_TIMEOUT: DurationMs = DurationMs::from_secs(366 * 86_400);
const PROGRESS_INTERVAL_JOBS: u64 = 512;

/// The replay result of one job.
#[derive(Clone, Debug)]
pub enum JobResult {
    Rejected(Box<RequestError>),
    NeverStarted,
    Completed { start: TimestampMs, runtime: DurationMs, site: usize },
}

pub struct ReplayGrid<'a> {
    options: &'a ReplayOptions,
    now: TimestampMs,
    sites: Vec<ReplaySite>,
    site_indexes: BTreeMap<SiteName, usize>,
    /// For each site, one result per submitted job.
    results: Vec<Vec<JobResult>>,
    /// The workload index of each pending job, keyed by site and job number.
    pending_jobs: BTreeMap<(usize, JobNumber), usize>,
    /// In-flight messages in arrival order, which is the send order since all connections have the
    /// same latency.
    in_flight: VecDeque<(TimestampMs, usize, SiteEvent)>,
    /// Running scripts, ordered by end time and then by start order.
    running: BTreeMap<(TimestampMs, u64), (usize, NodeName, LaunchId, DurationMs)>,
    started_count: u64,
    finished_count: u64,
    setup_error: Option<ReplayError>,
}

impl<'a> ReplayGrid<'a> {
    pub fn new(options: &'a ReplayOptions) -> Result<Self, ReplayError> {
        let (policy, workloads) = (options.policy.load_source()?, &options.workloads);
        let first_submit_time =
            workloads.iter().map(|workload| workload.jobs[0].submitted).min().unwrap_or_default();
        let now = first_submit_time - WARM_UP_DURATION - options.link_latency.saturating_mul(4);
        let names = assign_site_names(options);
        let bootstrap = |(name, workload): (&SiteName, _)| {
            ReplaySite::from_workload(name.clone(), policy.clone(), workload, now)
        };
        let mut sites: Vec<ReplaySite> = names.iter().zip(workloads).map(bootstrap).collect();
        for (replay_site, name) in sites.iter_mut().zip(&names).filter(|_| !options.isolated) {
            for peer in names.iter().filter(|peer| *peer != name) {
                replay_site.add_peer(now, peer);
            }
        }
        let mut grid = Self {
            options,
            now,
            sites,
            site_indexes: names.into_iter().zip(0..).collect(),
            results: workloads
                .iter()
                .map(|workload| Vec::with_capacity(workload.jobs.len()))
                .collect(),
            pending_jobs: BTreeMap::new(),
            in_flight: VecDeque::new(),
            running: BTreeMap::new(),
            started_count: 0,
            finished_count: 0,
            setup_error: None,
        };
        grid.process_current_events();
        grid.setup_error.take().map_or(Ok(grid), Err)
    }

    /// Runs the simulation. Returns the result of each job of each workload.
    pub fn run_simulation(mut self, mut progress: impl FnMut(u64, u64)) -> Vec<Vec<JobResult>> {
        let total = self.options.workloads.iter().map(|workload| workload.jobs.len() as u64).sum();
        let (mut last_job_event_time, mut next_progress_count) = (self.now, 0);
        while self.finished_count < total {
            let workloads = self.options.workloads.iter().zip(&self.results);
            let submits =
                workloads.filter_map(|(workload, submitted)| workload.jobs.get(submitted.len()));
            let end = self.running.first_key_value().map(|(key, _)| key.0);
            let next_job_event_time =
                submits.map(|next_job_event_time| next_job_event_time.submitted).chain(end).min();
            let wakeups = self.sites.iter().map(|replay_site| replay_site.next_wakeup);
            let next = wakeups
                .chain(next_job_event_time)
                .chain(self.in_flight.front().map(|message| message.0))
                .min();
            self.now = next.unwrap_or(TimestampMs::NEVER).max(self.now);
            match next_job_event_time {
                Some(_) => last_job_event_time = self.now,
                None if self.now > last_job_event_time + IDLE_TIMEOUT => break,
                None => {}
            }
            self.process_current_events();
            if self.finished_count >= next_progress_count {
                progress(self.finished_count, total);
                next_progress_count = self.finished_count + PROGRESS_INTERVAL_JOBS;
            }
        }
        progress(total, total);
        self.results
    }

    /// Processes every event at the current time, then flushes each site that is due.
    fn process_current_events(&mut self) {
        let now = self.now;
        while let Some(end) = self.running.first_entry().filter(|end| end.key().0 <= now) {
            let (site, node, launch, runtime) = end.remove();
            self.send_launch_report(
                site,
                node,
                launch,
                build_ended_phase(runtime),
                AttemptControl::default(),
            );
            self.finished_count += 1;
        }
        while let Some((_, site, event)) = self.in_flight.pop_front_if(|message| message.0 <= now) {
            self.sites[site].handle_event(now, event);
        }
        for (site, workload) in self.options.workloads.iter().enumerate() {
            let results = &mut self.results[site];
            while let Some(job) =
                workload.jobs.get(results.len()).filter(|job| job.submitted <= now)
            {
                self.sites[site].submit_job(results.len(), job);
                results.push(JobResult::NeverStarted);
            }
        }
        for site in 0..self.sites.len() {
            if self.sites[site].next_wakeup <= now {
                for output in self.sites[site].flush_batch(now) {
                    self.handle_output(site, output);
                }
            }
        }
    }

    fn handle_output(&mut self, site: usize, output: SiteOutput) {
        match output {
            SiteOutput::Response { request_id: SETUP_REQUEST_ID, rpc_result: Err(error) } => {
                let site = self.sites[site].get_name().clone();
                self.setup_error = Some(ReplayError::Setup { site, error });
            }
            SiteOutput::Response { request_id: SETUP_REQUEST_ID, .. } => {}
            SiteOutput::Response { request_id, rpc_result } => {
                self.handle_response(site, request_id.0 as usize, rpc_result)
            }
            SiteOutput::ToPeer { site: peer, message } => {
                let event = SiteEvent::Peer { site: self.sites[site].get_name().clone(), message };
                self.in_flight.push_back((
                    self.now + self.options.link_latency,
                    self.site_indexes[&peer],
                    event,
                ));
            }
            SiteOutput::ToAgent { node, message } => self.handle_agent_message(site, node, message),
            _ => {}
        }
    }

    fn handle_response(&mut self, site: usize, job_index: usize, rpc_result: RpcResult) {
        match rpc_result {
            Ok(Response::Submitted { id, .. }) => {
                _ = self.pending_jobs.insert((site, id.number), job_index)
            }
            Ok(_) => {}
            Err(error) => {
                self.results[site][job_index] = JobResult::Rejected(Box::new(error));
                self.finished_count += 1;
            }
        }
    }

    fn handle_agent_message(&mut self, site: usize, node: NodeName, message: ServerToAgentMessage) {
        match message {
            ServerToAgentMessage::Configure { epoch, .. } => {
                let node_entry =
                    self.options.workloads[site].nodes.iter().find(|entry| entry.0 == node);
                let hardware = node_entry.map(|entry| entry.1.clone()).unwrap_or_default();
                let message = AgentToServerMessage::new_idle_registration(epoch, hardware);
                self.sites[site].handle_event(self.now, SiteEvent::Agent { node, message });
            }
            ServerToAgentMessage::Launch { launch, .. } if launch.is_first_node => {
                self.start_job(site, node, &launch)
            }
            // A job's secondary nodes run until they are stopped.
            ServerToAgentMessage::Launch { launch, control, .. } => {
                self.send_launch_report(site, node, launch.id, AttemptPhase::Running, control);
            }
            ServerToAgentMessage::UpdateControl { launch, control } if control.stop => {
                self.send_launch_report(
                    site,
                    node,
                    launch,
                    build_ended_phase(DurationMs::ZERO),
                    control,
                );
            }
            _ => {}
        }
    }

    /// Starts a job. Only its end is reported, since the site needs no report of an instantaneous
    /// start.
    fn start_job(&mut self, site: usize, node: NodeName, launch: &Launch) {
        let (id, request) = (&launch.assignment.attempt.job, &launch.assignment.class.request);
        let Some(&origin) = self.site_indexes.get(&id.site) else { return };
        let Some(job_index) = self.pending_jobs.remove(&(origin, id.number)) else { return };
        let runtime = self.options.workloads[origin].jobs[job_index].runtime.min(request.walltime);
        self.results[origin][job_index] = JobResult::Completed { start: self.now, runtime, site };
        self.started_count += 1;
        self.running
            .insert((self.now + runtime, self.started_count), (site, node, launch.id, runtime));
    }

    fn send_launch_report(
        &mut self,
        site: usize,
        node: NodeName,
        launch: LaunchId,
        phase: AttemptPhase,
        control: AttemptControl,
    ) {
        let status = LaunchStatus { phase, control, control_ack: Default::default() };
        let message = AgentToServerMessage::LaunchStatus { launch, status };
        self.sites[site].handle_event(self.now, SiteEvent::Agent { node, message });
    }
}

fn build_ended_phase(runtime: DurationMs) -> AttemptPhase {
    let mut attempt_result = AttemptResult::from(ExitReason::Exited(0));
    attempt_result.usage.walltime = runtime;
    AttemptPhase::Ended(attempt_result)
}

/// Returns the workloads' names if all are valid and distinct site names, otherwise `site1` and so
/// on.
fn assign_site_names(options: &ReplayOptions) -> Vec<SiteName> {
    let parsed_names: Vec<SiteName> =
        options.workloads.iter().filter_map(|workload| workload.name.parse().ok()).collect();
    let count = options.workloads.len();
    let numbered = || (1..=count).map(|number| parse_name(&format!("site{number}"))).collect();
    if BTreeSet::from_iter(&parsed_names).len() == count { parsed_names } else { numbered() }
}
