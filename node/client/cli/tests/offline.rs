//! Tests of the commands that need no running site.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hansa_tests::{Grid, TestCommand, build_hansa_command};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

fn write_file(directory: &TempDir, name: &str, text: &str) {
    fs::write(directory.path().join(name), text).expect("the file is written");
}

#[test]
fn links_target_pbs_binary_and_never_replace_other_files() {
    let directory = tempdir().unwrap();
    write_file(&directory, "qstat", "another scheduler's");
    assert!(
        build_hansa_command(&["links"])
            .arg(directory.path())
            .expect_failure()
            .contains("qstat exists and is not a link to Hansa")
    );
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);

    fs::remove_file(directory.path().join("qstat")).unwrap();
    build_hansa_command(&["links"]).arg(directory.path()).expect_success();
    build_hansa_command(&["links"]).arg(directory.path()).expect_success();
    let qstat = directory.path().join("qstat");
    assert!(qstat.read_link().unwrap().ends_with("hansa-pbs"));
    assert!(TestCommand::new(&qstat).arg("--version").expect_success().starts_with("pbs_version"));
    let help = TestCommand::new(directory.path().join("qsub")).arg("--help").expect_success();
    assert!(help.contains(" walltime=") && help.contains(" stagein="), "{help}");

    fs::remove_file(&qstat).unwrap();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_hansa"), &qstat).unwrap();
    assert!(TestCommand::new(&qstat).arg("--version").expect_success().starts_with("pbs_version"));
}

#[test]
fn init_creates_private_keys_and_valid_policy_without_overwriting() {
    let directory = tempdir().unwrap();
    let init = || {
        build_hansa_command(&["init", "brno", "--listen", "127.0.0.1:0", "--dir"])
            .arg(directory.path())
    };
    assert!(init().expect_success().contains("export HANSA_SOCKET="));
    build_hansa_command(&["config", "check", "policy.toml"])
        .current_dir(&directory)
        .expect_success();
    let keys = directory.path().join("authority.pem");
    assert_eq!(keys.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let original_keys = fs::read(&keys).unwrap();
    init().expect_failure();
    assert_eq!(fs::read(&keys).unwrap(), original_keys);
}

#[test]
fn invalid_policy_error_names_file_line_and_suggested_key() {
    let directory = tempdir().unwrap();
    write_file(&directory, "site.toml", "\u{feff}[queues.grid]\r\nknid = 'global'\r\n");
    for command in [["config", "check"].as_slice(), &["init", "brno", "--dir", "new", "--policy"]] {
        let error =
            build_hansa_command(command).arg("site.toml").current_dir(&directory).expect_failure();
        assert!(
            ["site.toml", "line 2", "\"kind\""].iter().all(|expected| error.contains(expected)),
            "{error}"
        );
    }
    assert!(!directory.path().join("new").exists());
}

#[test]
fn lint_reports_accepted_corrected_and_rejected() {
    let directory = tempdir().unwrap();
    let policy = "default_queue = 'a'\n[queues.a]\nmax = { walltime = '1h', ncpus = 4 }\n";
    write_file(&directory, "site.toml", &format!("{policy}cut_walltime = true"));
    let lint = |header: &str, options: &[&str]| {
        let output = build_hansa_command(&["lint", "--json", "-"])
            .args(options)
            .current_dir(&directory)
            .stdin(header)
            .capture_output();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        (
            output.code.unwrap(),
            report["verdict"].clone(),
            report["walltime_s"].clone(),
            output.stderr,
        )
    };
    let (long_script, policy_options) =
        ("#PBS -l walltime=2:00:00\r\ntrue\r\n", ["--policy", "site.toml"]);
    assert_eq!(lint(long_script, &[]), (0, json!("accepted"), json!(7200), String::new()));
    assert_eq!(lint(long_script, &["--", "-l", "walltime=60"]).2, 60);
    let (code, lint_result, walltime, stderr) = lint(long_script, &policy_options);
    assert_eq!((code, lint_result, walltime), (0, json!("corrected"), json!(3600)));
    assert!(stderr.contains("walltime"), "{stderr}");
    for (header, cause) in [("#PBS -l ncpus=8", "4"), ("\n#PBS -l walltime=later", "line 2")] {
        let (code, lint_result, _, stderr) = lint(header, &policy_options);
        assert_eq!((code, lint_result), (1, json!("rejected")));
        assert!(stderr.contains(cause), "{stderr}");
    }
}

#[test]
fn sim_prints_json_and_writes_html_report() {
    let directory = tempdir().unwrap();
    let format_swf_record =
        |number| format!("{number} 0 0 100 2 -1 -1 2 100 -1 1 1 1 1 1 1 -1 -1\n");
    write_file(
        &directory,
        "log.swf",
        &format!("; MaxProcs: 2\n{}{}", format_swf_record(1), format_swf_record(2)),
    );
    let sim = build_hansa_command(&[
        "sim",
        "--policy",
        "fcfs",
        "--json",
        "--html",
        "report.html",
        "log.swf",
    ]);
    let report: Value = sim.current_dir(&directory).parse_json_output();
    let metrics = ["jobs", "mean_wait_s", "max_wait_s"].map(|key| report[key].as_f64().unwrap());
    assert_eq!(metrics, [2.0, 50.0, 100.0]);
    assert!(fs::read_to_string(directory.path().join("report.html")).unwrap().contains("<svg"));
}

#[test]
fn connection_error_names_socket_path() {
    assert!(build_hansa_command(&["jobs"]).expect_failure().contains("/nonexistent/hansa.sock"));
}

#[test]
fn harness_without_binary_fails_test_without_aborting() {
    const MISSING_BINARY: &str = "/nonexistent/hansa";
    if std::env::var_os("HANSA_BIN").is_some_and(|path| path == MISSING_BINARY) {
        Grid::builder().start_grid();
    }
    let this_test =
        TestCommand::new(std::env::current_exe().unwrap()).arg("harness_without_binary");
    let output = this_test.env("HANSA_BIN", MISSING_BINARY).capture_output();
    assert_eq!(output.code, Some(101), "{output:#?}");
    assert!(output.stdout.contains(MISSING_BINARY), "{output:#?}");
}
