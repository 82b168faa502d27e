//! The agent's connection to its supervisor. Starts the supervisor if none is running.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hansa_agent_core::AgentInput;
use hansa_agent_system::paths::AgentPaths;
use hansa_api::Launch;
use hansa_model::Version;
use hansa_model::frame::{self, FrameError};
use hansa_supervisor::protocol::{
    self, AgentOptions, AgentToSupervisorMessage, SupervisorRequest, SupervisorState,
    SupervisorToAgentMessage,
};
use hansa_transport::frames;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::{AgentContext, AgentEvent};
use crate::Error;

const MAX_CONNECT_RETRIES: u32 = 5;

#[derive(Default)]
pub struct SupervisorClient {
    writer: Option<OwnedWriteHalf>,
    reader: Option<JoinHandle<()>>,
    /// Stops the reader from reporting a disconnect when the agent closes the connection itself.
    is_closing: Arc<AtomicBool>,
    send_buffer: Vec<u8>,
    needs_flush: bool,
    /// The supervisor's format version.
    pub version: Version,
    /// Describes the resources that the supervisor cannot confine.
    pub confinement_warning: Option<String>,
}

impl SupervisorClient {
    /// Connects and returns the client with the [`Event::SupervisorState`]. Later supervisor
    /// messages arrive as [`AgentEvent`]s.
    pub async fn connect(
        context: &Arc<AgentContext>,
        agent_options: &AgentOptions,
        expected_launches: Vec<Launch>,
    ) -> Result<(Self, AgentInput), Error> {
        let paths = &context.paths;
        let request = SupervisorRequest::Agent {
            agent_options: Box::new(agent_options.clone()),
            expected_launches,
        };
        let mut failure_count = 0;
        let (stream, version, SupervisorState { alive, exited, confinement_warning }) = loop {
            let socket = protocol::connect_to_supervisor(paths)
                .transpose()
                .unwrap_or_else(|| start_supervisor(paths));
            let handshake = async {
                let (mut stream, version) = perform_handshake(socket?, &request).await?;
                let supervisor_state = frames::read_frame(&mut stream).await?;
                Ok((stream, version, supervisor_state))
            };
            match handshake.await {
                Ok(connection) => break connection,
                Err(error @ FrameError::Version(_)) => {
                    tracing::warn!(%error, "waiting for the jobs of a newer supervisor to end");
                    sleep(Duration::from_secs(10)).await;
                }
                // An idle supervisor may have been exiting.
                Err(_) if failure_count < MAX_CONNECT_RETRIES => failure_count += 1,
                Err(error) => {
                    tracing::error!(%error, "cannot reach the supervisor");
                    return Err(Error::SupervisorStartFailed(
                        paths.get_state_dir().join("supervisor.log"),
                    ));
                }
            }
        };
        let ((reader, writer), context) = (stream.into_split(), context.clone());
        let is_closing = Arc::new(AtomicBool::new(false));
        let reader_is_closing = is_closing.clone();
        let reader = tokio::spawn(async move {
            let mut reader = BufReader::new(reader);
            while let Ok(message) =
                frames::read_frame::<SupervisorToAgentMessage>(&mut reader).await
            {
                context.send_event(message.into());
            }
            if !reader_is_closing.load(Ordering::Relaxed) {
                context.send_event(AgentEvent::SupervisorDisconnected);
            }
        });
        let client = Self {
            writer: Some(writer),
            reader: Some(reader),
            is_closing,
            version,
            confinement_warning,
            ..Self::default()
        };
        Ok((client, AgentInput::SupervisorState { alive, exited }))
    }

    /// Returns once the supervisor has also closed the socket. A supervisor with no job does so by
    /// exiting.
    pub async fn close(mut self) {
        self.is_closing.store(true, Ordering::Relaxed);
        self.needs_flush = true;
        self.flush().await;
        self.writer = None;
        if let Some(reader) = self.reader
            && let Err(error) = reader.await
        {
            tracing::error!(%error, "the task that reads supervisor messages failed");
        }
    }

    pub fn queue_message(&mut self, message: &AgentToSupervisorMessage) {
        self.queue_deferred_message(message);
        self.needs_flush = true;
    }

    /// Queues a message without requesting a flush. It is sent with the next heartbeat at the
    /// latest.
    pub fn queue_deferred_message(&mut self, message: &AgentToSupervisorMessage) {
        if let Err(error) =
            frame::append_frame_in_version(message, self.version, &mut self.send_buffer)
        {
            tracing::error!(%error, "cannot encode a message for the supervisor");
        }
    }

    pub async fn flush(&mut self) {
        if let Some(writer) = self.writer.as_mut().filter(|_| self.needs_flush) {
            // The reader detects a dead supervisor, and the next supervisor state reconciles any
            // lost messages.
            let _ = writer.write_all(&self.send_buffer).await;
            self.send_buffer.clear();
            self.needs_flush = false;
        }
    }
}

/// Performs the handshake with the supervisor. Returns the stream and the supervisor's format
/// version.
pub async fn perform_handshake(
    stream: std::os::unix::net::UnixStream,
    request: &SupervisorRequest,
) -> Result<(UnixStream, Version), FrameError> {
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;
    let version = frames::read_handshake_header(&mut stream).await?;
    frames::write_frame(&mut stream, request).await?;
    Ok((stream, version))
}

fn start_supervisor(paths: &AgentPaths) -> io::Result<std::os::unix::net::UnixStream> {
    let (command, stream) = protocol::prepare_supervisor_command(paths)?;
    tokio::process::Command::from(command).spawn().map(|_| stream)
}
