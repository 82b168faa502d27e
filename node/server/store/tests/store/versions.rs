//! Tests of stores written by another release: newer stores, and stores whose log or policy no
//! longer applies.

use std::path::Path;

use hansa_api::{OperatorRequest, RpcResult, UserRequest};
use hansa_model::{Caller, JobNumber, Version, codec};
use hansa_replica::{LogEntry, ReplicaStorage};
use hansa_site::{LogRecord, RequestId, SiteEvent};
use hansa_store::{ReplicaStorageError, Store};
use tempfile::tempdir;

use crate::single_replica::{
    NOW, POLICY, SingleReplica, create_root_caller, create_script, create_site,
    create_site_with_policy, create_submit_request,
};

#[test]
fn newer_store_is_rejected_and_error_names_both_versions() {
    let directory = tempdir().unwrap();
    drop(Store::create_for_site(directory.path(), &create_site()).unwrap());
    let database = rusqlite::Connection::open(directory.path().join("site.db")).unwrap();
    database.pragma_update(None, "user_version", 99).unwrap();
    let message = Store::open(directory.path()).err().unwrap().to_string();
    let expected = format!("version 99, and this program reads versions 1 to {}", Version::CURRENT);
    assert!(message.contains(&expected), "{message}");
}

#[test]
fn store_and_backup_record_raised_format_version() {
    let directory = tempdir().unwrap();
    let mut backup = Vec::new();
    let driver = SingleReplica::create(directory.path());
    driver.replica.get_storage().create_reader().export_archive(b"", &mut backup).unwrap();
    assert_eq!(backup[b"Hansa image\n".len()..][..2], Version::CURRENT.0.to_le_bytes());
    let database = rusqlite::Connection::open(directory.path().join("site.db")).unwrap();
    let version = database.pragma_query_value(None, "user_version", |row| row.get(0));
    assert_eq!(version, Ok(Version::CURRENT.0));
}

/// Creates a store whose log deletes a job twice, the second time encoded in `version`.
fn create_store_with_repeated_delete(directory: &Path, version: Version) {
    let mut driver = SingleReplica::from_store(
        Store::create_for_site(directory, &create_site()).unwrap(),
        usize::MAX,
    )
    .unwrap();
    let id = driver.submit_job(0);
    driver.delete_job(&id);
    drop(driver);

    let mut store = Store::open(directory).unwrap();
    let mut metadata = store.read_metadata().unwrap();
    let delete = store.read_entries(metadata.end.index, 0).unwrap().remove(0);
    let records: Vec<LogRecord> = codec::decode_stored(&delete.data).unwrap();
    let mut data = Vec::new();
    codec::encode_version_into(&records, version, &mut data).unwrap();
    metadata.end.index += 1;
    metadata.commit = metadata.end.index;
    store.write_batch(&metadata, &[LogEntry { id: metadata.end, data, ..delete }], &[]).unwrap();
    store.sync().unwrap();
}

#[test]
fn inapplicable_record_stops_replica_with_cause() {
    let directory = tempdir().unwrap();
    create_store_with_repeated_delete(directory.path(), Version::CURRENT);
    let error = SingleReplica::open(directory.path()).err().unwrap();
    assert!(matches!(error, ReplicaStorageError::Inapplicable { .. }), "{error}");
    assert!(error.to_string().contains("job 1 does not exist"), "{error}");
}

#[test]
fn inapplicable_version_1_record_is_skipped() {
    let directory = tempdir().unwrap();
    create_store_with_repeated_delete(directory.path(), Version::FIRST);
    assert_eq!(SingleReplica::open(directory.path()).unwrap().submit_job(1).number, JobNumber(2));
}

fn get_response(driver: &mut SingleReplica, event: SiteEvent) -> RpcResult {
    driver.replica.handle_event(NOW, event);
    driver.flush_batch().unwrap();
    driver.responses.pop().unwrap()
}

#[test]
fn unparsable_stored_policy_allows_only_operators() {
    let directory = tempdir().unwrap();
    let users = "users = { allow = ['ann'], operators = ['olga'] }";
    let site = create_site_with_policy(&format!("{POLICY}\n{users}\nretired_key = 1"));
    let mut driver =
        SingleReplica::from_store(Store::create_for_site(directory.path(), &site).unwrap(), 3000)
            .unwrap();
    let create_caller = |name: &str| Caller {
        name: name.parse().unwrap(),
        groups: Vec::new(),
        ..create_root_caller()
    };
    let create_event = |name, user_request| SiteEvent::User {
        request_id: RequestId(0),
        caller: create_caller(name),
        user_request,
    };

    for name in ["ann", "unlisted"] {
        let error = get_response(&mut driver, create_event(name, UserRequest::Server)).unwrap_err();
        assert!(error.to_string().contains("until an operator replaces its stored policy"));
    }
    let error =
        get_response(&mut driver, create_event("olga", create_submit_request(0, create_script(0))))
            .unwrap_err();
    assert!(error.to_string().contains("retired_key"), "{error}");

    let operator_request = OperatorRequest::ApplyPolicy {
        source: format!("{POLICY}\n{users}").as_str().into(),
        dry_run: false,
    };
    let apply = SiteEvent::Operator {
        request_id: RequestId(0),
        caller: create_caller("olga"),
        operator_request,
    };
    get_response(&mut driver, apply).unwrap();
    get_response(&mut driver, create_event("ann", create_submit_request(1, create_script(1))))
        .unwrap();
    get_response(&mut driver, create_event("unlisted", UserRequest::Server)).unwrap_err();
}
