//! `[fairshare]`: the share tree and usage decay settings.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;

use super::{Acl, ValidationError};
use crate::{DurationMs, GroupName, ProjectName, Text};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct FairshareConfig {
    /// Time after which recorded usage has decayed to half.
    pub half_life: DurationMs,
    /// Weight of a user's usage at other sites. Local usage has weight 1.
    pub remote_weight: f64,
    pub weights: ResourceWeights,
    /// Shares of users relative to their siblings in the tree, keyed by `name` or `name@site`. The
    /// default is 1.
    pub users: BTreeMap<Text, NonZeroU32>,
    /// Share tree nodes by path, such as `physics/theory`. A job belongs to the deepest node that
    /// matches it.
    pub branches: BTreeMap<Text, ShareTreeNode>,
}

impl Default for FairshareConfig {
    fn default() -> Self {
        Self {
            half_life: DurationMs::from_secs(7 * 86_400),
            remote_weight: 1.0,
            weights: ResourceWeights::default(),
            users: BTreeMap::new(),
            branches: BTreeMap::new(),
        }
    }
}

/// Factors on a job's share of each resource of a node. The largest product is charged.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ResourceWeights {
    pub ncpus: f64,
    pub mem: f64,
    pub ngpus: f64,
}

impl Default for ResourceWeights {
    fn default() -> Self {
        Self { ncpus: 1.0, mem: 1.0, ngpus: 1.0 }
    }
}

/// A share tree node. It matches the jobs of any of its `users`, `groups` or `projects`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShareTreeNode {
    pub shares: NonZeroU32,
    #[serde(default)]
    pub users: Acl,
    #[serde(default)]
    pub groups: Vec<GroupName>,
    #[serde(default)]
    pub projects: Vec<ProjectName>,
}

impl FairshareConfig {
    /// Whether the policy assigns shares to any user or branch.
    pub fn has_shares(&self) -> bool {
        !self.users.is_empty() || !self.branches.is_empty()
    }

    pub fn validate_config(&self) -> Result<(), ValidationError> {
        if self.half_life == DurationMs::ZERO {
            return Err(ValidationError::from_key_path(
                ["fairshare", "half_life"],
                "the duration must be longer than zero",
            ));
        }
        if !(0.0..=1000.0).contains(&self.remote_weight) {
            return Err(ValidationError::from_key_path(
                ["fairshare", "remote_weight"],
                "the value must be from 0 to 1000",
            ));
        }
        let ResourceWeights { ncpus, mem, ngpus } = self.weights;
        for (resource, weight) in [("ncpus", ncpus), ("mem", mem), ("ngpus", ngpus)] {
            if !(0.0..=1000.0).contains(&weight) {
                return Err(ValidationError::from_key_path(
                    ["fairshare", "weights", resource],
                    "the value must be from 0 to 1000",
                ));
            }
        }
        for path in self.branches.keys() {
            if let Some((parent, _)) = path.rsplit_once('/')
                && !self.branches.contains_key(parent)
            {
                let cause = format!("parent branch {parent:?} is not defined");
                return Err(ValidationError::from_key_path(["fairshare", "branches", path], cause));
            }
        }
        Ok(())
    }
}
