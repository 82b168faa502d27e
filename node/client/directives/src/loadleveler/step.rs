//! Converts the keywords of one LoadLeveler step to a job.

use hansa_model::{
    DurationMs, JoinOutput, MailSpec, OutputStream, Program, QueueName, TimestampMs, ValueError,
};
use jiff::ZonedDateTime;

use super::{KeywordTable, dependency, tasks};
use crate::job::sanitize_job_name;
use crate::lexer::{self, split_assignment, split_items};
use crate::paths::{self, JOB_ID, JOB_NUMBER};
use crate::{Error, ErrorKind, ParsedJob, SubmitContext, parse_start_time, values};

/// Applies `keywords` to `job` and returns the step's name. `earlier_steps` contains the names of
/// the preceding steps.
pub(super) fn apply_step(
    keywords: &KeywordTable,
    earlier_steps: &[String],
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<String, Error> {
    let name =
        keywords.get_text("step_name").map_or(earlier_steps.len().to_string(), str::to_owned);
    if earlier_steps.contains(&name) {
        let cause = ErrorKind::from_illegal_value("step_name", "an earlier step has this name");
        return Err(keywords.create_error("step_name", cause));
    }
    let step = StepParser { keywords, number: earlier_steps.len(), name: &name, context };
    step.apply_attributes(job)?;
    step.apply_limits(job)?;
    tasks::build_chunks(keywords, &mut job.spec.request)?;
    step.resolve_paths(job)?;
    step.set_variables(job)?;
    job.step_dependencies = keywords
        .parse_value("dependency", |expression| {
            dependency::parse_dependencies(expression, earlier_steps)
        })?
        .unwrap_or_default();
    Ok(name)
}

struct StepParser<'a> {
    keywords: &'a KeywordTable,
    number: usize,
    name: &'a str,
    context: &'a dyn SubmitContext,
}

impl StepParser<'_> {
    fn apply_attributes(&self, job: &mut ParsedJob) -> Result<(), Error> {
        let (keywords, spec) = (self.keywords, &mut job.spec);
        if let Some(name) = self.expand_keyword("job_name") {
            // The job name is set before the job number is assigned, so the name cannot contain the
            // `JOB_NUMBER` placeholder.
            spec.name = sanitize_job_name(&name.replace(JOB_NUMBER, "jobid"));
        }
        let reservation = keywords.parse_value("ll_res_id", values::parse_queue)?.flatten();
        spec.queue = reservation.or(keywords.parse_value("class", str::parse::<QueueName>)?);
        spec.account = keywords.get_text("account_no").map(Into::into);
        spec.project = keywords.parse_value("group", str::parse)?;
        spec.shell = keywords.get_text("shell").map(Into::into);
        spec.rerunnable = keywords.parse_value("restart", values::parse_flag)?.unwrap_or(true);
        spec.start_after = keywords.parse_value("startdate", |date| {
            parse_start_date(date, &self.context.get_current_time())
        })?;
        // `user_priority` ranges from 0 to 100, with a default of 50.
        spec.priority = keywords
            .parse_value("user_priority", values::parse_priority)?
            .map_or(0, |priority| priority - 50);
        spec.mail = keywords.parse_value("notification", parse_notification)?.unwrap_or_default();
        spec.mail.recipients = self
            .expand_keyword("notify_user")
            .map(|list| values::parse_addresses(&list))
            .unwrap_or_default();
        job.hold = keywords.get_text("hold").is_some();
        keywords.parse_value("job_type", |kind| match kind.to_ascii_lowercase().as_str() {
            "serial" | "parallel" | "mpich" => Ok(()),
            _ => Err(ValueError::new("job type", kind, "write serial, parallel or mpich")),
        })?;
        Ok(())
    }

    fn apply_limits(&self, job: &mut ParsedJob) -> Result<(), Error> {
        let parse_time =
            |keyword, index| self.parse_limit(keyword, index, values::parse_time_limit);
        let parse_size =
            |keyword| self.parse_limit(keyword, 0, |text| tasks::parse_size(text, "b"));
        let walltime = parse_time("wall_clock_limit", 0)?;
        job.spec.request.walltime = walltime.unwrap_or(DurationMs::ZERO);
        let limits = &mut job.spec.limits;
        let soft_walltime = parse_time("wall_clock_limit", 1)?;
        limits.soft_walltime =
            soft_walltime.filter(|soft| walltime.is_none_or(|hard| *soft < hard));
        limits.process_cpu_time = parse_time("cpu_limit", 0)?;
        limits.job_cpu_time = parse_time("job_cpu_limit", 0)?;
        limits.process_virtual_memory = parse_size("as_limit")?.or(parse_size("data_limit")?);
        limits.file_size = parse_size("file_limit")?;
        Ok(())
    }

    /// Parses the hard limit (`index` 0) or the soft limit (`index` 1) of a `hard[,soft]` value.
    fn parse_limit<T>(
        &self,
        keyword: &str,
        index: usize,
        parse: impl Fn(&str) -> Result<T, ValueError>,
    ) -> Result<Option<T>, Error> {
        let is_set = |text: &&str| {
            !["", "unlimited", "rlim_infinity", "copy"].contains(&&*text.to_lowercase())
        };
        let parse_part =
            |pair: &str| split_items(pair, ',').nth(index).filter(is_set).map(parse).transpose();
        Ok(self.keywords.parse_value(keyword, parse_part)?.flatten())
    }

    fn resolve_paths(&self, job: &mut ParsedJob) -> Result<(), Error> {
        let (context, spec) = (self.context, &mut job.spec);
        let directory = self.expand_keyword("initialdir").unwrap_or_default();
        let directory = paths::make_absolute(&directory, context.get_working_directory(), context);
        let resolve_path = |keyword| {
            self.expand_keyword(keyword)
                .map(|path| paths::make_absolute(&path, &directory, context))
        };
        for (keyword, stream) in [("output", OutputStream::Stdout), ("error", OutputStream::Stderr)]
        {
            *paths::get_output_path_mut(spec, stream) = resolve_path(keyword).map(Into::into);
        }
        if spec.files.stdout.is_some() && spec.files.stdout == spec.files.stderr {
            spec.files.join = JoinOutput::IntoStdout;
        }
        spec.files.work_dir = Some(directory.as_str().into());

        let arguments =
            lexer::split_tokens(&self.expand_keyword("arguments").unwrap_or_default(), || None);
        let arguments =
            arguments.map_err(|cause| self.keywords.create_error("arguments", cause))?;
        match (
            resolve_path("executable"),
            resolve_path("input").filter(|input| input != "/dev/null"),
        ) {
            (None, None) => job.set_arguments(arguments),
            (None, Some(_)) => {
                let cause = ErrorKind::from_unsupported_option(
                    "input",
                    "standard input for scripts; use < in the script",
                );
                return Err(self.keywords.create_error("input", cause));
            }
            (Some(program), input) => {
                // The shell code is constant and the paths are passed as arguments, so they need no
                // quoting.
                let build_redirect_prefix =
                    |input| ["/bin/sh".into(), "-c".into(), r#"exec "$@" <"$0""#.into(), input];
                let command_line = input
                    .into_iter()
                    .flat_map(build_redirect_prefix)
                    .chain([program])
                    .chain(arguments);
                job.payload.program = Program::Command(command_line.collect());
            }
        }
        Ok(())
    }

    /// Sets LoadLeveler's environment variables. The agent later replaces the placeholders and
    /// fills in `LOADL_HOSTFILE`.
    fn set_variables(&self, job: &mut ParsedJob) -> Result<(), Error> {
        self.keywords
            .parse_value("environment", |list| apply_environment(list, job, self.context))?;
        let spec = job.spec.clone();
        let task_count = spec.request.sum_over_chunks(|chunk| chunk.mpiprocs.unwrap_or(1).into());
        let is_parallel = spec.request.chunks.iter().any(|chunk| chunk.mpiprocs.is_some());
        job.set_variable("LOADLBATCH", "yes");
        job.set_variable("LOADL_JOB_NAME", spec.name.as_str());
        job.set_variable("LOADL_STEP_ID", JOB_ID);
        job.set_variable("LOADL_STEP_NAME", self.name);
        job.set_variable("LOADL_STEP_NUMBER", self.number.to_string());
        job.set_variable("LOADL_STEP_TYPE", if is_parallel { "PARALLEL" } else { "SERIAL" });
        job.set_variable("LOADL_TOTAL_TASKS", task_count.to_string());
        job.set_variable("LOADL_HOSTFILE", "");
        for (variable, value) in [
            ("LOADL_STEP_INITDIR", spec.files.work_dir.as_deref()),
            ("LOADL_STEP_CLASS", spec.queue.as_ref().map(QueueName::as_str)),
            ("LOADL_STEP_ACCT", spec.account.as_deref()),
            ("LOADL_STEP_COMMENT", self.keywords.get_text("comment")),
        ] {
            if let Some(value) = value {
                job.set_variable(variable, value);
            }
        }
        Ok(())
    }

    /// Returns the value of `keyword` with each `$(variable)` expanded.
    fn expand_keyword(&self, keyword: &str) -> Option<String> {
        let host = self.context.get_hostname();
        let get_raw_value = |keyword| self.keywords.get_text(keyword).map(str::to_owned);
        let lookup = |variable: &str| match variable.to_ascii_lowercase().as_str() {
            "jobid" | "cluster" => Some(JOB_NUMBER.into()),
            "stepid" | "process" => Some(self.number.to_string()),
            "step_name" => Some(self.name.into()),
            "host" | "schedd_host" => host.split('.').next().map(Into::into),
            "hostname" | "schedd_hostname" => Some(host.into()),
            "domain" => host.split_once('.').map(|(_, domain)| domain.into()),
            "home" => self.context.get_home_directory(),
            "user" => self.context.get_user_name(),
            "job_name" if keyword != "job_name" => self.expand_keyword("job_name"),
            "output" if keyword == "error" => self.expand_keyword("output"),
            "base_executable" => get_raw_value("executable")?.rsplit('/').next().map(Into::into),
            "executable" => get_raw_value("executable"),
            "class" => get_raw_value("class"),
            "comment" => get_raw_value("comment"),
            _ => None,
        };
        self.keywords.get_text(keyword).map(|value| paths::expand_variables(value, lookup))
    }
}

/// Applies an `environment` list of the form `COPY_ALL; $COPIED; !DROPPED; SET=value`.
fn apply_environment(
    list: &str,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<(), ValueError> {
    for item in split_items(list, ';').filter(|item| !item.is_empty()) {
        match (split_assignment(item), item.split_at_checked(1)) {
            ((name, Some(value)), _) => job.set_variable(name, value),
            (_, Some(("$", name))) => job.forward_variables("", &[name], context),
            (_, Some(("!", name))) => _ = job.payload.environment.remove(name),
            _ if item.eq_ignore_ascii_case("COPY_ALL") => job.copy_environment(context),
            _ => {
                return Err(ValueError::new(
                    "setting",
                    item,
                    "write COPY_ALL, $NAME, !NAME or NAME=value",
                ));
            }
        }
    }
    Ok(())
}

fn parse_notification(value: &str) -> Result<MailSpec, ValueError> {
    let letters = match value.to_ascii_lowercase().as_str() {
        "always" => "abe",
        "complete" => "ae",
        "error" => "a",
        "start" => "b",
        "never" => "n",
        _ => {
            return Err(ValueError::new(
                "choice",
                value,
                "write always, complete, error, start or never",
            ));
        }
    };
    let mut mail = MailSpec::default();
    values::apply_mail_points(&mut mail, letters).map(|()| mail)
}

/// Parses `MM/DD/YYYY HH:MM[:SS]`. Either the date or the time may be omitted.
fn parse_start_date(text: &str, now: &ZonedDateTime) -> Result<TimestampMs, ValueError> {
    let create_error = || ValueError::new("date", text, "write it as MM/DD/YYYY HH:MM");
    let (mut date, mut time) = (now.strftime("%Y%m%d").to_string(), "0000".to_owned());
    for part in text.split_whitespace() {
        match part.split(['/', ':']).collect::<Vec<_>>()[..] {
            [month, day, year] if part.contains('/') => {
                date = format!("{year}{month:0>2}{day:0>2}")
            }
            [hour, minute, second] => time = format!("{hour:0>2}{minute:0>2}.{second:0>2}"),
            [hour, minute] if part.contains(':') => time = format!("{hour:0>2}{minute:0>2}"),
            _ => return Err(create_error()),
        }
    }
    parse_start_time(&(date + &time), now).map_err(|_| create_error())
}
