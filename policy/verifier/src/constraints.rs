//! The constraints of one policy table. The site, a queue, a project and a parallel environment
//! each define constraints, and a job must satisfy all of them.

use std::fmt;

use hansa_model::policy::{
    JobsConfig, ParallelEnvironment, ProjectConfig, QueueConfig, ResourceBounds, ResourceDefaults,
};
use hansa_model::{ProjectName, QueueName, Text};

#[derive(Clone, Copy)]
pub(crate) struct Constraints<'a> {
    pub scope: ConstraintScope<'a>,
    pub defaults: Option<&'a ResourceDefaults>,
    pub environments: Option<&'a [Text]>,
    pub min: &'a ResourceBounds,
    pub max: &'a ResourceBounds,
    pub clamps_walltime: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConstraintScope<'a> {
    Site,
    Queue(&'a QueueName),
    Project(&'a ProjectName),
    Environment(&'a str),
}

impl fmt::Display for ConstraintScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Site => f.write_str("this site"),
            Self::Queue(name) => write!(f, "queue {name}"),
            Self::Project(name) => write!(f, "project {name}"),
            Self::Environment(name) => write!(f, "parallel environment {name}"),
        }
    }
}

impl<'a> Constraints<'a> {
    pub fn from_site(jobs: &'a JobsConfig) -> Self {
        let (defaults, clamps_walltime) = (Some(&jobs.defaults), jobs.cut_walltime);
        Self {
            defaults,
            clamps_walltime,
            ..Self::from_bounds(ConstraintScope::Site, &jobs.min, &jobs.max)
        }
    }

    pub fn from_queue((name, queue): (&'a QueueName, &'a QueueConfig)) -> Self {
        Self {
            defaults: Some(&queue.defaults),
            environments: queue.parallel_environments.as_deref(),
            clamps_walltime: queue.cut_walltime,
            ..Self::from_bounds(ConstraintScope::Queue(name), &queue.min, &queue.max)
        }
    }

    pub fn from_project((name, project): (&'a ProjectName, &'a ProjectConfig)) -> Self {
        Self {
            defaults: Some(&project.defaults),
            environments: project.parallel_environments.as_deref(),
            clamps_walltime: project.cut_walltime,
            ..Self::from_bounds(ConstraintScope::Project(name), &project.min, &project.max)
        }
    }

    pub fn from_environment((name, environment): (&'a Text, &'a ParallelEnvironment)) -> Self {
        Self::from_bounds(ConstraintScope::Environment(name), &environment.min, &environment.max)
    }

    fn from_bounds(
        scope: ConstraintScope<'a>,
        min: &'a ResourceBounds,
        max: &'a ResourceBounds,
    ) -> Self {
        Self { scope, defaults: None, environments: None, min, max, clamps_walltime: false }
    }
}

/// Returns the first default that `get_value` finds in `constraints`, with its scope.
pub(crate) fn find_default<'a, T>(
    constraints: &[Constraints<'a>],
    get_value: impl Fn(&'a ResourceDefaults) -> Option<T>,
) -> Option<(ConstraintScope<'a>, T)> {
    constraints
        .iter()
        .find_map(|constraints| Some((constraints.scope, get_value(constraints.defaults?)?)))
}
