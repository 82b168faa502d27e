//! `hansa ca`: shows and rotates the site's certificate authority.

use anyhow::Result;
use hansa_client::Client;
use hansa_views::{CaStatus, LaggingMember};

use crate::output::{self, FormatOptions, TableRow, format_local_time, print_line};

#[derive(clap::Subcommand)]
pub enum CaCommand {
    /// Show the CA's fingerprint, and the members that have not followed the last rotation
    Status(FormatOptions),
    /// Replace the CA key, which revokes removed replicas, earlier backups and join tokens
    Rotate(FormatOptions),
}

impl CaCommand {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        match self {
            Self::Status(format) => print_ca_status(&client.get_ca_status()?.into(), format),
            Self::Rotate(format) => {
                print_ca_status(&hansa_reports::rotate_ca(client)?, format)?;
                output::print_notice(
                    "Earlier backups and join tokens are no longer valid. Take a new backup now.",
                );
                Ok(())
            }
        }
    }
}

fn print_ca_status(status: &CaStatus, format: FormatOptions) -> Result<()> {
    if format.json {
        return output::print_json(status);
    }
    print_line(output::format_fields([
        ("fingerprint", Some(status.fingerprint.clone())),
        ("rotated", Some(status.rotated_at.map_or("never".into(), format_local_time))),
    ]))?;
    if status.lagging.is_empty() {
        return print_line("Every replica, node and peer trusts only this CA.");
    }
    print_line("These members have not followed, and may still accept an earlier CA:")?;
    output::print_table(&status.lagging)
}

impl TableRow for LaggingMember {
    const COLUMNS: &[&str] = &["kind", "name", "link", "advice"];

    fn format_cells(&self) -> Vec<String> {
        let link = if self.connected { "up" } else { "unreachable" };
        vec![self.kind.clone(), self.name.clone(), link.into(), self.advice.clone()]
    }
}
