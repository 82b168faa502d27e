//! Dependencies on jobs, arrays and tasks, wherever they run. `remote_depend` resolves those whose
//! target belongs to another origin.
//!
//! Each dependency is stored as a `PendingDependency` on the dependent job. For `before*` options,
//! the dependent job is the job that the option names.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use hansa_model::DependencyKind::*;
use hansa_model::{
    Caller, Dependency, DependencyKind, JobId, JobIdKind, JobNumber, JobRef, JobStatus,
    RequestError, SiteName, Version,
};
use hansa_protocol::{DependencyCondition, DependencyState, RemoteDependency};

use super::job_control::{authorize_job_control, delete_job};
use super::remote_depend::{find_invalid_dependency, watch_dependencies};
use crate::context::LeaderContext;
use crate::record::JobCommand;
use crate::state::{Job, PendingDependency, TaskKey, list_group_members};

/// A job's dependencies, validated and ready to be logged.
#[derive(Default)]
pub(super) struct ResolvedDependencies {
    pending_dependencies: Vec<PendingDependency>,
    awaited_count: u32,
    /// The jobs that will depend on the job being resolved.
    successors: Vec<(JobNumber, DependencyCondition)>,
    run_one_members: Vec<JobNumber>,
    /// The dependencies that an alteration removes.
    removed: BTreeSet<PendingDependency>,
    removed_awaited_count: u32,
    remote_dependencies: BTreeSet<RemoteDependency>,
    removed_remote_dependencies: BTreeSet<RemoteDependency>,
}

/// The reason that a job cannot be the target of a dependency.
#[derive(Debug, thiserror::Error)]
enum DependencyTargetError {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("the target must be a job or a whole array, not an array task")]
    ArrayTask,
    #[error(
        "a job of another site can be the target only of after, afterok, afternotok and afterany"
    )]
    RemoteTarget,
    #[error(
        "site {site} cannot report on its jobs until it is upgraded to format version {required}"
    )]
    PeerVersion { site: SiteName, required: Version },
}

/// Resolves the `dependencies` of job `number`. Rejects one that can never be satisfied.
pub(super) fn resolve_dependencies(
    context: &LeaderContext<'_>,
    caller: &Caller,
    number: JobNumber,
    dependencies: &[Dependency],
) -> Result<ResolvedDependencies, RequestError> {
    let mut resolved = ResolvedDependencies::default();
    for dependency in dependencies {
        let to_error =
            |cause: String| RequestError::BadDependency(format!("{dependency}: {cause}"));
        let (kind, job) = match dependency {
            Dependency::Job(kind, job) => (*kind, job),
            Dependency::On(count) => {
                resolved.awaited_count = resolved.awaited_count.saturating_add(*count);
                continue;
            }
        };
        let target = context.resolve_job_id(job);
        let condition = DependencyCondition::from(kind);
        if !context.is_local_site(&target.site) {
            check_remote_target(context, kind, &target.site)
                .map_err(|error| to_error(error.to_string()))?;
            resolved.remote_dependencies.insert(RemoteDependency { target, condition });
            continue;
        }
        match kind {
            After | AfterOk | AfterNotOk | AfterAny => {
                let pending_dependency =
                    PendingDependency { target: TaskKey::from_job_id(&target), condition };
                if !evaluate_dependency(context, pending_dependency).map_err(to_error)? {
                    resolved.pending_dependencies.push(pending_dependency)
                }
            }
            Before | BeforeOk | BeforeNotOk | BeforeAny => {
                let successor = resolve_whole_job(context, caller, job)
                    .map_err(|error| to_error(error.to_string()))?;
                if context.state.find_job(successor).is_some_and(|view| view.count_granted() > 0) {
                    return Err(to_error("the target job has already started".into()));
                }
                resolved.successors.push((successor, condition));
            }
            RunOne => resolved.run_one_members.push(
                resolve_whole_job(context, caller, job)
                    .map_err(|error| to_error(error.to_string()))?,
            ),
        }
    }
    if has_dependency_cycle(context, number, &resolved) {
        return Err(RequestError::BadDependency("the dependencies form a cycle".into()));
    }
    Ok(resolved)
}

fn check_remote_target(
    context: &LeaderContext<'_>,
    kind: DependencyKind,
    site: &SiteName,
) -> Result<(), DependencyTargetError> {
    let required = Version::REMOTE_DEPENDENCIES;
    context.get_peer(site)?;
    if !matches!(kind, After | AfterOk | AfterNotOk | AfterAny) {
        return Err(DependencyTargetError::RemoteTarget);
    }
    context.require_version(required)?;
    if context.peer_sessions.get_version(site).is_some_and(|version| version < required) {
        return Err(DependencyTargetError::PeerVersion { site: site.clone(), required });
    }
    Ok(())
}

fn resolve_whole_job(
    context: &LeaderContext<'_>,
    caller: &Caller,
    job: &JobRef,
) -> Result<JobNumber, DependencyTargetError> {
    match authorize_job_control(context, caller, job)? {
        JobId { kind: JobIdKind::Task(_), .. } => Err(DependencyTargetError::ArrayTask),
        id => Ok(id.number),
    }
}

/// Whether job `number` would depend, transitively, on a job that depends on it.
fn has_dependency_cycle(
    context: &LeaderContext<'_>,
    number: JobNumber,
    resolved: &ResolvedDependencies,
) -> bool {
    let mut dependents = BTreeSet::new();
    let mut frontier: Vec<JobNumber> =
        resolved.successors.iter().map(|&(successor, _)| successor).collect();
    if frontier.contains(&number) {
        return true;
    }
    frontier.push(number);
    while let Some(job) = frontier.pop() {
        if dependents.insert(job) {
            frontier.extend(context.state.find_dependents(&TaskKey::get_job_range(job)));
        }
    }
    resolved
        .pending_dependencies
        .iter()
        .any(|pending_dependency| dependents.contains(&pending_dependency.target.number))
}

/// Resolves the dependencies in `after` that are not in `before`, and removes those only in
/// `before`. Dependencies added by other jobs' `before*` options are kept.
pub(super) fn resolve_alteration(
    context: &LeaderContext<'_>,
    caller: &Caller,
    number: JobNumber,
    before: &[Dependency],
    after: &[Dependency],
) -> Result<ResolvedDependencies, RequestError> {
    let subtract = |left: &[Dependency], right: &[Dependency]| {
        let right: BTreeSet<String> = right.iter().map(Dependency::to_string).collect();
        left.iter()
            .filter(|dependency| !right.contains(&dependency.to_string()))
            .cloned()
            .collect::<Vec<_>>()
    };
    let mut resolved = resolve_dependencies(context, caller, number, &subtract(after, before))?;
    for dependency in subtract(before, after) {
        match &dependency {
            Dependency::On(count) => {
                resolved.removed_awaited_count =
                    resolved.removed_awaited_count.saturating_add(*count)
            }
            Dependency::Job(kind @ (After | AfterOk | AfterNotOk | AfterAny), job) => {
                let (target, condition) = (context.resolve_job_id(job), (*kind).into());
                if context.is_local_site(&target.site) {
                    let target = TaskKey::from_job_id(&target);
                    resolved.removed.insert(PendingDependency { target, condition });
                } else {
                    let removed = RemoteDependency { target, condition };
                    let invalid = find_invalid_dependency(context, number, &removed);
                    resolved.removed_remote_dependencies.extend(invalid);
                    resolved.removed_remote_dependencies.insert(removed);
                }
            }
            Dependency::Job(..) => {
                return Err(RequestError::BadDependency(format!(
                    "{dependency}: the dependency affects another job and cannot be removed"
                )));
            }
        }
    }
    Ok(resolved)
}

pub(super) fn log_dependencies(
    context: &mut LeaderContext<'_>,
    number: JobNumber,
    resolved: ResolvedDependencies,
) {
    let Some(details) = context.state.jobs.get(&number).map(Job::details) else { return };
    let kept = details
        .pending_dependencies
        .iter()
        .filter(|pending_dependency| !resolved.removed.contains(pending_dependency))
        .copied();
    let pending_dependencies: Vec<PendingDependency> =
        kept.chain(resolved.pending_dependencies).collect();
    let awaited_count = details
        .awaited_count
        .saturating_add(resolved.awaited_count)
        .saturating_sub(resolved.removed_awaited_count);
    if (&pending_dependencies, awaited_count)
        != (&details.pending_dependencies, details.awaited_count)
    {
        context.log_job_command(
            number,
            JobCommand::SetDependencies { pending_dependencies, awaited_count },
        );
    }
    let (added, removed) = (resolved.remote_dependencies, resolved.removed_remote_dependencies);
    // A site of format version 1 has no remote dependency to remove, and cannot log the command.
    let has_remote_dependencies =
        context.state.jobs.get(&number).is_some_and(|job| job.details().has_remote_dependencies());
    if !added.is_empty() || has_remote_dependencies && !removed.is_empty() {
        watch_dependencies(context, &added);
        context.log_job_command(number, JobCommand::UpdateRemoteDependencies { added, removed });
    }
    for (successor, condition) in resolved.successors {
        let Some(details) = context.state.jobs.get(&successor).map(Job::details) else { continue };
        let pending_dependency =
            PendingDependency { target: TaskKey::from_job_number(number), condition };
        let pending_dependencies =
            details.pending_dependencies.iter().copied().chain([pending_dependency]).collect();
        let awaited_count = details.awaited_count.saturating_sub(1);
        context.log_job_command(
            successor,
            JobCommand::SetDependencies { pending_dependencies, awaited_count },
        );
    }
    let get_group = |job: &JobNumber| {
        context.state.jobs.get(job).and_then(|member_job| member_job.details().run_one_group)
    };
    let groups: BTreeSet<JobNumber> = resolved
        .run_one_members
        .iter()
        .map(|member| get_group(member).unwrap_or(*member))
        .collect();
    if let Some(&group_id) = groups.first() {
        let others = groups
            .iter()
            .skip(1)
            .flat_map(|&group| list_group_members(&context.state.run_one_members, group));
        let members = others.chain(resolved.run_one_members).chain([number]);
        let members: BTreeSet<JobNumber> =
            members.filter(|member| get_group(member) != Some(group_id)).collect();
        for member in members {
            context.log_job_command(member, JobCommand::JoinRunOneGroup(group_id));
        }
    }
}

/// Removes all unsatisfied dependencies of job `number`.
pub(super) fn clear_dependencies(context: &mut LeaderContext<'_>, number: JobNumber) {
    let Some(details) = context.state.jobs.get(&number).map(Job::details) else { return };
    let resolved = ResolvedDependencies {
        removed: details.pending_dependencies.iter().copied().collect(),
        removed_awaited_count: details.awaited_count,
        removed_remote_dependencies: (details.remote_dependencies.iter())
            .chain(details.invalid_dependencies.keys())
            .cloned()
            .collect(),
        ..ResolvedDependencies::default()
    };
    log_dependencies(context, number, resolved);
}

/// Returns whether `dependency` is satisfied, or the cause if it never can be.
fn evaluate_dependency(
    context: &LeaderContext<'_>,
    PendingDependency { target, condition }: PendingDependency,
) -> Result<bool, String> {
    let id = context.get_job_id(target);
    let (state, id) = match context.get_logged_status(&id) {
        Ok(status) => (evaluate_condition(context, &status, condition), status.id),
        Err(_) => (DependencyState::UnknownTarget, id),
    };
    state.describe_failure(&id, condition).map_or(Ok(state == DependencyState::Satisfied), Err)
}

pub(super) fn evaluate_condition(
    context: &LeaderContext<'_>,
    status: &JobStatus,
    condition: DependencyCondition,
) -> DependencyState {
    let has_started = (status.tasks.is_some() && has_array_begun(context, status.id.number))
        || status.execution.as_ref().is_some_and(|execution| execution.started_at.is_some())
        || (status.tasks.is_some() && status.exit_status.is_some());
    let is_finished = status.state.is_terminal();
    let is_satisfied = match condition {
        DependencyCondition::Started => has_started,
        DependencyCondition::Succeeded => is_finished && status.is_successful(),
        DependencyCondition::Failed => is_finished && !status.is_successful(),
        DependencyCondition::Ended => is_finished,
    };
    match (is_satisfied, is_finished) {
        (true, _) => DependencyState::Satisfied,
        (false, false) => DependencyState::Pending,
        (false, true) => DependencyState::Unsatisfiable,
    }
}

fn has_array_begun(context: &LeaderContext<'_>, number: JobNumber) -> bool {
    context.state.find_job(number).is_some_and(|view| view.has_begun())
}

pub(super) fn reevaluate_dependents_on_start(context: &mut LeaderContext<'_>, task_key: TaskKey) {
    reevaluate_dependents(context, task_key..=task_key);
    let tasks = context.state.jobs.get(&task_key.number).and_then(|job| job.tasks.as_ref());
    if tasks.is_some_and(|tasks| tasks.started_count == 1) {
        reevaluate_dependents(
            context,
            TaskKey::from_job_number(task_key.number)..=TaskKey::from_job_number(task_key.number),
        );
    }
}

/// Re-evaluates the jobs that depend on `task_key`, which has ended. The end of a whole array also
/// ends its tasks that never started.
pub(super) fn reevaluate_dependents_on_end(context: &mut LeaderContext<'_>, task_key: TaskKey) {
    reevaluate_dependents(
        context,
        if task_key.task.is_some() {
            task_key..=task_key
        } else {
            TaskKey::get_job_range(task_key.number)
        },
    );
}

fn reevaluate_dependents(context: &mut LeaderContext<'_>, targets: RangeInclusive<TaskKey>) {
    for number in context.state.find_dependents(&targets) {
        let Some(details) = context.state.jobs.get(&number).map(Job::details) else { continue };
        let (mut satisfied, mut unsatisfiable_cause) = (Vec::new(), None);
        for &pending_dependency in details
            .pending_dependencies
            .iter()
            .filter(|pending_dependency| targets.contains(&pending_dependency.target))
        {
            match evaluate_dependency(context, pending_dependency) {
                Ok(true) => satisfied.push(pending_dependency),
                Ok(false) => {}
                Err(cause) => unsatisfiable_cause = Some(cause),
            }
        }
        if let Some(cause) = unsatisfiable_cause {
            delete_unsatisfiable_job(context, number, &cause);
        } else if !satisfied.is_empty() {
            context.log_job_command(number, JobCommand::SatisfyDependencies(satisfied));
        }
    }
}

pub(super) fn delete_unsatisfiable_job(
    context: &mut LeaderContext<'_>,
    number: JobNumber,
    cause: &str,
) {
    delete_job(
        context,
        number,
        JobIdKind::Job,
        format!("its dependency can never be met: {cause}"),
    );
}

/// Deletes the other members of a `runone` group once `job` has run.
pub(super) fn delete_run_one_siblings(
    context: &mut LeaderContext<'_>,
    job: &Job,
    final_status: &JobStatus,
) {
    let group_id = job.details().run_one_group.filter(|_| final_status.exit_status.is_some());
    for sibling in group_id
        .into_iter()
        .flat_map(|group_id| list_group_members(&context.state.run_one_members, group_id))
        .collect::<Vec<_>>()
    {
        delete_job(
            context,
            sibling,
            JobIdKind::Job,
            format!("deleted since {} ran in its place", final_status.id),
        );
    }
}
