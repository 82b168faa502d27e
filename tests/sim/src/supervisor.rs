//! A simulated supervisor: runs jobs and enforces their deadlines independently of the agent.

use std::collections::BTreeMap;
use std::convert::Infallible;

use hansa_agent_core::{
    AgentInput, JobMonitor, JobRuntime, KillReason, LaunchControl, MonitorAction, MonitorConfig,
    MonitorInput, StartRequest, StopCause, SuspendResult,
};
use hansa_api::Launch;
use hansa_model::{
    AttemptResult, ControlAck, DurationMs, ExitReason, FailureSource, LaunchId, ResourceUsage,
    TimestampMs, Version,
};

use crate::checks;
use crate::oracle::RunRecord;
use crate::scenario::KILL_GRACE;
use crate::simulator::{Simulator, parse_or_panic};

const SIGTERM: u8 = 15;
/// The exit code of `mpirun` when it loses a node. No job uses it as its own exit code.
pub(crate) const LOST_RANK_EXIT_CODE: u8 = 255;

#[derive(Default)]
pub(crate) struct SimulatedSupervisor {
    processes: BTreeMap<LaunchId, SimulatedProcess>,
    exits: BTreeMap<LaunchId, AttemptResult>,
}

struct SimulatedProcess {
    /// The index in the oracle's `runs`.
    run_index: usize,
    monitor: JobMonitor,
    input: MonitorInput,
    /// The walltime after which the script exits, and its exit status.
    planned_exit: Option<(DurationMs, ExitReason)>,
    /// The time of the earliest scheduled poll, in the simulator's virtual time.
    next_poll_time: TimestampMs,
}

enum RuntimeCall {
    Terminate,
    Suspend,
    Resume,
    Checkpoint,
    Report(ControlAck),
}

/// Records the monitor's calls, which the simulator then applies.
struct SimulatedRuntime {
    calls: Vec<RuntimeCall>,
    has_script: bool,
}

impl JobRuntime for SimulatedRuntime {
    type Error = Infallible;

    fn terminate_job(&mut self, _: StopCause) {
        self.calls.push(RuntimeCall::Terminate);
    }

    fn suspend_job(&mut self) -> Result<SuspendResult, Infallible> {
        self.calls.push(RuntimeCall::Suspend);
        Ok(SuspendResult::Suspended)
    }

    fn resume_processes(&mut self) -> Result<(), Infallible> {
        self.calls.push(RuntimeCall::Resume);
        Ok(())
    }

    fn start_checkpoint(&mut self) -> bool {
        if self.has_script {
            self.calls.push(RuntimeCall::Checkpoint);
        }
        self.has_script
    }

    fn report_control_ack(&mut self, control_ack: &ControlAck) {
        self.calls.push(RuntimeCall::Report(control_ack.clone()));
    }
}

impl SimulatedSupervisor {
    pub fn discard_exit(&mut self, launch: LaunchId) {
        self.exits.remove(&launch);
    }
}

impl Simulator {
    pub fn send_supervisor_state(&mut self, node: usize) {
        let supervisor = &self.nodes[node].supervisor;
        let alive = supervisor.processes.keys().map(|launch| (*launch, true)).collect();
        let exited = supervisor.exits.clone().into_iter().collect();
        self.send_to_agent(node, AgentInput::SupervisorState { alive, exited });
    }

    /// Kills the supervisor of `node`. The supervisor's jobs die with it, and its exit records are
    /// lost.
    pub fn kill_supervisor(&mut self, node: usize) {
        self.oracle.record_node_failure(&self.nodes[node].name);
        for process in std::mem::take(&mut self.nodes[node].supervisor).processes.into_values() {
            self.oracle.runs[process.run_index].result =
                Some(ExitReason::Lost("killed".into()).into());
            if self.random.bool() {
                self.fail_primary_script(process.run_index);
            }
        }
    }

    /// A script may fail because one of its nodes died, before its site detects the failure.
    fn fail_primary_script(&mut self, failed_run_index: usize) {
        let attempt = self.oracle.runs[failed_run_index].get_attempt_id();
        let is_script = |run: &RunRecord| {
            run.launch.is_first_node && run.get_attempt_id() == attempt && !run.is_suspended
        };
        if let Some(index) = self.oracle.runs.iter().position(is_script) {
            let run = &self.oracle.runs[index];
            let (node, launch) = (self.find_node_index(&run.node), run.launch.id);
            self.schedule_event_after(0..=200, move |simulator| {
                simulator.end_process(
                    node,
                    launch,
                    index,
                    Some(ExitReason::Exited(LOST_RANK_EXIT_CODE)),
                )
            });
        }
    }

    /// Returns the failure source if the launch fails: a faulty node, a bad job, or a random fault.
    fn choose_launch_failure(&mut self, node: usize, launch: &Launch) -> Option<FailureSource> {
        let assignment = &launch.assignment;
        let always_fails = self
            .oracle
            .get_job_by_name(&assignment.spec.name)
            .always_fails_launch(&assignment.attempt.job);
        let launch_fault = self.nodes[node].get_launch_fault(self.now);
        if launch.is_first_node && always_fails {
            Some(FailureSource::Job)
        } else if launch_fault.is_some_and(|failure_source| {
            launch.is_first_node || failure_source == FailureSource::Node
        }) {
            self.increment_counter("launches on faulty nodes");
            launch_fault
        } else {
            let failure_source = if launch.is_first_node && self.random.bool() {
                FailureSource::Job
            } else {
                FailureSource::Node
            };
            (self.is_fault_phase && self.sample_probability(20)).then_some(failure_source)
        }
    }

    pub fn start_process(
        &mut self,
        node: usize,
        StartRequest { launch, payload, control }: StartRequest,
    ) {
        let id = launch.id;
        if let Some(failure_source) = self.choose_launch_failure(node, &launch) {
            self.oracle.record_failed_launch(&launch.assignment);
            let exit_reason =
                ExitReason::LaunchFailed { cause: "injected fork failure".into(), failure_source };
            return self.report_exit(node, id, exit_reason.into());
        }
        let (host, assignment) = (&self.nodes[node], launch.assignment.clone());
        trace!(
            self,
            "{} RUNS {:?}, first: {}", host.name, assignment.attempt, launch.is_first_node
        );
        let run = RunRecord {
            site: host.site,
            node: host.name.clone(),
            start_wall_time: host.clock_offsets.read_clocks(self.now).wall,
            launch,
            payload,
            is_suspended: false,
            lease_expiry: None,
            result: None,
        };
        let result = checks::check_start(&self.oracle, &run);
        self.record_check_result(result.and_then(|()| checks::check_lending_limits(self, &run)));
        if assignment.is_remote
            && assignment.spec.request.place.exclusive
            && self.scenario.sites[run.site].lending.has_limits()
        {
            self.increment_counter("exclusive runs under lending limits");
        }
        let job = self.oracle.get_job_by_name(&assignment.spec.name);
        let (runtime, exit_code) = (job.runtime, job.exit_code);
        let index = self.oracle.runs.len();
        let planned_exit =
            run.launch.is_first_node.then_some((runtime, ExitReason::Exited(exit_code)));
        let host = &self.nodes[node];
        let agent_config = host.agent.as_ref().and_then(|agent| agent.config());
        let agent_config =
            agent_config.expect("an agent must receive its AgentConfig before it starts a job");
        let config = MonitorConfig::for_host(&run.launch, &agent_config.execution);
        let monitor = JobMonitor::new(config, host.clock_offsets.read_clocks(self.now).monotonic);
        if run.launch.is_first_node {
            self.increment_counter(if job.site == run.site { "local runs" } else { "remote runs" });
        }
        if assignment.class.version == Version::CURRENT {
            self.increment_counter("runs that need the current version");
        }
        self.oracle.runs.push(run);
        self.race_rerun_with_exit(parse_or_panic(&assignment.spec.name));
        let process = SimulatedProcess {
            run_index: index,
            monitor,
            input: MonitorInput::default(),
            planned_exit,
            next_poll_time: TimestampMs::NEVER,
        };
        self.nodes[node].supervisor.processes.insert(id, process);
        self.schedule_poll(node, id, self.now);
        self.apply_control(node, id, &control);
        self.send_to_agent(node, AgentInput::Started(id));
    }

    pub fn apply_control(&mut self, node: usize, launch: LaunchId, control: &LaunchControl) {
        let clock_offsets = self.nodes[node].clock_offsets;
        let Some(process) = self.nodes[node].supervisor.processes.get_mut(&launch) else { return };
        let (run_index, previous_control) = (process.run_index, process.input.control.clone());
        process.input.control.merge(control);
        process.input.is_report_requested = true;
        if control.attempt_control.stop && !previous_control.attempt_control.stop
            || control.attempt_control.checkpoint_count
                > previous_control.attempt_control.checkpoint_count
            || control.attempt_control.preempt_checkpoint_count
                > previous_control.attempt_control.preempt_checkpoint_count
        {
            self.record_check_result(checks::check_stop(
                &self.oracle,
                &self.oracle.runs[run_index],
            ));
        }
        let mut poll_time = self.now + DurationMs(self.random.u64(0..=30));
        if let Some(lease) =
            control.lease_expiry.filter(|lease| Some(*lease) > previous_control.lease_expiry)
        {
            self.oracle.runs[run_index].lease_expiry = Some(clock_offsets.to_virtual_time(lease));
            poll_time = poll_time.min(clock_offsets.to_virtual_time(lease));
        }
        self.schedule_poll(node, launch, poll_time);
    }

    fn schedule_poll(&mut self, node: usize, launch: LaunchId, time: TimestampMs) {
        let Some(process) = self.nodes[node].supervisor.processes.get_mut(&launch) else { return };
        if time >= process.next_poll_time {
            return;
        }
        process.next_poll_time = time;
        self.schedule_at(time, move |simulator| {
            let process = simulator.nodes[node].supervisor.processes.get(&launch);
            if process.is_some_and(|process| process.next_poll_time == time) {
                simulator.poll_monitor(node, launch);
            }
        });
    }

    fn poll_monitor(&mut self, node: usize, launch: LaunchId) {
        let clock_offsets = self.nodes[node].clock_offsets;
        let now = clock_offsets.read_clocks(self.now).monotonic;
        let Some(process) = self.nodes[node].supervisor.processes.get_mut(&launch) else { return };
        let run_index = process.run_index;
        process.next_poll_time = TimestampMs::NEVER;
        if let Some((duration, exit_status)) = process.planned_exit.clone()
            && process.monitor.get_time_at_walltime(duration) <= now
        {
            return self.end_process(node, launch, run_index, Some(exit_status));
        }
        let mut runtime =
            SimulatedRuntime { calls: Vec::new(), has_script: process.planned_exit.is_some() };
        let Ok(action) = process.monitor.poll(now, &process.input, &mut runtime);
        process.input.is_report_requested = false;
        let is_stopping = process.monitor.get_stop_cause().is_some();
        let exit_time = match &process.planned_exit {
            Some((duration, _)) => process.monitor.get_time_at_walltime(*duration),
            None => TimestampMs::NEVER,
        };
        for call in runtime.calls {
            match call {
                RuntimeCall::Terminate => {
                    // Some processes outlive the grace period, so that the monitor kills them.
                    self.schedule_event_after(0..=KILL_GRACE.0 * 5 / 4, move |simulator| {
                        simulator.end_process(
                            node,
                            launch,
                            run_index,
                            Some(ExitReason::Signalled(SIGTERM)),
                        );
                    });
                }
                RuntimeCall::Suspend if self.oracle.runs[run_index].is_suspended => {}
                RuntimeCall::Suspend => {
                    self.oracle.runs[run_index].is_suspended = true;
                    self.increment_counter("suspensions");
                }
                // A job that is resumed only to handle SIGTERM is not given CPUs.
                RuntimeCall::Resume if is_stopping => {}
                RuntimeCall::Resume => {
                    self.record_check_result(checks::check_capacity(
                        &self.oracle,
                        &self.oracle.runs[run_index],
                    ));
                    self.oracle.runs[run_index].is_suspended = false;
                }
                RuntimeCall::Checkpoint => self.start_checkpoint(node, launch, run_index),
                RuntimeCall::Report(control_ack) => {
                    self.send_to_agent(node, AgentInput::ControlAcked(launch, control_ack))
                }
            }
        }
        match action {
            MonitorAction::WaitUntil(time) => {
                self.schedule_poll(node, launch, clock_offsets.to_virtual_time(time.min(exit_time)))
            }
            MonitorAction::Kill(reason) => {
                if reason == KillReason::LeaseExpired {
                    self.increment_counter("leases expired");
                }
                self.end_process(node, launch, run_index, None);
            }
        }
    }

    fn start_checkpoint(&mut self, node: usize, launch: LaunchId, run_index: usize) {
        self.schedule_event_after(10..=1500, move |simulator| {
            let result =
                if simulator.sample_probability(700) { Ok(()) } else { Err("the disk is full") };
            let process = simulator.nodes[node].supervisor.processes.get_mut(&launch);
            let Some(process) = process.filter(|process| process.run_index == run_index) else {
                return;
            };
            process
                .monitor
                .record_checkpoint_result(&process.input.control.attempt_control, result);
            if result.is_ok() {
                simulator.increment_counter("checkpoints");
            }
            simulator.poll_monitor(node, launch);
        });
    }

    /// Ends one running job whose origin is destroyed, because nobody can delete it any more.
    pub fn end_orphaned_job(&mut self) {
        for (index, run) in
            self.oracle.runs.iter().enumerate().filter(|(_, run)| run.launch.is_first_node)
        {
            let job = self.oracle.get_job_by_name(&run.get_spec().name);
            if run.result.is_none() && self.sites[job.site].is_destroyed {
                return self.end_process(
                    self.find_node_index(&run.node),
                    run.launch.id,
                    index,
                    Some(ExitReason::Exited(0)),
                );
            }
        }
    }

    /// Ends the process of `launch` and reports its exit. `exit_status` is `None` for a job that
    /// the monitor kills.
    fn end_process(
        &mut self,
        node: usize,
        launch: LaunchId,
        run_index: usize,
        exit_status: Option<ExitReason>,
    ) {
        if self.oracle.runs[run_index].result.is_some() {
            return;
        }
        let Some(process) = self.nodes[node].supervisor.processes.remove(&launch) else { return };
        let exit_reason = process.monitor.resolve_exit_reason(exit_status);
        let now = self.nodes[node].clock_offsets.read_clocks(self.now).monotonic;
        let attempt = self.oracle.runs[run_index].get_attempt_id();
        trace!(self, "{} ENDS {attempt:?}: {exit_reason}", self.nodes[node].name);
        self.record_check_result(checks::check_input(&self.oracle, &self.oracle.runs[run_index]));
        let usage = ResourceUsage {
            walltime: process.monitor.get_walltime_used(now),
            ..ResourceUsage::default()
        };
        let result = AttemptResult { usage, ..exit_reason.into() };
        self.oracle.runs[run_index].result = Some(result.clone());
        self.report_exit(node, launch, result);
    }

    fn report_exit(&mut self, node: usize, launch: LaunchId, result: AttemptResult) {
        self.nodes[node].supervisor.exits.insert(launch, result.clone());
        self.send_to_agent(node, AgentInput::Exited(launch, result));
    }
}
