//! Detects whether a file has changed since it was received.

use std::fs::{self, File};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::protocol::{FileMetadata, Hash, hash_prefix};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub(crate) size: u64,
    pub(crate) attributes: FileMetadata,
    pub(crate) hash: Hash,
}

impl Fingerprint {
    pub fn matches_file(&self, path: &Path) -> bool {
        let has_same_metadata = |metadata: fs::Metadata| {
            metadata.is_file()
                && metadata.len() == self.size
                && FileMetadata::from_metadata(&metadata) == self.attributes
        };
        let hash = || hash_prefix(&File::open(path)?, self.size);
        fs::symlink_metadata(path).is_ok_and(has_same_metadata)
            && hash().is_ok_and(|hasher| hasher.finalize() == self.hash)
    }
}
