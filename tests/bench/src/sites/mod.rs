//! Benchmarks real sites with a 50 ms round trip between them.

mod relay;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use hansa_server::ServerConfig;

use self::relay::UdpRelay;
use crate::BenchArgs;
use crate::completion_pipe::CompletionPipe;
use crate::report::{ResultTable, format_duration, format_quantity};
use crate::schedulers::{DemoGrid, SchedulerInstance};
use crate::shell::{ShellEnvironment, capture_stdout, wait_until};
use crate::timing::{measure_median, run_concurrently};

const ROUND_TRIP_TIME: Duration = Duration::from_millis(50);
const SITE_COUNT: u32 = 10;
const SLOTS_PER_SITE: u32 = 16;
/// Number of jobs that each slot runs during the measurement.
const JOBS_PER_SLOT: u32 = 15;

pub fn run_benchmarks(options: &BenchArgs) -> Result<()> {
    let mut table = ResultTable::new("sites 50 ms apart", [""]);
    let start_latency = measure_remote_start_latency(options)?;
    table.add_cell(
        "submit to the script's first line, at an idle peer",
        format_duration(start_latency),
    );
    let (utilization, rejected_ratio) = measure_queue_drain(options)?;
    table.add_cell(
        "ten sites drain one's queue of 1 s jobs: slots busy",
        format_quantity(utilization * 100.0, "%"),
    );
    table.add_cell(
        "claims refused while work remains",
        format_quantity(rejected_ratio * 100.0, "%"),
    );
    Ok(())
}

fn start_grid_with_latency(dir: &Path, options: &BenchArgs, site_count: u32) -> Result<DemoGrid> {
    let mut shell = ShellEnvironment::new(dir);
    shell.source_script("export HANSA_LOG=info,raft=warn,hansa_server::engine=debug")?;
    let flags = format!("--sites {site_count} --nodes 1 --cpus {SLOTS_PER_SITE} --bare");
    let grid = DemoGrid::start_grid(shell, options, &flags)?;
    let dirs: Vec<_> = (1..=site_count).map(|site| grid.get_server_directory(site)).collect();
    let configs = dirs
        .iter()
        .map(|dir| ServerConfig::load_from_directory(dir))
        .collect::<Result<Vec<_>, _>>()?;
    let relay =
        UdpRelay::new(configs.iter().map(|config| config.listen).collect(), ROUND_TRIP_TIME / 2);
    for (dir, config) in dirs.iter().zip(configs) {
        let advertise = Some(relay.get_or_create_proxy(config.listen)?.local_addr()?.to_string());
        ServerConfig { advertise, ..config }.save_to_directory(dir)?;
    }
    // Sites learn each other's new addresses after one restart, and connect to them after the next.
    wait_until("peer connections use the relay", || {
        for action in ["down", "up"] {
            capture_stdout(&mut grid.build_demo_command(action)?)?;
        }
        let peers = grid.create_client()?.list_sites()?.split_off(1);
        Ok(peers.iter().all(|peer| peer.round_trip.map(Duration::from) >= Some(ROUND_TRIP_TIME)))
    })?;
    Ok(grid)
}

fn measure_remote_start_latency(options: &BenchArgs) -> Result<Duration> {
    let dir = options.create_state_directory()?;
    let (grid, completion_pipe) = (
        start_grid_with_latency(dir.path(), options, 2)?,
        CompletionPipe::create_fifo(dir.path().join("marks"))?,
    );
    capture_stdout(
        &mut grid.get_shell().parse_command_line("hansa node drain --reason bench site1-n1")?,
    )?;
    let mut submit_command =
        grid.build_submit_command("", &completion_pipe.build_notify_script())?;
    measure_median(options.samples, Duration::from_secs(5), || {
        completion_pipe.measure_start_latency(&mut submit_command)
    })
}

/// Returns the slot utilization and the fraction of claims that are rejected while all sites run
/// one site's queue.
fn measure_queue_drain(options: &BenchArgs) -> Result<(f64, f64)> {
    let dir = options.create_state_directory()?;
    let grid = start_grid_with_latency(dir.path(), options, SITE_COUNT)?;
    let (completion_pipe, slot_count) =
        (CompletionPipe::create_fifo(dir.path().join("marks"))?, SITE_COUNT * SLOTS_PER_SITE);
    let build_submit_command = || {
        grid.build_submit_command(
            "-h",
            &format!("{}\nexec sleep 1", completion_pipe.build_notify_script()),
        )
    };
    run_concurrently(
        8,
        slot_count * (JOBS_PER_SLOT + 3),
        build_submit_command,
        |submit_command, _| capture_stdout(submit_command).map(drop),
    )?;
    capture_stdout(&mut grid.get_shell().build_shell_command("qselect | xargs qrls")?)?;

    completion_pipe.wait_for_notifications(slot_count)?;
    let start_time = Instant::now();
    completion_pipe.wait_for_notifications(slot_count * JOBS_PER_SLOT)?;
    let utilization = f64::from(JOBS_PER_SLOT) / start_time.elapsed().as_secs_f64();
    let log = fs::read_to_string(grid.get_server_directory(1).with_extension("log"))?;
    let [granted_count, rejected_count] = ["granting", "rejecting"]
        .map(|verb| log.matches(&format!("{verb} a claim")).count() as f64);
    Ok((utilization, rejected_count / (granted_count + rejected_count)))
}
