//! Tests of lending limits, extension limits and group limits across leader changes and versions.

use hansa_api::{Response, RpcResult, Submission, UserRequest};
use hansa_model::{Caller, DurationMs, JobId, JobSpec, Version};
use hansa_site::SiteEvent;

use crate::grid::{TestGrid, create_caller, create_job_spec, create_payload, create_site_name};

const ORIGIN: usize = 0;
const LENDER: usize = 1;
const HOUR: DurationMs = DurationMs::from_secs(3600);

fn apply_policy(grid: &mut TestGrid, site_index: usize, additions: &str) -> RpcResult {
    let result = grid.apply_policy_additions(site_index, additions);
    grid.advance_time(DurationMs::from_secs(1));
    result
}

fn connect_sites(grid: &mut TestGrid, version: Version) {
    grid.send_event(ORIGIN, SiteEvent::PeerUp(create_site_name(LENDER), version));
    grid.send_event(LENDER, SiteEvent::PeerUp(create_site_name(ORIGIN), version));
    grid.advance_time(DurationMs::from_secs(1));
}

/// Creates an origin of `origin_version` with 1 CPU, and a lender with two nodes of 4 CPUs.
fn create_grid(origin_version: Version, lender_policy: &str) -> TestGrid {
    let mut grid = TestGrid::create_mesh(&[1, 4]);
    grid.join_node(LENDER, "n2".parse().unwrap(), 4);
    grid.send_event(ORIGIN, SiteEvent::ReplicaVersion(origin_version));
    grid.send_event(LENDER, SiteEvent::ReplicaVersion(Version::CURRENT));
    connect_sites(&mut grid, origin_version);
    apply_policy(&mut grid, LENDER, lender_policy).unwrap();
    grid
}

/// Creates a job of 2 CPUs and one hour that fits only the lender's nodes.
fn create_exclusive_job() -> JobSpec {
    let mut spec = create_job_spec(2);
    (spec.request.place.exclusive, spec.request.walltime) = (true, HOUR);
    spec
}

fn submit_job_as(grid: &mut TestGrid, caller: Caller, spec: JobSpec, key: u128) -> RpcResult {
    let submission =
        Submission { idempotency_key: key << 64, spec, payload: create_payload(), is_held: false };
    let user_request = UserRequest::Submit(Box::new(submission));
    grid.send_request(ORIGIN, |request_id| SiteEvent::User { request_id, caller, user_request })
}

fn start_exclusive_job(grid: &mut TestGrid) -> JobId {
    let id = grid.submit_job(ORIGIN, create_exclusive_job());
    grid.advance_time(DurationMs::from_secs(1));
    id
}

fn extend_job(grid: &mut TestGrid, caller: &str, id: &JobId, hours: u64) -> Result<(), String> {
    let request =
        UserRequest::Extend { job: id.clone().into(), extension: HOUR.saturating_mul(hours) };
    grid.send_user_request(ORIGIN, caller, request).map(drop).map_err(|error| error.to_string())
}

#[test]
fn new_leader_counts_running_jobs_toward_the_limit() {
    let mut grid = create_grid(Version::CURRENT, "peers.s0.lend.ncpus = 7");
    let first_job = start_exclusive_job(&mut grid);
    grid.load_snapshot(LENDER, &grid.take_snapshot(LENDER), None);
    grid.join_node(LENDER, "n3".parse().unwrap(), 4);
    connect_sites(&mut grid, Version::CURRENT);
    let second_job = start_exclusive_job(&mut grid);
    assert_eq!(grid.launched, [(LENDER, first_job)]);
    let request = UserRequest::ExplainPending(second_job.into());
    let Ok(Response::Explanation(explanation)) = grid.send_user_request(ORIGIN, "ann", request)
    else {
        panic!("expected an explanation")
    };
    assert_eq!(explanation.sites[1].reason, "the limit for site s0 is 7 ncpus at a time");
}

#[test]
fn origin_rejects_job_that_exceeds_the_limit_until_the_lender_grows() {
    let mut grid = create_grid(Version::CURRENT, "scheduling.guests.lend_percent = 25");
    let error =
        submit_job_as(&mut grid, create_caller("ann"), create_exclusive_job(), 1).unwrap_err();
    let expected = "s1: with exclusive placement the job blocks 4 ncpus, and the limit for all remote jobs is 2 ncpus";
    assert!(error.to_string().contains(expected), "{error}");
    for node in ["n3", "n4"] {
        grid.join_node(LENDER, node.parse().unwrap(), 4);
    }
    grid.advance_time(DurationMs::from_secs(1));
    let id = start_exclusive_job(&mut grid);
    assert_eq!(grid.launched, [(LENDER, id)]);
}

#[test]
fn version_1_origin_flags_job_that_exceeds_the_limit_until_a_node_fits() {
    let mut grid = create_grid(Version::FIRST, "peers.s0.lend.ncpus = 3");
    let id = start_exclusive_job(&mut grid);
    let comment = grid.get_status(ORIGIN, &id).comment.unwrap();
    assert!(comment.contains("Can Never Run") && comment.contains("blocks 4 ncpus"), "{comment}");
    grid.join_node(LENDER, "n3".parse().unwrap(), 3);
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launched, [(LENDER, id)]);
}

#[test]
fn lending_terms_and_weights_are_refused_while_site_has_version_1() {
    let mut grid = TestGrid::new(&[1]);
    for additions in ["peers.s1.lend.ncpus = 1", "fairshare.weights.ngpus = 1"] {
        let error = apply_policy(&mut grid, ORIGIN, additions).unwrap_err().to_string();
        assert!(error.contains("version"), "{error}");
    }
}

#[test]
fn executor_policy_binds_extensions_of_operator_across_leader_change() {
    let policy = "jobs.max.walltime = '10h'\nextensions = { uses = 2, cpu_hours = 12 }";
    let mut grid = create_grid(Version::CURRENT, policy);
    let id = start_exclusive_job(&mut grid);
    let error = extend_job(&mut grid, "root", &id, 10).unwrap_err();
    assert!(error.contains("s1 cannot extend") && error.contains("at most 10:00:00"), "{error}");
    // The quota is charged for the 4 blocked CPUs.
    assert_eq!(extend_job(&mut grid, "root", &id, 2), Ok(()));
    let error = extend_job(&mut grid, "ann", &id, 2).unwrap_err();
    assert!(error.contains("needs 08:00:00 of CPU time, and you have 04:00:00"), "{error}");
    assert_eq!(extend_job(&mut grid, "ann", &id, 1), Ok(()));

    grid.load_snapshot(LENDER, &grid.take_snapshot(LENDER), None);
    connect_sites(&mut grid, Version::CURRENT);
    let error = extend_job(&mut grid, "root", &id, 1).unwrap_err();
    assert!(error.contains("s1 cannot extend") && error.contains("quota"), "{error}");
    assert_eq!(grid.get_status(ORIGIN, &id).execution.unwrap().extension, HOUR.saturating_mul(3));
}

#[test]
fn version_1_executor_refuses_extension_that_it_cannot_charge() {
    let mut grid = TestGrid::create_mesh(&[1, 4]);
    let id = start_exclusive_job(&mut grid);
    let error = extend_job(&mut grid, "ann", &id, 1).unwrap_err();
    assert!(error.contains("until all of its replicas are upgraded"), "{error}");
}

#[test]
fn new_leader_applies_group_limit_to_supplementary_members() {
    let mut grid = TestGrid::new(&[1]);
    grid.send_event(ORIGIN, SiteEvent::ReplicaVersion(Version::CURRENT));
    apply_policy(&mut grid, ORIGIN, "limits = [{ group = 'lab', max.ncpus = 2 }]").unwrap();
    for (key, name) in (1..).zip(["ann", "bob", "cid", "dan"]) {
        let groups = vec![name.parse().unwrap(), "lab".parse().unwrap()];
        let caller = Caller { groups, ..create_caller(name) };
        submit_job_as(&mut grid, caller, create_job_spec(1), key).unwrap();
    }
    grid.load_snapshot(ORIGIN, &grid.take_snapshot(ORIGIN), None);
    grid.join_node(ORIGIN, "n2".parse().unwrap(), 8);
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launched.len(), 2);
}
