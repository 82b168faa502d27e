//! Tests with small logs whose schedules can be computed by hand.

#![allow(clippy::unwrap_used)]

use std::io::Write;

use flate2::write::GzEncoder;
use hansa_replay::{ReplayError, ReplayOptions, ReplayReport, Workload, replay_workloads};

/// Submit time, runtime, processor count, walltime estimate and user id.
type SwfJob = (u32, u32, u32, u32, u32);

/// For four CPUs: a running job, a 3-CPU job, a 4-CPU job, a long job and a short job.
const BACKFILL_JOBS: [SwfJob; 5] = [
    (0, 100, 2, 100, 1),
    (1, 100, 3, 100, 2),
    (2, 100, 4, 100, 3),
    (3, 300, 1, 300, 4),
    (4, 50, 1, 50, 5),
];

fn format_log(jobs: &[SwfJob]) -> String {
    let format_line = |&(submit, runtime, cpu_count, estimate, user): &SwfJob| {
        format!(
            "1 {submit} -1 {runtime} {cpu_count} -1 -1 {cpu_count} {estimate} -1 1 {user} 1 -1 -1 -1 -1 -1\n"
        )
    };
    jobs.iter().map(format_line).fold("; MaxProcs: 4\n".into(), |log: String, line| log + &line)
}

fn load_workload(name: &str, bytes: impl AsRef<[u8]>) -> Result<Workload, ReplayError> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), bytes).unwrap();
    Workload::from_swf(&directory.path().join(name))
}

fn run_replay(policy: &str, bytes: impl AsRef<[u8]>) -> ReplayReport {
    let (workloads, policy) =
        (vec![load_workload("a.swf", bytes).unwrap()], policy.parse().unwrap());
    replay_workloads(&ReplayOptions { workloads, policy, ..ReplayOptions::default() }, |_, _| {})
        .unwrap()
}

#[test]
fn each_policy_produces_expected_wait_times() {
    for (policy, waits) in [
        ("fcfs", [0, 99, 198, 297, 296]),
        ("easy", [0, 99, 301, 0, 0]),
        ("conservative", [0, 99, 198, 297, 0]),
    ] {
        let metrics = run_replay(policy, format_log(&BACKFILL_JOBS)).grid;
        assert_eq!(metrics.mean_wait_s, f64::from(waits.iter().sum::<u32>()) / 5.0, "{policy}");
        assert_eq!(metrics.max_wait_s, f64::from(waits.into_iter().max().unwrap()), "{policy}");
    }
    let easy = run_replay("easy", format_log(&BACKFILL_JOBS)).grid;
    assert_eq!((easy.jobs, easy.utilisation), (5, 1250.0 / (4.0 * 403.0)));
    assert!((easy.mean_bounded_slowdown - 1.8).abs() < 1e-9);
}

#[test]
fn log_encoding_and_formatting_do_not_affect_metrics() {
    let clean = format_log(&BACKFILL_JOBS);
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(clean.as_bytes()).unwrap();
    let variants: [Vec<u8>; 7] = [
        gzip.finish().unwrap(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n").replace(' ', "\t")).into(),
        clean.replace(" 100 ", " 100.00 ").replace("-1\n", "-1 7 extra\n").into(),
        clean.lines().rev().collect::<Vec<_>>().join("\n").into(),
        clean.replace("; MaxProcs: 4\n", "").into(),
        clean.replace("; MaxProcs: 4", ";maxprocs :4 (two nodes)").into(),
        [b"; Acknowledge: Lars Malinowsky, h\xf6gskolan\n", clean.as_bytes()].concat(),
    ];
    let expected = run_replay("easy", &clean).grid;
    for variant in &variants {
        assert_eq!(run_replay("easy", variant).grid, expected);
    }
}

#[test]
fn dropped_records_are_counted_by_cause() {
    let invalid_jobs =
        [(0, 0, 1, 9, 1), (0, 0, 1, 9, 1), (0, 9, 0, 9, 1), (0, 9, 1, 0, 1), (0, 9, 5, 9, 1)];
    let report =
        run_replay("easy", format_log(&invalid_jobs) + "1 0 -1 20 1 -1 -1 -1 10\nthe end\n");
    let dropped: Vec<_> = report.sites[0].dropped.iter().map(ToString::to_string).collect();
    let expected = [
        "dropped 2: no runtime (first: line 2)",
        "dropped 1: no processors (first: line 4)",
        "dropped 1: no estimate (first: line 5)",
        "dropped 1: not a record of nine or more numbers (first: line 8)",
        "dropped 1: wider than the machine (first: line 6)",
    ];
    assert_eq!(dropped, expected);
    assert_eq!((report.grid.jobs, report.grid.dropped_jobs, report.span_s), (1, 6, 10.0));
    let error = load_workload("notes.txt", "nothing here\n").unwrap_err().to_string();
    assert!(error.starts_with("notes.txt has no job to replay; dropped 1"), "{error}");
}

#[test]
fn full_site_runs_jobs_at_idle_peer_unless_isolated() {
    let run_grid_replay = |isolated| {
        let busy =
            load_workload("<b>.swf", format_log(&[(0, 100, 4, 100, 1), (10, 100, 4, 100, 1)]))
                .unwrap();
        let idle = load_workload("idle.swf", format_log(&[(500, 10, 1, 10, 1)])).unwrap();
        let mut last_progress = (0, 0);
        let options =
            ReplayOptions { workloads: vec![busy, idle], isolated, ..ReplayOptions::default() };
        let report =
            replay_workloads(&options, |done, total| last_progress = (done, total)).unwrap();
        assert_eq!(last_progress, (3, 3));
        report
    };
    assert_eq!(run_grid_replay(true).grid.max_wait_s, 90.0);
    let report = run_grid_replay(false);
    assert_eq!((report.grid.max_wait_s, report.sites[0].metrics.ran_elsewhere), (0.15, 1));
    let page = report.to_html();
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>") && !page.contains("NaN"));
}

#[test]
fn policy_file_is_applied_and_rejected_jobs_are_reported() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("site.toml");
    let policy = "default_queue = 'batch'
                  queues.batch.max.walltime = 200
                  users.single_user = 'ann'
                  limits = [{ user = 'u3', max.ncpus = 1 }]";
    std::fs::write(&path, policy).unwrap();
    let report = run_replay(path.to_str().unwrap(), format_log(&BACKFILL_JOBS));
    let causes: Vec<_> =
        report.sites[0].dropped.iter().map(|dropped| (&*dropped.cause, dropped.count)).collect();
    assert_eq!((report.grid.jobs, causes), (3, vec![("refused at submit", 2)]));
}
