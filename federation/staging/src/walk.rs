//! Walks the sender's sources depth first, keeping only the current ancestor directories open.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirEntry, Metadata, ReadDir};
use std::io;
use std::iter::Enumerate;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::slice;

use serde_bytes::ByteBuf;

use crate::protocol::{EntryLocation, FileMetadata, FileType};
use crate::{FileError, partial};

/// A file or directory to send.
#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    /// For a directory, the names of the entries to send. `None` sends all.
    pub included_names: Option<BTreeSet<OsString>>,
    /// Paths to exclude: `path` itself, or paths under it.
    pub excluded_paths: BTreeSet<PathBuf>,
}

impl From<PathBuf> for Source {
    fn from(path: PathBuf) -> Self {
        Self { path, included_names: None, excluded_paths: BTreeSet::new() }
    }
}

pub struct SourceEntry {
    pub item_index: usize,
    pub path: PathBuf,
    pub location: EntryLocation,
    pub kind: FileType,
    pub attributes: FileMetadata,
}

pub struct SourceWalker<'a> {
    sources: Enumerate<slice::Iter<'a, Option<Source>>>,
    item_index: usize,
    source: Option<&'a Source>,
    directory_stack: Vec<(PathBuf, ReadDir)>,
}

impl<'a> SourceWalker<'a> {
    pub fn new(sources: &'a [Option<Source>]) -> Self {
        Self {
            sources: sources.iter().enumerate(),
            item_index: 0,
            source: None,
            directory_stack: Vec::new(),
        }
    }

    fn visit_entry(
        &mut self,
        path: PathBuf,
        location: EntryLocation,
        metadata: io::Result<Metadata>,
    ) -> Result<SourceEntry, FileError> {
        let item_index = self.item_index;
        match metadata.and_then(|stat| {
            Ok((self.classify_entry(&path, &stat)?, FileMetadata::from_metadata(&stat)))
        }) {
            Ok((kind, attributes)) => {
                Ok(SourceEntry { item_index, path, location, kind, attributes })
            }
            Err(error) => Err(FileError::new(item_index, &path, error)),
        }
    }

    /// Returns the file type of `path`, and pushes it on the directory stack if it is a directory.
    fn classify_entry(&mut self, path: &Path, metadata: &Metadata) -> io::Result<FileType> {
        if metadata.is_file() {
            Ok(FileType::File { size: metadata.len() })
        } else if metadata.is_dir() {
            self.directory_stack.push((path.to_owned(), fs::read_dir(path)?));
            Ok(FileType::Directory)
        } else if metadata.is_symlink() {
            let target = fs::read_link(path)?.into_os_string().into_vec();
            Ok(FileType::Symlink { link_target: ByteBuf::from(target) })
        } else {
            Err(io::Error::other("only files, directories and symbolic links can be copied"))
        }
    }
}

impl Iterator for SourceWalker<'_> {
    type Item = Result<SourceEntry, FileError>;

    fn next(&mut self) -> Option<Self::Item> {
        while let (depth, Some((directory, entries))) =
            (self.directory_stack.len(), self.directory_stack.last_mut())
        {
            let source = self.source?;
            let is_excluded = |entry: &DirEntry| {
                let (name, included_names) =
                    (entry.file_name(), source.included_names.as_ref().filter(|_| depth == 1));
                partial::is_reserved_name(&name)
                    || included_names.is_some_and(|names| !names.contains(&name))
                    || source.excluded_paths.contains(&entry.path())
            };
            match entries.next() {
                Some(Ok(entry)) if is_excluded(&entry) => {}
                Some(Ok(entry)) => {
                    let name = ByteBuf::from(entry.file_name().into_vec());
                    let location = EntryLocation::Child { depth, name };
                    return Some(self.visit_entry(entry.path(), location, entry.metadata()));
                }
                Some(Err(error)) => {
                    let file_error = FileError::new(self.item_index, directory, error);
                    self.directory_stack.pop();
                    return Some(Err(file_error));
                }
                None => drop(self.directory_stack.pop()),
            }
        }
        let mut sources = self
            .sources
            .by_ref()
            .filter_map(|(item_index, source)| Some((item_index, source.as_ref()?)));
        let (item_index, source) =
            sources.find(|(_, source)| !source.excluded_paths.contains(&source.path))?;
        (self.item_index, self.source) = (item_index, Some(source));
        // A symlink that the job named is followed. Symlinks under it are copied as symlinks.
        Some(self.visit_entry(
            source.path.clone(),
            EntryLocation::Item(item_index),
            fs::metadata(&source.path),
        ))
    }
}
