//! Finds the replicas, nodes and peers that must be upgraded before jobs of the newest format
//! version can run everywhere.

use hansa_api::{NodeView, ReplicaView, SiteView};
use hansa_model::Version;

use crate::diagnostics::{Diagnostic, DiagnosticKind, Severity, build_diagnostic};

pub(crate) fn find_older_versions(
    site_version: Version,
    replicas: &[ReplicaView],
    nodes: &[NodeView],
    peers: &[SiteView],
) -> Vec<Diagnostic> {
    let newest = replicas.iter().filter_map(|replica| replica.format_version).max();
    let mut diagnostics = Vec::new();
    let mut check_version =
        |kind: &str, name: String, version: Option<Version>, expected, advice| {
            if let Some(version) = version.filter(|version| *version < expected) {
                let summary = format!("{kind} {name} has format version {version}, not {expected}");
                diagnostics.push(build_diagnostic(
                    Severity::Note,
                    DiagnosticKind::OlderVersion,
                    &name,
                    summary,
                    advice,
                ));
            }
        };
    for replica in replicas {
        let advice = "Upgrade it. The site changes version once every replica has been upgraded.";
        let expected = newest.unwrap_or(site_version);
        check_version("replica", replica.id.to_string(), replica.format_version, expected, advice);
    }
    for node in nodes {
        let advice = "Jobs that need the newer version do not run there. Upgrade its agent, which \
                      replaces its supervisor once the node is idle; draining the node hastens that.";
        check_version("node", node.name.to_string(), node.format_version, site_version, advice);
    }
    for peer in peers {
        let advice = "Jobs that need the newer version are not offered to it until it is upgraded.";
        check_version("site", peer.name.to_string(), peer.format_version, site_version, advice);
    }
    diagnostics
}
