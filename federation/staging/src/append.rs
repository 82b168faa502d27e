//! Appends a file to another exactly once, however often the transfer is retried.
//!
//! A marker file beside the destination records the append offset. It is written first, and removed
//! when the sender acknowledges that it will not resend the data.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::OFlag;

use crate::partial;
use crate::protocol::hash_prefix;
use crate::sync::sync_file;

/// `mode` applies only if `destination` does not exist yet.
pub fn append_once(source: &Path, destination: &Path, marker: &Path, mode: u32) -> io::Result<()> {
    let is_new = !destination.try_exists()?;
    let mut options = File::options();
    options.append(true).create(true).custom_flags(OFlag::O_NOFOLLOW.bits());
    let mut output = options.open(destination)?;
    if is_new {
        output.set_permissions(Permissions::from_mode(mode))?;
    }
    // Where the filesystem supports locks, locking `output` prevents interleaving the output of
    // tasks staged out concurrently.
    let _ = output.lock();
    let mut input = File::open(source)?;
    let appended_bytes = count_appended_bytes(&input, destination, marker)?;
    if appended_bytes == 0 {
        write_marker(marker, output.metadata()?.len())?;
    }
    input.seek(SeekFrom::Start(appended_bytes))?;
    io::copy(&mut input, &mut output)?;
    sync_file(&output)
}

/// Returns how many bytes of `input` an earlier try appended: all of them, or a prefix at the end
/// of `destination`.
fn count_appended_bytes(input: &File, destination: &Path, marker: &Path) -> io::Result<u64> {
    if partial::reopen_partial_file(marker)?.is_none() {
        return Ok(0);
    }
    let Ok(offset) = fs::read(marker)?.try_into().map(u64::from_le_bytes) else { return Ok(0) };
    let mut output = File::open(destination)?;
    let length = output.metadata()?.len().saturating_sub(offset).min(input.metadata()?.len());
    output.seek(SeekFrom::Start(offset))?;
    let is_same =
        hash_prefix(&output, length)?.finalize() == hash_prefix(input, length)?.finalize();
    Ok(if is_same { length } else { 0 })
}

fn write_marker(path: &Path, offset: u64) -> io::Result<()> {
    let mut marker = partial::reopen_partial_file(path)?
        .map_or_else(|| partial::create_partial_file(path), Ok)?;
    marker.write_all(&offset.to_le_bytes())?;
    sync_file(&marker)
}
