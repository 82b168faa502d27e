//! The lender enforces and accounts what remote jobs block, and binds their extensions. Limits and
//! fairshare count supplementary groups and GPUs.

use hansa_system_tests::{Account, Site};
use hansa_tests::json::{FairshareEntry, JobState};
use hansa_tests::{TestCommand, wait_for_value, wait_until};

use crate::{SitePair, build_policy};

fn build_submit_command(site: &Site, account: &Account, resources: &str) -> TestCommand {
    site.build_qsub_command_as(account, &["-W", "sandbox=PRIVATE", "-l", resources], "sleep 600")
}

/// Submits a job, and retries while the site has an outdated view of its peer's terms.
fn submit_job(site: &Site, account: &Account, resources: &str) -> String {
    wait_for_value("the site accepts the job", || {
        let output = build_submit_command(site, account, resources).capture_output();
        Some(output.stdout.trim().to_owned()).filter(|id| !id.is_empty())
    })
}

fn start_job(site: &Site, account: &Account, resources: &str) -> String {
    let id = submit_job(site, account, resources);
    wait_until("the job runs", || site.get_job(&id).started.is_some());
    id
}

/// Deletes running job `id`, and returns its runtime in seconds.
fn delete_job(site: &Site, id: &str) -> f64 {
    site.build_pbs_command("qdel", &[id]).expect_success();
    wait_until("the job finishes", || site.get_job(id).state == JobState::Finished);
    site.get_job(id).usage.expect("a job that ran has usage").walltime_s
}

fn wait_for_pending_reason(site: &Site, id: &str, expected: &str) {
    wait_until(&format!("the pending reason of {id} contains {expected:?}"), || {
        site.build_hansa_command(&["why", id]).expect_success().contains(expected)
    });
}

/// Returns the number in `field` of the first row of `hansa report --by GROUPING`.
fn read_report_value(site: &Site, grouping: &str, field: &str) -> f64 {
    wait_for_value("the report has a row", || {
        let rows = site.list_items::<serde_json::Value>(&["report", "--by", grouping])?;
        rows.first()?[field].as_f64()
    })
}

/// Waits until the share tree entry `name` has `expected` as its fraction of all usage.
fn wait_for_usage_fraction(site: &Site, name: &str, expected: f64) {
    wait_until(&format!("{name} has {expected} of the usage at {}", site.name), || {
        let entries = site.list_items::<FairshareEntry>(&["shares"]).unwrap_or_default();
        entries.iter().any(|entry| entry.name == name && (entry.usage - expected).abs() < 0.002)
    });
}

#[test]
#[ignore = "needs tests/system/run"]
fn exclusive_jobs_are_limited_and_accounted_by_entire_nodes() {
    let pair = SitePair::start("", "scheduling.guests.lend_percent = 50");
    let (origin, lender) = (&pair.origin, &pair.lender);
    let resources = "select=1:ncpus=2,place=excl";
    let running_job = start_job(origin, &pair.alice, resources);
    let pending_job = submit_job(origin, &pair.bob, resources);
    wait_for_pending_reason(origin, &pending_job, "the limit for all remote jobs is 4 ncpus");
    start_job(lender, &pair.bob, "select=1:ncpus=4");

    lender.apply_policy(&build_policy("peers.origin.lend = { ncpus = 3, mem = '8gb' }"));
    let cause = "the job blocks 4 ncpus, and the limit for site origin is 3 ncpus";
    wait_until("the pending job is flagged", || {
        let comment = origin.get_job(&pending_job).comment.unwrap_or_default();
        comment.contains("Can Never Run") && comment.contains(cause)
    });
    wait_for_pending_reason(origin, &pending_job, cause);
    wait_until("the origin rejects a job that exceeds the memory limit", || {
        let command = build_submit_command(origin, &pair.bob, "select=1:ncpus=2:mem=9gb");
        command.capture_output().stderr.contains("the limit for site origin, which is 8gb mem")
    });
    let error = build_submit_command(origin, &pair.bob, resources).expect_failure();
    assert!(error.contains(cause), "{error}");

    let hours = delete_job(origin, &running_job) / 3600.0;
    for (site, grouping, field, expected_count) in [
        (origin, "balance", "borrowed_cpu_hours", 4.0),
        (lender, "balance", "lent_cpu_hours", 4.0),
        (origin, "user", "gpu_hours", 2.0),
        (lender, "user", "gpu_hours", 2.0),
    ] {
        let count = read_report_value(site, grouping, field) / hours;
        assert!((count - expected_count).abs() < 0.01, "{field} at {}: {count}", site.name);
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn lender_policy_binds_extensions_across_restart() {
    let pair = SitePair::start("", "jobs.max.walltime = '96h'\nextensions.uses = 1");
    let (origin, lender) = (&pair.origin, &pair.lender);
    let id = start_job(origin, &pair.alice, "select=1:ncpus=2,walltime=1:00:00");
    for command in [
        origin.build_pbs_command_as(&pair.alice, "qextend", &[&id, "100:00:00"]),
        origin.build_pbs_command_as(&pair.alice, "qalter", &["-l", "walltime=100:00:00", &id]),
        origin.build_pbs_command("qextend", &[&id, "1000:00:00"]),
    ] {
        let error = command.expect_failure();
        assert!(error.contains("lender cannot extend") && error.contains("96:00:00"), "{error}");
    }
    origin.build_pbs_command_as(&pair.alice, "qextend", &[&id, "1:00:00"]).expect_success();

    lender.servers[0].kill_process();
    lender.servers[0].start_process();
    wait_until("the restarted lender refuses a second extension", || {
        let output = origin.build_pbs_command("qextend", &[&id, "60"]).capture_output();
        output.stderr.contains("lender cannot extend the job: extension quota")
    });
    for site in [origin, lender] {
        assert_eq!(site.get_job(&id).walltime_s, 7200, "at {}", site.name);
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn limits_and_fairshare_count_supplementary_groups() {
    let group_owner = Account::new("lab");
    let group = &group_owner.name;
    let policy = format!(
        "limits = [{{ group = '{group}', max.ncpus = 4 }}]
         fairshare.branches.lab = {{ shares = 1, groups = ['{group}'] }}"
    );
    let pair = SitePair::start("", &policy);
    let (origin, lender) = (&pair.origin, &pair.lender);
    for account in [&pair.alice, &pair.bob] {
        TestCommand::new("usermod")
            .args(&["--append", "--groups", group, &account.name])
            .expect_success();
        start_job(lender, account, "select=1:ncpus=2");
    }
    let pending_job = submit_job(lender, &pair.bob, "select=1:ncpus=2");
    wait_for_pending_reason(
        lender,
        &pending_job,
        &format!("the limit for group {group} is 4 ncpus"),
    );
    wait_for_usage_fraction(lender, "lab", 1.0);

    // Groups are local to a site, so the limit does not apply to the same person's remote job.
    start_job(origin, &pair.bob, "select=1:ncpus=2");
    assert_eq!(lender.get_job(&pending_job).state, JobState::Queued);
}

#[test]
#[ignore = "needs tests/system/run"]
fn both_sites_charge_gpus_with_the_lender_weight() {
    let pair = SitePair::start("", "fairshare.weights.ngpus = 3");
    let (origin, lender) = (&pair.origin, &pair.lender);
    let gpu_job = start_job(origin, &pair.alice, "select=1:ncpus=2:ngpus=2");
    let cpu_job = start_job(origin, &pair.bob, "select=1:ncpus=2");
    let gpu_usage = 3.0 * 4.0 * delete_job(origin, &gpu_job);
    let fraction = gpu_usage / (gpu_usage + 2.0 * delete_job(origin, &cpu_job));
    wait_for_usage_fraction(lender, &format!("{}@origin", pair.alice.name), fraction);
    wait_for_usage_fraction(origin, &pair.alice.name, fraction);
}
