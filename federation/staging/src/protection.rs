//! Prevents a late transfer from replacing a file that changed after the transferred data was
//! produced.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

/// Exceeds the granularity of kernel timestamps, so that a change just before the period is not
/// counted as inside it.
const TIMESTAMP_TOLERANCE: Duration = Duration::from_millis(20);

/// A period that started in the past and lasts until the transfer ends.
#[derive(Clone, Copy, Debug)]
pub struct ProtectedPeriod {
    length: Duration,
    measured_at: Instant,
}

impl ProtectedPeriod {
    /// Creates a period that started `length` before now.
    pub fn new(length: Duration) -> Self {
        Self { length, measured_at: Instant::now() }
    }

    /// Fails if `destination` changed within the period.
    ///
    /// The current time is read from the ctime of `replacement`, on the same filesystem, so that
    /// only one clock is used.
    pub(crate) fn check_replacement(
        &self,
        replacement: &Path,
        destination: &Path,
    ) -> io::Result<()> {
        let (accessed, modified) = (TimeSpec::UTIME_NOW, TimeSpec::UTIME_OMIT);
        utimensat(AT_FDCWD, replacement, &accessed, &modified, UtimensatFlags::NoFollowSymlink)?;
        let age = match get_change_time(destination) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            changed => get_change_time(replacement)?.saturating_sub(changed?),
        };
        if age + TIMESTAMP_TOLERANCE < self.length.saturating_add(self.measured_at.elapsed()) {
            return Err(io::Error::other(
                "the destination has changed since the job started, and is not replaced",
            ));
        }
        Ok(())
    }
}

/// Returns the ctime. Unlike the mtime, a copy cannot preserve it from an older file.
fn get_change_time(path: &Path) -> io::Result<Duration> {
    let metadata = fs::symlink_metadata(path)?;
    let seconds = Duration::from_secs(metadata.ctime().try_into().unwrap_or_default());
    Ok(seconds + Duration::from_nanos(metadata.ctime_nsec().unsigned_abs()))
}
