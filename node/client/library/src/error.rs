//! Errors of client requests.

use std::io;

use hansa_model::codec::EncodeError;
use hansa_model::frame::FrameError;
use hansa_model::{ExitReason, JobId, RequestError, ReservationNumber};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Rejected(#[from] RequestError),
    /// The text before the colon matches PBS. Workflow tools interpret it as "job state unknown",
    /// not "job gone".
    #[error("cannot connect to server {server} (errno=15010): {cause}")]
    Unreachable { server: String, cause: String },
    #[error("the connection was lost ({0}), so the request may or may not have taken effect")]
    Interrupted(io::Error),
    #[error(
        "the request needs format version {}, and the site's server has version {}: \
         upgrade the server first",
        .0.required, .0.available
    )]
    OlderServer(EncodeError),
    #[error(transparent)]
    Protocol(FrameError),
    #[error("the server sent an unexpected response type for the request")]
    UnexpectedResponse,
    #[error(
        "this job may query and change only itself, because its site does not share the job's \
         submit directory with its origin ({0}); the origin's policy can allow more with may_submit"
    )]
    FilesNotShared(Box<Self>),
    #[error(transparent)]
    Stream(Box<StreamError>),
    #[error("{context}: {cause}")]
    Io { context: String, cause: io::Error },
}

/// The state of a job or VM does not allow the requested output, terminal or console stream.
#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error("{0} is an array: specify one of its tasks")]
    ArrayJob(JobId),
    #[error("{0} is interactive, so its output is not kept")]
    InteractiveJob(JobId),
    #[error("job {job} did not start: {cause}")]
    JobNotStarted { job: JobId, cause: String },
    #[error("job {job} {reason}")]
    JobTerminated { job: JobId, reason: ExitReason },
    #[error("VM {number} is not running: {comment}")]
    VmNotRunning { number: u32, comment: String },
    #[error("VM number out of range: cluster R{cluster} has VMs 1 to {vm_count}")]
    UnknownVm { cluster: ReservationNumber, vm_count: usize },
}

impl From<StreamError> for ClientError {
    fn from(error: StreamError) -> Self {
        Self::Stream(Box::new(error))
    }
}

impl ClientError {
    /// Returns a closure for `map_err` that labels an I/O error with `context`.
    pub fn with_io_context<E: Into<io::Error>>(context: impl ToString) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { context: context.to_string(), cause: cause.into() }
    }
}
