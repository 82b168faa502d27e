//! A demo grid's directory layout.
//!
//! - `grid.json`: the topology
//! - `bin/`: `hansa` and the PBS commands
//! - `run/`: sockets
//! - `site1/env`: shell variables that select the site
//! - `site1/policy.toml`: the site's policy
//! - `site1/server-1/`: a daemon's state, next to `server-1.pid` and `server-1.log`

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use hansa_client::Client;
use hansa_model::{NodeName, SiteName};
use serde::{Deserialize, Serialize};

const MANIFEST_FILE: &str = "grid.json";
/// Maximum directory path length for which every daemon's socket path fits in the 108-byte limit.
const MAX_DIRECTORY_LENGTH: usize = 48;

/// Options that set the grid's topology. An omitted option takes the existing grid's value, or else
/// the default.
#[derive(Default, clap::Args)]
pub struct TopologyOptions {
    /// Number of sites [default: 3]
    #[arg(long, value_parser = value_parser!(u32).range(1..=64))]
    sites: Option<u32>,
    /// Number of nodes at each site [default: 2]
    #[arg(long, value_parser = value_parser!(u32).range(..=1024))]
    nodes: Option<u32>,
    /// Number of CPUs that each node declares, with 4 GiB per CPU [default: 4]
    #[arg(long, value_parser = value_parser!(u32).range(1..=65_536))]
    cpus: Option<u32>,
    /// Number of server replicas at each site: 1, 3 or 5 [default: 1]
    #[arg(long)]
    replicas: Option<u32>,
    /// Sites share no filesystem, so only portable jobs run at other sites
    #[arg(long)]
    no_shared_files: bool,
    /// Run jobs with no cgroup and no login shell
    #[arg(long)]
    bare: bool,
    #[arg(skip)]
    no_login_shell: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub sites: u32,
    pub nodes: u32,
    pub cpus: u32,
    pub replicas: u32,
    pub shared_files: bool,
    pub bare: bool,
    pub login_shell: bool,
}

impl TopologyOptions {
    const DEFAULT_TOPOLOGY: Topology = Topology {
        sites: 3,
        nodes: 2,
        cpus: 4,
        replicas: 1,
        shared_files: true,
        bare: false,
        login_shell: true,
    };

    /// Returns the walkthrough's options. The login shell is disabled because a profile may be slow
    /// or take locks, and the walkthrough starts and kills many jobs.
    pub fn new_for_walkthrough() -> Self {
        Self { no_login_shell: true, ..Self::default() }
    }

    fn override_topology(&self, base: Topology) -> Topology {
        Topology {
            sites: self.sites.unwrap_or(base.sites),
            nodes: self.nodes.unwrap_or(base.nodes),
            cpus: self.cpus.unwrap_or(base.cpus),
            replicas: self.replicas.unwrap_or(base.replicas),
            shared_files: base.shared_files && !self.no_shared_files,
            bare: base.bare || self.bare,
            login_shell: base.login_shell && !self.no_login_shell,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct GridManifest {
    #[serde(rename = "shape")]
    pub topology: Topology,
    pub sockets: PathBuf,
    pub added_nodes: Vec<AddedNode>,
    /// Whether the initial setup is complete. After that, only the user changes peers and policy.
    #[serde(rename = "set_up")]
    pub is_set_up: bool,
}

#[derive(Serialize, Deserialize)]
pub struct AddedNode {
    pub site: SiteName,
    pub name: NodeName,
    pub options: Vec<String>,
}

pub struct Grid {
    directory: PathBuf,
    pub manifest: GridManifest,
    /// Lock on the directory, so that only one `hansa demo` process uses a grid at a time.
    _lock: File,
}

#[derive(Clone)]
pub struct DemoDaemon {
    pub site: SiteName,
    pub name: String,
    pub role: DaemonRole,
    pub directory: PathBuf,
    pub socket: PathBuf,
}

#[derive(Clone, PartialEq)]
pub enum DaemonRole {
    Server,
    Agent { options: Vec<String> },
}

impl DemoDaemon {
    pub fn get_file_path(&self, extension: &str) -> PathBuf {
        self.directory.with_added_extension(extension)
    }
}

impl Grid {
    pub fn open_existing(directory: &Path) -> Result<Self> {
        ensure!(
            directory.join(MANIFEST_FILE).exists(),
            "there is no demo grid in {}",
            directory.display()
        );
        let (directory, lock) = lock_directory(directory)?;
        Ok(Self { manifest: read_manifest(&directory)?, directory, _lock: lock })
    }

    pub fn open_or_create(directory: &Path, options: &TopologyOptions) -> Result<Self> {
        let topology = options.override_topology(TopologyOptions::DEFAULT_TOPOLOGY);
        ensure!(matches!(topology.replicas, 1 | 3 | 5), "--replicas must be 1, 3 or 5");
        let is_valid_path_entry =
            std::path::absolute(directory)?.to_str().is_some_and(|path| !path.contains(':'));
        ensure!(
            is_valid_path_entry,
            "{} cannot be in PATH: it must be UTF-8, with no ':'",
            directory.display()
        );
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot create directory {}", directory.display()))?;
        let (directory, lock) = lock_directory(directory)?;
        if directory.join(MANIFEST_FILE).exists() {
            let manifest = read_manifest(&directory)?;
            let (path, existing_options) =
                (directory.display(), serde_json::to_string(&manifest.topology)?);
            let is_unchanged = options.override_topology(manifest.topology) == manifest.topology;
            ensure!(
                is_unchanged,
                "the grid in {path} was created with different options: {existing_options}"
            );
            return Ok(Self { directory, manifest, _lock: lock });
        }
        let sockets = if directory.as_os_str().len() <= MAX_DIRECTORY_LENGTH {
            directory.join("run")
        } else {
            format!("/tmp/hansa-{:016x}", fastrand::u64(..)).into()
        };
        let manifest =
            GridManifest { topology, sockets, added_nodes: Vec::new(), is_set_up: false };
        let grid = Self { directory, manifest, _lock: lock };
        grid.save_manifest().map(|()| grid)
    }

    pub fn save_manifest(&self) -> Result<()> {
        write_atomically(
            &self.directory.join(MANIFEST_FILE),
            &serde_json::to_string_pretty(&self.manifest)?,
        )
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn get_bin_directory(&self) -> PathBuf {
        self.directory.join("bin")
    }

    pub fn get_site_directory(&self, site: &SiteName) -> PathBuf {
        self.directory.join(site.as_str())
    }

    pub fn list_sites(&self) -> Vec<SiteName> {
        (1..=self.manifest.topology.sites)
            .flat_map(|number| format!("site{number}").parse())
            .collect()
    }

    pub fn list_servers(&self, site: &SiteName) -> Vec<DemoDaemon> {
        let server =
            |number| self.build_daemon(site, format!("server-{number}"), DaemonRole::Server);
        (1..=self.manifest.topology.replicas).map(server).collect()
    }

    pub fn list_agents(&self, site: &SiteName) -> Vec<DemoDaemon> {
        let initial_nodes = (1..=self.manifest.topology.nodes)
            .map(|number| (format!("{site}-n{number}"), Vec::new()));
        let added = self.manifest.added_nodes.iter().filter(|node| node.site == *site);
        let added = added.map(|node| (node.name.to_string(), node.options.clone()));
        let agent = |(name, options)| self.build_daemon(site, name, DaemonRole::Agent { options });
        initial_nodes.chain(added).map(agent).collect()
    }

    /// Returns all daemons, servers first.
    pub fn list_daemons(&self) -> Vec<DemoDaemon> {
        let sites = self.list_sites();
        let servers = sites.iter().flat_map(|site| self.list_servers(site));
        servers.chain(sites.iter().flat_map(|site| self.list_agents(site))).collect()
    }

    pub fn list_server_sockets(&self, site: &SiteName) -> Vec<PathBuf> {
        self.list_servers(site).into_iter().map(|server| server.socket).collect()
    }

    pub fn create_client(&self, site: &SiteName) -> Client {
        Client::from_socket_paths(self.list_server_sockets(site))
    }

    fn build_daemon(&self, site: &SiteName, name: String, role: DaemonRole) -> DemoDaemon {
        let socket = self.manifest.sockets.join(format!("{site}.{name}.sock"));
        DemoDaemon {
            site: site.clone(),
            directory: self.get_site_directory(site).join(&name),
            name,
            role,
            socket,
        }
    }
}

fn lock_directory(directory: &Path) -> Result<(PathBuf, File)> {
    let locked = directory.canonicalize().and_then(|directory| {
        let file = File::open(&directory)?;
        file.lock().map(|()| (directory, file))
    });
    locked.with_context(|| format!("cannot lock {}", directory.display()))
}

fn read_manifest(directory: &Path) -> Result<GridManifest> {
    let path = directory.join(MANIFEST_FILE);
    let cannot_read = || format!("cannot read {}", path.display());
    serde_json::from_slice(&fs::read(&path).with_context(cannot_read)?).with_context(cannot_read)
}

/// Replaces the file atomically, so that no reader sees partial content.
pub fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let temporary_path = path.with_added_extension("new");
    let written = fs::write(&temporary_path, text).and_then(|()| fs::rename(&temporary_path, path));
    written.with_context(|| format!("cannot write {}", path.display()))
}
