//! Reads a policy file and its scripts from disk. Only commands use this module; servers read the
//! policy from the log.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use hansa_model::ByteSize;
use hansa_model::limits::MAX_POLICY_BYTES;
use hansa_model::policy::{PolicyError, PolicySource};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Invalid { path: PathBuf, cause: PolicyError },
    /// An empty file is rejected, because it more likely indicates a failed copy than an
    /// intentionally empty policy.
    #[error("{0} is empty")]
    Empty(PathBuf),
}

/// Loads the policy file at `path`, resolving script paths relative to its directory.
/// [`Verifier::new`](crate::Verifier::new) does the remaining validation.
pub fn load_policy(path: &Path) -> Result<PolicySource, LoadError> {
    let to_load_error = |cause| LoadError::Invalid { path: path.into(), cause };
    let text =
        read_text_file(path).map_err(|cause| LoadError::Unreadable { path: path.into(), cause })?;
    if text.trim_start_matches('\u{feff}').trim().is_empty() {
        return Err(LoadError::Empty(path.into()));
    }
    let mut source = PolicySource { text, ..PolicySource::default() };
    source
        .load_scripts(|script| read_text_file(&path.with_file_name("").join(script)))
        .map_err(to_load_error)?;
    Ok(source)
}

pub(crate) fn read_text_file(path: &Path) -> io::Result<String> {
    let (mut bytes, limit) = (Vec::new(), ByteSize(MAX_POLICY_BYTES as u64));
    if File::open(path)?.take(limit.0 + 1).read_to_end(&mut bytes)? > MAX_POLICY_BYTES {
        return Err(io::Error::other(format!("the file is too large: the limit is {limit}")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8; save the file in that encoding"))
    })
}
