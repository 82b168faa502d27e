//! Launches local jobs that the scheduler has started, and caches the capacity of each queue.

use std::sync::Arc;

use hansa_api::Assignment;
use hansa_model::{DurationMs, QueueName};
use hansa_scheduler::{QueueCapacity, StartDecision};

use super::Executor;
use crate::context::LeaderContext;
use crate::state::TaskKey;

impl Executor {
    pub fn start_local_job(
        &mut self,
        context: &mut LeaderContext<'_>,
        task_key: TaskKey,
        mut start: StartDecision,
    ) {
        let granted =
            context.state.attempts.get(&task_key).zip(context.state.jobs.get(&task_key.number));
        let Some((attempt, job)) = granted else {
            context.scheduler.release_allocation(start.allocation, None);
            return;
        };
        let (attempt, payload) = (attempt.clone(), job.payload);
        if self.has_failed_on(&attempt.id.job, &start.placement) {
            context.scheduler.release_allocation(start.allocation, None);
            start.placement = self.avoid_failed_nodes(
                context,
                &attempt.id.job,
                &start.mapped_class,
                start.placement,
            );
            start.allocation = context.scheduler.allocate_resources(
                &start.mapped_class,
                start.placement.clone(),
                context.now.wall,
            );
        }
        let assignment = Assignment {
            attempt: attempt.id.clone(),
            class: attempt.class.clone(),
            spec: attempt.spec.clone(),
            payload,
            account: start.mapped_class.account,
            is_remote: false,
            needs_file_transfer: false,
            placement: start.placement,
            start_kind: start.kind,
            cluster_member: None,
        };
        self.launch_assignment(context, assignment, start.allocation);
    }

    /// Returns the maximum capacity that this site's nodes could provide to a job of `queue`.
    pub fn get_queue_capacity(
        &self,
        context: &LeaderContext<'_>,
        queue: &QueueName,
    ) -> Arc<QueueCapacity> {
        // Capacity shrinks as deadlines approach, so a cached value expires even if nothing else
        // changes.
        let cache_ttl: DurationMs = context.intervals.keepalive;
        let mut capacities = self.capacities.borrow_mut();
        let cached = capacities.get(queue);
        if let Some((_, capacity)) =
            cached.filter(|(timestamp, _)| *timestamp + cache_ttl > context.now.monotonic)
        {
            return capacity.clone();
        }
        let capacity = Arc::new(context.scheduler.get_queue_capacity(context.now.wall, queue));
        capacities.insert(queue.clone(), (context.now.monotonic, capacity.clone()));
        capacity
    }

    /// Returns whether the capacities were invalidated since the last call.
    pub fn take_capacity_change(&mut self) -> bool {
        std::mem::take(&mut self.has_capacity_change)
    }

    pub fn invalidate_capacities(&mut self, context: &mut LeaderContext<'_>) {
        self.capacities.get_mut().clear();
        self.has_capacity_change = true;
        context.mark_site_record_changed();
        context.mark_load_changed();
    }
}
