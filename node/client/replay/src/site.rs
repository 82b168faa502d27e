//! One replayed site: the production state machine, without storage or signature checks.

use std::sync::Arc;

use hansa_api::{JoinRole, OperatorRequest, PeerInfo, Submission, UserRequest};
use hansa_model::policy::PolicySource;
use hansa_model::{
    Caller, ClockReading, Digest, DurationMs, Epoch, JobNumber, JobStatus, Payload, Program,
    Recurrence, SiteName, TimestampMs, Version,
};
use hansa_site::{
    BootstrapConfig, FinalStatus, JobScan, JoiningMember, RecurrenceError, RequestId,
    RetryIntervals, Site, SiteEnvironment, SiteEvent, SiteOutput, StatusQuery,
};

use crate::Workload;
use crate::swf::parse_name;
use crate::workload::WorkloadJob;

const UNBOUNDED_INTERVAL: DurationMs = DurationMs::from_secs(50 * 365 * 86_400);
/// Retry intervals of a replayed site. No message is lost, so nothing is resent. Load and usage are
/// only hints, and are published infrequently.
const RETRY_INTERVALS: RetryIntervals = RetryIntervals {
    resend: UNBOUNDED_INTERVAL,
    keepalive: UNBOUNDED_INTERVAL,
    claim_timeout: UNBOUNDED_INTERVAL,
    publish: DurationMs::from_secs(3600),
    gossip: UNBOUNDED_INTERVAL,
    max_pending_stage_outs: u64::MAX,
    report_page_size: usize::MAX,
};
/// The id of setup requests. The id of a submission is the job's index in its workload.
pub const SETUP_REQUEST_ID: RequestId = RequestId(u64::MAX);

/// A stub environment that returns the same script for every job.
struct StubEnvironment(Arc<Payload>);

impl SiteEnvironment for StubEnvironment {
    fn get_payload(&self, _: &Digest) -> Option<Arc<Payload>> {
        Some(self.0.clone())
    }

    fn get_finished_job(&self, _: JobNumber, _: Option<u32>) -> Option<JobStatus> {
        None
    }

    fn scan_finished_jobs(&self, _: JobScan) -> Vec<JobStatus> {
        Vec::new()
    }

    fn get_final_statuses(&self, _: &StatusQuery) -> Vec<FinalStatus> {
        Vec::new()
    }

    fn sign_bytes(&self, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }

    fn verify_signature(&self, _: &[u8], _: &[u8], _: &[u8]) -> bool {
        true
    }

    fn get_next_occurrence(
        &self,
        _: &Recurrence,
        _: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError> {
        Err(RecurrenceError::Unsupported)
    }
}

pub struct ReplaySite {
    site: Site,
    environment: StubEnvironment,
    /// When the site must next be flushed; the current time if it has received an event.
    pub next_wakeup: TimestampMs,
}

fn to_clock_reading(now: TimestampMs) -> ClockReading {
    ClockReading { wall: now, monotonic: now }
}

fn build_peer_info(name: &SiteName) -> PeerInfo {
    PeerInfo { name: name.clone(), ca_certificate: name.as_str().into(), addresses: Vec::new() }
}

impl ReplaySite {
    pub fn from_workload(
        name: SiteName,
        policy: PolicySource,
        workload: &Workload,
        now: TimestampMs,
    ) -> Self {
        let ca_certificate = build_peer_info(&name).ca_certificate;
        let mut site = Site::from_bootstrap_config(BootstrapConfig {
            name,
            epoch: Epoch(1),
            ca_certificate,
            policy,
            now,
        });
        let program = Program::Script { text: b"true".to_vec().into(), arguments: Vec::new() };
        let environment =
            StubEnvironment(Arc::new(Payload { program, environment: Default::default() }));
        site.become_leader(to_clock_reading(now), RETRY_INTERVALS, 1, &environment);
        let mut replay_site = Self { site, environment, next_wakeup: now };
        let secret_digest = Digest::from_value("nodes");
        replay_site.send_operator_request(
            now,
            OperatorRequest::AddJoinToken {
                role: JoinRole::Nodes,
                secret_digest,
                valid_for: UNBOUNDED_INTERVAL,
            },
        );
        for (node, _) in &workload.nodes {
            let joining_member =
                JoiningMember::Node { name: node.clone(), key: Digest::from_value(node) };
            replay_site.handle_event(
                now,
                SiteEvent::RedeemToken {
                    request_id: SETUP_REQUEST_ID,
                    secret: secret_digest,
                    member: joining_member,
                    remote_address: None,
                },
            );
            replay_site.handle_event(now, SiteEvent::AgentUp(node.clone(), Version::FIRST));
        }
        replay_site
    }

    pub fn get_name(&self) -> &SiteName {
        self.site.get_name()
    }

    pub fn add_peer(&mut self, now: TimestampMs, peer: &SiteName) {
        self.send_operator_request(
            now,
            OperatorRequest::AddPeer {
                peer: build_peer_info(peer),
                trust_endorsed: false,
                queues: None,
            },
        );
        self.handle_event(now, SiteEvent::PeerUp(peer.clone(), Version::FIRST));
    }

    fn send_operator_request(&mut self, now: TimestampMs, request: OperatorRequest) {
        let caller = Caller::new(parse_name("root"), Vec::new());
        self.handle_event(
            now,
            SiteEvent::Operator { request_id: SETUP_REQUEST_ID, caller, operator_request: request },
        );
    }

    /// Submits `job`. If the policy lacks its queue, the default queue is used.
    pub fn submit_job(&mut self, index: usize, job: &WorkloadJob) {
        let (caller, mut spec) = (*job.submission).clone();
        spec.queue.take_if(|queue| !self.site.get_policy().queues.contains_key(queue));
        (spec.files.sandbox, spec.files.submit_dir) = (true, "/".into());
        let payload = self.environment.0.clone();
        let submission =
            Submission { idempotency_key: index as u128, spec, payload, is_held: false };
        let request = UserRequest::Submit(Box::new(submission));
        self.handle_event(
            job.submitted,
            SiteEvent::User { request_id: RequestId(index as u64), caller, user_request: request },
        );
    }

    pub fn handle_event(&mut self, now: TimestampMs, event: SiteEvent) {
        self.site.handle_event(to_clock_reading(now), event, &self.environment);
        self.next_wakeup = now;
    }

    pub fn flush_batch(&mut self, now: TimestampMs) -> Vec<SiteOutput> {
        self.site.flush_batch(to_clock_reading(now), &self.environment);
        self.next_wakeup = self.site.get_next_wakeup().unwrap_or(TimestampMs::NEVER);
        self.site.take_effects().expect("a leader's own records apply").outputs
    }
}
