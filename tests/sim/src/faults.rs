//! The fault phase: the kinds of fault and their injection.

use hansa_api::{NodeAction, OperatorRequest};
use hansa_model::{DurationMs, FailureSource, TimestampMs};
use hansa_replica::MembershipChange;

use crate::checks::Violation;
use crate::network::{HostId, NetworkPartition};
use crate::oracle::{LostDeclaration, LostTarget, SequenceNumber};
use crate::scenario::pick_random_element;
use crate::simulator::Simulator;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    PartitionSite,
    PartitionHost,
    PartitionLink,
    CrashServer,
    CrashSite,
    FailSync,
    PauseServer,
    ReplaceReplica,
    KillAgent,
    KillSupervisor,
    Reboot,
    JumpClock,
    Restore,
    /// The next grant to a site arrives, the site's outbound messages are dropped, and it is then
    /// restored from a backup.
    RestoreAfterGrant,
    /// `DeclareNodeLost` and `DeclarePeerLost` are false declarations: the node or site is only
    /// unreachable.
    DeclareNodeLost,
    DeclarePeerLost,
    DestroyNode,
    DestroySite,
    /// A rolling upgrade of a site that has the previous format version.
    Upgrade,
    /// Every launch fails on one node, or with `FailSiteLaunches` on all of a site's nodes.
    FailNodeLaunches,
    FailSiteLaunches,
    /// Stops the agent that accesses the users' files.
    StopSubmitHost,
}

impl Fault {
    pub const ALL: [Self; 22] = [
        Self::PartitionSite,
        Self::PartitionHost,
        Self::PartitionLink,
        Self::CrashServer,
        Self::CrashSite,
        Self::FailSync,
        Self::PauseServer,
        Self::ReplaceReplica,
        Self::KillAgent,
        Self::KillSupervisor,
        Self::Reboot,
        Self::JumpClock,
        Self::Restore,
        Self::RestoreAfterGrant,
        Self::DeclareNodeLost,
        Self::DeclarePeerLost,
        Self::DestroyNode,
        Self::DestroySite,
        Self::Upgrade,
        Self::FailNodeLaunches,
        Self::FailSiteLaunches,
        Self::StopSubmitHost,
    ];
}

impl Simulator {
    pub fn run_fault_phase(&mut self) -> Result<(), Violation> {
        self.is_fault_phase = true;
        self.schedule_workload();
        self.schedule_next_fault();
        for site in 0..self.sites.len() {
            if self.sample_probability(300) {
                let time =
                    self.now + DurationMs(self.random.u64(..self.scenario.fault_phase_duration.0));
                self.schedule_in_fault_phase(time, site, move |simulator| {
                    simulator.begin_rolling_upgrade(site)
                });
            }
        }
        self.run_for_duration(self.scenario.fault_phase_duration)
    }

    fn schedule_next_fault(&mut self) {
        self.schedule_event_after(0..=2 * self.scenario.fault_interval.0, |simulator| {
            let fault = simulator.choose_random_element(simulator.scenario.faults.clone());
            if let Some(fault) = fault.filter(|_| simulator.is_fault_phase) {
                let site = simulator.random.usize(..simulator.sites.len());
                if !simulator.sites[site].is_destroyed {
                    simulator.inject_fault(fault, site);
                }
                simulator.schedule_next_fault();
            }
        });
    }

    fn inject_fault(&mut self, fault: Fault, site: usize) {
        let any_server = self.random.usize(self.sites[site].servers.clone());
        let server =
            self.pick_leader(site).filter(|_| self.sample_probability(700)).unwrap_or(any_server);
        let node = self.random.usize(self.sites[site].nodes.clone());
        let host =
            pick_random_element(&mut self.random, [HostId::Server(server), HostId::Node(node)]);
        let max_duration_ms = pick_random_element(&mut self.random, [500, 4000, 15_000]);
        let until = self.now + DurationMs(self.random.u64(..max_duration_ms));
        let directions =
            pick_random_element(&mut self.random, [(true, true), (true, false), (false, true)]);
        trace!(self, "FAULT {fault:?} at site {site}, server {server}, node {node}, to {until:?}");
        self.increment_counter("faults");
        match fault {
            Fault::PartitionSite => {
                self.isolate_hosts(self.list_site_hosts(site), until, directions)
            }
            Fault::PartitionHost => self.isolate_hosts(vec![host], until, directions),
            Fault::PartitionLink => {
                let to = self.choose_random_element(self.list_hosts()).into_iter().collect();
                self.network.partitions.push(NetworkPartition { from: vec![host], to, until });
            }
            Fault::CrashServer => self.crash_server_until(server, until),
            Fault::CrashSite => {
                for index in self.sites[site].servers.clone() {
                    self.crash_server_until(index, until);
                }
            }
            Fault::FailSync => {
                if let Some(disk) = &self.servers[server].disk {
                    disk.set_next_sync_fails(true);
                }
            }
            Fault::PauseServer => self.servers[server].paused_until = until,
            Fault::ReplaceReplica => self.replace_replica(site, server),
            Fault::KillAgent if self.random.bool() => {
                self.nodes[node].crashes_after_next_write = true
            }
            Fault::KillAgent => {
                self.kill_agent(node);
                self.schedule_at(until, move |simulator| simulator.start_agent(node));
            }
            Fault::KillSupervisor => {
                self.kill_supervisor(node);
                self.send_supervisor_state(node);
            }
            Fault::Reboot => {
                self.simulate_power_loss(node);
                self.schedule_at(until, move |simulator| simulator.start_agent(node));
            }
            Fault::JumpClock => {
                self.oracle.has_clock_jumped |= matches!(host, HostId::Server(_));
                let clock_offsets = match host {
                    HostId::Server(server) => &mut self.servers[server].clock_offsets,
                    HostId::Node(node) => &mut self.nodes[node].clock_offsets,
                };
                clock_offsets.wall_offset_ms = self.random.i64(-60_000..=60_000);
            }
            Fault::Restore => {
                self.back_up_site(site);
                self.schedule_in_fault_phase(until, site, move |simulator| {
                    simulator.restore_site(site)
                });
            }
            Fault::RestoreAfterGrant => {
                self.back_up_site(site);
                self.sites[site].restores_after_next_grant = true;
            }
            Fault::DeclareNodeLost => {
                self.isolate_hosts(
                    vec![HostId::Node(node)],
                    until + DurationMs(1000),
                    (true, true),
                );
                let target = LostTarget::Node(self.nodes[node].name.clone());
                self.schedule_in_fault_phase(self.now + DurationMs(600), site, |simulator| {
                    simulator.declare_lost(target)
                });
            }
            Fault::DeclarePeerLost => {
                let origin = self.random.usize(..self.sites.len());
                self.isolate_hosts(
                    self.list_site_hosts(site),
                    until + DurationMs(1000),
                    (true, true),
                );
                if origin != site {
                    let target = LostTarget::Peer { origin, executor: site };
                    self.schedule_in_fault_phase(self.now + DurationMs(600), site, |simulator| {
                        simulator.declare_lost(target)
                    });
                }
            }
            // A site's first node and the grid's first site are never destroyed, so that small jobs
            // stay feasible.
            Fault::DestroyNode
                if node != self.sites[site].nodes.start && self.sample_probability(300) =>
            {
                self.destroy_node(node);
            }
            Fault::DestroySite if site != 0 && self.sample_probability(150) => {
                self.destroy_site(site)
            }
            Fault::DestroyNode | Fault::DestroySite => {}
            Fault::FailNodeLaunches | Fault::FailSiteLaunches => {
                let launch_fault = Some((
                    until,
                    pick_random_element(
                        &mut self.random,
                        [FailureSource::Job, FailureSource::Node],
                    ),
                ));
                let nodes = if fault == Fault::FailSiteLaunches {
                    self.sites[site].nodes.clone()
                } else {
                    node..node + 1
                };
                for node in self.nodes[nodes].iter_mut() {
                    node.launch_fault = launch_fault;
                }
            }
            Fault::StopSubmitHost => {
                let node = self.sites[site].nodes.start;
                self.kill_agent(node);
                self.schedule_at(until, move |simulator| simulator.start_agent(node));
            }
            Fault::Upgrade => self.begin_rolling_upgrade(site),
        }
    }

    pub fn handle_grant_sent(&mut self, site: usize) {
        if std::mem::take(&mut self.sites[site].restores_after_next_grant) && self.is_fault_phase {
            let until = self.now + DurationMs(self.random.u64(100..4000));
            self.isolate_hosts(self.list_site_hosts(site), until, (false, true));
            self.schedule_in_fault_phase(until, site, move |simulator| {
                simulator.restore_site(site)
            });
        }
    }

    fn schedule_in_fault_phase(
        &mut self,
        time: TimestampMs,
        site: usize,
        callback: impl FnOnce(&mut Self) + 'static,
    ) {
        self.schedule_at(time, move |simulator| {
            if simulator.is_fault_phase && !simulator.sites[site].is_destroyed {
                callback(simulator);
            }
        });
    }

    fn crash_server_until(&mut self, server: usize, until: TimestampMs) {
        self.crash_server(server);
        self.schedule_at(until, move |simulator| simulator.start_server(server));
    }

    /// Either wipes the replica's disk, or removes the running replica as an operator would.
    fn replace_replica(&mut self, site: usize, server: usize) {
        let has_redundancy = self.sites[site].servers.len() > 1 && self.has_all_voters(site);
        if !has_redundancy || std::mem::replace(&mut self.sites[site].has_replaced_replica, true) {
            return;
        }
        let id = self.servers[server].replica.as_ref().map(|replica| replica.get_id());
        match id.zip(self.pick_leader(site)).filter(|_| self.random.bool()) {
            Some((id, leader)) => self.change_members(leader, MembershipChange::Remove(id), None),
            None => self.wipe_server(server),
        }
    }

    fn destroy_node(&mut self, node: usize) {
        self.increment_counter("nodes destroyed");
        self.simulate_power_loss(node);
        self.nodes[node].is_destroyed = true;
    }

    fn destroy_site(&mut self, site: usize) {
        self.increment_counter("sites destroyed");
        self.sites[site].is_destroyed = true;
        self.requests.cancel_site_requests(site);
        for server in self.sites[site].servers.clone() {
            self.wipe_server(server);
        }
        for node in self.sites[site].nodes.clone() {
            self.destroy_node(node);
        }
        let site_jobs = self.oracle.jobs.iter_mut().filter(|job| job.site == site);
        for job in site_jobs {
            job.may_be_lost = true;
        }
    }

    pub fn declare_lost(&mut self, target: LostTarget) {
        let (site, request) = match &target {
            LostTarget::Node(node) => {
                let request =
                    OperatorRequest::Node { node: node.clone(), action: NodeAction::Lost };
                (self.nodes[self.find_node_index(node)].site, request)
            }
            &LostTarget::Peer { origin, executor } => {
                (origin, OperatorRequest::PeerLost(self.sites[executor].name.clone()))
            }
        };
        let index = self.oracle.lost_declarations.len();
        self.oracle.lost_declarations.push(LostDeclaration { target, until: SequenceNumber::MAX });
        self.send_operator_request(site, request, move |simulator, _| {
            simulator.increment_counter("declared lost");
            simulator.oracle.lost_declarations[index].until =
                simulator.oracle.next_sequence_number();
        });
    }
}
