//! `hansa init`, `hansa server` and `hansa restore`.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hansa_api::{DEFAULT_SOCKETS, SOCKET_VARIABLE};
use hansa_model::policy::{TemplateOptions, render_template};
use hansa_model::{SiteName, UserName};
use hansa_server::{ServerConfig, WebConfig, is_initialised};
use nix::unistd::{Uid, User};

use super::get_current_user;
use crate::input::TokenSource;
use crate::operator::config;
use crate::output::{print_line, quote_for_shell};

pub const POLICY_FILE: &str = "policy.toml";
const DEFAULT_DIRECTORY: &str = "/var/lib/hansa";

/// A server's directory and addresses. The given options are saved in its `server.toml`.
#[derive(clap::Args)]
struct ServerOptions {
    /// Directory for the server's keys, log and history
    #[arg(long, default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    /// The UDP address for agents, replicas and peers; port 0 picks one [default: 0.0.0.0:7463]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The address to which agents, replicas and peers connect [default: the --listen address, or
    /// this host's name]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Path of the command socket [default: /run/hansa/server.sock, or with --dir, server.sock in
    /// that directory]
    #[arg(long)]
    socket: Option<PathBuf>,
    /// Make only outbound connections to other sites, for a site that they cannot connect to, as
    /// behind NAT
    #[arg(long)]
    dial_out_only: bool,
    /// The Kerberos keytab with the key of hansa/HOST
    #[arg(long, value_name = "FILE")]
    keytab: Option<PathBuf>,
    /// The TCP address of the dashboard and the HTTP API; a non-loopback address requires
    /// --web-certificate [default: 127.0.0.1, at the port of --listen]
    #[arg(long, value_name = "IP:PORT")]
    web_listen: Option<SocketAddr>,
    /// The HTTP listener's certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "web_key")]
    web_certificate: Option<PathBuf>,
    /// The private key of --web-certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "web_certificate")]
    web_key: Option<PathBuf>,
    /// The URL that browsers use, for example behind a proxy
    #[arg(long, value_name = "URL")]
    web_url: Option<String>,
}

impl ServerOptions {
    fn build_initial_config(&self) -> Result<ServerConfig> {
        let socket = (self.dir == Path::new(DEFAULT_DIRECTORY)).then(|| DEFAULT_SOCKETS[0].into());
        let base = ServerConfig { socket, ..ServerConfig::default() };
        Ok(ServerConfig {
            listen: self.listen.unwrap_or(base.listen),
            ..self.override_config(base)?
        })
    }

    fn override_config(&self, base: ServerConfig) -> Result<ServerConfig> {
        let to_absolute =
            |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        let mut listen = self.listen.unwrap_or(base.listen);
        if listen.port() == 0 {
            listen.set_port(base.listen.port());
        }
        Ok(ServerConfig {
            listen,
            advertise: self.advertise.clone().or(base.advertise),
            socket: to_absolute(&self.socket)?.or(base.socket),
            dial_out_only: self.dial_out_only || base.dial_out_only,
            keytab: to_absolute(&self.keytab)?.or(base.keytab),
            web: WebConfig {
                listen: self.web_listen.or(base.web.listen),
                certificate: to_absolute(&self.web_certificate)?.or(base.web.certificate),
                key: to_absolute(&self.web_key)?.or(base.web.key),
                url: self.web_url.clone().or(base.web.url),
            },
        })
    }

    /// Fails if run as root on another user's directory, since root would create files that the
    /// server's account cannot open.
    fn check_owner(&self) -> Result<()> {
        let Ok(owner) = self.dir.metadata().map(|metadata| Uid::from_raw(metadata.uid())) else {
            return Ok(());
        };
        if Uid::effective().is_root() && !owner.is_root() {
            let name = User::from_uid(owner)?.map_or(owner.to_string(), |user| user.name);
            bail!("{} belongs to {name}, so run this as {name}", self.dir.display());
        }
        Ok(())
    }

    /// Formats the commands that start the server and connect to it.
    fn format_instructions(&self) -> Result<String> {
        let directory = std::path::absolute(&self.dir)?;
        let socket = ServerConfig::load_from_directory(&directory)?
            .socket
            .unwrap_or_else(|| directory.join("server.sock"));
        let mut lines = String::from("Start it with:\n  hansa server");
        if directory != Path::new(DEFAULT_DIRECTORY) {
            lines += &format!(" --dir {}", quote_for_shell(&directory)?);
        }
        if socket != Path::new(DEFAULT_SOCKETS[0]) {
            lines += &format!("\nCommands find it with:\n  export {SOCKET_VARIABLE}=");
            lines += &quote_for_shell(socket)?;
        }
        Ok(lines)
    }
}

#[derive(clap::Args)]
pub struct InitArgs {
    /// The site's name, which is the suffix of its job ids and cannot be changed
    site: SiteName,
    #[command(flatten)]
    server_options: ServerOptions,
    /// Use this policy instead of generating policy.toml in the server's directory
    #[arg(long, value_name = "FILE", conflicts_with_all = ["operator", "single_user"])]
    policy: Option<PathBuf>,
    /// The account that manages the site, besides root [default: yours]
    #[arg(long, value_name = "USER")]
    operator: Option<UserName>,
    /// Serve only the operator. Such a site needs no root privileges
    #[arg(long)]
    single_user: bool,
}

impl InitArgs {
    pub fn run_command(self) -> Result<()> {
        let Self { site, server_options, policy, operator, single_user } = self;
        server_options.check_owner()?;
        let file = policy.clone().unwrap_or_else(|| server_options.dir.join(POLICY_FILE));
        let source = if policy.is_some() {
            config::load_and_validate_policy(&file)?.0
        } else {
            let operator = operator.map_or_else(get_current_user, Ok)?;
            let (filesystems, mapped_peers) = (Vec::new(), Vec::new());
            let options = TemplateOptions { operator, single_user, filesystems, mapped_peers };
            render_template(&options).as_str().into()
        };
        hansa_server::init_site(
            &server_options.dir,
            site.clone(),
            source.clone(),
            &server_options.build_initial_config()?,
        )?;
        if policy.is_none() {
            let written = File::create_new(&file)
                .and_then(|mut policy_file| policy_file.write_all(source.text.as_bytes()));
            written.with_context(|| {
                format!(
                    "site {site} was created, but the policy file {} cannot be written",
                    file.display()
                )
            })?;
        }
        let (address, file) = (
            ServerConfig::load_from_directory(&server_options.dir)?.get_advertised_address()?,
            file.display(),
        );
        print_line(format!("Made site {site} at {address}, with the policy in {file}."))?;
        print_line(server_options.format_instructions()?)
    }
}

#[derive(clap::Args)]
pub struct ServerArgs {
    #[command(flatten)]
    server_options: ServerOptions,
    #[command(flatten)]
    token: TokenSource,
}

impl ServerArgs {
    pub fn run_command(self) -> Result<()> {
        let Self { server_options, token } = self;
        server_options.check_owner()?;
        if let Some(token) =
            token.read_unless_joined(&server_options.dir, is_initialised(&server_options.dir))?
        {
            hansa_server::join_as_replica(
                &server_options.dir,
                &token,
                &server_options.build_initial_config()?,
            )?;
        }
        let saved_config = ServerConfig::load_from_directory(&server_options.dir)?;
        let config = server_options.override_config(saved_config.clone())?;
        if config != saved_config {
            config.get_advertised_address()?;
            config.web.validate_tls_settings()?;
            config.save_to_directory(&server_options.dir)?;
        }
        Ok(hansa_server::run_server(&server_options.dir)?)
    }
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file from `hansa backup`. Every replica of the old site must be stopped permanently
    backup: PathBuf,
    #[command(flatten)]
    server_options: ServerOptions,
}

impl RestoreArgs {
    pub fn run_command(self) -> Result<()> {
        self.server_options.check_owner()?;
        hansa_server::restore_backup(
            &self.server_options.dir,
            &self.backup,
            &self.server_options.build_initial_config()?,
        )?;
        print_line(
            "Restored, as one replica. What was acknowledged after the backup is not in it.",
        )?;
        print_line(self.server_options.format_instructions()?)
    }
}
