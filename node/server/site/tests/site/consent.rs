//! Tests of queue consent, site lists and redaction in cases that need control of the messages or
//! of the format version.

use hansa_api::{OperatorRequest, PeerInfo, Response, UserRequest};
use hansa_model::{ClaimId, DurationMs, Epoch, JobState, QueueSet, codec};
use hansa_protocol::{DispatchMessage, FeedItem, FeedMessage, PeerMessage};
use hansa_site::SiteEvent;

use crate::grid::{TestGrid, create_job_spec, create_site_name};

const SECOND: DurationMs = DurationMs::from_secs(1);
const MEDICAL_QUEUE: &str = "queues.medical.kind = 'global'";

fn list_shared_queues(grid: &mut TestGrid, site_index: usize, peer: usize) -> Vec<String> {
    grid.advance_time(SECOND);
    let sites = grid.list_sites(site_index);
    let view = sites.iter().find(|view| view.name == create_site_name(peer)).unwrap();
    view.shared_queues.iter().flatten().map(ToString::to_string).collect()
}

fn add_peer(grid: &mut TestGrid, site_index: usize, peer: usize, queues: &[&str]) {
    let name = create_site_name(peer);
    let peer = PeerInfo { ca_certificate: codec::encode(&name), name, addresses: Vec::new() };
    let queues = Some(queues.iter().map(|queue| queue.parse().unwrap()).collect::<QueueSet>());
    let request = OperatorRequest::AddPeer { peer, trust_endorsed: true, queues };
    grid.send_operator_request(site_index, request).unwrap();
}

#[test]
fn upgraded_site_keeps_its_queues_and_does_not_share_a_later_one() {
    let mut grid = TestGrid::new(&[1, 1]);
    for site_index in 0..2 {
        grid.apply_policy_additions(site_index, "queues.old.kind = 'global'").unwrap();
    }
    grid.pair_sites(0, 1);
    let policy = format!("queues.old.kind = 'global'\n{MEDICAL_QUEUE}");
    let error = grid.apply_policy_additions(0, &policy).unwrap_err().to_string();
    assert!(error.contains("medical cannot be added until all replicas are upgraded"), "{error}");

    grid.upgrade_sites(&[1, 1]);
    for site_index in 0..2 {
        grid.apply_policy_additions(site_index, &policy).unwrap();
    }
    // The connection still has format version 1, so neither site announces its consent.
    assert_eq!(list_shared_queues(&mut grid, 0, 1), ["grid", "old"]);
}

#[test]
fn endorsed_site_shares_only_the_default_queue_of_its_endorser() {
    let mut grid = TestGrid::new(&[1, 1, 1]);
    grid.upgrade_sites(&[1, 1, 1]);
    for site_index in 0..3 {
        grid.apply_policy_additions(site_index, MEDICAL_QUEUE).unwrap();
    }
    for member in [0, 2] {
        add_peer(&mut grid, member, 1, &["grid", "medical"]);
        add_peer(&mut grid, 1, member, &["grid", "medical"]);
        grid.connect_sites(member, 1);
    }
    grid.advance_time(SECOND.saturating_mul(5));
    grid.connect_sites(0, 2);
    assert_eq!(list_shared_queues(&mut grid, 0, 1), ["grid", "medical"]);
    assert_eq!(list_shared_queues(&mut grid, 0, 2), ["grid"]);

    grid.apply_policy_additions(0, &format!("{MEDICAL_QUEUE}\npeers.s1.queues = []")).unwrap();
    assert_eq!(list_shared_queues(&mut grid, 2, 0), [""; 0]);
    for site_index in [0, 2] {
        let policy = format!("{MEDICAL_QUEUE}\npeers.'*'.queues = ['medical']");
        grid.apply_policy_additions(site_index, &policy).unwrap();
    }
    assert_eq!(list_shared_queues(&mut grid, 0, 2), ["medical"]);
}

#[test]
fn claim_on_a_known_class_is_rejected_after_withdrawal() {
    let mut grid = TestGrid::create_upgraded_pair([1, 0]);
    let [_, id] = [(); 2].map(|()| grid.submit_job(0, create_job_spec(1)));
    let class_id = grid.sent.iter().find_map(|(_, _, message)| match message {
        PeerMessage::Feed(FeedMessage::Delta(delta))
            if let Some(FeedItem::Advert(advert)) = delta.items.first() =>
        {
            Some(advert.class.compute_id())
        }
        _ => None,
    });
    grid.apply_policy_additions(0, "peers.s1.queues = []").unwrap();
    let claim = ClaimId { epoch: Epoch(1), serial: 1 };
    grid.inject_peer_message(
        1,
        0,
        DispatchMessage::Claim { claim, classes: vec![class_id.unwrap()] },
    );
    assert!(matches!(
        grid.sent.last(),
        Some((0, 1, PeerMessage::Dispatch(DispatchMessage::RejectClaim(_))))
    ));
    assert_eq!(grid.get_status(0, &id).state, JobState::Queued);
}

#[test]
fn lost_grant_is_not_repeated_after_withdrawal_and_the_job_is_requeued() {
    let mut grid = TestGrid::create_upgraded_pair([0, 1]);
    let mut spec = create_job_spec(1);
    spec.rerunnable = false;
    let id = grid.submit_job(0, spec);
    grid.advance_time(DurationMs(60));
    assert_eq!(grid.get_status(0, &id).state, JobState::Running);
    grid.in_flight.clear();
    grid.apply_policy_additions(0, "peers.s1.queues = []").unwrap();
    grid.advance_time(SECOND.saturating_mul(5));
    assert_eq!(grid.launched, []);
    let status = grid.get_status(0, &id);
    assert_eq!((status.state, status.run_count), (JobState::Queued, 0));
}

#[test]
fn executor_enforces_its_consent_against_an_origin_that_ignores_it() {
    // A connection with format version 1 carries no announcement of consent.
    let mut grid = TestGrid::create_mesh(&[0, 1]);
    grid.upgrade_sites(&[0, 1]);
    grid.apply_policy_additions(1, "peers.s0.queues = []").unwrap();
    let id = grid.submit_job(0, create_job_spec(1));
    grid.advance_time(SECOND);
    assert_eq!(grid.launched, []);
    let comment = grid.get_status(0, &id).comment.unwrap();
    assert!(comment.contains("s1 does not share queue grid with s0"), "{comment}");
}

#[test]
fn executor_redacts_a_remote_job_while_its_origin_is_unreachable() {
    let mut grid = TestGrid::create_upgraded_pair([0, 1]);
    let id = grid.submit_job(0, create_job_spec(1));
    grid.advance_time(SECOND);
    grid.send_event(1, SiteEvent::PeerDown { site: create_site_name(0), cause: None });
    for (user, expected_directory) in [("bob", ""), ("guest", "/home/ann"), ("root", "/home/ann")] {
        let response =
            grid.send_user_request(1, user, UserRequest::Status(vec![id.clone().into()]));
        let Ok(Response::Statuses(mut statuses)) = response else { panic!("{response:?}") };
        assert_eq!(statuses.remove(0).unwrap().spec.files.submit_dir, expected_directory, "{user}");
    }
}
