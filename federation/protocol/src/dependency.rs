//! Dependencies on the jobs of another site.
//!
//! The dependent job's origin stores the dependency, and repeats [`DependencyMessage::Watch`] until
//! it has logged a final state. The target's origin stores nothing: it responds from its jobs and
//! its history, and reports a later change for as long as the connection lasts.

use hansa_model::{DependencyKind, JobId};
use serde::{Deserialize, Serialize};

/// The maximum number of dependencies in one message.
pub const MAX_DEPENDENCIES_PER_MESSAGE: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DependencyMessage {
    /// To the targets' origin: requests the state of each dependency, now and when it is final.
    Watch(Vec<RemoteDependency>),
    Report(Vec<(RemoteDependency, DependencyState)>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RemoteDependency {
    pub target: JobId,
    pub condition: DependencyCondition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DependencyCondition {
    Started,
    Succeeded,
    Failed,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DependencyState {
    Satisfied,
    Pending,
    /// The target has finished without meeting the condition.
    Unsatisfiable,
    /// The target is neither a job of its site nor in that site's history.
    UnknownTarget,
    /// The requester may not see the target. This state is not final, since policies change.
    HiddenTarget,
}

impl From<DependencyKind> for DependencyCondition {
    fn from(kind: DependencyKind) -> Self {
        use DependencyKind::*;
        match kind {
            After | Before => Self::Started,
            AfterOk | BeforeOk => Self::Succeeded,
            AfterNotOk | BeforeNotOk => Self::Failed,
            AfterAny | BeforeAny | RunOne => Self::Ended,
        }
    }
}

impl DependencyCondition {
    pub fn as_verb(self) -> &'static str {
        match self {
            Self::Started => "start",
            Self::Succeeded => "succeed",
            Self::Failed => "fail",
            Self::Ended => "end",
        }
    }
}

impl DependencyState {
    /// Returns why `condition` can never be met by `target`, or `None` if it still can.
    pub fn describe_failure(
        self,
        target: &JobId,
        condition: DependencyCondition,
    ) -> Option<String> {
        match self {
            Self::Unsatisfiable => Some(format!("{target} did not {}", condition.as_verb())),
            Self::UnknownTarget => Some(format!("{target} is not known")),
            Self::Satisfied | Self::Pending | Self::HiddenTarget => None,
        }
    }
}
