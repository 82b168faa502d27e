//! Verifier results: messages for the user, and reason codes for the site's statistics.

use hansa_model::{RequestError, Text, UserId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Correction {
    pub reason: Text,
    pub message: String,
    /// Whether the correction is routine, such as a site-wide default. It is then not shown and
    /// does not make the verdict "corrected".
    pub is_quiet: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}")]
pub struct Rejection {
    pub reason: Text,
    pub error: RequestError,
}

impl Correction {
    pub(crate) fn new_reported(reason: &'static str, message: String) -> Self {
        Self { reason: Text::new_static(reason), message, is_quiet: false }
    }
}

/// Why a site does not run a remote job as requested.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RemoteJobError {
    #[error("no rule maps {0} to an account")]
    UnmappedOwner(UserId),
    #[error("the job specifies no walltime or no memory")]
    UnboundedRequest,
    /// Omits the PBS prefix, because this message is embedded in a pending reason.
    #[error("{}", .0.format_cause())]
    Rejected(Box<Rejection>),
    #[error(
        "the site's verifier would set {field} to {value}, and a remote job's request is never changed"
    )]
    ModifiedByScript { field: &'static str, value: String },
}

impl From<Rejection> for RemoteJobError {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(Box::new(rejection))
    }
}

impl Rejection {
    pub(crate) fn new(reason: &str, error: RequestError) -> Self {
        Self { reason: reason.into(), error }
    }

    pub(crate) fn new_rejected(reason: &str, cause: String) -> Self {
        Self::new(reason, RequestError::Rejected(cause))
    }

    pub(crate) fn new_unauthorized(reason: &str, cause: String) -> Self {
        Self::new(reason, RequestError::Unauthorized(cause))
    }

    /// Returns the message without its PBS prefix, for embedding in another message.
    pub(crate) fn format_cause(&self) -> String {
        match &self.error {
            RequestError::Rejected(cause) | RequestError::Unauthorized(cause) => cause.clone(),
            other => other.to_string(),
        }
    }
}

/// Formats `names` as "a, b or c", for a message that lists the valid values.
pub(crate) fn format_choices<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    const MAX_LISTED_NAMES: usize = 12;
    let mut names: Vec<_> =
        names.into_iter().take(MAX_LISTED_NAMES + 1).map(|name| name.to_string()).collect();
    let last = if names.len() > MAX_LISTED_NAMES {
        names.pop().and(Some("others".into()))
    } else {
        names.pop()
    };
    match last {
        None => "none".into(),
        Some(only) if names.is_empty() => only,
        Some(last) => format!("{} or {last}", names.join(", ")),
    }
}
