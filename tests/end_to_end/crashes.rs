//! SIGKILL of daemons during a job: the job runs once and keeps its exit code and output, and other
//! sites stay available.

use hansa_tests::{Daemon, Grid, is_alive, wait_until};

/// Runs a job of site1 at site2 and lets the job exit while the daemons from `select_daemons` are
/// killed. Asserts that site3 runs a local job during the outage.
fn assert_job_survives_kill(has_shared_files: bool, select_daemons: fn(&Grid) -> Vec<Daemon>) {
    let builder = Grid::builder().with_sites(3).with_cpus(1);
    let grid = if has_shared_files { builder } else { builder.without_shared_files() }.start_grid();
    let (origin, unaffected_site, barrier) =
        (grid.get_site(1), grid.get_site(3), grid.create_barrier("job"));
    let options = ["-W", "sandbox=PRIVATE", "-l", "select=1:host=site2-n1"];
    let options = if has_shared_files { &options[2..] } else { &options };
    let id = origin.submit_job(options, &format!("echo before; {barrier}; echo after; exit 42"));
    barrier.wait_for_arrivals(1);
    origin.wait_until_running(&id);

    for daemon in &select_daemons(&grid) {
        daemon.kill_process();
    }
    let local_job = unaffected_site.submit_job(&["-l", "select=1:host=site3-n1"], "true");
    assert_eq!(unaffected_site.wait_for_completion(&local_job).exit_status, Some(0));
    let shell_pid = barrier.read_shell_pids()[0];
    assert!(is_alive(shell_pid), "the job must keep running after the daemons are killed");
    barrier.release_jobs();
    wait_until("the job has ended", || !is_alive(shell_pid));
    grid.start_processes();

    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count), (Some(42), 1), "{job:#?}");
    assert_eq!(origin.read_job_stdout(&id), "before\nafter\n");
    assert_eq!(barrier.read_arrived_job_ids(), [id]);
    grid.get_site(2).wait_for_node("site2-n1", |node| node.jobs.is_empty());
}

fn select_origin_server(grid: &Grid) -> Vec<Daemon> {
    vec![grid.get_site(1).get_server(1)]
}

fn select_executor_server(grid: &Grid) -> Vec<Daemon> {
    vec![grid.get_site(2).get_server(1)]
}

fn select_executor_agent(grid: &Grid) -> Vec<Daemon> {
    vec![grid.get_site(2).get_agent(1)]
}

fn select_daemons_of_both_sites(grid: &Grid) -> Vec<Daemon> {
    grid.sites()[..2].iter().flat_map(|site| [site.get_server(1), site.get_agent(1)]).collect()
}

#[test]
fn job_survives_origin_kill_with_shared_files() {
    assert_job_survives_kill(true, select_origin_server);
}

#[test]
fn job_survives_origin_kill_without_shared_files() {
    assert_job_survives_kill(false, select_origin_server);
}

#[test]
fn job_survives_executor_kill_with_shared_files() {
    assert_job_survives_kill(true, select_executor_server);
}

#[test]
fn job_survives_executor_kill_without_shared_files() {
    assert_job_survives_kill(false, select_executor_server);
}

#[test]
fn job_survives_agent_kill_with_shared_files() {
    assert_job_survives_kill(true, select_executor_agent);
}

#[test]
fn job_survives_agent_kill_without_shared_files() {
    assert_job_survives_kill(false, select_executor_agent);
}

#[test]
fn job_survives_kill_of_all_daemons_at_both_sites() {
    assert_job_survives_kill(false, select_daemons_of_both_sites);
}

#[test]
fn running_job_can_be_deleted_after_daemon_restart() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("job"));
    let id = origin.submit_job(&["-l", "select=1:host=site2-n1"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    for daemon in &select_daemons_of_both_sites(&grid) {
        daemon.kill_process();
    }
    origin.get_server(1).start_process();
    origin.build_command("qdel", &[&id]).expect_success();
    origin.get_server(1).kill_process();
    grid.start_processes();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(271));
    assert_eq!(barrier.read_arrived_job_ids(), [id]);
}

#[test]
fn acknowledged_jobs_persist_after_server_kill() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let ids: Vec<_> = (0..20).map(|_| site.submit_job(&["-h"], "true")).collect();
    site.get_server(1).kill_process();
    grid.start_processes();
    assert_eq!(
        site.build_command("qselect", &[]).expect_success().lines().collect::<Vec<_>>(),
        ids
    );
    assert!(!ids.contains(&site.submit_job(&[], "true")));
}
