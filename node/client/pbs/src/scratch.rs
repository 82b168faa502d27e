//! `clean_scratch`: empties the job's scratch directory.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::{CommandError, CommandSession};

pub fn run_clean_scratch(
    session: &mut CommandSession,
    args: &[String],
) -> Result<(), CommandError> {
    if let Some(argument) = args.first() {
        return Err(CommandError::from_usage_message(format!("{argument} is not supported")));
    }
    let Some(directory) = env::var_os("SCRATCHDIR").map(PathBuf::from) else {
        return Err(CommandError::from_message(
            "SCRATCHDIR is not set: the job requested no scratch space",
        ));
    };
    // Scripts may reassign `SCRATCHDIR`, so check the path to avoid emptying, for example, a home
    // directory.
    let is_job_scratch = |path: &PathBuf| path.iter().any(is_job_directory_name);
    let Some(directory) = directory.canonicalize().ok().filter(is_job_scratch) else {
        return Err(CommandError::from_message(format!(
            "{} is not a job's scratch directory",
            directory.display()
        )));
    };
    let to_path_error =
        |path: &Path, error| CommandError::from_message(format!("{}: {error}", path.display()));
    for entry in fs::read_dir(&directory).map_err(|error| to_path_error(&directory, error))? {
        let path = entry.map_err(|error| to_path_error(&directory, error))?.path();
        if let Err(error) = remove_tree(&path) {
            session.report_error(to_path_error(&path, error));
        }
    }
    Ok(())
}

fn is_job_directory_name(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes().strip_prefix(b"job_"), Some([b'0'..=b'9', ..]))
}

/// Removes `path` recursively, including read-only directories, without following symbolic links.
fn remove_tree(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(path)? {
        remove_tree(&entry?.path())?;
    }
    fs::remove_dir(path)
}
