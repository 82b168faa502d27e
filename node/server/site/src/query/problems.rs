//! Lists the failures that the site is handling automatically, for `hansa doctor`.

use hansa_api::{IsolatedFailure, IsolatedFailureKind};

use super::QueryView;

/// The maximum number of failures listed for each failure kind.
const MAX_PROBLEM_COUNT: usize = 100;

impl QueryView<'_> {
    pub(super) fn list_problems(&self) -> Vec<IsolatedFailure> {
        let nodes = self.executor.launch_failures().iter_nodes().filter_map(|node| {
            let state = self
                .executor
                .launch_failures()
                .describe_cooldown(node, self.context.now.monotonic)?;
            Some((
                IsolatedFailureKind::SuspectNode,
                node.to_string(),
                format!("node {node} {state}"),
            ))
        });
        let origins = self.executor.stage_outs().iter_congested().map(|(site, count)| {
            let summary = format!("{count} jobs of {site} wait to deliver their files, so this site starts no more of its jobs that transfer files");
            (IsolatedFailureKind::UndeliveredBacklog, site.to_string(), summary)
        });
        let jobs = self.origin.failing_jobs().iter().filter_map(|&number| {
            let view = self.context.state.find_job(number)?;
            let id = view.get_id(None);
            let verb_phrase = if view.job.tasks.is_some() { "has tasks that are" } else { "is" };
            let state = if view.get_error(None).is_some() { "held" } else { "delayed" };
            let summary =
                format!("{id} of {} {verb_phrase} {state} after failed launches", view.class.owner);
            Some((IsolatedFailureKind::FailingJob, id.to_string(), summary))
        });
        let blocked = &self.origin.file_agents().blocked_jobs;
        let host = blocked.first().and_then(|&number| self.context.state.find_job(number)).map(|view| {
            let (count, first, host) = (blocked.len(), view.get_id(None), &view.spec.files.submit_host);
            let summary = format!("{count} jobs that stage files wait for an agent that can open them, first {first} for one on {host}");
            (IsolatedFailureKind::NoFileAgent, host.to_string(), summary)
        });
        (nodes
            .take(MAX_PROBLEM_COUNT)
            .chain(origins)
            .chain(jobs.take(MAX_PROBLEM_COUNT))
            .chain(host))
        .map(|(kind, subject, summary)| IsolatedFailure { kind, subject, summary })
        .collect()
    }
}
