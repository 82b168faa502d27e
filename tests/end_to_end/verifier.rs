//! Tests of the submission verifier: the two clusters of Ahmadian et al. (PEARC 2019), and verifier
//! scripts.

use std::collections::BTreeSet;

use hansa_tests::json::MonthlyVerifierResultCount;
use hansa_tests::{Grid, Site, build_hansa_command};
use serde_json::Value;

const EXAMPLES_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../deploy/examples");

/// Grid Engine options, the expected verifier result followed by its reasons, and text expected in
/// the message to the user.
type VerifierCase = (&'static str, &'static str, &'static str);

/// The rows of the paper's table 5, followed by the other Quanah rules from its text.
const QUANAH_CASES: &[VerifierCase] = &[
    ("-P quanah -pe sm 4 -l h_rt=1:00:00,h_vmem=1G", "accepted", ""),
    ("-P quanah -pe sm 4", "corrected default-walltime default-memory", "48:00:00"),
    ("-P quanah -pe sm 4 -l h_rt=1:00:00", "corrected default-memory", "5427mb"),
    ("-P xlquanah", "corrected default-pe default-walltime default-memory", "72:00:00"),
    (
        "-P quanah -pe mpi 360",
        "corrected default-walltime default-memory reservation",
        "reservation",
    ),
    ("-P quanah -pe mpi 360 -l h_rt=1:00:00,h_vmem=1G", "corrected reservation", "reservation"),
    ("-P nonesuch", "rejected project-unknown", "hep, quanah or xlquanah"),
    ("-pe sm 1", "rejected project-missing", "-P"),
    ("-P quanah -pe ring 4", "rejected pe-unknown", "use mpi or sm"),
    ("-P quanah -pe sm 37", "rejected slots", "at most 36"),
    ("-P quanah -pe mpi 40", "rejected slots", "a multiple of 36"),
    ("-P quanah -l h_rt=two_days", "rejected", "two_days"),
    ("-P quanah -pe sm 2 -l h_vmem=97G", "rejected memory", "at most 192gb"),
    ("-P quanah -pe mpi 72 -l h_vmem=6G", "rejected memory", "at most 192gb"),
    ("-P quanah -pe mpi 360 -R y -l h_rt=1:00:00,h_vmem=1G", "accepted", ""),
    (
        "-P quanah -pe sm 1 -l h_rt=60:00:00,s_rt=50:00:00,h_vmem=1G",
        "corrected walltime-cut soft-walltime-cut",
        "to 48:00:00",
    ),
    ("-P hep -pe sm 1 -l h_rt=900:00:00,h_vmem=1G", "accepted", ""),
    ("-P hep -pe mpi 756", "rejected slots", "at most 720"),
    ("-P xlquanah -pe mpi 36", "rejected pe-not-allowed", "use sm"),
];

/// The rows of the paper's table 6, followed by the other Hrothgar rules from its text.
const HROTHGAR_CASES: &[VerifierCase] = &[
    ("-P hrothgar -q west -pe west 24", "accepted", ""),
    ("-q west -pe west 12", "rejected project-missing", "-P"),
    ("-P nonesuch -q west -pe west 12", "rejected project-unknown", "hrothgar"),
    ("-P hrothgar -q east -pe west 12", "rejected queue-unknown", "Unknown queue"),
    ("-P hrothgar -q west -pe ivy 20", "rejected pe-not-allowed", "use west"),
    ("-P hrothgar -q ivy", "rejected pe-missing", "pe=ivy"),
    (
        "-P communitycluster -q west -pe west 12",
        "rejected queue-not-for-project",
        "queue community",
    ),
    ("-P hrothgar -q west -pe west 18", "rejected slots", "a multiple of 12"),
    ("-P hrothgar -q ivy -pe ivy 24", "rejected slots", "a multiple of 20"),
    ("-P hrothgar -q serial -pe sm 13", "rejected slots", "at most 12"),
    ("-P hrothgar -q west -pe ring 12", "rejected pe-unknown", "use west"),
    ("-P hrothgar -pe west 12", "rejected queue-missing", "ivy, serial or west"),
    ("-P hrothgar -q west -pe west 24 -l h_vmem=3G", "rejected memory", "at most 24gb"),
    ("-P hrothgar -q serial -pe sm 1 -l h_vmem=49G", "rejected memory", "at most 48gb"),
    ("-P hrothgar -q serial -pe sm 12 -l h_rt=120:00:00,h_vmem=4G", "accepted", ""),
    ("-P hrothgar -q west -pe west 12 -l h_rt=49:00:00", "rejected walltime", "at most 48:00:00"),
];

fn build_script(options: &str) -> String {
    format!("#!/bin/sh\n#$ {options}\ntrue")
}

fn lint_and_check_case(
    example: &str,
    (options, expected, expected_message): VerifierCase,
) -> Value {
    let policy = format!("{EXAMPLES_DIRECTORY}/{example}");
    let output = build_hansa_command(&["lint", "--policy", &policy, "--json", "-"])
        .stdin(build_script(options))
        .capture_output();
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let result_parts =
        [&report["verdict"]].into_iter().chain(report["reasons"].as_array().unwrap());
    let result_tokens: Vec<_> = result_parts.filter_map(Value::as_str).collect();
    assert_eq!(result_tokens.join(" "), expected, "{options}: {output:#?}");
    assert_eq!(output.code, Some(expected.starts_with("rejected").into()), "{options}");
    assert!(output.stderr.contains(expected_message), "{options}: {}", output.stderr);
    report
}

/// Asserts that each of `cases` has the same result on a running site as with `hansa lint`, and
/// that `hansa verdicts` lists its reasons.
fn check_cluster_policy(example: &str, cases: &[VerifierCase], nodes: &[(String, &str, &str)]) {
    let grid = Grid::builder().with_nodes(0).start_grid();
    let site = grid.get_site(1);
    let cluster_policy =
        std::fs::read_to_string(format!("{EXAMPLES_DIRECTORY}/{example}")).unwrap();
    site.edit_policy(|policy| {
        policy.retain(|key, _| ["users", "execution"].contains(&key));
        policy.extend(cluster_policy.parse::<toml::Table>().unwrap());
    });
    for (name, cpus, mem) in nodes {
        site.add_node(name, &["--cpus", cpus, "--mem", mem]);
    }
    let mut expected_log_entries = BTreeSet::new();
    for &case @ (options, expected, expected_message) in cases {
        let report = lint_and_check_case(example, case);
        let output = site.build_qsub_command(&["-h"], &build_script(options)).capture_output();
        assert!(output.stderr.contains(expected_message), "{output:#?}");
        let (verdict, reasons) = expected.split_once(' ').unwrap_or((expected, ""));
        expected_log_entries
            .extend(reasons.split_whitespace().map(|reason| format!("{verdict} {reason}")));
        if verdict == "rejected" {
            assert!(output.code != Some(0) && output.stdout.is_empty(), "{output:#?}");
            continue;
        }
        assert_eq!(output.stderr.is_empty(), verdict == "accepted", "{output:#?}");
        let job = site.get_job(output.expect_success().trim());
        assert_eq!(report["select"], job.select);
        assert_eq!(report["walltime_s"], job.walltime_s);
    }
    for entry in expected_log_entries {
        wait_for_verifier_result(site, &entry);
    }
}

fn wait_for_verifier_result(site: &Site, entry: &str) {
    site.wait_for_item(&["verdicts"], |result: &MonthlyVerifierResultCount| {
        format!("{} {}", result.verdict, result.reason) == entry
    });
}

#[test]
fn quanah_policy_matches_table_5_results() {
    let nodes: Vec<_> = (1..=10).map(|number| (format!("q{number}"), "36", "192gb")).collect();
    check_cluster_policy("quanah.toml", QUANAH_CASES, &nodes);
    let report = lint_and_check_case("quanah.toml", QUANAH_CASES[4]);
    assert_eq!(
        (&report["chunks"], &report["total_mem_bytes"]),
        (&10.into(), &((360 * 5427u64) << 20).into())
    );
}

#[test]
fn hrothgar_policy_matches_table_6_results() {
    let nodes = [("west1", "12", "24gb"), ("west2", "12", "24gb"), ("serial1", "12", "48gb")];
    check_cluster_policy(
        "hrothgar.toml",
        HROTHGAR_CASES,
        &nodes.map(|(name, cpus, mem)| (name.into(), cpus, mem)),
    );
}

fn install_verifier_script(site: &Site, body: &str) {
    let path = site.write_file("verify.luau", &format!("function verify(job)\n{body}\nend"));
    site.merge_policy(&format!("scripts.verifier = {path:?}"));
}

#[test]
fn verifier_script_checks_submit_and_qalter_after_file_removal() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    install_verifier_script(
        site,
        "
        if job.name == 'loop' then while true do end end
        if job.ncpus > 2 then return reject('two CPUs at most', 'too-wide') end
        job.walltime = math.min(job.walltime, 600)",
    );
    std::fs::remove_file(site.get_work_directory().join("verify.luau")).unwrap();
    grid.stop_processes();
    grid.start_processes();

    let error_message = site.build_qsub_command(&["-N", "loop"], "true").expect_failure();
    assert!(
        error_message.contains("verifier failed") && error_message.contains("steps"),
        "{error_message}"
    );
    let submit_output = site.build_qsub_command(&["-h"], "true").capture_output();
    assert!(submit_output.stderr.contains("sets walltime to 00:10:00"), "{submit_output:#?}");
    let id = submit_output.stdout.trim();
    assert!(
        site.build_command("qalter", &["-l", "select=1:ncpus=3", id])
            .expect_failure()
            .contains("two CPUs at most")
    );
    let alter_output = site
        .build_command("qalter", &["-l", "walltime=2:00:00", "-N", "renamed", id])
        .capture_output();
    assert!(alter_output.stderr.contains("sets walltime to 00:10:00"), "{alter_output:#?}");
    let job = site.get_job(id);
    assert_eq!((job.ncpus, job.walltime_s, job.name.as_str()), (1, 600, "renamed"));
    wait_for_verifier_result(site, "rejected too-wide");
}

#[test]
fn client_verifier_runs_before_site_verifier() {
    let grid = Grid::builder().with_policy("queues.grid.max.walltime = '1h'").start_grid();
    let site = grid.get_site(1);
    let client_verifier = site.write_file(
        "own.luau",
        "function verify(job)
        if job.name == 'STDIN' then reject('name your jobs') end
        job.walltime = job.ncpus * 3600
    end",
    );
    let build_qsub_command =
        |options| site.build_qsub_command(options, "true").env("HANSA_VERIFIER", &client_verifier);
    assert!(build_qsub_command(&[]).expect_failure().contains("name your jobs"));
    assert!(
        build_qsub_command(&["-N", "a", "-l", "ncpus=2"])
            .expect_failure()
            .contains("at most 01:00:00")
    );
    assert_eq!(
        site.get_job(build_qsub_command(&["-N", "a"]).expect_success().trim()).walltime_s,
        3600
    );
}

#[test]
fn executor_verifies_remote_job_without_reducing_request() {
    let grid = Grid::builder().with_sites(2).with_cpus(2).start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("full"));
    executor.merge_policy("queues.grid = { max.walltime = '1h', cut_walltime = true }");
    install_verifier_script(
        executor,
        "if job.guest and job.ncpus > 1 then reject('one CPU for a guest') end",
    );
    origin.submit_job(&["-q", "local", "-l", "ncpus=2"], &barrier.to_string());
    barrier.wait_for_arrivals(1);

    let long_job = origin.submit_job(&["-l", "walltime=2:00:00"], "true");
    let large_job = origin.submit_job(&["-l", "walltime=60,ncpus=2"], "true");
    let valid_job = origin.submit_job(&["-l", "walltime=60"], "true");
    assert_eq!(origin.wait_for_completion(&valid_job).exec_site.unwrap(), "site2");
    origin.wait_for_pending_reason(&long_job, "at most 01:00:00");
    origin.wait_for_pending_reason(&large_job, "one CPU for a guest");

    executor.merge_policy("queues.grid.max.walltime = '2h'");
    let long_job = origin.wait_for_completion(&long_job);
    assert_eq!((long_job.exec_site.as_deref(), long_job.walltime_s), (Some("site2"), 7200));
    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&large_job).exec_site.unwrap(), "site1");
}
