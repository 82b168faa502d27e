//! Runs a scheduling cycle, and turns its start decisions into launches of local jobs and claims on
//! remote jobs.

use hansa_model::{ClassId, TimestampMs};

use crate::context::LeaderContext;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::{GridView, Origin};

pub(crate) fn run_scheduling_cycle(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &Federation,
) {
    let cycle = context.scheduler.run_cycle(context.now.wall, &context.state.usage);
    executor.apply_preemptions(context, &cycle);
    if !cycle.starts.is_empty() {
        context.mark_load_changed();
    }
    for start in cycle.starts {
        let (allocation_id, Some(number)) = (start.allocation, start.job) else {
            executor.open_claim(context, start);
            continue;
        };
        match origin.grant_attempt(
            context,
            GridView::new(executor, federation),
            number,
            &context.state.name.clone(),
            None,
        ) {
            Some(task_key) => executor.start_local_job(context, task_key, start),
            None => context.scheduler.release_allocation(allocation_id, None),
        }
    }
    publish_start_estimates(context, origin, executor, &cycle.start_estimates);
}

/// Groups a cycle's `start_estimates` by origin, and sends each list that has changed.
fn publish_start_estimates(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    start_estimates: &[(ClassId, TimestampMs)],
) {
    if context.peer_sessions.count_sessions() == 0 {
        return;
    }
    let mut start_estimates = start_estimates.to_vec();
    start_estimates.sort_unstable();
    let local_estimates =
        start_estimates.iter().filter(|(id, _)| origin.class_queues().contains_key(id));
    origin.handle_start_estimates(
        context,
        &context.state.name.clone(),
        local_estimates.copied().collect(),
    );

    executor.send_changed_start_estimates(context, &start_estimates);
}
