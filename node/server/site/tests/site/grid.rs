//! The test harness: sites with one node each, connected with a fixed latency. Jobs start, and finish
//! only when a test ends them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use hansa_api::{
    AccountLeaseId, AgentToServerMessage, JoinRole, LaunchStatus, OperatorRequest, PeerInfo,
    Response, RpcResult, ServerToAgentMessage, Submission, UserRequest,
};
use hansa_model::policy::PolicySource;
use hansa_model::{
    AttemptPhase, ByteSize, Caller, ClockReading, Digest, DurationMs, Epoch, Hardware, JobId,
    JobNumber, JobSpec, JobStatus, LaunchId, NodeName, Payload, Program, Recurrence, RequestError,
    SiteName, TimestampMs, Version, codec,
};
use hansa_protocol::PeerMessage;
use hansa_site::{
    BootstrapConfig, FinalStatus, JobScan, JoiningMember, RecurrenceError, RequestId,
    RetryIntervals, Route, RouteRequest, Site, SiteEnvironment, SiteEvent, SiteOutput, StatusQuery,
    StoreWrite,
};

pub const POLICY: &str = r#"
default_queue = "grid"
queues.grid.kind = "global"
filesystems.home = "/home"
[[users.map]]
from = ["*@*"]
to = "guest"
"#;
const LINK_LATENCY: DurationMs = DurationMs(25);

#[derive(Default)]
struct InMemoryEnvironment {
    ca_certificate: Vec<u8>,
    payloads: BTreeMap<Digest, Arc<Payload>>,
    history: BTreeMap<JobNumber, JobStatus>,
    task_history: BTreeMap<(JobNumber, u32), JobStatus>,
}

impl SiteEnvironment for InMemoryEnvironment {
    fn get_payload(&self, digest: &Digest) -> Option<Arc<Payload>> {
        self.payloads.get(digest).cloned()
    }

    fn get_finished_job(&self, number: JobNumber, task: Option<u32>) -> Option<JobStatus> {
        task.map_or(self.history.get(&number), |index| self.task_history.get(&(number, index)))
            .cloned()
    }

    fn scan_finished_jobs(&self, scan: JobScan) -> Vec<JobStatus> {
        scan.take_items(
            self.history.range(scan.get_number_range()).map(|(_, status)| status.clone()),
        )
    }

    fn get_final_statuses(&self, _: &StatusQuery) -> Vec<FinalStatus> {
        Vec::new()
    }

    fn sign_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        compute_signature(&self.ca_certificate, bytes)
    }

    fn verify_signature(&self, ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool {
        compute_signature(ca_certificate, bytes) == signature
    }

    fn get_next_occurrence(
        &self,
        _: &Recurrence,
        _: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError> {
        Err(RecurrenceError::Unsupported)
    }
}

pub fn compute_signature(ca_certificate: &[u8], bytes: &[u8]) -> Vec<u8> {
    Digest::from_content(&[ca_certificate, bytes].concat()).0.into()
}

pub struct TestGrid {
    sites: Vec<(Site, InMemoryEnvironment)>,
    now: TimestampMs,
    pub in_flight: VecDeque<(TimestampMs, usize, usize, PeerMessage)>,
    responses: BTreeMap<RequestId, RpcResult>,
    request_count: u64,
    last_route: Option<Result<Route, RequestError>>,
    /// Every inter-site message since the last clear, as (sender, receiver, message).
    pub sent: Vec<(usize, usize, PeerMessage)>,
    /// The site index and job id of each launch.
    pub launched: Vec<(usize, JobId)>,
    /// The node and id of each launch.
    pub launch_ids: Vec<(NodeName, LaunchId)>,
    /// The node and lease of each request to clean a pool account.
    pub cleanup_requests: Vec<(NodeName, AccountLeaseId)>,
    /// The accounts that fail every account check.
    pub locked_accounts: Vec<hansa_model::UserName>,
    /// The account of each account check.
    pub account_checks: Vec<hansa_model::UserName>,
    /// The index of a site whose agents do not respond to account checks.
    pub unresponsive_site: Option<usize>,
}

pub fn create_site_name(site: usize) -> SiteName {
    format!("s{site}").parse().unwrap()
}

pub fn create_caller(name: &str) -> Caller {
    Caller::new(name.parse().unwrap(), Vec::new())
}

pub fn create_job_spec(ncpus: u32) -> JobSpec {
    let mut spec = JobSpec::default();
    spec.request.chunks[0].ncpus = ncpus;
    spec.files.submit_dir = "/home/ann".into();
    spec
}

pub fn create_payload() -> Arc<Payload> {
    Arc::new(Payload { program: Program::Shell, environment: BTreeMap::new() })
}

fn create_node_name() -> NodeName {
    "n1".parse().unwrap()
}

impl TestGrid {
    /// Creates unpaired sites, one for each CPU count in `cpus`.
    pub fn new(cpus: &[u32]) -> Self {
        let (in_flight, responses) = (VecDeque::new(), BTreeMap::new());
        let now = TimestampMs::from_secs(1_800_000_000);
        let (sites, sent, launched) = (Vec::new(), Vec::new(), Vec::new());
        let mut grid = Self {
            sites,
            now,
            in_flight,
            responses,
            request_count: 0,
            sent,
            launched,
            launch_ids: Vec::new(),
            cleanup_requests: Vec::new(),
            locked_accounts: Vec::new(),
            account_checks: Vec::new(),
            unresponsive_site: None,
            last_route: None,
        };
        for &ncpus in cpus {
            grid.bootstrap_site(ncpus);
        }
        grid
    }

    /// Creates a full mesh of paired sites.
    pub fn create_mesh(cpus: &[u32]) -> Self {
        let mut grid = Self::new(cpus);
        for first in 0..cpus.len() {
            for second in 0..first {
                grid.pair_sites(first, second);
            }
        }
        grid.advance_time(DurationMs::from_secs(1));
        grid
    }

    fn bootstrap_site(&mut self, ncpus: u32) {
        let site_index = self.sites.len();
        let (name, ca_certificate) =
            (create_site_name(site_index), codec::encode(&create_site_name(site_index)));
        let environment = InMemoryEnvironment {
            ca_certificate: ca_certificate.clone(),
            ..InMemoryEnvironment::default()
        };
        let (epoch, policy) = (Epoch(1), PolicySource::from(POLICY));
        let mut site = Site::from_bootstrap_config(BootstrapConfig {
            name,
            epoch,
            ca_certificate,
            policy,
            now: self.now,
        });
        site.become_leader(
            self.read_clock(),
            RetryIntervals::default(),
            site_index as u64,
            &environment,
        );
        self.sites.push((site, environment));

        self.join_node(site_index, create_node_name(), ncpus);
    }

    pub fn join_node(&mut self, site_index: usize, node: NodeName, ncpus: u32) {
        let secret_digest = Digest::from_value(&node);
        let valid_for = DurationMs::from_secs(60);
        self.send_operator_request(
            site_index,
            OperatorRequest::AddJoinToken { role: JoinRole::Nodes, secret_digest, valid_for },
        )
        .unwrap();
        let member = JoiningMember::Node { name: node.clone(), key: secret_digest };
        self.send_request(site_index, |request_id| SiteEvent::RedeemToken {
            request_id,
            secret: secret_digest,
            member,
            remote_address: None,
        })
        .unwrap();
        self.register_agent(site_index, node, ncpus, Version::FIRST);
    }

    pub fn connect_agent(&mut self, site_index: usize, ncpus: u32, version: Version) {
        self.register_agent(site_index, create_node_name(), ncpus, version);
    }

    pub fn register_agent(
        &mut self,
        site_index: usize,
        node: NodeName,
        ncpus: u32,
        version: Version,
    ) {
        self.send_event(site_index, SiteEvent::AgentUp(node.clone(), version));
        let hardware = Hardware { ncpus, mem: ByteSize(1 << 40), ..Hardware::default() };
        let message = AgentToServerMessage::Register {
            epoch: self.sites[site_index].0.get_epoch(),
            hardware,
            launches: Vec::new(),
            page: Default::default(),
            has_more: false,
        };
        self.send_event(site_index, SiteEvent::Agent { node, message });
    }

    pub fn pair_sites(&mut self, first: usize, second: usize) {
        for (site_index, peer) in [(first, second), (second, first)] {
            let (name, ca_certificate) =
                (create_site_name(peer), codec::encode(&create_site_name(peer)));
            let peer = PeerInfo { name, ca_certificate, addresses: Vec::new() };
            self.send_operator_request(
                site_index,
                OperatorRequest::AddPeer { peer, trust_endorsed: false, queues: None },
            )
            .unwrap();
        }
        self.send_event(first, SiteEvent::PeerUp(create_site_name(second), Version::FIRST));
        self.send_event(second, SiteEvent::PeerUp(create_site_name(first), Version::FIRST));
    }

    /// Raises every site and its node to the current format version. `cpus` is as for `new`.
    pub fn upgrade_sites(&mut self, cpus: &[u32]) {
        for (site_index, &ncpus) in cpus.iter().enumerate() {
            self.send_event(site_index, SiteEvent::ReplicaVersion(Version::CURRENT));
            self.connect_agent(site_index, ncpus, Version::CURRENT);
        }
    }

    /// Connects two sites with the current format version, and waits until their feeds are stable.
    pub fn connect_sites(&mut self, first: usize, second: usize) {
        self.send_event(first, SiteEvent::PeerUp(create_site_name(second), Version::CURRENT));
        self.send_event(second, SiteEvent::PeerUp(create_site_name(first), Version::CURRENT));
        self.advance_time(DurationMs::from_secs(1));
    }

    /// Creates two paired sites with the current format version.
    pub fn create_upgraded_pair(cpus: [u32; 2]) -> Self {
        let mut grid = Self::create_mesh(&cpus);
        grid.upgrade_sites(&cpus);
        grid.connect_sites(0, 1);
        grid
    }

    /// Applies `POLICY` preceded by `additions`.
    pub fn apply_policy_additions(&mut self, site_index: usize, additions: &str) -> RpcResult {
        let source = format!("{additions}\n{POLICY}").as_str().into();
        self.send_operator_request(
            site_index,
            OperatorRequest::ApplyPolicy { source, dry_run: false },
        )
    }

    pub fn take_snapshot(&self, site_index: usize) -> Vec<u8> {
        self.sites[site_index].0.take_snapshot().to_bytes()
    }

    /// Replaces the site with a new leader that has only `snapshot`, and no connection. A
    /// `restored_epoch` makes the snapshot a backup.
    pub fn load_snapshot(
        &mut self,
        site_index: usize,
        snapshot: &[u8],
        restored_epoch: Option<Epoch>,
    ) {
        let clock = self.read_clock();
        let (site, environment) = &mut self.sites[site_index];
        *site = Site::from_snapshot(snapshot).unwrap();
        if let Some(epoch) = restored_epoch {
            site.begin_epoch(epoch, clock.wall);
        }
        site.become_leader(clock, RetryIntervals::default(), self.request_count, environment);
        self.flush_site(site_index);
    }

    fn read_clock(&self) -> ClockReading {
        ClockReading { wall: self.now, monotonic: self.now }
    }

    pub fn send_event(&mut self, site_index: usize, event: SiteEvent) {
        self.send_batch(site_index, [event]);
    }

    /// Sends `events` as one batch: the site schedules and advertises only after the last.
    pub fn send_batch(&mut self, site_index: usize, events: impl IntoIterator<Item = SiteEvent>) {
        let clock = self.read_clock();
        let (site, environment) = &mut self.sites[site_index];
        for event in events {
            site.handle_event(clock, event, environment);
        }
        self.flush_site(site_index);
    }

    fn flush_site(&mut self, site_index: usize) {
        let clock = self.read_clock();
        let (site, environment) = &mut self.sites[site_index];
        site.flush_batch(clock, environment);
        let effects = site.take_effects().unwrap();
        for write in effects.writes {
            match write {
                StoreWrite::InsertPayload(digest, payload) => {
                    _ = environment.payloads.insert(digest, payload)
                }
                StoreWrite::FinishedJob(status)
                    if let Some(index) = status.id.kind.get_task_index() =>
                {
                    _ = environment.task_history.insert((status.id.number, index), *status)
                }
                StoreWrite::FinishedJob(status) => {
                    _ = environment.history.insert(status.id.number, *status)
                }
                _ => {}
            }
        }
        for output in effects.outputs {
            match output {
                SiteOutput::Response { request_id, rpc_result } => {
                    _ = self.responses.insert(request_id, rpc_result)
                }
                SiteOutput::Route { route, .. } => self.last_route = Some(route),
                SiteOutput::ToPeer { site, message } => {
                    let to = site.as_str()[1..].parse().unwrap();
                    self.sent.push((site_index, to, message.clone()));
                    self.in_flight.push_back((self.now + LINK_LATENCY, site_index, to, message));
                }
                SiteOutput::ToAgent {
                    node,
                    message: ServerToAgentMessage::Launch { launch, control, .. },
                } => {
                    self.launched.push((site_index, launch.assignment.attempt.job.clone()));
                    self.launch_ids.push((node.clone(), launch.id));
                    let status = LaunchStatus {
                        phase: AttemptPhase::Running,
                        control,
                        control_ack: Default::default(),
                    };
                    let message = AgentToServerMessage::LaunchStatus { launch: launch.id, status };
                    self.send_event(site_index, SiteEvent::Agent { node, message });
                }
                SiteOutput::ToAgent {
                    node,
                    message: ServerToAgentMessage::CleanAccount(lease),
                } => self.cleanup_requests.push((node, lease)),
                SiteOutput::ToAgent {
                    node,
                    message: ServerToAgentMessage::CheckAccount(account),
                } if self.unresponsive_site != Some(site_index) => {
                    self.account_checks.push(account.clone());
                    let is_disabled = self.locked_accounts.contains(&account);
                    let error = is_disabled.then(|| "locked".into());
                    let message = AgentToServerMessage::Account { account, error, is_disabled };
                    self.send_event(site_index, SiteEvent::Agent { node, message });
                }
                _ => {}
            }
        }
    }

    /// Advances virtual time by `duration`, in steps of 5 ms.
    pub fn advance_time(&mut self, duration: DurationMs) {
        let end = self.now + duration;
        while self.now < end {
            self.now = self.now + DurationMs(5);
            let (clock, mut notified_sites) = (self.read_clock(), BTreeSet::new());
            while let Some((_, from, to, message)) =
                self.in_flight.pop_front_if(|pending| pending.0 <= clock.wall)
            {
                let (site, environment) = &mut self.sites[to];
                site.handle_event(
                    clock,
                    SiteEvent::Peer { site: create_site_name(from), message },
                    environment,
                );
                notified_sites.insert(to);
            }
            for site_index in 0..self.sites.len() {
                if notified_sites.contains(&site_index)
                    || self.sites[site_index]
                        .0
                        .get_next_wakeup()
                        .is_some_and(|wakeup| wakeup <= self.now)
                {
                    self.flush_site(site_index);
                }
            }
        }
    }

    pub fn send_request(
        &mut self,
        site_index: usize,
        event: impl FnOnce(RequestId) -> SiteEvent,
    ) -> RpcResult {
        self.request_count += 1;
        let request_id = RequestId(self.request_count);
        self.send_event(site_index, event(request_id));
        if !self.responses.contains_key(&request_id) {
            self.advance_time(LINK_LATENCY.saturating_mul(2));
        }
        self.responses.remove(&request_id).expect("a response arrives within one round trip")
    }

    pub fn resolve_route(
        &mut self,
        site_index: usize,
        request: RouteRequest,
    ) -> Result<Route, RequestError> {
        self.send_event(site_index, SiteEvent::Route { request_id: RequestId(0), request });
        self.last_route.take().unwrap()
    }

    pub fn send_user_request(
        &mut self,
        site_index: usize,
        caller: &str,
        request: UserRequest,
    ) -> RpcResult {
        self.send_request(site_index, |request_id| SiteEvent::User {
            request_id,
            caller: create_caller(caller),
            user_request: request,
        })
    }

    pub fn send_operator_request(
        &mut self,
        site_index: usize,
        request: OperatorRequest,
    ) -> RpcResult {
        self.send_request(site_index, |request_id| SiteEvent::Operator {
            request_id,
            caller: create_caller("root"),
            operator_request: request,
        })
    }

    /// Delivers `message` to site `to` as if site `from` had sent it.
    pub fn inject_peer_message(&mut self, from: usize, to: usize, message: impl Into<PeerMessage>) {
        self.send_event(
            to,
            SiteEvent::Peer { site: create_site_name(from), message: message.into() },
        );
    }

    pub fn submit_job(&mut self, site_index: usize, spec: JobSpec) -> JobId {
        self.submit_job_as(site_index, "ann", spec).unwrap()
    }

    pub fn submit_job_as(
        &mut self,
        site_index: usize,
        owner: &str,
        spec: JobSpec,
    ) -> Result<JobId, RequestError> {
        let submission = Submission {
            idempotency_key: self.request_count.into(),
            spec,
            payload: create_payload(),
            is_held: false,
        };
        match self.send_user_request(
            site_index,
            owner,
            UserRequest::Submit(Box::new(submission)),
        )? {
            Response::Submitted { id, .. } => Ok(id),
            other => panic!("unexpected response to Submit: {other:?}"),
        }
    }

    pub fn get_status(&mut self, site_index: usize, id: &JobId) -> JobStatus {
        match self.send_user_request(
            site_index,
            "ann",
            UserRequest::Status(vec![id.clone().into()]),
        ) {
            Ok(Response::Statuses(mut statuses)) => statuses.remove(0).unwrap(),
            other => panic!("unexpected response to Status: {other:?}"),
        }
    }

    pub fn list_sites(&mut self, site_index: usize) -> Vec<hansa_api::SiteView> {
        match self.send_user_request(site_index, "ann", UserRequest::Sites) {
            Ok(Response::Sites(sites)) => sites,
            other => panic!("unexpected response to Sites: {other:?}"),
        }
    }

    /// Returns the bytes that the site has sent to its peers since `sent` was cleared.
    pub fn count_bytes_sent(&self, site_index: usize) -> usize {
        self.sent
            .iter()
            .filter(|entry| entry.0 == site_index)
            .map(|entry| codec::encode(&entry.2).len())
            .sum()
    }
}
