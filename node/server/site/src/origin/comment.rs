//! Builds the one-line job comment: the job's current activity, or its pending reason.

use std::fmt;

use hansa_model::{EquivalenceClass, FileAccess, JobState, JobStatus, SiteName, TimestampMs};
use hansa_scheduler::QueueCapacity;

use super::feasibility::Feasibility;
use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::state::JobView;

/// A job's one-line comment. `Display` adds the prefixes that PBS uses, which tools search for.
pub(crate) enum JobComment {
    /// No site can run the job. The string is the cause.
    CanNeverRun(String),
    /// The job is eligible but pending. The string is the pending reason.
    NotRunning(String),
    /// The job is running, held or otherwise not offered to a scheduler.
    NotEligible(String),
}

impl fmt::Display for JobComment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CanNeverRun(cause) => write!(formatter, "Can Never Run: {cause}"),
            Self::NotRunning(cause) => {
                write!(formatter, "{}{cause}", hansa_api::PENDING_COMMENT_PREFIX)
            }
            Self::NotEligible(text) => formatter.write_str(text),
        }
    }
}

impl Origin {
    /// Returns the comment and the estimated start time of an unfinished job.
    pub fn build_job_comment(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        status: &JobStatus,
    ) -> (Option<JobComment>, Option<TimestampMs>) {
        let Some(view) = context.state.find_job(status.id.number) else { return (None, None) };
        if let Some(execution) = &status.execution {
            let site = &execution.site;
            let activity = match (
                execution.unreachable_since,
                &execution.result,
                execution.started_at,
            ) {
                (Some(_), ..) if !context.is_reachable(site) => {
                    format!("at {site}, which is unreachable")
                }
                (Some(_), ..) => format!("at {site}, on a node that is unreachable"),
                (_, Some(_), _) => format!("its files are on their way from {site}"),
                _ if execution.suspension_time.is_suspended() => {
                    format!(
                        "suspended at {site}, until its nodes are free for the rest of its walltime"
                    )
                }
                (_, _, Some(_)) => format!("running at {site}"),
                (_, _, None) => format!("starting at {site}"),
            };
            let is_stopping = view
                .get_attempt(status.id.kind.get_task_index())
                .is_some_and(|attempt| attempt.control.stop);
            let text =
                if is_stopping { format!("{activity}; it is being stopped") } else { activity };
            return (Some(JobComment::NotEligible(text)), None);
        }
        if view.count_pending() == 0 {
            return (Some(JobComment::NotEligible("no task waits any more".into())), None);
        }
        if let Some(blocking_reason) =
            self.find_blocking_reason(context, grid, view, status.id.kind.get_task_index())
        {
            return (
                Some(JobComment::NotEligible(blocking_reason)),
                view.get_earliest_start().filter(|_| status.state == JobState::Waiting),
            );
        }
        let (id, class, origin_only_reason) =
            (view.job.class_id, view.class.clone(), get_origin_only_reason(context, view));
        let warning = match self.check_feasibility(
            context,
            grid,
            &class,
            QueueCapacity::check_request_schedulable,
        ) {
            Feasibility::Infeasible(cause) => return (Some(JobComment::CanNeverRun(cause)), None),
            Feasibility::Unknown(warning) => Some(warning),
            Feasibility::Feasible => None,
        };
        if self.get_remaining_grid_limit(context, &class) == 0 {
            let cause = format!("its owner is at the grid-wide limit of queue {}", class.queue);
            return (Some(JobComment::NotRunning(cause)), None);
        }
        let pending_status = context.scheduler.get_last_pending_status(id);
        let class_queue = self.class_queues.get(&id);
        let declined = class_queue
            .into_iter()
            .flat_map(|class_queue| &class_queue.declined)
            .map(|(site, cause)| format!("{site}: {cause}"));
        let can_run_remotely =
            can_run_remotely(context, &class) && class.file_access != FileAccess::OriginOnly;
        let local_reason =
            match pending_status.as_ref().map(|pending_status| &pending_status.reason) {
                None => "it waits its turn".into(),
                Some(reason) if reason.is_permanent() && can_run_remotely => {
                    format!("it waits for another site; {}: {reason}", context.state.name)
                }
                Some(reason) => reason.to_string(),
            };
        let causes: Vec<String> = [local_reason]
            .into_iter()
            .chain(warning)
            .chain(origin_only_reason)
            .chain(declined)
            .collect();
        let starts = [
            pending_status.and_then(|pending_status| pending_status.estimated_start),
            class_queue.and_then(|class_queue| class_queue.start_estimates.get_earliest_start()),
        ];
        (Some(JobComment::NotRunning(causes.join("; "))), starts.into_iter().flatten().min())
    }

    /// Returns the reason that the origin withholds the job from every scheduler, if any.
    pub fn find_blocking_reason(
        &self,
        context: &LeaderContext<'_>,
        grid: GridView<'_>,
        view: JobView<'_>,
        task: Option<u32>,
    ) -> Option<String> {
        let (holds, details) = (view.job.holds, view.job.details());
        let last_event = || details.events.last().map_or("", |event| event.text.as_str());
        let pending_dependencies = details.pending_dependencies.iter().map(|dependency| {
            format!(
                "{} to {}",
                context.get_job_id(dependency.target),
                dependency.condition.as_verb()
            )
        });
        let remote_dependencies = (details.remote_dependencies.iter())
            .map(|dependency| self.describe_remote_dependency(context, dependency));
        let deferral = view.get_deferral(task);
        let is_in_error = details.error.is_some() || deferral == Some(JobState::Held);
        Some(if let Some(error) = view.get_error(task).filter(|_| is_in_error) {
            format!("Error: it could not be launched {error}; qrls tries again")
        } else if holds.system {
            "held for an operator, as after a restore, where it may have run; qrls -h s releases it"
                .into()
        } else if holds.operator || holds.user {
            format!("held by {}", if holds.operator { "an operator" } else { "its owner" })
        } else if let Some(cause) = details.invalid_dependencies.values().next() {
            format!("held by an invalid dependency: {cause}; qalter -W depend=... replaces it")
        } else if !details.pending_dependencies.is_empty()
            || !details.remote_dependencies.is_empty()
        {
            format!(
                "held by a dependency: it waits for {}",
                pending_dependencies
                    .chain(remote_dependencies)
                    .take(5)
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        } else if details.awaited_count > 0 {
            format!(
                "held by a dependency: {} jobs that go before it are yet to come",
                details.awaited_count
            )
        } else if let Some(sibling) = view.find_running_sibling() {
            format!("held while job {sibling} runs in its place")
        } else if details.retry_at.is_some_and(|timestamp| timestamp > context.now.wall)
            || deferral.is_some()
        {
            let cause = view.get_task_cause(task).map_or(last_event(), String::as_str);
            format!("it will be tried again: {cause}")
        } else if view.get_earliest_start().is_some_and(|timestamp| timestamp > context.now.wall) {
            "it waits for its start time".into()
        } else if let Some(recovery) = context
            .state
            .recovery
            .as_ref()
            .filter(|_| context.state.is_awaiting_reports(view.number))
        {
            let sites: Vec<&str> =
                recovery.awaited_executors.iter().map(SiteName::as_str).collect();
            format!("the site was restored, and waits to hear what runs at {}", sites.join(", "))
        } else if let Some((node, cause)) =
            self.owner_checks.find_disabled_cause(context, view.class)
        {
            format!("its owner is disabled on node {node}: {cause}")
        } else if self.is_awaiting_file_agent_upgrade(context, grid, view) {
            let (host, version) = (&view.spec.files.submit_host, view.class.version);
            format!(
                "it stages files, and no agent that can open those of {host} has format version {version} yet"
            )
        } else if self.file_agents.blocked_jobs.contains(&view.number) {
            let host = &view.spec.files.submit_host;
            format!("it stages files, and no agent that can open those of {host} is reachable")
        } else if view.count_grantable(context.now.wall) == 0 {
            "as many of its tasks run as its limit allows".into()
        } else {
            return None;
        })
    }
}

pub(super) fn can_run_remotely(context: &LeaderContext<'_>, class: &EquivalenceClass) -> bool {
    context.is_queue_exported(&class.queue) && !context.state.peers.is_empty()
}

pub(crate) fn get_origin_only_reason(
    context: &LeaderContext<'_>,
    view: JobView<'_>,
) -> Option<String> {
    let path = context.get_policy().find_unshared_path(&view.spec.files);
    let path = path.filter(|_| {
        can_run_remotely(context, view.class) && view.class.file_access == FileAccess::OriginOnly
    })?;
    Some(format!(
        "it stays at {} because {path} is not on a shared filesystem; to let it run elsewhere, \
             submit it with -W sandbox=PRIVATE or stage its files",
        context.state.name
    ))
}
