//! `hansa report`: usage and balance reports.

use anyhow::Result;
use hansa_api::TimeRange;
use hansa_client::Client;
use hansa_model::TimestampMs;
use hansa_reports::{SiteBalance, UsageGrouping, UsageSummary};
use serde::Serialize;

use crate::input::TimeArgument;
use crate::output::{self, TableRow, format_optional, print_line};

#[derive(clap::Args)]
pub struct ReportArgs {
    /// How to group usage. Users see their own jobs; monitors and operators see all jobs
    #[arg(long, default_value = "user", ignore_case = true)]
    by: GroupBy,
    /// Only attempts that ended at or after this time: a date and time, or -2h, -7d
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<TimeArgument>,
    /// Only attempts that ended before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<TimeArgument>,
    /// Print JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print CSV
    #[arg(long, group = "form")]
    csv: bool,
    /// Print every attempt in the Standard Workload Format, which `hansa sim` reads
    #[arg(long, group = "form", conflicts_with = "by")]
    swf: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum GroupBy {
    User,
    Project,
    Queue,
    /// The site that ran the jobs
    Site,
    /// CPU hours exchanged with each other site
    Balance,
}

impl ReportArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let now = client.get_server_info()?.now;
        let resolve = |argument: Option<TimeArgument>, default| {
            argument.map_or(default, |argument| argument.resolve_time(now))
        };
        let time_range = TimeRange {
            since: resolve(self.since, TimestampMs(0)),
            until: resolve(self.until, TimestampMs::NEVER),
        };
        let grouping = match self.by {
            _ if self.swf => {
                return print_line(hansa_reports::export_swf(client, time_range)?.trim_end());
            }
            GroupBy::Balance => {
                return self.print_rows(&hansa_reports::get_site_balances(client, time_range)?);
            }
            GroupBy::User => UsageGrouping::User,
            GroupBy::Project => UsageGrouping::Project,
            GroupBy::Queue => UsageGrouping::Queue,
            GroupBy::Site => UsageGrouping::Site,
        };
        self.print_rows(&hansa_reports::aggregate_usage(&client.get_usage(time_range)?, grouping))
    }

    fn print_rows<T: TableRow + Serialize + Default>(&self, rows: &[T]) -> Result<()> {
        match (self.json, self.csv) {
            (true, _) => output::print_json(&rows),
            (_, true) => print_line(hansa_reports::format_csv(rows)?.trim_end()),
            _ => output::print_table(rows),
        }
    }
}

fn format_hours(amounts: [f64; 3]) -> impl Iterator<Item = String> {
    amounts.into_iter().map(|amount| format!("{amount:.2}"))
}

impl TableRow for UsageSummary {
    const COLUMNS: &[&str] = &["name", "attempts", "cpu hours", "gpu hours", "busy cpu hours"];

    fn format_cells(&self) -> Vec<String> {
        let leading_cells = [
            format_optional(Some(&self.name).filter(|name| !name.is_empty())),
            self.attempts.to_string(),
        ];
        leading_cells
            .into_iter()
            .chain(format_hours([self.cpu_hours, self.gpu_hours, self.busy_hours]))
            .collect()
    }
}

impl TableRow for SiteBalance {
    const COLUMNS: &[&str] = &["site", "cpu hours lent", "borrowed", "balance"];

    fn format_cells(&self) -> Vec<String> {
        let amounts = [self.lent_cpu_hours, self.borrowed_cpu_hours, self.balance_cpu_hours];
        [self.site.clone()].into_iter().chain(format_hours(amounts)).collect()
    }
}
