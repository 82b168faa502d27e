//! The replica's handle on its store directory, and the only writer of the database.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hansa_model::{Digest, Epoch, JobNumber, JobStatus, Payload, TimestampMs, Version};
use hansa_replica::{
    LogEntry, RaftMetadata, ReplicaId, ReplicaStorage, ReplicaStorageError, StoredSnapshot,
};
use hansa_site::{FinalStatus, JobScan, Site, StatusQuery, StoreWrite};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, TransactionBehavior};
use tempfile::TempDir;

use crate::error::{StoreError, check_version, with_path_context};
use crate::files::{self, DATABASE_FILE, LockFile, WAL_FILE};
use crate::{StoreArchive, StoreReader, history, log};

/// The `user_version` of a database that contains no site yet.
const UNINITIALIZED_VERSION: Version = Version(0);

pub struct Store {
    db: Connection,
    directory: PathBuf,
    /// The write-ahead log. SQLite commits without a sync, so `wal` is synced when the replica
    /// requests a sync.
    wal: File,
    lock: LockFile,
    /// The database's `user_version`. It tracks the metadata's version, so that an older release
    /// rejects the database before reading it.
    version: Version,
    /// The total number of writes to the database.
    write_count: u64,
    /// The log entries up to `compacted_index` are deleted.
    compacted_index: u64,
    /// The snapshot that the metadata references now, and the one that it referenced at the last
    /// sync.
    snapshot_index: u64,
    synced_snapshot_index: u64,
    /// Removes an unpacked archive's directory on drop. Declared last, so that the database closes
    /// first.
    pub(crate) temp_directory: Option<TempDir>,
}

impl Store {
    /// Initializes `directory` as the only replica of a new `site`.
    pub fn create_for_site(directory: &Path, site: &Site) -> Result<Self, ReplicaStorageError> {
        let mut store = Self::open_uninitialized(directory)?;
        let temp_directory =
            with_path_context(directory, || Ok(files::create_temp_directory(directory)?))?;
        let mut temp_store = Self::connect_database(temp_directory.path())?;
        with_path_context(directory, || {
            temp_store.db.execute_batch(include_str!("schema.sql"))?;
            migrate_schema(&temp_store.db)
        })?;
        hansa_replica::bootstrap_storage(&mut temp_store, site)?;
        store.replace_contents(&temp_store)?;
        Ok(store)
    }

    /// Initializes `directory` as replica `id`, from an `archive` taken after that replica was
    /// added.
    pub fn from_join_archive(
        directory: &Path,
        archive: StoreArchive,
        id: ReplicaId,
    ) -> Result<Self, ReplicaStorageError> {
        Self::install_archive(directory, archive, |temp_store| {
            hansa_replica::prepare_joined_storage(temp_store, id)
        })
    }

    /// Initializes `directory` as the only replica of the site in a backup `archive`, in a new
    /// `epoch`.
    pub fn from_backup(
        directory: &Path,
        archive: StoreArchive,
        epoch: Epoch,
        now: TimestampMs,
    ) -> Result<Self, ReplicaStorageError> {
        Self::install_archive(directory, archive, |temp_store| {
            hansa_replica::prepare_restored_storage(temp_store, epoch, now)
        })
    }

    /// Runs `prepare` on `archive` and installs it in `directory`. A crash leaves `directory`
    /// uninitialized, never with the unprepared archive.
    fn install_archive(
        directory: &Path,
        archive: StoreArchive,
        prepare: impl FnOnce(&mut Self) -> Result<(), ReplicaStorageError>,
    ) -> Result<Self, ReplicaStorageError> {
        let (mut store, mut temp_store) =
            (Self::open_uninitialized(directory)?, Self::from(archive));
        prepare(&mut temp_store)?;
        store.replace_contents(&temp_store)?;
        Ok(store)
    }

    fn open_uninitialized(directory: &Path) -> Result<Self, ReplicaStorageError> {
        with_path_context(directory, || Ok(files::create_private_directory(directory)?))?;
        let store = Self::connect_database(directory)?;
        match store.version {
            UNINITIALIZED_VERSION => Ok(store),
            _ => Err(ReplicaStorageError::AlreadyInitialized(directory.display().to_string())),
        }
    }

    pub fn open(directory: &Path) -> Result<Self, ReplicaStorageError> {
        let build_not_initialized_error =
            || ReplicaStorageError::NotInitialized(directory.display().to_string());
        if !with_path_context(directory, || Ok(directory.join(DATABASE_FILE).try_exists()?))? {
            return Err(build_not_initialized_error());
        }
        let mut store = Self::connect_database(directory)?;
        let (stored_version, synced_count) = (store.version, store.lock.read_synced_count());
        if stored_version == UNINITIALIZED_VERSION && synced_count == 0 {
            return Err(build_not_initialized_error());
        }
        with_path_context(directory, || {
            if stored_version != UNINITIALIZED_VERSION {
                check_version(stored_version)?;
                (_, store.write_count) = log::read_metadata(&store.db)?;
            }
            if store.write_count < synced_count {
                let cause = format!(
                    "the database has lost its last {} writes",
                    synced_count - store.write_count
                );
                return Err(StoreError::Corrupt(cause));
            }
            migrate_schema(&store.db)?;
            // After a failed sync, pages can be in the page cache but not on disk, so rewrite them.
            store.db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?;
            Ok(files::remove_temp_directories(directory)?)
        })?;
        Ok(store)
    }

    fn connect_database(directory: &Path) -> Result<Self, ReplicaStorageError> {
        let lock = LockFile::acquire_lock(directory)?;
        with_path_context(directory, || {
            // SQLite creates its other files with the mode of `DATABASE_FILE`.
            files::open_private_file(&directory.join(DATABASE_FILE))?;
            let db = Connection::open(directory.join(DATABASE_FILE))?;
            db.busy_timeout(Duration::from_secs(5))?;
            db.set_prepared_statement_cache_capacity(32);
            db.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                 PRAGMA journal_size_limit = 16777216; PRAGMA cell_size_check = ON;",
            )?;
            // The first read creates the write-ahead log, which then exists while `db` is open.
            let version = read_user_version(&db)?;
            let wal = File::open(directory.join(WAL_FILE))?;
            files::sync_directory(directory)?;
            let directory = directory.to_owned();
            let (write_count, compacted_index, snapshot_index, synced_snapshot_index) =
                (0, 0, 0, 0);
            let temp_directory = None;
            Ok(Self {
                db,
                directory,
                wal,
                lock,
                version,
                write_count,
                compacted_index,
                snapshot_index,
                synced_snapshot_index,
                temp_directory,
            })
        })
    }

    pub fn create_reader(&self) -> StoreReader {
        StoreReader::open(&self.directory)
    }

    /// Deletes one batch of history older than `before`. Call it again while it returns true.
    pub fn prune_history(&mut self, before: TimestampMs) -> Result<bool, ReplicaStorageError> {
        with_path_context(&self.directory, || history::prune_history(&self.db, before))
    }
}

fn migrate_schema(db: &Connection) -> Result<(), StoreError> {
    Ok(db.execute_batch(include_str!("schema_2.sql"))?)
}

pub(crate) fn read_user_version(db: &Connection) -> Result<Version, StoreError> {
    let found: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    Ok(Version(found.try_into().unwrap_or(u16::MAX)))
}

/// Copies a whole database in one transaction.
pub(crate) fn copy_all_pages(
    source: &Connection,
    destination: &mut Connection,
) -> Result<(), StoreError> {
    match Backup::new(source, destination)?.step(-1)? {
        StepResult::Done => Ok(()),
        _ => Err(StoreError::Io(std::io::ErrorKind::ResourceBusy.into())),
    }
}

impl ReplicaStorage for Store {
    fn read_metadata(&self) -> Result<RaftMetadata, ReplicaStorageError> {
        with_path_context(&self.directory, || Ok(log::read_metadata(&self.db)?.0))
    }

    fn write_batch(
        &mut self,
        metadata: &RaftMetadata,
        entries: &[LogEntry],
        writes: &[StoreWrite],
    ) -> Result<(), ReplicaStorageError> {
        with_path_context(&self.directory, || {
            let db = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            self.write_count += 1;
            self.snapshot_index = metadata.snapshot_index;
            if self.version != metadata.version {
                db.pragma_update(None, "user_version", metadata.version.0)?;
                self.version = metadata.version;
            }
            log::write_metadata(&db, metadata, self.write_count)?;
            log::append_entries(&db, entries)?;
            if self.compacted_index < metadata.start.index
                && !log::compact_entries(&db, metadata.start.index)?
            {
                self.compacted_index = metadata.start.index;
            }
            for write in writes {
                history::apply_write(&db, write)?;
            }
            Ok(db.commit()?)
        })
    }

    fn sync(&mut self) -> Result<(), ReplicaStorageError> {
        with_path_context(&self.directory, || {
            self.wal.sync_data()?;
            self.lock.write_synced_count(self.write_count)?;
            if self.synced_snapshot_index != self.snapshot_index {
                self.synced_snapshot_index = self.snapshot_index;
                files::remove_snapshots_before(&self.directory, self.snapshot_index)?;
            }
            Ok(())
        })
    }

    fn read_entries(
        &self,
        index: u64,
        max_bytes: usize,
    ) -> Result<Vec<LogEntry>, ReplicaStorageError> {
        with_path_context(&self.directory, || log::read_entries(&self.db, index, max_bytes))
    }

    fn read_snapshot(&self, index: u64) -> Result<StoredSnapshot, ReplicaStorageError> {
        files::load_snapshot(&self.directory, index)
    }

    fn save_snapshot(
        &mut self,
        stored_snapshot: &StoredSnapshot,
    ) -> Result<(), ReplicaStorageError> {
        files::save_snapshot(&self.directory, stored_snapshot)
    }

    fn replace_contents(&mut self, other: &Self) -> Result<(), ReplicaStorageError> {
        let metadata = other.read_metadata()?;
        self.save_snapshot(&other.read_snapshot(metadata.snapshot_index)?)?;
        (self.write_count, self.compacted_index, self.snapshot_index) =
            (self.write_count + 1, 0, metadata.snapshot_index);
        self.version = other.version;
        with_path_context(&self.directory, || {
            // The copy continues this directory's write count.
            log::write_metadata(&other.db, &metadata, self.write_count)?;
            copy_all_pages(&other.db, &mut self.db)?;
            migrate_schema(&self.db)?;
            Ok(self.db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?)
        })?;
        self.sync()
    }

    fn get_payload(&self, digest: &Digest) -> Result<Option<Arc<Payload>>, ReplicaStorageError> {
        with_path_context(&self.directory, || history::get_payload(&self.db, digest))
    }

    fn get_finished_job(
        &self,
        number: JobNumber,
        task: Option<u32>,
    ) -> Result<Option<JobStatus>, ReplicaStorageError> {
        with_path_context(&self.directory, || history::get_finished_job(&self.db, number, task))
    }

    fn get_final_statuses(
        &self,
        query: &StatusQuery,
    ) -> Result<Vec<FinalStatus>, ReplicaStorageError> {
        with_path_context(&self.directory, || history::get_final_statuses(&self.db, query))
    }

    fn scan_finished_jobs(&self, scan: JobScan) -> Result<Vec<JobStatus>, ReplicaStorageError> {
        with_path_context(&self.directory, || history::scan_finished_jobs(&self.db, scan))
    }
}
