//! Validates the policy's tables against each other, rejecting unreachable or contradictory rules.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use super::{
    GridLimit, JobsConfig, ParallelEnvironment, Policy, PolicySource, ProjectConfig, QueueConfig,
    QueueKind, ResourceBounds, ResourceDefaults, ResourceKind, ValidationError,
};
use crate::{ByteSize, DurationMs, QueueName, Text};

type ValidationResult = Result<(), ValidationError>;

impl Policy {
    pub(super) fn validate_tables(&self, source: &PolicySource) -> ValidationResult {
        check_names_defined("default_queue", "queue", &self.default_queue, &self.queues)?;
        prefix_error_key("users", self.users.validate_config())?;
        prefix_error_key("users", self.check_account_pools())?;
        prefix_error_key("peers", self.check_peers())?;
        prefix_error_key("peers", self.check_shared_queues())?;
        prefix_error_key("jobs", self.check_jobs(&self.jobs))?;
        prefix_error_key(
            "queues",
            check_each_entry(&self.queues, |name, queue| self.check_queue(name, queue)),
        )?;
        prefix_error_key(
            "projects",
            check_each_entry(&self.projects, |_, project| self.check_project(project)),
        )?;
        let environments = check_each_entry(&self.parallel_environments, |_, environment| {
            self.check_environment(environment)
        });
        prefix_error_key("parallel_environments", environments)?;
        prefix_error_key("filesystems", self.check_filesystems())?;
        prefix_error_key("execution", prefix_error_key("vm", self.execution.vm.validate_config()))?;
        prefix_error_key("recovery", self.recovery.validate_config())?;
        if let Some(mail) = &self.mail {
            prefix_error_key("mail", mail.validate_config())?;
        }
        if let Some(kerberos) = &self.kerberos {
            prefix_error_key("kerberos", kerberos.validate_config())?;
        }
        self.execution.checkpoint.validate_config()?;
        self.validate_scheduler_tables()?;
        prefix_error_key("scripts", self.scripts.validate_config())?;
        match self
            .scripts
            .iter_references()
            .find(|script| !source.scripts.contains_key(script.path))
        {
            Some(script) => Err(script
                .build_error(format!("script {:?} was not supplied with the policy", script.path))),
            None => Ok(()),
        }
    }

    fn check_jobs(&self, jobs: &JobsConfig) -> ValidationResult {
        check_names_defined("default_project", "project", &jobs.default_project, &self.projects)?;
        self.check_constraints(&jobs.defaults, &jobs.min, &jobs.max, jobs.cut_walltime)
    }

    fn check_project(&self, project: &ProjectConfig) -> ValidationResult {
        check_names_defined("queues", "queue", project.queues.iter().flatten(), &self.queues)?;
        check_names_defined("default_queue", "queue", &project.default_queue, &self.queues)?;
        self.check_environments(project.parallel_environments.as_deref(), &project.defaults)?;
        self.check_constraints(&project.defaults, &project.min, &project.max, project.cut_walltime)
    }

    fn check_queue(&self, name: &QueueName, queue: &QueueConfig) -> ValidationResult {
        if name.to_reservation_number().is_some() {
            return Err(ValidationError::new(
                "name",
                "a name of the form R<number> denotes the queue of a reservation",
            ));
        }
        let is_global = queue.kind.is_exported();
        if !is_global && queue.grid_limit != GridLimit::default() {
            return Err(ValidationError::new(
                "grid_limit",
                "only a global queue may set grid_limit",
            ));
        }
        if queue.rerun_after.is_some_and(|lease| lease < DurationMs::from_secs(1)) {
            return Err(ValidationError::new("rerun_after", "the lease must be at least 1 second"));
        }
        self.check_routes(queue)?;
        if let Some(preempt) = &queue.preempt {
            preempt.validate_rule(queue, self)?;
        }
        check_names_defined(
            "projects",
            "project",
            queue.projects.iter().flatten(),
            &self.projects,
        )?;
        self.check_environments(queue.parallel_environments.as_deref(), &queue.defaults)?;
        self.check_constraints(&queue.defaults, &queue.min, &queue.max, queue.cut_walltime)
    }

    /// A routing queue cannot target another routing queue, so routes have no cycles.
    fn check_routes(&self, queue: &QueueConfig) -> ValidationResult {
        check_names_defined("route_to", "queue", &queue.route_to, &self.queues)?;
        let is_routing = |name: &&QueueName| self.queues[*name].kind == QueueKind::Routing;
        let cause = match (queue.kind, queue.route_to.as_slice()) {
            (QueueKind::Routing, []) => "a routing queue needs at least one target queue".into(),
            (QueueKind::Routing, targets) => match targets.iter().find(is_routing) {
                Some(target) => format!("{target} is a routing queue; list its targets instead"),
                None => return Ok(()),
            },
            (_, []) => return Ok(()),
            _ => "only a queue with kind = \"routing\" may set route_to".into(),
        };
        Err(ValidationError::new("route_to", cause))
    }

    fn check_environments(
        &self,
        allowed: Option<&[Text]>,
        defaults: &ResourceDefaults,
    ) -> ValidationResult {
        let (key, kind) = ("parallel_environments", "parallel environment");
        check_names_defined(key, kind, allowed.unwrap_or_default(), &self.parallel_environments)?;
        match (allowed, &defaults.parallel_environment) {
            (Some(allowed), Some(default)) if !allowed.contains(default) => Err(
                ValidationError::new(key, format!("the default, {default:?}, is not in the list")),
            ),
            _ => Ok(()),
        }
    }

    fn check_constraints(
        &self,
        defaults: &ResourceDefaults,
        min: &ResourceBounds,
        max: &ResourceBounds,
        clamps_walltime: bool,
    ) -> ValidationResult {
        self.check_bounds(min, max)?;
        if clamps_walltime && max.walltime.is_none() {
            return Err(ValidationError::new("cut_walltime", "max.walltime must be set too"));
        }
        prefix_error_key("defaults", self.check_defaults(defaults, min, max))
    }

    fn check_defaults(
        &self,
        defaults: &ResourceDefaults,
        min: &ResourceBounds,
        max: &ResourceBounds,
    ) -> ValidationResult {
        let (key, kind) = ("parallel_environment", "parallel environment");
        check_names_defined(
            key,
            kind,
            &defaults.parallel_environment,
            &self.parallel_environments,
        )?;
        if defaults.mem.is_some() && defaults.mem_per_cpu.is_some() {
            return Err(ValidationError::new("mem_per_cpu", "set either mem or mem_per_cpu"));
        }
        for (name, value) in &defaults.resources {
            let result = self.check_resource(name, &value.0);
            result.map_err(|error| ValidationError::from_key_path(["resources", name], error))?;
        }
        check_nonzero("walltime", defaults.walltime, DurationMs::ZERO)?;
        check_not_greater("walltime", min.walltime, defaults.walltime, "is below min.walltime")?;
        check_not_greater("walltime", defaults.walltime, max.walltime, "is above max.walltime")?;
        for (key, mem) in [("mem", defaults.mem), ("mem_per_cpu", defaults.mem_per_cpu)] {
            if mem.is_some_and(|mem| mem < ByteSize::from_mib(1)) {
                return Err(ValidationError::new(
                    key,
                    "the value is below 1mb; write a unit, as in \"400mb\"",
                ));
            }
            check_not_greater(key, mem, max.mem, "is above max.mem")?;
        }
        Ok(())
    }

    fn check_environment(&self, environment: &ParallelEnvironment) -> ValidationResult {
        if environment.one_node && environment.slots_per_node.is_some() {
            return Err(ValidationError::new("one_node", "set either one_node or slots_per_node"));
        }
        self.check_bounds(&environment.min, &environment.max)
    }

    fn check_bounds(&self, min: &ResourceBounds, max: &ResourceBounds) -> ValidationResult {
        for (side, bounds) in [("min", min), ("max", max)] {
            let get_kind = |name: &Text| ResourceKind::from_name(name, &self.resources);
            let is_countable = |name| {
                matches!(get_kind(name), Some(ResourceKind::Counted | ResourceKind::Licence))
            };
            if let Some(name) = bounds.resources.keys().find(|&name| !is_countable(name)) {
                return Err(ValidationError::from_key_path(
                    [side, "resources", name],
                    "the resource is not a counted resource or licence",
                ));
            }
        }
        check_min_within_max(min, max)
    }
}

fn check_min_within_max(min: &ResourceBounds, max: &ResourceBounds) -> ValidationResult {
    const ABOVE_MAX_MESSAGE: &str = "is above the maximum";
    prefix_error_key("max", check_nonzero("walltime", max.walltime, DurationMs::ZERO))?;
    let results = [
        check_not_greater("walltime", min.walltime, max.walltime, ABOVE_MAX_MESSAGE),
        check_not_greater("ncpus", min.ncpus, max.ncpus, ABOVE_MAX_MESSAGE),
        check_not_greater("ngpus", min.ngpus, max.ngpus, ABOVE_MAX_MESSAGE),
        check_not_greater("chunks", min.chunks, max.chunks, ABOVE_MAX_MESSAGE),
        check_not_greater("mem", min.mem, max.mem, ABOVE_MAX_MESSAGE),
        check_not_greater("mem_per_node", min.mem_per_node, max.mem_per_node, ABOVE_MAX_MESSAGE),
    ];
    let resources = min.resources.iter().map(|(name, min_amount)| {
        prefix_error_key(
            "resources",
            check_not_greater(name, Some(min_amount), max.resources.get(name), ABOVE_MAX_MESSAGE),
        )
    });
    prefix_error_key("min", results.into_iter().chain(resources).collect())
}

fn check_not_greater<T: Ord>(
    key: &str,
    low: Option<T>,
    high: Option<T>,
    message: &str,
) -> ValidationResult {
    match low.zip(high) {
        Some((low, high)) if low > high => {
            Err(ValidationError::new(key, format!("the value {message}")))
        }
        _ => Ok(()),
    }
}

fn check_nonzero<T: Eq>(key: &str, value: Option<T>, zero: T) -> ValidationResult {
    if value == Some(zero) {
        Err(ValidationError::new(key, "the value must be more than 0"))
    } else {
        Ok(())
    }
}

fn check_names_defined<'a, K: Ord + Borrow<str> + 'a, V>(
    key: &str,
    kind: &str,
    names: impl IntoIterator<Item = &'a K>,
    table: &BTreeMap<K, V>,
) -> ValidationResult {
    match names.into_iter().find(|name| !table.contains_key::<K>(name)) {
        Some(name) => Err(ValidationError::from_undefined_name(
            key,
            kind,
            name.borrow(),
            table.keys().map(K::borrow),
        )),
        None => Ok(()),
    }
}

fn check_each_entry<K: ToString, V>(
    table: &BTreeMap<K, V>,
    check: impl Fn(&K, &V) -> ValidationResult,
) -> ValidationResult {
    for (name, value) in table {
        prefix_error_key(&name.to_string(), check(name, value))?;
    }
    Ok(())
}

fn prefix_error_key(key: &str, result: ValidationResult) -> ValidationResult {
    result.map_err(|error| error.with_parent_key(key))
}
