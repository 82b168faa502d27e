//! Accounting queries. Each is restricted to `owner`, or covers all users if that is `None`.

use hansa_api::{AttemptRow, TimeRange, UsageKey, UsageRow};
use hansa_model::{ByteSize, DurationMs, TimestampMs, UserId};
use hansa_replica::ReplicaStorageError;
use rusqlite::Row;

use crate::StoreReader;

/// The maximum number of attempts in one page.
const PAGE_SIZE: u32 = 20_000;

impl StoreReader {
    pub fn query_usage(
        &self,
        period: TimeRange,
        owner: Option<&UserId>,
    ) -> Result<Vec<UsageRow>, ReplicaStorageError> {
        let sql = "SELECT owner, project, queue, origin, exec_site, count(*),
                total(walltime / 3600000.0 * ncpus), total(walltime / 3600000.0 * ngpus),
                total(cpu_time / 3600000.0)
            FROM attempt WHERE at >= ?1 AND at < ?2 AND (?3 IS NULL OR owner = ?3)
            GROUP BY 1, 2, 3, 4, 5";
        self.with_connection(|db| {
            let values = (period.since.0, period.until.0, owner.map(UserId::to_string));
            let mut select = db.prepare(sql)?;
            let rows = select.query_map(values, |row| {
                Ok(UsageRow {
                    key: read_usage_key(row)?,
                    attempt_count: row.get(5)?,
                    cpu_hours: row.get(6)?,
                    gpu_hours: row.get(7)?,
                    used_cpu_hours: row.get(8)?,
                })
            })?;
            Ok(rows.collect::<Result<_, _>>()?)
        })
    }

    /// Returns the next page of attempts after position `after`. The page is empty once all have
    /// been read.
    pub fn list_attempt_rows(
        &self,
        period: TimeRange,
        owner: Option<&UserId>,
        after: u64,
    ) -> Result<Vec<AttemptRow>, ReplicaStorageError> {
        let sql = "SELECT owner, project, queue, origin, exec_site, rowid, submitted, at, ncpus,
                mem, walltime_asked, walltime, cpu_time, peak_mem, exit_status
            FROM attempt WHERE at >= ?1 AND at < ?2 AND (?3 IS NULL OR owner = ?3) AND rowid > ?4
            ORDER BY rowid LIMIT ?5";
        self.with_connection(|db| {
            let (owner, after) = (owner.map(UserId::to_string), after.min(i64::MAX as u64));
            let mut select = db.prepare(sql)?;
            let rows = select.query_map(
                (period.since.0, period.until.0, owner, after, PAGE_SIZE),
                |row| {
                    Ok(AttemptRow {
                        key: read_usage_key(row)?,
                        position: row.get(5)?,
                        submitted_at: row.get::<_, Option<i64>>(6)?.map(TimestampMs),
                        ended_at: TimestampMs(row.get(7)?),
                        ncpus: row.get(8)?,
                        mem: ByteSize(row.get(9)?),
                        requested_walltime: DurationMs(row.get(10)?),
                        walltime: DurationMs(row.get(11)?),
                        cpu_time: DurationMs(row.get(12)?),
                        peak_mem: ByteSize(row.get(13)?),
                        exit_status: row.get(14)?,
                    })
                },
            )?;
            Ok(rows.collect::<Result<_, _>>()?)
        })
    }
}

fn read_usage_key(row: &Row<'_>) -> rusqlite::Result<UsageKey> {
    let (owner, project, queue, origin, exec_site) = row.try_into()?;
    Ok(UsageKey { owner, project, queue, origin, exec_site })
}
