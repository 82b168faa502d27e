//! Removes one uid's files from a directory tree that may also hold other owners' files.
//!
//! The traversal follows no symbolic link and crosses no mount point. Its stack and descriptor use
//! do not grow with the depth of the tree.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use nix::unistd::{AccessFlags, access};

use super::results::ignore_not_found;
use crate::remove_tree::open_pinned_directory;

/// The depth to which directories stay open, and to which other owners' directories are searched.
/// A deeper directory is reopened through its child's `..`.
const MAX_OPEN_DEPTH: usize = 16;

/// A device number and an inode number.
pub(super) type FileId = (u64, u64);

pub(super) fn get_file_id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

pub(super) struct OwnedFileRemover {
    pub uid: u32,
    /// A directory that is neither entered nor removed below the root of a traversal.
    pub skipped_directory: Option<FileId>,
    /// Whether to search the subdirectories that have another owner.
    pub searches_foreign_directories: bool,
    /// Whether a file that belongs neither to `uid` nor to root is an error.
    pub rejects_foreign_files: bool,
}

/// A directory on the path from the root of the traversal to the current directory.
struct Frame {
    name: OsString,
    metadata: Metadata,
    /// The descriptor and its path. `None` while the directory is closed.
    pinned: Option<(File, PathBuf)>,
    unvisited_subdirectories: Vec<OsString>,
}

impl OwnedFileRemover {
    /// Removes the files below `root`, but not `root` itself. A missing `root` is not an error.
    pub fn remove_files(&self, root: &Path) -> io::Result<()> {
        let mut stack = Vec::from_iter(self.enter_directory(root, None)?);
        while let Some(mut frame) = stack.pop() {
            let pinned = frame.pinned.take().ok_or(io::ErrorKind::NotFound)?;
            if let Some(name) = frame.unvisited_subdirectories.pop() {
                let child =
                    self.enter_directory(&pinned.1.join(name), Some((&frame, stack.len())))?;
                frame.pinned = (child.is_none() || stack.len() < MAX_OPEN_DEPTH).then_some(pinned);
                stack.push(frame);
                stack.extend(child);
            } else if let Some(parent) = stack.last_mut() {
                let parent_pinned = match parent.pinned.take() {
                    Some(parent_pinned) => parent_pinned,
                    None => open_expected_directory(&pinned.1.join(".."), &parent.metadata)?,
                };
                if frame.metadata.uid() == self.uid {
                    remove_directory(&parent_pinned.1.join(&frame.name))?;
                }
                parent.pinned = Some(parent_pinned);
            }
        }
        Ok(())
    }

    /// Opens the directory `path` and unlinks its files. `parent` is its parent and that parent's
    /// depth. Returns `None` if the directory is not to be traversed.
    fn enter_directory(
        &self,
        path: &Path,
        parent: Option<(&Frame, usize)>,
    ) -> io::Result<Option<Frame>> {
        let metadata = match fs::symlink_metadata(path) {
            Ok(metadata) => metadata,
            // The subdirectory is gone, or is a mount point that the uid cannot access.
            Err(_) if parent.is_some() => return Ok(None),
            Err(error) => return ignore_not_found(error).map(|()| None),
        };
        let is_owned = metadata.uid() == self.uid;
        if let Some((parent, depth)) = parent {
            let is_searched = self.searches_foreign_directories && depth < MAX_OPEN_DEPTH;
            if metadata.dev() != parent.metadata.dev()
                || self.skipped_directory == Some(get_file_id(&metadata))
                || !(is_owned || is_searched)
            {
                return Ok(None);
            }
        }
        if !metadata.is_dir() {
            return Ok(None);
        }
        if is_owned {
            // The mode also prevents other users from adding entries from now on.
            fchmodat(AT_FDCWD, path, Mode::S_IRWXU, FchmodatFlags::NoFollowSymlink)?;
        } else if access(path, AccessFlags::R_OK | AccessFlags::X_OK).is_err() {
            return Ok(None);
        }
        let opened = open_expected_directory(path, &metadata)
            .and_then(|pinned| Ok((self.unlink_files(&pinned.1)?, pinned)));
        match opened {
            Ok((unvisited_subdirectories, pinned)) => {
                let name = path.file_name().unwrap_or_default().to_owned();
                Ok(Some(Frame { name, metadata, pinned: Some(pinned), unvisited_subdirectories }))
            }
            // The directory's owner has removed it concurrently.
            Err(error) if !is_owned => ignore_not_found(error).map(|()| None),
            Err(error) => Err(error),
        }
    }

    /// Unlinks the uid's non-directory entries of `directory`, and returns its subdirectories.
    fn unlink_files(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let is_writable = access(directory, AccessFlags::W_OK).is_ok();
        let mut subdirectories = Vec::new();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let is_directory = entry.file_type().is_ok_and(|file_type| file_type.is_dir());
            if is_directory {
                subdirectories.push(entry.file_name());
            }
            if !is_writable || is_directory && !self.rejects_foreign_files {
                continue;
            }
            match entry.metadata() {
                Err(error) => ignore_not_found(error)?,
                Ok(metadata) if metadata.uid() == self.uid && !metadata.is_dir() => {
                    fs::remove_file(entry.path()).or_else(ignore_not_found)?;
                }
                Ok(metadata)
                    if self.rejects_foreign_files && ![0, self.uid].contains(&metadata.uid()) =>
                {
                    let (name, uid) = (entry.file_name(), metadata.uid());
                    return Err(io::Error::other(format!("{name:?} belongs to uid {uid}")));
                }
                Ok(_) => {}
            }
        }
        Ok(subdirectories)
    }
}

/// Opens `path`, and fails with `NotFound` unless it is the directory that has `expected` metadata.
fn open_expected_directory(path: &Path, expected: &Metadata) -> io::Result<(File, PathBuf)> {
    let pinned = open_pinned_directory(path)?;
    if get_file_id(&pinned.0.metadata()?) != get_file_id(expected) {
        return Err(io::Error::new(io::ErrorKind::NotFound, "a directory was moved"));
    }
    Ok(pinned)
}

/// Removes the directory `path`, unless it holds another owner's files or its parent is read-only.
fn remove_directory(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{DirectoryNotEmpty, PermissionDenied};
    match fs::remove_dir(path) {
        Err(error) if matches!(error.kind(), DirectoryNotEmpty | PermissionDenied) => Ok(()),
        result => result.or_else(ignore_not_found),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use nix::unistd::geteuid;

    use super::*;

    fn create_remover(uid: u32) -> OwnedFileRemover {
        OwnedFileRemover {
            uid,
            skipped_directory: None,
            searches_foreign_directories: true,
            rejects_foreign_files: false,
        }
    }

    #[test]
    fn removes_deep_and_unreadable_directories_without_following_symlinks() {
        let directory = tempfile::tempdir().unwrap();
        let [tree, target, link] =
            ["tree", "target", "link"].map(|name| directory.path().join(name));
        fs::create_dir_all(tree.join("unreadable/inside")).unwrap();
        fs::set_permissions(tree.join("unreadable"), Permissions::from_mode(0o000)).unwrap();
        fs::create_dir_all(target.join("inside")).unwrap();
        symlink(&target, &link).unwrap();
        let mut deepest = open_pinned_directory(&tree).unwrap();
        for _ in 0..MAX_OPEN_DEPTH * 4 {
            symlink(&target, deepest.1.join("link")).unwrap();
            fs::create_dir(deepest.1.join("sibling")).unwrap();
            fs::create_dir(deepest.1.join("child")).unwrap();
            deepest = open_pinned_directory(&deepest.1.join("child")).unwrap();
        }
        for root in [&tree, &link] {
            create_remover(geteuid().as_raw()).remove_files(root).unwrap();
        }
        assert_eq!(fs::read_dir(&tree).unwrap().count(), 0);
        assert!(target.join("inside").exists());
    }

    #[test]
    fn keeps_files_of_other_owners_and_skipped_directory() {
        let directory = tempfile::tempdir().unwrap();
        let (subdirectory, uid) = (directory.path().join("subdirectory"), geteuid().as_raw());
        fs::create_dir(&subdirectory).unwrap();
        fs::write(subdirectory.join("file"), "").unwrap();
        let skipped_directory = Some(get_file_id(&fs::metadata(&subdirectory).unwrap()));
        let skipping_remover = OwnedFileRemover { skipped_directory, ..create_remover(uid) };
        for remover in [create_remover(uid + 1), skipping_remover] {
            remover.remove_files(directory.path()).unwrap();
            assert!(subdirectory.join("file").exists());
        }
    }
}
