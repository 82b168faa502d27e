//! The simulated network: message loss, duplication and delay, one-way partitions, and the
//! connection state seen by leaders.

use std::collections::BTreeMap;

use hansa_model::{DurationMs, TimestampMs, Version};
use hansa_site::SiteEvent;

use crate::simulator::Simulator;

/// A server or node, identified by its index in the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostId {
    Server(usize),
    Node(usize),
}

/// The remote end of one of a leader's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ConnectionId {
    Agent(usize),
    Peer(usize),
}

/// The connections that a leader considers up, each with the id of the remote process and the
/// negotiated version.
pub(crate) type ConnectionTable = BTreeMap<ConnectionId, (u64, Version)>;

#[derive(Default)]
pub(crate) struct Network {
    pub partitions: Vec<NetworkPartition>,
    /// While `is_paired` is false, no peer connections are established.
    pub is_paired: bool,
}

pub(crate) struct NetworkPartition {
    pub from: Vec<HostId>,
    pub to: Vec<HostId>,
    pub until: TimestampMs,
}

impl Simulator {
    pub fn is_reachable(&self, from: HostId, to: HostId) -> bool {
        let blocks = |partition: &NetworkPartition| {
            partition.from.contains(&from) && partition.to.contains(&to)
        };
        !self
            .network
            .partitions
            .iter()
            .any(|partition| partition.until > self.now && blocks(partition))
    }

    pub fn are_connected(&self, first: HostId, second: HostId) -> bool {
        self.is_reachable(first, second) && self.is_reachable(second, first)
    }

    /// Partitions `hosts` from all other hosts, in the given directions, until `until`.
    pub fn isolate_hosts(
        &mut self,
        hosts: Vec<HostId>,
        until: TimestampMs,
        (inbound, outbound): (bool, bool),
    ) {
        let mut others = self.list_hosts();
        others.retain(|host| !hosts.contains(host));
        let (from, to) = (others.clone(), hosts.clone());
        self.network.partitions.extend(inbound.then_some(NetworkPartition { from, to, until }));
        self.network.partitions.extend(outbound.then_some(NetworkPartition {
            from: hosts,
            to: others,
            until,
        }));
    }

    pub fn list_hosts(&self) -> Vec<HostId> {
        let servers = (0..self.servers.len()).map(HostId::Server);
        servers.chain((0..self.nodes.len()).map(HostId::Node)).collect()
    }

    pub fn get_host_site(&self, host: HostId) -> usize {
        match host {
            HostId::Server(server) => self.servers[server].site,
            HostId::Node(node) => self.nodes[node].site,
        }
    }

    pub fn list_site_hosts(&self, site: usize) -> Vec<HostId> {
        self.list_hosts().into_iter().filter(|host| self.get_host_site(*host) == site).collect()
    }

    /// Calls `on_delivery` once for each copy of the message that is delivered.
    pub fn send_message(
        &mut self,
        from: HostId,
        to: HostId,
        on_delivery: impl FnOnce(&mut Self) + Clone + 'static,
    ) {
        let fault_rates =
            if self.is_fault_phase { self.scenario.fault_rates } else { Default::default() };
        if !self.is_reachable(from, to) || self.sample_probability(fault_rates.lost) {
            return;
        }
        let normal_latency =
            if self.get_host_site(from) == self.get_host_site(to) { 1..=5 } else { 10..=60 };
        let duplicate =
            self.sample_probability(fault_rates.duplicated).then(|| on_delivery.clone());
        for on_delivery in duplicate.into_iter().chain([on_delivery]) {
            let delay = if self.sample_probability(fault_rates.delayed) {
                100..=8000
            } else {
                normal_latency.clone()
            };
            self.schedule_event_after(delay, on_delivery);
        }
    }

    /// Picks a server that considers itself the leader of `site`. After a partition there may be
    /// two.
    pub fn pick_leader(&mut self, site: usize) -> Option<usize> {
        let leaders = self.iter_leaders(site).collect();
        self.choose_random_element(leaders)
    }

    pub fn iter_leaders(&self, site: usize) -> impl Iterator<Item = usize> {
        self.sites[site].servers.clone().filter(|&server| self.servers[server].is_leader())
    }

    /// Notifies each leader of the connections that have come up or gone down.
    pub fn poll_connections(&mut self) {
        let now = self.now;
        self.network.partitions.retain(|partition| partition.until > now);
        for server in 0..self.servers.len() {
            if self.servers[server].is_leader() {
                self.update_connections(server);
            }
        }
    }

    pub fn update_connections(&mut self, server: usize) {
        let (local_host, site) = (HostId::Server(server), self.servers[server].site);
        let agents = self.sites[site].nodes.clone().map(|node| {
            let is_up = self.nodes[node].agent.is_some()
                && self.are_connected(local_host, HostId::Node(node));
            (ConnectionId::Agent(node), is_up.then_some(self.nodes[node].process_id))
        });
        let peers = (0..self.sites.len())
            .filter(|&peer| peer != site && self.network.is_paired)
            .map(|peer| {
                let leader = self
                    .iter_leaders(peer)
                    .find(|&candidate| self.are_connected(local_host, HostId::Server(candidate)));
                (
                    ConnectionId::Peer(peer),
                    leader.map(|leader| self.servers[leader].leader_generation),
                )
            });
        for (connection, remote_id) in agents.chain(peers).collect::<Vec<_>>() {
            self.set_connection_state(server, connection, remote_id);
        }
    }

    /// Delivers `event` over `connection`, first bringing it up if needed. Drops `event` if the
    /// connection's version is below `required_version`.
    pub fn receive_on_connection(
        &mut self,
        server: usize,
        connection: ConnectionId,
        remote_id: u64,
        required_version: Version,
        event: SiteEvent,
    ) {
        if self.servers[server].is_leader() {
            if !self.servers[server].connections.contains_key(&connection) {
                self.set_connection_state(server, connection, Some(remote_id));
            }
            if self.servers[server].connections[&connection].1 >= required_version {
                self.send_to_server(server, event);
            }
        }
    }

    fn set_connection_state(
        &mut self,
        server: usize,
        connection: ConnectionId,
        remote_id: Option<u64>,
    ) {
        let version = self.negotiate_version(server, connection);
        let connection_state = remote_id.map(|connection_state| (connection_state, version));
        let connections = &mut self.servers[server].connections;
        let previous = match connection_state {
            Some(new_state) => connections.insert(connection, new_state),
            None => connections.remove(&connection),
        };
        if previous == connection_state {
            return;
        }
        let (down, up) = match connection {
            ConnectionId::Agent(node) => {
                let name = &self.nodes[node].name;
                (
                    SiteEvent::AgentDown(name.clone()),
                    vec![SiteEvent::AgentUp(name.clone(), version)],
                )
            }
            ConnectionId::Peer(peer) => {
                let site = &self.sites[peer].name;
                let round_trip =
                    SiteEvent::RoundTrip { site: site.clone(), duration: DurationMs(70) };
                let up = vec![SiteEvent::PeerUp(site.clone(), version), round_trip];
                (SiteEvent::PeerDown { site: site.clone(), cause: None }, up)
            }
        };
        let up = up.into_iter().filter(|_| connection_state.is_some());
        for event in previous.map(|_| down).into_iter().chain(up) {
            self.send_to_server(server, event);
        }
    }
}
