//! [`hansa_model::frame`] on asynchronous streams.

use std::io;
use std::pin::pin;

use hansa_model::frame::{self, FrameError};
use hansa_model::{Version, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink, split};

/// The buffer grows by at most `MAX_READ_CHUNK_BYTES` per read, so memory is allocated only as
/// bytes arrive.
const MAX_READ_CHUNK_BYTES: usize = 256 << 10;

/// Reads exactly one frame. Not cancel-safe: cancellation loses the frame boundary.
pub async fn read_frame<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> Result<T, FrameError> {
    read_with_max_version(reader, Version::CURRENT).await
}

/// Like [`read_frame`], but rejects a frame whose version is newer than `max_version`.
pub async fn read_with_max_version<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
    max_version: Version,
) -> Result<T, FrameError> {
    let length = read_length(reader).await?;
    Ok(codec::decode_up_to(&read_body(reader, length).await?, max_version)?)
}

pub async fn read_length(reader: &mut (impl AsyncRead + Unpin)) -> Result<usize, FrameError> {
    let mut header = [0; 4];
    reader.read_exact(&mut header).await?;
    frame::parse_length(header)
}

pub async fn read_body(
    reader: &mut (impl AsyncRead + Unpin),
    length: usize,
) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < length {
        let filled = body.len();
        body.resize(length.min(filled + MAX_READ_CHUNK_BYTES), 0);
        reader.read_exact(&mut body[filled..]).await?;
    }
    Ok(body)
}

pub async fn write_frame<T: Serialize>(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &T,
) -> Result<(), FrameError> {
    let mut bytes = Vec::with_capacity(256);
    frame::append_frame(message, &mut bytes)?;
    Ok(writer.write_all(&bytes).await?)
}

/// Writes the handshake header and the first frame, both in `version`.
pub async fn write_handshake_header_and_frame<T: Serialize>(
    writer: &mut (impl AsyncWrite + Unpin),
    version: Version,
    message: &T,
) -> Result<(), FrameError> {
    let mut bytes = frame::encode_handshake(version).to_vec();
    frame::append_frame_in_version(message, version, &mut bytes)?;
    Ok(writer.write_all(&bytes).await?)
}

pub async fn read_handshake_header(
    reader: &mut (impl AsyncRead + Unpin),
) -> Result<Version, FrameError> {
    let mut header = [0; 6];
    reader.read_exact(&mut header).await?;
    frame::parse_handshake(header)
}

/// Copies bytes in both directions until both reach end of file or a read fails.
///
/// Output from a side that has stopped reading is still copied, so that pending input does not
/// cause the loss of a process's final output and exit status.
pub async fn splice_streams(
    left: &mut (impl AsyncRead + AsyncWrite + Unpin),
    right: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<()> {
    let ((left_reader, left_writer), (right_reader, right_writer)) = (split(left), split(right));
    let (mut forward, mut reverse) = (
        pin!(copy_direction(left_reader, right_writer)),
        pin!(copy_direction(right_reader, left_writer)),
    );
    tokio::select! {
        reader = &mut forward => discard_until(reader?, reverse).await,
        reader = &mut reverse => discard_until(reader?, forward).await,
    }
}

/// Copies until `reader` reaches end of file or a write to `writer` fails, then returns `reader`.
async fn copy_direction<R: AsyncRead + Unpin>(
    mut reader: R,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<R> {
    let mut buffer = Vec::with_capacity(64 << 10);
    while reader.read_buf(&mut buffer).await? > 0 && writer.write_all(&buffer).await.is_ok() {
        buffer.clear();
    }
    let _ = writer.shutdown().await;
    Ok(reader)
}

/// Discards input until `other_direction` completes. Otherwise a side blocked in a write would
/// never read the other direction.
async fn discard_until<T>(
    mut reader: impl AsyncRead + Unpin,
    other_direction: impl Future<Output = io::Result<T>>,
) -> io::Result<()> {
    let mut discard_sink = sink();
    tokio::select! {
        result = other_direction => result.map(drop),
        Err(error) = copy(&mut reader, &mut discard_sink) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn splice_copies_output_from_side_that_stopped_reading() {
        let (mut command, mut client_side) = tokio::io::duplex(4);
        let (mut process, mut process_side) = tokio::io::duplex(64);
        process.write_all(b"final output").await.unwrap();
        drop(process);
        command.write_all(b"late").await.unwrap();
        tokio::spawn(async move { splice_streams(&mut client_side, &mut process_side).await });
        let mut received = String::new();
        command.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "final output");
    }
}
