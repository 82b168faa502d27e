//! Applies a new policy: finds the jobs that it makes unschedulable, and updates all derived state.

use std::collections::BTreeMap;
use std::sync::Arc;

use hansa_api::PolicyApplyResult;
use hansa_model::policy::PolicySource;
use hansa_model::{Caller, ClassId, Digest, EquivalenceClass, JobId, RequestError, Role, Version};
use hansa_scheduler::{QueueCapacity, Scheduler};
use hansa_verifier::Verifier;

use crate::context::{LeaderContext, copy_user_groups};
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::{Feasibility, GridView, Origin};
use crate::peers::{apply_peer_consent, check_new_global_queues, migrate_agreed_queues};
use crate::record::{JobCommand, SiteCommand};

/// The maximum number of unschedulable jobs in the response.
const MAX_UNSCHEDULABLE_JOBS: usize = 1000;

pub(crate) fn apply_policy(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    caller: &Caller,
    source: PolicySource,
    dry_run: bool,
) -> Result<PolicyApplyResult, RequestError> {
    let verifier = Verifier::new(context.state.name.clone(), &source);
    let verifier = verifier.map_err(|error| RequestError::BadPolicy(error.to_string()))?;
    source
        .check_key_versions(context.state.version)
        .map_err(|error| RequestError::BadPolicy(error.to_string()))?;
    if verifier.policy().get_role(caller) != Some(Role::Operator) {
        let cause = format!("under this policy {} would no longer be an operator", caller.name);
        return Err(RequestError::BadPolicy(cause));
    }
    check_new_global_queues(context, verifier.policy())?;
    if verifier.policy().has_account_pools() {
        context.require_version(Version::POOL_ACCOUNTS)?;
    }
    let result = PolicyApplyResult {
        previous: context.state.policy.clone(),
        unschedulable_jobs: find_unschedulable_jobs(
            context, origin, executor, federation, &verifier,
        ),
    };
    if !dry_run {
        let has_filesystem_changes =
            verifier.policy().filesystems != context.get_policy().filesystems;
        context.log_site_command(SiteCommand::Policy(source));
        context.scheduler.set_policy(context.get_policy().clone());
        executor.update_all_preemption_states(context);
        context.scheduler.set_plugin(verifier.create_scheduler_plugin());
        *context.verifier = Ok(verifier);
        migrate_agreed_queues(context);
        if has_filesystem_changes {
            reclassify_jobs(context);
        }
        propagate_policy_change(context, origin, executor, federation);
    }
    Ok(result)
}

/// Returns the pending jobs that no site could run under the policy of `verifier`, each with the
/// cause.
fn find_unschedulable_jobs(
    context: &LeaderContext<'_>,
    origin: &Origin,
    executor: &Executor,
    federation: &Federation,
    verifier: &Verifier,
) -> Vec<(JobId, String)> {
    let policy = verifier.policy();
    let mut trial_scheduler = Scheduler::new(context.state.name.clone(), policy.clone());
    executor.copy_nodes_to(context, &mut trial_scheduler);
    copy_user_groups(context.state, &mut trial_scheduler);
    let mut capacities = BTreeMap::new();
    let mut find_cause = |class: &EquivalenceClass| {
        if !policy.queues.contains_key(&class.queue) {
            let is_reserved = class.queue.to_reservation_number().is_some();
            return (!is_reserved).then(|| format!("there is no queue {}", class.queue));
        }
        let capacity = capacities
            .entry(class.queue.clone())
            .or_insert_with(|| trial_scheduler.get_queue_capacity(context.now.wall, &class.queue));
        match origin.check_feasibility_with(
            context,
            GridView::new(executor, federation),
            class,
            &trial_scheduler,
            capacity,
            QueueCapacity::check_request_schedulable,
        ) {
            Feasibility::Infeasible(cause) => Some(cause),
            Feasibility::Feasible | Feasibility::Unknown(_) => None,
        }
    };
    // Jobs keep their classes unless the filesystems change, and there are far fewer classes than
    // jobs.
    if policy.filesystems == context.get_policy().filesystems
        && context.state.classes.values().all(|class| find_cause(class).is_none())
    {
        return Vec::new();
    }
    let mut causes: BTreeMap<(ClassId, Digest), Option<String>> = BTreeMap::new();
    let unschedulable =
        context.state.iter_jobs().filter(|view| view.count_pending() > 0).filter_map(|view| {
            let cause = causes.entry((view.job.class_id, view.job.spec)).or_insert_with(|| {
                find_cause(&EquivalenceClass {
                    file_access: policy.get_file_access(&view.spec.files),
                    ..(**view.class).clone()
                })
            });
            Some((view.get_id(None), cause.clone()?))
        });
    unschedulable.take(MAX_UNSCHEDULABLE_JOBS).collect()
}

/// Recomputes each job's class, which includes the policy's filesystems that the job needs.
fn reclassify_jobs(context: &mut LeaderContext<'_>) {
    let reclassified = context.state.iter_jobs().filter_map(|view| {
        let file_access = context.get_policy().get_file_access(&view.spec.files);
        let class = (file_access != view.class.file_access)
            .then(|| EquivalenceClass { file_access, ..(**view.class).clone() })?;
        Some((view.number, JobCommand::Alter { spec: view.spec.clone(), class: Arc::new(class) }))
    });
    for (number, command) in reclassified.collect::<Vec<_>>() {
        context.log_job_command(number, command);
    }
}

/// Updates all leader state that was derived from the previous policy.
fn propagate_policy_change(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
) {
    executor.invalidate_capacities(context);
    executor.update_account_leases(context);
    origin.process_state_changes(context, GridView::new(executor, federation));
    for id in origin.class_queues().keys().copied().collect::<Vec<_>>() {
        origin.apply_grid_limit(context, id);
    }
    for site in context.state.peers.keys().cloned().collect::<Vec<_>>() {
        apply_peer_consent(context, origin, executor, federation, &site);
    }
    for node in context.state.nodes.keys().cloned().collect::<Vec<_>>() {
        executor.configure_agent(context, &node);
        executor.start_fence_timer(context, &node);
    }
}
