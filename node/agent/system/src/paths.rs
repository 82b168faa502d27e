//! The paths in an agent's directory.
//!
//! Users can traverse these directories to reach their own files, but cannot list or write them.
//! The agent can therefore create, chown and remove entries there without following a user's
//! symlink.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown,
};
use std::path::{Path, PathBuf};

use hansa_api::Assignment;
use hansa_model::{AttemptId, Digest, OutputStream};
use serde::{Deserialize, Serialize};

use crate::account::Account;

/// The names of the spool files that are staged out to the job's output path and error path.
pub const SPOOL_FILE_NAMES: [&str; 2] = ["stdout", "stderr"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentPaths(PathBuf);

/// Returns the name of an attempt's directories. It is the same on all its nodes and contains no
/// glob characters.
pub fn format_attempt_name(attempt: &AttemptId) -> String {
    let job = &attempt.job;
    let task = job.kind.get_task_index().map(|index| format!("_{index}")).unwrap_or_default();
    let [a, b, c, d, ..] = Digest::from_value(attempt).0;
    format!("{}{task}.{}.{:08x}", job.number, job.site, u32::from_be_bytes([a, b, c, d]))
}

impl AgentPaths {
    pub fn from_root(dir: &Path) -> Self {
        Self(dir.to_owned())
    }

    pub fn create_directories(dir: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
        let paths = Self(fs::canonicalize(dir)?);
        let traversable_dirs = [
            paths.get_shared_files_dir(),
            paths.get_tmp_dir(),
            paths.get_sandbox_root(),
            paths.get_spool_root(),
        ];
        traversable_dirs.iter().try_for_each(|dir| create_dir_with_mode(dir, 0o711))?;
        [paths.get_state_dir(), paths.get_undelivered_dir()]
            .iter()
            .try_for_each(|dir| create_dir_with_mode(dir, 0o700))?;
        Ok(paths)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The directory for the journal and other files private to the agent.
    pub fn get_state_dir(&self) -> PathBuf {
        self.0.join("state")
    }

    pub fn get_journal_path(&self) -> PathBuf {
        self.0.join("state/journal")
    }

    /// The directory with one record for each attempt whose stage-out failed.
    pub fn get_undelivered_dir(&self) -> PathBuf {
        self.0.join("state/kept")
    }

    /// The directory for scripts and node files, which are shared between jobs.
    pub fn get_shared_files_dir(&self) -> PathBuf {
        self.0.join("files")
    }

    pub fn get_tmp_dir(&self) -> PathBuf {
        self.0.join("tmp")
    }

    pub fn get_sandbox_root(&self) -> PathBuf {
        self.0.join("sandbox")
    }

    pub fn get_spool_root(&self) -> PathBuf {
        self.0.join("spool")
    }

    /// The job's working directory, which holds its staged files. `None` means the home directory.
    pub fn get_work_dir(&self, job: &Assignment) -> Option<PathBuf> {
        let work_dir =
            || Some(job.attempt.job.expand_placeholders(job.spec.files.work_dir.as_ref()?).into());
        self.get_sandbox_dir(job).or_else(work_dir)
    }

    pub fn get_sandbox_dir(&self, job: &Assignment) -> Option<PathBuf> {
        job.has_sandbox().then(|| self.get_sandbox_root().join(format_attempt_name(&job.attempt)))
    }

    /// The directory for output awaiting stage-out and for the record of staged-in files.
    pub fn get_spool_dir(&self, job: &Assignment) -> Option<PathBuf> {
        (job.has_sandbox() || job.spec.files.has_staging())
            .then(|| self.get_spool_root().join(format_attempt_name(&job.attempt)))
    }

    /// The file on this node that receives what the job writes to `output_stream`.
    pub fn get_output_path(&self, job: &Assignment, output_stream: OutputStream) -> PathBuf {
        let path = job
            .spec
            .get_output_path(&job.attempt.job, job.spec.resolve_joined_stream(output_stream));
        match self.get_spool_dir(job).filter(|_| job.needs_file_transfer && path != "/dev/null") {
            Some(spool)
                if path == job.spec.get_output_path(&job.attempt.job, OutputStream::Stdout) =>
            {
                spool.join(SPOOL_FILE_NAMES[0])
            }
            Some(spool) => spool.join(SPOOL_FILE_NAMES[1]),
            None => path.into(),
        }
    }

    /// Calls `operation` with a path to the supervisor's socket that fits in a `sockaddr_un`.
    pub fn with_supervisor_socket<T>(
        &self,
        operation: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let state_dir = File::open(self.get_state_dir())?;
        operation(format!("/proc/self/fd/{}/supervisor.sock", state_dir.as_raw_fd()).as_ref())
    }
}

/// Creates a directory with exactly `mode`, regardless of the umask.
pub fn create_dir_with_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Creates a directory private to `owner`. Succeeds if one owned by `owner` already exists.
pub fn create_private_dir(path: &Path, owner: &Account) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) if owner.needs_credential_switch => lchown(path, Some(owner.uid), Some(owner.gid)),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let metadata = fs::symlink_metadata(path)?;
            if metadata.is_dir() && metadata.uid() == owner.uid { Ok(()) } else { Err(error) }
        }
        result => result,
    }
}

/// Atomically writes an executable file: mode 0700 for `owner`, or 0755 if `owner` is `None`.
pub fn write_executable_atomically(
    path: &Path,
    bytes: &[u8],
    owner: Option<&Account>,
) -> io::Result<()> {
    let temporary_path = path.with_added_extension("new");
    let mut file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&temporary_path)?;
    file.write_all(bytes)?;
    file.set_permissions(Permissions::from_mode(if owner.is_some() { 0o700 } else { 0o755 }))?;
    if let Some(owner) = owner.filter(|owner| owner.needs_credential_switch) {
        fchown(&file, Some(owner.uid), Some(owner.gid))?;
    }
    drop(file);
    fs::rename(temporary_path, path)
}

/// Removes `dir` if it is empty. Returns true if it still exists, so its files must be retained.
pub fn is_retained_after_rmdir(dir: &Path) -> bool {
    fs::remove_dir(dir).is_err_and(|error| error.kind() != io::ErrorKind::NotFound)
}
