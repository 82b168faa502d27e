//! A simulated server process: a production replica, driven as the real server drives it.

use hansa_model::{ClockReading, Digest, DurationMs, Recurrence, TimestampMs, Version, codec};
use hansa_protocol::{DispatchMessage, PeerMessage};
use hansa_replica::{
    RecurrenceError, Replica, ReplicaAction, ReplicaConfig, ReplicaServices, ReplicaStorage,
    ReplicaStorageError, SavedSnapshot,
};
use hansa_site::{RetryIntervals, SiteEvent, SiteOutput};

use crate::checks::{self, Guarantee, Violation};
use crate::disk::MemoryDisk;
use crate::network::{ConnectionId, ConnectionTable, HostId};
use crate::simulator::{ClockOffsets, Simulator, parse_or_panic};
use crate::upgrades::reencode_for_version;

type ReplicaInput = Box<dyn FnOnce(&mut Replica<MemoryDisk>, ClockReading)>;

/// A simulated server. Its network address is its index.
#[derive(Default)]
pub(crate) struct SimulatedServer {
    pub name: String,
    pub site: usize,
    /// The newest format version that the server's executable supports.
    pub version: Version,
    /// The server's storage; `None` until a replica has joined on this server.
    pub disk: Option<MemoryDisk>,
    pub replica: Option<Replica<MemoryDisk>>,
    pub clock_offsets: ClockOffsets,
    pub connections: ConnectionTable,
    /// `process_id` uniquely identifies the current process, and `leader_generation` its current
    /// period as leader.
    pub process_id: u64,
    pub leader_generation: u64,
    pub paused_until: TimestampMs,
    pending_inputs: Vec<ReplicaInput>,
    wakeup: Option<TimestampMs>,
}

/// Fake signing, in which a site's key and certificate are both its name.
struct FakeServices(Vec<u8>);

impl ReplicaServices for FakeServices {
    fn sign_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        Digest::from_value(&(&self.0, bytes)).0.to_vec()
    }

    fn verify_signature(&self, ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool {
        Self(ca_certificate.to_vec()).sign_bytes(bytes) == signature
    }

    fn get_next_occurrence(
        &self,
        _: &Recurrence,
        _: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError> {
        Err(RecurrenceError::Unsupported)
    }
}

impl SimulatedServer {
    pub fn new(name: String, site: usize, version: Version) -> Self {
        Self { name, site, version, ..Self::default() }
    }

    pub fn is_leader(&self) -> bool {
        self.replica.as_ref().is_some_and(Replica::is_leader)
    }
}

impl Simulator {
    /// Starts server `index`. Has no effect if the server is already running or has no disk.
    pub fn start_server(&mut self, index: usize) {
        let server = &mut self.servers[index];
        let Some(disk) = server.disk.clone().filter(|_| server.replica.is_none()) else { return };
        let services = Box::new(FakeServices(self.sites[server.site].get_ca_certificate()));
        let config = ReplicaConfig {
            tick_interval: self.scenario.tick_interval,
            max_entry_bytes: self.scenario.max_entry_bytes,
            snapshot_bytes: self.scenario.snapshot_bytes,
            version: server.version,
            intervals: RetryIntervals {
                max_pending_stage_outs: 4,
                report_page_size: 3,
                ..RetryIntervals::default()
            },
            ..ReplicaConfig::new(index.to_string(), self.random.u64(..))
        };
        server.clock_offsets.boot_time = self.now - DurationMs(self.random.u64(..100_000));
        trace!(self, "{} starts", server.name);
        match Replica::open(disk, services, config, server.clock_offsets.read_clocks(self.now)) {
            Ok(replica) => server.replica = Some(replica),
            Err(error) => self.handle_storage_error(index, &error),
        }
        self.schedule_server_wakeup(index, self.now);
    }

    /// Crashes the server with a power loss, which is the worst case.
    pub fn crash_server(&mut self, index: usize) {
        let server = &mut self.servers[index];
        trace!(self, "{} crashes", server.name);
        if let Some(disk) = &server.disk {
            disk.simulate_power_loss(&mut self.random);
        }
        (server.replica, server.wakeup, server.paused_until) = (None, None, TimestampMs(0));
        server.pending_inputs.clear();
        server.process_id = self.oracle.next_sequence_number();
    }

    pub fn wipe_server(&mut self, index: usize) {
        self.crash_server(index);
        self.servers[index].disk = None;
    }

    fn handle_storage_error(&mut self, index: usize, error: &ReplicaStorageError) {
        if let ReplicaStorageError::Failed { .. } = error {
            self.increment_counter("failed syncs");
            self.crash_server(index);
            self.schedule_event_after(0..=3000, move |simulator| simulator.start_server(index));
        } else {
            let detail = format!("{} stopped: {error}", self.servers[index].name);
            self.record_check_result(Err(Violation {
                guarantee: Guarantee::ReplicaConsistency,
                detail,
            }));
        }
    }

    pub fn send_to_server(&mut self, index: usize, event: SiteEvent) {
        trace!(self, "{} receives {event:?}", self.servers[index].name);
        self.queue_replica_input(index, move |replica, clock| replica.handle_event(clock, event));
    }

    /// Queues `input` with a short random delay, so that some inputs share a batch.
    pub fn queue_replica_input(
        &mut self,
        index: usize,
        input: impl FnOnce(&mut Replica<MemoryDisk>, ClockReading) + 'static,
    ) {
        if self.servers[index].replica.is_some() {
            self.servers[index].pending_inputs.push(Box::new(input));
            let wakeup = self.now + DurationMs(self.random.u64(..3));
            self.schedule_server_wakeup(index, wakeup);
        }
    }

    fn schedule_server_wakeup(&mut self, index: usize, time: TimestampMs) {
        let server = &mut self.servers[index];
        let time = time.max(server.paused_until);
        if server.wakeup.is_none_or(|wakeup| time < wakeup) {
            server.wakeup = Some(time);
            self.schedule_at(time, move |simulator| {
                if simulator.servers[index].wakeup.take_if(|wakeup| *wakeup == time).is_some() {
                    simulator.run_server(index);
                }
            });
        }
    }

    fn run_server(&mut self, index: usize) {
        let server = &mut self.servers[index];
        if server.paused_until > self.now {
            return self.schedule_server_wakeup(index, self.now);
        }
        let Some(replica) = &mut server.replica else { return };
        let (clock, mut actions) = (server.clock_offsets.read_clocks(self.now), Vec::new());
        for input in server.pending_inputs.drain(..) {
            input(replica, clock);
        }
        let result = replica.flush_batch(clock, &mut |action| actions.push(action));
        let latest = self.oracle.latest_wall_time.entry(server.site).or_default();
        *latest = clock.wall.max(*latest);
        let site = &mut self.sites[server.site];
        site.committed_index = site.committed_index.max(replica.get_applied_index());
        if let Some(wakeup) = replica.get_next_wakeup() {
            let wakeup = server.clock_offsets.to_virtual_time(wakeup).max(self.now + DurationMs(1));
            self.schedule_server_wakeup(index, wakeup);
        }
        self.record_check_result(checks::check_site_version(&self.servers[index]));
        // A batch's responses precede its messages regardless of the order produced, so record all
        // outputs first.
        for action in &actions {
            if let ReplicaAction::Output(output) = action {
                self.oracle.record_output(self.servers[index].site, output);
                let result = checks::check_output_consent(self, index, output);
                self.record_check_result(result);
            }
        }
        for action in actions {
            self.execute_replica_action(index, action);
        }
        if let Err(error) = result {
            self.handle_storage_error(index, &error);
        }
    }

    fn execute_replica_action(&mut self, index: usize, action: ReplicaAction) {
        match action {
            ReplicaAction::Output(output) => self.execute_site_output(index, output),
            ReplicaAction::Send { address, message } => {
                let to: usize = parse_or_panic(address);
                let version = self.servers[index].version;
                self.send_message(HostId::Server(index), HostId::Server(to), move |simulator| {
                    simulator.queue_replica_input(to, move |replica, clock| {
                        replica.receive_message(clock, message, version)
                    });
                });
            }
            ReplicaAction::BecameLeader => {
                trace!(self, "{} becomes leader", self.servers[index].name);
                self.increment_counter("elections");
                self.servers[index].leader_generation = self.oracle.next_sequence_number();
                self.servers[index].connections.clear();
                self.update_connections(index);
            }
            ReplicaAction::SteppedDown => trace!(self, "{} steps down", self.servers[index].name),
            ReplicaAction::MembershipChanged { request_id, result } => {
                self.handle_membership_result(index, request_id, result)
            }
            ReplicaAction::Snapshot(job) => self.run_in_background(index, move |simulator| {
                let snapshot = match job.into_stored_snapshot() {
                    Ok(snapshot) => snapshot,
                    Err(error) => return simulator.handle_storage_error(index, &error),
                };
                let saved = SavedSnapshot::from(&snapshot);
                simulator.increment_counter("snapshots");
                simulator.queue_replica_input(index, move |replica, clock| {
                    if replica.get_storage_mut().save_snapshot(&snapshot).is_ok() {
                        replica.handle_snapshot_saved(clock, saved);
                    }
                });
            }),
            ReplicaAction::FetchArchive { address } => {
                let source: usize = parse_or_panic(address);
                let is_connected =
                    self.are_connected(HostId::Server(index), HostId::Server(source));
                let disk = self.servers[source].disk.as_ref().filter(|_| is_connected);
                let disk_copy = disk.map(MemoryDisk::create_copy);
                self.increment_counter("store archives fetched");
                self.run_in_background(index, move |simulator| {
                    simulator.queue_replica_input(index, move |replica, _| {
                        replica.handle_archive_fetched(disk_copy)
                    });
                });
            }
            ReplicaAction::Removed => {
                self.increment_counter("replicas removed");
                self.wipe_server(index);
            }
        }
    }

    /// Runs `callback` after a random delay, unless the server process has crashed by then.
    fn run_in_background(&mut self, index: usize, callback: impl FnOnce(&mut Self) + 'static) {
        let process_id = self.servers[index].process_id;
        self.schedule_event_after(1..=800, move |simulator| {
            if simulator.servers[index].process_id == process_id {
                callback(simulator);
            }
        });
    }

    fn execute_site_output(&mut self, index: usize, output: SiteOutput) {
        let server = &self.servers[index];
        trace!(self, "{} outputs {output:?}", server.name);
        let (local_host, local_site, leader_generation) =
            (HostId::Server(index), server.site, server.leader_generation);
        match output {
            SiteOutput::Response { request_id, rpc_result: response } => {
                self.handle_response(request_id, response)
            }
            SiteOutput::ToAgent { node, message } => {
                let (name, node) = (node.as_str(), self.find_node_index(&node));
                let message = reencode_for_version(
                    message,
                    self.negotiate_version(index, ConnectionId::Agent(node)),
                );
                self.record_check_result(checks::check_message(
                    &message,
                    name,
                    self.nodes[node].supervisor_version,
                ));
                let fence_count = self.nodes[node].fence_count;
                self.send_message(local_host, HostId::Node(node), move |simulator| {
                    // Drop messages sent before the node was fenced; otherwise fencing would not
                    // prevent a launch.
                    if simulator.nodes[node].fence_count == fence_count {
                        simulator
                            .send_to_agent(node, hansa_agent_core::AgentInput::Server(message));
                    }
                });
            }
            SiteOutput::ToPeer { site, message } => {
                let peer = self.sites.iter().position(|peer| peer.name == site);
                let Some(to) = peer.and_then(|peer| self.pick_leader(peer)) else { return };
                let message = reencode_for_version(
                    message,
                    self.get_site_version(index).min(self.get_site_version(to)),
                );
                if let PeerMessage::Dispatch(DispatchMessage::Grant { .. }) = message {
                    self.handle_grant_sent(self.servers[to].site);
                    if self.servers[to].version != self.servers[index].version {
                        self.increment_counter("grants between versions");
                    }
                }
                self.record_check_result(checks::check_message(
                    &message,
                    site.as_str(),
                    self.servers[to].version,
                ));
                let required_version = codec::get_required_version(&message);
                let event = SiteEvent::Peer { site: self.sites[local_site].name.clone(), message };
                self.send_message(local_host, HostId::Server(to), move |simulator| {
                    simulator.receive_on_connection(
                        to,
                        ConnectionId::Peer(local_site),
                        leader_generation,
                        required_version,
                        event,
                    );
                });
            }
            SiteOutput::Fence { node, .. } => self.run_in_background(index, move |simulator| {
                let succeeded = simulator.sample_probability(700);
                if succeeded {
                    simulator.fence_node(simulator.find_node_index(&node));
                }
                simulator.send_to_server(index, SiteEvent::Fenced { node, succeeded });
            }),
            SiteOutput::Route { request_id, route } => self.handle_route(request_id, route),
            SiteOutput::Mail { .. } | SiteOutput::Log { .. } => {}
        }
    }
}
