//! JSON types for a site's status, pending and planned work, and API tokens.

use hansa_api::{
    self as api, LoadSample, PendingClassView, ReservationView, ServerView, TokenView,
};
use hansa_model::{JobSummary, Placement};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{JobCounts, JobState, Timestamp, TransferProgress, to_seconds, to_text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Status)]
pub struct SiteStatus {
    pub site: String,
    pub version: String,
    pub now: Timestamp,
    /// The caller's user name.
    pub user: String,
    /// `user`, `monitor` or `operator`.
    pub role: String,
    pub default_queue: Option<String>,
    pub jobs: JobCounts,
    /// Conditions that need an operator's attention.
    pub alerts: Vec<String>,
    /// The format version that the site writes. It rises once every replica supports a newer one.
    pub format_version: u16,
}

/// A job's state immediately after a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobChange {
    pub id: String,
    pub name: String,
    pub state: JobState,
    pub exec_site: Option<String>,
    pub exit_status: Option<i32>,
}

/// The eligible pending jobs with the same owner, queue and resource request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Line)]
pub struct PendingClass {
    pub first_job: String,
    pub since: Timestamp,
    /// Number of jobs and array tasks.
    pub count: u64,
    pub owner: String,
    pub queue: String,
    pub select: String,
    pub reason: String,
    pub can_never_run: bool,
    pub estimated_start: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PlannedStart {
    /// The job id. Null for a remote job, whose id is unknown at this site until the job is
    /// claimed.
    pub job: Option<String>,
    pub owner: String,
    pub nodes: Vec<NodeAllocation>,
    pub start: Timestamp,
    pub end: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = NodeShare)]
pub struct NodeAllocation {
    pub node: String,
    pub ncpus: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Reservation {
    pub number: u64,
    /// The queue name for submitting jobs to the reservation.
    pub queue: String,
    pub name: Option<String>,
    pub owner: String,
    pub users: Vec<String>,
    pub select: String,
    pub nodes: Vec<NodeAllocation>,
    /// Reserved nodes that are unreachable, drained, removed, or in maintenance during the
    /// reservation.
    pub unavailable_nodes: Vec<String>,
    pub start: Timestamp,
    pub end: Timestamp,
}

/// A load sample, valid until the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Load)]
pub struct LoadPoint {
    pub at: Timestamp,
    pub ncpus: u64,
    pub used_cpus: u64,
    pub waiting: u64,
}

/// A job whose stage-in is in progress or whose stage-out is incomplete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = FileCopy)]
pub struct ActiveTransfer {
    pub job: String,
    pub site: String,
    pub progress: Option<TransferProgress>,
    pub stalled_for_s: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Token)]
pub struct ApiToken {
    pub id: u64,
    pub user: String,
    pub label: String,
    pub expires: Timestamp,
    /// Whether this is an unused sign-in link.
    pub one_time: bool,
    /// The node through which the token was issued. The token has at most that node's rights.
    pub node: Option<String>,
}

impl From<ServerView> for SiteStatus {
    fn from(server: ServerView) -> Self {
        Self {
            site: to_text(server.site),
            version: server.version,
            now: server.now.into(),
            user: to_text(server.caller),
            role: to_text(server.role),
            default_queue: server.default_queue.map(to_text),
            jobs: server.jobs.into(),
            alerts: server.alerts,
            format_version: server.format_version.0,
        }
    }
}

impl From<JobSummary> for JobChange {
    fn from(row: JobSummary) -> Self {
        let (exec_site, exit_status) = (row.exec_site.map(to_text), row.exit_status);
        Self {
            id: to_text(row.id),
            name: to_text(row.name),
            state: row.state.into(),
            exec_site,
            exit_status,
        }
    }
}

impl From<PendingClassView> for PendingClass {
    fn from(class: PendingClassView) -> Self {
        Self {
            first_job: to_text(class.first_job),
            since: class.queued_at.into(),
            count: class.count,
            owner: to_text(&class.class.owner),
            queue: to_text(&class.class.queue),
            select: class.class.request.format_select(),
            reason: class.reason,
            can_never_run: class.can_never_run,
            estimated_start: class.estimated_start.map(Timestamp::from),
        }
    }
}

fn build_node_allocations(
    request: &hansa_model::ResourceRequest,
    placement: &Placement,
) -> Vec<NodeAllocation> {
    let placed_chunks = request.iter_placed_chunks(placement);
    placed_chunks
        .map(|(node, chunk, count)| NodeAllocation {
            node: to_text(node),
            ncpus: u64::from(chunk.ncpus) * count,
        })
        .collect()
}

impl From<api::PlannedStart> for PlannedStart {
    fn from(planned: api::PlannedStart) -> Self {
        Self {
            job: planned.job.map(to_text),
            owner: to_text(&planned.class.owner),
            nodes: build_node_allocations(&planned.class.request, &planned.placement),
            start: planned.start.into(),
            end: planned.end.into(),
        }
    }
}

impl From<ReservationView> for Reservation {
    fn from(reservation: ReservationView) -> Self {
        Self {
            number: reservation.number.into(),
            queue: to_text(hansa_model::QueueName::from_reservation_number(reservation.number)),
            name: reservation.name.map(to_text),
            owner: to_text(reservation.owner),
            users: reservation.users.iter().map(to_text).collect(),
            select: reservation.request.format_select(),
            nodes: build_node_allocations(&reservation.request, &reservation.placement),
            unavailable_nodes: reservation.unavailable_nodes.iter().map(to_text).collect(),
            start: reservation.start.into(),
            end: (reservation.start + reservation.request.walltime).into(),
        }
    }
}

impl From<LoadSample> for LoadPoint {
    fn from(LoadSample { timestamp, ncpus, used_cpus, pending_count }: LoadSample) -> Self {
        Self { at: timestamp.into(), ncpus, used_cpus, waiting: pending_count }
    }
}

impl From<api::TransferView> for ActiveTransfer {
    fn from(transfer: api::TransferView) -> Self {
        let (progress, stalled_for_s) =
            (transfer.progress.map(TransferProgress::from), to_seconds(transfer.stalled_for));
        Self { job: to_text(transfer.job), site: to_text(transfer.site), progress, stalled_for_s }
    }
}

impl From<TokenView> for ApiToken {
    fn from(TokenView { id, holder, label, expires_at, is_one_time, node }: TokenView) -> Self {
        Self {
            id: id.into(),
            user: to_text(holder.name),
            label: to_text(label),
            expires: expires_at.into(),
            one_time: is_one_time,
            node: node.map(to_text),
        }
    }
}
