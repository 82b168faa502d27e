//! Retains the files that jobs leave on a node and removes them after `keep_leftovers`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hansa_model::policy::ExecutionConfig;
use hansa_model::{DurationMs, NodeName, TimestampMs};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use crate::clock;
use crate::hardware::SHARED_MEMORY_DIR;
use crate::paths::AgentPaths;
use crate::remove_tree::remove_tree;

/// Formats the scratch directory name of `attempt`. The name includes `node`, so that a job's nodes
/// use distinct directories on a shared filesystem.
pub fn format_scratch_name(attempt: &str, node: &NodeName) -> String {
    format!("job_{attempt}@{node}")
}

/// Starts the retention period of `dir` and returns the message for the job's owner.
pub fn retain_directory(node: &NodeName, dir: &Path, execution: &ExecutionConfig) -> String {
    let now = TimeSpec::UTIME_NOW;
    let _ = utimensat(AT_FDCWD, dir, &now, &now, UtimensatFlags::NoFollowSymlink);
    let period = match execution.keep_leftovers.as_secs() / 86_400 {
        0 | 1 => execution.keep_leftovers.to_string(),
        days => format!("{days} days"),
    };
    format!("files are kept for {period} in {node}:{}", dir.display())
}

/// Removes entries older than `period` that belong to none of `active_attempts`.
pub fn remove_expired_files(
    paths: &AgentPaths,
    node: &NodeName,
    scratch_roots: &[PathBuf],
    active_attempts: &BTreeSet<String>,
    period: DurationMs,
) {
    // Expiry is based on ctime: unlike mtime, the user cannot set ctime back, and a rename updates
    // it.
    let cutoff = clock::read_clocks().wall - period;
    let is_expired = |entry: &fs::DirEntry| {
        entry.metadata().is_ok_and(|metadata| TimestampMs::from_secs(metadata.ctime() + 1) < cutoff)
    };
    let remove_expired_entries = |dir: &Path, parse_attempt: &dyn Fn(&str) -> Option<&str>| {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten().filter(is_expired) {
            let name = entry.file_name().to_string_lossy().into_owned();
            if parse_attempt(&name).is_some_and(|attempt| !active_attempts.contains(attempt)) {
                let path = entry.path();
                match remove_tree(&path) {
                    Ok(()) => {
                        tracing::info!(path = %path.display(), "removed expired retained files")
                    }
                    Err(error) => {
                        tracing::warn!(path = %path.display(), %error, "cannot remove expired retained files")
                    }
                }
            }
        }
    };
    for dir in [
        paths.get_undelivered_dir(),
        paths.get_sandbox_root(),
        paths.get_spool_root(),
        paths.get_tmp_dir(),
    ] {
        remove_expired_entries(&dir, &|name| name.split(".credentials").next());
    }
    for dir in scratch_roots.iter().map(PathBuf::as_path).chain([Path::new(SHARED_MEMORY_DIR)]) {
        remove_expired_entries(dir, &|name| {
            name.strip_prefix("job_")?.strip_suffix(node.as_str())?.strip_suffix('@')
        });
    }
}
