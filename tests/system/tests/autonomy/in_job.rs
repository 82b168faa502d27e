//! Commands inside a remote job act at its origin, with no more than the origin grants.

use std::fs;

use hansa_system_tests::Account;
use hansa_tests::json::{AuditEntry, Job, JobState, Node, NodeState};
use hansa_tests::{JobBarrier, TestCommand, wait_for_value};

use crate::{SitePair, assert_contains, build_policy, run_job, wait_for_job_output};

/// Options of a job that only the lender can run, in a sandbox.
const REMOTE_JOB: [&str; 4] = ["-l", "ncpus=2,walltime=600", "-W", "sandbox=PRIVATE"];

fn list_all_jobs(site: &hansa_system_tests::Site) -> Vec<Job> {
    site.build_hansa_command(&["jobs", "--all", "--json"]).parse_json_output()
}

#[test]
#[ignore = "needs tests/system/run"]
fn remote_job_changes_only_itself_by_default() {
    let SitePair { origin, lender, alice, .. } = &SitePair::start("", "");
    // The lender's job 1 and the origin's job 1 are other jobs of the same account.
    for site in [origin, lender] {
        site.build_qsub_command_as(alice, &["-h", "-q", "local"], "true").expect_success();
    }
    let script = r#"
        until qstat -f 2 | grep -q 'job_state = R'; do sleep 0.1; done
        qalter -N renamed $PBS_JOBID && qextend 2 0:05:00 && echo changed
        qstat -f 2 | grep -E 'Job Id|Job_Name'
        pbsnodes -a | grep -c '^lender-n'
        echo true | qsub
        echo true | qsub -q local
        qdel 1
        qdel 1.lender
        qstat 1
        hansa web token
    "#;
    let output = run_job(origin, alice, &REMOTE_JOB, script);
    for expected in ["changed\n", "Job Id: 2.origin", "Job_Name = renamed", "\n2\n"] {
        assert_contains(&output, expected);
    }
    let refusal = "must set peers.lender.may_submit = true";
    assert_eq!(output.matches(refusal).count(), 6, "{output}");
    assert_eq!(origin.get_job("2").exec_site.as_deref(), Some("lender"));
    for (site, job_count) in [(origin, 2), (lender, 1)] {
        assert_eq!(site.get_job("1").state, JobState::Held);
        assert_eq!(list_all_jobs(site).len(), job_count);
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn self_resubmitting_job_passes_state_through_its_origin() {
    let guest = Account::new("guest");
    let mapping = format!("users.map = [{{ from = ['*@origin'], to = '{}' }}]", guest.name);
    let SitePair { origin, lender, alice, .. } =
        &SitePair::start("peers.lender.may_submit = true", &mapping);
    let script = "#!/bin/sh
#PBS -l ncpus=2 -j oe
#PBS -W stagein=count@localhost:count,stageout=count@localhost:count
echo $(($(cat count) + 1)) > count
[ $(cat count) -eq 3 ] || qsub -W depend=afterok:$PBS_JOBID $0
";
    let count_path = alice.home.join("count");
    TestCommand::new("env")
        .args(&alice.build_command_prefix())
        .arg("tee")
        .arg(&count_path)
        .stdin("0\n")
        .expect_success();
    let first_id = origin.build_qsub_command_as(alice, &[], script).expect_success();
    assert_eq!(wait_for_job_output(origin, first_id.trim()), "2.origin\n");
    assert_eq!(wait_for_job_output(origin, "2"), "3.origin\n");
    assert_eq!(wait_for_job_output(origin, "3"), "");
    assert_eq!(fs::read_to_string(count_path).unwrap(), "3\n");
    for job in list_all_jobs(origin) {
        assert_eq!(job.owner, format!("{}@origin", alice.name));
        assert_eq!(job.exec_site.as_deref(), Some("lender"));
    }
    assert!(list_all_jobs(lender).is_empty());
}

#[test]
#[ignore = "needs tests/system/run"]
fn site_that_shares_files_may_submit_unless_the_origin_denies_it() {
    let shared = "filesystems.tmp = '/tmp'";
    let SitePair { origin, alice, bob, .. } = &SitePair::start(shared, shared);
    let other_job = origin.build_qsub_command_as(bob, &["-h"], "true").expect_success();
    let script =
        format!("echo true | qsub -h -q local; qdel {0}; qstat -f {0}; qstat", other_job.trim());
    let output = run_job(origin, alice, &["-l", "ncpus=2"], &script);
    assert_contains(&output, "3.origin\n");
    assert_contains(&output, "Job_Name = private");
    assert!(!output.contains(bob.home.to_str().unwrap()), "{output}");
    let is_listed = |id: &str| output.lines().any(|line| line.starts_with(&format!("{id} ")));
    assert_eq!(["1.origin", "2.origin", "3.origin"].map(is_listed), [false, true, true]);
    assert_contains(&output, &format!("1.origin belongs to {}", bob.name));
    assert_eq!(origin.get_job("3").owner, format!("{}@origin", alice.name));

    origin.apply_policy(&build_policy(&format!("{shared}\npeers.'*'.may_submit = false")));
    let output = run_job(origin, alice, &["-l", "ncpus=2"], "echo true | qsub");
    assert_contains(&output, "may query and change only itself");
}

#[test]
#[ignore = "needs tests/system/run"]
fn remote_job_has_no_rights_of_the_operator_with_its_name() {
    let pair = SitePair::start("", "");
    let SitePair { origin, lender, alice, .. } = &pair;
    for site in [origin, lender] {
        site.apply_policy(&build_policy(&format!(
            "users.operators = ['{}']\npeers.lender.may_submit = true",
            alice.name
        )));
    }
    let barrier = JobBarrier::new(pair.deployment.get_work_directory().join("barrier"));
    TestCommand::new("chmod")
        .args(&["-R", "a+rwX"])
        .arg(pair.deployment.get_work_directory())
        .expect_success();
    // The hosts share a filesystem, so the job reaches the socket of the lender's server too.
    let server_socket = lender.join_socket_paths(&lender.servers);
    let script = format!(
        "for socket in $HANSA_SOCKET {server_socket}; do
            export HANSA_SOCKET=$socket
            hansa node drain lender-n1; hansa audit; hansa backup backup; hansa config show
            echo true | qsub -h -q local
        done
        {barrier}"
    );
    let options = [&REMOTE_JOB[..], &["-j", "oe"]].concat();
    let id = origin.build_qsub_command_as(alice, &options, &script).expect_success();
    barrier.wait_for_arrivals(1);
    // The operator keeps her rights outside the job.
    lender.build_hansa_command_as(alice, &["node", "drain", "lender-n2"]).expect_success();
    barrier.release_jobs();

    let output = wait_for_job_output(origin, id.trim());
    assert_eq!(output.matches("a job has no ").count(), 8, "{output}");
    assert_contains(&output, "2.origin\n");
    assert_contains(&output, "3.origin\n");
    assert!(list_all_jobs(lender).is_empty());
    let nodes: Vec<Node> = wait_for_value("the lender responds", || lender.list_items(&["nodes"]));
    let drained = nodes.iter().filter(|node| node.state == NodeState::Drained);
    assert_eq!(drained.map(|node| &node.name).collect::<Vec<_>>(), ["lender-n2"]);
    let entries: Vec<AuditEntry> = lender.list_items(&["audit"]).unwrap();
    assert_eq!(entries.iter().filter(|entry| entry.operator == alice.name).count(), 1);
}

#[test]
#[ignore = "needs tests/system/run"]
fn declaring_a_filesystem_does_not_allow_submitting() {
    let guest = Account::new("guest");
    let shared = "filesystems.tmp = '/tmp'";
    let mapping = format!("users.map = [{{ from = ['*@origin'], to = '{}' }}]", guest.name);
    let SitePair { origin, alice, .. } = &SitePair::start(shared, &format!("{shared}\n{mapping}"));
    // In the second command, the job has its own filesystem at the path of the submit directory.
    let home = alice.home.display();
    let script = format!(
        "echo true | qsub
        unshare --user --map-root-user --mount sh -c 'mount -t tmpfs tmpfs {home} && echo true | qsub'"
    );
    let output = run_job(origin, alice, &REMOTE_JOB, &script);
    assert_eq!(output.matches("may query and change only itself").count(), 2, "{output}");
    assert_contains(&output, "Permission denied");
    assert_contains(&output, "No such file or directory");
    assert_eq!(list_all_jobs(origin).len(), 1);
}
