//! `hansa replica`: lists, invites and removes replicas.

use anyhow::Result;
use hansa_api::JoinRole;
use hansa_client::Client;
use hansa_model::ReplicaId;
use hansa_reports::ROTATION_REMINDER;

use super::InviteArgs;
use crate::output::{FormatOptions, TableRow, print_line};

#[derive(clap::Subcommand)]
pub enum ReplicaCommand {
    /// List the site's replicas and their log lag
    List(FormatOptions),
    /// Print a token with which one new `hansa server` joins as a replica
    Invite(InviteArgs),
    /// Remove a replica from the site
    Remove { id: ReplicaId },
}

impl ReplicaCommand {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        match self {
            Self::List(format) => {
                format.print_list::<hansa_views::Replica>(client.list_replicas()?)
            }
            Self::Invite(invite) => invite.run_command(client, JoinRole::Replica),
            Self::Remove { id } => {
                client.remove_replica(id)?;
                print_line(format!("Replica {id} is removed. {ROTATION_REMINDER}"))
            }
        }
    }
}

impl TableRow for hansa_views::Replica {
    const COLUMNS: &[&str] = &["id", "address", "role", "link", "behind", "format"];

    fn format_cells(&self) -> Vec<String> {
        let role = match (self.leader, self.voter) {
            (true, _) => "leader",
            (false, true) => "follower",
            (false, false) => "catching up",
        };
        let link = if self.reachable { "up" } else { "unreachable" };
        let (id, lag) = (self.id.to_string(), self.behind.to_string());
        let format = self.format_version.map_or("-".into(), |version| version.to_string());
        vec![id, self.address.clone(), role.into(), link.into(), lag, format]
    }
}
