//! Transfers store archives to a new or lagging replica, or to a backup.
//!
//! The store reads and writes archives on a blocking thread, connected to the network by a socket
//! pair.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use hansa_model::frame;
use hansa_replica::RaftMessage;
use hansa_store::{Store, StoreArchive};
use hansa_transport::{CertificateAuthority, Connection, ConnectionError, Stream};
use serde_bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncRead};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::ServerError;
use crate::connections::ReplicaStreamHeader;
use crate::run::Server;

const MAX_CHUNK_BYTES: usize = 256 << 10;

type TransferTask<T> = JoinHandle<Result<T, ServerError>>;

/// Runs `task` on a blocking thread with one end of a socket pair, and returns the other end.
fn spawn_with_pipe<T: Send + 'static>(
    task: impl FnOnce(UnixStream) -> Result<T, ServerError> + Send + 'static,
) -> io::Result<(tokio::net::UnixStream, TransferTask<T>)> {
    let (async_end, blocking_end) = UnixStream::pair()?;
    async_end.set_nonblocking(true)?;
    Ok((
        tokio::net::UnixStream::from_std(async_end)?,
        tokio::task::spawn_blocking(|| task(blocking_end)),
    ))
}

async fn join_transfer_task<T>(transfer_task: TransferTask<T>) -> Result<T, ServerError> {
    transfer_task.await.map_err(io::Error::from)?
}

pub(crate) async fn send_archive(server: &Server, mut stream: Stream) {
    let store_reader = server.store_reader.clone();
    let sent = async {
        let (mut archive_stream, transfer_task) =
            spawn_with_pipe(move |mut pipe| Ok(store_reader.export_archive(&[], &mut pipe)?))?;
        tokio::io::copy(&mut archive_stream, &mut stream).await?;
        join_transfer_task(transfer_task).await
    };
    if let Err(error) = sent.await {
        tracing::warn!(%error, "cannot send a store archive to another replica");
    }
}

pub(crate) async fn fetch_archive(
    connection: &Connection<RaftMessage>,
    directory: PathBuf,
) -> Result<StoreArchive, ServerError> {
    let mut stream = connection.open_stream(&ReplicaStreamHeader::StoreArchive).await?;
    let (mut pipe, transfer_task) = spawn_with_pipe(move |pipe| {
        Ok(StoreArchive::from_reader(&directory, &mut BufReader::new(pipe))?)
    })?;
    let copied = tokio::io::copy(&mut stream, &mut pipe).await;
    drop(pipe);
    match (join_transfer_task(transfer_task).await, copied) {
        (Err(_), Err(copy_error)) if connection.is_closed() => Err(copy_error.into()),
        (result, _) => result,
    }
}

pub(crate) async fn fetch_and_install_archive(server: Arc<Server>, address: String) {
    tracing::info!(address, "this replica lags the leader's log; fetching a store archive");
    let archive = match server.replicas.get(&address) {
        Some(connection) => fetch_archive(&connection, server.store_directory.clone()).await,
        None => Err(ConnectionError::TimedOut.into()),
    };
    let archive =
        archive.inspect_err(|error| tracing::warn!(%error, "cannot fetch a store archive")).ok();
    server
        .engine
        .submit_task(|engine| engine.replica.handle_archive_fetched(archive.map(Store::from)));
}

/// Returns a store archive with the site's keys, as byte frames. An empty frame marks a complete
/// archive. Fails if the CA in `ca_receiver` has changed since it was subscribed, since the key
/// might then not match the archive.
pub(crate) async fn stream_backup(
    server: &Server,
    ca_receiver: watch::Receiver<Arc<CertificateAuthority>>,
) -> Result<impl AsyncRead + use<>, ServerError> {
    let (store_reader, keys) = (server.store_reader.clone(), ca_receiver.borrow().to_pem());
    let (pipe, transfer_task) = spawn_with_pipe(move |pipe| {
        let mut framed = FrameWriter(pipe);
        store_reader.export_archive(keys.as_bytes(), &mut framed)?;
        if ca_receiver.borrow().has_changed() {
            return Err(ServerError::CaRotatedDuringBackup);
        }
        Ok(framed.write_frame(&[])?)
    })?;
    let mut frames = tokio::io::BufReader::with_capacity(MAX_CHUNK_BYTES, pipe);
    // Most failures, such as a full disk, occur before the first byte, so they can be returned to
    // the caller.
    if frames.fill_buf().await?.is_empty() {
        join_transfer_task(transfer_task).await?;
    }
    Ok(frames)
}

struct FrameWriter(UnixStream);

impl FrameWriter {
    fn write_frame(&mut self, chunk: &[u8]) -> io::Result<()> {
        frame::write_frame(&mut self.0, &Bytes::new(chunk)).map_err(io::Error::other)
    }
}

impl Write for FrameWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK_BYTES)];
        if !chunk.is_empty() {
            self.write_frame(chunk)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
