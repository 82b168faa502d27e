//! Compares Hansa with other schedulers by taking the same measurements of each.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;

use crate::completion_pipe::CompletionPipe;
use crate::schedulers::{NODE_CPU_COUNT, SchedulerInstance, SchedulerUnderTest};
use crate::shell::{BackgroundProcess, capture_stdout, wait_until};
use crate::timing::{
    measure_duration, measure_median, read_resident_mib, run_concurrently, to_milliseconds,
};
use crate::{BenchArgs, report};

const SUBMITTER_COUNT: usize = 8;
const MAX_SAMPLING_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Metric {
    Submit,
    SubmitRate,
    Start,
    Jobs,
    Array,
    List,
    Status,
    Memory,
    Restart,
}

/// Measured values, each in the unit of its metric.
pub type Measurements = BTreeMap<Metric, f64>;

pub fn compare_schedulers(options: &BenchArgs) -> Result<()> {
    let (mut columns, mut failures) = (Vec::new(), Vec::new());
    for &scheduler in &options.contenders {
        let mut measurements = Measurements::new();
        // Measure each scheduler on a separate thread, because the thread may enter the scheduler's
        // network namespace.
        let measure = || measure_scheduler(scheduler, options, &mut measurements);
        let result = thread::scope(|scope| scope.spawn(measure).join());
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("the benchmark thread panicked")))
        {
            failures.push(format!("{}: {error:#}", scheduler.get_title()));
        }
        columns.push((scheduler, measurements));
    }
    println!("{}\n", report::format_comparison(&columns, options));
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

/// Inserts each result into `measurements` immediately, so that a failure loses only the later
/// metrics.
fn measure_scheduler(
    scheduler: SchedulerUnderTest,
    options: &BenchArgs,
    measurements: &mut Measurements,
) -> Result<()> {
    let dir = options.create_state_directory()?;
    let completion_pipe = CompletionPipe::create_fifo(dir.path().join("marks"))?;
    let barrier = CompletionPipe::create_fifo(dir.path().join("gate"))?;
    let instance = scheduler.start_instance(dir.path(), options)?;
    let script =
        instance.get_shell().write_script("job.sh", &completion_pipe.build_notify_script())?;
    let bench = BenchmarkRunner {
        instance: &*instance,
        options,
        completion_pipe,
        script,
        submitted_count: 0.into(),
    };

    let is_any_selected =
        |metrics: &[Metric]| metrics.iter().any(|metric| options.rows.contains(metric));
    let mut record_metric = |metric: Metric, measure: &dyn Fn() -> Result<f64>| -> Result<()> {
        if is_any_selected(&[metric]) {
            let value = measure().with_context(|| metric.format_title(options))?;
            eprintln!(
                "{}: {}: {}",
                scheduler.get_title(),
                metric.format_title(options),
                metric.format_value(value)
            );
            measurements.insert(metric, value);
        }
        Ok(())
    };

    // Run one job first to confirm that the node has joined.
    bench.measure_job_start()?;
    record_metric(Metric::Start, &|| bench.measure_median_ms(|| bench.measure_job_start()))?;
    record_metric(Metric::Jobs, &|| {
        bench.measure_throughput(options.jobs, || bench.submit_jobs(options.jobs))
    })?;
    record_metric(Metric::Array, &|| {
        bench.measure_throughput(options.tasks, || bench.submit_array(options.tasks, &bench.script))
    })?;

    if options
        .rows
        .iter()
        .all(|metric| [Metric::Start, Metric::Jobs, Metric::Array].contains(metric))
    {
        return Ok(());
    }

    // Fill the node, so that later jobs stay pending and do not compete with the timed commands for
    // CPU.
    bench.fill_node(&barrier)?;
    let mut submit_command = bench.build_submit_command("", &bench.script)?;
    let id = capture_stdout(&mut submit_command)?;
    bench.submitted_count.store(1, Ordering::Relaxed);
    record_metric(Metric::Submit, &|| {
        let mut submit_command = bench.build_submit_command("", &bench.script)?;
        bench.measure_median_ms(|| measure_duration(|| bench.run_submit(&mut submit_command)))
    })?;
    record_metric(Metric::SubmitRate, &|| {
        Ok(f64::from(options.jobs)
            / measure_duration(|| bench.submit_jobs(options.jobs))?.as_secs_f64())
    })?;

    if is_any_selected(&[Metric::List, Metric::Status, Metric::Memory, Metric::Restart]) {
        let pending_count = bench.submitted_count.load(Ordering::Relaxed);
        bench.submit_jobs(options.backlog.saturating_sub(pending_count))?;
    }
    let status_line = format!("{} {id}", instance.get_command_set().status);
    // Measure memory before the listing, whose buffers are not part of the cost of storing the
    // jobs.
    record_metric(Metric::Memory, &|| read_resident_mib(instance.get_server_pid()?))?;
    record_metric(Metric::Status, &|| {
        let mut status_command = instance.get_shell().parse_command_line(&status_line)?;
        bench.measure_median_ms(|| measure_duration(|| capture_stdout(&mut status_command)))
    })?;
    record_metric(Metric::List, &|| bench.measure_median_ms(|| bench.measure_listing()))?;
    record_metric(Metric::Restart, &|| Ok(to_milliseconds(bench.measure_restart(&status_line)?)))
}

struct BenchmarkRunner<'a> {
    instance: &'a dyn SchedulerInstance,
    options: &'a BenchArgs,
    completion_pipe: CompletionPipe,
    /// A job script that writes once to `completion_pipe`.
    script: PathBuf,
    submitted_count: AtomicU32,
}

impl BenchmarkRunner<'_> {
    fn build_submit_command(&self, option: &str, script: &Path) -> Result<Command> {
        let line = format!("{} {option}", self.instance.get_command_set().submit);
        let mut command = self.instance.get_shell().parse_command_line(&line)?;
        command.arg(script);
        Ok(command)
    }

    fn run_submit(&self, command: &mut Command) -> Result<()> {
        self.submitted_count.fetch_add(1, Ordering::Relaxed);
        capture_stdout(command).map(drop)
    }

    fn submit_array(&self, task_count: u32, script: &Path) -> Result<()> {
        let option = format!("{}1-{task_count}", self.instance.get_command_set().array);
        self.run_submit(&mut self.build_submit_command(&option, script)?)
    }

    fn submit_jobs(&self, count: u32) -> Result<()> {
        let build_command = || self.build_submit_command("", &self.script);
        run_concurrently(SUBMITTER_COUNT, count, build_command, |command, _| {
            self.run_submit(command)
        })
    }

    fn measure_job_start(&self) -> Result<Duration> {
        self.completion_pipe
            .measure_start_latency(&mut self.build_submit_command("", &self.script)?)
    }

    /// Returns jobs per second, measured from the first submit until `count` scripts have run.
    fn measure_throughput(&self, count: u32, submit: impl FnOnce() -> Result<()>) -> Result<f64> {
        let elapsed = measure_duration(|| {
            submit().and_then(|()| self.completion_pipe.wait_for_notifications(count))
        })?;
        Ok(f64::from(count) / elapsed.as_secs_f64())
    }

    fn fill_node(&self, barrier: &CompletionPipe) -> Result<()> {
        let body = format!(
            "{}\n{}",
            self.completion_pipe.build_notify_script(),
            barrier.build_blocking_script()
        );
        self.submit_array(
            NODE_CPU_COUNT,
            &self.instance.get_shell().write_script("fill.sh", &body)?,
        )?;
        self.completion_pipe.wait_for_notifications(NODE_CPU_COUNT)
    }

    fn measure_listing(&self) -> Result<Duration> {
        let mut list_command =
            self.instance.get_shell().parse_command_line(self.instance.get_command_set().list)?;
        let start_time = Instant::now();
        let listing = capture_stdout(&mut list_command)?;
        let (elapsed, line_count) = (start_time.elapsed(), listing.lines().count());
        ensure!(
            line_count >= self.options.backlog as usize,
            "the listing has only {line_count} lines"
        );
        Ok(elapsed)
    }

    /// Stops the server cleanly, then measures the time from its start to its first successful
    /// response to `status_command`.
    fn measure_restart(&self, status_command: &str) -> Result<Duration> {
        self.instance.stop_server()?;
        let mut server_command = self.instance.build_server_command()?;
        let mut probe_command = self.instance.get_shell().parse_command_line(status_command)?;

        let start_time = Instant::now();
        let _server = BackgroundProcess::spawn(&mut server_command)?;
        wait_until("the server responds", || {
            // A command that cannot connect may sleep before it retries, so replace it after a
            // short timeout.
            let probe_deadline =
                Instant::now() + Duration::from_millis(20) + start_time.elapsed() / 20;
            let (mut probe, mut exit_status) =
                (BackgroundProcess::spawn(&mut probe_command)?, None);
            wait_until("the status probe exits or times out", || {
                exit_status = probe.0.try_wait()?;
                Ok(exit_status.is_some() || Instant::now() > probe_deadline)
            })?;
            Ok(exit_status.is_some_and(|status| status.success()))
        })?;
        let elapsed = start_time.elapsed();
        self.measure_listing().context("jobs are missing from the listing after the restart")?;
        Ok(elapsed)
    }

    fn measure_median_ms(&self, run: impl FnMut() -> Result<Duration>) -> Result<f64> {
        measure_median(self.options.samples, MAX_SAMPLING_TIME, run).map(to_milliseconds)
    }
}
