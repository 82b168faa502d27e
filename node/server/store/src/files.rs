//! The files in a store's directory, all readable only by the server's account.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use hansa_replica::{ReplicaStorageError, StoredSnapshot};
use tempfile::TempDir;

use crate::checksum::{decode_checksummed, encode_checksummed};
use crate::error::{StoreError, with_path_context};

pub(crate) const DATABASE_FILE: &str = "site.db";
pub(crate) const WAL_FILE: &str = "site.db-wal";
const LOCK_FILE: &str = "lock";
const SNAPSHOT_PREFIX: &str = "snapshot-";
const TEMP_DIRECTORY_PREFIX: &str = "scratch-";
/// A snapshot is synced in chunks of `SNAPSHOT_SYNC_BYTES`, which bounds how long it can delay a
/// log sync.
const SNAPSHOT_SYNC_BYTES: usize = 4 << 20;

pub(crate) fn create_private_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o700))?;
    sync_directory(&directory.join(".."))
}

pub(crate) fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Opens `path`, creating it with mode 0600 if it does not exist.
pub(crate) fn open_private_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Creates a temporary directory on the store's filesystem.
pub(crate) fn create_temp_directory(directory: &Path) -> io::Result<TempDir> {
    let permissions = Permissions::from_mode(0o700);
    tempfile::Builder::new()
        .prefix(TEMP_DIRECTORY_PREFIX)
        .permissions(permissions)
        .tempdir_in(directory)
}

/// Removes the temporary directories left by a crash.
pub(crate) fn remove_temp_directories(directory: &Path) -> io::Result<()> {
    for (path, _) in list_entries_with_prefix(directory, TEMP_DIRECTORY_PREFIX)? {
        fs::remove_dir_all(path)?;
    }
    Ok(())
}

/// Returns the entries whose names start with `prefix`, each with the remainder of its name.
fn list_entries_with_prefix(directory: &Path, prefix: &str) -> io::Result<Vec<(PathBuf, String)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if let Some(suffix) = entry.file_name().to_string_lossy().strip_prefix(prefix) {
            found.push((entry.path(), suffix.to_owned()));
        }
    }
    Ok(found)
}

pub(crate) fn get_snapshot_path(directory: &Path, index: u64) -> PathBuf {
    directory.join(format!("{SNAPSHOT_PREFIX}{index}"))
}

pub(crate) fn save_snapshot(
    directory: &Path,
    stored_snapshot: &StoredSnapshot,
) -> Result<(), ReplicaStorageError> {
    let path = get_snapshot_path(directory, stored_snapshot.index);
    with_path_context(&path, || {
        let temp_directory = create_temp_directory(directory)?;
        let temp_path = temp_directory.path().join(SNAPSHOT_PREFIX);
        let mut file = open_private_file(&temp_path)?;
        for chunk in encode_checksummed(stored_snapshot).chunks(SNAPSHOT_SYNC_BYTES) {
            file.write_all(chunk)?;
            file.sync_data()?;
        }
        fs::rename(temp_path, &path)?;
        Ok(sync_directory(directory)?)
    })
}

pub(crate) fn load_snapshot(
    directory: &Path,
    index: u64,
) -> Result<StoredSnapshot, ReplicaStorageError> {
    let path = get_snapshot_path(directory, index);
    with_path_context(&path, || match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(StoreError::Corrupt("the file is missing".into()))
        }
        bytes => decode_checksummed(&bytes?, "the snapshot"),
    })
}

pub(crate) fn remove_snapshots_before(directory: &Path, index: u64) -> io::Result<()> {
    let snapshots = list_entries_with_prefix(directory, SNAPSHOT_PREFIX)?.into_iter();
    let old = snapshots.filter(|(_, number)| {
        number.parse().is_ok_and(|snapshot_index: u64| snapshot_index < index)
    });
    for (path, _) in old {
        let file = File::open(&path)?;
        fs::remove_file(path)?;
        // Freeing a large file is slow and happens on close, so close it on another thread.
        _ = thread::Builder::new().spawn(move || drop(file));
    }
    Ok(())
}

/// Excludes other servers from the directory, and records the number of synced writes.
///
/// SQLite treats any corruption in its write-ahead log as a torn tail, and silently drops the
/// remainder. The count distinguishes the two cases. It is never synced itself, so it can only be
/// too low.
pub(crate) struct LockFile(File);

impl LockFile {
    pub fn acquire_lock(directory: &Path) -> Result<Self, ReplicaStorageError> {
        let file =
            with_path_context(directory, || Ok(open_private_file(&directory.join(LOCK_FILE))?))?;
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => {
                Err(ReplicaStorageError::InUse(directory.display().to_string()))
            }
            Err(TryLockError::Error(error)) => with_path_context(directory, || Err(error.into())),
        }
    }

    pub fn read_synced_count(&self) -> u64 {
        let mut stored = [0; 12];
        let is_read = self.0.read_exact_at(&mut stored, 0).is_ok();
        let write_count = u64::from_le_bytes(std::array::from_fn(|index| stored[index]));
        if is_read && encode_count(write_count) == stored { write_count } else { 0 }
    }

    pub fn write_synced_count(&self, write_count: u64) -> io::Result<()> {
        self.0.write_all_at(&encode_count(write_count), 0)
    }
}

/// Encodes `count` followed by its CRC-32. The length is fixed, so that it can be overwritten in
/// place.
fn encode_count(count: u64) -> Vec<u8> {
    let bytes = count.to_le_bytes();
    [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()
}
