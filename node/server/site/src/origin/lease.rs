//! Leases for `rerun_after`, the only case in which a timeout ends an attempt.
//!
//! The supervisor kills the job one lease period after its agent *sent* the last acknowledged
//! renewal. The origin counts from when it *responded*, which is later, and adds a margin.

use hansa_model::{AttemptId, AttemptResult, DurationMs, Invariant, SiteName};

use super::{GridView, Origin};
use crate::context::{LeaderContext, Timer};
use crate::state::TaskKey;

/// The time allowed for the kill to take effect.
const KILL_MARGIN: DurationMs = DurationMs::from_secs(2);
/// The origin extends a lease by `lease / CLOCK_DRIFT_DIVISOR`, to allow for clock drift.
const CLOCK_DRIFT_DIVISOR: u64 = 50;

impl Origin {
    pub fn expire_lease(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        task_key: TaskKey,
    ) {
        let Some(attempt) = context.state.attempts.get(&task_key) else { return };
        let logged_result =
            attempt.phase.get_result().filter(|_| Invariant::CommitBeforeStageOut.is_enforced());
        // A committed attempt waits for its stage-out, like one without a lease.
        if logged_result.is_none_or(|result| attempt.is_retried(&result.exit_reason)) {
            let is_confirmed =
                logged_result.is_some_and(|result| result.exit_reason.is_known_exit());
            let cause = "nothing was heard of it for longer than rerun_after";
            self.finish_attempt(
                context,
                grid,
                task_key,
                AttemptResult::from_lost_attempt(logged_result.cloned(), cause),
                is_confirmed,
            );
        }
    }
}

/// Starts a full lease period for the attempt of `task_key`. A new leader also restarts every
/// lease, since the time of the last renewal is not logged.
pub(super) fn start_lease(context: &mut LeaderContext<'_>, task_key: TaskKey) {
    let lease = context.state.attempts.get(&task_key).and_then(|attempt| attempt.spec.rerun_after);
    if let Some(lease) = lease {
        let timeout = if Invariant::Lease.is_enforced() {
            lease + DurationMs(lease.0 / CLOCK_DRIFT_DIVISOR) + KILL_MARGIN
        } else {
            DurationMs(lease.0 / 2)
        };
        context.start_timer(Timer::Lease(task_key), timeout);
    }
}

/// Restarts the lease of `attempt`. Returns whether the renewal may be acknowledged.
pub(crate) fn renew_lease(
    context: &mut LeaderContext<'_>,
    executor: &SiteName,
    attempt: &AttemptId,
) -> bool {
    let is_live = context.state.find_current_attempt(attempt, executor).is_some();
    if is_live {
        start_lease(context, TaskKey::from_job_id(&attempt.job));
    }
    is_live
}
