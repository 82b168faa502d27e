//! `qselect`: prints the ids of the jobs that satisfy all given conditions.

use std::cmp::Ordering;
use std::io::Write;

use hansa_api::{DetailLevel, JobFilter};
use hansa_directives::{getopt, parse_start_time};
use hansa_model::{ByteSize, DurationMs, JobIdKind, JobStatus, JobSummary, TimestampMs};

use crate::attributes::AttributeValue;
use crate::qstat::{build_resource_list, format_hold_types, get_walltime_limit};
use crate::{CommandError, CommandSession, job_control, operands};

pub const USAGE: &str = "\
[-a [op]date_time] [-A account] [-h hold_list] [-H] [-J] [-l resource.op.value]
\t[-N name] [-p [op]priority] [-P project] [-q queue] [-r y|n] [-s states]
\t[-t a|c|e|m|q|s[op]date_time] [-T] [-u user_list] [-x]
\top is one of .eq. .ne. .lt. .le. .gt. .ge.";

type JobPredicate = Box<dyn Fn(&JobStatus) -> bool>;
type OrderingPredicate = fn(Ordering) -> bool;

pub fn run_qselect(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "a:A:h:HJl:N:p:P:q:r:s:t:Tu:x")?;
    if let Some(argument) = arguments.operands.first() {
        return Err(CommandError::from_usage_message(format!("{argument:?} is not an option")));
    }
    let states = arguments.get_value('s').or(arguments.has_flag('H').then_some("F"));
    if let Some(letter) =
        states.unwrap_or_default().chars().find(|letter| !"BEFHMQRSTUWX".contains(*letter))
    {
        return Err(CommandError::from_usage_message(format!(
            "illegal -s value: there is no state {letter}"
        )));
    }
    let queue = arguments
        .get_value('q')
        .map(|destination| session.parse_destination(destination))
        .transpose()?
        .flatten();
    let filter = JobFilter {
        owners: arguments
            .get_value('u')
            .map(operands::parse_user_list)
            .transpose()?
            .unwrap_or_default(),
        queues: Vec::from_iter(queue),
        include_finished: arguments.has_flag('x') || arguments.has_flag('H'),
        include_tasks: arguments.has_flag('T'),
        ..JobFilter::default()
    };
    let mut conditions = Vec::new();
    for (letter, value) in &arguments.flags {
        add_conditions(&mut conditions, *letter, value.clone())?;
    }
    let (name, only_arrays, include_tasks) =
        (arguments.get_value('N'), arguments.has_flag('J'), filter.include_tasks);
    let matches_row = |row: &JobSummary| {
        let is_excluded = (row.id.kind == JobIdKind::Job && only_arrays)
            || (row.id.kind == JobIdKind::Array && include_tasks);
        !is_excluded
            && name.is_none_or(|name| row.name == name)
            && states.is_none_or(|states| states.contains(row.state.to_letter()))
    };
    let detail = if conditions.is_empty() { DetailLevel::Summary } else { DetailLevel::Basic };
    for page in session.client.iter_job_pages(filter, detail) {
        let page = page?;
        let matching = page
            .statuses
            .iter()
            .filter(|status| conditions.iter().all(|predicate| predicate(status)));
        for row in
            page.rows.into_iter().chain(matching.map(JobStatus::to_summary)).filter(matches_row)
        {
            writeln!(session.writer, "{}", row.id)?;
        }
    }
    Ok(())
}

/// Adds the predicates for option `letter`, if it needs the full job status and not only its
/// summary.
fn add_conditions(
    conditions: &mut Vec<JobPredicate>,
    letter: char,
    value: String,
) -> Result<(), CommandError> {
    let invalid_value =
        || CommandError::from_usage_message(format!("illegal -{letter} value {value:?}"));
    match letter {
        'A' => conditions.push(Box::new(move |job| job.spec.account.as_deref() == Some(&value))),
        'P' => conditions.push(Box::new(move |job| {
            job.spec.project.iter().any(|project| project.as_str() == value)
        })),
        'h' => {
            let expected = format_hold_types(job_control::parse_holds(&value)?);
            conditions.push(Box::new(move |job| format_hold_types(job.holds) == expected));
        }
        'r' if value == "y" || value == "n" => {
            conditions.push(Box::new(move |job| job.spec.rerunnable == (value == "y")))
        }
        'r' => return Err(invalid_value()),
        'p' => {
            let (_, ordering_predicate, number) = parse_comparison(&value);
            let priority: i16 = number.parse().map_err(|_| invalid_value())?;
            conditions
                .push(Box::new(move |job| ordering_predicate(job.spec.priority.cmp(&priority))));
        }
        'a' => {
            conditions.push(parse_time_condition(&format!("a{value}")).ok_or_else(invalid_value)?)
        }
        't' => conditions.push(parse_time_condition(&value).ok_or_else(invalid_value)?),
        'l' => {
            for item in value.split(',') {
                conditions.push(parse_resource_condition(item).ok_or_else(invalid_value)?);
            }
        }
        _ => {}
    }
    Ok(())
}

/// Splits `text` into the left operand, the operator's predicate and the right operand. Without an
/// operator the predicate is equality.
fn parse_comparison(text: &str) -> (&str, OrderingPredicate, &str) {
    let operators: [(&str, OrderingPredicate); 7] = [
        (".eq.", Ordering::is_eq),
        (".ne.", Ordering::is_ne),
        (".lt.", Ordering::is_lt),
        (".le.", Ordering::is_le),
        (".gt.", Ordering::is_gt),
        (".ge.", Ordering::is_ge),
        ("=", Ordering::is_eq),
    ];
    let found = operators.into_iter().find_map(|(operator, ordering_predicate)| {
        text.split_once(operator).map(|operands| (operands.0, ordering_predicate, operands.1))
    });
    found.unwrap_or(("", Ordering::is_eq, text))
}

fn parse_time_condition(text: &str) -> Option<JobPredicate> {
    let (field_letter, rest) = text.split_at_checked(1)?;
    let get_time: fn(&JobStatus) -> Option<TimestampMs> = match field_letter {
        "a" => |job| job.spec.start_after,
        "c" | "q" => |job| Some(job.submitted_at),
        "e" => |job| job.finished_at,
        "m" => |job| Some(job.modified_at),
        "s" => |job| job.execution.as_ref()?.started_at,
        _ => return None,
    };
    let (_, ordering_predicate, date) = parse_comparison(rest);
    let bound = parse_start_time(date, &jiff::ZonedDateTime::now()).ok()?.as_secs();
    Some(Box::new(move |job| {
        get_time(job).is_some_and(|time| ordering_predicate(time.as_secs().cmp(&bound)))
    }))
}

fn parse_resource_condition(text: &str) -> Option<JobPredicate> {
    let (name, ordering_predicate, bound) = parse_comparison(text);
    let (name, bound) = (Some(name.to_owned()).filter(|name| !name.is_empty())?, bound.to_owned());
    Some(Box::new(move |job| {
        let value = build_resource_list(&job.spec.request, get_walltime_limit(job))
            .get(&name)
            .map(AttributeValue::to_text);
        value.is_some_and(|value| ordering_predicate(compare_resource_values(&value, &bound)))
    }))
}

/// Compares as sizes or counts if both parse as such, else as durations, else as text.
fn compare_resource_values(value: &str, bound: &str) -> Ordering {
    let sizes = value.parse::<ByteSize>().and_then(|value| Ok(value.cmp(&bound.parse()?)));
    let compare_durations =
        || value.parse::<DurationMs>().and_then(|value| Ok(value.cmp(&bound.parse()?)));
    sizes.or_else(|_| compare_durations()).unwrap_or_else(|_| value.cmp(bound))
}
