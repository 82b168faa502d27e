//! Tests of the lending limits, which count what remote jobs block.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use hansa_model::policy::parse_amount;
use hansa_model::{ByteSize, DurationMs, SiteName};
use hansa_scheduler::{PreemptionState, StartDecision};

use crate::harness::{SchedulerHarness, parse_class, parse_policy};

const GIB: u64 = 1 << 30;

/// Advertises `count` jobs of the class `text`, and returns the starts of the next cycle.
fn advertise_jobs(site: &mut SchedulerHarness, text: &str, count: u64) -> Vec<StartDecision> {
    site.scheduler.set_advert(&parse_class(text), count, site.now, site.now);
    site.collect_starts()
}

fn format_advert_reason(site: &mut SchedulerHarness, text: &str) -> String {
    let (now, class) = (site.now, parse_class(text));
    site.scheduler.explain_pending_job(now, &site.decayed_usage, &class, None).reason.to_string()
}

fn list_nodes(start: &StartDecision) -> BTreeSet<&str> {
    start.placement.iter().map(|assignment| assignment.node.as_str()).collect()
}

#[test]
fn lend_percent_limits_each_resource_and_counts_exclusive_nodes() {
    for (job, expected_count, expected_limit) in [
        ("ncpus=1 place=excl", 1, "4 ncpus"),
        ("ncpus=1", 4, "4 ncpus"),
        ("ncpus=1:mem=3gb", 2, "8gb mem"),
        ("ncpus=1:ngpus=1", 2, "2 ngpus"),
        ("ncpus=1:scratch_local=2gb:scratch_ssd=1gb", 3, "10gb disk"),
    ] {
        let nodes = "4:ncpus=4:mem=8gb:ngpus=2:scratch_local=6gb:scratch_ssd=4gb";
        let mut site = SchedulerHarness::new("scheduling.guests.lend_percent = 25", nodes);
        let job = format!("{job} user=eva@far");
        assert_eq!(advertise_jobs(&mut site, &job, 9).len(), expected_count, "{job}");
        let expected_reason =
            format!("the limit for all remote jobs is {expected_limit} at a time");
        assert_eq!(format_advert_reason(&mut site, &job), expected_reason);
    }
}

#[test]
fn each_peer_has_its_own_limit_with_fallback_per_resource() {
    let policy = "peers.'*'.lend = { ncpus = 2, ngpus = 0 }\npeers.big.lend.ncpus = 5";
    let mut site = SchedulerHarness::new(policy, "ncpus=16:ngpus=2");
    for (origin, expected_count) in [("far", 2), ("near", 2), ("big", 5)] {
        assert_eq!(
            advertise_jobs(&mut site, &format!("1 user=eva@{origin}"), 9).len(),
            expected_count
        );
    }
    assert_eq!(
        format_advert_reason(&mut site, "ngpus=1 user=eva@big"),
        "the request exceeds the limit for site big, which is 0 ngpus"
    );
    assert_eq!(site.submit_and_place("ncpus=7:ngpus=2"), "n1*1");
}

#[test]
fn exclusive_job_is_placed_on_nodes_that_fit_the_limit() {
    let policy = "peers.far.lend = { ncpus = 6, ngpus = 0 }";
    let nodes = "ncpus=2:ngpus=1+ncpus=3+ncpus=4+ncpus=2+ncpus=8";
    let mut site = SchedulerHarness::new(policy, nodes);
    assert_eq!(
        format_advert_reason(&mut site, "ncpus=5 place=excl user=eva@far"),
        "with exclusive placement the job blocks 8 ncpus, and the limit for site far is 6 ncpus"
    );
    let starts = advertise_jobs(&mut site, "6:ncpus=1 place=excl user=eva@far", 2);
    assert_eq!(starts.iter().map(list_nodes).collect::<Vec<_>>(), [["n3", "n4"].into()]);
}

#[test]
fn virtual_machine_overhead_counts_toward_limit_and_accounting() {
    let mut site =
        SchedulerHarness::new("peers.far.lend.mem = '4gb'", "ncpus=8:mem=16gb:image=debian");
    let starts = advertise_jobs(&mut site, "mem=1gb:image=debian user=eva@far", 4);
    assert_eq!(starts.len(), 2);
    let (class, placement) = (&starts[0].mapped_class.class, &starts[0].placement);
    let blocked = site.scheduler.compute_blocked_resources(class, placement).unwrap();
    // The overhead is 1/32 of the memory plus the default `mem_overhead`.
    assert_eq!((blocked.ncpus, blocked.mem), (1, ByteSize::from_mib(1024 + 32 + 384)));
}

#[test]
fn suspended_job_and_resized_node_count_toward_the_limit() {
    let mut site = SchedulerHarness::new("peers.far.lend.ncpus = 4", "ncpus=2+ncpus=8");
    let allocation = advertise_jobs(&mut site, "1 place=excl user=eva@far", 1)[0].allocation;
    site.update_node("n1", |info| (info.hardware.ncpus, info.is_reachable) = (3, false));
    let suspended_remaining = Some(DurationMs::from_secs(50));
    let state = PreemptionState { suspended_remaining, ..PreemptionState::default() };
    site.scheduler.set_preemption_state(allocation, state);
    assert_eq!(advertise_jobs(&mut site, "1 user=eva@far", 4).len(), 1);
}

#[test]
fn backfill_reservations_of_a_peer_stay_within_its_limit() {
    for backfill in ["8", "'conservative'"] {
        let policy = format!(
            "peers.far.lend.ncpus = 4\nscheduling = {{ order = 'arrival', backfill = {backfill} }}"
        );
        let mut site = SchedulerHarness::new(&policy, "2:ncpus=4");
        site.submit_and_place("2:ncpus=3");
        let remote_class = parse_class("1 place=excl user=eva@far");
        site.scheduler.set_advert(&remote_class, 5, site.now, site.now);
        site.scheduler.set_can_reserve(remote_class.id, true);
        assert!(site.collect_starts().is_empty());
        // Only one node is reserved, so a long job can use the other node's free CPU.
        site.set_time(1).submit_array("1 walltime=999", 2);
        assert_eq!(site.run_cycle().len(), 1, "{backfill}");
        let starts = site.set_time(100).finish_job(0).collect_starts();
        assert_eq!(starts.iter().filter(|start| start.job.is_none()).count(), 1, "{backfill}");
    }
}

/// Sums the CPUs, memory, GPUs and disk that `start` blocks, without the scheduler's code.
fn sum_blocked_amounts(site: &SchedulerHarness, start: &StartDecision) -> [u64; 4] {
    let request = &start.mapped_class.class.request;
    let disk = request.sum_over_chunks(|chunk| {
        chunk.resources.get("scratch_local").and_then(|size| parse_amount(size)).unwrap_or(0)
    });
    if !request.place.exclusive {
        return [request.count_cpus(), request.sum_mem().0, request.count_gpus(), disk];
    }
    let mut amounts = [0, 0, 0, disk];
    for node in list_nodes(start) {
        let hardware = &site.nodes[node].hardware;
        amounts[0] += u64::from(hardware.ncpus);
        amounts[1] += hardware.mem.0;
        amounts[2] += hardware.gpus.len() as u64;
    }
    amounts
}

/// Asserts that the running jobs whose origin satisfies `is_counted` stay within `limits`.
fn assert_within_limits(
    site: &SchedulerHarness,
    limits: [u64; 4],
    seed: u64,
    is_counted: impl Fn(&str) -> bool,
) {
    let mut lent = [0; 4];
    for (start, _) in &site.running {
        if is_counted(start.mapped_class.class.owner.site.as_str()) {
            let blocked = sum_blocked_amounts(site, start);
            lent = std::array::from_fn(|index| lent[index] + blocked[index]);
        }
    }
    assert!(
        (0..4).all(|index| lent[index] <= limits[index]),
        "seed {seed}: {lent:?} exceeds {limits:?}"
    );
}

fn generate_job(random: &mut Rng) -> String {
    let generate_chunk = |random: &mut Rng| {
        let extra = ["", "", ":ngpus=1", ":scratch_local=4gb"][random.usize(..4)];
        format!("{}:ncpus={}:mem={}gb{extra}", random.u8(1..3), random.u8(1..4), random.u8(1..5))
    };
    let select: Vec<_> = (0..random.u8(1..3)).map(|_| generate_chunk(random)).collect();
    let place = ["place=free", "place=excl", "place=excl place=scatter"][random.usize(..3)];
    let origin = ["here", "far", "near"][random.usize(..3)];
    format!("{} {place} user=eva@{origin} walltime={}", select.join("+"), random.u8(5..30))
}

#[test]
fn limits_always_hold_and_every_job_that_fits_them_starts() {
    let (mut remote_start_count, mut over_limit_count) = (0, 0);
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (mut nodes, mut totals) = (Vec::new(), [0; 4]);
        for _ in 0..random.u8(3..14) {
            let (ncpus, mem, ngpus) = (random.u64(2..9), random.u64(4..17), random.u64(..3));
            nodes.push(format!("ncpus={ncpus}:mem={mem}gb:ngpus={ngpus}:scratch_local=10gb"));
            let amounts = [ncpus, mem * GIB, ngpus, 10 * GIB];
            totals = std::array::from_fn(|index| totals[index] + amounts[index]);
        }
        let percent = [30, 60, 100][random.usize(..3)];
        let peer_limits @ [ncpus, mem, ngpus, disk] =
            [random.u64(2..20), random.u64(8..50) * GIB, random.u64(..5), random.u64(..20) * GIB];
        let backfill = ["'none'", "'easy'", "3", "'conservative'"][random.usize(..4)];
        let policy = format!(
            "peers.far.lend = {{ ncpus = {ncpus}, mem = {mem}, ngpus = {ngpus}, disk = {disk} }}
             scheduling = {{ backfill = {backfill}, guests.lend_percent = {percent} }}"
        );
        let mut site = SchedulerHarness::new(&policy, &nodes.join("+"));
        let mut pending_classes = BTreeMap::new();
        for step in 0.. {
            if step < 40 {
                let class = parse_class(&generate_job(random));
                site.scheduler.set_advert(&class, 1, site.now, site.now);
                site.scheduler.set_can_reserve(class.id, random.bool());
                pending_classes.insert(class.id, class);
            }
            if random.u8(..20) == 0 {
                site.scheduler.set_policy(parse_policy(&policy));
            }
            for start in site.collect_starts() {
                assert_eq!(
                    site.scheduler.check_lending_limits(&start.mapped_class),
                    Ok(()),
                    "seed {seed}"
                );
                remote_start_count +=
                    u64::from(start.mapped_class.class.owner.site.as_str() != "here");
                pending_classes.remove(&start.mapped_class.id);
            }
            assert_within_limits(&site, peer_limits, seed, |origin| origin == "far");
            let total_limits = totals.map(|total| total * percent / 100);
            assert_within_limits(&site, total_limits, seed, |origin| origin != "here");
            if step >= 40 && site.running.is_empty() {
                break;
            }
            let now = site.now + DurationMs::from_secs(random.u64(1..5));
            site.now = now;
            site.finish_jobs_where(|start, started_at| {
                now >= started_at + start.mapped_class.class.request.walltime
            });
        }
        for class in pending_classes.values() {
            let reason = site
                .scheduler
                .explain_pending_job(site.now, &site.decayed_usage, class, None)
                .reason;
            assert!(reason.is_permanent(), "seed {seed}: {class:?} never started: {reason}");
            over_limit_count += u64::from(site.scheduler.check_lending_limits(class).is_err());
        }
    }
    assert!(
        remote_start_count > 800 && over_limit_count > 100,
        "{remote_start_count}, {over_limit_count}"
    );
}

#[test]
fn rounded_capacity_summary_accepts_job_that_exactly_fits_the_limit() {
    let mut site =
        SchedulerHarness::new("scheduling.guests.lend_percent = 25", "40:ncpus=2:mem=4001mb");
    let peer: SiteName = "far".parse().unwrap();
    let capacity = site.scheduler.get_queue_capacity(site.now, &"q".parse().unwrap());
    let limits = site.scheduler.get_lending_limits(&peer);
    for (node_count, is_accepted) in [(11, false), (10, true)] {
        let job = format!("{node_count} place=scatter place=excl user=eva@far");
        let result =
            capacity.check_lending_limits(&parse_class(&job).class.request, &peer, &limits);
        assert_eq!(result.is_ok(), is_accepted, "{result:?}");
        assert_eq!(advertise_jobs(&mut site, &job, 1).len(), usize::from(is_accepted));
    }
}
