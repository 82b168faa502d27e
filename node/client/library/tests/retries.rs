//! Tests the client's retry behaviour against a mock server with scripted responses.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread::{self, JoinHandle};

use hansa_api::{
    JobAction, JobQuery, Request, Response, RpcResult, UNDECODABLE_REQUEST, UserRequest,
};
use hansa_client::{Client, ClientError};
use hansa_model::frame::{self, HANDSHAKE_HEADER};
use hansa_model::{JobRef, JobSpec, Payload, Program, RequestError};

/// Responds to each request with the next of `responses`, where `None` closes the connection.
/// Returns the requests received.
fn start_mock_server(socket: &Path, responses: Vec<Option<RpcResult>>) -> JoinHandle<Vec<Request>> {
    let listener = UnixListener::bind(socket).expect("the mock server binds its socket");
    thread::spawn(move || {
        let (mut requests, mut responses) = (Vec::new(), responses.into_iter());
        while responses.len() > 0 {
            let (mut stream, _) = listener.accept().expect("a client connects");
            stream
                .write_all(&HANDSHAKE_HEADER)
                .and_then(|()| stream.read_exact(&mut [0; 6]))
                .expect("the handshake headers are exchanged");
            while let Ok(request) = frame::read_frame(&mut stream) {
                requests.push(request);
                let Some(response) = responses.next().flatten() else { break };
                let mut bytes = Vec::new();
                frame::append_frame(&response, &mut bytes).expect("the response is encoded");
                stream.write_all(&bytes).expect("the response is sent");
            }
        }
        requests
    })
}

#[test]
fn submit_reuses_idempotency_key_across_failover() {
    let directory = tempfile::tempdir().unwrap();
    let sockets = ["absent", "dying", "follower"].map(|name| directory.path().join(name));
    let id = "7".parse::<JobRef>().unwrap().to_job_id(&"brno".parse().unwrap());
    let accepted = Ok(Response::Submitted { id: id.clone(), notes: Vec::new() });
    let failing_server = start_mock_server(&sockets[1], vec![None]);
    let follower =
        start_mock_server(&sockets[2], vec![Some(Err(RequestError::NoLeader)), Some(accepted)]);

    let mut spec = JobSpec::default();
    spec.files.submit_dir = "/".into();
    let payload = Payload { program: Program::Shell, environment: Default::default() };
    assert_eq!(Client::from_socket_paths(sockets).submit_job(spec, payload, false).unwrap().id, id);

    let requests = [failing_server, follower].into_iter().flat_map(|server| server.join().unwrap());
    let get_key = |request| match request {
        Request::User(UserRequest::Submit(submission)) => submission.idempotency_key,
        request => panic!("{request:?}"),
    };
    let keys: Vec<_> = requests.map(get_key).collect();
    assert_eq!(keys, [keys[0]; 3]);
}

#[test]
fn signal_request_is_not_retried_after_disconnect() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let server = start_mock_server(&socket, vec![None]);
    let result = Client::from_socket_paths([socket])
        .apply_job_action(&["7".parse().unwrap()], JobAction::Signal(10));
    assert!(matches!(result, Err(ClientError::Interrupted(_))), "{result:?}");
    assert_eq!(server.join().unwrap().len(), 1);
}

#[test]
fn action_on_more_than_one_page_of_jobs_is_batched() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let success_response = |count| Some(Ok(Response::PerJobResults(vec![Ok(()); count])));
    let server = start_mock_server(
        &socket,
        vec![success_response(JobQuery::MAX_PAGE_SIZE), success_response(1)],
    );
    let jobs = vec!["7".parse().unwrap(); JobQuery::MAX_PAGE_SIZE + 1];
    assert_eq!(
        Client::from_socket_paths([socket])
            .apply_job_action(&jobs, JobAction::Delete)
            .unwrap()
            .len(),
        jobs.len()
    );
    assert_eq!(server.join().unwrap().len(), 2);
}

#[test]
fn connection_error_names_missing_socket() {
    let error = Client::from_socket_paths(["/nonexistent/hansa.sock"])
        .get_server_info()
        .unwrap_err()
        .to_string();
    assert!(error.starts_with("cannot connect to server /nonexistent/hansa.sock (errno=15010)"));
}

#[test]
fn request_is_retried_in_older_server_version() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let undecodable =
        || Some(Err(RequestError::from_invalid_value(UNDECODABLE_REQUEST, "malformed data")));
    let success_response = Some(Ok(Response::PerJobResults(vec![Ok(())])));
    let server = start_mock_server(&socket, vec![undecodable(), success_response, undecodable()]);
    Client::from_socket_paths([&socket])
        .apply_job_action(&["7".parse().unwrap()], JobAction::Signal(10))
        .unwrap();

    let mut spec = JobSpec::default();
    (spec.files.submit_dir, spec.files.stages_without_sandbox) = ("/".into(), true);
    let payload = Payload { program: Program::Shell, environment: Default::default() };
    let error = Client::from_socket_paths([&socket])
        .submit_job(spec, payload, false)
        .unwrap_err()
        .to_string();
    assert!(error.contains("needs format version 2, and the site's server has version 1"));
    assert_eq!(server.join().unwrap().len(), 3);
}
