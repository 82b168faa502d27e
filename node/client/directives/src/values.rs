//! Parsers for values that have the same syntax in several dialects.

use hansa_model::policy::parse_boolean;
use hansa_model::{DurationMs, MailSpec, QueueName, Text, ValueError};

use crate::{ErrorKind, ParsedJob, SubmitContext};

pub(crate) fn parse_count(text: &str) -> Result<u32, ValueError> {
    text.trim().parse().map_err(|_| ValueError::new("count", text, "write a whole number"))
}

pub(crate) fn parse_positive_count(text: &str) -> Result<u32, ValueError> {
    match parse_count(text)? {
        0 => Err(ValueError::new("count", text, "the count must be at least 1")),
        count => Ok(count),
    }
}

pub(crate) fn parse_flag(text: &str) -> Result<bool, ValueError> {
    parse_boolean(text)
        .filter(|_| !text.trim().is_empty())
        .ok_or_else(|| ValueError::new("choice", text, "write y or n"))
}

/// Parses a time limit. Zero is rejected, because it represents an unset limit.
pub(crate) fn parse_time_limit(text: &str) -> Result<DurationMs, ValueError> {
    match text.parse()? {
        DurationMs::ZERO => {
            Err(ValueError::new("duration", text, "the time limit must be at least 1 second"))
        }
        duration => Ok(duration),
    }
}

pub(crate) fn parse_priority(text: &str) -> Result<i16, ValueError> {
    let number = text.parse().ok().filter(|number| (-1024..=1023).contains(number));
    number.ok_or_else(|| ValueError::new("priority", text, "use a number from -1024 to 1023"))
}

/// Parses `number`, which may have a decimal fraction, and multiplies it by `unit`.
pub(crate) fn parse_scaled_number(number: &str, unit: u64) -> Option<u64> {
    let (integer_part, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{integer_part}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (u128::from(digits) * u128::from(unit) / divisor).try_into().ok()
}

/// Returns the queue in `queue`, `queue@site` or `@site`.
pub(crate) fn parse_queue(destination: &str) -> Result<Option<QueueName>, ValueError> {
    let name = destination.split_once('@').map_or(destination, |(queue, _)| queue);
    let reservation = name.split_once('.').and_then(|(head, _)| head.parse::<QueueName>().ok());
    match reservation.filter(|queue| queue.to_reservation_number().is_some()) {
        None if !name.is_empty() => name.parse().map(Some),
        reservation => Ok(reservation),
    }
}

/// Returns the name without a host from `name[@host],...`, or else the first name.
pub(crate) fn select_default_entry(list: &str) -> &str {
    let hostless_entry = list.split(',').find(|entry| !entry.contains('@'));
    hostless_entry.or_else(|| list.split('@').next()).unwrap_or(list).trim()
}

pub(crate) fn apply_mail_points(mail: &mut MailSpec, letters: &str) -> Result<(), ValueError> {
    *mail = MailSpec { recipients: std::mem::take(&mut mail.recipients), ..MailSpec::default() };
    for letter in letters.chars() {
        match letter {
            // Torque's `f` requests mail for a failed job.
            'a' | 'f' => mail.on_abort = true,
            'b' => mail.on_begin = true,
            'e' => mail.on_end = true,
            'j' => mail.for_tasks = true,
            // `n` and `p` mean no mail. Grid Engine's `s` (suspension) is accepted but sends no
            // mail.
            'n' | 'p' | 's' | ',' => {}
            _ => return Err(ValueError::new("choice", letters, "use a, b, e and j, or n")),
        }
    }
    Ok(())
}

pub(crate) fn parse_addresses(list: &str) -> Vec<Text> {
    list.split([',', ' ']).filter(|address| !address.is_empty()).map(Text::from).collect()
}

/// Applies a `-v` list to `job`: `A=1,B,L='a,b'` sets A and L, and copies B from `context`. Returns
/// the names that should be copied but are not set.
pub(crate) fn apply_variable_list(
    list: &str,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<Vec<String>, ErrorKind> {
    let mut unset_names = Vec::new();
    let mut rest = list;
    while !rest.is_empty() {
        let (name, suffix) = rest.split_at(rest.find([',', '=']).unwrap_or(rest.len()));
        let name = name.trim();
        let value;
        (value, rest) = match suffix.strip_prefix('=') {
            Some(text) => {
                parse_variable_value(text).map(|(value, rest)| (Some(value.into()), rest))?
            }
            None if name.is_empty() => (None, suffix.get(1..).unwrap_or_default()),
            None => (context.get_variable(name), suffix.get(1..).unwrap_or_default()),
        };
        match value {
            Some(_) if name.is_empty() || name.contains(char::is_whitespace) => {
                return Err(ErrorKind::from_illegal_value(
                    "-v",
                    format!("{name:?} is not a valid variable name"),
                ));
            }
            Some(value) => job.set_variable(name, value),
            None => unset_names.extend(Some(name.to_owned()).filter(|name| !name.is_empty())),
        }
    }
    Ok(unset_names)
}

/// Parses one value from `text`. Returns it and the rest of the list after its comma.
fn parse_variable_value(text: &str) -> Result<(String, &str), ErrorKind> {
    let mut value = String::new();
    let mut rest = text;
    if let Some(quote) = text.chars().next().filter(|quote| "\"'".contains(*quote)) {
        let create_unclosed_quote_error =
            || ErrorKind::from_illegal_value("-v", format!("the quote {quote} is not closed"));
        let (quoted, after) =
            text[1..].split_once(quote).ok_or_else(create_unclosed_quote_error)?;
        value.push_str(quoted);
        rest = after;
    }
    loop {
        let (segment, after) = rest.split_once(',').unwrap_or((rest, ""));
        match segment.strip_suffix('\\').filter(|_| segment.len() < rest.len()) {
            Some(escaped) => value.extend([escaped, ","]),
            None => return Ok((value + segment, after)),
        }
        rest = after;
    }
}
