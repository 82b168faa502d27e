//! Reports attempt statuses to an origin that has no record of them, for example after a restore.

use std::cmp::Reverse;

use hansa_model::{AttemptId, AttemptPhase, Epoch, ExitReason, SiteName};
use hansa_protocol::{AttemptRange, AttemptStatus, DispatchMessage};

use super::Executor;
use crate::StatusQuery;
use crate::context::LeaderContext;

impl Executor {
    /// Handles a restored origin's recovery request. Its claims are closed first, since grants
    /// missing from its backup may still be in transit.
    pub fn handle_recovery_request(
        &mut self,
        context: &mut LeaderContext<'_>,
        origin: &SiteName,
        epoch: Epoch,
        range: Option<AttemptRange>,
    ) {
        self.close_origin_claims(context, origin);
        if context.state.is_awaiting_agents() {
            return;
        }
        let mut live_attempts = context.list_origin_runs(origin);
        live_attempts.retain(|attempt| range.is_none_or(|range| range.contains(attempt)));
        let mut statuses: Vec<_> = live_attempts
            .iter()
            .filter_map(|attempt| self.build_attempt_status(context, attempt))
            .collect();
        let remaining_range = range.and_then(|range| {
            let page_size = context.intervals.report_page_size;
            statuses.extend(load_final_statuses(context, origin, range, page_size + 1));
            statuses.sort_by_key(|status| Reverse(status.attempt.get_sort_key()));
            let last = statuses.get(page_size)?.attempt.get_sort_key();
            statuses.truncate(page_size);
            Some(AttemptRange { last, ..range })
        });
        context
            .send_to_site(origin, DispatchMessage::Recovered { epoch, statuses, remaining_range });
    }
}

/// Sends the final status of an `attempt` that does not run at this site: the stored status, or
/// else a status with `exit_reason`.
pub(super) fn report_unknown_attempt(
    context: &mut LeaderContext<'_>,
    attempt: AttemptId,
    exit_reason: ExitReason,
) {
    let origin = attempt.job.site.clone();
    let stored =
        load_final_statuses(context, &origin, AttemptRange::from_attempt(&attempt), 1).pop();
    let stored = stored.filter(|status| status.attempt == attempt);
    context.send_to_site(
        &origin,
        DispatchMessage::from(
            stored.unwrap_or_else(|| AttemptStatus::from_unknown_attempt(attempt, exit_reason)),
        ),
    );
}

fn load_final_statuses(
    context: &LeaderContext<'_>,
    origin: &SiteName,
    range: AttemptRange,
    limit: usize,
) -> Vec<AttemptStatus> {
    let stored = context.environment.get_final_statuses(&StatusQuery {
        origin: origin.clone(),
        range,
        limit,
    });
    let statuses = stored.into_iter().map(|stored| AttemptStatus {
        placement: Some(stored.placement),
        blocked: stored.blocked,
        time_since_start: stored.started.map(|started| context.now.wall.duration_since(started)),
        phase: AttemptPhase::Ended(stored.result.clone()),
        ..AttemptStatus::from_unknown_attempt(stored.attempt, stored.result.exit_reason)
    });
    statuses.collect()
}
