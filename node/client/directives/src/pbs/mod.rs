//! Parses the PBS and Torque options of `qsub`, from the command line and from `#PBS` lines.
//!
//! Options are first collected as text, so that precedence can select among them, and are then
//! applied to a job.

mod attributes;
mod chunks;
mod flags;
mod outputs;
mod resources;

use std::collections::BTreeMap;

use hansa_model::{JobSpec, Program};

use crate::lexer::{self, is_identifier, split_assignment, split_items};
use crate::script::JobScript;
use crate::{Error, ErrorKind, ParsedJob, SourceLine, SubmitContext, getopt};

/// The resources and `-W` attributes, as `qsub --help` lists them.
pub const HELP: &str = include_str!("help.txt");

pub(crate) const PREFIX: &str = "#PBS";

const QSUB_OPTSTRING: &str =
    "+a:A:b:c:C:d:D:e:fF:GhIj:J:k:K:l:L:m:M:nN:o:p:P:q:r:R:S:t:T:u:v:Vw:W:xXz";

/// Grid Engine options that PBS syntax would misparse as single-letter options.
const GRID_ENGINE_OPTIONS: [&str; 7] =
    ["-cwd", "-hold_jid", "-pe", "-sync", "-tc", "-terse", "-wd"];

/// An option's value and its source line, which is `None` for the command line.
#[derive(Clone, Debug)]
struct OptionValue {
    value: String,
    line: Option<SourceLine>,
}

impl OptionValue {
    fn create_error(&self, cause: impl Into<ErrorKind>) -> Error {
        Error { line: self.line.clone(), cause: cause.into() }
    }

    fn format_warning(&self, message: String) -> String {
        self.line.as_ref().map_or(message.clone(), |line| line.format_warning(message))
    }
}

#[derive(Clone, Debug, Default)]
pub struct QsubOptions {
    flags: BTreeMap<char, OptionValue>,
    /// Values of `-l`, by resource name.
    resources: BTreeMap<String, OptionValue>,
    /// Values of `-W`, by attribute name. All values are kept, because some attributes accumulate.
    attributes: BTreeMap<String, Vec<OptionValue>>,
}

/// The arguments that follow the options of `qsub`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QsubOperands {
    /// The script is on standard input, or the job is interactive.
    None,
    Script(String),
    /// `-- program arguments`
    Command(Vec<String>),
}

impl QsubOptions {
    /// Parses the arguments of `qsub`.
    pub fn parse_arguments(args: &[String]) -> Result<(Self, QsubOperands), Error> {
        let arguments = parse_qsub_arguments(args)?;
        let operands = match (arguments.operands.as_slice(), arguments.trailing) {
            ([], None) => QsubOperands::None,
            ([], Some(command)) if !command.is_empty() => QsubOperands::Command(command),
            ([], Some(_)) => return Err(ErrorKind::Usage("no program follows --".into()).into()),
            ([script], _) if script == "-" => QsubOperands::None,
            ([script], _) => QsubOperands::Script(script.clone()),
            ([_, extra, ..], _) => {
                let hint = "options go before the script, and its arguments in -F";
                return Err(
                    ErrorKind::Usage(format!("{extra:?} follows the script: {hint}")).into()
                );
            }
        };
        Ok((Self::from_flags(arguments.flags)?, operands))
    }

    /// Collects command-line `flags`, interpreting them as `qsub` options.
    pub fn from_flags(flags: impl IntoIterator<Item = (char, String)>) -> Result<Self, Error> {
        let mut options = Self::default();
        for (letter, value) in flags {
            options.add_option(letter, value, None)?;
        }
        Ok(options)
    }

    pub fn is_interactive(&self) -> bool {
        self.flags.contains_key(&'I')
    }

    /// Applies these options to `spec` as `qalter` does, and returns the new spec and any warnings.
    pub fn alter_spec(
        &self,
        spec: &JobSpec,
        context: &dyn SubmitContext,
    ) -> Result<(JobSpec, Vec<String>), Error> {
        if let Some(letter) = "FhvVz".chars().find(|letter| self.flags.contains_key(letter)) {
            return Err(ErrorKind::Usage(format!("-{letter} cannot be altered")).into());
        }
        let mut job = ParsedJob::from_spec(spec.clone(), Program::Shell);
        let mut warnings = Vec::new();
        self.apply_to_job(&mut job, context, &mut warnings)?;
        if job.block {
            return Err(ErrorKind::Usage("-W block is valid only for qsub".into()).into());
        }
        if !job.spec.rerunnable && !self.attributes.contains_key("rerun_after") {
            job.spec.rerun_after = None;
        }
        job.spec.validate_options().map_err(ErrorKind::from)?;
        Ok((job.spec, warnings))
    }

    pub(crate) fn apply_to_job(
        &self,
        job: &mut ParsedJob,
        context: &dyn SubmitContext,
        warnings: &mut Vec<String>,
    ) -> Result<(), Error> {
        resources::apply_resources(&self.resources, &mut job.spec, warnings)?;
        flags::apply_flags(self, job, context)?;
        flags::apply_destination_site(self, &mut job.spec)?;
        attributes::apply_attributes(&self.attributes, job, context)?;
        // Without staging, the job starts in the home directory in every format version, so
        // `stages_without_sandbox` is unnecessary.
        job.spec.files.stages_without_sandbox &= job.spec.files.has_staging();
        outputs::apply_output_options(self, job, context)
    }

    /// Merges these options over `base_options`, which apply only where they are not overridden.
    pub(crate) fn merge_over(&self, mut base_options: Self) -> Self {
        if self.flags.contains_key(&'J') {
            base_options.flags.remove(&'t');
        }
        base_options.flags.extend(self.flags.clone());
        base_options.resources.extend(self.resources.clone());
        base_options.attributes.extend(self.attributes.clone());
        base_options
    }

    /// Returns the directive prefix. An empty prefix disables directives.
    pub(crate) fn get_directive_prefix(&self, context: &dyn SubmitContext) -> String {
        let flag_prefix = self.flags.get(&'C').map(|option_value| option_value.value.clone());
        flag_prefix
            .or_else(|| context.get_variable_text("PBS_DPREFIX"))
            .unwrap_or_else(|| PREFIX.into())
    }

    fn add_option(
        &mut self,
        letter: char,
        value: String,
        line: Option<&SourceLine>,
    ) -> Result<(), ErrorKind> {
        let create_value =
            |value: &str| OptionValue { value: value.to_owned(), line: line.cloned() };
        match letter {
            'l' => {
                for item in split_resource_list(&value) {
                    let (name, value) = split_assignment(&item);
                    let name = resources::canonicalize_name(name)?;
                    // The first value takes precedence among directives, and the last value on the
                    // command line.
                    if line.is_none() || !self.resources.contains_key(&name) {
                        self.resources.insert(name, create_value(value.unwrap_or("True")));
                    }
                }
            }
            'W' => {
                for (name, value) in parse_attribute_list(&value)? {
                    self.attributes
                        .entry(name)
                        .or_default()
                        .push(create_value(lexer::strip_quotes(&value)));
                }
            }
            _ => _ = self.flags.insert(letter, create_value(&value)),
        }
        Ok(())
    }
}

fn parse_qsub_arguments(args: &[String]) -> Result<getopt::ParsedArguments, ErrorKind> {
    let mut options = args.iter().take_while(|arg| *arg != "--");
    match options.find(|arg| GRID_ENGINE_OPTIONS.contains(&arg.as_str())) {
        Some(arg) => {
            Err(ErrorKind::Usage(format!("{arg} is Grid Engine's option: put it in a #$ line")))
        }
        None => getopt::parse_arguments(args, QSUB_OPTSTRING),
    }
}

/// Splits a `-l` list at its commas. Items without `=` that follow `site=` continue its value.
fn split_resource_list(list: &str) -> Vec<String> {
    let is_site_list = |item: &&mut String| split_assignment(item).0.eq_ignore_ascii_case("site");
    let mut items: Vec<String> = Vec::new();
    for item in split_items(list, ',').filter(|item| !item.is_empty()) {
        match items.last_mut().filter(is_site_list) {
            Some(site_list) if !item.contains('=') => site_list.extend([",", item]),
            _ => items.push(item.into()),
        }
    }
    items
}

/// Splits a `-W` list. Commas separate both attributes and the items of one value, so only `name=`
/// starts a new attribute.
fn parse_attribute_list(list: &str) -> Result<Vec<(String, String)>, ErrorKind> {
    let mut attributes: Vec<(String, String)> = Vec::new();
    for item in split_items(list, ',').filter(|item| !item.is_empty()) {
        match (item.split_once('=').filter(|(name, _)| is_identifier(name)), attributes.last_mut())
        {
            (Some((name, value)), _) => attributes.push((name.to_lowercase(), value.into())),
            (None, Some((_, value))) => value.extend([",", item]),
            (None, None) => {
                return Err(ErrorKind::from_illegal_value(
                    "-W",
                    format!("{item:?} is not name=value"),
                ));
            }
        }
    }
    Ok(attributes)
}

/// Parses the directives before the first command of `script`. Returns `None` if there are none.
pub(crate) fn parse_header(
    script: &JobScript,
    prefix: &str,
    warnings: &mut Vec<String>,
) -> Result<Option<QsubOptions>, Error> {
    if prefix.is_empty() {
        return Ok(None);
    }
    let mut header: Option<QsubOptions> = None;
    let mut lines = script.iter_lines();
    let mut first_command_line = 0;
    while let Some((number, text)) = lines.next() {
        let Some(directive) = text.trim_start().strip_prefix(prefix) else {
            if text.trim().is_empty() || text.trim_start().starts_with(['#', ':']) {
                continue;
            }
            first_command_line = number;
            break;
        };
        let line = SourceLine::new(number, &text);
        let continuation = || {
            let (_, text) = lines.next()?;
            Some(text.trim_start().strip_prefix(prefix).unwrap_or(&text).to_owned())
        };
        let tokens = lexer::split_tokens(directive, continuation);
        let flags = tokens.and_then(|tokens| parse_directive_flags(&tokens, &line, warnings));
        let options = header.get_or_insert_default();
        for (letter, value) in flags.map_err(|cause| cause.with_line(&line))? {
            if letter == 'v' && options.flags.contains_key(&'v') {
                warnings.push(line.format_warning("this -v replaces the one before it"));
            }
            options
                .add_option(letter, value, Some(&line))
                .map_err(|cause| cause.with_line(&line))?;
        }
    }
    let is_directive = |text: &str| {
        text.trim_start()
            .strip_prefix(prefix)
            .is_some_and(|rest| rest.trim_start().starts_with('-'))
    };
    let mut late_directives = lines.filter(|(_, text)| is_directive(text));
    if let Some((number, text)) = late_directives.next() {
        let suffix = match late_directives.count() {
            0 => String::new(),
            count => format!(", like {count} more below it"),
        };
        let line = SourceLine::new(number, &text);
        warnings.push(line.format_warning(format!(
            "the directive {:?} is ignored{suffix}, because it comes after the first command \
             (line {first_command_line})",
            line.text
        )));
    }
    Ok(header)
}

/// Parses the options of one directive. Extra tokens after the options cause only a warning,
/// because Torque ignores them. Extra tokens that resemble options or resource requests are an
/// error.
fn parse_directive_flags(
    tokens: &[String],
    line: &SourceLine,
    warnings: &mut Vec<String>,
) -> Result<Vec<(char, String)>, ErrorKind> {
    let arguments = parse_qsub_arguments(tokens)?;
    let extra_tokens = [arguments.operands, arguments.trailing.unwrap_or_default()].concat();
    let resembles_option = |token: &String| token.starts_with('-') || token.contains(['=', ':']);
    match extra_tokens.first() {
        Some(token) if arguments.flags.is_empty() || extra_tokens.iter().any(resembles_option) => {
            return Err(ErrorKind::Usage(format!(
                "{token:?} is not an option; a comment begins with #"
            )));
        }
        Some(token) => {
            warnings.push(line.format_warning(format!("the words from {token:?} on are ignored")))
        }
        None => {}
    }
    Ok(arguments.flags)
}
