//! Benchmarks one site under load: with a slow disk, with three replicas, fully allocated, and with
//! many agents.

use std::time::Duration;

use anyhow::Result;
use hansa_api::NodeState;
use hansa_model::JobState;

use crate::BenchArgs;
use crate::completion_pipe::CompletionPipe;
use crate::report::{ResultTable, format_duration, format_quantity, format_rate};
use crate::schedulers::{DemoGrid, NODE_CPU_COUNT, SchedulerInstance};
use crate::shell::{ShellEnvironment, capture_stdout, wait_until};
use crate::timing::{measure_duration, measure_median, read_resident_mib, run_concurrently};

const SLOW_SYNC_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/slow-sync.c");
const CONNECTION_COUNT: usize = 128;
const SUBMIT_COUNT: u32 = 30_000;
const SUBMIT_REQUEST: &str =
    r#"POST /api/v1/jobs {"script": "true", "options": ["-o", "/dev/null", "-e", "/dev/null"]}"#;

pub fn run_benchmarks(options: &BenchArgs) -> Result<()> {
    let mut table = ResultTable::new("one site under load", [""]);
    for (title, replica_count, has_slow_sync) in [
        ("submits over HTTP", 1, false),
        ("the same, with 5 ms added to each sync", 1, true),
        ("the same, with three replicas", 3, false),
    ] {
        table.add_cell(
            title,
            format_rate(SUBMIT_COUNT, measure_http_submits(options, replica_count, has_slow_sync)?),
        );
    }
    table.add_cell(
        "submit to the script's first line, by suspending a job",
        format_duration(measure_preemption_latency(options)?),
    );
    measure_many_agents(options, &mut table)
}

fn measure_preemption_latency(options: &BenchArgs) -> Result<Duration> {
    let dir = options.create_state_directory()?;
    let priority_queue_policy =
        "[queues.top]\npriority = 1\npreempt = { queues = ['grid'], by = ['suspend'] }";
    let grid =
        DemoGrid::start_grid(ShellEnvironment::new(dir.path()), options, "--sites 1 --bare")?
            .with_policy(priority_queue_policy)?;
    let completion_pipe = CompletionPipe::create_fifo(dir.path().join("marks"))?;
    let victim_script = format!("{}\nexec sleep 600", completion_pipe.build_notify_script());
    completion_pipe.measure_start_latency(
        &mut grid.build_submit_command(&format!("-l ncpus={NODE_CPU_COUNT}"), &victim_script)?,
    )?;
    let (mut urgent_submit_command, mut client) = (
        grid.build_submit_command("-q top", &completion_pipe.build_notify_script())?,
        grid.create_client()?,
    );
    measure_median(options.samples, Duration::from_secs(5), || {
        let victim_id = "1".parse()?;
        wait_until("the victim runs", || {
            Ok(client.get_job_status(&victim_id)?.state == JobState::Running)
        })?;
        completion_pipe.measure_start_latency(&mut urgent_submit_command)
    })
}

fn measure_http_submits(
    options: &BenchArgs,
    replica_count: u32,
    has_slow_sync: bool,
) -> Result<Duration> {
    let dir = options.create_state_directory()?;
    let mut shell = ShellEnvironment::new(dir.path());
    if has_slow_sync {
        let library = "\"$PWD/slow-sync.so\"";
        shell.source_script(&format!(
            "cc -shared -fPIC -o {library} '{SLOW_SYNC_SOURCE}'; export LD_PRELOAD={library}"
        ))?;
    }
    let grid = DemoGrid::start_grid(
        shell,
        options,
        &format!("--sites 1 --bare --replicas {replica_count}"),
    )?;
    capture_stdout(
        &mut grid.get_shell().parse_command_line("hansa node drain --reason bench site1-n1")?,
    )?;
    let create_http_agent = || Ok(ureq::agent());
    measure_duration(|| {
        run_concurrently(CONNECTION_COUNT, SUBMIT_COUNT, create_http_agent, |agent, _| {
            grid.send_http_request(agent, SUBMIT_REQUEST)
        })
    })
}

fn measure_many_agents(options: &BenchArgs, table: &mut ResultTable) -> Result<()> {
    let (dir, count) = (options.create_state_directory()?, options.agents);
    let flags = format!("--sites 1 --nodes {count} --cpus 1 --bare");
    let grid = DemoGrid::start_grid(ShellEnvironment::new(dir.path()), options, &flags)?;
    let memory = format_quantity(read_resident_mib(grid.get_server_pid()?)?, " MiB");
    table.add_cell(&format!("server memory with {count} agents"), memory);

    let completion_pipe = CompletionPipe::create_fifo(dir.path().join("marks"))?;
    let mut submit_command = grid.build_submit_command(
        &format!("-J1-{}", options.tasks),
        &completion_pipe.build_notify_script(),
    )?;
    let elapsed = measure_duration(|| {
        capture_stdout(&mut submit_command)
            .and_then(|_| completion_pipe.wait_for_notifications(options.tasks))
    })?;
    table.add_cell(
        &format!("an array of {} on them", options.tasks),
        format_rate(options.tasks, elapsed),
    );

    grid.stop_server()?;
    let elapsed = measure_duration(|| {
        capture_stdout(&mut grid.build_server_command()?)?;
        let mut client = grid.create_client()?;
        wait_until("all agents have reconnected", || {
            std::thread::sleep(Duration::from_millis(100));
            Ok(client.list_nodes()?.iter().all(|node| node.state != NodeState::Unreachable))
        })
    })?;
    table.add_cell("from a restart until all are back", format_duration(elapsed));
    Ok(())
}
