//! The Debian packages and `cargo install --git` each install a `hansa` that runs outside the
//! checkout.

use std::path::Path;
use std::process::Command;

use hansa_system_tests::create_public_directory;
use hansa_tests::{TestCommand, get_binary_path};

const REPOSITORY_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn assert_demo_runs(hansa: &Path, dir: &Path) {
    let output = TestCommand::new(hansa).arg("demo").current_dir(dir).expect_success();
    assert!(output.contains("#sign-in=") && output.contains("hello from site2"), "{output}");
}

/// Purges the package and removes its account on drop.
struct InstalledPackageGuard;

impl Drop for InstalledPackageGuard {
    fn drop(&mut self) {
        _ = Command::new("dpkg").args(["--purge", "hansa"]).output();
        _ = Command::new("userdel").arg("hansa").output();
        _ = std::fs::remove_dir("/var/lib/hansa");
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn debian_packages_install_and_run() {
    assert!(!Path::new("/var/lib/hansa").exists(), "/var/lib/hansa already exists on this host");
    let dir = create_public_directory();
    let run_shell = |script: &str| {
        TestCommand::new("sh").args(&["-ec", script]).current_dir(dir.path()).expect_success()
    };
    TestCommand::new(format!("{REPOSITORY_ROOT}/deploy/debian/build"))
        .arg(get_binary_path().parent().unwrap())
        .arg(dir.path())
        .expect_success();
    let _package_guard = InstalledPackageGuard;
    run_shell("dpkg --install hansa_*.deb");
    assert_demo_runs(Path::new("/usr/bin/hansa"), dir.path());
    assert!(
        run_shell("runuser -u hansa -- hansa init brno --operator root").contains("Made site brno")
    );
    run_shell("rm -r /var/lib/hansa/*");
    run_shell("systemd-analyze verify --man=no /lib/systemd/system/hansa-*.service");
    run_shell(
        "systemd-analyze security --offline=true --threshold=20 /lib/systemd/system/hansa-server.service",
    );

    // Extract instead of installing: another scheduler may own the PBS command names on this host,
    // and dpkg may be configured to exclude man pages.
    run_shell("dpkg --extract hansa_*.deb tree; dpkg --extract hansa-pbs_*.deb tree");
    assert!(run_shell("tree/usr/bin/qstat --version").contains("Hansa"));
    assert!(run_shell("man -M tree/usr/share/man hansa-node-maintenance").contains("--until"));
    assert!(run_shell("man -M tree/usr/share/man qsub").contains("resource_list"));
    let completion_script = ". tree/usr/share/bash-completion/completions/hansa
        COMP_WORDS=(hansa doc) COMP_CWORD=1; _hansa hansa doc hansa; echo ${COMPREPLY[*]}";
    assert_eq!(
        TestCommand::new("bash")
            .args(&["-c", completion_script])
            .current_dir(dir.path())
            .expect_success(),
        "doctor\n"
    );
}

#[test]
#[ignore = "needs tests/system/run"]
fn cargo_install_from_git_url_produces_working_binary() {
    let (dir, root) =
        (create_public_directory(), Path::new(REPOSITORY_ROOT).canonicalize().unwrap());
    let url = format!("file://{}", root.display());
    // A debug build takes half the time of a release build. `cargo install --git` builds the
    // committed tree, not the working tree.
    let mut install_command = Command::new(env!("CARGO"));
    install_command
        .args(["install", "--quiet", "--locked", "--debug", "--git", &url, "hansa", "--root"])
        .arg(dir.path());
    assert!(install_command.env_remove("CARGO_TARGET_DIR").status().unwrap().success());
    assert_demo_runs(&dir.path().join("bin/hansa"), dir.path());
}
