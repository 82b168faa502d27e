//! A named pipe to which jobs write when they run, so that the benchmark need not poll the
//! scheduler.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::Mode;

use crate::interrupt;
use crate::shell::{BackgroundProcess, PROGRESS_TIMEOUT};

pub struct CompletionPipe {
    path: PathBuf,
    /// Opened for reading and writing, so that a job's `open` never blocks.
    file: File,
}

impl CompletionPipe {
    pub fn create_fifo(path: PathBuf) -> Result<Self> {
        nix::unistd::mkfifo(&path, Mode::S_IRWXU)?;
        Ok(Self { file: File::options().read(true).write(true).open(&path)?, path })
    }

    /// Returns shell code that writes one byte to the pipe without starting a process.
    pub fn build_notify_script(&self) -> String {
        format!("echo > '{}'", self.path.display())
    }

    /// Returns shell code that blocks until this pipe is dropped.
    pub fn build_blocking_script(&self) -> String {
        format!("read -r _ < '{}'", self.path.display())
    }

    /// Measures the time from spawning `submit_command` until its job writes to the pipe.
    pub fn measure_start_latency(&self, submit_command: &mut Command) -> Result<Duration> {
        // Wait until the previous job is cleaned up and HyperQueue's 20 ms scheduling interval has
        // elapsed.
        thread::sleep(Duration::from_millis(60));
        let start_time = Instant::now();
        let mut submit_process = BackgroundProcess::spawn(submit_command)?;
        self.wait_for_notifications(1)?;
        let elapsed = start_time.elapsed();
        ensure!(submit_process.0.wait()?.success(), "submit_command exited with a nonzero status");
        Ok(elapsed)
    }

    pub fn wait_for_notifications(&self, count: u32) -> Result<()> {
        let mut buffer = vec![0; count as usize];
        let (mut received_count, mut last_receive_time) = (0, Instant::now());
        while received_count < buffer.len() {
            let mut readable = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
            if poll(&mut readable, 200u8)? > 0 {
                received_count += (&self.file).read(&mut buffer[received_count..])?;
                last_receive_time = Instant::now();
            }
            interrupt::check_interrupted()?;
            ensure!(
                last_receive_time.elapsed() < PROGRESS_TIMEOUT,
                "only {received_count} of {count} jobs ran"
            );
        }
        Ok(())
    }
}
