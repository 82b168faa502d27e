//! Server behavior on a real full filesystem.

use std::collections::BTreeSet;
use std::fs;

use hansa_tests::json::Job;
use hansa_tests::{Grid, TestCommand};
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};

const NO_ARGUMENT: Option<&str> = None;

#[test]
#[ignore = "needs tests/system/run"]
fn acknowledged_jobs_persist_when_disk_fills() {
    unshare(CloneFlags::CLONE_NEWNS).expect("failed to create a mount namespace");
    mount(NO_ARGUMENT, "/", NO_ARGUMENT, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NO_ARGUMENT)
        .expect("failed to make mounts private");
    let grid = Grid::builder().with_nodes(0).start_grid();
    let (site, backup_directory) = (grid.get_site(1), grid.get_directory().join("aside"));
    let state_directory = site.get_directory().join("server-1");
    grid.stop_processes();
    fs::rename(&state_directory, &backup_directory).expect("failed to move the state directory");
    fs::create_dir(&state_directory).expect("failed to create the mount point");
    mount(Some("tmpfs"), &state_directory, Some("tmpfs"), MsFlags::empty(), Some("size=16m"))
        .expect("failed to mount tmpfs");
    TestCommand::new("cp")
        .arg("-a")
        .arg(backup_directory.join("."))
        .arg(&state_directory)
        .expect_success();
    grid.start_processes();

    let submit_large_job = |index: usize| {
        site.build_qsub_command(&["-h"], &format!("# {index} {}", "x".repeat(100_000)))
            .capture_output()
    };
    let outputs = (0..1000).map(submit_large_job).take_while(|output| output.code == Some(0));
    let acknowledged_ids: BTreeSet<String> =
        outputs.map(|output| output.stdout.trim().into()).collect();
    assert!(
        (10..1000).contains(&acknowledged_ids.len()),
        "{} submits were acknowledged",
        acknowledged_ids.len()
    );

    grid.stop_processes();
    mount(NO_ARGUMENT, &state_directory, NO_ARGUMENT, MsFlags::MS_REMOUNT, Some("size=256m"))
        .expect("failed to enlarge tmpfs");
    grid.start_processes();
    let stored_jobs: Vec<Job> = site.build_hansa_command(&["jobs", "--json"]).parse_json_output();
    assert!(acknowledged_ids.is_subset(&stored_jobs.into_iter().map(|job| job.id).collect()));
    site.submit_job(&["-h"], "true");
    grid.stop_processes();
    umount(&state_directory).expect("failed to unmount tmpfs");
}
