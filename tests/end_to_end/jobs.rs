//! Arrays, dependencies, start times, mail and walltime extensions, for local and remote jobs.

use hansa_tests::json::JobState;
use hansa_tests::{Grid, Site, wait_for_value, wait_until};

#[track_caller]
fn submit_dependent_job(site: &Site, depend: &str) -> String {
    site.submit_job(&["-W", &format!("depend={depend}")], "true")
}

#[track_caller]
fn wait_and_check_executed(site: &Site, id: &str) -> bool {
    site.wait_for_completion(id).exit_status.is_some()
}

#[test]
fn array_runs_index_list_within_concurrency_limit_across_sites() {
    let grid = Grid::builder().with_sites(2).with_cpus(2).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("tasks"));
    let script = format!("{barrier}; echo $PBS_ARRAY_INDEX; [ $PBS_ARRAYID != 6 ]");
    let id = origin.submit_job(&["-J", "1,3-10:3,20-22%3", "-o", "out.^array_index^"], &script);
    assert_eq!(id, "1[].site1");
    barrier.wait_for_arrivals(3);
    origin.build_command("qdel", &["1[9-21]"]).expect_success();
    assert_eq!(origin.get_qstat_attributes(&id)["job_state"], "B");
    assert_eq!(
        origin.get_qstat_attributes(&id)["array_state_count"],
        "Queued:1 Running:3 Exiting:0 Expired:3"
    );
    assert_eq!(origin.get_qstat_attributes("1[20].site1")["job_state"], "X");

    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(1));
    assert_eq!(barrier.read_arrived_job_ids().len(), 4);
    for index in [1, 3, 6, 22] {
        assert_eq!(origin.read_file(&format!("out.{index}")), format!("{index}\n"));
    }
    assert!(origin.list_tasks(&id).iter().any(|task| task.exec_site.as_deref() == Some("site2")));
    assert_eq!(origin.get_qstat_attributes("1[6].site1")["Exit_status"], 1);
    assert_eq!(
        origin.build_command("qstat", &["-xt", &id]).expect_success().matches(" F ").count(),
        8
    );
}

#[test]
fn tasks_of_million_task_array_can_be_queried_and_deleted() {
    let grid = Grid::builder().with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("tasks"));
    let id = site.submit_job(&["-J", "1-1000000"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    assert_eq!(site.get_qstat_attributes("1[999999].site1")["job_state"], "Q");
    site.build_command("qdel", &["1[999999]", "1[500001-503000]"]).expect_success();
    assert_eq!(site.get_qstat_attributes("1[999999].site1")["job_state"], "X");
    assert_eq!(site.get_job(&id).tasks.unwrap().queued, 1_000_000 - 3002);
    assert!(
        site.build_command("qstat", &["1[1000001]"])
            .expect_failure()
            .contains("Unknown Job Id 1[1000001].site1")
    );

    let truncated_output = site.build_shell_command("qstat -t | head -n 3").capture_output();
    assert_eq!(
        (truncated_output.stdout.lines().count(), truncated_output.stderr.as_str()),
        (3, "")
    );
    site.build_command("qdel", &[&id]).expect_success();
    site.wait_for_completion(&id);
    assert!(
        site.build_qsub_command(&["-J", "0-1000000"], "true").expect_failure().contains("1000000")
    );
}

#[test]
fn dependencies_on_remote_jobs_are_resolved() {
    let grid = Grid::builder().with_sites(2).with_cpus(4).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("targets"));
    let blocking_job = origin
        .submit_job(&["-q", "local", "-l", "ncpus=4"], &grid.create_barrier("full").to_string());
    origin.wait_until_running(&blocking_job);
    let successful_job = origin.submit_job(&["-h"], &barrier.to_string());
    let array = origin.submit_job(&["-J", "0-1"], &format!("{barrier}; exit $PBS_ARRAY_INDEX"));
    let [first_task, second_task] = ["[0]", "[1]"].map(|task| array.replace("[]", task));

    let after_start_job = submit_dependent_job(origin, &format!("after:{successful_job}"));
    let cases = [
        (format!("afterok:{successful_job}:{first_task}"), true),
        (format!("afterok:{successful_job},afternotok:{second_task}"), true),
        (format!("afterany:{array}"), true),
        (format!("afternotok:{array}"), true),
        (format!("afternotok:{successful_job}"), false),
        (format!("afterokarray:{array}"), false),
    ];
    let ids = cases.each_ref().map(|(depend, _)| submit_dependent_job(origin, depend));
    let attributes = origin.get_qstat_attributes(&after_start_job);
    assert_eq!([&attributes["job_state"], &attributes["Hold_Types"]], ["H", "s"]);
    origin.build_command("qrls", &[&successful_job]).expect_success();
    assert!(wait_and_check_executed(origin, &after_start_job));
    assert!(ids.iter().all(|id| origin.get_job(id).state == JobState::Held));

    barrier.release_jobs();
    for (id, (depend, should_run)) in ids.iter().zip(&cases) {
        assert_eq!(wait_and_check_executed(origin, id), *should_run, "{depend}");
    }
    assert_eq!(origin.get_job(&successful_job).exec_site.as_deref(), Some("site2"));
    assert!(origin.get_job(&ids[4]).comment.unwrap().contains("can never be met"));

    origin.get_server(1).kill_process();
    origin.get_server(1).start_process();
    assert!(wait_and_check_executed(
        origin,
        &submit_dependent_job(origin, &format!("afterok:{successful_job}:{first_task}"))
    ));
    for unsatisfiable in [format!("depend=afterok:{second_task}"), "depend=afterany:999".into()] {
        assert!(
            origin
                .build_qsub_command(&["-W", &unsatisfiable], "true")
                .expect_failure()
                .contains("Invalid dependency")
        );
    }
}

#[test]
fn before_and_runone_dependencies_control_target_job() {
    let grid = Grid::builder().with_cpus(1).start_grid();
    let site = grid.get_site(1);
    for (kind, code, should_run) in [
        ("before", 0, true),
        ("beforeok", 0, true),
        ("beforeok", 1, false),
        ("beforenotok", 1, true),
        ("beforeany", 1, true),
    ] {
        let dependent_job = submit_dependent_job(site, "on:1");
        assert_eq!(site.get_job(&dependent_job).state, JobState::Held);
        site.submit_job(
            &["-W", &format!("depend={kind}:{dependent_job}")],
            &format!("exit {code}"),
        );
        assert_eq!(
            wait_and_check_executed(site, &dependent_job),
            should_run,
            "{kind} after exit {code}"
        );
    }

    let sibling_job = site.submit_job(&["-h"], "true");
    assert!(wait_and_check_executed(
        site,
        &submit_dependent_job(site, &format!("runone:{sibling_job}"))
    ));
    assert!(!wait_and_check_executed(site, &sibling_job));
}

#[test]
fn jobs_wait_for_start_time_and_recur_on_cron_schedule() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let deferred_job = site.submit_job(&["-a", "209901010800"], "true");
    let attributes = site.get_qstat_attributes(&deferred_job);
    assert_eq!(
        [&attributes["job_state"], &attributes["Execution_Time"]],
        ["W", "Thu Jan  1 08:00:00 2099"]
    );
    site.build_shell_command(&format!(
        "qalter -a $(date -d '1 second' +%Y%m%d%H%M.%S) {deferred_job}"
    ))
    .expect_success();
    assert!(wait_and_check_executed(site, &deferred_job));

    let yearly_job =
        site.submit_job(&["-W", "cron=30 8 1 1 *", "-W", "timezone=Asia/Tokyo"], "true");
    let assert_start_time = |id: &str| {
        let full_status =
            site.build_command("qstat", &["-f", id]).env("TZ", "UTC").expect_success();
        assert!(
            full_status.contains("job_state = W") && full_status.contains(" Dec 31 23:30:00 "),
            "{full_status}"
        );
    };
    assert_start_time(&yearly_job);
    site.build_command("qalter", &["-a", "200001010000", &yearly_job]).expect_success();
    assert!(wait_and_check_executed(site, &yearly_job));
    let next_job = site.build_command("qselect", &[]).expect_success();
    assert_start_time(next_job.trim());
    site.build_command("qdel", &[next_job.trim()]).expect_success();
    assert_eq!(site.build_command("qselect", &[]).expect_success(), "");
    for invalid_attribute in ["cron=61 * * * *", "cron=0 0 * * *,timezone=Mars/Olympus"] {
        assert!(
            site.build_qsub_command(&["-W", invalid_attribute], "true")
                .expect_failure()
                .contains("cron"),
            "{invalid_attribute}"
        );
    }
}

#[test]
fn blocking_qsub_exits_with_job_exit_code() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let blocking_qsub =
        site.build_qsub_command(&["-W", "block=true"], &format!("{barrier}; exit 7")).spawn();
    barrier.wait_for_arrivals(1);
    site.get_server(1).kill_process();
    barrier.release_jobs();
    site.get_server(1).start_process();
    let output = blocking_qsub.wait_for_output();
    assert_eq!((output.code, output.stdout.as_str()), (Some(7), "1.site1\n"));

    let interrupted_qsub = site.build_qsub_command(&["-h", "-W", "block=true"], "true").spawn();
    wait_until("qsub has printed the job id", || !interrupted_qsub.read_stdout().is_empty());
    site.build_shell_command(&format!("kill -TERM {}", interrupted_qsub.get_pid()))
        .expect_success();
    assert_eq!(interrupted_qsub.wait_for_output().code, Some(1));
    assert!(!wait_and_check_executed(site, "2"));
}

#[test]
fn mail_is_sent_at_requested_mail_points() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let script = "#!/bin/sh\ncd \"${0%/*}\"; { echo \"$@\"; cat; } > $$; mv $$ mail.$$\n";
    let sendmail = site.write_file("post/sendmail", script);
    site.merge_policy(&format!(
        "[mail]\nsender = 'hansa@example.org'\ndomain = 'example.org'\nsendmail = '{sendmail}'"
    ));
    site.wait_for_completion(&site.submit_job(&["-m", "a", "-M", "never@example.org"], "true"));
    site.submit_job(&["-m", "be", "-M", "ann,bob@example.net"], "exit 3");
    site.submit_job(&["-m", "a", "-M", "cyd"], "kill -KILL $$");
    let mail = wait_for_value("five messages are sent", || {
        Some(site.build_shell_command("cat post/mail.*").capture_output().stdout)
            .filter(|text| text.matches("Subject:").count() == 5)
    });
    for expected in [
        "ann@example.org",
        "bob@example.net",
        "Begun execution",
        "Exit_status=3",
        "cyd@",
        "Aborted",
    ] {
        assert!(mail.contains(expected), "no {expected:?} in {mail}");
    }
    assert!(!mail.contains("never@"), "{mail}");
}

#[test]
fn remote_job_is_visible_at_executor_and_extends_within_limits() {
    let grid = Grid::builder()
        .with_sites(2)
        .with_cpus(1)
        .with_policy("[extensions]\nuses = 2")
        .start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("running"));
    origin.submit_job(&["-q", "local"], &barrier.to_string());
    let script = format!("{barrier}; qstat -f $PBS_JOBID");
    let id = origin.submit_job(&["-l", "walltime=10:00"], &script);
    assert_eq!(origin.wait_until_running(&id).exec_site.as_deref(), Some("site2"));
    assert_eq!(executor.get_qstat_attributes(&id)["exec_host"], "site2-n1/0");
    assert!(
        executor
            .build_command("qstat", &["99.site1"])
            .expect_failure()
            .contains("Unknown Job Id 99.site1")
    );

    executor
        .build_hansa_command(&["node", "maintenance", "site2-n1", "--from", "+2h"])
        .expect_success();
    assert!(
        origin
            .build_command("qextend", &[&id, "3:00:00"])
            .expect_failure()
            .contains("site2 cannot extend")
    );
    assert!(
        origin.build_command("qextend", &[&id, "20:00"]).expect_success().contains("to 00:30:00")
    );
    origin.build_command("qextend", &[&id, "60"]).expect_success();
    assert!(origin.build_command("qextend", &[&id, "60"]).expect_failure().contains("quota"));

    barrier.release_jobs();
    let job_output = origin.read_job_stdout(&id);
    assert!(job_output.contains("Resource_List.walltime = 00:31:00"), "{job_output}");
    assert!(job_output.contains("resources_used.walltime = "), "{job_output}");
    origin.get_server(1).kill_process();
    let offline_output = executor.build_command("qstat", &["-x", &id]).capture_output();
    assert!(
        offline_output.code == Some(255)
            && offline_output.stderr.contains("cannot connect to server"),
        "{offline_output:#?}"
    );
}

#[test]
fn task_purged_from_history_is_unknown_not_failed() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("second"));
    site.submit_job(&["-J", "1-2"], &format!("[ $PBS_ARRAY_INDEX = 1 ] || {{ {barrier}; }}"));
    site.wait_for_job("1[1]", |task| task.exit_status == Some(0));
    let mut retention_periods = ["1s", "2s"].into_iter().cycle();
    let last_output = hansa_tests::wait_for_value("the task is purged from history", || {
        site.merge_policy(&format!("history.keep = '{}'", retention_periods.next().unwrap()));
        Some(site.build_hansa_command(&["wait", "1[1]"]).capture_output())
            .filter(|output| output.code != Some(0))
    });
    assert!(last_output.stderr.contains("Unknown Job Id"), "{last_output:#?}");
}

#[test]
fn output_path_expands_job_id_and_block_fails_on_undelivered_files() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.write_file("1.site1/kept", "");
    site.wait_for_completion(&site.submit_job(&["-o", "$PBS_JOBID/"], "echo here"));
    assert_eq!(site.read_file("1.site1/1.site1.OU"), "here\n");

    let options =
        ["-W", "block=true", "-W", "sandbox=PRIVATE", "-W", "stageout=absent@localhost:result"];
    assert_eq!(site.build_qsub_command(&options, "true").capture_output().code, Some(1));
}
