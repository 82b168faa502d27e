//! Property tests on random sites and jobs, checked with simple sums that share no code with the
//! planner.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use hansa_model::{
    Arrangement, Chunk, DurationMs, JobNumber, Placement, ReservationNumber, ResourceRequest,
    TimestampMs,
};
use hansa_scheduler::StartDecision;

use crate::harness::{SchedulerHarness, parse_class};

const SEED_COUNT: u64 = 60;
const MAX_USER_CPUS: u64 = 24;
const LICENCE_COUNT: usize = 2;

fn pick_random<'a>(random: &mut Rng, options: &[&'a str]) -> &'a str {
    options[random.usize(..options.len())]
}

fn generate_nodes(random: &mut Rng) -> String {
    let mut generate_node_class = |cluster_name| {
        let (count, ncpus, mem) = (random.u8(1..6), 2 << random.u8(..3), random.u8(4..17));
        format!("{count}:ncpus={ncpus}:mem={mem}gb:ngpus={}:cluster={cluster_name}", random.u8(..3))
    };
    ["a", "b", "a"].map(&mut generate_node_class).join("+")
}

fn generate_chunk(random: &mut Rng) -> String {
    let extra = pick_random(random, &["", "", "", ":ngpus=1", ":cluster=a", ":cluster=^a"]);
    format!("{}:ncpus={}:mem={}gb{extra}", random.u8(1..4), random.u8(1..5), random.u8(1..6))
}

fn generate_job(random: &mut Rng, max_chunk_groups: u8) -> String {
    let select: Vec<_> =
        (0..random.u8(1..=max_chunk_groups)).map(|_| generate_chunk(random)).collect();
    let place =
        pick_random(random, &["free", "free", "free", "pack", "scatter", "excl", "cluster"]);
    let user = pick_random(random, &["ann", "bob", "cid"]);
    format!("{} place={place} user={user} walltime={}", select.join("+"), random.u8(1..60))
}

/// Iterates over each chunk instance of `placement`, with its node.
fn iter_placed_chunks<'a>(
    request: &'a ResourceRequest,
    placement: &'a Placement,
) -> impl Iterator<Item = (&'a str, &'a Chunk)> {
    placement.iter().flat_map(|assignment| {
        vec![
            (assignment.node.as_str(), &request.chunks[usize::from(assignment.chunk)]);
            assignment.count as usize
        ]
    })
}

fn assert_start_valid(site: &SchedulerHarness, start: &StartDecision) {
    let request = &start.mapped_class.class.request;
    let placed_chunks: Vec<_> = iter_placed_chunks(request, &start.placement).collect();
    assert_eq!(placed_chunks.len() as u64, request.count_chunks());
    let get_cluster = |node: &str| site.nodes[node].hardware.resources["cluster"].clone();
    for &(name, chunk) in &placed_chunks {
        let node = &site.nodes[name];
        assert!(node.is_available);
        assert!(
            !node.maintenance.is_some_and(
                |window| window.overlaps_interval(site.now, site.now + request.walltime)
            )
        );
        if let Some(requested) = chunk.resources.get("cluster") {
            assert_eq!(get_cluster(name) == "a", requested == "a");
        }
        assert!(
            request.place.group.is_none() || get_cluster(name) == get_cluster(placed_chunks[0].0)
        );
    }
    let distinct_node_count =
        placed_chunks.iter().map(|placed_chunk| placed_chunk.0).collect::<BTreeSet<_>>().len();
    match request.place.arrangement {
        Arrangement::Pack => assert_eq!(distinct_node_count, 1),
        Arrangement::Scatter => assert_eq!(distinct_node_count, placed_chunks.len()),
        Arrangement::Free => {}
    }
}

fn assert_totals_within_limits(site: &SchedulerHarness) {
    let (mut used, mut user_cpus, mut licence_count) = (BTreeMap::new(), BTreeMap::new(), 0);
    for (start, _) in &site.running {
        let class = &start.mapped_class.class;
        if class.queue.to_reservation_number().is_none() {
            *user_cpus.entry(&class.owner).or_insert(0) += class.request.count_cpus();
        }
        licence_count += class.request.job_wide.len();
        for (node, chunk) in iter_placed_chunks(&class.request, &start.placement) {
            let (cpus, mem, gpus, jobs) = used.entry(node).or_insert((0, 0, 0, BTreeMap::new()));
            (*cpus, *mem, *gpus) = (*cpus + chunk.ncpus, *mem + chunk.mem.0, *gpus + chunk.ngpus);
            jobs.insert(start.allocation, class.request.place.exclusive);
        }
    }
    for (node, (cpus, mem, gpus, jobs)) in used {
        let hardware = &site.nodes[node].hardware;
        assert!(
            cpus <= hardware.ncpus && mem <= hardware.mem.0 && gpus as usize <= hardware.gpus.len(),
            "{node}"
        );
        assert!(jobs.len() == 1 || !jobs.values().any(|exclusive| *exclusive), "{node} is shared");
    }
    assert!(
        licence_count <= LICENCE_COUNT && user_cpus.values().all(|cpus| *cpus <= MAX_USER_CPUS)
    );
}

#[test]
fn constraints_are_respected_and_all_feasible_jobs_start() {
    let mut total_started = 0;
    for seed in 0..SEED_COUNT {
        let random = &mut Rng::with_seed(seed);
        let policy = format!(
            "limits = [{{ user = '*', max.ncpus = {MAX_USER_CPUS} }}]
             resources.matlab = {{ kind = 'licence', total = {LICENCE_COUNT} }}
             scheduling = {{ backfill = {}, node_choice = '{}' }}",
            pick_random(random, &["'none'", "'easy'", "3", "'conservative'"]),
            pick_random(random, &["pack", "least_load", "round_robin"]),
        );
        let mut site = SchedulerHarness::new(&policy, &generate_nodes(random));
        let (mut started, mut reservation_count) = (BTreeSet::new(), 0);
        for step in 0.. {
            let node = format!("n{}", random.usize(1..=site.nodes.len()));
            let event_time = site.now.as_secs() + random.i64(0..50);
            match if step < 80 { random.u8(..20) } else { u8::MAX } {
                0 => site.set_maintenance(&node, event_time, Some(event_time + 30)),
                1 => site.update_node(&node, |node| node.is_available = false),
                2 => site.scheduler.set_policy(crate::harness::parse_policy(&policy)),
                3 => {
                    let (reserved_class, start) =
                        (parse_class(&generate_chunk(random)), TimestampMs::from_secs(event_time));
                    let (owner, request) = (&reserved_class.account, &reserved_class.class.request);
                    if let Ok(placement) =
                        site.scheduler.place_reservation(site.now, owner, request, start)
                    {
                        reservation_count += 1;
                        site.scheduler.add_reservation(
                            ReservationNumber(reservation_count),
                            request,
                            placement,
                            start,
                        );
                    }
                }
                4 => _ = site.submit_job(&format!("1 walltime=40 queue=R{reservation_count}")),
                5 => _ = site.submit_job(&format!("{} matlab=1", generate_job(random, 1))),
                6..16 => _ = site.submit_job(&generate_job(random, 3)),
                _ => {}
            }
            if step == 80 {
                for name in site.nodes.clone().keys() {
                    site.update_node(name, |node| node.is_available = true);
                }
            }
            for start in site.collect_starts() {
                assert_start_valid(&site, &start);
                assert!(started.insert(start.job), "seed {seed}: a job starts twice");
            }
            assert_totals_within_limits(&site);
            site.now = match site.scheduler.get_next_wake_time() {
                _ if step <= 80 || !site.running.is_empty() => {
                    site.now + DurationMs(random.u64(..6) * 1000)
                }
                Some(wake_time) => wake_time,
                None => break,
            };
            // Finish some jobs early and leave others running past their walltime.
            let (now, salt) = (site.now, random.u64(..));
            site.finish_jobs_where(|start, _| {
                start.job.is_some_and(|JobNumber(job)| (job ^ salt) % 5 == 0)
            });
            site.finish_jobs_where(|start, started_at| {
                now > started_at + start.mapped_class.class.request.walltime.saturating_mul(2)
            });
        }
        for job in
            (0..site.jobs.len() as u64).filter(|job| !started.contains(&Some(JobNumber(*job))))
        {
            let reason = site.get_pending_status(job).reason;
            assert!(
                reason.is_permanent(),
                "seed {seed}: job {job} never started, and its reason is not permanent: {reason}"
            );
        }
        total_started += started.len();
    }
    assert!(total_started as u64 > 20 * SEED_COUNT, "only {total_started} jobs started");
}

#[test]
fn backfill_never_delays_reserved_start() {
    let mut met_estimate_count = 0;
    for seed in 0..SEED_COUNT {
        let random = &mut Rng::with_seed(seed);
        // Only conservative backfill keeps a start estimate when a higher-priority job arrives.
        let policy = pick_random(random, &["order = 'arrival'", "backfill = 'conservative'"]);
        let max_chunk_groups = if policy.contains("conservative") { 2 } else { 1 };
        let mut site =
            SchedulerHarness::new(&format!("[scheduling]\n{policy}"), &generate_nodes(random));
        site.set_maintenance("n1", 40, Some(70));
        let mut estimates = BTreeMap::new();
        for second in 0..300 {
            let (now, salt) = (site.set_time(second).now, random.u64(..));
            site.finish_jobs_where(|start, started_at| {
                now >= started_at + start.mapped_class.class.request.walltime
                    || start.job.is_some_and(|JobNumber(job)| (job ^ salt) % 40 == 0)
            });
            if second < 40 {
                site.submit_job(&format!(
                    "{} project=p{second}",
                    generate_job(random, max_chunk_groups)
                ));
            }
            if site.scheduler.needs_cycle(now) {
                let result = site.scheduler.run_cycle(now, &site.decayed_usage);
                for (class, start) in result.start_estimates {
                    let previous_estimate = estimates.insert(class, start);
                    assert!(
                        previous_estimate.is_none_or(|previous| start <= previous),
                        "seed {seed}: a reserved start moved later"
                    );
                }
                for start in result.starts {
                    met_estimate_count +=
                        u64::from(estimates.remove(&start.mapped_class.id).is_some());
                    site.running.push((start, now));
                }
            }
            assert!(
                estimates.values().all(|start| *start > now),
                "seed {seed}: a reserved start was missed"
            );
        }
    }
    assert!(
        met_estimate_count > 5 * SEED_COUNT,
        "only {met_estimate_count} start estimates were met"
    );
}

/// Compares the planner's sweep and start bound cache with a simulation that tries each second in
/// order.
#[test]
fn start_estimate_equals_earliest_feasible_start() {
    for seed in 0..SEED_COUNT {
        let random = &mut Rng::with_seed(seed);
        let (nodes, requested_job) = (generate_nodes(random), generate_job(random, 1));
        let background_jobs: Vec<_> = (0..25).map(|_| generate_job(random, 2)).collect();
        let mut site = SchedulerHarness::new("", &nodes);
        site.set_maintenance("n2", 20, Some(45));
        for request in &background_jobs {
            site.submit_and_place(request);
            let job = site.jobs.len() - 1;
            site.scheduler.set_pending_job(&site.jobs[job], JobNumber(job as u64), site.now, 0);
        }
        let job = site.submit_job(&requested_job);
        let estimate = site.get_estimated_start(job);
        let actual_start = (0..130).find(|&second| {
            let now = site.set_time(second).now;
            site.finish_jobs_where(|start, _| {
                now >= TimestampMs(0) + start.mapped_class.class.request.walltime
            });
            site.scheduler.set_free_licences(&"any".into(), Some(second.unsigned_abs()));
            !site.run_cycle().is_empty()
        });
        assert_eq!(estimate, actual_start, "seed {seed}");
    }
}
