//! Tests of stores written by released versions. A failure means that a released format has
//! changed.

use std::path::{Path, PathBuf};

use hansa_model::{Digest, Epoch, ReplicaId, Version, codec};
use hansa_replica::{EntryKind, ReplicaStorage};
use hansa_store::{Store, StoreArchive};
use tempfile::tempdir;

use crate::single_replica::SingleReplica;

const FIXTURE_JOB_COUNT: u128 = 24;

fn get_fixture_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/site.backup")
}

fn open_fixture_store() -> (Store, tempfile::TempDir) {
    let directory = tempdir().unwrap();
    let archive = StoreArchive::from_reader(
        directory.path(),
        &mut std::fs::File::open(get_fixture_path()).unwrap(),
    )
    .unwrap();
    (Store::from_join_archive(directory.path(), archive, ReplicaId::FIRST).unwrap(), directory)
}

#[test]
fn fixture_store_loads_members_jobs_scripts_and_history() {
    let (store, _directory) = open_fixture_store();
    let metadata = store.read_metadata().unwrap();
    assert!(
        1 < metadata.snapshot_index && metadata.snapshot_index < metadata.end.index,
        "the fixture must have a snapshot and later log entries"
    );
    let site = "brno".parse().unwrap();
    let ids = (1..=FIXTURE_JOB_COUNT)
        .map(|number| number.to_string().parse::<hansa_model::JobRef>().unwrap().to_job_id(&site));
    let mut driver = SingleReplica::from_store(store, 3000).unwrap();
    driver.assert_populated(&ids.collect::<Vec<_>>());
    let (site, trust) = (driver.replica.get_site(), driver.replica.get_site().get_trust_store());
    assert_eq!((trust.nodes.len(), trust.peers.len()), (1, 1));
    assert!(site.is_peer_epoch_superseded(&"praha".parse().unwrap(), Epoch(1)));
}

/// A positional encoding can decode changed bytes without an error but with another meaning, so
/// compare the re-encoded bytes.
fn assert_round_trip_bytes(store: &Store) {
    let metadata = store.read_metadata().unwrap();
    let golden = store.read_snapshot(metadata.snapshot_index).unwrap().site;
    assert_eq!(
        hansa_site::Site::from_snapshot(&golden).unwrap().take_snapshot().to_bytes(),
        golden
    );
    let entries = store.read_entries(metadata.snapshot_index + 1, usize::MAX).unwrap();
    let mut batch = Vec::new();
    for entry in entries.iter().filter(|entry| entry.kind != EntryKind::Members) {
        batch.extend(&entry.data);
        if entry.kind == EntryKind::Records && !batch.is_empty() {
            let records: Vec<hansa_site::LogRecord> = codec::decode_stored(&batch).unwrap();
            assert_eq!(codec::encode(&records), std::mem::take(&mut batch));
        }
    }
}

#[test]
fn fixture_store_reencodes_to_identical_bytes() {
    assert_round_trip_bytes(&open_fixture_store().0);
}

#[test]
fn version_1_stores_reencode_identically_and_keep_tokens() {
    let directory = tempdir().unwrap();
    hansa_golden::unpack_sites(Version::FIRST, directory.path());
    for site in ["site1", "site2"] {
        let store = Store::open(&directory.path().join(format!("grid/{site}/server-1/store")));
        let store = store.unwrap();
        assert_round_trip_bytes(&store);
        let token = directory.path().join(format!("expected/{site}.token"));
        let token = Digest::from_content(std::fs::read(token).unwrap().trim_ascii());
        let trust =
            SingleReplica::from_store(store, 3000).unwrap().replica.get_site().get_trust_store();
        assert_eq!(trust.tokens[&token].label, "fixture");
    }
}
