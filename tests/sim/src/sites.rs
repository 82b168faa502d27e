//! Site-level operator actions: bootstrap, pairing, replica membership changes, backup and restore.

use std::ops::Range;

use hansa_api::{JoinRole, OperatorRequest, RpcResult};
use hansa_model::{Digest, DurationMs, Epoch, RequestError, SiteName};
use hansa_replica::{MembershipChange, ReplicaId};
use hansa_site::{BootstrapConfig, JoiningMember, RequestId, SiteEvent};

use crate::checks::{Guarantee, Violation};
use crate::disk::MemoryDisk;
use crate::node::SimulatedNode;
use crate::oracle::SequenceNumber;
use crate::server::SimulatedServer;
use crate::simulator::{ClockOffsets, Simulator, parse_or_panic};

pub(crate) struct SimulatedSite {
    pub name: SiteName,
    pub servers: Range<usize>,
    pub nodes: Range<usize>,
    /// The highest log index that any of the site's replicas has applied.
    pub committed_index: u64,
    pub is_destroyed: bool,
    pub restores_after_next_grant: bool,
    pub is_upgrading: bool,
    /// A job that was unfinished at the operator's last check.
    pub unfinished_job: Option<String>,
    /// Whether a replica of the site has been replaced. Losing a second replica while the first is
    /// being replaced could lose the quorum permanently.
    pub has_replaced_replica: bool,
    backup: Option<(MemoryDisk, SequenceNumber)>,
    pending_change: Option<PendingMembershipChange>,
}

/// A membership change that a server process has not yet responded to.
struct PendingMembershipChange {
    request_id: RequestId,
    server: usize,
    process_id: u64,
    joining_member: Option<usize>,
}

impl SimulatedSite {
    pub fn get_ca_certificate(&self) -> Vec<u8> {
        self.name.as_str().into()
    }
}

impl Simulator {
    /// Sets up the grid without faults, through the requests that its operators would send.
    pub fn set_up_grid(&mut self) -> Result<(), Violation> {
        trace!(self, "{:?}", self.scenario);
        for site in 0..self.scenario.sites.len() {
            self.bootstrap_site(site);
        }
        for site in 0..self.sites.len() {
            self.join_nodes_and_peers(site);
        }
        self.schedule_periodic(250, Self::poll_connections);
        self.schedule_periodic(200, Self::replace_replicas);
        self.run_until(DurationMs::from_secs(60), Guarantee::Liveness, |simulator| {
            let is_unready = |&site: &usize| {
                simulator.requests.has_pending_at(site) || !simulator.has_all_voters(site)
            };
            (0..simulator.sites.len())
                .find(is_unready)
                .map(|site| format!("site {site} is not set up"))
        })?;
        self.network.is_paired = true;
        Ok(())
    }

    fn bootstrap_site(&mut self, site: usize) {
        let (scenario, name) =
            (&self.scenario.sites[site], parse_or_panic::<SiteName>(format!("site{site}")));
        let servers = self.servers.len()..self.servers.len() + scenario.replica_count;
        let nodes = self.nodes.len()..self.nodes.len() + scenario.node_count;
        self.servers.extend(
            servers.clone().map(|index| {
                SimulatedServer::new(format!("{name}-s{index}"), site, scenario.version)
            }),
        );
        self.nodes.extend(nodes.clone().map(|index| {
            SimulatedNode::new(parse_or_panic(format!("{name}-n{index}")), site, scenario.version)
        }));
        self.oracle.preempting_sites.extend((!scenario.preempt_modes.is_empty()).then_some(site));
        let (policy, first_server) = (scenario.build_policy().as_str().into(), servers.start);
        self.sites.push(SimulatedSite {
            name: name.clone(),
            servers,
            nodes,
            committed_index: 0,
            is_destroyed: false,
            restores_after_next_grant: false,
            is_upgrading: false,
            unfinished_job: None,
            has_replaced_replica: false,
            backup: None,
            pending_change: None,
        });
        let now = ClockOffsets::default().read_clocks(self.now).wall;
        let (epoch, ca_certificate) =
            (Epoch::new(now, self.random.u32(..)), self.sites[site].get_ca_certificate());
        let initial_state = hansa_site::Site::from_bootstrap_config(BootstrapConfig {
            name,
            epoch,
            ca_certificate,
            policy,
            now,
        });
        let mut disk = MemoryDisk::default();
        hansa_replica::bootstrap_storage(&mut disk, &initial_state)
            .expect("writing to a new MemoryDisk succeeds");
        self.servers[first_server].disk = Some(disk);
        self.start_server(first_server);
    }

    /// Joins the site's nodes, and pairs the site with every other site.
    fn join_nodes_and_peers(&mut self, site: usize) {
        let (secret_digest, valid_for) = (Digest::from_value(&site), DurationMs::from_secs(3600));
        let add_token_request =
            OperatorRequest::AddJoinToken { role: JoinRole::Nodes, secret_digest, valid_for };
        self.send_operator_request(site, add_token_request, move |simulator, _| {
            for node in simulator.sites[site].nodes.clone() {
                let name = simulator.nodes[node].name.clone();
                let joining_member = JoiningMember::Node { key: Digest::from_value(&name), name };
                let redeem = move |request_id| SiteEvent::RedeemToken {
                    request_id,
                    secret: secret_digest,
                    member: joining_member.clone(),
                    remote_address: None,
                };
                simulator.send_request(site, redeem, move |simulator, response| {
                    simulator.require_success(response);
                    simulator.start_agent(node);
                });
            }
        });
        for other in (0..self.sites.len()).filter(|&other| other != site) {
            self.add_peer(site, other);
        }
    }

    pub fn require_success(&mut self, response: RpcResult) {
        let guarantee = Guarantee::Liveness;
        self.record_check_result(
            response.map(drop).map_err(|error| Violation { guarantee, detail: error.to_string() }),
        );
    }

    /// Whether all of the site's servers are running and see all of them as voters.
    pub fn has_all_voters(&self, site: usize) -> bool {
        let servers = &self.servers[self.sites[site].servers.clone()];
        let count_voters = |server: &SimulatedServer| {
            let members = server.replica.as_ref()?.get_members().values();
            Some(members.filter(|member| member.is_voter).count())
        };
        servers.iter().all(|server| count_voters(server) == Some(servers.len()))
    }

    /// Adds a new replica on each server that has no disk, after removing that server's old
    /// replica.
    fn replace_replicas(&mut self) {
        for site in 0..self.sites.len() {
            let mut servers = self.sites[site].servers.clone();
            let Some(diskless) = servers.find(|&index| self.servers[index].disk.is_none()) else {
                continue;
            };
            let Some(leader) = self.pick_leader(site) else { continue };
            let members =
                self.servers[leader].replica.iter().flat_map(|replica| replica.get_members());
            let old_member = { members }
                .find(|(_, member)| member.is_voter && member.address == diskless.to_string());
            match old_member {
                Some((&id, _)) => self.change_members(leader, MembershipChange::Remove(id), None),
                None => self.change_members(
                    leader,
                    MembershipChange::Add(diskless.to_string()),
                    Some(diskless),
                ),
            }
        }
    }

    pub fn change_members(
        &mut self,
        server: usize,
        change: MembershipChange,
        joining_member: Option<usize>,
    ) {
        let (request_id, process_id) =
            (RequestId(self.oracle.next_sequence_number()), self.servers[server].process_id);
        let pending = &mut self.sites[self.servers[server].site].pending_change;
        if pending
            .as_ref()
            .is_none_or(|pending| self.servers[pending.server].process_id != pending.process_id)
        {
            *pending =
                Some(PendingMembershipChange { request_id, server, process_id, joining_member });
            trace!(self, "{} receives membership change {change:?}", self.servers[server].name);
            self.queue_replica_input(server, move |replica, _| {
                replica.change_members(request_id, change)
            });
        }
    }

    pub fn handle_membership_result(
        &mut self,
        server: usize,
        request_id: RequestId,
        result: Result<ReplicaId, RequestError>,
    ) {
        trace!(self, "{} changed its members: {result:?}", self.servers[server].name);
        let pending = self.sites[self.servers[server].site]
            .pending_change
            .take_if(|change| change.request_id == request_id);
        let joining_member = pending.and_then(|pending| pending.joining_member);
        if let (Some(joining_member), Ok(id), Some(disk)) =
            (joining_member, result, &self.servers[server].disk)
        {
            let mut disk_copy = disk.create_copy();
            // A site rejects a replica with an older version, so the operator upgrades it first.
            self.servers[joining_member].version =
                self.servers[joining_member].version.max(self.get_site_version(server));
            hansa_replica::prepare_joined_storage(&mut disk_copy, id)
                .expect("writing to a new MemoryDisk succeeds");
            self.servers[joining_member].disk = Some(disk_copy);
            self.start_server(joining_member);
        }
    }

    pub fn back_up_site(&mut self, site: usize) {
        let servers = self.servers[self.sites[site].servers.clone()].iter();
        let mut replicas = servers.filter_map(|server| server.replica.as_ref());
        if let Some(caught_up) =
            replicas.find(|replica| replica.get_applied_index() == self.sites[site].committed_index)
        {
            trace!(self, "{} is backed up", self.sites[site].name);
            self.sites[site].backup =
                Some((caught_up.get_storage().create_copy(), self.oracle.next_sequence_number()));
        }
    }

    /// Wipes all of the site's servers, and starts one from the backup.
    pub fn restore_site(&mut self, site: usize) {
        let Some((mut disk, backup_sequence)) = self.sites[site].backup.take() else { return };
        trace!(self, "{} is restored", self.sites[site].name);
        self.increment_counter("restores");
        for server in self.sites[site].servers.clone() {
            self.wipe_server(server);
        }
        self.sites[site].committed_index = 0;
        self.requests.cancel_site_requests(site);
        let nodes = self.nodes[self.sites[site].nodes.clone()].iter().map(|node| node.name.clone());
        self.oracle.record_restore(site, &nodes.collect::<Vec<_>>(), backup_sequence);
        let first_server = self.sites[site].servers.start;
        let now = self.servers[first_server].clock_offsets.read_clocks(self.now).wall;
        let restored = hansa_replica::prepare_restored_storage(
            &mut disk,
            Epoch::new(now, self.random.u32(..)),
            now,
        );
        let guarantee = Guarantee::Durability;
        self.record_check_result(
            restored.map_err(|error| Violation { guarantee, detail: error.to_string() }),
        );
        self.servers[first_server].disk = Some(disk);
        self.schedule_event_after(0..=2000, move |simulator| simulator.start_server(first_server));
    }
}
