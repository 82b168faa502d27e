//! Detects conditions that need an operator's attention, each with advice.

use std::thread;
use std::time::{Duration, Instant};

use hansa_api::{
    CertificateView, NodeState, NodeView, PeerState, PendingClassView, ReplicaView,
    ReservationView, SiteView, TransferView,
};
use hansa_client::{Client, ClientError};
use hansa_model::{DurationMs, TimestampMs};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problems::diagnose_site_problem;
use crate::versions::find_older_versions;

/// Minimum pending duration for a job to be reported as waiting while nodes are idle.
const MIN_PENDING_DURATION: DurationMs = DurationMs::from_secs(3);
const TRANSFER_STALL_THRESHOLD: DurationMs = DurationMs::from_secs(60);
/// A certificate with less than this duration until expiry is reported. Nodes renew their
/// certificates eleven months before expiry, so renewal has failed.
const CERTIFICATE_EXPIRY_THRESHOLD: DurationMs = DurationMs::from_secs(30 * 86_400);
const CLOCK_SKEW_THRESHOLD: DurationMs = DurationMs::from_secs(5);
const ELECTION_WAIT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DIAGNOSTICS_PER_KIND: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Finding)]
pub struct Diagnostic {
    pub severity: Severity,
    pub kind: DiagnosticKind,
    /// The affected job, node, site or replica.
    pub subject: String,
    pub summary: String,
    pub advice: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Jobs are blocked, or soon will be, until an operator acts.
    Error,
    Warning,
    /// The condition may be intentional.
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Kind)]
pub enum DiagnosticKind {
    Alert,
    UnreachablePeer,
    UnreachableNode,
    UnreachableReplica,
    DrainedNode,
    FailingCollector,
    DegradedReservation,
    CanNeverRun,
    IdleWhileWaiting,
    StuckTransfer,
    ExpiringCertificate,
    ClockSkew,
    OlderVersion,
    SuspectNode,
    FailingJob,
    NoFileAgent,
    UndeliveredBacklog,
}

/// Returns the site's diagnostics, most severe first.
pub fn collect_diagnostics(client: &mut Client) -> Result<Vec<Diagnostic>, ClientError> {
    let replicas = wait_for_leader(client)?;
    if !has_leader(&replicas) {
        // Any other request would block until there is a leader.
        let summary = "no replica leads, so nothing starts and nothing is accepted".into();
        let advice = "If this lasts, bring a majority back, or restore a backup.";
        let alert =
            build_diagnostic(Severity::Error, DiagnosticKind::Alert, &"replicas", summary, advice);
        return Ok([alert]
            .into_iter()
            .chain(replicas.iter().filter_map(diagnose_replica))
            .collect());
    }
    let server = client.get_server_info()?;
    let (now, nodes, pending_classes) =
        (server.now, client.list_nodes()?, client.list_pending_classes()?);
    let build_alert = |text| {
        build_diagnostic(
            Severity::Error,
            DiagnosticKind::Alert,
            &server.site,
            text,
            "See the server's log.",
        )
    };
    let mut diagnostics: Vec<Diagnostic> = server.alerts.iter().cloned().map(build_alert).collect();
    diagnostics.extend(server.problems.iter().map(diagnose_site_problem));
    let sites = client.list_sites()?;
    diagnostics.extend(sites.iter().filter_map(|site| diagnose_peer(site, now)));
    diagnostics.extend(find_older_versions(server.format_version, &replicas, &nodes, &sites));
    diagnostics.extend(replicas.iter().filter_map(diagnose_replica));
    diagnostics.extend(nodes.iter().filter_map(|node| diagnose_node(node, now)));
    diagnostics.extend(nodes.iter().filter_map(diagnose_collectors));
    diagnostics.extend(client.list_reservations()?.iter().filter_map(diagnose_reservation));
    let idle = IdleCapacity::from_nodes(&nodes);
    diagnostics.extend(
        pending_classes.iter().filter_map(|class| diagnose_pending_class(class, &idle, now)),
    );
    diagnostics.extend(client.list_transfers()?.iter().filter_map(diagnose_transfer));
    diagnostics.extend(
        client
            .list_certificates()?
            .iter()
            .filter_map(|certificate| diagnose_certificate(certificate, now)),
    );
    diagnostics.sort_by_key(|diagnostic| (diagnostic.severity, diagnostic.kind));
    let groups = diagnostics
        .chunk_by(|left, right| (left.severity, left.kind) == (right.severity, right.kind));
    Ok(groups.flat_map(truncate_group).collect())
}

/// Lists the replicas, waiting up to `ELECTION_WAIT_TIMEOUT` for a leader so that an election or a
/// restart is not reported.
fn wait_for_leader(client: &mut Client) -> Result<Vec<ReplicaView>, ClientError> {
    let started_at = Instant::now();
    loop {
        let replicas = client.list_replicas()?;
        if has_leader(&replicas) || started_at.elapsed() > ELECTION_WAIT_TIMEOUT {
            return Ok(replicas);
        }
        thread::sleep(ELECTION_WAIT_TIMEOUT / 30);
    }
}

pub fn has_leader(replicas: &[ReplicaView]) -> bool {
    replicas.iter().any(|replica| replica.is_leader)
}

fn truncate_group(group: &[Diagnostic]) -> Vec<Diagnostic> {
    let (retained, omitted) = group.split_at(group.len().min(MAX_DIAGNOSTICS_PER_KIND));
    let summary = format!("and {} more of this kind", omitted.len());
    let overflow_entry = omitted.first().map(|diagnostic| Diagnostic {
        subject: String::new(),
        summary,
        ..diagnostic.clone()
    });
    retained.iter().cloned().chain(overflow_entry).collect()
}

pub(crate) fn build_diagnostic(
    severity: Severity,
    kind: DiagnosticKind,
    subject: &dyn ToString,
    summary: String,
    advice: &str,
) -> Diagnostic {
    Diagnostic { severity, kind, subject: subject.to_string(), summary, advice: advice.into() }
}

fn format_last_contact(last_contact: Option<TimestampMs>, now: TimestampMs) -> String {
    last_contact.map_or("has not been heard since this leader began".into(), |time| {
        format!("has been silent for {}", now.duration_since(time))
    })
}

fn diagnose_peer(site: &SiteView, now: TimestampMs) -> Option<Diagnostic> {
    let name = &site.name;
    if let PeerState::Unreachable(cause) = &site.state {
        let cause = cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
        let (last_contact, job_count) =
            (format_last_contact(site.last_contact, now), site.outbound_attempts);
        let summary = format!("site {name} {last_contact}, with {job_count} of our jobs{cause}");
        let advice =
            format!("Its jobs go on. If it is gone for good: hansa peer lost {name}, then remove");
        return Some(build_diagnostic(
            Severity::Error,
            DiagnosticKind::UnreachablePeer,
            name,
            summary,
            &advice,
        ));
    }
    let offset_ms =
        site.clock_offset_ms.filter(|offset| offset.unsigned_abs() >= CLOCK_SKEW_THRESHOLD.0)?;
    let direction = if offset_ms > 0 { "ahead of" } else { "behind" };
    let summary =
        format!("the clock of {name} is {} {direction} ours", DurationMs(offset_ms.unsigned_abs()));
    let advice = "Jobs are safe, but times shown across sites mislead. Check NTP at both.";
    Some(build_diagnostic(Severity::Warning, DiagnosticKind::ClockSkew, name, summary, advice))
}

fn diagnose_replica(replica: &ReplicaView) -> Option<Diagnostic> {
    let summary = format!("replica {} at {} does not answer", replica.id, replica.address);
    let advice = "The site stops if half of its replicas do. Start it, or replace it.";
    (!replica.is_reachable).then(|| {
        build_diagnostic(
            Severity::Error,
            DiagnosticKind::UnreachableReplica,
            &replica.id,
            summary,
            advice,
        )
    })
}

fn diagnose_node(node: &NodeView, now: TimestampMs) -> Option<Diagnostic> {
    let name = &node.name;
    Some(match node.state {
        NodeState::Unreachable => {
            let (last_contact, job_count) =
                (format_last_contact(node.last_contact, now), node.jobs.len());
            let severity = if job_count > 0 { Severity::Error } else { Severity::Warning };
            let advice = format!(
                "Start its agent. If the host is dead: hansa node lost {name}, then remove"
            );
            build_diagnostic(
                severity,
                DiagnosticKind::UnreachableNode,
                name,
                format!("node {name} {last_contact}, with {job_count} jobs"),
                &advice,
            )
        }
        NodeState::Drained => {
            let summary = format!("node {name} is drained: {}", node.comment.as_deref()?);
            let advice =
                format!("A health check lifts its own drain. Otherwise: hansa node resume {name}");
            build_diagnostic(Severity::Warning, DiagnosticKind::DrainedNode, name, summary, &advice)
        }
        _ => return None,
    })
}

fn diagnose_collectors(node: &NodeView) -> Option<Diagnostic> {
    let cause = node.collector_error.as_ref().filter(|_| node.state != NodeState::Unreachable)?;
    let summary = format!("on node {}, {cause}", node.name);
    let advice = "Until it is mended, no job that asks for its values runs there.";
    Some(build_diagnostic(
        Severity::Warning,
        DiagnosticKind::FailingCollector,
        &node.name,
        summary,
        advice,
    ))
}

fn diagnose_reservation(reservation: &ReservationView) -> Option<Diagnostic> {
    let ReservationView { number, site, owner, unavailable_nodes, .. } = reservation;
    let (id, first_node) = (format!("R{number}.{site}"), unavailable_nodes.first()?);
    let suffix = if unavailable_nodes.len() > 1 {
        format!(" and {} more", unavailable_nodes.len() - 1)
    } else {
        "".into()
    };
    let summary = format!("reservation {id} of {owner} cannot use node {first_node}{suffix}");
    let advice = "It gets no other nodes. Bring them back, or have its owner reserve again.";
    Some(build_diagnostic(
        Severity::Warning,
        DiagnosticKind::DegradedReservation,
        &id,
        summary,
        advice,
    ))
}

/// The nodes that are available and run no jobs.
struct IdleCapacity {
    node_count: usize,
    cpu_count: u64,
}

impl IdleCapacity {
    fn from_nodes(nodes: &[NodeView]) -> Self {
        let idle = nodes.iter().filter(|node| node.state == NodeState::Free && node.used_cpus == 0);
        Self {
            node_count: idle.clone().count(),
            cpu_count: idle.map(|node| u64::from(node.ncpus)).sum(),
        }
    }
}

fn diagnose_pending_class(
    class: &PendingClassView,
    idle: &IdleCapacity,
    now: TimestampMs,
) -> Option<Diagnostic> {
    let PendingClassView { first_job, count, reason, .. } = class;
    let jobs = match count {
        1 => format!("{first_job} of {}", class.class.owner),
        _ => format!("{count} jobs of {}, from {first_job},", class.class.owner),
    };
    let cause = reason.split_once(": ").map_or(reason.as_str(), |(_, cause)| cause);
    if class.can_never_run {
        let advice = "End the maintenance or change the policy; or the owner alters or deletes it.";
        return Some(build_diagnostic(
            Severity::Error,
            DiagnosticKind::CanNeverRun,
            first_job,
            format!("{jobs} can never run: {cause}"),
            advice,
        ));
    }
    let IdleCapacity { node_count, cpu_count } = idle;
    let summary = format!(
        "{node_count} nodes with {cpu_count} CPUs are idle while {jobs} must wait: {cause}"
    );
    let advice = format!("For each site's reason: hansa why {first_job}");
    let should_report =
        *node_count > 0 && now.duration_since(class.queued_at) >= MIN_PENDING_DURATION;
    should_report.then(|| {
        build_diagnostic(
            Severity::Note,
            DiagnosticKind::IdleWhileWaiting,
            first_job,
            summary,
            &advice,
        )
    })
}

fn diagnose_transfer(transfer: &TransferView) -> Option<Diagnostic> {
    let TransferView { job, site, stalled_for, .. } = transfer;
    let summary = format!("the files of {job} at {site} have not moved for {stalled_for}");
    let advice = "The copy resumes by itself. It needs the link, and an agent on the submit host.";
    (*stalled_for >= TRANSFER_STALL_THRESHOLD).then(|| {
        build_diagnostic(Severity::Warning, DiagnosticKind::StuckTransfer, job, summary, advice)
    })
}

fn diagnose_certificate(certificate: &CertificateView, now: TimestampMs) -> Option<Diagnostic> {
    let remaining = Some(certificate.expires_at.duration_since(now))
        .filter(|&remaining| remaining < CERTIFICATE_EXPIRY_THRESHOLD)?;
    let (subject, advice) = match &certificate.node {
        Some(node) => {
            (format!("node {node}"), "It should have renewed itself: see its agent's log.")
        }
        None => {
            ("the web".into(), "Replace the file that server.toml names, and restart the server.")
        }
    };
    let summary =
        format!("the certificate of {subject} has {} days left", remaining.as_secs() / 86_400);
    let severity = if remaining < DurationMs::from_secs(7 * 86_400) {
        Severity::Error
    } else {
        Severity::Warning
    };
    Some(build_diagnostic(severity, DiagnosticKind::ExpiringCertificate, &subject, summary, advice))
}

#[cfg(test)]
mod tests {
    use hansa_model::JobRef;

    use super::*;

    #[test]
    fn transfer_stalled_for_one_minute_is_reported() {
        let site = "brno".parse().unwrap();
        let job = "7".parse::<JobRef>().unwrap().to_job_id(&site);
        let diagnose_after = |seconds| {
            let stalled_for = DurationMs::from_secs(seconds);
            diagnose_transfer(&TransferView {
                job: job.clone(),
                site: site.clone(),
                progress: None,
                stalled_for,
            })
        };
        assert_eq!(diagnose_after(59), None);
        assert_eq!(
            diagnose_after(61).unwrap().summary,
            "the files of 7.brno at brno have not moved for 00:01:01"
        );
    }

    #[test]
    fn clock_skew_is_reported_only_above_threshold() {
        let diagnose_offset = |clock_offset_ms| {
            let site = SiteView {
                name: "praha".parse().unwrap(),
                state: PeerState::Up,
                endorsed_by: None,
                last_contact: None,
                round_trip: None,
                record_age: None,
                version: String::new(),
                addresses: Vec::new(),
                queues: Vec::new(),
                images: Vec::new(),
                node_count: 0,
                ncpus: 0,
                used_cpus: 0,
                pending_count: 0,
                outbound_attempts: 0,
                inbound_attempts: 0,
                clock_offset_ms: Some(clock_offset_ms),
                connections: Vec::new(),
                shared_queues: None,
                format_version: None,
            };
            diagnose_peer(&site, TimestampMs(0)).map(|diagnostic| diagnostic.summary)
        };
        assert_eq!(diagnose_offset(900), None);
        assert_eq!(diagnose_offset(-90_000).unwrap(), "the clock of praha is 00:01:30 behind ours");
    }
}
