//! Errors in job options, with their source location.

use std::fmt;

use hansa_model::{RequestError, ValueError};

use crate::SourceLine;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    /// The script line, or `None` for an error in the command line or in the job as a whole.
    pub line: Option<SourceLine>,
    pub cause: ErrorKind,
}

/// Error category. PBS uses a different exit code for each.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ErrorKind {
    /// An unknown option, or an invalid value for an option.
    #[error("{0}")]
    Usage(String),
    /// An error that a PBS server would return, such as an invalid resource value.
    #[error(transparent)]
    Rejected(Box<RequestError>),
    /// The options are valid, but the script or the environment is not.
    #[error("{0}")]
    Input(String),
}

impl ErrorKind {
    pub(crate) fn from_illegal_value(option: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self::Usage(format!("illegal {option} value: {reason}"))
    }

    pub(crate) fn from_unsupported_option(option: impl fmt::Display, feature: &str) -> Self {
        Self::Usage(format!("{option} is not supported: Hansa has no {feature}"))
    }

    pub(crate) fn from_invalid_resource(name: &str, reason: impl ToString) -> Self {
        RequestError::from_invalid_value(format!("Resource_List.{name}"), reason).into()
    }

    pub(crate) fn with_line(self, line: &SourceLine) -> Error {
        Error { line: Some(line.clone()), cause: self }
    }
}

impl From<RequestError> for ErrorKind {
    fn from(error: RequestError) -> Self {
        Self::Rejected(Box::new(error))
    }
}

impl From<ValueError> for ErrorKind {
    fn from(error: ValueError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl From<ErrorKind> for Error {
    fn from(cause: ErrorKind) -> Self {
        Self { line: None, cause }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.line, &self.cause) {
            (None, cause) => write!(f, "{cause}"),
            (Some(SourceLine { number, text }), ErrorKind::Usage(cause)) => {
                write!(f, "directive error: {text} (line {number}: {cause})")
            }
            (Some(SourceLine { number, text }), cause) => {
                write!(f, "{cause} (line {number}: {text})")
            }
        }
    }
}
