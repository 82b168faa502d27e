//! Benchmarks a site with many finished jobs and equally many pending jobs. The store is populated
//! in this process and then opened by a real server.

mod in_process;
mod interfaces;
mod operations;

use std::time::Duration;

use anyhow::{Context, Result};
use hansa_api::NodeState;
use hansa_model::{ByteSize, Chunk, DurationMs, JobSpec};
use nix::unistd::Pid;

use self::in_process::{InProcessSite, NODE_CPUS};
use crate::BenchArgs;
use crate::report::{ResultTable, format_duration, format_quantity, format_rate};
use crate::schedulers::{DemoGrid, SchedulerInstance};
use crate::shell::{ShellEnvironment, capture_stdout, wait_until};
use crate::timing::{compute_percentile, measure_duration, read_resident_mib};

const USER_COUNT: u32 = 2000;
const CLASS_COUNT: u32 = 5000;
const JOBS_PER_NODE: u32 = 100;
/// Number of jobs submitted or finished per batch.
const BATCH_SIZE: u32 = 500;
/// Clock advance per batch of finished jobs. The clock must advance because a site retains the
/// submits of the last few minutes.
const BATCH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_JOB_END_SAMPLES: u32 = 1000;

pub fn run_benchmarks(options: &BenchArgs) -> Result<()> {
    let mut table = ResultTable::new("jobs that have run, and that wait", &options.sizes);
    for &size in &options.sizes {
        let dir = options.create_state_directory()?;
        let grid = DemoGrid::start_grid(
            ShellEnvironment::new(dir.path()),
            options,
            "--sites 1 --nodes 1 --bare",
        )?;
        // Exclude the real node from normal queues, so that it receives no job of a simulated user.
        capture_stdout(
            &mut grid.get_shell().parse_command_line("hansa node maintenance-queue site1-n1")?,
        )?;
        grid.stop_server()?;
        let clock_lag = BATCH_INTERVAL * size.div_ceil(BATCH_SIZE);
        let mut site = InProcessSite::open(
            &grid.get_server_directory(1),
            size.div_ceil(JOBS_PER_NODE),
            clock_lag,
        )?;
        measure_job_lifecycle(&mut site, size, &mut table)?;
        let last_job_number = size + measure_full_site(&mut site, size, &mut table)?;
        table.add_cell(
            "library: make a reservation",
            format_duration(measure_duration(|| site.create_reservation())?),
        );
        drop(site);

        let elapsed = measure_duration(|| {
            capture_stdout(&mut grid.build_server_command()?)?;
            capture_stdout(
                &mut grid.get_shell().parse_command_line(&format!("qstat {last_job_number}"))?,
            )
        })?;
        table.add_cell("restart to serving", format_duration(elapsed));
        table.add_cell(
            "server memory",
            format_quantity(read_resident_mib(grid.get_server_pid()?)?, " MiB"),
        );
        wait_until("the real node has reconnected", || {
            let nodes = grid.create_client()?.list_nodes()?;
            Ok(nodes.iter().any(|node| node.state != NodeState::Unreachable))
        })?;
        interfaces::measure_interfaces(&grid, last_job_number, options.pages, &mut table)?;
    }
    Ok(())
}

fn measure_job_lifecycle(
    site: &mut InProcessSite,
    size: u32,
    table: &mut ResultTable,
) -> Result<()> {
    let mut memory_samples_mib = Vec::new();
    let elapsed = measure_duration(|| {
        for batch_start in (0..size).step_by(BATCH_SIZE as usize) {
            for index in batch_start..size.min(batch_start + BATCH_SIZE) {
                site.submit_job(index % USER_COUNT, in_process::create_job_spec())?;
            }
            site.flush_until_idle()?;
            while !site.running_jobs.is_empty() {
                for job in std::mem::take(&mut site.running_jobs) {
                    site.finish_job(job);
                }
                site.flush_until_idle()?;
            }
            site.clock_lag -= BATCH_INTERVAL;
            memory_samples_mib.push(read_resident_mib(Pid::this())?);
        }
        Ok(())
    })?;
    table.add_cell("library: jobs from submit to history", format_rate(size, elapsed));
    let [midpoint_memory, final_memory] =
        [memory_samples_mib.len() / 2, memory_samples_mib.len() - 1]
            .map(|index| format_quantity(memory_samples_mib[index], ""));
    table.add_cell(
        "library: memory after half of them, and all",
        format!("{midpoint_memory}, {final_memory} MiB"),
    );
    table.add_cell(
        "library: log left after them",
        format_quantity(site.get_log_size_mib()?, " MiB"),
    );
    Ok(())
}

/// Fills the nodes and the queue, measures the scheduling latency after a job ends, and returns the
/// number of jobs submitted.
fn measure_full_site(site: &mut InProcessSite, size: u32, table: &mut ResultTable) -> Result<u32> {
    let (mut random, node_count) = (fastrand::Rng::with_seed(1), size.div_ceil(JOBS_PER_NODE));
    let classes: Vec<_> =
        (0..CLASS_COUNT).map(|_| generate_job_spec(&mut random, node_count)).collect();
    let submit_job = |site: &mut InProcessSite, number: u32| {
        let class_index = number % CLASS_COUNT;
        site.submit_job(class_index % USER_COUNT, classes[class_index as usize].clone())
    };
    let mut submitted_count = 0;
    while submitted_count < size + site.running_jobs.len() as u32 {
        let batch_size = BATCH_SIZE.min(size + site.running_jobs.len() as u32 - submitted_count);
        for number in submitted_count..submitted_count + batch_size {
            submit_job(site, number)?;
        }
        submitted_count += batch_size;
        site.flush_until_idle()?;
    }
    let mut latencies = Vec::new();
    for _ in 0..MAX_JOB_END_SAMPLES.min(size) {
        let job = site.running_jobs.swap_remove_back(random.usize(..site.running_jobs.len()));
        latencies.push(measure_duration(|| {
            site.finish_job(job.context("no job is running")?);
            site.flush_batch()
        })?);
        submit_job(site, submitted_count)?;
        submitted_count += 1;
        site.flush_until_idle()?;
    }
    table.add_cell(
        "library: a job's end to the synced decision",
        format_duration(compute_percentile(&mut latencies, 50)),
    );
    table.add_cell(
        "library: the same at the 99th percentile",
        format_duration(compute_percentile(&mut latencies, 99)),
    );
    Ok(submitted_count)
}

/// Generates a random job spec. One in ten requests up to 64 whole nodes; the others request part
/// of one node.
fn generate_job_spec(random: &mut fastrand::Rng, node_count: u32) -> JobSpec {
    let (count, ncpus) = match random.u8(..10) {
        0 => (random.u32(2..=64).min(node_count), NODE_CPUS),
        _ => (1, 1 << random.u32(..6)),
    };
    let (mut spec, mem) = (
        in_process::create_job_spec(),
        ByteSize::from_mib(u64::from(ncpus) * random.u64(512..=4096)),
    );
    spec.request.chunks = vec![Chunk { count, ncpus, mem, ..Chunk::default() }];
    spec.request.walltime = DurationMs::from_secs(random.u64(3600..86_400));
    spec
}
