//! Validation, planning and display of VM images and clusters. QEMU is replaced by `/bin/false`;
//! the `vm` system suite tests real guests.

use hansa_tests::json::{JobState, NodeState, VirtualCluster, VirtualMachine, VmState};
use hansa_tests::{Grid, Site};

const POLICY: &str = "
    execution.kill_grace = '1s'
    execution.vm.qemu = '/bin/false'
    execution.vm.boot_time = '10m'
    execution.vm.copy_time = '1m'
    execution.vm.images.small.kernel = '/bin/sh'
    execution.vm.images.bare = { kernel = '/bin/sh', agent = false }
    execution.vm.images.absent.kernel = '/nowhere/kernel'
";

fn add_vm_host(grid: &Grid) -> &Site {
    let site = grid.get_site(1);
    site.add_node("host", &["--bare", "--cpus", "2", "--mem", "2gb"]);
    site.wait_for_node("host", |node| {
        node.state == NodeState::Free && node.resources.contains_key("image")
    });
    site
}

fn split_arguments(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn vm_job_with_unsupported_option_is_rejected() {
    let grid = Grid::builder().with_nodes(0).with_policy(POLICY).start_grid();
    let site = add_vm_host(&grid);
    let resources = site.get_node("host").resources;
    assert_eq!([&resources["image"], &resources["vm_system"]], ["small", "bare,small"]);
    for (options, cause) in [
        ("-l image=absent", "no node has image=absent (the images are small)"),
        ("-l image=bare", "no node has image=bare"),
        ("-l image=/etc/passwd", "is not a valid image name"),
        ("-l select=1:image=^small", "is not a valid image name"),
        ("-l select=2:image=small", "exactly one chunk"),
        ("-l image=small,ngpus=1", "cannot request GPUs"),
        (
            "-l select=1:image=small:scratch_local=1mb",
            "scratch_local: a job in a virtual machine cannot request scratch",
        ),
        ("-l image=small -W checkpoint_signal=USR1", "cannot be checkpointed"),
        (
            "-l image=small -W stagein=/tmp/in@localhost:/data",
            "stagein: a job in a virtual machine stages only",
        ),
        (
            "-l image=small -W stageout=a/../../out@localhost:/data",
            "stages only within its sandbox",
        ),
        ("-l vm_system=bare", "only `hansa cluster` can create cluster VMs"),
        ("-l vm_cluster=R1", "specify the cluster's queue"),
        // The request plus the VM memory overhead exceeds the node's memory.
        ("-l image=small,mem=2gb", "2496mb"),
    ] {
        let error_message =
            site.build_qsub_command(&split_arguments(options), "true").expect_failure();
        assert!(error_message.contains(cause), "{options}: {error_message}");
    }
    let output = site
        .build_qsub_command(&split_arguments("-h -l image=SMALL -d /tmp"), "true")
        .capture_output();
    assert!(output.stderr.contains("a virtual machine has no /tmp"), "{}", output.stderr);
}

#[test]
fn planner_includes_vm_boot_time() {
    let grid = Grid::builder().with_nodes(0).with_policy(POLICY).start_grid();
    let site = add_vm_host(&grid);
    site.build_hansa_command(&split_arguments("node maintenance host --from +30m --until +2h"))
        .expect_success();
    let long_vm_job = site.submit_job(&split_arguments("-l image=small,walltime=25:00"), "true");
    let host_job = site.submit_job(&split_arguments("-l walltime=25:00"), "true");
    assert_eq!(site.wait_for_completion(&host_job).exit_status, Some(0));
    site.wait_for_pending_reason(&long_vm_job, "maintenance");

    let short_vm_job = site.submit_job(&split_arguments("-l image=small,walltime=15:00"), "true");
    site.wait_for_job(&short_vm_job, |job| {
        job.events
            .iter()
            .any(|event| event.text.contains("QEMU failed: the process exited with code 1"))
    });
    assert_eq!(site.get_job(&long_vm_job).state, JobState::Queued);
}

#[test]
fn cluster_creates_reservation_with_one_job_per_vm() {
    let grid = Grid::builder().with_nodes(0).with_policy(POLICY).start_grid();
    let site = add_vm_host(&grid);
    let build_create_command = |options| {
        site.build_hansa_command(&split_arguments(
            "cluster create --for 1h --start +1h --mem 256mb",
        ))
        .args(&split_arguments(options))
    };
    for (options, cause) in [
        ("--image large", "there is no image \"large\"; this site has absent, bare, small"),
        ("--image absent", "no node has"),
        ("--image small --network vxlan", "there is no network \"vxlan\"; this site has none"),
        ("--image small -n 0", "at least 1 VM"),
        ("--image small -n 2000", "the limit is 1024"),
        ("--image small -n 2", "needs a node of its own"),
    ] {
        let error_message = build_create_command(options).expect_failure();
        assert!(error_message.contains(cause), "{options}: {error_message}");
    }

    let agentless_cluster: VirtualCluster =
        build_create_command("--image bare -n 2 --users ann,bob -N class --json")
            .parse_json_output();
    let id = agentless_cluster.reservation.queue.as_str();
    assert!(
        build_create_command("--image small").expect_failure().contains("reservation rejected")
    );
    assert!(
        site.build_qsub_command(&["-q", id], "true")
            .expect_failure()
            .contains("has no agent and accepts no jobs")
    );
    assert!(
        site.build_hansa_command(&["cluster", "console", id, "3"])
            .expect_failure()
            .contains("has VMs 1 to 2")
    );
    assert!(
        site.build_hansa_command(&["cluster", "console", id])
            .expect_failure()
            .contains("VM 1 is not running")
    );
    assert!(
        site.build_command("qalter", &["-l", "walltime=5", &agentless_cluster.machines[0].job])
            .expect_failure()
            .contains("hansa cluster")
    );
    site.get_server(1).kill_process();
    site.get_server(1).start_process();
    site.wait_for_node("host", |node| node.state == NodeState::Free);
    let vms: Vec<VirtualMachine> =
        site.build_hansa_command(&["cluster", "list", id, "--json"]).parse_json_output();
    let actual: Vec<_> = vms.iter().map(|vm| (vm.number, vm.node.as_str(), vm.state)).collect();
    assert_eq!(actual, [(1, "host", VmState::Waiting), (2, "host", VmState::Waiting)]);
    let listing = site.build_hansa_command(&["cluster", "list"]).expect_success();
    assert!(
        ["class", "ann, bob", "console", "0/2"].iter().all(|expected| listing.contains(expected)),
        "{listing}"
    );
    site.build_hansa_command(&["cluster", "delete", id]).expect_success();
    assert!(site.wait_for_completion(&vms[1].job).comment.unwrap().contains("was deleted"));

    let cluster_queue = build_create_command("--image small").expect_success();
    let build_submit_command = |options| {
        site.build_qsub_command(
            &[&["-q", cluster_queue.trim()], &split_arguments(options)[..]].concat(),
            "true",
        )
    };
    assert!(
        build_submit_command("-l mem=300mb")
            .expect_failure()
            .contains("has VMs of ncpus=1:mem=256mb")
    );
    assert!(
        build_submit_command("-l image=bare,mem=9mb").expect_failure().contains("runs image small")
    );
    let id = build_submit_command("-l image=small,mem=256mb").expect_success();
    site.build_command("qmove", &["local", id.trim()]).expect_success();
    assert_eq!(site.wait_for_completion(id.trim()).exit_status, Some(0));
}

#[test]
fn invalid_vm_policy_is_rejected_with_line_number() {
    let grid = Grid::builder().with_nodes(0).start_grid();
    for (keys, cause) in [
        ("images.a.disk = 'a.raw'", "must be absolute"),
        ("images.a.agent = false", "needs a `disk`, a `kernel`, or both"),
        ("images.a = { disk = '/a', initrd = '/b' }", "needs a `kernel`"),
        ("images.a = { disk = '/a', append = 'quiet' }", "needs a `kernel`"),
        ("images.a = { disk = '/a', virtio = false }", "an agent needs virtio"),
        ("images = { a.disk = '/a', A.disk = '/b' }", "differs only in case"),
        ("images.'a,b'.disk = '/a'", "is not a valid image name"),
        ("mem_overhead = 384", "must be 256mb or more"),
        ("boot_time = 0", "at least 1 second"),
        ("vxlan.interfaces = []", "needs an interface"),
        ("bridges.'br 0' = ['*']", "a bridge cannot have this name"),
        ("bridges.br0 = ['!ann']", "allows no user"),
    ] {
        let error_message = grid
            .get_site(1)
            .build_apply_policy_command(&format!("[execution.vm]\n{keys}\n"))
            .expect_failure();
        assert!(
            error_message.contains("line 2") && error_message.contains(cause),
            "{keys}: {error_message}"
        );
    }
}
