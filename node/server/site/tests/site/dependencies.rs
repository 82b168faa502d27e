//! Tests of dependencies on another site's jobs. Site 0 has the dependent jobs, and site 1 has
//! their targets.

use hansa_api::{JobAction, OperatorRequest, UserRequest};
use hansa_model::DependencyKind::{self, After, AfterAny, AfterNotOk, AfterOk, BeforeOk, RunOne};
use hansa_model::{
    Dependency, Digest, Holds, JobId, JobIdKind, JobSpec, JobState, JobUpdate, Version,
};
use hansa_protocol::{DependencyCondition, DependencyMessage, DependencyState, RemoteDependency};

use crate::grid::{TestGrid, create_job_spec, create_site_name};

const NODE_CPUS: u32 = 8;

fn create_pair() -> TestGrid {
    TestGrid::create_upgraded_pair([NODE_CPUS; 2])
}

fn create_dependent_spec(kind: DependencyKind, target: &JobId) -> JobSpec {
    JobSpec { depend: vec![Dependency::Job(kind, target.clone().into())], ..create_job_spec(1) }
}

fn submit_dependent(grid: &mut TestGrid, kind: DependencyKind, target: &JobId) -> JobId {
    let id = grid.submit_job(0, create_dependent_spec(kind, target));
    grid.advance_seconds(1);
    id
}

fn replace_dependencies(grid: &mut TestGrid, id: &JobId, depend: Vec<Dependency>) {
    let spec = grid.get_status(0, id).spec;
    let update = JobUpdate {
        expected_digest: Digest::from_value(&spec),
        new_spec: JobSpec { depend, ..(*spec).clone() },
    };
    let request = UserRequest::Alter { job: id.clone().into(), update: Box::new(update) };
    grid.send_user_request(0, "ann", request).unwrap();
}

fn release_system_hold(grid: &mut TestGrid, id: &JobId) {
    let action = JobAction::Release(Holds { system: true, ..Holds::default() });
    let request = UserRequest::ControlJobs { jobs: vec![id.clone().into()], action };
    grid.send_user_request(0, "root", request).unwrap();
}

#[track_caller]
fn assert_state(grid: &mut TestGrid, id: &JobId, expected_state: JobState, expected_text: &str) {
    let status = grid.get_status(0, id);
    let comment = status.comment.unwrap_or_default();
    assert!(status.state == expected_state, "{id} is {:?}: {comment}", status.state);
    assert!(comment.contains(expected_text), "{comment}");
}

#[test]
fn each_condition_resolves_with_exit_status_of_target() {
    for exit_code in [0, 1] {
        let mut grid = create_pair();
        let target = grid.submit_job(1, create_job_spec(1));
        let [after, ok, not_ok, any] = [After, AfterOk, AfterNotOk, AfterAny]
            .map(|kind| submit_dependent(&mut grid, kind, &target));
        assert!(grid.is_launched(&after));
        assert_state(&mut grid, &any, JobState::Held, &format!("it waits for {target} to end"));

        grid.exit_job(&target, exit_code);
        let (satisfied, deleted) = if exit_code == 0 { (ok, not_ok) } else { (not_ok, ok) };
        assert!(grid.is_launched(&satisfied) && grid.is_launched(&any));
        assert_state(&mut grid, &deleted, JobState::Finished, &format!("{target} did not"));

        let late = submit_dependent(&mut grid, AfterAny, &target);
        assert!(grid.is_launched(&late), "the target is in the other site's history");
    }
}

#[test]
fn dependency_on_task_or_array_resolves_when_that_ends() {
    let mut grid = create_pair();
    let spec = JobSpec { array: Some("1-2".parse().unwrap()), ..create_job_spec(1) };
    let array = grid.submit_job(1, spec);
    let [first, second] =
        [1, 2].map(|index| JobId { kind: JobIdKind::Task(index), ..array.clone() });
    let [after_first, after_array] =
        [&first, &array].map(|target| submit_dependent(&mut grid, AfterOk, target));
    grid.exit_job(&first, 0);
    assert!(grid.is_launched(&after_first) && !grid.is_launched(&after_array));
    grid.exit_job(&second, 0);
    assert!(grid.is_launched(&after_array));
}

#[test]
fn dependency_survives_partition_and_restarts_of_both_sites() {
    let mut grid = create_pair();
    let [early, late] = [(); 2].map(|()| grid.submit_job(1, create_job_spec(1)));
    let after_early = submit_dependent(&mut grid, AfterOk, &early);
    grid.disconnect_pair();
    let after_late = submit_dependent(&mut grid, AfterOk, &late);
    grid.exit_job(&early, 0);
    grid.restart_site(0, NODE_CPUS);
    grid.restart_site(1, NODE_CPUS);
    grid.advance_seconds(600);
    assert_state(&mut grid, &after_early, JobState::Held, "(s1 is unreachable)");

    grid.connect_pair(Version::CURRENT);
    assert!(grid.is_launched(&after_early) && !grid.is_launched(&after_late));
    grid.exit_job(&late, 0);
    assert!(grid.is_launched(&after_late));
}

#[test]
fn lost_watch_request_is_repeated() {
    let mut grid = create_pair();
    let target = grid.submit_job(1, create_job_spec(1));
    grid.exit_job(&target, 0);
    let dependent = grid.submit_job(0, create_dependent_spec(AfterOk, &target));
    grid.in_flight.clear();
    grid.advance_seconds(11);
    assert!(grid.is_launched(&dependent));
}

#[test]
fn more_dependencies_than_one_message_holds_resolve_after_reconnection() {
    let mut grid = TestGrid::create_upgraded_pair([1, 0]);
    let spec = JobSpec { array: Some("1-2500".parse().unwrap()), ..create_job_spec(1) };
    grid.disconnect_pair();
    let array = grid.submit_job(1, spec);
    let after_task = |index| {
        Dependency::Job(AfterAny, JobId { kind: JobIdKind::Task(index), ..array.clone() }.into())
    };
    let depend = (1..=2500).map(after_task).collect();
    let dependent = grid.submit_job(0, JobSpec { depend, ..create_job_spec(1) });
    let request = UserRequest::ControlJobs { jobs: vec![array.into()], action: JobAction::Delete };
    grid.send_user_request(1, "ann", request).unwrap();
    grid.connect_pair(Version::CURRENT);
    assert!(grid.is_launched(&dependent));
}

#[test]
fn unknown_site_older_peer_and_other_kinds_are_rejected() {
    let mut grid = create_pair();
    let target = grid.submit_job(1, create_job_spec(1));
    let assert_rejected = |grid: &mut TestGrid, kind, target: &JobId, expected_text: &str| {
        let error = grid.submit_job_as(0, "ann", create_dependent_spec(kind, target)).unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
    };
    assert_rejected(
        &mut grid,
        AfterOk,
        &JobId { site: create_site_name(7), ..target.clone() },
        "s7",
    );
    for kind in [BeforeOk, RunOne] {
        assert_rejected(&mut grid, kind, &target, "can be the target only of after");
    }

    let accepted = submit_dependent(&mut grid, AfterOk, &target);
    grid.disconnect_pair();
    grid.connect_pair(Version::FIRST);
    assert_rejected(&mut grid, AfterOk, &target, "until it is upgraded");
    assert_state(&mut grid, &accepted, JobState::Held, "(s1 has yet to be upgraded)");

    let mut older_grid = TestGrid::create_mesh(&[1, 1]);
    assert_rejected(&mut older_grid, AfterOk, &target, "until all of its replicas are upgraded");
}

#[test]
fn unknown_target_holds_dependent_job_until_it_is_altered() {
    let mut grid = create_pair();
    let target = grid.submit_job(1, create_job_spec(1));
    let unknown = JobId { number: target.number.next(), ..target.clone() };
    let [altered, released] = [(); 2].map(|()| submit_dependent(&mut grid, AfterAny, &unknown));
    let expected_text = format!("invalid dependency: {unknown} is not known");
    assert_state(&mut grid, &altered, JobState::Held, &expected_text);

    // Another job gets the id, and only a new dependency refers to it.
    assert_eq!(grid.submit_job(1, create_job_spec(1)), unknown);
    grid.disconnect_pair();
    grid.restart_site(0, NODE_CPUS);
    grid.connect_pair(Version::CURRENT);
    let later = submit_dependent(&mut grid, AfterAny, &unknown);
    grid.exit_job(&unknown, 0);
    grid.advance_seconds(30);
    assert!(grid.is_launched(&later));
    assert_state(&mut grid, &altered, JobState::Held, &expected_text);

    replace_dependencies(&mut grid, &altered, create_dependent_spec(AfterOk, &target).depend);
    assert_state(&mut grid, &altered, JobState::Held, &format!("{target} to succeed"));
    grid.exit_job(&target, 0);
    assert!(grid.is_launched(&altered) && !grid.is_launched(&released));
    release_system_hold(&mut grid, &released);
    assert!(grid.is_launched(&released));
}

#[test]
fn removed_peer_holds_dependent_job_until_it_is_altered() {
    let mut grid = create_pair();
    let target = grid.submit_job(1, create_job_spec(1));
    let dependent = submit_dependent(&mut grid, AfterAny, &target);
    let request = OperatorRequest::RemovePeer { site: create_site_name(1), force: false };
    grid.send_operator_request(0, request).unwrap();
    assert_state(&mut grid, &dependent, JobState::Held, "is no longer a peer");

    grid.pair_sites(0, 1);
    grid.connect_pair(Version::CURRENT);
    grid.exit_job(&target, 0);
    grid.advance_seconds(30);
    assert_state(&mut grid, &dependent, JobState::Held, "is no longer a peer");
    replace_dependencies(&mut grid, &dependent, Vec::new());
    assert!(grid.is_launched(&dependent));
}

#[test]
fn job_in_unshared_queue_reveals_nothing_and_keeps_dependent_job_held() {
    let mut grid = create_pair();
    grid.apply_policy_additions(1, "queues.local.kind = 'local'").unwrap();
    let target =
        grid.submit_job(1, JobSpec { queue: Some("local".parse().unwrap()), ..create_job_spec(1) });
    let dependent = submit_dependent(&mut grid, AfterOk, &target);
    grid.exit_job(&target, 0);
    grid.advance_seconds(30);
    assert_state(&mut grid, &dependent, JobState::Held, "in a queue that s1 does not share");

    release_system_hold(&mut grid, &dependent);
    assert!(grid.is_launched(&dependent));
}

#[test]
fn alteration_replaces_remote_dependency() {
    let mut grid = create_pair();
    let [old_target, new_target] = [(); 2].map(|()| grid.submit_job(1, create_job_spec(1)));
    let dependent = submit_dependent(&mut grid, AfterOk, &old_target);
    replace_dependencies(&mut grid, &dependent, create_dependent_spec(AfterOk, &new_target).depend);
    grid.exit_job(&old_target, 1);
    assert_state(&mut grid, &dependent, JobState::Held, &format!("{new_target} to succeed"));
    grid.exit_job(&new_target, 0);
    assert!(grid.is_launched(&dependent));
}

#[test]
fn only_origin_of_target_resolves_dependency() {
    let mut grid = TestGrid::create_mesh(&[1, 1, 1]);
    grid.send_event(0, hansa_site::SiteEvent::ReplicaVersion(Version::CURRENT));
    let target = grid.submit_job(1, create_job_spec(1));
    grid.disconnect_pair();
    let dependent = submit_dependent(&mut grid, AfterOk, &target);
    let dependency = RemoteDependency { target, condition: DependencyCondition::Succeeded };
    let report = DependencyMessage::Report(vec![(dependency, DependencyState::Satisfied)]);
    grid.inject_peer_message(2, 0, report.clone());
    assert!(!grid.is_launched(&dependent));
    grid.inject_peer_message(1, 0, report);
    assert!(grid.is_launched(&dependent));
}
