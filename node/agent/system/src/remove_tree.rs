//! Removes a user-created directory tree of any depth without following symlinks.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::clock;

/// Opens `dir` and returns it with a `/proc/self/fd` path that stays valid across renames while it
/// is open.
pub(crate) fn open_pinned_directory(dir: &Path) -> io::Result<(File, PathBuf)> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = OpenOptions::new().read(true).custom_flags(flags).open(dir)?;
    let path = format!("/proc/self/fd/{}", directory.as_raw_fd());
    Ok((directory, path.into()))
}

/// Unlinks the non-directory entries of `dir` and returns the remaining paths.
fn unlink_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| fs::remove_file(path).is_err()).collect()
}

/// Moves each subdirectory to the root before emptying it, so that stack and descriptor use do not
/// grow with depth. `fs::remove_dir_all` recurses, so a job could overflow the supervisor's stack.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let Ok((_root_handle, root)) = open_pinned_directory(path) else {
        return fs::remove_file(path);
    };
    let (mut pending, mut moved_count, start_time) =
        (unlink_files(&root), 0u64, clock::read_monotonic().0);
    while let Some(dir) = pending.pop() {
        let Ok((_handle, pinned)) = open_pinned_directory(&dir) else { continue };
        for subdirectory in unlink_files(&pinned) {
            moved_count += 1;
            let new_path = root.join(format!(".removing.{start_time}.{moved_count}"));
            pending.extend(fs::rename(subdirectory, &new_path).is_ok().then_some(new_path));
        }
        let _ = fs::remove_dir(dir);
    }
    fs::remove_dir(path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::thread;

    use super::*;

    #[test]
    fn removes_deep_tree_on_small_stack_without_following_symlinks() {
        let dir = tempfile::tempdir().unwrap();
        let [tree, link_target] = ["tree", "spared"].map(|name| dir.path().join(name));
        fs::create_dir(&tree).unwrap();
        fs::create_dir_all(link_target.join("inside")).unwrap();
        let mut deepest = open_pinned_directory(&tree).unwrap();
        for _ in 0..1500 {
            symlink(&link_target, deepest.1.join("link")).unwrap();
            fs::create_dir(deepest.1.join("d")).unwrap();
            deepest = open_pinned_directory(&deepest.1.join("d")).unwrap();
        }
        drop(deepest);
        let small_stack_thread = thread::Builder::new().stack_size(64 << 10);
        small_stack_thread.spawn(move || remove_tree(&tree)).unwrap().join().unwrap().unwrap();
        assert!(!dir.path().join("tree").exists() && link_target.join("inside").exists());
    }
}
