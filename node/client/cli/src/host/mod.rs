//! Commands that configure and run a site's daemons on this host.

mod agent;
pub mod links;
mod manuals;
pub mod server;

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use hansa_model::UserName;
use nix::unistd::{Uid, User};
use tracing_subscriber::EnvFilter;

#[derive(clap::Subcommand)]
pub enum DaemonCommand {
    /// Create a new site: its keys, its log and a commented policy file
    Init(server::InitArgs),
    /// Run the site's server, or with a token join the site as an additional replica
    Server(server::ServerArgs),
    /// Run jobs on this host, and relay its users' commands to the server
    Agent(agent::AgentArgs),
    /// Run jobs inside a site's virtual machine; the VM image runs this command at boot
    Guest {
        /// Directory for jobs' files
        #[arg(long, default_value = "/var/lib/hansa-guest")]
        dir: std::path::PathBuf,
    },
    /// Restore a site from a backup
    Restore(server::RestoreArgs),
    /// Create links for qsub, qstat and the other PBS commands in a directory
    Links(links::LinksArgs),
    /// Write man pages and shell completions into a directory
    Manuals { dir: std::path::PathBuf },
    /// For pam_exec: succeed only if PAM_USER is root or has a job on this node
    PamCheck(agent::PamCheckArgs),
    /// Relay the command connection on standard input to HANSA_SERVER, authenticated by the user's
    /// Kerberos ticket
    #[command(hide = true)]
    Connect {
        #[arg(env = "HANSA_SERVER")]
        servers: String,
    },
    /// Run a user's verifier script on the job read from standard input, for binaries built without
    /// Luau
    #[command(hide = true)]
    OwnVerifier { script: std::path::PathBuf },
}

impl DaemonCommand {
    pub fn run_command(self) -> Result<()> {
        match self {
            Self::Init(init) => init.run_command(),
            Self::Server(server) => start_logging().and_then(|()| server.run_command()),
            Self::Agent(agent) => start_logging().and_then(|()| agent.run_command()),
            Self::Guest { dir } => Ok(hansa_agent::run_guest(&dir)?),
            Self::Restore(restore) => restore.run_command(),
            Self::Links(links) => links.run_command(),
            Self::Manuals { dir } => manuals::write_manuals(&dir),
            Self::PamCheck(check) => check.run_command(),
            Self::Connect { servers } => Ok(hansa_server::run_kerberos_relay(&servers)?),
            Self::OwnVerifier { script } => {
                Ok(hansa_verifier::serve_client_script(&script, io::stdin(), io::stdout())?)
            }
        }
    }
}

fn start_logging() -> Result<()> {
    let directives = std::env::var("HANSA_LOG").unwrap_or_else(|_| "info,raft=warn".into());
    let filter = EnvFilter::try_new(directives).context("HANSA_LOG is not a valid filter")?;
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // An internal error, such as a full disk, would be written to the same stream and panic.
    let logger = logger.log_internal_errors(false);
    match std::env::var("HANSA_LOG_FORMAT").as_deref().unwrap_or("text") {
        "text" => logger.with_ansi(io::stderr().is_terminal()).init(),
        "json" => logger.json().flatten_event(true).init(),
        other => anyhow::bail!("HANSA_LOG_FORMAT is {other:?}, and must be text or json"),
    }
    Ok(())
}

pub fn get_current_user() -> Result<UserName> {
    let uid = Uid::effective();
    let user = User::from_uid(uid)?.with_context(|| format!("uid {uid} has no account"))?;
    Ok(user.name.parse()?)
}
