//! `[jobs]`, `[projects.NAME]` and `[parallel_environments.NAME]`: the verifier's rules.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;

use super::{Acl, ScalarValue};
use crate::{ByteSize, DurationMs, ProjectName, QueueName, Text};

/// Rules for every job of the site.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct JobsConfig {
    /// Fields that a job must specify. A default project or parallel environment satisfies the
    /// requirement.
    pub require: Vec<RequiredField>,
    pub default_project: Option<ProjectName>,
    pub defaults: ResourceDefaults,
    pub min: ResourceBounds,
    pub max: ResourceBounds,
    /// Clamp a walltime above `max` instead of rejecting the job.
    pub cut_walltime: bool,
    /// A pending job with at least `reserve_from_ncpus` CPUs gets a backfill reservation.
    pub reserve_from_ncpus: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequiredField {
    Project,
    ParallelEnvironment,
    Walltime,
    Mem,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ProjectConfig {
    /// The project's members. `None` allows all users.
    pub users: Option<Acl>,
    /// Queue for the project's jobs that specify none.
    pub default_queue: Option<QueueName>,
    /// Allowed queues. `None` allows all.
    pub queues: Option<Vec<QueueName>>,
    /// Allowed parallel environments. `None` allows all.
    pub parallel_environments: Option<Vec<Text>>,
    pub defaults: ResourceDefaults,
    pub min: ResourceBounds,
    pub max: ResourceBounds,
    pub cut_walltime: bool,
}

/// How a job's slots (CPUs) are distributed over nodes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ParallelEnvironment {
    /// Slots on each node. The job must request a multiple of `slots_per_node`.
    pub slots_per_node: Option<NonZeroU32>,
    /// All slots are on one node.
    pub one_node: bool,
    pub min: ResourceBounds,
    pub max: ResourceBounds,
}

/// Default values for resources that a job does not request.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ResourceDefaults {
    pub walltime: Option<DurationMs>,
    /// Default memory per chunk.
    pub mem: Option<ByteSize>,
    pub mem_per_cpu: Option<ByteSize>,
    pub parallel_environment: Option<Text>,
    /// Default resources per chunk, in `select` syntax.
    pub resources: BTreeMap<Text, ScalarValue>,
}

/// Minimum or maximum amounts that one job may request, summed over its chunks.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ResourceBounds {
    pub walltime: Option<DurationMs>,
    pub ncpus: Option<u64>,
    pub ngpus: Option<u64>,
    pub chunks: Option<u64>,
    pub mem: Option<ByteSize>,
    /// Memory that must fit on one node: that of one chunk, or of all chunks with `place=pack`.
    pub mem_per_node: Option<ByteSize>,
    /// Counted resources, as numbers or sizes.
    pub resources: BTreeMap<Text, ByteSize>,
}
