//! Hosts in network namespaces, connected by a bridge with no route to the real network.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use hansa_tests::{TestCommand, run_cleanup};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The address prefix of all hosts, within the range reserved for benchmarks (RFC 2544).
const SUBNET: &str = "198.18.0";

/// A bridge and the hosts connected to it. Dropping a `Network` kills every process that still runs
/// on one of the hosts.
pub struct Network {
    /// Name of the network namespace that contains the bridge.
    bridge_namespace: String,
    hosts: Vec<Host>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub address: String,
    namespace: String,
}

impl Default for Network {
    fn default() -> Self {
        static NEXT_NETWORK_NUMBER: AtomicU32 = AtomicU32::new(0);
        let number = NEXT_NETWORK_NUMBER.fetch_add(1, Ordering::Relaxed);
        let bridge_namespace = format!("hansa-{}-{number}", std::process::id());
        run_ip(&format!("netns add {bridge_namespace}"));
        let network = Self { bridge_namespace, hosts: Vec::new() };
        run_ip(&format!("-n {} link add bridge0 up type bridge", network.bridge_namespace));
        network
    }
}

impl Network {
    pub fn add_host(&mut self, name: &str) -> Host {
        let (bridge_namespace, number) = (&self.bridge_namespace, self.hosts.len() + 1);
        let (namespace, address) =
            (format!("{bridge_namespace}-{name}"), format!("{SUBNET}.{number}"));
        let host = Host { name: name.to_owned(), address, namespace };
        let Host { address, namespace, .. } = &host;
        run_ip(&format!("netns add {namespace}"));
        self.hosts.push(host.clone());
        run_ip(&format!(
            "-n {bridge_namespace} link add port{number} type veth peer eth0 netns {namespace}"
        ));
        run_ip(&format!("-n {bridge_namespace} link set port{number} master bridge0 up"));
        run_ip(&format!("-n {namespace} address add {address}/24 dev eth0"));
        run_ip(&format!("-n {namespace} link set eth0 up"));
        run_ip(&format!("-n {namespace} link set lo up"));
        host
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        run_cleanup(|| self.remove_namespaces());
    }
}

impl Network {
    fn remove_namespaces(&self) {
        for namespace in
            self.hosts.iter().map(|host| &host.namespace).chain([&self.bridge_namespace])
        {
            // Retry, because a process may fork between the listing and the signal.
            for _ in 0..100 {
                let pids = TestCommand::new("ip")
                    .args(&["netns", "pids", namespace])
                    .capture_output()
                    .stdout;
                if pids.is_empty() {
                    break;
                }
                for pid in pids.lines().filter_map(|pid| pid.parse().ok()) {
                    _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
                }
            }
            TestCommand::new("ip").args(&["netns", "delete", namespace]).capture_output();
        }
    }
}

impl Host {
    /// Builds a command that runs on this host. `arguments` starts with the program.
    pub fn build_command(&self, arguments: &[impl AsRef<str>]) -> TestCommand {
        // Unlike `ip netns exec`, `nsenter` keeps /sys, and therefore the cgroups, mounted.
        let nsenter =
            TestCommand::new("nsenter").arg(format!("--net=/run/netns/{}", self.namespace));
        arguments.iter().fold(nsenter.current_dir(Path::new("/")), |command, argument| {
            command.arg(argument.as_ref())
        })
    }

    /// Drops all packets from `sources` until [`Host::unblock_inbound`] is called. Outbound packets
    /// are unaffected.
    pub fn block_inbound_from<'a>(&self, sources: impl IntoIterator<Item = &'a Host>) {
        self.add_input_rule("cut", &format!("ip saddr {} drop", format_address_set(sources)));
    }

    pub fn unblock_inbound(&self) {
        self.run_nft("add table ip cut; delete table ip cut");
    }

    /// Simulates a firewall or NAT: only `allowed_hosts` may open connections to this host.
    pub fn allow_inbound_only_from<'a>(&self, allowed_hosts: impl IntoIterator<Item = &'a Host>) {
        let from_outside =
            format!("iifname eth0 ip saddr != {}", format_address_set(allowed_hosts));
        self.add_input_rule("firewall", &format!("{from_outside} ct state != established drop"));
    }

    /// Returns the number of bytes received on this host's interface.
    pub fn read_received_bytes(&self) -> u64 {
        let links: serde_json::Value =
            self.build_command(&["ip", "-j", "-s", "link", "show", "eth0"]).parse_json_output();
        links[0]["stats64"]["rx"]["bytes"].as_u64().expect("rx.bytes must be an integer")
    }

    fn add_input_rule(&self, table: &str, rule: &str) {
        let chain = format!("chain input {{ type filter hook input priority 0; {rule}; }}");
        self.run_nft(&format!("table ip {table} {{\n{chain}\n}}"));
    }

    fn run_nft(&self, script: &str) {
        self.build_command(&["nft", script]).expect_success();
    }
}

fn format_address_set<'a>(hosts: impl IntoIterator<Item = &'a Host>) -> String {
    let addresses: Vec<_> = hosts.into_iter().map(|host| host.address.as_str()).collect();
    format!("{{ {} }}", addresses.join(", "))
}

#[track_caller]
fn run_ip(arguments: &str) {
    TestCommand::new("ip").args(&arguments.split(' ').collect::<Vec<_>>()).expect_success();
}
