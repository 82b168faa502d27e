//! The HTTP API, `hansa doctor` and `hansa report`, tested on running sites.

use std::io::{BufRead, BufReader};

use hansa_tests::json::Replica;
use hansa_tests::{Grid, Site, WAIT_TIMEOUT, wait_for_value, wait_until};
use serde_json::{Value, json};
use ureq::http::{Request, Response};
use ureq::{Agent, Body};

pub struct ApiClient {
    address: String,
    token: String,
}

impl ApiClient {
    pub fn from_site(site: &Site) -> Self {
        let exported = site.build_shell_command("echo $HANSA_URL $HANSA_TOKEN").expect_success();
        let (url, token) = exported.trim().split_once(' ').unwrap();
        Self { address: url.strip_prefix("http://").unwrap().into(), token: token.into() }
    }

    fn with_token(&self, token: &str) -> Self {
        Self { address: self.address.clone(), token: token.trim().into() }
    }

    fn open_request(&self, method: &str, path: &str, body: &Value) -> Response<Body> {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(WAIT_TIMEOUT));
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Content-Type", "application/json")
            .body(if body.is_null() { String::new() } else { body.to_string() });
        config.build().new_agent().run(request.unwrap()).unwrap()
    }

    pub fn send_request(&self, method: &str, path: &str, body: &Value) -> (u16, String) {
        let mut response = self.open_request(method, path, body);
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    fn fetch_text(&self, method: &str, path: &str, body: &Value) -> String {
        let (status, text) = self.send_request(method, &format!("/api/v1{path}"), body);
        assert!(status < 300, "{method} {path}: {status} {text}");
        text
    }

    fn send_json(&self, method: &str, path: &str, body: Value) -> Value {
        serde_json::from_str(&self.fetch_text(method, path, &body)).unwrap()
    }

    fn get_json(&self, path: &str) -> Value {
        self.send_json("GET", path, Value::Null)
    }

    fn submit_job(&self, site: &Site, options: &[&str], script: &str) -> String {
        let job =
            json!({"script": script, "options": options, "directory": site.get_work_directory()});
        self.send_json("POST", "/jobs", job)["id"].as_str().unwrap().into()
    }

    fn get_status_code(&self, path: &str) -> u16 {
        self.send_request("GET", path, &Value::Null).0
    }
}

#[test]
fn api_submits_monitors_and_accounts_remote_job() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let (origin, api, barrier) =
        (grid.get_site(1), ApiClient::from_site(grid.get_site(1)), grid.create_barrier("both"));
    let stream = api.open_request("GET", "/api/v1/events", &Value::Null).into_body().into_reader();
    let mut events = BufReader::new(stream).lines().map(Result::unwrap);
    assert!(events.any(|line| line == "event: reset"));
    let local_job = api.submit_job(origin, &["-q", "local"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let id = api.submit_job(
        origin,
        &["-N", "far"],
        &format!("echo '<b>one'; {barrier}; echo two; exit 3"),
    );
    assert!(events.any(|line| line.contains(&id) && line.contains(r#""exec_site":"site2""#)));
    barrier.wait_for_arrivals(2);
    origin.wait_until_running(&id);
    assert_eq!(api.fetch_text("GET", &format!("/jobs/{id}/output"), &Value::Null), "<b>one\n");
    assert_eq!(api.get_json("/sites")[1]["borrowed"], 1);
    assert_eq!(
        ApiClient::from_site(grid.get_site(2)).get_json(&format!("/jobs/{id}"))["name"],
        "far"
    );

    barrier.release_jobs();
    assert_eq!(api.get_json(&format!("/jobs/{id}?wait_s=60"))["exit_status"], 3);
    assert_eq!(api.fetch_text("GET", &format!("/jobs/{id}/output"), &Value::Null), "<b>one\ntwo\n");
    origin.wait_for_completion(&local_job);
    let page = api.get_json("/jobs?all=true&newest_first=true&limit=1");
    assert_eq!(page["jobs"][0]["id"], *id);
    let next = page["next"].as_str().unwrap();
    assert_eq!(
        api.get_json(&format!("/jobs?all=true&newest_first=true&cursor={next}"))["jobs"][0]["id"],
        *local_job
    );

    let by_site: Value =
        origin.build_hansa_command(&["report", "--by", "site", "--json"]).parse_json_output();
    assert_eq!(by_site, api.get_json("/usage/site"));
    assert_eq!(
        by_site.as_array().unwrap().iter().map(|row| &row["attempts"]).collect::<Vec<_>>(),
        [1, 1]
    );
    let borrowed = api.get_json("/balance")[0]["borrowed_cpu_hours"].clone();
    assert!(borrowed.as_f64().unwrap() > 0.0);
    wait_until("the executor reports the same CPU hours", || {
        ApiClient::from_site(grid.get_site(2)).get_json("/balance")[0]["lent_cpu_hours"] == borrowed
    });
    assert_eq!(
        origin
            .build_hansa_command(&["report", "--csv", "--since", "+1h"])
            .expect_success()
            .lines()
            .count(),
        1
    );
    let log = origin.write_file(
        "history.swf",
        &origin.build_hansa_command(&["report", "--swf"]).expect_success(),
    );
    assert_eq!(
        origin.build_hansa_command(&["sim", "--json", &log]).parse_json_output::<Value>()["jobs"],
        2
    );
}

#[test]
fn all_endpoints_require_valid_token_and_sign_in_link_is_single_use() {
    let grid = Grid::builder().start_grid();
    let (site, api) = (grid.get_site(1), ApiClient::from_site(grid.get_site(1)));
    let document: Value =
        serde_json::from_str(&api.send_request("GET", "/openapi.json", &Value::Null).1).unwrap();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let (path, body) = (path.replace(['{', '}'], ""), json!({"secret": "wrong"}));
            assert_eq!(
                api.with_token("wrong").send_request(&method.to_uppercase(), &path, &body).0,
                401,
                "{method} {path}"
            );
        }
    }
    assert_eq!(api.with_token("wrong").get_status_code("/openapi.json"), 401);
    assert!(
        api.send_request("GET", "/metrics", &Value::Null)
            .1
            .contains("hansa_cpus{use=\"capacity\"} 4")
    );

    let link = site.build_hansa_command(&["web"]).expect_success();
    let secret = link.trim().split_once("#sign-in=").unwrap().1;
    assert_eq!(api.with_token(secret).get_status_code("/api/v1/jobs"), 401);
    let session = api.with_token("").send_json("POST", "/session", json!({"secret": secret}));
    assert_eq!(api.send_request("POST", "/api/v1/session", &json!({"secret": secret})).0, 401);
    let session_client = api.with_token(session["secret"].as_str().unwrap());
    assert_eq!(session_client.get_status_code("/api/v1/jobs"), 200);
    site.build_hansa_command(&["web", "revoke", &session["token"]["id"].to_string()])
        .expect_success();
    assert_eq!(session_client.get_status_code("/api/v1/jobs"), 401);

    let short_lived_client = api.with_token(
        &site.build_hansa_command(&["web", "token", "--valid-for", "1"]).expect_success(),
    );
    wait_until("the token expires", || short_lived_client.get_status_code("/api/v1/jobs") == 401);
}

#[test]
fn api_rejects_unknown_fields_and_ignores_server_verifier_variable() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.get_server(1).kill_process();
    let up_command =
        hansa_tests::build_hansa_command(&["demo", "up", "--dir"]).arg(grid.get_directory());
    up_command.env("HANSA_VERIFIER", "/nonexistent").expect_success();
    let api = ApiClient::from_site(site);
    api.submit_job(site, &[], "true");

    let window = json!({ "from": "2099-01-01T00:00:00Z", "untill": "2099-01-02T00:00:00Z" });
    let (status, body) = api.send_request("PUT", "/api/v1/nodes/site1-n1/maintenance", &window);
    assert!(status >= 400 && body.contains("untill"), "{status} {body}");
    assert_eq!(api.get_status_code("/api/v1/usage/user?sinse=2099-01-01T00:00:00Z"), 400);
}

#[test]
fn non_loopback_web_listener_requires_tls() {
    let grid = Grid::builder().with_nodes(0).start_grid();
    let error_message = grid
        .get_site(1)
        .build_hansa_command(&["init", "open", "--dir", "open", "--web-listen", "0.0.0.0:0"])
        .expect_failure();
    assert!(error_message.contains("requires TLS"), "{error_message}");
    assert!(!grid.get_site(1).get_work_directory().join("open/server.toml").exists());
}

#[test]
fn diagnostics_reflect_operator_actions_on_nodes() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let (site, api, barrier) =
        (grid.get_site(1), ApiClient::from_site(grid.get_site(1)), grid.create_barrier("first"));
    assert_eq!(site.build_hansa_command(&["doctor"]).expect_success(), "Nothing is wrong.\n");
    let running_job = api.submit_job(site, &["-l", "select=1:host=site1-n1"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let large_job = api.submit_job(site, &["-l", "select=2"], "true");
    assert_eq!(api.get_json("/plan")[0]["job"], *large_job);
    let wait_for_diagnostic = |kind: &str| {
        wait_for_value(kind, || {
            api.get_json("/findings")
                .as_array()
                .unwrap()
                .iter()
                .find(|diagnostic| diagnostic["kind"] == kind)
                .cloned()
        })
    };
    assert_eq!(wait_for_diagnostic("idle_while_waiting")["subject"], *large_job);

    let now = api.get_json("/status")["now"].clone();
    assert_eq!(
        api.send_json("PUT", "/nodes/site1-n1/maintenance", json!({"from": now}))["affected"],
        json!([running_job])
    );
    assert_eq!(wait_for_diagnostic("can_never_run")["subject"], *large_job);
    assert!(
        site.build_shell_command("hansa doctor >&2").expect_failure().contains("can never run")
    );
    api.send_json("PUT", "/nodes/site1-n2/drain", json!({"reason": "fan"}));
    assert_eq!(wait_for_diagnostic("drained_node")["summary"], "node site1-n2 is drained: fan");

    api.send_json("PATCH", &format!("/jobs/{large_job}"), json!({"options": ["-l", "select=1"]}));
    api.send_json("DELETE", "/nodes/site1-n2/drain", Value::Null);
    assert_eq!(site.wait_for_completion(&large_job).exit_status, Some(0));
    api.send_json("POST", &format!("/jobs/{running_job}/signal"), json!({"signal": "KILL"}));
    assert_eq!(site.wait_for_completion(&running_job).exit_status, Some(265));
    assert_eq!(
        api.send_request("DELETE", &format!("/api/v1/jobs/{running_job}"), &Value::Null).0,
        409
    );
    assert_eq!(api.get_status_code("/api/v1/jobs/99"), 404);
    assert_eq!(
        api.get_json("/audit").as_array().unwrap().last().unwrap()["action"],
        "node site1-n2: resume"
    );
}

#[test]
fn api_rotates_ca_and_returns_audited_policy() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let api = ApiClient::from_site(site);
    let before = api.get_json("/ca");
    let after = api.send_json("POST", "/ca/rotate", Value::Null);
    assert!(before["rotated_at"].is_null() && after["rotated_at"].is_string());
    assert_ne!(before["fingerprint"], after["fingerprint"]);
    assert_eq!((&after["lagging"], &api.get_json("/ca")), (&json!([]), &after));
    assert_eq!(site.read_job_stdout(&site.submit_job(&[], "echo ran")), "ran\n");

    let audit = api.get_json("/audit");
    let (_, digest) = audit[0]["action"].as_str().unwrap().split_once("with policy ").unwrap();
    assert_eq!(api.get_json(&format!("/audit/policies/{digest}")), api.get_json("/policy"));
    assert_eq!(api.get_status_code("/api/v1/audit/policies/unknown"), 409);
}

#[test]
fn unreachable_peer_is_diagnosed_and_job_exit_is_logged() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let site = grid.get_site(1);
    let id = site.submit_job(&["-q", "local"], "exit 4");
    site.wait_for_completion(&id);
    let is_logged =
        |line: &str| line.contains("exited with code 4") && line.contains(&format!("job={id}"));
    wait_until("the job's exit is logged", || site.get_server(1).read_log().lines().any(is_logged));
    assert!(
        grid.get_site(2).build_command("qstat", &[&id]).expect_failure().contains("does not share")
    );
    grid.get_site(2).get_server(1).kill_process();
    wait_until("doctor reports the unreachable peer", || {
        site.build_shell_command("hansa doctor || true")
            .expect_success()
            .contains("site site2 has been silent")
    });
}

#[test]
fn replica_without_leader_serves_metrics_with_alert() {
    let grid = Grid::builder().with_replicas(3).start_grid();
    let (site, api) = (grid.get_site(1), ApiClient::from_site(grid.get_site(1)));
    let fetch_metrics = || api.send_request("GET", "/metrics", &Value::Null);
    wait_until("site metrics are served", || fetch_metrics().1.contains("\nhansa_site"));
    for replica in [2, 3] {
        site.get_server(replica).kill_process();
    }
    wait_until("no replica is leader", || {
        let replicas: Vec<Replica> =
            site.build_hansa_command(&["replica", "list", "--json"]).parse_json_output();
        replicas.iter().all(|replica| !replica.leader)
    });
    let (status, text) = fetch_metrics();
    assert!(status == 200 && text.contains("kind=\"alert\""), "{text}");
    assert!(!text.contains("\nhansa_site"), "{text}");
}

#[test]
fn executor_operator_requeues_and_deletes_remote_job() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, executor_api, barrier) =
        (grid.get_site(1), ApiClient::from_site(grid.get_site(2)), grid.create_barrier("guest"));
    let id = origin.submit_job(&["-l", "select=1:host=site2-n1"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    executor_api.send_json("POST", &format!("/jobs/{id}/rerun"), Value::Null);
    barrier.wait_for_arrivals(2);
    executor_api.send_json("DELETE", &format!("/jobs/{id}"), Value::Null);
    let job = origin.wait_for_completion(&id);
    assert_eq!((job.exit_status, job.run_count), (Some(271), 2));
    assert!(job.comment.unwrap().contains("an operator of that site stopped it"));
}

#[test]
fn api_creates_lists_and_deletes_cluster() {
    let policy = "execution.vm = { qemu = '/bin/false', images.bare = { kernel = '/bin/sh', agent = false } }";
    let grid = Grid::builder().with_policy(policy).start_grid();
    let (site, api) = (grid.get_site(1), ApiClient::from_site(grid.get_site(1)));
    site.wait_for_node("site1-n1", |node| node.resources.contains_key("vm_system"));
    let request = json!({"image": "bare", "machines": 1, "ncpus": 1, "mem_bytes": 64 << 20, "duration_s": 60, "start": "2100-01-01T00:00:00Z"});
    let cluster = api.send_json("POST", "/clusters", request);
    assert_eq!(cluster["machines"][0]["state"], "waiting");
    assert_eq!(api.get_json("/clusters")[0]["queue"], cluster["queue"]);
    let path = format!("/clusters/{}", cluster["number"]);
    let (status, text) =
        api.send_request("POST", &format!("/api/v1{path}/machines/1/console"), &json!({}));
    assert!(status == 409 && text.contains("VM 1 is not running"), "{status} {text}");
    api.send_json("DELETE", &path, Value::Null);
    assert_eq!(api.get_json("/clusters"), json!([]));
}

#[test]
fn api_offers_queues_selects_sites_and_reports_exceeded_rate() {
    let grid =
        Grid::builder().with_sites(2).with_policy("queues.medical.kind = 'global'").start_grid();
    let site = grid.get_site(1);
    let (api, peer_api) = (ApiClient::from_site(site), ApiClient::from_site(grid.get_site(2)));
    let offer = json!({"member": "peer", "queues": ["grid", "medical"]});
    let token = &peer_api.send_json("POST", "/invitations", offer)["token"];
    let pairing = api.send_json("POST", "/peers", json!({"token": token, "queues": ["medical"]}));
    assert_eq!(pairing, json!({"site": "site2", "queues": ["medical"]}));
    site.wait_for_peer("site2", |peer| peer.shared_queues == Some(vec!["medical".into()]));

    let id = api.submit_job(site, &["-q", "medical@site2"], "echo $HANSA_SITE");
    assert_eq!(site.read_job_stdout(&id), "site2\n");
    assert_eq!(api.get_json(&format!("/jobs/{id}"))["sites"], "site2");

    site.merge_policy("users.max_request_rate = 1");
    wait_until("the API rejects a request", || api.get_status_code("/api/v1/queues") == 429);
}
