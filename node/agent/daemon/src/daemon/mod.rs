//! The agent's event loop: passes events to the state machine, writes its journal and executes its
//! outputs.

mod probes;
mod startup;
mod streams;
mod supervisor_client;
mod transfers;
mod user_helper;
mod vm_resources;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hansa_agent_core::{AgentInput, AgentOutput, AgentState};
use hansa_agent_system::account::AccountCache;
use hansa_agent_system::journal::Journal;
use hansa_agent_system::paths::{AgentPaths, format_attempt_name};
use hansa_agent_system::{clock, hardware, retention};
use hansa_api::{
    AgentConfig, AgentStream, AgentToServerMessage, NodeReport, ServerToAgentMessage,
    StagingDirection,
};
use hansa_connection::{ServerConnection, ServerEvent};
use hansa_model::{
    AttemptId, AttemptPhase, DurationMs, LaunchId, ResourceUsage, Telemetry, TimestampMs,
    TransferProgress, UserId, Version,
};
use hansa_supervisor::protocol::{
    AgentOptions, AgentToSupervisorMessage, SupervisorToAgentMessage,
};
use hansa_transport::Stream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::task::{self, JoinHandle};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use self::probes::{ProbeManager, ProbeResult};
use self::streams::ActiveLaunch;
use self::supervisor_client::SupervisorClient;
use crate::{AgentStartOptions, Error};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const CLEANUP_INTERVAL: DurationMs = DurationMs::from_secs(3600);

/// A message from one of the agent's tasks to its event loop.
enum AgentEvent {
    StateMachine(AgentInput),
    Usage(Vec<(LaunchId, ResourceUsage)>),
    Progress(LaunchId, TransferProgress),
    Probe(ProbeResult),
    SupervisorDisconnected,
}

/// State shared by the agent's tasks.
struct AgentContext {
    paths: AgentPaths,
    server_connection: ServerConnection,
    accounts: AccountCache,
    transfer_semaphores: Mutex<BTreeMap<(UserId, StagingDirection), Arc<Semaphore>>>,
    config: watch::Receiver<Option<Arc<AgentConfig>>>,
    event_sender: mpsc::UnboundedSender<AgentEvent>,
}

struct Agent {
    context: Arc<AgentContext>,
    agent_options: AgentOptions,
    state: AgentState,
    journal: Journal,
    supervisor: SupervisorClient,
    config: watch::Sender<Option<Arc<AgentConfig>>>,
    probes: ProbeManager,
    stage_in_tasks: BTreeMap<LaunchId, JoinHandle<()>>,
    /// The cancellation sender of each stage-out in progress.
    stage_out_cancellations: BTreeMap<LaunchId, oneshot::Sender<()>>,
    progress: BTreeMap<LaunchId, TransferProgress>,
    /// Phase notifications for the launches that a stream is waiting on.
    phase_watchers: BTreeMap<LaunchId, watch::Sender<AttemptPhase>>,
    next_cleanup_at: TimestampMs,
    /// The earliest time at which to retry replacing a supervisor of an older format version.
    next_replacement_at: TimestampMs,
}

pub async fn run_event_loop(options: AgentStartOptions) -> Result<(), Error> {
    let register_signal = |kind| signal(kind).map_err(Error::wrap_io("cannot listen for signals"));
    let startup_state = startup::initialize_agent(&options).await?;
    let (mut terminate, mut interrupt) =
        (register_signal(SignalKind::terminate())?, register_signal(SignalKind::interrupt())?);
    let startup::StartupState {
        paths,
        server_connection,
        mut server_events,
        agent_options,
        state,
        journal,
        socket,
        lock: _lock,
    } = startup_state;
    let (event_sender, mut event_receiver) = mpsc::unbounded_channel();
    let config = watch::Sender::new(None);
    let context = Arc::new(AgentContext {
        paths,
        server_connection: server_connection.clone(),
        accounts: AccountCache::default(),
        transfer_semaphores: Mutex::default(),
        config: config.subscribe(),
        event_sender,
    });
    let mut agent = Agent {
        probes: ProbeManager::default(),
        supervisor: SupervisorClient::default(),
        stage_in_tasks: BTreeMap::new(),
        stage_out_cancellations: BTreeMap::new(),
        progress: BTreeMap::new(),
        phase_watchers: BTreeMap::new(),
        next_cleanup_at: TimestampMs(0),
        next_replacement_at: TimestampMs(0),
        context,
        agent_options,
        state,
        journal,
        config,
    };
    agent.connect_to_supervisor().await?;
    tracing::info!(node = %server_connection.node(), site = %server_connection.site(), "the agent is running");

    let mut command_server =
        tokio::spawn(async move { server_connection.serve_commands(socket).await });
    let mut heartbeat = interval(HEARTBEAT_INTERVAL);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut timer, mut timer_deadline) = (Box::pin(sleep(Duration::ZERO)), None);
    loop {
        agent.execute_effects().await?;
        agent.replace_older_supervisor().await?;
        if let Some(wakeup) =
            agent.state.next_wakeup().filter(|wakeup| Some(*wakeup) != timer_deadline)
        {
            timer
                .as_mut()
                .reset(Instant::now() + wakeup.duration_since(clock::read_monotonic()).into());
            timer_deadline = Some(wakeup);
        }
        tokio::select! {
            Some(message) = server_events.recv() => agent.handle_server_event(message),
            Some(event) = event_receiver.recv() => agent.handle_agent_event(event).await?,
            () = &mut timer, if timer_deadline.is_some() => timer_deadline = None,
            _ = heartbeat.tick() => agent.handle_heartbeat(),
            error = &mut command_server => {
                return Err(Error::Io("cannot serve commands".into(), error.unwrap_or_else(Into::into)));
            }
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        }
        // Drain both queues, so that all pending events share one journal write and one sync.
        while let Ok(event) = event_receiver.try_recv() {
            agent.handle_agent_event(event).await?;
        }
        while let Ok(message) = server_events.try_recv() {
            agent.handle_server_event(message);
        }
        agent.state.handle_timers(clock::read_clocks());
    }
}

impl Agent {
    async fn connect_to_supervisor(&mut self) -> Result<(), Error> {
        let expected_launches = self.state.iter_supervised_launches().cloned().collect();
        // A running supervisor accepts no new connection until the previous one is closed.
        self.supervisor = SupervisorClient::default();
        let (supervisor, supervisor_state) =
            SupervisorClient::connect(&self.context, &self.agent_options, expected_launches)
                .await?;
        self.supervisor = supervisor;
        self.context.server_connection.set_max_version(self.supervisor.version);
        if let Some(unconfined) = &self.supervisor.confinement_warning {
            tracing::warn!("cannot confine {unconfined}");
        }
        self.config.send_replace(None);
        self.state.handle_event(supervisor_state, clock::read_clocks());
        Ok(())
    }

    /// Replaces a supervisor of an older format version as soon as it has no job.
    async fn replace_older_supervisor(&mut self) -> Result<(), Error> {
        if self.supervisor.version == Version::CURRENT
            || self.state.iter_supervised_launches().next().is_some()
            || clock::read_monotonic() < self.next_replacement_at
        {
            return Ok(());
        }
        tracing::info!(version = %self.supervisor.version, "replacing an idle supervisor of an older format");
        self.next_replacement_at = clock::read_monotonic() + DurationMs::from(HEARTBEAT_INTERVAL);
        std::mem::take(&mut self.supervisor).close().await;
        self.connect_to_supervisor().await?;
        self.execute_effects().await
    }

    fn handle_server_event(&mut self, server_event: ServerEvent) {
        match server_event {
            // The leader sends `Configure`, and the `Register` response carries the node's full
            // state.
            ServerEvent::Connected => {}
            ServerEvent::Message(message) => {
                if matches!(message, ServerToAgentMessage::Configure { epoch, .. } if Some(epoch) < self.state.epoch())
                {
                    tracing::error!(
                        "ignoring a server whose epoch is older than this node's epoch"
                    );
                }
                self.state.handle_event(AgentInput::Server(message), clock::read_clocks());
            }
            ServerEvent::Stream(header, stream) => self.handle_stream(header, stream),
        }
    }

    fn handle_stream(&mut self, header: AgentStream, stream: Stream) {
        let active_launch = match &header {
            AgentStream::Job { attempt, .. } => self.subscribe_to_attempt(attempt),
            AgentStream::OriginStaging { .. } | AgentStream::Output { .. } => None,
        };
        tokio::spawn(streams::serve_stream(self.context.clone(), header, active_launch, stream));
    }

    fn subscribe_to_attempt(&mut self, attempt: &AttemptId) -> Option<ActiveLaunch> {
        let (launch, phase) =
            self.state.iter_launches().find(|entry| entry.0.assignment.attempt == *attempt)?;
        let sender = self
            .phase_watchers
            .entry(launch.id)
            .or_insert_with(|| watch::Sender::new(phase.clone()));
        Some(ActiveLaunch { launch: launch.clone(), phase: sender.subscribe() })
    }

    async fn handle_agent_event(&mut self, agent_event: AgentEvent) -> Result<(), Error> {
        match agent_event {
            AgentEvent::StateMachine(event) => {
                if let AgentInput::StagedIn(id, _) | AgentInput::Finished(id, _) = &event {
                    self.stage_in_tasks.remove(id);
                    self.progress.remove(id);
                }
                if let AgentInput::Finished(id, _) = &event {
                    self.stage_out_cancellations.remove(id);
                }
                self.state.handle_event(event, clock::read_clocks());
            }
            AgentEvent::Usage(usage) => self.send_node_report(usage),
            // A retried stage-out belongs to an ended launch, so its progress entry would never be
            // removed.
            AgentEvent::Progress(id, _)
                if self.state.get_phase(id).is_none_or(AttemptPhase::is_ended) => {}
            AgentEvent::Progress(id, progress) => _ = self.progress.insert(id, progress),
            AgentEvent::Probe(probe_result) => {
                if self.probes.record_result(probe_result) {
                    self.supervisor.queue_message(&AgentToSupervisorMessage::RequestUsage);
                }
            }
            AgentEvent::SupervisorDisconnected => {
                tracing::warn!("the supervisor has disconnected");
                self.execute_effects().await?;
                self.connect_to_supervisor().await?;
            }
        }
        Ok(())
    }

    fn handle_heartbeat(&mut self) {
        self.supervisor.queue_message(&AgentToSupervisorMessage::RequestUsage);
        let now = clock::read_monotonic();
        let Some(config) = self.state.config().filter(|_| now >= self.next_cleanup_at) else {
            return;
        };
        let retention_period = config.execution.keep_leftovers;
        self.next_cleanup_at = now + CLEANUP_INTERVAL.min(retention_period);
        let active_attempts: BTreeSet<_> = self
            .state
            .iter_launches()
            .map(|entry| format_attempt_name(&entry.0.assignment.attempt))
            .collect();
        let (context, scratch_roots) = (
            self.context.clone(),
            Vec::from_iter(self.agent_options.scratch_roots.values().cloned()),
        );
        // With a period of zero, the cleanup could remove the directories of a job that starts
        // concurrently.
        let retention_period = retention_period.max(DurationMs::from(HEARTBEAT_INTERVAL));
        task::spawn_blocking(move || {
            retention::remove_expired_files(
                &context.paths,
                context.server_connection.node(),
                &scratch_roots,
                &active_attempts,
                retention_period,
            );
        });
    }

    fn send_node_report(&mut self, usage: Vec<(LaunchId, ResourceUsage)>) {
        let running_telemetry =
            usage.into_iter().map(|(id, usage)| (id, Telemetry { usage, transfer: None }));
        let transfer_telemetry = self.progress.iter().map(|(id, progress)| {
            let usage = self
                .state
                .get_phase(*id)
                .and_then(AttemptPhase::get_result)
                .map(|result| result.usage);
            (*id, Telemetry { usage: usage.unwrap_or_default(), transfer: Some(*progress) })
        });
        self.context.server_connection.send(AgentToServerMessage::Node(NodeReport {
            load: hardware::get_load_average(),
            health_error: self.probes.get_health_errors(),
            collected: self.probes.get_collected_resources(),
            collector_error: self.probes.get_collector_errors(),
            confinement_warning: self.supervisor.confinement_warning.clone(),
            launches: running_telemetry.chain(transfer_telemetry).collect(),
        }));
    }

    async fn execute_effects(&mut self) -> Result<(), Error> {
        let effects = self.state.take_effects();
        self.journal.append_records(effects.records, effects.needs_sync)?;
        self.propagate_config();
        for output in effects.outputs {
            self.execute_output(output);
        }
        self.supervisor.flush().await;
        if self.journal.is_full() {
            self.journal = Journal::create(
                &self.context.paths.get_journal_path(),
                self.state.build_snapshot(),
            )?;
        }
        self.phase_watchers.retain(|id, sender| {
            let Some(phase) = self.state.get_phase(*id) else { return false };
            sender.send_if_modified(|current| {
                (current != phase).then(|| current.clone_from(phase)).is_some()
            });
            !sender.is_closed()
        });
        Ok(())
    }

    fn propagate_config(&mut self) {
        let Some(config) = self.state.config() else { return };
        if self.config.borrow().as_deref() != Some(config) {
            self.config.send_replace(Some(Arc::new(config.clone())));
            self.supervisor
                .queue_message(&AgentToSupervisorMessage::Configure(Box::new(config.clone())));
            self.probes.restart_probes(&config.execution, &self.context);
            self.next_cleanup_at = TimestampMs(0);
        }
    }

    fn execute_output(&mut self, output: AgentOutput) {
        match output {
            AgentOutput::Send(message) => {
                if matches!(message, AgentToServerMessage::Register { .. }) {
                    self.supervisor.queue_message(&AgentToSupervisorMessage::RequestUsage);
                }
                self.context.server_connection.send(message);
            }
            AgentOutput::Start(start) => {
                self.supervisor.queue_message(&AgentToSupervisorMessage::Start(start))
            }
            AgentOutput::Control(id, control) => {
                self.supervisor.queue_message(&AgentToSupervisorMessage::Control(id, control))
            }
            AgentOutput::DiscardExit(id) => {
                self.supervisor.queue_deferred_message(&AgentToSupervisorMessage::DiscardExit(id))
            }
            AgentOutput::StageIn(launch) => {
                let id = launch.id;
                self.stage_in_tasks
                    .insert(id, tokio::spawn(transfers::stage_in(self.context.clone(), launch)));
            }
            AgentOutput::Finish { launch, result, stages_out } => {
                self.stage_in_tasks.remove(&launch.id).inspect(JoinHandle::abort);
                let (context, (cancel, cancellation)) = (self.context.clone(), oneshot::channel());
                self.stage_out_cancellations.insert(launch.id, cancel);
                tokio::spawn(transfers::finish_launch(
                    context,
                    launch,
                    result,
                    stages_out,
                    cancellation,
                ));
            }
            // The send fails if the stage-out has just completed.
            AgentOutput::CancelStageOut(id) => {
                _ = self.stage_out_cancellations.remove(&id).map(|cancel| cancel.send(()))
            }
            AgentOutput::CheckAccount(account) => {
                _ = tokio::spawn(self.context.clone().report_account(account))
            }
            AgentOutput::CleanAccount(lease) => {
                let scratch_roots = self.agent_options.scratch_roots.values().cloned().collect();
                tokio::spawn(self.context.clone().clean_pool_account(lease, scratch_roots));
            }
        }
    }
}

impl AgentContext {
    fn send_event(&self, event: AgentEvent) {
        // The send fails only when the agent is stopping.
        let _ = self.event_sender.send(event);
    }

    /// Returns the agent configuration, waiting until the server has sent it.
    async fn wait_for_config(&self) -> Arc<AgentConfig> {
        let mut config = self.config.clone();
        let current = config.wait_for(Option::is_some).await.ok().and_then(|value| value.clone());
        match current {
            Some(config) => config,
            None => std::future::pending().await,
        }
    }
}

impl From<SupervisorToAgentMessage> for AgentEvent {
    fn from(message: SupervisorToAgentMessage) -> Self {
        match message {
            SupervisorToAgentMessage::Started(id) => Self::StateMachine(AgentInput::Started(id)),
            SupervisorToAgentMessage::ControlAcked(id, control_ack) => {
                Self::StateMachine(AgentInput::ControlAcked(id, control_ack))
            }
            SupervisorToAgentMessage::Exited(id, result) => {
                Self::StateMachine(AgentInput::Exited(id, result))
            }
            SupervisorToAgentMessage::Usage(usage) => Self::Usage(usage),
        }
    }
}
