//! Tests `hansa lint` on users' script headers, and an interactive session across a network.

use hansa_system_tests::{Deployment, SiteConfig, get_shared_path};
use hansa_tests::{PseudoterminalSession, build_hansa_command};
use serde_json::Value;

#[test]
#[ignore = "needs tests/system/run"]
fn lint_parses_every_shared_header_case() {
    let cases = std::fs::read_to_string(get_shared_path("directives.jsonl"))
        .expect("failed to read directives.jsonl");
    assert!(cases.lines().count() > 80);
    for case in cases.lines().map(|line| {
        serde_json::from_str::<Value>(line).expect("the lint report must be valid JSON")
    }) {
        let script = case["script"].as_str().expect("script must be a string");
        let output = build_hansa_command(&["lint", "--json", "-"]).stdin(script).capture_output();
        if let Some(expected_error) = case["expect"]["error"].as_str() {
            assert!(
                output.code == Some(1) && output.stderr.contains(expected_error),
                "{script}{output:#?}"
            );
            continue;
        }
        let report: Value = serde_json::from_str(&output.expect_success())
            .expect("the lint report must be valid JSON");
        for (key, value) in case["expect"].as_object().expect("expect must be an object") {
            assert_eq!(&report[key], value, "{key} of {script}");
        }
    }
}

#[test]
#[ignore = "needs tests/system/run"]
fn interactive_job_runs_at_outbound_only_site() {
    let mut deployment = Deployment::default();
    let origin = deployment.add_site(&SiteConfig::new("home", &[0]));
    let executor = deployment
        .add_site(&SiteConfig { is_outbound_only: true, ..SiteConfig::new("away", &[1]) });
    executor.pair_with(&origin);

    let mut terminal = PseudoterminalSession::open(
        origin.build_qsub_command(&["-I", "-S", "/bin/sh", "-W", "sandbox=PRIVATE"], ""),
    );
    terminal.wait_for_text("qsub: job 1.home ready");
    terminal.send_keys(
        "echo $(stty size) $(cat $PBS_NODEFILE); sh -c 'echo $((6 * 7)); exec sleep 600'\r",
    );
    terminal.wait_for_text("30 100 away-n1\r\n42");
    terminal.send_keys("\x03");
    terminal.wait_for_text("^C");
    terminal.send_keys("exit 3\r");
    terminal.wait_for_text("qsub: job 1.home completed");
    assert_eq!(terminal.wait_for_exit_code(), Some(3));
}
