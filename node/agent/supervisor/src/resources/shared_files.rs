//! A content-addressed cache of scripts and node files, shared between jobs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hansa_agent_system::account::Account;
use hansa_agent_system::launcher::LaunchError;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths;
use hansa_model::Digest;

/// The number of unused files cached for later jobs.
const MAX_UNUSED_FILES: usize = 128;

/// A handle to a cached file. The file is not evicted while a clone of the handle exists.
pub type SharedFile = Arc<Path>;

pub struct SharedFiles {
    dir: PathBuf,
    cache: Mutex<FileCache>,
}

#[derive(Default)]
struct FileCache {
    files: HashMap<String, SharedFile>,
    in_use_count: usize,
}

impl SharedFiles {
    pub fn new(dir: PathBuf) -> Self {
        let files = Self { dir, cache: Mutex::default() };
        files.remove_all_files();
        files
    }

    pub fn remove_all_files(&self) {
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let _ = fs::remove_file(entry.path());
        }
    }

    /// Stores a script that only `owner` can read. The file is named by the `payload` digest, which
    /// avoids hashing `text` again.
    pub fn store_script(
        &self,
        payload: Digest,
        owner: &Account,
        text: &[u8],
    ) -> Result<SharedFile, LaunchError> {
        self.store_file(format!("{payload}.{}.script", owner.uid), text, Some(owner))
    }

    pub fn store_public_file(&self, kind: &str, text: &str) -> Result<SharedFile, LaunchError> {
        self.store_file(
            format!("{}.{kind}", Digest::from_content(text.as_bytes())),
            text.as_bytes(),
            None,
        )
    }

    fn store_file(
        &self,
        name: String,
        bytes: &[u8],
        owner: Option<&Account>,
    ) -> Result<SharedFile, LaunchError> {
        let mut cache = self.cache.lock_ignoring_poison();
        let cached = cache.files.get(&name).cloned();
        // The user owns the script, so an earlier task may have modified it or its mode.
        let is_intact = |file: &&SharedFile| {
            let is_unmodified = |metadata: fs::Metadata| {
                metadata.len() == bytes.len() as u64 && metadata.mode() & 0o777 == 0o700
            };
            owner.is_none() || fs::metadata(file).is_ok_and(is_unmodified)
        };
        if let Some(file) = cached.as_ref().filter(is_intact) {
            return Ok(file.clone());
        }
        if cache.files.len() >= cache.in_use_count + MAX_UNUSED_FILES {
            cache
                .files
                .retain(|_, file| Arc::strong_count(file) > 1 || fs::remove_file(file).is_err());
            cache.in_use_count = cache.files.len();
        }
        let file = cached.unwrap_or_else(|| self.dir.join(&name).into());
        paths::write_executable_atomically(&file, bytes, owner).map_err(|error| {
            LaunchError::from_node_error(format_args!("cannot write {}", file.display()), error)
        })?;
        cache.files.insert(name, file.clone());
        Ok(file)
    }
}
