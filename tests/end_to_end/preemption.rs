//! Preemption of local and remote jobs by suspension, checkpoint and requeue.

use hansa_tests::json::{Job, JobState};
use hansa_tests::{Grid, GridBuilder, Site, is_alive, wait_until};
use procfs::process::Process;

/// Starts two sites with one CPU each and drains site1, so that its jobs run at site2. There the
/// `local` queue preempts remote jobs with `preempt_modes`.
fn start_preemption_grid(builder: GridBuilder, preempt_modes: &str) -> Grid {
    let grid = builder.with_sites(2).with_cpus(1).start_grid();
    grid.get_site(1).build_hansa_command(&["node", "drain", "site1-n1"]).expect_success();
    grid.get_site(2).merge_policy(&format!(
        "queues.local.preempt = {{ guests = true, by = [{preempt_modes}] }}"
    ));
    grid
}

fn is_stopped(pid: u32) -> bool {
    let Ok(thread) = Process::new(pid.cast_signed()).and_then(|process| process.task_main_thread())
    else {
        return false;
    };
    match thread.stat().ok().map(|stat| stat.state) {
        // A shell that is signaled during `vfork` stays in state D until its stopped child
        // continues.
        Some('D') => thread.children().unwrap_or_default().into_iter().any(is_stopped),
        state => state == Some('T'),
    }
}

fn has_event(job: &Job, text: &str) -> bool {
    job.events.iter().any(|event| event.text.contains(text))
}

fn wait_for_exit_status_and_run_count(site: &Site, id: &str) -> (Option<i32>, u32) {
    let job = site.wait_for_completion(id);
    (job.exit_status, job.run_count)
}

/// Returns a script that counts to 3, waits at `barrier` before each number except the first, and
/// writes a checkpoint on SIGUSR1.
fn build_counter_script(barrier: &impl std::fmt::Display) -> String {
    format!(
        r#"n=0; [ -z "$HANSA_RESTART_DIR" ] || n=$(cat "$HANSA_RESTART_DIR/count")
        trap 'echo $n >"$HANSA_CHECKPOINT_DIR/count"; : >"$HANSA_CHECKPOINT_DIR/done"' USR1
        while [ $n -lt 3 ]; do [ $n = 0 ] || {{ {barrier}; }}; n=$((n + 1)); echo $n; done"#
    )
}

const CHECKPOINT_SIGNAL_OPTIONS: [&str; 2] = ["-W", "checkpoint_signal=USR1"];

#[test]
fn suspended_remote_job_accrues_no_walltime_and_resumes_after_restart() {
    let grid = start_preemption_grid(Grid::builder().with_cgroups(), "'suspend'");
    let (origin, executor, remote_barrier, local_barrier) = (
        grid.get_site(1),
        grid.get_site(2),
        grid.create_barrier("guest"),
        grid.create_barrier("owner"),
    );
    let remote_job = origin
        .submit_job(&["-r", "n", "-l", "mem=3gb"], &format!("{remote_barrier}; echo through"));
    origin.wait_until_running(&remote_job);
    remote_barrier.wait_for_arrivals(1);

    let local_job =
        executor.submit_job(&["-q", "local", "-l", "mem=1gb"], &local_barrier.to_string());
    local_barrier.wait_for_arrivals(1);
    let suspended_status = origin.wait_for_state(&remote_job, JobState::Suspended);
    wait_until("the remote job is stopped", || is_stopped(remote_barrier.read_shell_pids()[0]));
    assert_eq!(origin.get_qstat_attributes(&remote_job)["job_state"], "S");
    let node = executor.get_node("site2-n1");
    assert_eq!((node.used_cpus, node.used_mem_bytes), (1, 4 << 30));

    for daemon in [executor.get_server(1), executor.get_agent(1), origin.get_server(1)] {
        daemon.kill_process();
    }
    grid.start_processes();
    // Wait longer than the one-second resolution of the reported walltime.
    executor.wait_for_job(&local_job, |job| {
        job.usage.as_ref().is_some_and(|usage| usage.walltime_s >= 3.0)
    });
    let get_walltime = |job: &Job| job.usage.as_ref().unwrap().walltime_s;
    let walltime_increase = get_walltime(&origin.wait_for_state(&remote_job, JobState::Suspended))
        - get_walltime(&suspended_status);
    assert!(
        walltime_increase.abs() <= 1.0,
        "walltime of the suspended job increased by {walltime_increase} s"
    );

    remote_barrier.release_jobs();
    assert!(is_stopped(remote_barrier.read_shell_pids()[0]));
    local_barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(origin, &remote_job), (Some(0), 1));
    assert_eq!(origin.read_job_stdout(&remote_job), "through\n");
    let (remote_job, local_job) = (origin.get_job(&remote_job), executor.get_job(&local_job));
    assert!(
        has_event(&remote_job, "suspended by preemption at site2")
            && has_event(&remote_job, "resumed"),
        "{remote_job:#?}"
    );
    let elapsed_seconds =
        remote_job.finished.unwrap().0.duration_since(remote_job.started.unwrap().0).as_secs_f64();
    assert!(
        get_walltime(&remote_job) <= elapsed_seconds - get_walltime(&local_job) + 0.5,
        "{remote_job:#?}"
    );
}

#[test]
fn suspended_job_keeps_gpu_allocation() {
    let policy =
        "queues.local = { priority = 1, preempt = { queues = ['grid'], by = ['suspend'] } }";
    let grid = Grid::builder().with_nodes(0).with_policy(policy).start_grid();
    let (site, low_priority_barrier, high_priority_barrier) =
        (grid.get_site(1), grid.create_barrier("low"), grid.create_barrier("high"));
    site.add_node("gpu", &["--cpus", "2", "--mem", "8gb", "--gpus", "1"]);
    let victim =
        site.submit_job(&["-l", "select=1:ncpus=2:ngpus=1"], &low_priority_barrier.to_string());
    site.wait_until_running(&victim);
    site.wait_until_running(&site.submit_job(&["-q", "local"], &high_priority_barrier.to_string()));
    site.wait_for_state(&victim, JobState::Suspended);

    // One CPU is free, and the GPU is allocated but idle.
    let competing_job = site.submit_job(&["-q", "local", "-l", "select=1:ngpus=1"], "true");
    site.wait_for_pending_reason(&competing_job, "ngpus");
    for barrier in &[high_priority_barrier, low_priority_barrier] {
        barrier.release_jobs();
    }
    assert_eq!(
        [&victim, &competing_job].map(|id| wait_for_exit_status_and_run_count(site, id)),
        [(Some(0), 1); 2]
    );
}

#[test]
fn preemption_selects_cheapest_victim_outside_reservations() {
    let policy =
        "queues.local = { priority = 1, preempt = { queues = ['grid'], by = ['suspend'] } }";
    let grid = Grid::builder().with_cpus(4).with_policy(policy).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("all"));
    let reservation_output =
        site.build_command("pbs_rsub", &["-D", "3600", "-l", "select=1:ncpus=1"]).expect_success();
    let start_job = |queue: &str, ncpus: u32| {
        let request = format!("ncpus={ncpus},walltime=600");
        let id = site.submit_job(&["-q", queue, "-l", &request], &barrier.to_string());
        site.wait_until_running(&id);
        id
    };
    let jobs = [
        start_job(reservation_output.split('.').next().unwrap(), 1),
        start_job("grid", 2),
        start_job("grid", 1),
    ];
    let get_suspended_flags =
        || jobs.each_ref().map(|id| site.get_job(id).state == JobState::Suspended);
    start_job("local", 1);
    assert_eq!(get_suspended_flags(), [false, false, true]);
    start_job("local", 2);
    site.wait_for_pending_reason(
        &site.submit_job(&["-q", "local", "-l", "walltime=600"], "true"),
        "Not Running",
    );
    assert_eq!(get_suspended_flags(), [false, true, true]);
}

#[test]
fn suspended_job_and_advance_reservation_cannot_overlap() {
    let policy =
        "queues.local = { priority = 1, preempt = { queues = ['grid'], by = ['suspend'] } }";
    let grid = Grid::builder().with_cpus(2).with_policy(policy).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("all"));
    let victim = site.submit_job(&["-l", "ncpus=2,walltime=1:00:00"], &barrier.to_string());
    site.wait_until_running(&victim);
    site.wait_until_running(
        &site.submit_job(&["-q", "local", "-l", "walltime=120"], &barrier.to_string()),
    );
    site.wait_for_state(&victim, JobState::Suspended);

    let build_reserve_command = |start: &str| {
        site.build_shell_command(&format!(
            "pbs_rsub -R $(date -d '{start}' +%Y%m%d%H%M) -D 36000 -l select=1:ncpus=2"
        ))
    };
    assert!(
        build_reserve_command("30 minutes")
            .expect_failure()
            .contains("the nodes are unavailable at the requested start time")
    );
    build_reserve_command("2 hours").expect_success();
    let error_message = site.build_command("qextend", &[&victim, "2:00:00"]).expect_failure();
    assert!(error_message.contains("would cross an advance reservation"), "{error_message}");
    site.build_command("qextend", &[&victim, "10:00"]).expect_success();
}

#[test]
fn remote_job_is_requeued_by_preemption_only_if_rerunnable() {
    let grid = start_preemption_grid(Grid::builder(), "'requeue'");
    let (origin, executor, first_barrier, second_barrier) = (
        grid.get_site(1),
        grid.get_site(2),
        grid.create_barrier("first"),
        grid.create_barrier("second"),
    );
    let non_rerunnable_job = origin.submit_job(&["-r", "n"], &first_barrier.to_string());
    origin.wait_until_running(&non_rerunnable_job);
    let local_job = executor.submit_job(&["-q", "local"], "true");
    executor.wait_for_pending_reason(&local_job, "free nodes");
    first_barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(origin, &non_rerunnable_job), (Some(0), 1));
    executor.wait_for_completion(&local_job);

    let remote_job = origin.submit_job(&[], &second_barrier.to_string());
    let dependent_job = origin.submit_job(&["-W", &format!("depend=afterok:{remote_job}")], "true");
    second_barrier.wait_for_arrivals(1);
    let third_barrier = grid.create_barrier("third");
    executor.wait_until_running(&executor.submit_job(&["-q", "local"], &third_barrier.to_string()));
    assert!(!is_alive(second_barrier.read_shell_pids()[0]));
    let requeued_status = origin.wait_for_state(&remote_job, JobState::Queued);
    assert!(has_event(&requeued_status, "at site2 it was preempted"), "{requeued_status:#?}");

    origin.build_hansa_command(&["node", "resume", "site1-n1"]).expect_success();
    second_barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(origin, &remote_job), (Some(0), 2));
    assert_eq!(origin.get_job(&remote_job).exec_site.unwrap(), "site1");
    assert_eq!(wait_for_exit_status_and_run_count(origin, &dependent_job), (Some(0), 1));
}

#[test]
fn remote_job_restarts_from_checkpoint_without_shared_filesystem() {
    let grid = start_preemption_grid(Grid::builder().without_shared_files(), "'checkpoint'");
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("count"));
    let remote_job = origin.submit_job(
        &[CHECKPOINT_SIGNAL_OPTIONS, ["-W", "sandbox=PRIVATE"]].concat(),
        &build_counter_script(&barrier),
    );
    let checkpoint_directory = origin.get_work_directory().join(format!("{remote_job}.CK"));
    for attempt in 1..=2 {
        barrier.wait_for_arrivals(attempt);
        assert_eq!(
            wait_for_exit_status_and_run_count(
                executor,
                &executor.submit_job(&["-q", "local"], "true")
            ),
            (Some(0), 1)
        );
    }
    barrier.wait_for_arrivals(3);
    assert_eq!(std::fs::read_to_string(checkpoint_directory.join("saved/count")).unwrap(), "1\n");
    barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(origin, &remote_job), (Some(0), 3));
    assert_eq!(origin.read_job_stdout(&remote_job), "1\n2\n3\n");
    assert!(has_event(&origin.get_job(&remote_job), "at site2 it was checkpointed"));
    assert!(
        !checkpoint_directory.exists(),
        "the checkpoint directory must be removed after success"
    );
}

#[test]
fn failed_checkpoint_keeps_job_running_until_next_preempt_mode() {
    let grid = start_preemption_grid(
        Grid::builder().with_policy("execution.checkpoint.timeout = '1s'"),
        "'checkpoint'",
    );
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("guest"));
    let remote_job =
        origin.submit_job(&CHECKPOINT_SIGNAL_OPTIONS, &format!("trap : USR1; {barrier}"));
    barrier.wait_for_arrivals(1);
    let local_job = executor.submit_job(&["-q", "local"], "true");
    let job = origin.wait_for_job(&remote_job, |job| {
        has_event(job, "checkpoint failed: the checkpoint operation timed out after 00:00:01")
    });
    assert_eq!(job.state, JobState::Running);
    executor.wait_for_pending_reason(&local_job, "free nodes");
    assert!(is_alive(barrier.read_shell_pids()[0]));

    executor.merge_policy("queues.local.preempt.by = ['checkpoint', 'requeue']");
    assert_eq!(wait_for_exit_status_and_run_count(executor, &local_job), (Some(0), 1));
    barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(origin, &remote_job), (Some(0), 2));
}

#[test]
fn shell_with_exit_trap_does_not_turn_checkpoint_into_job_failure() {
    let grid = start_preemption_grid(Grid::builder(), "'checkpoint'");
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    for (name, expected_event) in [("saves", "checkpointed"), ("deaf", "preempted")] {
        let barrier = grid.create_barrier(name);
        let body =
            if name == "saves" { build_counter_script(&barrier) } else { barrier.to_string() };
        let program = origin.write_file(name, &format!("#!/bin/sh\n{body}"));
        let remote_job = origin.submit_job(
            &CHECKPOINT_SIGNAL_OPTIONS,
            &format!("#!/bin/bash\ntrap : EXIT\n{program}"),
        );
        barrier.wait_for_arrivals(1);
        executor.wait_for_completion(&executor.submit_job(&["-q", "local"], "true"));
        barrier.release_jobs();
        assert_eq!(wait_for_exit_status_and_run_count(origin, &remote_job), (Some(0), 2));
        assert!(has_event(&origin.get_job(&remote_job), expected_event));
    }
}

#[test]
fn oversized_or_symlinked_checkpoint_is_not_used() {
    let builder = Grid::builder().without_shared_files().with_policy("execution.staging_quota = 1");
    let grid = start_preemption_grid(builder, "'checkpoint'");
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("count"));
    let remote_job = origin.submit_job(
        &[CHECKPOINT_SIGNAL_OPTIONS, ["-W", "sandbox=PRIVATE"]].concat(),
        &build_counter_script(&barrier),
    );
    barrier.wait_for_arrivals(1);
    origin.build_command("qhold", &[&remote_job]).expect_success();
    let job =
        origin.wait_for_job(&remote_job, |job| has_event(job, "larger than the staging quota"));
    assert_eq!(job.state, JobState::Running);
    barrier.release_jobs();

    std::os::unix::fs::symlink(
        grid.get_directory(),
        executor.get_work_directory().join("1.site2.CK"),
    )
    .unwrap();
    let symlink_job = executor.submit_job(&CHECKPOINT_SIGNAL_OPTIONS, "true");
    let error = executor.wait_for_job(&symlink_job, |job| job.error.is_some()).error.unwrap();
    assert!(error.contains("not a directory owned by the job's user"), "{error}");
}

#[test]
fn qhold_does_not_resume_suspended_job() {
    let grid = start_preemption_grid(Grid::builder(), "'suspend'");
    let (origin, executor, counter_barrier, local_barrier) = (
        grid.get_site(1),
        grid.get_site(2),
        grid.create_barrier("count"),
        grid.create_barrier("owner"),
    );
    let remote_job =
        origin.submit_job(&CHECKPOINT_SIGNAL_OPTIONS, &build_counter_script(&counter_barrier));
    counter_barrier.wait_for_arrivals(1);
    let id = executor.submit_job(&["-q", "local"], &local_barrier.to_string());
    origin.wait_for_state(&remote_job, JobState::Suspended);
    origin.build_command("qhold", &[&remote_job]).expect_success();
    executor
        .wait_for_job(&id, |job| job.usage.as_ref().is_some_and(|usage| usage.walltime_s >= 1.0));
    assert!(is_stopped(counter_barrier.read_shell_pids()[0]));
    local_barrier.release_jobs();
    assert!(has_event(&origin.wait_for_state(&remote_job, JobState::Held), "checkpointed"));
}

#[test]
fn qhold_checkpoints_with_site_commands_and_qrls_restarts() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("count"));
    let output = site.build_qsub_command(&["-c", "s", "-r", "n"], "true").capture_output();
    assert!(output.stderr.contains("requires a rerunnable job"), "{}", output.stderr);

    // The checkpoint and restart commands preserve the job's file in TMPDIR, which is new for each
    // attempt.
    let checkpoint_script = site.write_file(
        "save",
        "#!/bin/sh\nkill -0 \"$HANSA_PID\" && cp \"$TMPDIR/count\" \"$HANSA_CHECKPOINT_DIR\"",
    );
    let restart_script = site.write_file(
        "restart",
        "#!/bin/sh\ncp \"$HANSA_RESTART_DIR/count\" \"$TMPDIR\" && exec \"$@\"",
    );
    let script = format!(
        "[ -e $TMPDIR/count ] || {{ echo start; echo 41 >$TMPDIR/count; }}; {barrier}; cat $TMPDIR/count"
    );
    site.merge_policy(
        "execution.checkpoint = { command = ['/bin/false'], restart = ['/bin/false'] }",
    );
    let failed_checkpoint_job = site.submit_job(&["-c", "s"], &script);
    barrier.wait_for_arrivals(1);
    site.build_command("qhold", &[&failed_checkpoint_job]).expect_success();
    site.wait_for_job(&failed_checkpoint_job, |job| {
        has_event(job, "checkpoint command failed: the command exited with code 1")
    });

    site.merge_policy(&format!(
        "execution.checkpoint = {{ command = ['{checkpoint_script}'], restart = ['{restart_script}'] }}"
    ));
    let id = site.submit_job(&["-c", "s"], &script);
    barrier.wait_for_arrivals(2);
    site.build_command("qhold", &[&id]).expect_success();
    site.wait_for_state(&id, JobState::Held);
    assert!(!is_alive(barrier.read_shell_pids()[1]));
    site.build_command("qrls", &[&id]).expect_success();
    barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(site, &id), (Some(0), 2));
    assert_eq!(site.read_job_stdout(&id), "start\n41\n");
    assert_eq!(wait_for_exit_status_and_run_count(site, &failed_checkpoint_job), (Some(0), 1));
}

#[test]
fn rerun_job_restarts_from_last_periodic_checkpoint() {
    let grid = Grid::builder().with_policy("execution.checkpoint.min_interval = '1s'").start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("count"));
    let id = site.submit_job(
        &[CHECKPOINT_SIGNAL_OPTIONS, ["-c", "w=1s"]].concat(),
        &build_counter_script(&barrier),
    );
    assert_eq!(site.get_qstat_attributes(&id)["Checkpoint"], "w=00:00:01");
    barrier.wait_for_arrivals(1);
    let count_path = site.get_work_directory().join(format!("{id}.CK/saved/count"));
    wait_until("the checkpoint is written", || {
        std::fs::read_to_string(&count_path).is_ok_and(|contents| contents == "1\n")
    });
    assert_eq!(
        barrier.read_arrived_job_ids().len(),
        1,
        "the job must keep running after the checkpoint"
    );

    site.build_command("qrerun", &[&id]).expect_success();
    barrier.wait_for_arrivals(2);
    barrier.release_jobs();
    assert_eq!(wait_for_exit_status_and_run_count(site, &id), (Some(0), 2));
    assert_eq!(site.read_job_stdout(&id), "1\n2\n3\n");
}

#[test]
fn suspended_job_does_not_resume_into_maintenance_window() {
    let policy =
        "queues.urgent = { priority = 1, preempt = { queues = ['grid'], by = ['suspend'] } }";
    let grid = Grid::builder().with_cpus(2).with_policy(policy).start_grid();
    let (site, low_priority_barrier, high_priority_barrier) =
        (grid.get_site(1), grid.create_barrier("low"), grid.create_barrier("high"));
    let [non_rerunnable_job, rerunnable_job] = ["n", "y"].map(|rerunnable| {
        site.submit_job(
            &["-r", rerunnable, "-l", "walltime=1:00:00"],
            &low_priority_barrier.to_string(),
        )
    });
    low_priority_barrier.wait_for_arrivals(2);
    let urgent_job = site.submit_job(
        &["-q", "urgent", "-l", "ncpus=2,walltime=60"],
        &high_priority_barrier.to_string(),
    );
    site.wait_until_running(&urgent_job);

    let output = site
        .build_hansa_command(&["node", "maintenance", "site1-n1", "--from", "+30m"])
        .expect_success();
    assert!(output.contains(&non_rerunnable_job), "{output}");
    assert!(has_event(&site.wait_for_state(&rerunnable_job, JobState::Queued), "preempted"));
    high_priority_barrier.release_jobs();
    low_priority_barrier.release_jobs();
    site.wait_for_completion(&urgent_job);
    site.wait_for_completion(&site.submit_job(&["-l", "ncpus=2,walltime=60"], "true"));
    assert_eq!(site.get_job(&non_rerunnable_job).state, JobState::Suspended);

    site.build_hansa_command(&["node", "maintenance", "site1-n1", "--clear"]).expect_success();
    assert_eq!(wait_for_exit_status_and_run_count(site, &non_rerunnable_job), (Some(0), 1));
    assert_eq!(wait_for_exit_status_and_run_count(site, &rerunnable_job), (Some(0), 2));
}

#[test]
fn suspended_multi_node_job_can_be_deleted() {
    let policy = "queues.urgent = { priority = 1, preempt.queues = ['grid'] }";
    let grid = Grid::builder().with_nodes(2).with_cpus(1).with_policy(policy).start_grid();
    let (site, low_priority_barrier, high_priority_barrier) =
        (grid.get_site(1), grid.create_barrier("low"), grid.create_barrier("high"));
    let multi_node_job = site.submit_job(
        &["-l", "select=2,place=scatter"],
        &format!(
            "pbsdsh -n 1 -- sh -c \"{}\"",
            low_priority_barrier.to_string().replace('"', "\\\"").replace('$', "\\$")
        ),
    );
    low_priority_barrier.wait_for_arrivals(1);
    site.wait_until_running(
        &site.submit_job(&["-q", "urgent"], &high_priority_barrier.to_string()),
    );
    site.wait_for_state(&multi_node_job, JobState::Suspended);
    wait_until("the process on the secondary node is stopped", || {
        is_stopped(low_priority_barrier.read_shell_pids()[0])
    });
    site.build_command("qdel", &[&multi_node_job]).expect_success();
    site.wait_for_completion(&multi_node_job);
    assert!(!is_alive(low_priority_barrier.read_shell_pids()[0]));
}

#[test]
fn checkpoint_saves_and_restores_sandbox_files() {
    for builder in [Grid::builder(), Grid::builder().without_shared_files()] {
        let grid = start_preemption_grid(
            builder.with_policy("execution.checkpoint.min_interval = '1s'"),
            "'requeue'",
        );
        let (site, barrier) = (grid.get_site(1), grid.create_barrier("count"));
        site.write_file("sum", "0\n");
        let options = ["-W", "stagein=sum@localhost:sum", "-W", "stageout=sum@localhost:sum"];
        let script = build_counter_script(&barrier).replace("echo $n; done", "echo $n >>sum; done");
        let id = site.submit_job(
            &[&CHECKPOINT_SIGNAL_OPTIONS[..], &["-c", "w=1s"], &options].concat(),
            &script,
        );
        barrier.wait_for_arrivals(1);
        let find_command =
            format!("find {} -path '*/saved/*' -name count", grid.get_directory().display());
        wait_until("the checkpoint is written", || {
            !site.build_shell_command(&find_command).capture_output().stdout.is_empty()
        });

        site.build_command("qrerun", &[&id]).expect_success();
        barrier.wait_for_arrivals(2);
        barrier.release_jobs();
        assert_eq!(wait_for_exit_status_and_run_count(site, &id), (Some(0), 2));
        assert_eq!(site.read_file("sum"), "0\n1\n2\n3\n");
    }
}
