//! Replays a real workload through `qsub`: each of four sites receives one quarter of the KTH SP2
//! log.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use hansa_system_tests::{ExecutionLog, get_shared_path, read_setting, wait_while_progressing};
use hansa_tests::json::Job;
use hansa_tests::{Grid, Site, TestCommand};

/// CPUs per node. Four nodes total the 100 processors of the logged system.
const NODE_CPUS: usize = 25;
/// Added to each runtime estimate, because process startup is not scaled with the trace's times.
const WALLTIME_MARGIN_SECS: u64 = 20;

/// One job of the trace, with times divided by `HANSA_TRACE_SPEED_UP`.
struct TraceRecord {
    submit_time: Duration,
    runtime: Duration,
    estimate: Duration,
    cpu_count: usize,
}

#[test]
#[ignore = "needs tests/system/run"]
fn every_job_runs_once_and_no_node_is_oversubscribed() {
    let jobs_per_site = read_setting("HANSA_TRACE_JOBS", 250);
    let grid = Grid::builder().with_sites(4).with_nodes(4).with_cpus(NODE_CPUS).start_grid();
    let execution_log = ExecutionLog::create_in_directory(grid.get_directory());

    let cpu_counts: BTreeMap<String, usize> = thread::scope(|scope| {
        let submitters = [0, 1, 2, 3].map(|number| {
            let (site, execution_log) = (grid.get_site(number + 1), &execution_log);
            scope.spawn(move || {
                submit_records(site, &read_trace_records(number, jobs_per_site), execution_log)
            })
        });
        submitters.into_iter().flat_map(|submitter| submitter.join().unwrap()).collect()
    });
    assert_eq!(cpu_counts.len(), 4 * jobs_per_site);
    let is_idle = |site: &Site| {
        site.build_hansa_command(&["jobs", "--json"]).parse_json_output::<Vec<Job>>().is_empty()
    };
    wait_while_progressing(
        "all jobs finish",
        || execution_log.get_size(),
        || grid.sites().iter().all(is_idle),
    );

    let executed_jobs = execution_log.verify_runs(NODE_CPUS);
    assert_eq!(
        executed_jobs.iter().map(|(id, cpus)| (id.clone(), cpus.len())).collect::<BTreeMap<_, _>>(),
        cpu_counts
    );
    let mut remote_count = 0;
    for site in grid.sites() {
        let jobs: Vec<Job> =
            site.build_hansa_command(&["jobs", "--all", "--json"]).parse_json_output();
        assert_eq!(jobs.len(), jobs_per_site);
        for job in jobs {
            assert_eq!((job.exit_status, job.run_count), (Some(0), 1), "{job:#?}");
            let executor = job.exec_site.unwrap();
            assert!(
                executed_jobs[&job.id].iter().all(|node| node.starts_with(&executor)),
                "{}",
                job.id
            );
            remote_count += usize::from(executor != site.name());
        }
    }
    println!("{} jobs ran, {remote_count} of them at a peer site", executed_jobs.len());
    assert!(remote_count > 0);
}

/// Submits each of `records` at its submit time, and returns each job's id and CPU count.
fn submit_records(
    site: &Site,
    records: &[TraceRecord],
    execution_log: &ExecutionLog,
) -> Vec<(String, usize)> {
    let start_time = Instant::now();
    let submit_record =
        |TraceRecord { submit_time, runtime, estimate, cpu_count }: &TraceRecord| {
            thread::sleep(submit_time.saturating_sub(start_time.elapsed()));
            let walltime = estimate.as_secs() + WALLTIME_MARGIN_SECS;
            let request = format!("select={cpu_count}:ncpus=1,walltime={walltime}");
            let script =
                execution_log.build_script(&format!("sleep {:.3}", runtime.as_secs_f64()), 0);
            (site.submit_job(&["-l", &request, "-j", "oe", "-o", "/dev/null"], &script), *cpu_count)
        };
    records.iter().map(submit_record).collect()
}

fn read_trace_records(quarter: usize, count: usize) -> Vec<TraceRecord> {
    let speed_up = read_setting("HANSA_TRACE_SPEED_UP", 10_000);
    let text = TestCommand::new("zcat")
        .arg(get_shared_path(&format!("traces/kth-x4/0{quarter}.swf.gz")))
        .expect_success();
    let parse_record = |line: &str| {
        // SWF uses -1 for an unknown value, which fails to parse as `u64`.
        let parse_field = |index| line.split_whitespace().nth(index)?.parse::<u64>().ok();
        let parse_time = |index| Some(Duration::from_secs(parse_field(index)?) / speed_up);
        let (estimate, cpu_count) = (parse_time(8)?, parse_field(7).or(parse_field(4))? as usize);
        Some(TraceRecord {
            submit_time: parse_time(1)?,
            runtime: parse_time(3)?.min(estimate),
            estimate,
            cpu_count,
        })
    };
    let records = text.lines().filter(|line| !line.starts_with(';')).filter_map(parse_record);
    records.filter(|record| (1..=4 * NODE_CPUS).contains(&record.cpu_count)).take(count).collect()
}
