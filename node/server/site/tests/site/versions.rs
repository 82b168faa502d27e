//! Tests that a job that requires a newer format version waits for a site, a peer and a node that
//! support it.

use hansa_api::{Response, Submission, UserRequest};
use hansa_model::{DurationMs, JobId, JobSpec, Version};
use hansa_site::SiteEvent;

use crate::grid::{TestGrid, create_job_spec, create_payload, create_site_name};

fn create_newer_job(ncpus: u32) -> JobSpec {
    let mut spec = create_job_spec(ncpus);
    spec.files.stages_without_sandbox = true;
    spec
}

fn get_pending_reasons(grid: &mut TestGrid, id: &JobId) -> Vec<String> {
    let Ok(Response::Explanation(explanation)) =
        grid.send_user_request(0, "ann", UserRequest::ExplainPending(id.clone().into()))
    else {
        panic!("no explanation of {id}")
    };
    explanation.sites.into_iter().map(|site| site.reason).collect()
}

#[test]
fn newer_job_is_rejected_until_all_replicas_support_its_version() {
    let mut grid = TestGrid::new(&[1]);
    let submission = Submission {
        idempotency_key: 0,
        spec: create_newer_job(1),
        payload: create_payload(),
        is_held: false,
    };
    let error =
        grid.send_user_request(0, "ann", UserRequest::Submit(Box::new(submission))).unwrap_err();
    assert!(error.to_string().contains("until all of its replicas are upgraded"), "{error}");
    grid.send_event(0, SiteEvent::ReplicaVersion(Version::CURRENT));
    grid.submit_job(0, create_newer_job(1));
}

#[test]
fn newer_job_skips_older_peers_and_nodes_with_pending_reason() {
    let mut grid = TestGrid::create_mesh(&[1, 2]);
    grid.send_event(0, SiteEvent::ReplicaVersion(Version::CURRENT));
    let newer = grid.submit_job(0, create_newer_job(1));
    let older = grid.submit_job(0, create_job_spec(2));
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launched, [(1, older)]);
    let reasons = get_pending_reasons(&mut grid, &newer);
    assert!(reasons[0].contains("format version 2"), "{reasons:?}");
    assert!(reasons[1].contains("that site has version 1 until it is upgraded"), "{reasons:?}");

    grid.connect_agent(0, 1, Version::CURRENT);
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launched.last(), Some(&(0, newer)));
}

#[test]
fn newer_job_starts_after_only_fitting_peer_is_upgraded() {
    let mut grid = TestGrid::create_mesh(&[1, 2]);
    grid.send_event(0, SiteEvent::ReplicaVersion(Version::CURRENT));
    let id = grid.submit_job(0, create_newer_job(2));
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launched, []);

    grid.send_event(1, SiteEvent::ReplicaVersion(Version::CURRENT));
    grid.connect_agent(1, 2, Version::CURRENT);
    grid.send_event(0, SiteEvent::PeerUp(create_site_name(1), Version::CURRENT));
    grid.send_event(1, SiteEvent::PeerUp(create_site_name(0), Version::CURRENT));
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launched, [(1, id)]);
}
