//! The audit log of both sites records joins, pairings, extensions and policies, without passwords.

use std::fs;

use hansa_system_tests::Site;
use hansa_tests::json::{AuditEntry, JobState};
use hansa_tests::{get_binary_path, wait_for_value, wait_until};

use crate::{SitePair, assert_contains, build_policy};

/// Waits for an entry whose action starts with `prefix`, and returns the latest one.
fn wait_for_entry(site: &Site, prefix: &str) -> AuditEntry {
    wait_for_value(&format!("the audit log of {} has {prefix:?}", site.name), || {
        let entries = site.list_items::<AuditEntry>(&["audit"])?;
        entries.into_iter().rfind(|entry| entry.action.starts_with(prefix))
    })
}

#[test]
#[ignore = "needs tests/system/run"]
fn audit_log_records_joins_extensions_rotations_and_policies() {
    let SitePair { origin, lender, alice, bob, deployment } = &SitePair::start("", "");
    let (node_host, directory) = (&origin.agents[0].host, deployment.get_work_directory());
    assert_contains(&wait_for_entry(origin, "admit node origin-n1").action, &node_host.address);
    for (site, peer) in [(origin, lender), (lender, origin)] {
        let entry = wait_for_entry(site, &format!("pair with {}", peer.name));
        assert_contains(&entry.action, &peer.servers[0].host.address);
    }

    // The token is valid, but the name belongs to another key.
    let token = origin.build_hansa_command(&["token"]).expect_success();
    for _ in 0..7 {
        let agent = node_host.build_command(&[get_binary_path().to_str().unwrap(), "agent"]);
        let agent =
            agent.args(&["--name", "origin-n1", "--bare", "--dir"]).arg(directory.join("agent"));
        assert_contains(&agent.env("HANSA_JOIN_TOKEN", token.trim()).expect_failure(), "rejected");
    }
    assert_contains(&wait_for_entry(origin, "reject node origin-n1").action, &node_host.address);

    let qsub = origin.build_qsub_command_as(
        alice,
        &["-l", "ncpus=2,walltime=600", "-W", "sandbox=PRIVATE"],
        "sleep 600",
    );
    let id = qsub.expect_success().trim().to_owned();
    wait_until("the job runs", || {
        let job = origin.get_job(&id);
        job.state == JobState::Running && job.started.is_some()
    });
    origin.build_pbs_command_as(alice, "qextend", &[&id, "5:00"]).expect_success();
    let extension = format!("extend job {id} to 00:05:00 over its walltime");
    assert_eq!(wait_for_entry(origin, &format!("{extension}, at lender")).operator, alice.name);
    wait_for_entry(lender, &format!("{extension}, for origin"));

    origin.build_hansa_command_as(alice, &["ca", "rotate"]).expect_failure();
    origin.build_hansa_command(&["ca", "rotate"]).expect_success();
    assert_eq!(wait_for_entry(origin, "rotate the CA").operator, "root");
    wait_for_entry(lender, "follow the CA rotation of peer origin");

    let script = "function verify(job) end\n";
    fs::write(directory.join("verify.luau"), script).unwrap();
    let policy = build_policy(&format!(
        "users.monitors = ['{}']\nscripts.verifier = 'work/verify.luau'\n\
         mail = {{ sender = 'a@example.org', domain = 'example.org', smtp = \"smtp://ann:hunter2@127.0.0.1:1\" }}",
        bob.name
    ));
    origin.apply_policy(&policy);
    let run_as_monitor =
        |arguments: &[&str]| origin.build_hansa_command_as(bob, arguments).expect_success();
    let read_audited_file = |action_prefix, options: &[&str]| {
        let action = wait_for_entry(origin, action_prefix).action;
        let (_, digest) = action.split_once("policy ").unwrap();
        run_as_monitor(&[&["audit", "--policy", &digest[..8]], options].concat())
    };
    let redacted = policy.replace("hunter2", "REDACTED");
    assert_eq!(read_audited_file("start format version", &[]), build_policy(""));
    assert_eq!(read_audited_file("apply policy", &[]), redacted);
    assert_eq!(read_audited_file("apply policy", &["--script", "work/verify.luau"]), script);
    assert_eq!(run_as_monitor(&["config", "show"]), redacted);
    assert_eq!(origin.build_hansa_command(&["config", "show"]).expect_success(), policy);
    let audit = run_as_monitor(&["audit"]);
    assert_eq!(audit.matches("reject node").count(), 5, "{audit}");
    assert!(!audit.contains("hunter2") && !origin.servers[0].read_log().contains("hunter2"));
}
