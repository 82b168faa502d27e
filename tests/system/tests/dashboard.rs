//! Tests the dashboard in a real browser, and validates the API, metrics and alert rules with
//! third-party tools.

use std::time::{Duration, Instant};

use hansa_tests::{Grid, Site, TestCommand, wait_until};
use nix::sched::{CloneFlags, unshare};

const REPOSITORY_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(600);

/// Enters a network namespace with only loopback, to contain the browser and the fuzzer.
fn isolate_network() {
    unshare(CloneFlags::CLONE_NEWNET).expect("failed to create a network namespace");
    TestCommand::new("ip").args(&["link", "set", "lo", "up"]).expect_success();
}

fn run_long_script(site: &Site, script: &str) {
    let (mut command, start_time) = (site.build_shell_command(script).spawn(), Instant::now());
    while !command.has_exited() {
        assert!(
            start_time.elapsed() < SCRIPT_TIMEOUT,
            "{}{}",
            command.read_stdout(),
            command.read_stderr()
        );
        std::thread::sleep(Duration::from_millis(100));
    }
    command.wait_for_output().expect_success();
}

#[test]
#[ignore = "needs tests/system/run"]
fn browser_signs_in_and_submits_monitors_and_deletes_job() {
    isolate_network();
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let (origin, barrier) = (grid.get_site(1), grid.create_barrier("resident"));
    origin.submit_job(&["-q", "local"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let driver = format!("{REPOSITORY_ROOT}/tests/system/tests/dashboard/journey.py");
    run_long_script(origin, &format!("python3 -B '{driver}' \"$(hansa web)\" \"$PWD\""));
    let job = origin.wait_for_completion("2");
    assert_eq!((job.exec_site.as_deref(), job.exit_status), (Some("site2"), Some(271)));
    assert_eq!(origin.get_node("site1-n1").comment.as_deref(), Some("<i>fan</i>"));
}

#[test]
#[ignore = "needs tests/system/run"]
fn schemathesis_finds_no_server_error() {
    isolate_network();
    // The site has no nodes, so no job that the fuzzer submits can run.
    let grid = Grid::builder().with_nodes(0).start_grid();
    grid.get_site(1).submit_job(&["-h"], "true");
    run_long_script(
        grid.get_site(1),
        r#"schemathesis run "$HANSA_URL/openapi.json" --header "Authorization: Bearer $HANSA_TOKEN" \
            --checks not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance \
            --phases examples,coverage,fuzzing --max-examples 15 --seed 1 \
            --exclude-operation-id events --exclude-operation-id job --exclude-operation-id revoke"#,
    );
    // Of the excluded operations, `events` never completes. `job` can block and `revoke` can
    // invalidate the token, so they run last and separately.
    run_long_script(
        grid.get_site(1),
        r#"qdel $(qselect); schemathesis run "$HANSA_URL/openapi.json" --header "Authorization: Bearer $HANSA_TOKEN" \
            --checks not_a_server_error,response_schema_conformance --phases fuzzing --max-examples 15 --seed 1 \
            --include-operation-id job --include-operation-id revoke"#,
    );
    grid.get_site(1).build_hansa_command(&["status"]).expect_success();
}

#[test]
#[ignore = "needs tests/system/run"]
fn promtool_accepts_metrics_and_alert_rules() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let site = grid.get_site(1);
    site.build_hansa_command(&["node", "drain", "site1-n1", "--reason", "fan"]).expect_success();
    let metrics = site
        .build_shell_command(
            r#"curl -fsS -H "Authorization: Bearer $HANSA_TOKEN" "$HANSA_URL/metrics""#,
        )
        .expect_success();
    TestCommand::new("promtool").args(&["check", "metrics"]).stdin(&metrics).expect_success();
    let rules = format!("{REPOSITORY_ROOT}/deploy/prometheus/alerts.yml");
    TestCommand::new("promtool").args(&["check", "rules", &rules]).expect_success();
    let rules = std::fs::read_to_string(rules).unwrap();
    for name in rules
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|token| token.starts_with("hansa_"))
    {
        assert!(metrics.contains(&format!("\n{name}")), "metric {name} is not exported");
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn web_serves_tls_and_doctor_warns_of_certificate_expiry() {
    isolate_network();
    let grid = Grid::builder().with_nodes(0).start_grid();
    let site = grid.get_site(1);
    let create_certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 10 \
        -subj /CN=site1 -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out chain.pem";
    site.build_shell_command(create_certificate).expect_success();
    let (server, work_directory) = (site.get_server(1), site.get_work_directory());
    server.kill_process();
    let config = server.get_state_directory().join("server.toml");
    let web_config = format!(
        "[web]\nlisten = \"0.0.0.0:8443\"\ncertificate = {:?}\nkey = {:?}",
        work_directory.join("chain.pem"),
        work_directory.join("key.pem")
    );
    std::fs::write(
        &config,
        std::fs::read_to_string(&config).unwrap().replace("[web]", &web_config),
    )
    .unwrap();
    server.start_process();
    wait_until("doctor warns about the certificate", || {
        site.build_hansa_command(&["doctor"])
            .expect_success()
            .contains("the certificate of the web has 9 days left")
    });
    assert!(
        site.build_hansa_command(&["web"])
            .expect_success()
            .starts_with("https://127.0.0.1:8443/#sign-in=")
    );
    let curl_command = r#"curl -fsS --cacert chain.pem -H "Authorization: Bearer $HANSA_TOKEN""#;
    assert!(
        site.build_shell_command(&format!("{curl_command} https://127.0.0.1:8443/api/v1/status"))
            .expect_success()
            .contains("site1")
    );
    site.build_shell_command(&format!("{curl_command} http://127.0.0.1:8443/api/v1/status"))
        .expect_failure();
}
