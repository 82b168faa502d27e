//! Finds the scheduler window that contains a given time, by local weekday and time of day.

use hansa_model::TimestampMs;
use hansa_model::policy::{SchedulerWindow, TimeOfDay};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

/// Returns the window that is active at `now`, and the next time at which any window starts or
/// ends.
pub(crate) fn find_active_window<'a>(
    windows: &'a [SchedulerWindow],
    zone: &TimeZone,
    now: TimestampMs,
) -> (Option<&'a SchedulerWindow>, Option<TimestampMs>) {
    let Ok(today) = Timestamp::from_millisecond(now.0).map(|now| zone.to_datetime(now).date())
    else {
        return (None, None);
    };
    // Yesterday's occurrence may still be active, and a weekly window's next one may be seven days
    // ahead.
    let iter_days = || today.yesterday().unwrap_or(today).series(jiff::Span::new().days(1)).take(9);
    let iter_occurrences = || {
        windows.iter().flat_map(|window| {
            iter_days().filter_map(move |day| Some((window, get_occurrence(window, zone, day)?)))
        })
    };
    let current = iter_occurrences().find(|(_, [from, until])| (*from..*until).contains(&now));
    let next_boundary = iter_occurrences()
        .flat_map(|(_, boundaries)| boundaries)
        .filter(|boundary| *boundary > now)
        .min();
    (current.map(|(window, _)| window), next_boundary)
}

/// Returns the start and end of the occurrence of `window` that starts on `day`, if there is one.
fn get_occurrence(
    window: &SchedulerWindow,
    zone: &TimeZone,
    day: Date,
) -> Option<[TimestampMs; 2]> {
    let weekday = day.weekday().to_monday_zero_offset();
    if !window.days.is_empty() && !window.days.iter().any(|&listed_day| listed_day as i8 == weekday)
    {
        return None;
    }
    let to_timestamp = |day: Date, TimeOfDay(time)| {
        let since_midnight = SignedDuration::from_millis(time.0.try_into().ok()?);
        let local = DateTime::from(day).checked_add(since_midnight).ok()?;
        Some(TimestampMs(zone.to_timestamp(local).ok()?.as_millisecond()))
    };
    let last_day = if window.until > window.from { day } else { day.tomorrow().ok()? };
    Some([to_timestamp(day, window.from)?, to_timestamp(last_day, window.until)?])
}

#[cfg(test)]
mod tests {
    use hansa_model::policy::Policy;

    use super::*;

    #[test]
    fn windows_follow_local_time_across_midnight_and_dst_change() {
        let text = "[[scripts.shifts]]\ndays = ['sun']\n\
            [[scripts.shifts]]\ndays = ['fri', 'sat']\nfrom = '18:00'\nuntil = '06:00'";
        let windows = Policy::parse(&text.into()).unwrap().scripts.shifts;
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let parse_time =
            |text: &str| TimestampMs(text.parse::<Timestamp>().unwrap().as_millisecond());
        for (now, window, next) in [
            ("2027-03-26T17:59:59+01:00", None, "2027-03-26T18:00:00+01:00"),
            ("2027-03-26T18:00:00+01:00", Some(1), "2027-03-27T06:00:00+01:00"),
            ("2027-03-27T05:00:00+01:00", Some(1), "2027-03-27T06:00:00+01:00"),
            ("2027-03-27T06:00:00+01:00", None, "2027-03-27T18:00:00+01:00"),
            ("2027-03-28T01:00:00+01:00", Some(0), "2027-03-28T06:00:00+02:00"),
            ("2027-03-28T23:00:00+02:00", Some(0), "2027-03-29T00:00:00+02:00"),
            ("2027-03-29T00:00:00+02:00", None, "2027-04-02T18:00:00+02:00"),
        ] {
            let expected = (window.map(|index: usize| &windows[index]), Some(parse_time(next)));
            assert_eq!(find_active_window(&windows, &zone, parse_time(now)), expected, "{now}");
        }
    }
}
