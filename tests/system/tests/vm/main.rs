//! Jobs and clusters in real VMs, booted from an image built by `deploy/images/build-tiny`.

mod clusters;
mod failures;
mod jobs;
mod suspend;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use hansa_tests::json::NodeState;
use hansa_tests::{Daemon, Site, TestCommand, get_binary_path, wait_until};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// Directory of the built image. It is next to the binary, in a directory that the test runner
/// removes.
static IMAGE_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = get_binary_path().with_file_name("image");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/images/build-tiny");
    TestCommand::new(script).arg(&dir).arg(get_binary_path()).expect_success();
    dir
});

/// The VM images of one test. Their QEMU processes have `process_tag` in their arguments, which
/// distinguishes them from others on the host.
struct TestImages {
    process_tag: String,
}

impl TestImages {
    fn new() -> Self {
        static NEXT_TAG_NUMBER: AtomicU32 = AtomicU32::new(0);
        Self {
            process_tag: format!(
                "hansa-{}-{}.",
                std::process::id(),
                NEXT_TAG_NUMBER.fetch_add(1, Ordering::Relaxed)
            ),
        }
    }

    /// Returns a policy with two images: `tiny` has a guest agent, and `shell` has a console shell.
    /// It selects emulation to skip the time spent probing KVM.
    fn build_policy(&self) -> String {
        let dir = IMAGE_DIRECTORY.display();
        let files =
            format!("disk = '{dir}/disk'\nkernel = '{dir}/kernel'\ninitrd = '{dir}/initrd'");
        let shell_settings = "agent = false\nappend = 'console=ttyS0 quiet panic=-1 hansa.shell'";
        let tiny_table = self.format_image_table("tiny", &files);
        format!("execution.vm.accelerator = 'tcg'\n{tiny_table}")
            + &self.format_image_table("shell", &format!("{files}\n{shell_settings}"))
    }

    fn format_image_table(&self, name: &str, keys: &str) -> String {
        format!(
            "[execution.vm.images.{name}]\narguments = ['-name', '{}']\n{keys}\n",
            self.process_tag
        )
    }

    /// Returns the process id of each QEMU process of this test.
    fn list_qemu_pids(&self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").expect("failed to list /proc").flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let read_command_line =
            |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        pids.filter(|pid| read_command_line(*pid).contains(&self.process_tag)).collect()
    }

    fn wait_for_all_vms_to_exit(&self) {
        wait_until("all QEMU processes have exited", || self.list_qemu_pids().is_empty());
    }

    /// Adds the images to the policy of `site`, and adds one node with cgroups, two CPUs and `mem`
    /// of memory.
    fn add_vm_host(&self, site: &Site, mem: &str) -> Daemon {
        site.merge_policy(&self.build_policy());
        let agent = site.add_node("host", &["--cpus", "2", "--mem", mem]);
        site.wait_for_node("host", |node| {
            node.state == NodeState::Free && node.resources.contains_key("image")
        });
        agent
    }
}

/// Waits until the running job `id` has written `text`, and returns its output so far.
fn wait_for_output(site: &Site, id: &str, text: &str) -> String {
    site.wait_until_running(id);
    hansa_tests::wait_for_value(&format!("{id} writes {text}"), || {
        Some(site.build_hansa_command(&["logs", id]).capture_output().stdout)
            .filter(|output| output.contains(text))
    })
}

fn kill_process(pid: u32) {
    send_signal(pid, Signal::SIGKILL);
}

fn send_signal(pid: u32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid.cast_signed()), signal)
        .expect("failed to send signal to process pid");
}
