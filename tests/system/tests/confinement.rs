//! Node tests that require root: real cgroups, and isolation between users' files.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use hansa_system_tests::{Account, Deployment, Site, SiteConfig, create_public_directory};
use hansa_tests::json::{Job, JobState, NodeState};
use hansa_tests::{Grid, TestCommand, get_binary_path, is_alive, wait_for_value, wait_until};
use nix::sched::{CloneFlags, unshare};

#[test]
#[ignore = "needs tests/system/run"]
fn cgroup_enforces_memory_and_cpu_limits_and_is_removed_with_job() {
    let grid = Grid::builder().with_cgroups().start_grid();
    let site = grid.get_site(1);
    assert_eq!(site.get_node("site1-n1").comment, None);

    // The job's shell survives the process that the OOM killer kills, so the supervisor must also
    // terminate the shell.
    let over_limit_job =
        site.submit_job(&["-l", "mem=50mb"], "head -c 500m /dev/zero | tail; sleep 600");
    let job = site.wait_for_completion(&over_limit_job);
    assert_eq!(job.exit_status, Some(-27));
    assert!((40 << 20..60 << 20).contains(&job.usage.unwrap().peak_mem_bytes), "{job:#?}");
    assert!(site.read_file(&job.stderr).contains("=>> PBS: job killed: mem "));

    let script = "for _ in 1 2 3 4; do sh -c 'while :; do :; done' & done; sleep 3";
    let usage =
        site.wait_for_completion(&site.submit_job(&["-l", "ncpus=1"], script)).usage.unwrap();
    assert!(usage.cpu_time_s > 0.0 && usage.cpu_time_s < usage.walltime_s * 1.1, "{usage:?}");

    let script = "(setsid env -i sleep 600 & echo $!); grep hansa- /proc/self/cgroup";
    let output = site.read_job_stdout(&site.submit_job(&[], script));
    let (detached_pid, memberships) = output.split_once('\n').unwrap();
    assert!(!is_alive(detached_pid.parse().unwrap()));
    let test_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
    assert_ne!(memberships, "");
    for line in memberships.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { panic!() };
        assert!(
            test_cgroups.lines().any(|test_cgroup| line.starts_with(test_cgroup)),
            "{line} is not under the test's cgroup"
        );
        assert!(!fs::exists(format!("/sys/fs/cgroup/{controllers}{path}")).unwrap());
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn unprivileged_agent_runs_own_user_jobs_and_reports_missing_cgroups() {
    let (ann, dir) = (Account::new("ann"), create_public_directory());
    let programs = ["hansa", "hansa-pbs"].map(|name| get_binary_path().with_file_name(name));
    for program in programs.iter().filter(|program| program.exists()) {
        fs::copy(program, dir.path().join(program.file_name().unwrap())).unwrap();
    }
    let script = r#"trap '"$0" demo down --dir grid' EXIT
        "$0" demo up --dir grid --sites 1 --nodes 1 && . grid/site1/env
        hansa run -- id -un
        hansa nodes --json"#;
    let demo =
        TestCommand::new("env").args(&ann.build_command_prefix()).args(&["sh", "-ec", script]);
    let output = demo.arg(dir.path().join("hansa")).current_dir(&ann.home).expect_success();
    assert!(output.lines().any(|line| line == ann.name), "{output}");
    assert!(output.contains("cannot create a cgroup"), "{output}");
}

#[test]
#[ignore = "needs tests/system/run"]
fn hung_filesystem_blocks_only_job_that_uses_it() {
    // Creates a FUSE mount without a daemon, in a private mount namespace.
    let script = r#"trap '"$0" demo down --dir grid' EXIT
        "$0" demo up --dir grid --sites 1 --nodes 1 --bare > /dev/null && . grid/site1/env
        mkdir dead && exec 9<> /dev/fuse
        mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 dead dead
        stuck=$(echo true | qsub -l walltime=8 -d "$PWD/dead/dir")
        hansa wait $(echo sleep 600 | qsub -N other -l walltime=1) || cat other.e*
        until qstat -f $stuck | grep -q 'job_state = H'; do echo still stuck; sleep 0.5; done
        hansa jobs --json $stuck"#;
    let dir = create_public_directory();
    let command =
        TestCommand::new("unshare").args(&["--mount", "sh", "-ec", script]).arg(get_binary_path());
    let output = command.current_dir(dir.path()).expect_success();
    assert!(output.contains("exceeded limit 1\nstill stuck"), "{output}");
    assert!(output.contains("dead/dir: timed out"), "{output}");
}

fn build_site_config<'a>(name: &'a str, nodes: &'a [usize], extra_policy: &str) -> SiteConfig<'a> {
    let policy = format!("default_queue = \"grid\"\nqueues.grid.kind = \"global\"\n{extra_policy}");
    SiteConfig { policy, ..SiteConfig::new(name, nodes) }
}

fn submit_job(site: &Site, account: &Account, options: &[&str], script: &str) -> String {
    site.build_qsub_command_as(account, options, &format!("#!/bin/sh\n{script}\n"))
        .expect_success()
        .trim()
        .to_owned()
}

/// Waits until job `id` has finished or has failed to launch.
fn wait_for_exit_or_launch_error(site: &Site, id: &str) -> Job {
    let is_finished_or_failed = |job: &Job| job.state == JobState::Finished || job.error.is_some();
    wait_for_value("the job finishes or fails to launch", || {
        Some(site.get_job(id)).filter(is_finished_or_failed)
    })
}

#[test]
#[ignore = "needs tests/system/run"]
fn job_file_access_uses_owner_privileges_through_symlinks() {
    let (ann, bob) = (Account::new("ann"), Account::new("bob"));
    let mut deployment = Deployment::default();
    let site = deployment.add_site(&build_site_config("home", &[2], ""));
    let secret = bob.home.join("secret");
    fs::write(&secret, "bob's\n").unwrap();
    symlink(&secret, ann.home.join("link")).unwrap();

    let job = wait_for_exit_or_launch_error(
        &site,
        &submit_job(&site, &ann, &[], "id -u; id -G; ls /proc/self/fd"),
    );
    let expected = format!("{}\n{}\n0\n1\n2\n3\n", ann.uid, ann.gid);
    assert_eq!(fs::read_to_string(&job.stdout).unwrap(), expected);
    assert_eq!(fs::metadata(&job.stdout).unwrap().uid(), ann.uid);

    let job = wait_for_exit_or_launch_error(
        &site,
        &submit_job(&site, &ann, &["-o", "link"], "echo mine"),
    );
    assert!(job.error.unwrap().contains("link for output: Permission denied"));

    // The walltime message is appended after the job has replaced the path with a symlink.
    let replace_with_symlink_script = "rm late; ln -s link late; sleep 600";
    let job = wait_for_exit_or_launch_error(
        &site,
        &submit_job(&site, &ann, &["-e", "late", "-l", "walltime=2"], replace_with_symlink_script),
    );
    assert_eq!(job.exit_status, Some(-29));

    let link = ann.home.join("link").display().to_string();
    let stage_out_options = ["-W", "sandbox=PRIVATE", "-W", &format!("stageout=mine@home:{link}")];
    let job = wait_for_exit_or_launch_error(
        &site,
        &submit_job(&site, &ann, &stage_out_options, "echo mine > mine"),
    );
    assert!(job.undelivered.unwrap().contains("Permission denied"));
    assert_eq!(fs::read_to_string(&secret).unwrap(), "bob's\n");
}

#[test]
#[ignore = "needs tests/system/run"]
fn remote_job_never_runs_as_system_account() {
    let (ann, service) = (Account::new("ann"), Account::new("service"));
    let mut deployment = Deployment::default();
    let origin = deployment.add_site(&build_site_config("home", &[1], ""));
    let (name, mapped_name, first_user_uid) = (&ann.name, &service.name, service.uid + 1);
    let mapping_policy = format!(
        "users.map = [{{ from = [\"{name}@home\"], to = \"{mapped_name}\" }}]
        execution.first_user_uid = {first_user_uid}"
    );
    let executor = deployment.add_site(&build_site_config("away", &[2], &mapping_policy));
    executor.pair_with(&origin);
    let id = submit_job(&origin, &ann, &["-W", "sandbox=PRIVATE", "-l", "ncpus=2"], "true");
    wait_until("`hansa why` reports the system account", || {
        origin.build_hansa_command(&["why", &id]).expect_success().contains("system account")
    });
    assert_eq!(origin.get_job(&id).run_count, 0);
}

#[test]
#[ignore = "needs tests/system/run"]
fn shares_enforcement_sets_cpu_weight_without_quota() {
    let policy = "execution.cpu_enforcement = 'shares'";
    let grid = Grid::builder().with_cgroups().with_policy(policy).start_grid();
    let script = r#"
        v1=$(sed -nE 's/^[0-9]+:cpu(,cpuacct)?://p' /proc/self/cgroup)
        cd "/sys/fs/cgroup/${v1:+cpu}${v1:-$(sed -n 's/^0:://p' /proc/self/cgroup)}"
        cat cpu.shares cpu.cfs_quota_us cpu.weight cpu.max 2> /dev/null"#;
    let get_cpu_weight = |ncpus: &str| {
        let output =
            grid.get_site(1).read_job_stdout(&grid.get_site(1).submit_job(&["-l", ncpus], script));
        let values: Vec<&str> = output.split_whitespace().collect();
        assert!(["-1", "max"].contains(&values[1]), "{output}");
        values[0].parse::<u64>().unwrap()
    };
    assert_eq!(get_cpu_weight("ncpus=3"), 3 * get_cpu_weight("ncpus=1"));
}

#[test]
#[ignore = "needs tests/system/run"]
fn node_is_drained_while_network_adapter_is_down() {
    // Use private network and mount namespaces for the adapter and /sys.
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
    let run_shell = |script| TestCommand::new("sh").args(&["-ec", script]).expect_success();
    run_shell(
        "mount --make-rprivate /; mount -t sysfs sysfs /sys; ip link set lo up
        ip link add ib0 up type veth peer name cable; ip link set cable up",
    );
    let grid = Grid::builder().with_policy("execution.adapters = ['ib0']").start_grid();
    run_shell("ip link set ib0 down");
    let node = grid.get_site(1).wait_for_node("site1-n1", |node| node.state == NodeState::Drained);
    assert!(node.comment.unwrap().starts_with("network adapter ib0 is"));
    run_shell("ip link set ib0 up");
    grid.get_site(1).wait_for_node("site1-n1", |node| node.state == NodeState::Free);
}

#[test]
#[ignore = "needs tests/system/run"]
fn monitor_but_not_user_can_read_audit_and_use_admin_slots() {
    let (monitor, user) = (Account::new("mon"), Account::new("usr"));
    let policy = format!(
        "default_queue = 'local'\nusers.monitors = ['{}']\n\
         queues.local.kind = 'local'\nqueues.admin.kind = 'admin'",
        monitor.name
    );
    let mut deployment = Deployment::default();
    let site = deployment.add_site(&SiteConfig { policy, ..SiteConfig::new("site", &[1]) });
    let wait_for_job = |id: String| site.build_hansa_command(&["wait", id.trim()]).expect_success();
    wait_for_job(site.build_qsub_command_as(&user, &[], "true").expect_success());
    wait_for_job(site.build_qsub_command_as(&monitor, &["-q", "admin"], "true").expect_success());
    site.build_qsub_command_as(&user, &["-q", "admin"], "true").expect_failure();

    for read_command in [&["audit"][..], &["verdicts"], &["config", "show"]] {
        site.build_hansa_command_as(&monitor, read_command).expect_success();
        assert!(
            site.build_hansa_command_as(&user, read_command)
                .expect_failure()
                .contains("Unauthorized")
        );
    }
    let count_report_rows = |account| {
        site.build_hansa_command_as(account, &["report", "--csv"]).expect_success().lines().count()
            - 1
    };
    assert_eq!((count_report_rows(&monitor), count_report_rows(&user)), (2, 1));
    assert!(
        site.build_hansa_command_as(&monitor, &["token"]).expect_failure().contains("Unauthorized")
    );
}
