//! Sets up two sites with the exact commands of the operator's guide, and tests them with real
//! accounts.

use std::fs;
use std::path::Path;

use hansa_system_tests::{Cgroup, DaemonProcess, Host, Network, create_public_directory};
use hansa_tests::json::{Job, JobState, Node, PendingExplanation};
use hansa_tests::{TestCommand, get_binary_path, run_cleanup, wait_for_value, wait_until};
use tempfile::TempDir;

const OPERATOR_GUIDE: &str = include_str!("../../../docs/operator-guide.md");

/// Gives a host its own hostname, accounts and state directories, so that the guide's commands
/// change nothing outside it.
const BOOT_SCRIPT: &str = r#"
    cd "$1"
    hostname "$2"
    cp -a /etc etc
    echo 'hosts: files' | cat - /etc/nsswitch.conf | awk '!seen[$1]++' > etc/nsswitch.conf
    mount --bind etc /etc
    for dir in /home /root /run /usr/local/bin /var/lib /var/log /var/mail; do
        mkdir -p ".$dir"
        mount --bind ".$dir" "$dir"
    done
    touch booted
    exec sleep infinity
"#;

/// A host that runs an entire site.
struct SiteHost {
    init: DaemonProcess,
    join_cgroup_script: String,
    dir: TempDir,
}

impl SiteHost {
    fn boot_host(host: &Host, cgroup: &Cgroup, all_hosts: &[Host]) -> Self {
        let dir = create_public_directory();
        let (path, name) = (dir.path().display().to_string(), format!("{}.example.org", host.name));
        let arguments =
            ["unshare", "--mount", "--uts", "sh", "-ec", BOOT_SCRIPT, "boot", &path, &name];
        let log = dir.path().join("boot.log");
        let init = DaemonProcess::spawn(host.clone(), arguments.map(Into::into).into(), log);
        wait_until("the host has booted", || dir.path().join("booted").exists());

        let hosts_entries =
            all_hosts.iter().map(|peer| format!("{} {}.example.org\n", peer.address, peer.name));
        fs::write(dir.path().join("etc/hosts"), hosts_entries.collect::<String>())
            .expect("failed to write etc/hosts");
        fs::create_dir(dir.path().join("target")).expect("failed to create the target directory");
        let binary_directory = get_binary_path()
            .parent()
            .map(Path::to_owned)
            .expect("the binary must have a parent directory");
        std::os::unix::fs::symlink(binary_directory, dir.path().join("target/dist"))
            .expect("failed to link target/dist");
        Self { init, join_cgroup_script: cgroup.build_join_script(), dir }
    }

    fn build_root_command(&self, script: &str) -> TestCommand {
        let script = format!("{}{script}", self.join_cgroup_script);
        let target_option = format!("--target={}", self.init.get_pid());
        let path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        let command =
            TestCommand::new("nsenter").args(&[&target_option, "--mount", "--uts", "--net"]);
        command.args(&["env", "-i", "-C"]).arg(self.dir.path()).args(&[path, "sh", "-ec", &script])
    }

    fn build_user_command(&self, user: &str, script: &str) -> TestCommand {
        self.build_root_command("exec runuser --login \"$0\" -c \"$1\"").args(&[user, script])
    }

    /// Runs the `sh` blocks under `heading` in the guide. The guide is written for `brno`, so the
    /// two site names are swapped on `praha`.
    fn run_guide_section(&self, heading: &str) {
        for block in extract_shell_blocks(heading) {
            let swapped_parts = block.split("brno").map(|part| part.replace("praha", "brno"));
            let swapped_block = swapped_parts.collect::<Vec<_>>().join("praha");
            self.build_root_command(if self.init.host.name == "brno" {
                block
            } else {
                &swapped_block
            })
            .expect_success();
        }
    }

    fn submit_job(&self, user: &str, script: &str) -> String {
        let qsub = self.build_user_command(user, "qsub -W sandbox=PRIVATE -j oe");
        qsub.stdin(format!("#!/bin/sh\n{script}\n")).expect_success().trim().to_owned()
    }

    fn get_job(&self, id: &str) -> Job {
        self.build_root_command(&format!("hansa jobs --json {id}"))
            .parse_json_output::<Vec<Job>>()
            .remove(0)
    }

    /// Waits for job `id` to succeed. Returns its executor, and the owner and contents of its
    /// output file on this host.
    fn wait_for_result(&self, id: &str) -> (String, String) {
        let job = wait_for_value("the job finishes", || {
            Some(self.get_job(id)).filter(|job| job.finished.is_some())
        });
        assert_eq!(job.exit_status, Some(0), "{job:#?}");
        let output = self
            .build_root_command(&format!("stat -c %U {0}; cat {0}", job.stdout))
            .expect_success();
        (job.exec_site.unwrap_or_default(), output)
    }
}

impl Drop for SiteHost {
    fn drop(&mut self) {
        if std::thread::panicking() {
            run_cleanup(|| {
                eprintln!(
                    "{}",
                    self.build_root_command("tail /var/log/hansa-*.log").capture_output().stdout
                )
            });
        }
    }
}

fn extract_shell_blocks(heading: &str) -> Vec<&'static str> {
    let section =
        OPERATOR_GUIDE.split("\n## ").find(|section| section.lines().next() == Some(heading));
    let block_starts = section.unwrap_or_default().split("```sh\n").skip(1);
    let blocks: Vec<_> = block_starts.filter_map(|rest| rest.split("```").next()).collect();
    assert!(!blocks.is_empty(), "the guide has no commands under {heading:?}");
    blocks
}

#[test]
#[ignore = "needs tests/system/run"]
fn operator_guide_sets_up_two_sites_with_user_isolation() {
    let cgroups = ["brno", "praha"].map(Cgroup::new);
    let mut network = Network::default();
    let hosts = ["brno", "praha"].map(|name| network.add_host(name));
    let [brno, praha] =
        [0, 1].map(|index| SiteHost::boot_host(&hosts[index], &cgroups[index], &hosts));
    brno.build_root_command("useradd -m -u 5001 ann; useradd -m -u 5002 bob").expect_success();
    praha
        .build_root_command("useradd -m -u 6001 ann; useradd -m -u 6002 bob; useradd -m anovak")
        .expect_success();

    for site_host in [&brno, &praha] {
        let headings =
            ["Install", "Make the site", "Start the server", "Add a node", "Set the policy"];
        for heading in headings {
            site_host.run_guide_section(heading);
        }
        assert_eq!(
            site_host.build_root_command("stat -c %U /run/hansa/server.sock").expect_success(),
            "hansa\n"
        );
    }
    let pairing_blocks = extract_shell_blocks("Pair with another site");
    brno.build_root_command(pairing_blocks[0]).expect_success();
    praha
        .build_root_command("cat > /root/invitation")
        .stdin(brno.build_root_command("cat /root/invitation").expect_success())
        .expect_success();
    praha.build_root_command(pairing_blocks[1]).expect_success();

    assert_jobs_run_as_mapped_user(&brno, &praha);
    let pending_job = assert_unmapped_user_job_stays_queued(&brno, &praha);
    assert_users_cannot_access_other_jobs(&brno, &pending_job);

    brno.build_root_command(&format!("hansa node resume {}", get_node_name(&brno)))
        .expect_success();
    assert_eq!(brno.wait_for_result(&pending_job), ("brno".into(), "bob\n5002\n".into()));
    assert_eq!(
        brno.build_user_command("bob", &format!("hansa logs {pending_job}")).expect_success(),
        "5002\n"
    );
    brno.build_user_command("ann", &format!("hansa logs {pending_job}")).expect_failure();
}

fn get_node_name(site_host: &SiteHost) -> String {
    site_host
        .build_root_command("hansa nodes --json")
        .parse_json_output::<Vec<Node>>()
        .remove(0)
        .name
}

fn assert_jobs_run_as_mapped_user(brno: &SiteHost, praha: &SiteHost) {
    brno.build_root_command(&format!("hansa node drain --reason test {}", get_node_name(brno)))
        .expect_success();
    let id = brno.submit_job("ann", "id -u; id -Gn; hostname");
    assert_eq!(
        brno.wait_for_result(&id),
        ("praha".into(), "ann\n6001\nann\npraha.example.org\n".into())
    );

    let sed_command = r#"sed -i 's/"\*@brno"/"ann@brno"/; s/^to = "{name}"/to = "anovak"/'"#;
    let policy = "/var/lib/hansa/policy.toml";
    praha
        .build_root_command(&format!("{sed_command} {policy}; hansa config apply {policy}"))
        .expect_success();
    let id = brno.submit_job("ann", "id -un");
    assert_eq!(brno.wait_for_result(&id), ("praha".into(), "ann\nanovak\n".into()));
}

fn assert_unmapped_user_job_stays_queued(brno: &SiteHost, praha: &SiteHost) -> String {
    let id = brno.submit_job("bob", "id -u # bob's secret");
    wait_until("praha reports why it does not claim the job", || {
        let explanation: PendingExplanation =
            brno.build_user_command("bob", &format!("hansa why --json {id}")).parse_json_output();
        explanation
            .sites
            .iter()
            .any(|entry| entry.site == "praha" && entry.reason.contains("bob@brno"))
    });
    // A later job runs at praha first, which shows that praha has considered job `id`.
    assert_eq!(brno.wait_for_result(&brno.submit_job("ann", "true")).0, "praha");
    assert_eq!(brno.get_job(&id).state, JobState::Queued);
    // An account with the same name at another site is a different user.
    praha.build_user_command("bob", &format!("qdel {id}")).expect_failure();
    id
}

fn assert_users_cannot_access_other_jobs(brno: &SiteHost, bob_job: &str) {
    // The environment and the script are returned in one response, which only the owner may
    // request.
    let qstat_command = format!("qstat -f {bob_job}");
    assert!(
        brno.build_user_command("bob", &qstat_command)
            .expect_success()
            .contains("PBS_O_HOME=/home/bob")
    );
    assert!(
        !brno
            .build_user_command("ann", &qstat_command)
            .capture_output()
            .stdout
            .contains("PBS_O_HOME")
    );
    for command in ["qdel", "qhold", "qalter -N mine"] {
        let error_message =
            brno.build_user_command("ann", &format!("{command} {bob_job}")).expect_failure();
        assert!(
            error_message.contains(bob_job) && !error_message.contains("secret"),
            "{error_message}"
        );
    }
    let grep_command = "grep -rls \"bob's secre[t]\" /var/lib /var/log /run";
    assert!(!brno.build_root_command(grep_command).capture_output().stdout.is_empty());
    assert_eq!(brno.build_user_command("ann", grep_command).capture_output().stdout, "");
    brno.build_user_command("ann", "hansa peer invite").expect_failure();
    assert_eq!(brno.get_job(bob_job).state, JobState::Queued);
}
