//! Value types shared by several policy tables.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DurationMs, Text};

/// A TOML scalar converted to text. An array is joined with commas.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct ScalarValue(pub Text);

impl TryFrom<toml::Value> for ScalarValue {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        Ok(Self(match value {
            toml::Value::String(text) => text.into(),
            toml::Value::Datetime(datetime) => format_datetime(datetime).into(),
            toml::Value::Table(_) => return Err("expected a value, not a table"),
            toml::Value::Array(items) => {
                let items = items.into_iter().map(|item| Self::try_from(item).map(|item| item.0));
                items.collect::<Result<Vec<_>, _>>()?.join(",").into()
            }
            scalar => scalar.to_string().into(),
        }))
    }
}

/// Formats `datetime` always with seconds and never with a zero fraction, so that equal times give
/// equal text.
fn format_datetime(mut datetime: toml::value::Datetime) -> String {
    if let Some(time) = &mut datetime.time {
        time.second.get_or_insert(0);
        time.nanosecond.take_if(|nanosecond| *nanosecond == 0);
    }
    datetime.to_string()
}

/// A name pattern in which `*` matches any text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GlobPattern(pub Text);

impl GlobPattern {
    pub fn matches_name(&self, name: &str) -> bool {
        let Some((head, rest)) = self.0.split_once('*') else { return self.0 == name };
        let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
        let inner = name.strip_prefix(head).and_then(|name| name.strip_suffix(tail));
        let strip_through_part =
            |text, part| str::split_once(text, part).map(|(_, remainder)| remainder);
        inner.and_then(|inner| middle.split('*').try_fold(inner, strip_through_part)).is_some()
    }

    pub fn matches_any(patterns: &[Self], name: &str) -> bool {
        patterns.iter().any(|pattern| pattern.matches_name(name))
    }
}

impl fmt::Display for GlobPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Returns a duration of `SECONDS` seconds, for `#[serde(default)]`.
pub(super) fn get_default_duration<const SECONDS: u64>() -> DurationMs {
    DurationMs::from_secs(SECONDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_datetimes_with_seconds_and_without_a_zero_fraction() {
        for (literal, expected) in [
            ("08:00", "08:00:00"),
            ("08:00:00.000", "08:00:00"),
            ("08:00:00.50", "08:00:00.5"),
            ("2027-03-01", "2027-03-01"),
            ("2027-03-01 08:00+01:00", "2027-03-01T08:00:00+01:00"),
        ] {
            let value = ScalarValue::try_from(literal.parse::<toml::Value>().unwrap()).unwrap();
            assert_eq!(value.0, expected, "{literal}");
        }
    }
}
