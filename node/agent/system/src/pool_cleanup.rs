//! Cleans a pool account on this node after its lease has ended.
//!
//! A user helper does all that involves the account's paths. The agent only removes the emptied
//! entries from its own directories, which the account cannot write.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use hansa_api::Launch;
use hansa_model::UserName;
use hansa_model::frame::FrameError;
use nix::errno::Errno;
use nix::unistd::{Uid, User};

use crate::account::{Account, AccountError};
use crate::journal;
use crate::paths::AgentPaths;
use crate::user_helper::{HelperProcess, HelperTask, TransferError};

/// The time after which a helper is killed. The next attempt continues its work.
const HELPER_TIMEOUT: Duration = Duration::from_secs(600);
/// The maximum number of directories in one helper request, which must fit in a frame.
const MAX_DIRECTORIES_PER_HELPER: usize = 10_000;

#[derive(Debug, thiserror::Error)]
pub enum PoolCleanupError {
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error("uid {uid} of {account} also belongs to the account {other_account}")]
    SharedUid { account: UserName, uid: u32, other_account: String },
    #[error("cannot look up the account's uid: {0}")]
    Lookup(#[from] Errno),
    #[error("cannot start a helper: {0}")]
    Spawn(#[from] FrameError),
    #[error(transparent)]
    Helper(#[from] TransferError),
}

/// Removes the processes, IPC objects and files of `account`. Blocks until they are gone.
pub fn clean_pool_account(
    account: &Account,
    paths: &AgentPaths,
    scratch_roots: &[PathBuf],
) -> Result<(), PoolCleanupError> {
    if let Some(user) = User::from_uid(Uid::from_raw(account.uid))?
        && user.name != account.name.as_str()
    {
        let (account, uid) = (account.name.clone(), account.uid);
        return Err(PoolCleanupError::SharedUid { account, uid, other_account: user.name });
    }
    let job_roots = [
        paths.get_sandbox_root(),
        paths.get_spool_root(),
        paths.get_tmp_dir(),
        paths.get_shared_files_dir(),
    ];
    let roots = job_roots.iter().map(|root| (root, ""));
    let (mut entries, mut directories) = (Vec::new(), Vec::new());
    for (root, prefix) in roots.chain(scratch_roots.iter().map(|root| (root, "job_"))) {
        let owned_entries = list_owned_entries(root, prefix, account.uid);
        entries.extend(owned_entries.map_err(TransferError::with_path_context(root))?);
    }
    directories.extend(scratch_roots.iter().filter_map(|root| root.canonicalize().ok()));
    directories.extend(entries.iter().cloned());
    loop {
        let batch =
            directories.split_off(directories.len().saturating_sub(MAX_DIRECTORIES_PER_HELPER));
        let helper = HelperProcess::spawn(account, &HelperTask::CleanPoolAccount(batch))?;
        helper.messages.set_read_timeout(Some(HELPER_TIMEOUT)).map_err(FrameError::from)?;
        helper.wait_for_result()?;
        if directories.is_empty() {
            break;
        }
    }
    for entry in &entries {
        remove_emptied_entry(entry).map_err(TransferError::with_path_context(entry))?;
    }
    let records = paths.get_undelivered_dir();
    remove_undelivered_records(&records, &account.name)
        .map_err(TransferError::with_path_context(&records))?;
    Ok(())
}

/// Lists the entries of `root` that belong to `uid` and whose names start with `prefix`.
fn list_owned_entries(root: &Path, prefix: &str, uid: u32) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
            && entry.metadata().is_ok_and(|metadata| metadata.uid() == uid)
        {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}

/// Removes a file or an empty directory. A directory with files of another owner is given to root,
/// so that the account cannot enter it, and is removed when its retention period ends.
fn remove_emptied_entry(path: &Path) -> io::Result<()> {
    let result = fs::symlink_metadata(path).and_then(|metadata| {
        if metadata.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) }
    });
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
            lchown(path, Some(0), Some(0))
        }
        result => result,
    }
}

/// Removes the records in `directory` with which a stage-out of `account` could be retried.
fn remove_undelivered_records(directory: &Path, account: &UserName) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        // A record that cannot be read cannot be retried either.
        if let Ok(Some((launch, _))) = journal::load_value::<(Launch, bool)>(&path)
            && launch.assignment.account == *account
        {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
