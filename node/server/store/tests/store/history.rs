//! Tests of log compaction and of the history tables that operators query.

use std::path::Path;
use std::sync::Arc;

use hansa_api::{Response, UserRequest};
use hansa_model::limits::MAX_SCRIPT_BYTES;
use hansa_model::{
    AttemptId, DurationMs, EquivalenceClass, FileAccess, Payload, Program, RequestError,
    ResourceUsage, TimestampMs,
};
use hansa_replica::ReplicaStorage;
use hansa_site::{AccountingRecord, StoreWrite};
use rusqlite::types::FromSql;
use tempfile::tempdir;

use crate::single_replica::{NOW, SingleReplica, copy_files, create_script, create_submit_request};

fn query_value<T: FromSql>(directory: &Path, sql: &str) -> T {
    let db = rusqlite::Connection::open(directory.join("site.db")).unwrap();
    db.query_row(sql, [], |row| row.get(0)).unwrap()
}

#[test]
fn log_is_compacted_and_replay_writes_no_duplicate_rows() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::create(directory.path());
    let ids = driver.populate_jobs(200);
    assert!(query_value::<u64>(directory.path(), "SELECT count(*) FROM log") < 150);
    let snapshots =
        std::fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(snapshots.filter(|name| name.to_string_lossy().starts_with("snapshot")).count(), 1);

    let crashed_copy = copy_files(directory.path());
    for _ in 0..2 {
        SingleReplica::open(crashed_copy.path()).unwrap().assert_populated(&ids);
        assert_eq!(query_value::<u64>(crashed_copy.path(), "SELECT count(*) FROM jobs"), 100);
        assert_eq!(query_value::<u64>(crashed_copy.path(), "SELECT sum(count) FROM verdicts"), 200);
    }
}

#[test]
fn batch_reads_own_writes_and_uses_one_log_entry() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::create(directory.path());
    driver.flush_batch().unwrap();
    let before = driver.replica.get_applied_index();
    driver.queue_request(create_submit_request(1, create_script(1)));
    let payload = driver.send_request(UserRequest::Payload("1".parse().unwrap())).unwrap();
    assert!(matches!(payload, Ok(Response::Payload(payload)) if payload == create_script(1)));
    assert_eq!(driver.replica.get_applied_index(), before + 1);
}

#[test]
fn max_size_script_spans_entries_and_survives_restart() {
    let directory = tempdir().unwrap();
    let program =
        Program::Script { text: vec![b'#'; MAX_SCRIPT_BYTES].into(), arguments: Vec::new() };
    let large = Arc::new(Payload { program, environment: Default::default() });
    let store = hansa_store::Store::create_for_site(
        directory.path(),
        &crate::single_replica::create_site(),
    )
    .unwrap();
    SingleReplica::from_store(store, usize::MAX)
        .unwrap()
        .send_request(create_submit_request(1, large.clone()))
        .unwrap()
        .unwrap();
    assert!(
        query_value::<usize>(directory.path(), "SELECT max(length(sealed)) FROM log")
            < (1 << 20) + 100
    );
    let payload = SingleReplica::open(directory.path())
        .unwrap()
        .send_request(UserRequest::Payload("1".parse().unwrap()));
    assert!(matches!(payload, Ok(Ok(Response::Payload(payload))) if payload == large));
}

#[test]
fn views_show_jobs_and_usage_and_late_result_replaces_row() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::create(directory.path());
    let id = driver.populate_jobs(1).remove(0);
    let job = driver.get_status(&id).unwrap();
    let mut request = job.spec.request.clone();
    request.chunks[0].ncpus = 4;
    request.chunks[0].mem.0 = u64::MAX;
    let class = EquivalenceClass {
        owner: job.owner,
        group: None,
        project: None,
        queue: "local".parse().unwrap(),
        priority: 0,
        request,
        file_access: FileAccess::OriginOnly,
        has_stage_in: false,
        version: hansa_model::Version::FIRST,
    };
    let record = AccountingRecord {
        attempt: AttemptId { job: id, epoch: driver.replica.get_site().get_epoch(), serial: 1 },
        class: Arc::new(class),
        exec_site: "praha".parse().unwrap(),
        submitted: Some(NOW.wall),
        ended: NOW.wall,
        usage: ResourceUsage { walltime: DurationMs::from_secs(1800), ..ResourceUsage::default() },
        exit_status: Some(0),
        blocked: None,
    };
    let (store, write) =
        (driver.replica.get_storage_mut(), StoreWrite::Accounting(Box::new(record.clone())));
    store.write_batch(&store.read_metadata().unwrap(), &[], &[write.clone(), write]).unwrap();

    let sql = "SELECT id || ' ' || owner || ' ' || finished FROM jobs WHERE task IS NULL";
    assert_eq!(
        query_value::<String>(directory.path(), sql),
        "1.brno root@brno 2027-01-15 08:00:00"
    );
    let sql = "SELECT month || ' ' || exec_site || ' ' || cpu_hours FROM usage";
    assert_eq!(query_value::<String>(directory.path(), sql), "2027-01 praha 2.0");
    assert_eq!(query_value::<f64>(directory.path(), "SELECT walltime_s FROM attempts"), 1800.0);
    let mut attempts = Vec::new();
    store.create_reader().visit_attempts(TimestampMs(0), |record| attempts.push(record)).unwrap();
    assert_eq!(attempts, [record]);
    assert_eq!(store.create_reader().count_verifier_results().unwrap()[0].month, "2027-01");
}

#[test]
fn pruning_deletes_only_rows_older_than_cutoff() {
    let directory = tempdir().unwrap();
    let mut driver = SingleReplica::create(directory.path());
    let ids = driver.populate_jobs(4);
    assert!(!driver.replica.get_storage_mut().prune_history(NOW.wall).unwrap());
    driver.assert_populated(&ids);
    while driver.replica.get_storage_mut().prune_history(NOW.wall + DurationMs(1)).unwrap() {}
    assert_eq!(driver.get_status(&ids[0]), Err(RequestError::UnknownJob(ids[0].clone())));
    assert!(driver.get_status(&ids[1]).is_ok());
    assert!(
        driver.replica.get_storage().create_reader().count_verifier_results().unwrap().is_empty()
    );
}
