//! Tests transfers between two threads, over a socket that can disconnect or corrupt a byte.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use hansa_model::ByteSize;
use hansa_staging::{
    CopyError, Destination, ReceiveOptions, Source, TransferProgress, TransferReport,
    receive_files, send_files,
};
use tempfile::TempDir;

#[derive(Clone, Copy)]
enum StreamFault {
    None,
    DisconnectAfter(usize),
    CorruptAt(usize),
}

/// The sender's end of the socket, with fault injection.
struct FaultyStream {
    socket: UnixStream,
    fault: StreamFault,
    sent_bytes: usize,
}

impl Read for FaultyStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer)
    }
}

impl Write for FaultyStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut bytes = bytes.to_vec();
        match self.fault {
            StreamFault::DisconnectAfter(limit) => bytes.truncate(limit - self.sent_bytes),
            StreamFault::CorruptAt(offset)
                if (self.sent_bytes..self.sent_bytes + bytes.len()).contains(&offset) =>
            {
                bytes[offset - self.sent_bytes] ^= 1;
            }
            _ => {}
        }
        self.socket.write_all(&bytes)?;
        self.sent_bytes += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct TransferFixture {
    root: TempDir,
    sources: Vec<Option<Source>>,
    options: ReceiveOptions,
    /// The number of bytes that the latest try wrote to the socket.
    sent_bytes: usize,
    progress: TransferProgress,
}

impl TransferFixture {
    /// Each pair is a source and its destination, both relative to a new temporary directory.
    fn from_items(items: &[(&str, &str)]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let sources = items.iter().map(|(from, _)| Some(root.path().join(from).into())).collect();
        let destinations = items.iter().map(|(_, to)| Destination::from_path(root.path().join(to)));
        let options =
            ReceiveOptions { destinations: destinations.collect(), ..ReceiveOptions::default() };
        Self { root, sources, options, sent_bytes: 0, progress: TransferProgress::default() }
    }

    fn resolve_path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    fn write_file(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.resolve_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.resolve_path(name)).unwrap()
    }

    fn find_partial_file(&self) -> Option<PathBuf> {
        let mut paths = fs::read_dir(self.root.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.find(|path| path.to_string_lossy().contains(".hansa-partial-"))
    }

    fn run_transfer(&mut self) -> TransferReport {
        self.run_transfer_with_fault(StreamFault::None).unwrap()
    }

    fn run_transfer_with_fault(&mut self, fault: StreamFault) -> Result<TransferReport, CopyError> {
        let (socket, receiver_socket) = UnixStream::pair().unwrap();
        let Self { sources, options, sent_bytes, progress, .. } = self;
        thread::scope(|scope| {
            let receiver = scope
                .spawn(|| receive_files(receiver_socket, options, |update| *progress = update));
            let mut stream = FaultyStream { socket, fault, sent_bytes: 0 };
            let sender_result = send_files(&mut stream, sources, |_| {});
            *sent_bytes = stream.sent_bytes;
            drop(stream);
            let receiver_result = receiver.join().unwrap();
            assert_eq!(sender_result.ok().as_ref(), receiver_result.as_ref().ok());
            receiver_result
        })
    }
}

fn generate_random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Returns the mode, mtime and content of every entry under `root`.
fn describe_tree(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut entries = BTreeMap::new();
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            let metadata = path.symlink_metadata().unwrap();
            let content = if metadata.is_dir() {
                directories.push(path.clone());
                String::new()
            } else if metadata.is_symlink() {
                path.read_link().unwrap().display().to_string()
            } else {
                blake3::hash(&fs::read(&path).unwrap()).to_string()
            };
            let line = format!("{:o} {:?} {content}", metadata.mode(), metadata.modified());
            entries.insert(path.strip_prefix(root).unwrap().to_owned(), line);
        }
    }
    entries
}

#[test]
fn tree_transfer_preserves_modes_mtimes_symlinks_and_unusual_names() {
    let mut fixture = TransferFixture::from_items(&[("in", "out")]);
    fixture.write_file("in/bin/run", "#!/bin/sh\n");
    fixture.write_file("in/locked/empty", "");
    fixture.write_file(OsStr::from_bytes(b"in/caf\xe9 \n"), generate_random_bytes(1, 600_000));
    fixture.write_file(format!("in/{}", "n".repeat(255)), "the longest name");
    for index in 0..600 {
        fixture.write_file(format!("in/many/{}/{index}", index % 20), index.to_string());
    }
    fs::create_dir(fixture.resolve_path("in/void")).unwrap();
    symlink("../nowhere", fixture.resolve_path("in/dangling")).unwrap();
    symlink("bin", fixture.resolve_path("in/to-bin")).unwrap();
    fs::set_permissions(fixture.resolve_path("in/bin/run"), Permissions::from_mode(0o555)).unwrap();
    fs::set_permissions(fixture.resolve_path("in/locked"), Permissions::from_mode(0o500)).unwrap();

    for _ in 0..2 {
        let report = fixture.run_transfer();
        assert_eq!((report.format_error_summary(), report.file_count), (None, 604));
        assert_eq!(
            (fixture.progress.transferred, fixture.progress.total),
            (report.total_bytes, report.total_bytes)
        );
        assert_eq!(
            describe_tree(&fixture.resolve_path("out")),
            describe_tree(&fixture.resolve_path("in"))
        );
    }
    for locked in ["in/locked", "out/locked"] {
        fs::set_permissions(fixture.resolve_path(locked), Permissions::from_mode(0o700)).unwrap();
    }
}

#[test]
fn interrupted_transfer_resumes_at_last_received_byte() {
    let mut fixture = TransferFixture::from_items(&[("in", "out")]);
    fixture.write_file("in", generate_random_bytes(2, 2_000_000));
    fixture.write_file("out", "the old content");
    assert!(
        fixture
            .run_transfer_with_fault(StreamFault::DisconnectAfter(1_234_567))
            .unwrap_err()
            .is_transient()
    );
    assert_eq!(fixture.read_file("out"), b"the old content");
    let partial_size = fixture.find_partial_file().unwrap().metadata().unwrap().len();
    assert!(partial_size > 1_234_400, "{partial_size}");

    assert_eq!(fixture.run_transfer().resumed_bytes, partial_size);
    assert!(fixture.sent_bytes < 766_000, "{}", fixture.sent_bytes);
    assert!(
        fixture.read_file("out") == fixture.read_file("in")
            && fixture.find_partial_file().is_none()
    );

    assert_eq!(fixture.run_transfer().resumed_bytes, 2_000_000);
    assert!(fixture.sent_bytes < 200, "{}", fixture.sent_bytes);
}

#[test]
fn random_trees_transfer_despite_random_disconnects() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fixture = TransferFixture::from_items(&[("in", "out")]);
        for index in 0..random.u64(1..30) {
            let directory = "d/".repeat(random.usize(..4));
            fixture.write_file(
                format!("in/{directory}{index}"),
                generate_random_bytes(index, random.usize(..40_000)),
            );
        }
        let try_count = (1..100).find(|_| {
            fixture
                .run_transfer_with_fault(StreamFault::DisconnectAfter(random.usize(..90_000)))
                .is_ok()
        });
        assert!(try_count.is_some(), "seed {seed} makes no progress");
        assert_eq!(
            describe_tree(&fixture.resolve_path("out")),
            describe_tree(&fixture.resolve_path("in")),
            "seed {seed}"
        );
    }
}

#[test]
fn changed_source_with_same_size_and_mtime_is_resent() {
    for fault in [StreamFault::DisconnectAfter(50_000), StreamFault::None] {
        let mut fixture = TransferFixture::from_items(&[("in", "out")]);
        fixture.write_file("in", generate_random_bytes(3, 100_000));
        let modified = fixture.resolve_path("in").metadata().unwrap().modified().unwrap();
        let _ = fixture.run_transfer_with_fault(fault);
        fixture.write_file("in", generate_random_bytes(4, 100_000));
        File::open(fixture.resolve_path("in")).unwrap().set_modified(modified).unwrap();
        assert_eq!(fixture.run_transfer().resumed_bytes, 0);
        assert!(fixture.read_file("out") == fixture.read_file("in"));
    }
}

#[test]
fn source_modified_during_transfer_fails() {
    let fixture = TransferFixture::from_items(&[("in", "out")]);
    fixture.write_file("in", generate_random_bytes(5, 600_000));
    let (sender_socket, receiver_socket) = UnixStream::pair().unwrap();
    let report = thread::scope(|scope| {
        scope.spawn(|| receive_files(receiver_socket, &fixture.options, |_| {}));
        send_files(sender_socket, &fixture.sources, |_| fixture.write_file("in", "shorter"))
            .unwrap()
    });
    assert!(
        report
            .format_error_summary()
            .unwrap()
            .ends_with("in: the file changed while it was being copied")
    );
    assert!(!fixture.resolve_path("out").exists() && fixture.find_partial_file().is_none());
}

#[test]
fn corrupted_data_is_not_written_to_destination() {
    let mut fixture = TransferFixture::from_items(&[("in", "out")]);
    fixture.write_file("in", generate_random_bytes(6, 10_000));
    assert!(matches!(
        fixture.run_transfer_with_fault(StreamFault::CorruptAt(5000)),
        Err(CopyError::ChecksumMismatch(_))
    ));
    assert!(!fixture.resolve_path("out").exists());
    fixture.run_transfer();
    assert!(fixture.read_file("out") == fixture.read_file("in"));
}

#[test]
fn retry_returns_busy_while_partial_file_is_locked() {
    let mut fixture = TransferFixture::from_items(&[("in", "out")]);
    fixture.write_file("in", generate_random_bytes(7, 10_000));
    fixture.run_transfer_with_fault(StreamFault::DisconnectAfter(5000)).unwrap_err();
    let locked_file = File::open(fixture.find_partial_file().unwrap()).unwrap();
    locked_file.lock().unwrap();
    assert!(matches!(fixture.run_transfer_with_fault(StreamFault::None), Err(CopyError::Busy(_))));
    drop(locked_file);
    assert!(fixture.run_transfer().resumed_bytes > 0);
}

#[test]
fn failed_items_are_reported_and_others_are_delivered() {
    let items =
        [("absent", "a"), ("in", "no/such"), ("in", "/dev/full"), ("big", "b"), ("in", "c")];
    let mut fixture = TransferFixture::from_items(&items);
    fixture.write_file("in", "content");
    fixture.write_file("big", [0; 2000]);
    fixture.options.quota = Some(ByteSize(1024));
    let mut report = fixture.run_transfer();
    report.failures.sort_by_key(|file_error| file_error.item_index);
    let expected = ["absent: No such", "no/such: No such", "/dev/full: No space", "quota of 1kb"];
    assert_eq!(report.failures.len(), expected.len());
    for (file_error, expected) in report.failures.iter().zip(expected) {
        assert!(file_error.to_string().contains(expected), "{file_error}");
    }
    assert_eq!(
        [0, 1, 2, 3, 4].map(|item_index| report.is_delivered(item_index)),
        [false, false, false, false, true]
    );
    assert_eq!(fixture.read_file("c"), b"content");
}

#[test]
fn device_symlink_directory_and_nested_destinations_resolve() {
    let items = ["/dev/null", "alias", "results", "new/deep/file", "skipped"].map(|to| ("in", to));
    let mut fixture = TransferFixture::from_items(&items);
    fixture.write_file("in", "content");
    fixture.write_file("results/earlier", "");
    symlink("results/../real", fixture.resolve_path("alias")).unwrap();
    fixture.options.destinations[2].file_name = Some("7.site.OU".into());
    fixture.options.destinations[3].creates_parents = true;
    fixture.sources[4] = None;
    assert_eq!(fixture.run_transfer().format_error_summary(), None);
    assert!(fs::metadata("/dev/null").unwrap().file_type().is_char_device());
    assert!(
        fixture.resolve_path("alias").is_symlink() && !fixture.resolve_path("skipped").exists()
    );
    for name in ["real", "results/7.site.OU", "new/deep/file"] {
        assert_eq!(fixture.read_file(name), b"content");
    }
}

#[test]
fn directory_merge_strips_set_id_bits() {
    let mut fixture = TransferFixture::from_items(&[("in", "out")]);
    fixture.write_file("in/tool", "");
    fixture.write_file("out/mine", "kept");
    fs::set_permissions(fixture.resolve_path("in/tool"), Permissions::from_mode(0o6755)).unwrap();
    fs::set_permissions(fixture.resolve_path("out"), Permissions::from_mode(0o710)).unwrap();
    fixture.run_transfer();
    let mode = |name| fixture.resolve_path(name).metadata().unwrap().mode() & 0o7777;
    assert_eq!((mode("out/tool"), mode("out")), (0o755, 0o710));
    assert_eq!(fixture.read_file("out/mine"), b"kept");
}

#[test]
fn received_symlink_cannot_redirect_declared_path() {
    let mut fixture = TransferFixture::from_items(&[("in", "out"), ("key", "alias/inner/key")]);
    fixture.options.other_declared_paths.push(fixture.resolve_path("out/input"));
    fixture.write_file("key", "the sender's");
    fixture.write_file("private/key", "the owner's");
    fs::create_dir(fixture.resolve_path("in")).unwrap();
    symlink("out", fixture.resolve_path("alias")).unwrap();
    symlink("../private", fixture.resolve_path("in/inner")).unwrap();
    symlink("../private/key", fixture.resolve_path("in/input")).unwrap();
    assert_eq!(fixture.run_transfer().failure_count, 3);
    assert_eq!(fixture.read_file("private/key"), b"the owner's");
    assert!(describe_tree(&fixture.resolve_path("out")).is_empty());
}

#[test]
fn later_file_overwrites_same_destination_on_every_try() {
    let mut fixture = TransferFixture::from_items(&[("first", "out"), ("second", "out")]);
    fixture.write_file("first", "1");
    fixture.write_file("second", "22");
    for _ in 0..2 {
        assert!(fixture.run_transfer().is_complete());
        assert_eq!(fixture.read_file("out"), b"22");
    }
}
