//! `hansa sim`: replays workload logs through the scheduler.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hansa_client::Client;
use hansa_model::DurationMs;
use hansa_replay::{PolicyChoice, ReplayOptions, Workload, replay_workloads};
use hansa_store::StoreReader;
use indicatif::{ProgressBar, ProgressStyle};

use crate::input::TimeArgument;
use crate::output::{self, FormatOptions, print_line};

#[derive(clap::Args)]
pub struct SimArgs {
    /// Logs in the Standard Workload Format, plain or gzip, one for each site
    #[arg(value_name = "TRACE", required_unless_present = "history")]
    traces: Vec<PathBuf>,
    /// Replay this site's history on its current nodes, read from its server's directory
    #[arg(long, value_name = "DIR", conflicts_with = "traces")]
    history: Option<PathBuf>,
    /// Start of the replayed history: a date and time, or an offset such as -30d
    #[arg(long, value_name = "TIME", conflicts_with = "traces", allow_hyphen_values = true)]
    since: Option<TimeArgument>,
    /// default, fcfs, easy, conservative, or a policy file
    #[arg(long, default_value = "default")]
    policy: String,
    /// Sites run only their own jobs
    #[arg(long)]
    isolated: bool,
    /// Latency between two sites, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 50, conflicts_with = "isolated")]
    latency: u32,
    /// Also write a report with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    format: FormatOptions,
}

impl SimArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let policy: PolicyChoice = self.policy.parse()?;
        let workloads = match &self.history {
            Some(directory) => vec![load_site_history(client, directory, self.since)?],
            None => {
                self.traces.iter().map(|path| Workload::from_swf(path)).collect::<Result<_, _>>()?
            }
        };
        let latency = DurationMs(self.latency.into());
        let options =
            ReplayOptions { workloads, policy, isolated: self.isolated, link_latency: latency };

        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} jobs, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style);
        let report = replay_workloads(&options, |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        });
        bar.finish_and_clear();

        let report = report?;
        if self.format.json { output::print_json(&report) } else { print_line(&report) }?;
        if let Some(path) = &self.html {
            let written = std::fs::write(path, report.to_html());
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

fn load_site_history(
    client: &mut Client,
    directory: &Path,
    since: Option<TimeArgument>,
) -> Result<Workload> {
    let server = client.get_server_info()?;
    let since = since.map(|since| since.resolve_time(server.now)).unwrap_or_default();
    let mut attempts = Vec::new();
    StoreReader::open(&hansa_server::get_store_directory(directory))
        .visit_attempts(since, |record| attempts.push(record))?;
    Ok(Workload::from_history(&server.site, &client.list_nodes()?, &attempts)?)
}
