//! Prevents one item of a transfer from overwriting another, whose source would then be deleted as
//! delivered.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use crate::destination::resolve_path;
use crate::protocol::Hash;
use crate::tree::TargetPath;
use crate::{ReceiveOptions, TransferReport};

/// The content that an entry would write to its target path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryContent {
    File(Hash),
    Symlink(Hash),
}

pub struct ConflictDetector<'a> {
    options: &'a ReceiveOptions,
    /// The paths of exclusive destinations, whether or not this try transfers their items.
    exclusive_paths: BTreeSet<PathBuf>,
    /// The item index and content written to each path. `None` if conflicts need not be detected.
    written_paths: Option<BTreeMap<PathBuf, (usize, EntryContent)>>,
}

impl<'a> ConflictDetector<'a> {
    pub fn new(options: &'a ReceiveOptions) -> Self {
        let (exclusive, others): (Vec<_>, Vec<_>) =
            options.destinations.iter().partition(|destination| destination.is_exclusive);
        let exclusive_paths =
            exclusive.iter().flat_map(|destination| resolve_path(&destination.path)).collect();
        Self {
            options,
            exclusive_paths,
            written_paths: (options.rejects_conflicts && others.len() > 1).then(BTreeMap::new),
        }
    }

    /// Registers `content` at `target`, and fails on a conflict. `is_already_present` means that
    /// the target had this content before the transfer.
    pub fn register_entry(
        &mut self,
        target: &TargetPath,
        content: EntryContent,
        is_already_present: bool,
        report: &mut TransferReport,
    ) -> io::Result<()> {
        let conflict_error =
            || Err(io::Error::other("another of the job's files has the same destination path"));
        if self
            .options
            .destinations
            .get(target.item_index)
            .is_some_and(|destination| destination.is_exclusive)
        {
            return Ok(());
        }
        if self.exclusive_paths.contains(&target.path) && !is_already_present {
            return conflict_error();
        }
        let Some(written_paths) = &mut self.written_paths else { return Ok(()) };
        let &mut (first_index, existing_content) =
            written_paths.entry(target.path.clone()).or_insert((target.item_index, content));
        if existing_content != content {
            // Mark the first item too, so that the next try sends both and detects the same
            // conflict.
            report.mark_undelivered(first_index);
            return conflict_error();
        }
        Ok(())
    }
}
