//! Generates a continuous mixed workload and verifies its results.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, iter, thread};

use hansa_tests::json::Job;
use hansa_tests::{wait_for_value, wait_until};

use crate::{ExecutionLog, Site};

/// Number of additional submitter threads at the first site. They overload it so that its jobs run
/// at peers.
const EXTRA_SUBMITTER_COUNT: usize = 5;

/// Results of a verified workload, in which no job was lost or duplicated.
pub struct LoadResult {
    /// Job count per route, keyed by "ORIGIN to EXECUTOR".
    pub routes: BTreeMap<String, usize>,
    /// Jobs that ended without running because their agent was killed during launch.
    pub in_doubt_job_ids: Vec<String>,
}

pub struct LoadGenerator {
    pub execution_log: ExecutionLog,
    job_count: usize,
    next_serial: AtomicUsize,
    /// The id that `qsub` printed for each serial number.
    acknowledged_ids: Mutex<BTreeMap<usize, String>>,
}

impl LoadGenerator {
    pub fn new(dir: &Path, job_count: usize) -> Self {
        Self {
            execution_log: ExecutionLog::create_in_directory(dir),
            job_count,
            next_serial: 0.into(),
            acknowledged_ids: Mutex::default(),
        }
    }

    pub fn get_acknowledged_count(&self) -> usize {
        self.acknowledged_ids.lock().expect("mutex is poisoned").len()
    }

    /// Submits jobs until `job_count` are acknowledged. Pauses while the acknowledged count has
    /// reached `allowed_count`.
    pub fn submit_all(&self, sites: &[Site], allowed_count: &AtomicUsize) {
        let get_acknowledged_count = || self.get_acknowledged_count();
        let submit_at = |site: &Site| {
            while get_acknowledged_count() < self.job_count {
                wait_until("more submits are allowed", || {
                    get_acknowledged_count() < allowed_count.load(Ordering::Relaxed)
                        || get_acknowledged_count() >= self.job_count
                });
                wait_until(&format!("{} accepts a job", site.name), || self.submit_job(site));
            }
        };
        thread::scope(|scope| {
            for site in iter::repeat_n(&sites[0], EXTRA_SUBMITTER_COUNT).chain(sites) {
                scope.spawn(|| submit_at(site));
            }
        });
    }

    /// Submits one job and returns whether it was acknowledged. A failed submit may still have
    /// created its job, so serial numbers are never reused.
    fn submit_job(&self, site: &Site) -> bool {
        let serial = self.next_serial.fetch_add(1, Ordering::Relaxed);
        let name = format!("load{serial}");
        let rerunnable = if serial.is_multiple_of(2) { "y" } else { "n" };
        let mut options = vec!["-N", &name, "-r", rerunnable, "-j", "oe", "-l", "walltime=600"];
        match serial % 50 {
            0 => options.extend(["-J", "1-10"]),
            // The output of a job with a private sandbox is staged out to the origin.
            1..6 => options.extend(["-W", "sandbox=PRIVATE"]),
            6 => options.extend(["-l", "select=4:ncpus=1"]),
            _ => {}
        }
        let seconds = if serial.is_multiple_of(97) { 5.0 } else { (serial % 7) as f64 / 20.0 };
        let body = format!("echo \"$PBS_JOBID\"; sleep {seconds}");
        let output = site
            .build_qsub_command(
                &options,
                &self.execution_log.build_script(&body, get_expected_exit_code(serial)),
            )
            .capture_output();
        if output.code == Some(0) {
            self.acknowledged_ids
                .lock()
                .expect("mutex is poisoned")
                .insert(serial, output.stdout.trim().into());
        }
        output.code == Some(0)
    }

    /// Asserts that each origin's job records match the execution log.
    pub fn verify_results(self, sites: &[Site], node_cpus: usize) -> LoadResult {
        let mut executed_jobs = self.execution_log.verify_runs(node_cpus);
        let mut acknowledged_ids = self.acknowledged_ids.into_inner().expect("mutex is poisoned");
        let (attempted_count, acknowledged_count) =
            (self.next_serial.into_inner(), acknowledged_ids.len());
        println!(
            "{acknowledged_count} of {attempted_count} submits were acknowledged; {} jobs and tasks ran",
            executed_jobs.len()
        );
        let (mut serials, mut routes) = (BTreeSet::new(), BTreeMap::<_, usize>::new());
        let mut in_doubt_job_ids = Vec::new();
        for site in sites {
            let list_command = ["jobs", "--all", "--tasks"];
            for job in wait_for_value("the site responds", || site.list_items::<Job>(&list_command))
            {
                let Some(serial) = job.name.strip_prefix("load") else { continue };
                let serial: usize =
                    serial.parse().expect("the job name must end in a serial number");
                if job.tasks.is_some() || !job.id.contains('[') {
                    assert!(serials.insert(serial), "one submit created two jobs: {job:#?}");
                    assert!(
                        acknowledged_ids.remove(&serial).is_none_or(|id| id == job.id),
                        "{job:#?}"
                    );
                }
                if let Some(tasks) = job.tasks {
                    assert_eq!(tasks.done, 10, "{job:#?}");
                    continue;
                }
                if !executed_jobs.contains_key(&job.id) && is_in_doubt(&job) {
                    in_doubt_job_ids.push(job.id);
                    continue;
                }
                let nodes = executed_jobs
                    .remove(&job.id)
                    .unwrap_or_else(|| panic!("job is not in the execution log: {job:#?}"));
                let (executor, _) =
                    nodes[0].split_once('-').expect("the node name must start with the site name");
                let reported = (job.exit_status, job.exec_site.as_deref());
                assert_eq!(
                    reported,
                    (Some(get_expected_exit_code(serial).into()), Some(executor)),
                    "{job:#?}"
                );
                let output = fs::read_to_string(&job.stdout).unwrap_or_default();
                assert_eq!(output.trim(), job.id, "{job:#?}");
                *routes.entry(format!("{} to {executor}", site.name)).or_default() += 1;
            }
        }
        assert!(acknowledged_ids.is_empty(), "acknowledged jobs were lost: {acknowledged_ids:?}");
        assert!(
            executed_jobs.is_empty(),
            "executed jobs are unknown to their origin: {executed_jobs:?}"
        );
        println!(
            "{routes:?}\nnot run because the agent was killed during launch: {in_doubt_job_ids:?}"
        );
        LoadResult { routes, in_doubt_job_ids }
    }
}

/// Returns whether `job` ended as lost because its start is in doubt. An agent that is killed just
/// after it syncs a launch's start intent cannot determine whether the job started, so a
/// non-rerunnable job is reported as lost.
fn is_in_doubt(job: &Job) -> bool {
    let has_lost_comment = job
        .comment
        .as_deref()
        .is_some_and(|comment| comment.ends_with("the supervisor has no record of the launch"));
    has_lost_comment && !job.rerunnable && job.exit_status == Some(-4)
}

fn get_expected_exit_code(serial: usize) -> u8 {
    (serial % 5) as u8
}
