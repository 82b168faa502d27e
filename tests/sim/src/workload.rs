//! The workload: jobs of every kind, and the commands that race with their claims and launches.

use std::sync::Arc;

use hansa_api::{JobAction, NodeAction, OperatorRequest, Response, Submission, UserRequest};
use hansa_model::{
    Arrangement, ByteSize, CheckpointSpec, Dependency, DependencyKind, Digest, DurationMs, Holds,
    JobIdKind, JobRef, JobSpec, JobState, JobStatus, JobUpdate, MaintenanceWindow, RequestError,
    StagingEntry, codec,
};

use crate::checks::{self, Guarantee, Violation};
use crate::files::ResultWriter;
use crate::oracle::JobRecord;
use crate::requests::OPERATOR;
use crate::scenario::{NODE_CPU_COUNT, pick_random_element};
use crate::simulator::{ClockOffsets, Simulator, parse_or_panic};

/// The runtime of a job that ends only when deleted.
pub(crate) const UNBOUNDED_RUNTIME: DurationMs = DurationMs::from_secs(86_400);

impl Simulator {
    pub fn schedule_workload(&mut self) {
        let duration_ms = self.scenario.fault_phase_duration.0;
        self.schedule_periodic(300, |simulator| {
            let jobs = &simulator.oracle.jobs;
            let submitted = (0..jobs.len())
                .filter(|&index| jobs[index].id.is_some() && simulator.is_fault_phase);
            if let Some(index) = simulator.choose_random_element(submitted.collect()) {
                simulator.query_job_status(index, |_, _| {});
            }
        });
        for _ in 0..self.scenario.job_count {
            let interval_ms = self.scenario.burst_interval.0;
            let burst = 1000 + self.random.u64(..duration_ms * 4 / 5) / interval_ms * interval_ms;
            self.schedule_event_after(burst..=burst + 300, Self::submit_random_job);
        }
        self.schedule_consent_withdrawals();
        for node in 0..self.nodes.len() {
            if self.sample_probability(250) {
                self.schedule_event_after(0..=duration_ms / 2, move |simulator| {
                    simulator.schedule_maintenance(node)
                });
            }
        }
    }

    /// Creates a one-CPU job for the global queue, in a directory that all sites share.
    pub fn create_basic_job(&self, site: usize, runtime: DurationMs) -> JobRecord {
        let mut spec =
            JobSpec { name: self.oracle.jobs.len().to_string().into(), ..Default::default() };
        spec.files.submit_dir = "/home/work".into();
        spec.files.submit_host = self.nodes[self.sites[site].nodes.start].name.as_str().into();
        spec.request.walltime = DurationMs::from_secs(runtime.as_secs() + 2);
        JobRecord { site, spec, runtime, ..JobRecord::default() }
    }

    fn submit_random_job(&mut self) {
        // The first site gets the most jobs, so that they overflow to the other sites.
        let site = if self.random.bool() { 0 } else { self.random.usize(..self.sites.len()) };
        let max_runtime_ms = pick_random_element(&mut self.random, [100, 2000, 2000, 8000]);
        let runtime = if self.sample_probability(80) {
            UNBOUNDED_RUNTIME
        } else {
            DurationMs(self.random.u64(..max_runtime_ms))
        };
        let mut job = self.create_basic_job(site, runtime);
        job.exit_code = pick_random_element(&mut self.random, [0, 0, 0, 1, 7]);
        job.may_be_lost = self.sites[site].is_destroyed;
        self.randomize_job(&mut job);
        self.randomize_job_sites(&mut job);
        self.submit_job(job, true);
    }

    fn randomize_job(&mut self, job: &mut JobRecord) {
        let spec = &mut job.spec;
        spec.rerunnable = self.sample_probability(650);
        if spec.rerunnable && self.sample_probability(400) {
            spec.rerun_after = Some(DurationMs::from_secs(self.random.u64(2..6)));
        }
        if spec.rerunnable && self.sample_probability(400) {
            spec.checkpoint =
                Some(CheckpointSpec { signal: Some("USR1".into()), ..CheckpointSpec::default() });
        }
        if job.runtime != UNBOUNDED_RUNTIME && self.sample_probability(200) {
            spec.queue = Some(parse_or_panic("urgent"));
        }
        let has_lending_limits = self.scenario.sites.iter().any(|site| site.lending.has_limits());
        match self.random.u8(..16) {
            9 if job.runtime < DurationMs(1000) => spec.array = Some(parse_or_panic("1-25")),
            0..=1 => {
                spec.array = Some(parse_or_panic(pick_random_element(
                    &mut self.random,
                    ["1-4", "0-10:2", "1-5%2"],
                )))
            }
            2..=3 if self.sites[job.site].nodes.len() > 1 => {
                spec.request.chunks[0].count = 2;
                spec.request.place.arrangement = Arrangement::Scatter;
            }
            4 => spec.request.chunks[0].ncpus = NODE_CPU_COUNT,
            5 => spec.request.place.exclusive = true,
            6 => spec.queue = Some(parse_or_panic("local")),
            7 if job.runtime != UNBOUNDED_RUNTIME => spec.queue = Some(parse_or_panic("admin")),
            8 if job.runtime != UNBOUNDED_RUNTIME => {
                spec.request.walltime = DurationMs::from_secs(1)
            }
            10..=11 if has_lending_limits => spec.request.place.exclusive = true,
            12 if has_lending_limits => spec.request.chunks[0].mem = ByteSize::from_mib(2048),
            13 if has_lending_limits => spec.request.chunks[0].ngpus = 1,
            14 if has_lending_limits => {
                spec.request.chunks[0].resources.insert("scratch_local".into(), "5gb".into());
            }
            _ => {}
        }
        let create_staging_list = |name: &str| {
            let (host, storage) = (spec.files.submit_host.clone(), format!("/data/{name}").into());
            vec![StagingEntry { execution: name.into(), host, storage }]
        };
        match self.random.u8(..8) {
            0 => spec.files.sandbox = true,
            kind @ 1..=3 => {
                (spec.files.stage_in, spec.files.stage_out) =
                    (create_staging_list("input"), create_staging_list("result"));
                // Only format version 2 and later can represent `stages_without_sandbox`.
                spec.files.stages_without_sandbox = kind == 3;
            }
            _ => {}
        }
        job.has_bad_path = self.sample_probability(if spec.array.is_some() { 150 } else { 30 });
        let earlier = self.oracle.jobs.iter().enumerate().filter(|(_, other)| {
            other.site == job.site && !other.may_be_lost && other.spec.array.is_none()
        });
        let earlier =
            earlier.filter_map(|(index, other)| Some((index, other.id.clone()?))).collect();
        if let Some((index, id)) =
            self.choose_random_element(earlier).filter(|_| self.sample_probability(150))
        {
            use DependencyKind::{After, AfterAny, AfterNotOk, AfterOk};
            let kind = pick_random_element(
                &mut self.random,
                [AfterOk, AfterOk, AfterAny, AfterNotOk, After],
            );
            spec.depend.push(Dependency::Job(kind, id.into()));
            job.after_ok = (kind == AfterOk).then_some(index);
        }
    }

    /// Submits `job` and returns its index.
    pub fn submit_job(&mut self, job: JobRecord, sends_random_command: bool) -> usize {
        let (index, site) = (self.oracle.jobs.len(), job.site);
        let is_admin = job.spec.queue == Some(parse_or_panic("admin"));
        let user =
            if is_admin { OPERATOR } else { pick_random_element(&mut self.random, ["ann", "bob"]) };
        let (spec, payload) = (job.spec.clone(), Arc::new(job.build_payload()));
        let submission =
            Submission { idempotency_key: self.random.u128(..), spec, payload, is_held: false };
        let may_be_too_new =
            codec::check_version(&job.spec, self.scenario.sites[site].version).is_err();
        self.oracle.jobs.push(job);
        self.send_user_request(
            site,
            user,
            UserRequest::Submit(Box::new(submission)),
            move |simulator, response| match response {
                Ok(Response::Submitted { id, .. }) => {
                    simulator.increment_counter("jobs");
                    simulator.record_check_result(checks::check_submit(&simulator.oracle, &id));
                    let now = simulator.oracle.next_sequence_number();
                    let job = &mut simulator.oracle.jobs[index];
                    (job.id, job.submitted_at) = (Some(id), Some(now));
                    if sends_random_command {
                        simulator.schedule_random_command(index);
                    }
                }
                Err(RequestError::BadDependency(_) | RequestError::CanNeverRun(_)) => {}
                Err(RequestError::Conflict(_)) if may_be_too_new => {
                    simulator.increment_counter("jobs rejected for format version")
                }
                other => {
                    let detail = format!("the submit of job {index} was answered with {other:?}");
                    simulator.record_check_result(Err(Violation {
                        guarantee: Guarantee::Liveness,
                        detail,
                    }));
                }
            },
        );
        index
    }

    /// Schedules a random command for job `index`. Most commands are sent soon after the submit,
    /// when a claim for the job is likely in flight.
    fn schedule_random_command(&mut self, index: usize) {
        let delay = 0..=pick_random_element(&mut self.random, [100, 1000, 8000]);
        if self.oracle.jobs[index].runtime == UNBOUNDED_RUNTIME {
            self.schedule_event_after(0..=8000, move |simulator| simulator.delete_job(index));
        }
        match self.random.u8(..12) {
            0 => self.schedule_event_after(delay, move |simulator| simulator.delete_job(index)),
            1 => self.schedule_event_after(delay, move |simulator| {
                simulator.send_job_action(index, JobAction::Rerun, |_| {})
            }),
            2 => self.schedule_event_after(delay, move |simulator| simulator.hold_job(index)),
            3 | 4 => self.schedule_event_after(delay, move |simulator| simulator.alter_job(index)),
            5 => self.schedule_event_after(delay, move |simulator| {
                simulator.send_job_action(index, JobAction::Signal(10), |_| {})
            }),
            _ => {}
        }
    }

    /// Sometimes requests a rerun just before a script with results to stage out exits.
    pub fn race_rerun_with_exit(&mut self, index: usize) {
        let job = &self.oracle.jobs[index];
        let (runtime, stages_out) = (job.runtime.0, !job.spec.files.stage_out.is_empty());
        if stages_out
            && self.is_fault_phase
            && job.runtime != UNBOUNDED_RUNTIME
            && self.sample_probability(100)
        {
            let delay = runtime.saturating_sub(300)..=runtime + 100;
            self.schedule_event_after(delay, move |simulator| {
                simulator.send_job_action(index, JobAction::Rerun, |_| {})
            });
        }
    }

    /// Sends `action` for the job, and calls `on_success` if the site accepts it.
    fn send_job_action(
        &mut self,
        index: usize,
        action: JobAction,
        on_success: impl FnOnce(&mut Self) + 'static,
    ) {
        let job = &mut self.oracle.jobs[index];
        job.modified_by_user |= !matches!(action, JobAction::Signal(_) | JobAction::Release(_));
        let (site, jobs) = (job.site, job.id.clone().map(JobRef::from).into_iter().collect());
        self.send_user_request(
            site,
            OPERATOR,
            UserRequest::ControlJobs { jobs, action },
            |simulator, response| {
                if matches!(response, Ok(Response::PerJobResults(results)) if results == [Ok(())]) {
                    simulator.increment_counter("commands accepted");
                    on_success(simulator);
                }
            },
        );
    }

    pub fn delete_job(&mut self, index: usize) {
        self.send_job_action(index, JobAction::Delete, move |simulator| {
            let now = simulator.oracle.next_sequence_number();
            simulator.oracle.jobs[index].deleted_at.get_or_insert(now);
        });
    }

    fn hold_job(&mut self, index: usize) {
        self.send_job_action(index, JobAction::Hold(Holds::USER), move |simulator| {
            simulator.query_job_status(index, move |simulator, status| {
                let now = simulator.oracle.next_sequence_number();
                let job = &mut simulator.oracle.jobs[index];
                let is_held = status.state == JobState::Held && status.holds.user;
                job.held_at = (is_held && !job.is_released && status.id.kind == JobIdKind::Job)
                    .then_some(now);
            });
            simulator.schedule_event_after(0..=5000, move |simulator| {
                simulator.release_job(index, Holds::USER)
            });
        });
    }

    pub fn release_job(&mut self, index: usize, holds: Holds) {
        let job = &mut self.oracle.jobs[index];
        (job.held_at, job.is_released) = (None, true);
        self.send_job_action(index, JobAction::Release(holds), |_| {});
    }

    /// Toggles the job's request between one CPU and a whole node's CPUs.
    fn alter_job(&mut self, index: usize) {
        self.query_job_status(index, move |simulator, status| {
            let mut new_spec = JobSpec::clone(&status.spec);
            new_spec.request.chunks[0].ncpus =
                NODE_CPU_COUNT + 1 - new_spec.request.chunks[0].ncpus;
            let (altered, old_digest) =
                (Arc::new(new_spec.clone()), Digest::from_value(&status.spec));
            let update = Box::new(JobUpdate { expected_digest: old_digest, new_spec });
            let request = UserRequest::Alter { job: status.id.into(), update };
            simulator.send_user_request(
                simulator.oracle.jobs[index].site,
                OPERATOR,
                request,
                move |simulator, response| {
                    // An array can be altered while it has attempts, which keep their original request.
                    if response.is_ok() && altered.array.is_none() {
                        simulator.increment_counter("commands accepted");
                        simulator.oracle.jobs[index].altered =
                            Some((simulator.oracle.next_sequence_number(), altered));
                    }
                },
            );
        });
    }

    /// Requests a job's status, checks it, and passes it to `on_status`.
    pub fn query_job_status(
        &mut self,
        index: usize,
        on_status: impl FnOnce(&mut Self, JobStatus) + 'static,
    ) {
        let job = &self.oracle.jobs[index];
        let request = UserRequest::Status(job.id.clone().map(JobRef::from).into_iter().collect());
        self.send_user_request(job.site, OPERATOR, request, move |simulator, response| {
            if let Ok(Response::Statuses(mut statuses)) = response
                && let Some(status) = statuses.pop()
            {
                simulator.record_check_result(checks::check_status(
                    &simulator.oracle,
                    &simulator.oracle.jobs[index],
                    &status,
                ));
                if let Ok(status) = status {
                    simulator.record_check_result(checks::check_hold(
                        &simulator.oracle,
                        index,
                        &status,
                    ));
                    simulator.resubmit_if_failed(&status);
                    on_status(simulator, status);
                }
            }
        });
    }

    /// Simulates the owner resubmitting a job that ended without a result, by writing the result
    /// file.
    fn resubmit_if_failed(&mut self, status: &JobStatus) {
        let is_due = status.state.is_terminal()
            && !status.is_successful()
            && !status.spec.files.stage_out.is_empty();
        if is_due && self.oracle.files.get_author(&status.id) != Some(&ResultWriter::Resubmit) {
            self.increment_counter("resubmits");
            self.oracle.files.write_result(&status.id, ResultWriter::Resubmit, self.now);
        }
    }

    fn schedule_maintenance(&mut self, node: usize) {
        let from = ClockOffsets::default().read_clocks(self.now).wall
            + DurationMs(self.random.u64(..10_000));
        let window = MaintenanceWindow {
            from,
            until: Some(from + DurationMs(self.random.u64(1000..10_000))),
        };
        let name = self.nodes[node].name.clone();
        let action = NodeAction::Maintenance(Some(window));
        let request = OperatorRequest::Node { node: name.clone(), action };
        self.send_operator_request(self.nodes[node].site, request, move |simulator, response| {
            if response.is_ok() {
                let now = simulator.oracle.next_sequence_number();
                simulator.oracle.maintenance.insert(name, (window, now));
            }
        });
    }
}
