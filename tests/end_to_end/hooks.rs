//! Site hooks on nodes: prologue, epilogue, credentials, health checks and collectors.

use std::fs;

use hansa_tests::json::NodeState;
use hansa_tests::{Grid, Site, build_hansa_command, wait_until};

/// Configures `script` as the command of the policy table `[execution.<table>]`. It runs in the
/// work directory.
fn install_hook(site: &Site, table: &str, settings: &str, script: &str) {
    let work_directory = site.get_work_directory();
    let path = site.write_file(
        &format!("{table}.sh"),
        &format!("#!/bin/sh\ncd {work_directory:?}\n{script}\n"),
    );
    site.merge_policy(&format!("[execution.{table}]\ncommand = [{path:?}]\n{settings}"));
}

#[test]
fn prologue_and_epilogue_run_with_sanitized_job_environment() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    install_hook(site, "prologue", "", "env > before");
    install_hook(
        site,
        "epilogue",
        "",
        "echo $HANSA_JOB_ID $HANSA_EXIT_STATUS > after; echo full >&2; exit 2",
    );
    let options = ["-N", "named", "-v", "BASH_ENV=evil,HANSA_USER=evil"];
    let id = site.submit_job(&options, "test -e \"$PBS_O_WORKDIR/before\" && exit 3");
    let job = site.wait_for_completion(&id);
    assert_eq!((job.exit_status, site.read_file("after")), (Some(3), format!("{id} 3\n")));
    assert!(
        job.comment
            .unwrap()
            .contains("epilogue failed on site1-n1: the command exited with code 2: full")
    );
    let prologue_environment = site.read_file("before");
    assert!(
        prologue_environment.contains("HANSA_JOB_NAME=named\n")
            && !prologue_environment.contains("evil"),
        "{prologue_environment}"
    );
    let is_expected = |line: &str| {
        ["HANSA_", "PATH=", "PWD=", "OLDPWD=", "SHLVL=", "_="]
            .iter()
            .any(|prefix| line.starts_with(prefix))
    };
    assert!(prologue_environment.lines().all(is_expected), "{prologue_environment}");
}

#[test]
fn prologue_timeout_prevents_job_start() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("never"));
    install_hook(site, "prologue", "timeout = 1", "sleep 600");
    let id = site.submit_job(&[], &barrier.to_string());
    let cause = "the prologue failed: the command timed out after 00:00:01";
    site.wait_for_job(&id, |job| job.events.iter().any(|event| event.text.contains(cause)));
    assert_eq!(barrier.read_arrived_job_ids().len(), 0);
}

#[test]
fn credentials_are_created_renewed_and_removed() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.write_file("ticket", "first\n");
    install_hook(site, "credentials", "every = 1", "cat ticket");
    let script = r#"echo "$KRB5CCNAME"; cat "$KRB5CCNAME"; echo second > "$PBS_O_WORKDIR/ticket"
        until grep second "$KRB5CCNAME"; do sleep 0.1; done"#;
    let output = site.read_job_stdout(&site.submit_job(&[], script));
    let (cache, cache_contents) = output.split_once('\n').unwrap();
    assert_eq!(cache_contents, "first\nsecond\n");
    assert!(!fs::exists(cache).unwrap());
}

#[test]
fn failing_health_check_drains_node_until_it_passes() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let fault_file = site.write_file("fault", "/scratch is read-only\n");
    install_hook(site, "health_checks.disk", "every = 1", "! cat fault");
    let node = site.wait_for_node("site1-n1", |node| node.state == NodeState::Drained);
    assert!(node.comment.unwrap().contains("/scratch is read-only"));
    let id = site.submit_job(&[], "test ! -e \"$PBS_O_WORKDIR/fault\"");
    fs::remove_file(fault_file).unwrap();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
}

#[test]
fn collector_resources_are_listed_and_matched() {
    let grid = Grid::builder().with_nodes(2).start_grid();
    let site = grid.get_site(1);
    install_hook(site, "collectors.rack", "", "printf 'rack = of-%s\\r\\n' $HANSA_NODE");
    site.wait_for_node("site1-n2", |node| {
        node.resources.get("rack").is_some_and(|value| value == "of-site1-n2")
    });
    let id = site.submit_job(&["-l", "select=1:rack=of-site1-n2"], "true");
    assert_eq!(site.wait_for_completion(&id).nodes, ["site1-n2"]);
}

#[test]
fn failing_collector_is_reported_without_draining_node() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let fault_file = site.write_file("fault", "no driver\n");
    install_hook(site, "collectors.cuda", "every = 1", "! cat fault && echo cuda=12");
    let reports_failure =
        |text: &str| text.contains("collector cuda fails") && text.contains("driver");
    let node =
        site.wait_for_node("site1-n1", |node| node.comment.as_deref().is_some_and(reports_failure));
    assert_eq!(node.state, NodeState::Free);
    assert!(reports_failure(&site.build_hansa_command(&["doctor"]).expect_success()));
    fs::remove_file(fault_file).unwrap();
    site.wait_for_node("site1-n1", |node| node.resources.contains_key("cuda"));
    assert!(!site.build_hansa_command(&["doctor"]).expect_success().contains("collector"));
}

#[test]
fn pam_check_admits_only_users_with_job_on_node() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("inside"));
    let is_admitted = |user: &str| {
        let pam_check_command = build_hansa_command(&["pam-check", "--dir"])
            .arg(site.get_agent(1).get_state_directory())
            .env("PAM_USER", user);
        pam_check_command.capture_output().stderr.is_empty()
    };
    let id = site.submit_job(&[], &barrier.to_string());
    let user = site.wait_until_running(&id).account.unwrap();
    site.get_agent(1).kill_process();
    assert!(is_admitted(&user) && !is_admitted("unlisted"));
    barrier.release_jobs();
    wait_until("the job has ended", || user == "root" || !is_admitted(&user));
}
