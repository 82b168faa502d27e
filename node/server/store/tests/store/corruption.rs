//! Tests that a full disk, a failed sync, a torn write or corruption never causes a false
//! acknowledgement.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hansa_model::JobNumber;
use hansa_store::{ReplicaStorageError, Store};
use tempfile::tempdir;

use crate::single_replica::{
    SingleReplica, copy_files, create_script, create_site, create_submit_request,
};

/// Makes system call `number` fail with `errno` from now on, in this thread only.
fn fail_system_call(number: libc::c_long, errno: i32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut instructions = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, 1, number as u32),
        instruction(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        instruction(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program =
        libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    // SAFETY: `program` and its instructions outlive the calls, and the kernel copies them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

fn assert_stops_without_acknowledging(system_call: libc::c_long, errno: i32, message: &str) {
    let directory = tempdir().unwrap();
    let run_scenario = || {
        let mut driver = SingleReplica::create(directory.path());
        let ids = driver.populate_jobs(10);
        fail_system_call(system_call, errno);
        let error =
            driver.send_request(create_submit_request(100, create_script(100))).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
        assert_eq!(driver.send_request(hansa_api::UserRequest::Server).unwrap_err(), error);
        assert!(driver.responses.is_empty());
        ids
    };
    let ids = std::thread::scope(|scope| scope.spawn(run_scenario).join().unwrap());
    let mut driver = SingleReplica::open(directory.path()).unwrap();
    driver.assert_populated(&ids);
    assert_eq!(driver.submit_job(100).number, JobNumber(11), "the retry creates exactly one job");
}

#[test]
fn full_disk_stops_replica_without_acknowledgement() {
    assert_stops_without_acknowledging(libc::SYS_pwrite64, libc::ENOSPC, "disk is full");
}

#[test]
fn failed_sync_stops_replica_without_acknowledgement() {
    assert_stops_without_acknowledging(libc::SYS_fdatasync, libc::EIO, "Input/output error");
}

#[test]
fn torn_last_write_is_discarded_atomically() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::from_store(
        Store::create_for_site(directory.path(), &create_site()).unwrap(),
        usize::MAX,
    )
    .unwrap();
    let ids = driver.populate_jobs(6);
    let before = copy_files(directory.path());
    driver.submit_job(100);
    let wal = fs::read(directory.path().join("site.db-wal")).unwrap();
    let previous_length = fs::read(before.path().join("site.db-wal")).unwrap().len();
    assert!(previous_length < wal.len());
    for length in (previous_length..wal.len()).step_by(3001) {
        let torn = copy_files(before.path());
        fs::write(torn.path().join("site.db-wal"), &wal[..length]).unwrap();
        let mut driver = SingleReplica::open(torn.path()).unwrap();
        driver.assert_populated(&ids);
        assert_eq!(driver.submit_job(100).number, JobNumber(7));
    }
}

fn flip_byte(path: &Path, select_offset: impl Fn(&[u8]) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let offset = select_offset(&bytes);
    bytes[offset] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

fn assert_corrupt<T>(result: Result<T, ReplicaStorageError>, cause: &str) {
    let message = result.err().expect("the corruption is detected").to_string();
    assert!(message.contains("is damaged") && message.contains(cause), "{message}");
}

#[test]
fn wal_corruption_is_distinguished_from_torn_tail() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::create(directory.path());
    driver.populate_jobs(6);
    let corrupted = copy_files(directory.path());
    flip_byte(&corrupted.path().join("site.db-wal"), |bytes| bytes.len() / 2);
    assert_corrupt(SingleReplica::open(corrupted.path()), "has lost its last");
}

#[test]
fn corrupt_or_missing_snapshot_stops_replica() {
    let directory = tempdir().unwrap();
    drop(Store::create_for_site(directory.path(), &create_site()).unwrap());
    flip_byte(&directory.path().join("snapshot-1"), |bytes| bytes.len() / 2);
    assert_corrupt(
        SingleReplica::open(directory.path()),
        "the snapshot does not match its checksum",
    );
    fs::remove_file(directory.path().join("snapshot-1")).unwrap();
    assert_corrupt(SingleReplica::open(directory.path()), "missing");
}

#[test]
fn corrupt_row_stops_replica_before_response() {
    let directory = tempdir().unwrap();
    let store = Store::create_for_site(directory.path(), &create_site()).unwrap();
    let ids = SingleReplica::from_store(store, usize::MAX).unwrap().populate_jobs(2);
    let query_after_sql = |sql: &str| {
        let copy = copy_files(directory.path());
        rusqlite::Connection::open(copy.path().join("site.db")).unwrap().execute(sql, []).unwrap();
        let mut driver = SingleReplica::open(copy.path())?;
        driver.send_request(hansa_api::UserRequest::Status(vec![ids[0].clone().into()]))?.unwrap();
        driver.send_request(hansa_api::UserRequest::Payload(ids[1].clone().into()))
    };
    assert_corrupt(
        query_after_sql("UPDATE log SET sealed = x'00' WHERE position = 3"),
        "entry 3 of the log",
    );
    assert_corrupt(query_after_sql("DELETE FROM log WHERE position = 3"), "entry 3 is missing");
    assert_corrupt(
        query_after_sql("UPDATE ledger SET sealed = substr(sealed, 2)"),
        "the Raft metadata",
    );
    assert_corrupt(query_after_sql("UPDATE job SET sealed = substr(sealed, 2)"), "a finished job");
    assert_corrupt(
        query_after_sql("UPDATE payload SET sealed = substr(sealed, 2)"),
        "a job's script",
    );
}

#[test]
fn overwritten_or_emptied_database_stops_replica() {
    for (content, cause) in [(vec![7; 8192], "not a database"), (Vec::new(), "has lost its last")] {
        let directory = tempdir().unwrap();
        SingleReplica::create(directory.path()).populate_jobs(2);
        fs::write(directory.path().join("site.db"), content).unwrap();
        assert_corrupt(SingleReplica::open(directory.path()), cause);
    }
}

#[test]
fn store_directory_is_private_locked_and_initialized_once() {
    let parent = tempdir().unwrap();
    let directory = parent.path().join("store");
    assert!(matches!(Store::open(&directory), Err(ReplicaStorageError::NotInitialized(_))));
    let mut driver = SingleReplica::create(&directory);
    driver.populate_jobs(20);
    assert!(matches!(Store::open(&directory), Err(ReplicaStorageError::InUse(_))));
    for path in fs::read_dir(&directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([directory.clone()])
    {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    drop(driver);
    assert!(matches!(
        Store::create_for_site(&directory, &create_site()),
        Err(ReplicaStorageError::AlreadyInitialized(_))
    ));
}
