//! Tests of federation latency, in virtual time, and of gossip traffic, in bytes.

use hansa_api::{OperatorRequest, Submission, UserRequest};
use hansa_model::DurationMs;
use hansa_protocol::{DispatchMessage, PeerMessage};
use hansa_site::{RequestId, SiteEvent};

use crate::grid::{
    POLICY, TestGrid, create_caller, create_job_spec, create_payload, create_site_name,
};

#[test]
fn job_starts_at_idle_peer_after_three_messages() {
    let mut grid = TestGrid::create_mesh(&[0, 4]);
    let id = grid.submit_job(0, create_job_spec(1));
    grid.advance_time(DurationMs(75));
    assert_eq!(grid.launched, [(1, id)]);
}

#[test]
fn advert_is_withdrawn_if_job_starts_locally_while_peer_connects() {
    let mut grid = TestGrid::create_mesh(&[1, 1]);
    grid.send_event(
        0,
        SiteEvent::PeerDown { site: create_site_name(1), cause: Default::default() },
    );
    let submission = Submission {
        idempotency_key: 1,
        spec: create_job_spec(1),
        payload: create_payload(),
        is_held: false,
    };
    let request = UserRequest::Submit(Box::new(submission));
    let submit = SiteEvent::User {
        request_id: RequestId(0),
        caller: create_caller("ann"),
        user_request: request,
    };
    grid.send_batch(
        0,
        [submit, SiteEvent::PeerUp(create_site_name(1), hansa_model::Version::FIRST)],
    );
    grid.advance_time(DurationMs::from_secs(2));
    assert!(matches!(grid.launched[..], [(0, _)]));

    grid.sent.clear();
    grid.advance_time(DurationMs::from_secs(10));
    assert!(!grid.sent.iter().any(|sent_message| matches!(
        sent_message.2,
        PeerMessage::Dispatch(DispatchMessage::Claim { .. })
    )));
}

#[test]
fn gossip_traffic_is_independent_of_backlog_size() {
    let measure_bytes = |backlog| {
        let mut grid = TestGrid::create_mesh(&[1, 1]);
        for _ in 0..backlog {
            _ = grid.submit_job(0, create_job_spec(1));
        }
        grid.advance_time(DurationMs::from_secs(5));
        grid.sent.clear();
        grid.submit_job(0, create_job_spec(1));
        grid.advance_time(DurationMs::from_secs(30));
        grid.count_bytes_sent(0)
    };
    let (small_backlog_bytes, large_backlog_bytes) = (measure_bytes(10), measure_bytes(2000));
    assert!(
        large_backlog_bytes < small_backlog_bytes + small_backlog_bytes / 10,
        "{small_backlog_bytes} bytes with 10 jobs, {large_backlog_bytes} with 2000"
    );
}

/// Returns the milliseconds until a change at one site has reached every site, and the highest send
/// rate of any idle site in bytes per second.
fn measure_propagation_and_idle_traffic(mut grid: TestGrid, site_count: usize) -> (u64, usize) {
    // Sites with many peers publish their load infrequently, so wait until every record has been
    // published.
    grid.advance_time(DurationMs::from_secs(5 + site_count as u64 / 4));
    grid.sent.clear();
    grid.advance_time(DurationMs::from_secs(10));
    let idle_rate = (0..site_count).map(|site| grid.count_bytes_sent(site) / 10).max().unwrap();

    grid.send_event(0, SiteEvent::ReplicaVersion(hansa_model::Version::CURRENT));
    let source = format!("queues.gpu.kind = \"global\"\n{POLICY}").as_str().into();
    grid.send_operator_request(0, OperatorRequest::ApplyPolicy { source, dry_run: false }).unwrap();
    let has_received = |grid: &mut TestGrid, site| {
        grid.list_sites(site)
            .iter()
            .any(|view| view.queues.iter().any(|queue| queue.as_str() == "gpu"))
    };
    let mut elapsed_ms = 0;
    while elapsed_ms <= 5000 && !(1..site_count).all(|site| has_received(&mut grid, site)) {
        grid.advance_time(DurationMs(100));
        elapsed_ms += 100;
    }
    (elapsed_ms, idle_rate)
}

/// Creates a grid in which each site pairs with one earlier site, so that changes take many hops.
fn create_tree_grid(site_count: usize) -> TestGrid {
    let mut grid = TestGrid::new(&vec![4; site_count]);
    for site in 1..site_count {
        grid.pair_sites(site, (site - 1) / 3);
    }
    grid
}

fn check_propagation_and_idle_traffic(site_count: usize) {
    for (kind, grid) in [
        ("mesh", TestGrid::create_mesh(&vec![4; site_count])),
        ("tree", create_tree_grid(site_count)),
    ] {
        let (propagation_ms, idle_rate) = measure_propagation_and_idle_traffic(grid, site_count);
        println!(
            "{kind} of {site_count}: a change propagates in {propagation_ms} ms; an idle site sends {idle_rate} B/s"
        );
        assert!(propagation_ms <= 5000 && idle_rate < 20_000);
    }
}

#[test]
fn change_reaches_20_sites_with_bounded_idle_traffic() {
    check_propagation_and_idle_traffic(20);
}

#[test]
#[ignore = "takes an optimised build; docs/performance.md has the command"]
fn change_reaches_200_sites_with_bounded_idle_traffic() {
    check_propagation_and_idle_traffic(200);
}
