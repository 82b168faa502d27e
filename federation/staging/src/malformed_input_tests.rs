//! Tests the receiver with malformed messages that [`send_files`](crate::send_files) never writes.

use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;

use hansa_model::frame;
use serde_bytes::ByteBuf;

use crate::protocol::{
    DataMessage, EntryLocation, FileList, FileListEntry, FileMetadata, FileType,
};
use crate::{CopyError, Destination, ReceiveOptions, TransferReport, receive_files};

/// A stream that replays recorded bytes and discards writes.
struct ReplayStream<'a>(&'a [u8]);

impl Read for ReplayStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for ReplayStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn replay_messages(
    output_directory: &Path,
    entries: Vec<(EntryLocation, FileType)>,
    messages: &[DataMessage],
) -> Result<TransferReport, CopyError> {
    let attributes = FileMetadata::from_metadata(&fs::metadata("/").unwrap());
    let entries = entries
        .into_iter()
        .map(|(location, kind)| FileListEntry::Found(location, kind, attributes));
    let file_list = FileList { entries: entries.collect(), total_bytes: 0, is_last: true };
    let mut bytes = Vec::new();
    frame::append_frame(&file_list, &mut bytes).unwrap();
    for message in messages {
        frame::append_frame(message, &mut bytes).unwrap();
        if let DataMessage::Data(length) = message {
            bytes.resize(bytes.len() + *length as usize, b'x');
        }
    }
    let options = ReceiveOptions {
        destinations: vec![Destination::from_path(output_directory.join("out"))],
        ..ReceiveOptions::default()
    };
    receive_files(ReplayStream(&bytes), &options, |_| {})
}

fn create_child_location(depth: usize, name: &str) -> EntryLocation {
    EntryLocation::Child { depth, name: ByteBuf::from(name) }
}

fn create_symlink_type(target: &str) -> FileType {
    FileType::Symlink { link_target: ByteBuf::from(target) }
}

const ROOT_ENTRY: (EntryLocation, FileType) = (EntryLocation::Item(0), FileType::Directory);

#[test]
fn invalid_or_reserved_entry_name_is_protocol_error() {
    let partial = format!(".hansa-partial-{}", "0".repeat(40));
    for name in ["", ".", "..", "../up", "/", "/absolute", "a/b", "a/", "./a", &partial] {
        let output_directory = tempfile::tempdir().unwrap();
        let result = replay_messages(
            output_directory.path(),
            vec![ROOT_ENTRY, (create_child_location(1, name), FileType::Directory)],
            &[],
        );
        assert!(matches!(result, Err(CopyError::Protocol(_))), "{name:?}: {result:?}");
        assert_eq!(fs::read_dir(output_directory.path()).unwrap().count(), 1);
        assert_eq!(fs::read_dir(output_directory.path().join("out")).unwrap().count(), 0);
    }
}

#[test]
fn entries_outside_declared_items_are_rejected() {
    for entries in [
        vec![(EntryLocation::Item(1), FileType::Directory)],
        vec![(EntryLocation::Item(0), create_symlink_type(".."))],
        vec![(create_child_location(1, "orphan"), FileType::Directory)],
        vec![ROOT_ENTRY, (create_child_location(0, "beside"), FileType::Directory)],
        vec![
            ROOT_ENTRY,
            (create_child_location(1, "up"), create_symlink_type("..")),
            (create_child_location(2, "through"), FileType::Directory),
        ],
    ] {
        let output_directory = tempfile::tempdir().unwrap();
        assert!(
            !replay_messages(output_directory.path(), entries, &[]).unwrap_err().is_transient()
        );
        assert!(
            fs::read_dir(output_directory.path())
                .unwrap()
                .all(|entry| entry.unwrap().file_name() == "out")
        );
    }
}

#[test]
fn symlink_relisted_as_directory_is_not_followed() {
    let output_directory = tempfile::tempdir().unwrap();
    let entries = vec![
        ROOT_ENTRY,
        (create_child_location(1, "up"), create_symlink_type("..")),
        (create_child_location(1, "up"), FileType::Directory),
        (create_child_location(2, "escaped"), FileType::Directory),
    ];
    let error_summary = replay_messages(output_directory.path(), entries, &[])
        .unwrap()
        .format_error_summary()
        .unwrap();
    assert!(error_summary.ends_with("out/up: not a directory"), "{error_summary}");
    assert!(!output_directory.path().join("escaped").exists());
}

#[test]
fn data_length_differing_from_listed_size_is_rejected() {
    for sent_bytes in [2, 4] {
        let output_directory = tempfile::tempdir().unwrap();
        let hash = blake3::hash(&vec![b'x'; sent_bytes as usize]).into();
        let messages = [
            DataMessage::Start { resume: false },
            DataMessage::Data(sent_bytes),
            DataMessage::End(hash),
        ];
        assert!(
            replay_messages(
                output_directory.path(),
                vec![(EntryLocation::Item(0), FileType::File { size: 3 })],
                &messages
            )
            .is_err()
        );
        assert!(!output_directory.path().join("out").exists());
    }
}
