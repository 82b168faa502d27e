//! The messages of the transfer protocol, and the buffered stream that carries them.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;

use hansa_model::frame;
use nix::sys::time::TimeSpec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{CopyError, FileError};

/// The maximum number of entries in one file list. The receiver may hold a descriptor open for
/// each.
pub const MAX_FILE_LIST_ENTRIES: usize = 256;
/// The chunk size for reading, hashing and writing. Small enough to stay in a core's cache.
pub const CHUNK_BYTES: usize = 256 << 10;

pub type Hash = [u8; blake3::OUT_LEN];

#[derive(Debug, Serialize, Deserialize)]
pub struct FileList {
    /// The entries in depth-first order, each directory before its contents.
    pub entries: Vec<FileListEntry>,
    /// The size of the whole transfer, for the receiver's progress reports.
    pub total_bytes: u64,
    pub is_last: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileListEntry {
    Found(EntryLocation, FileType, FileMetadata),
    Unreadable(FileError),
}

/// An entry's location. The sender cannot send a path, only an item index or one name inside a
/// listed directory.
#[derive(Debug, Serialize, Deserialize)]
pub enum EntryLocation {
    Item(usize),
    /// An entry in the directory most recently listed at `depth - 1`. An item is at depth 0.
    Child {
        depth: usize,
        name: ByteBuf,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileType {
    File { size: u64 },
    Directory,
    Symlink { link_target: ByteBuf },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileMetadata {
    mode: u32,
    modified_secs: i64,
    modified_nanos: u32,
}

/// The receiver's request for one file of a file list.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileRequest {
    Nothing,
    All,
    /// The receiver has `length` bytes with `hash`. It requests the rest if they match the source,
    /// and otherwise the whole file.
    Resume {
        length: u64,
        hash: Hash,
    },
}

/// Each requested file is sent as a `Start`, any number of `Data` and an `End`, unless it is
/// aborted.
#[derive(Debug, Serialize, Deserialize)]
pub enum DataMessage {
    Start {
        resume: bool,
    },
    /// The number of raw bytes that follow the frame.
    Data(u32),
    /// The hash of the whole file, including bytes from earlier tries.
    End(Hash),
    Abort(FileError),
}

impl FileMetadata {
    pub fn from_metadata(metadata: &Metadata) -> Self {
        Self {
            mode: metadata.mode(),
            modified_secs: metadata.mtime(),
            modified_nanos: metadata.mtime_nsec() as u32,
        }
    }

    pub fn get_mtime(self) -> TimeSpec {
        TimeSpec::new(self.modified_secs, self.modified_nanos.min(999_999_999).into())
    }

    /// Returns the permission bits without the set-id bits, which another site must not be able to
    /// set.
    pub fn get_permissions(self) -> u32 {
        self.mode & 0o777
    }
}

/// Hashes the first `length` bytes of a newly opened file, and leaves it positioned at that offset.
pub fn hash_prefix(file: &File, length: u64) -> io::Result<blake3::Hasher> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file.take(length))?;
    if hasher.count() == length { Ok(hasher) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// A framed stream that buffers small messages into one write.
pub struct FramedStream<S> {
    stream: BufReader<S>,
    write_buffer: Vec<u8>,
}

impl<S: Read + Write> FramedStream<S> {
    /// Each read may buffer up to `read_ahead` extra bytes from `stream`.
    pub fn new(stream: S, read_ahead: usize) -> Self {
        Self { stream: BufReader::with_capacity(read_ahead, stream), write_buffer: Vec::new() }
    }

    pub fn write_message(&mut self, message: &impl Serialize) -> Result<(), CopyError> {
        Ok(frame::append_frame(message, &mut self.write_buffer)?)
    }

    pub fn write_data(&mut self, data: &[u8]) -> Result<(), CopyError> {
        self.write_message(&DataMessage::Data(data.len() as u32))?;
        if self.write_buffer.len() + data.len() < CHUNK_BYTES {
            self.write_buffer.extend_from_slice(data);
            return Ok(());
        }
        self.write_buffered_bytes()?;
        Ok(self.stream.get_mut().write_all(data)?)
    }

    /// Writes all buffered messages. Call before waiting for the peer.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write_buffered_bytes()?;
        self.stream.get_mut().flush()
    }

    pub fn read_message<T: DeserializeOwned>(&mut self) -> Result<T, CopyError> {
        Ok(frame::read_frame(&mut self.stream)?)
    }

    /// Fills `buffer`, because whole chunks are faster to hash and write than short reads. If the
    /// connection fails first, the bytes received so far are returned with the error.
    pub fn read_data<'a>(&mut self, buffer: &'a mut [u8]) -> (&'a [u8], io::Result<()>) {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.stream.read(&mut buffer[filled..]) {
                Ok(0) => return (&buffer[..filled], Err(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return (&buffer[..filled], Err(error)),
            }
        }
        (buffer, Ok(()))
    }

    fn write_buffered_bytes(&mut self) -> io::Result<()> {
        self.stream.get_mut().write_all(&self.write_buffer)?;
        self.write_buffer.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_formats_match_golden_files() {
        hansa_golden::check_format::<FileList>("staging-offer");
        hansa_golden::check_format::<Vec<FileRequest>>("staging-wants");
        hansa_golden::check_format::<DataMessage>("staging-piece");
        hansa_golden::check_format::<crate::TransferReport>("staging-report");
    }
}
