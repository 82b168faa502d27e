//! Dependencies on the jobs of another site.

use std::fs;

use hansa_tests::json::JobState;

use crate::SitePair;
use crate::accounts::{read_job_output, submit_job, wait_for_job, wait_for_pending_reason};

#[test]
#[ignore = "needs tests/system/run"]
fn dependency_resolves_after_target_finishes_while_dependent_site_is_down() {
    let pair = SitePair::start("", "");
    let SitePair { origin, lender, alice, .. } = &pair;
    let script = "until test -e ~/barrier; do sleep 0.05; done";
    let target = submit_job(lender, alice, &["-l", "ncpus=2"], script);
    let submit_dependent = |site, kind: &str, target: &str| {
        submit_job(site, alice, &["-W", &format!("depend={kind}:{target}")], "echo ran")
    };
    let [after_ok, after_not_ok, altered] =
        ["afterok", "afternotok", "afternotok"].map(|kind| submit_dependent(origin, kind, &target));
    let dependency = format!("depend=afterany:{target}");
    origin.build_pbs_command_as(alice, "qalter", &["-W", &dependency, &altered]).expect_success();
    let in_other_direction = submit_dependent(lender, "afterok", &after_ok);
    assert_eq!(read_job_output(origin, &submit_dependent(origin, "after", &target)), "ran\n");
    wait_for_pending_reason(origin, &after_ok, &format!("it waits for {target} to succeed"));

    origin.servers[0].kill_process();
    fs::write(alice.home.join("barrier"), "").unwrap();
    read_job_output(lender, &target);
    lender.servers[0].kill_process();
    lender.servers[0].start_process();
    wait_for_job(lender, &in_other_direction, |job| job.state == JobState::Held);
    wait_for_pending_reason(lender, &in_other_direction, "(origin is unreachable)");
    origin.servers[0].start_process();

    for (site, id) in [(origin, &after_ok), (origin, &altered), (lender, &in_other_direction)] {
        assert_eq!(read_job_output(site, id), "ran\n");
    }
    wait_for_pending_reason(origin, &after_not_ok, &format!("{target} did not fail"));

    let unknown = submit_dependent(origin, "afterok", "999.lender");
    wait_for_pending_reason(origin, &unknown, "invalid dependency: 999.lender is not known");
    assert_eq!(origin.get_job(&unknown).state, JobState::Held);
    origin.build_pbs_command_as(alice, "qalter", &["-W", &dependency, &unknown]).expect_success();
    assert_eq!(read_job_output(origin, &unknown), "ran\n");
    let hidden_target = submit_job(lender, alice, &["-q", "local"], "true");
    let hidden = submit_dependent(origin, "afterok", &hidden_target);
    wait_for_pending_reason(origin, &hidden, "in a queue that lender does not share");
    for (dependency, expected_error) in
        [("beforeok:1.lender", "only of after"), ("afterok:1.nowhere", "nowhere")]
    {
        let options = ["-W", &format!("depend={dependency}")];
        let error = origin.build_qsub_command_as(alice, &options, "true").capture_output().stderr;
        assert!(error.contains(expected_error), "{error}");
    }
}
