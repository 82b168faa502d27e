//! Input that a server rejects: invalid tokens, revoked nodes, duplicate site names and malformed
//! frames.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use hansa_tests::json::{self, AuditEntry, Node, PeerConnectionState};
use hansa_tests::{BackgroundCommand, Grid, Site, TestCommand, build_hansa_command, wait_until};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const PROTOCOL_HEADER: &[u8] = b"HNSA\x01\0";

/// A site that is not paired with any site of the grid.
struct UnpairedSite {
    socket: std::path::PathBuf,
    _server: BackgroundCommand,
}

impl UnpairedSite {
    fn start_site(grid: &Grid, name: &str, options: &[&str]) -> Self {
        let dir = grid.get_directory().join(format!("outside-{name}"));
        let init_command =
            build_hansa_command(&["init", name, "--single-user", "--listen", "127.0.0.1:0"]);
        init_command.args(options).arg("--dir").arg(&dir).expect_success();
        let server = build_hansa_command(&["server", "--dir"]).arg(&dir).spawn();
        let site = Self { socket: dir.join("server.sock"), _server: server };
        wait_until("the unpaired site responds", || {
            site.build_hansa_command(&["sites"]).capture_output().code == Some(0)
        });
        site
    }

    fn build_hansa_command(&self, args: &[&str]) -> TestCommand {
        build_hansa_command(args).env("HANSA_SOCKET", &self.socket)
    }

    fn build_join_command(&self, invitation: &str) -> TestCommand {
        self.build_hansa_command(&["peer", "join"]).stdin(invitation)
    }
}

fn build_agent_command(dir: &Path, name: &str, token: &str) -> TestCommand {
    let command =
        build_hansa_command(&["agent", "--bare", "--cpus", "0", "--name", name, "--dir"]).arg(dir);
    command.env("HANSA_JOIN_TOKEN", token)
}

fn list_node_names(site: &Site) -> Vec<String> {
    let nodes: Vec<Node> = site.build_hansa_command(&["nodes", "--json"]).parse_json_output();
    nodes.into_iter().map(|node| node.name).collect()
}

fn list_site_names(command: TestCommand) -> Vec<String> {
    command
        .arg("--json")
        .parse_json_output::<Vec<json::Site>>()
        .into_iter()
        .map(|site| site.name)
        .collect()
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}

#[test]
fn invalid_token_reports_cause_and_adds_no_node() {
    let grid = Grid::builder().start_grid();
    let (site, dir) = (grid.get_site(1), grid.get_directory().join("joiner"));
    let valid_token = site.build_hansa_command(&["token"]).expect_success();
    let expiring_token = site.build_hansa_command(&["token", "--valid-for", "1s"]).expect_success();
    let delay_job = site.submit_job(&[], "sleep 1");
    site.wait_for_completion(&delay_job);
    for (name, token, cause) in [
        ("new", "password", "invalid join token"),
        ("new", &valid_token[..valid_token.len() - 9], "truncated"),
        (
            "new",
            &site.build_hansa_command(&["peer", "invite"]).expect_success(),
            "is for pairing sites",
        ),
        ("new", &expiring_token, "expired"),
        ("site1-n1", &valid_token, "site1-n1"),
    ] {
        assert_contains(&build_agent_command(&dir, name, token).expect_failure(), cause);
    }
    assert_eq!(list_node_names(site), ["site1-n1"]);
    assert_eq!(site.read_job_stdout(&site.submit_job(&[], "echo still here")), "still here\n");
}

#[test]
fn removed_node_is_disconnected_and_cannot_relay_requests() {
    let grid = Grid::builder().start_grid();
    let (site, agent) = (grid.get_site(1), grid.get_site(1).get_agent(1));
    let build_relayed_qsub =
        || site.build_qsub_command(&["-h"], "true").env("HANSA_SOCKET", agent.get_socket_path());
    let accepted_id = build_relayed_qsub().expect_success();
    site.build_hansa_command(&["node", "remove", "site1-n1"]).expect_success();
    wait_until("the agent is rejected", || agent.read_log().contains("not known with this key"));
    let _blocked_qsub = build_relayed_qsub().spawn();
    assert_contains(&agent.read_log(), "revoked");
    assert!(list_node_names(site).is_empty());
    let jobs: Vec<json::Job> = site.build_hansa_command(&["jobs", "--json"]).parse_json_output();
    assert_eq!(jobs.iter().map(|job| &job.id).collect::<Vec<_>>(), [accepted_id.trim()]);
}

#[test]
fn invitation_is_single_use_and_pairs_outbound_only_site() {
    let grid = Grid::builder().with_nodes(0).start_grid();
    let site = grid.get_site(1);
    let (outbound_only_site, second_site) = (
        UnpairedSite::start_site(&grid, "guest", &["--dial-out-only"]),
        UnpairedSite::start_site(&grid, "late", &[]),
    );
    assert_contains(
        &outbound_only_site.build_hansa_command(&["peer", "invite"]).expect_failure(),
        "dial_out_only is set",
    );

    let invitation = site.build_hansa_command(&["peer", "invite"]).expect_success();
    assert_contains(
        &site.build_hansa_command(&["peer", "join"]).stdin(&invitation).expect_failure(),
        "same name as the local site",
    );
    assert_eq!(
        outbound_only_site.build_join_command(&invitation).expect_success(),
        "Paired with site1\n"
    );
    site.wait_for_peer("guest", |peer| {
        peer.link == PeerConnectionState::Up && peer.record_age_s.is_some()
    });
    site.get_server(1).kill_process();
    site.get_server(1).start_process();
    site.wait_for_peer("guest", |peer| {
        peer.link == PeerConnectionState::Up && peer.addresses.is_empty()
    });

    assert_contains(
        &second_site.build_join_command(&invitation).expect_failure(),
        "rejected the join token",
    );
    assert_eq!(list_site_names(site.build_hansa_command(&["sites"])), ["site1", "guest"]);
    assert_eq!(list_site_names(second_site.build_hansa_command(&["sites"])), ["late"]);
}

#[test]
fn pairing_with_duplicate_site_name_is_rejected() {
    let grid = Grid::builder().with_sites(2).with_nodes(0).start_grid();
    let (site, duplicate_site) = (grid.get_site(1), UnpairedSite::start_site(&grid, "site2", &[]));
    assert_contains(
        &duplicate_site
            .build_join_command(&site.build_hansa_command(&["peer", "invite"]).expect_success())
            .expect_failure(),
        "site2",
    );
    let invitation = duplicate_site.build_hansa_command(&["peer", "invite"]).expect_success();
    assert_contains(
        &site.build_hansa_command(&["peer", "join"]).stdin(invitation).expect_failure(),
        "remove that peer first",
    );
    assert_eq!(list_site_names(duplicate_site.build_hansa_command(&["sites"])), ["site2"]);
    site.wait_for_peer("site2", |peer| peer.link == PeerConnectionState::Up);

    site.build_hansa_command(&["peer", "remove", "site2"]).expect_success();
    let is_unpaired_error = |cause: &String| cause.contains("not paired");
    grid.get_site(2)
        .wait_for_peer("site1", |peer| peer.cause.as_ref().is_some_and(is_unpaired_error));
}

#[test]
fn malformed_frame_gets_error_response_and_service_continues() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    for socket in [site.get_server(1).get_socket_path(), site.get_agent(1).get_socket_path()] {
        for (bytes, cause) in [
            (
                [PROTOCOL_HEADER, &[0xff; 4]].concat(),
                "a frame of 4294967295 bytes exceeds the limit",
            ),
            ([PROTOCOL_HEADER, &[2, 0, 0, 0, 0xff, 0xff]].concat(), "malformed"),
            (b"HNSA\x63\0".to_vec(), "version 99, and the local endpoint uses version 2"),
            (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "does not use the Hansa protocol"),
        ] {
            let (mut stream, mut response) = (UnixStream::connect(&socket).unwrap(), Vec::new());
            stream.write_all(&bytes).unwrap();
            stream.read_to_end(&mut response).unwrap();
            assert!(response.starts_with(PROTOCOL_HEADER));
            assert_contains(&String::from_utf8_lossy(&response), cause);
        }
    }
    assert_eq!(site.read_job_stdout(&site.submit_job(&[], "echo served")), "served\n");
}

#[test]
fn connections_per_account_are_limited() {
    let grid = Grid::builder().with_nodes(0).start_grid();
    let site = grid.get_site(1);
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
    let idle_connections: Vec<_> = (0..1100)
        .map(|_| UnixStream::connect(site.get_server(1).get_socket_path()).unwrap())
        .collect();
    wait_until("a new connection is rejected", || {
        site.build_command("qstat", &[])
            .capture_output()
            .stderr
            .contains("per-user connection limit")
    });
    drop(idle_connections);
    wait_until("the server accepts the account's connections again", || {
        site.build_command("qstat", &[]).capture_output().code == Some(0)
    });
}

#[test]
fn key_files_are_private_and_key_exports_are_audited() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    for key in [
        site.get_server(1).get_state_directory().join("authority.pem"),
        site.get_agent(1).get_state_directory().join("node.key"),
    ] {
        assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    site.build_hansa_command(&["backup", "backup"]).expect_success();
    let token = site.build_hansa_command(&["replica", "invite"]).expect_success();
    let audit: Vec<AuditEntry> = site.build_hansa_command(&["audit", "--json"]).parse_json_output();
    let [.., backup_entry, invite_entry] = &audit[..] else { panic!("{audit:?}") };
    assert_contains(&backup_entry.action, "backup");
    assert_contains(&invite_entry.action, "replica");
    assert!(!site.get_server(1).read_log().contains(token.trim()));
}
