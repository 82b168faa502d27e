//! Builds the record that this site publishes about itself.

use std::collections::BTreeMap;

use hansa_model::policy::QueueKind;
use hansa_model::{Digest, DurationMs, Filesystem, QueueName, SiteName};
use hansa_protocol::{LinkStats, QueueMembership, RecordVersion, SiteLoad, SiteRecord};

use crate::context::{LeaderContext, PeerSession};
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::Origin;

/// Builds this site's record, with the version of the last published one.
pub(crate) fn build_local_site_record(
    context: &LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &Federation,
) -> SiteRecord {
    let policy = context.get_policy().clone();
    let exported_queues =
        policy.queues.keys().filter(|queue| context.is_queue_exported(queue)).cloned();
    let exported_queues: Vec<QueueName> = exported_queues.collect();
    let queues = exported_queues.into_iter().map(|queue| {
        let is_draining = context.get_queue_kind(&queue) == QueueKind::Draining;
        let capacity = (*executor.get_queue_capacity(context, &queue)).clone();
        (queue, QueueMembership { is_draining, capacity })
    });
    let queues = queues.collect();
    let state = &context.state;
    let paired = state.peers.iter().filter(|(_, peer)| peer.endorsed_by.is_none());
    let to_endorsement = |(name, peer): (&SiteName, &crate::state::Peer)| {
        (name.clone(), Digest::from_content(&peer.info.ca_certificate))
    };
    let to_filesystem =
        |(name, path): (&_, &_)| Filesystem { name: Clone::clone(name), path: Clone::clone(path) };
    let sequence = federation.get_site_record(&state.name).map_or(0, |last| last.version.sequence);
    SiteRecord {
        name: state.name.clone(),
        version: RecordVersion {
            epoch: state.epoch,
            leader_generation: state.leader_generation,
            sequence,
        },
        ca_certificate: state.ca_certificate.clone(),
        software: env!("CARGO_PKG_VERSION").into(),
        addresses: federation.addresses().to_vec(),
        queues,
        filesystems: policy.filesystems.iter().map(to_filesystem).collect(),
        endorsed_sites: paired.map(to_endorsement).collect(),
        connections: collect_link_stats(context),
        load: compute_site_load(context, origin),
    }
}

fn collect_link_stats(context: &LeaderContext<'_>) -> BTreeMap<SiteName, LinkStats> {
    let connected = context.peer_sessions.iter().filter(|(_, session)| session.is_connected);
    let create_stats = |session: &PeerSession| LinkStats {
        round_trip: session.round_trip.map(truncate_to_leading_digit),
        inbound_attempts: 0,
    };
    let mut link_stats: BTreeMap<_, _> =
        connected.map(|(site, session)| (site.clone(), create_stats(session))).collect();
    for attempt in context.state.runs.keys() {
        if let Some(stats) = link_stats.get_mut(&attempt.job.site) {
            stats.inbound_attempts += 1;
        }
    }
    link_stats
}

pub(crate) fn compute_site_load(context: &LeaderContext<'_>, origin: &Origin) -> SiteLoad {
    let cpus = context.state.nodes.values().map(|node| u64::from(node.hardware.ncpus));
    let running = context.state.runs.values().filter(|run| run.has_processes());
    SiteLoad {
        node_count: cpus.clone().filter(|&count| count > 0).count() as u32,
        ncpus: cpus.sum(),
        used_cpus: running.map(|run| run.assignment.class.request.count_cpus()).sum(),
        pending_count: origin.class_queues().values().map(|class_queue| class_queue.total).sum(),
    }
}

fn truncate_to_leading_digit(duration: DurationMs) -> DurationMs {
    let unit = 10u64.pow(duration.0.max(1).ilog10());
    DurationMs(duration.0 / unit * unit)
}
