//! Fills claims with attempts, and resends each grant until its attempt ends.

use hansa_model::{
    AttemptId, ClaimId, ClassId, DurationMs, FileAccess, Invariant, JobNumber, SiteName,
};
use hansa_protocol::{DispatchMessage, GrantedJob};

use super::lease::start_lease;
use super::{GridView, Origin};
use crate::context::{LeaderContext, Timer};
use crate::federation::check_local_consent;
use crate::record::JobCommand;
use crate::state::{Attempt, TaskKey};

/// The maximum number of classes examined per claim. It exceeds the number that a correct executor
/// lists in one claim.
const MAX_CLAIM_CLASSES: usize = 64;

impl Origin {
    pub fn handle_claim(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        executor: &SiteName,
        claim: ClaimId,
        class_ids: &[ClassId],
    ) {
        let filled = self.filled_claims.get(&(executor.clone(), claim)).copied();
        let task_key = filled.or_else(|| {
            let number = class_ids
                .iter()
                .take(MAX_CLAIM_CLASSES)
                .find_map(|id| self.find_first_grantable_job(context, grid, executor, id))?;
            self.grant_attempt(context, grid, number, executor, Some(claim))
        });
        match task_key {
            Some(task_key) => resend_grant(context, task_key, context.intervals.resend),
            None => {
                // The executor's adverts are stale. The feed position lets it detect missed deltas.
                grid.federation.send_feed_position(context, executor);
                context.send_to_site(executor, DispatchMessage::RejectClaim(claim));
            }
        }
    }

    /// Returns the first job of class `id`, if `executor` may run it.
    fn find_first_grantable_job(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        executor: &SiteName,
        id: &ClassId,
    ) -> Option<JobNumber> {
        let class_queue = self.class_queues.get(id)?;
        let class = &class_queue.mapped_class.class;
        let is_claimable = class.file_access != FileAccess::OriginOnly
            && grid.federation.is_class_advertised_to(context, executor, class);
        class_queue
            .jobs
            .keys()
            .next()
            .copied()
            .filter(|_| is_claimable && self.count_allowed_remote_grants(context, class) > 0)
    }

    /// Creates the next attempt of job `number`, if it is grantable.
    pub fn grant_attempt(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        number: JobNumber,
        executor: &SiteName,
        claim: Option<ClaimId>,
    ) -> Option<TaskKey> {
        let view = context.state.find_job(number)?;
        if view.count_grantable(context.now.wall) == 0
            || self.count_allowed_grants(context, view.class) == 0
        {
            let class_id = view.job.class_id;
            self.update_pending_count(context, grid, number);
            self.apply_grid_limit(context, class_id);
            return None;
        }
        let job = view.get_id(view.get_next_task());
        let attempt =
            AttemptId { job, epoch: context.state.epoch, serial: context.state.next_attempt };
        Some(self.log_grant(context, grid, attempt, executor, claim))
    }

    pub(super) fn log_grant(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        attempt: AttemptId,
        executor: &SiteName,
        claim: Option<ClaimId>,
    ) -> TaskKey {
        let task_key = TaskKey::from_job_id(&attempt.job);
        context.log_job_command(
            task_key.number,
            JobCommand::Grant { attempt, executor: executor.clone(), claim },
        );
        self.process_state_changes(context, grid);
        self.track_attempt(context, task_key);
        self.update_run_one_group(context, grid, task_key.number);
        task_key
    }

    /// Starts tracking an attempt, either new or granted by an earlier leader.
    pub(super) fn track_attempt(&mut self, context: &mut LeaderContext<'_>, task_key: TaskKey) {
        let Some(attempt) = context.state.attempts.get(&task_key) else { return };
        let (executor, class) = (attempt.executor.clone(), attempt.class.clone());
        self.filled_claims.extend(attempt.claim.map(|claim| ((executor.clone(), claim), task_key)));
        self.update_granted_totals(context, &class, true);
        start_lease(context, task_key);
        if !context.is_local_site(&executor) {
            context.start_timer(Timer::Grant(task_key), context.intervals.resend);
        }
    }

    pub(super) fn untrack_attempt(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        task_key: TaskKey,
        attempt: &Attempt,
    ) {
        if let Some(claim) = attempt.claim {
            self.filled_claims.remove(&(attempt.executor.clone(), claim));
        }
        self.last_telemetry.remove(&task_key);
        context.timers.cancel_timer(Timer::Grant(task_key));
        context.timers.cancel_timer(Timer::Lease(task_key));
        self.update_granted_totals(context, &attempt.class, false);
        self.update_run_one_group(context, grid, task_key.number);
    }
}

/// Sends the grant, or a control update once the grant has been received. Both carry the attempt's
/// control.
pub(crate) fn resend_grant(
    context: &mut LeaderContext<'_>,
    task_key: TaskKey,
    retry_delay: DurationMs,
) {
    let Some(current) = context.state.attempts.get(&task_key) else { return };
    let (executor, attempt, control) =
        (current.executor.clone(), current.id.clone(), current.control.clone());
    let message = match current.claim.filter(|_| current.placed.is_none()) {
        _ if !context.is_reachable(&executor) => None,
        Some(claim) => build_granted_job(context, task_key).map(|job| DispatchMessage::Grant {
            claim,
            attempt,
            control,
            job,
        }),
        None => Some(DispatchMessage::UpdateControl { attempt, control }),
    };
    if let Some(message) = message {
        context.send_to_site(&executor, message);
    }
    if !Invariant::Resend.is_enforced() {
        context.timers.cancel_timer(Timer::Grant(task_key));
    } else if !context.is_local_site(&executor) {
        context.start_timer(Timer::Grant(task_key), retry_delay);
    }
}

fn build_granted_job(context: &LeaderContext<'_>, task_key: TaskKey) -> Option<GrantedJob> {
    let attempt = context.state.attempts.get(&task_key)?;
    let (policy, queue) = (context.get_policy(), &attempt.class.queue);
    if !context.is_local_site(&attempt.executor)
        && check_local_consent(context, policy, &attempt.executor, queue).is_err()
    {
        return Some(GrantedJob::new_withdrawn());
    }
    let payload = context.get_payload(&context.state.jobs.get(&task_key.number)?.payload)?;
    Some(GrantedJob { class_id: attempt.class.compute_id(), spec: attempt.spec.clone(), payload })
}
