//! Suite settings from environment variables.

use std::env;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::str::FromStr;

use tempfile::TempDir;

/// Returns the path of `name` in the `HANSA_SHARED` directory of real workloads, which is outside
/// the repository.
#[track_caller]
pub fn get_shared_path(name: &str) -> PathBuf {
    let directory = env::var_os("HANSA_SHARED")
        .expect("HANSA_SHARED must be set, for example by tests/system/run");
    let path = PathBuf::from(directory).join(name);
    assert!(path.exists(), "{} does not exist: set HANSA_SHARED", path.display());
    path
}

/// Parses the environment variable `name`, or returns `default` if it is unset.
#[track_caller]
pub fn read_setting<T: FromStr>(name: &str, default: T) -> T {
    let Ok(text) = env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| panic!("invalid value {text:?} for {name}"))
}

/// Creates a world-readable temporary directory. It is kept if `HANSA_KEEP` is set.
pub fn create_public_directory() -> TempDir {
    let mut builder = tempfile::Builder::new();
    builder.prefix("hansa-").permissions(Permissions::from_mode(0o755));
    builder.disable_cleanup(env::var_os("HANSA_KEEP").is_some());
    builder.tempdir_in("/tmp").expect("failed to create a temporary directory")
}
