//! VMs that fail to boot or that crash.

use std::fs;

use hansa_tests::json::{JobState, NodeState};
use hansa_tests::{Grid, get_parent_pid, wait_until};
use nix::sys::signal::Signal;

use crate::{IMAGE_DIRECTORY, TestImages, kill_process, send_signal, wait_for_output};

/// Returns the cgroup directories (v1 or v2) of the VM with process id `qemu_pid`.
fn list_vm_cgroups(qemu_pid: u32) -> Vec<String> {
    let memberships = fs::read_to_string(format!("/proc/{qemu_pid}/cgroup"))
        .expect("the QEMU process must exist");
    let vm_memberships = memberships.lines().filter(|line| line.contains("/vm-"));
    vm_memberships
        .filter_map(|line| {
            Some(format!("/sys/fs/cgroup/{}", line.split_once(':')?.1.replacen(':', "", 1)))
        })
        .collect()
}

#[test]
#[ignore = "needs tests/system/run"]
fn failed_vm_reports_cause_and_releases_resources() {
    let (grid, images) =
        (Grid::builder().with_cgroups().with_nodes(0).start_grid(), TestImages::new());
    let site = grid.get_site(1);
    site.merge_policy(&images.format_image_table(
        "rootless",
        &format!("kernel = '{}/kernel'", IMAGE_DIRECTORY.display()),
    ));
    let agent = images.add_vm_host(site, "2gb");

    let wait_for_error =
        |id: String| site.wait_for_job(&id, |job| job.error.is_some()).error.unwrap();

    let error = wait_for_error(site.submit_job(&["-l", "image=rootless,mem=64mb"], "true"));
    assert!(
        error.contains("image rootless did not boot on host: the VM exited; last console output: "),
        "{error}"
    );
    assert!(error.contains("Unable to mount root fs"), "{error}");
    assert_eq!(site.get_node("host").state, NodeState::Free);

    let start_vm_job = || {
        let id = site.submit_job(&["-r", "n", "-l", "image=tiny,mem=64mb"], "echo here; sleep 600");
        wait_for_output(site, &id, "here");
        (id, images.list_qemu_pids()[0])
    };
    let (id, qemu_pid) = start_vm_job();
    agent.kill_process();
    agent.start_process();
    site.wait_for_job(&id, |job| job.state == JobState::Running && job.unreachable_since.is_none());
    kill_process(qemu_pid);
    let job = site.wait_for_completion(&id);
    assert_eq!((job.exit_status, site.read_job_stdout(&id).as_str()), (Some(265), "here\n"));
    let comment = job.comment.unwrap();
    assert!(
        comment.contains("the job's virtual machine failed: the VM exited; QEMU ended by signal 9"),
        "{comment}"
    );

    let (id, qemu_pid) = start_vm_job();
    let descriptors = fs::read_dir(format!("/proc/{qemu_pid}/fd")).unwrap().flatten();
    let open_files: Vec<_> = descriptors.filter_map(|fd| fs::read_link(fd.path()).ok()).collect();
    let disk = open_files.iter().find(|path| path.starts_with(site.get_directory())).unwrap();
    assert!(disk.to_string_lossy().ends_with(" (deleted)"), "{disk:?} is not unlinked");
    let cgroups = list_vm_cgroups(qemu_pid);
    let count_remaining_cgroups = || cgroups.iter().filter(|dir| fs::exists(dir).unwrap()).count();
    assert!(count_remaining_cgroups() > 0, "{cgroups:?}");
    kill_process(get_parent_pid(qemu_pid));
    assert!(
        site.wait_for_completion(&id)
            .comment
            .unwrap()
            .contains("lost: the supervisor has no record of the launch")
    );
    images.wait_for_all_vms_to_exit();
    wait_until("the VM's cgroups are removed", || count_remaining_cgroups() == 0);

    // The host kills a guest that does not respond to control messages.
    site.merge_policy("execution = { kill_grace = '1s', vm.copy_time = '1s' }");
    let (id, qemu_pid) = start_vm_job();
    send_signal(qemu_pid, Signal::SIGSTOP);
    site.build_command("qdel", &[&id]).expect_success();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(265));
    assert!(images.list_qemu_pids().is_empty());

    site.merge_policy("execution.vm.boot_time = '1s'\nexecution.vm.images.shell.agent = true");
    site.wait_for_node("host", |node| node.resources["image"].contains("shell"));
    let error = wait_for_error(site.submit_job(&["-l", "image=shell,mem=64mb"], "true"));
    assert!(error.contains("the guest agent did not respond within 00:00:01"), "{error}");
    assert!(images.list_qemu_pids().is_empty());
}
