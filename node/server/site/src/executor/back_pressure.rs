//! Bounds the number of finished jobs of each origin that await stage-out at this site.

use std::collections::BTreeMap;

use hansa_model::{AttemptId, AttemptPhase, EquivalenceClass, FileAccess, SiteName};

use super::Executor;
use crate::context::LeaderContext;

#[derive(Default)]
pub(crate) struct StageOutBacklogs(BTreeMap<SiteName, StageOutBacklog>);

#[derive(Default)]
struct StageOutBacklog {
    count: u64,
    /// True from when `count` reaches `max_pending_stage_outs` until `count` has dropped to half
    /// that limit.
    is_congested: bool,
}

impl StageOutBacklogs {
    pub fn iter_congested(&self) -> impl Iterator<Item = (&SiteName, u64)> {
        let congested = self.0.iter().filter(|(_, backlog)| backlog.is_congested);
        congested.map(|(site, backlog)| (site, backlog.count))
    }

    pub fn is_throttled(&self, class: &EquivalenceClass) -> bool {
        let is_congested =
            self.0.get(&class.owner.site).is_some_and(|backlog| backlog.is_congested);
        is_congested && class.file_access == FileAccess::Any
    }
}

impl Executor {
    pub fn is_throttled(&self, class: &EquivalenceClass) -> bool {
        self.stage_outs.is_throttled(class)
    }

    /// Adds `attempt` to its origin's stage-out backlog, or removes it, according to its phase.
    pub(super) fn update_stage_out_backlog(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
    ) {
        let origin = &attempt.job.site;
        let run = context.state.runs.get(attempt).filter(|run| run.assignment.is_remote);
        let Some((run, tracker)) = run.zip(self.runs.get_mut(attempt)) else { return };
        let is_staging_out = run
            .node_launches
            .first()
            .is_some_and(|node_launch| matches!(node_launch.phase, AttemptPhase::Exiting(_)));
        if std::mem::replace(&mut tracker.is_staging_out, is_staging_out) == is_staging_out {
            return;
        }
        let backlog = self.stage_outs.0.entry(origin.clone()).or_default();
        backlog.count = if is_staging_out { backlog.count + 1 } else { backlog.count - 1 };
        let limit = context.intervals.max_pending_stage_outs;
        let is_congested =
            backlog.count >= limit || backlog.is_congested && backlog.count > limit / 2;
        if std::mem::replace(&mut backlog.is_congested, is_congested) != is_congested {
            self.refresh_peer_adverts(context, origin);
        }
    }
}
