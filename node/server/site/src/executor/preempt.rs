//! Executes the scheduler's preemptions and reports their progress to it.
//!
//! The preempting job gets no resources until the agents confirm that its victims have released
//! them.

use std::collections::BTreeMap;

use hansa_api::LaunchStatus;
use hansa_model::policy::PreemptMode;
use hansa_model::vm::VmMode;
use hansa_model::{AttemptControl, AttemptId, AttemptPhase, NodeName};
use hansa_scheduler::{AllocationId, CycleResult, PreemptionState};

use super::Executor;
use super::launch::get_max_allocation_end;
use crate::context::LeaderContext;
use crate::record::RunCommand;
use crate::state::{Eviction, Run};

impl Executor {
    pub fn apply_preemptions(&mut self, context: &mut LeaderContext<'_>, cycle: &CycleResult) {
        if cycle.preempted.is_empty() && cycle.resumed.is_empty() {
            return;
        }
        let runs = self.runs.iter();
        let attempts: BTreeMap<AllocationId, AttemptId> = runs
            .filter_map(|(attempt, tracker)| Some((tracker.allocation_id?, attempt.clone())))
            .collect();
        for attempt in cycle.resumed.iter().filter_map(|allocation_id| attempts.get(allocation_id))
        {
            self.set_run_suspended(context, attempt, false);
        }
        for (allocation_id, mode) in &cycle.preempted {
            let Some(attempt) = attempts.get(allocation_id) else { continue };
            match mode {
                PreemptMode::Suspend => self.set_run_suspended(context, attempt, true),
                PreemptMode::Checkpoint => self.request_preempt_checkpoint(context, attempt),
                PreemptMode::Requeue => {
                    self.update_run(context, attempt, RunCommand::Evict(Eviction::Preempted))
                }
            }
        }
    }

    fn request_preempt_checkpoint(&mut self, context: &mut LeaderContext<'_>, attempt: &AttemptId) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        let preempt_checkpoint_count = run.control.preempt_checkpoint_count.saturating_add(1);
        self.update_run(
            context,
            attempt,
            RunCommand::UpdateControl(AttemptControl {
                preempt_checkpoint_count,
                ..AttemptControl::default()
            }),
        );
    }

    fn set_run_suspended(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        is_suspended: bool,
    ) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        let control = &run.control;
        let suspend_sequence = control
            .suspend_sequence
            .saturating_add((control.is_suspended() != is_suspended).into());
        self.update_run(
            context,
            attempt,
            RunCommand::UpdateControl(AttemptControl {
                suspend_sequence,
                ..AttemptControl::default()
            }),
        );
    }

    pub(super) fn record_control_ack(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        node: &NodeName,
        report: &LaunchStatus,
    ) {
        // After a restore the agent's counters can be ahead of the logged ones.
        let AttemptControl { suspend_sequence, preempt_checkpoint_count, .. } = report.control;
        let control = AttemptControl {
            suspend_sequence,
            preempt_checkpoint_count,
            ..AttemptControl::default()
        };
        let Some(run) = context.state.runs.get(attempt) else { return };
        if !run.control.is_superset_of(&control) {
            self.update_run(context, attempt, RunCommand::UpdateControl(control));
        }
        let Some(run) = context.state.runs.get(attempt) else { return };
        let Some(index) = run.find_launch_index(node) else { return };
        if !run.node_launches[index].control_ack.is_superset_of(&report.control_ack) {
            self.update_run(
                context,
                attempt,
                RunCommand::AcknowledgeControl(node.clone(), report.control_ack.clone()),
            );
        }
    }

    /// Revokes a resumption of `attempt` that the reconnected agent of `node` never received, or
    /// that a restore may have lost, so that the scheduler re-evaluates the resumption against the
    /// current resource profiles.
    pub(super) fn revoke_late_resumption(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        node: &NodeName,
    ) {
        let Some(run) = context.state.runs.get(attempt) else { return };
        let Some(launch_index) = run.find_launch_index(node) else { return };
        let Some(tracker) = self.runs.get(attempt) else { return };
        let (Some(acknowledged), Some(launch)) =
            (&tracker.acknowledged_controls[launch_index], run.node_launches[launch_index].launch)
        else {
            return;
        };
        let is_restored = launch.epoch != context.state.epoch;
        if !acknowledged.is_suspended() || !is_restored && run.control.is_suspended() {
            return;
        }
        let suspend_sequence =
            acknowledged.suspend_sequence.saturating_add(2).max(run.control.suspend_sequence | 1);
        self.update_run(
            context,
            attempt,
            RunCommand::UpdateControl(AttemptControl {
                suspend_sequence,
                ..AttemptControl::default()
            }),
        );
    }

    pub(super) fn update_preemption_state(
        &self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
    ) {
        let Some(allocation_id) = self.runs.get(attempt).and_then(|tracker| tracker.allocation_id)
        else {
            return;
        };
        let Some(run) = context.state.runs.get(attempt) else { return };
        let preemption_state = compute_preemption_state(context, run);
        context.scheduler.set_preemption_state(allocation_id, preemption_state);
    }

    /// Recomputes the preemption state of every run after a policy change, which may have added or
    /// removed the checkpoint command.
    pub fn update_all_preemption_states(&self, context: &mut LeaderContext<'_>) {
        for attempt in context.state.runs.keys().cloned().collect::<Vec<_>>() {
            self.update_preemption_state(context, &attempt);
        }
    }
}

fn compute_preemption_state(context: &LeaderContext<'_>, run: &Run) -> PreemptionState {
    let (spec, now) = (&run.assignment.spec, context.now.wall);
    let is_running =
        run.node_launches.iter().all(|node_launch| node_launch.phase == AttemptPhase::Running);
    let checkpoint_config = &context.get_policy().execution.checkpoint;
    PreemptionState {
        can_suspend: is_running,
        can_checkpoint: is_running
            && spec
                .checkpoint
                .as_ref()
                .is_some_and(|checkpoint_spec| checkpoint_config.can_checkpoint(checkpoint_spec))
            && run
                .last_checkpoint_failure
                .is_none_or(|timestamp| now > timestamp + checkpoint_config.timeout),
        can_requeue: spec.rerunnable,
        frees_memory: matches!(spec.request.get_vm_mode(), Some(VmMode::Dedicated(_))),
        unsaved_work_since: run.started.map_or(now, |started| started + run.suspension.total),
        pending_mode: if run.is_stopping() {
            Some(PreemptMode::Requeue)
        } else if run.is_preempt_checkpoint_pending() {
            Some(PreemptMode::Checkpoint)
        } else {
            (run.control.is_suspended() && !run.is_suspended()).then_some(PreemptMode::Suspend)
        },
        suspended_remaining: run
            .is_suspended()
            .then(|| get_max_allocation_end(context, run).duration_since(now)),
    }
}
