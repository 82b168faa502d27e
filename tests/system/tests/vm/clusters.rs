//! Virtual clusters on hosts that are simulated with network namespaces.

use std::fs;

use hansa_system_tests::{Account, Deployment, Host, Site, SiteConfig, create_public_directory};
use hansa_tests::json::{JobState, Node, VirtualMachine, VmState};
use hansa_tests::{TestCommand, get_parent_pid, wait_for_value, wait_until};

use crate::{TestImages, kill_process};

fn add_site_with_policy(deployment: &mut Deployment, nodes: &[usize], policy: &str) -> Site {
    let policy = format!(
        "default_queue = 'q'\nqueues.q = {{}}\nscheduling.reservations.users = ['*']\n{policy}"
    );
    deployment.add_site(&SiteConfig { policy, ..SiteConfig::new("alpha", nodes) })
}

fn wait_for_vm_networks(site: &Site) {
    wait_until("every node offers its networks", || {
        let nodes = site.list_items::<Node>(&["nodes"]).unwrap_or_default();
        !nodes.is_empty() && nodes.iter().all(|node| node.resources.contains_key("vm_network"))
    });
}

struct TestCluster<'a> {
    site: &'a Site,
    owner: &'a Account,
    id: String,
}

impl<'a> TestCluster<'a> {
    fn create_cluster(site: &'a Site, owner: &'a Account, options: &str) -> Self {
        let create_command = site
            .build_hansa_command_as(owner, &["cluster", "create", "--for", "1h", "--mem", "64mb"]);
        Self {
            site,
            owner,
            id: create_command
                .args(&Vec::from_iter(options.split(' ')))
                .expect_success()
                .trim()
                .into(),
        }
    }

    fn wait_for_vm_state(&self, number: usize, state: VmState) -> VirtualMachine {
        wait_for_value(&format!("VM {number} of {} is {state:?}", self.id), || {
            let vm = self
                .site
                .list_items::<VirtualMachine>(&["cluster", "list", &self.id])?
                .remove(number - 1);
            assert_ne!(vm.state, VmState::Failed, "{vm:?}");
            Some(vm).filter(|vm| vm.state == state)
        })
    }

    fn send_console_input(&self, vm_number: usize, input: &str) -> String {
        self.site
            .build_hansa_command_as(
                self.owner,
                &["cluster", "console", &self.id, &vm_number.to_string()],
            )
            .stdin(input)
            .expect_success()
    }

    fn wait_for_console_text(&self, vm_number: usize, text: &str) -> String {
        self.wait_for_vm_state(vm_number, VmState::Running);
        wait_for_value(&format!("the console shows {text}"), || {
            Some(self.send_console_input(vm_number, "")).filter(|output| output.contains(text))
        })
    }

    /// Runs `command` on the console and returns whether it succeeded. `label` must not have been
    /// used on this console before.
    fn run_console_command(&self, vm_number: usize, label: &str, command: &str) -> bool {
        self.wait_for_console_text(vm_number, "# ");
        self.send_console_input(vm_number, &format!("{command}; echo {label}''=$?.\n"));
        let result_marker = format!("{label}=");
        wait_for_value("the command ends", || {
            let console_output = self.wait_for_console_text(vm_number, &result_marker);
            Some(console_output.split_once(&result_marker)?.1.split_once('.')?.0 == "0")
        })
    }

    fn run_job(&self, user: &Account, node: &str, script: &str) -> String {
        let options =
            ["-q", &self.id, "-j", "oe", "-l", &format!("select=1:mem=32mb:vnode={node}")];
        let id = self.site.build_qsub_command_as(user, &options, script).expect_success();
        let job = wait_for_value("the job ends", || {
            Some(self.site.get_job(id.trim())).filter(|job| job.state == JobState::Finished)
        });
        fs::read_to_string(&job.stdout).unwrap_or_else(|_| panic!("{job:#?}"))
    }
}

/// Returns the number of network devices on `host`, and whether a VXLAN socket is open there.
fn get_network_state(host: &Host) -> (usize, bool) {
    let device_count = host.build_command(&["ip", "-o", "link"]).expect_success().lines().count();
    (device_count, host.build_command(&["ss", "-Hlun"]).expect_success().contains(":4789"))
}

#[test]
#[ignore = "needs tests/system/run"]
fn cluster_networks_connect_members_and_isolate_other_clusters() {
    let [ann, bob, eve] = ["ann", "bob", "eve"].map(Account::new);
    let (mut deployment, images) = (Deployment::default(), TestImages::new());
    let policy = format!(
        "execution.kill_grace = '1s'\nexecution.vm.vxlan.interfaces = ['eth*']\n{}",
        images.build_policy()
    );
    let site = add_site_with_policy(&mut deployment, &[2, 2], &policy);
    wait_for_vm_networks(&site);
    let job_cluster = TestCluster::create_cluster(
        &site,
        &ann,
        &format!("--image tiny -n 2 --network vxlan --users {}", bob.name),
    );
    let hosts = [1, 2].map(|number| job_cluster.wait_for_vm_state(number, VmState::Running).node);
    let shell_cluster =
        TestCluster::create_cluster(&site, &eve, "--image shell -n 2 --network vxlan");
    assert_ne!(hosts[0], hosts[1]);
    assert_ne!(
        shell_cluster.wait_for_vm_state(1, VmState::Running).node,
        shell_cluster.wait_for_vm_state(2, VmState::Running).node
    );

    // Both clusters use the same subnet, and each has one VM on each host.
    for number in [1, 2] {
        assert!(shell_cluster.run_console_command(
            number,
            "up",
            &format!("ip address add 10.0.0.1{number}/16 dev eth0 && ip link set eth0 up")
        ));
    }
    let format_ping_command =
        |address: &str| format!("ping -q -c 1 -W 2 -s 3000 {address} >/dev/null");
    assert!(shell_cluster.run_console_command(
        1,
        "own",
        &format!("until {}; do :; done", format_ping_command("10.0.0.12"))
    ));
    assert!(!shell_cluster.run_console_command(
        1,
        "other",
        &format!("{} || {}", format_ping_command("10.0.0.1"), format_ping_command("10.0.0.2"))
    ));
    // Only root may ping, so test reachability by whether the connection is refused.
    let script = "hostname; for peer in vm2 10.0.0.12; do nc $peer 9 2>&1 | sed 's/.*: //'; done";
    assert_eq!(
        job_cluster.run_job(&ann, &hosts[0], script),
        "vm1\nConnection refused\nNo route to host\n"
    );
    assert_eq!(
        job_cluster.run_job(&bob, &hosts[1], "hostname; id -un"),
        format!("vm2\n{}\n", bob.name)
    );

    assert!(
        site.build_qsub_command_as(&eve, &["-q", &job_cluster.id, "-l", "mem=9mb"], "true")
            .expect_failure()
            .contains("may not use reservation")
    );
    assert!(
        site.build_hansa_command_as(&ann, &["cluster", "console", &shell_cluster.id])
            .expect_failure()
            .contains("may not use this cluster")
    );
    assert!(
        site.build_hansa_command_as(&ann, &["cluster", "console", &job_cluster.id])
            .expect_failure()
            .contains("has no console")
    );
    assert!(
        site.build_hansa_command_as(&bob, &["cluster", "delete", &job_cluster.id])
            .expect_failure()
            .contains("belongs to")
    );
    let get_uid =
        |pid| std::os::unix::fs::MetadataExt::uid(&fs::metadata(format!("/proc/{pid}")).unwrap());
    let mut uids: Vec<_> = images.list_qemu_pids().into_iter().map(get_uid).collect();
    uids.sort();
    let nobody_uid = 65_534;
    assert_eq!(uids, [eve.uid, eve.uid, nobody_uid, nobody_uid]);
    let pam_check_command = site.build_hansa_command(&[
        "pam-check",
        "--dir",
        site.agents[0].get_state_directory(),
        &ann.name,
    ]);
    assert!(pam_check_command.expect_failure().contains("has no job on this node"));
    for agent in &site.agents {
        assert_eq!(get_network_state(&agent.host), (2, true));
    }

    // Simulate a host failure.
    let failed_agent = site.agents.iter().find(|agent| agent.host.name == hosts[1]).unwrap();
    let supervisor_pid = images
        .list_qemu_pids()
        .into_iter()
        .map(get_parent_pid)
        .find(|pid| get_parent_pid(*pid) == failed_agent.get_pid());
    failed_agent.kill_process();
    kill_process(supervisor_pid.unwrap());
    wait_until("the failed host's VM network is removed", || {
        get_network_state(&failed_agent.host) == (2, false)
    });
    job_cluster.wait_for_vm_state(2, VmState::Unreachable);
    failed_agent.start_process();
    let comment = job_cluster.wait_for_vm_state(2, VmState::Ended).comment.unwrap();
    assert!(comment.contains("lost: the supervisor has no record of the launch"), "{comment}");
    assert_eq!(job_cluster.run_job(&bob, &hosts[0], "hostname"), "vm1\n");

    for cluster in [job_cluster, shell_cluster] {
        site.build_hansa_command_as(cluster.owner, &["cluster", "delete", &cluster.id])
            .expect_success();
    }
    images.wait_for_all_vms_to_exit();
    wait_until("the VM networks are removed", || {
        site.agents.iter().all(|agent| get_network_state(&agent.host) == (2, false))
    });
}

#[test]
#[ignore = "needs tests/system/run"]
fn non_linux_image_boots_and_vms_join_configured_bridge() {
    let ([ann, bob], dir) = (["ann", "bob"].map(Account::new), create_public_directory());
    let (mut deployment, images) = (Deployment::default(), TestImages::new());
    // A boot sector that writes to the serial port and halts.
    let mut disk = vec![0xba, 0xf8, 0x03];
    disk.extend(b"not Linux".iter().flat_map(|byte| [0xb0, *byte, 0xee]).chain([0xfa, 0xf4]));
    disk.resize(1 << 20, 0);
    disk[510..512].copy_from_slice(&[0x55, 0xaa]);
    fs::write(dir.path().join("raw"), disk).unwrap();
    TestCommand::new("qemu-img")
        .args(&["convert", "-O", "qcow2", "raw", "disk"])
        .current_dir(dir.path())
        .expect_success();
    let other_image = images.format_image_table(
        "other",
        &format!("disk = '{}/disk'\nagent = false\nvirtio = false", dir.path().display()),
    );
    let policy = format!(
        "execution.kill_grace = '1s'\nexecution.vm.bridges.vlan7 = ['{}', '{}']\n{}{other_image}",
        ann.name,
        bob.name,
        images.build_policy()
    );
    let site = add_site_with_policy(&mut deployment, &[3], &policy);
    let host = &site.agents[0].host;
    host.build_command(&[
        "sh",
        "-ec",
        "ip link add vlan7 up type bridge; ip address add 10.7.0.254/24 dev vlan7",
    ])
    .expect_success();
    wait_for_vm_networks(&site);

    let linux_cluster = TestCluster::create_cluster(&site, &ann, "--image shell --network vlan7");
    let non_linux_cluster =
        TestCluster::create_cluster(&site, &ann, "--image other -n 2 --network vlan7");
    non_linux_cluster.wait_for_console_text(1, "not Linux");
    non_linux_cluster.wait_for_console_text(2, "not Linux");
    let command = "ip address add 10.7.0.1/24 dev eth0; ip link set eth0 up; until ping -c 1 10.7.0.254; do :; done";
    assert!(linux_cluster.run_console_command(1, "bridge", command));
    let mac = linux_cluster.wait_for_vm_state(1, VmState::Running).mac.unwrap();
    assert!(host.build_command(&["ip", "neighbour"]).expect_success().contains(&mac));
    assert_eq!(get_network_state(host), (6, false));

    // Ann's VMs may still be running shortly after her one-hour reservation ends.
    let reserve_cluster = |start| {
        let create_command = site.build_hansa_command_as(
            &bob,
            &["cluster", "create", "--image", "other", "--for", "1h"],
        );
        create_command.args(&["--mem", "16mb", "--network", "vlan7", "--start", start])
    };
    assert!(reserve_cluster("+62m").expect_failure().contains("is on network vlan7 during"));
    reserve_cluster("+70m").expect_success();

    linux_cluster.send_console_input(1, "poweroff -f\n");
    assert!(
        linux_cluster
            .wait_for_vm_state(1, VmState::Ended)
            .comment
            .unwrap()
            .contains("powered itself off")
    );
    site.build_hansa_command_as(&ann, &["cluster", "delete", &non_linux_cluster.id])
        .expect_success();
    wait_until("the tap devices are removed", || get_network_state(host) == (3, false));

    let short_cluster = site
        .build_hansa_command_as(
            &ann,
            &["cluster", "create", "--image", "other", "--for", "3s", "--mem", "16mb"],
        )
        .expect_success();
    wait_until("the cluster's reservation has ended", || {
        !site
            .build_hansa_command(&["cluster", "list"])
            .expect_success()
            .contains(short_cluster.trim())
    });
    images.wait_for_all_vms_to_exit();
}
