//! The binary encoding for network messages and stored data: bincode with an explicit [`Version`].
//!
//! Version 1 data is plain bincode. Data of a later version begins with `0xff` and the version as a
//! little-endian `u16`. No bincode varint, bool or tag begins with that byte, so a top-level type
//! must not begin with a bare `u8` or a float.

mod digest;
#[cfg(test)]
mod tests;
mod version;

use std::io;

use bincode::config;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::digest::Digest;
pub use self::version::{Ignorable, NEWER_VALUE_MESSAGE, NewVariant, Since, Version};

/// Maximum size of one message on any socket or connection.
pub const MAX_FRAME_BYTES: usize = 16 << 20;

const VERSION_MARKER: u8 = 0xff;
/// Allocation limit for decoding one frame. It exceeds the frame size because decoded values are
/// larger.
const MAX_FRAME_DECODE_BYTES: usize = 4 * MAX_FRAME_BYTES;
/// Allocation limit for decoding the site's own log entries and snapshots.
const MAX_STORED_DECODE_BYTES: usize = 1 << 34;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the value needs format version {required}, and only version {available} is available")]
pub struct EncodeError {
    pub required: Version,
    pub available: Version,
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("malformed data: {0}")]
    Malformed(String),
    #[error("{0} bytes follow the end of the message")]
    Trailing(usize),
    #[error("the data has format version {found}, and versions 1 to {newest} are supported")]
    Version { found: Version, newest: Version },
}

/// Encodes `value` in the oldest version that can represent it, so that the most releases can
/// decode it.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    encode_into(value, &mut bytes);
    bytes
}

/// Appends the encoding of `value` to `bytes`, in the oldest version that can represent `value`.
pub fn encode_into<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) {
    find_oldest_version(|version| try_append_value(value, version, bytes));
}

/// Appends the encoding of `value` in exactly `version`. Appends nothing if `version` cannot
/// represent it.
pub fn encode_version_into<T: Serialize + ?Sized>(
    value: &T,
    version: Version,
    bytes: &mut Vec<u8>,
) -> Result<(), EncodeError> {
    if try_append_value(value, version, bytes) {
        return Ok(());
    }
    Err(EncodeError { required: get_required_version(value), available: version })
}

/// Returns the oldest version that can represent `value`.
pub fn get_required_version<T: Serialize + ?Sized>(value: &T) -> Version {
    find_oldest_version(|version| try_write_value(value, version, &mut io::sink()))
}

/// Checks that version `available` can represent `value`. Skips encoding for the current version.
pub fn check_version<T: Serialize + ?Sized>(
    value: &T,
    available: Version,
) -> Result<(), EncodeError> {
    if available >= Version::CURRENT || try_write_value(value, available, &mut io::sink()) {
        return Ok(());
    }
    Err(EncodeError { required: get_required_version(value), available })
}

fn find_oldest_version(mut can_encode: impl FnMut(Version) -> bool) -> Version {
    let oldest = Version::iter_supported().find(|&version| can_encode(version));
    oldest.expect("the current version represents every value")
}

fn try_append_value<T: Serialize + ?Sized>(
    value: &T,
    version: Version,
    bytes: &mut Vec<u8>,
) -> bool {
    let start = bytes.len();
    if version > Version::FIRST {
        bytes.push(VERSION_MARKER);
        bytes.extend(version.0.to_le_bytes());
    }
    let is_encoded = try_write_value(value, version, bytes);
    if !is_encoded {
        bytes.truncate(start);
    }
    is_encoded
}

fn try_write_value<T: Serialize + ?Sized>(
    value: &T,
    version: Version,
    writer: &mut impl io::Write,
) -> bool {
    let write = || bincode::serde::encode_into_std_write(value, writer, config::standard());
    version.run_with_version(write).is_ok()
}

/// Returns the format version of the encoded `bytes`.
pub fn get_version(bytes: &[u8]) -> Version {
    split_version(bytes).0
}

fn split_version(bytes: &[u8]) -> (Version, &[u8]) {
    match *bytes {
        [VERSION_MARKER, low, high, ref body @ ..] => {
            (Version(u16::from_le_bytes([low, high])), body)
        }
        _ => (Version::FIRST, bytes),
    }
}

/// Decodes bytes that came from another process.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_up_to(bytes, Version::CURRENT)
}

/// Like [`decode`], but rejects versions later than `newest`.
pub fn decode_up_to<T: DeserializeOwned>(bytes: &[u8], newest: Version) -> Result<T, DecodeError> {
    decode_with_limit::<T, MAX_FRAME_DECODE_BYTES>(bytes, newest).and_then(reject_trailing_bytes)
}

/// Like [`decode`], but ignores trailing bytes, since a later release may append fields.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_with_limit::<T, MAX_FRAME_DECODE_BYTES>(bytes, Version::CURRENT).map(|(value, _)| value)
}

/// Decodes a site's own stored data, whose checksum has been verified.
pub fn decode_stored<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_with_limit::<T, MAX_STORED_DECODE_BYTES>(bytes, Version::CURRENT)
        .and_then(reject_trailing_bytes)
}

/// Decodes `bytes` within the allocation limit. Returns the value and the number of trailing bytes.
fn decode_with_limit<T: DeserializeOwned, const MAX_DECODE_BYTES: usize>(
    bytes: &[u8],
    newest: Version,
) -> Result<(T, usize), DecodeError> {
    let (found, body) = split_version(bytes);
    if !found.is_supported() || found > newest {
        return Err(DecodeError::Version { found, newest });
    }
    let config = config::standard().with_limit::<MAX_DECODE_BYTES>();
    let decoded = found.run_with_version(|| bincode::serde::decode_from_slice(body, config));
    let (value, consumed_length) =
        decoded.map_err(|error| DecodeError::Malformed(error.to_string()))?;
    Ok((value, body.len() - consumed_length))
}

fn reject_trailing_bytes<T>((value, trailing_count): (T, usize)) -> Result<T, DecodeError> {
    if trailing_count == 0 { Ok(value) } else { Err(DecodeError::Trailing(trailing_count)) }
}
