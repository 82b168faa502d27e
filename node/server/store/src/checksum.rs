//! The format of every stored value: its versioned encoding, followed by the CRC-32 of that
//! encoding.

use std::fmt::Display;

use hansa_model::codec::{self, DecodeError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::StoreError;

pub(crate) fn encode_checksummed(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = codec::encode(value);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Verifies and decodes `encoded`. `description` identifies the value in an error.
pub(crate) fn decode_checksummed<T: DeserializeOwned>(
    encoded: &[u8],
    description: impl Display,
) -> Result<T, StoreError> {
    match encoded.split_last_chunk() {
        Some((bytes, checksum)) if crc32fast::hash(bytes).to_le_bytes() == *checksum => {
            codec::decode_stored(bytes).map_err(|cause| match cause {
                DecodeError::Version { found, .. } => StoreError::Version(found),
                cause => StoreError::Corrupt(format!("{description}: {cause}")),
            })
        }
        _ => Err(StoreError::Corrupt(format!("{description} does not match its checksum"))),
    }
}

/// Verifies and decodes the value in the first column of `row`.
pub(crate) fn decode_checksummed_row<T: DeserializeOwned>(
    row: &rusqlite::Row,
    description: impl Display,
) -> Result<T, StoreError> {
    decode_checksummed(row.get_ref(0)?.as_blob().unwrap_or_default(), description)
}
