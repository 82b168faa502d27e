//! Determines whether the process that opened a command connection belongs to a job.
//!
//! The supervisor is a subreaper, so it remains an ancestor of every process of its jobs.

use std::ffi::OsStr;

use hansa_api::SUPERVISOR_PROCESS_NAME;
use hansa_model::{CallerProcess, JobRef};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use procfs::process::Process;
use tokio::net::UnixStream;

/// The number of ancestors after which a process is treated as part of a job.
const MAX_ANCESTORS: usize = 1024;

pub async fn inspect_caller_process(stream: &UnixStream) -> CallerProcess {
    // The pid is 0 if the process is in an outer pid namespace.
    let Some(pid @ 1..) = stream.peer_cred().ok().and_then(|credentials| credentials.pid()) else {
        return CallerProcess::Hidden;
    };
    // Reading another process's environment can block on that process's memory.
    let inspection = tokio::task::spawn_blocking(move || inspect_ancestors(pid));
    inspection.await.unwrap_or(CallerProcess::InJob(None))
}

fn inspect_ancestors(caller_pid: i32) -> CallerProcess {
    let mut pid = caller_pid;
    for _ in 0..MAX_ANCESTORS {
        let Ok(stat) = Process::new(pid).and_then(|process| process.stat()) else {
            // A job's process must not evade the inspection by exiting.
            let has_exited = kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH);
            return if has_exited { CallerProcess::InJob(None) } else { CallerProcess::Hidden };
        };
        if stat.comm.as_bytes() == SUPERVISOR_PROCESS_NAME.to_bytes() {
            break;
        }
        if stat.ppid <= 1 {
            return CallerProcess::OutsideJob;
        }
        pid = stat.ppid;
    }
    CallerProcess::InJob(read_job_id(caller_pid))
}

fn read_job_id(pid: i32) -> Option<JobRef> {
    let environment = Process::new(pid).ok()?.environ().ok()?;
    environment.get(OsStr::new("PBS_JOBID"))?.to_str()?.parse().ok()
}
