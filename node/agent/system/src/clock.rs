//! Reads the host's wall and monotonic clocks.

use std::time::{Duration, SystemTime};
use std::{fs, io};

use hansa_model::{ClockReading, Digest, DurationMs, TimestampMs};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};

/// Returns the time since boot, including system suspend.
pub fn read_monotonic() -> TimestampMs {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("CLOCK_BOOTTIME is available on Linux");
    TimestampMs(0) + DurationMs::from(Duration::from(now))
}

pub fn read_clocks() -> ClockReading {
    ClockReading { wall: SystemTime::now().into(), monotonic: read_monotonic() }
}

/// Converts a [`read_monotonic`] timestamp to a timer value. Never zero, which would disarm the
/// timer.
pub fn to_timespec(timestamp: TimestampMs) -> TimeSpec {
    Duration::from(timestamp.duration_since(TimestampMs(0)).max(DurationMs(1))).into()
}

/// Returns an id that is unique to the current boot.
pub fn read_boot_id() -> io::Result<u64> {
    let digest = Digest::from_content(&fs::read("/proc/sys/kernel/random/boot_id")?);
    Ok(u64::from_le_bytes(std::array::from_fn(|index| digest.0[index])))
}
