//! The receiving end of a transfer.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::incoming_file::IncomingFile;
use crate::protocol::{
    CHUNK_BYTES, DataMessage, FileList, FileListEntry, FileRequest, FileType, FramedStream,
    MAX_FILE_LIST_ENTRIES,
};
use crate::sync::GroupSyncer;
use crate::tree::DestinationTree;
use crate::{CopyError, FileError, Fingerprint, ReceiveOptions, TransferProgress, TransferReport};

/// The read-ahead size: large enough to read many small files at once, and small enough that little
/// of a large file is copied twice.
const READ_AHEAD_BYTES: usize = 32 << 10;

/// Receives what [`send_files`](crate::send_files) sends, writing only to the destinations in
/// `options`.
pub fn receive_files(
    stream: impl Read + Write,
    options: &ReceiveOptions,
    on_progress: impl FnMut(TransferProgress),
) -> Result<TransferReport, CopyError> {
    receive_files_with_callback(stream, options, on_progress, |_, _, _| {})
}

/// Like [`receive_files`], and also calls `on_file` with each received file's item index, relative
/// path and fingerprint.
pub fn receive_files_with_callback(
    stream: impl Read + Write,
    options: &ReceiveOptions,
    on_progress: impl FnMut(TransferProgress),
    mut on_file: impl FnMut(usize, &Path, Fingerprint),
) -> Result<TransferReport, CopyError> {
    let mut receiver = Receiver {
        stream: FramedStream::new(stream, READ_AHEAD_BYTES),
        buffer: vec![0; CHUNK_BYTES],
        options,
        tree: DestinationTree::new(options),
        accepted_bytes: 0,
        report: TransferReport::default(),
        progress: TransferProgress::default(),
        on_progress,
    };
    let mut markers = Vec::new();
    loop {
        let FileList { entries, total_bytes, is_last } = receiver.stream.read_message()?;
        receiver.progress.total = total_bytes;
        let expected_files = receiver.handle_file_list(entries)?;
        for file in receiver.receive_batch(expected_files)? {
            on_file(file.target.item_index, &file.target.relative_path, file.compute_fingerprint());
            markers.extend(file.get_append_marker(options));
        }
        receiver.tree.sync_directories(is_last, &mut receiver.report);
        if is_last {
            receiver.report.resumed_bytes = receiver.progress.resumed;
            receiver.stream.write_message(&receiver.report)?;
            receiver.stream.flush()?;
            if !markers.is_empty() && receiver.stream.read_data(&mut [0]).1.is_ok() {
                // The copy is complete, whether or not a marker stays.
                for marker in &markers {
                    _ = fs::remove_file(marker);
                }
            }
            return Ok(receiver.report);
        }
    }
}

struct Receiver<'a, S, F> {
    stream: FramedStream<S>,
    buffer: Vec<u8>,
    options: &'a ReceiveOptions,
    tree: DestinationTree<'a>,
    /// The bytes counted against the quota.
    accepted_bytes: u64,
    report: TransferReport,
    progress: TransferProgress,
    on_progress: F,
}

impl<S: Read + Write, F: FnMut(TransferProgress)> Receiver<'_, S, F> {
    /// Sends a request for each listed file, and returns the files that the sender will now send.
    fn handle_file_list(
        &mut self,
        entries: Vec<FileListEntry>,
    ) -> Result<Vec<IncomingFile>, CopyError> {
        if entries.len() > MAX_FILE_LIST_ENTRIES {
            return Err(CopyError::from_protocol_violation("the file list has too many entries"));
        }
        let (mut requests, mut expected_files, mut paths) =
            (Vec::new(), Vec::new(), BTreeSet::new());
        for entry in entries {
            let (location, kind, attributes) = match entry {
                FileListEntry::Found(location, kind, attributes) => (location, kind, attributes),
                FileListEntry::Unreadable(file_error) => {
                    self.record_sender_error(file_error)?;
                    continue;
                }
            };
            let target = self.tree.add_entry(&location, &kind, attributes, &mut self.report)?;
            let FileType::File { size } = kind else { continue };
            let mut request = FileRequest::Nothing;
            if let Some(target) = target {
                let is_first = paths.insert(target.path.clone());
                let mut incoming_file =
                    IncomingFile::new(target, size, attributes, &self.options.key);
                match self.charge_quota(size).and_then(|()| incoming_file.build_request(is_first)) {
                    Ok(file_request) => {
                        request = file_request;
                        expected_files.push(incoming_file);
                    }
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                        return Err(CopyError::Busy(incoming_file.target.path));
                    }
                    Err(error) => self.record_file_error(&incoming_file, error),
                }
            }
            requests.push(request);
        }
        self.stream.write_message(&requests)?;
        self.stream.flush()?;
        Ok(expected_files)
    }

    fn charge_quota(&mut self, size: u64) -> io::Result<()> {
        let accepted = self.accepted_bytes.saturating_add(size);
        if let Some(quota) = self.options.quota.filter(|quota| accepted > quota.0) {
            return Err(io::Error::other(format!(
                "the file would make the transfer exceed its quota of {quota}"
            )));
        }
        self.accepted_bytes = accepted;
        Ok(())
    }

    /// Receives and commits `expected_files`, and returns the files that succeeded.
    fn receive_batch(
        &mut self,
        expected_files: Vec<IncomingFile>,
    ) -> Result<Vec<IncomingFile>, CopyError> {
        let (mut complete, mut committed) = (Vec::new(), Vec::new());
        for mut incoming_file in expected_files {
            if self.receive_file(&mut incoming_file)? {
                complete.push(incoming_file);
            }
        }
        let mut syncer = GroupSyncer::from_group_size(complete.len());
        for incoming_file in complete {
            let conflict_result =
                incoming_file.check_conflicts(&mut self.tree.conflict_detector, &mut self.report);
            match conflict_result
                .and_then(|()| incoming_file.commit_file(&mut syncer, self.options))
            {
                Ok(()) => {
                    self.report.file_count += 1;
                    self.report.total_bytes += incoming_file.size;
                    committed.push(incoming_file);
                }
                Err(error) => self.record_file_error(&incoming_file, error),
            }
        }
        Ok(committed)
    }

    /// Returns whether the file is complete, with its metadata applied. Otherwise the error is
    /// added to the report.
    fn receive_file(&mut self, incoming_file: &mut IncomingFile) -> Result<bool, CopyError> {
        let mut message = self.stream.read_message()?;
        // After a failed write, the file's remaining messages are still read, so that the next file
        // can be received.
        let mut write_result = Ok(());
        if let DataMessage::Start { resume } = message {
            write_result = incoming_file.begin_write(resume);
            self.progress.resumed += incoming_file.get_received_bytes();
            self.report_progress(incoming_file.get_received_bytes());
            message = self.receive_data(incoming_file, &mut write_result)?;
        } else if !matches!(message, DataMessage::Abort(_)) {
            return Err(CopyError::from_protocol_violation(
                "expected a Start message for the file",
            ));
        }
        match (message, write_result) {
            (DataMessage::Abort(file_error), _) => {
                incoming_file.discard_partial_file();
                self.record_sender_error(file_error)?;
            }
            (DataMessage::End(_), Err(error)) => self.record_file_error(incoming_file, error),
            (DataMessage::End(hash), Ok(())) if incoming_file.is_complete(hash) => {
                match incoming_file.apply_metadata() {
                    Ok(()) => return Ok(true),
                    Err(error) => self.record_file_error(incoming_file, error),
                }
            }
            (DataMessage::End(_), Ok(())) => {
                incoming_file.discard_partial_file();
                return Err(CopyError::ChecksumMismatch(incoming_file.target.path.clone()));
            }
            _ => {
                return Err(CopyError::from_protocol_violation(
                    "expected an End message for the file",
                ));
            }
        }
        Ok(false)
    }

    /// Receives data messages, and returns the first message that is not data.
    fn receive_data(
        &mut self,
        incoming_file: &mut IncomingFile,
        write_result: &mut io::Result<()>,
    ) -> Result<DataMessage, CopyError> {
        let mut remaining_bytes = incoming_file.size - incoming_file.get_received_bytes();
        loop {
            let message = self.stream.read_message()?;
            let DataMessage::Data(length) = message else { return Ok(message) };
            remaining_bytes = (remaining_bytes.checked_sub(length.into())).ok_or_else(|| {
                CopyError::from_protocol_violation("the file's data exceeds its listed size")
            })?;
            let mut unread = length as usize;
            while unread > 0 {
                let (data, read_result) =
                    self.stream.read_data(&mut self.buffer[..unread.min(CHUNK_BYTES)]);
                unread -= data.len();
                if write_result.is_ok() {
                    *write_result = incoming_file.write(data);
                }
                read_result?;
            }
            self.report_progress(length.into());
        }
    }

    fn report_progress(&mut self, bytes: u64) {
        self.progress.transferred += bytes;
        (self.on_progress)(self.progress);
    }

    fn record_file_error(&mut self, incoming_file: &IncomingFile, error: io::Error) {
        incoming_file.discard_partial_file();
        self.report.add_failure(FileError::new(
            incoming_file.target.item_index,
            &incoming_file.target.path,
            error,
        ));
    }

    fn record_sender_error(&mut self, file_error: FileError) -> Result<(), CopyError> {
        if file_error.item_index >= self.options.destinations.len() {
            return Err(CopyError::from_protocol_violation(
                "an error refers to an item index that the job did not declare",
            ));
        }
        if self.options.is_item_declined(file_error.item_index) {
            self.report.mark_undelivered(file_error.item_index);
        } else {
            self.report.add_failure(file_error);
        }
        Ok(())
    }
}
