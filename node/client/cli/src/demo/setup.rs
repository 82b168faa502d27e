//! Starts and stops a demo grid, using the same steps as an operator of a real site.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hansa_api::{JoinRole, NodeState, PeerState, SOCKET_VARIABLE};
use hansa_client::ApiTokenKind;
use hansa_model::policy::{TemplateOptions, render_template};
use hansa_model::{ByteSize, DurationMs, NodeName, SiteName};
use nix::unistd::Uid;
use tempfile::NamedTempFile;

use super::grid::{AddedNode, DaemonRole, DemoDaemon, Grid, write_atomically};
use crate::host::links::{create_pbs_links, get_executable_path, replace_symlink};
use crate::host::{get_current_user, server};
use crate::input::TOKEN_VARIABLE;
use crate::output::quote_for_shell;

const LOOPBACK_ADDRESS: &str = "127.0.0.1:0";
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const ENV_TOKEN_LABEL: &str = "the demo's env file";
const ENV_TOKEN_VALIDITY: DurationMs = DurationMs::from_secs(90 * 86_400);
const JOIN_TOKEN_VALIDITY: DurationMs = DurationMs::from_secs(600);

/// Starts the grid. Every step is idempotent, so this also completes an interrupted start.
pub fn start_grid(grid: &mut Grid) -> Result<()> {
    let sites = grid.list_sites();
    create_pbs_links(&grid.get_bin_directory())?;
    replace_symlink(&grid.get_bin_directory().join("hansa"), &get_executable_path()?)?;
    for site in sites.iter() {
        initialise_site(grid, site)?;
    }
    let (members, new_members): (Vec<_>, Vec<_>) =
        grid.list_daemons().into_iter().partition(has_joined);
    let (replicas, agents): (Vec<_>, Vec<_>) =
        new_members.into_iter().partition(|daemon| daemon.role == DaemonRole::Server);
    start_daemons(grid, &members)?;
    // Raft allows one membership change at a time.
    for replica in replicas.chunks(1) {
        start_daemons(grid, replica)?;
    }
    start_daemons(grid, &agents)?;
    if !grid.manifest.is_set_up {
        pair_sites(grid)?;
    }
    for site in sites.iter() {
        wait_until_site_ready(grid, site)?;
    }
    for site in sites.iter() {
        write_env_file(grid, site)?;
    }
    grid.manifest.is_set_up = true;
    grid.save_manifest()
}

/// Stops the grid. Continues after an error, to stop as many daemons as possible.
pub fn stop_grid(grid: &Grid) -> Result<()> {
    let daemons = grid.list_daemons();
    let kill_results: Vec<_> = daemons.iter().map(DemoDaemon::kill_process).collect();
    let cleanup_results = daemons.iter().zip(kill_results).map(|(daemon, kill_result)| {
        kill_result?;
        wait_until_ready(|| {
            Ok(daemon.get_running_pid().map(|_| format!("{daemon} has not exited")))
        })?;
        if daemon.role != DaemonRole::Server && daemon.directory.exists() {
            hansa_agent::kill_jobs(&daemon.directory)?;
        }
        for file in
            [daemon.get_file_path("pid"), daemon.get_file_path("identity"), daemon.socket.clone()]
        {
            _ = fs::remove_file(file);
        }
        Ok(())
    });
    let cleanup_results: Vec<Result<()>> = cleanup_results.collect();
    _ = fs::remove_dir(&grid.manifest.sockets);
    cleanup_results.into_iter().collect()
}

pub fn add_node(
    grid: &mut Grid,
    site: SiteName,
    name: NodeName,
    options: Vec<String>,
) -> Result<()> {
    ensure!(grid.list_sites().contains(&site), "the grid has no site {site}");
    let is_taken = grid.get_site_directory(&site).join(name.as_str()).exists();
    ensure!(
        !is_taken,
        "directory {} already contains {name}",
        grid.get_site_directory(&site).display()
    );
    grid.manifest.added_nodes.push(AddedNode { site: site.clone(), name, options });
    let added = grid.list_agents(&site).split_off(grid.list_agents(&site).len() - 1);
    start_daemons(grid, &added)?;
    grid.save_manifest()?;
    wait_until_ready(|| find_missing_node(grid, &site, &added))
}

/// Starts the stopped `daemons` concurrently, and waits until each accepts commands.
pub fn start_daemons(grid: &Grid, daemons: &[DemoDaemon]) -> Result<()> {
    create_socket_directory(grid)?;
    let start_if_stopped = |daemon: &DemoDaemon| match daemon.get_running_pid() {
        Some(_) => Ok(false),
        None => daemon.spawn_process(build_daemon_command(grid, daemon)?).map(|()| true),
    };
    let mut started = daemons.iter().map(start_if_stopped).collect::<Result<Vec<_>>>()?;
    wait_until_ready(|| {
        // A daemon that was still exiting at the first check is started here, before any that
        // depends on it.
        for (daemon, started) in daemons.iter().zip(&mut started) {
            if *started && daemon.get_running_pid().is_none() {
                bail!("{daemon} stopped:\n{}", daemon.read_log_tail());
            }
            *started |= start_if_stopped(daemon)?;
        }
        let unresponsive = daemons.iter().find(|daemon| !daemon.is_responsive());
        Ok(unresponsive.map(|daemon| {
            format!("{daemon} does not respond; see {}", daemon.get_file_path("log").display())
        }))
    })
}

/// Polls `get_unmet_condition` until it returns `None`. After `WAIT_TIMEOUT`, fails with its
/// message.
pub fn wait_until_ready(
    mut get_unmet_condition: impl FnMut() -> Result<Option<String>>,
) -> Result<()> {
    let started_at = Instant::now();
    while let Some(condition) = get_unmet_condition()? {
        ensure!(
            started_at.elapsed() < WAIT_TIMEOUT,
            "timed out after {} s: {condition}",
            WAIT_TIMEOUT.as_secs()
        );
        std::thread::sleep(
            (started_at.elapsed() / 10).clamp(Duration::from_millis(2), WAIT_TIMEOUT / 1000),
        );
    }
    Ok(())
}

/// Creates the socket directory and checks its owner, since in `/tmp` another user could have
/// created it first.
fn create_socket_directory(grid: &Grid) -> Result<()> {
    let directory = &grid.manifest.sockets;
    let created = DirBuilder::new().recursive(true).mode(0o755).create(directory);
    let metadata = created.and_then(|()| directory.symlink_metadata());
    let owner =
        metadata.with_context(|| format!("cannot create directory {}", directory.display()))?.uid();
    ensure!(owner == Uid::effective().as_raw(), "{} belongs to another user", directory.display());
    Ok(())
}

/// Initialises `site` if it does not exist yet.
fn initialise_site(grid: &Grid, site: &SiteName) -> Result<()> {
    let directory = grid.get_site_directory(site);
    fs::create_dir_all(&directory)
        .with_context(|| format!("cannot create directory {}", directory.display()))?;
    let first_server = &grid.list_servers(site)[0];
    if grid.manifest.is_set_up || has_joined(first_server) {
        return Ok(());
    }
    let mut policy = render_template(&TemplateOptions {
        operator: get_current_user()?,
        single_user: true,
        filesystems: grid
            .manifest
            .topology
            .shared_files
            .then(|| ("root".into(), "/".into()))
            .into_iter()
            .collect(),
        mapped_peers: grid.list_sites().into_iter().filter(|other| other != site).collect(),
    });
    if !grid.manifest.topology.login_shell {
        policy += "\n[execution]\nlogin_shell = false\n";
    }
    write_atomically(&directory.join(server::POLICY_FILE), &policy)?;
    let (listen, socket) = (LOOPBACK_ADDRESS.parse()?, Some(first_server.socket.clone()));
    let config = hansa_server::ServerConfig { listen, socket, ..Default::default() };
    Ok(hansa_server::init_site(
        &first_server.directory,
        site.clone(),
        policy.as_str().into(),
        &config,
    )?)
}

/// Writes the site's `env` file, readable only by the user because it contains a token. The file is
/// kept if its token is still valid.
fn write_env_file(grid: &Grid, site: &SiteName) -> Result<()> {
    let (path, mut client) = (grid.get_site_directory(site).join("env"), grid.create_client(site));
    if path.exists() && client.list_tokens()?.iter().any(|token| token.label == ENV_TOKEN_LABEL) {
        return Ok(());
    }
    let (token, _) =
        client.issue_token(ApiTokenKind::Ordinary, ENV_TOKEN_LABEL, ENV_TOKEN_VALIDITY)?;
    let port =
        hansa_server::ServerConfig::load_from_directory(&grid.list_servers(site)[0].directory)?
            .listen
            .port();
    let (bin, sockets) = (
        quote_for_shell(grid.get_bin_directory())?,
        quote_for_shell(std::env::join_paths(grid.list_server_sockets(site))?)?,
    );
    let exports = format!(
        "# Source this file to use {site}.\n\
         export PATH={bin}:\"$PATH\"\n\
         export {SOCKET_VARIABLE}={sockets}\n\
         export HANSA_URL=http://127.0.0.1:{port}\n\
         export HANSA_TOKEN={token}\n\
         unset HANSA_SERVER\n"
    );
    let mut temporary_file = NamedTempFile::new_in(grid.get_site_directory(site))?;
    temporary_file.write_all(exports.as_bytes())?;
    temporary_file
        .persist(&path)
        .map(drop)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn has_joined(daemon: &DemoDaemon) -> bool {
    match daemon.role {
        DaemonRole::Server => hansa_server::is_initialised(&daemon.directory),
        DaemonRole::Agent { .. } => hansa_connection::has_joined(&daemon.directory),
    }
}

fn build_daemon_command(grid: &Grid, daemon: &DemoDaemon) -> Result<Command> {
    let mut command = Command::new(get_executable_path()?);
    let join_role = match &daemon.role {
        DaemonRole::Server => {
            command.args(["server", "--listen", LOOPBACK_ADDRESS]);
            JoinRole::Replica
        }
        DaemonRole::Agent { options } => {
            let topology = grid.manifest.topology;
            let (cpus, mem) = (
                topology.cpus.to_string(),
                ByteSize::from_mib(4096).saturating_mul(topology.cpus.into()),
            );
            command
                .args(["agent", "--name", &daemon.name, "--tools"])
                .arg(grid.get_bin_directory());
            command.args(["--cpus", &cpus, "--mem", &mem.to_string()]);
            command.args(topology.bare.then_some("--bare")).args(options);
            JoinRole::Nodes
        }
    };
    command.arg("--dir").arg(&daemon.directory).arg("--socket").arg(&daemon.socket);
    command.env_remove(TOKEN_VARIABLE);
    if !has_joined(daemon) {
        command.env(
            TOKEN_VARIABLE,
            grid.create_client(&daemon.site).create_join_token(join_role, JOIN_TOKEN_VALIDITY)?,
        );
    }
    Ok(command)
}

/// Pairs every site with every other, so that any one site can be removed.
fn pair_sites(grid: &Grid) -> Result<()> {
    let sites = grid.list_sites();
    for (index, joining_site) in sites.iter().enumerate() {
        let mut client = grid.create_client(joining_site);
        let known_sites = client.list_sites()?;
        let is_peer = |site: &SiteName| {
            known_sites
                .iter()
                .any(|known| known.name == *site && known.state != PeerState::Untrusted)
        };
        for inviter in sites[..index].iter().filter(|site| !is_peer(site)) {
            let join_role = JoinRole::Peer { trust_endorsed: false, queues: None };
            client.join_peer(
                grid.create_client(inviter).create_join_token(join_role, JOIN_TOKEN_VALIDITY)?,
                false,
                None,
            )?;
        }
    }
    Ok(())
}

fn wait_until_site_ready(grid: &Grid, site: &SiteName) -> Result<()> {
    wait_until_ready(|| {
        let replicas = grid.create_client(site).list_replicas()?;
        let lagging = replicas.iter().find(|replica| !(replica.is_voter && replica.is_reachable));
        Ok(lagging.map(|replica| format!("replica {} of {site} has not caught up", replica.id)))
    })?;
    wait_until_ready(|| find_missing_node(grid, site, &grid.list_agents(site)))?;
    wait_until_ready(|| find_missing_peer(grid, site))
}

fn find_missing_node(
    grid: &Grid,
    site: &SiteName,
    agents: &[DemoDaemon],
) -> Result<Option<String>> {
    let nodes = grid.create_client(site).list_nodes()?;
    let is_up = |agent: &DemoDaemon| {
        nodes
            .iter()
            .any(|node| node.name.as_str() == agent.name && node.state != NodeState::Unreachable)
    };
    Ok(agents.iter().find(|agent| !is_up(agent)).map(|agent| format!("{agent} has not joined")))
}

fn find_missing_peer(grid: &Grid, site: &SiteName) -> Result<Option<String>> {
    let known_sites = grid.create_client(site).list_sites()?;
    let is_ready = |other: &SiteName| match known_sites.iter().find(|view| view.name == *other) {
        Some(view) if view.state == PeerState::Local => true,
        Some(view) if view.state == PeerState::Up => {
            view.record_age.is_some()
                && (grid.manifest.is_set_up || view.node_count == grid.manifest.topology.nodes)
        }
        Some(view) if view.state != PeerState::Untrusted => false,
        _ => grid.manifest.is_set_up,
    };
    let missing = grid.list_sites().into_iter().find(|other| !is_ready(other));
    Ok(missing.map(|other| {
        format!("site {site} has no connection to, or current record of, site {other}")
    }))
}
