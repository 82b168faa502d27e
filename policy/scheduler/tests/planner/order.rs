//! Tests of job ordering: the priority formula, fairshare and scheduler plugins.

use hansa_model::{DurationMs, TimestampMs};
use hansa_scheduler::{PluginError, PluginJob, PluginNode, SchedulerPlugin};

use crate::harness::{SchedulerHarness, parse_class};

fn get_first_started_job(policy: &str, requests: [&str; 2]) -> u64 {
    let mut site = SchedulerHarness::new(policy, "ncpus=1:mem=1gb");
    for request in &requests {
        site.submit_job(request);
    }
    site.run_cycle()[0]
}

#[test]
fn priority_rules_and_weights_override_default_order() {
    let long_request = "1 walltime=10h user=bob group=lab project=p software=key queue=vip";
    let get_first_with_rule =
        |rule| get_first_started_job(&format!("queues.vip = {{}}\n{rule}"), ["1", long_request]);
    assert_eq!(get_first_with_rule(""), 0);
    assert_eq!(get_first_with_rule("scheduling.weights.walltime = -1"), 1);
    for rule in
        ["users = ['bob']", "groups = ['lab']", "projects = ['p']", "resources.software = 'k*'"]
    {
        assert_eq!(
            get_first_started_job(
                &format!("queues.vip = {{}}\n[[scheduling.first]]\n{rule}"),
                ["1", long_request]
            ),
            1
        );
    }
    assert_eq!(get_first_started_job("queues.vip.priority = 10", ["1", long_request]), 1);
    assert_eq!(get_first_started_job("", ["1", "1 priority=5"]), 1);
    assert_eq!(
        get_first_started_job("", ["1", "1 priority=1023 user=bob"]),
        0,
        "-p must not raise priority over other users' jobs"
    );
}

#[test]
fn remote_jobs_rank_equal_or_last_as_configured() {
    for (rank, expected_first) in [("equal", None), ("last", Some(0))] {
        let mut site =
            SchedulerHarness::new(&format!("scheduling.guests.rank = '{rank}'"), "ncpus=1");
        site.set_time(10).submit_job("1");
        site.scheduler.set_advert(
            &parse_class("1 user=eva@far"),
            1,
            TimestampMs(0),
            TimestampMs(0),
        );
        assert_eq!(site.collect_starts()[0].job.map(u64::from), expected_first);
    }
}

#[test]
fn starving_job_starts_before_higher_priority_job() {
    let mut site = SchedulerHarness::new("scheduling.starving_after = 60", "ncpus=1");
    let long_job = site.submit_job("1 walltime=100h");
    site.set_time(60).submit_job("1");
    assert_eq!(site.run_cycle(), [long_job]);
}

/// Keeps every user's queue non-empty for two weeks, and returns each user's percentage of the CPU
/// time.
fn simulate_saturated_queue<const N: usize>(policy: &str, users: [(&str, u64); N]) -> [u64; N] {
    let mut site = SchedulerHarness::new(policy, "4:ncpus=4:mem=16gb");
    for (request, _) in &users {
        site.submit_array(request, 100_000);
    }
    let mut used = [0; N];
    for hour in 0..14 * 24 {
        let now = site.set_time(hour * 3600).now;
        let get_runtime_hours = |start: &hansa_scheduler::StartDecision| {
            users[start.job.map_or(0, u64::from) as usize].1
        };
        site.finish_jobs_where(|start, started_at| {
            now.duration_since(started_at) >= DurationMs::from_secs(3600 * get_runtime_hours(start))
        });
        site.run_cycle();
        for (start, _) in &site.running {
            used[start.job.map_or(0, u64::from) as usize] +=
                start.mapped_class.class.request.count_cpus();
        }
    }
    used.map(|user_usage| {
        (user_usage as f64 * 100.0 / used.iter().sum::<u64>() as f64).round() as u64
    })
}

#[test]
fn usage_matches_3_to_1_shares_for_any_job_size() {
    for (ann, bob) in [
        (("1 walltime=2h", 1), ("1 walltime=2h user=bob", 1)),
        (("ncpus=4 walltime=48h", 9), ("1 walltime=1h user=bob", 1)),
        (("1 walltime=1h", 1), ("2:ncpus=4 walltime=24h user=bob", 5)),
    ] {
        let [ann_percent, _] =
            simulate_saturated_queue("fairshare.users = { ann = 3, bob = 1 }", [ann, bob]);
        assert!((74..=76).contains(&ann_percent), "{ann_percent}");
    }
}

#[test]
fn branch_gets_its_share_regardless_of_user_count() {
    let policy = "[fairshare]\nusers.bob = 4
                  branches.physics = { shares = 1, groups = ['physics'] }
                  branches.art = { shares = 1, users = ['cid'] }";
    let users = [
        "1 walltime=1h group=physics",
        "1 walltime=1h group=physics user=bob",
        "1 walltime=1h user=cid",
    ];
    assert_eq!(simulate_saturated_queue(policy, users.map(|user| (user, 1))), [10, 40, 50]);
}

#[test]
fn memory_is_charged_when_its_share_exceeds_cpu_share() {
    let users = [("mem=8gb walltime=1h", 1), ("mem=1gb walltime=1h user=bob", 1)];
    let [ann_percent, _] = simulate_saturated_queue("fairshare.users.ann = 1", users);
    assert!(
        (32..=34).contains(&ann_percent),
        "each of ann's CPUs is charged double, so expected about 33%, got {ann_percent}%"
    );
}

#[test]
fn remote_usage_is_scaled_by_remote_weight() {
    for (weight, expected_first) in [(1, 1), (0, 0)] {
        let mut site =
            SchedulerHarness::new(&format!("fairshare.remote_weight = {weight}"), "ncpus=1");
        let jobs = [site.submit_job("1"), site.submit_job("1 user=bob")];
        let build_usage = |amount| vec![(parse_class("1").class.owner.clone(), amount)];
        site.scheduler.set_remote_usage(&"far".parse().unwrap(), site.now, build_usage(9_000_000));
        site.scheduler.set_remote_usage(&"far".parse().unwrap(), site.now, build_usage(5_000_000));
        let shares = site.scheduler.get_share_table(site.now, &site.decayed_usage);
        assert_eq!(shares, [("ann".into(), 500, 1000 * weight), ("bob".into(), 500, 0)]);
        assert_eq!(site.run_cycle(), [jobs[expected_first]]);
    }
}

/// Test plugin that prefers long jobs and the last node, and fails for jobs of `eve`.
struct TestPlugin;

impl SchedulerPlugin for TestPlugin {
    fn begin_cycle(&mut self, _: TimestampMs) -> Result<bool, PluginError> {
        Ok(true)
    }

    fn compute_priority(&mut self, job: &PluginJob) -> Result<Option<f64>, PluginError> {
        match job.account.as_str() {
            "eve" => Err("no eve".into()),
            _ => Ok(Some(job.class.request.walltime.0 as f64)),
        }
    }

    fn can_rank_nodes(&self, _: &PluginJob) -> bool {
        true
    }

    fn rank_nodes(
        &mut self,
        _: &PluginJob,
        nodes: &[PluginNode],
    ) -> Result<Vec<usize>, PluginError> {
        Ok(vec![99, nodes.len() - 1, nodes.len() - 1])
    }

    fn get_next_change_time(&self, _: TimestampMs) -> Option<TimestampMs> {
        None
    }
}

#[test]
fn plugin_orders_jobs_and_nodes_until_failure() {
    let mut site = SchedulerHarness::new("", "3:ncpus=1");
    site.scheduler.set_plugin(Some(Box::new(TestPlugin)));
    assert_eq!(site.submit_and_place("2"), "n3*1+n1*1");
    let [short_job, long_job, longer_job] =
        ["1", "1 walltime=200", "1 walltime=300"].map(|request| site.submit_job(request));
    assert_eq!((site.run_cycle(), site.scheduler.get_alerts().len()), (vec![longer_job], 0));
    site.submit_job("1 user=eve walltime=9h");
    assert_eq!(site.finish_job(0).run_cycle(), [short_job, long_job]);
    assert!(site.scheduler.get_alerts()[0].contains("no eve"));
}

#[test]
fn large_short_job_backlog_does_not_starve_other_users() {
    let mut site = SchedulerHarness::new("", "ncpus=2");
    let earlier_job = site.submit_job("1 user=bob walltime=1h");
    site.run_cycle();
    site.set_time(30).finish_job(earlier_job);
    let large_array = site.submit_array("1 walltime=24h", 1000);
    for second in 30..60 {
        site.set_time(second).finish_job(large_array).run_cycle();
    }
    let other_jobs =
        [site.submit_job("1 user=bob walltime=1h"), site.submit_job("1 user=cid walltime=24h")];
    assert_eq!(site.set_time(60).finish_job(large_array).run_cycle(), other_jobs);
}
