//! Parses PBS date-times, `[[[[CC]YY]MM]DD]hhmm[.SS]`, in the user's time zone.

use hansa_model::{TimestampMs, ValueError};
use jiff::civil::{Date, Time as TimeOfDay};
use jiff::{ToSpan, ZonedDateTime};

/// Parses `text`. An omitted field takes its value from `now`, or the next value if the following
/// field is already in the past.
pub fn parse_start_time(text: &str, now: &ZonedDateTime) -> Result<TimestampMs, ValueError> {
    let create_error = |cause: String| ValueError::new("date", text, cause);
    let (digits, seconds) = text.split_once('.').unwrap_or((text, "00"));
    let all_digits = format!("{digits}{seconds}");
    let is_number = all_digits.bytes().all(|byte| byte.is_ascii_digit());
    if !is_number || seconds.len() != 2 || !matches!(digits.len(), 4 | 6 | 8 | 10 | 12) {
        return Err(create_error("write it as [[[[CC]YY]MM]DD]hhmm[.SS]".into()));
    }
    let pairs =
        all_digits.as_bytes().chunks(2).map(|pair| ((pair[0] - b'0') * 10 + pair[1] - b'0') as i8);
    resolve_date_time(&pairs.collect::<Vec<_>>(), now)
        .map_err(|error| create_error(error.to_string()))
}

fn resolve_date_time(fields: &[i8], now: &ZonedDateTime) -> Result<TimestampMs, jiff::Error> {
    let (date, time) = fields.split_at(fields.len() - 3);
    let time = TimeOfDay::new(time[0], time[1], time[2], 0)?;
    let today = now.date();
    let date = match *date {
        [century, year, month, day] => {
            Date::new(i16::from(century) * 100 + i16::from(year), month, day)?
        }
        [year, month, day] => {
            Date::new(i16::from(year) + if year < 69 { 2000 } else { 1900 }, month, day)?
        }
        [month, day] => Date::new(today.year() + i16::from(month < today.month()), month, day)?,
        [day] => {
            let month = today.first_of_month().checked_add(i8::from(day < today.day()).months())?;
            month.with().day(day).build()?
        }
        _ if time < now.time().with().subsec_nanosecond(0).build()? => today.tomorrow()?,
        _ => today,
    };
    let zoned = date.to_datetime(time).to_zoned_datetime(now.time_zone().clone())?;
    Ok(TimestampMs(zoned.timestamp().as_millisecond()))
}
