//! Fault types, and their injection and recovery.

use fastrand::Rng;
use hansa_system_tests::{DaemonProcess, Host, Site};

/// A set of process and network failures. Injection is idempotent, because clearing one fault can
/// partly clear another that must then be reapplied.
#[derive(Default)]
pub struct Fault<'a> {
    pub kind: &'static str,
    processes_to_kill: Vec<&'a DaemonProcess>,
    processes_to_suspend: Vec<&'a DaemonProcess>,
    /// Each host, with the hosts whose packets it drops.
    inbound_blocked: Vec<(&'a Host, Vec<&'a Host>)>,
}

impl<'a> Fault<'a> {
    pub fn choose_random_fault(sites: &'a [Site], random: &mut Rng) -> Self {
        let site_index = random.usize(..sites.len());
        let (site, next_site) = (&sites[site_index], &sites[(site_index + 1) % sites.len()]);
        let replica = &site.servers[random.usize(..site.servers.len())];
        let agent = &site.agents[random.usize(..site.agents.len())];
        let target = match random.u8(..4) {
            0 => agent,
            1 => replica,
            // A site whose only server is down cannot report its leader.
            _ if site.servers.len() == 1 => replica,
            _ => site.find_leader().unwrap_or(replica),
        };
        match random.u8(..12) {
            0..3 => Self::kill_process(target, sites),
            3..5 => Self::suspend_process(target, sites),
            5..7 => Self::isolate_host(target, sites),
            7 => Self::partition_one_way(
                "inbound traffic of a host blocked",
                [&target.host],
                iter_all_hosts(sites),
            ),
            8 => Self::partition_one_way(
                "one-way partition between sites",
                site.iter_hosts(),
                next_site.iter_hosts(),
            ),
            9 => Self::partition_both_ways(
                "partition between two sites",
                site.iter_hosts(),
                next_site.iter_hosts(),
            ),
            10 => {
                Self::partition_both_ways("site isolated", site.iter_hosts(), iter_all_hosts(sites))
            }
            _ => Self {
                kind: "kill -9 of a site",
                processes_to_kill: site.iter_processes().collect(),
                ..Self::default()
            },
        }
    }

    pub fn kill_process(target: &'a DaemonProcess, _: &'a [Site]) -> Self {
        Self { kind: "kill -9", processes_to_kill: vec![target], ..Self::default() }
    }

    pub fn suspend_process(target: &'a DaemonProcess, _: &'a [Site]) -> Self {
        Self { kind: "SIGSTOP", processes_to_suspend: vec![target], ..Self::default() }
    }

    pub fn isolate_host(target: &'a DaemonProcess, sites: &'a [Site]) -> Self {
        Self::partition_both_ways("host isolated", [&target.host], iter_all_hosts(sites))
    }

    pub fn inject_failures(&self) {
        for process in &self.processes_to_kill {
            process.kill_process();
        }
        for process in &self.processes_to_suspend {
            process.suspend_process();
        }
        for (host, sources) in &self.inbound_blocked {
            host.block_inbound_from(sources.iter().copied());
        }
    }

    pub fn clear_failures(&self) {
        for process in &self.processes_to_kill {
            process.start_process();
        }
        for process in &self.processes_to_suspend {
            process.resume_process();
        }
        for (host, _) in &self.inbound_blocked {
            host.unblock_inbound();
        }
    }

    /// Creates a fault in which `receivers` drop packets from all `sources` that are not themselves
    /// receivers.
    fn partition_one_way(
        kind: &'static str,
        receivers: impl IntoIterator<Item = &'a Host>,
        sources: impl IntoIterator<Item = &'a Host>,
    ) -> Self {
        let receivers: Vec<_> = receivers.into_iter().collect();
        let sources: Vec<_> =
            sources.into_iter().filter(|host| !receivers.contains(host)).collect();
        let inbound_blocked = receivers.into_iter().map(|host| (host, sources.clone())).collect();
        Self { kind, inbound_blocked, ..Self::default() }
    }

    fn partition_both_ways(
        kind: &'static str,
        side: impl IntoIterator<Item = &'a Host> + Clone,
        other_side: impl IntoIterator<Item = &'a Host>,
    ) -> Self {
        let mut fault = Self::partition_one_way(kind, side.clone(), other_side);
        let other_side = fault.inbound_blocked[0].1.clone();
        fault
            .inbound_blocked
            .extend(Self::partition_one_way(kind, other_side, side).inbound_blocked);
        fault
    }
}

fn iter_all_hosts(sites: &[Site]) -> impl Iterator<Item = &Host> {
    sites.iter().flat_map(Site::iter_hosts)
}
