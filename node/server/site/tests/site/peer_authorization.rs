//! Tests that a peer is trusted only for its own users, its own jobs and the attempts granted to
//! it.

use std::collections::VecDeque;
use std::sync::Arc;

use hansa_api::{JoinRole, OperatorRequest};
use hansa_model::{
    AttemptControl, AttemptId, ClaimId, Digest, DurationMs, Epoch, EquivalenceClass, ExitReason,
    FileAccess, JobId, JobIdKind, JobNumber, JobState, UserId, codec,
};
use hansa_protocol::{
    Advert, AttemptStatus, DispatchMessage, FeedDelta, FeedItem, FeedMessage, FeedPosition,
    GossipMessage, GrantedJob, PeerMessage, SiteRecord,
};
use hansa_site::{JoiningMember, SiteEvent};

use crate::grid::{TestGrid, compute_signature, create_job_spec, create_payload, create_site_name};

const SECOND: DurationMs = DurationMs::from_secs(1);

fn create_class_owned_at(site: usize) -> Arc<EquivalenceClass> {
    let mut request = create_job_spec(1).request;
    (request.walltime, request.chunks[0].mem.0) = (DurationMs::from_secs(60), 1 << 30);
    Arc::new(EquivalenceClass {
        owner: UserId { name: "ann".parse().unwrap(), site: create_site_name(site) },
        group: None,
        project: None,
        queue: "grid".parse().unwrap(),
        priority: 0,
        request,
        file_access: FileAccess::Any,
        has_stage_in: false,
        version: hansa_model::Version::FIRST,
    })
}

/// Advertises one job of `class` from site 1 to site 0. Returns site 0's claim, if any.
fn advertise_job(grid: &mut TestGrid, class: &Arc<EquivalenceClass>) -> Option<ClaimId> {
    advertise_jobs(grid, class, 1).pop()
}

/// Advertises `count` jobs of `class` that have been pending for days. Returns site 0's claims.
fn advertise_jobs(grid: &mut TestGrid, class: &Arc<EquivalenceClass>, count: u64) -> Vec<ClaimId> {
    let (age, reserving_sites) = (DurationMs::from_secs(1 << 20), Vec::new());
    let advert =
        Advert { class: class.clone(), count, oldest_age: age, newest_age: age, reserving_sites };
    let position = FeedPosition { series: 0, version: 1 };
    grid.sent.clear();
    grid.inject_peer_message(
        1,
        0,
        FeedMessage::Delta(FeedDelta {
            position,
            is_reset: true,
            items: vec![FeedItem::Advert(advert)],
        }),
    );
    take_claims(grid)
}

/// Returns the claims sent since the last call, and drops all in-flight messages.
fn take_claims(grid: &mut TestGrid) -> Vec<ClaimId> {
    grid.in_flight.clear();
    let claims = grid.sent.drain(..).filter_map(|(_, _, message)| match message {
        PeerMessage::Dispatch(DispatchMessage::Claim { claim, .. }) => Some(claim),
        _ => None,
    });
    claims.collect()
}

/// Makes site 1 fill a claim on `class` with a job of `origin` that requests `ncpus`.
fn grant_job(grid: &mut TestGrid, class: &Arc<EquivalenceClass>, origin: usize, ncpus: u32) {
    let claim = advertise_job(grid, class).unwrap();
    let mut spec = create_job_spec(1);
    spec.request = class.request.clone();
    spec.request.chunks[0].ncpus = ncpus;
    let job = JobId { site: create_site_name(origin), number: JobNumber(7), kind: JobIdKind::Job };
    let attempt = AttemptId { job, epoch: Epoch(1), serial: 1 };
    let job = GrantedJob {
        class_id: class.compute_id(),
        spec: Arc::new(spec),
        payload: create_payload(),
    };
    grid.inject_peer_message(
        1,
        0,
        DispatchMessage::Grant { claim, attempt, control: AttemptControl::default(), job },
    );
}

#[test]
fn advert_for_user_of_another_site_is_ignored() {
    for owner in 0..3 {
        let claim =
            advertise_job(&mut TestGrid::create_mesh(&[4, 0, 0]), &create_class_owned_at(owner));
        assert_eq!(claim.is_some(), owner == 1, "a user of site {owner}");
    }
}

#[test]
fn grant_requires_peers_own_job_and_claimed_request() {
    for (origin, ncpus, is_launched) in [(2, 1, false), (0, 1, false), (1, 4, false), (1, 1, true)]
    {
        let mut grid = TestGrid::create_mesh(&[4, 0, 0]);
        grant_job(&mut grid, &create_class_owned_at(1), origin, ncpus);
        assert_eq!(!grid.launched.is_empty(), is_launched, "a job of site {origin}, {ncpus} CPUs");
    }
}

#[test]
fn unfilled_claims_do_not_starve_wide_job() {
    for is_rejecting in [true, false] {
        let mut grid = TestGrid::create_mesh(&[4, 0]);
        let mut open_claims =
            VecDeque::from(advertise_jobs(&mut grid, &create_class_owned_at(1), 1000));
        assert_eq!(open_claims.len(), 4);
        let wide = grid.submit_job(0, create_job_spec(4));
        for _ in 0..if is_rejecting { 20 } else { 2000 } {
            if is_rejecting && let Some(claim) = open_claims.pop_front() {
                grid.inject_peer_message(1, 0, DispatchMessage::RejectClaim(claim));
            }
            grid.advance_time(DurationMs(10));
            open_claims.extend(take_claims(&mut grid));
        }
        assert_eq!(grid.launched, [(0, wide)], "is_rejecting: {is_rejecting}");
    }
}

#[test]
fn claims_resume_after_backoff_for_unfilled_claims() {
    let mut grid = TestGrid::create_mesh(&[4, 0]);
    for claim in advertise_jobs(&mut grid, &create_class_owned_at(1), 1000) {
        grid.inject_peer_message(1, 0, DispatchMessage::RejectClaim(claim));
    }
    for claim in take_claims(&mut grid) {
        grid.inject_peer_message(1, 0, DispatchMessage::RejectClaim(claim));
    }
    assert_eq!(take_claims(&mut grid), []);
    grid.advance_time(DurationMs(100));
    assert_eq!(take_claims(&mut grid).len(), 4);
}

#[test]
fn third_site_cannot_finish_or_stop_attempt() {
    let mut grid = TestGrid::create_mesh(&[0, 4, 0]);
    let id = grid.submit_job(0, create_job_spec(1));
    grid.advance_time(SECOND);
    let attempt = grid.get_status(0, &id).execution.unwrap().attempt;
    let build_ended_status = || {
        DispatchMessage::from(AttemptStatus::from_unknown_attempt(
            attempt.clone(),
            ExitReason::Exited(0),
        ))
    };
    let stop = AttemptControl { stop: true, ..AttemptControl::default() };

    grid.sent.clear();
    grid.inject_peer_message(
        2,
        1,
        DispatchMessage::UpdateControl { attempt: attempt.clone(), control: stop },
    );
    assert!(grid.sent.is_empty());
    grid.inject_peer_message(2, 0, build_ended_status());
    assert_eq!(grid.get_status(0, &id).state, JobState::Running);

    grid.inject_peer_message(1, 0, build_ended_status());
    assert_eq!(grid.get_status(0, &id).state, JobState::Finished);
}

#[test]
fn untrusted_site_receives_no_advert_or_grant() {
    let mut grid = TestGrid::new(&[1, 0, 4]);
    grid.pair_sites(0, 1);
    grid.pair_sites(1, 2);
    grid.advance_time(SECOND);
    assert_eq!(grid.list_sites(0)[2].state, hansa_api::PeerState::Untrusted);
    let pending_job =
        [grid.submit_job(0, create_job_spec(1)), grid.submit_job(0, create_job_spec(1))][1].clone();
    grid.advance_time(SECOND);
    let advertised = grid.sent.iter().rev().find_map(|(_, _, message)| match message {
        PeerMessage::Feed(FeedMessage::Delta(FeedDelta { items, .. })) => match items.first()? {
            FeedItem::Advert(advert) => Some(advert.class.compute_id()),
            _ => None,
        },
        _ => None,
    });
    let claim = ClaimId { epoch: Epoch(1), serial: 1 };
    grid.inject_peer_message(
        2,
        0,
        DispatchMessage::Claim { claim, classes: vec![advertised.unwrap()] },
    );
    assert_eq!(grid.get_status(0, &pending_job).state, JobState::Queued);
    assert!(!grid.sent.iter().any(|&(from, to, _)| (from, to) == (0, 2)));
}

#[test]
fn site_record_signed_with_other_key_is_rejected() {
    let mut grid = TestGrid::create_mesh(&[1, 1, 1]);
    let genuine = grid.sent.iter().rev().find_map(|(from, _, message)| match message {
        PeerMessage::Gossip(GossipMessage::Record(signed)) => {
            codec::decode::<SiteRecord>(&signed.bytes)
                .ok()
                .filter(|record| *from == 2 && record.name == create_site_name(2))
        }
        _ => None,
    });
    let mut record = genuine.unwrap();
    (record.version.sequence, record.load.ncpus) = (u64::MAX, 99);
    let (genuine_certificate, forged_certificate) =
        (record.ca_certificate.clone(), Digest::from_value("another key").0.to_vec());
    for (certificate, signer, ncpus) in [
        (&genuine_certificate, &forged_certificate, 1),
        (&forged_certificate, &forged_certificate, 1),
        (&genuine_certificate, &genuine_certificate, 99),
    ] {
        record.ca_certificate = certificate.clone();
        grid.inject_peer_message(
            1,
            0,
            GossipMessage::Record(
                record.to_signed_record(|bytes| compute_signature(signer, bytes)),
            ),
        );
        assert_eq!(grid.list_sites(0)[2].ncpus, ncpus);
    }
}

#[test]
fn replica_token_admits_one_replica_and_its_retries() {
    let mut grid = TestGrid::new(&[1]);
    let (secret_digest, valid_for) = (Digest::from_value("replica"), DurationMs::from_secs(3600));
    grid.send_operator_request(
        0,
        OperatorRequest::AddJoinToken { role: JoinRole::Replica, secret_digest, valid_for },
    )
    .unwrap();
    let admitted = ["first", "first", "second"].map(|replica_secret| {
        let member = JoiningMember::Replica { receipt: Digest::from_value(replica_secret) };
        grid.send_request(0, |request_id| SiteEvent::RedeemToken {
            request_id,
            secret: secret_digest,
            member,
            remote_address: None,
        })
        .is_ok()
    });
    assert_eq!(admitted, [true, true, false]);
}
