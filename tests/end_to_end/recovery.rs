//! Conditions for rerunning a job (an unreachable node or site is not sufficient), and handling of
//! launch failures.

use hansa_tests::json::{JobState, NodeState, PeerConnectionState};
use hansa_tests::{Grid, Site, get_parent_pid, is_alive, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Prevents new jobs on `node` until it is resumed.
fn drain_node(site: &Site, node: &str) {
    site.build_hansa_command(&["node", "drain", node]).expect_success();
}

fn resume_node(site: &Site, node: &str) {
    site.build_hansa_command(&["node", "resume", node]).expect_success();
}

#[test]
fn jobs_on_unreachable_node_keep_running_until_declared_lost() {
    let grid = Grid::builder().with_nodes(3).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("jobs"));
    drain_node(site, "site1-n2");
    drain_node(site, "site1-n3");
    let rerunnable_job = site.submit_job(&[], &barrier.to_string());
    let non_rerunnable_job = site.submit_job(&["-r", "n"], &barrier.to_string());
    barrier.wait_for_arrivals(2);
    let first_attempt_pids = barrier.read_shell_pids();
    resume_node(site, "site1-n2");

    // The two `node lost` commands run while the site is still detecting which connections are
    // down.
    site.get_agent(1).kill_process();
    site.get_agent(3).kill_process();
    let [live_node_command, dead_node_command] = ["site1-n2", "site1-n3"]
        .map(|node_name| site.build_hansa_command(&["node", "lost", node_name]).spawn());
    let node = site.wait_for_node("site1-n1", |node| node.state == NodeState::Unreachable);
    assert!(node.last_heard.is_some());
    assert!(site.build_hansa_command(&["nodes"]).expect_success().contains("last heard"));
    let job = site.wait_for_job(&rerunnable_job, |job| job.unreachable_since.is_some());
    assert_eq!((job.state, job.run_count), (JobState::Running, 1));

    let output = site.build_hansa_command(&["node", "lost", "site1-n1"]).expect_success();
    assert!(output.contains(&rerunnable_job) && output.contains(&non_rerunnable_job), "{output}");
    assert_eq!(barrier.wait_for_arrivals(3)[2], rerunnable_job);
    assert_eq!(site.wait_until_running(&rerunnable_job).nodes, ["site1-n2"]);
    assert_eq!(site.wait_for_completion(&non_rerunnable_job).exit_status, Some(-4));

    dead_node_command.wait_for_output().expect_success();
    assert!(live_node_command.wait_for_output().stderr.contains("is not lost"));

    // The node was wrongly declared lost, so its reconnection must kill the duplicate attempts.
    grid.start_processes();
    wait_until("the old attempts are killed", || {
        !first_attempt_pids.iter().any(|&pid| is_alive(pid))
    });
    barrier.release_jobs();
    let job = site.wait_for_completion(&rerunnable_job);
    assert_eq!(
        (job.exit_status, job.run_count, barrier.read_arrived_job_ids().len()),
        (Some(0), 2, 3)
    );
}

#[test]
fn jobs_at_unreachable_site_keep_running_until_declared_lost() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    let (barrier, non_rerunnable_barrier) =
        (grid.create_barrier("again"), grid.create_barrier("once"));
    drain_node(origin, "site1-n1");
    let rerunnable_job = origin.submit_job(&[], &barrier.to_string());
    let non_rerunnable_job =
        origin.submit_job(&["-r", "n"], &format!("{non_rerunnable_barrier}; exit 5"));
    barrier.wait_for_arrivals(1);
    non_rerunnable_barrier.wait_for_arrivals(1);
    resume_node(origin, "site1-n1");

    executor.get_server(1).kill_process();
    origin.wait_for_peer("site2", |peer| {
        peer.link == PeerConnectionState::Unreachable && peer.last_heard.is_some()
    });
    let job = origin.wait_for_job(&rerunnable_job, |job| job.unreachable_since.is_some());
    assert_eq!((job.state, job.run_count), (JobState::Running, 1));
    non_rerunnable_barrier.release_jobs();

    origin.build_hansa_command(&["peer", "lost", "site2"]).expect_success();
    barrier.wait_for_arrivals(2);
    assert_eq!(origin.wait_until_running(&rerunnable_job).exec_site.unwrap(), "site1");
    assert_eq!(origin.wait_for_completion(&non_rerunnable_job).exit_status, Some(-4));

    wait_until("the job has ended", || !is_alive(non_rerunnable_barrier.read_shell_pids()[0]));
    grid.start_processes();
    origin.wait_for_job(&non_rerunnable_job, |job| job.exit_status == Some(5));
    wait_until("the old attempt is killed", || !is_alive(barrier.read_shell_pids()[0]));
    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&rerunnable_job).exit_status, Some(0));
    assert_eq!(non_rerunnable_barrier.read_arrived_job_ids(), [non_rerunnable_job]);
}

#[test]
fn job_on_unreachable_node_reruns_only_after_successful_fencing() {
    let grid = Grid::builder().with_nodes(2).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("job"));
    let script = "#!/bin/sh\ncd \"$(dirname \"$0\")\"; echo \"$1\" >> tries; test -e powered-off";
    let (fence_script, attempt_log) =
        (site.write_file("fence", script), site.write_file("tries", ""));
    site.merge_policy(&format!(
        "recovery = {{ fence_command = ['{fence_script}'], fence_after = 1 }}"
    ));
    drain_node(site, "site1-n2");
    let id = site.submit_job(&[], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    resume_node(site, "site1-n2");

    site.get_agent(1).terminate_process();
    wait_until("a fencing attempt has failed", || {
        site.read_file(&attempt_log).starts_with("site1-n1\nsite1-n1\n")
    });
    assert_eq!((site.get_job(&id).run_count, barrier.read_arrived_job_ids().len()), (1, 1));
    let is_failure_reported = || {
        site.build_hansa_command(&["status"])
            .expect_success()
            .contains("fencing command has failed")
    };
    assert!(is_failure_reported());
    site.write_file("powered-off", "");
    barrier.wait_for_arrivals(2);
    assert!(!is_failure_reported());
    assert_eq!(site.wait_until_running(&id).nodes, ["site1-n2"]);
}

#[test]
fn expired_lease_reruns_job_at_other_site_after_first_attempt_exits() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("job"));
    drain_node(origin, "site1-n1");
    // Each attempt exits with code 1 if the previous attempt is still running.
    let pid_file = origin.write_file("pid", "");
    let overlap_check = format!("grep -qs '^State:.[RSD]' /proc/$(cat {pid_file})/status");
    let script =
        format!("[ -s {pid_file} ] && {overlap_check} && exit 1; echo $$ > {pid_file}; {barrier}");
    let id = origin.submit_job(&["-W", "rerun_after=4"], &script);
    barrier.wait_for_arrivals(1);
    assert_eq!(origin.wait_until_running(&id).exec_site.unwrap(), "site2");

    grid.get_site(2).get_server(1).kill_process();
    resume_node(origin, "site1-n1");
    origin.wait_for_job(&id, |job| job.exec_site.as_deref() == Some("site1"));
    barrier.release_jobs();
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count), (Some(0), 2));
}

#[test]
fn qrerun_restarts_remote_job_only_if_rerunnable() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("jobs"));
    drain_node(origin, "site1-n1");
    let rerunnable_job = origin.submit_job(&[], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let non_rerunnable_job = origin.submit_job(&["-r", "n"], &barrier.to_string());
    barrier.wait_for_arrivals(2);

    assert!(
        origin
            .build_command("qrerun", &[&non_rerunnable_job])
            .expect_failure()
            .contains("not rerunnable")
    );
    origin.build_command("qrerun", &[&rerunnable_job]).expect_success();
    assert_eq!(barrier.wait_for_arrivals(3)[2], rerunnable_job);
    assert!(!is_alive(barrier.read_shell_pids()[0]));
    barrier.release_jobs();
    let finished_jobs =
        [&rerunnable_job, &non_rerunnable_job].map(|id| origin.wait_for_completion(id));
    assert_eq!(
        finished_jobs.map(|job| (job.exit_status, job.run_count)),
        [(Some(0), 2), (Some(0), 1)]
    );
}

#[test]
fn only_rerunnable_job_restarts_after_power_failure() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("jobs"));
    let rerunnable_job = site.submit_job(&[], &barrier.to_string());
    let non_rerunnable_job = site.submit_job(&["-r", "n"], &barrier.to_string());
    barrier.wait_for_arrivals(2);
    site.get_server(1).kill_process();
    site.get_agent(1).kill_process();
    let shell_pids = barrier.read_shell_pids();
    for pid in [get_parent_pid(shell_pids[0]), shell_pids[0], shell_pids[1]] {
        // The job may already have exited together with its supervisor.
        _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
        wait_until("the process has exited", || !is_alive(pid));
    }
    barrier.release_jobs();
    grid.start_processes();
    assert_eq!(site.wait_for_completion(&rerunnable_job).exit_status, Some(0));
    assert_eq!(site.wait_for_completion(&non_rerunnable_job).exit_status, Some(-4));
    assert_eq!(barrier.read_arrived_job_ids()[2..], [rerunnable_job]);
}

#[test]
fn launch_failure_holds_job_with_cause_until_released() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let id = site.submit_job(&["-o", "missing/out"], "echo ran");
    let job = site.wait_for_job(&id, |job| job.error.is_some());
    assert_eq!(job.state, JobState::Held);
    assert!(job.error.unwrap().contains("missing/out"));
    assert_eq!(
        site.get_node("site1-n1").state,
        NodeState::Free,
        "the failure must not be attributed to the node"
    );

    let (wait_command, logs_command) = (
        site.build_hansa_command(&["wait", &id]).spawn(),
        site.build_hansa_command(&["logs", "-f", &id]).spawn(),
    );
    let blocking_qsub =
        site.build_qsub_command(&["-W", "block=true", "-o", "missing/too"], "true").spawn();
    for command in [&wait_command, &logs_command, &blocking_qsub] {
        wait_until("the command prints the hold reason", || {
            command.read_stderr().contains("missing/")
        });
    }

    site.write_file("missing/here", "");
    site.build_command("qrls", &[&id, "2"]).expect_success();
    assert_eq!(site.read_job_stdout(&id), "ran\n");
    assert_eq!(logs_command.wait_for_output().expect_success(), "ran\n");
    _ = (
        wait_command.wait_for_output().expect_success(),
        blocking_qsub.wait_for_output().expect_success(),
    );
}
