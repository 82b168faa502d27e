//! Creates the receiver's directories and symlinks, and determines the target path of each listed
//! entry.
//!
//! An entry is written either to a declared destination or directly inside a directory that this
//! transfer has verified to be a real directory. Directories are never removed or replaced, so no
//! symlink created by a sender, in this or any other try, is ever followed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{io, mem};

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use crate::conflicts::{ConflictDetector, EntryContent};
use crate::destination::resolve_path;
use crate::protocol::{EntryLocation, FileMetadata, FileType};
use crate::sync::GroupSyncer;
use crate::{CopyError, FileError, ReceiveOptions, TransferReport, partial};

/// The maximum directory depth. No path within Linux's limit of 4096 bytes can be deeper.
const MAX_DEPTH: usize = 2048;
const OWNER_RWX_MODE: u32 = 0o700;

pub struct DestinationTree<'a> {
    options: &'a ReceiveOptions,
    traversed_paths: BTreeSet<PathBuf>,
    pub conflict_detector: ConflictDetector<'a>,
    /// The ancestor directories of the latest entry. `None` is one that could not be created.
    directory_stack: Vec<Option<PendingDirectory>>,
    /// Directories that are fully listed, innermost first, whose files may still be in transit.
    closed_directories: Vec<PendingDirectory>,
    /// The directories to sync, each with the indexes of the items that depend on it.
    dirty_directories: BTreeMap<PathBuf, BTreeSet<usize>>,
}

/// The path that an entry is written to.
pub struct TargetPath {
    pub item_index: usize,
    pub path: PathBuf,
    /// The path relative to the item. Empty for the item itself.
    pub relative_path: PathBuf,
    pub write_mode: WriteMode,
}

/// How a file is written to its target path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    Replace,
    Append,
    /// A device or FIFO that the job declared, which is written directly.
    InPlace,
}

struct PendingDirectory {
    item_index: usize,
    path: PathBuf,
    /// The mode and mtime to set once the directory is filled. `None` for a declared directory that
    /// already existed.
    attributes: Option<FileMetadata>,
}

impl<'a> DestinationTree<'a> {
    pub fn new(options: &'a ReceiveOptions) -> Self {
        let (traversed_paths, conflict_detector) =
            (options.list_traversed_paths(), ConflictDetector::new(options));
        Self {
            options,
            traversed_paths,
            conflict_detector,
            directory_stack: Vec::new(),
            closed_directories: Vec::new(),
            dirty_directories: BTreeMap::new(),
        }
    }

    /// Creates a directory or symlink, or returns the target path of a file to receive.
    pub fn add_entry(
        &mut self,
        location: &EntryLocation,
        kind: &FileType,
        attributes: FileMetadata,
        report: &mut TransferReport,
    ) -> Result<Option<TargetPath>, CopyError> {
        let target = match location {
            &EntryLocation::Item(item_index) if self.options.is_item_declined(item_index) => {
                self.pop_to_depth(0);
                report.mark_undelivered(item_index);
                None
            }
            EntryLocation::Item(item_index) => self
                .resolve_declared_item(*item_index, kind)?
                .map_err(|error| report.add_failure(error))
                .ok(),
            EntryLocation::Child { depth, name } => {
                self.resolve_child_entry(*depth, OsStr::from_bytes(name))?
            }
        };
        if let FileType::Directory = kind {
            self.directory_stack.push(None);
        }
        let Some(target) = target else { return Ok(None) };
        if let Some(parent) = target
            .path
            .parent()
            .filter(|directory| target.write_mode != WriteMode::InPlace && directory.is_dir())
        {
            self.mark_dirty(parent, target.item_index);
        }
        let result = match kind {
            FileType::File { .. } => return Ok(Some(target)),
            FileType::Directory => self.enter_directory(&target, attributes),
            FileType::Symlink { link_target } => {
                let content = EntryContent::Symlink(blake3::hash(link_target).into());
                let conflict_result =
                    self.conflict_detector.register_entry(&target, content, false, report);
                conflict_result.and_then(|()| {
                    self.create_symlink(&target, OsStr::from_bytes(link_target), attributes)
                })
            }
        };
        if let Err(error) = result {
            report.add_failure(FileError::new(target.item_index, &target.path, error));
        }
        Ok(None)
    }

    /// Applies directory metadata and syncs all changed directories. Call after the listed files
    /// have been renamed.
    pub fn sync_directories(&mut self, is_last: bool, report: &mut TransferReport) {
        if is_last {
            self.pop_to_depth(0);
        }
        for PendingDirectory { item_index, path, attributes } in
            mem::take(&mut self.closed_directories)
        {
            match attributes.map_or(Ok(()), |attributes| set_attributes(&path, attributes)) {
                // A shared directory owned by another user accepts our files, but its mode cannot
                // be changed.
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                    report.add_failure(FileError::new(item_index, &path, error));
                }
                _ => self.mark_dirty(&path, item_index),
            }
        }
        let mut syncer = GroupSyncer::from_group_size(self.dirty_directories.len());
        for (path, items) in mem::take(&mut self.dirty_directories) {
            if let Err(error) = syncer.sync_directory(&path) {
                for item_index in items {
                    report.add_failure(FileError::new(item_index, &path, &error));
                }
            }
        }
    }

    fn resolve_declared_item(
        &mut self,
        item_index: usize,
        kind: &FileType,
    ) -> Result<Result<TargetPath, FileError>, CopyError> {
        self.pop_to_depth(0);
        let Some(destination) = self.options.destinations.get(item_index) else {
            return Err(CopyError::from_protocol_violation(
                "an entry refers to an item index that the job did not declare",
            ));
        };
        let path = match kind {
            FileType::File { .. } => destination.get_file_path(),
            FileType::Directory => destination.path.clone(),
            FileType::Symlink { .. } => {
                return Err(CopyError::from_protocol_violation("a top-level item is a symlink"));
            }
        };
        if fs::metadata(&path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir()) {
            return Ok(Ok(TargetPath {
                item_index,
                path,
                relative_path: PathBuf::new(),
                write_mode: WriteMode::InPlace,
            }));
        }
        let write_mode = if destination.appends { WriteMode::Append } else { WriteMode::Replace };
        let target = resolve_path(&path).and_then(|path| {
            if destination.creates_parents {
                self.create_parents(&path, item_index)?;
            }
            Ok(TargetPath { item_index, path, relative_path: PathBuf::new(), write_mode })
        });
        Ok(target.map_err(|error| FileError::new(item_index, &path, error)))
    }

    /// Returns `None` if the parent directory could not be created, which was reported once for all
    /// its entries.
    fn resolve_child_entry(
        &mut self,
        depth: usize,
        name: &OsStr,
    ) -> Result<Option<TargetPath>, CopyError> {
        let is_single_component = Path::new(name).file_name() == Some(name);
        if !is_single_component || partial::is_reserved_name(name) {
            return Err(CopyError::from_protocol_violation(
                "an entry name is reserved or is not a single path component",
            ));
        }
        if !(1..=self.directory_stack.len().min(MAX_DEPTH)).contains(&depth) {
            return Err(CopyError::from_protocol_violation(
                "an entry's depth matches no listed directory",
            ));
        }
        self.pop_to_depth(depth);
        let (Some(Some(root)), Some(Some(parent))) =
            (self.directory_stack.first(), self.directory_stack.last())
        else {
            return Ok(None);
        };
        let path = parent.path.join(name);
        let relative_path = path.components().skip(root.path.components().count()).collect();
        Ok(Some(TargetPath {
            item_index: parent.item_index,
            path,
            relative_path,
            write_mode: WriteMode::Replace,
        }))
    }

    fn pop_to_depth(&mut self, depth: usize) {
        self.closed_directories.extend(self.directory_stack.drain(depth..).rev().flatten());
    }

    fn mark_dirty(&mut self, directory: &Path, item_index: usize) {
        self.dirty_directories.entry(directory.to_owned()).or_default().insert(item_index);
    }

    fn create_parents(&mut self, path: &Path, item_index: usize) -> io::Result<()> {
        let missing_count =
            path.ancestors().skip(1).take_while(|ancestor| !ancestor.exists()).count();
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        for ancestor in path.ancestors().skip(2).take(missing_count) {
            self.mark_dirty(ancestor, item_index);
        }
        Ok(())
    }

    fn enter_directory(&mut self, target: &TargetPath, attributes: FileMetadata) -> io::Result<()> {
        let TargetPath { item_index, path, .. } = target;
        let mode = attributes.get_permissions() | OWNER_RWX_MODE;
        let mut attributes = Some(attributes);
        match DirBuilder::new().mode(mode).create(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let metadata = fs::symlink_metadata(path)?;
                if !metadata.is_dir() {
                    return Err(io::ErrorKind::NotADirectory.into());
                } else if self.directory_stack.len() == 1 {
                    attributes = None;
                } else if metadata.mode() & OWNER_RWX_MODE != OWNER_RWX_MODE {
                    let mode = metadata.mode() | OWNER_RWX_MODE;
                    fs::set_permissions(path, Permissions::from_mode(mode))?;
                }
            }
            result => result?,
        }
        self.directory_stack.pop();
        self.directory_stack.push(Some(PendingDirectory {
            item_index: *item_index,
            path: path.clone(),
            attributes,
        }));
        Ok(())
    }

    fn create_symlink(
        &self,
        target: &TargetPath,
        link_target: &OsStr,
        attributes: FileMetadata,
    ) -> io::Result<()> {
        if fs::read_link(&target.path).is_ok_and(|existing| existing.as_os_str() == link_target) {
            return Ok(());
        }
        if self.traversed_paths.contains(&target.path) {
            return Err(io::Error::other(
                "a symlink at this path would redirect a path that the job declared",
            ));
        }
        let temporary_path =
            partial::get_partial_path(&self.options.key, target.item_index, &target.path)
                .with_extension("link");
        let _ = fs::remove_file(&temporary_path);
        symlink(link_target, &temporary_path)?;
        set_mtime(&temporary_path, attributes)
            .and_then(|()| self.options.replace_file(&temporary_path, &target.path))
            .inspect_err(|_| drop(fs::remove_file(&temporary_path)))
    }
}

/// Preserves the directory's inherited set-group-id bit, so that a project's files keep the
/// project's group.
fn set_attributes(directory: &Path, attributes: FileMetadata) -> io::Result<()> {
    let inherited = fs::symlink_metadata(directory)?.mode() & 0o7000;
    fs::set_permissions(
        directory,
        Permissions::from_mode(inherited | attributes.get_permissions()),
    )?;
    set_mtime(directory, attributes)
}

fn set_mtime(path: &Path, attributes: FileMetadata) -> io::Result<()> {
    let (accessed, modified) = (TimeSpec::UTIME_OMIT, attributes.get_mtime());
    Ok(utimensat(AT_FDCWD, path, &accessed, &modified, UtimensatFlags::NoFollowSymlink)?)
}
