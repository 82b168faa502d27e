//! Connects this process's standard streams, terminal and signals to a process of a job.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, thread};

use hansa_api::process::{
    AttachRequest, ProcessEvent, ProcessInput, SpawnRequest, TerminalSettings, WindowSize,
};
use hansa_api::{JobAction, StreamKind, WaitCondition};
use hansa_model::frame::{self, FrameError};
use hansa_model::{
    ExitReason, InteractiveMode, JobId, JobRef, NodeName, OutputStream, RequestError,
};
use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{self, SetArg, Termios};

use crate::connection::send_all;
use crate::{Client, ClientError, StreamError, get_job_exit_code, to_shell_exit_code};

const ATTACH_RETRY_DELAY: Duration = Duration::from_millis(100);
const FORWARDED_SIGNALS: [Signal; 5] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGWINCH];

nix::ioctl_read_bad!(read_window_size, libc::TIOCGWINSZ, libc::winsize);

/// Which streams and signals are forwarded between this process and a spawned one. Only one call
/// per process may forward signals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StdioForwarding {
    /// The process is started and not waited for. A successful start counts as exit status 0.
    Detached,
    Output,
    OutputAndSignals,
    /// Output, signals and standard input are forwarded.
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttachEvent {
    /// The job has not started. From this event on, a signal to the client deletes the job.
    Waiting,
    /// The job is about to take over the terminal.
    Ready,
    /// The job has ended and some files were not staged out. The message gives the cause and their
    /// location.
    StageOutIncomplete(String),
}

impl Client {
    /// Waits for an interactive job, connects to it, and returns the exit code. A signal received
    /// before the job starts deletes it.
    pub fn attach_to_job(
        &mut self,
        job: &JobId,
        mut on_event: impl FnMut(AttachEvent),
    ) -> Result<u8, ClientError> {
        let job_ref = JobRef::from(job.clone());
        let channel = self.install_delete_handler(job)?;
        on_event(AttachEvent::Waiting);
        let (stream, spec) = loop {
            let status = self.wait_for_job(&job_ref, WaitCondition::Launched)?;
            if status.state.is_terminal() {
                let cause = status.error.or(status.comment).unwrap_or("the job was deleted".into());
                return Err(StreamError::JobNotStarted { job: job.clone(), cause }.into());
            }
            match self.open_job_stream(&job_ref, None, StreamKind::Attach) {
                Ok(stream) => break (stream, status.spec),
                Err(ClientError::Rejected(
                    RequestError::WrongState(_)
                    | RequestError::Finished(_)
                    | RequestError::Unreachable(_),
                )) => thread::sleep(ATTACH_RETRY_DELAY),
                Err(error) => return Err(error),
            }
        };
        on_event(AttachEvent::Ready);
        let terminal =
            (spec.interactive == Some(InteractiveMode::Terminal)).then(|| TerminalSettings {
                name: env::var("TERM").unwrap_or("dumb".into()),
                window_size: get_window_size(),
            });
        let raw_mode = terminal.as_ref().and_then(|_| RawMode::enable_for_stdin());
        let input = if terminal.is_some() { InputMode::Terminal } else { InputMode::Pipe };
        let mut first_frame = Vec::new();
        frame::append_frame(&AttachRequest { terminal }, &mut first_frame)
            .map_err(ClientError::Protocol)?;
        let exit_reason = relay_process_io(stream, first_frame, &channel, input);
        drop(raw_mode);
        let has_files = spec.files.sandbox || !spec.files.stage_out.is_empty();
        match exit_reason {
            Ok(ExitReason::Exited(_) | ExitReason::Signalled(_)) if has_files => {
                // The job's process has exited, so stop forwarding signals.
                SigSet::from_iter(FORWARDED_SIGNALS)
                    .thread_unblock()
                    .map_err(ClientError::with_io_context("signals"))?;
                let status = self.wait_for_job(&job_ref, WaitCondition::Finished)?;
                let attempt_result = status.execution.iter().flat_map(|attempt| &attempt.result);
                let messages = attempt_result
                    .flat_map(|result| result.stage_out_error.iter().chain(&result.remark));
                for message in messages {
                    on_event(AttachEvent::StageOutIncomplete(message.clone()));
                }
                Ok(get_job_exit_code(&status))
            }
            Ok(exit_reason @ (ExitReason::Exited(_) | ExitReason::Signalled(_))) => {
                Ok(to_shell_exit_code(exit_reason.to_exit_status()))
            }
            Ok(reason) => Err(StreamError::JobTerminated { job: job.clone(), reason }.into()),
            Err(error) => match self.get_job_status(&job_ref) {
                Ok(status) if status.state.is_terminal() => Ok(get_job_exit_code(&status).max(1)),
                _ => Err(error),
            },
        }
    }

    /// Runs an additional process in a running job on `node`, forwarding streams as `forwarding`
    /// specifies.
    pub fn spawn_process(
        &mut self,
        job: &JobRef,
        node: NodeName,
        spawn_request: &SpawnRequest,
        forwarding: StdioForwarding,
    ) -> Result<ExitReason, ClientError> {
        let stream = self.open_job_stream(job, Some(node), StreamKind::Spawn)?;
        let mut first_frame = Vec::new();
        frame::append_frame(spawn_request, &mut first_frame).map_err(ClientError::Protocol)?;
        let channel = match forwarding {
            StdioForwarding::Detached => {
                return send_all(&stream, &first_frame)
                    .map(|()| ExitReason::Exited(0))
                    .map_err(to_connection_lost_error);
            }
            StdioForwarding::Output => Arc::default(),
            StdioForwarding::OutputAndSignals | StdioForwarding::All => {
                start_signal_forwarding(|| ())?
            }
        };
        relay_process_io(
            stream,
            first_frame,
            &channel,
            if forwarding == StdioForwarding::All { InputMode::Pipe } else { InputMode::None },
        )
    }

    /// Installs handlers so that a signal to this process deletes `job`.
    pub fn delete_job_on_signal(&self, job: &JobId) -> Result<(), ClientError> {
        self.install_delete_handler(job).map(drop)
    }

    fn install_delete_handler(
        &self,
        job: &JobId,
    ) -> Result<Arc<OnceLock<ProcessChannel>>, ClientError> {
        let (mut client, job) = (self.clone_disconnected(), [job.clone().into()]);
        start_signal_forwarding(move || _ = client.apply_job_action(&job, JobAction::Delete))
    }
}

fn to_connection_lost_error(cause: io::Error) -> ClientError {
    ClientError::Io { context: "the connection to the job was lost".into(), cause }
}

/// The connection to the remote process, set once it is established.
struct ProcessChannel {
    messages: SyncSender<ProcessInput>,
    stream: UnixStream,
    input: InputMode,
}

/// How standard input is forwarded to the remote process.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InputMode {
    None,
    Pipe,
    Terminal,
}

/// Forwards signals through the returned channel once it is set. Until then, the first signal calls
/// `cancel`.
fn start_signal_forwarding(
    cancel: impl FnOnce() + Send + 'static,
) -> Result<Arc<OnceLock<ProcessChannel>>, ClientError> {
    let signals = SigSet::from_iter(FORWARDED_SIGNALS);
    signals.thread_block().map_err(ClientError::with_io_context("signals"))?;
    let channel = Arc::<OnceLock<ProcessChannel>>::default();
    let thread_channel = channel.clone();
    thread::spawn(move || {
        let mut cancel = Some(cancel);
        while let Ok(signal) = signals.wait() {
            match (thread_channel.get(), signal) {
                (None, Signal::SIGWINCH) => {}
                (None, _) => match cancel.take() {
                    Some(cancel) => drop(thread::spawn(cancel)),
                    // A second signal arrived before the deletion completed, so exit immediately.
                    None => std::process::exit(128 + signal as i32),
                },
                (Some(channel), Signal::SIGWINCH) => {
                    _ = channel.messages.try_send(ProcessInput::Resize(get_window_size()))
                }
                (Some(channel), _) => {
                    let sent = channel.messages.try_send(ProcessInput::Signal(signal as u8));
                    let is_queue_full = matches!(sent, Err(TrySendError::Full(_)));
                    let is_shell_termination =
                        signal == Signal::SIGTERM && channel.input == InputMode::Terminal;
                    if is_queue_full || is_shell_termination || signal == Signal::SIGHUP {
                        _ = channel.stream.shutdown(Shutdown::Both);
                    }
                }
            }
        }
    });
    Ok(channel)
}

fn relay_process_io(
    mut stream: UnixStream,
    first_frame: Vec<u8>,
    channel: &OnceLock<ProcessChannel>,
    input: InputMode,
) -> Result<ExitReason, ClientError> {
    send_all(&stream, &first_frame).map_err(to_connection_lost_error)?;
    let (messages, message_receiver) = mpsc::sync_channel(8);
    let writer = stream.try_clone().map_err(to_connection_lost_error)?;
    thread::spawn(move || {
        message_receiver.iter().try_for_each(|message: ProcessInput| {
            let mut bytes = Vec::new();
            frame::append_frame(&message, &mut bytes)?;
            send_all(&writer, &bytes).map_err(FrameError::from)
        })
    });
    let handle = stream.try_clone().map_err(to_connection_lost_error)?;
    _ = channel.set(ProcessChannel { messages: messages.clone(), stream: handle, input });
    if input == InputMode::None {
        _ = messages.send(ProcessInput::EndOfInput);
    } else {
        thread::spawn(move || send_input(&messages));
    }
    loop {
        let write_result = match frame::read_frame(&mut stream) {
            Ok(ProcessEvent::Output(OutputStream::Stdout, bytes)) => {
                write_and_flush(&bytes, io::stdout().lock())
            }
            Ok(ProcessEvent::Output(OutputStream::Stderr, bytes)) => {
                write_and_flush(&bytes, io::stderr().lock())
            }
            Ok(ProcessEvent::Ended(exit_reason)) => return Ok(exit_reason),
            Err(FrameError::Io(error)) => return Err(to_connection_lost_error(error)),
            Err(error) => return Err(ClientError::Protocol(error)),
        };
        write_result.map_err(ClientError::with_io_context("standard output"))?;
    }
}

pub(crate) fn write_and_flush(bytes: &[u8], mut writer: impl Write) -> io::Result<()> {
    writer.write_all(bytes).and_then(|()| writer.flush())
}

fn send_input(messages: &SyncSender<ProcessInput>) -> Result<(), mpsc::SendError<ProcessInput>> {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        messages.send(ProcessInput::Input(buffer[..length].to_vec().into()))?;
    }
    messages.send(ProcessInput::EndOfInput)
}

fn get_window_size() -> WindowSize {
    let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the ioctl writes one `winsize` to `size`, or fails and leaves it unchanged.
    _ = unsafe { read_window_size(libc::STDIN_FILENO, &mut size) };
    WindowSize { rows: size.ws_row, columns: size.ws_col }
}

/// Keeps the terminal in raw mode until dropped, so that every key, including Ctrl-C, is sent to
/// the job immediately.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub fn enable_for_stdin() -> Option<Self> {
        let original = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = original.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw).ok().map(|()| Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}
