//! `qdel`, `qhold`, `qrls`, `qsig` and `qrerun`: apply one action to any number of jobs.

use hansa_api::JobAction;
use hansa_directives::getopt;
use hansa_model::{Holds, RequestError};

use crate::{CommandError, CommandSession};

pub fn run_qdel(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "W:")?;
    match arguments.get_value('W') {
        None => {}
        Some("force") => session.print_warning(
            "a job on an unreachable node ends only when an operator declares the node lost",
        ),
        Some(other) => {
            return Err(CommandError::from_usage_message(format!("-W {other} is not supported")));
        }
    }
    apply_action(session, &arguments.operands, JobAction::Delete)
}

pub fn run_qhold(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "h:")?;
    apply_action(
        session,
        &arguments.operands,
        JobAction::Hold(parse_holds(arguments.get_value('h').unwrap_or("u"))?),
    )
}

pub fn run_qrls(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "h:")?;
    apply_action(
        session,
        &arguments.operands,
        JobAction::Release(parse_holds(arguments.get_value('h').unwrap_or("u"))?),
    )
}

pub fn run_qsig(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "s:")?;
    apply_action(
        session,
        &arguments.operands,
        JobAction::Signal(parse_signal_option(arguments.get_value('s').unwrap_or("TERM"))?),
    )
}

pub fn run_qrerun(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    apply_action(session, &getopt::parse_arguments(args, "")?.operands, JobAction::Rerun)
}

fn apply_action(
    session: &mut CommandSession,
    operands: &[String],
    action: JobAction,
) -> Result<(), CommandError> {
    let jobs = session.parse_required_job_operands(operands)?;
    for (result, in_range) in
        session.client.apply_job_action(&jobs.ids, action)?.into_iter().zip(jobs.in_range)
    {
        match result {
            Ok(()) => {}
            // Tasks selected by a range are skipped silently if the action does not apply to them.
            Err(RequestError::Finished(_) | RequestError::WrongState(_)) if in_range => {}
            Err(RequestError::Finished(id)) if action == JobAction::Delete => {
                session.report_error(CommandError::from_finished_job_message(format!(
                    "Job has finished {id}"
                )));
            }
            Err(error) => session.report_error(error),
        }
    }
    Ok(())
}

pub fn parse_holds(letters: &str) -> Result<Holds, CommandError> {
    if letters != "n"
        && (letters.is_empty() || !letters.chars().all(|letter| "uos".contains(letter)))
    {
        return Err(CommandError::from_usage_message(format!(
            "illegal -h value {letters:?}: use u, o and s, or n"
        )));
    }
    let has_letter = |letter| letters.contains(letter);
    Ok(Holds { user: has_letter('u'), operator: has_letter('o'), system: has_letter('s') })
}

fn parse_signal_option(text: &str) -> Result<u8, CommandError> {
    if text.ends_with("suspend") || text.ends_with("resume") {
        let advice =
            "only preemption suspends a job; STOP and CONT pause one, and it keeps its CPUs";
        return Err(CommandError::from_usage_message(format!(
            "-s {text} is not supported: {advice}"
        )));
    }
    let unknown =
        || CommandError::from_usage_message(format!("Unknown/illegal signal name {text}"));
    hansa_client::parse_signal(text).ok_or_else(unknown)
}
