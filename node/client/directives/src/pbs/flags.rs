//! Applies the single-letter options, except `-l`, `-W` and the output file options.

use hansa_model::limits::MAX_JOB_NAME_BYTES;
use hansa_model::{
    InteractiveMode, JobSpec, JoinOutput, Program, SiteName, SiteSelection, Text, ValueError,
};

use super::QsubOptions;
use crate::{Error, ErrorKind, ParsedJob, SubmitContext, lexer, parse_start_time, values};

pub(super) fn apply_flags(
    options: &QsubOptions,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<(), Error> {
    let has_flag = |letter| options.flags.contains_key(&letter);
    // Options are applied in ASCII order, so `-v` follows `-V` and `-m` follows `-M`.
    for (&letter, option_value) in &options.flags {
        let result = match set_spec_field(letter, &option_value.value, &mut job.spec, context) {
            Ok(true) => Ok(()),
            Ok(false) => apply_job_flag(letter, &option_value.value, job, context),
            Err(error) => Err(ErrorKind::from_illegal_value(format_args!("-{letter}"), error)),
        };
        result.map_err(|cause| option_value.create_error(cause))?;
    }
    if has_flag('I') {
        job.spec.rerunnable = false;
    }
    match options.flags.get(&'J') {
        Some(option_value) if has_flag('I') || (has_flag('r') && !job.spec.rerunnable) => {
            Err(option_value
                .create_error(ErrorKind::Usage("-J cannot be combined with -I or -r n".into())))
        }
        _ => Ok(()),
    }
}

/// Restricts `spec` to the site in `-q QUEUE@SITE`. A `-l site=` in `options` must allow that site.
pub(super) fn apply_destination_site(
    options: &QsubOptions,
    spec: &mut JobSpec,
) -> Result<(), Error> {
    let Some(destination) = options.flags.get(&'q') else { return Ok(()) };
    let Some((_, server)) = destination.value.split_once('@') else { return Ok(()) };
    let create_error =
        |cause: String| destination.create_error(ErrorKind::from_illegal_value("-q", cause));
    // PBS allows a port after the server's name.
    let name = server.split_once(':').map_or(server, |(name, _)| name);
    let site = name.parse::<SiteName>().map_err(|error| create_error(error.to_string()))?;
    let sites = &mut spec.request.sites;
    if options.resources.contains_key("site") && !sites.allows_site(&site) {
        return Err(create_error(format!("-l site={sites} excludes site {site}")));
    }
    *sites = SiteSelection::from_site(site);
    Ok(())
}

/// Sets the `spec` field for option `letter`. Returns false if the option does not correspond to a
/// field.
fn set_spec_field(
    letter: char,
    value: &str,
    spec: &mut JobSpec,
    context: &dyn SubmitContext,
) -> Result<bool, ValueError> {
    let nonempty_value = Some(value).filter(|value| !value.is_empty());
    match letter {
        'a' => spec.start_after = Some(parse_start_time(value, &context.get_current_time())?),
        'A' => spec.account = nonempty_value.map(Text::from),
        'c' if ["n", "u", "none"].contains(&value.to_ascii_lowercase().as_str()) => {
            spec.checkpoint = None
        }
        'c' => spec.checkpoint.get_or_insert_default().interval = value.parse()?,
        'j' => spec.files.join = parse_join(value)?,
        'J' | 't' => spec.array = Some(value.parse()?),
        'm' => values::apply_mail_points(&mut spec.mail, value)?,
        'M' => {
            spec.mail.recipients = values::parse_addresses(value);
            spec.mail.on_abort |= !spec.mail.on_begin && !spec.mail.on_end;
        }
        'n' => spec.request.place.exclusive = true,
        // PSI/J passes `-N=name`.
        'N' => spec.name = parse_job_name(value.strip_prefix('=').unwrap_or(value))?,
        'p' => spec.priority = values::parse_priority(value)?,
        'P' => spec.project = nonempty_value.map(str::parse).transpose()?,
        'q' => spec.queue = values::parse_queue(value)?,
        'r' => spec.rerunnable = values::parse_flag(value)?,
        'R' if value.chars().all(|stream| "oe".contains(stream)) => {
            spec.files.remove_stdout = value.contains('o');
            spec.files.remove_stderr = value.contains('e');
        }
        'R' => return Err(ValueError::new("choice", value, "write o, e or oe")),
        'S' => spec.shell = nonempty_value.map(values::select_default_entry).map(Text::from),
        _ => return Ok(false),
    }
    Ok(true)
}

fn apply_job_flag(
    letter: char,
    value: &str,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<(), ErrorKind> {
    let reject_option =
        |feature| Err(ErrorKind::from_unsupported_option(format_args!("-{letter}"), feature));
    match letter {
        'F' => job.set_arguments(lexer::split_tokens(value, || None)?),
        'h' => job.hold = true,
        'I' => {
            job.spec.interactive = Some(InteractiveMode::Terminal);
            job.forward_variables("", &["TERM"], context);
            if matches!(job.payload.program, Program::Script { .. }) {
                job.payload.program = Program::Shell;
            }
        }
        'v' => {
            if let Some(name) = values::apply_variable_list(value, job, context)?.first() {
                let cause = format!("cannot send environment with the job: {name} is not set");
                return Err(ErrorKind::Input(cause));
            }
        }
        'V' => job.copy_environment(context),
        'z' => job.quiet = true,
        // `-u` with the caller's own name, and `-f`, request Hansa's default behavior.
        'u' if context
            .get_user_name()
            .is_some_and(|user| user == values::select_default_entry(value)) => {}
        'f' => {}
        // `-C` is handled by the header parser, and `-d`, `-e`, `-k`, `-o` and `-w` by `outputs`.
        'C' | 'd' | 'e' | 'k' | 'o' | 'w' => {}
        'u' => return reject_option("way to run a job as another user"),
        'b' => return reject_option("server connection timeout option"),
        'D' => return reject_option("root directories for jobs"),
        'G' | 'X' => return reject_option("forwarding of graphical displays"),
        'K' => return reject_option("kill delay for single jobs"),
        'L' => return reject_option("requests by NUMA task; use -l select"),
        'T' => return reject_option("prologues for single jobs"),
        'x' => return reject_option("interactive scripts; use -I -- PROGRAM"),
        _ => return Err(ErrorKind::Usage(format!("invalid option -{letter}"))),
    }
    Ok(())
}

fn parse_join(value: &str) -> Result<JoinOutput, ValueError> {
    match value {
        "oe" => Ok(JoinOutput::IntoStdout),
        "eo" => Ok(JoinOutput::IntoStderr),
        "n" => Ok(JoinOutput::Separate),
        _ => Err(ValueError::new("choice", value, "write oe, eo or n")),
    }
}

fn parse_job_name(value: &str) -> Result<Text, ValueError> {
    let is_valid_character = |c: char| c.is_alphanumeric() || "-_+.".contains(c);
    if (1..=MAX_JOB_NAME_BYTES).contains(&value.len()) && value.chars().all(is_valid_character) {
        return Ok(value.into());
    }
    let hint = format!("use up to {MAX_JOB_NAME_BYTES} letters, digits and characters of -_+.");
    Err(ValueError::new("job name", value, hint))
}
