//! Job files: output transfer to the origin, staging, and files retained on nodes.

use std::fs;
use std::path::{Path, PathBuf};

use hansa_tests::json::JobState;
use hansa_tests::{Grid, Site, wait_until};

/// Starts two sites without shared files. Site1 has only a submit host, so its jobs run at site2.
pub fn start_grid_without_shared_files() -> Grid {
    let grid = Grid::builder().with_sites(2).with_nodes(0).without_shared_files().start_grid();
    grid.get_site(1).add_node("login", &["--cpus", "0"]);
    grid.get_site(2).add_node("worker", &["--cpus", "4", "--mem", "16gb"]);
    grid.get_site(1).wait_for_peer("site2", |peer| peer.nodes > 0);
    grid
}

pub fn format_staging_option(site: &Site, direction: &str, pairs: &[(&str, &str)]) -> String {
    let work_directory = site.get_work_directory().display().to_string();
    let format_entry = |(execution, storage): &(&str, &str)| {
        format!("{execution}@localhost:{work_directory}/{storage}")
    };
    format!("{direction}={}", pairs.iter().map(format_entry).collect::<Vec<_>>().join(","))
}

fn count_retained_files(site: &Site, node: &str) -> usize {
    let dirs = ["sandbox", "spool"]
        .map(|dir| site.get_daemon(node.into()).get_state_directory().join(dir));
    dirs.iter()
        .map(|dir| fs::read_dir(dir).expect("the agent must have created the directory").count())
        .sum()
}

#[test]
fn files_are_staged_in_and_out_and_node_retains_nothing() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    origin.write_file("data/deep/one", "1\n");
    origin.write_file("two.7", "2\n");
    origin.write_file("two.8", "8\n");
    let stage_in =
        format_staging_option(origin, "stagein", &[("in", "data"), ("two", "two.^array_index^")]);
    let stage_out = format_staging_option(origin, "stageout", &[("out", "results.^array_index^")]);
    let script = "mkdir out && cat in/deep/one two > out/sum; echo said; echo warned >&2";
    let id =
        origin.submit_job(&["-N", "sum", "-J", "7-8", "-W", &stage_in, "-W", &stage_out], script);
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(0));
    assert_eq!(
        [origin.read_file("results.7/sum"), origin.read_file("results.8/sum")],
        ["1\n2\n", "1\n8\n"]
    );
    assert_eq!(
        [origin.read_file("sum.o1.7"), origin.read_file("sum.e1.8")],
        ["said\n", "warned\n"]
    );

    let two_stream_script = "echo out; echo error >&2";
    let joined_job = origin
        .submit_job(&["-N", "joined", "-W", "sandbox=PRIVATE", "-j", "oe"], two_stream_script);
    assert_eq!(origin.read_job_stdout(&joined_job), "out\nerror\n");
    let options = ["-N", "quiet", "-W", "sandbox=PRIVATE", "-o", "/dev/null", "-R", "e"];
    assert_eq!(
        origin.wait_for_completion(&origin.submit_job(&options, two_stream_script)).undelivered,
        None
    );
    assert!(
        !["joined.e2", "quiet.e3"]
            .iter()
            .any(|name| origin.get_work_directory().join(name).exists())
    );
    wait_until("the node retains no files", || {
        count_retained_files(grid.get_site(2), "worker") == 0
    });
}

#[test]
fn new_and_modified_sandbox_files_are_retained_and_reported() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    origin.write_file("data/read", "as it came\n");
    origin.write_file("data/changed", "as it came\n");
    let stage_in = format_staging_option(origin, "stagein", &[("data", "data")]);
    let id =
        origin.submit_job(&["-W", &stage_in], "pwd; echo more >> data/changed; touch data/new");
    let sandbox = origin.read_job_stdout(&id).trim().to_owned();
    assert!(origin.get_job(&id).comment.unwrap().contains(&format!("worker:{sandbox}")));
    let file_exists = |name| Path::new(&sandbox).join("data").join(name).exists();
    assert_eq!(["read", "changed", "new"].map(file_exists), [false, true, true]);
}

#[test]
fn stage_out_waits_for_unreachable_origin_without_holding_cpus() {
    let grid = start_grid_without_shared_files();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("away"));
    let options = ["-W", "sandbox=PRIVATE", "-l", "ncpus=4"];
    let id = origin.submit_job(&options, &format!("{barrier}; echo precious"));
    barrier.wait_for_arrivals(1);
    let (login_agent, worker_agent) =
        (origin.get_daemon("login".into()), executor.get_daemon("worker".into()));
    login_agent.kill_process();
    barrier.release_jobs();
    origin.wait_for_state(&id, JobState::Exiting);
    assert_eq!(
        executor.read_job_stdout(&executor.submit_job(&["-l", "ncpus=4"], "echo next")),
        "next\n"
    );
    worker_agent.kill_process();
    worker_agent.start_process();
    login_agent.start_process();
    assert_eq!(origin.read_job_stdout(&id), "precious\n");
    assert_eq!(barrier.read_arrived_job_ids().len(), 1);
}

#[test]
fn files_on_lost_node_are_delivered_when_node_reconnects() {
    let grid = start_grid_without_shared_files();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("away"));
    let id = origin.submit_job(&["-W", "sandbox=PRIVATE"], &format!("{barrier}; echo late"));
    barrier.wait_for_arrivals(1);
    let (login_agent, worker_agent) =
        (origin.get_daemon("login".into()), executor.get_daemon("worker".into()));
    login_agent.kill_process();
    barrier.release_jobs();
    origin.wait_for_state(&id, JobState::Exiting);
    worker_agent.terminate_process();
    executor.build_hansa_command(&["node", "lost", "worker"]).expect_success();
    assert!(origin.wait_for_completion(&id).undelivered.is_some());
    login_agent.start_process();
    worker_agent.start_process();
    let job = origin.wait_for_job(&id, |job| job.undelivered.is_none());
    assert_eq!((job.exit_status, origin.read_file(&job.stdout).as_str()), (Some(0), "late\n"));
}

#[test]
fn redelivery_sends_only_undelivered_files() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    let stage_out = format_staging_option(origin, "stageout", &[("a", "a"), ("b", "missing/b")]);
    let id = origin.submit_job(&["-W", &stage_out], "echo a > a; echo b > b; echo said");
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, origin.read_file(&job.stdout).as_str()), (Some(0), "said\n"));
    assert!(
        job.undelivered
            .as_ref()
            .is_some_and(|message| message.contains("missing") && message.contains("worker:"))
    );

    origin.write_file("a", "edited since\n");
    assert!(origin.build_hansa_command(&["redeliver", &id]).expect_failure().contains("missing"));
    fs::create_dir(origin.get_work_directory().join("missing")).unwrap();
    origin.build_hansa_command(&["redeliver", &id]).expect_success();
    assert_eq!([origin.read_file("a"), origin.read_file("missing/b")], ["edited since\n", "b\n"]);
    origin.wait_for_job(&id, |job| job.undelivered.is_none());
    wait_until("the node retains no files", || {
        count_retained_files(grid.get_site(2), "worker") == 0
    });
}

#[test]
fn staged_files_with_same_destination_do_not_overwrite_each_other() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    _ = (origin.write_file("a", "A\n"), origin.write_file("b", "B\n"));
    let stage_in =
        format_staging_option(origin, "stagein", &[("in/", "a"), ("in/", "b"), ("in/", "a")]);
    let stage_out =
        format_staging_option(origin, "stageout", &[("in/a", "new/"), ("in/b", "new/")]);
    let id = origin.submit_job(&["-W", &stage_in, "-W", &stage_out], "true");
    assert!(origin.wait_for_completion(&id).undelivered.unwrap().contains("new/a"));
    fs::create_dir(origin.get_work_directory().join("new")).unwrap();
    origin.build_hansa_command(&["redeliver", &id]).expect_success();
    assert_eq!([origin.read_file("new/a"), origin.read_file("new/b")], ["A\n", "B\n"]);

    let stage_out = format_staging_option(origin, "stageout", &[("x/r", "new"), ("y/r", "new")]);
    let id = origin.submit_job(&["-W", &stage_out], "mkdir x y; echo x > x/r; echo y > y/r");
    assert!(
        origin
            .wait_for_completion(&id)
            .undelivered
            .unwrap()
            .contains("has the same destination path")
    );
    assert!(
        origin
            .build_hansa_command(&["redeliver", &id])
            .expect_failure()
            .contains("has the same destination path")
    );
    assert_eq!(origin.read_file("new/r"), "x\n");

    fs::create_dir(origin.get_work_directory().join("real")).unwrap();
    std::os::unix::fs::symlink("real", origin.get_work_directory().join("alias")).unwrap();
    let script = "mkdir x y; echo x > x/r; echo y > y/r; echo z > z; pwd";
    for (target, pairs) in [
        ("trees/r", [("x", "trees"), ("y", "trees")]),
        ("real/r", [("x/*", "real"), ("y/?", "alias")]),
        ("both/r", [("x", "both"), ("z", "both/r")]),
        ("file", [("x/r", "file"), ("z", "file")]),
    ] {
        let id =
            origin.submit_job(&["-W", &format_staging_option(origin, "stageout", &pairs)], script);
        let job = origin.wait_for_completion(&id);
        assert!(job.undelivered.unwrap().contains(&format!("{target}: ")), "{target}");
        assert!(
            origin
                .build_hansa_command(&["redeliver", &id])
                .expect_failure()
                .contains("same destination path")
        );
        let sandbox = PathBuf::from(origin.read_file(&job.stdout).trim());
        let retained_contents =
            ["x/r", "y/r", "z"].map(|name| fs::read_to_string(sandbox.join(name)).unwrap());
        assert_eq!(retained_contents, ["x\n", "y\n", "z\n"], "{target}");
    }
}

#[test]
fn stage_out_does_not_overwrite_stdout_and_last_stage_in_wins() {
    for grid in [Grid::builder().start_grid(), start_grid_without_shared_files()] {
        let origin = grid.get_site(1);
        let stage_out = format_staging_option(origin, "stageout", &[("l*", "")]);
        let options = ["-o", "log", "-W", "sandbox=PRIVATE", "-W", &stage_out];
        let id = origin.submit_job(&options, "echo said; echo written > log");
        assert!(
            origin
                .wait_for_completion(&id)
                .undelivered
                .unwrap()
                .contains("has the same destination path")
        );
        assert_eq!(origin.read_file("log"), "said\n");

        _ = (origin.write_file("p/x", "p"), origin.write_file("q/x", "q"));
        let stage_in = format_staging_option(origin, "stagein", &[(".", "p/*"), (".", "q/*")]);
        let id = origin.submit_job(&["-W", "sandbox=PRIVATE", "-W", &stage_in], "cat x");
        assert_eq!(origin.read_job_stdout(&id), "q");
    }
}

#[test]
fn unmodified_input_does_not_overwrite_newer_file_on_stage_out() {
    for (grid, node) in
        [(Grid::builder().start_grid(), "site1-n1"), (start_grid_without_shared_files(), "worker")]
    {
        let (origin, barrier) = (grid.get_site(1), grid.create_barrier("running"));
        for name in ["d/log", "d/other", "d/same-size", "d/result", "d/deep/er", "lone"] {
            origin.write_file(name, "old\n");
        }
        let stage_in = format_staging_option(origin, "stagein", &[("d", "d"), ("lone", "lone")]);
        let pairs = [("d", "d"), ("lone", ""), ("new", "d/result"), ("d/other", "copy")];
        let stage_out = format_staging_option(origin, "stageout", &pairs);
        let options = ["-o", "d/log", "-W", "sandbox=PRIVATE", "-W", &stage_in, "-W", &stage_out];
        let same_metadata_edit =
            "cp -p d/same-size was; cp new d/same-size; touch -r was d/same-size; rm was";
        let script = format!("{barrier}; echo new | tee new; {same_metadata_edit}");
        let id = origin.submit_job(&options, &script);
        barrier.wait_for_arrivals(1);
        for name in &["d/other", "d/deep/er", "lone"] {
            origin.write_file(name, "new\n");
        }
        barrier.release_jobs();
        assert_eq!(origin.wait_for_completion(&id).undelivered, None);
        for name in ["d/log", "d/other", "d/same-size", "d/result", "d/deep/er", "lone"] {
            assert_eq!(origin.read_file(name), "new\n", "{name}");
        }
        assert_eq!(origin.read_file("copy"), "old\n");
        let executor = grid.get_site(if node == "worker" { 2 } else { 1 });
        wait_until("the node retains no files", || count_retained_files(executor, node) == 0);
    }
}

#[test]
fn file_with_two_destinations_is_retained_until_both_are_written() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    let stage_out = format_staging_option(
        origin,
        "stageout",
        &[("*.dat", "first"), ("*.dat", "missing/second")],
    );
    let id = origin.submit_job(&["-W", &stage_out], "echo a > a.dat");
    assert!(origin.wait_for_completion(&id).undelivered.is_some());
    fs::create_dir(origin.get_work_directory().join("missing")).unwrap();
    origin.build_hansa_command(&["redeliver", &id]).expect_success();
    assert_eq!(
        [origin.read_file("first/a.dat"), origin.read_file("missing/second/a.dat")],
        ["a\n", "a\n"]
    );
    wait_until("the node retains no files", || {
        count_retained_files(grid.get_site(2), "worker") == 0
    });
}

#[test]
fn wildcards_select_staged_files() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    for name in ["a.fa", "b.fa", ".hidden.fa", "notes", "more.fa/deep.txt"] {
        origin.write_file(&format!("data/{name}"), name);
    }
    let stage_in = format_staging_option(origin, "stagein", &[(".", "data/*.fa")]);
    let pairs = [("?.out", "results"), ("a.*t", "results"), ("*.none", "results")];
    let script = "find . -type f | sort; echo 1 > a.out; echo 2 > b.out";
    let id = origin.submit_job(
        &["-W", &stage_in, "-W", &format_staging_option(origin, "stageout", &pairs)],
        script,
    );
    assert_eq!(origin.read_job_stdout(&id), "./a.fa\n./b.fa\n./more.fa/deep.txt\n");
    assert_eq!(origin.get_job(&id).undelivered, None);
    assert_eq!(
        [origin.read_file("results/a.out"), origin.read_file("results/b.out")],
        ["1\n", "2\n"]
    );
    assert_eq!(fs::read_dir(origin.get_work_directory().join("results")).unwrap().count(), 2);
    wait_until("the node retains no files", || {
        count_retained_files(grid.get_site(2), "worker") == 0
    });

    let stage_out = format_staging_option(origin, "stageout", &[("*.out", "links")]);
    let id =
        origin.submit_job(&["-W", &stage_out], "pwd; echo kept > target; ln -s target link.out");
    let target = Path::new(origin.read_job_stdout(&id).trim()).join("target");
    assert_eq!(fs::read_to_string(target).unwrap(), "kept\n");
}

#[test]
fn wildcard_stage_out_removes_nothing_from_shared_directory() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.write_file("start/anothers.out", "half");
    site.write_file("start/results/earlier", "");
    let stage_out = format_staging_option(site, "stageout", &[("*", "start/results")]);
    site.wait_for_completion(&site.submit_job(
        &["-d", "start", "-W", "sandbox=HOME", "-W", &stage_out],
        "echo own > own.out",
    ));
    assert_eq!(site.read_file("start/results/own.out"), "own\n");
    assert_eq!(site.read_file("start/anothers.out"), "half");
    assert!(!site.get_work_directory().join("start/results/results").exists());
}

#[test]
fn grid_engine_jobs_append_output_locally_and_remotely() {
    for (grid, sandbox) in [
        (Grid::builder().start_grid(), "sandbox=HOME"),
        (start_grid_without_shared_files(), "sandbox=PRIVATE"),
    ] {
        let origin = grid.get_site(1);
        origin.write_file("all.log", "before\n");
        let script = "#$ -cwd -t 1-6 -o all.log -e new.log\necho same; echo $SGE_TASK_ID >&2";
        assert_eq!(
            origin.wait_for_completion(&origin.submit_job(&["-W", sandbox], script)).exit_status,
            Some(0)
        );
        assert_eq!(origin.read_file("all.log"), format!("before\n{}", "same\n".repeat(6)));
        let mut tasks: Vec<_> = origin.read_file("new.log").lines().map(str::to_owned).collect();
        tasks.sort();
        assert_eq!(tasks.concat(), "123456");
        assert_eq!(fs::read_dir(origin.get_work_directory()).unwrap().count(), 2);
    }
}

#[test]
fn following_appended_output_has_no_duplicates_after_rerun() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("halfway"));
    let id = site.submit_job(&[], &format!("#$ -cwd -r y -o log\necho one; {barrier}; echo two"));
    let follow_command = site.build_hansa_command(&["logs", "-f", &id]).spawn();
    wait_until("the first line is printed", || follow_command.read_stdout() == "one\n");
    barrier.wait_for_arrivals(1);
    site.wait_until_running(&id);
    site.build_command("qrerun", &[&id]).expect_success();
    barrier.wait_for_arrivals(2);
    barrier.release_jobs();
    assert_eq!(
        [follow_command.wait_for_output().expect_success(), site.read_file("log")],
        ["one\none\ntwo\n"; 2]
    );
}

#[test]
fn following_remote_appended_output_warns_when_incomplete() {
    let grid = start_grid_without_shared_files();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("halfway"));
    let script = format!("#$ -cwd -o log\necho one; {barrier}; echo two");
    let id = origin.submit_job(&["-W", "sandbox=PRIVATE"], &script);
    let follow_command = origin.build_hansa_command(&["logs", "-f", &id]).spawn();
    wait_until("the first line is printed", || follow_command.read_stdout() == "one\n");
    let worker_agent = grid.get_site(2).get_daemon("worker".into());
    worker_agent.kill_process();
    barrier.release_jobs();
    worker_agent.start_process();
    let output = follow_command.wait_for_output();
    assert_eq!(origin.read_file("log"), "one\ntwo\n");
    assert_eq!(output.stderr.contains("additional output"), output.stdout != "one\ntwo\n");
}

#[test]
fn requeued_attempt_skips_stage_out() {
    let grid = start_grid_without_shared_files();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("halfway"));
    executor.merge_policy("queues.local.preempt = { guests = true, by = ['requeue'] }");
    origin.write_file("state", "0\n");
    let [stage_in, stage_out] = ["stagein", "stageout"]
        .map(|direction| format_staging_option(origin, direction, &[("s", "state")]));
    let script = format!("echo begun >> s; {barrier}; echo done >> s");
    let id = origin.submit_job(&["-W", &stage_in, "-W", &stage_out], &script);
    barrier.wait_for_arrivals(1);
    origin.wait_until_running(&id);
    origin.build_command("qrerun", &[&id]).expect_success();
    barrier.wait_for_arrivals(2);
    executor.wait_for_completion(&executor.submit_job(&["-q", "local", "-l", "ncpus=4"], "true"));
    barrier.wait_for_arrivals(3);
    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(0));
    assert_eq!(origin.read_file("state"), "0\nbegun\ndone\n");
}

#[test]
fn files_are_staged_into_job_start_directory() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    _ = (site.write_file("source", "fresh\n"), site.write_file("start/other", ""));
    let stage_in = format_staging_option(site, "stagein", &[("in", "source")]);
    for attribute in ["umask=022", "sandbox=PRIVATE", "sandbox=HOME"] {
        let id = site.submit_job(&["-d", "start", "-W", attribute, "-W", &stage_in], "cat in");
        assert_eq!(site.read_job_stdout(&id), "fresh\n", "{attribute}");
    }
}

#[test]
fn corrected_stage_in_is_retried_immediately() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.write_file("right", "");
    let [invalid_stage_in, valid_stage_in] =
        ["wrong", "right"].map(|source| format_staging_option(site, "stagein", &[("in", source)]));
    let id = site.submit_job(&["-W", "sandbox=PRIVATE", "-W", &invalid_stage_in], "true");
    site.wait_for_state(&id, JobState::Waiting);
    site.build_command("qalter", &["-W", &valid_stage_in, &id]).expect_success();
    assert_ne!(site.get_job(&id).state, JobState::Waiting);
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
}

#[test]
fn missing_or_over_quota_stage_in_prevents_job_start() {
    let grid = start_grid_without_shared_files();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("never"));
    executor.merge_policy("execution.staging_quota = \"1kb\"");
    origin.write_file("large", &"x".repeat(2000));
    for (file, cause) in
        [("absent", "No such file"), ("no*", "no*: No such file"), ("large", "quota")]
    {
        let id = origin.submit_job(
            &["-W", &format_staging_option(origin, "stagein", &[("in", file)])],
            &barrier.to_string(),
        );
        origin.wait_for_job(&id, |job| {
            job.error.iter().chain(&job.comment).any(|message| message.contains(cause))
        });
        origin.build_command("qdel", &[&id]).expect_success();
    }
    assert_eq!(barrier.read_arrived_job_ids().len(), 0);
    wait_until("the node retains no files", || count_retained_files(executor, "worker") == 0);
}

#[test]
fn local_staging_removes_copies_and_keeps_originals() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    _ = (site.write_file("original", "1\n"), site.write_file("older", ""));
    let names = ["original", "older", "result", "copy"];
    let stage_in = format_staging_option(site, "stagein", &names.map(|name| (name, "original")));
    let stage_out =
        format_staging_option(site, "stageout", &[("original", "original"), ("result", "result")]);
    let id = site.submit_job(
        &["-d", ".", "-W", "sandbox=HOME", "-W", &stage_in, "-W", &stage_out],
        "cat copy",
    );
    assert_eq!(site.read_job_stdout(&id), "1\n");
    assert_eq!(
        names.map(|name| site.get_work_directory().join(name).exists()),
        [true, true, true, false]
    );
    assert_eq!(site.read_file("original"), "1\n");
}

#[test]
fn sandbox_home_stages_into_start_directory_and_requires_shared_files() {
    let grid = start_grid_without_shared_files();
    let origin = grid.get_site(1);
    origin.write_file("input", "data\n");
    let stage_in = format_staging_option(origin, "stagein", &[("copy", "input")]);
    let directory = origin.get_work_directory().display().to_string();
    let options = ["-d", &directory, "-W", "sandbox=HOME", "-W", &stage_in];
    let id = origin.submit_job(&options, "pwd; cat copy");
    origin.wait_for_pending_reason(&id, "is not on a shared filesystem");

    origin.add_node("compute", &["--cpus", "1"]);
    assert_eq!(origin.read_job_stdout(&id), format!("{directory}\ndata\n"));
    assert_eq!(origin.get_qstat_attributes(&id)["sandbox"], "HOME");
}
