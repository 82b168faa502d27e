//! Parses Grid Engine's `#$` directives, which apply anywhere in the file if they start in the
//! first column.

mod resources;

use hansa_model::policy::GlobPattern;
use hansa_model::{
    ArraySpec, Dependency, DependencyKind, JoinOutput, OutputStream, QueueName, ReservationNumber,
    ValueError,
};

use self::resources::SlotRequest;
use crate::job::sanitize_job_name;
use crate::paths::{self, ARRAY_INDEX, JOB_NUMBER};
use crate::script::JobScript;
use crate::{
    Error, ErrorKind, ParsedJob, QsubOptions, SourceLine, SubmitContext, lexer, parse_start_time,
    values,
};

const PREFIX: &str = "#$";
const SINGLE_VALUE_OPTIONS: &str = "-a -A -ar -b -e -hold_jid -hold_jid_ad -i -j -m -M -N -now -o -p -P \
    -q -r -R -S -shell -sync -t -tc -wd";

pub(crate) fn has_directives(script: &JobScript) -> bool {
    script.iter_lines().any(|(_, text)| extract_directive(&text).is_some())
}

/// Returns the options of a directive line. A line such as `#$HOME/bin/old` is a commented-out
/// command, not a directive.
fn extract_directive(text: &str) -> Option<&str> {
    text.strip_prefix(PREFIX).filter(|rest| rest.trim_start().starts_with('-'))
}

/// Removes a trailing comment. In this dialect `#` need not be preceded by whitespace.
fn strip_comment(directive: &str) -> &str {
    lexer::split_items(directive, '#').next().unwrap_or(directive)
}

/// Options that can be applied only after every directive has been parsed.
#[derive(Default)]
struct DeferredOptions {
    slots: SlotRequest,
    /// Whether `-soft` is active, which makes the following requests optional.
    is_soft: bool,
    task_limit: Option<u32>,
    work_dir: Option<String>,
    stdout: Option<String>,
    stderr: Option<String>,
    warnings: Vec<String>,
}

pub(crate) fn apply_directives(
    script: &JobScript,
    job: &mut ParsedJob,
    options: &QsubOptions,
    context: &dyn SubmitContext,
    warnings: &mut Vec<String>,
) -> Result<(), Error> {
    (job.spec.rerunnable, job.spec.files.append) = (false, true);
    let mut deferred = DeferredOptions::default();
    let mut lines = script.iter_lines();
    while let Some((number, text)) = lines.next() {
        let Some(rest) = extract_directive(&text) else { continue };
        let line = SourceLine::new(number, &text);
        let continuation = || lines.next().map(|(_, text)| text.trim_start_matches(PREFIX).into());
        let tokens = lexer::split_tokens(strip_comment(rest), continuation)
            .map_err(|cause| cause.with_line(&line))?;
        let mut tokens = tokens.iter().map(String::as_str);
        while let Some(option) = tokens.next() {
            deferred
                .apply_option(option, &mut tokens, job, context)
                .map_err(|cause| cause.with_line(&line))?;
        }
        warnings.extend(deferred.warnings.drain(..).map(|warning| line.format_warning(warning)));
    }
    deferred.slots.build_chunks(&mut job.spec.request);
    if let Some(array) = &mut job.spec.array {
        array.limit = deferred.task_limit;
    }
    options.apply_to_job(job, context, warnings)?;
    deferred.resolve_paths(job, context);
    set_variables(job, context);
    Ok(())
}

impl DeferredOptions {
    fn apply_option<'a>(
        &mut self,
        option: &str,
        tokens: &mut impl Iterator<Item = &'a str>,
        job: &mut ParsedJob,
        context: &dyn SubmitContext,
    ) -> Result<(), ErrorKind> {
        let mut next_value =
            || tokens.next().ok_or_else(|| ErrorKind::Usage(format!("{option} needs a value")));
        let create_illegal_value_error = |error| ErrorKind::from_illegal_value(option, error);
        match option {
            "-cwd" => self.work_dir = Some(".".into()),
            "-h" => job.hold = true,
            "-hard" | "-soft" => self.is_soft = option == "-soft",
            "-V" => job.copy_environment(context),
            "-v" => _ = values::apply_variable_list(next_value()?, job, context)?,
            "-pe" => self
                .slots
                .set_environment(next_value()?, next_value()?, &mut self.warnings)
                .map_err(create_illegal_value_error)?,
            "-l" | "-q" if self.is_soft => {
                self.warnings
                    .push(format!("the soft request {option} {} has no effect", next_value()?));
            }
            "-l" => self.slots.add_resources(next_value()?, &mut job.spec, &mut self.warnings)?,
            // `-terse` and `-notify` change nothing: Hansa always prints only the job id, and
            // always signals a job before killing it.
            "-terse" | "-notify" => {}
            "-ac" | "-dc" | "-sc" | "-js" | "-w" | "-masterq" => {
                self.warnings.push(format!("{option} {} has no effect", next_value()?));
            }
            "-binding" => {
                if ["env", "pe", "set"].contains(&next_value()?) {
                    next_value()?;
                }
                self.warnings.push("-binding has no effect".into());
            }
            "-c" | "-ckpt" => {
                return Err(ErrorKind::from_unsupported_option(
                    option,
                    "checkpoint environments; use qsub -c",
                ));
            }
            "-dl" => return Err(ErrorKind::from_unsupported_option(option, "deadlines for jobs")),
            "-@" | "-clear" | "-display" | "-jc" | "-jsv" | "-pty" | "-verify" => {
                return Err(ErrorKind::from_unsupported_option(option, "equivalent option"));
            }
            _ if !option.starts_with('-') => {
                return Err(ErrorKind::Usage(format!(
                    "{option:?} is not an option; a comment begins with #"
                )));
            }
            _ if SINGLE_VALUE_OPTIONS.split(' ').any(|known| known == option) => {
                let value = next_value()?;
                if !self
                    .apply_value_option(option, value, job, context)
                    .map_err(create_illegal_value_error)?
                {
                    return Err(ErrorKind::from_unsupported_option(
                        format!("{option} {value}"),
                        "equivalent option",
                    ));
                }
            }
            _ => return Err(ErrorKind::Usage(format!("invalid option {option}"))),
        }
        Ok(())
    }

    /// Applies an option that takes one value. Returns false if Hansa does not support the option
    /// or its value.
    fn apply_value_option(
        &mut self,
        option: &str,
        value: &str,
        job: &mut ParsedJob,
        context: &dyn SubmitContext,
    ) -> Result<bool, ValueError> {
        let spec = &mut job.spec;
        match option {
            "-a" => spec.start_after = Some(parse_start_time(value, &context.get_current_time())?),
            "-A" => spec.account = Some(value.into()),
            "-ar" => {
                let number = ReservationNumber(values::parse_count(value)?.into());
                spec.queue = Some(QueueName::from_reservation_number(number));
            }
            "-e" => self.stderr = Some(value.into()),
            "-o" => self.stdout = Some(value.into()),
            "-wd" => self.work_dir = Some(value.into()),
            "-hold_jid" | "-hold_jid_ad" => {
                for target in lexer::split_items(value, ',').filter(|target| !target.is_empty()) {
                    match target.parse() {
                        Ok(id) => spec.depend.push(Dependency::Job(DependencyKind::AfterAny, id)),
                        Err(_) => job.name_dependencies.push(GlobPattern(target.into())),
                    }
                }
            }
            "-j" if values::parse_flag(value)? => spec.files.join = JoinOutput::IntoStdout,
            "-j" => spec.files.join = JoinOutput::Separate,
            "-m" => values::apply_mail_points(&mut spec.mail, value)?,
            "-M" => spec.mail.recipients = values::parse_addresses(value),
            "-N" => spec.name = sanitize_job_name(value),
            "-p" => spec.priority = values::parse_priority(value)?,
            "-P" => spec.project = Some(value.parse()?),
            "-q" => spec.queue = self.parse_queue_list(value)?,
            "-r" => spec.rerunnable = values::parse_flag(value)?,
            "-R" => spec.request.reserve = values::parse_flag(value)?,
            "-S" => spec.shell = Some(values::select_default_entry(value).into()),
            "-sync" => job.block = values::parse_flag(value)?,
            "-t" => spec.array = Some(parse_task_range(value)?),
            "-tc" => self.task_limit = Some(values::parse_count(value)?).filter(|limit| *limit > 0),
            "-b" | "-now" => return Ok(!values::parse_flag(value)?),
            "-shell" => return values::parse_flag(value),
            "-i" => return Ok(value == "/dev/null"),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Parses `queue[@host],...`. Only the first entry is used.
    fn parse_queue_list(&mut self, list: &str) -> Result<Option<QueueName>, ValueError> {
        let (first_entry, other_entries) = list.split_once(',').unwrap_or((list, ""));
        if !other_entries.is_empty() {
            self.warnings.push(format!("a job can have only one queue, so {first_entry} is used"));
        }
        let (queue, host) = first_entry.split_once('@').unwrap_or((first_entry, ""));
        if host.contains(['@', '*']) {
            self.warnings.push(format!("the host selector {host} has no effect"));
        } else if !host.is_empty() {
            self.slots.host = Some(host.into());
        }
        Some(queue).filter(|queue| !["", "*"].contains(queue)).map(str::parse).transpose()
    }

    /// Resolves the working directory and the output paths. Output paths are relative to the
    /// working directory, which defaults to the user's home directory.
    fn resolve_paths(&self, job: &mut ParsedJob, context: &dyn SubmitContext) {
        let spec = &mut job.spec;
        let (name, is_array) = (spec.name.clone(), spec.array.is_some());
        let expand = |path: &str| {
            paths::expand_variables(path, |variable| match variable {
                "JOB_ID" => Some(JOB_NUMBER.into()),
                "JOB_NAME" => Some(name.to_string()),
                "TASK_ID" | "SGE_TASK_ID" => Some(get_task_id_value(is_array).into()),
                "HOME" => context.get_home_directory(),
                "USER" => context.get_user_name(),
                "HOSTNAME" => Some(context.get_hostname().into()),
                _ => None,
            })
        };
        if let (None, Some(directory)) = (&spec.files.work_dir, &self.work_dir) {
            let directory =
                paths::make_absolute(&expand(directory), context.get_working_directory(), context);
            spec.files.work_dir = Some(directory.into());
        }
        let base = spec
            .files
            .work_dir
            .as_deref()
            .map(str::to_owned)
            .or_else(|| context.get_home_directory());
        let base = base.unwrap_or_else(|| context.get_working_directory().into());
        for (stream, declared_path) in
            [(OutputStream::Stdout, &self.stdout), (OutputStream::Stderr, &self.stderr)]
        {
            let is_default = declared_path.is_none() && base == spec.files.submit_dir;
            if is_default || paths::get_output_path_mut(spec, stream).is_some() {
                continue;
            }
            let mut path = paths::resolve_output_path(
                &expand(declared_path.as_deref().unwrap_or("./")),
                &base,
                context,
            );
            if path.ends_with('/') {
                path = paths::build_default_output_path(&path, spec, stream);
            }
            paths::set_output_path(spec, stream, path);
        }
    }
}

fn parse_task_range(range: &str) -> Result<ArraySpec, ValueError> {
    let array: ArraySpec = range.parse()?;
    match array.tasks.get_index(0) {
        Some(0) => Err(ValueError::new("array", range, "Grid Engine counts tasks from 1")),
        _ => Ok(array),
    }
}

fn get_task_id_value(is_array: bool) -> &'static str {
    if is_array { ARRAY_INDEX } else { "undefined" }
}

/// Sets Grid Engine's environment variables. The agent later replaces the placeholders and fills in
/// `PE_HOSTFILE` if it is set.
fn set_variables(job: &mut ParsedJob, context: &dyn SubmitContext) {
    let spec = job.spec.clone();
    job.forward_variables("SGE_O_", &["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"], context);
    job.set_variable("SGE_O_HOST", context.get_hostname());
    job.set_variable("SGE_O_WORKDIR", context.get_working_directory());
    job.set_variable("JOB_ID", JOB_NUMBER);
    job.set_variable("JOB_NAME", spec.name.as_str());
    job.set_variable("REQUEST", spec.name.as_str());
    job.set_variable("NSLOTS", spec.request.count_cpus().to_string());
    job.set_variable("NHOSTS", "1");
    job.set_variable("SGE_TASK_ID", get_task_id_value(spec.array.is_some()));
    let tasks = spec.array.map(|array| array.tasks);
    let bounds = tasks.as_ref().and_then(|tasks| {
        let (first, last) = (tasks.get_index(0)?, tasks.get_index(tasks.count() - 1)?);
        Some([first, last, tasks.get_index(1).map_or(1, |second| second - first)])
    });
    for (index, name) in ["SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE"].iter().enumerate()
    {
        job.set_variable(
            name,
            bounds.map_or("undefined".into(), |bounds| bounds[index].to_string()),
        );
    }
    if let Some(queue) = &spec.queue {
        job.set_variable("QUEUE", queue.as_str());
    }
    if let Some(environment) = &spec.request.parallel_environment {
        job.set_variable("PE", environment.as_str());
        job.set_variable("PE_HOSTFILE", "");
    }
}
