//! Tests of the limits on a peer's queued jobs and request rate, in virtual time.

use hansa_api::{JobAction, Response, UserRequest};
use hansa_model::DurationMs;
use hansa_protocol::{PeerMessage, PeerRequest, PeerResponse};

use crate::grid::{TestGrid, create_job_spec};

const SECOND: DurationMs = DurationMs::from_secs(1);

#[test]
fn class_over_the_peer_job_limit_is_admitted_when_an_earlier_job_leaves() {
    let mut grid = TestGrid::create_upgraded_pair([0, 2]);
    grid.apply_policy_additions(1, "peers.s0.max_queued_jobs = 1").unwrap();
    let local_job = grid.submit_job(1, create_job_spec(1));
    let [wide_job, narrow_job] = [2, 1].map(|ncpus| grid.submit_job(0, create_job_spec(ncpus)));
    grid.advance_time(SECOND);
    assert_eq!(grid.launched, [(1, local_job)]);
    let response =
        grid.send_user_request(0, "ann", UserRequest::ExplainPending(narrow_job.clone().into()));
    let Ok(Response::Explanation(explanation)) = response else { panic!("{response:?}") };
    assert_eq!(
        explanation.sites[1].reason,
        "s0 has reached its limit of 1 queued jobs at this site (max_queued_jobs)"
    );

    let request =
        UserRequest::ControlJobs { jobs: vec![wide_job.into()], action: JobAction::Delete };
    grid.send_user_request(0, "ann", request).unwrap();
    grid.advance_time(SECOND);
    assert_eq!(grid.launched.last(), Some(&(1, narrow_job)));
}

#[test]
fn peer_over_its_rate_is_rejected_without_affecting_dispatch_or_other_peers() {
    let mut grid = TestGrid::create_mesh(&[0, 1, 0]);
    grid.upgrade_sites(&[0, 1, 0]);
    grid.apply_policy_additions(0, "peers.'*'.max_request_rate = 3").unwrap();
    let id = grid.submit_job(0, create_job_spec(1));
    let count_accepted = |grid: &mut TestGrid, peer| {
        grid.sent.clear();
        for request_id in 0..10 {
            let request = PeerRequest::LookUp(vec![id.clone()]);
            grid.inject_peer_message(peer, 0, PeerMessage::Request { id: request_id, request });
        }
        let is_accepted = |(_, _, message): &&(_, _, PeerMessage)| matches!(message, PeerMessage::Response { response: PeerResponse::Found(found), .. } if found[0].is_ok());
        grid.sent.iter().filter(is_accepted).count()
    };
    assert_eq!([1, 1, 2].map(|peer| count_accepted(&mut grid, peer)), [3, 0, 3]);
    grid.advance_time(DurationMs(75));
    assert_eq!(grid.launched, [(1, id.clone())]);
    grid.advance_time(SECOND);
    assert_eq!(count_accepted(&mut grid, 1), 3);
}

#[test]
fn user_limits_are_rejected_until_all_replicas_are_upgraded() {
    for key in ["max_queued_jobs", "max_request_rate"] {
        let (mut grid, policy) = (TestGrid::new(&[1]), format!("users.{key} = 5"));
        let error = grid.apply_policy_additions(0, &policy).unwrap_err().to_string();
        assert!(error.contains("needs format version 2"), "{error}");
        grid.upgrade_sites(&[1]);
        grid.apply_policy_additions(0, &policy).unwrap();
    }
}
