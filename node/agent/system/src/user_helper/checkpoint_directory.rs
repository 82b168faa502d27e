//! The directory that stores a job's checkpoint.
//!
//! A checkpoint is written to `new` and replaces `saved` only once it is complete and synced. A
//! failed checkpoint or an interrupted transfer therefore never destroys the previous checkpoint.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use hansa_api::Assignment;
use hansa_model::ByteSize;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::message::{HelperMessage, send_helper_message};
use super::results::{PartialResults, ignore_not_found};
use super::walk::walk_tree;
use crate::paths::AgentPaths;

/// The marker file that indicates a complete checkpoint.
const DONE_FILE_NAME: &str = "done";
const POLL_INTERVAL_MS: u16 = 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckpointDirectory(pub PathBuf);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum CheckpointOperation {
    /// Looks up the checkpoint before an attempt. Sends [`HelperMessage::Opened`] if there is a
    /// checkpoint to restart from.
    Find,
    /// Restores the checkpoint's partial results, once the new attempt's sandbox exists.
    RestoreResults,
    /// Prepares the `new` directory. `keep_unfinished` retains an incomplete checkpoint whose
    /// writer may still be running.
    Begin { keep_unfinished: bool },
    /// Commits the checkpoint that the site's command has written.
    Commit { max_size: Option<ByteSize> },
    /// Waits until the job has written the checkpoint or the socket is closed, then commits it.
    Await { max_size: Option<ByteSize> },
    /// Removes the checkpoint of a successful job. With `needs_file_transfer`, leaves an empty one
    /// to replace the origin's copy.
    Discard { needs_file_transfer: bool },
}

fn remove_dir_if_exists(path: PathBuf) -> io::Result<()> {
    fs::remove_dir_all(path).or_else(ignore_not_found)
}

impl AgentPaths {
    /// The job's checkpoint directory on this node.
    pub fn get_checkpoint_directory(&self, job: &Assignment) -> Option<CheckpointDirectory> {
        let origin_path = job.spec.get_checkpoint_path(&job.attempt.job)?;
        let spooled = self
            .get_spool_dir(job)
            .filter(|_| job.needs_file_transfer)
            .map(|spool| spool.join("checkpoint"));
        Some(CheckpointDirectory(spooled.unwrap_or(origin_path.into())))
    }
}

impl CheckpointDirectory {
    pub fn get_new_path(&self) -> PathBuf {
        self.0.join("new")
    }

    pub fn get_saved_path(&self) -> PathBuf {
        self.0.join("saved")
    }

    fn get_old_path(&self) -> PathBuf {
        self.0.join("old")
    }

    fn is_complete(&self) -> bool {
        self.get_new_path().join(DONE_FILE_NAME).exists()
    }

    /// Checks that the user owns the directory: its name is predictable and its contents will be
    /// executed.
    fn check_owner(&self) -> io::Result<()> {
        let metadata = fs::symlink_metadata(&self.0)?;
        if !metadata.is_dir() || metadata.uid() != geteuid().as_raw() {
            return Err(io::Error::other("the path is not a directory owned by the job's user"));
        }
        Ok(())
    }

    pub fn create_directory(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0).and_then(|()| self.check_owner())
    }

    pub fn run_operation(
        &self,
        operation: CheckpointOperation,
        socket: &UnixStream,
        results: Option<&PartialResults>,
    ) -> io::Result<()> {
        match operation {
            CheckpointOperation::Find => self.find_checkpoint().map(|checkpoint| {
                if checkpoint.is_some() {
                    send_helper_message(&HelperMessage::Opened);
                }
            }),
            CheckpointOperation::RestoreResults => {
                results.map_or(Ok(()), |results| results.restore_files(&self.get_saved_path()))
            }
            CheckpointOperation::Begin { keep_unfinished } => {
                self.create_directory()?;
                if !keep_unfinished || self.is_complete() {
                    remove_dir_if_exists(self.get_new_path())?;
                }
                fs::create_dir_all(self.get_new_path())
            }
            CheckpointOperation::Commit { max_size } => {
                File::create(self.get_new_path().join(DONE_FILE_NAME))
                    .and_then(|_| self.commit_checkpoint(max_size, results))
            }
            CheckpointOperation::Await { max_size } => {
                let mut poll_fds = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
                while !self.is_complete() && poll(&mut poll_fds, POLL_INTERVAL_MS)? == 0 {}
                self.commit_checkpoint(max_size, results)
            }
            CheckpointOperation::Discard { needs_file_transfer } => {
                remove_dir_if_exists(self.0.clone())?;
                if needs_file_transfer { fs::create_dir_all(self.get_saved_path()) } else { Ok(()) }
            }
        }
    }

    /// Returns the latest complete checkpoint, after cleaning up one that was interrupted.
    pub fn find_checkpoint(&self) -> io::Result<Option<PathBuf>> {
        self.check_owner().or_else(ignore_not_found)?;
        remove_dir_if_exists(self.get_new_path())?;
        if !self.get_saved_path().try_exists()? && self.get_old_path().try_exists()? {
            fs::rename(self.get_old_path(), self.get_saved_path())?;
        }
        Ok(self.get_saved_path().try_exists()?.then(|| self.get_saved_path()))
    }

    /// Commits the checkpoint that another site staged out to the `new` directory, if any.
    pub fn commit_received_checkpoint(&self) -> io::Result<()> {
        match self.get_new_path().try_exists()? {
            true if self.is_complete() => self.commit_checkpoint(None, None),
            true => remove_dir_if_exists(self.0.clone()),
            // Remove the directory from `create_directory` unless it holds a checkpoint.
            false => fs::remove_dir(&self.0).or(Ok(())),
        }
    }

    fn commit_checkpoint(
        &self,
        max_size: Option<ByteSize>,
        results: Option<&PartialResults>,
    ) -> io::Result<()> {
        if !self.is_complete() {
            return Err(io::Error::other(format!("the job did not write `{DONE_FILE_NAME}`")));
        }
        results.map(|results| results.save_files(&self.get_new_path())).transpose()?;
        let entries = walk_tree(&self.get_new_path());
        let size = ByteSize(
            entries
                .iter()
                .filter(|(_, metadata)| metadata.is_file())
                .map(|(_, metadata)| metadata.len())
                .sum(),
        );
        if let Some(max_size) = max_size.filter(|max_size| size > *max_size) {
            return Err(io::Error::other(format!(
                "the checkpoint is larger than the staging quota of {max_size}"
            )));
        }
        for (path, _) in
            entries.iter().filter(|(_, metadata)| metadata.is_file() || metadata.is_dir())
        {
            File::open(path)?.sync_all()?;
        }
        if self.get_saved_path().try_exists()? {
            remove_dir_if_exists(self.get_old_path())?;
            fs::rename(self.get_saved_path(), self.get_old_path())?;
        }
        fs::rename(self.get_new_path(), self.get_saved_path())?;
        self.0.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())?;
        remove_dir_if_exists(self.get_old_path())
    }
}
