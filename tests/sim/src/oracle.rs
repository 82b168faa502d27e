//! The oracle: the complete record of what happened, which no site has. The checks use it as their
//! reference.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_api::{Assignment, Launch, ServerToAgentMessage};
use hansa_model::{
    AttemptId, AttemptResult, ClaimId, DurationMs, ExceededLimit, ExitReason, JobId, JobSpec,
    LaunchId, MaintenanceWindow, NodeName, Payload, Program, TimestampMs,
};
use hansa_protocol::{DispatchMessage, PeerMessage};
use hansa_site::SiteOutput;

use crate::consent::ConsentRecord;
use crate::files::UserFiles;
use crate::simulator::parse_or_panic;

pub(crate) const FAILING_TASK_INDEX: u32 = 2;

/// A total order on events, including those within one millisecond.
pub(crate) type SequenceNumber = u64;

#[derive(Default)]
pub(crate) struct Oracle {
    last_sequence: SequenceNumber,
    /// The virtual time since the run began.
    pub time: TimestampMs,
    pub files: UserFiles,
    pub consent: ConsentRecord,
    /// For each job index, the primary nodes of its attempts that failed to launch.
    pub failed_launches: BTreeMap<usize, BTreeSet<NodeName>>,
    /// The sites that started on the current format version.
    pub current_version_sites: BTreeSet<usize>,
    /// Whether any server's wall clock has jumped.
    pub has_clock_jumped: bool,
    /// The submitted jobs. A job's name is its index in `jobs`.
    pub jobs: Vec<JobRecord>,
    pub attempts: BTreeMap<AttemptId, AttemptRecord>,
    claims: BTreeMap<ClaimId, SequenceNumber>,
    pub runs: Vec<RunRecord>,
    pub delivered_attempts: BTreeSet<AttemptId>,
    pub lost_declarations: Vec<LostDeclaration>,
    /// The sites with preemption enabled.
    pub preempting_sites: BTreeSet<usize>,
    /// When each site was last restored.
    pub restored_at: BTreeMap<usize, SequenceNumber>,
    /// Each node's maintenance window, and when its site acknowledged it.
    pub maintenance: BTreeMap<NodeName, (MaintenanceWindow, SequenceNumber)>,
    /// The highest wall-clock reading of each site's servers.
    pub latest_wall_time: BTreeMap<usize, TimestampMs>,
    /// The start of the upcoming maintenance window at the time each launch was sent.
    pub deadlines: BTreeMap<(NodeName, LaunchId), Option<TimestampMs>>,
}

/// A job as its user submitted it, and the operations on it that the origin has acknowledged.
#[derive(Default)]
pub(crate) struct JobRecord {
    pub site: usize,
    pub spec: JobSpec,
    pub runtime: DurationMs,
    pub exit_code: u8,
    /// The job fails to launch on every node. In an array, only the task [`FAILING_TASK_INDEX`]
    /// fails.
    pub has_bad_path: bool,
    /// The job that must succeed first.
    pub after_ok: Option<usize>,
    pub id: Option<JobId>,
    pub submitted_at: Option<SequenceNumber>,
    /// A restore may have lost the job.
    pub may_be_lost: bool,
    /// A delete, hold or rerun was requested, regardless of the response.
    pub modified_by_user: bool,
    pub deleted_at: Option<SequenceNumber>,
    pub altered: Option<(SequenceNumber, Arc<JobSpec>)>,
    /// When the job's status first showed the job as held. `None` once a release is requested.
    pub held_at: Option<SequenceNumber>,
    pub is_released: bool,
}

/// An attempt, tracked from the first message about it that left its origin.
pub(crate) struct AttemptRecord {
    pub first_seen: SequenceNumber,
    /// When the attempt was claimed. Earlier than `first_seen` if a site other than the origin
    /// claimed the attempt.
    claimed_at: SequenceNumber,
    pub executor: Option<usize>,
    pub nodes: BTreeSet<NodeName>,
    /// One of the attempt's nodes may have lost its state for the attempt.
    pub node_failed: bool,
}

/// The processes of one launch.
pub(crate) struct RunRecord {
    pub site: usize,
    pub node: NodeName,
    pub launch: Launch,
    pub payload: Option<Arc<Payload>>,
    /// The run's start time, on the wall clock of `node`.
    pub start_wall_time: TimestampMs,
    /// The run is suspended, with no resume requested yet.
    pub is_suspended: bool,
    /// The expiry time of the last lease sent to the run's supervisor.
    pub lease_expiry: Option<TimestampMs>,
    /// The run's result; `None` while the run is active.
    pub result: Option<AttemptResult>,
}

/// An operator's declaration, true or false, that a node or peer runs nothing.
pub(crate) struct LostDeclaration {
    pub target: LostTarget,
    /// When the response arrived. The declaration covers attempts claimed before then.
    pub until: SequenceNumber,
}

#[derive(Clone)]
pub(crate) enum LostTarget {
    Node(NodeName),
    Peer { origin: usize, executor: usize },
}

impl JobRecord {
    pub fn always_fails_launch(&self, id: &JobId) -> bool {
        self.has_bad_path && id.kind.get_task_index().is_none_or(|task| task == FAILING_TASK_INDEX)
    }

    pub fn build_payload(&self) -> Payload {
        // Some jobs share a payload, because there are few distinct runtimes.
        let arguments = vec!["work".into(), self.runtime.as_secs().to_string()];
        Payload { program: Program::Command(arguments), environment: BTreeMap::new() }
    }
}

impl RunRecord {
    pub fn get_attempt_id(&self) -> &AttemptId {
        &self.launch.assignment.attempt
    }

    pub fn get_spec(&self) -> &JobSpec {
        &self.launch.assignment.spec
    }
}

impl Oracle {
    pub fn next_sequence_number(&mut self) -> SequenceNumber {
        self.last_sequence += 1;
        self.last_sequence
    }

    pub fn get_job_by_name(&self, name: &str) -> &JobRecord {
        &self.jobs[parse_or_panic::<usize>(name)]
    }

    pub fn iter_active_runs(&self) -> impl Iterator<Item = &RunRecord> {
        self.runs.iter().filter(|run| run.result.is_none())
    }

    /// Iterates over the runs on primary nodes, which run the job scripts.
    pub fn iter_primary_runs(&self) -> impl Iterator<Item = &RunRecord> {
        self.runs.iter().filter(|run| run.launch.is_first_node)
    }

    /// Whether the allocation of `attempt` expired on a node other than its first. That happens
    /// before the script's walltime if an outage delayed the script's start.
    pub fn has_secondary_allocation_expired(&self, attempt: &AttemptId) -> bool {
        let expiry = ExitReason::OverLimit(ExceededLimit::Walltime);
        self.runs.iter().any(|run| {
            !run.launch.is_first_node
                && run.get_attempt_id() == attempt
                && run.result.as_ref().is_some_and(|result| result.exit_reason == expiry)
        })
    }

    /// Records the claims, grants, statuses and launches that `site` sends.
    pub fn record_output(&mut self, site: usize, output: &SiteOutput) {
        match output {
            SiteOutput::ToPeer { message: PeerMessage::Dispatch(message), .. } => match message {
                DispatchMessage::Claim { claim, .. } => {
                    let now = self.next_sequence_number();
                    self.claims.entry(*claim).or_insert(now);
                }
                DispatchMessage::Grant { attempt, claim, .. } => {
                    self.get_or_insert_attempt(attempt).claimed_at = self.claims[claim];
                }
                DispatchMessage::Status(status) => {
                    let attempt = self.get_or_insert_attempt(&status.attempt);
                    attempt.executor = Some(site);
                    let slices = status.placement.iter().flat_map(|placed| &placed.placement);
                    attempt.nodes.extend(slices.map(|slice| slice.node.clone()));
                }
                _ => {}
            },
            SiteOutput::ToAgent { node, message: ServerToAgentMessage::Launch { launch, .. } } => {
                let attempt = self.get_or_insert_attempt(&launch.assignment.attempt);
                attempt.executor = Some(site);
                attempt
                    .nodes
                    .extend(launch.assignment.placement.iter().map(|slice| slice.node.clone()));
                let wall = self.latest_wall_time[&site];
                let upcoming = self.maintenance.get(node).map(|(window, _)| window);
                let upcoming =
                    upcoming.filter(|window| window.until.is_none_or(|until| wall < until));
                let deadline = upcoming.map(|window| window.from);
                let earlier = self.deadlines.entry((node.clone(), launch.id)).or_insert(deadline);
                *earlier = earlier.and(deadline);
            }
            _ => {}
        }
    }

    fn get_or_insert_attempt(&mut self, id: &AttemptId) -> &mut AttemptRecord {
        let (first_seen, nodes) = (self.next_sequence_number(), BTreeSet::new());
        let attempt = AttemptRecord {
            first_seen,
            claimed_at: first_seen,
            executor: None,
            nodes,
            node_failed: false,
        };
        self.attempts.entry(id.clone()).or_insert(attempt)
    }

    pub fn record_node_failure(&mut self, node: &NodeName) {
        let affected = self.attempts.values_mut().filter(|attempt| attempt.nodes.contains(node));
        for attempt in affected {
            attempt.node_failed = true;
        }
    }

    /// Whether the attempt uses a lease, and one of its nodes does not currently hold one.
    pub fn has_lease_expired(&self, id: &AttemptId, job: &JobRecord) -> bool {
        let mut runs = self.runs.iter().filter(|run| run.get_attempt_id() == id);
        let has_script = runs.clone().any(|run| run.launch.is_first_node);
        job.spec.rerun_after.is_some()
            && (!has_script || runs.any(|run| run.lease_expiry <= Some(self.time)))
    }

    pub fn record_failed_launch(&mut self, assignment: &Assignment) {
        let nodes = self.failed_launches.entry(parse_or_panic(&assignment.spec.name)).or_default();
        nodes.extend(assignment.placement.first().map(|slice| slice.node.clone()));
    }

    /// Whether a `lost` declaration covers attempt `id`. As documented, a false `lost` declaration
    /// can make two attempts overlap.
    pub fn was_declared_lost(&self, id: &AttemptId, job: &JobRecord) -> bool {
        let attempt = &self.attempts[id];
        self.lost_declarations
            .iter()
            .filter(|declaration| attempt.claimed_at < declaration.until)
            .any(|declaration| match &declaration.target {
                LostTarget::Node(node) => attempt.nodes.contains(node),
                &LostTarget::Peer { origin, executor } => {
                    origin == job.site && attempt.executor.is_none_or(|site| site == executor)
                }
            })
    }

    /// Whether the attempt's origin or executor was restored after it was claimed.
    pub fn has_restore_since_claim(&self, id: &AttemptId, job: &JobRecord) -> bool {
        let attempt = &self.attempts[id];
        let involves =
            |site| site == job.site || attempt.executor.is_none_or(|executor| executor == site);
        self.restored_at
            .iter()
            .any(|(&site, &restored_at)| involves(site) && attempt.claimed_at < restored_at)
    }

    /// Records a restore of `site`. As documented, a restore loses everything acknowledged after
    /// `backup`.
    pub fn record_restore(&mut self, site: usize, nodes: &[NodeName], backup: SequenceNumber) {
        let now = self.next_sequence_number();
        self.restored_at.insert(site, now);
        self.maintenance.retain(|node, (_, sequence)| *sequence < backup || !nodes.contains(node));
        for job in self.jobs.iter_mut().filter(|job| job.site == site) {
            job.may_be_lost |= job.submitted_at.is_none_or(|sequence| sequence > backup);
            job.deleted_at.take_if(|sequence| *sequence > backup);
            job.altered.take_if(|(sequence, _)| *sequence > backup);
            job.held_at = None;
        }
    }
}
