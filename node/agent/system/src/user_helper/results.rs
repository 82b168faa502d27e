//! Saves the partial results in a job's sandbox with each checkpoint.
//!
//! Every attempt has a new sandbox, so without this a restarted attempt would stage out only the
//! files that it wrote itself.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::cleanup::StagedFile;
use super::staging_entry::ResolvedStagingEntry;
use super::walk::walk_tree;

/// The name of the results subdirectory in a checkpoint.
const DIRECTORY_NAME: &str = ".hansa-results";

pub struct PartialResults {
    pub sandbox: PathBuf,
    /// The stage-out list.
    pub items: Vec<ResolvedStagingEntry>,
    pub staged_in: Vec<StagedFile>,
}

impl PartialResults {
    /// Copies the partial results into `checkpoint_dir`. Skips unchanged inputs, because the next
    /// attempt stages them in again.
    pub fn save_files(&self, checkpoint_dir: &Path) -> io::Result<()> {
        let unchanged: BTreeSet<_> =
            self.staged_in.iter().filter_map(StagedFile::get_path_if_unchanged).collect();
        let sandbox = self.sandbox.canonicalize()?;
        let roots = self
            .items
            .iter()
            .flat_map(|item| Some((item, item.execution_path.canonicalize().ok()?)));
        let files = roots.flat_map(|(item, root)| item.list_files(&root));
        let changed = files.filter(|(path, _)| !unchanged.contains(path.as_path()));
        copy_files(changed, &sandbox, &checkpoint_dir.join(DIRECTORY_NAME))
    }

    pub fn restore_files(&self, checkpoint_dir: &Path) -> io::Result<()> {
        let directory = checkpoint_dir.join(DIRECTORY_NAME);
        copy_files(walk_tree(&directory), &directory, &self.sandbox)
    }
}

/// Copies the regular files and symlinks in `files` that are under `source` to the same relative
/// paths under `destination`.
fn copy_files(
    files: impl IntoIterator<Item = (PathBuf, Metadata)>,
    source: &Path,
    destination: &Path,
) -> io::Result<()> {
    for (path, metadata) in files {
        let is_copied = metadata.is_file() || metadata.is_symlink();
        let Some(relative) = path.strip_prefix(source).ok().filter(|_| is_copied) else { continue };
        let target = destination.join(relative);
        target.parent().map(fs::create_dir_all).transpose()?;
        fs::remove_file(&target).or_else(ignore_not_found)?;
        let copied = if metadata.is_file() {
            fs::copy(&path, &target).map(drop)
        } else {
            fs::read_link(&path).and_then(|link_target| symlink(link_target, &target))
        };
        // A running job may remove a file at any time.
        copied.or_else(ignore_not_found)?;
    }
    Ok(())
}

pub(super) fn ignore_not_found(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}
