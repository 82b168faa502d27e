//! The supplementary groups of local users, for limits, priority rules and fairshare.
//!
//! Groups are stored per user and not in equivalence classes, which are hashed into ids and sent to
//! peers.

use hansa_model::{Caller, CallerScope};
use hansa_scheduler::Scheduler;

use super::LeaderContext;
use crate::record::SiteCommand;
use crate::state::SiteState;

impl LeaderContext<'_> {
    /// Records the current groups of `caller`, which then apply to all of that user's jobs.
    pub fn record_user_groups(&mut self, caller: &Caller) {
        // The groups of a caller inside a job may be incomplete.
        if !matches!(caller.scope, CallerScope::Full | CallerScope::User) {
            return;
        }
        // A user's only group is also the group of each job, so it needs no record.
        let mut groups = if caller.groups.len() > 1 { caller.groups.clone() } else { Vec::new() };
        groups.sort_unstable();
        groups.dedup();
        self.scheduler.set_user_groups(&caller.name, &groups);
        if self.state.user_groups.get(&caller.name).map_or(&[][..], Vec::as_slice) != groups {
            let command = SiteCommand::UserGroups(caller.name.clone(), groups);
            if self.check_version(&command).is_ok() {
                self.log_site_command(command);
            }
        }
    }
}

pub(crate) fn copy_user_groups(state: &SiteState, scheduler: &mut Scheduler) {
    for (user, groups) in &state.user_groups {
        scheduler.set_user_groups(user, groups);
    }
}
