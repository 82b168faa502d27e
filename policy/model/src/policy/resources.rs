//! `[resources.NAME]` and `[[nodes]]`: resource definitions and their assignment to nodes.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

use super::values::get_default_duration;
use super::{GlobPattern, Policy, ScalarValue, ValidationError};
use crate::{ByteSize, DurationMs, QueueName, RequestError, Text, ValueError, vm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResourceKind {
    /// A consumable number or size on each node.
    Counted,
    /// A flag, false on nodes that do not define it.
    Boolean,
    /// A node has one or more values. A job lists the accepted values, and excluded values with a
    /// `^` prefix.
    String,
    /// A non-consumable number or size. The node's value must be at least the requested one.
    Minimum,
    /// A consumable counted site-wide, which may also be used outside the site.
    #[serde(alias = "license")]
    Licence,
    /// Accepted and visible to scripts and rules, but not matched against nodes.
    Note,
    /// A GPU's compute capability.
    #[serde(rename = "gpu_capability")]
    Capability,
}

/// Resources defined at every site. In addition, any `cl_NAME` is a boolean.
pub const BUILT_IN_RESOURCES: [(&str, ResourceKind); 24] = {
    use ResourceKind::{Capability, Counted, Minimum, Note, String};
    [
        ("scratch_local", Counted),
        ("scratch_ssd", Counted),
        ("scratch_shared", Counted),
        ("scratch_shm", Note),
        ("gpu_mem", Minimum),
        ("gpu_cap", Capability),
        ("gpu_model", String),
        ("cuda_version", Minimum),
        ("spec", Minimum),
        ("cluster", String),
        ("host", String),
        ("vnode", String),
        ("arch", String),
        ("os", String),
        ("osfamily", String),
        ("cpu_vendor", String),
        ("infiniband", String),
        (vm::IMAGE_RESOURCE, String),
        (vm::VM_SYSTEM_RESOURCE, String),
        (vm::VM_CLUSTER_RESOURCE, String),
        (vm::VM_NETWORK_RESOURCE, String),
        (vm::VM_ADDRESS_RESOURCE, String),
        ("software", Note),
        ("scheduler", Note),
    ]
};

impl ResourceKind {
    /// Returns the kind of resource `name`, or `None` if it is neither in `defined` nor built in.
    pub fn from_name(name: &str, defined: &BTreeMap<Text, ResourceConfig>) -> Option<Self> {
        defined.get(name).map(|resource| resource.kind).or_else(|| Self::from_built_in_name(name))
    }

    pub fn from_built_in_name(name: &str) -> Option<Self> {
        let entry = BUILT_IN_RESOURCES.iter().find(|(built_in_name, _)| *built_in_name == name);
        entry.map(|(_, kind)| *kind).or(name.starts_with("cl_").then_some(Self::Boolean))
    }

    /// Checks that `text` is a valid job or node value for a resource of this kind.
    pub fn validate_value(self, text: &str) -> Result<(), ValueError> {
        let check_format = |is_valid: bool, kind, hint| {
            if is_valid { Ok(()) } else { Err(ValueError::new(kind, text, hint)) }
        };
        match self {
            Self::Counted | Self::Licence => check_format(
                parse_amount(text).is_some(),
                "amount",
                "expected an integer or a size",
            ),
            Self::Boolean => {
                check_format(parse_boolean(text).is_some(), "boolean", "expected True or False")
            }
            Self::Minimum => check_format(
                parse_thousandths(text).is_some(),
                "minimum value",
                "expected a number or a size",
            ),
            Self::Capability => check_format(
                text.split(',').all(|item| parse_gpu_capability(item).is_some()),
                "GPU capability",
                "expected a form such as compute_70 or sm_72",
            ),
            Self::String | Self::Note => Ok(()),
        }
    }
}

/// Parses an integer or a size.
pub fn parse_amount(text: &str) -> Option<u64> {
    text.parse::<ByteSize>().ok().map(|size| size.0)
}

/// Parses a decimal number or a size, and returns it in thousandths.
pub fn parse_thousandths(text: &str) -> Option<u64> {
    let parse_decimal = || text.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let integer = parse_amount(text).map(|amount| amount.saturating_mul(1000));
    integer.or_else(|| parse_decimal().map(|number| (number * 1000.0).round() as u64))
}

/// Parses any PBS boolean syntax. An empty value is true.
pub fn parse_boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "" | "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

/// Parses a GPU capability. Returns the version times ten, and whether the major version must
/// match, as for `sm_72`.
pub fn parse_gpu_capability(text: &str) -> Option<(u32, bool)> {
    let text = text.trim().to_ascii_lowercase();
    let (prefix, version) = text.split_once('_').unwrap_or(("compute", &text));
    let version = version.replace('.', "").parse().ok()?;
    matches!(prefix, "compute" | "sm").then_some((version, prefix == "sm"))
}

/// `[resources.NAME]`. All fields except `kind` apply only to licences.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResourceConfig {
    pub kind: ResourceKind,
    /// Maximum number of licences allocated to this site's jobs.
    pub total: Option<u64>,
    /// The argument list of a command that prints the number of free licences. The leader runs the
    /// command.
    #[serde(default)]
    pub probe: Vec<String>,
    #[serde(default = "get_default_duration::<30>")]
    pub probe_every: DurationMs,
    /// Maximum delay from a job's start until the probe's output reflects its licences.
    #[serde(default = "get_default_duration::<120>")]
    pub margin: DurationMs,
}

impl ResourceConfig {
    pub fn validate_config(&self, name: &str) -> Result<(), ValidationError> {
        let reject_config = |cause| Err(ValidationError::from_key_path(["resources", name], cause));
        let is_bounded = self.total.is_some() || !self.probe.is_empty();
        if matches!(name, "ncpus" | "mem" | "ngpus" | "jobs" | "walltime" | "mpiprocs")
            || vm::VM_RESOURCES.contains(&name)
        {
            reject_config("this resource name is reserved")
        } else if self.kind == ResourceKind::Licence && !is_bounded {
            reject_config("a licence needs a `total`, a `probe`, or both")
        } else if self.kind != ResourceKind::Licence && is_bounded {
            reject_config(
                "only a licence has a `total` or a `probe`; set node amounts in [[nodes]]",
            )
        } else if self.probe.first().is_some_and(|program| !program.starts_with('/')) {
            reject_config("the program of a `probe` needs an absolute path")
        } else if self.probe_every == DurationMs::ZERO {
            reject_config("`probe_every` must be longer than zero")
        } else {
            Ok(())
        }
    }
}

/// `[[nodes]]`. A later rule overrides an earlier one, and any rule overrides values detected by
/// the agent.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeRule {
    pub names: Vec<GlobPattern>,
    #[serde(default)]
    pub resources: BTreeMap<Text, ScalarValue>,
    /// CPU oversubscription factor of a time-shared node. Memory is never oversubscribed.
    pub oversubscribe: Option<NonZeroU16>,
}

impl NodeRule {
    pub fn validate_rule(&self, index: usize, policy: &Policy) -> Result<(), ValidationError> {
        for (name, ScalarValue(value)) in &self.resources {
            let key = ["nodes", &index.to_string(), "resources", name];
            match ResourceKind::from_name(name, &policy.resources) {
                Some(ResourceKind::Licence) => {
                    return Err(ValidationError::from_key_path(
                        key,
                        "a licence is a site-wide resource and cannot be set on a node",
                    ));
                }
                Some(kind) => kind
                    .validate_value(value)
                    .map_err(|error| ValidationError::from_key_path(key, error))?,
                None => {
                    let cause =
                        format!("resource {name} is not defined; add a [resources.{name}] table");
                    return Err(ValidationError::from_key_path(key, cause));
                }
            }
        }
        Ok(())
    }
}

/// A queue's `nodes` table: selects the nodes that match all of `resources` and, unless `names` is
/// empty, one of `names`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct NodeSet {
    pub names: Vec<GlobPattern>,
    /// Required node resources, matched like the resources in a job's request.
    pub resources: BTreeMap<Text, ScalarValue>,
}

impl Policy {
    /// Checks that a job may request `name=value`. A chunk may also request resources that only
    /// nodes define, such as a collector's, so the caller handles `UnknownResource`.
    pub fn check_resource(&self, name: &str, value: &str) -> Result<ResourceKind, RequestError> {
        let kind = ResourceKind::from_name(name, &self.resources);
        let kind = kind.ok_or_else(|| RequestError::UnknownResource(name.into()))?;
        let build_error =
            |error| RequestError::from_invalid_value(format!("Resource_List.{name}"), error);
        kind.validate_value(value).map(|()| kind).map_err(build_error)
    }

    pub(super) fn check_queue_name(
        &self,
        key: [&str; 4],
        queue: &QueueName,
    ) -> Result<(), ValidationError> {
        if !self.queues.contains_key(queue) {
            return Err(ValidationError::from_key_path(key, format!("there is no queue {queue}")));
        }
        Ok(())
    }

    /// Validates all tables that the scheduler reads.
    pub(super) fn validate_scheduler_tables(&self) -> Result<(), ValidationError> {
        self.scheduling.validate_config(self)?;
        self.fairshare.validate_config()?;
        for (name, resource) in &self.resources {
            resource.validate_config(name)?;
        }
        for (index, rule) in self.nodes.iter().enumerate() {
            rule.validate_rule(index, self)?;
        }
        for (index, limit) in self.limits.iter().enumerate() {
            limit.validate_limit(index, self)?;
        }
        for (queue, queue_config) in &self.queues {
            for (name, ScalarValue(value)) in &queue_config.nodes.resources {
                let key = ["queues", queue.as_str(), "nodes", "resources", name];
                let kind = ResourceKind::from_name(name, &self.resources);
                let kind = kind.ok_or_else(|| {
                    ValidationError::from_key_path(key, "no such resource is defined")
                })?;
                kind.validate_value(value)
                    .map_err(|error| ValidationError::from_key_path(key, error))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glob_pattern_matches_only_entire_name() {
        for (pattern, name, expected) in [
            ("gpu*", "gpu12", true),
            ("gpu*", "agpu", false),
            ("*", "", true),
            ("*@brno", "eva@brno", true),
            ("a*b*c", "axbxc", true),
            ("a*b*c", "axc", false),
            ("ab*ba", "aba", false),
            ("n1", "n10", false),
        ] {
            assert_eq!(
                GlobPattern(pattern.into()).matches_name(name),
                expected,
                "{pattern} {name}"
            );
        }
    }
}
