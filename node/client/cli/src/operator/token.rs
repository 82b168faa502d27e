//! `hansa token`: creates join tokens for nodes, and lists and revokes join tokens of every kind.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use hansa_api::{JoinRole, OperatorRequest};
use hansa_client::Client;
use hansa_model::{NodeRole, NodeScope, UserName};
use hansa_views::JoinToken;
use strum::VariantNames;

use super::InviteArgs;
use crate::output::{FormatOptions, TableRow, format_local_time, print_line};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct TokenArgs {
    #[command(subcommand)]
    action: Option<TokenCommand>,
    #[command(flatten)]
    invite: InviteArgs,
    /// Whose commands the nodes may relay: their jobs', ordinary users', or also operators'
    #[arg(long, default_value = "compute", value_parser = build_role_parser())]
    role: NodeRole,
    /// Bind the nodes' keys to this account: they relay only its commands and run only its jobs
    #[arg(long)]
    account: Option<UserName>,
}

#[derive(clap::Subcommand)]
enum TokenCommand {
    /// List the valid join tokens for nodes, replicas and peers
    List(FormatOptions),
    /// Revoke a join token, by its id in `hansa token list`
    Revoke { id: String },
}

pub(super) fn build_role_parser() -> impl TypedValueParser<Value = NodeRole> {
    PossibleValuesParser::new(NodeRole::VARIANTS).try_map(|name| name.parse())
}

impl TokenArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let Self { action, invite, role, account } = self;
        match action {
            None => {
                invite.run_command(client, JoinRole::from_node_scope(NodeScope { role, account }))
            }
            Some(TokenCommand::List(format)) => {
                format.print_list::<JoinToken>(client.list_join_tokens()?)
            }
            Some(TokenCommand::Revoke { id }) => {
                client.apply_operator_change(OperatorRequest::RevokeJoinToken(id.clone()))?;
                print_line(format!("Join token {id} is revoked"))
            }
        }
    }
}

impl TableRow for JoinToken {
    const COLUMNS: &[&str] = &["id", "expires", "admits"];

    fn format_cells(&self) -> Vec<String> {
        vec![self.id.clone(), format_local_time(self.expires), self.admits.clone()]
    }
}
