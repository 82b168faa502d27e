//! `[filesystems]`: determines which sites can access a job's paths.

use std::collections::BTreeSet;

use super::{Policy, ValidationError};
use crate::{FileAccess, FileSpec, Filesystem, Text};

const STAGING_HINT: &str = "submit it with -W sandbox=PRIVATE or stage its files";

/// Why a remote job cannot access its files at this site.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SharedFilesystemError {
    #[error("the job's files are accessible only at its origin; {STAGING_HINT}")]
    OriginOnly,
    #[error("the site does not share filesystem {} ({}); {STAGING_HINT}", .0.name, .0.path)]
    NotShared(Filesystem),
}

impl Policy {
    pub fn get_file_access(&self, files: &FileSpec) -> FileAccess {
        if files.is_portable() {
            return FileAccess::Any;
        }
        let used_filesystems: Option<BTreeSet<_>> =
            iter_directly_accessed_paths(files).map(|path| self.find_filesystem(path)).collect();
        used_filesystems.map_or(FileAccess::OriginOnly, |used_filesystems| {
            FileAccess::SharedFilesystems(used_filesystems.into_iter().collect())
        })
    }

    /// Returns the first path that restricts the job to its origin, if there is one.
    pub fn find_unshared_path<'a>(&self, files: &'a FileSpec) -> Option<&'a Text> {
        let unshared =
            iter_directly_accessed_paths(files).find(|path| self.find_filesystem(path).is_none());
        unshared.filter(|_| !files.is_portable())
    }

    /// Checks that this site can access the files of a remote job.
    pub fn check_file_access(&self, file_access: &FileAccess) -> Result<(), SharedFilesystemError> {
        let required = match file_access {
            FileAccess::Any => return Ok(()),
            FileAccess::OriginOnly => return Err(SharedFilesystemError::OriginOnly),
            FileAccess::SharedFilesystems(required) => required,
        };
        match required
            .iter()
            .find(|filesystem| self.filesystems.get(&filesystem.name) != Some(&filesystem.path))
        {
            Some(filesystem) => Err(SharedFilesystemError::NotShared(filesystem.clone())),
            None => Ok(()),
        }
    }

    /// Returns the innermost configured filesystem that contains `path`.
    pub fn find_filesystem(&self, path: &str) -> Option<Filesystem> {
        let path_components = split_normalized_path(path);
        let containing = self
            .filesystems
            .iter()
            .filter(|entry| path_components.starts_with(&split_normalized_path(entry.1)));
        let (name, root) = containing.max_by_key(|(_, root)| root.len())?;
        path.starts_with('/').then(|| Filesystem { name: name.clone(), path: root.clone() })
    }

    pub(super) fn check_filesystems(&self) -> Result<(), ValidationError> {
        let mut seen = BTreeSet::new();
        for (name, path) in &self.filesystems {
            if !path.starts_with('/') {
                return Err(ValidationError::new(
                    name,
                    format!("{path:?} is not an absolute path"),
                ));
            }
            if !seen.insert(split_normalized_path(path)) {
                return Err(ValidationError::new(
                    name,
                    format!("path {path:?} is already assigned to another filesystem name"),
                ));
            }
        }
        Ok(())
    }

    /// Normalizes each path, so that `/home/` at one site equals `/home` at another.
    pub(super) fn normalize_filesystem_paths(&mut self) {
        for path in self.filesystems.values_mut() {
            *path = format!("/{}", split_normalized_path(path).join("/")).into();
        }
    }
}

fn iter_directly_accessed_paths(files: &FileSpec) -> impl Iterator<Item = &Text> {
    files.iter_origin_paths().filter(|path| *path != "/dev/null")
}

fn split_normalized_path(path: &str) -> Vec<&str> {
    let mut components = Vec::new();
    for component in path.split('/') {
        match component {
            "" | "." => {}
            ".." => drop(components.pop()),
            name => components.push(name),
        }
    }
    components
}
