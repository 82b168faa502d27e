//! Tests of job listings, job counts, tokens and dependencies.

use hansa_api::{JobAction, JobFilter, JobQuery, Response, Submission, TokenRequest, UserRequest};
use hansa_model::{
    Dependency, DependencyKind, Digest, DurationMs, Holds, JobId, JobNumber, JobSpec, JobState,
    JobUpdate, RequestError,
};

use crate::grid::{TestGrid, create_job_spec, create_payload};

fn apply_job_action(grid: &mut TestGrid, id: &JobId, action: JobAction) {
    let response = grid.send_user_request(
        0,
        "ann",
        UserRequest::ControlJobs { jobs: vec![id.clone().into()], action },
    );
    assert!(matches!(response, Ok(Response::PerJobResults(results)) if results == [Ok(())]));
}

fn list_job_ids(grid: &mut TestGrid, filter: JobFilter) -> Vec<String> {
    let (mut query, mut ids) = (JobQuery { filter, ..JobQuery::default() }, Vec::new());
    loop {
        let Ok(Response::Page(page)) =
            grid.send_user_request(0, "ann", UserRequest::List(query.clone()))
        else {
            panic!()
        };
        ids.extend(page.rows.iter().map(|row| format!("{}{}", row.id.number, row.id.kind)));
        let Some(next) = page.next else { return ids };
        query.from = next;
    }
}

#[test]
fn pagination_covers_live_and_finished_jobs_in_both_orders() {
    let mut grid = TestGrid::new(&[1]);
    let ids: Vec<JobId> = (0..2500).map(|_| grid.submit_job(0, create_job_spec(1))).collect();
    for id in ids.iter().skip(1).step_by(3) {
        apply_job_action(&mut grid, id, JobAction::Delete);
    }
    let ascending: Vec<String> = (1..=2500).map(|number| number.to_string()).collect();
    let all = JobFilter { include_finished: true, ..JobFilter::default() };
    assert_eq!(list_job_ids(&mut grid, all.clone()), ascending);
    let mut descending =
        list_job_ids(&mut grid, JobFilter { newest_first: true, limit: Some(700), ..all });
    descending.reverse();
    assert_eq!(descending, ascending);
    assert_eq!(list_job_ids(&mut grid, JobFilter::default()).len(), 2500 - 833);
}

#[test]
fn small_pages_include_finished_jobs_interleaved_with_live_jobs() {
    let mut random = fastrand::Rng::with_seed(1);
    for deletion_ratio in [2, 5, 20] {
        let mut grid = TestGrid::new(&[1]);
        let ids: Vec<JobId> = (0..80).map(|_| grid.submit_job(0, create_job_spec(1))).collect();
        let deleted = ids.iter().filter(|_| random.u8(..deletion_ratio) == 0);
        for id in deleted {
            apply_job_action(&mut grid, id, JobAction::Delete);
        }
        for (limit, newest_first) in (1..8).flat_map(|limit| [(limit, false), (limit, true)]) {
            let filter = JobFilter {
                include_finished: true,
                newest_first,
                limit: Some(limit),
                ..JobFilter::default()
            };
            let mut listed = list_job_ids(&mut grid, filter);
            if newest_first {
                listed.reverse();
            }
            assert!(listed.into_iter().eq((1..=80).map(|number| number.to_string())), "{limit}");
        }
    }
}

#[test]
fn running_jobs_fit_one_page_regardless_of_pending_count() {
    let mut grid = TestGrid::new(&[2]);
    grid.submit_job(0, create_job_spec(1));
    grid.submit_job(0, JobSpec { array: Some("1-2".parse().unwrap()), ..create_job_spec(1) });
    for _ in 0..JobQuery::MAX_PAGE_SIZE {
        _ = grid.submit_job(0, create_job_spec(1));
    }
    let states = vec![JobState::Running, JobState::ArrayBegun];
    let filter = JobFilter {
        states,
        include_tasks: true,
        newest_first: true,
        include_finished: true,
        ..JobFilter::default()
    };
    let query = JobQuery { filter: filter.clone(), ..JobQuery::default() };
    let Ok(Response::Page(page)) = grid.send_user_request(0, "ann", UserRequest::List(query))
    else {
        panic!()
    };
    assert_eq!(page.next, None);
    assert_eq!(list_job_ids(&mut grid, filter), ["2[]", "2[1]", "1"]);
}

#[test]
fn name_filter_matches_substring_and_lists_array_tasks() {
    let mut grid = TestGrid::new(&[1]);
    grid.submit_job(0, create_job_spec(1));
    let array = Some("3-7:2".parse().unwrap());
    grid.submit_job(0, JobSpec { name: "Align-reads".into(), array, ..create_job_spec(1) });
    let filter = JobFilter {
        name: Some("ALIGN".into()),
        include_tasks: true,
        limit: Some(1),
        ..JobFilter::default()
    };
    assert_eq!(list_job_ids(&mut grid, filter), ["2[]", "2[3]", "2[5]", "2[7]"]);
}

#[test]
fn job_counts_and_change_log_reflect_hold_and_delete() {
    let mut grid = TestGrid::new(&[1]);
    let ids: Vec<JobId> = (0..4).map(|_| grid.submit_job(0, create_job_spec(1))).collect();
    let Ok(Response::Changes(before)) =
        grid.send_user_request(0, "ann", UserRequest::Changes { from: None })
    else {
        panic!()
    };
    apply_job_action(&mut grid, &ids[1], JobAction::Hold(Holds::USER));
    apply_job_action(&mut grid, &ids[2], JobAction::Delete);

    let Ok(Response::Server(server)) = grid.send_user_request(0, "ann", UserRequest::Server) else {
        panic!()
    };
    assert_eq!((server.jobs.running, server.jobs.held, server.jobs.queued), (1, 1, 1));
    let Ok(Response::Changes(changes)) =
        grid.send_user_request(0, "ann", UserRequest::Changes { from: Some(before.next) })
    else {
        panic!()
    };
    let states: Vec<_> =
        changes.jobs.iter().map(|row| (u64::from(row.id.number), row.state)).collect();
    assert_eq!(states, [(2, JobState::Held), (3, JobState::Finished)]);
}

#[test]
fn retried_submission_creates_one_job() {
    let mut grid = TestGrid::new(&[1]);
    for _ in 0..2 {
        let submission = Submission {
            idempotency_key: 77,
            spec: create_job_spec(1),
            payload: create_payload(),
            is_held: false,
        };
        let response = grid.send_user_request(0, "ann", UserRequest::Submit(Box::new(submission)));
        assert!(
            matches!(response, Ok(Response::Submitted { id, .. }) if id.number == JobNumber(1))
        );
    }
    assert_eq!(list_job_ids(&mut grid, JobFilter::default()), ["1"]);
}

#[test]
fn sign_in_token_is_exchanged_once_and_only_by_holder() {
    let mut grid = TestGrid::new(&[1]);
    let mut issue_token = |caller, secret: &str, replaces: Option<&str>| {
        let request = TokenRequest {
            secret_digest: Digest::from_value(secret),
            label: "browser".into(),
            valid_for: DurationMs::from_secs(60),
            is_one_time: replaces.is_none(),
            replaces: replaces.map(Digest::from_value),
        };
        grid.send_user_request(0, caller, UserRequest::IssueToken(request)).map(drop)
    };
    assert_eq!(issue_token("ann", "link", None), Ok(()));
    assert!(matches!(
        issue_token("bob", "stolen", Some("link")),
        Err(RequestError::Unauthorized(_))
    ));
    assert_eq!(issue_token("ann", "first", Some("link")), Ok(()));
    assert!(matches!(
        issue_token("ann", "second", Some("link")),
        Err(RequestError::Unauthorized(_))
    ));
}

fn create_dependency(kind: DependencyKind, target: &JobId) -> Dependency {
    Dependency::Job(kind, target.clone().into())
}

#[test]
fn altering_dependencies_keeps_those_added_by_other_jobs() {
    let mut grid = TestGrid::new(&[1]);
    let running = grid.submit_job(0, create_job_spec(1));
    let last =
        grid.submit_job(0, JobSpec { depend: vec![Dependency::On(1)], ..create_job_spec(1) });
    let first = grid.submit_job(
        0,
        JobSpec {
            depend: vec![create_dependency(DependencyKind::BeforeAny, &last)],
            ..create_job_spec(1)
        },
    );
    let before = grid.get_status(0, &last).spec;
    let mut new_spec = (*before).clone();
    new_spec.depend.push(create_dependency(DependencyKind::AfterOk, &running));
    let update = Box::new(JobUpdate { expected_digest: Digest::from_value(&before), new_spec });
    grid.send_user_request(0, "ann", UserRequest::Alter { job: last.clone().into(), update })
        .unwrap();
    let expected =
        format!("held by a dependency: it waits for {first} to end, {running} to succeed");
    assert_eq!(grid.get_status(0, &last).comment, Some(expected));
}

#[test]
fn deleting_job_deletes_transitive_dependents() {
    let mut grid = TestGrid::new(&[1]);
    grid.submit_job(0, create_job_spec(1));
    let root = grid.submit_job(0, create_job_spec(1));
    let mut chain_tail = root.clone();
    for _ in 0..500 {
        grid.submit_job(
            0,
            JobSpec {
                depend: vec![create_dependency(DependencyKind::AfterOk, &root)],
                ..create_job_spec(1)
            },
        );
        chain_tail = grid.submit_job(
            0,
            JobSpec {
                depend: vec![create_dependency(DependencyKind::After, &chain_tail)],
                ..create_job_spec(1)
            },
        );
    }
    apply_job_action(&mut grid, &root, JobAction::Delete);
    assert_eq!(list_job_ids(&mut grid, JobFilter::default()), ["1"]);
    assert!(grid.get_status(0, &chain_tail).comment.unwrap().contains("did not start"));
}
