//! Scenario tests of one node's state machine, and seeded random tests with crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_api::{AgentConfig, AgentToServerMessage, Assignment, Launch, ServerToAgentMessage};
use hansa_model::policy::ExecutionConfig;
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, ClockReading, Digest, DurationMs, Epoch,
    EquivalenceClass, ExitReason, FailureSource, FileAccess, Hardware, JobId, JobIdKind, JobSpec,
    LaunchId, LeaseToken, Payload, Program, StagingEntry, StartKind, TimestampMs, UserId,
};

use crate::{AgentInput, AgentOutput, AgentState, JournalRecord};

const WALLTIME: DurationMs = DurationMs::from_secs(100);
const LEASE: DurationMs = DurationMs::from_secs(30);

/// A simulated node: a power loss drops unsynced journal records, and the supervisor survives an
/// agent restart.
struct TestHost {
    state: AgentState,
    journal: Vec<JournalRecord>,
    synced_count: usize,
    boot_id: u64,
    clock: ClockReading,
    alive: BTreeSet<LaunchId>,
    start_counts: BTreeMap<LaunchId, u32>,
    reported_phases: BTreeMap<LaunchId, AttemptPhase>,
    outputs: Vec<AgentOutput>,
}

impl TestHost {
    fn new() -> Self {
        let mut host = Self {
            state: AgentState::from_journal([], Hardware::default(), 0),
            journal: Vec::new(),
            synced_count: 0,
            boot_id: 0,
            clock: ClockReading::default(),
            alive: BTreeSet::new(),
            start_counts: BTreeMap::new(),
            reported_phases: BTreeMap::new(),
            outputs: Vec::new(),
        };
        host.restart_agent();
        host.send_configure(1);
        host
    }

    fn handle_event(&mut self, event: AgentInput) {
        self.state.handle_event(event, self.clock);
        self.execute_effects();
    }

    fn execute_effects(&mut self) {
        let effects = self.state.take_effects();
        self.journal.extend(effects.records);
        if effects.needs_sync {
            self.synced_count = self.journal.len();
        }
        for output in &effects.outputs {
            match output {
                AgentOutput::Start(start) => {
                    self.alive.insert(start.launch.id);
                    *self.start_counts.entry(start.launch.id).or_default() += 1;
                }
                AgentOutput::Send(AgentToServerMessage::LaunchStatus { launch, status }) => {
                    self.reported_phases.insert(*launch, status.phase.clone());
                }
                _ => {}
            }
        }
        self.outputs = effects.outputs;
    }

    fn send_to_agent(&mut self, message: ServerToAgentMessage) {
        self.handle_event(AgentInput::Server(message));
    }

    fn send_configure(&mut self, epoch: u64) {
        let config = AgentConfig {
            execution: ExecutionConfig::default().into(),
            single_user: None,
            site: None,
        };
        self.send_to_agent(ServerToAgentMessage::Configure {
            epoch: Epoch(epoch),
            config,
            page: None,
        });
    }

    fn send_launch(&mut self, launch: &Launch, attempt_control: AttemptControl) {
        let payload = Payload { program: Program::Shell, environment: BTreeMap::new() };
        self.send_to_agent(ServerToAgentMessage::Launch {
            launch: launch.clone(),
            payload: Some(payload.into()),
            control: attempt_control,
        });
    }

    fn exit_job(&mut self, id: LaunchId) {
        if self.alive.remove(&id) {
            self.handle_event(AgentInput::Exited(id, ExitReason::Exited(3).into()));
        }
    }

    fn advance_clock(&mut self, duration: DurationMs) {
        self.clock = ClockReading {
            wall: self.clock.wall + duration,
            monotonic: self.clock.monotonic + duration,
        };
        self.state.handle_timers(self.clock);
        self.execute_effects();
    }

    fn restart_agent(&mut self) {
        self.state =
            AgentState::from_journal(self.journal.clone(), Hardware::default(), self.boot_id);
        let alive = self.alive.iter().map(|id| (*id, true)).collect();
        self.handle_event(AgentInput::SupervisorState { alive, exited: Vec::new() });
    }

    fn simulate_power_loss(&mut self) {
        self.journal.truncate(self.synced_count);
        self.alive.clear();
        self.boot_id += 1;
        self.restart_agent();
    }

    fn get_exit_reason(&self, id: LaunchId) -> Option<&ExitReason> {
        Some(&self.reported_phases.get(&id)?.get_result()?.exit_reason)
    }

    fn find_lease_token(&self) -> Option<LeaseToken> {
        self.outputs.iter().find_map(|output| match output {
            AgentOutput::Send(AgentToServerMessage::Renew { token, .. }) => Some(*token),
            _ => None,
        })
    }
}

fn create_launch(epoch: u64, serial: u64, configure: impl FnOnce(&mut JobSpec)) -> Launch {
    let mut spec = JobSpec::default();
    spec.request.walltime = WALLTIME;
    configure(&mut spec);
    let owner = UserId { name: "ann".parse().unwrap(), site: "brno".parse().unwrap() };
    let job = JobId {
        site: owner.site.clone(),
        number: hansa_model::JobNumber(serial),
        kind: JobIdKind::Job,
    };
    let assignment = Assignment {
        attempt: AttemptId { job, epoch: Epoch(1), serial },
        account: owner.name.clone(),
        class: Arc::new(EquivalenceClass {
            owner,
            group: None,
            project: None,
            queue: "grid".parse().unwrap(),
            priority: 0,
            request: spec.request.clone(),
            file_access: FileAccess::Any,
            has_stage_in: spec.has_stage_in(),
            version: hansa_model::Version::FIRST,
        }),
        spec: spec.into(),
        payload: Digest::from_value(&0),
        is_remote: false,
        needs_file_transfer: false,
        placement: Vec::new(),
        start_kind: StartKind::InOrder,
        cluster_member: None,
    };
    let id = LaunchId { epoch: Epoch(epoch), serial };
    Launch { id, assignment: assignment.into(), is_first_node: true, deadline: None }
}

fn use_default_spec(_: &mut JobSpec) {}

fn enable_lease(spec: &mut JobSpec) {
    spec.rerun_after = Some(LEASE);
}

fn add_stage_in(spec: &mut JobSpec) {
    spec.files.stage_in.push(StagingEntry {
        execution: "a".into(),
        host: "h".into(),
        storage: "/a".into(),
    });
}

fn create_stop_control() -> AttemptControl {
    AttemptControl { stop: true, ..AttemptControl::default() }
}

#[test]
fn job_survives_agent_restart_and_exit_is_resent_until_acknowledged() {
    let (mut host, job) = (TestHost::new(), create_launch(1, 0, use_default_spec));
    host.send_launch(&job, AttemptControl::default());
    host.restart_agent();
    assert_eq!(host.reported_phases[&job.id], AttemptPhase::Running);
    host.exit_job(job.id);
    host.reported_phases.clear();
    host.advance_clock(DurationMs::from_secs(1));
    assert_eq!(host.get_exit_reason(job.id), Some(&ExitReason::Exited(3)));
    host.simulate_power_loss();
    assert_eq!(host.get_exit_reason(job.id), Some(&ExitReason::Exited(3)));
    host.send_to_agent(ServerToAgentMessage::AcknowledgeExit(job.id));
    host.advance_clock(DurationMs::from_secs(5));
    assert!(host.outputs.is_empty() && host.state.next_wakeup().is_none());
}

#[test]
fn start_intent_without_process_is_reported_lost() {
    let (mut host, job) = (TestHost::new(), create_launch(1, 0, use_default_spec));
    host.send_launch(&job, AttemptControl::default());
    host.simulate_power_loss();
    assert_eq!(host.get_exit_reason(job.id), Some(&ExitReason::Lost("the node rebooted".into())));
}

#[test]
fn stop_request_or_near_deadline_prevents_start() {
    let mut host = TestHost::new();
    let end = TimestampMs(0) + WALLTIME + ExecutionConfig::default().kill_grace;
    let with_deadline = |serial, deadline| Launch {
        deadline: Some(deadline),
        ..create_launch(1, serial, use_default_spec)
    };
    let (stopped, late, in_time) = (
        create_launch(1, 0, use_default_spec),
        with_deadline(1, end - DurationMs(1)),
        with_deadline(2, end),
    );
    host.send_launch(&stopped, create_stop_control());
    host.send_launch(&late, AttemptControl::default());
    host.send_launch(&in_time, AttemptControl::default());
    assert!(
        [stopped.id, late.id]
            .iter()
            .all(|id| matches!(host.get_exit_reason(*id), Some(ExitReason::NotStarted(_))))
    );
    assert_eq!(host.start_counts, [(in_time.id, 1)].into());
}

#[test]
fn lease_starts_at_request_time_and_is_valid_for_one_boot() {
    let (mut host, job) = (TestHost::new(), create_launch(1, 0, enable_lease));
    host.send_launch(&job, AttemptControl::default());
    let stale = host.find_lease_token().unwrap();
    let other_boot_token = LeaseToken { boot_id: stale.boot_id + 1, ..stale };
    host.send_to_agent(ServerToAgentMessage::Lease { launch: job.id, token: other_boot_token });
    host.clock.monotonic = host.clock.monotonic + LEASE;
    host.restart_agent();
    let fresh = host.find_lease_token().unwrap();
    host.send_to_agent(ServerToAgentMessage::Lease { launch: job.id, token: stale });
    assert!(host.start_counts.is_empty());
    host.advance_clock(DurationMs(500));
    host.send_to_agent(ServerToAgentMessage::Lease { launch: job.id, token: fresh });
    let [AgentOutput::Start(start)] = &host.outputs[..] else { panic!("{:?}", host.outputs) };
    assert_eq!(start.control.lease_expiry, Some(fresh.sent_at + LEASE));
    host.advance_clock(DurationMs(LEASE.0 / 3));
    assert!(host.find_lease_token().is_some());
}

#[test]
fn waiting_launch_aborts_after_reboot_or_lease_timeout() {
    let (mut host, [leased_launch, staging_launch]) =
        (TestHost::new(), [create_launch(1, 0, enable_lease), create_launch(1, 1, add_stage_in)]);
    host.send_launch(&leased_launch, AttemptControl::default());
    host.advance_clock(LEASE);
    assert!(matches!(host.get_exit_reason(leased_launch.id), Some(ExitReason::NotStarted(_))));
    host.send_launch(&staging_launch, AttemptControl::default());
    host.simulate_power_loss();
    assert!(matches!(host.get_exit_reason(staging_launch.id), Some(ExitReason::NotStarted(_))));
}

#[test]
fn stage_in_resumes_after_restart_and_fails_on_timeout() {
    let (mut host, job) = (TestHost::new(), create_launch(1, 0, add_stage_in));
    host.send_launch(&job, AttemptControl::default());
    host.advance_clock(ExecutionConfig::default().stage_in_timeout - DurationMs(1));
    host.restart_agent();
    assert!(matches!(host.outputs[..], [AgentOutput::StageIn(_)]));
    host.advance_clock(DurationMs(1));
    assert!(matches!(
        host.get_exit_reason(job.id),
        Some(ExitReason::LaunchFailed { failure_source: FailureSource::StageIn, .. })
    ));
    host.handle_event(AgentInput::StagedIn(job.id, Ok(())));
    assert!(host.start_counts.is_empty());
}

#[test]
fn stale_epoch_is_ignored_after_journal_compaction() {
    let mut host = TestHost::new();
    host.send_configure(2);
    host.journal = host.state.build_snapshot();
    host.restart_agent();
    host.send_configure(1);
    assert!(host.outputs.is_empty());
    for epoch in [1, 3] {
        host.send_launch(&create_launch(epoch, 0, use_default_spec), AttemptControl::default());
    }
    assert!(host.start_counts.is_empty());
    assert_eq!(host.reported_phases.keys().map(|id| id.epoch).collect::<Vec<_>>(), [Epoch(1)]);
}

#[test]
fn launch_never_starts_twice_or_after_exit_under_random_faults() {
    for seed in 0..300 {
        let (mut random, mut host) = (fastrand::Rng::with_seed(seed), TestHost::new());
        let mut never_started = BTreeSet::new();
        let mut start_counts_at_exit = BTreeMap::new();
        for _ in 0..200 {
            let serial = random.u64(..6);
            let job = create_launch(
                random.u64(1..3),
                serial,
                [use_default_spec, enable_lease, add_stage_in][serial as usize % 3],
            );
            let (id, token) =
                (job.id, LeaseToken { boot_id: host.boot_id, sent_at: host.clock.monotonic });
            match random.u8(..20) {
                0..5 => host.send_launch(&job, AttemptControl::default()),
                5 => host.send_launch(&job, create_stop_control()),
                6 => host.send_to_agent(ServerToAgentMessage::UpdateControl {
                    launch: id,
                    control: create_stop_control(),
                }),
                7 | 8 => host.send_to_agent(ServerToAgentMessage::Lease { launch: id, token }),
                9 | 10 => host.handle_event(AgentInput::StagedIn(id, Ok(()))),
                11 | 12 => host.exit_job(id),
                13 => {
                    if let Some(AttemptPhase::Exiting(result)) =
                        host.reported_phases.get(&id).cloned()
                    {
                        host.handle_event(AgentInput::Finished(id, result));
                    }
                }
                14 => host.send_to_agent(ServerToAgentMessage::AcknowledgeExit(id)),
                15 => host.advance_clock(DurationMs(random.u64(..40_000))),
                16 => host.restart_agent(),
                17 => host.simulate_power_loss(),
                18 => {
                    (host.journal, host.synced_count) =
                        (host.state.build_snapshot(), host.state.build_snapshot().len())
                }
                _ => host.send_configure(if random.u8(..4) == 0 { 2 } else { 1 }),
            }
            for &id in host.reported_phases.keys() {
                let Some(exit_reason) = host.get_exit_reason(id) else { continue };
                let start_count = host.start_counts.get(&id).copied().unwrap_or(0);
                never_started.extend(exit_reason.is_not_started().then_some(id));
                assert!(
                    !host.alive.contains(&id),
                    "seed {seed}: {id:?} {exit_reason}, but is still running"
                );
                assert_eq!(
                    *start_counts_at_exit.entry(id).or_insert(start_count),
                    start_count,
                    "seed {seed}"
                );
            }
            assert!(host.start_counts.values().all(|start_count| *start_count == 1), "seed {seed}");
            assert!(
                never_started.iter().all(|id| !host.start_counts.contains_key(id)),
                "seed {seed}"
            );
        }
    }
}
