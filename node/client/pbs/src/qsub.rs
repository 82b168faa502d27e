//! `qsub`: submits a job, and optionally waits for it or attaches to it.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};

use hansa_api::WaitCondition;
use hansa_client::{AttachEvent, ProcessContext, get_job_exit_code};
use hansa_directives::{JobSource, QsubOperands, QsubOptions};
use hansa_model::JobId;
use hansa_model::limits::MAX_SCRIPT_BYTES;

use crate::{CommandError, CommandSession};

pub const USAGE: &str = "\
[-a date_time] [-A account] [-c interval] [-C prefix] [-d directory] [-e path]
\t[-F arguments] [-h] [-I] [-j oe|eo] [-J X-Y[:Z][%limit]] [-k keep]
\t[-l resource_list] [-m mail_points] [-M user_list] [-n] [-N name] [-o path]
\t[-p priority] [-P project] [-q queue] [-r y|n] [-R o|e|oe] [-S shell] [-t task_list]
\t[-v variable_list] [-V] [-w directory] [-W attribute=value] [-z]
\t[script | -- program [argument...]]";

pub fn run_qsub(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let (options, operands) = QsubOptions::parse_arguments(args)?;
    let text;
    let source = match &operands {
        QsubOperands::Command(command) => JobSource::Command(command.clone()),
        QsubOperands::None if options.is_interactive() => JobSource::Shell,
        QsubOperands::None => {
            if io::stdin().is_terminal() {
                session.print_warning("reading the script from standard input; end it with Ctrl-D");
            }
            text = read_script("standard input", Ok(io::stdin()))?;
            JobSource::Script { name: None, text: &text }
        }
        QsubOperands::Script(path) => {
            text = read_script(path, File::open(path))?;
            JobSource::Script { name: Some(path), text: &text }
        }
    };
    let parsed = hansa_directives::parse_jobs(source, &options, &ProcessContext::new()?)?;
    for warning in &parsed.warnings {
        session.print_warning(format_args!("warning: {warning}"));
    }

    let Some(last_job) = parsed.jobs.last() else { return Ok(()) };
    let (quiet, block, interactive) =
        (last_job.quiet, last_job.block, last_job.spec.interactive.is_some());
    let submitted = session.client.submit_jobs(parsed.jobs)?;
    let notes: Vec<&String> = submitted.iter().flat_map(|job| &job.notes).collect();
    // Nextflow merges stdout and stderr, and treats more than one line as a failed submission.
    if !matches!(&operands, QsubOperands::Script(path) if path.ends_with(".command.run")) {
        for note in &notes {
            session.print_warning(note);
        }
    }
    let ids: Vec<JobId> = submitted.into_iter().map(|job| job.id).collect();
    let mut id_lines =
        if quiet { String::new() } else { ids.iter().map(|id| format!("{id}\n")).collect() };
    if !block && !interactive {
        return Ok(session.writer.write_all(id_lines.as_bytes())?);
    }
    for id in &ids {
        if interactive {
            attach_interactive_job(session, id)?
        } else {
            wait_for_completion(session, id, &std::mem::take(&mut id_lines))?
        }
    }
    Ok(())
}

/// Reads at most one byte more than the size limit, which is enough for an oversized script to be
/// rejected.
fn read_script(name: &str, source: io::Result<impl Read>) -> Result<Vec<u8>, CommandError> {
    let mut text = Vec::with_capacity(8 << 10);
    let read =
        source.and_then(|source| source.take(MAX_SCRIPT_BYTES as u64 + 1).read_to_end(&mut text));
    read.map(|_| text)
        .map_err(|error| CommandError::from_message(format!("script file {name}: {error}")))
}

fn wait_for_completion(
    session: &mut CommandSession,
    id: &JobId,
    id_lines: &str,
) -> Result<(), CommandError> {
    session.client.delete_job_on_signal(id)?;
    print_unbuffered(id_lines);
    let status = session.client.clone_disconnected().wait_for_job_or_warn(
        &id.clone().into(),
        WaitCondition::Finished,
        |message| session.print_warning(message),
    )?;
    session.exit_code = session.exit_code.max(get_job_exit_code(&status));
    // A job that exits with 0 has still failed if its stage-out failed.
    let has_nonzero_exit_status =
        status.tasks.is_none() && status.exit_status.is_some_and(|code| code > 0);
    if !has_nonzero_exit_status && !status.is_successful() {
        let cause = status.comment.as_deref().unwrap_or("the job never started");
        session.print_warning(format_args!("job {id}: {cause}"));
    }
    Ok(())
}

fn attach_interactive_job(session: &mut CommandSession, id: &JobId) -> Result<(), CommandError> {
    let mut warnings = Vec::new();
    session.exit_code = session.client.attach_to_job(id, |event| match event {
        AttachEvent::Waiting => print_unbuffered(&format!("qsub: waiting for job {id} to start\n")),
        AttachEvent::Ready => print_unbuffered(&format!("qsub: job {id} ready\n\n")),
        AttachEvent::StageOutIncomplete(message) => warnings.push(message),
    })?;
    for message in &warnings {
        session.print_warning(message);
    }
    print_unbuffered(&format!("\nqsub: job {id} completed\n"));
    Ok(())
}

/// Writes `lines` to standard output without the session's buffer. Write errors are ignored, since
/// the job continues regardless.
fn print_unbuffered(lines: &str) {
    _ = io::stdout().write_all(lines.as_bytes());
}
