//! `hansa agent` and `hansa pam-check`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hansa_api::DEFAULT_SOCKETS;
use hansa_model::{ByteSize, NodeName};

use crate::input::TokenSource;

const DEFAULT_DIRECTORY: &str = "/var/lib/hansa-agent";

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct AgentArgs {
    /// Directory for the agent's key, its journal and jobs' files
    #[arg(long, default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    #[command(flatten)]
    token: TokenSource,
    /// The node name to join with [default: the hostname]
    #[arg(long)]
    name: Option<NodeName>,
    /// Number of CPUs available to jobs; 0 makes a submit host [default: all]
    #[arg(long)]
    cpus: Option<u32>,
    /// Memory available to jobs, such as 60gb [default: all]
    #[arg(long, value_name = "SIZE")]
    mem: Option<ByteSize>,
    /// Number of GPUs available to jobs [default: all]
    #[arg(long)]
    gpus: Option<u32>,
    /// Scratch space available to jobs, such as scratch_local=/scratch; may be repeated
    #[arg(long, value_name = "RESOURCE=DIR", value_parser = parse_scratch_option)]
    scratch: Vec<(String, PathBuf)>,
    /// Path of the command socket [default: /run/hansa-agent/agent.sock, or with --dir, agent.sock
    /// in that directory]
    #[arg(long)]
    socket: Option<PathBuf>,
    /// A directory to add to jobs' PATH, such as the one with the PBS commands
    #[arg(long, value_name = "DIR")]
    tools: Option<PathBuf>,
    /// Run jobs with no cgroup and no login shell
    #[arg(long)]
    bare: bool,
}

impl AgentArgs {
    pub fn run_command(self) -> Result<()> {
        let Self {
            dir,
            token,
            name,
            cpus,
            mem,
            gpus,
            scratch: scratch_roots,
            socket,
            tools,
            bare: is_bare,
        } = self;
        let is_default = dir == Path::new(DEFAULT_DIRECTORY);
        let default_socket =
            if is_default { DEFAULT_SOCKETS[1].into() } else { dir.join("agent.sock") };
        let socket = Some(std::path::absolute(socket.unwrap_or(default_socket))?);
        let tools_dir = tools.map(std::path::absolute).transpose()?;
        let token = token.read_unless_joined(&dir, hansa_connection::has_joined(&dir))?;
        let options = hansa_agent::AgentStartOptions {
            dir,
            token,
            name,
            cpus,
            mem,
            gpus,
            scratch_roots,
            socket,
            is_bare,
            tools_dir,
        };
        Ok(hansa_agent::run_agent(options)?)
    }
}

fn parse_scratch_option(text: &str) -> Result<(String, PathBuf), &'static str> {
    match text.split_once('=') {
        Some((name, directory)) if name.starts_with("scratch_") && directory.starts_with('/') => {
            Ok((name.into(), directory.into()))
        }
        _ => Err(
            "expected RESOURCE=DIR, where RESOURCE begins with scratch_ and DIR is an absolute path",
        ),
    }
}

#[derive(clap::Args)]
pub struct PamCheckArgs {
    /// The agent's directory
    #[arg(long, default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    #[arg(env = "PAM_USER", hide_env_values = true)]
    user: String,
}

impl PamCheckArgs {
    pub fn run_command(self) -> Result<()> {
        // Check for root first, so that a broken agent cannot lock out an administrator.
        let is_allowed = self.user == "root" || hansa_agent::has_job(&self.dir, &self.user)?;
        ensure!(is_allowed, "{} has no job on this node", self.user);
        Ok(())
    }
}
