//! Defines the subcommands of `hansa` and dispatches them.

use std::process::ExitCode;

use anyhow::Result;
use hansa_client::Client;
use hansa_views::{FairshareEntry, Node, Queue, Site};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::output::FormatOptions;
use crate::{demo, host, operator, sim, user};

/// A peer-to-peer batch scheduler for multi-site grids
#[derive(clap::Parser)]
#[command(version, after_help = ENVIRONMENT_HELP)]
pub struct HansaCli {
    #[command(subcommand)]
    command: TopLevelCommand,
}

const ENVIRONMENT_HELP: &str = "\
Start with `hansa demo`. Jobs are submitted with `qsub`, which `hansa links` installs.

Environment:
  HANSA_SOCKET      Sockets of the site to connect to, separated by colons [default: this host's]
  HANSA_SERVER      HOST:PORT of a site to connect to with your Kerberos ticket
  HANSA_LOG         Log filter of a server or agent, such as `debug` [default: info]
  HANSA_LOG_FORMAT  `text` or `json` [default: text]";

#[derive(clap::Subcommand)]
enum TopLevelCommand {
    /// Start three sites on this machine, run a sample workload and show where each job ran
    Demo(demo::DemoArgs),
    #[command(flatten)]
    Client(ClientCommand),
    #[command(flatten)]
    Daemon(host::DaemonCommand),
}

/// Commands that print a result and exit.
#[derive(clap::Subcommand)]
enum ClientCommand {
    /// List this site's jobs, or show the details of specific jobs
    Jobs(user::JobsArgs),
    /// Show a job's pending reason at each site
    Why(user::WhyArgs),
    /// Print a job's output, from any site
    Logs(user::LogsArgs),
    /// Wait for jobs to end, and exit with the code of the first that failed
    Wait(user::WaitArgs),
    /// Run one command on the best free node, forwarding its standard streams and exit code
    Run(user::RunArgs),
    /// Create, list, delete and connect to clusters of virtual machines
    #[command(subcommand)]
    Cluster(user::ClusterCommand),
    /// Retry a job's failed stage-out
    Redeliver(user::RedeliverArgs),
    /// Parse a script's directives without a server, and show the resulting request
    Lint(user::LintArgs),
    /// Print a link that signs you in to the dashboard, or manage tokens for the HTTP API
    Web(user::WebArgs),
    /// Sum usage by user, project, queue or site, or show the balance between sites
    Report(user::ReportArgs),
    /// Show the site's status, its job counts, and your user name and role
    Status(FormatOptions),
    /// List problems with the site and its connections, and fail if jobs are blocked
    Doctor(FormatOptions),
    /// List this site's nodes
    Nodes(FormatOptions),
    /// List this site's queues, and the other member sites of global queues
    Queues(FormatOptions),
    /// List the sites known to the local site
    Sites(FormatOptions),
    /// Show the fairshare entitlement and usage of each user and group
    Shares(FormatOptions),
    /// Schedule maintenance, and drain or remove nodes
    #[command(subcommand)]
    Node(operator::NodeCommand),
    /// Add and remove peer sites
    #[command(subcommand)]
    Peer(operator::PeerCommand),
    /// List, add and remove the server's replicas
    #[command(subcommand)]
    Replica(operator::ReplicaCommand),
    /// Show and rotate the site's certificate authority
    #[command(subcommand)]
    Ca(operator::CaCommand),
    /// Check, apply and show the site's policy
    #[command(subcommand)]
    Config(operator::ConfigCommand),
    /// Print a token with which any number of agents can join, or list or revoke join tokens
    Token(operator::TokenArgs),
    /// List the audit log of operator actions
    Audit(operator::AuditArgs),
    /// List the pool accounts that remote users have leased, or end a lease
    Leases(operator::LeasesArgs),
    /// Count the verifier's results by month and reason
    Verdicts(FormatOptions),
    /// Back up the running site, including its keys, to a file
    Backup(operator::BackupArgs),
    /// Replay workload logs through the real scheduler and protocol
    Sim(sim::SimArgs),
}

impl HansaCli {
    pub fn run_command(self) -> Result<ExitCode> {
        match self.command {
            TopLevelCommand::Demo(demo) => demo.run_command().map(|()| ExitCode::SUCCESS),
            TopLevelCommand::Daemon(command) => command.run_command().map(|()| ExitCode::SUCCESS),
            TopLevelCommand::Client(command) => {
                // SAFETY: `SigDfl` installs no handler function. With it, `| head` ends this
                // process without an error message.
                unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
                command.run_command(&mut Client::from_environment())
            }
        }
    }
}

impl ClientCommand {
    fn run_command(self, client: &mut Client) -> Result<ExitCode> {
        match self {
            Self::Wait(wait) => return wait.run_command(client),
            Self::Run(run) => return run.run_command(client),
            Self::Doctor(format) => return operator::print_diagnostics(client, format),
            Self::Status(format) => operator::print_status(client, format),
            Self::Web(web) => web.run_command(client),
            Self::Report(report) => report.run_command(client),
            Self::Cluster(cluster) => cluster.run_command(client),
            Self::Jobs(jobs) => jobs.run_command(client),
            Self::Why(args) => args.run_command(client),
            Self::Logs(logs) => logs.run_command(client),
            Self::Redeliver(redeliver) => redeliver.run_command(client),
            Self::Lint(lint) => lint.run_command(),
            Self::Nodes(format) => format.print_list::<Node>(client.list_nodes()?),
            Self::Queues(format) => format.print_list::<Queue>(client.list_queues()?),
            Self::Sites(format) => format.print_list::<Site>(client.list_sites()?),
            Self::Shares(format) => format.print_list::<FairshareEntry>(client.list_shares()?),
            Self::Node(node) => node.run_command(client),
            Self::Peer(peer) => peer.run_command(client),
            Self::Replica(replica) => replica.run_command(client),
            Self::Ca(ca) => ca.run_command(client),
            Self::Config(config) => config.run_command(client),
            Self::Token(token) => token.run_command(client),
            Self::Audit(audit) => audit.run_command(client),
            Self::Leases(leases) => leases.run_command(client),
            Self::Verdicts(format) => operator::print_verifier_result_counts(client, format),
            Self::Backup(backup) => backup.run_command(client),
            Self::Sim(sim) => sim.run_command(client),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn clap_definition_has_no_conflicts() {
        super::HansaCli::command().debug_assert();
    }
}
