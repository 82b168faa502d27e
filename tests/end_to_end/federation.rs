//! Jobs across sites: placement, status at the origin, and conditions that keep a job local.

use std::collections::BTreeSet;

use hansa_tests::json::{Job, JobState, PeerConnectionState};
use hansa_tests::{Grid, JobBarrier, Site, TestCommand, build_hansa_command, is_alive, wait_until};

/// Starts two sites with one CPU each. A job occupies site1 until the returned barrier is released.
fn start_grid_with_busy_origin(has_shared_files: bool) -> (Grid, JobBarrier) {
    let builder = Grid::builder().with_sites(2).with_cpus(1);
    let grid = if has_shared_files { builder } else { builder.without_shared_files() }.start_grid();
    let local_barrier = grid.create_barrier("resident");
    grid.get_site(1).submit_job(&["-q", "local"], &local_barrier.to_string());
    local_barrier.wait_for_arrivals(1);
    (grid, local_barrier)
}

fn set_grid_queue_kind(site: &Site, kind: &str) {
    site.merge_policy(&format!("queues.grid.kind = '{kind}'"));
}

#[test]
fn jobs_of_full_site_run_at_both_peers_and_report_to_origin() {
    let grid = Grid::builder().with_sites(3).with_cpus(1).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("all"));
    origin.wait_until_running(&origin.submit_job(&["-q", "local"], &barrier.to_string()));
    let script = format!("{barrier}; echo $PBS_JOBID; cat $PBS_NODEFILE; echo warning >&2; exit 7");
    let ids = [origin.submit_job(&[], &script), origin.submit_job(&[], &script)];
    let sites: BTreeSet<_> =
        ids.iter().flat_map(|id| origin.wait_until_running(id).exec_site).collect();
    assert_eq!(sites, ["site2".to_owned(), "site3".to_owned()].into());
    origin.wait_for_peer("site2", |peer| peer.borrowed == 1);
    grid.get_site(3).wait_for_peer("site1", |peer| peer.lent == 1);

    barrier.release_jobs();
    for id in &ids {
        let job = origin.wait_for_completion(id);
        assert_eq!((job.exit_status, job.run_count), (Some(7), 1));
        assert_eq!(origin.read_job_stdout(id), format!("{id}\n{}-n1\n", job.exec_site.unwrap()));
        assert_eq!(origin.read_job_stderr(id), "warning\n");
    }
    assert_eq!(barrier.read_arrived_job_ids().len(), 3);
}

#[test]
fn qstat_qsig_and_qdel_at_origin_apply_to_remote_job() {
    let (grid, _local_barrier) = start_grid_with_busy_origin(true);
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("remote"));
    let id = origin.submit_job(&[], &format!("trap 'echo poked' USR1; {barrier}"));
    barrier.wait_for_arrivals(1);
    origin.wait_until_running(&id);
    let job_number = id.strip_suffix(".site1").unwrap();
    let full_status = origin.build_command("qstat", &["-f", job_number]).expect_success();
    for line in ["job_state = R", "exec_site = site2", "exec_host = site2-n1/0"] {
        assert!(full_status.contains(line), "{line} is not in {full_status}");
    }
    assert_eq!(
        grid.get_site(2).get_qstat_attributes(&id)["job_state"],
        "R",
        "every site must resolve the same job id"
    );

    origin.build_command("qsig", &["-s", "USR1", job_number]).expect_success();
    wait_until("the signal arrives", || {
        origin.build_hansa_command(&["logs", &id]).expect_success() == "poked\n"
    });
    origin.build_command("qdel", &[job_number]).expect_success();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(271));
    assert!(!is_alive(barrier.read_shell_pids()[0]));
    grid.get_site(2).wait_for_node("site2-n1", |node| node.used_cpus == 0);
}

#[test]
fn array_runs_across_sites_and_each_task_runs_once() {
    let grid = Grid::builder().with_sites(3).with_cpus(2).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("tasks"));
    let id = origin.submit_job(&["-J", "1-20"], &format!("{barrier}; echo task $PBS_ARRAY_INDEX"));
    barrier.wait_for_arrivals(6);
    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(0));

    let tasks = origin.list_tasks(&id);
    for (index, task) in (1..).zip(&tasks) {
        assert_eq!(origin.read_file(&task.stdout), format!("task {index}\n"));
    }
    assert_eq!(tasks.iter().map(|task| &task.exec_site).collect::<BTreeSet<_>>().len(), 3);
    let started_job_ids = barrier.read_arrived_job_ids();
    assert_eq!(
        (tasks.len(), started_job_ids.len(), BTreeSet::from_iter(&started_job_ids).len()),
        (20, 20, 20)
    );
}

#[test]
fn job_that_fits_only_peer_runs_at_peer() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let origin = grid.get_site(1);
    grid.get_site(2).add_node("large", &["--cpus", "16"]);
    origin.wait_for_peer("site2", |peer| peer.ncpus == 17);
    let job = origin.wait_for_completion(&origin.submit_job(&["-l", "ncpus=16"], "true"));
    assert_eq!((job.nodes, job.exit_status), (vec!["large".to_owned()], Some(0)));
    assert!(
        origin
            .build_qsub_command(&["-l", "ncpus=17"], "true")
            .expect_failure()
            .contains("never run")
    );
    assert!(
        origin
            .build_qsub_command(&["-q", "local", "-l", "ncpus=16"], "true")
            .expect_failure()
            .contains("never run")
    );
}

#[test]
fn site_drains_leaves_and_rejoins_global_queue() {
    let (grid, _local_barrier) = start_grid_with_busy_origin(true);
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("guest"));
    let remote_job = origin.submit_job(&[], &barrier.to_string());
    barrier.wait_for_arrivals(1);

    set_grid_queue_kind(executor, "draining");
    assert!(executor.build_qsub_command(&[], "true").expect_failure().contains("grid"));
    let next_job = origin.submit_job(&[], "true");
    barrier.release_jobs();
    assert_eq!(
        origin.wait_for_completion(&remote_job).exit_status,
        Some(0),
        "a running remote job must be allowed to finish"
    );

    set_grid_queue_kind(executor, "local");
    origin.wait_for_queue("grid", |queue| queue.members.is_empty());
    executor.wait_for_completion(&executor.submit_job(&[], "true"));
    assert_eq!(origin.get_job(&next_job).state, JobState::Queued);

    set_grid_queue_kind(executor, "global");
    assert_eq!(origin.wait_for_completion(&next_job).exec_site.unwrap(), "site2");
}

#[test]
fn job_of_unmapped_user_stays_queued_until_mapping_exists() {
    let (grid, _local_barrier) = start_grid_with_busy_origin(true);
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    let policy = executor.build_hansa_command(&["config", "show"]).expect_success();
    executor.edit_policy(|policy| _ = policy["users"].as_table_mut().unwrap().remove("map"));
    let id = origin.submit_job(&[], "true");
    assert_eq!(origin.wait_for_pending_reason(&id, "map").state, JobState::Queued);

    executor.build_apply_policy_command(&policy).expect_success();
    assert_eq!(origin.wait_for_completion(&id).exec_site.unwrap(), "site2");
}

#[test]
fn only_portable_job_runs_remotely_without_shared_files() {
    let (grid, local_barrier) = start_grid_with_busy_origin(false);
    let origin = grid.get_site(1);
    let local_only_job = origin.submit_job(&[], "echo stayed");
    let portable_job = origin.submit_job(&["-W", "sandbox=PRIVATE"], "echo travelled");
    assert_eq!(origin.wait_for_completion(&portable_job).exec_site.unwrap(), "site2");
    assert_eq!(origin.read_job_stdout(&portable_job), "travelled\n");
    assert_eq!(
        origin.wait_for_pending_reason(&local_only_job, "sandbox=PRIVATE").state,
        JobState::Queued
    );

    local_barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&local_only_job).exec_site.unwrap(), "site1");
}

#[test]
fn removed_peer_receives_no_jobs_until_paired_again() {
    let (grid, _local_barrier) = start_grid_with_busy_origin(true);
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("guest"));
    let remote_job = origin.submit_job(&[], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    assert!(
        origin.build_hansa_command(&["peer", "remove", "site2"]).expect_failure().contains("force")
    );
    barrier.release_jobs();
    origin.wait_for_completion(&remote_job);
    executor.wait_for_peer("site1", |peer| peer.lent == 0);
    origin.build_hansa_command(&["peer", "remove", "site2"]).expect_success();
    executor.build_hansa_command(&["peer", "remove", "site1", "--force"]).expect_success();
    let id = origin.submit_job(&[], "true");
    executor.wait_for_completion(&executor.submit_job(&[], "true"));
    assert_eq!(origin.get_job(&id).state, JobState::Queued);

    let invitation = origin.build_hansa_command(&["peer", "invite"]).expect_success();
    assert!(
        executor
            .build_hansa_command(&["peer", "join"])
            .stdin(&invitation[..40])
            .expect_failure()
            .contains("token")
    );
    assert_eq!(
        executor.build_hansa_command(&["peer", "join"]).stdin(&invitation).expect_success(),
        "Paired with site1\n"
    );
    assert_eq!(origin.wait_for_completion(&id).exec_site.unwrap(), "site2");
}

#[test]
fn endorsed_site_is_trusted_until_removed() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let (site, endorser) = (grid.get_site(1), grid.get_site(2));
    let policy =
        site.build_hansa_command(&["config", "show"]).expect_success().replace("@site2", "@new");
    site.build_apply_policy_command(&policy).expect_success();
    let (dir, policy) = (grid.get_directory().join("new"), site.get_policy_path());
    let init_command =
        build_hansa_command(&["init", "new", "--listen", "127.0.0.1:0", "--dir"]).arg(&dir);
    init_command.arg("--policy").arg(policy).expect_success();
    let _server = build_hansa_command(&["server", "--dir"]).arg(&dir).spawn();
    let with_new_site_socket =
        |command: TestCommand| command.env("HANSA_SOCKET", dir.join("server.sock"));
    wait_until("the new site responds", || {
        with_new_site_socket(build_hansa_command(&["sites"])).capture_output().code == Some(0)
    });

    let invitation = endorser.build_hansa_command(&["peer", "invite"]).expect_success();
    with_new_site_socket(build_hansa_command(&["peer", "join", "--trust-vouched"]))
        .stdin(invitation)
        .expect_success();
    site.wait_for_peer("new", |peer| peer.link == PeerConnectionState::HeardOf);
    site.build_hansa_command(&["peer", "trust", "site2"]).expect_success();
    site.wait_for_peer("new", |peer| {
        peer.link == PeerConnectionState::Up && peer.vouched_by.as_deref() == Some("site2")
    });
    wait_until("the new site lists site1", || {
        with_new_site_socket(build_hansa_command(&["queues"])).expect_success().contains("site1")
    });
    let id = with_new_site_socket(site.build_qsub_command(&[], "true")).expect_success();
    let finished_jobs: Vec<Job> =
        with_new_site_socket(build_hansa_command(&["wait", "--json", id.trim()]))
            .parse_json_output();
    assert_eq!(finished_jobs[0].nodes, ["site1-n1"]);

    site.build_hansa_command(&["peer", "remove", "new", "--force"]).expect_success();
    site.build_hansa_command(&["peer", "trust", "site2"]).expect_success();
    site.wait_for_peer("new", |peer| peer.link == PeerConnectionState::HeardOf);
}
