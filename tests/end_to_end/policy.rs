//! Checking and applying the policy file; queues, routing and projects.

use hansa_tests::json::{AuditEntry, PolicyChange};
use hansa_tests::{Grid, build_hansa_command};

#[test]
fn config_check_accepts_examples_and_locates_misspelled_key() {
    for example in ["site", "quanah", "hrothgar"] {
        let path =
            format!("{}/../../../deploy/examples/{example}.toml", env!("CARGO_MANIFEST_DIR"));
        build_hansa_command(&["config", "check", &path]).expect_success();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}[queues.short]\r\n\r\nmax.waltime = '1h'\r\n").unwrap();
    let error = build_hansa_command(&["config", "check"]).arg(file.path()).expect_failure();
    assert!(error.contains("line 3, column 5") && error.contains("mean \"walltime\""), "{error}");
}

#[test]
fn config_apply_lists_unschedulable_jobs_and_rejects_invalid_file() {
    let grid = Grid::builder().with_policy("queues.extra = {}").start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("full"));
    site.submit_job(&["-l", "ncpus=4"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let pending_job = site.submit_job(&["-q", "extra"], "true");
    let old_policy = site.build_hansa_command(&["config", "show"]).expect_success();

    let error = site
        .build_apply_policy_command(&old_policy.replace("\"global\"", "\"globl\""))
        .expect_failure();
    assert!(error.contains("did you mean \"global\""), "{error}");
    let restricted_policy =
        old_policy.replace("[queues.extra]", "[queues.extra]\nnodes.names = ['none']");
    let change: PolicyChange = site
        .build_apply_policy_command(&restricted_policy)
        .args(&["--dry-run", "--json"])
        .parse_json_output();
    assert!(change.difference.contains("+nodes.names"), "{}", change.difference);
    assert_eq!(change.stranded.iter().map(|entry| &entry.job).collect::<Vec<_>>(), [&pending_job]);
    assert_eq!(site.build_hansa_command(&["config", "show"]).expect_success(), old_policy);

    assert!(
        site.build_apply_policy_command(&restricted_policy).expect_success().contains(&pending_job)
    );
    site.wait_for_item(&["audit"], |entry: &AuditEntry| entry.action.contains("policy"));
    barrier.release_jobs();
    site.wait_for_completion(&site.submit_job(&[], "true"));
    assert!(site.get_job(&pending_job).started.is_none());
    site.build_apply_policy_command(&old_policy).expect_success();
    assert_eq!(site.wait_for_completion(&pending_job).exit_status, Some(0));
}

#[test]
fn queues_apply_routing_defaults_limits_and_acls() {
    let policy = "
        default_queue = 'in'
        projects = { open = {}, closed.users = ['somebody-else'] }
        [queues]
        in = { kind = 'routing', route_to = ['closed', 'short', 'wide'] }
        closed.users = ['somebody-else']
        short = { max = { walltime = '1h', ncpus = 1 }, defaults.mem = '100mb' }
        wide = { min.ncpus = 2, projects = ['open'] }
        grid.kind = 'draining'";
    let grid = Grid::builder().with_policy(policy).start_grid();
    let site = grid.get_site(1);

    let short_job = site.submit_job(&["-l", "walltime=10:00"], "echo $PBS_QUEUE");
    assert_eq!(site.read_job_stdout(&short_job), "short\n");
    assert_eq!(site.get_job(&short_job).mem_bytes, 100 << 20);
    let large_job =
        site.wait_for_completion(&site.submit_job(&["-P", "open", "-l", "ncpus=2"], "true"));
    assert_eq!((large_job.queue.as_deref(), large_job.walltime_s), (Some("wide"), 86_400));

    for (options, cause) in [
        (["-l", "ncpus=2"], "only for project open"),
        (["-q", "closed"], "Unauthorized Request"),
        (["-P", "closed"], "not in project closed"),
        (["-q", "grid"], "draining"),
        (["-l", "select=1:colour=red"], "Unknown resource"),
    ] {
        let error = site.build_qsub_command(&options, "true").expect_failure();
        assert!(error.contains(cause), "{options:?}: {error}");
    }

    let held_job = site.submit_job(&["-h", "-q", "short"], "true");
    assert!(
        site.build_command("qalter", &["-l", "walltime=2:00:00", &held_job])
            .expect_failure()
            .contains("at most")
    );
    assert!(
        site.build_command("qmove", &["closed", &held_job]).expect_failure().contains("closed")
    );
    site.merge_policy("queues.short.users = []");
    site.build_command("qalter", &["-l", "walltime=30:00", &held_job]).expect_success();
    assert_eq!(site.get_job(&held_job).walltime_s, 1800);
}
