//! Handles agents' launch reports and forwards the statuses to the origins.

use std::collections::BTreeSet;

use hansa_api::{LaunchStatus, ServerToAgentMessage};
use hansa_model::{AttemptId, AttemptPhase, LaunchId, NodeName, Telemetry, UserId, codec};
use hansa_protocol::{AttemptStatus, AttemptTelemetry, DispatchMessage, ResultClassification};

use super::Executor;
use super::launch::find_launch_attempt;
use crate::context::{LeaderContext, Timer};
use crate::record::{RunCommand, SiteCommand};
use crate::state::Run;

/// The publication interval of usage, as a multiple of `intervals.publish`. Usage changes more
/// slowly than the site load.
const USAGE_INTERVAL_FACTOR: u64 = 5;

impl Executor {
    pub(super) fn handle_launch_report(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        launch: LaunchId,
        mut report: LaunchStatus,
    ) {
        report.phase.sanitize_texts();
        let Some(attempt) = find_launch_attempt(context, node, launch).cloned() else {
            self.handle_unknown_launch(context, node, launch, report.phase);
            return;
        };
        let Some(run) = context.state.runs.get(&attempt) else { return };
        let Some(launch_index) = run.find_launch_index(node) else { return };
        let is_changed = report.phase.get_sequence_number()
            > run.node_launches[launch_index].phase.get_sequence_number();
        let had_started = run.started.is_some();
        let Some(tracker) = self.runs.get_mut(&attempt) else { return };
        let acknowledged = &mut tracker.acknowledged_controls[launch_index];
        let is_first_acknowledgement = acknowledged.is_none() && launch_index == 0;
        acknowledged.get_or_insert_default().merge_control(&report.control);
        self.record_control_ack(context, &attempt, node, &report);
        if report.phase.is_ended() {
            context.send_to_agent(node, ServerToAgentMessage::AcknowledgeExit(launch));
        }
        if is_changed {
            let Some(run) = context.state.runs.get(&attempt) else { return };
            let is_first_end = run.node_launches[launch_index].phase.get_result().is_none();
            if let Some(result) = report.phase.get_result().filter(|_| is_first_end) {
                self.attribute_exit(context, &attempt, node, &result.exit_reason);
            }
            let has_started =
                report.phase.get_result().map_or(report.phase == AttemptPhase::Running, |result| {
                    result.exit_reason.is_known_exit()
                });
            if launch_index == 0 && has_started && !had_started {
                self.attribute_start(context, &attempt);
            }
            self.update_run(
                context,
                &attempt,
                RunCommand::Report { node: node.clone(), phase: report.phase },
            );
        } else if is_first_acknowledgement {
            self.send_status(context, &attempt);
        }
    }

    /// Logs `command` for a run, then updates the scheduler, the agents and the origin.
    pub(super) fn update_run(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        command: RunCommand,
    ) {
        let get_reported_fields = |run: &Run| {
            (
                run.get_reported_phase().get_sequence_number(),
                run.control.clone(),
                run.get_checkpoint_failures().0,
            )
        };
        let Some(run) = context.state.runs.get(attempt) else { return };
        let before = get_reported_fields(run);
        context.log_run_command(attempt, command);
        let Some(run) = context.state.runs.get(attempt) else { return };
        if run.has_processes() {
            self.update_allocation_end(context, attempt);
            self.update_preemption_state(context, attempt);
        } else {
            self.release_resources(context, attempt);
        }
        self.update_stage_out_backlog(context, attempt);
        self.update_vm_readiness(context, attempt);
        let is_acknowledged = self.send_run_control(context, attempt, |_| false);
        let Some(run) = context.state.runs.get(attempt) else { return };
        let (is_ended, is_changed) =
            (run.get_phase().is_ended(), get_reported_fields(run) != before);
        let intervals = context.intervals;
        let retry_delay =
            if is_acknowledged && !is_ended { intervals.keepalive } else { intervals.resend };
        context.start_timer(Timer::Run(attempt.clone()), retry_delay);
        if is_changed {
            self.send_status(context, attempt);
        }
    }

    fn release_resources(&mut self, context: &mut LeaderContext<'_>, attempt: &AttemptId) {
        let Some(allocation_id) =
            self.runs.get_mut(attempt).and_then(|tracker| tracker.allocation_id.take())
        else {
            return;
        };
        let Some(run) = context.state.runs.get(attempt) else { return };
        let Some(result) =
            run.node_launches.first().and_then(|node_launch| node_launch.phase.get_result())
        else {
            return;
        };
        let runtime = result.exit_reason.is_known_exit().then_some(result.usage.walltime);
        context.scheduler.release_allocation(allocation_id, runtime);
        if let Some(runtime) = runtime {
            let class = run.assignment.class.clone();
            let charge =
                context.scheduler.compute_usage_charge(&class, &run.assignment.placement, runtime);
            context.log_site_command(SiteCommand::Charge(charge));
            self.mark_usage_changed(context, &class.owner);
        }
        context.mark_load_changed();
    }

    pub(super) fn handle_telemetry(
        &mut self,
        context: &mut LeaderContext<'_>,
        node: &NodeName,
        launch: LaunchId,
        telemetry: Telemetry,
    ) {
        let Some(attempt) = find_launch_attempt(context, node, launch).cloned() else { return };
        if context.state.runs.get(&attempt).and_then(|run| run.find_launch_index(node)) != Some(0) {
            return;
        }
        let Some(tracker) = self.runs.get_mut(&attempt) else { return };
        tracker.telemetry = telemetry;
        self.send_status(context, &attempt);
    }

    pub fn send_status(&mut self, context: &mut LeaderContext<'_>, attempt: &AttemptId) {
        let origin = &attempt.job.site;
        if !context.is_local_site(origin) && !context.state.peers.contains_key(origin) {
            // A removed origin will never acknowledge the status.
            self.handle_status_ack(context, attempt, ResultClassification::None);
        } else if let Some(status) = self.build_attempt_status(context, attempt) {
            context.send_to_site(origin, DispatchMessage::from(status));
        }
    }

    pub fn build_attempt_status(
        &self,
        context: &LeaderContext<'_>,
        attempt: &AttemptId,
    ) -> Option<AttemptStatus> {
        let (run, tracker) = (context.state.runs.get(attempt)?, self.runs.get(attempt)?);
        let unfinished =
            run.node_launches.iter().filter(|node_launch| !node_launch.phase.is_ended());
        let unreachable_since = unfinished
            .filter_map(|node_launch| self.get_node_unreachable_since(context, &node_launch.node))
            .min();
        let mut phase = run.get_reported_phase();
        if let AttemptPhase::Exiting(result) | AttemptPhase::Ended(result) = &mut phase
            && let Some(remark) = &mut result.remark
            && context.state.account_leases.by_account.contains_key(&run.assignment.account)
        {
            remark.push_str("; the files of a pool account are removed as soon as its lease ends");
        }
        Some(AttemptStatus {
            attempt: attempt.clone(),
            phase,
            placement: Some(run.get_placement()),
            time_since_start: run.started.map(|started| context.now.wall.duration_since(started)),
            control: run.control.clone(),
            suspended_time: run.suspension.get_total_at(context.now.wall),
            checkpoint_failures: run.get_checkpoint_failures(),
            blocked: run.blocked,
            telemetry: AttemptTelemetry {
                telemetry: tracker.telemetry,
                is_received_by_agent: tracker
                    .acknowledged_controls
                    .first()
                    .is_some_and(Option::is_some),
                unreachable_for: unreachable_since
                    .map(|since| context.now.wall.duration_since(since)),
            },
        })
    }

    pub fn handle_status_ack(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        classification: ResultClassification,
    ) {
        self.apply_failure_attribution(context, &attempt.job, classification);
        let Some(run) = context.state.runs.get(attempt).filter(|run| run.get_phase().is_ended())
        else {
            return;
        };
        let store_command = RunCommand::StoreStatus(());
        if classification == ResultClassification::Final
            && run.assignment.is_remote
            && codec::check_version(&store_command, context.state.version).is_ok()
        {
            context.log_run_command(attempt, store_command);
        }
        context.log_run_command(attempt, RunCommand::Remove);
        self.runs.remove(attempt);
        context.timers.cancel_timer(Timer::Run(attempt.clone()));
    }

    fn mark_usage_changed(&mut self, context: &mut LeaderContext<'_>, user: &UserId) {
        if !context.state.peers.is_empty() && self.charged_users.insert(user.clone()) {
            context.set_timer_if_earlier(
                Timer::Usage,
                context.intervals.publish.saturating_mul(USAGE_INTERVAL_FACTOR),
            );
        }
    }

    pub fn take_charged_users(&mut self) -> BTreeSet<UserId> {
        std::mem::take(&mut self.charged_users)
    }
}
