//! Error messages and exit codes of the PBS commands.

use std::io;

use hansa_directives::ErrorKind;
use hansa_model::{RequestError, SiteName, ValueError};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    /// A usage error. The command's usage synopsis is printed after the message.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Options(hansa_directives::Error),
    #[error(transparent)]
    Rejected(RequestError),
    #[error(transparent)]
    Client(hansa_client::ClientError),
    #[error(transparent)]
    OtherSite(#[from] OtherSiteError),
    #[error("{text}")]
    Other { text: String, code: u8 },
}

/// An operand names a site other than the one that the command is connected to.
#[derive(Debug, thiserror::Error)]
pub enum OtherSiteError {
    #[error(
        "destination {server} is another site: a job's origin cannot change, regardless of where it runs"
    )]
    Destination { server: String },
    #[error("{operand} is not a reservation of {local_site}: run the command at site {site}")]
    Reservation { operand: String, local_site: SiteName, site: String },
}

const PBS_ERROR_INVALID_REQUEST: u32 = 15004;
const PBS_ERROR_UNAUTHORIZED: u32 = 15007;
const PBS_ERROR_NO_CONNECTION: u32 = 15010;
const PBS_ERROR_JOB_FINISHED: u32 = 15139;

impl CommandError {
    pub fn from_usage_message(text: impl ToString) -> Self {
        Self::Usage(text.to_string())
    }

    pub fn from_message(text: impl ToString) -> Self {
        Self::Other { text: text.to_string(), code: 1 }
    }

    /// Creates a "job has finished" error with a command-specific message.
    pub fn from_finished_job_message(text: String) -> Self {
        Self::Other { text, code: PBS_ERROR_JOB_FINISHED as u8 }
    }

    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Client(hansa_client::ClientError::Unreachable { .. }))
    }

    /// Returns the exit code. For a rejected request it is the PBS error number modulo 256.
    pub fn get_exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::Options(error) => match &error.cause {
                ErrorKind::Rejected(error) => get_pbs_error_number(error) as u8,
                ErrorKind::Usage(_) | ErrorKind::Input(_) => 1,
            },
            Self::Rejected(error) => get_pbs_error_number(error) as u8,
            Self::Client(hansa_client::ClientError::Io { .. }) => 1,
            Self::Client(hansa_client::ClientError::Stream(_)) | Self::OtherSite(_) => {
                PBS_ERROR_INVALID_REQUEST as u8
            }
            Self::Client(hansa_client::ClientError::FilesNotShared(_)) => {
                PBS_ERROR_UNAUTHORIZED as u8
            }
            Self::Client(_) => PBS_ERROR_NO_CONNECTION as u8,
            Self::Other { code, .. } => *code,
        }
    }
}

fn get_pbs_error_number(error: &RequestError) -> u32 {
    match error {
        RequestError::UnknownJob(_) | RequestError::UnknownSite(_) => 15001,
        RequestError::Conflict(_) | RequestError::BadPolicy(_) | RequestError::RateLimited(_) => {
            PBS_ERROR_INVALID_REQUEST
        }
        RequestError::Unauthorized(_) | RequestError::FileProofRequired(_) => {
            PBS_ERROR_UNAUTHORIZED
        }
        RequestError::Unreachable(_) | RequestError::NoLeader => PBS_ERROR_NO_CONNECTION,
        RequestError::BadValue { .. } | RequestError::TooLarge { .. } => 15014,
        RequestError::Running { .. } => 15015,
        RequestError::WrongState(_) => 15016,
        RequestError::UnknownQueue(_) => 15018,
        RequestError::NotRerunnable(_) => 15030,
        RequestError::UnknownResource(_) => 15035,
        RequestError::Rejected(_) | RequestError::CanNeverRun(_) => 15036,
        RequestError::BadDependency(_) => 15042,
        RequestError::UnknownNode(_) => 15062,
        RequestError::UnknownReservation(_) => 15083,
        RequestError::Finished(_) => PBS_ERROR_JOB_FINISHED,
    }
}

impl From<RequestError> for CommandError {
    fn from(error: RequestError) -> Self {
        match error {
            // Use PBS's "cannot connect" message, or workflow tools conclude that the job no longer
            // exists.
            RequestError::Unreachable(ref target) => {
                let server = target.name.as_deref().unwrap_or("unknown").into();
                Self::Client(hansa_client::ClientError::Unreachable {
                    server,
                    cause: error.to_string(),
                })
            }
            error => Self::Rejected(error),
        }
    }
}

impl From<hansa_client::ClientError> for CommandError {
    fn from(error: hansa_client::ClientError) -> Self {
        match error {
            hansa_client::ClientError::Rejected(error) => error.into(),
            error => Self::Client(error),
        }
    }
}

impl From<hansa_directives::Error> for CommandError {
    fn from(error: hansa_directives::Error) -> Self {
        match error {
            hansa_directives::Error { line: None, cause: ErrorKind::Usage(text) } => {
                Self::Usage(text)
            }
            error => Self::Options(error),
        }
    }
}

impl From<ErrorKind> for CommandError {
    fn from(cause: ErrorKind) -> Self {
        hansa_directives::Error::from(cause).into()
    }
}

impl From<ValueError> for CommandError {
    fn from(error: ValueError) -> Self {
        Self::from_usage_message(error)
    }
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        Self::from_message(format!("standard output: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unreachable_target_is_reported_as_connection_failure() {
        for (error, expected) in [
            (RequestError::from_unreachable_site("brno"), "brno (errno=15010): site brno"),
            (RequestError::from_unreachable("the console"), "unknown (errno=15010): the console"),
        ] {
            let command_error = CommandError::from(error);
            assert!(command_error.is_unreachable());
            let expected = format!("cannot connect to server {expected} is unreachable");
            assert_eq!(command_error.to_string(), expected);
        }
    }
}
