//! The sending end of a transfer.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use blake3::Hasher;
use nix::fcntl::OFlag;

use crate::protocol::{
    CHUNK_BYTES, DataMessage, FileList, FileListEntry, FileMetadata, FileRequest, FileType,
    FramedStream, MAX_FILE_LIST_ENTRIES, hash_prefix,
};
use crate::walk::{SourceEntry, SourceWalker};
use crate::{CopyError, FileError, Source, TransferProgress, TransferReport};

/// Sends each of `sources` to the destination with the same index in the receiver's options. A
/// `None` source leaves its destination unchanged.
pub fn send_files(
    stream: impl Read + Write,
    sources: &[Option<Source>],
    on_progress: impl FnMut(TransferProgress),
) -> Result<TransferReport, CopyError> {
    let total =
        SourceWalker::new(sources).flatten().fold(0, |total: u64, entry| match entry.kind {
            FileType::File { size } => total.saturating_add(size),
            _ => total,
        });
    let mut sender = Sender {
        // Data after the report belongs to the caller, so nothing is read ahead.
        stream: FramedStream::new(stream, 0),
        buffer: vec![0; CHUNK_BYTES],
        progress: TransferProgress { total, ..TransferProgress::default() },
        on_progress,
    };
    let mut walker = SourceWalker::new(sources).peekable();
    loop {
        let batch: Vec<_> = walker.by_ref().take(MAX_FILE_LIST_ENTRIES).collect();
        let is_last = walker.peek().is_none();
        sender.send_batch(batch, is_last)?;
        if is_last {
            sender.stream.flush()?;
            return sender.stream.read_message();
        }
    }
}

/// Tells an appending receiver that the report has been stored, so nothing will be resent.
pub fn acknowledge_report(mut stream: impl Write) -> io::Result<()> {
    stream.write_all(&[0])?;
    stream.flush()
}

struct Sender<S, F> {
    stream: FramedStream<S>,
    buffer: Vec<u8>,
    progress: TransferProgress,
    on_progress: F,
}

/// A file's size and metadata at the time it was listed.
struct ListedFile {
    item_index: usize,
    path: PathBuf,
    size: u64,
    attributes: FileMetadata,
}

impl<S: Read + Write, F: FnMut(TransferProgress)> Sender<S, F> {
    fn send_batch(
        &mut self,
        batch: Vec<Result<SourceEntry, FileError>>,
        is_last: bool,
    ) -> Result<(), CopyError> {
        let mut files = Vec::new();
        let entries = batch.into_iter().map(|result| match result {
            Ok(SourceEntry { item_index, path, location, kind, attributes }) => {
                if let FileType::File { size } = kind {
                    files.push(ListedFile { item_index, path, size, attributes });
                }
                FileListEntry::Found(location, kind, attributes)
            }
            Err(file_error) => FileListEntry::Unreadable(file_error),
        });
        let total_bytes = self.progress.total;
        self.stream.write_message(&FileList {
            entries: entries.collect(),
            total_bytes,
            is_last,
        })?;
        self.stream.flush()?;

        let requests: Vec<FileRequest> = self.stream.read_message()?;
        if requests.len() != files.len() {
            return Err(CopyError::from_protocol_violation(
                "the number of file requests differs from the number of listed files",
            ));
        }
        for (source, request) in files.iter().zip(&requests) {
            if !matches!(request, FileRequest::Nothing) {
                let last_message = self.send_file(source, request)?.unwrap_or_else(|error| {
                    DataMessage::Abort(FileError::new(source.item_index, &source.path, error))
                });
                self.stream.write_message(&last_message)?;
            }
        }
        Ok(())
    }

    /// Returns the file's last message. The outer error is a connection error, and the inner one a
    /// file error.
    fn send_file(
        &mut self,
        source: &ListedFile,
        request: &FileRequest,
    ) -> Result<io::Result<DataMessage>, CopyError> {
        let (mut file, mut hasher) = match source.open_at_resume_offset(request) {
            Ok(opened) => opened,
            Err(error) => return Ok(Err(error)),
        };
        self.stream.write_message(&DataMessage::Start { resume: hasher.count() > 0 })?;
        self.progress.resumed += hasher.count();
        self.report_progress(hasher.count());
        while hasher.count() < source.size {
            let length = (source.size - hasher.count()).min(CHUNK_BYTES as u64);
            let chunk = &mut self.buffer[..length as usize];
            if let Err(error) = file.read_exact(chunk) {
                return Ok(source.check_unchanged(&file).and(Err(error)));
            }
            hasher.update(chunk);
            self.stream.write_data(chunk)?;
            self.report_progress(length);
        }
        Ok(source.check_unchanged(&file).map(|()| DataMessage::End(hasher.finalize().into())))
    }

    fn report_progress(&mut self, bytes: u64) {
        self.progress.transferred += bytes;
        (self.on_progress)(self.progress);
    }
}

impl ListedFile {
    /// Opens the file at the first byte that the receiver lacks, and returns it with the hash of
    /// the preceding bytes.
    fn open_at_resume_offset(&self, request: &FileRequest) -> io::Result<(File, Hasher)> {
        // O_NONBLOCK prevents blocking if the file has since been replaced by a FIFO.
        let flags = OFlag::O_NONBLOCK.bits();
        let mut file = File::options().read(true).custom_flags(flags).open(&self.path)?;
        self.check_unchanged(&file)?;
        if let FileRequest::Resume { length, hash } = *request
            && length <= self.size
        {
            let hasher = hash_prefix(&file, length)?;
            if hasher.finalize() == hash {
                return Ok((file, hasher));
            }
            file.rewind()?;
        }
        Ok((file, Hasher::new()))
    }

    fn check_unchanged(&self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        if metadata.len() == self.size && FileMetadata::from_metadata(&metadata) == self.attributes
        {
            Ok(())
        } else {
            Err(io::Error::other("the file changed while it was being copied"))
        }
    }
}
