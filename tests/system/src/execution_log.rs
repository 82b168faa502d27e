//! A log that jobs write themselves to record when and where they ran, independently of the
//! scheduler.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// A single file that every job appends to, so its lines are in event order.
pub struct ExecutionLog {
    path: PathBuf,
}

impl ExecutionLog {
    pub fn create_in_directory(dir: &Path) -> Self {
        let path = dir.join("journal");
        fs::write(&path, "").expect("failed to create the execution log");
        Self { path }
    }

    /// Returns a script that logs its start, runs `body`, logs its end and exits with `code`.
    pub fn build_script(&self, body: &str, code: u8) -> String {
        let format_log_command =
            |event| format!("echo {event} \"$PBS_JOBID\" $nodes >> {:?}", self.path);
        let (start, end) = (format_log_command("start"), format_log_command("end"));
        format!("#!/bin/sh\nnodes=$(cat \"$PBS_NODEFILE\")\n{start}\n{body}\n{end}\nexit {code}\n")
    }

    /// Returns the log's size in bytes, which increases with each job start and end.
    pub fn get_size(&self) -> u64 {
        self.path.metadata().expect("failed to read the execution log").len()
    }

    /// Returns the nodes of each job that ran, with one entry per CPU.
    ///
    /// Panics unless each job started and ended exactly once and no node ever had more than
    /// `cpus_per_node` CPUs in use. Each chunk of a job must request one CPU.
    pub fn verify_runs(&self, cpus_per_node: usize) -> BTreeMap<String, Vec<String>> {
        let text = fs::read_to_string(&self.path).expect("failed to read the execution log");
        let (mut running_jobs, mut ended_jobs) = (BTreeMap::new(), BTreeMap::new());
        let mut used_cpus = BTreeMap::<&str, usize>::new();
        for line in text.lines() {
            let fields: Vec<_> = line.split(' ').collect();
            match fields.as_slice() {
                ["start", id, nodes @ ..] if !nodes.is_empty() => {
                    let is_first =
                        running_jobs.insert(*id, line).is_none() && !ended_jobs.contains_key(*id);
                    assert!(is_first, "{id} started twice");
                    for node in nodes {
                        *used_cpus.entry(node).or_default() += 1;
                    }
                    let is_within_capacity =
                        used_cpus.values().all(|count| *count <= cpus_per_node);
                    assert!(
                        is_within_capacity,
                        "{id} oversubscribed a node: {used_cpus:?} with {running_jobs:#?}"
                    );
                }
                ["end", id, nodes @ ..] if running_jobs.remove(id).is_some() => {
                    for node in nodes {
                        *used_cpus.entry(node).or_default() -= 1;
                    }
                    ended_jobs.insert(
                        id.to_string(),
                        nodes.iter().map(|node| node.to_string()).collect(),
                    );
                }
                _ => panic!("unexpected execution log line {line:?}"),
            }
        }
        assert!(running_jobs.is_empty(), "jobs started but never ended: {running_jobs:#?}");
        ended_jobs
    }
}
