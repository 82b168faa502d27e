//! Converts SQLite and filesystem errors into storage errors that include the path.

use std::io;
use std::path::Path;

use hansa_model::Version;
use hansa_replica::ReplicaStorageError;
use rusqlite::ErrorCode;

pub(crate) enum StoreError {
    Io(io::Error),
    Sql(rusqlite::Error),
    Corrupt(String),
    Version(Version),
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::Error::{InvalidColumnType, QueryReturnedNoRows};
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Corrupt(error.to_string())
            }
            _ if matches!(error, InvalidColumnType(..) | QueryReturnedNoRows) => {
                Self::Corrupt(error.to_string())
            }
            _ => Self::Sql(error),
        }
    }
}

/// Runs `operation` and adds `path` to its error.
pub(crate) fn with_path_context<T>(
    path: &Path,
    operation: impl FnOnce() -> Result<T, StoreError>,
) -> Result<T, ReplicaStorageError> {
    operation().map_err(|error| {
        let location = path.display().to_string();
        match error {
            StoreError::Io(cause) => {
                ReplicaStorageError::Failed { location, cause: cause.to_string() }
            }
            StoreError::Sql(cause) => {
                ReplicaStorageError::Failed { location, cause: cause.to_string() }
            }
            StoreError::Corrupt(cause) => ReplicaStorageError::from_corruption(location, cause),
            StoreError::Version(found) => ReplicaStorageError::Version { location, found },
        }
    })
}

pub(crate) fn check_version(found: Version) -> Result<(), StoreError> {
    if found.is_supported() { Ok(()) } else { Err(StoreError::Version(found)) }
}
