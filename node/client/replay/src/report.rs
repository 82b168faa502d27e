//! The metrics of a replay, for the grid and for each site.

use std::fmt;
use std::io::{self, Write};

use hansa_model::{DurationMs, TimestampMs};
use serde::Serialize;
use tabwriter::{Alignment, TabWriter};

use crate::grid::JobResult;
use crate::workload::{WorkloadJob, record_dropped_job};
use crate::{DroppedJobs, ReplayOptions};

/// The minimum runtime in the denominator of the bounded slowdown.
const SLOWDOWN_BOUND: DurationMs = DurationMs::from_secs(10);
/// The number of points in a time series chart.
const TIME_BUCKET_COUNT: usize = 200;
/// The upper bounds of the wait time histogram buckets, in seconds.
pub const WAIT_BUCKETS: [(u64, &str); 7] = [
    (1, "under 1 s"),
    (60, "to 1 min"),
    (600, "to 10 min"),
    (3600, "to 1 h"),
    (21_600, "to 6 h"),
    (86_400, "to 1 day"),
    (u64::MAX, "longer"),
];

#[derive(Clone, Debug, Serialize)]
pub struct ReplayReport {
    pub policy: String,
    pub isolated: bool,
    pub link_ms: u64,
    /// The time from the first submission to the last completion, in seconds.
    pub span_s: f64,
    #[serde(flatten)]
    pub grid: Metrics,
    pub sites: Vec<SiteReport>,
    /// For each time bucket, the mean fraction of CPUs in use and the mean number of pending jobs.
    #[serde(skip)]
    pub(crate) timeline: (Vec<f64>, Vec<f64>),
    /// The fraction of all jobs in each of [`WAIT_BUCKETS`].
    #[serde(skip)]
    pub(crate) waits: Vec<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SiteReport {
    pub name: String,
    #[serde(flatten)]
    pub metrics: Metrics,
    pub dropped: Vec<DroppedJobs>,
    pub notes: Vec<String>,
}

/// Metrics of one site or of the grid. Wait times cover the jobs submitted at a site; utilisation
/// covers the site's own CPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Metrics {
    pub cpus: u64,
    pub jobs: u64,
    pub dropped_jobs: u64,
    pub ran_elsewhere: u64,
    pub mean_wait_s: f64,
    pub median_wait_s: f64,
    pub p95_wait_s: f64,
    pub max_wait_s: f64,
    pub mean_bounded_slowdown: f64,
    pub utilisation: f64,
}

/// A job that ran to completion.
struct CompletedJob {
    origin: usize,
    site: usize,
    submitted: TimestampMs,
    start: TimestampMs,
    runtime: DurationMs,
    cpus: u64,
}

impl CompletedJob {
    fn get_wait_time(&self) -> DurationMs {
        self.start.duration_since(self.submitted)
    }
}

fn to_seconds(duration: DurationMs) -> f64 {
    duration.0 as f64 / 1000.0
}

impl Metrics {
    /// Computes the metrics of `runs` for `site`, or for the whole grid if `site` is `None`.
    fn new(
        runs: &[CompletedJob],
        site: Option<usize>,
        cpus: u64,
        dropped_jobs: u64,
        span: DurationMs,
    ) -> Self {
        let submitted_jobs =
            || runs.iter().filter(|run| site.is_none_or(|site| run.origin == site));
        let executed_jobs = runs.iter().filter(|run| site.is_none_or(|site| run.site == site));
        let mut waits: Vec<DurationMs> =
            submitted_jobs().map(CompletedJob::get_wait_time).collect();
        waits.sort_unstable();
        let percentile = |percent| {
            waits
                .get(waits.len().saturating_sub(1) * percent / 100)
                .copied()
                .map_or(0.0, to_seconds)
        };
        let mean = |get_value: &dyn Fn(&CompletedJob) -> f64| {
            submitted_jobs().map(get_value).fold(0.0, |sum, value| sum + value)
                / waits.len().max(1) as f64
        };
        let slowdown = |job: &CompletedJob| {
            to_seconds(job.get_wait_time() + job.runtime)
                / to_seconds(job.runtime.max(SLOWDOWN_BOUND))
        };
        let cpu_seconds =
            executed_jobs.fold(0.0, |sum, run| sum + run.cpus as f64 * to_seconds(run.runtime));
        Self {
            cpus,
            jobs: waits.len() as u64,
            dropped_jobs,
            ran_elsewhere: submitted_jobs().filter(|run| run.site != run.origin).count() as u64,
            mean_wait_s: mean(&|run| to_seconds(run.get_wait_time())),
            median_wait_s: percentile(50),
            p95_wait_s: percentile(95),
            max_wait_s: percentile(100),
            mean_bounded_slowdown: mean(&|run| slowdown(run).max(1.0)),
            utilisation: cpu_seconds / (cpus as f64 * to_seconds(span)).max(f64::MIN_POSITIVE),
        }
    }

    pub(crate) const HEADINGS: [&str; 9] = [
        "cpus",
        "jobs",
        "ran elsewhere",
        "mean wait",
        "median",
        "95th percentile",
        "longest",
        "slowdown",
        "utilisation",
    ];

    pub(crate) fn format_cells(&self) -> [String; 9] {
        let format_duration =
            |seconds: f64| DurationMs::from_secs(seconds.round() as u64).to_string();
        [
            self.cpus.to_string(),
            self.jobs.to_string(),
            self.ran_elsewhere.to_string(),
            format_duration(self.mean_wait_s),
            format_duration(self.median_wait_s),
            format_duration(self.p95_wait_s),
            format_duration(self.max_wait_s),
            format!("{:.2}", self.mean_bounded_slowdown),
            format!("{:.1}%", 100.0 * self.utilisation),
        ]
    }
}

impl ReplayReport {
    pub(crate) fn new(options: &ReplayOptions, results: &[Vec<JobResult>]) -> Self {
        let (mut runs, mut all_dropped) = (Vec::new(), Vec::new());
        for (origin, (workload, results)) in options.workloads.iter().zip(results).enumerate() {
            let mut dropped = workload.dropped.clone();
            for (&WorkloadJob { submitted, ref submission, .. }, result) in
                workload.jobs.iter().zip(results)
            {
                let request = &submission.1.request;
                let describe_job = || {
                    format!(
                        "{} for {} of {}",
                        request.format_select(),
                        request.walltime,
                        submission.0.name
                    )
                };
                match *result {
                    JobResult::Rejected(ref error) => {
                        record_dropped_job(&mut dropped, "refused at submit", || error.to_string())
                    }
                    JobResult::NeverStarted => {
                        record_dropped_job(&mut dropped, "never started", describe_job)
                    }
                    JobResult::Completed { start, runtime, site } => {
                        runs.push(CompletedJob {
                            origin,
                            site,
                            submitted,
                            start,
                            runtime,
                            cpus: request.count_cpus(),
                        });
                    }
                }
            }
            all_dropped.push(dropped);
        }
        let first = runs.iter().map(|run| run.submitted).min().unwrap_or_default();
        let span = runs
            .iter()
            .map(|run| run.start + run.runtime)
            .max()
            .unwrap_or_default()
            .duration_since(first);
        let sites = options.workloads.iter().zip(all_dropped).enumerate().map(
            |(site, (workload, dropped))| {
                let count = dropped.iter().map(|dropped| dropped.count).sum();
                let metrics = Metrics::new(&runs, Some(site), workload.count_cpus(), count, span);
                SiteReport {
                    name: workload.name.clone(),
                    metrics,
                    dropped,
                    notes: workload.notes.clone(),
                }
            },
        );
        let sites: Vec<SiteReport> = sites.collect();
        let total = |get_value: fn(&Metrics) -> u64| {
            sites.iter().map(|site| get_value(&site.metrics)).sum()
        };
        let grid = Metrics::new(
            &runs,
            None,
            total(|metrics| metrics.cpus),
            total(|metrics| metrics.dropped_jobs),
            span,
        );

        let busy =
            runs.iter().map(|job| (job.start, job.runtime, job.cpus as f64 / grid.cpus as f64));
        let waiting = runs.iter().map(|job| (job.submitted, job.get_wait_time(), 1.0));
        let mut waits = vec![0.0; WAIT_BUCKETS.len()];
        for run in &runs {
            let bucket_index =
                WAIT_BUCKETS.partition_point(|bucket| bucket.0 <= run.get_wait_time().as_secs());
            waits[bucket_index] += 1.0 / runs.len() as f64;
        }
        Self {
            policy: options.policy.to_string(),
            isolated: options.isolated,
            link_ms: options.link_latency.0,
            span_s: to_seconds(span),
            timeline: (
                compute_bucket_means(first, span, busy),
                compute_bucket_means(first, span, waiting),
            ),
            grid,
            sites,
            waits,
        }
    }

    /// Iterates over the table rows: each site, then the grid if it has more than one site.
    pub(crate) fn iter_rows(&self) -> impl Iterator<Item = (&str, &Metrics)> {
        let sites = self.sites.iter().map(|site| (site.name.as_str(), &site.metrics));
        sites.chain((self.sites.len() > 1).then_some(("all sites", &self.grid)))
    }

    /// Formats the metrics table. Site names are left-aligned, and values right-aligned.
    fn format_table(&self) -> io::Result<String> {
        let name_width =
            self.iter_rows().map(|(name, _)| name.len()).fold("SITE".len(), usize::max);
        let mut table = TabWriter::new(Vec::new()).minwidth(0).alignment(Alignment::Right);
        writeln!(
            table,
            "{:name_width$}\t{}\t",
            "SITE",
            Metrics::HEADINGS.join("\t").to_uppercase()
        )?;
        for (name, metrics) in self.iter_rows() {
            writeln!(table, "{name:name_width$}\t{}\t", metrics.format_cells().join("\t"))?;
        }
        let bytes = table.into_inner().map_err(io::Error::other)?;
        Ok(String::from_utf8_lossy(&bytes)
            .lines()
            .map(str::trim_end)
            .collect::<Vec<_>>()
            .join("\n"))
    }

    pub(crate) fn describe_configuration(&self) -> String {
        let topology = match (self.sites.len(), self.isolated) {
            (..=1, _) => String::new(),
            (count, true) => format!(", {count} isolated sites"),
            (count, false) => format!(", {count} sites {} ms apart", self.link_ms),
        };
        format!("Policy {}{topology}, over {:.1} days", self.policy, self.span_s / 86_400.0)
    }

    /// Iterates over the assumptions made and the jobs dropped.
    pub(crate) fn iter_remarks(&self) -> impl Iterator<Item = String> {
        self.sites.iter().flat_map(|site| {
            let remarks =
                site.notes.iter().cloned().chain(site.dropped.iter().map(DroppedJobs::to_string));
            remarks.map(|remark| format!("{}: {remark}", site.name))
        })
    }
}

/// Returns the mean of the summed `intervals`, each a start, a duration and a weight, in each of
/// [`TIME_BUCKET_COUNT`] equal buckets.
fn compute_bucket_means(
    first: TimestampMs,
    span: DurationMs,
    intervals: impl Iterator<Item = (TimestampMs, DurationMs, f64)>,
) -> Vec<f64> {
    let to_bucket_position = |time: TimestampMs| {
        time.duration_since(first).0 as f64 * TIME_BUCKET_COUNT as f64 / span.0.max(1) as f64
    };
    let mut means = vec![0.0; TIME_BUCKET_COUNT];
    for (start, duration, weight) in intervals {
        let (from, to) = (to_bucket_position(start), to_bucket_position(start + duration));
        for (period, mean) in
            means.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize)
        {
            *mean += weight * (to.min(period as f64 + 1.0) - from.max(period as f64));
        }
    }
    means
}

impl fmt::Display for ReplayReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.format_table().map_err(|_| fmt::Error)?;
        write!(f, "{}\n\n{table}", self.describe_configuration())?;
        for remark in self.iter_remarks() {
            write!(f, "\n{remark}")?;
        }
        Ok(())
    }
}
