//! Parses LoadLeveler's `# @ keyword = value` directives. Each `queue` statement ends a step, which
//! becomes a job. The next step inherits its keywords.

mod dependency;
mod step;
mod tasks;

use std::collections::BTreeMap;

use hansa_model::limits::MAX_OPTIONS_BYTES;
use hansa_model::{ByteSize, RequestError, ValueError};

use crate::script::JobScript;
use crate::{Error, ErrorKind, ParsedJob, QsubOptions, SourceLine, SubmitContext, lexer};

/// Limits on the step count and on the total script bytes. Each step's job contains a copy of the
/// script.
const MAX_STEPS: usize = 1000;
const MAX_TOTAL_SCRIPT_BYTES: usize = 256 << 20;

/// Keywords that are applied to the job.
const SUPPORTED_KEYWORDS: &str = "account_no arguments as_limit blocking class cpu_limit data_limit dependency \
    environment error executable file_limit group hold initialdir input job_cpu_limit job_name \
    job_type ll_res_id max_processors min_processors node node_resources node_usage notification \
    notify_user output parallel_threads requirements resources restart shell startdate step_name \
    task_affinity task_geometry tasks_per_node total_tasks user_priority wall_clock_limit comment";

/// Keywords that tune IBM hardware or limits. They are ignored with a warning, because they do not
/// affect the job's result.
const IGNORED_KEYWORDS: &str = "bulkxfer collective_groups core_limit cpus_per_core energy_policy_tag \
    env_copy first_node_tasks image_size island_count large_page locks_limit \
    max_perf_decrease_allowed mcm_affinity_options memlock_limit minimize_time_to_solution network \
    node_topology nofile_limit nproc_limit preferences restart_on_same_nodes rset rss_limit smt \
    stack_limit";

/// The active keywords, each with its value and source line.
#[derive(Default)]
struct KeywordTable(BTreeMap<String, (String, SourceLine)>);

impl KeywordTable {
    fn get_text(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(|entry| entry.0.as_str()).filter(|value| !value.is_empty())
    }

    /// Parses the value of `keyword` with `parse`. An error includes the keyword and its line.
    fn parse_value<T>(
        &self,
        keyword: &str,
        parse: impl FnOnce(&str) -> Result<T, ValueError>,
    ) -> Result<Option<T>, Error> {
        let parsed = self.get_text(keyword).map(parse).transpose();
        parsed.map_err(|error| {
            self.create_error(keyword, ErrorKind::from_illegal_value(keyword, error))
        })
    }

    fn create_error(&self, keyword: &str, cause: ErrorKind) -> Error {
        Error { line: self.0.get(keyword).map(|entry| entry.1.clone()), cause }
    }
}

/// Returns whether `script` has a known LoadLeveler keyword. The prefix alone is insufficient,
/// because comments such as `# @author` are common.
pub(crate) fn has_directives(script: &JobScript) -> bool {
    script.iter_lines().any(|(_, text)| {
        extract_directive(&text).map(parse_statement).is_some_and(|(keyword, value)| match value {
            Some(_) => contains_keyword(SUPPORTED_KEYWORDS, &keyword),
            None => keyword == "queue",
        })
    })
}

fn extract_directive(text: &str) -> Option<&str> {
    text.trim_start().strip_prefix('#')?.trim_start().strip_prefix('@')
}

fn parse_statement(statement: &str) -> (String, Option<&str>) {
    let comment_offset = [" #", "\t#"].iter().filter_map(|marker| statement.find(marker)).min();
    let (keyword, value) =
        lexer::split_assignment(statement[..comment_offset.unwrap_or(statement.len())].trim());
    (keyword.to_ascii_lowercase(), value)
}

fn contains_keyword(list: &str, keyword: &str) -> bool {
    list.split(' ').any(|listed| listed == keyword)
}

pub(crate) fn parse_steps(
    script: &JobScript,
    base_job: &ParsedJob,
    options: &QsubOptions,
    context: &dyn SubmitContext,
    warnings: &mut Vec<String>,
) -> Result<Vec<ParsedJob>, Error> {
    let max_steps = MAX_STEPS.min(MAX_TOTAL_SCRIPT_BYTES / script.get_size().max(1));
    let mut keywords = KeywordTable::default();
    let mut step_names: Vec<String> = Vec::new();
    let mut jobs = Vec::new();
    let mut first_unqueued_line = None;
    let mut lines = script.iter_lines();
    while let Some((number, text)) = lines.next() {
        let Some(directive) = extract_directive(&text) else { continue };
        let line = SourceLine::new(number, &text);
        let mut statement = directive.trim_end().to_owned();
        while statement.ends_with('\\') {
            statement.pop();
            let Some((_, next_line)) = lines.next() else { break };
            statement.push_str(
                extract_directive(&next_line).unwrap_or(next_line.trim_start_matches('#')).trim(),
            );
        }
        match parse_statement(&statement) {
            (keyword, None) if keyword == "queue" => {
                if jobs.len() == max_steps {
                    return Err(ErrorKind::from(RequestError::from_exceeded_limit(
                        "the job",
                        format!("{max_steps} steps"),
                    ))
                    .with_line(&line));
                }
                let mut job = base_job.clone();
                let name = step::apply_step(&keywords, &step_names, &mut job, context)?;
                options.apply_to_job(&mut job, context, warnings)?;
                step_names.push(name);
                jobs.push(job);
                keywords.0.retain(|keyword, _| !contains_keyword("step_name dependency", keyword));
                first_unqueued_line = None;
            }
            (_, None) => {}
            (_, Some(value)) if value.len() > MAX_OPTIONS_BYTES => {
                return Err(ErrorKind::from(RequestError::from_exceeded_limit(
                    "the value",
                    ByteSize(MAX_OPTIONS_BYTES as u64),
                ))
                .with_line(&line));
            }
            (keyword, Some(value)) if contains_keyword(SUPPORTED_KEYWORDS, &keyword) => {
                first_unqueued_line.get_or_insert_with(|| line.clone());
                keywords.0.insert(keyword, (value.to_owned(), line));
            }
            (keyword, Some(_))
                if contains_keyword(
                    IGNORED_KEYWORDS,
                    keyword.split('.').next().unwrap_or_default(),
                ) =>
            {
                warnings.push(line.format_warning(format!("{keyword} has no effect")));
            }
            (keyword, Some(value))
                if contains_keyword("checkpoint coschedule restart_from_ckpt", &keyword)
                    && value.eq_ignore_ascii_case("no") => {}
            (keyword, Some(_)) => {
                return Err(
                    ErrorKind::from_unsupported_option(keyword, "such keyword").with_line(&line)
                );
            }
        }
    }
    match first_unqueued_line {
        Some(line) if jobs.is_empty() => {
            Err(ErrorKind::Usage("no \"# @ queue\" follows".into()).with_line(&line))
        }
        Some(line) => {
            warnings
                .push(line.format_warning("the keywords after the last \"# @ queue\" are ignored"));
            Ok(jobs)
        }
        None if jobs.is_empty() => {
            Err(ErrorKind::Usage("the script has no \"# @ queue\"".into()).into())
        }
        None => Ok(jobs),
    }
}
