//! `hansa audit` and `hansa verdicts`.

use anyhow::Result;
use hansa_client::Client;
use hansa_model::TimestampMs;
use hansa_views::{AuditEntry, MonthlyVerifierResultCount};

use super::config::print_policy_file;
use crate::input::TimeArgument;
use crate::output::{FormatOptions, TableRow, format_local_time};

#[derive(clap::Args)]
pub struct AuditArgs {
    /// Start time: a date and time, or an offset such as -2h, -7d
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<TimeArgument>,
    /// Print the policy that an entry names by this digest, or by a prefix of it
    #[arg(long, value_name = "DIGEST", conflicts_with_all = ["since", "json"])]
    policy: Option<String>,
    /// Print this script of the policy instead, named by its path in the policy file
    #[arg(long, value_name = "PATH", requires = "policy")]
    script: Option<String>,
    #[command(flatten)]
    format: FormatOptions,
}

impl AuditArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        if let Some(prefix) = self.policy {
            return print_policy_file(&client.get_audit_policy(prefix)?, self.script);
        }
        let since = match self.since {
            Some(since) => since.resolve_time(client.get_server_info()?.now),
            None => TimestampMs::default(),
        };
        self.format.print_list::<AuditEntry>(client.get_audit_log(since)?)
    }
}

pub fn print_verifier_result_counts(client: &mut Client, format: FormatOptions) -> Result<()> {
    format.print_list::<MonthlyVerifierResultCount>(client.get_verifier_result_counts()?)
}

impl TableRow for AuditEntry {
    const COLUMNS: &[&str] = &["time", "operator", "host", "action"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            format_local_time(self.at),
            self.operator.clone(),
            self.host.clone(),
            self.action.clone(),
        ]
    }
}

impl TableRow for MonthlyVerifierResultCount {
    const COLUMNS: &[&str] = &["month", "verdict", "count", "reason"];

    fn format_cells(&self) -> Vec<String> {
        vec![self.month.clone(), self.verdict.clone(), self.count.to_string(), self.reason.clone()]
    }
}
