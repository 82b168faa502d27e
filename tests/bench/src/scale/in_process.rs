//! Runs the production replica and store in this process, so that users and nodes can be simulated.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use hansa_api::{
    AgentToServerMessage, JoinRole, LaunchStatus, OperatorRequest, ReservationRequest,
    ServerToAgentMessage, Submission, UserRequest,
};
use hansa_model::{
    AttemptControl, AttemptPhase, ByteSize, Caller, ClockReading, Digest, DurationMs, ExitReason,
    Hardware, JobSpec, LaunchId, NodeName, Payload, Program, TimestampMs, Version,
};
use hansa_replica::{Replica, ReplicaAction, ReplicaConfig, ReplicaStorage, StubServices};
use hansa_site::{JoiningMember, RequestId, SiteEvent, SiteOutput};
use hansa_store::Store;

use crate::interrupt;

pub const NODE_CPUS: u32 = 32;
const POLICY: &str = "default_queue = 'batch'\nqueues.batch.kind = 'local'\n\
                      queues.maintenance.kind = 'maintenance'\n\
                      jobs.defaults = { walltime = '24h', mem = '400mb' }";

pub struct InProcessSite {
    replica: Replica<Store>,
    start_time: Instant,
    /// How far the site's wall clock is behind real time.
    pub clock_lag: Duration,
    /// Reports that the simulated agents have not yet delivered.
    pending_reports: Vec<SiteEvent>,
    /// The first node and the launch id of each running job, oldest first.
    pub running_jobs: VecDeque<(NodeName, LaunchId)>,
}

pub fn create_payload(script: &str) -> Payload {
    let program =
        Program::Script { text: script.as_bytes().to_vec().into(), arguments: Vec::new() };
    Payload { program, environment: Default::default() }
}

pub fn create_job_spec() -> JobSpec {
    let mut spec = JobSpec::default();
    spec.files.submit_dir = "/".into();
    spec
}

fn create_caller(name: &str) -> Result<Caller> {
    Ok(Caller::new(name.parse()?, Vec::new()))
}

fn read_clock(start_time: Instant, clock_lag: Duration) -> ClockReading {
    ClockReading {
        wall: (SystemTime::now() - clock_lag).into(),
        monotonic: TimestampMs(start_time.elapsed().as_millis() as i64),
    }
}

impl InProcessSite {
    /// Opens the store of a stopped server and adds `node_count` simulated nodes to its site.
    pub fn open(server_dir: &Path, node_count: u32, clock_lag: Duration) -> Result<Self> {
        let (store, start_time) =
            (Store::open(&hansa_server::get_store_directory(server_dir))?, Instant::now());
        let options = ReplicaConfig::new(
            hansa_server::ServerConfig::load_from_directory(server_dir)?
                .get_advertised_address()?,
            0,
        );
        let replica = Replica::open(
            store,
            Box::new(StubServices),
            options,
            read_clock(start_time, clock_lag),
        )?;
        let mut site = Self {
            replica,
            start_time,
            clock_lag,
            pending_reports: Vec::new(),
            running_jobs: VecDeque::new(),
        };
        site.flush_batch()?;
        let (request_id, secret_digest, epoch) =
            (RequestId(0), Digest::from_value("nodes"), site.replica.get_site().get_epoch());
        for operator_request in [
            OperatorRequest::ApplyPolicy { source: POLICY.into(), dry_run: false },
            OperatorRequest::AddJoinToken {
                role: JoinRole::Nodes,
                secret_digest,
                valid_for: DurationMs::from_secs(600),
            },
        ] {
            site.handle_event(SiteEvent::Operator {
                request_id,
                caller: create_caller("root")?,
                operator_request,
            });
        }
        for number in 0..node_count {
            let node: NodeName = format!("n{number}").parse()?;
            let member = JoiningMember::Node { name: node.clone(), key: secret_digest };
            let mem = ByteSize::from_mib(128 << 10);
            let hardware = Hardware { ncpus: NODE_CPUS, mem, ..Hardware::default() };
            let message = AgentToServerMessage::new_idle_registration(epoch, hardware);
            site.handle_event(SiteEvent::RedeemToken {
                request_id,
                secret: secret_digest,
                member,
                remote_address: None,
            });
            site.handle_event(SiteEvent::AgentUp(node.clone(), Version::CURRENT));
            site.handle_event(SiteEvent::Agent { node, message });
        }
        site.flush_until_idle().map(|()| site)
    }

    fn handle_event(&mut self, event: SiteEvent) {
        self.replica.handle_event(read_clock(self.start_time, self.clock_lag), event);
    }

    pub fn submit_job(&mut self, user_number: u32, spec: JobSpec) -> Result<()> {
        let (idempotency_key, payload) = (fastrand::u128(..), Arc::new(create_payload("true")));
        let user_request = UserRequest::Submit(Box::new(Submission {
            idempotency_key,
            spec,
            payload,
            is_held: false,
        }));
        self.handle_event(SiteEvent::User {
            request_id: RequestId(0),
            caller: create_caller(&format!("u{user_number}"))?,
            user_request,
        });
        Ok(())
    }

    /// Reserves one node for an hour, starting after all running jobs have ended.
    pub fn create_reservation(&mut self) -> Result<()> {
        let (mut request, now) =
            (create_job_spec().request, read_clock(self.start_time, self.clock_lag).wall);
        (request.walltime, request.chunks[0].ncpus) = (DurationMs::from_secs(3600), NODE_CPUS);
        let (idempotency_key, start) =
            (fastrand::u128(..), now + DurationMs::from_secs(30 * 86_400));
        let reservation =
            ReservationRequest { idempotency_key, name: None, start, request, users: Vec::new() };
        let user_request = UserRequest::CreateReservation(Box::new(reservation));
        self.handle_event(SiteEvent::User {
            request_id: RequestId(0),
            caller: create_caller("root")?,
            user_request,
        });
        self.flush_batch()
    }

    pub fn finish_job(&mut self, (node, launch): (NodeName, LaunchId)) {
        self.handle_event(create_report_event(
            node,
            launch,
            create_exited_phase(),
            AttemptControl::default(),
        ));
    }

    /// Processes one batch: the scheduling cycle, the log append and its sync.
    pub fn flush_batch(&mut self) -> Result<()> {
        interrupt::check_interrupted()?;
        let mut actions = Vec::new();
        self.replica.flush_batch(read_clock(self.start_time, self.clock_lag), &mut |action| {
            actions.push(action)
        })?;
        for action in actions {
            match action {
                ReplicaAction::Output(SiteOutput::Response { rpc_result: Err(error), .. }) => {
                    bail!(error)
                }
                ReplicaAction::Output(SiteOutput::ToAgent { node, message }) => {
                    self.handle_agent_message(node, message)
                }
                ReplicaAction::Snapshot(job) => {
                    let saved = self
                        .replica
                        .get_storage()
                        .create_reader()
                        .save_snapshot(job.into_stored_snapshot()?)?;
                    self.replica
                        .handle_snapshot_saved(read_clock(self.start_time, self.clock_lag), saved);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Processes batches until the simulated agents have no pending reports.
    pub fn flush_until_idle(&mut self) -> Result<()> {
        self.flush_batch()?;
        while !self.pending_reports.is_empty() {
            for report in std::mem::take(&mut self.pending_reports) {
                self.handle_event(report);
            }
            self.flush_batch()?;
        }
        Ok(())
    }

    fn handle_agent_message(&mut self, node: NodeName, message: ServerToAgentMessage) {
        match message {
            ServerToAgentMessage::Launch { launch, control, .. } => {
                self.running_jobs.extend(launch.is_first_node.then(|| (node.clone(), launch.id)));
                self.pending_reports.push(create_report_event(
                    node,
                    launch.id,
                    AttemptPhase::Running,
                    control,
                ));
            }
            ServerToAgentMessage::UpdateControl { launch, control } if control.stop => {
                self.pending_reports.push(create_report_event(
                    node,
                    launch,
                    create_exited_phase(),
                    control,
                ));
            }
            _ => {}
        }
    }

    /// Returns the size of the uncompacted log in MiB.
    pub fn get_log_size_mib(&self) -> Result<f64> {
        let storage = self.replica.get_storage();
        let entries = storage.read_entries(storage.read_metadata()?.start.index + 1, usize::MAX)?;
        Ok(entries.iter().map(|entry| entry.data.len() as f64).sum::<f64>() / f64::from(1 << 20))
    }
}

fn create_exited_phase() -> AttemptPhase {
    AttemptPhase::Ended(ExitReason::Exited(0).into())
}

fn create_report_event(
    node: NodeName,
    launch: LaunchId,
    phase: AttemptPhase,
    control: AttemptControl,
) -> SiteEvent {
    let status = LaunchStatus { phase, control, control_ack: Default::default() };
    SiteEvent::Agent { node, message: AgentToServerMessage::LaunchStatus { launch, status } }
}
