//! `/metrics`. Values are queried from the site at each scrape.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use hansa_api::{PeerState, ReplicaView};
use hansa_client::{Client, ClientError};
use hansa_reports::Diagnostic;
use hansa_views::Node;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::Serialize;

use crate::error::ApiError;
use crate::session::HttpSession;

/// A set of gauges keyed by labels. Every label value is a validated name or a constant, so none
/// needs escaping.
type GaugeFamily = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;

/// Get the site's metrics for Prometheus
#[utoipa::path(get, operation_id = "metrics", path = "/metrics", tag = "site",
    responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
pub(crate) async fn get_metrics(session: HttpSession) -> Result<impl IntoResponse, ApiError> {
    let text = session.run_with_client(|client| {
        let (mut registry, mut text) = (Registry::with_prefix("hansa"), String::new());
        // Collect diagnostics first, because that waits for an election to finish.
        let (diagnostics, replicas) =
            (hansa_reports::collect_diagnostics(client)?, client.list_replicas()?);
        collect_health_metrics(&diagnostics, &replicas, &mut registry);
        if hansa_reports::has_leader(&replicas) {
            for collect in [collect_job_metrics, collect_node_metrics, collect_federation_metrics] {
                collect(client, &mut registry)?;
            }
        }
        encode(&mut text, &registry).map(|()| text).map_err(ApiError::new_internal_error)
    });
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(CONTENT_TYPE, content_type)], text.await?))
}

/// Registers a gauge, and returns a closure that adds to it for given label values.
fn register_gauge<const N: usize>(
    registry: &mut Registry,
    name: &str,
    labels: [&'static str; N],
    help: &str,
) -> impl Fn([&dyn ToString; N], f64) + use<N> {
    let family = GaugeFamily::default();
    registry.register(name, help, family.clone());
    move |values, amount| {
        let labels = labels.into_iter().zip(values.map(ToString::to_string)).collect();
        family.get_or_create(&labels).inc_by(amount);
    }
}

fn get_variant_name(variant: impl Serialize) -> String {
    serde_json::to_value(variant).unwrap_or_default().as_str().unwrap_or_default().into()
}

fn collect_job_metrics(client: &mut Client, registry: &mut Registry) -> Result<(), ClientError> {
    let jobs = register_gauge(
        registry,
        "jobs",
        ["queue", "state"],
        "Jobs that originate at this site, at any execution site",
    );
    let remote_jobs =
        register_gauge(registry, "guest_jobs", ["queue"], "Remote jobs running at this site");
    for queue in client.list_queues()? {
        let hansa_api::StateCounts { queued, held, waiting, running, exiting } = queue.jobs;
        let states = ["queued", "held", "waiting", "running", "exiting"];
        for (state, count) in states.into_iter().zip([queued, held, waiting, running, exiting]) {
            jobs([&queue.name, &state], count as f64);
        }
        remote_jobs([&queue.name], queue.remote_job_count as f64);
    }
    let longest_wait = register_gauge(
        registry,
        "longest_wait_seconds",
        [],
        "Age of the oldest eligible pending job",
    );
    let (now, oldest) = (
        client.get_server_info()?.now,
        client.list_pending_classes()?.first().map(|class| class.queued_at),
    );
    longest_wait([], oldest.map_or(0.0, |since| now.duration_since(since).as_secs() as f64));
    Ok(())
}

fn collect_node_metrics(client: &mut Client, registry: &mut Registry) -> Result<(), ClientError> {
    let nodes = register_gauge(registry, "nodes", ["state"], "Nodes");
    let cpus = register_gauge(registry, "cpus", ["use"], "CPUs of all nodes");
    let gpus = register_gauge(registry, "gpus", ["use"], "GPUs of all nodes");
    let memory = register_gauge(registry, "memory_bytes", ["use"], "Memory of all nodes");
    for node in client.list_nodes()?.into_iter().map(Node::from) {
        nodes([&get_variant_name(node.state)], 1.0);
        let amounts = [
            (&cpus, node.ncpus.into(), node.used_cpus),
            (&gpus, node.ngpus.into(), node.used_gpus),
            (&memory, node.mem_bytes, node.used_mem_bytes),
        ];
        for (add, capacity, allocated) in amounts {
            add([&"capacity"], capacity as f64);
            add([&"allocated"], allocated as f64);
        }
    }
    Ok(())
}

fn collect_federation_metrics(
    client: &mut Client,
    registry: &mut Registry,
) -> Result<(), ClientError> {
    let info = register_gauge(
        registry,
        "site",
        ["site", "version"],
        "Name and version of the responding site; always 1",
    );
    let up =
        register_gauge(registry, "peer_up", ["peer"], "Whether the connection to the peer is up");
    let round_trip = register_gauge(
        registry,
        "peer_round_trip_seconds",
        ["peer"],
        "Round-trip time to the peer",
    );
    let skew = register_gauge(
        registry,
        "peer_clock_ahead_seconds",
        ["peer"],
        "Offset of the peer's clock from the local clock; positive if ahead",
    );
    let peer_jobs = register_gauge(
        registry,
        "peer_jobs",
        ["peer", "way"],
        "Outbound (borrowed) and inbound (lent) attempts, by peer",
    );
    for site in client.list_sites()? {
        let name = &site.name;
        match site.state {
            PeerState::Local => info([name, &site.version], 1.0),
            PeerState::Untrusted => {}
            PeerState::Up | PeerState::Unreachable(_) => {
                up([name], (site.state == PeerState::Up).into());
                site.round_trip.inspect(|&duration| {
                    round_trip([name], Duration::from(duration).as_secs_f64())
                });
                site.clock_offset_ms.inspect(|&offset_ms| skew([name], offset_ms as f64 / 1000.0));
                peer_jobs([name, &"borrowed"], site.outbound_attempts as f64);
                peer_jobs([name, &"lent"], site.inbound_attempts as f64);
            }
        }
    }
    Ok(())
}

fn collect_health_metrics(
    diagnostics: &[Diagnostic],
    replicas: &[ReplicaView],
    registry: &mut Registry,
) {
    let up = register_gauge(
        registry,
        "replica_up",
        ["replica"],
        "Whether the replica is reachable from the leader",
    );
    let lag = register_gauge(
        registry,
        "replica_behind_entries",
        ["replica"],
        "Log entries by which the replica lags the leader",
    );
    for replica in replicas {
        up([&replica.id], replica.is_reachable.into());
        lag([&replica.id], replica.lag_entries as f64);
    }
    let diagnostic_count = register_gauge(
        registry,
        "findings",
        ["kind", "severity"],
        "Diagnostics reported by hansa doctor",
    );
    for diagnostic in diagnostics {
        diagnostic_count(
            [&get_variant_name(diagnostic.kind), &get_variant_name(diagnostic.severity)],
            1.0,
        );
    }
}
