//! Validates a job's staging lists, so that they have the same meaning at every site.

use hansa_model::{FileSpec, Invariant, RequestError, StagingEntry, Text};

use crate::context::LeaderContext;

/// Host names that refer to the local host.
const LOCALHOST_NAMES: [&str; 4] = ["", "localhost", "localhost.localdomain", "127.0.0.1"];

/// Compares host names. An unqualified name matches that host in any domain.
fn is_same_host(left: &str, right: &str) -> bool {
    let is_short_for = |short: &str, long: &str| {
        long.split('.').next().is_some_and(|label| label.eq_ignore_ascii_case(short))
    };
    left.eq_ignore_ascii_case(right) || is_short_for(left, right) || is_short_for(right, left)
}

/// Returns a path outside the job's sandbox at which array tasks would overwrite each other's
/// files.
fn find_path_shared_by_tasks(files: &FileSpec) -> Option<&Text> {
    let has_index = |path: &str| path.contains("^array_index^");
    let is_outside = |path: &str| path.starts_with('/') || path.split('/').any(|name| name == "..");
    let mut entries = files.stage_in.iter().chain(&files.stage_out);
    let is_shared = |entry: &&StagingEntry| {
        has_index(&entry.storage) && !has_index(&entry.execution) && is_outside(&entry.execution)
    };
    entries.find(is_shared).map(|entry| &entry.execution)
}

/// Validates staging and enables the sandbox for a job that stages files. Returns an optional
/// warning for the user.
pub(super) fn apply_staging_options(
    context: &LeaderContext<'_>,
    files: &mut FileSpec,
    before: Option<&FileSpec>,
) -> Result<Option<String>, RequestError> {
    let is_unchanged = before.is_some_and(|before| {
        (&before.stage_in, &before.stage_out) == (&files.stage_in, &files.stage_out)
    });
    if is_unchanged || !files.has_staging() {
        return Ok(None);
    }
    for (attribute, entries) in [("stagein", &files.stage_in), ("stageout", &files.stage_out)] {
        let mut hosts = entries.iter().map(|entry| &entry.host);
        let Some(host) = hosts.find(|host| !is_staging_host(context, host, &files.submit_host))
        else {
            continue;
        };
        let cause = format!(
            "files are staged from and to {}, where the job is submitted, and not {host}; \
                 if the path is mounted there, write localhost",
            files.submit_host
        );
        return Err(RequestError::from_invalid_value(attribute, cause));
    }
    if let Some(path) = find_path_shared_by_tasks(files) {
        let cause = format!(
            "all tasks would stage their own file to or from {path}; \
                 use a path inside the job's directory, or put ^array_index^ in it"
        );
        return Err(RequestError::from_invalid_value("array", cause));
    }
    if files.sandbox || files.stages_without_sandbox || !Invariant::PrivateDirectory.is_enforced() {
        return Ok(None);
    }
    files.sandbox = true;
    Ok(files.work_dir.as_ref().map(|directory| {
            format!("a job that stages files starts in its own directory, not in {directory}, unless it has -W sandbox=HOME")
        }))
}

/// Whether a path on `host` refers to the same file as for a job submitted from `submit_host`.
fn is_staging_host(context: &LeaderContext<'_>, host: &str, submit_host: &str) -> bool {
    let mut aliases = LOCALHOST_NAMES.into_iter().chain([context.state.name.as_str()]);
    if is_same_host(host, submit_host) || aliases.any(|name| name.eq_ignore_ascii_case(host)) {
        return true;
    }
    let nodes = || context.state.nodes.iter();
    // If the submit host has no agent, any agent is used, so all agents must share their
    // filesystems.
    let has_own_agent = nodes().any(|(_, node)| node.hardware.host == submit_host);
    let mut serving =
        nodes().filter(|(_, node)| node.hardware.host == submit_host || !has_own_agent);
    serving.any(|(name, node)| {
        is_same_host(host, name.as_str()) || is_same_host(host, &node.hardware.host)
    })
}
