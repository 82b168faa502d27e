//! Tests of what a node or a peer may do with claims that a well-behaved one would not make.

use hansa_api::{JobAction, Response, RpcResult, StagingDirection, Submission, UserRequest};
use hansa_model::{
    AttemptId, Caller, CallerProcess, DurationMs, Intermediary, JobId, NodeRole, RequestError,
    Version,
};
use hansa_site::{RouteRequest, SiteEvent};

use crate::grid::{TestGrid, create_caller, create_job_spec, create_payload, create_site_name};

fn create_relayed_caller(name: &str, intermediary: Intermediary) -> Caller {
    let mut caller = create_caller(name);
    caller.source.intermediary = Some(intermediary);
    caller
}

fn create_node_caller(name: &str, node: &str) -> Caller {
    create_relayed_caller(name, Intermediary::Node(node.parse().unwrap()))
}

fn send_as(grid: &mut TestGrid, caller: &Caller, user_request: UserRequest) -> RpcResult {
    let caller = caller.clone();
    grid.send_request(0, |request_id| SiteEvent::User { request_id, caller, user_request })
}

fn submit_as(grid: &mut TestGrid, caller: &Caller, key: u128) -> Result<JobId, RequestError> {
    let (spec, payload) = (create_job_spec(1), create_payload());
    let submission = Submission { idempotency_key: key, spec, payload, is_held: false };
    let response = send_as(grid, caller, UserRequest::Submit(Box::new(submission)))?;
    let Response::Submitted { id, .. } = response else { panic!("unexpected {response:?}") };
    grid.advance_time(DurationMs::from_secs(1));
    Ok(id)
}

fn create_upgraded_site() -> TestGrid {
    let mut grid = TestGrid::new(&[1]);
    grid.send_event(0, SiteEvent::ReplicaVersion(Version::CURRENT));
    grid
}

fn get_attempt(grid: &mut TestGrid, id: &JobId) -> AttemptId {
    grid.get_status(0, id).execution.unwrap().attempt
}

#[test]
fn compute_node_speaks_only_for_accounts_whose_jobs_it_runs() {
    let mut grid = create_upgraded_site();
    let id = grid.submit_job(0, create_job_spec(1));
    grid.advance_time(DurationMs::from_secs(1));
    grid.join_node(0, "n2".parse().unwrap(), 1);
    for (name, node) in [("ann", "n2"), ("bob", "n1"), ("root", "n1")] {
        let mut caller = create_node_caller(name, node);
        caller.source.process = CallerProcess::InJob(Some(id.clone().into()));
        assert!(submit_as(&mut grid, &caller, 100).is_err(), "{name} on {node}");
        assert!(send_as(&mut grid, &caller, UserRequest::Payload(id.clone().into())).is_err());
        let statuses = send_as(&mut grid, &caller, UserRequest::Status(vec![id.clone().into()]));
        let Ok(Response::Statuses(statuses)) = statuses else { panic!("{statuses:?}") };
        assert!(statuses[0].as_ref().unwrap().payload.is_none());
    }
    submit_as(&mut grid, &create_node_caller("ann", "n1"), 100).unwrap();
}

#[test]
fn job_of_root_gives_its_node_no_further_job_of_root() {
    let mut grid = create_upgraded_site();
    let id = submit_as(&mut grid, &create_caller("root"), 100).unwrap();
    let caller = create_node_caller("root", "n1");
    let error = submit_as(&mut grid, &caller, 101).unwrap_err();
    assert!(error.to_string().contains("may change only itself"), "{error}");
    send_as(&mut grid, &caller, UserRequest::Payload(id.into())).unwrap();
}

#[test]
fn node_cannot_stage_files_of_another_nodes_job() {
    let mut grid = TestGrid::new(&[1]);
    let id = grid.submit_job(0, create_job_spec(1));
    grid.advance_time(DurationMs::from_secs(1));
    grid.join_node(0, "n2".parse().unwrap(), 1);
    let attempt = get_attempt(&mut grid, &id);
    let mut route_from = |node: &str| {
        let (node, direction) = (node.parse().unwrap(), StagingDirection::StageIn);
        grid.resolve_route(0, RouteRequest::Agent { node, attempt: attempt.clone(), direction })
    };
    assert!(route_from("n1").is_ok());
    assert!(matches!(route_from("n2"), Err(RequestError::Unauthorized(_))));
}

#[test]
fn peer_relays_commands_only_for_attempts_that_it_runs() {
    let mut grid = TestGrid::create_mesh(&[1, 2, 1]);
    let id = grid.submit_job(0, create_job_spec(2));
    grid.advance_time(DurationMs::from_secs(1));
    let attempt = get_attempt(&mut grid, &id);
    let create_peer_caller = |site_index| {
        let (site, attempt) = (create_site_name(site_index), attempt.clone());
        create_relayed_caller("ann", Intermediary::Executor { site, attempt })
    };
    let delete =
        || UserRequest::ControlJobs { jobs: vec![id.clone().into()], action: JobAction::Delete };
    assert!(send_as(&mut grid, &create_peer_caller(2), delete()).is_err());
    assert!(submit_as(&mut grid, &create_peer_caller(1), 100).is_err());
    send_as(&mut grid, &create_peer_caller(1), delete()).unwrap();
}

#[test]
fn upgrade_makes_submit_hosts_login_hosts_and_later_reports_change_no_role() {
    let mut grid = TestGrid::new(&[1]);
    grid.join_node(0, "n2".parse().unwrap(), 0);
    grid.send_event(0, SiteEvent::ReplicaVersion(Version::CURRENT));
    grid.connect_agent(0, 0, Version::CURRENT);
    let Ok(Response::Nodes(nodes)) = grid.send_user_request(0, "ann", UserRequest::Nodes) else {
        panic!("no node list")
    };
    let roles: Vec<_> = nodes.iter().map(|node| (node.ncpus, node.scope.role)).collect();
    assert_eq!(roles, [(0, NodeRole::Compute), (0, NodeRole::Login)]);
}
