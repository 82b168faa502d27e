//! `[[limits]]`: limits on concurrently running jobs at this site.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{GlobPattern, Policy, ResourceKind, ScalarValue, ValidationError};
use crate::{ByteSize, Text};

/// Limits the running jobs that match all configured patterns. Each queue, user, group or project
/// that a pattern matches has a separate counter; fields without a pattern share one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RunLimit {
    pub queue: Option<GlobPattern>,
    /// The user pattern, matched against `name` for local users and `name@site` for remote users.
    pub user: Option<GlobPattern>,
    pub group: Option<GlobPattern>,
    pub project: Option<GlobPattern>,
    /// Maximum amounts, keyed by `jobs`, `ncpus`, `mem`, `ngpus`, or any counted resource or
    /// licence.
    pub max: BTreeMap<Text, ScalarValue>,
}

impl RunLimit {
    pub fn validate_limit(&self, index: usize, policy: &Policy) -> Result<(), ValidationError> {
        let index = index.to_string();
        if let Some(queue) = &self.queue
            && !policy.queues.keys().any(|name| queue.matches_name(name.as_str()))
        {
            return Err(ValidationError::from_key_path(
                ["limits", &index, "queue"],
                format!("no queue matches {queue}"),
            ));
        }
        if self.max.is_empty() {
            return Err(ValidationError::from_key_path(
                ["limits", &index],
                "add a bound, such as max.jobs = 100",
            ));
        }
        for (name, ScalarValue(amount)) in &self.max {
            let key = ["limits", &index, "max", name];
            let kind = ResourceKind::from_name(name, &policy.resources);
            if !matches!(name.as_str(), "jobs" | "ncpus" | "mem" | "ngpus")
                && !matches!(kind, Some(ResourceKind::Counted | ResourceKind::Licence))
            {
                let cause = "the key must be one of jobs, ncpus, mem, ngpus, a counted resource or a licence";
                return Err(ValidationError::from_key_path(key, cause));
            }
            amount
                .parse::<ByteSize>()
                .map_err(|error| ValidationError::from_key_path(key, error))?;
        }
        Ok(())
    }
}
