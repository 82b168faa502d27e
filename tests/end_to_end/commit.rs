//! An attempt is either committed or retried, never both, and its result does not depend on the
//! executor.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use hansa_tests::json::{Job, JobState, NodeState, PeerConnectionState, Replica};
use hansa_tests::{
    Daemon, Grid, JobBarrier, Site, build_hansa_command, get_parent_pid, is_alive, wait_until,
};

use crate::files::{format_staging_option, start_grid_without_shared_files};

/// Submits a job that stages the file `state` in, appends one line and stages it out.
fn submit_append_job(site: &Site, options: &[&str], barrier: &JobBarrier) -> String {
    site.write_file("state", "start\n");
    let staging_options = ["stagein", "stageout"]
        .map(|direction| format_staging_option(site, direction, &[("state", "state")]));
    let options = [options, &["-W", &staging_options[0], "-W", &staging_options[1]]].concat();
    site.submit_job(&options, &format!("{barrier}; echo step >> state"))
}

/// Runs `commands` on an append job while the executor's server is down, and lets the script exit
/// before the executor receives them. Returns the job id.
fn run_append_job_during_outage(grid: &Grid, commands: &[&str]) -> String {
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("step"));
    let id = submit_append_job(origin, &[], &barrier);
    barrier.wait_for_arrivals(1);
    executor.get_server(1).kill_process();
    for command in commands {
        origin.build_command(command, &[&id]).expect_success();
    }
    barrier.release_jobs();
    wait_until("the script ends", || !is_alive(barrier.read_shell_pids()[0]));
    executor.get_server(1).start_process();
    id
}

/// Simulates a power failure: kills `agent` and the supervisor of the process `shell_pid`.
fn simulate_power_failure(site: &Site, agent: &Daemon, shell_pid: u32) {
    agent.kill_process();
    site.build_shell_command(&format!("kill -KILL {}", get_parent_pid(shell_pid))).expect_success();
    wait_until("the script has exited", || !is_alive(shell_pid));
}

fn has_event(job: &Job, text: &str) -> bool {
    job.events.iter().any(|event| event.text.contains(text))
}

#[test]
fn lost_attempt_does_not_overwrite_result_of_resubmitted_job() {
    let grid = start_grid_without_shared_files();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("first"));
    let stage_out =
        format_staging_option(origin, "stageout", &[("result", "result"), ("other", "other")]);
    let options = ["-r", "n", "-j", "oe", "-o", "log", "-W", &stage_out];
    let lost_job = origin.submit_job(&options, &format!("echo half | tee result other; {barrier}"));
    barrier.wait_for_arrivals(1);
    let worker_agent = executor.get_daemon("worker".into());
    simulate_power_failure(executor, &worker_agent, barrier.read_shell_pids()[0]);
    executor.wait_for_node("worker", |node| node.state == NodeState::Unreachable);
    executor.build_hansa_command(&["node", "lost", "worker"]).expect_success();
    assert_eq!(origin.wait_for_completion(&lost_job).exit_status, Some(-4));

    executor.add_node("spare", &["--cpus", "1"]);
    let stage_out = format_staging_option(origin, "stageout", &[("result", "result")]);
    origin.wait_for_completion(
        &origin.submit_job(&["-j", "oe", "-o", "log", "-W", &stage_out], "echo full | tee result"),
    );
    worker_agent.start_process();
    let undelivered =
        origin.wait_for_job(&lost_job, |job| job.undelivered.is_some()).undelivered.unwrap();
    assert!(
        undelivered.contains("has changed since the job started")
            && undelivered.contains("worker:")
    );
    assert_eq!(
        ["result", "log", "other"].map(|name| origin.read_file(name)),
        ["full\n", "full\n", "half\n"]
    );

    origin.build_shell_command("mv result result.full && mv log log.full").expect_success();
    origin.build_hansa_command(&["redeliver", &lost_job]).expect_success();
    assert_eq!(origin.read_file("result"), "half\n");
}

#[test]
fn deleted_attempt_does_not_overwrite_file_modified_after_start() {
    let grid = start_grid_without_shared_files();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let stage_out = format_staging_option(origin, "stageout", &[("old", "old"), ("new", "new")]);
    origin.write_file("old", "from before\n");
    let id = origin.submit_job(&["-W", &stage_out], &format!("echo half | tee old new; {barrier}"));
    barrier.wait_for_arrivals(1);
    // The second job modifies the file a short time after the first job has started.
    origin.wait_for_completion(&origin.submit_job(
        &["-W", &format_staging_option(origin, "stageout", &[("new", "new")])],
        "sleep 0.1; echo full > new",
    ));
    origin.build_command("qdel", &[&id]).expect_success();
    assert!(
        origin
            .wait_for_completion(&id)
            .undelivered
            .unwrap()
            .contains("new: the destination has changed")
    );
    assert_eq!(
        [origin.read_file("old"), origin.read_file("new"), origin.read_job_stdout(&id)],
        ["half\n", "full\n", "half\n"]
    );
}

#[test]
fn exited_job_is_not_rerun_after_lease_expires() {
    let grid = start_grid_without_shared_files();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    let (barrier, control_barrier) = (grid.create_barrier("step"), grid.create_barrier("control"));
    let id = submit_append_job(origin, &["-W", "rerun_after=3"], &barrier);
    let control_job = origin.submit_job(
        &["-W", "rerun_after=5", "-W", "sandbox=PRIVATE"],
        &control_barrier.to_string(),
    );
    barrier.wait_for_arrivals(1);
    control_barrier.wait_for_arrivals(1);
    let login_agent = origin.get_daemon("login".into());
    login_agent.kill_process();
    barrier.release_jobs();
    origin.wait_for_state(&id, JobState::Exiting);
    executor.get_server(1).kill_process();
    // The control job has the longer lease, so both leases have expired once it is requeued.
    origin.wait_for_state(&control_job, JobState::Queued);
    login_agent.start_process();
    executor.get_server(1).start_process();
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count, job.undelivered), (Some(0), 1, None));
    assert_eq!(origin.read_file("state"), "start\nstep\n");
}

#[test]
fn attempt_exiting_after_qrerun_skips_stage_out() {
    let grid = start_grid_without_shared_files();
    let (origin, id) = (grid.get_site(1), run_append_job_during_outage(&grid, &["qrerun"]));
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count), (Some(0), 2));
    assert_eq!(origin.read_file("state"), "start\nstep\n");
    assert!(has_event(&job, "files are kept"), "{job:#?}");
}

#[test]
fn local_tasks_with_staging_get_separate_directories() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("together"));
    for index in 1..=4 {
        site.write_file(&format!("in{index}"), &format!("{index}\n"));
    }
    let options = [
        "-J",
        "1-4",
        "-W",
        "stagein=in@localhost:in^array_index^",
        "-W",
        "stageout=out@localhost:out^array_index^",
    ];
    let id = site.submit_job(&options, &format!("{barrier}; cp in out"));
    barrier.wait_for_arrivals(4);
    barrier.release_jobs();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
    assert_eq!(
        [1, 2, 3, 4].map(|index| site.read_file(&format!("out{index}"))),
        ["1\n", "2\n", "3\n", "4\n"]
    );
}

#[test]
fn staging_host_outside_origin_site_is_rejected() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.write_file("in", "data");
    let error_message =
        site.build_qsub_command(&["-W", "stagein=x@otherhost:in"], "true").expect_failure();
    assert!(
        error_message.contains("not otherhost") && error_message.contains("write localhost"),
        "{error_message}"
    );
    let host = site.build_shell_command("uname -n").expect_success();
    for host in ["localhost", "site1", "site1-n1", host.trim()] {
        site.submit_job(&["-h", "-W", &format!("stagein=x@{host}:in")], "true");
    }
    assert!(
        site.build_command("qalter", &["-W", "stageout=x@otherhost:out", "1"])
            .expect_failure()
            .contains("otherhost")
    );
}

#[test]
fn path_conflict_created_before_redelivery_overwrites_nothing() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    fs::create_dir(origin.get_work_directory().join("first")).unwrap();
    let stage_out =
        format_staging_option(origin, "stageout", &[("x/r", "first/r"), ("y/r", "second/r")]);
    let id =
        origin.submit_job(&["-W", &stage_out], "mkdir x y; echo x > x/r; echo y > y/r; sleep 0.1");
    assert!(origin.wait_for_completion(&id).undelivered.is_some());
    origin.build_shell_command("ln -s first second").expect_success();
    assert!(
        origin
            .build_hansa_command(&["redeliver", &id])
            .expect_failure()
            .contains("has changed since the job started")
    );
    assert_eq!(origin.read_file("first/r"), "x\n");
}

#[test]
fn result_with_partial_file_prefix_is_staged_out() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    let stage_out = format_staging_option(origin, "stageout", &[("out", "out")]);
    origin.wait_for_completion(
        &origin.submit_job(&["-W", &stage_out], "mkdir out; echo x > out/.hansa-partial-x"),
    );
    assert_eq!(origin.read_file("out/.hansa-partial-x"), "x\n");
}

#[test]
fn job_killed_by_node_shutdown_reruns_and_keeps_dependent_job() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let id = site.submit_job(&[], &barrier.to_string());
    let dependent_job = site.submit_job(&["-W", &format!("depend=afterok:{id}")], "true");
    barrier.wait_for_arrivals(1);
    // Use systemd's shutdown order: stop the service, then signal the remaining processes.
    let shell_pid = barrier.read_shell_pids()[0];
    site.get_agent(1).terminate_process();
    site.build_shell_command(&format!("kill -TERM {} {shell_pid}", get_parent_pid(shell_pid)))
        .expect_success();
    wait_until("the script has exited", || !is_alive(shell_pid));
    barrier.release_jobs();
    site.get_agent(1).start_process();
    assert_eq!(site.wait_for_completion(&dependent_job).exit_status, Some(0));
    assert!(has_event(&site.get_job(&id), "the node shut down"));
}

#[test]
fn job_reruns_when_script_detects_node_failure_first() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("rank"));
    let shell_pid_file = site.write_file("shell", "");
    let rank_script = site.write_file("rank", &format!("#!/bin/sh\n{barrier}\n"));
    let id = site.submit_job(
        &["-l", "select=2:ncpus=1"],
        &format!("pbs_tmrsh $(tail -1 $PBS_NODEFILE) {rank_script} || {{ echo $$ > {shell_pid_file}; exit 255; }}"),
    );
    barrier.wait_for_arrivals(1);
    let agent = site.get_daemon(site.wait_until_running(&id).nodes[1].clone());
    let is_supervisor =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "hansa-supervise\n";
    let mut ancestors =
        std::iter::successors(Some(barrier.read_shell_pids()[0]), |&pid| Some(get_parent_pid(pid)));
    let supervisor_pid = ancestors.find(is_supervisor).unwrap();
    agent.kill_process();
    site.build_shell_command(&format!("kill -KILL {supervisor_pid}")).expect_success();
    wait_until("the script has failed", || {
        site.read_file("shell").trim().parse().is_ok_and(|pid| !is_alive(pid))
    });
    barrier.release_jobs();
    agent.start_process();
    let job = site.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count), (Some(0), 2), "{job:#?}");
}

#[test]
fn restored_origin_does_not_rerun_jobs_finished_by_peer() {
    let grid = start_grid_without_shared_files();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("running"));
    let running_job = origin.submit_job(&["-W", "sandbox=PRIVATE"], &format!("{barrier}; exit 3"));
    let dependency = format!("depend=afterany:{running_job}");
    let pending_job = origin.submit_job(
        &["-J", "1-5", "-W", "sandbox=PRIVATE", "-W", &dependency],
        &barrier.to_string(),
    );
    origin.wait_until_running(&running_job);
    let backup = origin.get_work_directory().join("backup");
    origin.build_hansa_command(&["backup"]).arg(&backup).expect_success();
    barrier.release_jobs();
    origin.wait_for_completion(&pending_job);
    executor.wait_for_peer("site1", |peer| peer.lent == 0 && peer.link == PeerConnectionState::Up);

    let server = origin.get_server(1);
    let address = origin.wait_for_item(&["replica", "list"], |_: &Replica| true).address;
    server.kill_process();
    fs::remove_dir_all(server.get_state_directory()).unwrap();
    build_hansa_command(&["restore", "--listen", &address, "--dir"])
        .arg(server.get_state_directory())
        .arg(&backup)
        .expect_success();
    server.start_process();
    assert_eq!(
        [&running_job, &pending_job].map(|id| origin.wait_for_completion(id).exit_status),
        [Some(3), Some(0)]
    );
    assert_eq!(barrier.read_arrived_job_ids().len(), 6);
}

#[test]
fn qdel_cancels_hung_stage_out_and_retains_files() {
    let grid = start_grid_without_shared_files();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    executor.merge_policy("execution.kill_grace = '1s'");
    origin.build_shell_command("mkfifo pipe").expect_success();
    let mut options = File::options();
    let _idle_reader = options
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(origin.get_work_directory().join("pipe"))
        .unwrap();
    let id = origin.submit_job(
        &["-W", &format_staging_option(origin, "stageout", &[("big", "pipe")])],
        "head -c 20m /dev/zero > big",
    );
    origin.wait_for_state(&id, JobState::Exiting);
    origin.build_command("qdel", &[&id]).expect_success();
    let undelivered = origin.wait_for_completion(&id).undelivered.unwrap();
    assert!(
        undelivered.contains("deleted during the copy") && undelivered.contains("/sandbox/"),
        "{undelivered}"
    );
}

#[test]
fn stage_in_outside_sandbox_keeps_existing_file_and_rejects_arrays() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let existing_path = site.write_file("existing", "old\n");
    site.write_file("source", "new\n");
    site.wait_for_completion(
        &site.submit_job(&["-W", &format!("stagein={existing_path}@localhost:source")], "true"),
    );
    assert_eq!(site.read_file("existing"), "new\n");

    for path in [existing_path.as_str(), "../in"] {
        let stage_in = format!("stagein={path}@localhost:in^array_index^");
        let error_message =
            site.build_qsub_command(&["-J", "1-2", "-W", &stage_in], "true").expect_failure();
        assert!(error_message.contains("all tasks would stage"), "{error_message}");
    }
}

#[test]
fn job_deleted_after_qrerun_reports_undelivered_results() {
    let grid = start_grid_without_shared_files();
    let (origin, id) = (grid.get_site(1), run_append_job_during_outage(&grid, &["qrerun", "qdel"]));
    assert!(origin.wait_for_completion(&id).undelivered.unwrap().contains("not staged out"));
    assert_eq!(origin.read_file("state"), "start\n");
}

#[test]
fn array_error_names_task_with_undelivered_files() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let options =
        ["-J", "1-2", "-W", "block=true", "-W", "stageout=x@localhost:none/^array_index^"];
    let message = site.build_qsub_command(&options, "touch x").expect_failure();
    assert!(message.contains("were not delivered, see 1["), "{message}");
}

#[test]
fn successful_job_stages_out_while_secondary_node_is_unreachable() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let select = "select=1:host=site1-n1+1:host=site1-n2";
    let options = ["-l", select, "-W", "stageout=result@localhost:result"];
    let id = site.submit_job(&options, &format!("{barrier}; echo done > result"));
    barrier.wait_for_arrivals(1);
    let secondary_agent = site.get_daemon("site1-n2".into());
    secondary_agent.kill_process();
    barrier.release_jobs();
    wait_until("the result is delivered", || site.get_work_directory().join("result").exists());
    secondary_agent.start_process();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
}
