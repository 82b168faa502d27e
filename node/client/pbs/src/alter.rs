//! `qalter`, `qmove` and `qextend`: modify submitted jobs.

use hansa_api::JobAction;
use hansa_client::ProcessContext;
use hansa_directives::{QsubOptions, getopt};
use hansa_model::{
    DurationMs, Holds, JobSpec, JobState, JobStatus, RequestError, SiteName, SiteSelection,
};

use crate::{CommandError, CommandSession, job_control};

pub const QALTER_USAGE: &str = "\
[-a date_time] [-A account] [-c interval] [-e path] [-h hold_list] [-j oe|eo|n]
\t[-k keep] [-l resource_list] [-m mail_points] [-M user_list] [-N name]
\t[-o path] [-p priority] [-P project] [-r y|n] [-R o|e|oe] [-S shell]
\t[-W attribute=value] job_id...";

pub fn run_qalter(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "a:A:c:e:h:j:k:l:m:M:nN:o:p:P:r:R:S:u:W:")?;
    if arguments.flags.is_empty() {
        return Err(CommandError::from_usage_message("specify at least one attribute to change"));
    }
    let holds = arguments.get_value('h').map(job_control::parse_holds).transpose()?;
    let options =
        QsubOptions::from_flags(arguments.flags.into_iter().filter(|(flag, _)| *flag != 'h'))?;
    let process = ProcessContext::new()?;
    for_each_unfinished_job(session, &arguments.operands, |session, status| {
        let (spec, warnings) = options.alter_spec(&status.spec, &process)?;
        for warning in &warnings {
            session.print_warning(format_args!("warning: {warning}"));
        }
        update_job_spec(session, status, spec)?;
        holds.map_or(Ok(()), |holds| set_holds(session, status, holds))
    })
}

pub fn run_qmove(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let operands = getopt::parse_arguments(args, "")?.operands;
    let (destination, jobs) = operands
        .split_first()
        .ok_or_else(|| CommandError::from_usage_message("missing queue operand"))?;
    let (queue, site) = match destination.split_once('@') {
        Some((queue, site)) => (queue, Some(site.parse()?)),
        None => (destination.as_str(), None),
    };
    let queue =
        if queue.is_empty() && site.is_some() { None } else { session.parse_destination(queue)? };
    for_each_unfinished_job(session, jobs, |session, status| match status.state {
        JobState::Queued | JobState::Held | JobState::Waiting => {
            let mut spec = JobSpec { queue: queue.clone(), ..(*status.spec).clone() };
            if let Some(site) = &site {
                spec.request.sites = SiteSelection::from_site(SiteName::clone(site));
            }
            update_job_spec(session, status, spec)
        }
        _ => Err(RequestError::WrongState(status.id.clone()).into()),
    })
}

pub fn run_qextend(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let [job, time] = &getopt::parse_arguments(args, "")?.operands[..] else {
        return Err(CommandError::from_usage_message(
            "expected two operands: job_id and additional_walltime",
        ));
    };
    let (job, extension): (_, DurationMs) = (job.parse()?, time.parse()?);
    session.client.extend_walltime(&job, extension)?;
    let status = session.client.get_job_status(&job)?;
    let walltime = crate::qstat::get_walltime_limit(&status);
    session.print_line(format_args!(
        "The walltime of {} is extended by {extension}, to {walltime}.",
        status.id
    ))
}

/// Calls `apply` for each unfinished job in `operands`. An error for one job is reported and the
/// others are still processed.
fn for_each_unfinished_job(
    session: &mut CommandSession,
    operands: &[String],
    mut apply: impl FnMut(&mut CommandSession, &JobStatus) -> Result<(), CommandError>,
) -> Result<(), CommandError> {
    let jobs = session.parse_required_job_operands(operands)?;
    for status in session.client.get_job_statuses(&jobs.ids)? {
        let result = match status {
            Ok(status) if status.state.is_terminal() => {
                Err(RequestError::Finished(status.id).into())
            }
            Ok(status) => apply(session, &status),
            Err(error) => Err(error.into()),
        };
        match result {
            Err(error @ CommandError::Usage(_)) => return Err(error),
            Err(error) => session.report_error(error),
            Ok(()) => {}
        }
    }
    Ok(())
}

fn update_job_spec(
    session: &mut CommandSession,
    status: &JobStatus,
    new_spec: JobSpec,
) -> Result<(), CommandError> {
    if new_spec != *status.spec {
        for note in &session.client.alter_job(status, new_spec)? {
            session.print_warning(note);
        }
    }
    Ok(())
}

/// Sets the job's holds to `requested`. A system hold is not released; it lasts until its cause is
/// resolved.
fn set_holds(
    session: &mut CommandSession,
    status: &JobStatus,
    requested: Holds,
) -> Result<(), CommandError> {
    let Holds { user, operator, .. } = status.holds;
    let released = Holds {
        user: user && !requested.user,
        operator: operator && !requested.operator,
        system: false,
    };
    for (holds, action) in
        [(requested, JobAction::Hold(requested)), (released, JobAction::Release(released))]
    {
        if holds.is_any_set() {
            session
                .client
                .apply_job_action(&[status.id.clone().into()], action)?
                .into_iter()
                .collect::<Result<(), _>>()?;
        }
    }
    Ok(())
}
