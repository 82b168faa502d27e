//! The progress, report and error types of a transfer.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

use hansa_model::escape_controls;
use hansa_model::frame::FrameError;
use serde::{Deserialize, Serialize};

/// The maximum number of failures listed in a report. Further ones are only counted.
const MAX_LISTED_FAILURES: usize = 100;
/// The maximum length of a failure's path, and of its cause.
const MAX_TEXT_CHARS: usize = 4096;

/// Transfer progress, in bytes of file content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferProgress {
    pub transferred: u64,
    pub total: u64,
    /// The part of `transferred` that an earlier try had already transferred.
    pub resumed: u64,
}

/// The receiver's report of a transfer that ran to completion. Both ends return the same report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferReport {
    /// The number of regular files that are now durable at their destinations.
    pub file_count: u64,
    /// The total size of the files counted in `file_count`.
    pub total_bytes: u64,
    /// The number of bytes that did not have to be resent.
    pub resumed_bytes: u64,
    pub failures: Vec<FileError>,
    /// The number of failures, including those not listed in `failures`.
    pub failure_count: u64,
    failed_items: BTreeSet<usize>,
}

/// A path that could not be read or written. Other paths are still transferred.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileError {
    /// The index in the lists of sources and destinations.
    pub item_index: usize,
    /// The path at the end where the error occurred.
    pub path: String,
    pub cause: String,
}

/// Why a transfer did not run to completion.
#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the connection failed: {0}")]
    Connection(#[from] io::Error),
    #[error("{0:?} failed its checksum after transfer")]
    ChecksumMismatch(PathBuf),
    #[error("an earlier try is still writing {0:?}")]
    Busy(PathBuf),
    #[error("the peer violated the transfer protocol: {0}")]
    Protocol(String),
}

impl TransferReport {
    pub fn is_complete(&self) -> bool {
        self.failure_count == 0
    }

    /// Whether everything sent for `item_index` is durable, so that its source may be deleted.
    pub fn is_delivered(&self, item_index: usize) -> bool {
        !self.failed_items.contains(&item_index)
    }

    /// Returns a one-line message for the job's owner, if anything failed.
    pub fn format_error_summary(&self) -> Option<String> {
        let first = self.failures.first()?;
        Some(match self.failure_count {
            0 | 1 => first.to_string(),
            count => format!("{first} (and {} more)", count - 1),
        })
    }

    /// Adds `item_index` to `failed_items` without incrementing `failure_count`.
    pub(crate) fn mark_undelivered(&mut self, item_index: usize) {
        self.failed_items.insert(item_index);
    }

    pub(crate) fn add_failure(&mut self, file_error: FileError) {
        self.failure_count += 1;
        self.failed_items.insert(file_error.item_index);
        if self.failures.len() < MAX_LISTED_FAILURES {
            let truncate = |text: String| text.chars().take(MAX_TEXT_CHARS).collect();
            let FileError { item_index, path, cause } = file_error;
            self.failures.push(FileError {
                item_index,
                path: truncate(path),
                cause: truncate(cause),
            });
        }
    }
}

impl FileError {
    pub(crate) fn new(item_index: usize, path: &Path, cause: impl Display) -> Self {
        Self { item_index, path: path.display().to_string(), cause: cause.to_string() }
    }
}

impl Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", escape_controls(&self.path), escape_controls(&self.cause))
    }
}

impl CopyError {
    /// Whether a retry on a new stream may succeed.
    pub fn is_transient(&self) -> bool {
        !matches!(self, Self::Protocol(_))
    }

    pub(crate) fn from_protocol_violation(message: &str) -> Self {
        Self::Protocol(message.to_owned())
    }
}

impl From<FrameError> for CopyError {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Io(error) => Self::Connection(error),
            other => Self::Protocol(other.to_string()),
        }
    }
}
