//! Recursive directory listing.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

/// Lists `root` and everything under it, parents first, without following symlinks.
pub fn walk_tree(root: &Path) -> Vec<(PathBuf, Metadata)> {
    let stat_entry = |path: PathBuf| Some((path.clone(), fs::symlink_metadata(path).ok()?));
    let (mut visited, mut next_index) = (Vec::from_iter(stat_entry(root.into())), 0);
    while let Some((path, metadata)) = visited.get(next_index) {
        if let Some(entries) = metadata.is_dir().then(|| fs::read_dir(path).ok()).flatten() {
            visited.extend(entries.flatten().filter_map(|entry| stat_entry(entry.path())));
        }
        next_index += 1;
    }
    visited
}
