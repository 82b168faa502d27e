//! Syncs written files and directories to disk, and surfaces every write error.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::{libc, unistd};

/// Groups of up to `MAX_INDIVIDUAL_SYNCS` files are synced file by file, so that a job's two output
/// files never wait for other jobs' writes to the same filesystem.
const MAX_INDIVIDUAL_SYNCS: usize = 8;

/// Starts writeback of a byte range, so that the disk keeps up with the network and the final sync
/// is short.
pub fn start_writeback(file: &File, bytes: Range<u64>) {
    let (start, length) = (bytes.start.cast_signed(), (bytes.end - bytes.start).cast_signed());
    // SAFETY: the call takes no pointer. It is only a hint, so its result is ignored.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Syncs `file` and closes a duplicate of its descriptor. Network filesystems may report an
/// exceeded quota at either step.
pub fn sync_file(file: &File) -> io::Result<()> {
    file.sync_all()?;
    Ok(unistd::close(file.try_clone()?)?)
}

/// Syncs a group of files or directories that have all been written.
///
/// A large group is first flushed with `syncfs`. Each file is still synced afterwards, because FUSE
/// ignores `syncfs`.
pub enum GroupSyncer {
    Individually,
    /// The `syncfs` result of each device flushed so far.
    ByFilesystem(BTreeMap<u64, nix::Result<()>>),
}

impl GroupSyncer {
    pub fn from_group_size(count: usize) -> Self {
        if count <= MAX_INDIVIDUAL_SYNCS {
            Self::Individually
        } else {
            Self::ByFilesystem(BTreeMap::new())
        }
    }

    pub fn sync_entry(&mut self, file: &File) -> io::Result<()> {
        if let Self::ByFilesystem(results) = self {
            (*results.entry(file.metadata()?.dev()).or_insert_with(|| unistd::syncfs(file)))?;
        }
        sync_file(file)
    }

    pub fn sync_directory(&mut self, path: &Path) -> io::Result<()> {
        match File::open(path) {
            // A write-only directory accepts files but cannot be opened, so sync all filesystems.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                unistd::sync();
                Ok(())
            }
            opened => self.sync_entry(&opened?),
        }
    }
}
