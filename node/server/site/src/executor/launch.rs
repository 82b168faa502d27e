//! Sends launches and control updates to agents. Once a launch is logged, only the agent's
//! confirmation or fencing ends it.

use std::sync::Arc;

use hansa_api::{Assignment, Launch, ServerToAgentMessage};
use hansa_model::policy::OccupancyPhase;
use hansa_model::policy::QueueKind;
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, DurationMs, JobId, LaunchId, LeaseToken, NodeName,
    RequestError, Telemetry, TimestampMs,
};
use hansa_scheduler::{AllocationId, MappedClass};

use super::cluster_vms::build_cluster_member_config;
use super::{Executor, RunTracker};
use crate::context::{LeaderContext, Timer};
use crate::record::RunCommand;
use crate::state::{Eviction, Run};

impl Executor {
    pub(super) fn launch_assignment(
        &mut self,
        context: &mut LeaderContext<'_>,
        mut assignment: Assignment,
        allocation_id: AllocationId,
    ) {
        if !assignment.spec.depend.is_empty() {
            // The dependencies are satisfied, and can make up most of the job's size.
            Arc::make_mut(&mut assignment.spec).depend = Vec::new();
        }
        assignment.cluster_member = build_cluster_member_config(context, &assignment);
        let attempt = assignment.attempt.clone();
        context.log_run_command(&attempt, RunCommand::Launch(Arc::new(assignment)));
        self.track_run(context, &attempt, Some(allocation_id));
        self.send_run_control(context, &attempt, |_| false);
        self.send_status(context, &attempt);
    }

    /// Starts tracking a run. If `allocation_id` is `None`, its resources are not yet allocated in
    /// the scheduler.
    pub(super) fn track_run(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        allocation_id: Option<AllocationId>,
    ) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        let (is_new, acknowledged) = (allocation_id.is_some(), vec![None; run.node_launches.len()]);
        let allocation_id = allocation_id.or_else(|| {
            let Assignment { class, account, placement, .. } = &*run.assignment;
            let mapped_class = MappedClass {
                id: class.compute_id(),
                class: class.clone(),
                account: account.clone(),
            };
            let allocate = || {
                context.scheduler.allocate_resources(&mapped_class, placement.clone(), run.launched)
            };
            run.has_processes().then(allocate)
        });
        let tracker = RunTracker {
            allocation_id,
            sent_controls: acknowledged.clone(),
            acknowledged_controls: acknowledged,
            telemetry: Telemetry::default(),
            is_staging_out: false,
        };
        let Assignment { class, placement, .. } = &*run.assignment;
        let blocked = context.scheduler.compute_blocked_resources(class, placement);
        if let Some(command) = blocked.filter(|_| run.blocked.is_none()).map(RunCommand::SetBlocked)
            && context.check_version(&command).is_ok()
        {
            context.log_run_command(attempt, command);
        }
        self.runs.insert(attempt.clone(), tracker);
        if !is_new {
            self.update_allocation_end(context, attempt);
        }
        self.update_preemption_state(context, attempt);
        self.update_stage_out_backlog(context, attempt);
        context.start_timer(Timer::Run(attempt.clone()), context.intervals.resend);
    }

    /// Sets the end of the run's allocation from its start time and walltime extension.
    pub(super) fn update_allocation_end(
        &self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
    ) {
        let allocation_id = self.runs.get(attempt).and_then(|tracker| tracker.allocation_id);
        if let (Some(run), Some(allocation_id)) = (context.state.runs.get(attempt), allocation_id) {
            context
                .scheduler
                .set_allocation_end(allocation_id, get_max_allocation_end(context, run));
        }
    }

    /// Applies `control` from an origin. Extensions and suspensions are ignored, since only the
    /// executor decides them.
    pub fn apply_origin_control(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        control: &AttemptControl,
    ) {
        let AttemptControl { stop, will_rerun, checkpoint_count, .. } = *control;
        let signals = control
            .signals
            .iter()
            .take(hansa_model::limits::MAX_SIGNALS_PER_ATTEMPT)
            .copied()
            .collect();
        self.merge_run_control(
            context,
            attempt,
            AttemptControl {
                stop,
                will_rerun,
                signals,
                checkpoint_count,
                ..AttemptControl::default()
            },
        );
    }

    pub(super) fn merge_run_control(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        control: AttemptControl,
    ) {
        if context.state.runs.get(attempt).is_some_and(|run| !run.control.is_superset_of(&control))
        {
            self.update_run(context, attempt, RunCommand::UpdateControl(control));
        }
    }

    /// Stops a remote job for a local operator's `qdel` or `qrerun`.
    pub fn evict_remote_job(
        &mut self,
        context: &mut LeaderContext<'_>,
        id: &JobId,
        rerun: bool,
    ) -> Result<(), RequestError> {
        let active_run = context.state.find_latest_run(id).filter(|(_, run)| run.has_processes());
        let (attempt, run) = active_run.ok_or_else(|| RequestError::WrongState(id.clone()))?;
        if rerun && !run.assignment.spec.rerunnable {
            return Err(RequestError::NotRerunnable(id.clone()));
        }
        let eviction = if rerun { Eviction::Rerun } else { Eviction::Deleted };
        self.update_run(context, &attempt.clone(), RunCommand::Evict(eviction));
        Ok(())
    }

    /// Sends each node's agent its launch or changed control. Nodes that match `should_resend` get
    /// a message even if nothing changed.
    ///
    /// Returns whether every agent had already acknowledged its control.
    pub(super) fn send_run_control(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        should_resend: impl Fn(&NodeName) -> bool,
    ) -> bool {
        let (Some(run), Some(tracker)) = (context.state.runs.get(attempt), self.runs.get(attempt))
        else {
            return true;
        };
        let mut messages = Vec::new();
        let mut is_acknowledged = true;
        for (index, node_launch) in run.node_launches.iter().enumerate() {
            let is_due = !node_launch.phase.is_ended() && (index > 0 || run.can_launch_first);
            let Some(launch) = node_launch.launch.filter(|_| is_due) else { continue };
            let (control, acknowledged) =
                (run.get_launch_control(index), tracker.acknowledged_controls[index].as_ref());
            let is_outdated =
                acknowledged.is_none_or(|acknowledged| !acknowledged.is_superset_of(&control));
            is_acknowledged &= !is_outdated;
            let is_new = is_outdated && tracker.sent_controls[index].as_ref() != Some(&control);
            if !(is_new || should_resend(&node_launch.node))
                || !self.is_node_registered(&node_launch.node)
            {
                continue;
            }
            // A launch of an earlier epoch has been fenced, and is never sent again.
            let is_unsent = acknowledged.is_none()
                && node_launch.phase == AttemptPhase::Preparing
                && launch.epoch == context.state.epoch;
            let message = if is_unsent {
                build_launch_message(context, run, index, launch, control.clone())
            } else {
                ServerToAgentMessage::UpdateControl { launch, control: control.clone() }
            };
            messages.push((index, control, node_launch.node.clone(), message));
        }
        for (index, control, node, message) in messages {
            self.runs
                .entry(attempt.clone())
                .and_modify(|tracker| tracker.sent_controls[index] = Some(control));
            context.send_to_agent(&node, message);
        }
        is_acknowledged
    }

    pub fn resend_run(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        retry_delay: DurationMs,
    ) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        // An origin that has declared a remote job lost stops polling it, and needs a status in
        // order to reply with a stop. This site's origin also needs a status for a run that is
        // missing from its restored backup.
        if run.get_phase().is_ended()
            || run.assignment.is_remote
            || attempt.epoch != context.state.epoch
        {
            self.send_status(context, attempt);
        }
        self.send_run_control(context, attempt, |_| true);
        // A job whose checkpoint failed may now be eligible for another checkpoint.
        self.update_preemption_state(context, attempt);
        if context.state.runs.contains_key(attempt) && hansa_model::Invariant::Resend.is_enforced()
        {
            context.start_timer(Timer::Run(attempt.clone()), retry_delay);
        }
    }
}

/// Returns the latest time at which `run` can still occupy its nodes.
pub(crate) fn get_max_allocation_end(context: &LeaderContext<'_>, run: &Run) -> TimestampMs {
    let (execution, deadline) =
        (&context.get_policy().execution, run.get_walltime_deadline(context.now.wall));
    let class = &run.assignment.class;
    let next_phase = if run.started.is_some() {
        OccupancyPhase::Termination
    } else {
        OccupancyPhase::OtherNodeSetup
    };
    deadline + execution.get_max_overhead(&class.request, class.has_stage_in, next_phase..)
}

fn build_launch_message(
    context: &LeaderContext<'_>,
    run: &Run,
    launch_index: usize,
    id: LaunchId,
    control: AttemptControl,
) -> ServerToAgentMessage {
    let assignment = run.assignment.clone();
    let is_exempt = !assignment.is_remote
        && matches!(
            context.get_queue_kind(&assignment.class.queue),
            QueueKind::Admin | QueueKind::Maintenance
        );
    let maintenance = context
        .state
        .nodes
        .get(&run.node_launches[launch_index].node)
        .and_then(|node| node.maintenance);
    let upcoming = maintenance
        .filter(|window| !is_exempt && window.until.is_none_or(|until| until > context.now.wall));
    let is_first = launch_index == 0;
    let payload = is_first.then(|| context.get_payload(&assignment.payload)).flatten();
    let launch = Launch {
        id,
        assignment,
        is_first_node: is_first,
        deadline: upcoming.map(|window| window.from),
    };
    ServerToAgentMessage::Launch { launch, payload, control }
}

pub(crate) fn forward_lease(
    context: &mut LeaderContext<'_>,
    attempt: &AttemptId,
    node: &NodeName,
    launch: LaunchId,
    token: LeaseToken,
) {
    if find_launch_attempt(context, node, launch) == Some(attempt) {
        context.send_to_agent(node, ServerToAgentMessage::Lease { launch, token });
    }
}

pub(super) fn find_launch_attempt<'a>(
    context: &'a LeaderContext<'_>,
    node: &NodeName,
    launch: LaunchId,
) -> Option<&'a AttemptId> {
    context.state.nodes.get(node)?.launches.get(&launch)
}
