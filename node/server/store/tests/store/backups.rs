//! Tests of store archives: backup, restore and the start of a new replica.

use std::sync::atomic::{AtomicBool, Ordering};

use hansa_model::{DurationMs, Epoch, ReplicaId, RequestError};
use hansa_replica::ReplicaStorage;
use hansa_store::{ReplicaStorageError, Store, StoreArchive};
use tempfile::{TempDir, tempdir};

use crate::single_replica::{NOW, SingleReplica};

fn create_backup(driver: &SingleReplica) -> Vec<u8> {
    let mut backup = Vec::new();
    driver.replica.get_storage().create_reader().export_archive(b"keys", &mut backup).unwrap();
    backup
}

fn restore_backup(mut backup: &[u8]) -> Result<(SingleReplica, TempDir), ReplicaStorageError> {
    let (directory, later) = (tempdir().unwrap(), NOW.wall + DurationMs::from_secs(60));
    let archive = StoreArchive::from_reader(directory.path(), &mut backup)?;
    assert_eq!(archive.attachment(), b"keys");
    Ok((
        SingleReplica::from_store(
            Store::from_backup(directory.path(), archive, Epoch::new(later, 7), later)?,
            3000,
        )?,
        directory,
    ))
}

#[test]
fn restore_keeps_backed_up_jobs_and_reuses_no_job_number() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::create(directory.path());
    let ids = driver.populate_jobs(40);
    let backup = create_backup(&driver);
    let later = driver.submit_job(100);

    let (mut restored, _directory) = restore_backup(&backup).unwrap();
    assert!(restored.replica.get_site().get_epoch() > driver.replica.get_site().get_epoch());
    restored.assert_populated(&ids);
    assert_eq!(restored.get_status(&later), Err(RequestError::UnknownJob(later.clone())));
    assert!(restored.submit_job(101).number > later.number);
}

#[test]
fn backups_are_consistent_during_writes_and_compaction() {
    let (directory, is_done) = (tempdir().unwrap(), AtomicBool::new(false));
    let mut driver = SingleReplica::create(directory.path());
    let (ids, reader) = (driver.populate_jobs(4), driver.replica.get_storage().create_reader());
    std::thread::scope(|scope| {
        let backups = scope.spawn(|| {
            let backups = [(); 8].map(|()| {
                let mut backup = Vec::new();
                reader.export_archive(b"keys", &mut backup).map(|()| backup)
            });
            is_done.store(true, Ordering::Relaxed);
            backups
        });
        for key in (100..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let id = driver.submit_job(key);
            driver.delete_job(&id);
        }
        for backup in backups.join().unwrap() {
            restore_backup(&backup.unwrap()).unwrap().0.assert_populated(&ids);
        }
    });
}

#[test]
fn truncated_or_modified_backup_is_rejected() {
    let directory = tempdir().unwrap();
    let backup = create_backup(&SingleReplica::create(directory.path()));
    for offset in (0..40).chain((40..backup.len()).step_by(4999)).chain([backup.len() - 1]) {
        let mut changed = backup.clone();
        changed[offset] ^= 0x40;
        for invalid in [&changed, &backup[..offset]] {
            let error = restore_backup(invalid).err().unwrap();
            assert!(
                matches!(
                    error,
                    ReplicaStorageError::InvalidArchive(_) | ReplicaStorageError::Version { .. }
                ),
                "{error}"
            );
        }
    }
}

#[test]
fn open_store_can_be_replaced_from_archive() {
    let (source_dir, directory) = (tempdir().unwrap(), tempdir().unwrap());
    let mut source = SingleReplica::create(source_dir.path());
    let create_archive = |source: &SingleReplica| {
        StoreArchive::from_reader(directory.path(), &mut &create_backup(source)[..]).unwrap()
    };
    let mut store =
        Store::from_join_archive(directory.path(), create_archive(&source), ReplicaId(2)).unwrap();
    assert_eq!(store.read_metadata().unwrap().id, ReplicaId(2));

    let ids = source.populate_jobs(40);
    store.replace_contents(&create_archive(&source).into()).unwrap();
    drop(store);
    SingleReplica::open(directory.path()).unwrap().assert_populated(&ids);
}
