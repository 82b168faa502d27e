//! Fuzzes the parsing of plain and compressed logs in the Standard Workload Format.

#![no_main]

use hansa_replay::Workload;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let log =
        tempfile::NamedTempFile::new_in("/dev/shm").expect("failed to create a temporary file");
    std::fs::write(&log, bytes).expect("failed to write the log");
    if let Err(error) = Workload::from_swf(log.path()) {
        assert!(!error.to_string().is_empty());
    }
});
