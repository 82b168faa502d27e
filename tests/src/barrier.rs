//! A barrier that blocks jobs until the test releases them, so that tests do not depend on timing.

use std::fmt;
use std::path::PathBuf;

use crate::command::read_text;
use crate::wait_for_value;

/// `Display` renders shell code that records the job's id and then blocks until
/// [`JobBarrier::release_jobs`] is called.
pub struct JobBarrier {
    dir: PathBuf,
}

impl JobBarrier {
    pub fn new(dir: PathBuf) -> Self {
        std::fs::create_dir_all(&dir).expect("failed to create the barrier directory");
        std::fs::write(dir.join("shut"), "").expect("failed to create the barrier file");
        Self { dir }
    }

    pub fn release_jobs(&self) {
        std::fs::remove_file(self.dir.join("shut")).expect("failed to remove the barrier file");
    }

    /// Returns the job id of every attempt that has reached the barrier, in order. The jobs write
    /// this record themselves, so it counts starts independently of the server.
    pub fn read_arrived_job_ids(&self) -> Vec<String> {
        self.read_arrival_records().into_iter().map(|(id, _)| id).collect()
    }

    #[track_caller]
    pub fn wait_for_arrivals(&self, count: usize) -> Vec<String> {
        let description = format!("{count} jobs reach the barrier {}", self.dir.display());
        wait_for_value(&description, || {
            Some(self.read_arrived_job_ids()).filter(|ids| ids.len() >= count)
        })
    }

    /// Returns the process id of the shell of each attempt that has reached the barrier.
    pub fn read_shell_pids(&self) -> Vec<u32> {
        self.read_arrival_records().into_iter().map(|(_, pid)| pid).collect()
    }

    fn read_arrival_records(&self) -> Vec<(String, u32)> {
        let parse_record = |line: &str| {
            let (id, pid) = line.split_once(' ')?;
            Some((id.to_owned(), pid.parse().ok()?))
        };
        read_text(&self.dir.join("arrivals")).lines().filter_map(parse_record).collect()
    }
}

impl fmt::Display for JobBarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dir = self.dir.display();
        write!(f, "echo \"$PBS_JOBID $$\" >> '{dir}/arrivals'; ")?;
        write!(f, "while [ -e '{dir}/shut' ]; do sleep 0.1; done")
    }
}
