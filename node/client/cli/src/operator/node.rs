//! `hansa node`: maintenance, draining, roles and removal of nodes.

use anyhow::{Result, ensure};
use hansa_api::{NodeAction, OperatorRequest, ReservationView};
use hansa_client::Client;
use hansa_model::{
    JobId, MaintenanceWindow, NodeName, NodeRole, NodeScope, RequestError, UserName,
};

use super::declare_lost;
use super::token::build_role_parser;
use crate::input::TimeArgument;
use crate::output::{format_local_time, print_line};

#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// Set a maintenance deadline or window that no user job may overlap, and list the running jobs
    /// that do
    #[command(group = clap::ArgGroup::new("change").required(true))]
    Maintenance {
        #[command(flatten)]
        nodes: NodeListArgs,
        /// Start time: a date and time such as 2027-03-01T08:00, `now`, or +90s, +2h
        #[arg(long, value_name = "TIME", group = "change")]
        from: Option<TimeArgument>,
        /// End time, in the same format; +2h is relative to now. If omitted, the window lasts until
        /// --clear
        #[arg(long, value_name = "TIME", conflicts_with = "clear")]
        until: Option<TimeArgument>,
        /// Remove the deadline or window
        #[arg(long, group = "change")]
        clear: bool,
    },
    /// Assign nodes exclusively to the maintenance queue
    MaintenanceQueue {
        #[command(flatten)]
        nodes: NodeListArgs,
        /// Return the nodes to their usual queues
        #[arg(long)]
        clear: bool,
    },
    /// Stop starting jobs on nodes; running jobs continue
    Drain {
        #[command(flatten)]
        nodes: NodeListArgs,
        /// The drain reason, shown in `hansa nodes` and `pbsnodes`
        #[arg(long, default_value = "drained by an operator")]
        reason: String,
    },
    /// Start jobs on drained nodes again
    Resume(NodeListArgs),
    /// Declare that no job is running on unreachable nodes, so that their jobs end or are rerun
    ///
    /// If a job is still running there, two attempts of it can overlap until the node reconnects.
    Lost(NodeListArgs),
    /// Remove nodes that have no jobs, and revoke their keys and tokens
    Remove(NodeListArgs),
    /// Set whose commands nodes may relay: their jobs', ordinary users', or also operators'
    Role {
        #[command(flatten)]
        nodes: NodeListArgs,
        #[arg(value_parser = build_role_parser())]
        role: NodeRole,
        /// Bind the nodes' keys to this account [default: remove any binding]
        #[arg(long)]
        account: Option<UserName>,
    },
}

#[derive(clap::Args)]
pub struct NodeListArgs {
    #[arg(value_name = "NODE", required = true)]
    names: Vec<NodeName>,
}

impl NodeCommand {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let (nodes, action) = match self {
            Self::Maintenance { nodes, from, until, clear: _ } => {
                let window =
                    from.map(|from| resolve_maintenance_window(client, from, until)).transpose()?;
                (nodes, NodeAction::Maintenance(window))
            }
            Self::MaintenanceQueue { nodes, clear } => {
                (nodes, NodeAction::MaintenanceQueue(!clear))
            }
            Self::Drain { nodes, reason } => (nodes, NodeAction::Drain { reason }),
            Self::Resume(nodes) => (nodes, NodeAction::Resume),
            Self::Lost(nodes) => (nodes, NodeAction::Lost),
            Self::Remove(nodes) => (nodes, NodeAction::Remove),
            Self::Role { nodes, role, account } => {
                (nodes, NodeAction::SetScope(NodeScope { role, account }))
            }
        };
        // Validate all names first, so that a typo does not leave the change partly applied.
        let known_nodes = client.list_nodes()?.into_iter().map(|node| node.name);
        let known_nodes: std::collections::BTreeSet<_> = known_nodes.collect();
        if let Some(unknown) = nodes.names.iter().find(|name| !known_nodes.contains(*name)) {
            return Err(RequestError::UnknownNode(unknown.clone()).into());
        }
        let reservations = client.list_reservations()?;
        for node in nodes.names {
            let jobs = apply_node_action(client, node.clone(), action.clone())?;
            print_line(format!("{node} {}", describe_action_result(&action)))?;
            let heading = match action {
                NodeAction::Maintenance(_) => "Running jobs that overlap it",
                NodeAction::Lost => "Attempts ended as lost",
                _ => "Jobs still on it",
            };
            print_affected_ids(heading, &jobs)?;
            let degraded = reservations
                .iter()
                .filter(|reservation| degrades_reservation(&action, &node, reservation));
            let ids: Vec<_> = degraded
                .map(|reservation| format!("R{}.{}", reservation.number, reservation.site))
                .collect();
            print_affected_ids("Reservations that lose it", &ids)?;
        }
        Ok(())
    }
}

fn apply_node_action(
    client: &mut Client,
    node: NodeName,
    action: NodeAction,
) -> Result<Vec<JobId>> {
    let (is_lost_action, request) =
        (action == NodeAction::Lost, OperatorRequest::Node { node, action });
    Ok(if is_lost_action {
        declare_lost(client, &request)
    } else {
        client.apply_operator_change(request)
    }?)
}

fn degrades_reservation(
    action: &NodeAction,
    node: &NodeName,
    reservation: &ReservationView,
) -> bool {
    let ReservationView { start, request, placement, .. } = reservation;
    let is_node_unavailable = match action {
        NodeAction::Maintenance(window) => {
            window.is_some_and(|window| window.overlaps_interval(*start, *start + request.walltime))
        }
        NodeAction::MaintenanceQueue(is_assigned) => *is_assigned,
        NodeAction::Drain { .. } | NodeAction::Lost | NodeAction::Remove => true,
        NodeAction::Resume | NodeAction::SetScope(_) => false,
    };
    is_node_unavailable && placement.iter().any(|slice| slice.node == *node)
}

pub fn print_affected_ids(heading: &str, ids: &[impl ToString]) -> Result<()> {
    let ids: Vec<String> = ids.iter().map(ToString::to_string).collect();
    if ids.is_empty() { Ok(()) } else { print_line(format!("{heading}: {}", ids.join(" "))) }
}

fn resolve_maintenance_window(
    client: &mut Client,
    from: TimeArgument,
    until: Option<TimeArgument>,
) -> Result<MaintenanceWindow> {
    let now = client.get_server_info()?.now;
    let (from, until) = (from.resolve_time(now), until.map(|until| until.resolve_time(now)));
    ensure!(until.is_none_or(|until| until > from), "--until must be later than --from");
    ensure!(until.is_none_or(|until| until > now), "--until is in the past");
    Ok(MaintenanceWindow { from, until })
}

fn describe_action_result(action: &NodeAction) -> String {
    match action {
        NodeAction::Maintenance(Some(MaintenanceWindow { from, until })) => {
            let until =
                until.map_or("it is cleared".into(), |until| format_local_time(until.into()));
            format!("is in maintenance from {} until {until}", format_local_time((*from).into()))
        }
        NodeAction::Maintenance(None) => "has no maintenance".into(),
        NodeAction::MaintenanceQueue(true) => "serves only the maintenance queue".into(),
        NodeAction::MaintenanceQueue(false) => "serves its usual queues".into(),
        NodeAction::Drain { .. } => "takes no new jobs".into(),
        NodeAction::Resume => "takes jobs again".into(),
        NodeAction::Lost => "is declared lost".into(),
        NodeAction::Remove => {
            "is removed, and its key revoked, with its join token and API tokens".into()
        }
        NodeAction::SetScope(scope) => format!("has {scope}"),
    }
}
