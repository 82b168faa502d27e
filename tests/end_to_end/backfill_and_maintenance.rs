//! Node availability: backfill, maintenance windows, the maintenance queue and admin slots.

use hansa_tests::Grid;
use hansa_tests::json::{JobState, NodeState, StartKind};

#[test]
fn backfill_starts_short_job_but_not_long_job() {
    let grid = Grid::builder()
        .with_policy("scheduling = { order = 'arrival', backfill = 'easy' }")
        .start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("first"));
    site.wait_until_running(
        &site.submit_job(&["-l", "ncpus=3,walltime=1:00:00"], &barrier.to_string()),
    );
    let large_job = site.submit_job(&["-l", "ncpus=4,walltime=1:00:00"], "true");
    let long_job = site.submit_job(&["-l", "walltime=2:00:00"], "true");
    let short_job = site.submit_job(&["-l", "walltime=10:00"], "true");
    assert_eq!(site.wait_for_completion(&short_job).start_kind, Some(StartKind::Backfilled));
    assert_eq!(site.get_job(&long_job).state, JobState::Queued);
    assert!(site.get_pending_explanation(&large_job).estimated_start.is_some());

    barrier.release_jobs();
    let (large_job, long_job) =
        (site.wait_for_completion(&large_job), site.wait_for_completion(&long_job));
    assert_eq!(large_job.start_kind, Some(StartKind::Reserved));
    assert!(large_job.started <= long_job.started);
}

#[test]
fn local_and_remote_jobs_do_not_overlap_maintenance_window() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("resident"));
    let running_job =
        origin.submit_job(&["-q", "local", "-l", "walltime=1:00:00"], &barrier.to_string());
    origin.wait_until_running(&running_job);
    let output = origin
        .build_hansa_command(&["node", "maintenance", "site1-n1", "--from", "+30m"])
        .expect_success();
    assert!(output.contains(&format!("overlap it: {running_job}")), "{output}");
    origin.build_hansa_command(&["node", "maintenance", "site1-n1", "--clear"]).expect_success();

    executor
        .build_hansa_command(&[
            "node",
            "maintenance",
            "site2-n1",
            "--from",
            "+30m",
            "--until",
            "+5h",
        ])
        .expect_success();
    let local_job = executor.submit_job(&["-q", "local", "-l", "walltime=1:00:00"], "true");
    let remote_job = origin.submit_job(&["-l", "walltime=1:00:00"], "true");
    let short_job = origin.submit_job(&["-l", "walltime=10:00"], "true");
    assert_eq!(origin.wait_for_completion(&short_job).exec_site.unwrap(), "site2");
    assert_eq!(executor.wait_for_pending_reason(&local_job, "maintenance").state, JobState::Queued);
    assert_eq!(origin.wait_for_pending_reason(&remote_job, "maintenance").state, JobState::Queued);

    executor.build_hansa_command(&["node", "maintenance", "site2-n1", "--clear"]).expect_success();
    assert_eq!(executor.wait_for_completion(&local_job).exit_status, Some(0));
    assert_eq!(origin.wait_for_completion(&remote_job).exec_site.unwrap(), "site2");
}

#[test]
fn node_returns_to_service_when_maintenance_window_ends() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.build_hansa_command(&[
        "node",
        "maintenance",
        "site1-n1",
        "--from",
        "now",
        "--until",
        "+1h",
    ])
    .expect_success();
    assert_eq!(site.get_node("site1-n1").state, NodeState::Maintenance);
    let id = site.submit_job(&[], "true");
    site.build_hansa_command(&[
        "node",
        "maintenance",
        "site1-n1",
        "--from",
        "now",
        "--until",
        "+1s",
    ])
    .expect_success();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
}

#[test]
fn maintenance_queue_node_is_excluded_from_other_queues() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("resident"));
    site.build_hansa_command(&["node", "maintenance-queue", "site1-n1"]).expect_success();
    assert_eq!(
        site.wait_until_running(&site.submit_job(&[], &barrier.to_string())).nodes,
        ["site1-n2"]
    );
    let pending_job = site.submit_job(&[], "true");
    let maintenance_job = site.submit_job(&["-q", "maintenance"], "true");
    assert_eq!(site.wait_for_completion(&maintenance_job).nodes, ["site1-n1"]);
    assert_eq!(site.get_job(&pending_job).state, JobState::Queued);

    site.build_hansa_command(&["node", "maintenance-queue", "site1-n1", "--clear"])
        .expect_success();
    assert_eq!(site.wait_for_completion(&pending_job).nodes, ["site1-n1"]);
}

#[test]
fn admin_job_runs_on_exclusively_allocated_node_and_never_on_peer() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (site, exclusive_barrier, admin_barrier) =
        (grid.get_site(1), grid.create_barrier("resident"), grid.create_barrier("admin"));
    let exclusive_options = ["-q", "local", "-l", "select=1:ncpus=4,place=excl"];
    site.wait_until_running(&site.submit_job(&exclusive_options, &exclusive_barrier.to_string()));
    let first_admin_job =
        site.wait_until_running(&site.submit_job(&["-q", "admin"], &admin_barrier.to_string()));
    assert_eq!(first_admin_job.start_kind, Some(StartKind::AdminSlot));
    assert_eq!(site.get_node("site1-n1").used_cpus, 4);

    let second_admin_job = site.submit_job(&["-q", "admin"], "true");
    site.wait_for_completion(&site.submit_job(&[], "true"));
    assert_eq!(
        site.get_job(&second_admin_job).state,
        JobState::Queued,
        "the node has only one admin slot"
    );
    admin_barrier.release_jobs();
    assert_eq!(site.wait_for_completion(&second_admin_job).nodes, ["site1-n1"]);
}
