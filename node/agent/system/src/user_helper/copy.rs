//! Both ends of a job's file transfers. Each end derives its paths from the job's options, never
//! from the peer.
//!
//! The items of a stage-out are stdout, stderr and then the stage-out list. A checkpointable job
//! without a shared filesystem has one more item: its checkpoint. In the next attempt's stage-in,
//! the checkpoint and the output so far follow the stage-in list.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use hansa_api::StagingDirection;
use hansa_model::{ByteSize, DurationMs, OutputStream, TimestampMs, TransferProgress};
use hansa_staging::{
    CopyError, Destination, ProtectedPeriod, ReceiveOptions, Source, TransferReport,
    acknowledge_report, receive_files, receive_files_with_callback, send_files,
};

use super::checkpoint_directory::CheckpointDirectory;
use super::cleanup::StagedFileCleaner;
use super::message::{HelperMessage, TransferError, send_helper_message};
use super::request::{ExecutorEndpoint, OriginEndpoint, StageOutScope};
use super::results::PartialResults;
use super::staging_entry::{ResolvedStagingEntry, StagedInFiles};
use crate::account::Account;
use crate::paths::{SPOOL_FILE_NAMES, format_attempt_name};
use crate::{clock, journal};

const OUTPUT_STREAMS: [OutputStream; 2] = [OutputStream::Stdout, OutputStream::Stderr];
const PROGRESS_INTERVAL: DurationMs = DurationMs(250);
/// Spool file names: the staged-in files, their fingerprints by storage path, and the indexes of
/// the items already staged out.
const STAGED_FILE_NAME: &str = "staged";
const FINGERPRINTS_FILE_NAME: &str = "fetched";
const DELIVERED_FILE_NAME: &str = "arrived";

impl From<CopyError> for TransferError {
    fn from(error: CopyError) -> Self {
        if error.is_transient() {
            Self::Transient(error.to_string())
        } else {
            Self::Permanent(error.to_string())
        }
    }
}

impl From<journal::JournalError> for TransferError {
    fn from(error: journal::JournalError) -> Self {
        Self::Permanent(error.to_string())
    }
}

fn check_report(report: &TransferReport) -> Result<(), TransferError> {
    report.format_error_summary().map_or(Ok(()), |message| Err(TransferError::Permanent(message)))
}

fn create_progress_reporter() -> impl FnMut(hansa_staging::TransferProgress) {
    let mut next_report = TimestampMs(0);
    move |progress| {
        if clock::read_monotonic() >= next_report {
            next_report = clock::read_monotonic() + PROGRESS_INTERVAL;
            send_helper_message(&HelperMessage::Progress(TransferProgress {
                transferred: ByteSize(progress.transferred),
                total: ByteSize(progress.total),
            }));
        }
    }
}

fn build_destination(path: &Path, source: &Path, creates_parents: bool) -> Destination {
    let file_name = source.file_name().map(Into::into);
    Destination { file_name, creates_parents, ..Destination::from_path(path) }
}

impl ExecutorEndpoint {
    fn list_staging_entries(
        &self,
        direction: StagingDirection,
        account: &Account,
    ) -> Vec<ResolvedStagingEntry> {
        let base = self.paths.get_work_dir(&self.job).unwrap_or_else(|| account.home.clone());
        ResolvedStagingEntry::resolve_entries(
            &self.job.attempt.job,
            &self.job.spec.files,
            direction,
            &base,
        )
    }

    /// Returns the checkpoint's path, if it must be transferred to or from the origin.
    fn get_transferable_checkpoint(&self) -> Option<PathBuf> {
        self.paths
            .get_checkpoint_directory(&self.job)
            .filter(|_| self.job.needs_file_transfer)
            .map(|directory| directory.get_saved_path())
    }

    /// Returns the job's partial results, or `None` if the job stages nothing out of a sandbox.
    pub(super) fn list_results(
        &self,
        account: &Account,
    ) -> Result<Option<PartialResults>, TransferError> {
        let items = self.list_staging_entries(StagingDirection::StageOut, account);
        let directories =
            self.paths.get_sandbox_dir(&self.job).zip(self.paths.get_spool_dir(&self.job));
        let Some((sandbox, spool)) = directories.filter(|_| !items.is_empty()) else {
            return Ok(None);
        };
        let staged_in = journal::load_value(&spool.join(STAGED_FILE_NAME))?.unwrap_or_default();
        Ok(Some(PartialResults { sandbox, items, staged_in }))
    }

    fn create_cleaner(&self) -> StagedFileCleaner {
        StagedFileCleaner {
            sandbox: self.paths.get_sandbox_dir(&self.job),
            needs_file_transfer: self.job.needs_file_transfer,
        }
    }
}

pub fn stage_in(
    socket: &UnixStream,
    endpoint: &ExecutorEndpoint,
    account: &Account,
    quota: ByteSize,
) -> Result<(), TransferError> {
    let (items, cleaner) = (
        endpoint.list_staging_entries(StagingDirection::StageIn, account),
        endpoint.create_cleaner(),
    );
    let results = endpoint.list_staging_entries(StagingDirection::StageOut, account);
    // Outside a sandbox, files that already existed and stage-out sources must not be cleaned up.
    let is_outside_sandbox = |path: &&PathBuf| {
        let existing = path.ancestors().find(|ancestor| ancestor.exists());
        existing.is_none_or(|existing| cleaner.resolve_in_sandbox(existing).is_none())
    };
    let present = items.iter().map(|item| &item.execution_path).filter(|path| path.exists());
    let preserved = present.chain(results.iter().map(|item| &item.execution_path));
    let preserved: BTreeSet<_> = preserved.filter(is_outside_sandbox).collect();
    let mut destinations: Vec<_> = items
        .iter()
        .map(|item| build_destination(&item.execution_path, &item.storage_path, true))
        .collect();
    if let Some((checkpoint, spool)) =
        endpoint.get_transferable_checkpoint().zip(endpoint.paths.get_spool_dir(&endpoint.job))
    {
        destinations
            .push(Destination { creates_parents: true, ..Destination::from_path(checkpoint) });
        destinations.extend(SPOOL_FILE_NAMES.map(|name| Destination::from_path(spool.join(name))));
    }
    let options = ReceiveOptions {
        key: format_attempt_name(&endpoint.job.attempt),
        destinations,
        quota: Some(quota),
        ..ReceiveOptions::default()
    };
    let mut staged_in_files = StagedInFiles::new();
    let record_fingerprint = |index: usize, relative_path: &Path, fingerprint| {
        let stored = items.get(index).map(|item| item.storage_path.join(relative_path));
        let is_stage_out_target =
            |stored: &PathBuf| results.iter().any(|item| stored.starts_with(&item.storage_path));
        staged_in_files
            .extend(stored.filter(is_stage_out_target).map(|stored| (stored.into(), fingerprint)));
    };
    check_report(&receive_files_with_callback(
        socket,
        &options,
        create_progress_reporter(),
        record_fingerprint,
    )?)?;
    let removable = items.iter().filter(|item| !preserved.contains(&item.execution_path));
    let staged: Vec<_> = removable.flat_map(|item| cleaner.list_staged_files(item)).collect();
    let Some(spool) = endpoint.paths.get_spool_dir(&endpoint.job) else { return Ok(()) };
    if !staged_in_files.is_empty() {
        journal::save_value(&spool.join(FINGERPRINTS_FILE_NAME), &staged_in_files)?;
    }
    Ok(journal::save_value(&spool.join(STAGED_FILE_NAME), &staged)?)
}

/// Sends the job's staged files if `quota` is `None`, and otherwise receives them. The files have
/// the same paths on the host and in the VM.
pub fn transfer_vm_files(
    socket: &UnixStream,
    endpoint: &ExecutorEndpoint,
    account: &Account,
    direction: StagingDirection,
    quota: Option<ByteSize>,
) -> Result<(), TransferError> {
    let items = endpoint.list_staging_entries(direction, account);
    if quota.is_none() {
        let sources: Vec<_> =
            items.iter().map(|item| item.build_node_source(&StagedInFiles::new())).collect();
        check_report(&send_files(socket, &sources, |_| {})?)?;
        if direction == StagingDirection::StageIn {
            // Remove the host's copies, or a file that the job deletes in the VM would still be
            // staged out from the host.
            let cleaner = endpoint.create_cleaner();
            for item in &items {
                cleaner.remove_sent_files(item);
            }
            cleaner.remove_empty_directories();
        }
        return Ok(());
    }
    let to_destination = |item: ResolvedStagingEntry| Destination {
        creates_parents: true,
        ..Destination::from_path(item.execution_path)
    };
    let destinations = items.into_iter().map(to_destination).collect();
    let options = ReceiveOptions {
        key: format_attempt_name(&endpoint.job.attempt),
        destinations,
        quota,
        ..ReceiveOptions::default()
    };
    check_report(&receive_files(socket, &options, |_| {})?)
}

/// Stages out and cleans up. Idempotent: delivered items are recorded before they are removed, and
/// are not resent.
pub fn finish_attempt(
    socket: &UnixStream,
    endpoint: &ExecutorEndpoint,
    account: &Account,
    scope: StageOutScope,
    succeeded: bool,
) -> Result<(), TransferError> {
    let files = &endpoint.job.spec.files;
    for (output_stream, should_remove) in
        OUTPUT_STREAMS.into_iter().zip([files.remove_stdout, files.remove_stderr])
    {
        let path = endpoint.paths.get_output_path(&endpoint.job, output_stream);
        let is_not_joined = endpoint.job.spec.resolve_joined_stream(output_stream) == output_stream;
        if succeeded
            && should_remove
            && is_not_joined
            && fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_file())
        {
            let _ = fs::remove_file(path);
        }
    }
    let Some(spool) = endpoint.paths.get_spool_dir(&endpoint.job) else { return Ok(()) };
    let cleaner = endpoint.create_cleaner();
    if scope != StageOutScope::Nothing {
        let items = endpoint.list_staging_entries(StagingDirection::StageOut, account).into_iter();
        let items: Vec<_> =
            items.map(|item| (scope == StageOutScope::All).then_some(item)).collect();
        let (delivered, report) = stage_out(
            socket,
            &spool,
            &items,
            endpoint.get_transferable_checkpoint(),
            files.append,
        )?;
        let select_items = |predicate: &dyn Fn(usize) -> bool| -> Vec<&ResolvedStagingEntry> {
            let indexed = (SPOOL_FILE_NAMES.len()..).zip(&items);
            indexed.filter(|(index, _)| predicate(*index)).flat_map(|(_, item)| item).collect()
        };
        let undelivered = select_items(&|index| !report.is_delivered(index));
        for item in select_items(&|index| delivered.contains(&index)) {
            if !undelivered.iter().any(|other| item.overlaps_with(other)) {
                cleaner.remove_sent_files(item);
            }
        }
        check_report(&report)?;
    }
    cleaner.remove_unchanged_files(
        &journal::load_value::<Vec<_>>(&spool.join(STAGED_FILE_NAME))?.unwrap_or_default(),
    );
    cleaner.remove_empty_directories();
    Ok(())
}

/// Returns the indexes of all items delivered so far, and the report of this transfer.
fn stage_out(
    socket: &UnixStream,
    spool: &Path,
    items: &[Option<ResolvedStagingEntry>],
    checkpoint: Option<PathBuf>,
    should_append: bool,
) -> Result<(BTreeSet<usize>, TransferReport), TransferError> {
    let mut delivered: BTreeSet<usize> =
        journal::load_value(&spool.join(DELIVERED_FILE_NAME))?.unwrap_or_default();
    let staged_in_files =
        journal::load_value(&spool.join(FINGERPRINTS_FILE_NAME))?.unwrap_or_default();
    let is_pending = |index: usize| !delivered.contains(&index);
    let to_source =
        |index, path: PathBuf| (is_pending(index) && path.exists()).then(|| Source::from(path));
    let output =
        SPOOL_FILE_NAMES.iter().enumerate().map(|(index, name)| to_source(index, spool.join(name)));
    let results = (SPOOL_FILE_NAMES.len()..).zip(items).map(|(index, item)| {
        item.as_ref().filter(|_| is_pending(index))?.build_node_source(&staged_in_files)
    });
    let checkpoint = checkpoint.map(|path| to_source(SPOOL_FILE_NAMES.len() + items.len(), path));
    let sources: Vec<_> = output.chain(results).chain(checkpoint).collect();
    let report = send_files(socket, &sources, create_progress_reporter())?;
    delivered.extend(
        (0..sources.len()).filter(|&index| sources[index].is_some() && report.is_delivered(index)),
    );
    if !items.is_empty() || !report.is_complete() || should_append {
        journal::save_value(&spool.join(DELIVERED_FILE_NAME), &delivered)?;
    }
    if should_append {
        // A receiver with nothing to append has already closed the stream.
        let _ = acknowledge_report(socket);
    }
    Ok((delivered, report))
}

pub fn serve_origin_transfer(
    socket: &UnixStream,
    endpoint: &OriginEndpoint,
    quota: ByteSize,
) -> Result<(), TransferError> {
    let OriginEndpoint { job, spec, direction, needs_file_transfer, constraints } = endpoint;
    let resolve_items = |direction| {
        ResolvedStagingEntry::resolve_entries(job, &spec.files, direction, Path::new(""))
            .into_iter()
    };
    let (inputs, appends) = (resolve_items(StagingDirection::StageIn), spec.files.append);
    let checkpoint_directory = spec
        .get_checkpoint_path(job)
        .filter(|_| *needs_file_transfer)
        .map(|path| CheckpointDirectory(path.into()));
    let output =
        OUTPUT_STREAMS.map(|output_stream| PathBuf::from(spec.get_output_path(job, output_stream)));
    if *direction == StagingDirection::StageIn {
        let mut sources: Vec<_> = inputs.map(|item| Some(item.build_storage_source())).collect();
        if let Some(checkpoint_directory) = checkpoint_directory {
            let checkpoint = checkpoint_directory
                .find_checkpoint()
                .map_err(TransferError::with_path_context(&checkpoint_directory.0))?;
            let used_paths = OUTPUT_STREAMS.map(|output_stream| {
                PathBuf::from(spec.get_output_path(job, spec.resolve_joined_stream(output_stream)))
            });
            let find_existing_output = |index: usize| {
                let path = Some(&output[index]).filter(|path| !output[..index].contains(path));
                let continues_output = checkpoint.is_some() && !appends;
                path.filter(|path| continues_output && used_paths.contains(path) && path.is_file())
                    .cloned()
            };
            sources.extend(
                [checkpoint.clone(), find_existing_output(0), find_existing_output(1)]
                    .map(|path| path.map(Source::from)),
            );
        }
        return check_report(&send_files(socket, &sources, |_| {})?);
    }
    let results = resolve_items(StagingDirection::StageOut).map(|item| Destination {
        is_declined: constraints.skips_results,
        ..build_destination(&item.storage_path, &item.execution_path, false)
    });
    checkpoint_directory.iter().try_for_each(|checkpoint_directory| {
        checkpoint_directory
            .create_directory()
            .map_err(TransferError::with_path_context(&checkpoint_directory.0))
    })?;
    let checkpoint_destination = checkpoint_directory
        .iter()
        .map(|directory| Destination::from_path(directory.get_new_path()));
    let output = output.map(|path| Destination {
        appends,
        is_exclusive: true,
        ..Destination::from_path(path)
    });
    let options = ReceiveOptions {
        key: job.to_string(),
        destinations: output.into_iter().chain(results).chain(checkpoint_destination).collect(),
        quota: Some(quota),
        other_declared_paths: inputs.map(|item| item.storage_path).collect(),
        rejects_conflicts: true,
        protected_period: constraints
            .protected_period
            .map(|period| ProtectedPeriod::new(period.into())),
    };
    let report = receive_files(socket, &options, |_| {})?;
    if let Some(checkpoint_directory) =
        checkpoint_directory.filter(|_| report.is_delivered(options.destinations.len() - 1))
    {
        checkpoint_directory
            .commit_received_checkpoint()
            .map_err(TransferError::with_path_context(&checkpoint_directory.0))?;
    }
    check_report(&report)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::user_helper::cleanup::StagedFile;

    #[test]
    fn spool_file_formats_match_golden_files() {
        hansa_golden::check_format::<Vec<StagedFile>>("spool-staged");
        hansa_golden::check_format::<StagedInFiles>("spool-fetched");
        hansa_golden::check_format::<BTreeSet<usize>>("spool-arrived");
    }
}
