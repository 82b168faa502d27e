//! A minimal driver for a single replica.

use std::path::Path;
use std::sync::Arc;

use hansa_api::{JobAction, Response, RpcResult, Submission, UserRequest};
use hansa_model::{
    Caller, ClockReading, Epoch, JobId, JobSpec, JobStatus, Payload, Program, RequestError,
    TimestampMs,
};
use hansa_replica::{Replica, ReplicaAction, ReplicaConfig, StubServices};
use hansa_site::{BootstrapConfig, RequestId, Site, SiteEvent, SiteOutput};
use hansa_store::{ReplicaStorageError, Store};

pub const NOW: ClockReading =
    ClockReading { wall: TimestampMs::from_secs(1_800_000_000), monotonic: TimestampMs(0) };
pub const POLICY: &str = r#"
default_queue = "local"
queues.local.kind = "local"
jobs.defaults = { walltime = "1h", mem = "100mb" }
"#;

pub fn create_site() -> Site {
    create_site_with_policy(POLICY)
}

pub fn create_site_with_policy(policy: &str) -> Site {
    let (name, epoch) = ("brno".parse().unwrap(), Epoch::new(NOW.wall, 0));
    Site::from_bootstrap_config(BootstrapConfig {
        name,
        epoch,
        ca_certificate: vec![1],
        policy: policy.into(),
        now: NOW.wall,
    })
}

pub fn create_script(key: u128) -> Arc<Payload> {
    let text = format!("echo script-{key}-end").into_bytes().into();
    let program = Program::Script { text, arguments: Vec::new() };
    Arc::new(Payload { program, environment: Default::default() })
}

pub fn create_submit_request(idempotency_key: u128, payload: Arc<Payload>) -> UserRequest {
    let mut spec = JobSpec::default();
    spec.files.submit_dir = "/home/ann".into();
    UserRequest::Submit(Box::new(Submission { idempotency_key, spec, payload, is_held: false }))
}

pub fn create_root_caller() -> Caller {
    Caller::new("root".parse().unwrap(), vec!["root".parse().unwrap()])
}

pub struct SingleReplica {
    pub replica: Replica<Store>,
    pub responses: Vec<RpcResult>,
}

impl SingleReplica {
    pub fn create(directory: &Path) -> Self {
        Self::from_store(Store::create_for_site(directory, &create_site()).unwrap(), 3000).unwrap()
    }

    pub fn open(directory: &Path) -> Result<Self, ReplicaStorageError> {
        Self::from_store(Store::open(directory)?, 3000)
    }

    pub fn from_store(store: Store, snapshot_bytes: usize) -> Result<Self, ReplicaStorageError> {
        let config = ReplicaConfig { snapshot_bytes, ..ReplicaConfig::new("here".into(), 0) };
        let replica = Replica::open(store, Box::new(StubServices), config, NOW)?;
        let mut driver = Self { replica, responses: Vec::new() };
        driver.flush_batch()?;
        assert!(driver.replica.is_leader());
        Ok(driver)
    }

    pub fn flush_batch(&mut self) -> Result<(), ReplicaStorageError> {
        let mut snapshot = None;
        self.replica.flush_batch(NOW, &mut |action| match action {
            ReplicaAction::Output(SiteOutput::Response { rpc_result, .. }) => {
                self.responses.push(rpc_result)
            }
            ReplicaAction::Snapshot(pending_snapshot) => snapshot = Some(pending_snapshot),
            _ => {}
        })?;
        if let Some(pending_snapshot) = snapshot {
            let saved = self
                .replica
                .get_storage()
                .create_reader()
                .save_snapshot(pending_snapshot.into_stored_snapshot()?)?;
            self.replica.handle_snapshot_saved(NOW, saved);
        }
        Ok(())
    }

    pub fn queue_request(&mut self, request: UserRequest) {
        self.replica.handle_event(
            NOW,
            SiteEvent::User {
                request_id: RequestId(0),
                caller: create_root_caller(),
                user_request: request,
            },
        );
    }

    pub fn send_request(&mut self, request: UserRequest) -> Result<RpcResult, ReplicaStorageError> {
        self.queue_request(request);
        self.flush_batch().map(|()| self.responses.pop().unwrap())
    }

    pub fn submit_job(&mut self, key: u128) -> JobId {
        match self.send_request(create_submit_request(key, create_script(key))).unwrap() {
            Ok(Response::Submitted { id, .. }) => id,
            other => panic!("{other:?}"),
        }
    }

    pub fn delete_job(&mut self, id: &JobId) {
        let request =
            UserRequest::ControlJobs { jobs: vec![id.clone().into()], action: JobAction::Delete };
        assert!(
            matches!(self.send_request(request), Ok(Ok(Response::PerJobResults(results))) if results == [Ok(())])
        );
    }

    pub fn get_status(&mut self, id: &JobId) -> Result<JobStatus, RequestError> {
        match self.send_request(UserRequest::Status(vec![id.clone().into()])).unwrap() {
            Ok(Response::Statuses(mut statuses)) => statuses.remove(0),
            other => panic!("{other:?}"),
        }
    }

    /// Submits `count` jobs with keys from 0, and deletes those with an even key.
    pub fn populate_jobs(&mut self, count: u128) -> Vec<JobId> {
        let ids: Vec<_> = (0..count).map(|key| self.submit_job(key)).collect();
        for id in ids.iter().step_by(2) {
            self.delete_job(id);
        }
        ids
    }

    /// Asserts that the jobs `ids` are in the state that [`Self::populate_jobs`] left them in.
    pub fn assert_populated(&mut self, ids: &[JobId]) {
        for (key, id) in (0..).zip(ids) {
            assert_eq!(self.get_status(id).unwrap().state.is_terminal(), key % 2 == 0, "{id}");
            if key % 2 == 1 {
                let payload = self.send_request(UserRequest::Payload(id.clone().into())).unwrap();
                assert!(
                    matches!(payload, Ok(Response::Payload(stored_payload)) if stored_payload == create_script(key)),
                    "{id}"
                );
            }
        }
    }
}

/// Copies a store's files while its database is open, which simulates the state after `kill -9`.
pub fn copy_files(source: &Path) -> tempfile::TempDir {
    let destination = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(source).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), destination.path().join(entry.file_name())).unwrap();
    }
    destination
}
