//! Audit log entries for joins, extensions, restores and policies.

use std::net::SocketAddr;

use hansa_api::{AuditEntry, PeerInfo};
use hansa_model::policy::PolicySource;
use hansa_model::{AttemptId, Caller, Digest, DurationMs, TimestampMs};

use crate::JoiningMember;
use crate::context::LeaderContext;
use crate::record::SiteCommand;

/// Runs `operation`, and writes `action` to the audit log if it succeeded and changed the state. A
/// retried request therefore adds no entry.
pub(crate) fn audit_if_changed<T, E>(
    context: &mut LeaderContext<'_>,
    action: String,
    operation: impl FnOnce(&mut LeaderContext<'_>) -> Result<T, E>,
) -> Result<T, E> {
    let record_count = context.state.count_buffered_records();
    let output = operation(context)?;
    if context.state.count_buffered_records() > record_count {
        context.log_server_audit_entry(action);
    }
    Ok(output)
}

pub(crate) fn describe_join(member: &JoiningMember, remote_address: Option<SocketAddr>) -> String {
    let action = match member {
        JoiningMember::Node { name, .. } => format!("admit node {name}"),
        JoiningMember::Peer(peer) => describe_pairing(peer),
        JoiningMember::Replica { .. } => "admit a replica".into(),
    };
    match remote_address {
        Some(address) => format!("{action} from {address}"),
        None => action,
    }
}

pub(crate) fn describe_pairing(peer: &PeerInfo) -> String {
    format!("pair with {} (CA {})", peer.name, Digest::from_content(&peer.ca_certificate))
}

/// `total` is the sum of the attempt's extensions.
pub(crate) fn describe_extension(attempt: &AttemptId, total: DurationMs) -> String {
    format!("extend job {} to {total} over its walltime", attempt.job)
}

pub(crate) fn build_restore_entry(last_change: TimestampMs, now: TimestampMs) -> AuditEntry {
    let age = now.duration_since(last_change);
    AuditEntry::from_server_action(now, format!("restore a backup whose last change is {age} old"))
}

/// Records that `caller` has applied the current policy.
pub(crate) fn audit_applied_policy(context: &mut LeaderContext<'_>, caller: &Caller) {
    let policy = context.state.policy.redact_passwords();
    let action = format!("apply policy {}", Digest::from_value(&policy));
    log_policy_entry(context, context.build_audit_entry(caller, action), policy);
}

/// Records the current policy once the site's format version can store its text. A new site raises
/// its version when it first starts.
pub(crate) fn audit_initial_policy(context: &mut LeaderContext<'_>) {
    let policy = context.state.policy.redact_passwords();
    let (version, digest) = (context.state.version, Digest::from_value(&policy));
    let action = format!("start format version {version} with policy {digest}");
    log_policy_entry(context, AuditEntry::from_server_action(context.now.wall, action), policy);
}

fn log_policy_entry(context: &mut LeaderContext<'_>, entry: AuditEntry, policy: PolicySource) {
    let mut entry = AuditEntry { policy: Some(policy), ..entry };
    // Format version 1 stores only the digest.
    if context.check_version(&entry).is_err() {
        entry.policy = None;
    }
    context.log_site_command(SiteCommand::Audit(entry));
}
