//! The client library used by both the PBS commands and the native commands.
//!
//! It uses blocking I/O and starts no async runtime, because `qsub` has a total budget of about one
//! millisecond.

mod clusters;
mod connection;
mod error;
mod file_proof;
mod logs;
mod operator_requests;
mod process;
mod relay;
mod submit;
mod subprocess;
mod user_requests;

pub use clusters::attach_console;
pub use connection::{Client, Endpoint};
pub use error::{ClientError, StreamError};
pub use operator_requests::{ApiTokenKind, compute_token_digest};
pub use process::ProcessContext;
pub use relay::{AttachEvent, StdioForwarding};
pub use submit::parse_signal;
pub use user_requests::{
    SubmitResponse, generate_idempotency_key, get_job_exit_code, to_shell_exit_code,
};
