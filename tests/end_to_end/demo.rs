//! Tests of `hansa demo`, `demo up` and `demo down`.

use std::fs;
use std::path::Path;

use hansa_tests::json::{Node, PeerConnectionState, Queue, Replica, Site};
use hansa_tests::{Grid, TestCommand, build_hansa_command, is_alive, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Returns the command line of each process whose arguments or environment contain `dir`.
fn find_processes_using(dir: &Path) -> Vec<String> {
    let read_proc_file = |path: std::path::PathBuf| {
        String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).replace('\0', " ")
    };
    let processes = fs::read_dir("/proc")
        .expect("failed to list the demo's temporary directory")
        .flatten()
        .map(|entry| entry.path());
    let descriptions = processes
        .map(|path| (read_proc_file(path.join("cmdline")), read_proc_file(path.join("environ"))));
    let dir = dir.to_str().expect("dir must be valid UTF-8");
    let matching = descriptions
        .filter(|(command_line, variables)| command_line.contains(dir) || variables.contains(dir));
    matching.map(|(command_line, _)| command_line).collect()
}

fn assert_no_processes_or_files(dir: &Path) {
    assert_eq!(find_processes_using(dir), [""; 0]);
    assert_eq!(
        fs::read_dir(dir).expect("failed to list the demo's temporary directory").count(),
        0
    );
}

#[test]
fn walkthrough_shows_each_feature_and_cleans_up() {
    let dir = tempfile::tempdir().unwrap();
    let output = build_hansa_command(&["demo"]).env("TMPDIR", dir.path()).expect_success();
    for expected_fragments in [
        ["traveller", "exit 0: hello from site2-n"],
        ["traveller", "exit 0: hello from site3-n"],
        ["small", "backfilled"],
        ["long-2", "maintenance"],
        ["short", "site3-n1"],
        ["check-disks", "admin slot; other jobs hold 4 of 4 CPUs"],
    ] {
        let is_shown = output
            .lines()
            .any(|line| expected_fragments.iter().all(|fragment| line.contains(fragment)));
        assert!(is_shown, "no line has {expected_fragments:?} in\n{output}");
    }
    assert_no_processes_or_files(dir.path());
}

#[test]
fn interrupted_walkthrough_cleans_up() {
    let dir = tempfile::tempdir().unwrap();
    let walkthrough = build_hansa_command(&["demo"]).env("TMPDIR", dir.path()).spawn();
    wait_until("the walkthrough has started", || walkthrough.read_stdout().contains("1. "));
    kill(Pid::from_raw(walkthrough.get_pid().cast_signed()), Signal::SIGINT).unwrap();
    // The walkthrough may exit with code 0 before the signal arrives.
    let output = walkthrough.wait_for_output();
    assert!(output.code == Some(0) || output.stderr.contains("interrupted"), "{output:#?}");
    assert_no_processes_or_files(dir.path());
}

#[test]
fn demo_grid_has_requested_nodes_queues_sites_and_replicas() {
    let grid =
        Grid::builder().with_sites(2).with_nodes(2).with_cpus(3).with_replicas(3).start_grid();
    let site = grid.get_site(2);
    let nodes: Vec<Node> = site.build_hansa_command(&["nodes", "--json"]).parse_json_output();
    let nodes: Vec<_> =
        nodes.iter().map(|node| (node.name.as_str(), node.ncpus, node.mem_bytes)).collect();
    assert_eq!(nodes, [("site2-n1", 3, 12 << 30), ("site2-n2", 3, 12 << 30)]);
    let queues: Vec<Queue> = site.build_hansa_command(&["queues", "--json"]).parse_json_output();
    let queues: Vec<_> = queues.iter().map(|queue| queue.name.as_str()).collect();
    assert_eq!(queues, ["admin", "grid", "local", "maintenance"]);
    let sites: Vec<Site> = site.build_hansa_command(&["sites", "--json"]).parse_json_output();
    assert_eq!(
        sites.iter().map(|peer| peer.link).collect::<Vec<_>>(),
        [PeerConnectionState::Here, PeerConnectionState::Up]
    );
    let replicas: Vec<Replica> =
        site.build_hansa_command(&["replica", "list", "--json"]).parse_json_output();
    assert_eq!(replicas.iter().filter(|replica| replica.voter).count(), 3);
    assert!((1..=3).all(|replica| is_alive(site.get_server(replica).read_pid())));
}

#[test]
fn up_starts_only_stopped_daemons_and_down_kills_all_processes() {
    let grid = Grid::builder().with_cgroups().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("job"));
    site.submit_job(&[], &format!("trap '' TERM; setsid sleep 1000 & {barrier}"));
    barrier.wait_for_arrivals(1);
    let (server_pid, agent_pid) = (site.get_server(1).read_pid(), site.get_agent(1).read_pid());
    kill(Pid::from_raw(agent_pid.cast_signed()), Signal::SIGKILL).unwrap();
    grid.start_processes();
    assert_eq!(site.get_server(1).read_pid(), server_pid);
    assert_ne!(site.get_agent(1).read_pid(), agent_pid);
    let error_message = build_hansa_command(&["demo", "up", "--sites", "2", "--dir"])
        .arg(grid.get_directory())
        .expect_failure();
    assert!(error_message.contains("different options"), "{error_message}");

    site.get_server(1).suspend_process();
    grid.stop_processes();
    assert_eq!(find_processes_using(grid.get_directory()), [""; 0]);
}

#[test]
fn down_does_not_kill_process_that_reused_daemon_pid() {
    let grid = Grid::builder().with_nodes(0).start_grid();
    let server = grid.get_site(1).get_server(1);
    let mut unrelated_process = TestCommand::new("sleep").arg("1000").spawn();
    let (old_pid, new_pid) =
        (server.read_pid().to_string(), unrelated_process.get_pid().to_string());
    server.kill_process();
    for file in
        ["pid", "identity"].map(|extension| server.get_state_directory().with_extension(extension))
    {
        fs::write(&file, fs::read_to_string(&file).unwrap().replacen(&old_pid, &new_pid, 1))
            .unwrap();
    }
    grid.stop_processes();
    assert!(!unrelated_process.has_exited());
}

#[test]
fn demo_accepts_long_path_with_spaces_and_quotes() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join(format!("it's a $grid {}", "long ".repeat(30)));
    let up_output =
        build_hansa_command(&["demo", "up", "--sites", "1", "--nodes", "1", "--bare", "--dir"])
            .arg(&dir)
            .capture_output();
    let script = ". \"$0/site1/env\" && hansa run -- echo hello";
    let run_output =
        TestCommand::new("sh").args(&["-c", script]).arg(&dir).current_dir(&dir).capture_output();
    build_hansa_command(&["demo", "down", "--dir"]).arg(&dir).expect_success();
    up_output.expect_success();
    assert_eq!(run_output.expect_success(), "hello\n");
}

#[test]
fn kept_walkthrough_keeps_running_jobs_and_honors_log_format() {
    let dir = tempfile::tempdir().unwrap();
    let demo = build_hansa_command(&["demo", "--keep"])
        .env("TMPDIR", dir.path())
        .env("HANSA_LOG_FORMAT", "json");
    let output = demo.expect_success();
    let grid_directory = output.trim().rsplit(' ').next().unwrap();
    let jobs = TestCommand::new("sh")
        .args(&["-c", ". \"$0/site1/env\" && qstat", grid_directory])
        .capture_output();
    build_hansa_command(&["demo", "down", "--dir", grid_directory]).expect_success();
    assert!(output.contains("#sign-in=") && jobs.stdout.contains("assemble"), "{output}");
    let policy = fs::read_to_string(format!("{grid_directory}/site1/policy.toml")).unwrap();
    assert!(
        policy.contains("\nlogin_shell = false"),
        "login_shell must be false so that the user's profile is not sourced"
    );
    let log = fs::read_to_string(format!("{grid_directory}/site1/server-1.log")).unwrap();
    let mut lines =
        log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert!(lines.any(|line| line["job"] == "1.site1" && line["message"] == "submitted"));
}
