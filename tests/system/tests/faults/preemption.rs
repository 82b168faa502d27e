//! Local jobs preempt remote jobs in each of the three preemption modes while faults are injected.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use hansa_system_tests::Site;
use hansa_tests::json::Job;
use hansa_tests::wait_for_value;

/// For each executor site: its name, its preemption mode, and the event text of a job preempted
/// there.
pub const EXECUTOR_SITES: [(&str, &str, &str); 3] = [
    ("b", "suspend", "suspended by preemption at b"),
    ("c", "checkpoint", "at c it was checkpointed"),
    ("d", "requeue", "at d it was preempted"),
];
const STEP_COUNT: usize = 20;

/// Remote jobs that count to `STEP_COUNT`, and resume from the checkpointed count if there is one.
pub struct RemoteJobWorkload {
    dir: PathBuf,
}

impl RemoteJobWorkload {
    pub fn from_directory(dir: &Path) -> Self {
        Self { dir: dir.to_owned() }
    }

    /// Keeps four jobs queued at `origin`, and periodically submits a local job at each of
    /// `executors`, until `should_stop` returns true.
    pub fn submit_jobs_until(
        &self,
        origin: &Site,
        executors: &[Site],
        should_stop: impl Fn() -> bool,
    ) {
        // The lock is held while any process of the attempt is alive.
        let script = format!(
            r#"#!/bin/sh
            n=0; [ -z "$HANSA_RESTART_DIR" ] || n=$(cat "$HANSA_RESTART_DIR/n")
            trap 'echo $n >"$HANSA_CHECKPOINT_DIR/n"; : >"$HANSA_CHECKPOINT_DIR/done"; exit' USR1
            exec 9>"{dir}/$PBS_JOBID.lock"; flock -n 9 || echo twice >>"{dir}/$PBS_JOBID.runs"
            echo "$n" >>"{dir}/$PBS_JOBID.runs"
            while [ $n -lt {STEP_COUNT} ]; do sleep 0.1; n=$((n + 1)); done; echo "$PBS_JOBID""#,
            dir = self.dir.display()
        );
        for round in (0..).take_while(|_| !should_stop()) {
            let queued_jobs = origin.list_items::<Job>(&["jobs", "--state", "queued"]);
            for index in (0..4).skip(queued_jobs.map_or(4, |jobs| jobs.len())) {
                let sandbox = ["sandbox=HOME", "sandbox=PRIVATE"][index % 2];
                let options = ["-W", "checkpoint_signal=USR1", "-W", sandbox, "-l", "walltime=600"];
                origin.build_qsub_command(&options, &script).capture_output();
            }
            executors[round % executors.len()]
                .build_qsub_command(&["-q", "owners", "-N", "owner"], "#!/bin/sh\nsleep 0.3")
                .capture_output();
            thread::sleep(Duration::from_millis(300));
        }
    }

    pub fn has_seen_every_preempt_mode(&self, origin: &Site) -> bool {
        let jobs = origin.list_items::<Job>(&["jobs", "--all"]).unwrap_or_default();
        self.count_preemptions(&jobs).values().all(|count| *count > 0)
    }

    /// Asserts that every remote job succeeded, never had two concurrent attempts, and lost no
    /// checkpointed step.
    pub fn verify_results(&self, origin: &Site) {
        let jobs =
            wait_for_value("the site responds", || origin.list_items::<Job>(&["jobs", "--all"]));
        for job in &jobs {
            assert_eq!(job.exit_status, Some(0), "{job:#?}");
            assert_eq!(
                fs::read_to_string(&job.stdout)
                    .expect("failed to read the job's stdout file")
                    .trim(),
                job.id
            );
            let start_steps = self.read_start_steps(job);
            assert!(
                start_steps.is_sorted()
                    && (1..=job.run_count as usize).contains(&start_steps.len()),
                "{start_steps:?} {job:#?}"
            );
        }
        let counts = self.count_preemptions(&jobs);
        println!("of {} remote jobs: {counts:?}", jobs.len());
        assert!(counts.values().all(|count| *count > 0));
    }

    /// Returns the step at which each attempt of `job` started.
    fn read_start_steps(&self, job: &Job) -> Vec<usize> {
        let runs =
            fs::read_to_string(self.dir.join(format!("{}.runs", job.id))).unwrap_or_default();
        runs.lines()
            .map(|line| line.parse().unwrap_or_else(|_| panic!("{}: {runs}", job.id)))
            .collect()
    }

    fn count_preemptions(&self, jobs: &[Job]) -> BTreeMap<&str, usize> {
        let events = || jobs.iter().flat_map(|job| &job.events);
        let mode_counts = EXECUTOR_SITES.map(|(_, preempt_mode, event_text)| {
            (preempt_mode, events().filter(|event| event.text.contains(event_text)).count())
        });
        let restart_count =
            jobs.iter().flat_map(|job| self.read_start_steps(job)).filter(|step| *step > 0).count();
        mode_counts.into_iter().chain([("restart", restart_count)]).collect()
    }
}
