//! Cgroup v2 confinement, tested in a guest VM that has no v1 hierarchy mounted.

use std::fs;

use hansa_system_tests::create_public_directory;
use hansa_tests::{TestCommand, get_binary_path};

/// Builds an initrd from the binary, its libraries and BusyBox, and boots it.
const BOOT_SCRIPT: &str = r#"
    mkdir -p root/bin
    cp /bin/busybox "$0" root/bin
    for library in $(ldd "$0" | grep -o '/[^ ]*'); do cp -L --parents "$library" root; done
    install init.sh root/init
    (cd root && find . | cpio --quiet -o -H newc) > initrd
    kernel=$(ls /boot/vmlinuz-*-cloud-amd64 | tail -n 1)
    exec timeout 600 qemu-system-x86_64 -m 1024 -smp 2 -nographic -no-reboot -nic none \
        -kernel "$kernel" -initrd initrd -append 'console=ttyS0 quiet panic=-1'
"#;

#[test]
#[ignore = "needs tests/system/run"]
fn jobs_are_confined_under_delegated_cgroup() {
    let dir = create_public_directory();
    fs::write(dir.path().join("init.sh"), include_str!("cgroup2/init.sh")).unwrap();
    let boot_command = TestCommand::new("sh")
        .args(&["-ec", BOOT_SCRIPT])
        .arg(get_binary_path())
        .current_dir(dir.path());
    // An emulated guest can exceed the harness's command timeout.
    let output = boot_command.into_command().output().unwrap();
    let console = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let results = console.lines().filter_map(|line| Some(line.split_once("RESULT ")?.1.trim()));
    let [limits, memory, gpus, orphan_processes, remaining_counts, v1_gpus, v1_result] =
        results.collect::<Vec<_>>()[..]
    else {
        panic!("{console}")
    };
    assert_eq!(limits, "limits 0 100000 100000 67108864 /sys/fs/cgroup/service", "{console}");
    assert!(memory.starts_with("memory -27 =>> PBS: job killed: mem "), "{console}");
    assert_eq!(
        [gpus, v1_gpus, v1_result],
        ["gpus 0 0 nvidia1", "gpus 0 0 nvidia1", "v1 1"],
        "{console}"
    );
    assert_eq!([orphan_processes, remaining_counts], ["litter 0", "left 0 0"], "{console}");
}
