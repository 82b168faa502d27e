//! Replicated sites: failover, membership changes, backup and restore.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hansa_tests::json::{Job, NodeState, PeerConnectionState, Replica};
use hansa_tests::{
    BackgroundCommand, Daemon, Grid, Site, build_hansa_command, is_alive, wait_until,
};

fn get_leader_id(site: &Site) -> u64 {
    site.wait_for_item(&["replica", "list"], |replica: &Replica| {
        replica.leader && replica.reachable
    })
    .id
}

/// Returns the leader's server process. In a demo grid, replica N is `server-N`.
fn get_leader(site: &Site) -> Daemon {
    site.get_server(get_leader_id(site) as usize)
}

fn get_followers(site: &Site) -> Vec<Daemon> {
    let leader_id = get_leader_id(site) as usize;
    (1..=3).filter(|id| *id != leader_id).map(|id| site.get_server(id)).collect()
}

fn wait_until_caught_up(site: &Site, id: u64) {
    let is_caught_up = |replica: &Replica| {
        replica.id == id && replica.voter && replica.reachable && replica.behind == 0
    };
    site.wait_for_item(&["replica", "list"], is_caught_up);
}

fn list_job_ids(site: &Site) -> BTreeSet<String> {
    let jobs: Vec<Job> = site.build_hansa_command(&["jobs", "--all", "--json"]).parse_json_output();
    jobs.into_iter().map(|job| job.id).collect()
}

fn spawn_server(dir: &Path, options: &[&str]) -> BackgroundCommand {
    build_hansa_command(&["server", "--dir"]).arg(dir).args(options).spawn()
}

/// Submits enough data to trigger several snapshots, so that the start of the log is compacted.
fn submit_large_jobs(site: &Site) -> Vec<String> {
    let padding = "x".repeat(2200 << 10);
    (0..6).map(|n| site.submit_job(&["-h"], &format!("echo {n}; exit\n# {padding}"))).collect()
}

#[test]
fn in_flight_submits_create_one_job_each_across_failover() {
    let grid = Grid::builder().with_replicas(3).start_grid();
    let site = grid.get_site(1);
    let mut acknowledged_ids = BTreeSet::new();
    for _ in 0..2 {
        let old_leader = get_leader(site);
        let submitters: Vec<_> = (0..4)
            .map(|_| {
                site.build_shell_command("for i in $(seq 15); do echo true | qsub -h || exit; done")
                    .spawn()
            })
            .collect();
        wait_until("the first submit is acknowledged", || {
            submitters.iter().any(|submitter| !submitter.read_stdout().is_empty())
        });
        old_leader.kill_process();
        for submitter in submitters {
            let ids = submitter.wait_for_output().expect_success();
            assert!(ids.lines().all(|id| acknowledged_ids.insert(id.to_owned())), "{ids}");
        }
        old_leader.start_process();
        for id in 1..=3 {
            wait_until_caught_up(site, id);
        }
    }
    assert_eq!(acknowledged_ids.len(), 120);
    assert_eq!(list_job_ids(site), acknowledged_ids);
}

#[test]
fn agents_peers_and_waiting_commands_reconnect_to_new_leader() {
    let grid = Grid::builder().with_sites(2).with_replicas(3).with_cpus(1).start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("both"));
    let ids = [0, 1].map(|n| origin.submit_job(&[], &format!("{barrier}; echo {n}")));
    barrier.wait_for_arrivals(2);
    let relayed_command = origin
        .build_hansa_command(&["wait"])
        .args(&ids)
        .env("HANSA_SOCKET", origin.get_agent(1).get_socket_path());
    let wait_command = relayed_command.spawn();

    get_leader(origin).kill_process();
    get_leader(executor).kill_process();
    barrier.release_jobs();
    wait_command.wait_for_output().expect_success();
    assert_eq!(ids.map(|id| origin.read_job_stdout(&id)), ["0\n", "1\n"]);
    assert_eq!(barrier.read_arrived_job_ids().len(), 2);
}

#[test]
fn suspended_leader_is_replaced_and_becomes_follower_on_resume() {
    let grid = Grid::builder().with_replicas(3).start_grid();
    let site = grid.get_site(1);
    let (old_leader, follower) = (get_leader(site), get_followers(site).remove(0));
    let submit_via_server = |server: &Daemon| {
        let qsub =
            site.build_qsub_command(&[], "echo ran").env("HANSA_SOCKET", server.get_socket_path());
        qsub.expect_success().trim().to_owned()
    };
    old_leader.suspend_process();
    let first_job = submit_via_server(&follower);
    site.build_hansa_command(&["wait", &first_job])
        .env("HANSA_SOCKET", follower.get_socket_path())
        .expect_success();
    old_leader.resume_process();
    let second_job = submit_via_server(&old_leader);
    assert_eq!(site.read_job_stdout(&second_job), "ran\n");
    assert_eq!(list_job_ids(site), [first_job, second_job].into());
}

#[test]
fn submit_is_not_acknowledged_without_quorum() {
    let grid = Grid::builder().with_replicas(3).start_grid();
    let site = grid.get_site(1);
    let (isolated_leader, stopped_followers) = (get_leader(site), get_followers(site));
    for daemon in &stopped_followers {
        daemon.kill_process();
    }
    let mut qsub_process = site.build_qsub_command(&["-h"], "true").spawn();
    wait_until("the leader steps down", || {
        isolated_leader.read_log().contains("no longer the leader")
    });
    let replicas: Vec<Replica> =
        site.build_hansa_command(&["replica", "list", "--json"]).parse_json_output();
    assert!(replicas.iter().all(|replica| !replica.leader));
    assert!(
        site.build_hansa_command(&["doctor"]).capture_output().stdout.contains("no replica leads")
    );
    assert!(!qsub_process.has_exited());

    stopped_followers[0].start_process();
    let id = qsub_process.wait_for_output().expect_success().trim().to_owned();
    assert_eq!(list_job_ids(site), [id].into());
}

#[test]
fn site_migrates_to_new_replica_while_job_runs() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let finished_job = site.submit_job(&[], "exit 7");
    site.wait_for_completion(&finished_job);
    let running_job = site.submit_job(&[], &format!("{barrier}; echo survived"));
    let held_job = site.submit_job(&["-h"], "echo released");
    barrier.wait_for_arrivals(1);

    let token_path = site
        .write_file("token", &site.build_hansa_command(&["replica", "invite"]).expect_success());
    let options = ["--listen", "127.0.0.1:0", "--token-file", &token_path];
    let _second_server = spawn_server(&grid.get_directory().join("second"), &options);
    wait_until_caught_up(site, 2);
    let rejected_output =
        spawn_server(&grid.get_directory().join("third"), &options).wait_for_output();
    assert!(rejected_output.stderr.contains("rejected the join token"), "{rejected_output:?}");

    site.build_hansa_command(&["node", "role", "site1-n1", "admin"]).expect_success();
    let first_pid = site.get_server(1).read_pid();
    site.build_hansa_command(&["replica", "remove", "1"]).expect_success();
    wait_until("the removed replica stops", || !is_alive(first_pid));
    let restart_error =
        spawn_server(&site.get_server(1).get_state_directory(), &options).wait_for_output().stderr;
    assert!(
        restart_error.contains("token is ignored") && restart_error.contains("has been removed"),
        "{restart_error}"
    );
    // Send the remaining commands through the agent, which must have learned the new server
    // address.
    std::fs::remove_file(site.get_server(1).get_socket_path()).unwrap();
    std::os::unix::fs::symlink(
        site.get_agent(1).get_socket_path(),
        site.get_server(1).get_socket_path(),
    )
    .unwrap();
    site.build_hansa_command(&["replica", "remove", "1"]).expect_success();
    assert!(
        site.build_hansa_command(&["replica", "remove", "3"])
            .expect_failure()
            .contains("no replica 3")
    );
    let error_message = site.build_hansa_command(&["replica", "remove", "2"]).expect_failure();
    assert!(error_message.contains("no majority"), "{error_message}");
    barrier.release_jobs();
    site.build_command("qrls", &[&held_job]).expect_success();
    assert_eq!(site.read_job_stdout(&running_job), "survived\n");
    assert_eq!(site.read_job_stdout(&held_job), "released\n");
    assert_eq!(site.get_job(&finished_job).exit_status, Some(7));
}

#[test]
fn replica_behind_compacted_log_catches_up_from_store_archive() {
    let grid = Grid::builder().with_replicas(3).start_grid();
    let site = grid.get_site(1);
    let (initial_leader_id, lagging_id) = (get_leader_id(site), get_leader_id(site) % 3 + 1);
    let lagging_server = site.get_server(lagging_id as usize);
    lagging_server.kill_process();
    site.wait_for_item(&["replica", "list"], |replica: &Replica| {
        replica.id == lagging_id && !replica.reachable
    });
    let ids = submit_large_jobs(site);
    lagging_server.start_process();
    wait_until_caught_up(site, lagging_id);
    assert!(lagging_server.read_log().contains("fetching a store archive"));

    // Remove the other two replicas to verify that replica `lagging_id` has the complete state.
    for id in [initial_leader_id, lagging_id % 3 + 1] {
        site.build_hansa_command(&["replica", "remove", &id.to_string()]).expect_success();
    }
    site.build_command("qrls", &[&ids[0]]).expect_success();
    assert_eq!(site.read_job_stdout(&ids[0]), "0\n");
    assert_eq!(list_job_ids(site), ids.into_iter().collect());
}

#[test]
fn restored_site_keeps_jobs_nodes_and_peers_and_reuses_no_job_id() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let finished_job = site.submit_job(&[], "exit 7");
    site.wait_for_completion(&finished_job);
    let running_jobs = [0, 1].map(|_| site.submit_job(&[], &format!("{barrier}; echo once")));
    let held_job = site.submit_job(&["-h"], "echo released");
    barrier.wait_for_arrivals(2);
    let backup = site.get_work_directory().join("backup");
    site.build_hansa_command(&["backup"]).arg(&backup).expect_success();
    assert_eq!(backup.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let post_backup_job = site.submit_job(&["-h"], "true");

    let server = site.get_server(1);
    let address = site.wait_for_item(&["replica", "list"], |_: &Replica| true).address;
    let build_restore_command = || {
        build_hansa_command(&["restore", "--listen", &address, "--dir"])
            .arg(server.get_state_directory())
    };
    assert!(
        build_restore_command().arg(&backup).expect_failure().contains("already contains a site")
    );
    server.kill_process();
    std::fs::remove_dir_all(server.get_state_directory()).unwrap();
    let (backup_bytes, truncated_path) =
        (std::fs::read(&backup).unwrap(), site.get_work_directory().join("cut"));
    std::fs::write(&truncated_path, &backup_bytes[..backup_bytes.len() - 100]).unwrap();
    assert!(build_restore_command().arg(&truncated_path).expect_failure().contains("truncated"));
    build_restore_command().arg(&backup).expect_success();
    server.start_process();

    site.wait_for_peer("site2", |peer| peer.link == PeerConnectionState::Up);
    site.wait_for_node("site1-n1", |node| node.state != NodeState::Unreachable);
    barrier.release_jobs();
    assert_eq!(running_jobs.map(|id| site.read_job_stdout(&id)), ["once\n"; 2]);
    assert_eq!(barrier.read_arrived_job_ids().len(), 2);
    site.build_command("qrls", &[&held_job]).expect_success();
    assert_eq!(site.read_job_stdout(&held_job), "released\n");
    assert_eq!(site.get_job(&finished_job).exit_status, Some(7));
    assert!(!list_job_ids(site).contains(&post_backup_job));
    let parse_job_number = |id: &str| id.split('.').next().unwrap().parse::<u64>().unwrap();
    assert!(
        parse_job_number(&site.submit_job(&["-h"], "true")) > parse_job_number(&post_backup_job)
    );
}

#[test]
fn peer_rejects_server_from_before_restore() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (site, peer, barrier) = (grid.get_site(1), grid.get_site(2), grid.create_barrier("away"));
    let (server, backup) = (site.get_server(1), site.get_work_directory().join("backup"));
    let address = site.wait_for_item(&["replica", "list"], |_: &Replica| true).address;
    site.build_hansa_command(&["backup"]).arg(&backup).expect_success();
    server.kill_process();
    let (old_directory, socket) =
        (grid.get_directory().join("old"), grid.get_directory().join("old.sock"));
    std::fs::rename(server.get_state_directory(), &old_directory).unwrap();
    build_hansa_command(&["restore", "--listen", &address, "--dir"])
        .arg(server.get_state_directory())
        .arg(&backup)
        .expect_success();
    server.start_process();
    site.wait_for_peer("site2", |peer| peer.nodes == 1);
    let id = site.submit_job(&["-r", "n", "-l", "select=1:host=site2-n1"], &barrier.to_string());
    barrier.wait_for_arrivals(1);

    // With the restored server stopped, only the peer's persisted state can reject the old server.
    server.kill_process();
    peer.get_server(1).kill_process();
    peer.get_server(1).start_process();
    let old_server = spawn_server(
        &old_directory,
        &["--listen", "127.0.0.1:0", "--socket", socket.to_str().unwrap()],
    );
    wait_until("the old server reports the rejection", || {
        let doctor = build_hansa_command(&["doctor"]).env("HANSA_SOCKET", &socket).capture_output();
        doctor.stdout.contains("predates its site's latest restore")
    });
    drop(old_server);
    server.start_process();
    barrier.release_jobs();
    assert_eq!(
        (site.wait_for_completion(&id).exit_status, barrier.read_arrived_job_ids().len()),
        (Some(0), 1)
    );
}

#[test]
fn history_older_than_retention_limit_is_deleted() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let (finished_job, held_job) = (site.submit_job(&[], "true"), site.submit_job(&["-h"], "true"));
    site.wait_for_completion(&finished_job);
    // The retention limit is applied when it changes, and otherwise only once per hour.
    let mut retention_periods = ["1s", "2s"].into_iter().cycle();
    wait_until("the finished job is purged", || {
        site.merge_policy(&format!("history.keep = '{}'", retention_periods.next().unwrap()));
        list_job_ids(site) == [held_job.clone()].into()
    });
}
