//! The receiver's state for one file, from its file list entry to its rename.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use blake3::Hasher;
use hansa_model::Digest;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;

use crate::append::append_once;
use crate::conflicts::{ConflictDetector, EntryContent};
use crate::protocol::{FileMetadata, FileRequest, Hash, hash_prefix};
use crate::sync::{GroupSyncer, start_writeback};
use crate::tree::{TargetPath, WriteMode};
use crate::{Fingerprint, ReceiveOptions, TransferReport, partial};

/// The number of bytes written before writeback to disk is started.
const WRITEBACK_BYTES: u64 = 8 << 20;

pub struct IncomingFile {
    pub target: TargetPath,
    pub size: u64,
    attributes: FileMetadata,
    partial_path: PathBuf,
    storage: FileStorage,
    /// The hash of the bytes received so far.
    hasher: Hasher,
}

/// Where the bytes received so far are stored.
enum FileStorage {
    Nothing,
    Partial(File),
    /// The destination itself, whose metadata suggests that an earlier try completed it.
    Finished(File),
    Device(File),
}

impl IncomingFile {
    pub fn new(target: TargetPath, size: u64, attributes: FileMetadata, key: &str) -> Self {
        let partial_path = partial::get_partial_path(key, target.item_index, &target.path);
        Self {
            target,
            size,
            attributes,
            partial_path,
            storage: FileStorage::Nothing,
            hasher: Hasher::new(),
        }
    }

    /// Builds the request for this file from the data that earlier tries received. The destination
    /// is reused only if `is_first`, meaning that no earlier file in the list has the same path and
    /// could replace it.
    pub fn build_request(&mut self, is_first: bool) -> io::Result<FileRequest> {
        if self.target.write_mode == WriteMode::InPlace {
            self.storage = FileStorage::Device(self.open_device()?);
        } else if let Some(file) = partial::reopen_partial_file(&self.partial_path)? {
            self.hasher = hash_prefix(&file, file.metadata()?.len().min(self.size))?;
            self.storage = FileStorage::Partial(file);
        } else if let Some(file) = self.open_if_finished()?.filter(|_| is_first) {
            self.hasher = hash_prefix(&file, self.size)?;
            self.storage = FileStorage::Finished(file);
        }
        Ok(match self.get_received_bytes() {
            0 => FileRequest::All,
            length => FileRequest::Resume { length, hash: self.hasher.finalize().into() },
        })
    }

    pub fn get_received_bytes(&self) -> u64 {
        self.hasher.count()
    }

    pub fn compute_fingerprint(&self) -> Fingerprint {
        Fingerprint {
            size: self.size,
            attributes: self.attributes,
            hash: self.hasher.finalize().into(),
        }
    }

    pub fn is_complete(&self, hash: Hash) -> bool {
        self.get_received_bytes() == self.size && self.hasher.finalize() == hash
    }

    /// Prepares to write after the bytes already received, or from the start if `resume` is false.
    pub fn begin_write(&mut self, resume: bool) -> io::Result<()> {
        if !resume {
            self.hasher.reset();
        }
        match &mut self.storage {
            FileStorage::Device(_) => {}
            FileStorage::Finished(_) if resume => {}
            FileStorage::Partial(file) => {
                file.set_len(self.hasher.count())?;
                file.seek(io::SeekFrom::End(0))?;
            }
            FileStorage::Nothing | FileStorage::Finished(_) => {
                self.storage =
                    FileStorage::Partial(partial::create_partial_file(&self.partial_path)?);
            }
        }
        Ok(())
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        let stride_start = |byte_count| byte_count - byte_count % WRITEBACK_BYTES;
        let previous_boundary = stride_start(self.get_received_bytes());
        let writeback_range = previous_boundary..stride_start(self.hasher.update(data).count());
        match &mut self.storage {
            FileStorage::Partial(file) if !writeback_range.is_empty() => {
                file.write_all(data).map(|()| start_writeback(file, writeback_range))
            }
            FileStorage::Partial(file) | FileStorage::Device(file) => file.write_all(data),
            FileStorage::Nothing | FileStorage::Finished(_) => {
                Err(io::ErrorKind::InvalidData.into())
            }
        }
    }

    /// Sets the mode and mtime of the complete file.
    pub fn apply_metadata(&self) -> io::Result<()> {
        if let FileStorage::Partial(file) = &self.storage {
            file.set_permissions(Permissions::from_mode(self.attributes.get_permissions()))?;
            futimens(file, &TimeSpec::UTIME_OMIT, &self.attributes.get_mtime())?;
        }
        Ok(())
    }

    pub fn check_conflicts(
        &self,
        conflict_detector: &mut ConflictDetector<'_>,
        report: &mut TransferReport,
    ) -> io::Result<()> {
        if self.target.write_mode == WriteMode::InPlace {
            return Ok(());
        }
        let content = EntryContent::File(self.hasher.finalize().into());
        conflict_detector.register_entry(
            &self.target,
            content,
            matches!(self.storage, FileStorage::Finished(_)),
            report,
        )
    }

    /// Syncs the complete file and only then renames it to its destination, or appends it there.
    pub fn commit_file(
        &self,
        syncer: &mut GroupSyncer,
        options: &ReceiveOptions,
    ) -> io::Result<()> {
        match &self.storage {
            FileStorage::Partial(_) if let Some(marker) = self.get_append_marker(options) => {
                let mode = self.attributes.get_permissions();
                append_once(&self.partial_path, &self.target.path, &marker, mode)?;
                fs::remove_file(&self.partial_path)
            }
            FileStorage::Partial(file) => {
                syncer.sync_entry(file)?;
                options.replace_file(&self.partial_path, &self.target.path)
            }
            FileStorage::Finished(file) => syncer.sync_entry(file),
            FileStorage::Nothing | FileStorage::Device(_) => Ok(()),
        }
    }

    /// The marker's name depends on the file's content and mtime, so that each run of a job has its
    /// own.
    pub fn get_append_marker(&self, options: &ReceiveOptions) -> Option<PathBuf> {
        (self.target.write_mode == WriteMode::Append).then(|| {
            let key = Digest::from_value(&(&options.key, self.compute_fingerprint())).to_string();
            partial::get_partial_path(&key, self.target.item_index, &self.target.path)
        })
    }

    /// Removes the partial file of a failed transfer.
    pub fn discard_partial_file(&self) {
        if let FileStorage::Partial(_) = self.storage {
            let _ = fs::remove_file(&self.partial_path);
        }
    }

    fn open_device(&self) -> io::Result<File> {
        // With O_NONBLOCK, opening a FIFO with no reader fails instead of blocking forever.
        let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let file =
            File::options().write(true).custom_flags(flags.bits()).open(&self.target.path)?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
        Ok(file)
    }

    /// Opens the destination only if its size, mode and mtime match, so its hash is revealed only
    /// to a sender that knows them. Compares whole seconds, because some filesystems drop the
    /// fraction.
    fn open_if_finished(&self) -> io::Result<Option<File>> {
        let Ok(metadata) = fs::symlink_metadata(&self.target.path) else { return Ok(None) };
        if metadata.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let has_same_metadata = self.target.write_mode == WriteMode::Replace
            && metadata.is_file()
            && metadata.len() == self.size
            && metadata.mtime() == self.attributes.get_mtime().tv_sec()
            && FileMetadata::from_metadata(&metadata).get_permissions()
                == self.attributes.get_permissions();
        let mut options = File::options();
        options.read(true).custom_flags(OFlag::O_NOFOLLOW.bits());
        Ok(has_same_metadata.then(|| options.open(&self.target.path).ok()).flatten())
    }
}
