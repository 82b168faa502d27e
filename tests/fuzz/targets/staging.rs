//! Fuzzes the staging receiver, which must not write outside its destinations for any input.

#![no_main]

use std::fs;
use std::io::{self, Read, Write};

use hansa_model::ByteSize;
use hansa_staging::{Destination, ReceiveOptions, receive_files};

struct MockSender(io::Cursor<Vec<u8>>);

impl Read for MockSender {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for MockSender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

// The fuzzer supplies the frame bodies. The length prefixes are added here, because it would rarely
// generate valid ones.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let frames = input.split(|byte| *byte == b'|');
    let framed = frames.flat_map(|body| [&(body.len() as u32).to_le_bytes(), body].concat());
    let sender = MockSender(io::Cursor::new(framed.collect()));

    // Use tmpfs, so that syncs are free.
    let root = tempfile::tempdir_in("/dev/shm").expect("failed to create a temporary directory");
    let destinations =
        ["out", "out/a/b"].map(|name| Destination::from_path(root.path().join(name)));
    let options = ReceiveOptions {
        destinations: destinations.into(),
        quota: Some(ByteSize(99)),
        ..ReceiveOptions::default()
    };
    let _ = receive_files(sender, &options, |_| {});

    for entry in fs::read_dir(&root).expect("failed to list the temporary directory").flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        assert!(name == "out" || name.starts_with(".hansa-partial-"), "{name}");
    }
    assert!(["out", "out/a", "out/a/b"].iter().all(|name| !root.path().join(name).is_symlink()));
});
