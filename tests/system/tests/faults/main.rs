//! Three sites of three replicas run jobs under network partitions, SIGKILL and SIGSTOP.
//!
//! `HANSA_FAULT_JOBS` sets the job count, `HANSA_FAULTS` the fault count and `HANSA_SEED` the
//! random seed.

mod fault;
mod preemption;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hansa_system_tests::{
    Deployment, LoadGenerator, Site, SiteConfig, read_setting, wait_while_progressing,
};
use hansa_tests::json::Job;
use hansa_tests::wait_for_value;

use fault::Fault;
use preemption::{EXECUTOR_SITES, RemoteJobWorkload};

const NODE_CPUS: usize = 3;

/// Adds a site with three replicas. The second node of site `a` is a login host, and site `c` is
/// behind a firewall.
fn add_replicated_site(deployment: &mut Deployment, name: &str) -> Site {
    let nodes = [NODE_CPUS, if name == "a" { 0 } else { NODE_CPUS }];
    let mut config = SiteConfig::new(name, &nodes);
    config.policy += "filesystems.all = '/'";
    deployment.add_site(&SiteConfig { replica_count: 3, is_outbound_only: name == "c", ..config })
}

#[test]
#[ignore = "needs tests/system/run"]
fn no_job_is_lost_duplicated_or_stalled_under_faults() {
    let (job_count, fault_count) =
        (read_setting("HANSA_FAULT_JOBS", 10_000), read_setting("HANSA_FAULTS", 100));
    let mut deployment = Deployment::default();
    let sites = ["a", "b", "c"].map(|name| add_replicated_site(&mut deployment, name));
    for (joiner, inviter) in [(1, 0), (2, 0), (2, 1)] {
        sites[joiner].pair_with(&sites[inviter]);
    }

    // Submits are throttled to the fault rate, so that both continue for the whole run.
    let load = LoadGenerator::new(&deployment.get_work_directory(), job_count);
    let allowed_count = AtomicUsize::new(0);
    thread::scope(|scope| {
        let submitters = scope.spawn(|| load.submit_all(&sites, &allowed_count));
        inject_faults(&sites, |number| {
            allowed_count.store(job_count * number / fault_count, Ordering::Relaxed);
            number <= fault_count || !submitters.is_finished()
        });
    });

    wait_until_idle(&sites, || load.execution_log.get_size());
    let result = load.verify_results(&sites, NODE_CPUS);
    assert!(
        result.in_doubt_job_ids.len() <= 2 * NODE_CPUS,
        "more than 2 * NODE_CPUS jobs have an in-doubt start"
    );
    assert!(result.routes.contains_key("a to c"), "outbound-only site c ran no job of site a");
}

#[test]
#[ignore = "needs tests/system/run"]
fn no_preempted_job_fails_or_runs_twice() {
    let (mut deployment, fault_count) =
        (Deployment::default(), read_setting("HANSA_FAULTS", 100) / 2);
    let mut add_site = |name, cpus, rules: String| {
        let nodes = [cpus];
        let mut config = SiteConfig::new(name, &nodes);
        config.policy +=
            &format!("filesystems.all = '/'\nexecution.stage_in_timeout = '1m'\n{rules}");
        deployment.add_site(&config)
    };
    let mut sites = vec![add_site("a", 0, String::new())];
    for (name, preempt_mode, _) in EXECUTOR_SITES {
        sites.push(add_site(
            name,
            1,
            format!("queues.owners.preempt = {{ guests = true, by = ['{preempt_mode}'] }}"),
        ));
    }
    let (origin, executors) = (&sites[0], &sites[1..]);
    for executor in executors {
        executor.pair_with(origin);
    }

    let remote_jobs = &RemoteJobWorkload::from_directory(&deployment.get_work_directory());
    thread::scope(|scope| {
        // Continue until every preemption mode has occurred, which nearly always happens early.
        let should_continue = move |number| {
            number <= fault_count
                || (number <= 10 * fault_count && !remote_jobs.has_seen_every_preempt_mode(origin))
        };
        let sites = &sites;
        let fault_thread = scope.spawn(move || inject_faults(sites, should_continue));
        remote_jobs.submit_jobs_until(origin, executors, || fault_thread.is_finished());
    });
    wait_until_idle(&sites, || {
        origin.list_items::<Job>(&["jobs"]).map_or(0, |jobs| jobs.len() as u64)
    });
    remote_jobs.verify_results(origin);
}

/// Injects faults in sequence while `should_continue` returns true for the next fault's number.
fn inject_faults(sites: &[Site], mut should_continue: impl FnMut(usize) -> bool) {
    let seed = read_setting("HANSA_SEED", fastrand::u64(..1_000_000));
    println!("HANSA_SEED={seed}");
    let (mut random, mut active_faults) = (Rng::with_seed(seed), VecDeque::new());
    let mut fault_counts = BTreeMap::<_, usize>::new();
    for number in (1..).take_while(|number| should_continue(*number)) {
        let fault = Fault::choose_random_fault(sites, &mut random);
        *fault_counts.entry(fault.kind).or_default() += 1;
        active_faults.push_back(fault);
        // Two faults overlap at a time. Every 25th fault lasts longer than every timeout.
        let millis = if number % 25 == 0 { 15_000 } else { random.u64(100..1500) };
        for fault in &active_faults {
            fault.inject_failures();
        }
        thread::sleep(Duration::from_millis(millis));
        if active_faults.len() == 2
            && let Some(fault) = active_faults.pop_front()
        {
            fault.clear_failures();
        }
    }
    for fault in &active_faults {
        fault.clear_failures();
    }
    println!("{} faults: {fault_counts:?}", fault_counts.values().sum::<usize>());
}

fn wait_until_idle(sites: &[Site], progress: impl Fn() -> u64) {
    let recovery_start_time = Instant::now();
    let is_idle = || {
        sites
            .iter()
            .all(|site| site.list_items::<Job>(&["jobs"]).is_some_and(|jobs| jobs.is_empty()))
    };
    wait_while_progressing("every job ends", progress, is_idle);
    println!("the last job ended {:.1?} after the last fault", recovery_start_time.elapsed());
    for process in sites.iter().flat_map(Site::iter_processes) {
        process.assert_not_crashed();
    }
    for site in sites {
        site.wait_for_replicas();
    }
}

/// Checks that a submit during failover creates one job, and prints the latency of a submit that
/// starts when the leader fails.
#[test]
#[ignore = "needs tests/system/run"]
fn submit_during_failover_creates_one_job() {
    let mut deployment = Deployment::default();
    let site = add_replicated_site(&mut deployment, "a");
    let mut acknowledged_ids = Vec::new();
    for create_fault in [Fault::kill_process, Fault::suspend_process, Fault::isolate_host] {
        let (mut latencies, mut kind) = (Vec::new(), "");
        for _ in 0..3 {
            site.wait_for_replicas();
            let leader = wait_for_value("there is a leader", || site.find_leader());
            let fault = create_fault(leader, std::slice::from_ref(&site));
            fault.inject_failures();
            let start_time = Instant::now();
            acknowledged_ids.push(
                site.build_qsub_command(&["-h"], "#!/bin/sh").expect_success().trim().to_owned(),
            );
            latencies.push(start_time.elapsed());
            fault.clear_failures();
            kind = fault.kind;
        }
        println!("failover after {kind}: {latencies:.2?}");
    }
    let listed_jobs =
        wait_for_value("the site responds", || site.list_items::<Job>(&["jobs", "--all"]));
    assert_eq!(listed_jobs.into_iter().map(|job| job.id).collect::<Vec<_>>(), acknowledged_ids);
}
