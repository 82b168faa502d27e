//! Unmodified workflow tools submit, poll, fail and cancel jobs, some of which run at a peer site.
//!
//! Each driver in `workflows/` checks the tool's reports; the test checks the grid's job records.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use hansa_tests::json::Job;
use hansa_tests::{Grid, TestCommand, wait_until};
use nix::sched::{CloneFlags, unshare};

/// Timeout of one driver script. The workflow tools poll slowly and take seconds to start in each
/// job.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(600);

fn run_driver(driver: &str) {
    // The tools listen on their own ports, so run them in a network namespace with only loopback.
    unshare(CloneFlags::CLONE_NEWNET).expect("failed to create a network namespace");
    TestCommand::new("ip").args(&["link", "set", "lo", "up"]).expect_success();
    // With one CPU per site, one of any two concurrent jobs must run at the peer.
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let origin = grid.get_site(1);

    let script = format!("{}/tests/workflows/{driver}.py", env!("CARGO_MANIFEST_DIR"));
    let command =
        origin.build_command("python3", &["-B", &script]).env("HOME", origin.get_work_directory());
    let (mut process, start_time) = (command.spawn(), Instant::now());
    while !process.has_exited() {
        assert!(
            start_time.elapsed() < DRIVER_TIMEOUT,
            "{}{}",
            process.read_stdout(),
            process.read_stderr()
        );
        std::thread::sleep(Duration::from_millis(100));
    }
    process.wait_for_output().expect_success();

    wait_until("all jobs have finished", || {
        origin.build_command("qstat", &[]).expect_success().is_empty()
    });
    let jobs: Vec<Job> =
        origin.build_hansa_command(&["jobs", "--all", "--json"]).parse_json_output();
    let sites: BTreeSet<_> = jobs.iter().filter_map(|job| job.exec_site.as_deref()).collect();
    assert_eq!(sites, ["site1", "site2"].into());
    let exit_statuses: Vec<_> = jobs.iter().filter_map(|job| job.exit_status).collect();
    assert!(
        exit_statuses.iter().any(|code| ![0, 271].contains(code)),
        "no job failed: {exit_statuses:?}"
    );
    assert!(exit_statuses.contains(&271), "no job was cancelled: {exit_statuses:?}");
}

#[test]
#[ignore = "needs tests/system/run"]
fn dask_jobqueue_runs_jobs_across_sites() {
    run_driver("with_dask");
}

#[test]
#[ignore = "needs tests/system/run"]
fn parsl_runs_jobs_across_sites() {
    run_driver("with_parsl");
}

#[test]
#[ignore = "needs tests/system/run"]
fn psij_runs_jobs_across_sites() {
    run_driver("with_psij");
}

#[test]
#[ignore = "needs tests/system/run"]
fn snakemake_runs_jobs_across_sites() {
    run_driver("with_snakemake");
}
