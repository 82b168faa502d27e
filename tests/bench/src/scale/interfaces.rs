//! Measures commands, HTTP requests and dashboard pages at one job count, and how long they delay a
//! concurrent submit.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hansa_model::{Dependency, DependencyKind, JobSpec};

use super::in_process::{create_job_spec, create_payload};
use super::operations::{
    APPLY_POLICY_COMMAND, FINAL_OPERATIONS, OPERATIONS_WITH_SETUP, STANDALONE_OPERATIONS,
};
use crate::report::{ResultTable, format_duration};
use crate::schedulers::{DemoGrid, SchedulerInstance};
use crate::shell::{BackgroundProcess, capture_stdout};
use crate::timing::{measure_duration, measure_median};

const MAX_RUNS: u32 = 5;
const MAX_SAMPLING_TIME: Duration = Duration::from_secs(1);
const DEPENDENCY_CHAIN_LENGTH: u32 = 10_000;

/// Dashboard routes: the part of the URL after `#/`.
const DASHBOARD_ROUTES: &[&str] = &["", "site", "jobs", "jobs?user=u7", "job/$job", "findings"];

pub fn measure_interfaces(
    grid: &DemoGrid,
    pending_job_number: u32,
    with_pages: bool,
    table: &mut ResultTable,
) -> Result<()> {
    let substitute_job = |text: &str| text.replace("$job", &pending_job_number.to_string());
    let agent = ureq::agent();
    let time_operation = |operation: &str| {
        measure_duration(|| {
            if operation.starts_with(char::is_uppercase) {
                grid.send_http_request(&agent, operation)
            } else {
                capture_stdout(&mut grid.get_shell().build_shell_command(operation)?).map(drop)
            }
        })
        .with_context(|| operation.to_owned())
    };
    // Measure the submit latencies first, before `hansa restore` keeps the disk busy writing
    // gigabytes.
    for code in ["qstat", "qstat -x", "qstat -a", APPLY_POLICY_COMMAND, "hansa backup -"] {
        let mut background_command =
            BackgroundProcess::spawn(&mut grid.get_shell().build_shell_command(code)?)?;
        let max_latency =
            measure_max_submit_latency(grid, 0, || Ok(background_command.0.try_wait()?.is_some()))?;
        table.add_cell(
            &format!("the longest submit during {}", format_inline_code(code)),
            format_duration(max_latency),
        );
    }
    table.add_cell(
        "the longest submit during a snapshot",
        format_duration(measure_snapshot_stall(grid)?),
    );
    for (setup, operation) in STANDALONE_OPERATIONS
        .iter()
        .map(|operation| ("", *operation))
        .chain(OPERATIONS_WITH_SETUP.iter().copied())
    {
        let elapsed = measure_median(MAX_RUNS, MAX_SAMPLING_TIME, || {
            let setup_output = capture_stdout(
                grid.get_shell()
                    .build_shell_command(&substitute_job(setup))?
                    .stdout(Stdio::piped()),
            )?;
            time_operation(&substitute_job(operation).replace("$it", setup_output.trim()))
        })?;
        table.add_cell(&format_inline_code(operation), format_duration(elapsed));
    }
    if with_pages {
        let link = capture_stdout(&mut grid.get_shell().parse_command_line("hansa web")?)?;
        let mut browser = grid.get_shell().build_command("python3")?;
        browser.args(["-c", include_str!("../../pages.py"), link.trim()]);
        let seconds =
            capture_stdout(browser.args(DASHBOARD_ROUTES.iter().map(|page| substitute_job(page))))?;
        for (page, seconds) in DASHBOARD_ROUTES.iter().zip(seconds.lines()) {
            let elapsed = Duration::from_secs_f64(seconds.parse()?);
            table.add_cell(&format!("the page `#/{page}`, in a browser"), format_duration(elapsed));
        }
    }

    let (mut client, mut chain) = (grid.create_client()?, Vec::new());
    let elapsed = measure_duration(|| {
        for _ in 0..DEPENDENCY_CHAIN_LENGTH {
            let to_dependency = |id| Dependency::Job(DependencyKind::AfterOk, id);
            let spec = JobSpec {
                depend: chain.last().cloned().map(to_dependency).into_iter().collect(),
                ..create_job_spec()
            };
            chain.push(client.submit_job(spec, create_payload("true"), false)?.id.into());
        }
        Ok(())
    })?;
    table.add_cell(
        &format!("submit a chain of {DEPENDENCY_CHAIN_LENGTH} dependencies"),
        format_duration(elapsed),
    );
    table.add_cell(
        "delete its first job, and so all",
        format_duration(time_operation(&format!("qdel {}", chain[0]))?),
    );
    ensure!(
        client.get_job_status(&chain[chain.len() - 1])?.state.is_terminal(),
        "the last job of the dependency chain was not deleted"
    );

    for (title, code) in FINAL_OPERATIONS {
        table.add_cell(title, format_duration(time_operation(&substitute_job(code))?));
    }
    Ok(())
}

/// Formats `text` as inline code for a Markdown table cell.
fn format_inline_code(text: &str) -> String {
    format!("`{}`", text.replace('|', "\\|"))
}

/// Submits jobs sequentially, each with a distinct script, until `should_stop` returns true.
/// Returns the maximum submit latency.
fn measure_max_submit_latency(
    grid: &DemoGrid,
    script_bytes: usize,
    mut should_stop: impl FnMut() -> Result<bool>,
) -> Result<Duration> {
    let (mut client, mut max_latency) = (grid.create_client()?, Duration::ZERO);
    loop {
        let script = create_payload(&format!("# {:script_bytes$}", fastrand::u64(..)));
        max_latency = max_latency
            .max(measure_duration(|| Ok(client.submit_job(create_job_spec(), script, false)?))?);
        if should_stop()? {
            return Ok(max_latency);
        }
    }
}

/// Submits large scripts until the log's growth has replaced the existing snapshot, and returns the
/// maximum submit latency.
fn measure_snapshot_stall(grid: &DemoGrid) -> Result<Duration> {
    let store = hansa_server::get_store_directory(&grid.get_server_directory(1));
    let mut files = fs::read_dir(&store)?.flatten().map(|entry| entry.path());
    let old_snapshot = files.find(|path| path.to_string_lossy().contains("/snapshot-"));
    measure_max_submit_latency(grid, 16 << 10, || {
        Ok(!old_snapshot.as_ref().is_some_and(|path| path.exists()))
    })
}
