//! `qstat`: selects the requested jobs and the output format.

mod formats;
mod job;
mod site;

use hansa_api::{JobCursor, JobFilter, JobQuery};
use hansa_directives::getopt::{self, ParsedArguments};
use hansa_model::{JobIdKind, JobRef, JobState, JobStatus, JobSummary};

use self::formats::QstatFormat;
pub use self::job::{
    build_resource_list, format_exec_vnode, format_hold_types, format_kilobytes, get_current_usage,
    get_walltime_limit,
};
use crate::{CommandError, CommandSession, operands};

pub const USAGE: &str = "\
[-f [-F json|dsv] [-D delimiter]] [-J] [-p] [-t] [-w] [-x] [job_id... | destination...]
       qstat [-a|-i|-r|-H|-T] [-J] [-t] [-u user_list] [-n] [-s] [-1] [-G] [-w] [-x]
\t[job_id... | destination...]
       qstat -Q [-f [-F json|dsv]] [queue...]
       qstat -q [queue...]
       qstat -B [-f [-F json|dsv]]";

pub fn run_qstat(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let mut arguments = getopt::parse_arguments(args, "1aBD:EfF:GHiJnpqQrstTu:wx")?;
    if arguments.has_flag('F') {
        arguments.flags.push(('f', String::new()));
    }
    match "BQq".chars().filter(|letter| arguments.has_flag(*letter)).collect::<Vec<_>>()[..] {
        [] => {}
        ['B'] => return site::print_server(session, &arguments),
        [_] => return site::print_queues(session, &arguments),
        _ => return Err(CommandError::from_usage_message("use only one of -B, -Q and -q")),
    }
    let format = QstatFormat::begin_output(session, &arguments)?;
    let mut lister = JobLister {
        filter: build_filter(&arguments)?,
        only_arrays: arguments.has_flag('J'),
        format,
    };
    let result = lister.print_operands(session, &arguments.operands);
    lister.format.finish_output(session).and(result)
}

fn build_filter(arguments: &ParsedArguments) -> Result<JobFilter, CommandError> {
    let mut states = Vec::new();
    for (letter, selected_states) in [
        ('i', [JobState::Queued, JobState::Held, JobState::Waiting].as_slice()),
        ('r', &[JobState::Running, JobState::Suspended, JobState::Exiting, JobState::ArrayBegun]),
        ('H', &[JobState::Finished]),
    ] {
        states.extend(selected_states.iter().filter(|_| arguments.has_flag(letter)));
    }
    Ok(JobFilter {
        owners: arguments
            .get_value('u')
            .map(operands::parse_user_list)
            .transpose()?
            .unwrap_or_default(),
        states,
        include_finished: arguments.has_flag('x') || arguments.has_flag('H'),
        include_tasks: arguments.has_flag('t'),
        ..JobFilter::default()
    })
}

struct JobLister {
    filter: JobFilter,
    /// Whether `-J` is given, which lists only arrays, or only array tasks if `-t` is also given.
    only_arrays: bool,
    format: QstatFormat,
}

impl JobLister {
    fn print_operands(
        &mut self,
        session: &mut CommandSession,
        operands: &[String],
    ) -> Result<(), CommandError> {
        if operands.is_empty() {
            return self.print_matching_jobs(session, self.filter.clone());
        }
        let is_id = |operand: &&String| operand.starts_with(|c: char| c.is_ascii_digit());
        let (ids, destinations): (Vec<_>, Vec<_>) = operands.iter().partition(is_id);
        let jobs = session.parse_job_operands(ids)?;
        self.print_jobs_by_id(session, &jobs.ids)?;
        for destination in destinations {
            match session.parse_destination(destination) {
                Ok(queue) => self.print_matching_jobs(
                    session,
                    JobFilter { queues: Vec::from_iter(queue), ..self.filter.clone() },
                )?,
                Err(error) => session.report_error(error),
            }
        }
        Ok(())
    }

    fn print_matching_jobs(
        &mut self,
        session: &mut CommandSession,
        filter: JobFilter,
    ) -> Result<(), CommandError> {
        let detail = self.format.get_detail_level();
        let mut next_cursor = Some(JobCursor::default());
        while let Some(from) = next_cursor {
            let page =
                session.client.get_job_page(JobQuery { filter: filter.clone(), detail, from })?;
            for row in &page.rows {
                if self.matches_filter(row) {
                    self.format.write_summary(session, row)?;
                }
            }
            for status in &page.statuses {
                self.print_status_if_matching(session, status)?;
            }
            next_cursor = page.next;
        }
        Ok(())
    }

    fn print_jobs_by_id(
        &mut self,
        session: &mut CommandSession,
        ids: &[JobRef],
    ) -> Result<(), CommandError> {
        for batch in ids.chunks(JobQuery::MAX_PAGE_SIZE) {
            for status in session.client.get_job_statuses(batch)? {
                match status {
                    Ok(JobStatus { id, state: JobState::Finished, .. })
                        if !self.filter.include_finished =>
                    {
                        let advice = "use -x or -H to obtain historical job information";
                        session.report_error(CommandError::from_finished_job_message(format!(
                            "{id} Job has finished, {advice}"
                        )));
                    }
                    Ok(status)
                        if status.id.kind == JobIdKind::Array && self.filter.include_tasks =>
                    {
                        self.print_array_with_tasks(session, &status)?;
                    }
                    Ok(status) => self.print_status_if_matching(session, &status)?,
                    Err(error) => session.report_error(error),
                }
            }
        }
        Ok(())
    }

    /// Prints `array` and its tasks. A site lists only its own jobs, so tasks of another site's
    /// array are requested by id.
    fn print_array_with_tasks(
        &mut self,
        session: &mut CommandSession,
        array: &JobStatus,
    ) -> Result<(), CommandError> {
        if array.id.site == session.client.get_server_info()?.site {
            return self.print_matching_jobs(
                session,
                JobFilter { number: Some(array.id.number), ..self.filter.clone() },
            );
        }
        self.print_status_if_matching(session, array)?;
        let task = |index| JobRef { kind: JobIdKind::Task(index), ..array.id.clone().into() };
        let indices = array.spec.array.iter().flat_map(|array| array.tasks.iter_indices());
        self.print_jobs_by_id(session, &indices.map(task).collect::<Vec<_>>())
    }

    fn print_status_if_matching(
        &mut self,
        session: &mut CommandSession,
        status: &JobStatus,
    ) -> Result<(), CommandError> {
        if self.matches_filter(&status.to_summary()) {
            self.format.write_status(session, status)
        } else {
            Ok(())
        }
    }

    fn matches_filter(&self, row: &JobSummary) -> bool {
        let JobFilter { owners, states, include_tasks, .. } = &self.filter;
        let is_selected_kind = match row.id.kind {
            JobIdKind::Job => !self.only_arrays,
            JobIdKind::Array => !(self.only_arrays && *include_tasks),
            JobIdKind::Task(_) => true,
        };
        is_selected_kind
            && (owners.is_empty() || owners.contains(&row.owner))
            && (states.is_empty() || states.contains(&row.state))
    }
}
