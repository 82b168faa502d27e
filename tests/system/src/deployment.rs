//! Sites in which each replica and node runs on a separate host, so that tests can inject network
//! faults.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hansa_tests::json::{Job, Node, PeerConnectionState, Replica};
use hansa_tests::{TestCommand, get_binary_path, json, wait_for_value, wait_until};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::process::install_binary;
use crate::{Account, DaemonProcess, Host, Network, create_public_directory};

/// A network of simulated hosts with a shared root directory. Dropping a `Deployment` kills every
/// process and removes every host, so drop each `Site` first.
pub struct Deployment {
    network: Network,
    root: TempDir,
}

pub struct SiteConfig<'a> {
    pub name: &'a str,
    pub replica_count: usize,
    /// CPU count of each node.
    pub node_cpus: &'a [usize],
    /// Number of placeholder GPUs on each node.
    pub node_gpu_count: usize,
    /// Whether a firewall blocks inbound connections from other sites.
    pub is_outbound_only: bool,
    pub policy: String,
    /// The `hansa` binary that is initially installed on each host and used by commands.
    pub binary: PathBuf,
}

pub struct Site {
    pub name: String,
    pub servers: Vec<DaemonProcess>,
    pub agents: Vec<DaemonProcess>,
    /// The `hansa` binary that commands use.
    client_binary: Mutex<PathBuf>,
    /// Whether every node relays user commands, as on a single-user site.
    has_login_nodes: bool,
    /// Root directory of the deployment.
    root: PathBuf,
}

impl<'a> SiteConfig<'a> {
    /// Configures one replica, no shared files, and a policy that accepts only root, locally or
    /// from any peer.
    pub fn new(name: &'a str, node_cpus: &'a [usize]) -> Self {
        let policy = r#"
            default_queue = "grid"
            queues.grid.kind = "global"
            users.single_user = "root"
            users.map = [{ from = ["root@*"], to = "root" }]
        "#;
        let (policy, binary) = (policy.into(), get_binary_path());
        Self {
            name,
            replica_count: 1,
            node_cpus,
            node_gpu_count: 0,
            is_outbound_only: false,
            policy,
            binary,
        }
    }
}

impl Default for Deployment {
    fn default() -> Self {
        let root = create_public_directory();
        fs::create_dir(root.path().join("work")).expect("failed to create the work directory");
        Self { network: Network::default(), root }
    }
}

impl Deployment {
    /// Returns the working directory of commands, which is also where job output is written.
    pub fn get_work_directory(&self) -> PathBuf {
        self.root.path().join("work")
    }

    /// Starts a site and waits until every replica is a voter and every node has joined.
    pub fn add_site(&mut self, config: &SiteConfig<'_>) -> Site {
        let name = config.name;
        let mut add_hosts = |kind: &str, count: usize| -> Vec<Host> {
            (1..=count).map(|n| self.network.add_host(&format!("{name}-{kind}{n}"))).collect()
        };
        let (servers, nodes) =
            (add_hosts("s", config.replica_count), add_hosts("n", config.node_cpus.len()));
        if config.is_outbound_only {
            let site_hosts = servers.iter().chain(&nodes);
            for host in site_hosts.clone() {
                host.allow_inbound_only_from(site_hosts.clone());
            }
        }
        let root = self.root.path().to_owned();
        let client_binary = Mutex::new(config.binary.clone());
        let mut site = Site {
            name: name.into(),
            servers: Vec::new(),
            agents: Vec::new(),
            client_binary,
            has_login_nodes: config.policy.contains("single_user"),
            root,
        };
        for host in servers {
            site.add_replica(host, config);
        }
        for (host, cpus) in nodes.into_iter().zip(config.node_cpus) {
            let token = site.build_hansa_command(&["token"]).expect_success();
            site.add_node(host, *cpus, config.node_gpu_count, &token);
        }
        site
    }

    /// Joins the node `name` to `site` with `token`, and waits until it is connected.
    pub fn add_node(&mut self, site: &mut Site, name: &str, cpus: usize, token: &str) {
        site.add_node(self.network.add_host(name), cpus, 0, token);
    }
}

/// Methods that pair sites and add replicas and nodes.
impl Site {
    /// Pairs `self` with `inviter`. `self` opens the connection.
    pub fn pair_with(&self, inviter: &Self) {
        self.build_hansa_command(&["peer", "join"])
            .stdin(inviter.build_hansa_command(&["peer", "invite"]).expect_success())
            .expect_success();
        for (site, other) in [(self, inviter), (inviter, self)] {
            site.wait_for_peer_state(other, PeerConnectionState::Up);
        }
    }

    fn add_replica(&mut self, host: Host, config: &SiteConfig<'_>) {
        let mut listen_options = vec!["--listen".to_owned(), format!("{}:7400", host.address)];
        listen_options.extend(config.is_outbound_only.then(|| "--dial-out-only".into()));
        let options = if self.servers.is_empty() {
            let policy = self.write_host_file(&host, "toml", &config.policy);
            let init_command =
                self.build_hansa_command(&["init", &self.name, "--policy", &policy, "--dir"]);
            init_command
                .arg(self.build_host_path(&host, ""))
                .args(&listen_options)
                .expect_success();
            Vec::new()
        } else {
            let token = self.write_host_file(
                &host,
                "token",
                &self.build_hansa_command(&["replica", "invite"]).expect_success(),
            );
            [listen_options, vec!["--token-file".into(), token]].concat()
        };
        self.servers.push(self.spawn_daemon(host, "server", options));
        wait_until("the replica is a voter", || {
            let replicas = self.list_items::<Replica>(&["replica", "list"]).unwrap_or_default();
            replicas.iter().filter(|replica| replica.voter).count() == self.servers.len()
        });
    }

    fn add_node(&mut self, host: Host, cpus: usize, gpus: usize, token: &str) {
        let token = self.write_host_file(&host, "token", token);
        let tools = self.get_client_binary().with_file_name("").display().to_string();
        let name = host.name.clone();
        let options = format!(
            "--name {name} --cpus {cpus} --gpus {gpus} --mem 64gb --bare --tools {tools} \
             --token-file {token}"
        );
        self.agents.push(self.spawn_daemon(
            host,
            "agent",
            options.split(' ').map(Into::into).collect(),
        ));
        wait_until("the node joins", || {
            let nodes = self.list_items::<Node>(&["nodes"]).unwrap_or_default();
            nodes.iter().any(|node| node.name == name && node.last_heard.is_none())
        });
    }

    fn spawn_daemon(&self, host: Host, role: &str, options: Vec<String>) -> DaemonProcess {
        let program = self.build_host_path(&host, "bin") + "/hansa";
        install_binary(&self.get_client_binary(), Path::new(&program));
        let (dir, socket) = (self.build_host_path(&host, ""), self.build_host_path(&host, "sock"));
        let arguments = [program, role.into(), "--dir".into(), dir, "--socket".into(), socket];
        let log = self.build_host_path(&host, "log").into();
        DaemonProcess::spawn(host, [arguments.into(), options].concat(), log)
    }

    fn write_host_file(&self, host: &Host, extension: &str, text: &str) -> String {
        fs::write(self.build_host_path(host, extension), text)
            .expect("failed to write the host file");
        self.build_host_path(host, extension)
    }

    fn build_host_path(&self, host: &Host, extension: &str) -> String {
        self.root.join(&host.name).with_extension(extension).display().to_string()
    }
}

/// Methods that build and run client commands.
impl Site {
    /// Uses `binary` for subsequent commands.
    pub fn set_client_binary(&self, binary: &Path) {
        binary.clone_into(&mut self.client_binary.lock().expect("mutex is poisoned"));
    }

    fn get_client_binary(&self) -> PathBuf {
        self.client_binary.lock().expect("mutex is poisoned").clone()
    }

    /// Returns the path of the PBS command `name`. `tests/system/run` creates these links next to
    /// each binary.
    fn get_pbs_command_path(&self, name: &str) -> PathBuf {
        self.get_client_binary().with_file_name(name)
    }

    pub fn build_pbs_command(&self, name: &str, args: &[&str]) -> TestCommand {
        self.configure_command(TestCommand::new(self.get_pbs_command_path(name)).args(args))
    }

    /// Builds a `hansa` command that runs as root on a replica's host.
    pub fn build_hansa_command(&self, args: &[&str]) -> TestCommand {
        let command = TestCommand::new(self.get_client_binary()).args(args);
        self.configure_command(command).env("HANSA_SOCKET", self.join_socket_paths(&self.servers))
    }

    pub fn build_qsub_command(&self, options: &[&str], script: &str) -> TestCommand {
        self.build_pbs_command("qsub", options).stdin(script)
    }

    pub fn build_hansa_command_as(&self, account: &Account, args: &[&str]) -> TestCommand {
        self.configure_command(
            TestCommand::new("env")
                .args(&account.build_command_prefix())
                .arg(get_binary_path())
                .args(args),
        )
        .current_dir(&account.home)
    }

    /// Builds the PBS command `name`, which runs as `account` in its home directory.
    pub fn build_pbs_command_as(
        &self,
        account: &Account,
        name: &str,
        args: &[&str],
    ) -> TestCommand {
        let command = TestCommand::new("env")
            .args(&account.build_command_prefix())
            .arg(self.get_pbs_command_path(name));
        self.configure_command(command.args(args)).current_dir(&account.home)
    }

    pub fn build_qsub_command_as(
        &self,
        account: &Account,
        options: &[&str],
        script: &str,
    ) -> TestCommand {
        self.build_pbs_command_as(account, "qsub", options).stdin(script)
    }

    /// Applies `policy` as root on the first replica's host.
    pub fn apply_policy(&self, policy: &str) {
        let path = self.write_host_file(&self.servers[0].host, "toml", policy);
        self.build_hansa_command(&["config", "apply", &path]).expect_success();
    }

    /// Runs the listing `command` with `--json`. Returns `None` if the site does not respond.
    pub fn list_items<T: DeserializeOwned>(&self, command: &[&str]) -> Option<Vec<T>> {
        serde_json::from_str(
            &self.build_hansa_command(command).arg("--json").capture_output().stdout,
        )
        .ok()
    }

    pub fn get_job(&self, id: &str) -> Job {
        wait_for_value("the site responds", || self.list_items(&["jobs", id])?.pop())
    }

    pub fn wait_for_peer_state(&self, peer: &Self, expected_state: PeerConnectionState) {
        wait_until(
            &format!("{} reports peer {} in state {expected_state:?}", self.name, peer.name),
            || {
                let sites = self.list_items::<json::Site>(&["sites"]).unwrap_or_default();
                let mut advertised_sites = sites.iter().filter(|site| site.record_age_s.is_some());
                advertised_sites.any(|site| site.name == peer.name && site.link == expected_state)
            },
        );
    }

    /// Waits until every replica is a voter, is reachable and is caught up.
    pub fn wait_for_replicas(&self) {
        wait_until(&format!("the replicas of {} are caught up", self.name), || {
            let mut replicas = self.list_items::<Replica>(&["replica", "list"]).unwrap_or_default();
            replicas.retain(|replica| replica.voter && replica.reachable && replica.behind == 0);
            replicas.len() == self.servers.len()
        });
    }

    /// Returns the leader's process, or `None` during an election.
    pub fn find_leader(&self) -> Option<&DaemonProcess> {
        let leader = self
            .list_items::<Replica>(&["replica", "list"])?
            .into_iter()
            .find(|replica| replica.leader)?;
        let (address, _port) = leader.address.split_once(':')?;
        self.servers.iter().find(|server| server.host.address == address)
    }

    pub fn iter_processes(&self) -> impl Iterator<Item = &DaemonProcess> + Clone {
        self.servers.iter().chain(&self.agents)
    }

    pub fn iter_hosts(&self) -> impl Iterator<Item = &Host> + Clone {
        self.iter_processes().map(|process| &process.host)
    }

    /// Returns the value of `HANSA_SOCKET` for a command on the host of one of `processes`.
    pub fn join_socket_paths<'a>(
        &self,
        processes: impl IntoIterator<Item = &'a DaemonProcess>,
    ) -> String {
        let paths =
            processes.into_iter().map(|process| self.build_host_path(&process.host, "sock"));
        paths.collect::<Vec<_>>().join(":")
    }

    /// Directs `command` to the first login node that responds, with the replicas as fallback.
    fn configure_command(&self, command: TestCommand) -> TestCommand {
        let login_nodes = self.agents.iter().filter(|_| self.has_login_nodes);
        let sockets = self.join_socket_paths(login_nodes.chain(&self.servers));
        command.env("HANSA_SOCKET", sockets).current_dir(self.root.join("work"))
    }
}
