//! The environment of the submitting process, used to resolve job options.

use std::env;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hansa_api::SANDBOX_VARIABLE;
use hansa_directives::SubmitContext;
use jiff::ZonedDateTime;
use nix::unistd::{User, geteuid, gethostname};

use crate::ClientError;

pub struct ProcessContext {
    directory: String,
    host: String,
    /// Whether `directory` is at a job's origin, and may not exist on this host.
    is_at_origin: bool,
}

impl ProcessContext {
    pub fn new() -> Result<Self, ClientError> {
        let directory = get_working_directory()
            .map_err(ClientError::with_io_context("the working directory"))?;
        if let Some(context) = Self::from_sandbox_directory(&directory) {
            return Ok(context);
        }
        let host = gethostname().map_err(ClientError::with_io_context("the host name"))?;
        Ok(Self { directory, host: host.to_string_lossy().into_owned(), is_at_origin: false })
    }

    /// Returns the context of a process whose `directory` is in its job's sandbox. The sandbox is
    /// removed when the job ends, so it stands for the directory from which the job was submitted.
    fn from_sandbox_directory(directory: &str) -> Option<Self> {
        let sandbox = fs::canonicalize(env::var_os(SANDBOX_VARIABLE)?).ok()?;
        let directory = fs::canonicalize(directory).ok()?;
        let mut origin_directory = PathBuf::from(env::var_os("PBS_O_WORKDIR")?);
        origin_directory.extend(directory.strip_prefix(sandbox).ok()?);
        let (directory, host) = (origin_directory.to_str()?.into(), env::var("PBS_O_HOST").ok()?);
        Some(Self { directory, host, is_at_origin: true })
    }
}

/// Returns `$PWD` if it refers to the current directory, since that path is the most likely to be
/// valid on other hosts. Otherwise returns the physical path.
fn get_working_directory() -> io::Result<String> {
    let physical_path = env::current_dir()?;
    let get_file_id =
        |path: &Path| fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino())).ok();
    let is_same_directory = |logical_path: &String| {
        let logical_path = Path::new(logical_path);
        logical_path.is_absolute()
            && (logical_path == physical_path
                || get_file_id(logical_path) == get_file_id(&physical_path))
    };
    let logical_path = env::var("PWD").ok().filter(is_same_directory);
    let invalid_utf8 = || io::Error::new(ErrorKind::InvalidData, "the path is not valid UTF-8");
    logical_path.or_else(|| physical_path.to_str().map(str::to_owned)).ok_or_else(invalid_utf8)
}

impl SubmitContext for ProcessContext {
    fn get_working_directory(&self) -> &str {
        &self.directory
    }

    fn get_hostname(&self) -> &str {
        &self.host
    }

    fn get_user_name(&self) -> Option<String> {
        Some(User::from_uid(geteuid()).ok()??.name)
    }

    fn get_variable(&self, name: &str) -> Option<Vec<u8>> {
        env::var_os(name).map(OsStringExt::into_vec)
    }

    fn list_variables(&self) -> Vec<(String, Vec<u8>)> {
        let variables =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        variables.map(|(name, value)| (name, value.into_vec())).collect()
    }

    fn is_directory(&self, path: &str) -> bool {
        Path::new(path).is_dir()
    }

    fn is_missing(&self, path: &str) -> bool {
        !self.is_at_origin && matches!(Path::new(path).try_exists(), Ok(false))
    }

    fn get_current_time(&self) -> ZonedDateTime {
        ZonedDateTime::now()
    }
}
