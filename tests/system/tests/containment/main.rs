//! Failures of real filesystems, cgroups and accounts affect only the job or node that causes them.

use std::fs;
use std::path::PathBuf;

use hansa_system_tests::{Account, Deployment, SiteConfig};
use hansa_tests::json::{Job, JobState, Node, NodeState};
use hansa_tests::{BackgroundCommand, Grid, Site, TestCommand, run_cleanup, wait_until};

/// A FUSE passthrough mount of `store` at `mount`, both in the site's work directory.
struct FuseMount {
    path: PathBuf,
    _daemon: BackgroundCommand,
}

impl FuseMount {
    fn new(site: &Site, failing_operation: Option<&str>) -> Self {
        site.build_shell_command("mkdir store mount").expect_success();
        let (store, path) =
            (site.get_work_directory().join("store"), site.get_work_directory().join("mount"));
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/containment/passthrough.py");
        let command = TestCommand::new("/usr/bin/python3").arg(script).arg(store).arg(&path);
        let _daemon = command.args(failing_operation.as_slice()).spawn();
        wait_until("the FUSE filesystem is mounted", || {
            TestCommand::new("mountpoint").arg(&path).capture_output().code == Some(0)
        });
        Self { path, _daemon }
    }
}

impl Drop for FuseMount {
    fn drop(&mut self) {
        run_cleanup(|| {
            _ = TestCommand::new("umount").arg("--lazy").arg(&self.path).capture_output()
        });
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn quota_error_at_fsync_or_close_fails_stage_out_and_retains_files() {
    for operation in ["fsync", "flush"] {
        let grid = Grid::builder().start_grid();
        let site = grid.get_site(1);
        let _mount = FuseMount::new(site, Some(operation));
        let script = "pwd; mkdir out; for index in $(seq 20); do echo $index > out/$index; done";
        let id = site.submit_job(&["-W", "stageout=out@localhost:mount/out"], script);
        let undelivered = site.wait_for_completion(&id).undelivered.unwrap();
        assert!(
            undelivered.contains("quota exceeded") && undelivered.contains("19 more"),
            "{undelivered}"
        );
        let count_files = |directory: PathBuf| fs::read_dir(directory.join("out")).unwrap().count();
        assert_eq!(count_files(site.read_job_stdout(&id).trim().into()), 20);
        assert_eq!(count_files(site.get_work_directory().join("store")), 0);
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn stage_out_to_same_file_through_second_mount_preserves_file() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let _mount = FuseMount::new(site, None);
    let options =
        ["-d", "store", "-W", "sandbox=HOME", "-W", "stageout=result@localhost:mount/result"];
    let job = site.wait_for_completion(&site.submit_job(&options, "echo precious > result"));
    assert_eq!((job.exit_status, job.undelivered), (Some(0), None));
    assert_eq!(site.read_file("store/result"), "precious\n");
}

#[test]
#[ignore = "needs tests/system/run"]
fn node_without_shared_mount_causes_no_job_hold() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let add_node_command = format!(
        "hansa demo add-node site1 blind --dir {} -- --cpus 8",
        grid.get_directory().display()
    );
    site.build_shell_command(&format!(
        "mkdir -p shared/out; unshare --mount sh -ec 'mount -t tmpfs none shared; {add_node_command}'"
    ))
    .expect_success();
    let jobs: Vec<_> =
        (0..60).map(|_| site.submit_job(&["-o", "shared/out/"], "sleep 0.1")).collect();
    for job in jobs.iter().map(|id| site.wait_for_completion(id)) {
        assert_eq!((job.exit_status, job.nodes), (Some(0), vec!["site1-n1".into()]));
    }
    assert!(site.wait_for_diagnostic("suspect_node").contains("node blind"));
}

#[test]
#[ignore = "needs tests/system/run"]
fn launch_over_memory_limit_is_attributed_to_job() {
    let grid = Grid::builder().with_cgroups().start_grid();
    let site = grid.get_site(1);
    // The kernel charges the new program's arguments and environment to the job's cgroup.
    let large_value = "x".repeat(120_000);
    let submit_job = |_| {
        let qsub =
            site.build_qsub_command(&["-l", "mem=1mb", "-V"], "head -c 50m /dev/zero | tail");
        (0..8)
            .fold(qsub, |qsub, index| qsub.env(&format!("LARGE{index}"), &large_value))
            .expect_success()
    };
    for id in (0..10).map(submit_job).collect::<Vec<_>>() {
        let job = site.wait_for_completion(id.trim());
        assert_eq!((job.exit_status, job.run_count), (Some(-27), 1), "{job:#?}");
    }
    assert_eq!(site.get_node("site1-n1").comment, None);
}

#[test]
#[ignore = "needs tests/system/run"]
fn jobs_of_remote_users_without_accounts_are_unclaimed_and_drain_no_node() {
    let [ann, bob, local_user] = ["ann", "bob", "local"].map(Account::new);
    let mut deployment = Deployment::default();
    let queue_policy = "default_queue = 'grid'\nqueues.grid.kind = 'global'";
    let origin = deployment
        .add_site(&SiteConfig { policy: queue_policy.into(), ..SiteConfig::new("home", &[0]) });
    let mapped_account_name = Account::generate_name("guest");
    let policy = format!(
        "{queue_policy}\nusers.map = [{{ from = ['{}@home'], to = '{mapped_account_name}' }}, {{ from = ['*@home'], to = 'ghost' }}]",
        ann.name
    );
    let executor = deployment.add_site(&SiteConfig { policy, ..SiteConfig::new("away", &[2, 2]) });
    executor.pair_with(&origin);
    let submit_array = |site: &hansa_system_tests::Site, account| {
        site.build_qsub_command_as(account, &["-J", "1-10", "-W", "sandbox=PRIVATE"], "#!/bin/sh")
            .expect_success()
            .trim()
            .to_owned()
    };
    let jobs = [&ann, &bob].map(|account| submit_array(&origin, account));
    wait_until("both nodes report the missing account", || {
        executor
            .build_hansa_command(&["doctor"])
            .capture_output()
            .stdout
            .matches("has no account")
            .count()
            == 2
    });

    let local_job = submit_array(&executor, &local_user);
    wait_until("the site's own job ends", || executor.get_job(&local_job).exit_status == Some(0));
    let nodes: Vec<Node> = executor.list_items(&["nodes"]).unwrap();
    assert!(nodes.iter().all(|node| node.state != NodeState::Drained), "{nodes:#?}");
    let has_no_attempt = |job: Job| job.state == JobState::Queued && job.events.len() == 1;
    assert!(jobs.iter().all(|id| has_no_attempt(origin.get_job(id))));

    // Creating the account simulates recovery of the user directory service.
    let _mapped_account = Account::with_name(mapped_account_name);
    wait_until("the mapped user's jobs have run", || {
        origin.get_job(&jobs[0]).exit_status == Some(0)
    });
}
