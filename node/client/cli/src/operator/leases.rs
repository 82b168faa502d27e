//! `hansa leases`: lists and ends the leases of pool accounts.

use anyhow::Result;
use hansa_api::OperatorRequest;
use hansa_client::Client;
use hansa_model::UserName;
use hansa_views::AccountLease;

use crate::output::{FormatOptions, TableRow, format_local_time, print_line};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct LeasesArgs {
    #[command(subcommand)]
    command: Option<LeasesCommand>,
    #[command(flatten)]
    format: FormatOptions,
}

#[derive(clap::Subcommand)]
enum LeasesCommand {
    /// End an account's lease, and give up its undelivered output
    ///
    /// No further job is claimed under the lease. The account is cleaned once its jobs have ended.
    Release { account: UserName },
}

impl LeasesArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let Some(LeasesCommand::Release { account }) = self.command else {
            return self.format.print_list::<AccountLease>(client.list_account_leases()?);
        };
        client.send_operator_request(OperatorRequest::ReleaseAccountLease(account.clone()))?;
        print_line(format!("The lease of {account} has ended"))
    }
}

impl TableRow for AccountLease {
    const COLUMNS: &[&str] = &["account", "user", "since", "state", "comment"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            self.account.clone(),
            self.user.clone().unwrap_or_else(|| "-".into()),
            format_local_time(self.since),
            if self.released { "released" } else { "leased" }.into(),
            self.comment.clone(),
        ]
    }
}
