//! `hansa cluster`: manages virtual clusters.

use std::io::{self, IsTerminal};

use anyhow::Result;
use hansa_api::ClusterRequest;
use hansa_client::{Client, attach_console, generate_idempotency_key};
use hansa_model::{ByteSize, DurationMs, ImageName, ReservationNumber, UserName};
use hansa_views::{VirtualMachine, VmState};

use crate::input::TimeArgument;
use crate::output::{
    self, FormatOptions, TableRow, format_local_time, format_optional, format_variant, print_line,
    print_notice,
};

#[derive(clap::Subcommand)]
pub enum ClusterCommand {
    /// Reserve nodes, boot VMs on them, and print the cluster's id
    Create(CreateClusterArgs),
    /// List the clusters, or the VMs of one cluster
    List {
        #[arg(value_parser = parse_cluster_number)]
        cluster: Option<ReservationNumber>,
        #[command(flatten)]
        format: FormatOptions,
    },
    /// Delete a cluster, ending its VMs and jobs and releasing its nodes
    Delete {
        #[arg(value_parser = parse_cluster_number)]
        cluster: ReservationNumber,
    },
    /// Connect to the serial console of a VM without an agent; Ctrl-] disconnects
    Console {
        #[arg(value_parser = parse_cluster_number)]
        cluster: ReservationNumber,
        #[arg(default_value_t = 1)]
        machine: u32,
    },
}

#[derive(clap::Args)]
pub struct CreateClusterArgs {
    /// One of the site's images. If it includes an agent, the cluster accepts jobs
    #[arg(long)]
    image: ImageName,
    /// The cluster's duration, such as 8h
    #[arg(long = "for", value_name = "DURATION")]
    duration: DurationMs,
    #[arg(short = 'n', long, default_value_t = 1)]
    machines: u32,
    /// Number of CPUs per VM
    #[arg(long, default_value_t = 1)]
    ncpus: u32,
    /// Memory per VM
    #[arg(long, value_name = "SIZE", default_value = "1gb")]
    mem: ByteSize,
    /// Additional users who may use the cluster
    #[arg(long, value_delimiter = ',')]
    users: Vec<UserName>,
    /// `vxlan` for a private network, or one of the site's bridges [default: none]
    #[arg(long)]
    network: Option<String>,
    /// Start time, such as 2027-03-01T08:00 or +2h [default: now]
    #[arg(long, value_name = "TIME")]
    start: Option<TimeArgument>,
    #[arg(short = 'N', long)]
    name: Option<String>,
    #[command(flatten)]
    format: FormatOptions,
}

fn parse_cluster_number(id: &str) -> Result<ReservationNumber, &'static str> {
    id.strip_prefix(['R', 'r'])
        .unwrap_or(id)
        .parse()
        .map_err(|_| "expected a cluster id, such as R12")
}

impl ClusterCommand {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        match self {
            Self::Create(create) => create.run_command(client),
            Self::List { cluster: None, format } => {
                format.print_list::<hansa_views::VirtualCluster>(client.list_clusters()?)
            }
            Self::List { cluster: Some(number), format } => {
                format.print_list::<VirtualMachine>(client.get_cluster(number)?.vms)
            }
            Self::Delete { cluster } => Ok(client.delete_cluster(cluster)?),
            Self::Console { cluster, machine: vm_number } => {
                let console = client.open_console(cluster, vm_number)?;
                if io::stdin().is_terminal() {
                    print_notice(format!(
                        "Connected to machine {vm_number} of R{cluster}. Ctrl-] leaves."
                    ));
                }
                Ok(attach_console(console)?)
            }
        }
    }
}

impl CreateClusterArgs {
    fn run_command(self, client: &mut Client) -> Result<()> {
        let Self { image, duration, machines: vm_count, ncpus, mem, users, format, .. } = self;
        let (name, network) = (self.name.map(Into::into), self.network.map(Into::into));
        let start = self
            .start
            .map(|start| client.get_server_info().map(|server| start.resolve_time(server.now)))
            .transpose()?;
        let idempotency_key = generate_idempotency_key()?;
        let request = ClusterRequest {
            idempotency_key,
            name,
            start,
            duration,
            image,
            vm_count,
            ncpus,
            mem,
            users,
            network,
        };
        let cluster = hansa_views::VirtualCluster::from(client.create_cluster(request)?);
        if format.json {
            output::print_json(&cluster)
        } else {
            print_line(cluster.reservation.queue)
        }
    }
}

impl TableRow for hansa_views::VirtualCluster {
    const COLUMNS: &[&str] =
        &["cluster", "name", "users", "image", "use", "running", "network", "start", "end"];

    fn format_cells(&self) -> Vec<String> {
        let reservation = &self.reservation;
        let running_count = self.machines.iter().filter(|vm| vm.state == VmState::Running).count();
        vec![
            reservation.queue.clone(),
            format_optional(reservation.name.as_ref()),
            [std::slice::from_ref(&reservation.owner), &reservation.users].concat().join(", "),
            self.image.clone(),
            if self.agent { "qsub" } else { "console" }.into(),
            format!("{running_count}/{}", self.machines.len()),
            format_optional(self.network.as_ref()),
            format_local_time(reservation.start),
            format_local_time(reservation.end),
        ]
    }
}

impl TableRow for VirtualMachine {
    const COLUMNS: &[&str] = &["machine", "job", "node", "state", "address", "mac", "note"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            self.number.to_string(),
            self.job.clone(),
            self.node.clone(),
            format_variant(self.state),
            format_optional(self.address.as_ref()),
            format_optional(self.mac.as_ref()),
            self.comment.clone().unwrap_or_default(),
        ]
    }
}
