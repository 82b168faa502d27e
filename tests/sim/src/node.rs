//! A simulated node: the production agent state machine, with a journal that loses unsynced records
//! on power loss.

use hansa_agent_core::{AgentInput, AgentOutput, JournalRecord};
use hansa_api::AgentToServerMessage;
use hansa_model::{
    ByteSize, DurationMs, ExitReason, FailureSource, Gpu, Hardware, NodeName, RequestError,
    TimestampMs, Version, codec,
};

use crate::checks;
use crate::network::{ConnectionId, HostId};
use crate::scenario::{NODE_AMOUNTS, NODE_CPU_COUNT};
use crate::simulator::{ClockOffsets, Simulator};
use crate::supervisor::SimulatedSupervisor;
use crate::transfers::Transfers;

pub(crate) struct SimulatedNode {
    pub name: NodeName,
    pub site: usize,
    pub agent: Option<hansa_agent_core::AgentState>,
    pub supervisor: SimulatedSupervisor,
    pub agent_version: Version,
    /// The supervisor's format version, never higher than `agent_version`.
    pub supervisor_version: Version,
    pub clock_offsets: ClockOffsets,
    /// Uniquely identifies the current agent process.
    pub process_id: u64,
    pub fence_count: u64,
    pub is_destroyed: bool,
    /// The agent will crash after writing its next records and before executing their outputs.
    pub crashes_after_next_write: bool,
    /// The time until which every launch fails, and the reported failure source.
    pub launch_fault: Option<(TimestampMs, FailureSource)>,
    pub transfers: Transfers,
    boot_id: u64,
    journal: Vec<JournalRecord>,
    synced_count: usize,
    wakeup: Option<TimestampMs>,
}

impl SimulatedNode {
    pub fn new(name: NodeName, site: usize, version: Version) -> Self {
        Self {
            name,
            site,
            agent: None,
            supervisor: SimulatedSupervisor::default(),
            agent_version: version,
            supervisor_version: version,
            clock_offsets: ClockOffsets::default(),
            process_id: 0,
            fence_count: 0,
            is_destroyed: false,
            crashes_after_next_write: false,
            launch_fault: None,
            transfers: Transfers::new(),
            boot_id: 0,
            journal: Vec::new(),
            synced_count: 0,
            wakeup: None,
        }
    }

    pub fn get_launch_fault(&self, now: TimestampMs) -> Option<FailureSource> {
        self.launch_fault
            .filter(|(until, _)| now < *until)
            .map(|(_, failure_source)| failure_source)
    }
}

impl Simulator {
    pub fn find_node_index(&self, name: &NodeName) -> usize {
        self.nodes
            .iter()
            .position(|node| node.name == *name)
            .expect("name must identify a simulated node")
    }

    /// Starts the agent of node `index`. Has no effect if an agent is already running or the node
    /// is destroyed.
    pub fn start_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.agent.is_some() || node.is_destroyed {
            return;
        }
        trace!(self, "{} starts its agent", node.name);
        let [_, mem, gpu_count, scratch_size] = NODE_AMOUNTS;
        let hardware = Hardware {
            host: node.name.as_str().into(),
            ncpus: NODE_CPU_COUNT,
            mem: ByteSize(mem),
            gpus: vec![Gpu { model: "simulated".into(), mem: ByteSize::ZERO }; gpu_count as usize],
            resources: [("scratch_local".into(), scratch_size.to_string().into())].into(),
            ..Hardware::default()
        };
        let agent = hansa_agent_core::AgentState::from_journal(
            node.journal.clone(),
            hardware,
            node.boot_id,
        );
        if self.random.bool() {
            node.journal = agent.build_snapshot();
            node.synced_count = node.journal.len();
        }
        node.agent = Some(agent);
        self.send_supervisor_state(index);
    }

    /// Kills the agent of node `index`. The node's jobs keep running, and all journal records are
    /// kept.
    pub fn kill_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        trace!(self, "agent of {} is killed", node.name);
        (node.agent, node.wakeup, node.crashes_after_next_write) = (None, None, false);
        node.transfers.clear();
        node.process_id = self.oracle.next_sequence_number();
    }

    pub fn simulate_power_loss(&mut self, index: usize) {
        self.kill_agent(index);
        self.kill_supervisor(index);
        let node = &mut self.nodes[index];
        trace!(self, "{} loses power", node.name);
        node.journal.truncate(self.random.usize(node.synced_count..=node.journal.len()));
        node.synced_count = node.journal.len();
        node.boot_id += 1;
        node.clock_offsets.boot_time = self.now;
    }

    pub fn fence_node(&mut self, index: usize) {
        self.increment_counter("nodes fenced");
        self.simulate_power_loss(index);
        self.nodes[index].fence_count += 1;
        self.schedule_event_after(1000..=8000, move |simulator| simulator.start_agent(index));
    }

    pub fn send_to_agent(&mut self, index: usize, event: AgentInput) {
        let node = &mut self.nodes[index];
        if let Some(agent) = &mut node.agent {
            trace!(self, "{} receives {event:?}", node.name);
            agent.handle_event(event, node.clock_offsets.read_clocks(self.now));
            self.schedule_agent_wakeup(index, self.now);
        }
    }

    fn schedule_agent_wakeup(&mut self, index: usize, time: TimestampMs) {
        if self.nodes[index].wakeup.is_none_or(|wakeup| time < wakeup) {
            self.nodes[index].wakeup = Some(time);
            self.schedule_at(time, move |simulator| {
                if simulator.nodes[index].wakeup.take_if(|wakeup| *wakeup == time).is_some() {
                    simulator.run_agent(index);
                }
            });
        }
    }

    fn run_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some(agent) = &mut node.agent else { return };
        agent.handle_timers(node.clock_offsets.read_clocks(self.now));
        let (effects, wakeup) = (agent.take_effects(), agent.next_wakeup());
        let should_crash = node.crashes_after_next_write && !effects.records.is_empty();
        node.journal.extend(effects.records);
        if should_crash {
            self.oracle.record_node_failure(&node.name);
            self.kill_agent(index);
            return self
                .schedule_event_after(0..=3000, move |simulator| simulator.start_agent(index));
        }
        if effects.needs_sync {
            node.synced_count = node.journal.len();
        }
        if let Some(wakeup) = wakeup {
            let wakeup = node.clock_offsets.to_virtual_time(wakeup).max(self.now + DurationMs(1));
            self.schedule_agent_wakeup(index, wakeup);
        }
        for output in effects.outputs {
            self.execute_agent_output(index, output);
        }
        self.replace_idle_supervisor(index);
    }

    fn execute_agent_output(&mut self, index: usize, output: AgentOutput) {
        match output {
            AgentOutput::Send(message) => {
                let Some(leader) = self.pick_leader(self.nodes[index].site) else { return };
                let server = &self.servers[leader];
                self.record_check_result(checks::check_message(
                    &message,
                    &server.name,
                    server.version,
                ));
                let (node, required_version) =
                    (&self.nodes[index], codec::get_required_version(&message));
                let (process_id, event) = (
                    node.process_id,
                    hansa_site::SiteEvent::Agent { node: node.name.clone(), message },
                );
                self.send_message(HostId::Node(index), HostId::Server(leader), move |simulator| {
                    simulator.receive_on_connection(
                        leader,
                        ConnectionId::Agent(index),
                        process_id,
                        required_version,
                        event,
                    );
                });
            }
            AgentOutput::StageIn(launch) => self.begin_stage_in(index, launch),
            AgentOutput::Start(start) => self.start_process(index, start),
            AgentOutput::Control(launch, control) => self.apply_control(index, launch, &control),
            AgentOutput::Finish { launch, result, stages_out } => {
                if matches!(result.exit_reason, ExitReason::LaunchFailed { .. }) {
                    self.oracle.record_failed_launch(&launch.assignment);
                }
                self.begin_stage_out(index, launch, result, stages_out);
            }
            AgentOutput::CancelStageOut(launch) => {
                self.end_transfer(
                    index,
                    launch,
                    Err(RequestError::Conflict("the job was deleted".into())),
                );
            }
            AgentOutput::CleanAccount(lease) => {
                panic!("no simulated policy has a pool, but {lease:?} is cleaned")
            }
            AgentOutput::CheckAccount(account) => {
                let has_node_fault =
                    self.nodes[index].get_launch_fault(self.now) == Some(FailureSource::Node);
                let error = has_node_fault.then(|| "the directory service timed out".into());
                self.execute_agent_output(
                    index,
                    AgentOutput::Send(AgentToServerMessage::Account {
                        account,
                        error,
                        is_disabled: false,
                    }),
                );
            }
            AgentOutput::DiscardExit(launch) => self.nodes[index].supervisor.discard_exit(launch),
        }
    }
}
