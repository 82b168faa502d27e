//! `hansa demo`: a walkthrough on a temporary grid. Every table shows data reported by the sites.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hansa_api::{JobAction, SOCKET_VARIABLE};
use hansa_model::{JobRef, SiteName};
use hansa_views::{Job, JobState, StartKind};
use nix::sys::signal::{SigHandler, Signal, signal};

use super::grid::{Grid, TopologyOptions};
use super::setup;
use crate::output::{format_optional, format_table, format_variant, print_line};

/// A job script that runs until the walkthrough removes the file named after the job.
const BLOCKING_SCRIPT: &str = "#!/bin/sh
while [ -e \"$PBS_O_WORKDIR/$PBS_JOBNAME\" ]; do sleep 0.1; done
echo \"hello from $(head -n 1 \"$PBS_NODEFILE\")\"
";

const PROGRESS_SCRIPT: &str = "#!/bin/sh
for step in $(seq \"$STEPS\"); do echo \"step $step of $STEPS\"; sleep 1; done
";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn handle_interrupt(_: i32) {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

pub fn run_walkthrough(keep: bool) -> Result<()> {
    for termination_signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(termination_signal, SigHandler::Handler(handle_interrupt)) }?;
    }
    let started_at = Instant::now();
    let directory = tempfile::Builder::new().prefix("hansa-demo-").tempdir()?;
    let mut grid = Grid::open_or_create(directory.path(), &TopologyOptions::new_for_walkthrough())?;
    let result =
        setup::start_grid(&mut grid).and_then(|()| Walkthrough::new(&grid)?.run_scenarios(keep));
    if keep && result.is_ok() {
        _ = directory.keep();
        return print_line(format!("\n{}", super::format_instructions(&grid)?));
    }
    setup::stop_grid(&grid)?;
    check_not_interrupted().and(result)?;
    print_line(format!(
        "\nDone in {:.1} s, and every process has stopped. To look around in the dashboard:\n   \
         hansa demo --keep",
        started_at.elapsed().as_secs_f64()
    ))
}

fn check_not_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted; every process has stopped");
    Ok(())
}

struct Walkthrough<'a> {
    grid: &'a Grid,
    work_directory: PathBuf,
}

impl<'a> Walkthrough<'a> {
    fn new(grid: &'a Grid) -> Result<Self> {
        let work_directory = grid.directory().join("work");
        fs::create_dir(&work_directory)?;
        fs::write(work_directory.join("job.sh"), BLOCKING_SCRIPT)?;
        Ok(Self { grid, work_directory })
    }

    fn run_scenarios(&self, keep: bool) -> Result<()> {
        let [site1, site2, site3] = &self.grid.list_sites()[..] else {
            anyhow::bail!("the walkthrough requires exactly three sites");
        };
        print_line("Three paired sites are up on this machine, each with two nodes of 4 CPUs.")?;
        print_line(format!("Watch them at {}", super::create_dashboard_link(self.grid)?))?;
        let local_jobs = self.demonstrate_remote_execution(site1)?;
        self.demonstrate_backfill(site2)?;
        self.demonstrate_maintenance_deadline(site3)?;
        self.demonstrate_admin_slot(site1)?;
        self.finish_jobs(&local_jobs)?;
        if keep { self.submit_sample_workload(site1) } else { Ok(()) }
    }

    /// Submits about 15 minutes of work, more than the grid can run concurrently.
    fn submit_sample_workload(&self, site: &SiteName) -> Result<()> {
        fs::write(self.work_directory.join("steps.sh"), PROGRESS_SCRIPT)?;
        for options in [
            "-N assemble -l select=2:ncpus=3,walltime=10:00 -v STEPS=480",
            "-N fold -J 1-12 -l ncpus=2,walltime=6:00 -v STEPS=240",
            "-N align -J 1-60 -l ncpus=1,walltime=3:00 -v STEPS=100",
            "-N simulate -l select=2:ncpus=4,walltime=8:00 -v STEPS=300",
        ] {
            self.run_program(site, "qsub", &format!("{options} steps.sh"))?;
        }
        Ok(())
    }

    fn demonstrate_remote_execution(&self, site: &SiteName) -> Result<Vec<DemoJob>> {
        print_line(
            "\n1. site1 is full, so its jobs run at the other sites. Their output comes home.",
        )?;
        let submit_local =
            |name| self.submit_job(site, name, "-q local -l ncpus=4,walltime=1:00:00");
        let local_jobs = [submit_local("resident-1")?, submit_local("resident-2")?];
        self.wait_until_started(&local_jobs)?;
        let names = ["traveller-1", "traveller-2", "traveller-3", "traveller-4"];
        let submit = |name| self.submit_job(site, name, "-q grid -l ncpus=4,walltime=10:00");
        let remote_jobs = names.into_iter().map(submit).collect::<Result<Vec<_>>>()?;
        self.wait_until_started(&remote_jobs)?;
        let mut jobs = self.get_job_statuses(&local_jobs)?;
        jobs.extend(self.finish_jobs(&remote_jobs)?);
        print_jobs(&jobs, |job| match job.exit_status {
            Some(code) => {
                Ok(format!("exit {code}: {}", fs::read_to_string(&job.stdout)?.trim_end()))
            }
            None => Ok(String::new()),
        })?;
        Ok(local_jobs.into())
    }

    fn demonstrate_backfill(&self, site: &SiteName) -> Result<()> {
        print_line(
            "\n2. At site2 a small job passes a wide one, because it ends before that can start.",
        )?;
        let long =
            self.submit_job(site, "long", "-q local -l select=3:ncpus=2,walltime=1:00:00")?;
        self.wait_until_started(std::slice::from_ref(&long))?;
        let wide =
            self.submit_job(site, "wide", "-q local -p 1000 -l select=2:ncpus=4,walltime=1:00")?;
        let small = self.submit_job(site, "small", "-q local -l ncpus=2,walltime=30:00")?;
        self.wait_until_started(std::slice::from_ref(&small))?;
        let demo_jobs = [long, wide, small];
        let jobs = self.get_job_statuses(&demo_jobs)?;
        ensure!(
            jobs[2].start_kind == Some(StartKind::Backfilled),
            "the job named small was not backfilled"
        );
        print_jobs(&jobs, |job| self.describe_scheduling(site, job))?;
        self.finish_jobs(&demo_jobs).map(drop)
    }

    fn demonstrate_maintenance_deadline(&self, site: &SiteName) -> Result<()> {
        print_line(
            "\n3. site3-n1 goes into maintenance in 30 minutes. Only a shorter job may use it.",
        )?;
        self.run_program(site, "hansa", "node maintenance site3-n1 --from +30m")?;
        let submit_long =
            |name| self.submit_job(site, name, "-q local -l ncpus=4,walltime=2:00:00");
        let first = submit_long("long-1")?;
        self.wait_until_started(std::slice::from_ref(&first))?;
        let blocked = submit_long("long-2")?;
        let short = self.submit_job(site, "short", "-q local -l ncpus=4,walltime=10:00")?;
        let mut jobs = self.finish_jobs(&[short])?;
        // Query only now that site3-n1 is idle again, so that the maintenance deadline is the only
        // pending reason.
        jobs.splice(..0, self.get_job_statuses(&[first.clone(), blocked.clone()])?);
        print_jobs(&jobs, |job| self.describe_scheduling(site, job))?;
        self.grid.create_client(site).apply_job_action(&[blocked.job], JobAction::Delete)?;
        self.finish_jobs(&[first]).map(drop)
    }

    fn demonstrate_admin_slot(&self, site: &SiteName) -> Result<()> {
        print_line("\n4. An operator's job runs on a node of site1 although it is full.")?;
        let admin_job =
            [self.submit_job(site, "check-disks", "-q admin -l ncpus=1,walltime=1:00")?];
        self.wait_until_started(&admin_job)?;
        let nodes = self.grid.create_client(site).list_nodes()?;
        print_jobs(&self.get_job_statuses(&admin_job)?, |job| {
            let node = nodes.iter().find(|node| job.nodes.contains(&node.name.to_string()));
            let node = node.context("the admin job has no allocated node")?;
            let (scheduling_note, used, total) =
                (self.describe_scheduling(site, job)?, node.used_cpus, node.ncpus);
            Ok(format!("{scheduling_note}; other jobs hold {used} of {total} CPUs"))
        })?;
        self.finish_jobs(&admin_job).map(drop)
    }
}

/// A walkthrough job, and the file whose removal lets it finish.
#[derive(Clone)]
struct DemoJob {
    site: SiteName,
    job: JobRef,
    barrier_file: PathBuf,
}

impl Walkthrough<'_> {
    fn run_program(&self, site: &SiteName, program: &str, arguments: &str) -> Result<String> {
        let mut command = Command::new(self.grid.get_bin_directory().join(program));
        command.env(SOCKET_VARIABLE, std::env::join_paths(self.grid.list_server_sockets(site))?);
        let output = command.env_remove("HANSA_SERVER").args(arguments.split(' '));
        let output = output.current_dir(&self.work_directory).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
        Ok(String::from_utf8(output.stdout)?)
    }

    fn submit_job(&self, site: &SiteName, name: &str, options: &str) -> Result<DemoJob> {
        let barrier_file = self.work_directory.join(name);
        fs::write(&barrier_file, "")?;
        let id = self.run_program(site, "qsub", &format!("-N {name} {options} job.sh"))?;
        Ok(DemoJob { site: site.clone(), job: id.trim().parse()?, barrier_file })
    }

    fn get_job_statuses(&self, demo_jobs: &[DemoJob]) -> Result<Vec<Job>> {
        let get_status = |demo_job: &DemoJob| {
            Ok(self.grid.create_client(&demo_job.site).get_job_status(&demo_job.job)?.into())
        };
        demo_jobs.iter().map(get_status).collect()
    }

    fn wait_until_all(
        &self,
        demo_jobs: &[DemoJob],
        expected_state: &str,
        predicate: fn(&Job) -> bool,
    ) -> Result<()> {
        setup::wait_until_ready(|| {
            check_not_interrupted()?;
            let pending = self.get_job_statuses(demo_jobs)?.into_iter().find(|job| !predicate(job));
            Ok(pending.map(|job| {
                format!("{} has not {expected_state}: {}", job.id, format_optional(job.comment))
            }))
        })
    }

    fn wait_until_started(&self, demo_jobs: &[DemoJob]) -> Result<()> {
        self.wait_until_all(demo_jobs, "started", |job| job.started.is_some())
    }

    fn finish_jobs(&self, demo_jobs: &[DemoJob]) -> Result<Vec<Job>> {
        for demo_job in demo_jobs.iter() {
            fs::remove_file(&demo_job.barrier_file)?;
        }
        self.wait_until_all(demo_jobs, "ended", |job| job.state == JobState::Finished)?;
        self.get_job_statuses(demo_jobs)
    }

    /// Returns the job's start kind, or its pending reason if it has not started.
    fn describe_scheduling(&self, site: &SiteName, job: &Job) -> Result<String> {
        match job.start_kind {
            Some(StartKind::InOrder) => Ok(String::new()),
            Some(kind) => Ok(format_variant(kind)),
            None => {
                let mut explanation =
                    self.grid.create_client(site).explain_job(&job.id.parse()?)?;
                Ok(explanation.sites.pop().map_or(explanation.summary, |site| site.reason))
            }
        }
    }
}

fn print_jobs(jobs: &[Job], describe: impl Fn(&Job) -> Result<String>) -> Result<()> {
    let mut rows = vec![["JOB", "NAME", "ASKS FOR", "STATE", "NODE", ""].map(String::from).into()];
    for job in jobs {
        let cpus = if job.ncpus == 1 { "CPU" } else { "CPUs" };
        rows.push(vec![
            job.id.clone(),
            job.name.clone(),
            format!("{} {cpus}, {} min", job.ncpus, job.walltime_s / 60),
            format_variant(job.state),
            format_optional(Some(job.nodes.join("+")).filter(|nodes| !nodes.is_empty())),
            describe(job)?,
        ]);
    }
    for line in format_table(rows).lines() {
        print_line(format!("   {line}"))?;
    }
    Ok(())
}
