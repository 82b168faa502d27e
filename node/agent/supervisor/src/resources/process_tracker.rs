//! Tracks all processes of one job, with or without a cgroup.
//!
//! Without a cgroup, the job's first process is a subreaper, so the job is one process tree while
//! that process lives. Processes that outlive it are reparented to the supervisor and identified by
//! session or by cookie.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::Duration;
use std::{io, thread};

use hansa_agent_system::clock;
use hansa_agent_system::lock::LockExt;
use hansa_model::{ByteSize, DurationMs, ResourceUsage};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getsid};
use procfs::process::{Process, all_processes};

use super::cgroup::{Cgroups, parse_pids};

pub const COOKIE_VARIABLE: &str = "PBS_JOBCOOKIE";
/// Maximum time to wait for killed processes to exit. A process blocked in the kernel runs no more
/// user code.
const KILL_TIMEOUT: DurationMs = DurationMs::from_secs(5);

/// The processes reparented to the supervisor: the children of its main thread.
pub struct Subreaper {
    children: File,
    /// The session ids of each active job, keyed by cookie.
    sessions: Mutex<BTreeMap<String, Vec<Pid>>>,
}

impl Subreaper {
    pub fn open() -> io::Result<Self> {
        let children = File::open(format!("/proc/self/task/{}/children", getpid()))?;
        Ok(Self { children, sessions: Mutex::default() })
    }

    /// Reaps the children that have exited, and returns the remaining ones.
    pub fn reap_children(&self) -> Vec<Pid> {
        let (mut listing, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(count @ 1..) = self.children.read_at(&mut buffer, listing.len() as u64) {
            listing.extend(&buffer[..count]);
        }
        let is_alive =
            |pid: &Pid| waitpid(*pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive);
        parse_pids(&String::from_utf8_lossy(&listing)).filter(is_alive).collect()
    }

    /// Returns the cookie of the active job that `orphan` belongs to.
    fn find_job_cookie(&self, orphan: Pid) -> Option<String> {
        let (session, cookie) = (getsid(Some(orphan)).ok()?, read_cookie(orphan));
        let sessions_by_cookie = self.sessions.lock_ignoring_poison();
        let by_session =
            sessions_by_cookie.iter().find(|(_, sessions)| sessions.contains(&session));
        by_session
            .map(|entry| entry.0.clone())
            .or(cookie.filter(|value| sessions_by_cookie.contains_key(value)))
    }
}

pub struct ProcessTracker {
    pub cookie: String,
    pub cgroup: Option<Cgroups>,
    subreaper: &'static Subreaper,
    /// The processes that the supervisor started and has not yet reaped.
    root_pids: Mutex<Vec<Pid>>,
}

impl ProcessTracker {
    pub fn new(cookie: String, cgroup: Option<Cgroups>, subreaper: &'static Subreaper) -> Self {
        subreaper.sessions.lock_ignoring_poison().insert(cookie.clone(), Vec::new());
        Self { cookie, cgroup, subreaper, root_pids: Mutex::default() }
    }

    pub fn add_root_process(&self, root_pid: Pid) {
        self.root_pids.lock_ignoring_poison().push(root_pid);
        self.subreaper
            .sessions
            .lock_ignoring_poison()
            .entry(self.cookie.clone())
            .or_default()
            .push(root_pid);
    }

    /// Stops tracking `root_pid`. Must be called before the process is reaped, after which its pid
    /// may be reused.
    pub fn remove_root_process(&self, root_pid: Pid) {
        self.root_pids.lock_ignoring_poison().retain(|pid| *pid != root_pid);
    }

    pub fn list_pids(&self) -> Vec<Pid> {
        self.collect_pids(false)
    }

    fn collect_pids(&self, include_unowned: bool) -> Vec<Pid> {
        if let Some(cgroup) = &self.cgroup {
            return cgroup.list_pids();
        }
        let mut job_pids = self.root_pids.lock_ignoring_poison().clone();
        let belongs_to_job = |orphan: &Pid| {
            self.subreaper
                .find_job_cookie(*orphan)
                .map_or(include_unowned, |cookie| cookie == self.cookie)
        };
        job_pids.extend(self.subreaper.reap_children().into_iter().filter(belongs_to_job));
        let mut next_index = 0;
        while let Some(&parent) = job_pids.get(next_index) {
            job_pids.extend(list_children(parent));
            next_index += 1;
        }
        job_pids
    }

    pub fn signal_processes(&self, signal_number: u8) {
        for pid in self.list_pids() {
            send_signal(pid, signal_number);
        }
    }

    /// Sends `signal` only to processes that handle it, since it would kill the others. Returns
    /// whether any was signalled.
    pub fn signal_handling_processes(&self, signal: Signal) -> bool {
        // With an EXIT trap, bash catches every fatal signal and then terminates. Such a shell is
        // therefore signalled only if no other process handles the signal.
        let is_bash_with_exit_trap = |pid: &Pid| {
            let program = open_process(*pid).and_then(|process| process.exe().ok());
            program.is_some_and(|path| path.ends_with("bash"))
                && has_signal_handler(*pid, Signal::SIGVTALRM)
        };
        let handlers = self.list_pids().into_iter().filter(|pid| has_signal_handler(*pid, signal));
        let (trapping_shells, real_handlers): (Vec<Pid>, Vec<Pid>) =
            handlers.partition(is_bash_with_exit_trap);
        let targets = if real_handlers.is_empty() { trapping_shells } else { real_handlers };
        targets.into_iter().filter(|pid| kill(*pid, signal).is_ok()).count() > 0
    }

    /// Sends SIGSTOP to parents first, so that no shell sees its child stop. Repeats for processes
    /// forked meanwhile.
    pub fn suspend_processes(&self) {
        let mut stopped = BTreeSet::new();
        let mut stop_new = || {
            let new_pids = self.list_pids().into_iter().filter(|pid| stopped.insert(*pid));
            new_pids.inspect(|pid| _ = kill(*pid, Signal::SIGSTOP)).count()
        };
        while stop_new() > 0 {}
    }

    pub fn resume_processes(&self) {
        for pid in self.list_pids().into_iter().rev() {
            _ = kill(pid, Signal::SIGCONT);
        }
    }

    /// Kills all processes and returns whether they exited. Includes orphans that belong to no
    /// active job, since those can only come from a job that is ending.
    pub fn kill_processes(&self) -> bool {
        let all_exited = kill_all_processes(|| self.collect_pids(true));
        if self.cgroup.is_some() {
            self.subreaper.reap_children();
        }
        all_exited
    }

    /// Returns the resource usage so far. Without a cgroup, it covers only the live processes and
    /// their reaped children.
    pub fn read_usage(&self) -> ResourceUsage {
        if let Some(cgroup) = &self.cgroup {
            return cgroup.read_usage();
        }
        let (mut ticks, mut pages) = (0, 0);
        for stat in self.list_pids().into_iter().filter_map(|pid| open_process(pid)?.stat().ok()) {
            ticks += stat.utime + stat.stime + (stat.cutime + stat.cstime).unsigned_abs();
            pages += stat.rss;
        }
        ResourceUsage {
            walltime: DurationMs::ZERO,
            cpu_time: DurationMs(ticks * 1000 / procfs::ticks_per_second()),
            peak_mem: ByteSize(pages).saturating_mul(procfs::page_size()),
        }
    }
}

impl Drop for ProcessTracker {
    fn drop(&mut self) {
        self.subreaper.sessions.lock_ignoring_poison().remove(&self.cookie);
    }
}

/// Opens the procfs entry of `pid`. Returns `None` if the process has exited.
fn open_process(pid: Pid) -> Option<Process> {
    Process::new(pid.as_raw()).ok()
}

fn list_children(parent: Pid) -> Vec<Pid> {
    let Some(Ok(threads)) = open_process(parent).map(|process| process.tasks()) else {
        return Vec::new();
    };
    let children = threads.flatten().flat_map(|thread| thread.children().unwrap_or_default());
    children.map(|pid| Pid::from_raw(pid.cast_signed())).collect()
}

fn has_signal_handler(pid: Pid, signal: Signal) -> bool {
    let status = open_process(pid).and_then(|process| process.status().ok());
    status.is_some_and(|status| status.sigcgt >> (signal as u8 - 1) & 1 == 1)
}

/// Sends `signal_number` to `pid`. Takes a number because `Signal` has no real-time signals.
pub fn send_signal(pid: Pid, signal_number: u8) {
    // SAFETY: `kill` takes only integers.
    unsafe { libc::kill(pid.as_raw(), signal_number.into()) };
}

fn read_cookie(pid: Pid) -> Option<String> {
    let mut environment = open_process(pid)?.environ().ok()?;
    environment.remove(OsStr::new(COOKIE_VARIABLE))?.into_string().ok()
}

/// Finds every process on the host whose environment has one of `cookies`.
pub fn find_processes_by_cookie(cookies: &BTreeSet<String>) -> Vec<Pid> {
    let processes = all_processes().into_iter().flatten().flatten();
    processes
        .map(|process| Pid::from_raw(process.pid))
        .filter(|pid| read_cookie(*pid).is_some_and(|cookie| cookies.contains(&cookie)))
        .collect()
}

/// Kills the processes from `list_pids` until none is left. Returns false after `KILL_TIMEOUT`.
pub fn kill_all_processes(list_pids: impl Fn() -> Vec<Pid>) -> bool {
    let (deadline, mut delay) =
        (clock::read_monotonic() + KILL_TIMEOUT, Duration::from_micros(200));
    while list_pids().into_iter().filter(|pid| kill(*pid, Signal::SIGKILL).is_ok()).count() > 0 {
        if clock::read_monotonic() > deadline {
            return false;
        }
        thread::sleep(delay);
        delay = (delay * 2).min(Duration::from_millis(50));
    }
    true
}
