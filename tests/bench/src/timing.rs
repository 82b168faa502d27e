//! Helpers that measure time and memory.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::unistd::Pid;

use crate::interrupt;

pub fn measure_duration<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start_time = Instant::now();
    work().map(|_| start_time.elapsed())
}

/// Returns the median duration of up to `max_runs` runs. No run starts after `time_limit`, so slow
/// operations get fewer samples.
pub fn measure_median(
    max_runs: u32,
    time_limit: Duration,
    mut run: impl FnMut() -> Result<Duration>,
) -> Result<Duration> {
    let (start_time, mut durations) = (Instant::now(), Vec::new());
    while durations.len() < max_runs as usize && start_time.elapsed() < time_limit {
        interrupt::check_interrupted()?;
        durations.push(run()?);
    }
    Ok(compute_percentile(&mut durations, 50))
}

pub fn compute_percentile(durations: &mut [Duration], percent: usize) -> Duration {
    durations.sort();
    durations[(durations.len() * percent / 100).min(durations.len() - 1)]
}

pub fn to_milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Calls `work` for each number below `count`, on `thread_count` threads. Each thread has its own
/// state from `create_state`.
pub fn run_concurrently<State>(
    thread_count: usize,
    count: u32,
    create_state: impl Fn() -> Result<State> + Sync,
    work: impl Fn(&mut State, u32) -> Result<()> + Sync,
) -> Result<()> {
    let next_number = AtomicU32::new(0);
    let run_worker = || {
        let mut state = create_state()?;
        loop {
            interrupt::check_interrupted()?;
            match next_number.fetch_add(1, Ordering::Relaxed) {
                number if number < count => work(&mut state, number)?,
                _ => return Ok(()),
            }
        }
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..thread_count).map(|_| scope.spawn(run_worker)).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().map_err(|_| anyhow!("a worker thread panicked"))?
        })
    })
}

/// Returns the resident memory of process `pid` in MiB, or an error if it has exited.
pub fn read_resident_mib(pid: Pid) -> Result<f64> {
    let status = procfs::process::Process::new(pid.as_raw())?.status()?;
    Ok(status.vmrss.context("process status has no VmRSS field")? as f64 / 1024.0)
}
