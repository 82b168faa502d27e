//! Tests of what fairshare charges, and of supplementary groups.

use hansa_model::policy::Policy;
use hansa_model::{DurationMs, GroupName};

use crate::harness::SchedulerHarness;

/// Returns the CPU-milliseconds charged for one second of `job` on a node with 8 CPUs and 2 GPUs.
fn compute_charge(policy: &str, job: &str) -> u64 {
    let mut site = SchedulerHarness::new(policy, "ncpus=8:mem=32gb:ngpus=2");
    site.submit_job(job);
    let start = site.collect_starts().remove(0);
    let class = &start.mapped_class.class;
    site.scheduler.compute_usage_charge(class, &start.placement, DurationMs(1000)).amount
}

fn set_groups(site: &mut SchedulerHarness, user: &str, groups: &[&str]) {
    let groups: Vec<GroupName> =
        groups.iter().map(|group| group.parse().expect("a valid group name")).collect();
    site.scheduler.set_user_groups(&user.parse().expect("a valid user name"), &groups);
}

#[test]
fn dominant_weighted_resource_is_charged() {
    let weighted = "fairshare.weights = { mem = 0, ngpus = 2.5 }";
    for (job, expected_by_default, expected_with_weights) in [
        ("ncpus=3:mem=1gb", 3000, 3000),
        ("ncpus=1:mem=24gb", 6000, 1000),
        ("ncpus=1:ngpus=1", 4000, 10_000),
        ("ncpus=6:ngpus=1", 6000, 10_000),
        ("ncpus=1 place=excl", 8000, 20_000),
    ] {
        assert_eq!(compute_charge("", job), expected_by_default, "{job}");
        assert_eq!(compute_charge(weighted, job), expected_with_weights, "{job}");
    }
}

#[test]
fn invalid_weight_is_rejected() {
    for weight in ["-1", "nan", "1001"] {
        let text = format!("fairshare.weights.ngpus = {weight}");
        let error = Policy::parse(&text.as_str().into()).unwrap_err().to_string();
        assert!(error.contains("from 0 to 1000"), "{error}");
    }
}

#[test]
fn group_limit_counts_running_and_pending_jobs_of_supplementary_members() {
    let mut site = SchedulerHarness::new("limits = [{ group = 'lab', max.ncpus = 4 }]", "ncpus=16");
    site.submit_array("1 user=ann group=ann", 3);
    assert_eq!(site.run_cycle().len(), 3);
    let bob_job = site.submit_array("1 user=bob group=bob", 6);
    set_groups(&mut site, "ann", &["ann", "lab"]);
    set_groups(&mut site, "bob", &["bob", "lab"]);
    assert_eq!(site.run_cycle().len(), 1);
    assert_eq!(site.format_pending_reason(bob_job), "the limit for group lab is 4 ncpus at a time");

    // A remote user with the same name is not a member.
    site.submit_array("1 user=bob@far group=lab", 2);
    assert_eq!(site.run_cycle().len(), 2);
    set_groups(&mut site, "bob", &[]);
    assert_eq!(site.run_cycle().len(), 5);
}

#[test]
fn share_branch_matches_supplementary_group_and_prefers_job_group() {
    let policy = "fairshare.branches.art = { shares = 1, groups = ['art'] }
                  fairshare.branches.lab = { shares = 1, groups = ['lab'] }";
    for (job_group, expected_path) in [("ann", "art/ann"), ("lab", "lab/ann")] {
        let mut site = SchedulerHarness::new(policy, "ncpus=1");
        set_groups(&mut site, "ann", &["ann", "art", "lab"]);
        site.submit_and_place(&format!("1 group={job_group}"));
        let table = site.scheduler.get_share_table(site.now, &site.decayed_usage);
        assert!(table.contains(&(expected_path.into(), 500, 1000)), "{table:?}");
    }
}
