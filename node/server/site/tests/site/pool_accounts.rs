//! Tests of the leases of pool accounts. Site 0 has no CPUs, and site 1 lends its pool.

use hansa_api::{
    AccountLeaseId, AgentToServerMessage, NodeAction, OperatorRequest, Response, RpcResult,
    UserRequest,
};
use hansa_model::{AttemptResult, Epoch, ExitReason, JobId, NodeName, Version};
use hansa_site::SiteEvent;

use crate::grid::{POLICY, TestGrid, create_job_spec};

const NODE_CPUS: u32 = 4;

fn apply_pool(grid: &mut TestGrid, pool: &str) -> RpcResult {
    let source = POLICY.replace("to = \"guest\"", &format!("pool = [\"{pool}\"]")).as_str().into();
    grid.send_operator_request(1, OperatorRequest::ApplyPolicy { source, dry_run: false })
}

fn create_pair(pool: &str) -> TestGrid {
    let mut grid = TestGrid::create_upgraded_pair([0, NODE_CPUS]);
    apply_pool(&mut grid, pool).unwrap();
    grid
}

fn submit_job(grid: &mut TestGrid, owner: &str) -> JobId {
    let id = grid.submit_job_as(0, owner, create_job_spec(1)).unwrap();
    grid.advance_seconds(1);
    id
}

fn get_account(grid: &mut TestGrid, id: &JobId) -> Option<String> {
    Some(grid.get_status(0, id).execution?.account?.to_string())
}

/// Returns each lease as "account holder: comment".
fn list_leases(grid: &mut TestGrid) -> Vec<String> {
    let response = grid.send_operator_request(1, OperatorRequest::AccountLeases(()));
    let Ok(Response::AccountLeases(leases)) = response else { panic!("{response:?}") };
    let format_lease = |lease: hansa_api::AccountLeaseView| {
        let holder = lease.holder.map_or("-".into(), |holder| holder.to_string());
        format!("{} {holder}: {}", lease.account, lease.comment)
    };
    leases.into_iter().map(format_lease).collect()
}

fn send_cleanup_result(
    grid: &mut TestGrid,
    (node, lease): (NodeName, AccountLeaseId),
    error: Option<&str>,
) {
    let message = AgentToServerMessage::AccountCleaned { lease, error: error.map(Into::into) };
    grid.send_event(1, SiteEvent::Agent { node, message });
}

/// Waits for the site to request cleanups, and returns the distinct requests.
fn take_cleanup_requests(grid: &mut TestGrid) -> Vec<(NodeName, AccountLeaseId)> {
    grid.cleanup_requests.clear();
    grid.advance_seconds(2);
    grid.cleanup_requests.sort();
    grid.cleanup_requests.dedup();
    std::mem::take(&mut grid.cleanup_requests)
}

fn confirm_cleanups(grid: &mut TestGrid) {
    for request in take_cleanup_requests(grid) {
        send_cleanup_result(grid, request, None);
    }
    grid.advance_seconds(1);
}

#[test]
fn users_get_distinct_accounts_and_wait_until_one_is_clean() {
    let mut grid = create_pair("grid[01-02]");
    // One scheduling cycle sees all the jobs.
    grid.disconnect_pair();
    let jobs = ["ann", "ann", "bob", "cyril"].map(|owner| submit_job(&mut grid, owner));
    grid.connect_pair(Version::CURRENT);
    let accounts = jobs.each_ref().map(|job| get_account(&mut grid, job));
    let expected = [Some("grid01"), Some("grid01"), Some("grid02"), None];
    assert_eq!(accounts.each_ref().map(Option::as_deref), expected);

    let request = UserRequest::ExplainPending(jobs[3].clone().into());
    let Ok(Response::Explanation(explanation)) = grid.send_user_request(0, "cyril", request) else {
        panic!("no explanation of {}", jobs[3])
    };
    assert!(
        explanation.sites[1].reason.contains("pool account: all 2 are leased"),
        "{explanation:?}"
    );

    grid.exit_job(&jobs[0], 0);
    assert_eq!(take_cleanup_requests(&mut grid), []);
    grid.exit_job(&jobs[1], 0);
    grid.advance_seconds(30);
    assert_eq!(get_account(&mut grid, &jobs[3]), None);
    confirm_cleanups(&mut grid);
    assert_eq!(get_account(&mut grid, &jobs[3]).as_deref(), Some("grid01"));
}

#[test]
fn lease_and_pending_cleanup_survive_restart() {
    let mut grid = create_pair("grid01");
    let (first, second) = (submit_job(&mut grid, "ann"), submit_job(&mut grid, "bob"));
    grid.restart_site(1, NODE_CPUS);
    grid.connect_pair(Version::CURRENT);
    assert_eq!(list_leases(&mut grid), ["grid01 ann@s0: jobs at this site: 1"]);

    grid.exit_job(&first, 0);
    grid.advance_seconds(2);
    grid.restart_site(1, NODE_CPUS);
    grid.connect_pair(Version::CURRENT);
    assert!(!grid.is_launched(&second));
    confirm_cleanups(&mut grid);
    assert_eq!(list_leases(&mut grid), ["grid01 bob@s0: jobs at this site: 1"]);
}

#[test]
fn failed_or_outdated_confirmation_does_not_free_account() {
    let mut grid = create_pair("grid01");
    let first = submit_job(&mut grid, "ann");
    grid.exit_job(&first, 0);
    let first_request = take_cleanup_requests(&mut grid).remove(0);
    send_cleanup_result(&mut grid, first_request.clone(), Some("/tmp: I/O error"));
    let second = submit_job(&mut grid, "bob");
    assert_eq!(
        list_leases(&mut grid),
        ["grid01 ann@s0: the cleanup failed on node n1: /tmp: I/O error"]
    );

    grid.advance_seconds(10);
    confirm_cleanups(&mut grid);
    grid.exit_job(&second, 0);
    grid.advance_seconds(2);
    send_cleanup_result(&mut grid, first_request, None);
    grid.advance_seconds(2);
    assert_eq!(list_leases(&mut grid), ["grid01 bob@s0: node n1 has yet to confirm the cleanup"]);
}

#[test]
fn unreachable_node_delays_only_its_accounts_until_it_is_removed() {
    let mut grid = create_pair("grid[01-02]");
    let [first_node, second_node] = ["n1", "n2"].map(|name| name.parse::<NodeName>().unwrap());
    let first = submit_job(&mut grid, "ann");
    grid.exit_job(&first, 0);
    grid.send_event(1, SiteEvent::AgentDown(first_node.clone()));
    grid.join_node(1, second_node.clone(), NODE_CPUS);
    let second = submit_job(&mut grid, "bob");
    grid.exit_job(&second, 0);
    confirm_cleanups(&mut grid);
    let expected =
        ["grid01 ann@s0: node n1 is unreachable", "grid02 bob@s0: node n2 has yet to be upgraded"];
    assert_eq!(list_leases(&mut grid), expected);

    grid.register_agent(1, second_node.clone(), NODE_CPUS, Version::CURRENT);
    confirm_cleanups(&mut grid);
    assert_eq!(list_leases(&mut grid), expected[..1]);

    let request = OperatorRequest::Node { node: first_node, action: NodeAction::Remove };
    grid.send_operator_request(1, request).unwrap();
    let (node, lease) = take_cleanup_requests(&mut grid).remove(0);
    assert_eq!((node, lease.account.as_str()), (second_node, "grid01"));
}

#[test]
fn undelivered_output_keeps_lease_until_redelivery() {
    let mut grid = create_pair("grid01");
    let job = submit_job(&mut grid, "ann");
    let stage_out_error = Some("the disk is full".into());
    grid.end_job(&job, AttemptResult { stage_out_error, ..ExitReason::Exited(0).into() });
    assert_eq!(take_cleanup_requests(&mut grid), []);
    assert_eq!(
        list_leases(&mut grid),
        [format!("grid01 ann@s0: job {job} has undelivered output")]
    );

    let attempt = grid.get_status(0, &job).execution.unwrap().attempt;
    let message = AgentToServerMessage::StageOutCompleted(attempt);
    grid.send_event(1, SiteEvent::Agent { node: "n1".parse().unwrap(), message });
    confirm_cleanups(&mut grid);
    assert_eq!(list_leases(&mut grid), [""; 0]);
}

#[test]
fn restored_site_cleans_every_account_before_leasing_it() {
    let mut grid = create_pair("grid[01-02]");
    let backup = grid.take_snapshot(1);
    let first = submit_job(&mut grid, "ann");
    grid.exit_job(&first, 0);
    grid.disconnect_pair();
    grid.load_snapshot(1, &backup, Some(Epoch(2)));
    grid.connect_agent(1, NODE_CPUS, Version::CURRENT);
    grid.connect_pair(Version::CURRENT);
    let second = submit_job(&mut grid, "bob");
    assert_eq!(take_cleanup_requests(&mut grid).len(), 2);
    assert!(!grid.is_launched(&second));
    confirm_cleanups(&mut grid);
    assert!(grid.is_launched(&second));
}

#[test]
fn account_that_policy_no_longer_lists_is_not_cleaned() {
    let mut grid = create_pair("grid01");
    let job = submit_job(&mut grid, "ann");
    apply_pool(&mut grid, "grid02").unwrap();
    grid.exit_job(&job, 0);
    assert_eq!(take_cleanup_requests(&mut grid), []);
    apply_pool(&mut grid, "grid01").unwrap();
    assert_eq!(take_cleanup_requests(&mut grid).len(), 1);
}

#[test]
fn pool_account_cannot_own_job() {
    let error = create_pair("grid01").submit_job_as(1, "grid01", create_job_spec(1)).unwrap_err();
    assert!(error.to_string().contains("grid01 is a pool account"), "{error}");
}

#[test]
fn pool_is_rejected_until_all_replicas_are_upgraded() {
    let error = apply_pool(&mut TestGrid::create_mesh(&[1, 1]), "grid01").unwrap_err();
    assert!(error.to_string().contains("until all of its replicas are upgraded"), "{error}");
}

#[test]
fn account_that_node_rejects_does_not_block_rest_of_pool() {
    let mut grid = create_pair("grid[01-02]");
    grid.locked_accounts.push("grid01".parse().unwrap());
    let job = submit_job(&mut grid, "ann");
    assert_eq!(get_account(&mut grid, &job).as_deref(), Some("grid02"));
}

#[test]
fn operator_release_gives_up_undelivered_output_but_waits_for_running_job() {
    let mut grid = create_pair("grid01");
    let [undelivered, running] = ["ann"; 2].map(|owner| submit_job(&mut grid, owner));
    let stage_out_error = Some("the disk is full".into());
    grid.end_job(&undelivered, AttemptResult { stage_out_error, ..ExitReason::Exited(0).into() });
    let request = OperatorRequest::ReleaseAccountLease("grid01".parse().unwrap());
    grid.send_operator_request(1, request).unwrap();
    let later = submit_job(&mut grid, "ann");
    assert_eq!(take_cleanup_requests(&mut grid), []);
    assert!(!grid.is_launched(&later));

    grid.exit_job(&running, 0);
    confirm_cleanups(&mut grid);
    assert!(grid.is_launched(&later));
}
