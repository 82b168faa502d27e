//! Reads the clock and formats times in the local time zone.

use std::sync::LazyLock;
use std::time::SystemTime;
use std::{env, fs};

use hansa_model::TimestampMs;
use jiff::tz::TimeZone;

pub fn format_local_time(time: TimestampMs, format: &str) -> String {
    static LOCAL_TIME_ZONE: LazyLock<TimeZone> = LazyLock::new(load_local_time_zone);
    let instant = jiff::Timestamp::from_millisecond(time.0).unwrap_or(jiff::Timestamp::MAX);
    LOCAL_TIME_ZONE.to_datetime(instant).strftime(format).to_string()
}

/// Reads `/etc/localtime` directly if `TZ` is unset. `TimeZone::system` first lists every zone on
/// the host, which takes longer than a whole `qstat`.
fn load_local_time_zone() -> TimeZone {
    let file = env::var_os("TZ").is_none().then(|| fs::read("/etc/localtime").ok()).flatten();
    file.and_then(|bytes| TimeZone::tzif("local", &bytes).ok()).unwrap_or_else(TimeZone::system)
}

pub fn get_current_time() -> TimestampMs {
    SystemTime::now().into()
}
