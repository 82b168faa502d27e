//! Removes staged files after a job ends, but only those that certainly exist elsewhere.
//!
//! In a sandbox these are the files staged out and the unmodified files staged in. Outside a
//! sandbox they are only single files that the stage-in created, because a result could be the
//! stored file itself on another mount.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::staging_entry::ResolvedStagingEntry;
use super::walk::walk_tree;

pub struct StagedFileCleaner {
    pub sandbox: Option<PathBuf>,
    pub needs_file_transfer: bool,
}

/// A staged-in file and its metadata at the time of stage-in.
#[derive(Debug, Serialize, Deserialize)]
pub struct StagedFile {
    path: OsString,
    stamp: FileStamp,
}

impl StagedFile {
    pub fn get_path_if_unchanged(&self) -> Option<&Path> {
        let metadata = fs::symlink_metadata(&self.path).ok()?;
        (get_file_stamp(&metadata) == self.stamp).then(|| Path::new(&self.path))
    }
}

/// Inode, size, and mtime in seconds and nanoseconds.
type FileStamp = (u64, u64, i64, i64);

fn get_file_stamp(metadata: &Metadata) -> FileStamp {
    (metadata.ino(), metadata.size(), metadata.mtime(), metadata.mtime_nsec())
}

impl StagedFileCleaner {
    /// Lists the files of `item` on this node that are copies of files in storage.
    pub fn list_staged_files(&self, item: &ResolvedStagingEntry) -> Vec<StagedFile> {
        let ResolvedStagingEntry { execution_path, storage_path, .. } = item;
        let files = match self.resolve_in_sandbox(execution_path) {
            Some(path) => item.list_files(&path),
            None => Vec::from_iter(
                self.stat_single_file_copy(execution_path, storage_path)
                    .map(|metadata| (execution_path.clone(), metadata)),
            ),
        };
        files
            .into_iter()
            .map(|(path, metadata)| StagedFile {
                path: path.into(),
                stamp: get_file_stamp(&metadata),
            })
            .collect()
    }

    pub fn resolve_in_sandbox(&self, path: &Path) -> Option<PathBuf> {
        let sandbox = self.sandbox.as_ref()?;
        path.canonicalize().ok().filter(|canonical| canonical.starts_with(sandbox))
    }

    fn stat_single_file_copy(
        &self,
        execution_path: &Path,
        storage_path: &Path,
    ) -> Option<Metadata> {
        let copy = fs::symlink_metadata(execution_path)
            .ok()
            .filter(|metadata| metadata.is_file() && !self.needs_file_transfer)?;
        let storage = if storage_path.is_dir() {
            storage_path.join(execution_path.file_name()?)
        } else {
            storage_path.into()
        };
        let stored = fs::metadata(storage).ok().filter(Metadata::is_file)?;
        let has_same_size_and_mtime =
            (stored.size(), stored.mtime()) == (copy.size(), copy.mtime());
        (has_same_size_and_mtime && (stored.dev(), stored.ino()) != (copy.dev(), copy.ino()))
            .then_some(copy)
    }

    pub fn remove_sent_files(&self, item: &ResolvedStagingEntry) {
        let files =
            self.resolve_in_sandbox(&item.execution_path).map(|path| item.list_files(&path));
        for (path, _) in files.into_iter().flatten() {
            // A path with a reserved component was not sent.
            if !path.iter().any(hansa_staging::is_reserved_name) {
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn remove_unchanged_files(&self, staged: &[StagedFile]) {
        for path in staged.iter().filter_map(StagedFile::get_path_if_unchanged) {
            let _ = fs::remove_file(path);
        }
    }

    /// Removes the empty directories in the sandbox, so that it is not retained for them.
    pub fn remove_empty_directories(&self) {
        for (path, _) in
            self.sandbox.iter().flat_map(|sandbox| walk_tree(sandbox).into_iter().skip(1).rev())
        {
            let _ = fs::remove_dir(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn cleaner_removes_only_staged_in_copy_outside_sandbox() {
        let dir = tempfile::tempdir().unwrap();
        let [copy, stored, tree] = ["copy", "stored", "tree"].map(|name| dir.path().join(name));
        fs::create_dir(&tree).unwrap();
        for file in [&copy, &stored, &tree.join("other")] {
            fs::File::create(file).unwrap().set_modified(UNIX_EPOCH).unwrap();
        }
        let create_entry = |execution: &Path, storage: &Path| ResolvedStagingEntry {
            execution_path: execution.into(),
            storage_path: storage.into(),
            pattern: None,
        };
        let local_cleaner = StagedFileCleaner { sandbox: None, needs_file_transfer: false };
        let remote_cleaner = StagedFileCleaner { sandbox: None, needs_file_transfer: true };
        fs::write(tree.join("other"), "written since").unwrap();
        for copies in [
            local_cleaner.list_staged_files(&create_entry(&stored, &stored)),
            local_cleaner.list_staged_files(&create_entry(&stored, dir.path())),
            local_cleaner.list_staged_files(&create_entry(&tree, dir.path())),
            local_cleaner.list_staged_files(&create_entry(&tree.join("other"), &stored)),
            remote_cleaner.list_staged_files(&create_entry(&copy, &stored)),
        ] {
            assert!(copies.is_empty(), "{copies:?}");
        }
        local_cleaner.remove_sent_files(&create_entry(&copy, &stored));
        assert!(copy.exists(), "a result may be the stored file, on another mount");
        local_cleaner.remove_unchanged_files(
            &local_cleaner.list_staged_files(&create_entry(&copy, &stored)),
        );
        assert!(!copy.exists() && stored.exists());
    }
}
