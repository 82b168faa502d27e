//! Benchmarks Hansa and other schedulers sequentially in one run, and prints a comparison.
//!
//! docs/performance.md describes the method.

mod comparison;
mod completion_pipe;
mod interrupt;
mod load;
mod report;
mod scale;
mod schedulers;
mod shell;
mod sites;
mod staging;
mod timing;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use tempfile::TempDir;

use comparison::Metric;
use schedulers::SchedulerUnderTest;

#[derive(Clone, Copy, ValueEnum)]
enum BenchmarkSuite {
    /// Compare Hansa with other schedulers
    Peers,
    /// Compare staging of one large file with a plain TCP copy
    Staging,
    /// Measure sites with a 50 ms round trip between them
    Sites,
    /// Measure one site with a slow disk, three replicas or many agents
    Load,
    /// Measure every command and API call at increasing job counts
    Scale,
}

/// Benchmarks Hansa and other schedulers through their real commands. Slurm and Grid Engine require
/// root.
#[derive(Parser)]
pub struct BenchArgs {
    #[arg(default_value = "peers")]
    parts: Vec<BenchmarkSuite>,
    /// Schedulers to benchmark [default: all single-site schedulers; HyperQueue only if `hq` is on
    /// PATH]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<SchedulerUnderTest>,
    /// Metrics to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Metric>,
    /// Number of runs of each single command; the median is reported
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// Number of separate jobs for the submit rate and the job throughput
    #[arg(long, default_value_t = 1000)]
    jobs: u32,
    /// Number of tasks in the array job
    #[arg(long, default_value_t = 5000)]
    tasks: u32,
    /// Number of pending jobs for the list, status, memory and restart metrics
    #[arg(long, default_value_t = 100_000)]
    backlog: u32,
    /// Size of the staged file, in MiB
    #[arg(long, default_value_t = 1024)]
    stage_mib: u64,
    /// Number of real agents connected to one server
    #[arg(long, default_value_t = 1000)]
    agents: u32,
    /// For scale: job counts to test; each is the number of both finished and pending jobs
    #[arg(long, value_delimiter = ',', default_value = "100,10000,1000000")]
    sizes: Vec<u32>,
    /// For scale: also time the dashboard pages (requires chromium and Python's playwright)
    #[arg(long)]
    pages: bool,
    /// The `hansa` binary to benchmark [default: the one in this program's directory]
    #[arg(long, env = "HANSA_BIN")]
    hansa: Option<PathBuf>,
    /// Directory for the schedulers' state, which determines the disk that they sync
    #[arg(long, default_value = "/tmp")]
    dir: PathBuf,
    /// Keep the state directories after the run
    #[arg(long)]
    keep: bool,
}

impl BenchArgs {
    fn resolve_hansa_path(&self) -> Result<PathBuf> {
        let default_path = std::env::current_exe()?.with_file_name("hansa");
        let path = self.hansa.clone().unwrap_or(default_path);
        path.canonicalize().with_context(|| format!("{} does not exist", path.display()))
    }

    fn create_state_directory(&self) -> Result<TempDir> {
        interrupt::check_interrupted()?;
        let mut builder = tempfile::Builder::new();
        builder.prefix("hansa-bench-").permissions(Permissions::from_mode(0o755));
        Ok(builder.disable_cleanup(self.keep).tempdir_in(self.dir.canonicalize()?)?)
    }
}

fn main() -> ExitCode {
    let mut options = BenchArgs::parse();
    if options.rows.is_empty() {
        options.rows = Metric::value_variants().to_vec();
    }
    if options.contenders.is_empty() {
        options.contenders = SchedulerUnderTest::list_available();
    }
    interrupt::install_handlers();
    let mut exit_code = ExitCode::SUCCESS;
    for suite in &options.parts {
        let result = match suite {
            BenchmarkSuite::Peers => comparison::compare_schedulers(&options),
            BenchmarkSuite::Staging => staging::compare_copy_methods(&options),
            BenchmarkSuite::Sites => sites::run_benchmarks(&options),
            BenchmarkSuite::Load => load::run_benchmarks(&options),
            BenchmarkSuite::Scale => scale::run_benchmarks(&options),
        };
        if let Err(error) = result {
            eprintln!("{error:#}");
            exit_code = ExitCode::FAILURE;
        }
    }
    exit_code
}
