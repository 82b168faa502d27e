//! A pool of job temporary directories. An empty one is renamed and reused for the same user's next
//! job, because creating and removing a directory costs a short task more than the rest of its
//! launch.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io, mem};

use hansa_agent_system::account::Account;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths;
use hansa_agent_system::remove_tree::remove_tree;

/// Spare directories, keyed by their owner's uid and gid.
#[derive(Default)]
pub struct TmpdirPool(Mutex<HashMap<(u32, u32), Vec<PathBuf>>>);

impl TmpdirPool {
    pub fn acquire_directory(&self, dir: &Path, owner: &Account) -> io::Result<()> {
        let spare =
            self.0.lock_ignoring_poison().get_mut(&(owner.uid, owner.gid)).and_then(Vec::pop);
        if spare.is_some_and(|spare| fs::rename(spare, dir).is_ok()) {
            return Ok(());
        }
        paths::create_private_dir(dir, owner)
    }

    pub fn release_directory(&self, dir: &Path) {
        let is_private = |metadata: &fs::Metadata| metadata.mode() == libc::S_IFDIR | 0o700;
        let is_empty = || fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_none());
        let spare = dir.with_added_extension("spare");
        match fs::symlink_metadata(dir).ok().filter(is_private) {
            Some(metadata) if is_empty() && fs::rename(dir, &spare).is_ok() => {
                self.0
                    .lock_ignoring_poison()
                    .entry((metadata.uid(), metadata.gid()))
                    .or_default()
                    .push(spare);
            }
            _ => _ = remove_tree(dir),
        }
    }

    pub fn remove_spares(&self) {
        let spares = mem::take(&mut *self.0.lock_ignoring_poison());
        for spare in spares.into_values().flatten() {
            _ = fs::remove_dir(spare);
        }
    }
}
