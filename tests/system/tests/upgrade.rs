//! Rolling upgrade under load: two sites of three replicas go from the last release to this
//! version, one process at a time.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use hansa_system_tests::{
    DaemonProcess, Deployment, LoadGenerator, Site, SiteConfig, read_setting,
    wait_while_progressing,
};
use hansa_tests::json::{Job, JobState, Node, PeerConnectionState, SiteStatus};
use hansa_tests::{JobBarrier, TestCommand, get_binary_path, wait_for_value, wait_until};

const NODE_CPUS: usize = 4;
const NODES: [&str; 4] = ["a-n1", "a-n2", "b-n1", "b-n2"];
const PROCESS_COUNT: usize = 10;
const LEASE_SECONDS: u32 = 20;
const OLD_VERSION: u16 = 1;
const NEW_VERSION: u16 = 2;

struct RollingUpgrade<'a> {
    sites: &'a [Site; 2],
    load: &'a LoadGenerator,
    /// Number of submits that the load generator is currently allowed to make.
    allowed_count: &'a AtomicUsize,
    jobs_per_step: usize,
}

#[test]
#[ignore = "needs tests/system/run"]
fn rolling_upgrade_does_not_lose_duplicate_or_kill_jobs() {
    let mut deployment = Deployment::default();
    let directory = deployment.get_work_directory();
    let sites = ["a", "b"].map(|name| add_old_site(&mut deployment, name));
    let [site_a, site_b] = &sites;
    site_b.pair_with(site_a);
    // After the client binary change, old commands call new daemons at site a, and new commands
    // call old daemons at site b.
    site_b.set_client_binary(&get_binary_path());

    let barrier = JobBarrier::new(directory.join("gate"));
    let long_jobs = NODES.map(|node| submit_long_job(site_a, node, &barrier));
    barrier.wait_for_arrivals(NODES.len());
    let held_job = submit_job(site_a, &["-h"], "true");
    let backup = directory.join("a.backup");
    site_a.build_hansa_command(&["backup"]).arg(&backup).expect_success();

    let jobs_per_step = read_setting("HANSA_UPGRADE_JOBS", 600) / PROCESS_COUNT;
    let load = LoadGenerator::new(&directory, jobs_per_step * PROCESS_COUNT);
    let allowed_count = &AtomicUsize::new(0);
    let upgrade = RollingUpgrade { sites: &sites, load: &load, allowed_count, jobs_per_step };
    let new_format_job = thread::scope(|scope| {
        scope.spawn(|| load.submit_all(&sites, allowed_count));
        for process in site_a.servers.iter().chain(&site_a.agents) {
            upgrade.run_step(process);
        }
        site_a.set_client_binary(&get_binary_path());
        wait_for_site_version(site_a, NEW_VERSION);
        site_a.wait_for_peer_state(site_b, PeerConnectionState::Up);
        let rotation_error = site_a.build_hansa_command(&["ca", "rotate"]).expect_failure();
        assert!(rotation_error.contains("peer b"), "{rotation_error}");
        let new_format_job = submit_new_format_job(site_a, &directory);

        for process in site_b.agents.iter().chain(&site_b.servers) {
            assert_eq!(get_site_version(site_b), Some(OLD_VERSION));
            upgrade.run_step(process);
        }
        wait_for_site_version(site_b, NEW_VERSION);
        new_format_job
    });

    wait_for_lease_renewals(site_a, &long_jobs);
    // Each node still runs its old supervisor, which cannot run `new_format_job`.
    assert_eq!(site_a.get_job(&new_format_job).state, JobState::Queued);
    for site in &sites {
        wait_for_node_versions(site, OLD_VERSION);
    }
    barrier.release_jobs();
    site_a.build_pbs_command("qalter", &["-N", "renamed", &held_job]).expect_success();
    site_a.build_pbs_command("qrls", &[&held_job]).expect_success();
    let is_idle =
        |site: &Site| site.list_items::<Job>(&["jobs"]).is_some_and(|jobs| jobs.is_empty());
    wait_while_progressing(
        "every job ends",
        || load.execution_log.get_size(),
        || sites.iter().all(is_idle),
    );

    assert_eq!(barrier.read_arrived_job_ids().len(), NODES.len(), "a long job was restarted");
    for job in long_jobs.map(|id| site_a.get_job(&id)) {
        assert_eq!((job.exit_status, job.run_count), (Some(3), 1), "{job:#?}");
        assert_eq!(
            fs::read_to_string(&job.stdout).expect("failed to read the job's stdout file"),
            "before\nafter\n"
        );
    }
    let new_format_job = site_a.get_job(&new_format_job);
    assert_eq!(
        (new_format_job.exit_status, new_format_job.exec_site.as_deref()),
        (Some(0), Some("b"))
    );
    let result = load.verify_results(&sites, NODE_CPUS);
    assert_eq!(result.in_doubt_job_ids, [""; 0]);
    assert!(result.routes.contains_key("a to b"));
    for site in &sites {
        wait_for_node_versions(site, NEW_VERSION);
    }

    for process in sites.iter().flat_map(Site::iter_processes) {
        process.kill_process();
    }
    assert_backup_restores(&site_a.servers[0], &backup, &held_job);
}

impl RollingUpgrade<'_> {
    /// Upgrades `process` while jobs arrive, and then runs a remote job on every node.
    fn run_step(&self, process: &DaemonProcess) {
        let previous_count = self.allowed_count.fetch_add(self.jobs_per_step, Ordering::Relaxed);
        let target_count = previous_count + self.jobs_per_step / 3;
        wait_until("target_count submits are acknowledged", || {
            self.load.get_acknowledged_count() >= target_count
        });
        process.upgrade_binary(&get_binary_path());
        println!("upgraded {}", process.host.name);

        let [site_a, site_b] = self.sites;
        for site in self.sites {
            site.wait_for_replicas();
        }
        let probes = NODES.map(|node| {
            let origin = if node.starts_with('a') { site_b } else { site_a };
            let select = format!("select=1:ncpus=1:host={node}");
            let options = ["-p", "1000", "-l", &select, "-W", "sandbox=PRIVATE"];
            (origin, submit_job(origin, &options, "echo probe"))
        });
        for (origin, id) in probes {
            wait_until(&format!("{id} ends"), || origin.get_job(&id).state == JobState::Finished);
            let job = origin.get_job(&id);
            assert_eq!((job.exit_status, job.run_count), (Some(0), 1), "{job:#?}");
            assert_eq!(
                fs::read_to_string(&job.stdout).expect("failed to read the job's stdout file"),
                "probe\n"
            );
        }
    }
}

fn add_old_site(deployment: &mut Deployment, name: &str) -> Site {
    let binary = env::var_os("HANSA_RELEASE_BIN").expect("tests/system/run sets HANSA_RELEASE_BIN");
    let mut config = SiteConfig::new(name, &[NODE_CPUS; 2]);
    config.policy += "filesystems.all = '/'\nexecution.login_shell = false";
    deployment.add_site(&SiteConfig { replica_count: 3, binary: PathBuf::from(binary), ..config })
}

fn submit_job(site: &Site, options: &[&str], command: &str) -> String {
    let options = [&["-l", "walltime=1800"], options].concat();
    site.build_qsub_command(&options, &format!("#!/bin/sh\n{command}\n"))
        .expect_success()
        .trim()
        .to_owned()
}

/// Submits a job with a lease that runs for the entire upgrade.
fn submit_long_job(site: &Site, node: &str, barrier: &JobBarrier) -> String {
    let select = format!("select=1:ncpus=1:host={node}");
    let lease = format!("rerun_after={LEASE_SECONDS}");
    let options = ["-l", &select, "-W", &lease, "-W", "sandbox=PRIVATE"];
    submit_job(site, &options, &format!("echo before; {barrier}; echo after; exit 3"))
}

/// Submits a job for site b that the old format cannot represent, and waits until `hansa why`
/// reports the version mismatch.
fn submit_new_format_job(site: &Site, directory: &Path) -> String {
    fs::write(directory.join("input"), "data").expect("failed to write the input file");
    let stage_in = format!("stagein={0}/copy@localhost:{0}/input", directory.display());
    let options = ["-l", "select=1:ncpus=1:host=b-n1", "-W", "sandbox=HOME", "-W", &stage_in];
    let id = submit_job(site, &options, "true");
    let expected =
        format!("needs format version {NEW_VERSION}, and that site has version {OLD_VERSION}");
    wait_until("`hansa why` names both versions", || {
        site.build_hansa_command(&["why", &id]).expect_success().contains(&expected)
    });
    id
}

/// Waits for `LEASE_SECONDS` of walltime, after which a lease would have expired unless the new
/// daemons renewed it.
fn wait_for_lease_renewals(site: &Site, ids: &[String]) {
    let get_walltime = |id: &str| {
        let job = site.get_job(id);
        assert_eq!((job.state, job.run_count), (JobState::Running, 1), "{job:#?}");
        job.usage.map(|usage| usage.walltime_s)
    };
    let start_walltime = wait_for_value("usage is reported", || get_walltime(&ids[0]));
    let end_walltime = Some(start_walltime + f64::from(LEASE_SECONDS));
    wait_until("one lease period has elapsed", || {
        ids.iter().all(|id| get_walltime(id) > end_walltime)
    });
}

fn get_site_version(site: &Site) -> Option<u16> {
    let status: SiteStatus = serde_json::from_str(
        &site.build_hansa_command(&["status", "--json"]).capture_output().stdout,
    )
    .ok()?;
    Some(status.format_version)
}

fn wait_for_site_version(site: &Site, version: u16) {
    wait_until("the site reports the expected format version", || {
        get_site_version(site) == Some(version)
    });
}

fn wait_for_node_versions(site: &Site, version: u16) {
    wait_until(&format!("the nodes of {} have version {version}", site.name), || {
        let nodes = site.list_items::<Node>(&["nodes"]);
        nodes.is_some_and(|nodes| nodes.iter().all(|node| node.format_version == Some(version)))
    });
}

/// Restores the old release's `backup` on the host of `old_server`, which has stopped.
fn assert_backup_restores(old_server: &DaemonProcess, backup: &Path, held_job: &str) {
    let directory = format!("{}-restored", old_server.get_state_directory());
    let (host, program) = (&old_server.host, get_binary_path().display().to_string());
    let listen = format!("{}:7400", host.address);
    host.build_command(&[&program, "restore", "--dir", &directory, "--listen", &listen])
        .arg(backup)
        .expect_success();
    let arguments = [&program, "server", "--dir", &directory].map(String::from).into();
    let _server = DaemonProcess::spawn(host.clone(), arguments, format!("{directory}.log").into());

    let list_jobs = || {
        let command = TestCommand::new(&program).args(&["jobs", "--json"]);
        let output =
            command.env("HANSA_SOCKET", format!("{directory}/server.sock")).capture_output();
        serde_json::from_str::<Vec<Job>>(&output.stdout).ok()
    };
    let jobs = wait_for_value("the restored site responds", list_jobs);
    let states: Vec<_> = jobs.iter().map(|job| job.state).collect();
    assert_eq!(states, [[JobState::Running; NODES.len()].as_slice(), &[JobState::Held]].concat());
    assert_eq!(jobs[NODES.len()].id, held_job);
}
