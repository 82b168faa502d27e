//! Tests of owners whose account is locked or has expired at their origin, which is site 0.

use hansa_api::AgentToServerMessage;
use hansa_model::{JobId, Version};
use hansa_site::SiteEvent;

use crate::grid::{TestGrid, create_job_spec};

/// A job with 2 CPUs can run only at site 1.
const NODE_CPUS: [u32; 2] = [1, 64];

fn create_pair_with_locked_owner() -> TestGrid {
    let mut grid = TestGrid::create_upgraded_pair(NODE_CPUS);
    grid.locked_accounts.push("ann".parse().unwrap());
    grid
}

fn submit_remote_job(grid: &mut TestGrid) -> JobId {
    let id = grid.submit_job(0, create_job_spec(2));
    grid.advance_seconds(1);
    id
}

fn count_owner_checks(grid: &TestGrid) -> usize {
    grid.account_checks.iter().filter(|account| account.as_str() == "ann").count()
}

fn report_owner(grid: &mut TestGrid, node: &str, error: &str, is_disabled: bool) {
    let (account, error) = ("ann".parse().unwrap(), Some(error.into()));
    let message = AgentToServerMessage::Account { account, error, is_disabled };
    grid.send_event(0, SiteEvent::Agent { node: node.parse().unwrap(), message });
    grid.advance_seconds(1);
}

#[test]
fn jobs_of_locked_owner_wait_until_account_is_unlocked() {
    let mut grid = create_pair_with_locked_owner();
    let remote = submit_remote_job(&mut grid);
    let local = grid.submit_job(0, create_job_spec(1));
    let other = grid.submit_job_as(0, "bob", create_job_spec(2)).unwrap();
    grid.advance_seconds(25);
    assert_eq!(grid.launched, [(1, other)]);
    let comment = grid.get_status(0, &remote).comment.unwrap();
    assert!(comment.contains("its owner is disabled on node n1: locked"), "{comment}");

    grid.locked_accounts.clear();
    grid.advance_seconds(11);
    assert!(grid.is_launched(&remote) && grid.is_launched(&local));
}

#[test]
fn lock_withdraws_jobs_that_are_already_advertised() {
    let mut grid = TestGrid::create_upgraded_pair(NODE_CPUS);
    let [running, pending] = [(); 2].map(|()| grid.submit_job(0, create_job_spec(64)));
    grid.advance_seconds(1);
    grid.locked_accounts.push("ann".parse().unwrap());
    grid.advance_seconds(10);
    grid.exit_job(&running, 0);
    grid.advance_seconds(5);
    assert!(!grid.is_launched(&pending));
}

#[test]
fn new_leader_waits_for_agent_before_advertising() {
    let mut grid = create_pair_with_locked_owner();
    let id = submit_remote_job(&mut grid);
    grid.disconnect_pair();
    grid.load_snapshot(0, &grid.take_snapshot(0), None);
    grid.connect_pair(Version::CURRENT);
    grid.connect_agent(0, NODE_CPUS[0], Version::CURRENT);
    grid.advance_seconds(15);
    assert!(!grid.is_launched(&id));
}

#[test]
fn owner_is_checked_once_per_interval_and_only_with_pending_exported_jobs() {
    let mut grid = TestGrid::create_upgraded_pair(NODE_CPUS);
    grid.apply_policy_additions(0, "queues.local.kind = 'local'").unwrap();
    let mut spec = create_job_spec(1);
    spec.queue = Some("local".parse().unwrap());
    for _ in 0..2 {
        grid.submit_job(0, spec.clone());
    }
    assert_eq!(count_owner_checks(&grid), 0);
    for _ in 0..5 {
        let id = submit_remote_job(&mut grid);
        assert!(grid.is_launched(&id));
    }
    grid.advance_seconds(30);
    assert_eq!(count_owner_checks(&grid), 1);
}

#[test]
fn other_error_or_timeout_does_not_block() {
    let mut grid = TestGrid::create_upgraded_pair(NODE_CPUS);
    grid.join_node(0, "n2".parse().unwrap(), 1);
    grid.unresponsive_site = Some(0);
    let id = submit_remote_job(&mut grid);
    report_owner(&mut grid, "n2", "a node that was not queried", true);
    assert!(!grid.is_launched(&id));
    report_owner(&mut grid, "n1", "this node has no account ann", false);
    assert!(grid.is_launched(&id));

    grid.advance_seconds(11);
    let id = submit_remote_job(&mut grid);
    assert!(!grid.is_launched(&id));
    grid.advance_seconds(3);
    assert!(grid.is_launched(&id));
}

#[test]
fn old_or_unreachable_agent_does_not_block() {
    let mut grid = create_pair_with_locked_owner();
    let id = submit_remote_job(&mut grid);
    grid.send_event(0, SiteEvent::AgentDown("n1".parse().unwrap()));
    grid.advance_seconds(11);
    assert!(grid.is_launched(&id));

    grid.connect_agent(0, NODE_CPUS[0], Version::FIRST);
    let id = submit_remote_job(&mut grid);
    assert!(grid.is_launched(&id));
    assert_eq!(count_owner_checks(&grid), 1);
}
