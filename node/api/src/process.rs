//! The frames of a stream that connects a command to a process of a job.
//!
//! Once the stream is open, the command sends one [`AttachRequest`] or [`SpawnRequest`], according
//! to its [`StreamKind`](crate::StreamKind), and then any number of [`ProcessInput`] frames. It
//! reads [`ProcessEvent`] frames until [`ProcessEvent::Ended`]. Closing the stream, including a
//! half-close, disconnects the command.

use hansa_model::{ExitReason, OutputStream};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Starts an interactive job's program. The job ends when the command disconnects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachRequest {
    /// The settings of the program's terminal. `None` connects pipes instead.
    pub terminal: Option<TerminalSettings>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSettings {
    /// The value of `TERM`.
    pub name: String,
    pub window_size: WindowSize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// Starts an additional process in a job, with the job's environment and working directory,
/// connected by pipes.
///
/// The process continues if the command disconnects, and is terminated when the job ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpawnRequest {
    /// A program, resolved in the job's `PATH`, and its arguments. They are executed without a
    /// shell.
    pub command: Vec<String>,
    /// Variables added to the job's environment, such as `PBS_TASKNUM` and `PBS_VNODENUM`.
    pub environment: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessInput {
    Input(ByteBuf),
    EndOfInput,
    Resize(WindowSize),
    /// Sends a signal to the process group. On a terminal, Ctrl-C is sent as input instead.
    Signal(u8),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessEvent {
    /// All terminal output is sent as [`OutputStream::Stdout`].
    Output(OutputStream, ByteBuf),
    /// The last frame. A program that fails to start is reported as [`ExitReason::LaunchFailed`].
    Ended(ExitReason),
}
