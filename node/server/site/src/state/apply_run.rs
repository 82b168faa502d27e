//! Applies the executor's commands on an attempt that runs on its nodes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use hansa_model::{AttemptId, AttemptPhase, ExitReason, LaunchId, NodeName, Version};

use super::{ApplyEffects, CowArc, Run, SiteState, StateError};
use crate::record::RunCommand;
use crate::{AccountingRecord, FinalStatus, StoreWrite};

impl SiteState {
    pub(super) fn apply_run_command(
        &mut self,
        attempt: &AttemptId,
        command: &RunCommand,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let (timestamp, epoch) = (self.timestamp, self.epoch);
        match command {
            RunCommand::Launch(assignment) => {
                if self.runs.contains_key(attempt) {
                    return Err(StateError::DuplicateLaunch(attempt.clone()));
                }
                let mut run = Run::new(assignment.clone(), timestamp);
                for node_launch in &mut run.node_launches {
                    let node = self.get_node_mut(&node_launch.node)?;
                    let launch = LaunchId { epoch, serial: node.next_launch };
                    node.next_launch += 1;
                    node.launches.insert(launch, attempt.clone());
                    node_launch.launch = Some(launch);
                }
                run.has_payload_reference = true;
                self.account_leases.record_launch(assignment);
                self.payloads.add_reference(assignment.payload, &());
                self.runs.insert(attempt.clone(), run.into());
            }
            RunCommand::Adopt { node, launch } => {
                let create_run = || Run {
                    can_launch_first: true,
                    ..Run::new(launch.assignment.clone(), timestamp)
                };
                let run = self.runs.entry(attempt.clone()).or_insert_with(|| create_run().into());
                let launch_index = get_launch_index(run, node)?;
                run.node_launches[launch_index].launch = Some(launch.id);
                self.get_node_mut(node)?.launches.insert(launch.id, attempt.clone());
            }
            RunCommand::UpdateControl(control) => {
                let run = get_run_mut(&mut self.runs, attempt)?;
                run.control.merge_control(control);
                run.suspension.advance_sequence(control.suspend_sequence, timestamp);
                self.update_first_launch(attempt)?;
            }
            RunCommand::Evict(eviction) => {
                let run = get_run_mut(&mut self.runs, attempt)?;
                (run.control.stop, run.eviction) = (true, Some(*eviction));
                self.update_first_launch(attempt)?;
            }
            RunCommand::AcknowledgeControl(node, control_ack) => {
                let run = get_run_mut(&mut self.runs, attempt)?;
                let launch_index = get_launch_index(run, node)?;
                if control_ack.preempt_checkpoint_count
                    > run.node_launches[launch_index].control_ack.preempt_checkpoint_count
                {
                    run.last_checkpoint_failure = Some(timestamp);
                }
                run.node_launches[launch_index].control_ack.merge_ack(control_ack);
            }
            RunCommand::Report { node, phase } => {
                if self.apply_launch_phase(attempt, node, phase)? {
                    self.update_first_launch(attempt)?;
                }
            }
            RunCommand::StoreStatus(()) => {
                let run = get_run_mut(&mut self.runs, attempt)?;
                let AttemptPhase::Ended(result) = run.get_reported_phase() else {
                    return Err(StateError::NotEnded(attempt.clone()));
                };
                let (attempt, placement, started) =
                    (attempt.clone(), run.get_placement(), run.started);
                let (acknowledged_at, blocked) = (timestamp, run.blocked);
                let status =
                    FinalStatus { attempt, result, placement, started, acknowledged_at, blocked };
                effects.writes.push(StoreWrite::FinalStatus(Box::new(status)));
            }
            RunCommand::SetBlocked(blocked) => {
                get_run_mut(&mut self.runs, attempt)?.blocked = Some(*blocked)
            }
            RunCommand::Remove => self.remove_run(attempt, effects)?,
        }
        Ok(())
    }

    /// Applies a node's reported `phase`. Returns whether its launch advanced; an earlier or equal
    /// phase has no effect.
    fn apply_launch_phase(
        &mut self,
        attempt: &AttemptId,
        name: &NodeName,
        phase: &AttemptPhase,
    ) -> Result<bool, StateError> {
        let run = get_run_mut(&mut self.runs, attempt)?;
        let index = get_launch_index(run, name)?;
        if phase.get_sequence_number() <= run.node_launches[index].phase.get_sequence_number() {
            return Ok(false);
        }
        self.account_leases.record_launch_phase(&run.assignment, phase, self.timestamp);
        let result = phase.get_result();
        let has_started = result.is_none_or(|result| result.exit_reason.is_known_exit());
        if index == 0 && has_started {
            run.started.get_or_insert(
                self.timestamp - result.map(|result| result.usage.walltime).unwrap_or_default(),
            );
        } else if index > 0 && !run.get_launch_control(index).stop {
            run.secondary_failure = result.map(|result| result.exit_reason.clone());
        }
        let node_launch = &mut run.node_launches[index];
        node_launch.phase = phase.clone();
        let Some(node) = self.nodes.get_mut(name) else { return Ok(true) };
        if let Some(launch) = node_launch.launch.filter(|_| phase.is_ended()) {
            node.launches.remove(&launch);
        }
        Ok(true)
    }

    /// Enables the first node's launch once the other nodes are ready, or ends it if the run is
    /// stopping.
    fn update_first_launch(&mut self, attempt: &AttemptId) -> Result<(), StateError> {
        let run = get_run_mut(&mut self.runs, attempt)?;
        let Some((first, others)) =
            run.node_launches.split_first().filter(|_| !run.can_launch_first)
        else {
            return Ok(());
        };
        if run.get_launch_control(0).stop {
            let exit_reason = ExitReason::NotStarted("stopped before every node was ready".into());
            let node = first.node.clone();
            return self
                .apply_launch_phase(attempt, &node, &AttemptPhase::Ended(exit_reason.into()))
                .map(drop);
        }
        run.can_launch_first = !first.phase.is_ended()
            && others.iter().all(|node_launch| node_launch.phase == AttemptPhase::Running);
        Ok(())
    }

    fn remove_run(
        &mut self,
        attempt: &AttemptId,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let Entry::Occupied(entry) = self.runs.entry(attempt.clone()) else {
            return Err(StateError::UnknownRun(attempt.clone()));
        };
        let AttemptPhase::Ended(result) = entry.get().get_phase() else {
            return Err(StateError::NotEnded(attempt.clone()));
        };
        let run = entry.remove();
        if run.has_payload_reference {
            self.release_payload(run.assignment.payload, effects);
        }
        // A lost script has no known usage, even if another node reported a limit. Replicas of
        // version 1 record such an attempt, so the check applies only once all are upgraded.
        let script_result = run.node_launches.first().and_then(|first| first.phase.get_result());
        let is_script_lost = self.version > Version::FIRST
            && script_result.is_some_and(|script| !script.exit_reason.is_known_exit());
        if run.assignment.is_remote
            && !is_script_lost
            && result.exit_reason.is_known_exit()
            && let Some(started) = run.started
        {
            effects.writes.push(StoreWrite::Accounting(Box::new(AccountingRecord {
                attempt: attempt.clone(),
                class: run.assignment.class.clone(),
                exec_site: self.name.clone(),
                submitted: None,
                ended: started + result.usage.walltime + run.suspension.total,
                usage: result.usage,
                exit_status: result.exit_reason.to_exit_status(),
                blocked: run.blocked,
            })));
        }
        Ok(())
    }
}

fn get_run_mut<'a>(
    runs: &'a mut BTreeMap<AttemptId, CowArc<Run>>,
    attempt: &AttemptId,
) -> Result<&'a mut Run, StateError> {
    let run = runs.get_mut(attempt).ok_or_else(|| StateError::UnknownRun(attempt.clone()))?;
    Ok(run)
}

fn get_launch_index(run: &Run, node: &NodeName) -> Result<usize, StateError> {
    run.find_launch_index(node).ok_or_else(|| StateError::NotOnNode {
        attempt: run.assignment.attempt.clone(),
        node: node.clone(),
    })
}
