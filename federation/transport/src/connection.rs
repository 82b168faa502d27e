//! An established connection: ordered messages in both directions, and byte streams opened by
//! either side.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use hansa_model::Version;
use hansa_model::frame::{self, FrameError};
use quinn::{RecvStream, SendStream, VarInt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::{ConnectionError, Identity, frames};

/// The connection is closed when more than `MAX_QUEUED_BYTES` are queued. The protocol resends
/// required messages after reconnecting.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// Bounds on the number of concurrent streams that the remote side may open. Each allowed stream
/// costs memory and a server has thousands of connections, so the limit grows with use.
const MIN_STREAM_LIMIT: u32 = 64;
const MAX_STREAM_LIMIT: u32 = 16_384;

/// A bidirectional byte stream. Shutting down the write half leaves the read half open.
pub type Stream = tokio::io::Join<RecvStream, SendStream>;

/// The sending side of a connection, for messages of type `Out`. Clones share the connection.
pub struct Connection<Out> {
    shared: Arc<ConnectionState>,
    message_type: PhantomData<fn(Out)>,
}

struct ConnectionState {
    connection: quinn::Connection,
    version: Version,
    certificate_expiry: Option<SystemTime>,
    queue: Mutex<Vec<u8>>,
    queue_notify: Notify,
    /// Number of streams that the remote side may open. Zero until streams are served.
    stream_limit: AtomicU32,
}

/// The receiving side of a connection. Dropping it closes the connection.
pub struct MessageReceiver<In> {
    shared: Arc<ConnectionState>,
    stream: BufReader<RecvStream>,
    _writer: AbortOnDropHandle<()>,
    message_type: PhantomData<fn() -> In>,
}

pub(crate) fn establish_connection<Out, In>(
    connection: quinn::Connection,
    stream: Stream,
    version: Version,
    remote_identity: Option<&Identity>,
) -> (Connection<Out>, MessageReceiver<In>) {
    let (receive, send) = stream.into_inner();
    let (queue, queue_notify, stream_limit) = Default::default();
    let certificate_expiry = remote_identity.map(|remote_identity| remote_identity.expires_at);
    let shared = Arc::new(ConnectionState {
        connection,
        version,
        certificate_expiry,
        queue,
        queue_notify,
        stream_limit,
    });
    let receiver = MessageReceiver {
        shared: shared.clone(),
        stream: BufReader::new(receive),
        _writer: AbortOnDropHandle::new(tokio::spawn(shared.clone().write_queue(send))),
        message_type: PhantomData,
    };
    (Connection { shared, message_type: PhantomData }, receiver)
}

pub(crate) fn close_connection(connection: &quinn::Connection, reason: &str) {
    connection.close(VarInt::from_u32(0), reason.as_bytes());
}

/// Replaces a stream I/O error with the connection's close reason, if it has one, which is more
/// specific.
pub(crate) fn to_connection_error(
    connection: &quinn::Connection,
    error: FrameError,
) -> ConnectionError {
    match (&error, connection.close_reason()) {
        (FrameError::Io(_), Some(reason)) => reason.into(),
        _ => error.into(),
    }
}

/// Exports keying material known only to the two endpoints, so that a credential bound to it cannot
/// be relayed.
pub(crate) fn export_channel_binding(connection: &quinn::Connection) -> [u8; 32] {
    let mut binding = [0; 32];
    connection
        .export_keying_material(&mut binding, b"EXPORTER-Channel-Binding", b"")
        .expect("an established connection exports 32 bytes");
    binding
}

impl ConnectionState {
    fn lock_queue(&self) -> MutexGuard<'_, Vec<u8>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn write_queue(self: Arc<Self>, mut stream: SendStream) {
        // Messages have priority over bulk transfers.
        let _ = stream.set_priority(1);
        loop {
            self.queue_notify.notified().await;
            let batch = std::mem::take(&mut *self.lock_queue());
            if stream.write_chunk(batch.into()).await.is_err() {
                return close_connection(
                    &self.connection,
                    "the remote side stopped reading messages",
                );
            }
        }
    }
}

impl<Out: Serialize> Connection<Out> {
    /// Queues `message` from any thread without blocking. It is lost if the connection closes
    /// first.
    pub fn send(&self, message: &Out) {
        let mut queue = self.shared.lock_queue();
        if let Err(error) = frame::append_frame_in_version(message, self.shared.version, &mut queue)
        {
            tracing::error!(%error, "cannot encode an outgoing message");
        }
        if queue.len() > MAX_QUEUED_BYTES {
            *queue = Vec::new();
            self.close("too many messages are waiting to be sent");
        }
        drop(queue);
        self.shared.queue_notify.notify_one();
    }
}

impl<Out> Connection<Out> {
    /// Opens a byte stream and writes `header` as its first frame.
    pub async fn open_stream(&self, header: &impl Serialize) -> Result<Stream, ConnectionError> {
        let mut bytes = Vec::new();
        frame::append_frame_in_version(header, self.shared.version, &mut bytes)?;
        let (send, receive) = self.shared.connection.open_bi().await?;
        let mut stream = tokio::io::join(receive, send);
        stream.write_all(&bytes).await?;
        Ok(stream)
    }

    /// Spawns a task running `handler` for each stream that the remote side opens, passing its
    /// header frame. The stream limit grows with the number of tasks. Returns when the connection
    /// closes.
    pub async fn serve_streams<Header, HandlerFuture>(
        &self,
        handler: impl FnOnce(Header, Stream) -> HandlerFuture + Clone + Send + 'static,
    ) -> ConnectionError
    where
        Header: DeserializeOwned + Send,
        HandlerFuture: Future<Output = ()> + Send,
    {
        let (task_counter, version) = (Arc::new(()), self.shared.version);
        loop {
            self.raise_stream_limit(2 * Arc::strong_count(&task_counter) as u32);
            let mut stream = match self.shared.connection.accept_bi().await {
                Ok((send, receive)) => tokio::io::join(receive, send),
                Err(error) => return error.into(),
            };
            let (handler, task_counter) = (handler.clone(), task_counter.clone());
            tokio::spawn(async move {
                let _task_counter = task_counter;
                match frames::read_with_max_version(&mut stream, version).await {
                    Ok(header) => handler(header, stream).await,
                    Err(error) => tracing::debug!(%error, "cannot read the stream header"),
                }
            });
        }
    }

    /// Raises the remote side's stream limit to `count`, up to `MAX_STREAM_LIMIT`. Never lowers it.
    pub fn raise_stream_limit(&self, count: u32) {
        let count = count.clamp(MIN_STREAM_LIMIT, MAX_STREAM_LIMIT).next_power_of_two();
        if self.shared.stream_limit.fetch_max(count, Ordering::Relaxed) < count {
            self.shared.connection.set_max_concurrent_bi_streams(count.into());
        }
    }

    /// Closes the connection and its streams immediately, sending `reason` to the remote side.
    pub fn close(&self, reason: &str) {
        close_connection(&self.shared.connection, reason);
    }

    pub fn is_closed(&self) -> bool {
        self.shared.connection.close_reason().is_some()
    }

    pub async fn wait_until_closed(&self) -> ConnectionError {
        self.shared.connection.closed().await.into()
    }

    /// Expiry time of the remote certificate.
    pub fn certificate_expiry(&self) -> Option<SystemTime> {
        self.shared.certificate_expiry
    }

    /// The negotiated format version. Neither side may send a message of a newer one.
    pub fn version(&self) -> Version {
        self.shared.version
    }

    pub fn get_round_trip_time(&self) -> Duration {
        self.shared.connection.rtt()
    }

    /// Whether this side initiated the connection.
    pub fn is_outgoing(&self) -> bool {
        self.shared.connection.side().is_client()
    }
}

impl<Out> Connection<Out> {
    pub(crate) fn get_quic_connection(&self) -> &quinn::Connection {
        &self.shared.connection
    }
}

impl<Out> Clone for Connection<Out> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), message_type: PhantomData }
    }
}

impl<Out> PartialEq for Connection<Out> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl<In: DeserializeOwned> MessageReceiver<In> {
    /// Returns the next message. An oversized or malformed message closes the connection and
    /// reports the error to both sides. Not cancel-safe: cancellation loses the frame boundary.
    pub async fn receive(&mut self) -> Result<In, ConnectionError> {
        frames::read_with_max_version(&mut self.stream, self.shared.version).await.map_err(
            |error| {
                let error = to_connection_error(&self.shared.connection, error);
                close_connection(&self.shared.connection, &error.to_string());
                error
            },
        )
    }
}

impl<In> Drop for MessageReceiver<In> {
    fn drop(&mut self) {
        close_connection(&self.shared.connection, "the message receiver was dropped");
    }
}
