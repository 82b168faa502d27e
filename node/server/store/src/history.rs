//! The history tables: payloads, finished jobs, attempts, the audit log and verifier results.

use std::sync::Arc;

use hansa_model::{Digest, JobNumber, JobStatus, Payload, TimestampMs};
use hansa_site::{
    AccountingRecord, FinalStatus, JobScan, StatusQuery, StoreWrite, VerifierLogEntry,
};
use rusqlite::{Connection, Params, params};
use serde::de::DeserializeOwned;

use crate::checksum::{decode_checksummed_row, encode_checksummed};
use crate::error::StoreError;

/// The `task` column value of a job or a whole array.
const NO_TASK: i64 = -1;
/// The maximum number of rows per table that one call of [`prune_history`] examines.
const PRUNE_BATCH_SIZE: usize = 500;

fn execute_statement(db: &Connection, sql: &str, values: impl Params) -> Result<(), StoreError> {
    db.prepare_cached(sql)?.execute(values)?;
    Ok(())
}

/// Saturates `amount` to SQLite's signed integer range, so that no value makes a write fail.
fn to_sql_integer(amount: impl Into<u64>) -> i64 {
    amount.into().try_into().unwrap_or(i64::MAX)
}

pub(crate) fn apply_write(db: &Connection, write: &StoreWrite) -> Result<(), StoreError> {
    match write {
        StoreWrite::InsertPayload(digest, payload) => execute_statement(
            db,
            "INSERT OR IGNORE INTO payload VALUES (?, ?)",
            (digest.0, encode_checksummed(payload)),
        ),
        StoreWrite::DeletePayload(digest) => {
            execute_statement(db, "DELETE FROM payload WHERE digest = ?", [digest.0])
        }
        StoreWrite::FinishedJob(status) => write_job(db, status),
        StoreWrite::Accounting(record) => write_attempt(db, record),
        StoreWrite::Audit(entry) => {
            let values = (
                entry.timestamp.0,
                entry.operator.as_str(),
                &entry.action,
                encode_checksummed(entry),
            );
            execute_statement(db, "INSERT INTO action VALUES (?, ?, ?, ?)", values)
        }
        StoreWrite::VerifierLog(entry) => write_verifier_result(db, entry),
        StoreWrite::FinalStatus(status) => {
            let (origin, (epoch, serial)) =
                (&status.attempt.job.site, status.attempt.get_sort_key());
            let values = (
                origin.as_str(),
                to_sql_integer(epoch.0),
                to_sql_integer(serial),
                status.acknowledged_at.0,
                encode_checksummed(status),
            );
            execute_statement(db, "REPLACE INTO final_status VALUES (?, ?, ?, ?, ?)", values)
        }
    }
}

fn write_job(db: &Connection, job: &JobStatus) -> Result<(), StoreError> {
    let (spec, execution) = (&job.spec, job.execution.as_ref());
    let values = params![
        to_sql_integer(job.id.number),
        job.id.kind.get_task_index().map_or(NO_TASK, i64::from),
        job.id.to_string(),
        spec.name.as_str(),
        job.owner.to_string(),
        spec.queue.as_ref().map(|queue| queue.as_str()),
        spec.project.as_ref().map(|project| project.as_str()),
        spec.account.as_deref(),
        job.submitted_at.0,
        execution.and_then(|execution| execution.started_at).map(|time| time.0),
        job.finished_at.unwrap_or(job.modified_at).0,
        execution.map(|execution| execution.site.as_str()),
        job.exit_status,
        job.run_count,
        job.comment,
        encode_checksummed(job),
    ];
    execute_statement(
        db,
        "REPLACE INTO job VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        values,
    )
}

fn write_attempt(db: &Connection, record: &AccountingRecord) -> Result<(), StoreError> {
    let (attempt, class, request) = (&record.attempt, &record.class, &record.class.request);
    let blocked = record.blocked.unwrap_or_else(|| request.into());
    let values = params![
        attempt.job.site.as_str(),
        attempt.epoch.0.cast_signed(),
        attempt.serial.cast_signed(),
        attempt.job.to_string(),
        class.owner.to_string(),
        class.queue.as_str(),
        class.project.as_ref().map(|project| project.as_str()),
        record.exec_site.as_str(),
        record.submitted.map(|time| time.0),
        record.ended.0,
        to_sql_integer(blocked.ncpus),
        to_sql_integer(blocked.ngpus),
        to_sql_integer(blocked.mem.0),
        to_sql_integer(request.walltime.0),
        to_sql_integer(record.usage.walltime.0),
        to_sql_integer(record.usage.cpu_time.0),
        to_sql_integer(record.usage.peak_mem.0),
        record.exit_status,
        encode_checksummed(record),
    ];
    let sql =
        "REPLACE INTO attempt VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    execute_statement(db, sql, values)
}

/// Writes one row per reason, or a single row with an empty reason.
fn write_verifier_result(db: &Connection, entry: &VerifierLogEntry) -> Result<(), StoreError> {
    let result = match entry {
        VerifierLogEntry { rejected: true, .. } => "rejected",
        _ if entry.reasons.is_empty() => "accepted",
        _ => "corrected",
    };
    let reasons = entry.reasons.iter().map(|reason| reason.as_str());
    for reason in reasons.chain(entry.reasons.is_empty().then_some("")) {
        let values = (entry.timestamp.0, entry.user.as_str(), result, reason);
        execute_statement(db, "INSERT INTO verdict VALUES (?, ?, ?, ?)", values)?;
    }
    Ok(())
}

/// Runs `sql` and decodes the checksummed value in each row.
pub(crate) fn select_values<T: DeserializeOwned>(
    db: &Connection,
    description: &str,
    sql: &str,
    values: impl Params,
) -> Result<Vec<T>, StoreError> {
    db.prepare_cached(sql)?
        .query_and_then(values, |row| decode_checksummed_row(row, description))?
        .collect()
}

pub(crate) fn get_payload(
    db: &Connection,
    digest: &Digest,
) -> Result<Option<Arc<Payload>>, StoreError> {
    let sql = "SELECT sealed FROM payload WHERE digest = ?";
    Ok(select_values(db, "a job's script", sql, [digest.0])?.pop())
}

pub(crate) fn get_finished_job(
    db: &Connection,
    number: JobNumber,
    task: Option<u32>,
) -> Result<Option<JobStatus>, StoreError> {
    let sql = "SELECT sealed FROM job WHERE task = ? AND number = ?";
    Ok(select_values(
        db,
        "a finished job",
        sql,
        [task.map_or(NO_TASK, i64::from), to_sql_integer(number)],
    )?
    .pop())
}

pub(crate) fn scan_finished_jobs(
    db: &Connection,
    scan: JobScan,
) -> Result<Vec<JobStatus>, StoreError> {
    let sql = if scan.descending {
        "SELECT sealed FROM job WHERE task = ? AND number <= ? ORDER BY number DESC LIMIT ?"
    } else {
        "SELECT sealed FROM job WHERE task = ? AND number >= ? ORDER BY number LIMIT ?"
    };
    select_values(
        db,
        "a finished job",
        sql,
        [NO_TASK, to_sql_integer(scan.from), to_sql_integer(scan.limit as u64)],
    )
}

pub(crate) fn get_final_statuses(
    db: &Connection,
    query: &StatusQuery,
) -> Result<Vec<FinalStatus>, StoreError> {
    let sql = "SELECT sealed FROM final_status \
               WHERE origin = ? AND (epoch, serial) BETWEEN (?, ?) AND (?, ?) \
               ORDER BY epoch DESC, serial DESC LIMIT ?";
    let (first, last) = (query.range.first, query.range.last);
    let [first_epoch, first_serial, last_epoch, last_serial, limit] =
        [first.0.0, first.1, last.0.0, last.1, query.limit as u64].map(to_sql_integer);
    select_values(
        db,
        "a remote job's final status",
        sql,
        (query.origin.as_str(), first_epoch, first_serial, last_epoch, last_serial, limit),
    )
}

/// Deletes one batch of rows older than `before`. Rows are in insertion order, so no index on time
/// is needed.
pub(crate) fn prune_history(db: &Connection, before: TimestampMs) -> Result<bool, StoreError> {
    let mut deleted_count = 0;
    for sql in [
        "DELETE FROM job WHERE at < ? AND rowid IN (SELECT rowid FROM job ORDER BY 1 LIMIT ?)",
        "DELETE FROM attempt WHERE at < ? AND rowid IN (SELECT rowid FROM attempt ORDER BY 1 LIMIT ?)",
        "DELETE FROM final_status WHERE at < ? AND rowid IN (SELECT rowid FROM final_status ORDER BY 1 LIMIT ?)",
        "DELETE FROM action WHERE at < ? AND rowid IN (SELECT rowid FROM action ORDER BY 1 LIMIT ?)",
        "DELETE FROM verdict WHERE at < ? AND rowid IN (SELECT rowid FROM verdict ORDER BY 1 LIMIT ?)",
    ] {
        deleted_count += db.execute(sql, (before.0, PRUNE_BATCH_SIZE))?;
    }
    Ok(deleted_count > 0)
}
