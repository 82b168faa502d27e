//! Determines whether any site could ever run a job, based on each site's last known capacity.

use hansa_model::{EquivalenceClass, FileAccess, QueueName, ResourceRequest, SiteName};
use hansa_scheduler::{PendingReason, QueueCapacity, Scheduler};

use super::{GridView, Origin};
use crate::context::LeaderContext;

pub(crate) enum Feasibility {
    Feasible,
    /// No site with known capacity can run the job, but the capacity of some site is unknown.
    Unknown(String),
    Infeasible(String),
}

/// A `QueueCapacity` method that checks a request, either including or excluding nodes in
/// maintenance.
type CapacityCheck = fn(&QueueCapacity, &ResourceRequest) -> Result<(), PendingReason>;

impl Origin {
    pub(super) fn check_feasibility(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        class: &EquivalenceClass,
        capacity_check: CapacityCheck,
    ) -> Feasibility {
        let local_capacity = grid.executor.get_queue_capacity(context, &class.queue);
        self.check_feasibility_with(
            context,
            grid,
            class,
            context.scheduler,
            &local_capacity,
            capacity_check,
        )
    }

    /// Like `check_feasibility`, but with the given `scheduler`, its policy and `local_capacity`.
    pub fn check_feasibility_with(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        class: &EquivalenceClass,
        scheduler: &Scheduler,
        local_capacity: &QueueCapacity,
        capacity_check: CapacityCheck,
    ) -> Feasibility {
        let queue = scheduler.get_policy().queues.get(&class.queue);
        let is_exported = queue.is_some_and(|queue| queue.kind.is_exported());
        if let Some(max_cpus) = queue.and_then(|queue| queue.grid_limit.ncpus)
            && max_cpus < class.request.count_cpus()
        {
            let queue = &class.queue;
            return Feasibility::Infeasible(format!(
                "the grid-wide limit of queue {queue} is {max_cpus} ncpus"
            ));
        }
        let mut unknown_sites: Vec<&SiteName> = Vec::new();
        let mut causes = Vec::new();
        match (
            scheduler.check_policy_allows(context.now.wall, class),
            capacity_check(local_capacity, &class.request),
        ) {
            (Ok(()), _) if local_capacity.is_unknown() => unknown_sites.push(&context.state.name),
            (Ok(()), Ok(())) => return Feasibility::Feasible,
            (Err(reason), _) | (_, Err(reason)) => {
                causes.push(format!("{}: {reason}", context.state.name))
            }
        }
        let class_queue = self.class_queues.get(&class.compute_id());
        let mut is_origin_only = false;
        for site in context
            .state
            .peers
            .keys()
            .filter(|&site| is_exported && grid.federation.can_exchange_jobs(context, site))
        {
            let record = grid.federation.get_site_record(site);
            let capacity = record.map(|record| record.get_queue_capacity(&class.queue));
            let cause = match (record, capacity) {
                _ if !class.request.sites.allows_site(site) => continue,
                (_, Some(None)) if !class.request.sites.is_allowlist => continue,
                (_, Some(None)) => format!("the site accepts no jobs in queue {}", class.queue),
                _ if let Err(cause) = grid.federation.check_class_consent(
                    context,
                    scheduler.get_policy(),
                    site,
                    class,
                ) =>
                {
                    cause.to_string()
                }
                _ if class.file_access == FileAccess::OriginOnly => {
                    is_origin_only = true;
                    continue;
                }
                (Some(record), _) if !record.can_access_files(&class.file_access) => {
                    FILES_NOT_SHARED_CAUSE.to_owned()
                }
                (_, Some(Some(capacity))) if !capacity.is_unknown() => {
                    match (
                        capacity_check(capacity, &class.request).and_then(|()| {
                            grid.federation.check_lending_limits(
                                context,
                                site,
                                capacity,
                                &class.request,
                            )
                        }),
                        class_queue.and_then(|class_queue| class_queue.declined.get(site)),
                    ) {
                        (Err(reason), _) => reason.to_string(),
                        (Ok(()), Some(declined)) => declined.clone(),
                        (Ok(()), None) => return Feasibility::Feasible,
                    }
                }
                _ => {
                    unknown_sites.push(site);
                    continue;
                }
            };
            causes.push(format!("{site}: {cause}"));
        }
        causes.extend(is_origin_only.then(|| format!("other sites: {FILES_NOT_SHARED_CAUSE}")));
        if !is_exported && !class.request.sites.allows_site(&context.state.name) {
            causes.push(format!("other sites: {} is not a global queue", class.queue));
        }
        if unknown_sites.is_empty() {
            return Feasibility::Infeasible(causes.join("; "));
        }
        let sites = unknown_sites.iter().map(|site| site.as_str()).collect::<Vec<_>>().join(", ");
        Feasibility::Unknown(format!(
            "the job may never run: the capacity of {sites} is not known yet"
        ))
    }
}

/// Whether a `resource` that the policy does not define exists on a local node, or may exist at
/// another member of `queue`.
pub(super) fn is_external_resource(
    context: &LeaderContext<'_>,
    grid: GridView<'_>,
    queue: &QueueName,
    resource: &str,
) -> bool {
    let may_have_resource = |site| match grid.federation.get_site_record(site) {
        Some(record) => {
            record.get_queue_capacity(queue).is_some_and(|capacity| capacity.has_resource(resource))
        }
        None => true,
    };
    (context.is_queue_exported(queue) && context.state.peers.keys().any(may_have_resource))
        || context.scheduler.get_queue_capacity(context.now.wall, queue).has_resource(resource)
}

const FILES_NOT_SHARED_CAUSE: &str =
    "the job's files are not shared; submit it with -W sandbox=PRIVATE, or stage its files";
