//! CA rotation: members follow it without disturbing jobs, and earlier keys are no longer the site.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{fs, thread};

use hansa_system_tests::{
    DaemonProcess, Deployment, LoadGenerator, Site, SiteConfig, wait_while_progressing,
};
use hansa_tests::json::{CaStatus, Job, Node, NodeState, PeerConnectionState};
use hansa_tests::{
    BackgroundCommand, JobBarrier, TestCommand, WAIT_TIMEOUT, build_hansa_command, get_binary_path,
    wait_for_value, wait_until,
};

use crate::assert_contains;

const NODE_CPUS: usize = 4;
const WRONG_SITE: &str = "not a replica of the expected site";

fn build_config<'a>(name: &'a str, node_cpus: &'a [usize]) -> SiteConfig<'a> {
    let mut config = SiteConfig::new(name, node_cpus);
    config.policy += "filesystems.all = '/'\nexecution.login_shell = false";
    config
}

fn add_site(
    deployment: &mut Deployment,
    name: &str,
    replica_count: usize,
    node_cpus: &[usize],
) -> Site {
    deployment.add_site(&SiteConfig { replica_count, ..build_config(name, node_cpus) })
}

fn rotate_ca(site: &Site) -> CaStatus {
    site.build_hansa_command(&["ca", "rotate", "--json"]).parse_json_output()
}

fn get_ca_status(site: &Site) -> CaStatus {
    site.build_hansa_command(&["ca", "status", "--json"]).parse_json_output()
}

fn list_lagging_members(site: &Site) -> Vec<String> {
    let lagging = get_ca_status(site).lagging.into_iter();
    lagging.map(|member| format!("{} {}", member.kind, member.name)).collect()
}

fn wait_until_followed(site: &Site) {
    wait_until("every member follows", || get_ca_status(site).lagging.is_empty());
}

fn read_ca_file(server: &DaemonProcess) -> String {
    fs::read_to_string(format!("{}/authority.pem", server.get_state_directory())).unwrap()
}

/// Submits a job at `origin` that only `executor` has the `ncpus` for, and waits for its success.
fn assert_job_runs_at(origin: &Site, executor: &Site, ncpus: usize) {
    let qsub = || origin.build_qsub_command(&["-l", &format!("ncpus={ncpus}")], "#!/bin/sh");
    let id = wait_for_value("the job is accepted", || {
        Some(qsub().capture_output()).filter(|output| output.code == Some(0))
    });
    origin.build_hansa_command(&["wait", id.stdout.trim()]).expect_success();
    assert_eq!(origin.get_job(id.stdout.trim()).exec_site.as_ref(), Some(&executor.name));
}

/// Starts a server with `directory` at the address of the stopped replica `replaced`.
fn start_server_at(replaced: &DaemonProcess, directory: &str) -> BackgroundCommand {
    let (binary, address) = (get_binary_path(), format!("{}:7400", replaced.host.address));
    let socket = format!("{directory}/server.sock");
    let server = replaced.host.build_command(&[binary.to_str().unwrap(), "server"]);
    server.args(&["--dir", directory, "--listen", &address, "--socket", &socket]).spawn()
}

fn build_command_at(directory: &str, arguments: &[&str]) -> TestCommand {
    build_hansa_command(arguments).env("HANSA_SOCKET", format!("{directory}/server.sock"))
}

#[test]
#[ignore = "needs tests/system/run"]
fn rotation_under_load_loses_no_job_and_breaks_no_stream() {
    const JOBS_PER_STEP: usize = 30;
    let mut deployment = Deployment::default();
    let directory = deployment.get_work_directory();
    let sites = [("a", 3, NODE_CPUS), ("b", 1, 3 * NODE_CPUS)]
        .map(|(name, replica_count, cpus)| add_site(&mut deployment, name, replica_count, &[cpus]));
    let [site_a, site_b] = &sites;
    site_b.pair_with(site_a);

    // The output of `hansa run` crosses a follower, the leader, the peer and the peer's agent.
    let barrier = JobBarrier::new(directory.join("gate"));
    let leader = wait_for_value("there is a leader", || site_a.find_leader());
    let follower = site_a.servers.iter().filter(|server| server.host.name != leader.host.name);
    let script = format!("echo before; {barrier}; echo after");
    let run = site_a.build_hansa_command(&["run", "-l", "ncpus=5", "--", "sh", "-c", &script]);
    let attached_job = run.env("HANSA_SOCKET", site_a.join_socket_paths(follower)).spawn();
    wait_until("the output arrives", || attached_job.read_stdout() == "before\n");

    let (load, allowed_count) =
        (LoadGenerator::new(&directory, 5 * JOBS_PER_STEP), AtomicUsize::new(0));
    let start_next_step = || {
        let start_count = allowed_count.fetch_add(JOBS_PER_STEP, Ordering::Relaxed);
        wait_until("jobs are submitted", || load.get_acknowledged_count() > start_count);
    };
    thread::scope(|scope| {
        scope.spawn(|| load.submit_all(&sites, &allowed_count));
        for site in [site_a, site_b, site_a] {
            start_next_step();
            let (before, start_time) = (get_ca_status(site), Instant::now());
            let after = rotate_ca(site);
            println!("site {} rotated its CA in {:.2?}", site.name, start_time.elapsed());
            assert!(
                after.fingerprint != before.fingerprint && after.lagging.is_empty(),
                "{after:?}"
            );
        }
        barrier.release_jobs();
        assert_eq!(attached_job.wait_for_output().expect_success(), "before\nafter\n");

        // The leader crashes as soon as it has installed the key, when the others may not have.
        start_next_step();
        let leader = wait_for_value("there is a leader", || site_a.find_leader());
        let earlier_key = read_ca_file(leader);
        let rotation = site_a.build_hansa_command(&["ca", "rotate"]).spawn();
        // `wait_until` polls too slowly for that interval.
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while read_ca_file(leader) == earlier_key {
            assert!(Instant::now() < deadline, "{}", rotation.read_stderr());
        }
        leader.kill_process();
        start_next_step();
        rotation.wait_for_output().expect_success();
        leader.start_process();
    });

    let is_idle =
        |site: &Site| site.list_items::<Job>(&["jobs"]).is_some_and(|jobs| jobs.is_empty());
    let get_progress = || load.execution_log.get_size();
    wait_while_progressing("every job ends", get_progress, || sites.iter().all(is_idle));
    let result = load.verify_results(&sites, 3 * NODE_CPUS);
    assert!(result.in_doubt_job_ids.is_empty() && result.routes.contains_key("a to b"));
    wait_until_followed(site_a);
    let audit = site_a.build_hansa_command(&["audit"]).expect_success();
    assert_eq!(audit.matches("rotate the CA").count(), 3, "{audit}");
    for server in &site_a.servers {
        assert_eq!(read_ca_file(server), read_ca_file(&site_a.servers[0]));
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn offline_members_are_listed_and_follow_two_rotations() {
    let mut deployment = Deployment::default();
    let site = &add_site(&mut deployment, "a", 3, &[1]);
    let config = SiteConfig { is_outbound_only: true, ..build_config("b", &[2]) };
    let peer = &deployment.add_site(&config);
    peer.pair_with(site);
    let token = site.build_hansa_command(&["peer", "invite"]).expect_success();

    let offline = [&site.servers[2], &site.agents[0], &peer.servers[0]];
    for process in offline {
        process.terminate_process();
    }
    rotate_ca(site);
    assert_contains(
        &site.build_hansa_command(&["ca", "rotate"]).expect_success(),
        "have not followed",
    );
    assert_eq!(list_lagging_members(site), ["replica 3", "node a-n1", "peer b"]);

    // The replica follows from a lone member that has no quorum.
    wait_until("both replicas have the key", || {
        read_ca_file(&site.servers[0]) == read_ca_file(&site.servers[1])
    });
    site.servers[0].kill_process();
    for process in offline {
        process.start_process();
    }
    assert_job_runs_at(site, peer, 2);
    site.servers[0].start_process();
    wait_until_followed(site);

    let unpaired_site = add_site(&mut deployment, "c", 1, &[]);
    let join = unpaired_site.build_hansa_command(&["peer", "join"]).stdin(token);
    assert_contains(&join.expect_failure(), "request a new token");
    assert_eq!(
        site.build_hansa_command(&["token", "list", "--json"]).expect_success().trim(),
        "[]"
    );
    unpaired_site.pair_with(site);
}

#[test]
#[ignore = "needs tests/system/run"]
fn removed_replica_and_old_backup_are_rejected_and_new_backup_is_accepted() {
    let mut deployment = Deployment::default();
    let work_directory = deployment.get_work_directory().display().to_string();
    let site = &add_site(&mut deployment, "a", 3, &[1]);
    let peer = &add_site(&mut deployment, "b", 1, &[2]);
    peer.pair_with(site);
    let ([server, second, removed], agent) = (&site.servers[..], &site.agents[0]) else {
        unreachable!()
    };
    let restore_backup = |name: &str| {
        let (directory, address) =
            (format!("{work_directory}/{name}"), format!("{}:7400", server.host.address));
        let restore = [
            get_binary_path().display().to_string(),
            "restore".into(),
            format!("{directory}.backup"),
        ];
        server
            .host
            .build_command(&restore)
            .args(&["--dir", &directory, "--listen", &address])
            .expect_success();
        directory
    };
    site.build_hansa_command(&["backup", "old.backup"]).expect_success();

    // The replica is down while it is removed, so it restarts as if it were a member.
    removed.terminate_process();
    let output = site.build_hansa_command(&["replica", "remove", "3"]).expect_success();
    assert_contains(&output, "hansa ca rotate");
    let old_key = read_ca_file(removed);
    assert!(rotate_ca(site).lagging.is_empty());
    site.build_hansa_command(&["backup", "new.backup"]).expect_success();
    removed.start_process();
    wait_until("the removed replica fails to follow", || {
        removed.read_log().contains("is not encrypted for this replica")
    });
    assert_eq!(read_ca_file(removed), old_key);
    for process in [server, second, removed] {
        process.terminate_process();
    }

    // Each holder of the old key takes the address of the first replica. Starting a process again
    // makes it log its next connection error.
    let assert_members_reject_server = || {
        for member in [agent, &peer.servers[0]] {
            member.terminate_process();
            let log_length = member.read_log().len();
            member.start_process();
            wait_until("the server is rejected", || {
                member.read_log()[log_length..].contains(WRONG_SITE)
            });
        }
    };
    let removed_server = start_server_at(server, removed.get_state_directory());
    assert_members_reject_server();
    drop(removed_server);

    let old_directory = restore_backup("old");
    let old_server = start_server_at(server, &old_directory);
    for _ in ["the old CA", "its own successor"] {
        assert_members_reject_server();
        wait_until("the peer rejects the old backup", || {
            old_server.read_stderr().contains("is not paired")
        });
        let nodes: Vec<Node> =
            build_command_at(&old_directory, &["nodes", "--json"]).parse_json_output();
        assert_eq!(nodes[0].state, NodeState::Unreachable);
        let status: CaStatus =
            build_command_at(&old_directory, &["ca", "rotate", "--json"]).parse_json_output();
        assert_eq!(status.lagging.iter().filter(|member| member.kind != "replica").count(), 2);
    }
    drop(old_server);

    let new_directory = restore_backup("new");
    let _new_server = start_server_at(server, &new_directory);
    peer.wait_for_peer_state(site, PeerConnectionState::Up);
    build_command_at(&new_directory, &["run", "true"])
        .current_dir(&work_directory)
        .expect_success();
    build_command_at(&new_directory, &["ca", "rotate"]).expect_success();
    wait_until("every member follows the restored site", || {
        let status: CaStatus =
            build_command_at(&new_directory, &["ca", "status", "--json"]).parse_json_output();
        status.lagging.is_empty()
    });
    assert_contains(
        &build_command_at(&new_directory, &["audit"]).expect_success(),
        "restore a backup",
    );
}

#[test]
#[ignore = "needs tests/system/run"]
fn site_that_is_trusted_through_an_endorsement_follows() {
    let mut deployment = Deployment::default();
    let [site, hub, endorsed] = &[("a", &[1][..]), ("hub", &[]), ("c", &[2])]
        .map(|(name, node_cpus)| add_site(&mut deployment, name, 1, node_cpus));
    for member in [site, endorsed] {
        member.pair_with(hub);
        member.build_hansa_command(&["peer", "trust", "hub"]).expect_success();
    }
    assert_job_runs_at(site, endorsed, 2);

    // The endorsement still names the old CA while the hub is down.
    hub.servers[0].terminate_process();
    rotate_ca(site);
    assert_eq!(list_lagging_members(site), ["peer hub"]);
    assert_job_runs_at(site, endorsed, 2);

    // The endorsement names the new CA before the endorsed site has seen it.
    endorsed.servers[0].terminate_process();
    hub.servers[0].start_process();
    rotate_ca(site);
    wait_until("the hub follows", || list_lagging_members(site) == ["peer c"]);
    endorsed.servers[0].start_process();
    wait_until_followed(site);
    assert_job_runs_at(site, endorsed, 2);
}
