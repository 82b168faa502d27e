//! Compares `hansa sim` on real workloads with the results of reference simulators.

use hansa_system_tests::get_shared_path;
use hansa_tests::build_hansa_command;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
struct ReplayMetrics {
    jobs: u64,
    mean_wait_s: f64,
    mean_bounded_slowdown: f64,
    max_wait_s: f64,
}

const fn build_metrics(
    jobs: u64,
    mean_wait_s: f64,
    slowdown: f64,
    max_wait_s: f64,
) -> ReplayMetrics {
    ReplayMetrics { jobs, mean_wait_s, mean_bounded_slowdown: slowdown, max_wait_s }
}

const FCFS_REFERENCE: [(&str, ReplayMetrics); 2] = [
    ("kth-sp2", build_metrics(28_481, 353_776.41, 6814.97, 946_685.0)),
    ("ctc-sp2", build_metrics(77_199, 655_557.12, 3651.57, 1_730_720.0)),
];
const EASY_REFERENCE: [(&str, ReplayMetrics); 4] = [
    ("kth-sp2", build_metrics(28_481, 6834.59, 92.69, 262_194.0)),
    ("ctc-sp2", build_metrics(77_199, 13_943.01, 48.84, 303_954.0)),
    ("metacentrum-2009", build_metrics(99_944, 1495.55, 6.11, 102_861.0)),
    ("cea-curie", build_metrics(295_540, 7063.70, 228.51, 278_477.0)),
];
const CONSERVATIVE_REFERENCE: ReplayMetrics = build_metrics(28_481, 7316.24, 88.97, 249_058.0);
/// For each grid: name, job count, mean wait under isolated EASY, and mean wait under one central
/// EASY scheduler.
const GRID_REFERENCE: [(&str, u64, f64, f64); 2] =
    [("kth-x4", 28_124, 6787.0, 1217.0), ("metacentrum-14", 99_916, 14_423.0, 1492.0)];

/// Returns whether `log` starts with `HANSA_REPLAY_LOGS`. All logs are selected if it is unset.
fn is_selected(log: &str) -> bool {
    log.starts_with(&std::env::var("HANSA_REPLAY_LOGS").unwrap_or_default())
}

fn run_simulation(options: &[&str], traces: &[std::path::PathBuf]) -> ReplayMetrics {
    // Replaying a long log can exceed the harness's command timeout.
    let output =
        build_hansa_command(&["sim", "--json"]).args(options).args(traces).into_command().output();
    let output = output.expect("failed to run hansa");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metrics = serde_json::from_slice(&output.stdout).expect("the report must be valid JSON");
    println!("{options:?} {}: {metrics:?}", traces[0].display());
    metrics
}

fn simulate_single_site(policy: &str, log: &str) -> ReplayMetrics {
    run_simulation(&["--policy", policy], &[get_shared_path(&format!("traces/{log}.swf.gz"))])
}

/// Asserts that `actual` is within `relative_tolerance` of `reference`, plus 0.005 because the
/// reference is rounded to hundredths.
#[track_caller]
fn assert_within_tolerance(
    relative_tolerance: f64,
    actual: ReplayMetrics,
    reference: ReplayMetrics,
) {
    let to_values = |metrics: ReplayMetrics| {
        [metrics.mean_wait_s, metrics.mean_bounded_slowdown, metrics.max_wait_s]
    };
    let is_within_tolerance = |(actual_value, reference_value): (f64, f64)| {
        (actual_value - reference_value).abs() <= 0.005 + relative_tolerance * reference_value
    };
    assert_eq!(actual.jobs, reference.jobs);
    assert!(
        to_values(actual).into_iter().zip(to_values(reference)).all(is_within_tolerance),
        "{actual:?} {reference:?}"
    );
}

#[test]
#[ignore = "needs tests/system/run"]
fn classic_policies_match_reference_metrics() {
    for (policy, logs) in [("fcfs", &FCFS_REFERENCE[..]), ("easy", &EASY_REFERENCE[..])] {
        for &(log, reference) in logs.iter().filter(|entry| is_selected(entry.0)) {
            assert_within_tolerance(0.0, simulate_single_site(policy, log), reference);
        }
    }
    assert_within_tolerance(
        0.05,
        simulate_single_site("conservative", "kth-sp2"),
        CONSERVATIVE_REFERENCE,
    );
}

#[test]
#[ignore = "needs tests/system/run"]
fn default_policy_halves_slowdown_of_easy() {
    let slowdown_ratios = EASY_REFERENCE.into_iter().filter(|entry| is_selected(entry.0)).map(
        |(log, easy_metrics)| {
            let default_metrics = simulate_single_site("default", log);
            assert_eq!(default_metrics.jobs, easy_metrics.jobs);
            assert!(
                default_metrics.max_wait_s <= 1.5 * easy_metrics.max_wait_s,
                "{log}: {default_metrics:?}"
            );
            easy_metrics.mean_bounded_slowdown / default_metrics.mean_bounded_slowdown
        },
    );
    let slowdown_ratios: Vec<_> = slowdown_ratios.collect();
    let geometric_mean =
        slowdown_ratios.iter().product::<f64>().powf(1.0 / slowdown_ratios.len() as f64);
    assert!(
        geometric_mean >= 2.0 && slowdown_ratios.iter().all(|ratio| *ratio >= 1.25),
        "{slowdown_ratios:?}"
    );
}

#[test]
#[ignore = "needs tests/system/run"]
fn decentralized_grid_wait_is_comparable_to_central_scheduler() {
    for (grid, job_count, isolated_wait, central_wait) in
        GRID_REFERENCE.into_iter().filter(|entry| is_selected(entry.0))
    {
        let files = std::fs::read_dir(get_shared_path(&format!("traces/{grid}")))
            .expect("failed to list the trace directory");
        let mut traces: Vec<_> =
            files.map(|file| file.expect("failed to read a directory entry").path()).collect();
        traces.sort();
        let simulate_mean_wait = |options: &[&str]| {
            let metrics = run_simulation(options, &traces);
            assert_eq!(metrics.jobs, job_count);
            metrics.mean_wait_s
        };
        assert_eq!(simulate_mean_wait(&["--policy", "easy", "--isolated"]).round(), isolated_wait);
        assert!(simulate_mean_wait(&["--policy", "easy"]) <= 1.15 * central_wait, "{grid}");
        assert!(simulate_mean_wait(&["--policy", "default"]) < central_wait, "{grid}");
    }
}
