//! The receiver's options, and the destination of each item.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Component, Path, PathBuf};
use std::{fs, io};

use hansa_model::ByteSize;
use nix::errno::Errno;

use crate::ProtectedPeriod;

/// The maximum number of symlinks followed in one path, as in Linux.
const MAX_SYMLINK_HOPS: u32 = 40;

/// The receiver's options for a transfer.
#[derive(Clone, Debug, Default)]
pub struct ReceiveOptions {
    /// The key that determines the partial file names. Must be the same for each try of a transfer,
    /// and differ between transfers.
    pub key: String,
    pub destinations: Vec<Destination>,
    /// Files that would make the transfer exceed this size are rejected.
    pub quota: Option<ByteSize>,
    /// The job's other paths at this end. A symlink that would redirect one of them is rejected.
    pub other_declared_paths: Vec<PathBuf>,
    /// If two different files have the same path, the later one fails instead of overwriting the
    /// first.
    pub rejects_conflicts: bool,
    /// A destination file modified within `protected_period` is not replaced, and its item fails.
    pub protected_period: Option<ProtectedPeriod>,
}

#[derive(Clone, Debug)]
pub struct Destination {
    /// A file replaces this path, and a directory is merged into it.
    pub path: PathBuf,
    /// The file name to use inside `path`, if `path` is a directory or ends with `/`.
    pub file_name: Option<OsString>,
    pub creates_parents: bool,
    /// A file is appended to `path`. The sender must call
    /// [`acknowledge_report`](crate::acknowledge_report).
    pub appends: bool,
    /// No other item may write a file to `path`.
    pub is_exclusive: bool,
    /// The item is skipped. It counts neither as delivered nor as a failure.
    pub is_declined: bool,
}

impl Destination {
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            file_name: None,
            creates_parents: false,
            appends: false,
            is_exclusive: false,
            is_declined: false,
        }
    }

    pub(crate) fn get_file_path(&self) -> PathBuf {
        let is_directory = self.path.as_os_str().as_bytes().ends_with(b"/") || self.path.is_dir();
        self.get_nested_path().filter(|_| is_directory).unwrap_or_else(|| self.path.clone())
    }

    fn get_nested_path(&self) -> Option<PathBuf> {
        self.file_name.as_ref().map(|name| self.path.join(name))
    }
}

impl ReceiveOptions {
    /// Renames `replacement` to `destination`, unless `destination` is protected.
    pub(crate) fn replace_file(&self, replacement: &Path, destination: &Path) -> io::Result<()> {
        if let Some(period) = &self.protected_period {
            period.check_replacement(replacement, destination)?;
        }
        fs::rename(replacement, destination)
    }

    pub(crate) fn is_item_declined(&self, item_index: usize) -> bool {
        self.destinations.get(item_index).is_some_and(|destination| destination.is_declined)
    }

    /// Lists every path that the kernel traverses to resolve a declared path. Items may be nested,
    /// so a symlink received at one of these would let the sender redirect the inner item.
    pub(crate) fn list_traversed_paths(&self) -> BTreeSet<PathBuf> {
        let declared = self
            .destinations
            .iter()
            .map(|destination| destination.get_nested_path().unwrap_or(destination.path.clone()));
        let mut traversed_paths = BTreeSet::new();
        for path in declared.chain(self.other_declared_paths.iter().cloned()) {
            // A path that does not resolve fails when its item is received.
            let _ = follow_symlinks(&path, |traversed_path| {
                _ = traversed_paths.insert(traversed_path.to_owned())
            });
        }
        traversed_paths
    }
}

/// Resolves all symlinks in `path`, which need not exist.
pub fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    // Let the kernel resolve `path` first, because the kernel refuses to follow other users'
    // symlinks in shared directories.
    match fs::metadata(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => follow_symlinks(path, |_| {}),
    }
}

fn follow_symlinks(path: &Path, mut on_component: impl FnMut(&Path)) -> io::Result<PathBuf> {
    let mut path = path::absolute(path)?;
    'path: for _ in 0..=MAX_SYMLINK_HOPS {
        let mut resolved = PathBuf::new();
        let mut rest = path.components();
        while let Some(component) = rest.next() {
            if component == Component::ParentDir {
                resolved.pop();
                continue;
            }
            resolved.push(component);
            on_component(&resolved);
            if let Ok(target) = fs::read_link(&resolved) {
                resolved.pop();
                path = resolved.join(target).join(rest);
                continue 'path;
            }
        }
        return Ok(resolved);
    }
    Err(Errno::ELOOP.into())
}
