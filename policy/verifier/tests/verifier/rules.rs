//! Tests of the policy file's rules on local jobs.

use hansa_model::DurationMs;
use hansa_model::policy::{TemplateOptions, render_template};

use crate::{
    assert_verify_results, create_verifier, format_verify_result, load_example, parse_caller,
    parse_job,
};

#[test]
fn template_policy_applies_defaults_and_restricts_special_queues() {
    let operator = "olga".parse().unwrap();
    let options =
        TemplateOptions { operator, single_user: false, filesystems: vec![], mapped_peers: vec![] };
    let verifier = create_verifier(render_template(&options).as_str());
    assert_verify_results(
        &verifier,
        &[
            ("", "grid 24:00:00 1:ncpus=1:mem=400mb"),
            ("q=local count=2 + mem=1gb", "local 24:00:00 2:ncpus=1:mem=400mb+1:ncpus=1:mem=1gb"),
            ("q=R12 P=any pe=any", "R12 24:00:00 1:ncpus=1:mem=400mb"),
            ("q=nope", "queue-unknown: Unknown queue nope"),
            ("q=admin", "queue-denied:"),
            ("q=maintenance", "queue-denied:"),
            ("group=wheel", "group-denied:"),
            ("walltime=1h soft=2h", "grid 01:00:00 1:ncpus=1:mem=400mb [soft-walltime-cut]"),
            ("colour=red", "resource-unknown: Unknown resource Resource_List.colour"),
            ("scratch_local=lots", "resource-value:"),
            ("job.scheduler=new", "resource-value:"),
        ],
    );
    assert_eq!(
        format_verify_result(&verifier, "olga", "q=admin"),
        "admin 01:00:00 1:ncpus=1:mem=400mb"
    );
    assert!(format_verify_result(&verifier, "olga", "q=admin ncpus=2").starts_with("admin-slot:"));
    assert!(
        format_verify_result(&verifier, "root", "q=maintenance ncpus=64")
            .starts_with("maintenance ")
    );
}

#[test]
fn resource_defined_only_by_another_queue_member_is_accepted() {
    let verifier = create_verifier("[queues.grid]\nkind = 'global'\n[queues.local]");
    let is_known =
        |queue: &hansa_model::QueueName, name: &str| (queue.as_str(), name) == ("grid", "brno");
    let is_accepted = |options| {
        verifier
            .verify_job_with_lookup(&parse_caller("alice"), &mut parse_job(options), &is_known)
            .is_ok()
    };
    assert_eq!(
        ["q=grid brno=True", "q=local brno=True", "q=grid x=1"].map(is_accepted),
        [true, false, false]
    );
}

#[test]
fn bounds_apply_to_sum_over_chunks() {
    let verifier = create_verifier(
        "default_queue = 'q'
        [resources.matlab]
        kind = 'licence'
        total = 9
        [queues.q]
        defaults.resources.arch = 'x86_64'
        min = { walltime = '1m', ncpus = 2 }
        max = { walltime = '2h', ncpus = 8, ngpus = 1, chunks = 3, mem = '8gb', mem_per_node = '4gb' }
        [jobs]
        max.resources = { matlab = 2, scratch_local = '1gb' }",
    );
    assert_verify_results(
        &verifier,
        &[
            ("ncpus=8", "q 02:00:00 1:ncpus=8:mem=400mb:arch=x86_64 [default-resource]"),
            ("ncpus=2 arch=arm walltime=1m", "q 00:01:00 1:ncpus=2:mem=400mb:arch=arm"),
            ("", "slots: Job rejected: ncpus is 1, but queue q needs at least 2"),
            ("ncpus=4 + ncpus=5", "slots: Job rejected: ncpus is 9, but queue q allows at most 8"),
            ("count=4", "chunks:"),
            ("count=2 ngpus=1", "gpus:"),
            ("ncpus=2 walltime=59", "walltime:"),
            ("ncpus=2 walltime=2:00:01", "walltime:"),
            ("count=3 mem=3gb", "memory:"),
            ("count=2 mem=3gb pack", "memory:"),
            (
                "ncpus=2 job.matlab=3",
                "resource-amount: Job rejected: matlab is 3, but this site allows at most 2",
            ),
            ("count=2 scratch_local=1gb", "resource-amount:"),
        ],
    );
}

#[test]
fn walltime_is_clamped_only_by_table_with_cut_walltime() {
    let verifier = create_verifier(
        "[queues.cuts]\nmax.walltime = '4h'\ncut_walltime = true\n[projects.strict]\nmax.walltime = '2h'",
    );
    assert_verify_results(
        &verifier,
        &[
            ("q=cuts walltime=9h", "cuts 04:00:00 1:ncpus=1:mem=400mb [walltime-cut]"),
            ("q=cuts walltime=9h P=strict", "walltime:"),
        ],
    );
}

#[test]
fn missing_required_walltime_or_memory_is_rejected() {
    let verifier =
        create_verifier("default_queue = 'q'\n[queues.q]\n[jobs]\nrequire = ['walltime', 'mem']");
    assert_verify_results(
        &verifier,
        &[
            ("mem=1gb", "walltime-missing:"),
            ("walltime=1h mem=1gb +", "memory-missing:"),
            ("walltime=1h mem=1gb", "q 01:00:00 1:ncpus=1:mem=1gb"),
        ],
    );
}

#[test]
fn project_enforces_members_and_queues_and_applies_defaults() {
    let verifier = create_verifier(
        "default_queue = 'all'
        jobs.default_project = 'open'
        queues.all.defaults.walltime = '3h'
        queues.theirs.projects = ['staff']
        projects.open = {}
        projects.closed.users = ['*', '!alice']
        projects.staff = { users = 'group:staff', default_queue = 'theirs', defaults.walltime = '5h' }",
    );
    assert_verify_results(
        &verifier,
        &[
            ("", "all 03:00:00 1:ncpus=1:mem=400mb [default-walltime]"),
            ("P=staff", "theirs 05:00:00 1:ncpus=1:mem=400mb [default-walltime]"),
            ("P=staff q=all", "all 05:00:00 1:ncpus=1:mem=400mb [default-walltime]"),
            ("q=theirs", "queue-not-for-project:"),
            ("P=closed", "project-denied:"),
            (
                "P=x",
                "project-unknown: Job rejected: there is no project x (allowed projects: open or staff)",
            ),
        ],
    );
}

#[test]
fn routing_selects_queue_by_size_walltime_and_acl() {
    let verifier = create_verifier(load_example("site.toml"));
    assert_verify_results(
        &verifier,
        &[
            ("", "grid 24:00:00 1:ncpus=1:mem=400mb"),
            ("walltime=1h", "short 01:00:00 1:ncpus=1:mem=400mb"),
            ("walltime=1h ncpus=65", "grid 01:00:00 1:ncpus=65:mem=400mb"),
            ("ngpus=1", "gpu 24:00:00 1:ncpus=1:mem=400mb:ngpus=1"),
            ("walltime=10d", "long 240:00:00 1:ncpus=1:mem=400mb"),
            ("walltime=31d", "no-route:"),
        ],
    );
    assert!(
        format_verify_result(&verifier, "bob students", "walltime=10d")
            .contains("queue long is closed")
    );
}

#[test]
fn routing_minimizes_clamping_and_never_rejects_for_default() {
    let verifier = create_verifier(
        "default_queue = 'in'
        [queues]
        in = { kind = 'routing', route_to = ['a', 'b'] }
        strict = { kind = 'routing', route_to = ['c'] }
        a = { max.walltime = '1h', cut_walltime = true }
        b = { max.walltime = '4h', cut_walltime = true, defaults.mem = '1gb' }
        c = { max.walltime = '2h' }",
    );
    assert_verify_results(
        &verifier,
        &[
            ("walltime=2h", "b 02:00:00 1:ncpus=1:mem=1gb [default-memory]"),
            ("walltime=9h mem=2gb", "b 04:00:00 1:ncpus=1:mem=2gb [walltime-cut]"),
            ("q=strict", "c 02:00:00 1:ncpus=1:mem=400mb"),
        ],
    );
}

#[test]
fn parallel_environment_distributes_slots_and_preserves_totals() {
    let verifier = create_verifier(
        "default_queue = 'q'
        queues.q = {}
        parallel_environments = { mpi.slots_per_node = 4, smp.one_node = true }",
    );
    assert_verify_results(
        &verifier,
        &[
            (
                "pe=mpi count=8 mem=1gb scratch_local=1gb",
                "q 24:00:00 2:ncpus=4:mem=4gb:scratch_local=4gb",
            ),
            ("pe=mpi ncpus=8 mem=8gb ngpus=2", "q 24:00:00 2:ncpus=4:mem=4gb:ngpus=1"),
            ("pe=smp count=3 mem=1gb", "q 24:00:00 1:ncpus=3:mem=3gb"),
            ("pe=mpi ncpus=6", "slots:"),
            ("pe=mpi ncpus=0", "slots:"),
            ("pe=mpi ncpus=2 + ncpus=6", "slots:"),
            ("pe=mpi count=8 pack", "q 24:00:00 2:ncpus=4:mem=400mb [layout]"),
            ("pe=mpi count=2 ngpus=1 + count=6", "q 24:00:00 2:ncpus=4:mem=400mb:ngpus=1"),
            ("pe=smp count=2 scatter", "slots:"),
        ],
    );
    for (options, expected_place) in [("pe=mpi count=8", "scatter"), ("pe=smp + ncpus=2", "pack")] {
        let mut spec = parse_job(options);
        verifier.verify_job(&parse_caller("alice"), &mut spec).unwrap();
        assert_eq!(spec.request.place.to_string(), expected_place);
    }
}

#[test]
fn updated_job_keeps_queue_access_but_must_satisfy_bounds() {
    let verifier = create_verifier(
        "[queues]
        leaving = { kind = 'draining', users = ['bob'], max.walltime = '2h', rerun_after = '1h' }
        open = {}",
    );
    let verify_update = |before: &str, options: &str| {
        let mut spec = parse_job(&format!("group=old mem=1gb walltime=1h {options}"));
        spec.rerun_after = (before == "leaving").then_some(DurationMs::from_secs(3600));
        let before = hansa_model::JobSpec { queue: before.parse().ok(), ..spec.clone() };
        let result =
            verifier.verify_updated_job(&parse_caller("alice"), &before, &mut spec, &|_, _| false);
        result
            .map(|_| spec.rerun_after.map(DurationMs::as_secs))
            .map_err(|rejection| rejection.reason.to_string())
    };
    assert_eq!(verify_update("leaving", "q=leaving walltime=2h"), Ok(Some(3600)));
    assert_eq!(verify_update("leaving", "q=leaving once"), Ok(None));
    assert_eq!(verify_update("leaving", "q=open"), Ok(None));
    assert_eq!(verify_update("leaving", "q=leaving walltime=3h"), Err("walltime".into()));
    assert_eq!(verify_update("open", "q=leaving"), Err("queue-draining".into()));
    assert_verify_results(&verifier, &[("q=leaving", "queue-draining:")]);
}
