//! Failure isolation: a faulty job, node or site does not affect the others.

use std::fs;

use hansa_tests::json::{Job, JobState, NodeState};
use hansa_tests::{Grid, wait_until};

use crate::files::{format_staging_option, start_grid_without_shared_files};

#[test]
fn memory_below_one_mebibyte_is_rejected_with_unit_hint() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let error_message = site
        .build_qsub_command(&["-l", "mem=4000", "-W", "sandbox=PRIVATE"], "true")
        .expect_failure();
    assert!(
        error_message.contains("4000 bytes") && error_message.contains("write mb or gb"),
        "{error_message}"
    );
    let id = site.submit_job(&["-h", "-l", "mem=1048576"], "true");
    assert!(
        site.build_command("qalter", &["-l", "mem=4kb", &id])
            .expect_failure()
            .contains("4096 bytes")
    );
}

#[test]
fn node_failing_every_launch_enters_cooldown_and_recovers() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let site = grid.get_site(1);
    let fault_file = site.write_file("fault", "");
    let script = format!(
        "#!/bin/sh\n[ $HANSA_NODE = site1-n2 ] || [ ! -e {fault_file} ] || {{ echo no scratch; exit 1; }}\n"
    );
    site.merge_policy(&format!(
        "execution.prologue.command = ['{}']",
        site.write_file("prologue", &script)
    ));
    let jobs: Vec<_> = (0..8).map(|_| site.submit_job(&["-r", "n"], "true")).collect();
    for job in jobs.iter().map(|id| site.wait_for_completion(id)) {
        assert_eq!((job.exit_status, job.nodes), (Some(0), vec!["site1-n2".into()]));
    }
    let diagnostic = site.wait_for_diagnostic("suspect_node");
    assert!(diagnostic.contains("site1-n1") && diagnostic.contains("no scratch"), "{diagnostic}");

    fs::remove_file(fault_file).unwrap();
    let id = site.submit_job(&["-l", "select=1:host=site1-n1"], "true");
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
    assert_eq!(site.get_node("site1-n1").comment.filter(|comment| comment.contains("fails")), None);
}

#[test]
fn faulty_jobs_retry_on_all_nodes_without_marking_nodes_suspect() {
    let grid = Grid::builder().with_sites(2).with_nodes(2).start_grid();
    let site = grid.get_site(1);
    let warning = site.build_qsub_command(&["-o", "missing/out"], "true").capture_output().stderr;
    assert!(
        warning.contains("output directory") && warning.contains("missing does not exist"),
        "{warning}"
    );
    let first_job = site.wait_for_state("1", JobState::Held);
    assert!(
        first_job.events.iter().any(|event| event.text.contains("at site2 it was not launched"))
    );
    let jobs: Vec<_> = (0..30).map(|_| site.submit_job(&["-o", "missing/out"], "true")).collect();
    for id in &jobs {
        let job = site.wait_for_state(id, JobState::Held);
        let failure_count =
            job.events.iter().filter(|event| event.text.contains("not launched")).count();
        assert!(failure_count >= 2, "{job:#?}");
    }
    assert!(site.wait_for_diagnostic("failing_job").contains("is held"));
    for site in grid.sites() {
        wait_until("doctor reports no suspect node", || {
            !site
                .build_hansa_command(&["doctor"])
                .capture_output()
                .stdout
                .contains("fails to launch")
        });
    }
}

#[test]
fn tasks_with_missing_input_or_output_directory_do_not_block_others() {
    let grid = Grid::builder().with_nodes(2).with_cpus(2).start_grid();
    let site = grid.get_site(1);
    for index in 1..=40 {
        site.write_file(&format!("in{index}"), "");
        site.write_file(&format!("out{index}/.keep"), "");
    }
    site.build_shell_command("rm -r in2 out3").expect_success();
    let options = [
        "-J",
        "1-40",
        "-j",
        "oe",
        "-o",
        "out^array_index^/log",
        "-W",
        "stagein=in@localhost:in^array_index^",
    ];
    let output = site.build_qsub_command(&options, "true").capture_output();
    assert!(
        output.stderr.contains("in2 does not exist")
            && output.stderr.contains("out3 does not exist"),
        "{output:?}"
    );
    let id = output.stdout.trim();
    site.wait_for_job(id, |job| job.tasks.is_some_and(|tasks| tasks.done == 38));
    site.wait_for_state("1[2]", JobState::Waiting);
    assert!(site.wait_for_state("1[3]", JobState::Held).error.unwrap().contains("out3/log"));

    site.get_server(1).kill_process();
    site.get_server(1).start_process();
    site.wait_for_state("1[3]", JobState::Held);
    site.build_shell_command("touch in2 && mkdir out3 && qrls 1[]").expect_success();
    assert_eq!(site.wait_for_completion(id).exit_status, Some(0));
}

#[test]
fn stage_in_from_unreachable_submit_host_releases_peer_cpus() {
    let grid = start_grid_without_shared_files();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    origin.write_file("in", "data\n");
    let login_agent = origin.get_daemon("login".into());
    login_agent.suspend_process();
    let options =
        ["-l", "ncpus=4", "-W", &format_staging_option(origin, "stagein", &[("in", "in")])];
    let jobs = [0, 1].map(|_| origin.submit_job(&options, "cat in"));
    executor.wait_for_node("worker", |node| node.used_cpus == 4);
    origin.wait_for_node("login", |node| node.state == NodeState::Unreachable);
    origin.wait_for_pending_reason(&jobs[1], "no agent that can open");
    origin.wait_for_diagnostic("no_file_agent");
    assert_eq!(
        executor.read_job_stdout(&executor.submit_job(&["-l", "ncpus=4"], "echo own")),
        "own\n"
    );

    login_agent.resume_process();
    assert_eq!(jobs.map(|id| origin.read_job_stdout(&id)), ["data\n"; 2]);
}

#[test]
fn undelivered_task_count_is_bounded_and_node_reconnects() {
    let grid = start_grid_without_shared_files();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    let (login_agent, worker_agent) =
        (origin.get_daemon("login".into()), executor.get_daemon("worker".into()));
    login_agent.kill_process();
    // Every launch includes the `indices` list, so the node's registration spans several pages.
    let indices: Vec<_> = (1..=2000).map(|index| (1000 * index + index % 7).to_string()).collect();
    let id =
        origin.submit_job(&["-J", &indices.join(","), "-j", "oe", "-W", "sandbox=PRIVATE"], "true");
    executor.wait_for_diagnostic("undelivered_backlog");
    origin.wait_for_pending_reason(&id, "many jobs wait to stage out");
    worker_agent.kill_process();
    worker_agent.start_process();
    assert_eq!(
        executor.read_job_stdout(&executor.submit_job(&["-l", "ncpus=4"], "echo own")),
        "own\n"
    );
    let count_exiting = |job: &Job| job.tasks.map_or(0, |tasks| tasks.exiting);
    let exiting_count = count_exiting(&origin.get_job(&id));
    assert!((256..=264).contains(&exiting_count), "{exiting_count}");

    login_agent.start_process();
    origin.wait_for_job(&id, |job| {
        job.tasks.is_some_and(|tasks| tasks.done > exiting_count && tasks.failed == 0)
    });
}

#[test]
fn hung_sendmail_does_not_block_later_mail() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("sendmail"));
    let script =
        format!("#!/bin/sh\ncase $* in *stuck@*) {barrier};; esac\ncat > \"${{0%/*}}/mail\"\n");
    let sendmail = site.write_file("sendmail", &script);
    site.merge_policy(&format!(
        "mail = {{ sender = 'hansa@example.org', domain = 'example.org', sendmail = '{sendmail}' }}"
    ));
    site.submit_job(&["-m", "e", "-M", "stuck"], "true");
    barrier.wait_for_arrivals(1);
    site.submit_job(&["-m", "e", "-M", "ann"], "true");
    wait_until("the later mail is sent", || {
        site.build_shell_command("cat mail").capture_output().stdout.contains("ann@example.org")
    });
}

#[test]
fn large_job_starts_when_peer_keeps_postponing_reservation() {
    let grid = Grid::builder()
        .with_sites(2)
        .with_cpus(2)
        .with_policy("queues.own.kind = 'local'\nexecution.kill_grace = '1s'")
        .start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("first"));
    origin.merge_policy("scheduling.starving_after = '1s'");
    executor.merge_policy("scheduling.guests.rank = 'last'");
    // The peer's jobs request less walltime, so the peer always estimates the earlier start.
    let sites = [(origin, "walltime=30"), (executor, "walltime=5")];
    for (site, walltime) in sites {
        site.submit_job(&["-q", "own", "-l", walltime], &barrier.to_string());
    }
    barrier.wait_for_arrivals(2);
    let large_job = origin.submit_job(&["-l", "ncpus=2,walltime=60"], "true");
    for (site, walltime) in sites {
        let script = "sleep 0.$((PBS_ARRAY_INDEX % 5 + 4))";
        site.submit_job(
            &["-q", "own", "-J", "1-10000%2", "-j", "oe", "-o", "/dev/null", "-l", walltime],
            script,
        );
    }
    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&large_job).exit_status, Some(0));
}

#[test]
fn control_characters_in_file_name_are_escaped_in_output_and_logs() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    let options =
        ["-W", "block=true", "-W", &format_staging_option(origin, "stageout", &[("out", "out")])];
    let output = origin
        .build_qsub_command(&options, r#"mkdir out; mkfifo "out/$(printf '\033[2J\nFORGED line')""#)
        .capture_output();
    for text in [
        output.stderr,
        origin.get_server(1).read_log(),
        origin.build_command("tracejob", &["1"]).expect_success(),
    ] {
        assert!(text.contains("FORGED line"), "{text}");
        assert!(!text.contains('\x1b') && !text.contains("\nFORGED"), "{text:?}");
    }
}

#[test]
fn faulty_jobs_and_tasks_do_not_block_valid_job_of_same_owner() {
    let grid = Grid::builder().with_sites(2).with_nodes(2).start_grid();
    let site = grid.get_site(1);
    let array =
        site.submit_job(&["-J", "1-100", "-j", "oe", "-o", "missing/o^array_index^"], "true");
    let jobs: Vec<_> = (0..40).map(|_| site.submit_job(&["-o", "missing/out"], "true")).collect();
    assert_eq!(site.wait_for_completion(&site.submit_job(&[], "true")).exit_status, Some(0));
    site.wait_for_state(&array, JobState::Held);
    site.wait_for_state(&jobs[39], JobState::Held);
    for index in [1, 50] {
        let error = site.get_job(&format!("1[{index}]")).error.unwrap();
        assert!(error.contains(&format!("missing/o{index} ")), "{error}");
    }
}
