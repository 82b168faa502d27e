//! Replays workloads through the production state machine, scheduler and protocol.
//!
//! Each workload runs on a real [`Site`](hansa_site::Site) under a virtual clock. There are no
//! failures and no storage: connections only add latency, and an agent only waits for the job's
//! recorded runtime.

mod chart;
mod grid;
mod history;
mod html;
mod policy;
mod report;
mod site;
mod swf;
mod workload;

use std::path::PathBuf;

use hansa_model::DurationMs;

pub use crate::policy::PolicyChoice;
pub use crate::report::{Metrics, ReplayReport, SiteReport};
pub use crate::workload::{DroppedJobs, Workload};

#[derive(Debug)]
pub struct ReplayOptions {
    /// One workload per site.
    pub workloads: Vec<Workload>,
    pub policy: PolicyChoice,
    /// Whether sites run only their own jobs.
    pub isolated: bool,
    /// The one-way latency between two sites.
    pub link_latency: DurationMs,
}

impl Default for ReplayOptions {
    fn default() -> Self {
        let (workloads, policy) = (Vec::new(), PolicyChoice::Default);
        Self { workloads, policy, isolated: false, link_latency: DurationMs(50) }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{name} has no job to replay{}", dropped.iter().map(|entry| format!("; {entry}")).collect::<String>())]
    Empty { name: String, dropped: Vec<DroppedJobs> },
    #[error("{0:?} is neither a file nor one of default, fcfs, easy and conservative")]
    UnknownPolicy(String),
    #[error("{0}")]
    Policy(String),
    #[error("cannot initialize site {site}: {error}")]
    Setup { site: hansa_model::SiteName, error: hansa_model::RequestError },
}

/// Runs the replay. `progress` is called periodically with the finished and total job counts.
pub fn replay_workloads(
    options: &ReplayOptions,
    progress: impl FnMut(u64, u64),
) -> Result<ReplayReport, ReplayError> {
    let results = grid::ReplayGrid::new(options)?.run_simulation(progress);
    let report = ReplayReport::new(options, &results);
    if report.grid.jobs == 0 {
        let dropped = report.sites.into_iter().flat_map(|site| site.dropped).collect();
        return Err(ReplayError::Empty {
            name: format!("under policy {}, the workload", options.policy),
            dropped,
        });
    }
    Ok(report)
}
