//! The tables of the Raft log and the Raft metadata.

use hansa_replica::{LogEntry, RaftMetadata};
use rusqlite::Connection;

use crate::checksum::{decode_checksummed_row, encode_checksummed};
use crate::error::StoreError;

/// The maximum number of compacted entries that one write deletes, which bounds its latency.
const COMPACTION_BATCH_SIZE: u64 = 32;

/// Returns the Raft metadata and the database's total write count.
pub(crate) fn read_metadata(db: &Connection) -> Result<(RaftMetadata, u64), StoreError> {
    db.query_row_and_then("SELECT sealed FROM ledger", [], |row| {
        decode_checksummed_row(row, "the Raft metadata")
    })
}

pub(crate) fn write_metadata(
    db: &Connection,
    metadata: &RaftMetadata,
    write_count: u64,
) -> Result<(), StoreError> {
    db.prepare_cached("REPLACE INTO ledger VALUES (1, ?)")?
        .execute([encode_checksummed(&(metadata, write_count))])?;
    Ok(())
}

pub(crate) fn append_entries(db: &Connection, entries: &[LogEntry]) -> Result<(), StoreError> {
    let Some(first) = entries.first() else { return Ok(()) };
    db.prepare_cached("DELETE FROM log WHERE position >= ?")?.execute([first.id.index])?;
    let mut insert = db.prepare_cached("INSERT INTO log VALUES (?, ?)")?;
    for entry in entries {
        insert.execute((entry.id.index, encode_checksummed(entry)))?;
    }
    Ok(())
}

/// Deletes one batch of the entries up to `index`. Returns whether any were deleted.
pub(crate) fn compact_entries(db: &Connection, index: u64) -> Result<bool, StoreError> {
    let sql = "DELETE FROM log WHERE position <= min(?, (SELECT min(position) FROM log) + ? - 1)";
    Ok(db.prepare_cached(sql)?.execute([index, COMPACTION_BATCH_SIZE])? > 0)
}

pub(crate) fn read_entries(
    db: &Connection,
    index: u64,
    max_bytes: usize,
) -> Result<Vec<LogEntry>, StoreError> {
    let sql = "SELECT sealed FROM log WHERE position >= ? ORDER BY position";
    let mut select = db.prepare_cached(sql)?;
    let mut rows = select.query([index])?;
    let (mut entries, mut byte_count) = (Vec::new(), 0);
    while byte_count <= max_bytes
        && let Some(row) = rows.next()?
    {
        let position = index + entries.len() as u64;
        let entry: LogEntry =
            decode_checksummed_row(row, format_args!("entry {position} of the log"))?;
        byte_count += entry.data.len();
        entries.push(entry);
    }
    Ok(entries)
}
