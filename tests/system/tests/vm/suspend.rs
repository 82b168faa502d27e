//! Preemption by suspending a whole VM.

use hansa_tests::Grid;
use hansa_tests::json::JobState;

use crate::{TestImages, wait_for_output};

/// A script whose output, disk contents and memory reveal any lost or repeated work.
const COUNTER_SCRIPT: &str = r#"
    secret=$(cat /proc/sys/kernel/random/uuid); echo $secret > note; sync
    trap 'over=1' USR1
    count=0
    while [ -z "$over" ]; do count=$((count + 1)); echo $count; done
    echo 3 > /proc/sys/vm/drop_caches
    [ "$(cat note)" = "$secret" ] && date +%s >&2
"#;

#[test]
#[ignore = "needs tests/system/run"]
fn suspended_vm_job_completes_after_urgent_job_uses_whole_node() {
    let policy = "[queues.urgent]\npriority = 10\npreempt = { guests = true, by = ['suspend'] }";
    let (grid, images) = (
        Grid::builder().with_cgroups().with_sites(2).with_nodes(0).with_policy(policy).start_grid(),
        TestImages::new(),
    );
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    origin.add_node("login", &["--cpus", "0"]);
    let agent = images.add_vm_host(executor, "600mb");
    origin.wait_for_peer("site2", |site| !site.images.is_empty());
    let id = origin.submit_job(&["-l", "image=tiny,mem=64mb"], COUNTER_SCRIPT);
    wait_for_output(origin, &id, "\n100\n");
    let submit_urgent_job =
        |script: String| executor.submit_job(&["-q", "urgent", "-l", "ncpus=2,mem=600mb"], &script);

    let mut resume_time = 0;
    for round in ["first", "second"] {
        let barrier = grid.create_barrier(round);
        let urgent_job = submit_urgent_job(barrier.to_string());
        barrier.wait_for_arrivals(1);
        assert!(images.list_qemu_pids().is_empty(), "QEMU must exit to release the VM's memory");
        assert_eq!(executor.get_node("host").used_mem_bytes, 600 << 20);
        origin.wait_for_state(&id, JobState::Suspended);
        if round == "second" {
            agent.kill_process();
            agent.start_process();
        }
        let line_count =
            origin.build_hansa_command(&["logs", &id]).capture_output().stdout.lines().count();
        barrier.release_jobs();
        resume_time = executor.wait_for_completion(&urgent_job).finished.unwrap().0.as_second();
        origin.wait_for_state(&id, JobState::Running);
        wait_for_output(origin, &id, &format!("\n{}\n", line_count + 500));
    }

    origin.build_command("qsig", &["-s", "USR1", &id]).expect_success();
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count), (Some(0), 1), "{job:#?}");
    assert!(
        (1..)
            .zip(origin.read_job_stdout(&id).lines())
            .all(|(count, line)| line == count.to_string())
    );
    assert!(
        origin.read_job_stderr(&id).trim().parse::<i64>().unwrap() >= resume_time,
        "the guest clock must be updated on resume"
    );

    // A VM whose job is deleted while it is suspended is never restored.
    let id = origin.submit_job(&["-l", "image=tiny,mem=64mb"], "echo here; sleep 600");
    wait_for_output(origin, &id, "here");
    let barrier = grid.create_barrier("third");
    submit_urgent_job(barrier.to_string());
    barrier.wait_for_arrivals(1);
    origin.build_command("qdel", &[&id]).expect_success();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(265));
    assert_eq!((origin.read_job_stdout(&id).as_str(), images.list_qemu_pids()), ("here\n", vec![]));
}

#[test]
#[ignore = "needs tests/system/run"]
fn vm_that_cannot_be_saved_keeps_running_and_keeps_allocation() {
    let policy =
        "[queues.urgent]\npriority = 10\npreempt = { queues = ['grid'], by = ['suspend'] }";
    let (grid, images) = (
        Grid::builder().with_cgroups().with_nodes(0).with_policy(policy).start_grid(),
        TestImages::new(),
    );
    let site = grid.get_site(1);
    images.add_vm_host(site, "600mb");
    // QEMU cannot save the state of an NVMe device.
    site.merge_policy("execution.vm.images.tiny.arguments = ['-device', 'nvme,serial=1']");
    let script = "trap 'echo on; exit' USR1; echo here; sleep 600 & wait";
    let id = site.submit_job(&["-l", "image=tiny,mem=64mb"], script);
    wait_for_output(site, &id, "here");
    let urgent_job = site.submit_job(&["-q", "urgent", "-l", "mem=600mb"], "true");
    site.wait_for_job(&id, |job| {
        job.events.iter().any(|event| event.text.contains("virtual machine cannot be paused"))
    });
    assert_eq!(site.get_job(&urgent_job).state, JobState::Queued);
    site.build_command("qsig", &["-s", "USR1", &id]).expect_success();
    assert_eq!(site.read_job_stdout(&id), "here\non\n");
    assert_eq!(site.wait_for_completion(&urgent_job).exit_status, Some(0));
}
