//! Evaluates the policy's rules in this order: group, project, queue, parallel environment,
//! defaults, bounds, resources.

use std::cmp::Reverse;

use hansa_model::policy::{
    Acl, AclSubject, Policy, ProjectConfig, QueueConfig, QueueKind, RequiredField,
};
use hansa_model::{
    ByteSize, DurationMs, EquivalenceClass, JobSpec, ProjectName, QueueName, RequestError, Role,
    Text,
};

use crate::constraints::{self, Constraints};
use crate::result::format_choices;
use crate::{Correction, ExternalResourceLookup, Rejection, bounds, parallel_environment};

type NamedProject<'a> = (&'a ProjectName, &'a ProjectConfig);
type NamedQueue<'a> = (&'a QueueName, &'a QueueConfig);

#[derive(Clone, Copy)]
pub(crate) enum VerifyMode<'a> {
    Submit,
    /// An update, with the job's previous options.
    Update(&'a JobSpec),
    /// A remote job, whose request must not be changed.
    Remote,
}

pub(crate) struct RuleEvaluator<'a> {
    pub policy: &'a Policy,
    pub subject: AclSubject<'a>,
    pub role: Role,
    pub mode: VerifyMode<'a>,
    pub external_lookup: ExternalResourceLookup<'a>,
}

impl<'a> RuleEvaluator<'a> {
    pub fn apply_rules(&self, spec: &mut JobSpec) -> Result<Vec<Correction>, Rejection> {
        self.resolve_group(spec)?;
        let project = self.resolve_project(spec)?;
        match self.resolve_queue(spec, project)? {
            Some(queue) if queue.1.kind == QueueKind::Routing => {
                self.route_job(spec, project, queue)
            }
            queue => self.complete_and_check_request(spec, project, queue),
        }
    }

    /// Builds the spec of a remote job, dropping a project or parallel environment that only the
    /// origin defines.
    pub fn build_remote_job_spec(&self, class: &EquivalenceClass) -> JobSpec {
        let Policy { projects, parallel_environments: environments, .. } = self.policy;
        let mut request = class.request.clone();
        (request.parallel_environment)
            .take_if(|name| !environments.is_empty() && !environments.contains_key(name));
        JobSpec {
            queue: Some(class.queue.clone()),
            project: class
                .project
                .clone()
                .filter(|project| projects.is_empty() || projects.contains_key(project)),
            group: class.group.clone(),
            priority: class.priority,
            request,
            ..JobSpec::default()
        }
    }

    fn is_remote(&self) -> bool {
        matches!(self.mode, VerifyMode::Remote)
    }

    /// Whether `self.mode` is an update that leaves `field` unchanged.
    fn is_field_unchanged<T: PartialEq>(&self, spec: &JobSpec, field: fn(&JobSpec) -> &T) -> bool {
        matches!(self.mode, VerifyMode::Update(before) if field(before) == field(spec))
    }

    fn is_allowed_by(&self, users: Option<&Acl>) -> bool {
        users.is_none_or(|users| users.allows_subject(self.subject))
    }

    fn is_required(&self, requirement: RequiredField) -> bool {
        self.policy.jobs.require.contains(&requirement)
    }

    fn resolve_group(&self, spec: &mut JobSpec) -> Result<(), Rejection> {
        let is_exempt = self.is_remote() || self.is_field_unchanged(spec, |spec| &spec.group);
        match &spec.group {
            _ if is_exempt => {}
            None => spec.group = self.subject.groups.first().cloned(),
            Some(group) if self.subject.groups.contains(group) => {}
            Some(group) => {
                let cause = format!("the job's owner is not in group {group}");
                return Err(Rejection::new_unauthorized("group-denied", cause));
            }
        }
        Ok(())
    }

    fn resolve_project(&self, spec: &mut JobSpec) -> Result<Option<NamedProject<'a>>, Rejection> {
        let projects = &self.policy.projects;
        let format_hint = || {
            let allowed =
                projects.iter().filter(|(_, project)| self.is_allowed_by(project.users.as_ref()));
            let allowed = format_choices(allowed.map(|(name, _)| name));
            if projects.is_empty() {
                String::new()
            } else {
                format!(" (allowed projects: {allowed})")
            }
        };
        spec.project = spec.project.take().or_else(|| self.policy.jobs.default_project.clone());
        let Some(name) = &spec.project else {
            let cause =
                || format!("the job specifies no project; set one with -P{}", format_hint());
            let is_missing = self.is_required(RequiredField::Project);
            return if is_missing {
                Err(Rejection::new_rejected("project-missing", cause()))
            } else {
                Ok(None)
            };
        };
        let is_unchanged = self.is_field_unchanged(spec, |spec| &spec.project);
        match projects.get_key_value(name) {
            Some(project) if is_unchanged || self.is_allowed_by(project.1.users.as_ref()) => {
                Ok(Some(project))
            }
            Some(_) => {
                let cause = format!("the job's owner is not in project {name}{}", format_hint());
                Err(Rejection::new_unauthorized("project-denied", cause))
            }
            None if is_unchanged || projects.is_empty() => Ok(None),
            None => {
                let cause = format!("there is no project {name}{}", format_hint());
                Err(Rejection::new_rejected("project-unknown", cause))
            }
        }
    }

    /// Resolves the job's queue and checks access. Returns `None` for an advance reservation's
    /// queue, whose access the site checks.
    fn resolve_queue(
        &self,
        spec: &mut JobSpec,
        project: Option<NamedProject>,
    ) -> Result<Option<NamedQueue<'a>>, Rejection> {
        let project_default = project.and_then(|(_, project)| project.default_queue.as_ref());
        let default = project_default.or(self.policy.default_queue.as_ref());
        spec.queue = spec.queue.take().or_else(|| default.cloned());
        let Some(name) = &spec.queue else {
            let allowed = self
                .policy
                .queues
                .iter()
                .filter(|&queue| self.check_queue_access(queue, spec, project).is_ok());
            let allowed = format_choices(allowed.map(|(name, _)| name));
            let cause =
                format!("the job specifies no queue; set one with -q (allowed queues: {allowed})");
            return Err(Rejection::new_rejected("queue-missing", cause));
        };
        if name.to_reservation_number().is_some() && !self.is_remote() {
            return Ok(None);
        }
        let build_unknown_queue_rejection =
            || Rejection::new("queue-unknown", RequestError::UnknownQueue(name.clone()));
        let queue =
            self.policy.queues.get_key_value(name).ok_or_else(build_unknown_queue_rejection)?;
        self.check_queue_access(queue, spec, project).map(|()| Some(queue))
    }

    fn check_queue_access(
        &self,
        (name, queue): NamedQueue,
        spec: &JobSpec,
        project: Option<NamedProject>,
    ) -> Result<(), Rejection> {
        let deny_access = |cause| {
            Err(Rejection::new_unauthorized("queue-denied", format!("queue {name} {cause}")))
        };
        let is_unchanged = matches!(self.mode, VerifyMode::Update(previous) if previous.queue.as_ref() == Some(name));
        match queue.kind {
            _ if is_unchanged => {}
            QueueKind::Draining => {
                let cause = format!("queue {name} is draining, and accepts no new jobs");
                return Err(Rejection::new_rejected("queue-draining", cause));
            }
            kind if self.is_remote() && kind != QueueKind::Global => {
                return deny_access("is not global");
            }
            QueueKind::Admin if self.role < Role::Monitor => {
                return deny_access("is for operators and monitors");
            }
            QueueKind::Maintenance if self.role < Role::Operator => {
                return deny_access("is for operators");
            }
            _ if !self.is_allowed_by(queue.users.as_ref()) => {
                return deny_access("is closed to the job's owner");
            }
            _ => {}
        }
        let reject_project_mismatch =
            |cause| Err(Rejection::new_rejected("queue-not-for-project", cause));
        if let Some(projects) = &queue.projects
            && !spec.project.as_ref().is_some_and(|project| projects.contains(project))
        {
            return reject_project_mismatch(format!(
                "queue {name} is only for project {}",
                format_choices(projects)
            ));
        }
        match project.and_then(|(project, rules)| Some((project, rules.queues.as_ref()?))) {
            // A routing queue stores no jobs, so the project's queue list is checked against its
            // targets instead.
            Some((project, queues))
                if !queues.contains(name) && queue.kind != QueueKind::Routing =>
            {
                reject_project_mismatch(format!(
                    "project {project} uses queue {}, not {name}",
                    format_choices(queues)
                ))
            }
            _ => Ok(()),
        }
    }

    fn route_job(
        &self,
        spec: &mut JobSpec,
        project: Option<NamedProject>,
        routing_queue: NamedQueue,
    ) -> Result<Vec<Correction>, Rejection> {
        let requested_walltime = spec.request.walltime;
        let mut corrections =
            self.complete_and_check_request(spec, project, Some(routing_queue))?;
        let mut routed = self.select_route_target(spec, project, routing_queue);
        // If no target accepts the default walltime, retry with each target's own default.
        if routed.is_err() && requested_walltime == DurationMs::ZERO {
            spec.request.walltime = requested_walltime;
            corrections.retain(|correction| correction.reason != "default-walltime");
            routed = self.select_route_target(spec, project, routing_queue);
        }
        let (routed, target_corrections) = routed?;
        *spec = routed;
        corrections.extend(target_corrections);
        Ok(corrections)
    }

    /// Routes the job to the first target that accepts it without clamping its walltime, or else to
    /// the one that clamps it least.
    fn select_route_target(
        &self,
        spec: &JobSpec,
        project: Option<NamedProject>,
        (name, routing_queue): NamedQueue,
    ) -> Result<(JobSpec, Vec<Correction>), Rejection> {
        let (mut causes, mut clamped) = (Vec::new(), Vec::new());
        for target in &routing_queue.route_to {
            let mut routed = JobSpec { queue: Some(target.clone()), ..spec.clone() };
            let queue = self.resolve_queue(&mut routed, project);
            match queue
                .and_then(|queue| self.complete_and_check_request(&mut routed, project, queue))
            {
                Ok(target_corrections) if routed.request.walltime < spec.request.walltime => {
                    clamped.push((routed, target_corrections))
                }
                Ok(target_corrections) => return Ok((routed, target_corrections)),
                Err(rejection) => causes.push(rejection.format_cause()),
            }
        }
        let least_clamped =
            clamped.into_iter().min_by_key(|(routed, _)| Reverse(routed.request.walltime));
        least_clamped.ok_or_else(|| {
            let cause =
                format!("queue {name} has no target that accepts the job: {}", causes.join("; "));
            Rejection::new_rejected("no-route", cause)
        })
    }

    /// Applies defaults and corrections for `queue`, and validates the request.
    fn complete_and_check_request(
        &self,
        spec: &mut JobSpec,
        project: Option<NamedProject>,
        queue: Option<NamedQueue>,
    ) -> Result<Vec<Correction>, Rejection> {
        let constraints =
            [project.map(Constraints::from_project), queue.map(Constraints::from_queue)]
                .into_iter();
        let mut constraints: Vec<_> =
            constraints.flatten().chain([Constraints::from_site(&self.policy.jobs)]).collect();
        let mut corrections = Vec::new();
        let kind = queue.map(|(_, queue)| queue.kind);
        let is_final = kind != Some(QueueKind::Routing);
        if is_final || spec.request.parallel_environment.is_some() {
            let environment =
                self.resolve_parallel_environment(spec, &constraints, &mut corrections)?;
            constraints.splice(0..0, environment);
        }
        if !self.is_remote() {
            self.apply_defaults(spec, &constraints, is_final, &mut corrections)?;
        }
        bounds::check_bounds(&constraints, &spec.request)?;
        if kind == Some(QueueKind::Admin) {
            self.check_admin_slot(spec)?;
        }
        if is_final && !self.is_remote() {
            self.check_resources(spec)?;
            let lease = queue.and_then(|(_, queue)| queue.rerun_after);
            spec.rerun_after = spec.rerun_after.or(lease.filter(|_| spec.rerunnable));
        }
        Ok(corrections)
    }

    fn resolve_parallel_environment(
        &self,
        spec: &mut JobSpec,
        constraints: &[Constraints],
        corrections: &mut Vec<Correction>,
    ) -> Result<Option<Constraints<'a>>, Rejection> {
        let (request, defined) = (&mut spec.request, &self.policy.parallel_environments);
        let find_forbidding_constraints = |name: &Text| {
            constraints.iter().find(|entry| {
                entry.environments.is_some_and(|environments| !environments.contains(name))
            })
        };
        let format_allowed = || {
            format_choices(
                defined.keys().filter(|name| find_forbidding_constraints(name).is_none()),
            )
        };
        if request.parallel_environment.is_none()
            && let Some((scope, name)) = constraints::find_default(constraints, |defaults| {
                defaults.parallel_environment.as_ref()
            })
        {
            request.parallel_environment = Some(name.clone());
            let description = format_args!("the parallel environment is {name}");
            corrections.push(bounds::build_default_correction("default-pe", scope, description));
        }
        let Some(name) = &request.parallel_environment else {
            let cause = || {
                format!("the job specifies no parallel environment; use -l pe={}", format_allowed())
            };
            let is_missing = self.is_required(RequiredField::ParallelEnvironment);
            return if is_missing {
                Err(Rejection::new_rejected("pe-missing", cause()))
            } else {
                Ok(None)
            };
        };
        let Some(environment) = defined.get_key_value(name) else {
            let format_cause =
                || format!("there is no parallel environment {name}; use {}", format_allowed());
            return if defined.is_empty() {
                Ok(None)
            } else {
                Err(Rejection::new_rejected("pe-unknown", format_cause()))
            };
        };
        if let Some(Constraints { scope, .. }) = find_forbidding_constraints(name) {
            let cause = format!(
                "{scope} does not allow parallel environment {name}; use {}",
                format_allowed()
            );
            return Err(Rejection::new_rejected("pe-not-allowed", cause));
        }
        parallel_environment::check_slots(name, environment.1, request)?;
        if !self.is_remote() {
            corrections.extend(parallel_environment::distribute_slots(
                self.policy,
                environment.1,
                request,
            ));
        }
        Ok(Some(Constraints::from_environment(environment)))
    }

    /// Applies defaults and clamps. A routing queue needs the walltime to select a target, but
    /// leaves memory to the target unless it has its own default.
    fn apply_defaults(
        &self,
        spec: &mut JobSpec,
        constraints: &[Constraints],
        is_final: bool,
        corrections: &mut Vec<Correction>,
    ) -> Result<(), Rejection> {
        let request = &mut spec.request;
        if self.is_required(RequiredField::Walltime) && request.walltime == DurationMs::ZERO {
            let cause = "the job needs a walltime; give one, as in -l walltime=2:00:00";
            return Err(Rejection::new_rejected("walltime-missing", cause.into()));
        }
        if self.is_required(RequiredField::Mem)
            && request.chunks.iter().any(|chunk| chunk.mem == ByteSize::ZERO)
        {
            let cause = "each chunk must specify mem, as in -l select=1:mem=4gb";
            return Err(Rejection::new_rejected("memory-missing", cause.into()));
        }
        corrections.extend(bounds::apply_default_walltime(constraints, request));
        corrections.extend(bounds::clamp_walltime(constraints, request));
        let sets_memory = |constraints: &Constraints| {
            let is_queue = matches!(constraints.scope, constraints::ConstraintScope::Queue(_));
            is_queue
                && constraints
                    .defaults
                    .is_some_and(|defaults| defaults.mem.or(defaults.mem_per_cpu).is_some())
        };
        if is_final || constraints.iter().any(sets_memory) {
            corrections.extend(bounds::apply_default_memory(constraints, request));
        }
        bounds::apply_default_resources(constraints, request, corrections);
        let reached_threshold = self
            .policy
            .jobs
            .reserve_from_ncpus
            .filter(|&threshold| request.count_cpus() >= threshold);
        if let Some(threshold) = reached_threshold.filter(|_| !request.reserve) {
            request.reserve = true;
            let message = format!(
                "the job gets a backfill reservation while pending, since it requests at least {threshold} CPUs"
            );
            corrections.push(Correction::new_reported("reservation", message));
        }
        corrections.extend(bounds::clamp_soft_walltime(spec));
        Ok(())
    }

    fn check_admin_slot(&self, spec: &JobSpec) -> Result<(), Rejection> {
        let slot = self.policy.scheduling.admin_slot;
        let chunks = &spec.request.chunks;
        if chunks
            .iter()
            .all(|chunk| chunk.ncpus <= slot.ncpus && chunk.mem <= slot.mem && chunk.ngpus == 0)
        {
            return Ok(());
        }
        let cause = format!(
            "an admin slot allows at most ncpus={}:mem={} and no GPU",
            slot.ncpus, slot.mem
        );
        Err(Rejection::new_rejected("admin-slot", cause))
    }

    fn check_resources(&self, spec: &JobSpec) -> Result<(), Rejection> {
        let request = &spec.request;
        let is_known = |name| spec.queue.iter().any(|queue| (self.external_lookup)(queue, name));
        for (name, value) in
            request.chunks.iter().flat_map(|chunk| &chunk.resources).chain(&request.job_wide)
        {
            match self.policy.check_resource(name, value) {
                Ok(_) => {}
                Err(RequestError::UnknownResource(_)) if is_known(name) => {}
                Err(error @ RequestError::UnknownResource(_)) => {
                    return Err(Rejection::new("resource-unknown", error));
                }
                Err(error) => return Err(Rejection::new("resource-value", error)),
            }
        }
        let trials = &self.policy.scripts.trials;
        match request.job_wide.get("scheduler").filter(|name| !trials.contains_key(*name)) {
            Some(name) => {
                let cause = format!(
                    "there is no test scheduler {name}; the site has {}",
                    format_choices(trials.keys())
                );
                Err(Rejection::new_rejected("resource-value", cause))
            }
            None => Ok(()),
        }
    }
}
