//! Job listings, paginated so that a listing does not delay submissions.

use std::borrow::Cow;

use hansa_api::{DetailLevel, JobCursor, JobFilter, JobPage, JobQuery};
use hansa_model::{
    Caller, JobNumber, JobSpec, JobState, JobStatus, SiteName, Text, UserName, codec,
};

use super::QueryView;
use crate::JobScan;
use crate::origin::GridView;
use crate::state::TaskKey;

/// The total size of encoded job options at which a page of full statuses ends. It is well below
/// the frame limit.
const MAX_PAGE_BYTES: usize = 4 << 20;
/// The maximum size of a page that may include history rows, which are expensive to read.
const HISTORY_PAGE_SIZE: usize = 500;

/// An in-memory job, or its history row.
enum ListedJob {
    Live(JobNumber),
    Finished(Box<JobStatus>),
}

impl QueryView<'_> {
    pub fn list_jobs(&self, caller: &Caller, query: &JobQuery) -> JobPage {
        let JobQuery { filter, detail, from } = query;
        let mut page = JobPage::default();
        let (mut scanned_count, mut bytes) = (0, 0);
        let (jobs, next) = self.find_list_candidates(filter, *from);
        for (number, job) in jobs {
            let (spec, owner) = match (&job, self.context.state.find_job(number)) {
                (ListedJob::Finished(status), _) => (status.spec.clone(), &status.owner.name),
                (ListedJob::Live(_), Some(view)) => (view.spec.clone(), &view.class.owner.name),
                (ListedJob::Live(_), None) => continue,
            };
            if !matches_job_filter(filter, owner, &spec) {
                continue;
            }
            let tasks =
                spec.array.as_ref().map(|array| &array.tasks).filter(|_| filter.include_tasks);
            let size = if *detail == DetailLevel::Summary { 0 } else { codec::encode(&spec).len() };
            let first = if number == from.number { from.row } else { 0 };
            for row in first..=tasks.map_or(0, |tasks| tasks.count()) {
                let listed_count = page.rows.len() + page.statuses.len();
                let is_full =
                    filter.limit.is_some_and(|limit| listed_count >= limit.max(1) as usize);
                if is_full || scanned_count >= JobQuery::MAX_PAGE_SIZE || bytes >= MAX_PAGE_BYTES {
                    page.next = Some(JobCursor { number, row });
                    return page;
                }
                (scanned_count, bytes) = (scanned_count + 1, bytes + size);
                let task = row
                    .checked_sub(1)
                    .zip(tasks)
                    .and_then(|(position, tasks)| tasks.get_index(position));
                self.add_to_page(&mut page, caller, query, &job, task);
            }
        }
        page.next = next.map(|number| JobCursor { number, row: 0 });
        page
    }

    /// Returns the next jobs in order, and the job number to continue from if there may be more.
    fn find_list_candidates(
        &self,
        filter: &JobFilter,
        from: JobCursor,
    ) -> (Vec<(JobNumber, ListedJob)>, Option<JobNumber>) {
        let descending = filter.newest_first;
        let has_history = filter.include_finished
            && (filter.states.is_empty() || filter.states.iter().any(|state| state.is_terminal()));
        let max_limit = if has_history { HISTORY_PAGE_SIZE } else { JobQuery::MAX_PAGE_SIZE };
        // Without a filter, a limited page needs to scan only about as many jobs as it returns.
        let is_unfiltered = filter.owners.is_empty()
            && filter.queues.is_empty()
            && filter.states.is_empty()
            && filter.name.is_none()
            && filter.exec_site.is_none();
        let requested_limit =
            filter.limit.filter(|_| is_unfiltered).map(|limit| limit as usize + 2);
        let limit = requested_limit.unwrap_or(max_limit).min(max_limit);
        let scan = match filter.number {
            Some(number) => JobScan { from: number, descending, limit: 1 },
            None if descending && from.number == JobNumber::MIN => {
                JobScan { from: self.context.state.next_number, descending, limit }
            }
            None => JobScan { from: from.number, descending, limit },
        };
        let live = self.origin.scan_live_jobs(self.context, scan, &filter.states).into_iter();
        let mut jobs: Vec<_> = live.map(|number| (number, ListedJob::Live(number))).collect();
        if has_history {
            let (first, last) = scan.get_number_range().into_inner();
            let unstored = self.context.state.iter_unstored_history(
                TaskKey::from_job_number(first)..=TaskKey::from_job_number(last),
            );
            let unstored =
                unstored.filter(|status| status.id.kind.get_task_index().is_none()).cloned();
            // If live jobs fill the page, only the gaps between their numbers can be in history.
            let skipped = jobs.get(scan.limit - 1).map_or(scan.limit, |&(last, _)| {
                (last.abs_diff(scan.from) as usize + 1 - scan.limit).min(scan.limit)
            });
            let finished = unstored.chain(
                self.context.environment.scan_finished_jobs(JobScan { limit: skipped, ..scan }),
            );
            jobs.extend(
                finished.map(|status| (status.id.number, ListedJob::Finished(Box::new(status)))),
            );
            jobs.sort_by_key(|&(number, _)| number);
            jobs.dedup_by_key(|&mut (number, _)| number);
            jobs = scan.take_items(jobs.into_iter());
        }
        jobs.retain(|&(number, _)| filter.number.is_none_or(|only| only == number));
        let last = jobs.last().filter(|_| jobs.len() == limit).map(|&(number, _)| number);
        let next = last.map(|last| if descending { last.previous() } else { last.next() });
        (jobs, next.filter(|&next| next > JobNumber::MIN))
    }

    fn add_to_page(
        &self,
        page: &mut JobPage,
        caller: &Caller,
        query: &JobQuery,
        job: &ListedJob,
        task: Option<u32>,
    ) {
        let JobFilter { states, exec_site, .. } = &query.filter;
        let matches_filter = |state: JobState, site: Option<&SiteName>| {
            (states.is_empty() || states.contains(&state))
                && exec_site.as_ref().is_none_or(|expected_site| site == Some(expected_site))
        };
        let now = self.context.now.wall;
        let status = match job {
            ListedJob::Finished(status) if task.is_none() => Cow::Borrowed(&**status),
            ListedJob::Finished(array) => {
                let task_key = TaskKey { number: array.id.number, task };
                let Some(status) = self.context.get_finished_task_status(array, task_key) else {
                    return;
                };
                Cow::Owned(status)
            }
            ListedJob::Live(number) => {
                let Some(view) = self.context.state.find_job(*number) else { return };
                let task_key = TaskKey { number: *number, task };
                let state = view.get_state(task, now);
                let site = view.get_attempt(task).map(|attempt| &attempt.executor);
                if !state.is_terminal() && !matches_filter(state, site) {
                    return;
                }
                if state.is_terminal() {
                    let Some(status) = self
                        .context
                        .get_finished_task_status(&view.build_status(None, now), task_key)
                    else {
                        return;
                    };
                    Cow::Owned(status)
                } else if query.detail == DetailLevel::Summary {
                    let mut row = view.build_summary(task, now);
                    if let (Some(_), Some(last)) =
                        (row.cpu_time, self.origin.last_telemetry().get(&task_key))
                    {
                        row.cpu_time = Some(last.attempt_telemetry.telemetry.usage.cpu_time);
                    }
                    page.rows.push(row);
                    return;
                } else {
                    Cow::Owned(view.build_status(task, now))
                }
            }
        };
        match query.detail {
            _ if !matches_filter(
                status.state,
                status.execution.as_ref().map(|execution| &execution.site),
            ) => {}
            DetailLevel::Summary => page.rows.push(status.to_summary()),
            DetailLevel::Basic => page.statuses.push(self.origin.prepare_basic_status(
                self.context,
                Some(caller),
                status.into_owned(),
            )),
            DetailLevel::Full => page.statuses.push(self.origin.prepare_full_status(
                self.context,
                GridView::new(self.executor, self.federation),
                Some(caller),
                status.into_owned(),
            )),
        }
    }
}

fn matches_job_filter(filter: &JobFilter, owner: &UserName, spec: &JobSpec) -> bool {
    let in_queue = spec.queue.as_ref().is_some_and(|queue| filter.queues.contains(queue));
    let has_name = |substring: &Text| spec.name.to_lowercase().contains(&substring.to_lowercase());
    filter.name.as_ref().is_none_or(has_name)
        && (filter.owners.is_empty() || filter.owners.contains(owner))
        && (filter.queues.is_empty() || in_queue)
}
