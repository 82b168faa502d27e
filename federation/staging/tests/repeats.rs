//! Tests repeated and late transfers: they append once, and do not replace newer files.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use hansa_staging::{
    Destination, ProtectedPeriod, ReceiveOptions, TransferReport, acknowledge_report,
    receive_files, send_files,
};

fn run_transfer(source: &Path, options: &ReceiveOptions, acknowledges: bool) -> TransferReport {
    let (sender, receiver) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| receive_files(receiver, options, |_| {}).unwrap());
        let report = send_files(&sender, &[Some(source.to_owned().into())], |_| {}).unwrap();
        if acknowledges {
            acknowledge_report(&sender).unwrap();
        }
        drop(sender);
        report
    })
}

fn create_receive_options(key: &str, destination: Destination) -> ReceiveOptions {
    ReceiveOptions { key: key.into(), destinations: vec![destination], ..ReceiveOptions::default() }
}

#[test]
fn output_is_appended_once_despite_lost_reports() {
    let directory = tempfile::tempdir().unwrap();
    let [source, log] = ["source", "log"].map(|name| directory.path().join(name));
    fs::write(&source, "same\n").unwrap();
    let [first, second] = ["1", "2"].map(|key| {
        create_receive_options(key, Destination { appends: true, ..Destination::from_path(&log) })
    });
    assert!(run_transfer(&source, &first, false).is_complete());
    // Simulate a receiver that crashed in the middle of the write.
    fs::write(&log, "sa").unwrap();
    assert!(run_transfer(&source, &first, false).is_complete());
    assert!(run_transfer(&source, &second, true).is_complete());
    assert!(run_transfer(&source, &first, true).is_complete());
    assert_eq!(fs::read_to_string(&log).unwrap(), "same\nsame\n");
    assert_eq!(
        fs::read_dir(directory.path()).unwrap().count(),
        2,
        "an append marker was not removed"
    );
}

#[test]
fn protected_entries_are_kept_and_new_files_are_delivered() {
    let directory = tempfile::tempdir().unwrap();
    let [source, destination] = ["source", "destination"].map(|name| directory.path().join(name));
    for (root, text) in [(&source, "late"), (&destination, "newer")] {
        fs::create_dir(root).unwrap();
        fs::write(root.join("file"), text).unwrap();
        symlink(text, root.join("link")).unwrap();
    }
    fs::write(source.join("new"), "late").unwrap();
    let protected_period = Some(ProtectedPeriod::new(Duration::from_secs(3600)));
    let options = ReceiveOptions {
        protected_period,
        ..create_receive_options("1", Destination::from_path(&destination))
    };
    for _ in 0..2 {
        assert_eq!(run_transfer(&source, &options, false).failure_count, 2);
    }
    assert_eq!(fs::read_to_string(destination.join("file")).unwrap(), "newer");
    assert_eq!(fs::read_link(destination.join("link")).unwrap(), Path::new("newer"));
    assert_eq!(fs::read_dir(&destination).unwrap().count(), 3);
}

#[test]
fn declined_item_is_skipped_without_failure() {
    let directory = tempfile::tempdir().unwrap();
    let [source, destination] = ["source", "destination"].map(|name| directory.path().join(name));
    let options = create_receive_options(
        "1",
        Destination { is_declined: true, ..Destination::from_path(&destination) },
    );
    let missing = run_transfer(&source, &options, false);
    fs::create_dir_all(source.join("inner")).unwrap();
    fs::write(source.join("inner/file"), "data").unwrap();
    for report in [missing, run_transfer(&source, &options, false)] {
        assert!(report.is_complete() && !report.is_delivered(0), "{report:?}");
    }
    assert!(!destination.exists());
}
