//! Files of checksummed records: the journal, and the small files that are replaced whole.
//!
//! ```text
//! "HNSJ" version:u16 ( length:u32 crc(length):u32 crc(body):u32 body )* zeros
//! ```
//!
//! `version` is the newest that a body in the file may have. Each body states its own.
//!
//! The journal is written into space that was filled with zeros ahead of time, so a sync changes no
//! metadata and does not wait for the file system's own journal, which jobs keep busy.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hansa_agent_core::JournalRecord;
use hansa_model::{Version, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 4] = b"HNSJ";
const HEADER_BYTES: usize = 12;
/// Space preallocated for appends after each compaction.
const PREALLOCATED_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error("{0}: {1}")]
    Io(PathBuf, io::Error),
    #[error(
        "{0} has format version {1}, and this agent reads versions 1 to {current}",
        current = Version::CURRENT
    )]
    Version(PathBuf, Version),
    #[error("{0} is corrupt at byte {1}")]
    Corrupt(PathBuf, usize),
}

/// The records of one append.
#[derive(Serialize, Deserialize)]
struct JournalBatch {
    /// The journal was synced up to `synced_offset` when this batch was appended.
    synced_offset: usize,
    records: Vec<JournalRecord>,
}

#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    file: File,
    end_offset: usize,
    synced_offset: usize,
    capacity: usize,
}

impl Journal {
    /// Reads all records, dropping a tail torn by a crash. Corruption in synced records is an
    /// error.
    pub fn read_records(path: &Path) -> Result<Vec<JournalRecord>, JournalError> {
        let Some((bytes, start)) = read_versioned_file(path)? else { return Ok(Vec::new()) };
        let (mut records, mut end) = (Vec::new(), start);
        while let Some((batch, next)) = decode_entry::<JournalBatch>(&bytes, end) {
            records.extend(batch.records);
            end = next;
        }
        let was_synced = |offset| {
            decode_entry::<JournalBatch>(&bytes, offset)
                .is_some_and(|entry| entry.0.synced_offset > end)
        };
        let last_nonzero_offset = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
        if end == start || (end..last_nonzero_offset).any(was_synced) {
            return Err(JournalError::Corrupt(path.into(), end));
        }
        Ok(records)
    }

    /// Atomically and durably replaces the file at `path` with a journal of `records`.
    pub fn create(path: &Path, records: Vec<JournalRecord>) -> Result<Self, JournalError> {
        let mut bytes = encode_file(&JournalBatch { synced_offset: 0, records }, Version::CURRENT);
        let end_offset = bytes.len();
        bytes.resize(2 * end_offset + PREALLOCATED_BYTES, 0);
        let file = replace_file(path, &bytes)?;
        Ok(Self {
            path: path.into(),
            file,
            end_offset,
            synced_offset: end_offset,
            capacity: bytes.len(),
        })
    }

    pub fn append_records(
        &mut self,
        records: Vec<JournalRecord>,
        needs_sync: bool,
    ) -> Result<(), JournalError> {
        let to_error = |error| JournalError::Io(self.path.clone(), error);
        if !records.is_empty() {
            let bytes = encode_entry(&JournalBatch { synced_offset: self.synced_offset, records });
            self.file.write_all_at(&bytes, self.end_offset as u64).map_err(to_error)?;
            self.end_offset += bytes.len();
        }
        if needs_sync && self.synced_offset < self.end_offset {
            self.file.sync_data().map_err(to_error)?;
            self.synced_offset = self.end_offset;
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.end_offset >= self.capacity
    }
}

/// Durably replaces a single-value file, using the oldest possible format version because an older
/// supervisor may read it.
pub fn save_value(path: &Path, value: &impl Serialize) -> Result<(), JournalError> {
    replace_file(path, &encode_file(value, codec::get_required_version(value))).map(drop)
}

pub fn load_value<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, JournalError> {
    let Some((bytes, start)) = read_versioned_file(path)? else { return Ok(None) };
    let (value, _) =
        decode_entry(&bytes, start).ok_or(JournalError::Corrupt(path.into(), start))?;
    Ok(Some(value))
}

fn encode_file(value: &impl Serialize, version: Version) -> Vec<u8> {
    [&MAGIC[..], &version.0.to_le_bytes(), &encode_entry(value)].concat()
}

fn encode_entry(value: &impl Serialize) -> Vec<u8> {
    let body = codec::encode(value);
    let length = (body.len() as u32).to_le_bytes();
    let [length_crc, body_crc] =
        [&length[..], &body].map(|bytes| crc32fast::hash(bytes).to_le_bytes());
    [&length[..], &length_crc, &body_crc, &body].concat()
}

/// Returns the value at `offset` and the offset of the next entry, if the entry is complete and its
/// checksums match.
fn decode_entry<T: DeserializeOwned>(bytes: &[u8], offset: usize) -> Option<(T, usize)> {
    let (header, rest) = bytes.get(offset..)?.split_at_checked(HEADER_BYTES)?;
    let [length, length_crc, body_crc] = header.as_chunks::<4>().0 else { return None };
    let crc_matches = |part: &[u8], crc: &[u8; 4]| crc32fast::hash(part).to_le_bytes() == *crc;
    let body = rest.get(..u32::from_le_bytes(*length) as usize)?;
    if !crc_matches(length, length_crc) || !crc_matches(body, body_crc) {
        return None;
    }
    Some((codec::decode_stored(body).ok()?, offset + HEADER_BYTES + body.len()))
}

/// Returns the file's bytes and the offset of its first entry, or `None` if it does not exist.
fn read_versioned_file(path: &Path) -> Result<Option<(Vec<u8>, usize)>, JournalError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result.map_err(|error| JournalError::Io(path.into(), error))?,
    };
    let version = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
    match version.map(|bytes| Version(u16::from_le_bytes(*bytes))) {
        Some(version) if version.is_supported() => Ok(Some((bytes, MAGIC.len() + 2))),
        Some(other) => Err(JournalError::Version(path.into(), other)),
        None => Err(JournalError::Corrupt(path.into(), 0)),
    }
}

fn replace_file(path: &Path, bytes: &[u8]) -> Result<File, JournalError> {
    let write = || {
        let temporary_path = path.with_added_extension("new");
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&temporary_path)?;
        // One large write would be cached in large folios, and each later sync would write a whole
        // folio.
        bytes.chunks(4096).try_for_each(|page| file.write_all(page))?;
        file.sync_all()?;
        fs::rename(temporary_path, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()?;
        Ok(file)
    };
    write().map_err(|error| JournalError::Io(path.into(), error))
}

#[cfg(test)]
mod tests {
    use hansa_model::{Epoch, LaunchId};

    use super::*;

    fn create_record(serial: u64) -> JournalRecord {
        JournalRecord::ExitAcknowledged(LaunchId { epoch: Epoch(1), serial })
    }

    /// Writes a journal of records 0 to 3, of which 0 and 1 are synced. Returns its bytes and each
    /// record's end offset.
    fn create_sample_journal(path: &Path) -> (Vec<u8>, Vec<usize>) {
        let mut journal = Journal::create(path, vec![create_record(0)]).unwrap();
        let mut end_offsets = vec![journal.end_offset];
        for (serial, needs_sync) in [(1, true), (2, false), (3, false)] {
            journal.append_records(vec![create_record(serial)], needs_sync).unwrap();
            end_offsets.push(journal.end_offset);
        }
        (fs::read(path).unwrap()[..journal.end_offset + 64].to_vec(), end_offsets)
    }

    #[test]
    fn read_drops_torn_tail_and_rejects_corrupt_synced_records() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let (bytes, end_offsets) = create_sample_journal(&path);
        assert_eq!(Journal::read_records(&path).unwrap(), [0, 1, 2, 3].map(create_record));
        for offset in 0..end_offsets[3] {
            let mut corrupted = bytes.clone();
            corrupted[offset] ^= 0x40;
            fs::write(&path, corrupted).unwrap();
            let intact_count = end_offsets.iter().filter(|&&end| end <= offset).count() as u64;
            match Journal::read_records(&path) {
                Ok(records) => {
                    assert!(intact_count >= 2, "byte {offset} was synced");
                    assert_eq!(records, (0..intact_count).map(create_record).collect::<Vec<_>>());
                }
                Err(error) => assert!(intact_count < 2, "byte {offset}: {error}"),
            }
        }
    }

    #[test]
    fn version_error_includes_found_and_supported_versions() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        fs::write(&path, b"HNSJ\x63\x00").unwrap();
        let error = Journal::read_records(&path).unwrap_err().to_string();
        assert!(error.contains("version 99") && error.ends_with(&Version::CURRENT.to_string()));
    }

    #[test]
    fn batch_format_matches_golden_file() {
        hansa_golden::check_format::<JournalBatch>("agent-journal");
    }
}
