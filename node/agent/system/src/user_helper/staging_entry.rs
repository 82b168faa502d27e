//! Resolves the entries of a staging list to the files that they match.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use hansa_api::StagingDirection;
use hansa_model::{FileSpec, JobId, StagingEntry};
use hansa_staging::{Fingerprint, Source};
use wildmatch::WildMatch;

use super::walk::walk_tree;

/// The fingerprints of staged-in files, keyed by storage path.
pub type StagedInFiles = BTreeMap<OsString, Fingerprint>;

/// A staging entry with its placeholders expanded.
pub struct ResolvedStagingEntry {
    pub execution_path: PathBuf,
    pub storage_path: PathBuf,
    /// The wildcard pattern. If set, `execution_path` and `storage_path` are directories and the
    /// entry selects their matching children.
    pub pattern: Option<String>,
}

impl ResolvedStagingEntry {
    pub fn resolve_entries(
        job: &JobId,
        files: &FileSpec,
        direction: StagingDirection,
        base: &Path,
    ) -> Vec<Self> {
        let is_stage_in = direction == StagingDirection::StageIn;
        let resolve_entry = |entry: &StagingEntry| {
            let (mut execution, mut storage) = (
                job.expand_placeholders(&entry.execution),
                job.expand_placeholders(&entry.storage),
            );
            let pattern = split_pattern(if is_stage_in { &mut storage } else { &mut execution });
            Self { execution_path: base.join(execution), storage_path: storage.into(), pattern }
        };
        if is_stage_in { &files.stage_in } else { &files.stage_out }
            .iter()
            .map(resolve_entry)
            .collect()
    }

    /// Builds the source to send from the node. As in PBS, a pattern that matches nothing is not an
    /// error.
    pub fn build_node_source(&self, staged_in_files: &StagedInFiles) -> Option<Source> {
        let mut included_names = self.find_matching_names(&self.execution_path);
        // Exclude a destination directory inside the source directory, so that results are not
        // copied again.
        let nested_destination = self
            .storage_path
            .strip_prefix(&self.execution_path)
            .ok()
            .and_then(|relative_path| relative_path.iter().next());
        for (names, name) in included_names.iter_mut().zip(nested_destination) {
            _ = names.remove(name);
        }
        let is_empty = included_names.as_ref().is_some_and(BTreeSet::is_empty);
        (!is_empty).then(|| Source {
            path: self.execution_path.clone(),
            included_names,
            excluded_paths: self.find_unchanged_files(staged_in_files),
        })
    }

    /// Returns the unmodified staged-in files. Staging them out would overwrite any newer version
    /// in storage.
    fn find_unchanged_files(&self, staged_in_files: &StagedInFiles) -> BTreeSet<PathBuf> {
        let file_name = self.execution_path.file_name().filter(|_| self.execution_path.is_file());
        let to_unchanged_path = |(stored, fingerprint): (&OsString, &Fingerprint)| {
            let relative_path = Path::new(stored).strip_prefix(&self.storage_path).ok()?;
            let is_entry_root = relative_path.as_os_str().is_empty()
                || file_name == Some(relative_path.as_os_str());
            let path = if is_entry_root {
                self.execution_path.clone()
            } else {
                self.execution_path.join(relative_path)
            };
            fingerprint.matches_file(&path).then_some(path)
        };
        staged_in_files.iter().filter_map(to_unchanged_path).collect()
    }

    /// Builds the source to send from the origin. A pattern that matches nothing fails like a
    /// missing file.
    pub fn build_storage_source(&self) -> Source {
        match (self.find_matching_names(&self.storage_path), &self.pattern) {
            (Some(names), Some(pattern)) if names.is_empty() => {
                self.storage_path.join(pattern).into()
            }
            (included_names, _) => Source { included_names, ..self.storage_path.clone().into() },
        }
    }

    /// Whether the two entries could include the same file on the node.
    pub fn overlaps_with(&self, other: &Self) -> bool {
        self.execution_path.starts_with(&other.execution_path)
            || other.execution_path.starts_with(&self.execution_path)
    }

    /// Lists the entry's files and symlinks, with `root` as its location.
    pub fn list_files(&self, root: &Path) -> Vec<(PathBuf, fs::Metadata)> {
        let mut entries = match (&self.pattern, self.find_matching_names(root)) {
            (None, _) => walk_tree(root),
            (_, names) => {
                names.iter().flatten().flat_map(|name| walk_tree(&root.join(name))).collect()
            }
        };
        entries.retain(|(_, metadata)| !metadata.is_dir());
        entries
    }

    /// Returns `None` if there is no pattern, or if `directory` is unreadable, which the transfer
    /// then reports.
    fn find_matching_names(&self, directory: &Path) -> Option<BTreeSet<OsString>> {
        let pattern = self.pattern.as_deref()?;
        let (matcher, matches_hidden) = (WildMatch::new(pattern), pattern.starts_with('.'));
        let is_match = |name: &OsString| {
            let name = name.to_string_lossy();
            name.starts_with('.') == matches_hidden && matcher.matches(&name)
        };
        let names =
            fs::read_dir(directory).ok()?.map(|entry| entry.map(|dir_entry| dir_entry.file_name()));
        let names: Vec<_> = names.collect::<Result<_, _>>().ok()?;
        Some(names.into_iter().filter(is_match).collect())
    }
}

/// Splits off the last component of `path` if it has a wildcard, leaving the directory in `path`.
fn split_pattern(path: &mut String) -> Option<String> {
    let start = path.rfind('/').map_or(0, |slash| slash + 1);
    path[start..].contains(['*', '?']).then(|| path.split_off(start))
}
