//! JSON types for nodes, queues, sites and fairshare.

use std::collections::BTreeMap;

use hansa_api::{self as api, NodeView, PeerState, QueueView, ShareView, SiteView};
use hansa_model::policy::QueueKind;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{NodeScope, Timestamp, to_resource_map, to_seconds, to_text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub name: String,
    pub host: String,
    pub state: NodeState,
    /// The drain reason, or the limits that the node's agent cannot enforce.
    pub comment: Option<String>,
    /// Time of the last contact. Set only while the node is unreachable.
    pub last_heard: Option<Timestamp>,
    pub ncpus: u32,
    pub mem_bytes: u64,
    pub ngpus: u32,
    /// Allocated resources, excluding admin slots.
    pub used_cpus: u64,
    pub used_mem_bytes: u64,
    pub used_gpus: u64,
    pub load: f64,
    pub resources: BTreeMap<String, String>,
    pub maintenance: Option<MaintenanceWindow>,
    pub jobs: Vec<NodeJob>,
    /// The newest format version of jobs that the node can run. Null while it is unreachable.
    pub format_version: Option<u16>,
    /// Absent in the output of release 0.1.0.
    #[serde(default)]
    pub scope: NodeScope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Free,
    Busy,
    Exclusive,
    Drained,
    Maintenance,
    Unreachable,
    SubmitHost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Maintenance)]
pub struct MaintenanceWindow {
    pub from: Timestamp,
    pub until: Option<Timestamp>,
}

/// One job's allocation on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Activity)]
pub struct NodeJob {
    pub job: String,
    pub account: String,
    pub ncpus: u64,
    pub admin_slot: bool,
    /// A suspended job has no CPUs allocated until it resumes.
    pub suspended: bool,
    pub start: Timestamp,
    /// The latest time at which the job ends.
    pub end: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    pub name: String,
    #[schema(value_type = String, example = "global")]
    pub kind: QueueKind,
    pub max_walltime_s: Option<u64>,
    /// Counts of jobs that originate at this site.
    pub jobs: JobCounts,
    /// Number of remote jobs running at this site.
    pub guests: u64,
    /// The peers that share this queue.
    pub members: Vec<QueueMember>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Counts)]
pub struct JobCounts {
    pub queued: u64,
    pub held: u64,
    pub waiting: u64,
    pub running: u64,
    pub exiting: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Member)]
pub struct QueueMember {
    pub site: String,
    /// Number of pending jobs and array tasks.
    pub waiting: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Site {
    pub name: String,
    pub link: PeerConnectionState,
    /// The reason that the site is unreachable, if known.
    pub cause: Option<String>,
    /// The peer through whose endorsement the site is trusted.
    pub vouched_by: Option<String>,
    pub last_heard: Option<Timestamp>,
    pub round_trip_s: Option<f64>,
    /// Age of the site's gossip record, from which the fields up to `waiting` come. Null if no
    /// record has been received.
    pub record_age_s: Option<f64>,
    pub version: String,
    pub addresses: Vec<String>,
    pub queues: Vec<String>,
    /// The values of `image` that jobs in those queues may request.
    pub images: Vec<String>,
    pub nodes: u32,
    pub ncpus: u64,
    pub used_cpus: u64,
    pub waiting: u64,
    /// `borrowed` counts local jobs running at that site; `lent` counts its jobs running locally.
    pub borrowed: u64,
    pub lent: u64,
    /// Offset of the site's clock from the responding site's. Positive if it is ahead.
    pub clock_ahead_s: Option<f64>,
    /// The site's open peer connections, according to its record.
    pub links: Vec<SiteConnection>,
    /// The format version of the connection to the site. Null while it is disconnected.
    pub format_version: Option<u16>,
    /// Those of `queues` that both sites consent to share. Null unless the site is a peer.
    pub shared_queues: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = SiteLink)]
pub struct SiteConnection {
    pub site: String,
    pub round_trip_s: Option<f64>,
    /// Number of jobs from `site` that run at the reporting site.
    pub lent: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Link)]
pub enum PeerConnectionState {
    /// The responding site.
    Here,
    Up,
    Unreachable,
    /// The site is known through gossip, but not trusted.
    HeardOf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Share)]
pub struct FairshareEntry {
    /// A path in the fairshare tree.
    pub name: String,
    /// `share` is the entitlement and `usage` the consumption, as fractions of the total.
    pub share: f64,
    pub usage: f64,
}

impl From<NodeView> for Node {
    fn from(node: NodeView) -> Self {
        let convert_window = |window: hansa_model::MaintenanceWindow| MaintenanceWindow {
            from: window.from.into(),
            until: window.until.map(Timestamp::from),
        };
        let convert_job = |node_job: api::NodeJobView| NodeJob {
            job: to_text(node_job.job),
            account: to_text(node_job.account),
            ncpus: node_job.ncpus,
            admin_slot: node_job.uses_admin_slot,
            suspended: node_job.is_suspended,
            start: node_job.start.into(),
            end: node_job.end.into(),
        };
        Self {
            name: to_text(node.name),
            host: to_text(node.host),
            scope: node.scope.into(),
            state: node.state.into(),
            comment: node.comment,
            last_heard: node.last_contact.map(Timestamp::from),
            ncpus: node.ncpus,
            mem_bytes: node.mem.0,
            ngpus: node.ngpus,
            used_cpus: node.used_cpus,
            used_mem_bytes: node.used_mem.0,
            used_gpus: node.used_gpus,
            load: f64::from(node.load) / 100.0,
            resources: to_resource_map(&node.resources),
            maintenance: node.maintenance.map(convert_window),
            jobs: node.jobs.into_iter().map(convert_job).collect(),
            format_version: node.format_version.map(|version| version.0),
        }
    }
}

impl From<api::NodeState> for NodeState {
    fn from(state: api::NodeState) -> Self {
        match state {
            api::NodeState::Free => Self::Free,
            api::NodeState::Busy => Self::Busy,
            api::NodeState::Exclusive => Self::Exclusive,
            api::NodeState::Drained => Self::Drained,
            api::NodeState::Maintenance => Self::Maintenance,
            api::NodeState::Unreachable => Self::Unreachable,
            api::NodeState::SubmitHost => Self::SubmitHost,
        }
    }
}

impl From<QueueView> for Queue {
    fn from(queue: QueueView) -> Self {
        let convert_member = |(site, waiting)| QueueMember { site: to_text(site), waiting };
        Self {
            name: to_text(queue.name),
            kind: queue.kind,
            max_walltime_s: queue.max_walltime.map(|duration| duration.as_secs()),
            jobs: queue.jobs.into(),
            guests: queue.remote_job_count,
            members: queue.members.into_iter().map(convert_member).collect(),
        }
    }
}

impl From<SiteView> for Site {
    fn from(site: SiteView) -> Self {
        let (link, cause) = match site.state {
            PeerState::Local => (PeerConnectionState::Here, None),
            PeerState::Up => (PeerConnectionState::Up, None),
            PeerState::Unreachable(cause) => (PeerConnectionState::Unreachable, cause),
            PeerState::Untrusted => (PeerConnectionState::HeardOf, None),
        };
        Self {
            name: to_text(site.name),
            link,
            cause,
            vouched_by: site.endorsed_by.map(to_text),
            last_heard: site.last_contact.map(Timestamp::from),
            round_trip_s: site.round_trip.map(to_seconds),
            record_age_s: site.record_age.map(to_seconds),
            version: site.version,
            addresses: site.addresses,
            queues: site.queues.iter().map(to_text).collect(),
            shared_queues: site.shared_queues.map(|queues| queues.iter().map(to_text).collect()),
            images: site.images.iter().map(to_text).collect(),
            nodes: site.node_count,
            ncpus: site.ncpus,
            used_cpus: site.used_cpus,
            waiting: site.pending_count,
            borrowed: site.outbound_attempts,
            lent: site.inbound_attempts,
            clock_ahead_s: site.clock_offset_ms.map(|offset_ms| offset_ms as f64 / 1000.0),
            links: site.connections.into_iter().map(SiteConnection::from).collect(),
            format_version: site.format_version.map(|version| version.0),
        }
    }
}

impl From<ShareView> for FairshareEntry {
    fn from(view: ShareView) -> Self {
        let to_fraction = |thousandths| f64::from(thousandths) / 1000.0;
        Self { name: view.name, share: to_fraction(view.share), usage: to_fraction(view.usage) }
    }
}

impl From<api::StateCounts> for JobCounts {
    fn from(
        api::StateCounts { queued, held, waiting, running, exiting }: api::StateCounts,
    ) -> Self {
        Self { queued, held, waiting, running, exiting }
    }
}

impl From<api::ConnectionView> for SiteConnection {
    fn from(connection: api::ConnectionView) -> Self {
        Self {
            site: to_text(connection.site),
            round_trip_s: connection.round_trip.map(to_seconds),
            lent: connection.inbound_attempts,
        }
    }
}
