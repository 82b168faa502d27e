//! The hidden partial file beside a destination, which accumulates its bytes across tries.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hansa_model::Digest;
use nix::unistd::geteuid;

const PARTIAL_FILE_PREFIX: &str = ".hansa-partial-";
const PRIVATE_MODE: u32 = 0o600;

/// Whether `name` has the format of a partial file name. Such files are neither sent nor accepted.
pub fn is_reserved_name(name: &OsStr) -> bool {
    let stem = Path::new(name).file_stem().unwrap_or_default().as_bytes();
    stem.strip_prefix(PARTIAL_FILE_PREFIX.as_bytes()).is_some_and(|digest| {
        digest.len() == 2 * size_of::<Digest>() && digest.iter().all(u8::is_ascii_hexdigit)
    })
}

pub fn get_partial_path(key: &str, item_index: usize, destination: &Path) -> PathBuf {
    let name = destination.file_name().unwrap_or_default().as_bytes();
    destination.with_file_name(format!(
        "{PARTIAL_FILE_PREFIX}{}",
        Digest::from_value(&(key, item_index, name))
    ))
}

pub fn create_partial_file(path: &Path) -> io::Result<File> {
    lock_partial_file(
        File::options().write(true).create_new(true).mode(PRIVATE_MODE).open(path)?,
        path,
    )
}

/// Opens the partial file of an earlier try. Fails with `ResourceBusy` while that try is still
/// running.
pub fn reopen_partial_file(path: &Path) -> io::Result<Option<File>> {
    let metadata = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result?,
    };
    // In a shared directory, another user could have created the file to read the received data.
    if !metadata.is_file() || metadata.nlink() != 1 || metadata.uid() != geteuid().as_raw() {
        return fs::remove_file(path).map(|()| None);
    }
    // The partial file already has its final mode if the earlier try reached the sync.
    if metadata.mode() & PRIVATE_MODE != PRIVATE_MODE {
        fs::set_permissions(path, Permissions::from_mode(PRIVATE_MODE))?;
    }
    lock_partial_file(File::options().read(true).write(true).open(path)?, path).map(Some)
}

fn lock_partial_file(file: File, path: &Path) -> io::Result<File> {
    // Some cluster filesystems are mounted without lock support, and a transfer must still work
    // there.
    let is_locked = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let inode = file.metadata()?.ino();
    let was_renamed = !fs::symlink_metadata(path).is_ok_and(|metadata| metadata.ino() == inode);
    if is_locked || was_renamed { Err(io::ErrorKind::ResourceBusy.into()) } else { Ok(file) }
}
