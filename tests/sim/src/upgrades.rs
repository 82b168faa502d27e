//! Simulates sites with mixed format versions, and rolling upgrades.
//!
//! An old process is the production code limited to the previous version.

use hansa_model::{DurationMs, Version, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::network::{ConnectionId, HostId};
use crate::simulator::Simulator;

pub(crate) const PREVIOUS_VERSION: Version = Version(Version::CURRENT.0 - 1);

/// Returns `message` as a connection of `version` delivers it, without the fields that version
/// omits.
pub(crate) fn reencode_for_version<T: Serialize + DeserializeOwned>(
    message: T,
    version: Version,
) -> T {
    let mut bytes = Vec::new();
    if version == Version::CURRENT
        || codec::encode_version_into(&message, version, &mut bytes).is_err()
    {
        return message;
    }
    codec::decode(&bytes).expect("its own encoding decodes")
}

impl Simulator {
    /// Restarts each of the site's processes on the current version, in random order.
    pub fn begin_rolling_upgrade(&mut self, site: usize) {
        if std::mem::replace(&mut self.sites[site].is_upgrading, true) {
            return;
        }
        let mut hosts = self.list_site_hosts(site);
        self.random.shuffle(&mut hosts);
        let mut time = self.now;
        for host in hosts {
            self.schedule_at(time, move |simulator| simulator.upgrade_host(host));
            time = time + DurationMs(self.random.u64(..3000));
        }
    }

    fn upgrade_host(&mut self, host: HostId) {
        match host {
            HostId::Server(index) if self.servers[index].version < Version::CURRENT => {
                self.crash_server(index);
                self.servers[index].version = Version::CURRENT;
                self.schedule_event_after(0..=500, move |simulator| simulator.start_server(index));
            }
            HostId::Node(index) if self.nodes[index].agent_version < Version::CURRENT => {
                self.kill_agent(index);
                self.nodes[index].agent_version = Version::CURRENT;
                self.schedule_event_after(0..=500, move |simulator| simulator.start_agent(index));
            }
            _ => return,
        }
        trace!(self, "{host:?} is UPGRADED");
        self.increment_counter("processes upgraded");
    }

    /// Replaces an older supervisor once the node has no job, as the real agent does.
    pub fn replace_idle_supervisor(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node
            .agent
            .as_ref()
            .is_some_and(|agent| agent.iter_supervised_launches().next().is_none())
        {
            node.supervisor_version = node.agent_version;
        }
    }

    /// Returns the format version that the replica on `server` writes.
    pub fn get_site_version(&self, server: usize) -> Version {
        let replica = self.servers[server].replica.as_ref();
        replica.map_or(Version::FIRST, |replica| replica.get_site().get_version())
    }

    /// Returns the version that a handshake on `connection` would negotiate now.
    pub fn negotiate_version(&self, server: usize, connection: ConnectionId) -> Version {
        let remote_version = match connection {
            ConnectionId::Agent(node) => self.nodes[node].supervisor_version,
            ConnectionId::Peer(site) => {
                let versions = self.iter_leaders(site).map(|leader| self.get_site_version(leader));
                versions.min().unwrap_or_default()
            }
        };
        self.get_site_version(server).min(remote_version)
    }
}
