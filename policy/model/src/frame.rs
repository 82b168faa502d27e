//! Message framing on a byte stream: a handshake header followed by frames.
//!
//! A frame is a little-endian `u32` length followed by that many bytes of [`codec`] data, which
//! include their format version. A stream that servers only relay therefore needs no version
//! negotiation.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{self, DecodeError, EncodeError, Version};
use crate::limits::MAX_FRAME_BYTES;

/// Handshake header for a peer of unknown release. Version 1 accepts no other header.
pub const HANDSHAKE_HEADER: [u8; 6] = encode_handshake(Version::FIRST);

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the remote endpoint does not use the Hansa protocol")]
    BadMagic,
    #[error("the remote endpoint uses protocol version {0}, and the local endpoint uses version {current}", current = Version::CURRENT)]
    Version(Version),
    #[error("a frame of {0} bytes exceeds the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    #[error("cannot send the message: {0}")]
    Encode(#[from] EncodeError),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub const fn encode_handshake(version: Version) -> [u8; 6] {
    let [low, high] = version.0.to_le_bytes();
    [b'H', b'N', b'S', b'A', low, high]
}

/// Returns the version in a handshake header, if this program supports it.
pub fn parse_handshake(header: [u8; 6]) -> Result<Version, FrameError> {
    let [b'H', b'N', b'S', b'A', low, high] = header else { return Err(FrameError::BadMagic) };
    let version = Version(u16::from_le_bytes([low, high]));
    if version.is_supported() { Ok(version) } else { Err(FrameError::Version(version)) }
}

/// Appends `message` to `bytes` as one frame, in the oldest version that can represent it.
pub fn append_frame<T: Serialize>(message: &T, bytes: &mut Vec<u8>) -> Result<(), FrameError> {
    let start = bytes.len();
    bytes.extend([0; 4]);
    codec::encode_into(message, bytes);
    write_length(start, bytes)
}

/// Appends `message` to `bytes` as one frame, encoded in exactly `version`.
pub fn append_frame_in_version<T: Serialize>(
    message: &T,
    version: Version,
    bytes: &mut Vec<u8>,
) -> Result<(), FrameError> {
    let start = bytes.len();
    bytes.extend([0; 4]);
    codec::encode_version_into(message, version, bytes).inspect_err(|_| bytes.truncate(start))?;
    write_length(start, bytes)
}

fn write_length(start: usize, bytes: &mut Vec<u8>) -> Result<(), FrameError> {
    let length = bytes.len() - start - 4;
    if length > MAX_FRAME_BYTES {
        bytes.truncate(start);
        return Err(FrameError::TooLarge(length));
    }
    bytes[start..start + 4].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(())
}

pub fn write_frame(mut writer: impl Write, message: &impl Serialize) -> Result<(), FrameError> {
    let mut bytes = Vec::new();
    append_frame(message, &mut bytes)?;
    Ok(writer.write_all(&bytes)?)
}

/// Returns the body length in a frame header, validated before any allocation.
pub fn parse_length(header: [u8; 4]) -> Result<usize, FrameError> {
    let length = u32::from_le_bytes(header) as usize;
    if length > MAX_FRAME_BYTES { Err(FrameError::TooLarge(length)) } else { Ok(length) }
}

pub fn read_frame<T: DeserializeOwned>(reader: &mut impl Read) -> Result<T, FrameError> {
    Ok(codec::decode(&read_body(reader)?)?)
}

/// Reads one frame and returns its body, without the length prefix.
pub fn read_body(reader: &mut impl Read) -> Result<Vec<u8>, FrameError> {
    let mut header = [0; 4];
    reader.read_exact(&mut header)?;
    let mut body = vec![0; parse_length(header)?];
    reader.read_exact(&mut body)?;
    Ok(body)
}
