//! Access to a store from other threads and processes. Every call blocks its caller, but never the
//! replica.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hansa_api::{AuditEntry, VerifierResultCount};
use hansa_model::policy::PolicySource;
use hansa_model::{Digest, TimestampMs};
use hansa_replica::{ReplicaStorageError, SavedSnapshot, StoredSnapshot};
use hansa_site::AccountingRecord;
use rusqlite::{Connection, OpenFlags};

use crate::checksum::decode_checksummed_row;
use crate::error::{StoreError, check_version, with_path_context};
use crate::files::{self, DATABASE_FILE};
use crate::store::read_user_version;
use crate::{archive, history};

#[derive(Clone, Debug)]
pub struct StoreReader {
    directory: PathBuf,
}

impl StoreReader {
    /// Opens the store in `directory`, whether or not a server is using it.
    pub fn open(directory: &Path) -> Self {
        Self { directory: directory.to_owned() }
    }

    pub fn save_snapshot(
        &self,
        stored_snapshot: StoredSnapshot,
    ) -> Result<SavedSnapshot, ReplicaStorageError> {
        files::save_snapshot(&self.directory, &stored_snapshot)
            .map(|()| SavedSnapshot::from(&stored_snapshot))
    }

    /// Writes a [`StoreArchive`](crate::StoreArchive) of the current contents and `attachment` to
    /// `writer`.
    pub fn export_archive(
        &self,
        attachment: &[u8],
        writer: &mut impl Write,
    ) -> Result<(), ReplicaStorageError> {
        self.with_connection(|db| archive::export_archive(&self.directory, db, attachment, writer))
    }

    /// Returns the audit entries from `since` on, oldest first, without their policies.
    pub fn list_audit_entries(
        &self,
        since: TimestampMs,
    ) -> Result<Vec<AuditEntry>, ReplicaStorageError> {
        let sql = "SELECT sealed FROM action WHERE at >= ? ORDER BY rowid";
        self.with_connection(|db| {
            let mut select = db.prepare(sql)?;
            let entries = select.query_and_then([since.0], |row| {
                Ok(AuditEntry { policy: None, ..decode_checksummed_row(row, "an audit entry")? })
            })?;
            entries.collect()
        })
    }

    /// Returns the distinct policies in the audit log whose digest starts with `prefix`.
    pub fn find_audit_policies(
        &self,
        prefix: &str,
    ) -> Result<BTreeMap<Digest, PolicySource>, ReplicaStorageError> {
        let sql = "SELECT sealed FROM action WHERE instr(action, 'policy ' || ?) > 0";
        let entries: Vec<AuditEntry> =
            self.with_connection(|db| history::select_values(db, "an audit entry", sql, [prefix]))?;
        let policies = entries.into_iter().filter_map(|entry| entry.policy);
        Ok(policies.map(|policy| (Digest::from_value(&policy), policy)).collect())
    }

    pub fn count_verifier_results(&self) -> Result<Vec<VerifierResultCount>, ReplicaStorageError> {
        self.with_connection(|db| {
            let mut select = db.prepare("SELECT * FROM verdicts ORDER BY 1, 2, 3")?;
            let counts = select.query_map([], |row| {
                let (month, result, reason, count) = row.try_into()?;
                Ok(VerifierResultCount { month, result, reason, count })
            })?;
            Ok(counts.collect::<Result<_, _>>()?)
        })
    }

    /// Calls `visit` on each attempt that ended at or after `since`, in insertion order.
    pub fn visit_attempts(
        &self,
        since: TimestampMs,
        mut visit: impl FnMut(AccountingRecord),
    ) -> Result<(), ReplicaStorageError> {
        self.with_connection(|db| {
            let mut select =
                db.prepare("SELECT sealed FROM attempt WHERE at >= ? ORDER BY rowid")?;
            let mut attempts = select
                .query_and_then([since.0], |row| decode_checksummed_row(row, "an attempt"))?;
            attempts.try_for_each(|record| record.map(&mut visit))
        })
    }

    pub(crate) fn with_connection<T>(
        &self,
        operation: impl FnOnce(&Connection) -> Result<T, StoreError>,
    ) -> Result<T, ReplicaStorageError> {
        with_path_context(&self.directory, || {
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let db = Connection::open_with_flags(self.directory.join(DATABASE_FILE), flags)?;
            db.busy_timeout(Duration::from_secs(5))?;
            check_version(read_user_version(&db)?)?;
            operation(&db)
        })
    }
}
