//! Content hashes, which identify scripts, job options and equivalence classes.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::encode;

/// A content id: the first 160 bits of the BLAKE3 hash.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 20]);

impl Digest {
    /// Hashes the encoding of `value`. The result is stable across releases, since [`encode`] uses
    /// the oldest sufficient version.
    pub fn from_value<T: Serialize + ?Sized>(value: &T) -> Self {
        Self::from_content(&encode(value))
    }

    pub fn from_content(bytes: &[u8]) -> Self {
        let hash = blake3::hash(bytes);
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

/// Lexicographic byte order. Digests are keys of frequently used maps, so the first 8 bytes are
/// compared inline to avoid a `memcmp` call.
impl Ord for Digest {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let get_prefix =
            |digest: &Self| u64::from_be_bytes(std::array::from_fn(|index| digest.0[index]));
        get_prefix(self).cmp(&get_prefix(other)).then_with(|| self.0.cmp(&other.0))
    }
}

impl PartialOrd for Digest {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for byte in &self.0 {
            write!(f, "{byte:02x}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}
