//! Jobs that request a VM image.

use std::fs;

use hansa_tests::json::{VirtualCluster, VmState};
use hansa_tests::{Grid, wait_until};

use crate::{TestImages, wait_for_output};

const SMALL_VM_OPTIONS: [&str; 2] = ["-l", "image=tiny,mem=64mb"];

#[test]
#[ignore = "needs tests/system/run"]
fn remote_job_runs_in_vm_image_and_stages_out_to_origin() {
    let (grid, images) = (
        Grid::builder()
            .with_cgroups()
            .with_sites(2)
            .with_nodes(0)
            .without_shared_files()
            .start_grid(),
        TestImages::new(),
    );
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    origin.add_node("plain", &["--bare"]);
    images.add_vm_host(executor, "2gb");
    executor.merge_policy("execution.vm.accelerator = 'auto'");
    origin.wait_for_peer("site2", |site| site.images == ["tiny"]);
    let error_message = origin.build_qsub_command(&["-l", "image=huge"], "true").expect_failure();
    assert!(
        error_message.contains("site2: no node has image=huge (the images are tiny)"),
        "{error_message}"
    );

    let mut random = fastrand::Rng::with_seed(1);
    let input: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(1 << 20).collect();
    fs::write(origin.get_work_directory().join("input"), &input).unwrap();
    let dir = origin.get_work_directory().display().to_string();
    let staging = format!("stagein=in@localhost:{dir}/input,stageout=out@localhost:{dir}/results");
    let script = "hostname; uname -r | grep -o cloud; echo $PBS_JOBID $COLOUR; echo trouble >&2
        mkdir out; cat in in > out/twice; exit 3";
    let id = origin.submit_job(
        &[&SMALL_VM_OPTIONS[..], &["-W", &staging, "-v", "COLOUR=red"]].concat(),
        script,
    );
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exec_site.as_deref(), job.exit_status), (Some("site2"), Some(3)), "{job:#?}");
    assert_eq!(job.comment.unwrap(), "at site2: exited with code 3");
    assert_eq!(origin.read_job_stdout(&id), format!("tiny\ncloud\n{id} red\n"));
    assert_eq!(origin.read_job_stderr(&id), "trouble\n");
    assert!(
        fs::read(origin.get_work_directory().join("results/twice")).unwrap() == input.repeat(2)
    );

    fs::write(origin.get_work_directory().join("results/spare"), "").unwrap();
    let staging =
        format!("stagein=both@localhost:{dir}/results,stageout=both@localhost:{dir}/pruned");
    let id =
        origin.submit_job(&[&SMALL_VM_OPTIONS[..], &["-W", &staging]].concat(), "rm both/twice");
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(0));
    let entries = fs::read_dir(origin.get_work_directory().join("pruned")).unwrap();
    assert_eq!(entries.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["spare"]);

    let supervisor_log = fs::read_to_string(
        executor.get_daemon("host".into()).get_state_directory().join("state/supervisor.log"),
    )
    .unwrap();
    assert_eq!(
        supervisor_log.contains("machines run on "),
        fs::exists("/dev/kvm").unwrap(),
        "{supervisor_log}"
    );

    let command = origin
        .build_hansa_command(&["run", "--clean-env"])
        .args(&SMALL_VM_OPTIONS)
        .args(&["--", "sh", "-c", "tr a-z A-Z; exit 4"]);
    let output = command.stdin("through a pipe").capture_output();
    assert_eq!(
        (output.code, output.stdout.as_str()),
        (Some(4), "THROUGH A PIPE"),
        "{}",
        output.stderr
    );
    let session_output = origin
        .build_command("qsub", &["-I"])
        .args(&SMALL_VM_OPTIONS)
        .stdin("tty; exit\n")
        .expect_success();
    assert!(session_output.contains("/dev/pts/"), "{session_output}");

    let id = origin.submit_job(
        &SMALL_VM_OPTIONS,
        "trap 'echo tidied; exit' TERM; echo waiting; sleep 600 & wait",
    );
    wait_for_output(origin, &id, "waiting");
    origin.build_command("qdel", &[&id]).expect_success();
    assert_eq!(origin.wait_for_completion(&id).exit_status, Some(271));
    assert_eq!(origin.read_job_stdout(&id), "waiting\ntidied\n");
}

#[test]
#[ignore = "needs tests/system/run"]
fn idle_vm_is_reused_only_by_owner_and_evicted_for_memory() {
    let (grid, images) = (
        Grid::builder().with_cgroups().with_sites(2).with_nodes(0).start_grid(),
        TestImages::new(),
    );
    let (site, peer) = (grid.get_site(1), grid.get_site(2));
    peer.add_node("login", &["--cpus", "0"]);
    images.add_vm_host(site, "1gb");
    peer.wait_for_peer("site1", |site| !site.images.is_empty());
    let script = "cat /proc/sys/kernel/random/boot_id";
    let get_boot_id = |site: &hansa_tests::Site| {
        site.read_job_stdout(&site.submit_job(&SMALL_VM_OPTIONS, script))
    };
    let first_boot_id = get_boot_id(site);
    assert_eq!((first_boot_id.len(), &get_boot_id(site)), (37, &first_boot_id));
    // The peer's job runs under the same account as the earlier jobs but has a different owner.
    assert_ne!(get_boot_id(peer), first_boot_id);
    let qemu_pids = images.list_qemu_pids();
    assert_eq!((qemu_pids.len(), site.get_node("host").used_mem_bytes), (2, 0));

    let count_vms_script = format!(
        "grep -las '{}[.]' /proc/[0-9]*/cmdline | wc -l",
        images.process_tag.trim_end_matches('.')
    );
    let count_vms_during_job = |mem| {
        site.read_job_stdout(&site.submit_job(&["-q", "local", "-l", mem], &count_vms_script))
    };
    assert_eq!(count_vms_during_job("mem=100mb"), "2\n");
    assert_eq!(count_vms_during_job("mem=500mb"), "1\n");
    assert_eq!(count_vms_during_job("mem=1gb"), "0\n");

    site.merge_policy("execution.vm.keep_idle = '1s'");
    assert_ne!(get_boot_id(site), first_boot_id);
    images.wait_for_all_vms_to_exit();
}

#[test]
#[ignore = "needs tests/system/run"]
fn guest_agent_enforces_memory_cpu_and_walltime_with_cgroup_v2() {
    let (grid, images) =
        (Grid::builder().with_cgroups().with_nodes(0).start_grid(), TestImages::new());
    let site = grid.get_site(1);
    images.add_vm_host(site, "2gb");
    let create_arguments = "cluster create --image tiny --ncpus 2 --mem 256mb --for 1h --json";
    let cluster: VirtualCluster =
        site.build_hansa_command(&Vec::from_iter(create_arguments.split(' '))).parse_json_output();
    let queue = cluster.reservation.queue.as_str();
    let submit_job =
        |limits, script| site.submit_job(&["-q", queue, "-j", "oe", "-l", limits], script);

    let over_memory_job =
        submit_job("mem=32mb", "dd if=/dev/zero of=/dev/null bs=100M count=1; sleep 600");
    let script =
        "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); stat -fc %t .; cat cpu.max memory.max
        for _ in 1 2 3; do sh -c 'while :; do :; done' & done; sleep 3";
    let cpu_bound_job = submit_job("ncpus=1,mem=64mb", script);
    assert_eq!(site.wait_for_completion(&over_memory_job).exit_status, Some(-27));
    assert!(site.read_job_stdout(&over_memory_job).contains("=>> PBS: job killed: mem "));
    // The first line is the magic number of the cgroup2 filesystem.
    assert_eq!(site.read_job_stdout(&cpu_bound_job), "63677270\n100000 100000\n67108864\n");
    let usage = site.get_job(&cpu_bound_job).usage.unwrap();
    assert!(usage.cpu_time_s > 0.0 && usage.cpu_time_s < usage.walltime_s * 1.15, "{usage:?}");

    let over_walltime_job = submit_job("mem=32mb,walltime=5", "sleep 600");
    assert_eq!(site.wait_for_completion(&over_walltime_job).exit_status, Some(-29));
    assert!(site.read_job_stdout(&over_walltime_job).contains("=>> PBS: job killed: walltime "));

    // The VM's memory overhead is not available to jobs, so `first_job` and `second_job` do not fit
    // in the VM together.
    let first_job = submit_job("mem=200mb", "echo here; sleep 600");
    let second_job = submit_job("mem=100mb", "true");
    wait_for_output(site, &first_job, "here");
    assert_eq!(site.get_job(&second_job).started, None);
    assert_eq!(images.list_qemu_pids().len(), 1, "all jobs must run in one VM");
    assert_eq!(
        site.build_hansa_command(&["cluster", "list", "--json"])
            .parse_json_output::<Vec<VirtualCluster>>()[0]
            .machines[0]
            .state,
        VmState::Running
    );

    assert!(
        site.build_command("qsig", &[&cluster.machines[0].job])
            .expect_failure()
            .contains("cannot be signalled")
    );
    site.build_hansa_command(&["cluster", "delete", queue]).expect_success();
    assert_eq!(site.wait_for_completion(&first_job).exit_status, Some(271));
    wait_until("the node is free", || site.get_node("host").jobs.is_empty());
    assert!(images.list_qemu_pids().is_empty());
}
