//! Instants and durations in whole milliseconds. Arithmetic saturates, so no input overflows.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use crate::ValueError;
use crate::limits::MAX_DURATION;
use crate::units::deserialize_quantity;

/// A time in milliseconds on one site's clock, since the Unix epoch for the wall clock. It is never
/// sent to another site.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct TimestampMs(pub i64);

impl TimestampMs {
    pub const NEVER: Self = Self(i64::MAX);

    pub const fn from_secs(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub const fn as_secs(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Returns the time elapsed since `earlier`, or zero if `earlier` is later than `self`.
    pub fn duration_since(self, earlier: Self) -> DurationMs {
        DurationMs(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

impl From<std::time::SystemTime> for TimestampMs {
    fn from(time: std::time::SystemTime) -> Self {
        Self(0) + DurationMs::from(time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default())
    }
}

/// One reading of a host's wall clock and monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockReading {
    /// The wall-clock time, used for scheduling and for user-visible times. The wall clock may
    /// jump.
    pub wall: TimestampMs,
    /// The monotonic time, used for timeouts and leases. The monotonic clock never jumps, and is
    /// not comparable across reboots.
    pub monotonic: TimestampMs,
}

/// A duration in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct DurationMs(pub u64);

impl DurationMs {
    pub const ZERO: Self = Self(0);

    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub const fn as_secs(self) -> u64 {
        self.0 / 1000
    }

    pub const fn saturating_mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl From<Duration> for DurationMs {
    fn from(duration: Duration) -> Self {
        Self(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

impl From<DurationMs> for Duration {
    fn from(duration: DurationMs) -> Self {
        Self::from_millis(duration.0)
    }
}

impl Add<DurationMs> for TimestampMs {
    type Output = Self;

    fn add(self, duration: DurationMs) -> Self {
        Self(self.0.saturating_add_unsigned(duration.0))
    }
}

impl Sub<DurationMs> for TimestampMs {
    type Output = Self;

    fn sub(self, duration: DurationMs) -> Self {
        Self(self.0.saturating_sub_unsigned(duration.0))
    }
}

impl Add for DurationMs {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for DurationMs {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// Formats as `HH:MM:SS`, the PBS duration format.
impl fmt::Display for DurationMs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.as_secs();
        write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
    }
}

/// Parses `[[[d:]h:]m:]s[.fraction]`, rounded to a second, or unit suffixes as in `1w2d3h30m`.
impl FromStr for DurationMs {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let build_error = |cause| ValueError::new("duration", text, cause);
        let trimmed = text.trim();
        let has_units = trimmed.ends_with(|c: char| c.is_ascii_alphabetic());
        let seconds =
            if has_units { parse_unit_duration(trimmed) } else { parse_colon_duration(trimmed) };
        let duration = Self::from_secs(
            seconds.ok_or_else(|| build_error("expected a form such as 2:30:00 or 2h30m"))?,
        );
        if duration > MAX_DURATION {
            Err(build_error("the limit is 100 years"))
        } else {
            Ok(duration)
        }
    }
}

fn parse_unsigned_integer(text: &str) -> Option<u64> {
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| text.parse().unwrap_or(u64::MAX))
}

fn parse_colon_duration(text: &str) -> Option<u64> {
    let (fields, fraction) = text.split_once('.').unwrap_or((text, "0"));
    parse_unsigned_integer(fraction)?;
    let mut seconds = u64::from(fraction >= "5");
    let mut units = [1, 60, 3600, 86_400].into_iter();
    for field in fields.rsplit(':') {
        seconds =
            seconds.saturating_add(parse_unsigned_integer(field)?.saturating_mul(units.next()?));
    }
    Some(seconds)
}

fn parse_unit_duration(text: &str) -> Option<u64> {
    text.split_inclusive(|c: char| c.is_ascii_alphabetic()).try_fold(0u64, |seconds, term| {
        let (count, unit) = term.split_at_checked(term.len() - 1)?;
        let unit = match unit {
            "s" | "S" => 1,
            "m" | "M" => 60,
            "h" | "H" => 3600,
            "d" | "D" => 86_400,
            "w" | "W" => 604_800,
            _ => return None,
        };
        Some(seconds.saturating_add(parse_unsigned_integer(count.trim())?.saturating_mul(unit)))
    })
}

impl<'de> Deserialize<'de> for DurationMs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_quantity(deserializer, Self, "a duration such as \"2:30:00\" or \"2h30m\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_parses_valid_formats_and_rejects_invalid_ones() {
        for (text, seconds) in [
            ("3600", 3600),
            ("30:00", 1800),
            ("00:90:00", 5400),
            ("1:02:03:04", 93_784),
            ("00:00:10.6", 11),
            ("00:00:10.49", 10),
            ("010", 10),
            ("1w2d3h30m", 790_200),
        ] {
            assert_eq!(text.parse(), Ok(DurationMs::from_secs(seconds)), "{text}");
        }
        for invalid in
            ["", "later", "1:2:3:4:5", "-1", "1.5h", "h", "1:", "99999999999999999999999"]
        {
            assert!(invalid.parse::<DurationMs>().is_err(), "{invalid}");
        }
    }
}
