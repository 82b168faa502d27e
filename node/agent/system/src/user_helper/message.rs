//! The messages that a user helper sends to its parent.

use std::io;
use std::path::Path;

use hansa_model::RequestError;
use hansa_model::{TransferProgress, frame};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum HelperMessage {
    Progress(TransferProgress),
    /// The log file was opened, or a checkpoint was found.
    Opened,
    Done(Result<(), TransferError>),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum TransferError {
    /// A retry may succeed.
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
}

impl TransferError {
    pub fn with_path_context(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Permanent(format!("{}: {error}", path.display()))
    }
}

pub(super) fn send_helper_message(message: &HelperMessage) {
    let mut stdout = io::stdout().lock();
    let _ = frame::write_frame(&mut stdout, message).map(|()| io::Write::flush(&mut stdout));
}

impl From<TransferError> for RequestError {
    fn from(transfer_error: TransferError) -> Self {
        match transfer_error {
            TransferError::Transient(cause) => {
                Self::from_unreachable(format!("the other end of the copy ({cause})"))
            }
            TransferError::Permanent(cause) => Self::Conflict(cause),
        }
    }
}

impl From<RequestError> for TransferError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Unreachable(_) | RequestError::NoLeader => {
                Self::Transient(error.to_string())
            }
            _ => Self::Permanent(error.to_string()),
        }
    }
}
