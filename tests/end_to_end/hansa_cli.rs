//! User and operator subcommands of the `hansa` CLI.

use std::os::unix::fs::PermissionsExt;

use hansa_tests::json::{
    AuditEntry, Job, JobState, MonthlyVerifierResultCount, NodeState, OutputChunk, PolicyChange,
};
use hansa_tests::{Grid, TestCommand, build_hansa_command, wait_until};

fn split_arguments(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[test]
fn jobs_command_lists_filters_and_describes_jobs() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let finished_job = site.submit_job(&["-N", "done", "-q", "local"], "exit 3");
    let held_job = site.submit_job(&["-N", "held", "-h", "-J", "1-2"], "true");
    let owner = site.wait_for_completion(&finished_job).owner.replace("@site1", "");
    let list_ids = |options: &[&str]| -> Vec<String> {
        let jobs: Vec<Job> =
            site.build_hansa_command(&["jobs", "--json"]).args(options).parse_json_output();
        jobs.into_iter().map(|job| job.id).collect()
    };
    assert_eq!(list_ids(&[]), [held_job.as_str()]);
    assert_eq!(list_ids(&["--all"]), [finished_job.as_str(), &held_job]);
    assert_eq!(list_ids(&["--state", "Finished"]), [finished_job.as_str()]);
    assert_eq!(list_ids(&["--all", "--queue", "grid"]), [held_job.as_str()]);
    assert_eq!(list_ids(&["--user", "someone-else"]), [""; 0]);
    assert_eq!(list_ids(&["--tasks"]).len(), 3);

    let table = site.build_hansa_command(&["jobs", "--all"]).expect_success();
    let row = split_arguments(table.lines().nth(1).unwrap());
    assert_eq!(row[..6], [&finished_job, "done", &owner, "local", "finished", "site1"]);
    assert!(row[6].starts_with("00:00:") && row[7..] == ["3"], "{row:?}");
    let description = site.build_hansa_command(&["jobs", &finished_job]).expect_success();
    assert!(
        description.lines().any(|line| split_arguments(line) == ["exit", "status", "3"]),
        "{description}"
    );
    assert!(
        site.build_hansa_command(&["why", &held_job])
            .expect_success()
            .starts_with(&format!("{held_job} is held"))
    );
    assert!(
        site.build_hansa_command(&["jobs", "99"])
            .expect_failure()
            .contains("Unknown Job Id 99.site1")
    );
}

#[test]
fn logs_follows_remote_job_and_wait_returns_exit_code() {
    let grid = Grid::builder().with_sites(2).without_shared_files().start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("job"));
    let remote_options = ["-W", "sandbox=PRIVATE", "-l", "select=1:host=site2-n1"];
    let id = origin.submit_job(
        &remote_options,
        &format!("echo one; {barrier}; echo two; echo oops >&2; exit 9"),
    );
    let follow_command = origin.build_hansa_command(&["logs", "-f", &id]).spawn();
    let wait_command = origin
        .build_hansa_command(&["wait", "--json", &origin.submit_job(&[], "true"), &id])
        .spawn();
    let peer_wait_command = grid.get_site(2).build_hansa_command(&["wait", &id]).spawn();
    wait_until("the first line is printed", || follow_command.read_stdout() == "one\n");
    barrier.release_jobs();

    assert_eq!(follow_command.wait_for_output().expect_success(), "one\ntwo\n");
    assert_eq!(peer_wait_command.wait_for_output().code, Some(9));
    let wait_output = wait_command.wait_for_output();
    let jobs: Vec<Job> = serde_json::from_str(&wait_output.stdout).unwrap();
    assert_eq!((wait_output.code, jobs[1].state), (Some(9), JobState::Finished));
    assert_eq!(
        origin
            .build_hansa_command(&["logs", "--stderr", "--json", &id])
            .parse_json_output::<OutputChunk>()
            .text,
        "oops\n"
    );
}

#[test]
fn run_forwards_stdio_directory_environment_and_exit_code() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let script = "tr a-z A-Z; pwd; echo $NCPUS $COLOUR >&2; exit 4";
    let run_script = |options: &[&str]| {
        let command = site.build_hansa_command(&["run", "-l", "ncpus=2"]).args(options);
        command.args(&["sh", "-c", script]).env("COLOUR", "red").stdin("quiet\n").capture_output()
    };
    let output = run_script(&[]);
    assert_eq!(output.stdout, format!("QUIET\n{}\n", site.get_work_directory().display()));
    assert_eq!((output.code, output.stderr.as_str()), (Some(4), "2 red\n"));
    assert_eq!(run_script(&["--clean-env"]).stderr, "2\n");
    assert!(
        site.build_hansa_command(&["run", "/no/such/program"])
            .expect_failure()
            .contains("/no/such/program")
    );
}

#[test]
fn run_with_unread_input_preserves_output_and_exit_code() {
    let grid = Grid::builder().start_grid();
    let (site, large_input) = (grid.get_site(1), vec![b'y'; 32 << 20]);
    let script = "head -c 2000000 /dev/zero; exit 4";
    for _ in 0..5 {
        let output = site
            .build_hansa_command(&["run", "sh", "-c", script])
            .stdin(&large_input)
            .capture_output();
        assert_eq!((output.code, output.stdout.len()), (Some(4), 2_000_000), "{}", output.stderr);
    }
}

#[test]
fn job_does_not_block_on_output_after_client_is_killed() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("output"));
    let script = format!("{barrier}; head -c 50000000 /dev/zero");
    let command =
        site.build_hansa_command(&["run", "sh", "-c", &script]).stdin(vec![b'y'; 32 << 20]).spawn();
    barrier.wait_for_arrivals(1);
    // The input buffers are full once the client's stdin offset stops advancing.
    let read_stdin_offset =
        || std::fs::read_to_string(format!("/proc/{}/fdinfo/0", command.get_pid())).unwrap();
    let mut offsets = Vec::new();
    wait_until("the job's input buffers are full", || {
        offsets.push(read_stdin_offset());
        offsets.len() > 10 && offsets[offsets.len() - 10] == offsets[offsets.len() - 1]
    });
    drop(command);
    barrier.release_jobs();
    site.wait_for_completion("1");
}

#[test]
fn redeliver_retries_failed_stage_out() {
    let grid = Grid::builder().with_sites(2).without_shared_files().start_grid();
    let origin = grid.get_site(1);
    let conflicting_file = origin.write_file("results", "a file, where a directory is needed");
    let stage_out = format!("stageout=answer@localhost:{conflicting_file}/answer");
    let id =
        origin.submit_job(&["-W", &stage_out, "-l", "select=1:host=site2-n1"], "echo 42 > answer");
    assert!(origin.wait_for_completion(&id).undelivered.is_some());
    origin.build_hansa_command(&["wait", &id]).expect_failure();
    assert!(origin.build_hansa_command(&["redeliver", &id]).expect_failure().contains("results"));

    std::fs::remove_file(&conflicting_file)
        .and_then(|()| std::fs::create_dir(&conflicting_file))
        .unwrap();
    origin.build_hansa_command(&["redeliver", &id]).expect_success();
    assert_eq!(origin.read_file("results/answer"), "42\n");
    origin.wait_for_job(&id, |job| job.undelivered.is_none());
}

#[test]
fn run_waits_for_stage_out_and_reports_undelivered_files() {
    let grid = Grid::builder().with_sites(2).without_shared_files().start_grid();
    let origin = grid.get_site(1);
    let run_with_stage_out = |destination: &str| {
        let remote_arguments =
            ["run", "-W", "sandbox=PRIVATE", "-l", "select=1:host=site2-n1", "-W"];
        let command = origin
            .build_hansa_command(&remote_arguments)
            .arg(format!("stageout=answer@localhost:{destination}"));
        command.args(&["sh", "-c", "echo 42 > answer"]).capture_output()
    };
    run_with_stage_out("result").expect_success();
    assert_eq!(origin.read_file("result"), "42\n");
    let failed_output = run_with_stage_out("result/answer");
    assert!(
        failed_output.code == Some(1) && failed_output.stderr.contains("result/answer"),
        "{failed_output:#?}"
    );
}

#[test]
fn redeliver_stages_out_all_tasks_of_array() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let conflicting_file = site.write_file("results", "a file, where a directory is needed");
    let options = ["-J", "1-3", "-W", "stageout=answer@localhost:results/^array_index^"];
    let shared_sandbox_output = site
        .build_qsub_command(&options, "true")
        .args(&["-h", "-W", "sandbox=HOME"])
        .capture_output();
    assert!(
        shared_sandbox_output.stderr.contains("all tasks stage answer"),
        "{shared_sandbox_output:#?}"
    );

    let options = [&options[..], &["-W", "sandbox=PRIVATE"]].concat();
    let id = site.submit_job(&options, "echo $PBS_ARRAY_INDEX > answer");
    site.wait_for_completion(&id);
    assert!(
        site.build_hansa_command(&["redeliver", &id]).expect_failure().contains("3 of 3 tasks")
    );
    std::fs::remove_file(&conflicting_file)
        .and_then(|()| std::fs::create_dir(&conflicting_file))
        .unwrap();
    site.build_hansa_command(&["redeliver", &id]).expect_success();
    assert_eq!(
        ["1", "2", "3"].map(|index| site.read_file(&format!("results/{index}"))),
        ["1\n", "2\n", "3\n"]
    );
    let array = site.wait_for_job(&id, |job| job.exit_status == Some(0));
    assert_eq!(array.tasks.map(|tasks| tasks.failed), Some(0));
}

#[test]
fn array_continues_after_unlaunchable_task_is_deleted() {
    let grid = Grid::builder().with_cpus(1).start_grid();
    let site = grid.get_site(1);
    site.build_shell_command("mkdir 1 3").expect_success();
    let id = site.submit_job(&["-J", "1-3", "-o", "^array_index^/log"], "true");
    site.wait_for_pending_reason(&id, "(task 2)");
    site.build_command("qdel", &[&id.replace("[]", "[2]")]).expect_success();
    assert!(site.wait_for_completion(&id).comment.unwrap().contains("2 of 3 tasks succeeded"));
}

#[test]
fn files_retained_on_secondary_node_or_earlier_attempt_are_reported() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("first"));
    let script = format!("pbsdsh -n 1 touch kept; {barrier}");
    let id = site.submit_job(&["-W", "sandbox=PRIVATE", "-l", "select=2"], &script);
    barrier.wait_for_arrivals(1);
    let secondary_node = site.wait_until_running(&id).nodes[1].clone();
    site.build_command("qrerun", &[&id]).expect_success();
    barrier.wait_for_arrivals(2);
    barrier.release_jobs();
    let job = site.wait_for_completion(&id);
    let requeue_event =
        job.events.iter().find(|event| event.text.contains("queued again")).unwrap();
    assert!(requeue_event.text.contains(&format!("{secondary_node}/sandbox")), "{job:#?}");
    assert!(job.comment.as_ref().unwrap().contains("/sandbox/"), "{job:#?}");
}

#[test]
fn config_apply_shows_diff_and_unschedulable_jobs_and_is_audited() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("resident"));
    site.wait_until_running(&site.submit_job(&["-l", "ncpus=4"], &barrier.to_string()));
    let pending_job = site.submit_job(&["-q", "local"], "true");
    let old_policy = site.build_hansa_command(&["config", "show"]).expect_success();
    let new_policy = old_policy.replace("[queues.local]", "[queues.short]\nmax.walltime = '1h'");

    let dry_run: PolicyChange = site
        .build_apply_policy_command(&new_policy)
        .args(&["--dry-run", "--json"])
        .parse_json_output();
    assert!(dry_run.difference.contains("-[queues.local]\n+[queues.short]\n"), "{dry_run:#?}");
    assert_eq!(dry_run.stranded[0].job, pending_job);
    assert_eq!(site.build_hansa_command(&["config", "show"]).expect_success(), old_policy);
    let output = site.build_apply_policy_command(&new_policy).expect_success();
    assert!(output.contains(&pending_job) && output.ends_with("Applied.\n"), "{output}");
    assert_eq!(site.build_hansa_command(&["config", "show"]).expect_success(), new_policy);

    site.build_qsub_command(&["-q", "short", "-l", "walltime=2:00:00"], "true").expect_failure();
    site.wait_for_item(&["verdicts"], |entry: &MonthlyVerifierResultCount| {
        entry.verdict == "rejected" && entry.count == 1
    });
    site.wait_for_item(&["audit", "--since", "-1h"], |entry: &AuditEntry| {
        entry.action.contains("policy")
    });
    assert_eq!(
        site.build_hansa_command(&["audit", "--since", "+1h", "--json"]).expect_success(),
        "[]\n"
    );
}

#[test]
fn node_commands_are_atomic_and_escape_control_characters() {
    let grid = Grid::builder().with_nodes(2).start_grid();
    let site = grid.get_site(1);
    assert!(
        site.build_hansa_command(&["node", "drain", "site1-n1", "n3"])
            .expect_failure()
            .contains("Unknown node n3")
    );
    assert_eq!(site.get_node("site1-n1").state, NodeState::Free);
    let reversed_window = ["node", "maintenance", "site1-n1", "--from", "+2h", "--until", "+1h"];
    assert!(site.build_hansa_command(&reversed_window).expect_failure().contains("later than"));

    site.build_hansa_command(&[
        "node",
        "drain",
        "site1-n1",
        "site1-n2",
        "--reason",
        "fan \u{202e}nekorb",
    ])
    .expect_success();
    let output = site.build_hansa_command(&["nodes"]).expect_success();
    assert_eq!(output.matches(r"fan \u{202e}nekorb").count(), 2, "{output}");
    site.build_hansa_command(&["node", "remove", "site1-n2"]).expect_success();
    assert!(!site.build_hansa_command(&["nodes"]).expect_success().contains("site1-n2"));
}

#[test]
fn manually_initialized_site_runs_job_and_restores_from_backup() {
    let root = tempfile::tempdir_in("/tmp").unwrap();
    let socket = root.path().join("site.sock");
    let build_command = |line: &str| {
        build_hansa_command(&split_arguments(line)).current_dir(&root).env("HANSA_SOCKET", &socket)
    };
    let build_pbs_command = |name: &str| {
        TestCommand::new(root.path().join(name)).current_dir(&root).env("HANSA_SOCKET", &socket)
    };
    let start_server = |dir: &str| {
        let server = build_command("server --dir").arg(dir).spawn();
        wait_until("the server responds", || {
            build_command("queues").capture_output().code == Some(0)
        });
        server
    };
    build_command("links .").expect_success();
    build_command("init brno --single-user --dir old --listen 127.0.0.1:0 --socket site.sock")
        .expect_success();
    let server = start_server("old");
    assert!(
        build_command("agent --dir node")
            .env("HANSA_JOIN_TOKEN", "junk")
            .expect_failure()
            .contains("token")
    );
    let agent = build_command("agent --dir node --name n1 --bare --token-file -")
        .stdin(build_command("token").expect_success())
        .spawn();
    wait_until("the node has joined", || build_command("nodes").expect_success().contains("free"));
    let output = build_command("run echo hello").capture_output();
    assert_eq!(output.expect_success(), "hello\n");
    build_command("wait 1").expect_success();
    drop(agent);

    let backed_up_id = build_pbs_command("qsub").arg("-h").stdin("true").expect_success();
    build_command("backup site.backup").expect_success();
    assert_eq!(root.path().join("site.backup").metadata().unwrap().permissions().mode() & 0o77, 0);
    let post_backup_id = build_pbs_command("qsub").arg("-h").stdin("true").expect_success();
    drop(server);
    build_command("restore site.backup --dir new --listen 127.0.0.1:0 --socket site.sock")
        .expect_success();
    let _server = start_server("new");
    assert_eq!(build_pbs_command("qselect").expect_success(), backed_up_id);
    assert_ne!(build_pbs_command("qsub").arg("-h").stdin("true").expect_success(), post_backup_id);
}
