//! Queue consent, site lists, the redaction of jobs for other sites, and the limits on queued jobs
//! and request rates.

use std::fs;

use hansa_system_tests::{Account, Site};
use hansa_tests::json::{self, Job, JobState, Queue};
use hansa_tests::{TestCommand, wait_for_value, wait_until};

use crate::{SitePair, build_policy};

const MEDICAL_QUEUE: &str = "queues.medical.kind = 'global'";
const PRINT_SITE_SCRIPT: &str = "#!/bin/sh\necho $HANSA_SITE";
const BLOCKING_SCRIPT: &str = "#!/bin/sh\nexec sleep 600";

/// Builds a `qsub` of a portable job. `options` are separated by spaces.
fn build_submission(site: &Site, owner: &Account, options: &str, script: &str) -> TestCommand {
    let options: Vec<_> =
        ["-Wsandbox=PRIVATE"].into_iter().chain(options.split_whitespace()).collect();
    site.build_qsub_command_as(owner, &options, script)
}

fn submit_job(site: &Site, owner: &Account, options: &str, script: &str) -> String {
    build_submission(site, owner, options, script).expect_success().trim().into()
}

fn wait_for_state(site: &Site, id: &str, state: JobState) -> Job {
    wait_for_value(&format!("{id} is {state:?}"), || {
        let job = site.get_job(id);
        (job.state == state && !job.nodes.is_empty()).then_some(job)
    })
}

/// Waits for a job of `PRINT_SITE_SCRIPT`, and returns the site name that it printed.
fn read_executor_name(site: &Site, id: &str) -> String {
    let job = wait_for_state(site, id, JobState::Finished);
    let name = fs::read_to_string(&job.stdout).unwrap().trim().to_owned();
    assert_eq!(job.exec_site.as_ref(), Some(&name));
    name
}

#[track_caller]
fn assert_contains(text: &str, expected_text: &str) {
    assert!(text.contains(expected_text), "{expected_text:?} is not in {text:?}");
}

/// Waits until both sites list exactly `expected_queues` as shared, in `hansa sites` and `queues`.
fn wait_for_shared_queues(pair: &SitePair, expected_queues: &[&str]) {
    for site in [&pair.origin, &pair.lender] {
        wait_until(&format!("{} shares {expected_queues:?}", site.name), || {
            let peer = site.list_items::<json::Site>(&["sites"]).unwrap().remove(1);
            let mut queues = site.list_items::<Queue>(&["queues"]).unwrap();
            queues.retain(|queue| !queue.members.is_empty());
            peer.shared_queues.unwrap() == expected_queues
                && queues.iter().map(|queue| &queue.name).eq(expected_queues)
        });
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn queue_is_shared_only_while_both_sites_consent() {
    let pair = SitePair::start(MEDICAL_QUEUE, MEDICAL_QUEUE);
    let SitePair { origin, lender, alice, bob, .. } = &pair;
    let share_queues = |site: &Site, queues: &str| {
        site.apply_policy(&build_policy(&format!("{MEDICAL_QUEUE}\npeers.'*'.queues = {queues}")));
    };
    wait_for_shared_queues(&pair, &["grid"]);
    assert_contains(
        &lender.build_hansa_command(&["sites"]).expect_success(),
        "not shared: medical",
    );

    // The lender consents to `medical`, and the origin does not.
    share_queues(lender, "['grid', 'medical']");
    let cause = "origin does not share queue medical with lender";
    let wide_submission = build_submission(origin, alice, "-q medical -l ncpus=2", "true");
    assert_contains(&wide_submission.expect_failure(), cause);
    submit_job(origin, alice, "-q local", BLOCKING_SCRIPT);
    let pending_job = submit_job(origin, alice, "-q medical", PRINT_SITE_SCRIPT);
    assert_eq!(
        read_executor_name(origin, &submit_job(origin, alice, "", PRINT_SITE_SCRIPT)),
        "lender"
    );
    assert_eq!(origin.get_job(&pending_job).state, JobState::Queued);
    assert_contains(&origin.build_hansa_command(&["why", &pending_job]).expect_success(), cause);
    let lookup = lender.build_pbs_command_as(bob, "qstat", &["-f", &pending_job]);
    assert_contains(&lookup.expect_failure(), "a queue that origin does not share");

    // The origin consents, and the lender does not.
    share_queues(lender, "['grid']");
    share_queues(origin, "['grid', 'medical']");
    wait_until("the origin reports the lender's refusal", || {
        let explanation = origin.build_hansa_command(&["why", &pending_job]).expect_success();
        explanation.contains("lender does not share queue medical with origin")
    });
    assert_eq!(origin.get_job(&pending_job).state, JobState::Queued);

    share_queues(lender, "['grid', 'medical']");
    wait_for_shared_queues(&pair, &["grid", "medical"]);
    assert_eq!(read_executor_name(origin, &pending_job), "lender");

    // A withdrawal stops no running job, and starts no queued job.
    let options = "-q medical -l select=2:ncpus=4";
    let running_job = submit_job(origin, alice, options, BLOCKING_SCRIPT);
    wait_for_state(origin, &running_job, JobState::Running);
    let queued_job = submit_job(origin, alice, options, "true");
    share_queues(origin, "['grid']");
    wait_for_shared_queues(&pair, &["grid"]);
    assert_eq!(origin.get_job(&running_job).state, JobState::Running);
    origin.build_pbs_command_as(alice, "qdel", &[&running_job]).expect_success();
    wait_for_state(origin, &running_job, JobState::Finished);
    assert_contains(&origin.get_job(&queued_job).comment.unwrap(), "Can Never Run");
}

#[test]
#[ignore = "needs tests/system/run"]
fn invitation_offers_queues_and_joining_site_accepts_a_subset() {
    let pair = SitePair::start(MEDICAL_QUEUE, MEDICAL_QUEUE);
    let SitePair { origin, lender, .. } = &pair;
    let build_invite = |queues| origin.build_hansa_command(&["peer", "invite", "--queue", queues]);
    let build_join = |invitation: &str, options: &[&str]| {
        lender.build_hansa_command(&["peer", "join"]).args(options).stdin(invitation)
    };
    assert_contains(&build_invite("local").expect_failure(), "local is not a global queue");

    let invitation = build_invite("medical").expect_success();
    assert!(invitation.ends_with(":medical\n"), "{invitation}");
    assert_contains(
        &build_join(&invitation, &["--queue", "grid"]).expect_failure(),
        "does not offer queue grid",
    );
    assert_eq!(build_join(&invitation, &[]).capture_output().stderr, "Accepted queues: medical\n");
    wait_for_shared_queues(&pair, &["medical"]);

    let invitation = build_invite("grid,medical").expect_success();
    build_join(&invitation, &["--queue", "grid"]).expect_success();
    wait_for_shared_queues(&pair, &["grid"]);
}

#[test]
#[ignore = "needs tests/system/run"]
fn job_runs_only_at_the_sites_that_its_owner_selects() {
    let pair = SitePair::start("", "");
    let SitePair { origin, lender, alice, .. } = &pair;
    wait_for_shared_queues(&pair, &["grid"]);
    for (site, options, expected_executor) in [
        (origin, "-l site=lender -v HANSA_SITE=inherited", "lender"),
        (origin, "-l site=^origin", "lender"),
        (origin, "-l site=origin,lender,ncpus=2", "lender"),
        (lender, "-q grid@origin", "origin"),
    ] {
        let id = submit_job(site, alice, options, PRINT_SITE_SCRIPT);
        assert_eq!(read_executor_name(site, &id), expected_executor, "{options}");
    }
    for (options, expected_error) in [
        ("-q grid@nowhere", "unknown site nowhere"),
        ("-l site=^nowhere", "unknown site nowhere"),
        ("-q local@lender", "local is not a global queue"),
        ("-l site=^lender,ncpus=2", "can never run"),
    ] {
        assert_contains(
            &build_submission(origin, alice, options, "true").expect_failure(),
            expected_error,
        );
    }
    let arguments = ["run", "-Wsandbox=PRIVATE", "-q", "grid@lender", "printenv", "HANSA_SITE"];
    assert_eq!(origin.build_hansa_command_as(alice, &arguments).expect_success(), "lender\n");

    submit_job(origin, alice, "-q local", BLOCKING_SCRIPT);
    let id = submit_job(origin, alice, "-l site=^lender", PRINT_SITE_SCRIPT);
    let attributes = origin.build_pbs_command_as(alice, "qstat", &["-f", &id]).expect_success();
    assert_contains(&attributes, "Resource_List.site = ^lender");
    assert_contains(
        &origin.build_hansa_command(&["why", &id]).expect_success(),
        "site list excludes this site",
    );
    let error =
        origin.build_pbs_command_as(alice, "qmove", &["grid@nowhere", &id]).expect_failure();
    assert_contains(&error, "nowhere");
    origin.build_pbs_command_as(alice, "qmove", &["grid@origin", &id]).expect_success();
    assert_eq!(origin.get_job(&id).sites.as_deref(), Some("origin"));
    origin.build_pbs_command_as(alice, "qalter", &["-l", "site=", &id]).expect_success();
    assert_eq!(read_executor_name(origin, &id), "lender");
}

#[test]
#[ignore = "needs tests/system/run"]
fn users_of_a_peer_see_only_what_scheduling_needs() {
    let pair = SitePair::start("", "");
    let SitePair { origin, lender, alice, bob, .. } = &pair;
    wait_for_shared_queues(&pair, &["grid"]);
    let options = "-N patient7 -A grant42 -M a@example.org -l ncpus=2";
    let held_job = submit_job(origin, alice, &format!("-h {options}"), "true");
    let running_job = submit_job(origin, alice, options, BLOCKING_SCRIPT);
    wait_for_state(origin, &running_job, JobState::Running);
    let details = ["patient7", "grant42", "a@example.org", alice.home.to_str().unwrap()];
    let count_details = |qstat: TestCommand, id: &str| {
        let attributes = qstat.args(&["-f", "-w", id]).expect_success();
        assert_contains(&attributes, "Resource_List.ncpus = 2");
        details.iter().filter(|detail| attributes.contains(**detail)).count()
    };
    let count_for_user =
        |site: &Site, user, id| count_details(site.build_pbs_command_as(user, "qstat", &[]), id);
    for id in [&held_job, &running_job] {
        assert_eq!(count_for_user(lender, bob, id), 0);
        assert_eq!(count_for_user(lender, alice, id), details.len());
        assert_eq!(count_for_user(origin, alice, id), details.len());
    }
    // The lender's operator sees only what the origin has sent: the options of a job that it runs.
    assert_eq!(count_details(lender.build_pbs_command("qstat", &[]), &held_job), 0);
    assert_eq!(count_details(lender.build_pbs_command("qstat", &[]), &running_job), details.len());

    origin.apply_policy(&build_policy("peers.lender.show_job_details = true"));
    assert_eq!(count_for_user(lender, bob, &held_job), details.len());
}

#[test]
#[ignore = "needs tests/system/run"]
fn queued_jobs_and_request_rates_are_limited_for_each_user_and_peer() {
    let origin_policy = "users.max_queued_jobs = 3\npeers.lender.max_request_rate = 1";
    let pair = SitePair::start(origin_policy, "peers.origin.max_queued_jobs = 1");
    let SitePair { origin, lender, alice, bob, .. } = &pair;
    wait_for_shared_queues(&pair, &["grid"]);
    let wait_for_rejection = |build_command: &dyn Fn() -> TestCommand, expected_error: &str| {
        wait_until(expected_error, || {
            build_command().capture_output().stderr.contains(expected_error)
        });
    };

    let blocking_job = submit_job(lender, bob, "-q local -l select=2:ncpus=4", BLOCKING_SCRIPT);
    wait_for_state(lender, &blocking_job, JobState::Running);
    let ids = ["-l ncpus=2", "-l ncpus=3", "-l ncpus=4"]
        .map(|options| submit_job(origin, alice, options, PRINT_SITE_SCRIPT));
    assert_contains(
        &build_submission(origin, alice, "", "true").expect_failure(),
        "limit of 3 unfinished jobs",
    );
    submit_job(origin, bob, "-h", "true");
    let explanation = origin.build_hansa_command(&["why", &ids[2]]).expect_success();
    assert_contains(&explanation, "origin has reached its limit of 1 queued jobs");

    let build_lookup = || lender.build_pbs_command_as(bob, "qstat", &[&ids[0]]);
    wait_for_rejection(
        &build_lookup,
        "site lender has exceeded its limit of 1 requests per second",
    );
    lender.build_pbs_command_as(bob, "qdel", &[&blocking_job]).expect_success();
    for id in &ids {
        assert_eq!(read_executor_name(origin, id), "lender");
    }
    submit_job(origin, alice, "-h", "true");

    origin.apply_policy(&build_policy("users.max_request_rate = 1"));
    let build_listing = |user| origin.build_hansa_command_as(user, &["queues"]);
    wait_for_rejection(&|| build_listing(alice), "has exceeded the limit of 1 requests per second");
    build_listing(bob).expect_success();
    origin.apply_policy(&build_policy(""));
    build_listing(alice).expect_success();
}
