//! The executor's representation of an attempt: one launch per node, and their aggregate state.

use std::sync::Arc;

use hansa_api::Assignment;
use hansa_model::codec::Since;
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, AttemptResult, BlockedResources, ControlAck, Epoch,
    ExceededLimit, ExitReason, JobId, LaunchId, NodeName, SuspensionTime, TimestampMs,
};
use hansa_protocol::AttemptPlacement;
use serde::{Deserialize, Serialize};

const EVICTION_CAUSE: &str = "an operator of that site stopped it";
/// The maximum number of per-node remarks, such as the location of retained files, in a job's
/// result.
const MAX_NODE_REMARKS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    pub assignment: Arc<Assignment>,
    /// One launch per node. The first launch runs the script.
    pub node_launches: Vec<NodeLaunch>,
    pub control: AttemptControl,
    pub launched: TimestampMs,
    pub started: Option<TimestampMs>,
    /// Whether all secondary nodes are ready, so that the first node's launch may have been sent.
    pub can_launch_first: bool,
    /// The exit reason of a secondary node's launch that ended while the script still needed it.
    pub secondary_failure: Option<ExitReason>,
    pub eviction: Option<Eviction>,
    /// When a preemption checkpoint last failed.
    pub last_checkpoint_failure: Option<TimestampMs>,
    pub suspension: SuspensionTime,
    /// Whether the run holds a reference to its payload. False for a run that was adopted from an
    /// agent after a restore.
    pub has_payload_reference: bool,
    /// The resources that the attempt blocks, if they exceed its request.
    #[serde(with = "Since::<2>")]
    pub blocked: Option<BlockedResources>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NodeLaunch {
    pub node: NodeName,
    /// The launch id. It is `None` only after a restore, until the node's agent registers.
    pub launch: Option<LaunchId>,
    pub phase: AttemptPhase,
    pub control_ack: ControlAck,
}

/// The reason that the executor has stopped a run without a request from the origin.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Eviction {
    /// Deleted by an operator.
    Deleted,
    /// Stopped by an operator, for the origin to rerun.
    Rerun,
    Preempted,
}

impl Run {
    pub(super) fn new(assignment: Arc<Assignment>, now: TimestampMs) -> Self {
        let mut seen = std::collections::BTreeSet::new();
        let nodes =
            assignment.placement.iter().map(|slice| &slice.node).filter(|&node| seen.insert(node));
        let create_launch = |node: &NodeName| NodeLaunch {
            node: node.clone(),
            launch: None,
            phase: AttemptPhase::Preparing,
            control_ack: ControlAck::default(),
        };
        let node_launches: Vec<_> = nodes.map(create_launch).collect();
        Self {
            can_launch_first: node_launches.len() == 1,
            assignment,
            node_launches,
            control: AttemptControl::default(),
            launched: now,
            started: None,
            secondary_failure: None,
            eviction: None,
            last_checkpoint_failure: None,
            suspension: SuspensionTime::default(),
            has_payload_reference: false,
            blocked: None,
        }
    }

    pub fn find_launch_index(&self, node: &NodeName) -> Option<usize> {
        self.node_launches.iter().position(|node_launch| node_launch.node == *node)
    }

    /// Returns when the job's walltime expires, excluding overhead and any suspension after `now`.
    pub fn get_walltime_deadline(&self, now: TimestampMs) -> TimestampMs {
        let walltime = self.assignment.class.request.walltime + self.control.extension;
        self.started.unwrap_or(self.launched) + walltime + self.suspension.get_total_at(now)
    }

    /// Whether every node has suspended the job, so that its CPUs are free.
    pub fn is_suspended(&self) -> bool {
        let is_stopped = |node_launch: &NodeLaunch| {
            node_launch.control_ack.suspend_sequence == self.control.suspend_sequence
                || node_launch.phase.get_result().is_some()
        };
        self.control.is_suspended() && self.node_launches.iter().all(is_stopped)
    }

    /// Whether all of the run's processes have been requested to exit.
    pub fn is_stopping(&self) -> bool {
        let has_script_exited = self
            .node_launches
            .first()
            .is_some_and(|node_launch| node_launch.phase.get_result().is_some());
        self.control.stop || self.secondary_failure.is_some() || has_script_exited
    }

    pub fn is_preempt_checkpoint_pending(&self) -> bool {
        self.node_launches.first().is_some_and(|node_launch| {
            node_launch.control_ack.preempt_checkpoint_count < self.control.preempt_checkpoint_count
        })
    }

    pub fn get_checkpoint_failures(&self) -> (u32, String) {
        self.node_launches
            .first()
            .map(|node_launch| node_launch.control_ack.checkpoint_failures.clone())
            .unwrap_or_default()
    }

    /// Whether any process of the run may still exist.
    pub fn has_processes(&self) -> bool {
        self.node_launches.iter().any(|node_launch| node_launch.phase.get_result().is_none())
    }

    /// Returns the desired control for the launch at `launch_index`.
    pub fn get_launch_control(&self, launch_index: usize) -> AttemptControl {
        let AttemptControl { stop, extension, suspend_sequence, .. } = self.control;
        if launch_index > 0 {
            return AttemptControl {
                stop: self.is_stopping(),
                extension,
                suspend_sequence,
                ..AttemptControl::default()
            };
        }
        let is_interrupted = matches!(self.eviction, Some(Eviction::Preempted | Eviction::Rerun))
            || matches!(self.secondary_failure, Some(ExitReason::Lost(_)));
        let is_rerun = self.control.will_rerun || is_interrupted && self.assignment.spec.rerunnable;
        AttemptControl {
            stop: stop || self.secondary_failure.is_some(),
            will_rerun: is_rerun,
            ..self.control.clone()
        }
    }

    /// Returns the attempt's phase: that of the script, except that it does not end until every
    /// node's launch has ended.
    pub fn get_phase(&self) -> AttemptPhase {
        let Some((first, others)) = self.node_launches.split_first() else {
            return AttemptPhase::Preparing;
        };
        match &first.phase {
            AttemptPhase::Exiting(result)
                if others.iter().all(|node_launch| node_launch.phase.is_ended()) =>
            {
                AttemptPhase::Exiting(self.aggregate_results(result, others))
            }
            AttemptPhase::Ended(result)
                if others.iter().all(|node_launch| node_launch.phase.is_ended()) =>
            {
                AttemptPhase::Ended(self.aggregate_results(result, others))
            }
            _ if self.started.is_some() => AttemptPhase::Running,
            _ => AttemptPhase::Preparing,
        }
    }

    /// Returns the phase to report to the origin. A script can fail because of a dead node before
    /// this site detects the node's failure.
    pub fn get_reported_phase(&self) -> AttemptPhase {
        let mut phase = self.get_phase();
        // No other node can change a successful result, so its stage-out does not wait for an
        // unreachable node.
        if let Some((first, others)) = self.node_launches.split_first()
            && let Some(result) = first.phase.get_result()
            && result.exit_reason == ExitReason::Exited(0)
            && phase.get_result().is_none()
        {
            return AttemptPhase::Exiting(self.aggregate_results(result, others));
        }
        // The first node enforces the walltime. The limit on another node only ends its allocation,
        // as when its stop is delayed by a partition, and does not replace the script's own result.
        if let AttemptPhase::Exiting(result) | AttemptPhase::Ended(result) = &mut phase
            && result.exit_reason == ExitReason::OverLimit(ExceededLimit::Walltime)
            && let Some(script) =
                self.node_launches.first().and_then(|first| first.phase.get_result())
            && matches!(script.exit_reason, ExitReason::Exited(_) | ExitReason::Lost(_))
        {
            result.exit_reason = script.exit_reason.clone();
        }
        let find_loss =
            |node_launch: &NodeLaunch| match &node_launch.phase.get_result()?.exit_reason {
                ExitReason::Lost(cause) => {
                    Some(format!("{cause}, on its node {}", node_launch.node))
                }
                _ => None,
            };
        if let AttemptPhase::Exiting(result) | AttemptPhase::Ended(result) = &mut phase
            && matches!(result.exit_reason, ExitReason::Exited(1..) | ExitReason::Signalled(_))
            && !self.control.stop
            && let Some(cause) = self.node_launches.iter().skip(1).find_map(find_loss)
        {
            result.exit_reason =
                ExitReason::Lost(format!("{cause}; its script {}", result.exit_reason));
        }
        phase
    }

    pub fn get_placement(&self) -> AttemptPlacement {
        let Assignment { placement, account, start_kind, .. } = &*self.assignment;
        AttemptPlacement {
            placement: placement.clone(),
            account: account.clone(),
            start_kind: *start_kind,
        }
    }

    fn aggregate_results(&self, first: &AttemptResult, others: &[NodeLaunch]) -> AttemptResult {
        let mut result = first.clone();
        for usage in others
            .iter()
            .filter_map(|node_launch| node_launch.phase.get_result())
            .map(|node_result| node_result.usage)
        {
            result.usage.cpu_time = result.usage.cpu_time + usage.cpu_time;
            result.usage.peak_mem.0 = result.usage.peak_mem.0.saturating_add(usage.peak_mem.0);
        }
        let remarks = self
            .node_launches
            .iter()
            .filter_map(|node_launch| node_launch.phase.get_result()?.remark.as_deref());
        let mut remarks: Vec<&str> = remarks.collect();
        if remarks.len() > MAX_NODE_REMARKS {
            remarks.splice(MAX_NODE_REMARKS.., ["and so on, on other nodes"]);
        }
        result.remark = (!remarks.is_empty()).then(|| remarks.join("; "));
        result.exit_reason = match (&first.exit_reason, &self.secondary_failure) {
            (script_reason, None) | (script_reason @ ExitReason::Exited(0), _) => {
                script_reason.clone()
            }
            (script_reason, Some(secondary_reason @ ExitReason::LaunchFailed { .. }))
                if script_reason.is_not_started() =>
            {
                secondary_reason.clone()
            }
            (script_reason, _) if script_reason.is_not_started() => script_reason.clone(),
            (_, Some(secondary_reason @ (ExitReason::OverLimit(_) | ExitReason::Lost(_)))) => {
                secondary_reason.clone()
            }
            (_, Some(secondary_reason)) => {
                ExitReason::Lost(format!("on another of its nodes it {secondary_reason}"))
            }
        };
        match self.eviction.filter(|_| matches!(result.exit_reason, ExitReason::Signalled(_))) {
            Some(Eviction::Preempted) => result.exit_reason = ExitReason::Preempted,
            Some(Eviction::Rerun) => result.exit_reason = ExitReason::Lost(EVICTION_CAUSE.into()),
            Some(Eviction::Deleted) => {
                _ = result.remark.get_or_insert_with(|| EVICTION_CAUSE.into())
            }
            None => {}
        }
        result
    }
}

impl super::SiteState {
    /// Returns the latest run of `job` that this executor still has.
    pub fn find_latest_run(&self, job: &JobId) -> Option<(&AttemptId, &Run)> {
        let latest = AttemptId { job: job.clone(), epoch: Epoch(u64::MAX), serial: u64::MAX };
        let (attempt, run) = self.runs.range(..=latest).next_back()?;
        (attempt.job == *job).then_some((attempt, run))
    }
}
