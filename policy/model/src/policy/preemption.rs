//! `[queues.NAME.preempt]` and `[execution.checkpoint]`: preemption and checkpoint settings.

use serde::{Deserialize, Serialize};

use super::{NodeCommand, Policy, QueueConfig, QueueKind, ValidationError};
use crate::{CheckpointSpec, DurationMs, QueueName};

/// Specifies which jobs a queue's local jobs may preempt.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PreemptRule {
    /// Preemptible queues. Each must have a lower `priority`, so no two jobs can preempt each
    /// other.
    pub queues: Vec<QueueName>,
    /// Whether remote jobs in any queue are preemptible.
    pub guests: bool,
    /// Preemption modes in order of preference. A mode is used only if no earlier one frees enough
    /// resources.
    pub by: Vec<PreemptMode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PreemptMode {
    /// The job is suspended on its nodes and releases its CPUs.
    Suspend,
    /// The job is checkpointed and requeued.
    Checkpoint,
    /// The job is killed and requeued.
    Requeue,
}

impl Default for PreemptRule {
    fn default() -> Self {
        let by = vec![PreemptMode::Suspend, PreemptMode::Checkpoint, PreemptMode::Requeue];
        Self { queues: Vec::new(), guests: false, by }
    }
}

impl PreemptRule {
    pub(super) fn validate_rule(
        &self,
        queue: &QueueConfig,
        policy: &Policy,
    ) -> Result<(), ValidationError> {
        if !matches!(queue.kind, QueueKind::Local | QueueKind::Global | QueueKind::Draining) {
            return Err(ValidationError::new(
                "preempt",
                "only a local or global queue may set `preempt`",
            ));
        }
        if self.queues.is_empty() && !self.guests {
            return Err(ValidationError::new("preempt", "list `queues`, or set `guests = true`"));
        }
        if self.by.is_empty()
            || (1..self.by.len()).any(|index| self.by[..index].contains(&self.by[index]))
        {
            let cause = "list one or more of suspend, checkpoint and requeue, each once";
            return Err(ValidationError::from_key_path(["preempt", "by"], cause));
        }
        for name in &self.queues {
            let cause = match policy.queues.get(name) {
                None => format!("there is no queue {name}"),
                Some(other) if other.priority >= queue.priority => {
                    format!("this queue's `priority` must be higher than that of queue {name}")
                }
                Some(_) => continue,
            };
            return Err(ValidationError::from_key_path(["preempt", "queues"], cause));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct CheckpointConfig {
    /// Checkpoints a job that has no checkpoint signal. Runs as the job's user.
    pub command: Option<NodeCommand>,
    /// Runs instead of the job's script when a checkpoint written by `command` exists.
    pub restart: Option<NodeCommand>,
    pub timeout: DurationMs,
    /// Default interval for a job that requests periodic checkpoints without an interval.
    pub every: DurationMs,
    /// Minimum interval between checkpoints, regardless of the job's request.
    pub min_interval: DurationMs,
}

impl Default for CheckpointConfig {
    fn default() -> Self {
        Self {
            command: None,
            restart: None,
            timeout: DurationMs::from_secs(300),
            every: DurationMs::from_secs(3600),
            min_interval: DurationMs::from_secs(60),
        }
    }
}

impl CheckpointConfig {
    /// Whether this site can checkpoint a job that has the options `checkpoint`.
    pub fn can_checkpoint(&self, checkpoint: &CheckpointSpec) -> bool {
        checkpoint.signal.is_some() || self.command.is_some()
    }

    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        let reject_key = |key, cause| {
            Err(ValidationError::from_key_path(["execution", "checkpoint", key], cause))
        };
        match (&self.command, &self.restart) {
            (Some(_), None) => {
                reject_key("command", "a checkpoint command needs a `restart` command too")
            }
            (None, Some(_)) => reject_key(
                "restart",
                "a restart command needs a `command` that checkpoints the job",
            ),
            _ if self.timeout == DurationMs::ZERO => {
                reject_key("timeout", "the duration must be longer than zero")
            }
            _ => Ok(()),
        }
    }
}
