//! A node's key speaks for no more than its role and its account, and no longer once it is removed.

use hansa_system_tests::{Account, Site};
use hansa_tests::json::{ApiToken, AuditEntry, JoinToken, Node};
use hansa_tests::{TestCommand, wait_until};

use crate::{SitePair, assert_contains, build_curl_command, build_policy, run_job};

/// Builds the command `arguments`, which runs as `account`, or else as root, on the node `name`.
fn build_node_command(
    site: &Site,
    name: &str,
    account: Option<&Account>,
    arguments: &[&str],
) -> TestCommand {
    let (program, arguments) = (arguments[0], &arguments[1..]);
    let command = match account {
        Some(account) => site.build_pbs_command_as(account, program, arguments),
        None => site.build_pbs_command(program, arguments),
    };
    let agent = site.agents.iter().filter(|agent| agent.host.name == name);
    command.env("HANSA_SOCKET", site.join_socket_paths(agent)).stdin("true")
}

/// Joins the node `name` to the lender with a new token that has `token_options`. Returns the token.
fn add_lender_node(pair: &mut SitePair, name: &str, cpus: usize, token_options: &[&str]) -> String {
    let token = pair.lender.build_hansa_command(&["token"]).args(token_options).expect_success();
    pair.deployment.add_node(&mut pair.lender, name, cpus, &token);
    token
}

#[test]
#[ignore = "needs tests/system/run"]
fn each_role_speaks_only_for_its_callers() {
    let mut pair = SitePair::start("", "");
    add_lender_node(&mut pair, "login", 0, &["--role", "login"]);
    add_lender_node(&mut pair, "admin", 0, &["--role", "admin"]);
    // An agent that reports no CPUs does not become a login host.
    add_lender_node(&mut pair, "idle", 0, &[]);
    let SitePair { lender, alice, bob, .. } = &pair;
    lender.apply_policy(&build_policy(&format!("users.operators = ['{}']", alice.name)));
    let run_on = |node, account, arguments| build_node_command(lender, node, account, arguments);

    let operator_calls: [&[&str]; 4] = [
        &["hansa", "peer", "invite"],
        &["hansa", "config", "show"],
        &["hansa", "audit"],
        &["hansa", "node", "drain", "lender-n2"],
    ];
    for node in ["lender-n1", "idle", "login"] {
        for arguments in operator_calls {
            for account in [None, Some(alice)] {
                let error = run_on(node, account, arguments).expect_failure();
                assert_contains(&error, &format!("on node {node}, which is not an admin host"));
            }
        }
        let error = run_on(node, None, &["hansa", "backup", "stolen"]).expect_failure();
        assert_contains(&error, "not an admin host");
        assert_contains(&run_on(node, None, &["hansa", "nodes"]).expect_success(), "login host");
    }
    for node in ["lender-n1", "idle"] {
        let error = run_on(node, Some(bob), &["qsub"]).expect_failure();
        assert_contains(&error, "serves only the jobs that it runs");
    }
    assert_contains(&run_on("login", None, &["qsub"]).expect_failure(), "only ordinary users");

    let held_job = run_on("login", Some(bob), &["qsub", "-h"]).expect_success();
    let delete = ["qdel", held_job.trim()];
    assert_contains(
        &run_on("lender-n1", Some(bob), &delete).expect_failure(),
        "has no job on node",
    );
    assert_contains(&run_on("login", Some(alice), &delete).expect_failure(), "belongs to");
    run_on("admin", Some(alice), &delete).expect_success();
    let entries: Vec<AuditEntry> = lender.list_items(&["audit"]).unwrap();
    let entry = entries.last().unwrap();
    assert_eq!((&entry.operator, entry.host.as_str()), (&alice.name, "admin"));

    // A compute node does speak for the job that it runs.
    let output = run_job(lender, bob, &["-q", "local"], "echo true | qsub -h; hansa web token");
    assert_contains(&output, "3.lender\n");
    assert_contains(&output, "a job cannot obtain an API token");

    lender.build_hansa_command(&["node", "role", "idle", "login"]).expect_success();
    run_on("idle", Some(bob), &["qsub", "-h"]).expect_success();
}

#[test]
#[ignore = "needs tests/system/run"]
fn bound_key_serves_one_account() {
    let mut pair = SitePair::start("", "");
    let account = pair.alice.name.clone();
    add_lender_node(&mut pair, "desk", 8, &["--role", "login", "--account", &account]);
    let SitePair { lender, alice, bob, .. } = &pair;
    let submit = ["qsub", "-h"];
    build_node_command(lender, "desk", Some(alice), &submit).expect_success();
    let error = build_node_command(lender, "desk", Some(bob), &submit).expect_failure();
    assert_contains(&error, &format!("bound to account {account}"));

    let options = ["-q", "local", "-l", "ncpus=8"];
    assert_eq!(run_job(lender, alice, &options, "sort -u $PBS_NODEFILE"), "desk\n");
    let id = lender.build_qsub_command_as(bob, &options, "true").expect_success();
    let reason = lender.build_hansa_command(&["why", id.trim()]).expect_success();
    assert_contains(&reason, &format!("no suitable node runs jobs of account {}", bob.name));
}

#[test]
#[ignore = "needs tests/system/run"]
fn removed_node_and_revoked_tokens_are_rejected() {
    let mut pair = SitePair::start("", "");
    let join_token = add_lender_node(&mut pair, "login", 0, &["--role", "login"]);
    let SitePair { origin, lender, alice, .. } = &pair;
    lender.apply_policy(&build_policy(&format!("users.operators = ['{}']", alice.name)));
    let issue = ["hansa", "web", "token"];
    let node_token = build_node_command(lender, "login", Some(alice), &issue).expect_success();
    let server_token = lender.build_hansa_command_as(alice, &issue[1..]).expect_success();
    let get_status_code = |token, path| {
        let output = build_curl_command(lender, token, path).expect_success();
        output.rsplit(' ').next().unwrap().to_owned()
    };
    assert_eq!(get_status_code(&node_token, "jobs"), "200");
    assert_eq!(get_status_code(&node_token, "invitations"), "403");
    assert_eq!(get_status_code(&server_token, "invitations"), "200");

    let list_join_tokens = || lender.list_items::<JoinToken>(&["token", "list"]).unwrap();
    assert_eq!(list_join_tokens().last().unwrap().admits, "nodes with role login");
    lender.build_hansa_command(&["node", "remove", "login"]).expect_success();
    wait_until("the token is revoked", || get_status_code(&node_token, "jobs") == "401");
    assert_eq!(lender.list_items::<ApiToken>(&["web", "tokens"]).unwrap().len(), 1);
    assert!(list_join_tokens().iter().all(|token| token.admits == "nodes"));
    let directory = pair.deployment.get_work_directory().join("rejoined").display().to_string();
    let binary = hansa_tests::get_binary_path().display().to_string();
    let rejoin = [&binary, "agent", "--name", "other", "--dir", &directory, "--token-file", "-"];
    let error = lender.agents[2].host.build_command(&rejoin).stdin(join_token).expect_failure();
    assert_contains(&error, "has been used or revoked");
    assert_eq!(lender.list_items::<Node>(&["nodes"]).unwrap().len(), 2);

    let invitation = lender.build_hansa_command(&["peer", "invite"]).expect_success();
    let id = list_join_tokens().pop().unwrap().id;
    lender.build_hansa_command(&["token", "revoke", &id]).expect_success();
    origin.build_hansa_command(&["peer", "remove", "lender"]).expect_success();
    lender.build_hansa_command(&["peer", "remove", "origin"]).expect_success();
    let error = origin.build_hansa_command(&["peer", "join"]).stdin(invitation).expect_failure();
    assert_contains(&error, "has been used or revoked");
}
