//! Keeps the meaning of stored cron expressions independent of croner's version.
//!
//! Hansa's cron syntax is that of croner 4. Later versions reject some of its forms and read
//! others differently, and no parser option restores them, so they are rewritten before parsing.

/// Weekday and month names, replaced by their numbers in the listed order and in every field. `SUN`
/// is 7 at the end of a range.
#[rustfmt::skip]
const NAMES: [(&str, &str); 20] = [
    ("-SUN", "-7"), ("SUN", "0"), ("MON", "1"), ("TUE", "2"), ("WED", "3"), ("THU", "4"),
    ("FRI", "5"), ("SAT", "6"),
    ("JAN", "1"), ("FEB", "2"), ("MAR", "3"), ("APR", "4"), ("MAY", "5"), ("JUN", "6"),
    ("JUL", "7"), ("AUG", "8"), ("SEP", "9"), ("OCT", "10"), ("NOV", "11"), ("DEC", "12"),
];

/// Returns an equivalent of `expression` that croner 4 and 5 parse identically. Does not validate
/// `expression`.
pub(crate) fn normalize_expression(expression: &str) -> String {
    let text = expression.to_uppercase();
    if text.contains('@') {
        return text;
    }
    let text = NAMES.iter().fold(text, |text, (name, number)| text.replace(name, number));
    let fields: Vec<&str> = text.split_whitespace().collect();
    let [second, minute, hour, day, month, weekday, year] = match fields[..] {
        [minute, hour, day, month, weekday] => ["0", minute, hour, day, month, weekday, "*"],
        [second, minute, hour, day, month, weekday] => {
            [second, minute, hour, day, month, weekday, "*"]
        }
        _ => match fields.try_into() {
            Ok(fields) => fields,
            Err(_) => return text,
        },
    };
    let (and_prefix, weekday) = weekday.split_at(usize::from(weekday.starts_with('+')));
    let [second, minute, hour, month] = [second, minute, hour, month]
        .map(|field| split_entries(field).collect::<Vec<_>>().join(","));
    let (mut day, mut weekday) = (normalize_days(day), normalize_weekdays(weekday));
    // Without `+`, `day` and `weekday` are alternatives, so if one field is empty, only the other
    // field selects the days.
    let is_restricted = |field: &str| !matches!(field, "" | "*" | "?");
    if and_prefix.is_empty() && day.is_empty() && is_restricted(&weekday) {
        day = "*".into();
    } else if and_prefix.is_empty() && weekday.is_empty() && is_restricted(&day) {
        weekday = "*".into();
    }
    let weekday = format!("{and_prefix}{weekday}");
    // A field that is still empty matches nothing. A single comma preserves the field positions and
    // is rejected by the parser.
    [second, minute, hour, day, month, weekday, normalize_years(year)]
        .map(|field| if field.is_empty() { ",".into() } else { field })
        .join(" ")
}

/// Empty list entries are ignored.
fn split_entries(field: &str) -> impl Iterator<Item = &str> {
    field.split(',').filter(|entry| !entry.is_empty())
}

/// Text after `W` is ignored, and so is `L` in a list that has `LW`.
fn normalize_days(field: &str) -> String {
    let entries = split_entries(field).filter_map(|entry| entry.split_inclusive('W').next());
    let mut entries: Vec<&str> = entries.collect();
    if entries.contains(&"LW") {
        entries.retain(|&entry| entry != "L");
    }
    entries.join(",")
}

/// A bare `L` is ignored, and so is text between a weekday and a final `L`.
fn normalize_weekdays(field: &str) -> String {
    let entries = split_entries(field).filter(|&entry| entry != "L").map(|entry| {
        match entry.split_once(['#', 'L']) {
            Some((weekdays, _)) if entry.ends_with('L') => format!("{weekdays}#L"),
            _ => entry.into(),
        }
    });
    entries.collect::<Vec<_>>().join(",")
}

/// A wildcard step counts from year 1, so `*/2` matches odd years.
fn normalize_years(field: &str) -> String {
    let entries = split_entries(field).map(|entry| match entry.strip_prefix("*/") {
        Some(step) => format!("1-{}/{step}", croner::YEAR_UPPER_LIMIT),
        None => entry.into(),
    });
    entries.collect::<Vec<_>>().join(",")
}
